"""The two public ways to make an ensemble: ``make_parallel`` and ``stack``."""

from collections.abc import Callable, Iterable, Sequence
from typing import overload

from torch import Tensor, nn

from alf_lite.core import constructors, stacking
from alf_lite.core.assembly import M
from alf_lite.core.initialisation import Init, check_init, run_init
from alf_lite.core.layer import as_module
from alf_lite.core.record import Batched, describe, uncompiled
from alf_lite.core.values import MAX_MEMBERS
from alf_lite.errors import check_int


@overload
def make_parallel(module: M, n: int, init: Init | None = None) -> M: ...
@overload
def make_parallel(
    module: Callable[[], M], n: int, init: Init | None = None, *, seeds: Sequence[int] | Tensor | None = None
) -> M: ...
@overload
def make_parallel(module: Callable[..., object], n: int, init: Init | None = None) -> nn.Module: ...
def make_parallel(
    module: Callable[..., object], n: int, init: Init | None = None, *, seeds: Sequence[int] | Tensor | None = None
) -> nn.Module:
    """``n`` newly initialised members, as one module that runs on ``[B, n, ...]``.

    The result has the members' attributes and methods, so a type checker is told that it has their class.

    Args:
        module: A constructor, such as ``Agent`` or ``lambda: Agent(envs)``, which is called once for each member
            and again for later resets. Or a module, which is left as it was while copies of it are reset; that
            is refused where it may not be what its constructor did. Or a function of an input.
        n: The number of members, from 1 to 1,000,000.
        init: Called on each new member, to initialise it by hand.
        seeds: With a constructor, member i starts as it would after ``torch.manual_seed(seeds[i])``, and torch's
            generators are left as they were.

    >>> import torch
    >>> make_parallel(nn.Linear(4, 2), 3)(torch.ones(8, 3, 4)).shape
    torch.Size([8, 3, 2])
    >>> make_parallel(lambda: nn.Linear(4, 2), 3, seeds=[7, 8, 9]).weight.shape
    torch.Size([3, 2, 4])
    """
    n = check_int("n", n, 1, MAX_MEMBERS)
    check_init(init)
    first_seed, *other_seeds = constructors.check_seeds(seeds, n)
    is_built = False

    def build(seed: int | None) -> nn.Module:
        nonlocal is_built
        with constructors.seeded(seed):
            member, is_built = constructors.construct(module), True
            if init is not None:
                run_init(init, member)
        return member

    if constructors.is_constructor(module) or constructors.may_be_constructor(module):
        try:
            return stacking.from_constructor(build(first_seed), map(build, other_seeds), n, module, init)
        except Exception as error:
            if is_built or seeds is not None or not constructors.needs_input(module, error):
                raise
    if seeds is not None:
        raise TypeError(f"seeds needs a constructor, such as a class or lambda: Agent(envs); got {describe(module)}")
    return stacking.make_parallel(uncompiled(as_module(module)), n, init)


@overload
def stack(modules: Iterable[M]) -> M: ...
@overload
def stack(modules: Iterable[Callable[..., object]]) -> nn.Module: ...
def stack(modules: Iterable[Callable[..., object]]) -> nn.Module:
    """An ensemble of copies of ``modules``, which must have one structure. Each member keeps its own attributes.

    >>> stack([nn.Linear(4, 2) for _ in range(3)]).weight.shape
    torch.Size([3, 2, 4])
    """
    if not isinstance(modules, Iterable) or isinstance(modules, (str, nn.Sequential, Batched)):
        raise TypeError(f"stack expected a list of modules, got {describe(modules)}")
    members = list(modules)
    if any(constructors.is_constructor(m) and not constructors.takes_input(m) for m in members):
        raise TypeError("stack expected a list of modules, got a constructor; call it, or pass it to make_parallel")
    return stacking.stack([uncompiled(as_module(module)) for module in members])
