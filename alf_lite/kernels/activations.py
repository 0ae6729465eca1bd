"""The functions that are known to be elementwise, and the ones that fuse into the ``linear`` kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.initializers import identity
from alf_lite.kernels.cpu.mlp_plan import ACTIVATIONS

FUSED = tuple(filter(None, ACTIVATIONS))


def _elementwise_functions() -> dict[object, str]:
    names = (
        "relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid softplus softsign hardtanh hardswish "
        "hardsigmoid logsigmoid abs exp log log1p neg sqrt square sin cos"
    )
    table: dict[object, str] = {identity: "identity"}
    for name in names.split():
        for home in (torch, F, Tensor):
            table |= {getattr(home, form): name for form in (name, name + "_") if hasattr(home, form)}
    return table


_NAMES = _elementwise_functions()
_FUNCTIONS = {name: getattr(torch, name, None) or getattr(F, name, identity) for name in _NAMES.values()}


def name_of(function: object) -> str | None:
    """The name of a function that is known to be elementwise; ``relu_`` and ``relu`` have the same one."""
    return None if type(function).__hash__ is None else _NAMES.get(function)


def activate(name: str, x: Tensor) -> Tensor:
    """Apply the elementwise function ``name`` without writing into ``x``."""
    return _FUNCTIONS[name](x)
