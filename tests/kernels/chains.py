"""Random chains of fully connected layers, and the same in ``torch.nn``."""

import itertools
import math

import torch
import torch.nn.functional as F

from alf_lite.kernels import linear
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.linear import Block, chain
from tests.kernels.guards import fenced


def size(rng, most):
    return round(most ** rng.random())


def strided(rng, *shape, expand=False):
    """A random tensor whose axes lie in any order, with gaps or, with ``expand``, repeats."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 1, 2])
    x = torch.randn(*[shape[i] for i in order], step)[..., 0].permute([order.index(i) for i in range(len(shape))])
    if expand and rng.random() < 0.3 and x.numel():
        x = x.narrow(rng.randrange(len(shape)), 0, 1).expand(shape)
    return fenced(x)


def random_blocks(rng, members, sizes, kinds=(None, *FUSED), norms=0.4):
    def weight(*shape, absent=0.2):
        if rng.random() < absent:
            return None
        t = strided(rng, *members, *shape) if rng.random() < 0.15 else fenced(torch.randn(*members, *shape))
        return t.div_(math.prod(shape[1:]) ** 0.5).requires_grad_(rng.random() < 0.8)

    blocks = []
    for inputs, outputs in itertools.pairwise(sizes):
        norm = (weight(outputs), weight(outputs), 0.01) if rng.random() < norms else (None,) * 3
        own = weight(outputs, inputs, absent=0), weight(outputs), *norm
        blocks.append(Block(*own, rng.choice(kinds), rms=rng.random() < 0.4))
    return blocks


def one_member(h, blocks, i=()):
    for block in blocks:
        weight, bias, gain, offset = (None if t is None else t[i] for t in block[:4])
        h = F.linear(h, weight, bias)
        if block.eps is not None:
            h = (F.rms_norm if block.rms else F.layer_norm)(h, h.shape[-1:], eps=block.eps)
            h = h * (1 if gain is None else gain) + (0 if offset is None else offset)
        h = h if block.activation is None else getattr(F, block.activation)(h)
    return h


def each_member(x, blocks, members=None):
    members = range(x.shape[1]) if members is None else members
    return torch.stack([one_member(x[:, slot], blocks, i) for slot, i in enumerate(members)], 1)


def widen(t):
    return t.detach().double().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t


def derivatives(run, x, blocks, g, order):
    """The output and the gradients; with ``order`` above 1, those of a penalty on the gradient of ``x``."""
    sources = [t for t in (x, *itertools.chain(*blocks)) if torch.is_tensor(t) and t.requires_grad]
    y = run(x, blocks)
    if not (sources and order):
        return [y]
    if order == 1:
        return [y, *torch.autograd.grad(y, sources, g.to(y.dtype))]
    loss = (y * y * g).sum()
    for _ in range(order - 1):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return [y, *torch.autograd.grad(loss, sources)]


def assert_near(found, wanted, order):
    for got, right in zip(found, wanted, strict=True):
        scale = float(right.detach().abs().max()) + 0.1 if right.numel() else 0
        torch.testing.assert_close(got.double(), right, rtol=0, atol=1e-4 * scale * max(order, 1) ** 2)


def callers(mode, index):
    def by_row(x, blocks):
        return torch.stack([one_member(x, blocks, i) for i in range(len(blocks[0].weight))])[index, range(len(x))]

    return {
        "all": (chain, each_member),
        "plain": (chain, one_member),
        "members": (lambda x, b: linear.prepare_members(x, b)(x, index), lambda x, b: each_member(x, b, index)),
        "rows": (lambda x, b: linear.routed(x, index, b), by_row),
    }[mode]


def through(name, z):
    """The activation of each number in ``z`` and its slope, by the kernel and by torch in float64."""
    found = []
    for run, dtype in ((chain, torch.float32), (each_member, torch.float64)):
        x = z.view(-1, 1, 1).to(dtype).requires_grad_()
        y = run(x, [Block(torch.ones(1, 1, 1, dtype=dtype), activation=name)])
        found += y.detach().double(), torch.autograd.grad(y, x, torch.ones_like(y))[0].double()
    return found
