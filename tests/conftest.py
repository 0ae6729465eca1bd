import gin
import pytest
import torch

from alf_lite.kernels import linear, recurrent


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    gin.clear_config()


@pytest.fixture
def tuned(monkeypatch):
    """Sends even the smallest float32 input down the paths that are tuned for the CPU."""
    monkeypatch.setattr(linear, "MIN_PLAIN_ROWS", 0)
    monkeypatch.setattr(recurrent, "MIN_ROWS", 1)
