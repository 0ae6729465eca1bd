"""The compiled MLP and product against ``torch.nn`` in float64, inside guards."""

import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import make_parallel
from alf_lite.errors import InputError
from alf_lite.kernels import linear, routine
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.cpu import launch, loading, mlp, mlp_plan
from alf_lite.kernels.linear import Block, chain
from tests.kernels.chains import (
    assert_near,
    callers,
    derivatives,
    each_member,
    random_blocks,
    size,
    strided,
    through,
    widen,
)
from tests.kernels.guards import guarded

pytestmark = pytest.mark.skipif(loading.obstacle(mlp.KERNELS) is not None, reason="no compiled kernels here")


def assert_agree(run, reference, x, blocks, g, order, threads):
    with guarded(threads) as made, torch.set_grad_enabled(order > 0):
        found = derivatives(run, x, blocks, g, order)
    assert made
    wanted = derivatives(reference, widen(x), [Block(*map(widen, block)) for block in blocks], g, order)
    assert_near(found, wanted, order)


@pytest.mark.parametrize("mode", ["all", "plain", "members", "rows"])
@pytest.mark.parametrize("threads", range(1, 9))
def test_random_chains(mode, threads, tuned, monkeypatch):
    rng = random.Random(f"{mode} {threads}")
    for case in range(10):
        monkeypatch.setattr(mlp, "STACK_FLOATS", mlp_plan.STACK_FLOATS * (case % 3 == 0))
        n, rows = size(rng, 6), rng.choice([size(rng, 20), size(rng, 600), size(rng, 600)])
        sizes = [size(rng, 90 if case else 700) for _ in range(rng.randint(2, 4))]
        order, middle = rng.choice([0, 1, 1, 1, 2]), [2] * (rng.random() < 0.2)
        rectified = order == 2 and rng.random() < 0.5
        options = {"kinds": (None, "relu"), "norms": 0} if rectified else {}
        blocks = random_blocks(rng, [] if mode == "plain" else [n], sizes, **options)
        index = torch.tensor([rng.randrange(n) for _ in range(rows if mode == "rows" else size(rng, 5))])
        lead = [rows, *{"all": [n], "members": [len(index)]}.get(mode, []), *middle]
        x = strided(rng, *lead, sizes[0], expand=True).requires_grad_(order == 2 or rng.random() < 0.5)
        run, reference = callers(mode, index)
        assert_agree(run, reference, x, blocks, strided(rng, *lead, sizes[-1], expand=True), order, threads)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_wide_relu_layers_to_the_third_order(order):
    rng = random.Random(order)
    blocks = random_blocks(rng, [1], [5, 512, 300], kinds=["relu"], norms=0) + random_blocks(
        rng, [1], [300, 2], [None], 0
    )
    x = torch.randn(210, 1, 5, requires_grad=order > 1)
    assert_agree(chain, each_member, x, blocks, torch.randn(210, 1, 2), order, 1)


@pytest.mark.parametrize("threads", range(1, 9))
def test_random_products(threads):
    rng = random.Random(threads)
    for case in range(25):
        batch, (m, k, n) = size(rng, 4), rng.sample([size(rng, 80), size(rng, 80), size(rng, 2500)], 3)
        a, x = strided(rng, batch, m, k * (case > 0), expand=True), strided(rng, batch, k * (case > 0), n, expand=True)
        with guarded(threads):
            found = routine.product(a, x)
        torch.testing.assert_close(found.double(), a.double() @ x.double(), rtol=1e-4, atol=2e-5 * k**0.5)


@pytest.mark.parametrize("name", FUSED)
def test_activations_are_accurate_at_every_scale(name):
    y, slope, wanted, wanted_slope = through(name, torch.cat([s * torch.logspace(-30, 6, 1500) for s in (1, -1)]))
    tail = 5e-7 * (wanted_slope < 0.4) if name == "gelu" else 0  # torch's own has no more digits there
    assert ((y - wanted).abs() <= 1e-6 * wanted.abs() + 1e-35 + tail).all()
    torch.testing.assert_close(slope, wanted_slope, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", FUSED)
def test_activations_treat_nan_infinity_and_zero_as_torch_does(name):
    y, slope, wanted, wanted_slope = through(name, torch.tensor([math.nan, math.inf, -math.inf, 0, 1e-42] * 16))
    torch.testing.assert_close(y, wanted, rtol=1e-6, atol=1e-44, equal_nan=True)
    torch.testing.assert_close(slope, wanted_slope, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["input", "weight"])
@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("name, norms", [("relu", 0), ("tanh", 0), ("silu", 1)])
def test_one_bad_number_spreads_just_as_in_torch(value, where, rows, name, norms):
    blocks = random_blocks(random.Random(1), [2], [19, 21, 18], [name], norms)
    x, g = torch.randn(rows, 2, 19, requires_grad=True), torch.randn(rows, 2, 18)
    (x if where == "input" else blocks[0].weight).data[0, 0, 13] = value
    for got, wanted in zip(*[derivatives(run, x, blocks, g, 1) for run in (chain, each_member)], strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4, equal_nan=True)


def test_layer_norm_keeps_its_digits_when_the_mean_is_large():
    x = torch.randn(9, 1, 500) + 1e4
    y = chain(x, [Block(torch.eye(500)[None], eps=1e-5)])
    torch.testing.assert_close(y.double(), F.layer_norm(x.double(), [500]), rtol=0, atol=1e-3)


def test_dropout_masks_are_fair_and_independent():
    blocks, x = [Block(torch.ones(3, 64, 1), dropout=0.25)], torch.ones(2000, 3, 1)
    first, second = chain(x, blocks), chain(x, blocks)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.mean()) == pytest.approx(1, abs=0.005)
    columns = torch.cat([first[1:], first[:-1], second[1:]], 1).flatten(1)
    assert (columns.T.corrcoef() - torch.eye(9 * 64)).abs().max() < 0.12
    twice = chain(x, [*blocks, Block(torch.eye(64).expand(3, 64, 64), dropout=0.25)])
    assert float((twice != 0).float().mean()) == pytest.approx(0.75**2, abs=0.005)
    assert not chain(x, [blocks[0]._replace(dropout=1.0)]).any()


@pytest.mark.parametrize("mode", ["all", "members", "rows"])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_use_the_mask_of_the_forward_pass(mode, order):
    index = torch.tensor([1, 1] if mode == "members" else [1, 0, 1] * 50)
    run, plain = callers(mode, index)
    lead = [150] if mode == "rows" else [150, 2]
    first, second = random_blocks(random.Random(0), [2], [4, 9, 3], ["tanh"], 1)
    torch.manual_seed(1)
    mask = run(torch.ones(*lead, 1), [Block(torch.ones(2, 9, 1), dropout=0.3)]).double()

    def reference(x, blocks):
        h = plain(x, [Block(*blocks[0][:2])]) * mask
        return plain(h, [blocks[0]._replace(weight=torch.eye(9).double().expand(2, 9, 9), bias=None), blocks[1]])

    x, g = torch.randn(*lead, 4, requires_grad=True), torch.randn(*lead, 3)
    torch.manual_seed(1)
    assert_agree(run, reference, x, [first._replace(dropout=0.3), second], g, order, 3)


@pytest.mark.parametrize("n, rows, workers", [(1, 256, 16), (5, 256, 2), (5, 256, 16), (7, 8000, 16), (256, 32, 16)])
def test_every_worker_gets_about_as_many_rows(n, rows, workers):
    layout = mlp_plan.Layout("all False None,0,0,0", (n, 256, 256), None, None, None)
    shares = mlp_plan.share_out(layout, (rows, n, 256), None, workers)
    loads = [sum(job.rows for job in share) for share in shares]
    assert len(loads) == workers
    assert max(loads) <= 1.15 * n * rows / workers


def test_one_seed_and_thread_count_give_one_result_from_any_python_thread():
    blocks = random_blocks(random.Random(0), [3], [20, 40, 5])
    x, g, results = torch.randn(300, 3, 20), torch.randn(300, 3, 5), []
    with guarded(4):
        threads = [threading.Thread(target=lambda: results.append(derivatives(chain, x, blocks, g, 1))) for _ in "abcd"]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_the_thread_count_may_change_before_backward():
    blocks = random_blocks(random.Random(0), [1], [20, 40, 5])

    def run(x, blocks):
        y = chain(x, blocks)
        torch.set_num_threads(2)
        return y

    assert_agree(run, each_member, torch.randn(300, 1, 20), blocks, torch.randn(300, 1, 5), 1, 7)


@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: setattr(t, "data", t.data[:, :-1].clone()),
        lambda t: setattr(t, "data", t.data[:-1].clone()),
        lambda t: setattr(t, "data", t.data.half()),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.untyped_storage().resize_(8),
    ],
    ids=["narrower", "fewer members", "half", "freed", "shrunk"],
)
@pytest.mark.parametrize("which", range(3))
def test_a_launch_refuses_memory_that_it_could_not_read(moment, spoil, which):
    tensors = x, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 2, 4), (2, 5, 4), (2, 5))]
    run = linear.prepare(x, [Block(weight, bias)])
    y = run(x)
    spoil(tensors[which])
    with pytest.raises(InputError):
        run(x[:, :1] if len(x) == 8 else x) if moment == "forward" else y.sum().backward()


@pytest.mark.parametrize("index", [[0, 2], [-1, 0], [0]])
def test_a_launch_refuses_an_index_that_does_not_fit(index):
    x = torch.randn(9, 2, 4)
    with pytest.raises(InputError):
        linear.prepare_members(x, [Block(torch.randn(2, 5, 4))])(x, torch.tensor(index))


def test_tensors_whose_memory_is_not_simply_their_values():
    negated = torch.randn(9, 2, 4, dtype=torch.complex64).conj().imag
    weight = torch.frombuffer(bytearray(161), dtype=torch.float32, offset=1).view(2, 5, 4).copy_(torch.randn(2, 5, 4))
    torch.testing.assert_close(chain(negated, [Block(weight)]), each_member(negated, [Block(weight.clone())]))


def test_large_buffers_are_ordinary_tensors():
    assert launch.empty(3 << 20).fill_(1).sum() == 3 << 20


@pytest.mark.parametrize("inference", [False, True])
def test_a_frozen_first_layer_does_not_hold_on_to_its_input(inference):
    ensemble = make_parallel(nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1)), 3)
    ensemble[0].requires_grad_(False)
    with torch.inference_mode(inference):
        x = torch.randn(16, 3, 5)
    (expected,) = torch.autograd.grad(ensemble(x.clone()).sum(), ensemble[2].weight)
    y = ensemble(x)
    with torch.inference_mode(inference):
        x.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), ensemble[2].weight)[0], expected)
