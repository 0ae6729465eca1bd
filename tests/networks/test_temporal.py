"""Networks with a state, and ``unroll``."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_lite import TensorSpec, make_parallel_input, stack
from alf_lite import layers as L
from alf_lite import networks as N
from alf_lite.core.graph import clone, scratch_copy
from alf_lite.core.values import join, map_tensors, tensors_in
from tests.catalogue import CASES

NETWORKS = {name: net for name, case in CASES.items() if isinstance(net := case.build(), N.Network)}
SCALAR = TensorSpec(())
COUNTING = torch.arange(1.0, 6).view(5, 1)


@pytest.mark.parametrize(
    ("mode", "sliding", "wanted"),
    [
        ("skip", False, [[0, 1], [0, 1], [1, 3], [1, 3], [3, 5]]),
        ("avg", False, [[0, 0], [0, 1.5], [0, 1.5], [1.5, 3.5], [1.5, 3.5]]),
        ("max", False, [[0, 0], [0, 2], [0, 2], [2, 4], [2, 4]]),
        ("avg", True, [[0, 0.5], [0, 1.5], [0.5, 2.5], [1.5, 3.5], [2.5, 4.5]]),
        ("skip", True, [[0, 1], [0, 2], [1, 3], [2, 4], [3, 5]]),
        ("max", True, [[0, 1], [0, 2], [1, 3], [2, 4], [3, 5]]),
    ],
)
def test_temporal_pool(mode, sliding, wanted):
    pool = N.TemporalPool((), 2, 2, mode=mode, sliding=sliding)
    assert pool.unroll(COUNTING)[0][:, 0].tolist() == wanted
    assert pool.make_parallel(3).unroll(COUNTING)[0][:, 0, 2].tolist() == wanted


@pytest.mark.parametrize("mode", ["skip", "avg", "max"])
def test_a_window_of_one_stacks_frames(mode):
    assert N.TemporalPool((), 3, mode=mode).unroll(COUNTING)[0][[0, 4], 0].tolist() == [[0, 0, 1], [3, 4, 5]]


def test_the_maximum_of_negative_values():
    assert N.TemporalPool((), 1, 2, mode="max").unroll(-COUNTING)[0].flatten().tolist() == [0, -1, -1, -3, -3]


def test_each_row_and_member_counts_its_own_steps():
    pool, x = N.TemporalPool((), 1, 2).make_parallel(2), torch.ones(2)
    _, state = pool(x)
    for part in tensors_in(state):
        part[0, 1] = 0
    assert pool(2 * x, state)[0].squeeze(2).tolist() == [[1, 2], [1, 1]]


def test_frames_keep_their_dtype():
    y, _ = N.TemporalPool([2, 2], 3, 2, "uint8", "max")(torch.ones(5, 2, 2, dtype=torch.uint8))
    assert (y.shape, y.dtype) == ((5, 3, 2, 2), torch.uint8)


@pytest.mark.parametrize(
    ("delay", "wanted", "state"),
    [(0, [1, 2, 3, 4, 5], ()), (1, [0, 1, 2, 3, 4], COUNTING[4]), (3, [0, 0, 0, 1, 2], tuple(COUNTING[2:]))],
)
def test_delay(delay, wanted, state):
    y, last = N.Delay(SCALAR, delay).unroll(COUNTING)
    assert y.flatten().tolist() == wanted
    assert_close(last, state)


@pytest.mark.parametrize("net", [N.Delay(SCALAR), N.Delay(SCALAR, 2), N.TemporalPool((), 2, 2, mode="max")])
def test_the_state_does_not_share_memory_with_the_input(net):
    x = torch.ones(3)
    _, state = net.make_parallel(2)(x)
    before = map_tensors(clone, state)
    x.fill_(7)
    assert_close(state, before)


def test_echo():
    pairs = N.Sequential(L.AddN(), L.Branch(L.Scale(10), L.Identity()), input_tensor_spec=(SCALAR, SCALAR))
    dicts = N.Sequential(
        L.AddN(), L.Branch(output=L.Scale(10), echo=L.Identity()), input_tensor_spec={"input": SCALAR, "echo": SCALAR}
    )
    for echo in map(N.Echo, (pairs, dicts)):
        assert (echo.input_tensor_spec, echo.state_spec) == (SCALAR, ((), SCALAR))
        y, state = echo.unroll(COUNTING)
        assert y.flatten().tolist() == [10, 30, 60, 100, 150]
        assert_close(state, ((), torch.tensor([15.0])))


def test_lstm_cell_with_zero_weights():
    cell = N.LSTMCell(3, 2)
    for parameter in cell.parameters():
        nn.init.zeros_(parameter)
    x, state = torch.ones(1, 3), (torch.zeros(1, 2), torch.tensor([[1.0, 2]]))
    h, c = torch.tensor([[0.231059, 0.380797]]), torch.tensor([[0.5, 1]])
    assert_close(cell(x, state), (h, (h, c)))
    assert_close(stack([cell, cell])(x, make_parallel_input(state, 2)), make_parallel_input((h, (h, c)), 2))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_cells_equal_torch(name):
    ours, theirs = getattr(N, name)(4, 3), getattr(nn, name)(4, 3)
    ours.load_state_dict(theirs.state_dict())
    x, state, wanted = torch.randn(6, 5, 4), None, None
    for step in x:
        (y, state), wanted = ours(step, state), theirs(step, wanted)
        assert_close((y, state), (tensors_in(wanted)[0], wanted))
    assert_close(ours.unroll(x)[1], wanted)


def loop(net, inputs, state, reset):
    outputs = []
    for t, row in enumerate(reset):
        state = map_tensors(lambda s, row=row: (s.transpose(0, -1) * ~row).transpose(0, -1), state)
        y, state = net(map_tensors(lambda x, t=t: x[t], inputs), state)
        outputs.append(y)
    return join(outputs, 0), state


def observe(run, net, *args):
    """The outputs and last state, their gradients with respect to everything, and the buffers."""
    net, args = scratch_copy(net), map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point()), args)
    results = tensors_in(run(net, *args))
    sources = [x for x in (*tensors_in(args), *net.parameters()) if x.requires_grad]
    loss = sum(y.sin().sum() for y in results if y.requires_grad)
    return results, torch.autograd.grad(loss, sources, materialize_grads=True) if loss else (), list(net.buffers())


def check_unroll(name, sizes):
    net, steps = CASES[name].build().train(not CASES[name].random), [CASES[name].args(4)[0] for _ in range(6)]
    for n in sizes:
        net = net.make_parallel(n)
        steps = [join([step, *steps[: n - 1]], 1) for step in steps]
    inputs, reset = join(steps, 0), torch.rand(6, 4) < 0.3
    reset[0, 0] = reset[-1, 1] = True
    with torch.no_grad():
        _, state = scratch_copy(net)(steps[0], net.initial_state(4))
    got, wanted = (observe(run, net, inputs, state, reset) for run in (type(net).unroll, loop))
    assert_close(got, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sizes", [(), (3,), (3, 2)], ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_unroll_equals_a_loop(name, sizes):
    check_unroll(name, sizes)


@pytest.mark.parametrize("sizes", [(), (3,), (3, 2)], ids=str)
@pytest.mark.parametrize("name", [name for name, net in NETWORKS.items() if net.is_rnn and list(net.parameters())])
def test_unroll_on_the_tuned_kernels_equals_a_loop(name, sizes, tuned):
    check_unroll(name, sizes)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "Sequential-skip", "TemporalPool"])
def test_a_reset_clears_nan_and_shared_input_needs_no_copy(name, tuned):
    ensemble, x, reset = CASES[name].build().make_parallel(3), torch.randn(5, 3, 4), torch.zeros(5, 3, dtype=torch.bool)
    x[0], reset[1] = torch.nan, True
    y, state = ensemble.unroll(x, reset=reset)
    assert_close((map_tensors(lambda y: y[1:], y), state), ensemble.unroll(torch.stack([x[1:]] * 3, 2)))


def test_a_hook_sees_every_step():
    net, calls = N.Sequential(L.FC(4, 4), N.GRUCell(4, 2)), []
    for step in net:
        step.register_forward_hook(lambda module, args, output: calls.append(args[0].shape))
    net.unroll(torch.randn(3, 5, 4))
    assert calls == [(5, 4)] * 6
