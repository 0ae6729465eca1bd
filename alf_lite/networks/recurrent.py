"""Recurrent cells, with torch's equations, weights and initialisation."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from alf_lite.core.graph import merged
from alf_lite.core.values import map_tensors
from alf_lite.errors import check_int
from alf_lite.kernels import recurrent
from alf_lite.nest import Nest
from alf_lite.networks.network import Network
from alf_lite.specs import TensorSpec


class _Cell(Network):
    _kind: ClassVar[recurrent.Kind]

    def _build(self, input_size: int, hidden_size: int, name: str | None) -> None:
        inputs, hidden = check_int("input_size", input_size), check_int("hidden_size", hidden_size)
        spec, is_lstm = TensorSpec((hidden,), torch.float32), self._kind == "lstm"
        super().__init__(TensorSpec((inputs,), torch.float32), (spec, spec) if is_lstm else spec, name)
        self.input_size, self.hidden_size = inputs, hidden
        gates = (4 if is_lstm else 3) * hidden
        self.weight_ih = nn.Parameter(torch.empty(gates, inputs))
        self.weight_hh = nn.Parameter(torch.empty(gates, hidden))
        self.bias_ih = nn.Parameter(torch.empty(gates))
        self.bias_hh = nn.Parameter(torch.empty(gates))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the weights and biases again."""
        for weight in self._weights():
            nn.init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _weights(self) -> list[Tensor]:
        return [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]

    def _step(self, x: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        if len(self.ensemble_shape) != 1:
            y, state = self._unroll(x.unsqueeze(0), state, None)
            return y[0], state
        new = recurrent.cell(self._kind, x, state, *self._weights())
        return new if isinstance(new, Tensor) else new[0], new

    def _unroll(self, inputs: Tensor, state: Nest, reset: Tensor | None) -> tuple[Tensor, Nest]:
        shape = self.ensemble_shape
        if len(shape) == 1:
            return recurrent.sequence(self._kind, inputs, state, self._weights(), reset)
        # The kernel takes exactly one member axis, and this has none or several.
        n, size = math.prod(shape), self.hidden_size
        weights = merged(self)._weights() if shape else [weight.unsqueeze(0) for weight in self._weights()]
        x = inputs.reshape(*inputs.shape[:2], n, self.input_size)
        state = map_tensors(lambda part: part.reshape(part.shape[0], n, size), state)
        y, state = recurrent.sequence(self._kind, x, state, weights, reset)
        state = map_tensors(lambda part: part.reshape(part.shape[0], *shape, size), state)
        return y.reshape(*y.shape[:2], *shape, size), state

    def _settings(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class LSTMCell(_Cell):
    """An LSTM cell from ``[B, input_size]`` to ``h``, ``[B, hidden_size]``. The state is ``(h, c)``.

    >>> h, (_, c) = LSTMCell(4, 16).make_parallel(3).unroll(torch.ones(20, 8, 4))
    >>> h.shape, c.shape
    (torch.Size([20, 8, 3, 16]), torch.Size([8, 3, 16]))
    """

    _kind = "lstm"

    def __init__(self, input_size: int, hidden_size: int, name: str | None = None) -> None:
        self._build(input_size, hidden_size, name)


class GRUCell(_Cell):
    """A GRU cell from ``[B, input_size]`` to ``h``, ``[B, hidden_size]``. The state is ``h``."""

    _kind = "gru"

    def __init__(self, input_size: int, hidden_size: int, name: str | None = None) -> None:
        self._build(input_size, hidden_size, name)
