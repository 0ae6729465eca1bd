"""Each path of the recurrent kernel against ``torch.nn`` in float64."""

import math

import pytest
import torch
from torch import nn

import alf_lite
from alf_lite.kernels import recurrent
from alf_lite.testing import assert_parallel_equivalent


@pytest.fixture(params=["portable", "tuned", "one by one"])
def path(request, tuned, monkeypatch):
    monkeypatch.setattr(recurrent, "MIN_STEPS", math.inf if request.param == "portable" else 1)
    if request.param == "one by one":
        monkeypatch.setattr(recurrent, "FEW", math.inf)
        monkeypatch.setattr(recurrent, "STEPS_EACH", 0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_the_laws_hold(path, kind, bias):
    state = torch.randn(2, 4, 5, 3)
    module = kind(4, 3, 2, bias, bidirectional=True)
    assert_parallel_equivalent(module, torch.randn(6, 5, 4), args=(tuple(state) if kind is nn.LSTM else state[0],))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_long_sequence_keeps_float32_accuracy(path, kind):
    members, x = [kind(4, 8) for _ in range(3)], torch.randn(200, 2, 3, 4)
    with torch.no_grad():
        got = alf_lite.stack(members)(x)[0]
        wanted = torch.stack([member.double()(x[:, :, i].double())[0] for i, member in enumerate(members)], 2)
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-6)
