"""Stock modules whose batch is not their first axis, such as ``nn.LSTM`` with ``[T, B, d]``.

An ensemble made directly from one takes its members right after the batch, ``[T, B, n, d]``, and its
``Record.after_batch`` counts those member axes. Inside another module it takes them on axis 1, like all else.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from alf_lite.core.record import member_type, record_of
from alf_lite.core.values import map_tensors

# For each stock forward, the positions and names of its sequences.
_SEQUENCES: dict[Any, tuple[int | str, ...]] = {
    nn.RNN.forward: (0, "input"),
    nn.LSTM.forward: (0, "input"),
    nn.GRU.forward: (0, "input"),
    nn.MultiheadAttention.forward: (0, 1, 2, "query", "key", "value"),
    nn.TransformerEncoderLayer.forward: (0, "src"),
    nn.TransformerEncoder.forward: (0, "src"),
    nn.TransformerDecoderLayer.forward: (0, 1, "tgt", "memory"),
    nn.TransformerDecoder.forward: (0, 1, "tgt", "memory"),
    nn.Transformer.forward: (0, 1, "src", "tgt"),
    nn.CTCLoss.forward: (0, "log_probs"),
}


def time_major(module: nn.Module) -> tuple[int | str, ...]:
    """The positions and names of the arguments of ``module`` that have their batch on axis 1."""
    cls: Any = member_type(module)
    if cls.forward not in _SEQUENCES:
        return ()
    batch_first = any(vars(part).get("batch_first") for part in module.modules())
    return (*(() if batch_first else _SEQUENCES[cls.forward]), *((1, "hx") if issubclass(cls, nn.RNNBase) else ()))


def map_arguments(
    module: nn.Module, function: Callable[[Tensor, int], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Call ``function(tensor, batch_axis)`` on the tensors among the arguments of an ensemble."""
    late = time_major(module) if record_of(module).after_batch else ()

    def convert(key: int | str, value: Any) -> Any:
        return map_tensors(lambda t: function(t, int(key in late)) if t.ndim else t, value)

    return tuple(convert(*pair) for pair in enumerate(args)), {key: convert(key, v) for key, v in kwargs.items()}


def map_results(module: nn.Module, function: Callable[..., Tensor], *results: Any) -> Any:
    """Call ``function(*tensors, batch_axis)`` on the corresponding tensors of an ensemble's results."""
    late = time_major(module) if record_of(module).after_batch else ()
    if not late or not isinstance(results[0], tuple):  # a loss has no time axis
        return map_tensors(lambda *tensors: function(*tensors, int(0 in late and "log_probs" not in late)), *results)
    outputs, extras = zip(*results, strict=True)  # the extras are a state or attention weights
    return (
        map_tensors(lambda *tensors: function(*tensors, int(0 in late)), *outputs),
        map_tensors(lambda *tensors: function(*tensors, int("hx" in late)), *extras),
    )
