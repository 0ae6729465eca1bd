"""``stack``, its inverse ``member``, and ``make_parallel``, which stacks newly initialised modules."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from alf_lite.core.assembly import M, extract, overwrite, replicate
from alf_lite.core.comparison import difference
from alf_lite.core.constructors import Remembered
from alf_lite.core.graph import PerMember, scratch_copy
from alf_lite.core.initialisation import Init, check_init, reinitialise
from alf_lite.core.instances import examine
from alf_lite.core.origins import Origin, Origins, amend, origin_of
from alf_lite.core.record import describe, shape_of, uncompiled
from alf_lite.core.validation import check_copyable
from alf_lite.core.values import MAX_MEMBERS
from alf_lite.errors import as_python, check_int


def make_parallel(module: M, n: int, init: Init | None = None, trust_ours: bool = False) -> M:
    """``n`` newly reset copies of a module. The public form, in ``ensembles``, also takes constructors."""
    n = check_int("n", n, 1, MAX_MEMBERS)
    check_init(init)

    def origins() -> Origins:
        found, remembered = examine(module, trust_ours), init and Remembered.of(init)
        return {node: replace(found[node], path=path, init=remembered) for path, node in module.named_modules()}

    ensemble = replicate(module, n, origins)
    reinitialise(ensemble, range(n), init, new=True)()
    return ensemble


def from_constructor(first: M, others: Iterable[M], n: int, constructor: Callable[[], object], init: Init | None) -> M:
    """An ensemble of the ``n`` modules that a constructor builds. It remembers the constructor."""
    remembered = Remembered.of(constructor)
    origin = Origin(remembered, init=init and Remembered.of(init))
    ensemble = replicate(first, n, lambda: {node: replace(origin, path=path) for path, node in first.named_modules()})
    modules = map(remembered.separate, itertools.chain([first], others))
    overwrite(ensemble, range(n), _alike(first, modules, "the constructor built"), new=True)()
    return ensemble


def stack(modules: Sequence[M]) -> M:
    """An ensemble with copies of these modules. The public form, in ``ensembles``, also takes functions."""
    n = check_int("the number of modules", len(modules), 1, MAX_MEMBERS)
    first = modules[0]

    def origins() -> Origins:
        try:
            return examine(first, trust_ours=True)
        except Exception as error:  # stacking resets nothing, so this matters only to a later reset
            return dict.fromkeys(first.modules(), Origin(problem=f"cannot be reset: {error!r}"))

    ensemble = replicate(first, n, origins)
    overwrite(ensemble, range(n), _alike(first, modules, "cannot stack"), new=True)()
    for node in ensemble.modules():
        _keep_differences(node)
    return ensemble


def fresh_copy(module: M, init: Init | None = None) -> M:
    """A module or an ensemble with the same structure and new weights. Our own layers may have been trained."""
    if not shape_of(module):
        return member(make_parallel(module, 1, init, trust_ours=True), 0)
    twin = scratch_copy(module)
    reinitialise(twin, range(shape_of(module)[0]), init, new=True)()
    return twin


def member(ensemble: M, index: int) -> M:
    """A copy of one member, as a plain module of its own class. Negative indices count from the end.

    >>> member(make_parallel(nn.Linear(4, 2), 3), 0)
    Linear(in_features=4, out_features=2, bias=True)
    """
    inner = as_ensemble(ensemble)
    copies = extract(inner, check_index(index, ensemble_size(inner)))
    for plain in copies.values():
        if not shape_of(plain):
            vars(plain).pop("_added_hooks", None)  # they are ordinary hooks now
    return cast(M, copies[inner])


def ensemble_size(ensemble: nn.Module) -> int:
    """The number of members. For an ensemble of ensembles, the outer number."""
    return shape_of(as_ensemble(ensemble))[0]


def as_ensemble(value: object) -> nn.Module:
    """``value`` without the wrapper of ``torch.compile``, or an error if it is not an ensemble."""
    if not isinstance(value, nn.Module) or not shape_of(value):
        parts = value.named_modules() if isinstance(value, nn.Module) else ()
        inside = [path for path, part in parts if shape_of(part)]
        advice = f"its {inside[0]!r} is one" if inside else "make_parallel and stack make one"
        raise TypeError(f"expected an ensemble, got {describe(value)}; {advice}")
    return uncompiled(value)


def check_index(index: object, n: int) -> int:
    """A member's index as an int from 0 to ``n - 1``."""
    is_bool = isinstance(index, bool) or str(getattr(index, "dtype", "")).endswith("bool")
    try:
        i = operator.index(None if is_bool or getattr(index, "ndim", 0) else index)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"a member index must be an integer, got {index!r}") from None
    if not -n <= i < n:
        raise IndexError(f"member index {i} is out of range for an ensemble of {n}")
    return i % n


def check_indices(indices: Sequence[int] | Tensor, n: int) -> list[int]:
    """A list, tuple, range, array or tensor of member indices as a list of ints from 0 to ``n - 1``."""
    values = as_python(indices)
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"indices must be a sequence of integers, such as [0, 2]; got {indices!r}")
    return [check_index(index, n) for index in values]


def _alike(first: nn.Module, modules: Iterable[nn.Module], start: str) -> Iterable[nn.Module]:
    for i, module in enumerate(modules):
        if module is not first:
            if found := difference(first, module):
                raise ValueError(f"{start} modules 0 and {i}, which differ in structure: {found}")
            check_copyable(module)
        yield module


def _keep_differences(node: nn.Module) -> None:
    """What differed between stacked modules has no one first value, so a reset leaves each member its own."""
    origin = origin_of(node)
    names = [name for name, value in vars(node).items() if type(value) is PerMember]
    tensors = {name: getattr(node, name) for name in origin.tensors if name not in names}
    differing = [name for name, t in tensors.items() if t is not None and not t.is_meta and not (t == t[0]).all()]
    unknown = (f"has its own {k!r} in each member, which no reset sets" for k in differing if k in origin.constants)
    amend(
        node,
        kept=(*origin.kept, *names, *differing),
        tensors={name: value for name, value in origin.tensors.items() if name not in (*names, *differing)},
        attributes={name: value for name, value in origin.attributes.items() if name not in names},
        problem=origin.problem or next(unknown, None),
    )
