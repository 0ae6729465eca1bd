import gc

import gin
import pytest

from alf_lite.kernels import linear_compiled, recurrent
from tests.probes import seed


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection walks all that the test files have imported and built
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def fresh_state():
    seed(0)
    yield
    gin.clear_config()


@pytest.fixture
def tuned(monkeypatch):
    """Sends even the smallest float32 input down the paths that are tuned for the CPU."""
    monkeypatch.setattr(linear_compiled, "MIN_PLAIN_ROWS", 0)
    monkeypatch.setattr(recurrent, "MIN_ROWS", 1)
