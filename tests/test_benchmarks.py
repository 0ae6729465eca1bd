"""Every contender of the benchmark computes the same thing. Nothing here depends on a time."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import blas, ensembles, fused_cells, host, peers, report, timing, workloads
from benchmarks.families import MLP, Convolutions, FrameStack, MLPWithPrior, Recurrence
from benchmarks.modules import CrossQ, Residual, Transformer
from benchmarks.workloads import Workload

CPU = torch.device("cpu")
SMALL = MLP((5, 8, 8, 1))
TINY = [
    Workload("critic", "a", 3, 4, SMALL, ("network", "layers", "nn.Sequential", "hand-written"), actions=2, targets=2),
    Workload("norm", "a", 3, 4, MLP((5, 8, 2), "mish", norm=True), ("network", "gin", "hand-written"), shared=False),
    Workload("diversity", "a", 3, 4, SMALL, actions=2, diversity=True, timings=workloads.TIMINGS[1:]),
    Workload("prior", "a", 3, 4, MLPWithPrior((5, 8, 2))),
    Workload("convs", "a", 3, 4, Convolutions((2, 7, 7), [(3, 3, 2), (2, 2, 1)]), ("network", "nn.Sequential")),
    Workload("lstm", "a", 3, 4, Recurrence("LSTM", 2, 5, 6), ("network", "module")),
    Workload("gru", "a", 3, 4, Recurrence("GRU", 2, 5, 6)),
    Workload("frames", "a", 3, 4, FrameStack((8, 6, 2))),
    Workload("transformer", "a", 3, 4, Transformer((3, 8)), ("module",)),
    Workload("crossq", "a", 3, 4, CrossQ((5, 16, 16, 1)), ("module", "layers")),
    Workload("residual", "a", 3, 4, Residual(5, 4, 2), ("module",)),
]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """One call a turn, and only the peers that the test extra installs."""
    monkeypatch.setattr(timing, "_TURN", 1e-9)
    for name in ("jax", "tensordict"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.name)
def test_the_contenders_agree_and_absent_ones_are_reported(workload):
    result = ensembles.measure(workload, CPU, rounds=1, compiled=False)
    assert set(result.seconds["update"]) >= {"loop", *workload.interfaces}
    has_buffers = workload.name in ("crossq", "residual")
    assert has_buffers or f"TensorDict on {workload.name}: missing" in report.absences([result])
    assert "by hand" not in result.absent
    assert workload.name in report.workloads([result], rate=1e9)


def test_a_wrong_contender_is_an_error(monkeypatch):
    monkeypatch.setattr(peers, "joined", lambda inputs: torch.cat(list(inputs)[::-1], -1))
    with pytest.raises(RuntimeError, match="network on critic disagrees"):
        ensembles.measure(TINY[0], CPU, rounds=1, compiled=False)


def test_unseen_shapes_follow_their_seed():
    first, again, other = ([workload.name for workload in workloads.unseen(seed, 6)] for seed in (1, 1, 2))
    assert first == again != other


def test_a_run_survives_a_failing_row_and_fills_the_page(monkeypatch, tmp_path, capsys):
    broken = Workload("broken", "a", 3, 4, SMALL, ("gin",), actions=2)
    monkeypatch.setattr(workloads, "NAMED", [broken, TINY[1]])
    monkeypatch.setattr(blas, "rates", lambda device: {"torch": 1e9, "torch" + blas.SUFFIX: 2e9})
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- workloads -->\nold\n<!-- end -->\nafter\n")
    assert command.main(["--only", "a", "--rounds", "1", "--no-compile", "--times", "--write", str(page)])
    printed, written = capsys.readouterr().out, page.read_text()
    assert "**broken** fails" in printed and "by hand on oneDNN" in printed
    assert "| norm " in written and "old" not in written and written.endswith("<!-- end -->\nafter\n")
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_the_host_table_counts_the_peers_operators(monkeypatch):
    monkeypatch.setattr(host, "_ROWS", host._ROWS[:1])
    rows = {tuple(row[:2]): row[2] for row in host.measure(CPU, 1)}
    assert rows["REDQ", "by hand"] == "6 / 23 / 40"
    assert rows["REDQ", "alf_lite, network"].startswith("6 / 23 /")


@pytest.mark.parametrize("workload", TINY[5:7], ids=lambda workload: workload.name)
def test_the_peer_on_fused_cells_agrees(workload):
    arguments = workload, *ensembles.prepare(workload, CPU)
    with fused_cells.stand_ins("CPU"):
        got = peers._by_hand(*arguments, step=workload.family.fused_step).results()
    torch.testing.assert_close(got, peers._loop(*arguments).results(), rtol=1e-4, atol=1e-5)


def test_the_graphed_peer_captures_once_and_draws_targets_outside_the_graph(monkeypatch):
    cuda = mock.MagicMock(**{"graph.return_value": contextlib.nullcontext()})
    for name in ("Stream", "stream", "current_stream", "CUDAGraph", "graph", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    inner = peers._by_hand(TINY[0], *ensembles.prepare(TINY[0], CPU))
    peer, inner.update, drawn = peers.Graphed(inner), mock.Mock(), set()
    for _ in range(30):
        peer.update()
        drawn.add(tuple(peer.some.tolist()))
    assert (cuda.graph.call_count, cuda.CUDAGraph().replay.call_count) == (1, 30)
    assert all(call.args[0] is peer.some for call in inner.update.call_args_list) and len(drawn) > 1


def test_results_are_copies_that_a_replay_cannot_overwrite():
    peer, output = peers._by_hand(TINY[0], *ensembles.prepare(TINY[0], CPU)), torch.ones(3)
    peer.forward = lambda: output
    assert peer.results()[0].data_ptr() != output.data_ptr()
