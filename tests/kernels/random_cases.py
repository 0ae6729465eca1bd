"""Seeded random cases for the compiled kernels other than the MLP, against ``torch.nn`` in float64."""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from alf_lite.kernels import attention, conv, norms, recurrent
from alf_lite.kernels.cpu import launch
from tests.kernels.guards import fenced, guarded


def scattered(draw, *shape, scale=1.0):
    """Random values with NaN around them, often with the axes in a random order and more NaN between them."""
    strides, step, mixed = [0] * len(shape), draw.choice([1, 1, 1, 2]), draw.random() < 0.5
    for axis in draw.sample(range(len(shape)), len(shape)) if mixed else reversed(range(len(shape))):
        strides[axis], step = step, step * shape[axis] + mixed * draw.choice([0, 0, 3])
    return fenced(torch.full((step,), torch.nan).as_strided(shape, strides).copy_(scale * torch.randn(shape)))


@contextlib.contextmanager
def launches(threads):
    """Guards the kernels' memory. Yields the module, the task and the number of workers of each launch."""
    real, seen = launch.launch, []
    recording = mock.patch.object(launch, "launch", lambda *call: seen.append(call[:3]) or real(*call))
    with guarded(threads), recording, mock.patch.object(recurrent, "MIN_ROWS", 1):
        yield seen


def compare(draw, kernels, ours, theirs, inputs):
    """Outputs and some of the gradients agree, with the thread count changing between the passes."""
    present = [t for t in inputs if t is not None]
    leaves = [t.requires_grad_() for t in present if draw.random() < 0.7] or [present[-1].requires_grad_()]
    wanted = theirs(*[t if t is None else t.double() for t in inputs])
    grads = [scattered(draw, *y.shape) for y in wanted]
    wanted += torch.autograd.grad(wanted, leaves, [grad.double() for grad in grads])
    with launches(draw.randint(1, 8)) as seen:
        got = list(ours(*inputs))
        with torch.no_grad():
            assert_close(list(ours(*inputs)), got, rtol=0, atol=0, equal_nan=True)
        torch.set_num_threads(draw.randint(1, 8))
        first, again = (torch.autograd.grad(got, leaves, grads, retain_graph=True) for _ in range(2))
        assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    assert kernels is None or {(kernels, "forward"), (kernels, "backward")} <= {call[:2] for call in seen}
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


def check_recurrence(seed, spoil=None, on_triton=False):
    """``spoil`` changes the input before the run."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    kind = draw.choice(["lstm", "gru"])
    steps, batch, n = draw.choice([1, 2, 5, 9]), draw.choice([1, 2, 7, 33, 50, 101]), draw.choice([1, 2, 5])
    size, hidden = draw.choice([1, 3, 7, 16, 23, 40]), draw.choice([1, 2, 5, 8, 16, 19, 32, 80])
    if on_triton and not torch.cuda.is_available():  # the interpreter is slow
        steps, batch, n = min(steps, 3), min(batch, 19), min(n, 2)
    gates, shared = (4 if kind == "lstm" else 3) * hidden, draw.random() < 0.3
    x = scattered(draw, steps, batch, 1 if shared else n, size)
    weights = [scattered(draw, n, gates, width, scale=width**-0.5) for width in (size, hidden)]
    weights += [scattered(draw, n, gates) for _ in range(2)] if draw.random() < 0.7 else [None, None]
    state = [scattered(draw, batch, n, hidden) for _ in range(1 + (kind == "lstm"))]
    reset = torch.rand(batch, steps).T < 0.3 if draw.random() < 0.5 else None
    if spoil:
        spoil(x)

    def ours(x, *rest):
        start = rest[4:] if kind == "lstm" else rest[4]
        y, last = recurrent.sequence(kind, x.expand(-1, -1, n, -1), start, rest[:4], reset)
        return [y, *last] if kind == "lstm" else [y, last]

    def theirs(x, *rest):
        return by_torchs_cells(kind, reset, x.expand(-1, -1, n, -1), *rest)

    compare(draw, None if on_triton else "recurrent_kernels", ours, theirs, [x, *weights, *state])


def check_convolution(seed, spoil=None):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    relu, shared = draw.random() < 0.5, draw.random() < 0.3
    batch, n, channels = draw.choice([1, 2, 7, 13]), draw.choice([1, 2, 5]), draw.choice([1, 2, 3, 8, 17])
    filters, kernel = draw.choice([1, 3, 8, 16, 21, 70]), [draw.randint(1, 4) for _ in range(2)]
    stride, padding = (tuple(draw.choice(some) for _ in range(2)) for some in ([1, 1, 2, 3], [0, 0, 1, 2]))
    sides = [
        max(size - 2 * pad + draw.choice([0, 1, 2, 4, 7, 9, 16, 25]), 1)
        for size, pad in zip(kernel, padding, strict=True)
    ]
    x, weight = (
        scattered(draw, batch, 1 if shared else n, channels, *sides),
        scattered(draw, n, filters, channels, *kernel),
    )
    if spoil:
        spoil(x)

    def ours(x, weight, bias):
        x = x.expand(-1, n, -1, -1, -1)
        return [conv.conv(torch.conv2d, x, weight, bias, relu=relu, stride=stride, padding=padding)]

    def theirs(x, weight, bias):
        own = zip(x.expand(-1, n, -1, -1, -1).unbind(1), weight, [None] * n if bias is None else bias, strict=True)
        y = torch.stack([F.conv2d(*each, stride, padding) for each in own], 1)
        return [y.relu() if relu else y]

    compare(draw, "conv_kernels", ours, theirs, [x, weight, scattered(draw, n, filters) if seed % 4 else None])


def check_attention(seed, spoil=None):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    leading = [draw.choice([1, 2, 5]) for _ in range(draw.randint(2, 4))]
    queries, keys = draw.choice([1, 3, 8, 17, 70]), draw.choice([2, 5, 8, 17, 64])
    size, value_size = (draw.choice([1, 3, 8, 16, 21]) for _ in range(2))
    inputs = [scattered(draw, *leading, *ends) for ends in ((queries, size), (keys, size), (keys, value_size))]
    if spoil:
        spoil(inputs[2])

    def theirs(*inputs):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return [F.scaled_dot_product_attention(*inputs)]

    compare(draw, "attention_kernels", lambda *inputs: [attention.attention(*inputs, None)], theirs, inputs)


def check_layer_norm(seed, spoil=None):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    n, shape = draw.choice([1, 2, 5]), draw.choice([(16,), (17,), (23,), (64,), (301,), (3, 7)])
    x = scattered(draw, draw.choice([1, 3, 40]), n, *[2] * draw.randint(0, 1), *shape).add_(draw.choice([0, 10]))
    if spoil:
        spoil(x)

    def theirs(x, gain, offset):
        return [torch.stack([F.layer_norm(x[:, i], shape, gain[i], offset[i], 1e-3) for i in range(n)], 1)]

    inputs = [x, *[scattered(draw, n, *shape) for _ in range(2)]]
    compare(draw, "norm_kernels", lambda x, *rest: [norms.layer_norm(x, shape, *rest, 1e-3)], theirs, inputs)


def check_batch_norm(seed, spoil=None):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    n, size, shared = draw.choice([1, 2, 5]), draw.choice([16, 17, 23, 128, 131, 301]), draw.random() < 0.3
    x = scattered(draw, draw.choice([2, 16, 41]), 1 if shared else n, size).add_(draw.choice([0, 10]))
    if spoil:
        spoil(x)

    def ours(x, gain, offset):
        mean, variance, finish = norms.batch_statistics(x.expand(-1, n, -1), 0.1)
        exact = x.detach().double().expand(-1, n, -1)
        wanted = exact.mean(0).float(), (exact - exact.mean(0)).square().mean(0).float()
        assert_close((mean, variance), wanted, rtol=1e-4, atol=1e-5, equal_nan=True)
        return [finish(gain, offset)]

    def theirs(x, gain, offset):
        own = zip(x.expand(-1, n, -1).unbind(1), gain, offset, strict=True)
        return [torch.stack([F.batch_norm(h, None, None, *pair, True, eps=0.1) for h, *pair in own], 1)]

    compare(draw, "batch_norm_kernels", ours, theirs, [x, *[scattered(draw, n, size) for _ in range(2)]])
