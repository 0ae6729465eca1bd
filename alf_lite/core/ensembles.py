"""The two public ways to make an ensemble: ``make_parallel`` and ``stack``."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from alf_lite.core import stacking
from alf_lite.core.initialisation import Init
from alf_lite.core.layer import as_module
from alf_lite.core.record import Batched, describe, uncompiled


def make_parallel(module: Any, n: int, init: Init | None = None) -> Any:
    """``n`` freshly initialised copies of ``module``, as one module that runs on ``[B, n, ...]``.

    Args:
        module: Any layer, network, ``nn.Module`` or function. It is left as it was.
        n: The number of members, from 1 to 1,000,000.
        init: Called on each member after its ``reset_parameters``, to initialise it by hand.

    >>> import torch
    >>> make_parallel(nn.Linear(4, 2), 3)(torch.ones(8, 3, 4)).shape
    torch.Size([8, 3, 2])
    """
    return stacking.make_parallel(uncompiled(as_module(module)), n, init)


def stack(modules: Iterable[Any]) -> Any:
    """An ensemble with copies of the weights of ``modules``, which must be alike in structure and settings.

    >>> stack([nn.Linear(4, 2) for _ in range(3)]).weight.shape
    torch.Size([3, 2, 4])
    """
    if not isinstance(modules, Iterable) or isinstance(modules, (str, nn.Sequential, Batched)):
        raise TypeError(f"stack expected a list of modules, got {describe(modules)}")
    return stacking.stack([uncompiled(as_module(module)) for module in modules])
