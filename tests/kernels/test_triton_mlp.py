"""The Triton MLP against ``torch.nn`` in float64, inside guards."""

import math
import random

import pytest
import torch

from alf_lite.errors import InputError
from alf_lite.kernels import linear
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.cuda import launch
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
from tests.kernels.on_triton import DEVICE, launches, needs_triton

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def seen():
    with launches() as names:
        yield names


def assert_agree(run, reference, x, blocks, g, order):
    with torch.set_grad_enabled(order > 0):
        found = derivatives(run, x, blocks, g, order)
    assert_near(found, derivatives(reference, widen(x), [Block(*map(widen, b)) for b in blocks], g, order), order)


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed, seen):
    rng = random.Random(seed)
    mode, order = "members" if seed % 4 == 3 else "all", [1, 0, 1, 1, 2, 1][seed % 6]
    n, rows = size(rng, 3), rng.choice([size(rng, 20), size(rng, 150)])
    sizes = [rng.choice([size(rng, 90), 8 * size(rng, 40)]) for _ in range(rng.randint(2, 4))]
    blocks = random_blocks(rng, [n], sizes, **({"kinds": (None, "relu"), "norms": 0} if seed % 12 == 4 else {}))
    index = torch.tensor([rng.randrange(-n, n) for _ in range(9 if seed % 8 == 3 else size(rng, 3))], device="cpu")
    index = index.to(DEVICE) if seed % 3 == 1 else index
    if mode == "members":
        blocks = [Block(*[t.detach() if torch.is_tensor(t) else t for t in block]) for block in blocks]
    lead = [rows, n if mode == "all" else len(index), *[2] * (rng.random() < 0.2)]
    x = strided(rng, *lead, sizes[0], expand=True).requires_grad_(order == 2 or rng.random() < 0.5)
    assert_agree(*callers(mode, index), x, blocks, strided(rng, *lead, sizes[-1], expand=True), order)
    assert "mlp_kernels.forward" in seen


@pytest.mark.parametrize("order", [1, 2, 3])
def test_relu_layers_to_the_third_order(order):
    rng = random.Random(order)
    blocks = random_blocks(rng, [2], [5, 300, 40], ["relu"], 0) + random_blocks(rng, [2], [40, 2], [None], 0)
    x = torch.randn(140, 2, 5, requires_grad=order > 1)
    assert_agree(chain, each_member, x, blocks, torch.randn(140, 2, 2), order)


def test_a_pass_is_one_launch_forward_and_two_back_with_the_same_bits_each_time(seen):
    blocks = random_blocks(random.Random(0), [2], [20, 40, 40, 5])
    x, g = torch.randn(50, 2, 20, requires_grad=True), torch.randn(50, 2, 5)
    torch.testing.assert_close(*[derivatives(chain, x, blocks, g, 1) for _ in range(2)], rtol=0, atol=0)
    assert seen == ["mlp_kernels.forward", "mlp_kernels.backward", "sums_kernels.add_up"] * 2


@pytest.mark.parametrize("name", FUSED)
def test_activations_are_accurate_at_every_scale_and_treat_nan_and_infinity_as_torch_does(name):
    y, slope, wanted, wanted_slope = through(name, torch.cat([s * torch.logspace(-25, 6, 300) for s in (1, -1)]))
    # torch's own gelu has no more digits in its tail, and the exponential turns a rounding of x into one of x times y.
    tail = 5e-7 if name == "gelu" else 1e-5 * wanted.abs() * (wanted_slope.abs() < 0.1)
    assert ((y - wanted).abs() <= 2e-6 * wanted.abs() + 1e-35 + tail * (wanted_slope < 0.4)).all()
    torch.testing.assert_close(slope, wanted_slope, rtol=1e-5, atol=2e-6)
    y, slope, wanted, wanted_slope = through(name, torch.tensor([math.nan, math.inf, -math.inf, 0] * 150))
    torch.testing.assert_close(y, wanted, rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(slope[1::4], wanted_slope[1::4], rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(slope[3::4], wanted_slope[3::4], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name, norms", [("relu", 0), ("tanh", 0), ("silu", 1)])
def test_one_bad_number_spreads_just_as_in_torch(name, norms):
    for value in (math.nan, math.inf):
        for where in ("input", "weight"):
            blocks = random_blocks(random.Random(1), [2], [19, 21, 18], [name], norms)
            x, g = torch.randn(21, 2, 19, requires_grad=True), torch.randn(21, 2, 18)
            (x if where == "input" else blocks[0].weight).data[0, 0, 13] = value
            found = [derivatives(run, x, blocks, g, 1) for run in (chain, each_member)]
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4, equal_nan=True)


def test_dropout_masks_are_fair_and_independent():
    blocks, x = [Block(torch.ones(2, 32, 1), dropout=0.25)], torch.ones(1500, 2, 1)
    first, second = chain(x, blocks), chain(x, blocks)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    columns = torch.cat([first[1:], first[:-1], second[1:]], 1).flatten(1)
    assert (columns.T.corrcoef() - torch.eye(6 * 32)).abs().max() < 0.14
    twice = chain(x, [*blocks, Block(torch.eye(32).expand(2, 32, 32), dropout=0.25)])
    assert float((twice != 0).float().mean()) == pytest.approx(0.75**2, abs=0.01)
    assert not chain(x[:3], [blocks[0]._replace(dropout=1.0)]).any()


@pytest.mark.parametrize("norms", [0, 1])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_use_the_mask_of_the_forward_pass(norms, order):
    first, second = random_blocks(random.Random(0), [2], [4, 9, 3], ["tanh"], norms)
    torch.manual_seed(1)
    mask = chain(torch.ones(40, 2, 1), [Block(torch.ones(2, 9, 1), dropout=0.3)]).double()

    def reference(x, blocks):
        h, same = each_member(x, [Block(*blocks[0][:2])]) * mask, torch.eye(9).double().expand(2, 9, 9)
        return each_member(h, [blocks[0]._replace(weight=same, bias=None), blocks[1]])

    x, g = torch.randn(40, 2, 4, requires_grad=True), torch.randn(40, 2, 3)
    torch.manual_seed(1)
    assert_agree(chain, reference, x, [first._replace(dropout=0.3), second], g, order)


@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize("which", range(3))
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
def test_a_launch_refuses_memory_that_it_could_not_read(moment, spoil, which):
    tensors = x, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 2, 4), (2, 5, 4), (2, 5))]
    run = linear.prepare(x, [Block(weight, bias)])
    y = run(x)
    spoil(tensors[which])
    with pytest.raises(InputError):
        run(x[:, :1] if len(x) == 8 else x) if moment == "forward" else y.sum().backward()


def test_a_new_rate_of_dropout_compiles_nothing():
    x, weight = torch.ones(400, 1, 1), torch.ones(1, 16, 1)
    for rate in (0.2, 0.6):
        assert float((chain(x, [Block(weight, dropout=rate)]) == 0).float().mean()) == pytest.approx(rate, abs=0.03)
    assert launch.compiled.cache_info().misses == 1


def test_tensors_whose_memory_is_not_simply_their_values_or_is_not_aligned():
    negated, weight = torch.randn(9, 2, 4, dtype=torch.complex64).conj().imag, torch.randn(41)[1:].view(2, 5, 4)
    for x in (negated, torch.randn(73)[1:].view(9, 2, 4)):
        torch.testing.assert_close(chain(x, [Block(weight)]), each_member(x, [Block(weight)]))
