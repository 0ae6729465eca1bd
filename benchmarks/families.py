"""The kinds of member that are timed, each in the forms that the contenders need.

``member`` is stock torch, for the loop and vmap. ``by_hand`` is the batched code that a careful user writes,
on the weights as ``arrange`` lays them out. ``in_jax`` is one member in JAX. ``network`` is ours. All take
the same weights in the same order.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import TensorSpec, layers, networks

_ACTIVATIONS = {"relu": (nn.ReLU, torch.relu_), "silu": (nn.SiLU, F.silu), "mish": (nn.Mish, F.mish)}


class Family:
    """The defaults for a kind of member."""

    shape: tuple[int, ...]
    """One row of the input."""
    steps = 0
    """The length of the time axis in front of the batch, if there is one."""
    by_hand: Any = None
    in_jax: Any = None

    def member(self) -> nn.Module:
        raise NotImplementedError

    def network(self) -> nn.Module:
        return self.member()

    def arrange(self, weights: list[Tensor]) -> list[Tensor]:
        """Weights as ``[n, in, out]`` and biases as ``[n, 1, out]``, which is how ``baddbmm`` wants them."""
        return [(w.mT if w.ndim == 3 else w.unsqueeze(1)).contiguous() for w in weights]

    def products(self) -> tuple[int, int]:
        """The multiplications for one row and member: in all, and in the first layer."""
        raise NotImplementedError


@dataclass
class MLP(Family):
    sizes: Sequence[int]
    activation: str = "relu"
    norm: bool = False

    def __post_init__(self) -> None:
        self.shape = (self.sizes[0],)

    def member(self) -> nn.Module:
        parts: list[nn.Module] = []
        for size, following in itertools.pairwise(self.sizes[:-1]):
            parts += [nn.Linear(size, following), *[nn.LayerNorm(following)] * self.norm]
            parts.append(_ACTIVATIONS[self.activation][0](inplace=self.activation == "relu"))
        return nn.Sequential(*parts, nn.Linear(*self.sizes[-2:]))

    def options(self) -> dict[str, Any]:
        return {"activation": getattr(F, self.activation), "use_fc_ln": self.norm}

    def network(self) -> nn.Module:
        sizes = {"fc_layer_params": self.sizes[1:-1], "last_layer_size": self.sizes[-1]}
        return networks.EncodingNetwork(TensorSpec(self.shape), **sizes, **self.options())

    def bindings(self) -> list[str]:
        """``network`` in gin."""
        values = {
            "input_tensor_spec": "@TensorSpec()",
            "fc_layer_params": tuple(self.sizes[1:-1]),
            "last_layer_size": self.sizes[-1],
            "activation": f"@torch.nn.functional.{self.activation}",
            "use_fc_ln": self.norm,
        }
        first = ["ensemble.network = @EncodingNetwork()", f"TensorSpec.shape = {self.shape}"]
        return first + [f"EncodingNetwork.{name} = {value}" for name, value in values.items()]

    def by_hand(self, weights: Sequence[Tensor], h: Tensor) -> Tensor:
        h = h.expand(len(weights[0]), *h.shape[-2:])
        for i in range(0, len(weights) - 2, 4 if self.norm else 2):
            h = torch.baddbmm(weights[i + 1], h, weights[i])
            if self.norm:
                h = torch.addcmul(weights[i + 3], F.layer_norm(h, h.shape[-1:]), weights[i + 2])
            h = _ACTIVATIONS[self.activation][1](h)
        return torch.baddbmm(weights[-1], h, weights[-2])

    def in_jax(self, jax: Any, weights: Sequence[Any], h: Any) -> Any:
        for i in range(0, len(weights) - 2, 4 if self.norm else 2):
            h = h @ weights[i] + weights[i + 1]
            if self.norm:
                h = jax.nn.standardize(h, epsilon=1e-5) * weights[i + 2] + weights[i + 3]
            h = getattr(jax.nn, self.activation)(h)
        return h @ weights[-2] + weights[-1]

    def products(self) -> tuple[int, int]:
        return sum(a * b for a, b in itertools.pairwise(self.sizes)), self.sizes[0] * self.sizes[1]


class _Sum(nn.Module):
    def __init__(self, network: nn.Module, prior: nn.Module) -> None:
        super().__init__()
        self.network, self.prior = network, prior.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x) + self.prior(x)


class MLPWithPrior(MLP):
    def member(self) -> nn.Module:
        return _Sum(super().member(), super().member())

    def network(self) -> nn.Module:
        return networks.WithPrior(super().network())

    def by_hand(self, weights: Sequence[Tensor], h: Tensor) -> Tensor:
        half = len(weights) // 2
        return MLP.by_hand(self, weights[:half], h) + MLP.by_hand(self, weights[half:], h)

    def in_jax(self, jax: Any, weights: Sequence[Any], h: Any) -> Any:
        half = len(weights) // 2
        return super().in_jax(jax, weights[:half], h) + super().in_jax(jax, weights[half:], h)

    def products(self) -> tuple[int, int]:
        return 0, 0  # the prior has no backward pass, so the usual count does not apply


class _Frames(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 3, 0)).unfold(0, 4, 1).mT.flatten(2)


class FrameStack(MLP):
    """An MLP on the last four inputs. The peers cut all the windows at once, with ``unfold``."""

    steps = 32

    def __post_init__(self) -> None:
        self.shape = (self.sizes[0] // 4,)

    def member(self) -> nn.Module:
        return nn.Sequential(_Frames(), super().member())

    def network(self) -> nn.Module:
        head = MLP(self.sizes).network()
        return networks.Sequential(networks.TemporalPool(self.shape, 4), layers.Reshape(-1), *head)

    def by_hand(self, weights: Sequence[Tensor], h: Tensor) -> Tensor:
        return MLP.by_hand(self, weights, _Frames.forward(None, h).flatten(0, 1)).unflatten(1, h.shape[:2])

    def in_jax(self, jax: Any, weights: Sequence[Any], h: Any) -> Any:
        padded = jax.numpy.pad(h, ((3, 0), (0, 0), (0, 0)))
        return super().in_jax(jax, weights, jax.numpy.concatenate([padded[i : i + len(h)] for i in range(4)], -1))


@dataclass
class Convolutions(Family):
    shape: tuple[int, ...]
    convs: Sequence[tuple[int, int, int]]

    def member(self) -> nn.Module:
        channels = [self.shape[0], *(conv[0] for conv in self.convs)]
        pairs = [(nn.Conv2d(size, *conv), nn.ReLU(True)) for size, conv in zip(channels, self.convs, strict=False)]
        return nn.Sequential(*itertools.chain(*pairs), nn.Flatten())

    def network(self) -> nn.Module:
        return networks.EncodingNetwork(TensorSpec(self.shape), conv_layer_params=self.convs)

    def arrange(self, weights: list[Tensor]) -> list[Tensor]:
        return weights

    def by_hand(self, weights: Sequence[Tensor], h: Tensor) -> Tensor:
        n = len(weights[0])
        for i, (_, _, stride) in enumerate(self.convs):  # the first layer's input is shared, so it needs no groups
            filters, bias = weights[2 * i].flatten(0, 1), weights[2 * i + 1].flatten()
            h = F.conv2d(h, filters, bias, stride, groups=n if i else 1).relu_()
        return h.reshape(len(h), n, -1).transpose(0, 1)

    def in_jax(self, jax: Any, weights: Sequence[Any], h: Any) -> Any:
        h = h.transpose(0, 2, 3, 1)
        for i, (_, _, stride) in enumerate(self.convs):
            filters, layout = weights[2 * i].transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
            h = jax.lax.conv_general_dilated(h, filters, (stride, stride), "VALID", dimension_numbers=layout)
            h = jax.nn.relu(h + weights[2 * i + 1])
        return h.transpose(0, 3, 1, 2).reshape(len(h), -1)

    def products(self) -> tuple[int, int]:
        (channels, size, _), counts = self.shape, []
        for filters, kernel, stride in self.convs:
            size = (size - kernel) // stride + 1
            counts.append(size**2 * filters * channels * kernel**2)
            channels = filters
        return sum(counts), counts[0]


class _Outputs(nn.Module):
    def __init__(self, rnn: nn.Module) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


@dataclass
class Recurrence(Family):
    kind: str
    inputs: int
    hidden: int
    steps: int = 32

    def __post_init__(self) -> None:
        self.shape = (self.inputs,)

    def member(self) -> nn.Module:
        return _Outputs(getattr(nn, self.kind)(self.inputs, self.hidden))

    def network(self) -> nn.Module:
        return getattr(networks, self.kind + "Cell")(self.inputs, self.hidden)

    def step(self, xp: Any, projected: Any, recurrent: Any, h: Any, c: Any) -> tuple[Any, Any]:
        """One step, for ``xp`` that is torch or JAX."""
        if self.kind == "LSTM":
            i, f, g, o = xp.chunk(projected + recurrent, 4, -1)
            c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
            return xp.sigmoid(o) * xp.tanh(c), c
        (x_r, x_z, x_n), (h_r, h_z, h_n) = xp.chunk(projected, 3, -1), xp.chunk(recurrent, 3, -1)
        new = xp.tanh(x_n + xp.sigmoid(x_r + h_r) * h_n)
        return new + xp.sigmoid(x_z + h_z) * (h - new), c

    def fused_step(self, xp: Any, projected: Tensor, recurrent: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """``step`` by the operator behind ``nn.LSTMCell`` or ``nn.GRUCell`` on CUDA."""
        gates = projected.flatten(0, 1), recurrent.flatten(0, 1)
        if self.kind == "GRU":
            return torch.ops.aten._thnn_fused_gru_cell(*gates, h.flatten(0, 1))[0].view_as(h), c
        biases = [h.new_empty(gates[0].shape[1])] * 2 if h.is_meta else []  # its meta form needs some
        new = torch.ops.aten._thnn_fused_lstm_cell(*gates, c.flatten(0, 1), *biases)
        return new[0].view_as(h), new[1].view_as(c)

    def by_hand(self, weights: Sequence[Tensor], x: Tensor, step: Any = None) -> Tensor:
        w_ih, w_hh, b_ih, b_hh = weights
        projected = torch.baddbmm(b_ih, x.flatten(0, 1).expand(len(w_ih), -1, -1), w_ih).unflatten(1, x.shape[:2])
        h = c = x.new_zeros(len(w_ih), x.shape[1], self.hidden)
        outputs = []
        for now in projected.transpose(0, 1).contiguous() if step == self.fused_step else projected.unbind(1):
            h, c = (step or self.step)(torch, now, torch.baddbmm(b_hh, h, w_hh), h, c)
            outputs.append(h)
        return torch.stack(outputs, 1)

    def in_jax(self, jax: Any, weights: Sequence[Any], x: Any) -> Any:
        w_ih, w_hh, b_ih, b_hh = weights
        xp = type("xp", (), {"chunk": jax.numpy.split, "sigmoid": jax.nn.sigmoid, "tanh": jax.numpy.tanh})

        def advance(state: Any, now: Any) -> Any:
            state = self.step(xp, now, state[0] @ w_hh + b_hh, *state)
            return state, state[0]

        return jax.lax.scan(advance, (jax.numpy.zeros((x.shape[1], self.hidden)),) * 2, x @ w_ih + b_ih)[1]

    def products(self) -> tuple[int, int]:
        gates = (4 if self.kind == "LSTM" else 3) * self.hidden
        return gates * (self.inputs + self.hidden), gates * self.inputs
