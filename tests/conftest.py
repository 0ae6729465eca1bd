import gin
import pytest
import torch

from alf_lite.kernels import cpu, layout, linear, linear_cpu


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    gin.clear_config()


@pytest.fixture
def tuned(monkeypatch):
    """Sends even the smallest float32 input down the tuned CPU paths, in several tiles."""
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(linear_cpu, "TILE", 64)
    monkeypatch.setattr(layout, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(cpu, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(cpu, "MIN_SIDE", 1)
