"""Networks that remember earlier inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alf_lite.core.graph import clone
from alf_lite.core.values import map_tensors
from alf_lite.errors import check_bool, check_choice, check_int
from alf_lite.kernels.windows import windows
from alf_lite.nest import Nest
from alf_lite.networks.network import Network
from alf_lite.specs import TensorSpec, check_specs


class Delay(Network):
    """Returns the input of ``delay`` steps ago, and zeros at the start.

    The state is ``()`` for a delay of 0, the last input for 1, and otherwise a tuple of inputs, oldest first.

    >>> Delay(TensorSpec(())).unroll(torch.tensor([[1.0], [2.0], [3.0]]))[0].flatten()
    tensor([0., 1., 2.])
    """

    def __init__(self, input_tensor_spec: Nest, delay: int = 1, name: str | None = None) -> None:
        spec, delay = check_specs("input_tensor_spec", input_tensor_spec), check_int("delay", delay, 0)
        super().__init__(spec, spec if delay == 1 else (spec,) * delay, name)
        self.delay = delay

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        if not self.delay:
            return x, ()
        kept = map_tensors(clone, x)  # callers refill their input buffers, and zero rows of the state in place
        return (state, kept) if self.delay == 1 else (state[0], (*state[1:], kept))

    def _settings(self) -> str:
        return f"delay={self.delay}"


class TemporalPool(Network):
    """Pools the input over windows of time, and returns the last few: ``[B, stack_size, *input_size]``.

    The oldest comes first, and there are zeros at the start. Each row and member counts its own steps.

    Args:
        input_size: The size or shape of one input.
        stack_size: How many windows to return.
        pooling_size: The steps in one window.
        dtype: The dtype of the input.
        mode: ``"skip"`` takes one step of each window, ``"avg"`` the mean and ``"max"`` the maximum.
        sliding: Whether the windows end at every step. Otherwise they are fixed, and the output changes
            once in ``pooling_size`` steps.
        name: The network's name.

    >>> pool = TemporalPool(1, stack_size=2, pooling_size=2, mode="avg")
    >>> pool.unroll(torch.arange(1.0, 5.0).view(4, 1, 1))[0][-1].flatten()
    tensor([1.5000, 3.5000])
    """

    def __init__(
        self,
        input_size: int | Sequence[int],
        stack_size: int,
        pooling_size: int = 1,
        dtype: torch.dtype | str = torch.float32,
        mode: str = "skip",
        *,
        sliding: bool = False,
        name: str | None = None,
    ) -> None:
        check_choice("mode", mode, ("skip", "avg", "max"))
        stack_size, window = check_int("stack_size", stack_size), check_int("pooling_size", pooling_size)
        shape = input_size if isinstance(input_size, (list, tuple)) else (check_int("input_size", input_size),)
        spec = TensorSpec(shape, dtype)
        if mode == "avg" and spec.is_discrete:
            raise ValueError(f"mode 'avg' needs a floating-point dtype, got {spec.dtype}")
        state_spec: Nest = spec.with_leading((stack_size * window,))
        if not check_bool("sliding", sliding) and window > 1:
            partial = () if mode == "skip" else spec
            state_spec = spec.with_leading((stack_size,)), partial, TensorSpec((), torch.int64)
        super().__init__(spec, state_spec, name)
        self.stack_size, self.pooling_size, self.mode, self.sliding = stack_size, window, mode, sliding

    def _step(self, x: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        time = 1 + len(self.ensemble_shape)
        if isinstance(state, Tensor):
            history = _push(state, x, time)
            return self._pool(history, time), history.clone()  # a copy, as callers may write into the output
        stack, partial, count = state
        step = count.view(*count.shape, *[1] * (x.ndim - time))
        if self.mode == "skip":
            pooled, due = x, step == 0
        else:
            grown = partial + x / self.pooling_size if self.mode == "avg" else torch.maximum(partial, x)
            pooled = partial = torch.where(step == 0, x / self.pooling_size if self.mode == "avg" else x, grown)
            due = step == self.pooling_size - 1
        stack = torch.where(due.unsqueeze(time), _push(stack, pooled, time), stack)
        return stack.clone(), (stack, partial, (count + 1) % self.pooling_size)

    def _unroll(self, inputs: Tensor, state: Nest, reset: Tensor | None) -> tuple[Tensor, Nest]:
        if not isinstance(state, Tensor):
            return super()._unroll(inputs, state, reset)
        histories = windows(state, inputs, reset, len(self.ensemble_shape))
        return self._pool(histories, 2 + len(self.ensemble_shape)), histories[-1].clone()

    def _pool(self, history: Tensor, time: int) -> Tensor:
        parts = history.unflatten(time, (self.stack_size, self.pooling_size))
        if self.mode == "skip" or self.pooling_size == 1:
            return parts.select(time + 1, -1)
        return parts.mean(time + 1) if self.mode == "avg" else parts.amax(time + 1)

    def _settings(self) -> str:
        return (
            f"stack_size={self.stack_size}, pooling_size={self.pooling_size}, mode={self.mode}, sliding={self.sliding}"
        )


def _push(history: Tensor, x: Tensor, axis: int) -> Tensor:
    return torch.cat([history.narrow(axis, 1, history.shape[axis] - 1), x.unsqueeze(axis)], axis)
