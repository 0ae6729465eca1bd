"""The portable recurrent kernel against ``torch.nn``, with and without the fused cells of a GPU."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import alf_lite
from alf_lite import networks
from alf_lite.core.values import tensors_in
from alf_lite.testing import assert_parallel_equivalent
from benchmarks.fused_cells import stand_ins
from benchmarks.host import OperatorCounter
from tests.by_member import Custom

CELLS = [networks.LSTMCell, networks.GRUCell]


class Calls(TorchDispatchMode):
    """Records each operator's name and its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, args[0] if args else None))
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["formulas", "fused cells"])
def cells(request):
    with stand_ins("CPU") if request.param == "fused cells" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_the_laws_hold(cells, kind, bias):
    state = torch.randn(2, 4, 5, 3).double()
    module, x = kind(4, 3, 2, bias, bidirectional=True).double(), torch.randn(3, 5, 4).double()
    assert_parallel_equivalent(module, x, args=(tuple(state) if kind is nn.LSTM else state[0],))


@pytest.mark.parametrize("kind", CELLS)
def test_resets_through_the_fused_cells(kind):
    ensemble, x = kind(4, 3).double().make_parallel(2), torch.randn(5, 6, 2, 4).double().requires_grad_()
    reset, found = torch.rand(5, 6) < 0.3, []
    for context in (contextlib.nullcontext(), stand_ins("CPU")):
        with context, Calls() as calls:
            outputs = tensors_in(ensemble.unroll(x, reset=reset))
            loss = sum(y.sin().sum() for y in outputs)
            found.append([outputs, torch.autograd.grad(loss, [x, *ensemble.parameters()])])
    assert sum(name.startswith("_thnn_fused") for name, _ in calls.seen) == 10
    assert_close(*found)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("resets, most", [(False, 2), (True, 4)])
def test_operators_in_a_step_on_a_gpu(kind, resets, most):
    ensemble, counts = kind(4, 3).make_parallel(2).to("meta"), []
    for steps in (2, 12):
        x, reset = torch.empty(steps, 6, 4, device="meta"), torch.empty(steps, 6, dtype=torch.bool, device="meta")
        with stand_ins("Meta"), OperatorCounter() as counter:
            ensemble.unroll(x, reset=reset if resets else None)
        counts.append(counter.count)
    assert counts[1] - counts[0] <= 10 * most
    state = ensemble(x[0])[1]
    with stand_ins("Meta"), OperatorCounter() as counter:
        ensemble(x[0], state)
    assert counter.count <= 4


@pytest.mark.parametrize("kind", CELLS)
def test_the_meta_device_runs_without_stand_ins(kind):
    ensemble = kind(4, 3).make_parallel(2).to("meta")
    ensemble.unroll(torch.empty(3, 6, 4, device="meta"))[0].sum().backward()
    assert ensemble.weight_hh.grad.shape == ensemble.weight_hh.shape


@pytest.mark.parametrize("kind", CELLS)
def test_autocast_casts_the_weights_once(cells, kind):
    ensemble, x = kind(4, 3).make_parallel(2), torch.randn(7, 6, 4)
    with torch.autocast("cpu"), Calls() as calls:
        y = ensemble.unroll(x)[0]
    for weight in (ensemble.weight_hh, ensemble.weight_ih):
        assert sum(name == "_to_copy" and t.data_ptr() == weight.data_ptr() for name, t in calls.seen) == 1
    assert_close(y.float(), ensemble.unroll(x)[0], rtol=0, atol=0.03)


@pytest.mark.parametrize("hand_written", [False, True])
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_autocast_gives_the_plain_dtype(kind, dtype, onednn, hand_written, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    is_cell = "Cell" in kind.__name__
    x, plain = torch.randn((5, 4) if is_cell else (3, 5, 4)), kind(4, 3) if is_cell else kind(4, 3, batch_first=True)
    x, plain = x.to(dtype), Custom(lambda self, x: self.rnn(x), rnn=plain) if hand_written else plain
    ensemble = alf_lite.stack([plain, plain])
    with torch.autocast("cpu"):
        got = {y.dtype for y in tensors_in(ensemble(alf_lite.make_parallel_input(x, 2)))}
        if kind is nn.LSTM and onednn and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            wanted = {torch.bfloat16}  # what autocast gives oneDNN's LSTM, which this processor cannot run
        else:
            wanted = {y.dtype for y in tensors_in(plain(x))}
    assert got == wanted
