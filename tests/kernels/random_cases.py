"""Seeded random cases for the compiled recurrence and convolution, against ``torch.nn`` in float64.

Every tensor that a kernel reads or writes lies between guards. As a script, this runs the cases in a new process.
"""

import contextlib
import math
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from alf_lite.kernels import conv, recurrent
from alf_lite.kernels.cpu import launch

GUARD = 80


class Memory:
    """Hands out tensors in fields of NaN. A stray read spoils a result, and a stray write spoils a guard."""

    def __init__(self, draw):
        self.draw, self.guards, self.launched = draw, [], []

    def empty(self, *shape, strides=None):
        strides = strides or torch.empty(shape, device="meta").stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        field = torch.full((span + 2 * GUARD,), math.nan)
        field.view(torch.int32)[:GUARD] = field.view(torch.int32)[-GUARD:] = -1  # a NaN that no arithmetic makes
        self.guards += [field[:GUARD], field[-GUARD:]]
        return field.as_strided(shape, strides, GUARD).detach()

    def normal(self, *shape, scale=1.0):
        """Random values, usually with the axes in a random order and gaps between them."""
        strides, step = [0] * len(shape), self.draw.choice([1, 1, 1, 2])
        scattered = self.draw.random() < 0.5
        for axis in self.draw.sample(range(len(shape)), len(shape)) if scattered else reversed(range(len(shape))):
            strides[axis] = step
            step = step * shape[axis] + scattered * self.draw.choice([0, 0, 3])
        return self.empty(*shape, strides=strides).copy_(scale * torch.randn(shape))

    @contextlib.contextmanager
    def in_use(self):
        real, threads = launch.launch, torch.get_num_threads()
        with (
            mock.patch.multiple(
                launch, empty=self.empty, MIN_WORK=1, launch=lambda *a: self.launched.append(a[:3]) or real(*a)
            ),
            mock.patch.object(recurrent, "MIN_ROWS", 1),
        ):
            try:
                yield
            finally:
                torch.set_num_threads(threads)
        assert all((guard.view(torch.int32) == -1).all() for guard in self.guards)


def compare(memory, kernels, ours, theirs, inputs):
    """Outputs and some of the gradients agree, with the thread count changing between the passes."""
    draw = memory.draw
    present = [t for t in inputs if t is not None]
    leaves = [t.requires_grad_() for t in present if draw.random() < 0.7] or [present[-1].requires_grad_()]
    wanted = theirs(*[t if t is None else t.double() for t in inputs])
    grads = [memory.normal(*y.shape) for y in wanted]
    wanted += torch.autograd.grad(wanted, leaves, [grad.double() for grad in grads])
    with memory.in_use():
        torch.set_num_threads(draw.randint(1, 8))
        got = list(ours(*inputs))
        with torch.no_grad():
            assert_close(list(ours(*inputs)), got, rtol=0, atol=0, equal_nan=True)
        torch.set_num_threads(draw.randint(1, 8))
        first, again = (torch.autograd.grad(got, leaves, grads, retain_graph=True) for _ in range(2))
        assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    assert {(kernels, "forward"), (kernels, "backward")} <= {call[:2] for call in memory.launched}
    for mine, exact in zip([*got, *first], wanted, strict=True):
        size = float(exact.detach().nan_to_num(0, 0, 0).abs().max())
        assert_close(mine, exact.float(), rtol=1e-4, atol=2e-5 * size, equal_nan=True)


def by_torchs_cells(kind, reset, x, *rest):
    """Each member through ``torch.lstm_cell`` or ``torch.gru_cell``, step by step."""
    weights, found = rest[:4], []
    for i in range(x.shape[2]):
        state, outputs, own = [part[:, i] for part in rest[4:]], [], [w if w is None else w[i] for w in weights]
        for t, now in enumerate(x[:, :, i]):
            state = state if reset is None else [part.masked_fill(reset[t, :, None], 0) for part in state]
            state = torch.lstm_cell(now, state, *own) if kind == "lstm" else [torch.gru_cell(now, state[0], *own)]
            outputs.append(state[0])
        found.append([torch.stack(outputs), *state])
    return [torch.stack(same, -2) for same in zip(*found, strict=True)]


def check_recurrence(seed, spoil=None):
    """``spoil`` changes the input before the run."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    memory, kind = Memory(draw), draw.choice(["lstm", "gru"])
    steps, batch, n = draw.choice([1, 2, 5, 9]), draw.choice([1, 2, 7, 33, 50, 101]), draw.choice([1, 2, 5])
    size, hidden = draw.choice([1, 3, 7, 16, 23, 40]), draw.choice([1, 2, 5, 8, 16, 19, 32, 80])
    gates, shared = (4 if kind == "lstm" else 3) * hidden, draw.random() < 0.3
    x = memory.normal(steps, batch, 1 if shared else n, size)
    weights = [memory.normal(n, gates, width, scale=width**-0.5) for width in (size, hidden)]
    weights += [memory.normal(n, gates) for _ in range(2)] if draw.random() < 0.7 else [None, None]
    state = [memory.normal(batch, n, hidden) for _ in range(1 + (kind == "lstm"))]
    reset = torch.rand(batch, steps).T < 0.3 if draw.random() < 0.5 else None
    if spoil:
        spoil(x)

    def ours(x, *rest):
        start = rest[4:] if kind == "lstm" else rest[4]
        y, last = recurrent.sequence(kind, x.expand(-1, -1, n, -1), start, rest[:4], reset)
        return [y, *last] if kind == "lstm" else [y, last]

    def theirs(x, *rest):
        return by_torchs_cells(kind, reset, x.expand(-1, -1, n, -1), *rest)

    compare(memory, "recurrent_kernels", ours, theirs, [x, *weights, *state])


def check_convolution(seed, spoil=None):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    memory, relu, shared = Memory(draw), draw.random() < 0.5, draw.random() < 0.3
    batch, n, channels = draw.choice([1, 2, 7, 13]), draw.choice([1, 2, 5]), draw.choice([1, 2, 3, 8, 17])
    filters, kernel = draw.choice([1, 3, 8, 16, 21, 70]), [draw.randint(1, 4) for _ in range(2)]
    stride, padding = (tuple(draw.choice(some) for _ in range(2)) for some in ([1, 1, 2, 3], [0, 0, 1, 2]))
    sides = [
        max(size - 2 * pad + draw.choice([0, 1, 2, 4, 7, 9, 16, 25]), 1)
        for size, pad in zip(kernel, padding, strict=True)
    ]
    x, weight = memory.normal(batch, 1 if shared else n, channels, *sides), memory.normal(n, filters, channels, *kernel)
    if spoil:
        spoil(x)

    def ours(x, weight, bias):
        x = x.expand(-1, n, -1, -1, -1)
        return [conv.conv(torch.conv2d, x, weight, bias, relu=relu, stride=stride, padding=padding)]

    def theirs(x, weight, bias):
        own = zip(x.expand(-1, n, -1, -1, -1).unbind(1), weight, [None] * n if bias is None else bias, strict=True)
        y = torch.stack([F.conv2d(*each, stride, padding) for each in own], 1)
        return [y.relu() if relu else y]

    compare(memory, "conv_kernels", ours, theirs, [x, weight, memory.normal(n, filters) if seed % 4 else None])


if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        check_recurrence(number)
        check_convolution(number)
