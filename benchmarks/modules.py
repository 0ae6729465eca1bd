"""Modules as users write them, and the families that time them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import layers
from benchmarks.families import Family


class HandWrittenMLP(nn.Module):
    """A critic or a model with its layers in lists."""

    def __init__(self, sizes: Sequence[int], activation: str, norm: bool) -> None:
        super().__init__()
        pairs = itertools.pairwise(sizes[:-1])
        self.hidden = nn.ModuleList(nn.ModuleList([nn.Linear(a, b), *[nn.LayerNorm(b)] * norm]) for a, b in pairs)
        self.last, self.activation = nn.Linear(*sizes[-2:]), getattr(F, activation)

    def forward(self, observation: Tensor, action: Tensor | None = None) -> Tensor:
        x = observation if action is None else torch.cat([observation, action], 1)
        for block in self.hidden:
            for layer in block:
                x = layer(x)
            x = self.activation(x)
        return self.last(x)


class BatchFirst(nn.Module):
    """Gives a recurrent module the batch before time."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.transpose(0, 1)).transpose(0, 1)


@dataclass
class Transformer(Family):
    """Two encoder layers on a short sequence, then a value."""

    shape: tuple[int, ...]
    heads: int = 4

    def member(self) -> nn.Module:
        return _Encoder(self.shape[1], self.heads)

    def products(self) -> tuple[int, int]:
        length, width = self.shape
        return 2 * length * width * (8 * width + 2 * length), 0


class _Encoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.value = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return self.value(x.mean(1))


@dataclass
class CrossQ(Family):
    """CrossQ's critic, with batch renormalisation before each linear layer. It is timed after its warm-up."""

    sizes: Sequence[int]

    def __post_init__(self) -> None:
        self.shape = (self.sizes[0],)

    def member(self) -> nn.Module:
        return _CrossQCritic(self.sizes)

    def network(self) -> nn.Module:
        activations = [torch.relu] * (len(self.sizes) - 2) + [None]
        pairs = zip(itertools.pairwise(self.sizes), activations, strict=True)
        parts = [(layers.BatchRenorm(a, warmup_steps=0), layers.FC(a, b, activation)) for (a, b), activation in pairs]
        return layers.Sequential(*itertools.chain(*parts))

    def by_hand(self, tensors: Sequence[Tensor], h: Tensor) -> Tensor:
        count = len(self.sizes) - 1
        weights, buffers = tensors[: 4 * count], tensors[4 * count :]
        for i in range(count):
            (gain, offset, weight, bias), (mean, variance, steps) = weights[4 * i :][:4], buffers[3 * i :][:3]
            h = h.relu_() if i else h
            centre, scale, shift = _renormalise(h, mean.unsqueeze(1), variance.unsqueeze(1), -2, True)
            steps += 1
            h = torch.baddbmm(bias, torch.addcmul(offset + gain * shift, h - centre, gain * scale), weight)
        return h

    def products(self) -> tuple[int, int]:
        return sum(a * b for a, b in itertools.pairwise(self.sizes)), 0


def _renormalise(x: Tensor, mean: Tensor, variance: Tensor, dim: int, warm: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Update the running statistics. The normalised batch is ``(x - centre) * scale + shift``."""
    centre = x.mean(dim, keepdim=True)
    spread = (x - centre).square().mean(dim, keepdim=True)
    scale, shift = (spread + 1e-3).rsqrt(), torch.zeros_like(centre)
    with torch.no_grad():
        running = (variance + 1e-3).rsqrt()
        ratio, offset = (running / scale).clamp(1 / 3, 3), ((centre - mean) * running).clamp(-5, 5)
        mean += 0.01 * (centre - mean)
        variance += 0.01 * (spread - variance)
    return (centre, scale * ratio, offset) if warm else (centre, scale, shift)


class _BatchRenorm(nn.Module):
    def __init__(self, size: int, warmup: int = 0) -> None:
        super().__init__()
        self.gain, self.offset, self.warmup = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size)), warmup
        for name, value in (("mean", torch.zeros(size)), ("variance", torch.ones(size)), ("steps", torch.tensor(0))):
            self.register_buffer(name, value)

    def forward(self, x: Tensor) -> Tensor:
        warm = bool(self.steps >= self.warmup)
        centre, scale, shift = _renormalise(x, self.mean.unsqueeze(0), self.variance.unsqueeze(0), 0, warm)
        self.steps += 1
        return torch.addcmul(self.offset + self.gain * shift, x - centre, self.gain * scale)


class _CrossQCritic(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        parts = [[nn.ReLU(), _BatchRenorm(a), nn.Linear(a, b)] for a, b in itertools.pairwise(sizes)]
        self.body = nn.Sequential(*list(itertools.chain(*parts))[1:])

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)


@dataclass
class Residual(Family):
    """A critic in SimBa's form: a running normaliser, residual blocks that start with layer norm, and a last norm."""

    inputs: int
    width: int
    blocks: int

    def __post_init__(self) -> None:
        self.shape = (self.inputs,)

    def member(self) -> nn.Module:
        return _ResidualCritic(self.inputs, self.width, self.blocks)

    def by_hand(self, tensors: Sequence[Tensor], x: Tensor) -> Tensor:
        *weights, mean, variance, count = tensors
        new = _merged(x, mean, variance, count.unsqueeze(1))
        for old, value in zip((mean, variance, count.unsqueeze(1)), new, strict=True):
            old.copy_(value)
        h = torch.baddbmm(weights[1], (x - mean.unsqueeze(1)) * (variance + 1e-8).rsqrt().unsqueeze(1), weights[0])
        for i in range(2, len(weights), 6):
            gain, offset, weight, bias, *rest = weights[i : i + 6]
            inner = torch.baddbmm(bias, torch.addcmul(offset, F.layer_norm(h, h.shape[-1:]), gain), weight)
            h = h + torch.baddbmm(rest[1], inner.relu_(), rest[0]) if rest else inner
        return h

    def products(self) -> tuple[int, int]:
        return self.width * (self.inputs + 8 * self.width * self.blocks + 1), self.width * self.inputs


def _merged(x: Tensor, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The running mean, variance and count, once the batch ``x`` is included."""
    delta, share = x.mean(-2) - mean, x.shape[-2] / (count + x.shape[-2])
    spread = x.var(-2, correction=0) + delta.square() * (1 - share)
    return mean + delta * share, variance + (spread - variance) * share, count + x.shape[-2]


class _ResidualCritic(nn.Module):
    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        super().__init__()
        for name, value in (("mean", torch.zeros(inputs)), ("variance", torch.ones(inputs)), ("count", torch.ones(()))):
            self.register_buffer(name, value)
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(True), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )
        self.norm, self.value = nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        self.mean, self.variance, self.count = _merged(x, self.mean, self.variance, self.count)
        h = self.embed((x - self.mean) * (self.variance + 1e-8).rsqrt())
        for block in self.blocks:
            h = h + block(h)
        return self.value(self.norm(h))
