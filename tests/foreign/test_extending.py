"""Subclasses, users' kernels, and ensembles inside ensembles."""

import functools

import pytest
import torch
from torch import nn

from alf_lite import Shared, TensorSpec, layers, make_parallel, member, networks, register_kernel, stack
from alf_lite.core.registry import KERNELS
from tests.by_member import Custom, N, assert_runs, assert_same_call, distinct, path_of, randn

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x, shift=0):
        return x * self.gain + shift


@pytest.fixture
def calls():
    """The shapes that a kernel for ``Gain`` gets. It takes only ``[B, n, 4]``."""
    seen, before = [], dict(KERNELS)

    @register_kernel(Gain)
    def kernel(ensemble, x, shift=0):
        seen.append((*x.shape, *ensemble.gain.shape))
        return x * ensemble.gain + shift if x.ndim == 3 else NotImplemented

    yield seen
    KERNELS.clear()
    KERNELS.update(before)


def test_kernel_alone(calls):
    assert_runs("kernel", Gain, randn(5, 4), shift=Shared(torch.arange(4.0)))
    assert calls == [(5, N, 4, N, 4)] * 3


def test_kernel_may_decline(calls):
    assert_runs("vmap", Gain, randn(5, 2, 4))


def test_kernel_is_for_the_exact_type(calls):
    assert_runs("vmap", type("Child", (Gain,), {}), randn(5, 4))
    assert not calls


def test_kernel_in_an_ensemble_of_ensembles(calls):
    members = distinct(lambda: make_parallel(Gain(), 2))
    assert_same_call(stack(members), members, randn(5, 2, 4))
    assert calls[0] == (5, 2 * N, 4, 2 * N, 4)


@pytest.mark.parametrize("shift", [lambda x: 1, lambda x: x, lambda x: x.sum(), lambda x: x[0]])
def test_kernel_inside_a_hand_written_parent(calls, shift):
    def build():
        return Custom(lambda m, x: m.gain(m.fc(x), shift=shift(x)).view(-1), gain=Gain())

    assert_runs("vmap", build, randn(3, 4))


def test_kernel_inside_a_parent_gets_the_whole_batch(calls):
    assert_runs("vmap", lambda: Custom(lambda m, x: m.gain(x), gain=Gain()), randn(5, 4))
    assert set(calls) == {(5, N, 4, N, 4)}


def test_kernel_replaces_a_stock_one(calls):
    register_kernel(nn.ReLU)(lambda ensemble, x: torch.full_like(x, 7))
    assert (make_parallel(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), N)(torch.ones(2, N, 4)) == 7).all()


def test_kernel_needs_a_module_type():
    with pytest.raises(TypeError, match=r"subclass of nn\.Module"):
        register_kernel(Gain())


@functools.cache
def centred(base):
    def forward(self, x):
        y = base.forward(self, x)
        return y - y.mean(1, keepdim=True)

    return type("Centred", (base,), {"forward": forward})


@pytest.mark.parametrize(
    "build",
    [
        lambda: centred(nn.Linear)(4, 4),
        lambda: centred(layers.FC)(4, 4, torch.tanh, use_bn=True, use_ln=True),
        lambda: centred(nn.Sequential)(nn.Linear(4, 4), nn.ReLU()),
        lambda: centred(layers.Sequential)(layers.FC(4, 4), lambda x: x.flip(1)),
    ],
)
def test_the_forward_of_a_subclass_runs(build):
    assert_runs("vmap", build, randn(3, 4))
    for container in (nn.Sequential, layers.Sequential):
        members = distinct(lambda container=container: container(nn.Linear(4, 4), build(), nn.Tanh()))
        assert_same_call(stack(members), members, randn(3, 4))
    assert type(member(make_parallel(build(), N), 0)).__name__ == "Centred"


@pytest.mark.parametrize("base", [nn.Linear, layers.FC, nn.Tanh])
def test_the_call_of_a_subclass_runs(base):
    doubled = type("Doubled", (base,), {"__call__": lambda self, x: base.__call__(self, x).flip(1)})
    members = distinct(lambda: doubled() if base is nn.Tanh else doubled(4, 4))
    assert_same_call(stack(members), members, randn(3, 4))


def test_forward_replaced_on_an_instance():
    def build():
        layer = nn.Linear(4, 4)
        layer.forward = (lambda self, x: nn.Linear.forward(self, x).flip(1)).__get__(layer)
        return layer

    assert_runs("loop", build, randn(3, 4))
    assert_runs("loop", lambda: Custom(lambda m, x: m.part(x), part=build()), randn(3, 4))


class Accumulator(networks.Network):
    def __init__(self):
        super().__init__(TensorSpec((4,)), TensorSpec((4,)))
        self.encoder = networks.EncodingNetwork(TensorSpec((4,)), fc_layer_params=(4,))

    def forward(self, x, state=()):
        state = state + self.encoder(x)[0]
        return torch.cat([x, state], 1), state


def test_subclass_of_network():
    ensemble, x = assert_runs("vmap", Accumulator, randn(3, 4), randn(3, 4)), randn(3, 4)[:, 0]
    assert ensemble.state_spec.shape == (N, 4) and ensemble.output_spec.shape == (N, 8)
    plain = member(ensemble, 1)
    torch.testing.assert_close(ensemble(x)[0][:, 1], plain(x, plain.initial_state(3))[0])


class OptsIn(layers.FC):
    batched = True

    def forward(self, x):
        self.seen = x.shape
        return super().forward(x).cumsum(self.axis(0, x))


def test_subclass_that_handles_member_axes_itself():
    members = distinct(lambda: OptsIn(4, 4))
    ensemble = stack(members)
    assert_same_call(ensemble, members, randn(5, 4))
    assert type(ensemble) is OptsIn and ensemble.seen == (5, N, 4)


def test_opting_in_does_not_reach_a_later_forward():
    ensemble = make_parallel(centred(OptsIn)(4, 4), N)
    ensemble(torch.ones(5, N, 4))
    assert ensemble.seen == (5, 4)


def branch(m, x):
    return m.fc(x) if x.sum().item() > 0 else x


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Softmax(1)), "kernel"),
        (lambda: nn.LSTMCell(4, 2), "kernel"),
        (lambda: Custom(lambda m, x: m.norm(m.fc(x)).view(3, 2, 2), norm=nn.BatchNorm1d(4)), "vmap"),
        (lambda: Custom(lambda m, x: m.fc(x).sum()), "vmap"),
        (lambda: Custom(branch), "loop"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "vmap"),
    ],
)
@pytest.mark.parametrize("inner", [2, N])
def test_ensemble_of_ensembles(build, path, inner):
    members = [stack(distinct(build, inner)) for _ in range(N)]
    ensemble, x = stack(members), randn(3, inner, 4)
    wanted = [plain(x[:, i]) for i, plain in enumerate(members)]
    for got, *parts in zip(*[y if isinstance(y, tuple) else [y] for y in (ensemble(x), *wanted)], strict=True):
        torch.testing.assert_close(got, torch.stack(parts, 1 if parts[0].ndim > 1 else 0))
    assert path_of(ensemble).startswith(path)
    torch.testing.assert_close(member(ensemble, 1).state_dict(), members[1].state_dict())


def test_ensemble_of_ensembles_that_have_kept_state():
    def forward(m, x):
        m.total += x.sum().item()
        return x * m.total

    inner = make_parallel(Custom(forward, total=0.0), 2)
    inner(torch.tensor([[1.0, 2.0]]))
    assert stack([inner] * 3)(torch.ones(1, 3, 2)).tolist() == [[[2, 3]] * 3]
    assert make_parallel(inner, 3)(torch.ones(1, 3, 2)).tolist() == [[[1, 1]] * 3]  # new members


@pytest.mark.parametrize(
    ("head", "path"),
    [
        (lambda: make_parallel(layers.FC(4, 1), 2), "vmap"),
        (lambda: nn.Sequential(make_parallel(nn.Linear(4, 1), 2), make_parallel(nn.Tanh(), 2)), "vmap"),
        (lambda: make_parallel(Custom(branch), 2), "loop"),
    ],
)
def test_hand_written_model_with_heads(head, path):
    def forward(m, x):
        return m.heads(layers.make_parallel_input(m.fc(x), 2)).amin(1)

    members = distinct(lambda: Custom(forward, heads=head()))
    ensemble = stack(members)
    assert_same_call(ensemble, members, randn(3, 4))
    assert path_of(ensemble).startswith(path)
