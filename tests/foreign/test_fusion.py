"""Layers that hand-written code calls one after another run as one kernel, and give what they would apart."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from alf_lite import make_parallel
from alf_lite.foreign import fusion
from tests.by_member import Custom, N, assert_runs, randn


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def residual(m, x):
    h = F.relu(m.fc(x))
    return m.other(h).tanh() + h


def kept_before_in_place(m, x):
    h = m.fc(x)
    y = h.sigmoid()
    return y, h.relu_(), F.elu(m.fc(h), inplace=True)


def input_changes_later(m, x):
    y = m.fc(h := x * 1).relu()
    with torch.no_grad():
        frozen = m.other(y)
    return frozen, m.fc(y), m.other(h.detach().clone().mul_(2))


# Each with the number of linear layers in each of its kernels.
CASES = {
    "mlp": (lambda m, x: m.other(F.mish(m.norm(m.fc(x)))).tanh(), [2]),
    "modules": (lambda m, x: m.fc(m.net(m.drop(m.other(x)).relu_())), [4]),
    "residual": (residual, [1, 1]),
    "two heads": (lambda m, x: (m.fc(h := m.other(x).sigmoid()), m.other(h)), [1, 1, 1]),
    "kept": (kept_before_in_place, [1, 1]),
    "settings": (lambda m, x: m.other(F.gelu(F.leaky_relu(m.fc(x), 0.3), approximate="tanh")), [1, 1]),
    "norm after activation": (lambda m, x: m.other(m.norm(m.fc(x).relu())), [1, 1]),
    "rms": (lambda m, x: F.linear(F.rms_norm(m.fc(x), (4,)), m.other.weight), [2]),
    "shape": (lambda m, x: m.fc(x).view(m.other(x).shape[0], -1), [1, 1]),
    "grad mode": (input_changes_later, [1, 1, 1, 1]),
    "new Function": (lambda m, x: m.other(Doubled.apply(m.fc(x))), None),
    "transform": (lambda m, x: torch.vmap(torch.sin)(m.fc(x)), None),
}


def build(forward):
    net = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4))
    return Custom(forward, other=nn.Linear(4, 4), norm=nn.LayerNorm(4), drop=nn.Dropout(0), net=net)


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
@pytest.mark.parametrize("name", CASES)
def test_fused_calls_equal_the_members(name, shape, monkeypatch):
    (forward, wanted), sizes, run = CASES[name], [], fusion.Fusion._run_chain
    ensemble = assert_runs("vmap", lambda: build(forward), randn(*shape))
    monkeypatch.setattr(fusion.Fusion, "_run_chain", lambda *args: sizes.append(len(args[2].blocks)) or run(*args))
    ensemble(randn(*shape))
    assert wanted is None or sizes == wanted


def test_dropout_between_layers_is_drawn_once_and_for_each_member():
    def forward(m, x):
        h = F.dropout(m.fc(x), 0.5)
        return h, m.fc(h), F.dropout(m.fc(x).relu() + 1, 0.5)

    ensemble = make_parallel(lambda: Custom(forward), N)
    h, y, _ = ensemble(torch.ones(500, N, 4))
    torch.testing.assert_close(y, ensemble.fc(h))
    assert ((h[:, 0] == 0) == (h[:, 1] == 0)).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_under_checkpointing_draws_the_same_masks_twice(reentrant):
    def forward(m, x):
        return Doubled.apply(m.fc(F.dropout(x, 0.5)))

    ensemble, x = make_parallel(lambda: Custom(forward), N), torch.ones(50, N, 4, requires_grad=True)
    y = checkpoint(ensemble, x, use_reentrant=reentrant)
    y.sum().backward()
    # The output is linear in the input, and the Function's gradient is 1.5 times its slope.
    torch.testing.assert_close((x.grad * x).sum(2) / 1.5, (y - 2 * ensemble.fc.bias).sum(2))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_checkpointing_changes_neither_masks_nor_gradients(name, reentrant):
    def forward(m, x):
        outputs = CASES[name][0](m, m.other(F.dropout(m.fc(x), 0.5)))
        return F.dropout(m.fc(sum(outputs) if isinstance(outputs, tuple) else outputs), 0.5)

    ensemble, x, results = make_parallel(lambda: build(forward), N), torch.randn(9, N, 4, requires_grad=True), []
    for call in (lambda: checkpoint(ensemble, x, use_reentrant=reentrant), lambda: ensemble(x)):
        torch.manual_seed(1)
        x.grad, y = None, call()
        y.sum().backward()
        results.append((y, x.grad))
    torch.testing.assert_close(*results)


def in_inference_mode(m, x):
    with torch.inference_mode():
        return m.fc(x)


def into_inference_mode(m, x):
    h = m.fc(x)
    with torch.inference_mode():
        return h * 2


@pytest.mark.parametrize("other", [in_inference_mode, into_inference_mode, lambda m, x: (m.fc(x), 1 / 0)])
def test_a_call_that_cannot_fuse_does_not_change_later_ones(other):
    def forward(m, x, run=None):
        return run(m, x) if run else m.other(F.dropout(m.fc(x), 0.5))

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

    Agent.forward = forward
    ensemble, x = make_parallel(Agent, N), torch.randn(16, N, 4)
    torch.manual_seed(1)
    before = ensemble(x)
    with contextlib.suppress(ZeroDivisionError):
        assert ensemble(x, other).shape == x.shape
    torch.manual_seed(1)
    assert torch.equal(ensemble(x), before)
