"""``call_members`` and ``route`` against the plain members."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils._python_dispatch import TorchDispatchMode

from alf_lite import (
    InputError,
    Shared,
    call_members,
    layers,
    make_parallel,
    member,
    networks,
    route,
    select,
    stack,
)
from alf_lite.core import axes
from alf_lite.core.record import shape_of
from alf_lite.members import routing
from tests import probes
from tests.by_member import Custom
from tests.catalogue import ACTION, CASES, OBSERVATION
from tests.probes import every_third

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


def multipliers(n):
    """Member i multiplies by i + 1."""
    ensemble = make_parallel(nn.Linear(1, 1, bias=False), n)
    ensemble.load_state_dict({"weight": torch.arange(1.0, n + 1).view(n, 1, 1)})
    return ensemble


class Counter(nn.Module):
    """Keeps its state in a plain attribute, a list, a tensor attribute and a buffer that it rebinds."""

    def __init__(self):
        super().__init__()
        self.calls, self.sizes, self.last = 0, [], torch.zeros(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.last, self.total = x.detach(), self.total + x.detach().sum()
        return x * self.calls


def facts(ensemble):
    members = [member(ensemble, i) for i in range(shape_of(ensemble)[0])]
    return [(m.calls, m.sizes, m.last.flatten().tolist(), m.total.item()) for m in members]


def test_the_worked_examples():
    assert route(multipliers(3), [2, 0, 0, 1, 2, 2, 0], torch.ones(7, 1))[:, 0].tolist() == [3, 1, 1, 2, 3, 3, 1]
    assert call_members(multipliers(7), [5, 1], torch.ones(1, 2, 1)).flatten().tolist() == [6, 2]


@pytest.mark.parametrize("name", every_third(CASES, 1))
def test_call_members_equals_a_selection(name):
    ensemble, _ = probes.build(name)
    chosen, rest = select(ensemble, [2, 0]), copy.deepcopy(dict(ensemble.named_buffers()))
    args = probes.draw(name, chosen)
    wanted = probes.observe(chosen, args)
    got = probes.observe(ensemble, args, lambda *args: call_members(ensemble, torch.tensor([2, 0]), *args))
    assert not any(grad[1].any() for grad in got["gradients"].values())
    probes.assert_equal({k: t[1] for k, t in got["buffers"].items()}, {k: t[1] for k, t in rest.items()})
    for kind in ("gradients", "buffers"):
        got[kind] = {key: tensor[[2, 0]] for key, tensor in got[kind].items()}
    probes.assert_close(got, wanted)
    probes.assert_close([p[[2, 0]] for p in ensemble.parameters()], list(chosen.parameters()))


@pytest.mark.parametrize("name", every_third(CASES, 1))
def test_route_gives_each_member_its_own_rows(name):
    ensemble, _ = probes.build(name)
    index = torch.tensor([2, 0, 0, 2, 0, 2, 0])
    members = [member(ensemble, i) for i in range(3)]
    args = probes.draw(name, members[0], 7)
    got = route(ensemble, index, *args)
    losses = []
    for i in (0, 2):

        def rows(x, axis, i=i):
            return x.index_select(axis, (index == i).nonzero()[:, 0])

        wanted = members[i](*axes.map_arguments(ensemble, rows, args, {})[0])
        probes.assert_close(probes.values(axes.map_results(ensemble, rows, got)), probes.values(wanted))
        losses.append(probes.loss_of(wanted))
    for loss in (probes.loss_of(got), *losses):
        if getattr(loss, "requires_grad", False):
            loss.backward()
    for i, plain in enumerate(members):
        gradients = [probes.gradient(p)[i] for p in ensemble.parameters()]
        probes.assert_close(gradients, [probes.gradient(p) for p in plain.parameters()])
        probes.assert_close({k: t[i] for k, t in ensemble.state_dict().items()}, dict(plain.state_dict()))


@pytest.mark.parametrize(
    "indices",
    [[2, -3], (2, 0), range(2, -1, -2), np.array([2, 0]), torch.tensor([-1, 0]), torch.tensor([2, 0]).byte()],
    ids=repr,
)
def test_kinds_of_index(indices):
    assert call_members(multipliers(3), indices, torch.ones(1, 2, 1)).flatten().tolist() == [3, 1]
    assert route(multipliers(3), indices, torch.ones(2, 1)).flatten().tolist() == [3, 1]


def test_a_repeated_index_adds_gradients_and_keeps_the_last_update():
    ensemble = multipliers(3)
    call_members(ensemble, [1, 1, 1, 2], torch.arange(4.0).view(1, 4, 1)).sum().backward()
    assert ensemble.weight.grad.flatten().tolist() == [0, 3, 3]
    norm = make_parallel(nn.BatchNorm1d(1), 3)
    call_members(norm, [1, 0, 1], torch.tensor([10.0, 20, 30]).expand(2, 3)[..., None])
    assert norm.running_mean.flatten().tolist() == pytest.approx([2, 3, 0])
    assert norm.num_batches_tracked.tolist() == [1, 1, 0]


def test_an_earlier_graph_stays_valid():
    ensemble = make_parallel(layers.FC(4, 4, use_bn=True), 3)
    first = ensemble(torch.randn(5, 3, 4))
    second = call_members(ensemble, [1], torch.randn(5, 1, 4))
    (first.sin().sum() + second.sin().sum()).backward()
    assert ensemble.bn.num_batches_tracked.tolist() == [1, 2, 1]


def test_state_outside_buffers_reaches_only_the_called_members():
    ensemble = make_parallel(Counter(), 3)
    call_members(ensemble, [2], torch.full((1, 1, 1), 5.0))
    assert route(ensemble, [2, 0, 2], torch.tensor([[1.0], [2.0], [3.0]])).flatten().tolist() == [2, 2, 6]
    assert facts(ensemble) == [(1, [1], [2], 2), (0, [], [0], 0), (2, [1, 2], [1, 3], 9)]
    assert ensemble(torch.ones(1, 3, 1)).flatten().tolist() == [2, 1, 3]


def test_state_outside_buffers_survives_a_compiled_call():
    ensemble = make_parallel(Counter(), 3)
    compiled = torch.compile(lambda index, x: call_members(ensemble, index, x), backend="eager")
    for _ in range(2):
        compiled(torch.tensor([2]), torch.ones(1, 1, 1))
    assert facts(ensemble) == [(0, [], [0], 0), (0, [], [0], 0), (2, [1, 1], [1], 2)]


def test_members_never_share_a_helper_object():
    def count(self, x):
        self.helper.calls += 1
        return x * self.helper.calls

    ensemble, ones = make_parallel(Custom(count, helper=SimpleNamespace(calls=0)), 3), torch.ones(1, 3, 1)
    call_members(ensemble, [0], ones[:, :1])
    assert call_members(ensemble, [1, 0, 0], ones).flatten().tolist() == [1, 2, 2]
    assert select(ensemble, [0, 0, 2])(ones).flatten().tolist() == [3, 3, 1]
    assert ensemble(ones).flatten().tolist() == [3, 2, 1]


def clamp_data(self, x):
    self.fc.weight.data.clamp_(-0.01, 0.01)
    return self.fc(x)


def clamp_without_grad(self, x):
    with torch.no_grad():
        self.fc.weight.clamp_(-0.01, 0.01)
    return self.fc(x)


@pytest.mark.parametrize("function", [clamp_data, clamp_without_grad])
def test_a_forward_that_writes_its_weights(function):
    ensemble = make_parallel(Custom(function), 3)
    call_members(ensemble, [1], torch.randn(2, 1, 4)).sum().backward()
    assert (ensemble.fc.weight.abs().amax((1, 2)) <= 0.01).tolist() == [False, True, False]


def test_a_subclass_that_batches_itself_keeps_its_buffer_updates():
    class Tally(layers.Identity):
        batched = True

        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += len(x)
            return x

    ensemble = make_parallel(Tally(), 3)
    route(ensemble, [2, 2, 0], torch.ones(3, 1))
    assert ensemble.seen.tolist() == [1, 0, 2]


@pytest.mark.parametrize("clear", [False, True])
def test_some_members_cannot_reshape_or_clear_a_buffer(clear):
    def grow(self, x):
        self.count += 1
        self.table = None if clear else x[0].detach()
        return x

    module = Custom(grow)
    module.register_buffer("count", torch.zeros(()))
    module.register_buffer("table", torch.zeros(1))
    ensemble = make_parallel(module, 3)
    with pytest.raises(ValueError, match="cannot give the buffer 'table' a new shape"):
        call_members(ensemble, [1], torch.ones(2, 1, 4))
    assert not ensemble.count.any()


def test_shared_input_keywords_and_arguments_without_a_batch():
    critics = networks.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=(5,)).make_parallel(4)
    x = torch.randn(2, 4), torch.randn(2, 2)
    probes.assert_close(call_members(critics, [3, 1], x)[0], critics(x)[0][:, [3, 1]])
    ensemble = make_parallel(Custom(lambda self, x, *, index, scale: self.fc(x)[:, index] * scale), 3)
    got = route(ensemble, [2, 0], x[0], index=Shared(torch.tensor([3, 1, 1])), scale=2)
    wanted = [member(ensemble, i).fc(row)[[3, 1, 1]] * 2 for i, row in zip([2, 0], x[0], strict=True)]
    probes.assert_close(got, torch.stack(wanted))


def test_routed_distributions_sample_and_score_by_row():
    ensemble = make_parallel(Custom(lambda self, x: Normal(self.fc(x), 2.0)), 3)
    index, x = [1, 1, 2, 1], torch.randn(4, 4)
    got = route(ensemble, index, x)
    sample = got.rsample()
    wanted = [member(ensemble, i)(x[b]).log_prob(sample[b]) for b, i in enumerate(index)]
    probes.assert_close(got.log_prob(sample), torch.stack(wanted))


@pytest.mark.parametrize("name", ["FC", "FC-use_bn", "LSTMCell", "nn.LSTM", "DynamicsNetwork-prob", "foreign-critic"])
def test_routing_no_rows(name):
    ensemble, _ = probes.build(name)
    plain, before = member(ensemble, 0).eval(), copy.deepcopy(ensemble.state_dict())
    args = probes.draw(name, plain, 0)
    probes.assert_equal(probes.values(route(ensemble, [], *args)), probes.values(plain(*args)))
    probes.assert_equal(ensemble.state_dict(), before)


class Largest(TorchDispatchMode):
    """Records the most elements in any result."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("counts", [[4000] + [1] * 199, [4000 // 2**i for i in range(200)], range(200)], ids=len)
def test_uneven_routing_takes_linear_memory(counts):
    index = torch.arange(200).repeat_interleave(torch.tensor(counts))
    index = index[torch.randperm(len(index))]
    ensemble, x = multipliers(200), torch.randn(len(index), 1)
    with Largest() as largest:
        got = route(ensemble, index, x)
    probes.assert_close(got, x * (index[:, None] + 1))
    assert largest.size < 1.5 * len(index)


@pytest.mark.parametrize("spare", [0, 512])
def test_nan_stays_in_its_row_and_member(spare, monkeypatch):
    monkeypatch.setattr(routing, "_SPARE_ROWS", spare)
    ensemble = multipliers(3)
    y = route(ensemble, [0, 1, 0, 0, 2], torch.tensor([[torch.nan], [1], [1], [1], [1]]))
    y.sum().backward()
    assert y[1:, 0].tolist() == [2, 1, 1, 3]
    assert ensemble.weight.grad[1:].flatten().tolist() == [1, 1]


@pytest.mark.parametrize("function", [call_members, route])
@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 3], IndexError, "index 3 is out of range for an ensemble of 3"),
        (torch.tensor([0, 3]), IndexError, "index 3 is out of range"),
        (torch.tensor([-4, 0]), IndexError, "index -4 is out of range"),
        ([0, 1.0], TypeError, "must be an integer"),
        ([True, False], TypeError, "must be an integer"),
        (torch.tensor([True, False]), TypeError, "must be integers"),
        (torch.zeros(2), TypeError, "must be integers"),
        (torch.zeros(2, 1).long(), TypeError, "along one axis"),
        (1, TypeError, "sequence of integers"),
    ],
)
def test_bad_indices(function, indices, error, message):
    ensemble = make_parallel(nn.BatchNorm1d(2), 3)
    with pytest.raises(error, match=message):
        function(ensemble, indices, torch.randn(2, 2, 2))
    assert not ensemble.num_batches_tracked.any()


def test_other_mistakes():
    for function in (call_members, route):
        with pytest.raises(TypeError, match="expected an ensemble, got a plain Linear"):
            function(nn.Linear(1, 1), [0], torch.ones(1, 1))
    with pytest.raises(ValueError, match="at least one index"):
        call_members(multipliers(3), [], torch.ones(1, 0, 1))
    with pytest.raises(InputError, match=r"expected input \[B, 2, ...\].*got \[1, 3, 1\]"):
        call_members(multipliers(3), [0, 1], torch.ones(1, 3, 1))
    with pytest.raises(InputError, match=r"2 indices.*got input \[3, 1\]"):
        route(multipliers(3), [0, 1], torch.ones(3, 1))
    with pytest.raises(ValueError, match=r"an output for each row, but a member returned \[\] for 2 rows"):
        route(stack([torch.sum] * 2), [0, 0], torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"returned \[3\] for 2 rows"):
        route(stack([lambda x: x.sum(0)] * 2), [0, 0], torch.ones(2, 3))


def test_calls_without_gradients_follow_the_members_and_their_changes():
    def forward(m, x, count):
        m.calls += count
        return m.net(x) * m.calls, m.gain

    def build():
        return Custom(
            forward, calls=1, net=nn.Sequential(nn.Linear(4, 2), nn.Tanh()), gain=nn.Parameter(torch.randn(()))
        )

    ensemble, x, results = make_parallel(build, 3), torch.randn(2, 2, 4), []
    with torch.no_grad():
        for indices, count in (([0, 1], 0), ([2, 0], 0), ([1, 2], 0), ([2, 1], 1), ([0, 1], 0)):
            ensemble.net[0].weight.add_(0.1)
            wanted = select(ensemble, indices)(x, count)
            results.append((call_members(ensemble, indices, x, count), wanted))
    probes.assert_close(*zip(*results, strict=True))
    assert [member(ensemble, i).calls for i in range(3)] == [1, 2, 2]


@pytest.mark.parametrize("function", [call_members, route])
def test_dropout_is_the_same_with_and_without_gradients(function):
    """Reentrant checkpointing relies on this."""
    ensemble = make_parallel(layers.Sequential(layers.FC(4, 16, torch.relu, dropout=0.5), layers.FC(16, 2)), 3)
    x, results = torch.randn(4, 4, 4), []
    for mode in (torch.no_grad, torch.enable_grad):
        torch.manual_seed(1)
        with mode():
            results.append(function(ensemble, [2, 0, 1, 2], x))
    probes.assert_close(*results)


def test_route_keeps_a_softmax_over_rows_within_each_member():
    scores = layers.Sequential(layers.FC(4, 1), layers.Reshape(()), nn.Softmax(-1))
    ensemble, index = make_parallel(scores, 3), torch.tensor([0, 1, 1, 1, 2, 2])
    totals = torch.zeros(3).index_add(0, index, route(ensemble, index, torch.randn(6, 4)))
    torch.testing.assert_close(totals, torch.ones(3))
