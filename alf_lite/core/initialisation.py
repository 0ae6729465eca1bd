"""Makes new members: by their constructor where the ensemble has one, and otherwise by ``reset_parameters``."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite._torch import gradient_hooks, write_count
from alf_lite.core.assembly import extract, free_attributes, memo_for, overwrite
from alf_lite.core.comparison import counterparts
from alf_lite.core.constructors import Remembered, construct
from alf_lite.core.gradient_hooks import add_hooks, member_hooks
from alf_lite.core.graph import all_tensors, clone, copy_attribute, own_tensors, tensor_attributes
from alf_lite.core.origins import origin_of
from alf_lite.core.record import shape_of
from alf_lite.core.resetting import children_first, reset, resetter
from alf_lite.errors import label, type_name

Init: TypeAlias = Callable[[Any], object]
"""Sets the weights of one plain member in place."""


def check_init(init: object) -> None:
    """Refuse an ``init`` that is neither None nor a function."""
    if init is not None and not callable(init):
        raise TypeError(f"init must be a function that initialises one member, got {init!r}")


@torch.no_grad()
def run_init(init: Init, module: nn.Module) -> None:
    """Call ``init`` on a new member, and refuse one that does more than set values."""

    def layout() -> list[object]:
        tensors = module.state_dict(keep_vars=True).items()
        weights = [(name, p.dtype, p.requires_grad) for name, p in module.named_parameters()]
        return [*module.modules(), *weights, *[(name, tensor.shape) for name, tensor in tensors]]

    before = layout()
    init(module)
    if layout() != before:
        raise ValueError(
            "init must only set the values of a member's tensors, but it changed its layers, or a parameter's "
            "shape, dtype, ties or requires_grad. Make that change in the module before make_parallel"
        )


def reinitialise(
    ensemble: nn.Module, indices: Sequence[int], init: Init | None = None, new: bool = False
) -> Callable[[], None]:
    """Prepare new members for these places, and return the function that puts them there. See ``overwrite``."""
    check_init(init)
    root = origin_of(ensemble)
    if init is None and root.init and not root.constructor and not root.path:
        init = root.init.get()
    if not indices or {tensor.is_meta for _, tensor in all_tensors(ensemble)} == {True}:
        return lambda: None
    for node in ensemble.modules():
        _check_origin(ensemble, node, init)
    return overwrite(ensemble, indices, _new_members(ensemble, indices, init), new=new)


def _check_origin(ensemble: nn.Module, node: nn.Module, init: Init | None) -> None:
    origin, name = origin_of(node), type_name(ensemble)
    start = f"cannot initialise new members: {label(ensemble, node)}"
    if origin.constructor and origin.constructor.get() is None:
        raise ValueError(
            f"{start} came from a constructor that {origin.constructor.loss}. Use a class, a function defined at the "
            "top of a module, or a functools.partial of one; or build each new member and pass it to set_member"
        )
    if init is not None:
        return
    lacks_init = origin.init and (origin.init.get() is None or not origin.constructor)
    if lacks_init and (node is ensemble or own_tensors(node)):
        raise ValueError(f"{start} was initialised with init=, which is not available here. Pass init= again")
    added = [name for name, p in node._parameters.items() if p is not None and name not in origin.kept]
    problem = origin.problem or (added and f"has gained the parameter {added[0]!r}")
    if problem and not origin.constructor:
        raise ValueError(
            f"{start} {problem}. Pass the constructor in place of the module, as in make_parallel({name}, n) or "
            f"make_parallel(lambda: {name}(...), n). Or pass init=, a function that initialises one member after its "
            "reset. To keep weights as they are, use stack([build() for _ in range(n)])"
        )


def _new_members(ensemble: nn.Module, indices: Sequence[int], init: Init | None) -> Iterator[nn.Module]:
    origins = {node: origin_of(node) for node in ensemble.modules()}
    constructed = {node for node, origin in origins.items() if origin.constructor}
    is_reusable = False
    for i in indices:
        if not is_reusable:
            copies = extract(ensemble, i, unhooked=constructed)
            _start_over(ensemble, copies, with_init=init is None)
            built = {copies[node] for node in constructed}
            order = [node for node in children_first(copies[ensemble], origins[ensemble].reverse) if node not in built]
            is_reusable = init is None and not built and all(_only_sets_tensors(*pair) for pair in copies.items())
        missed = [(node, name, getattr(copies[node], name)) for node in origins for name in origins[node].missed]
        with torch.no_grad():
            counts = [write_count(t.fill_(torch.nan) if t.is_floating_point() else t) for _, _, t in missed]
            for node in order:
                if shape_of(node):
                    reinitialise(node, range(shape_of(node)[0]), new=True)()
                else:
                    reset(node)
            _mirror(copies)
        if init is not None:
            run_init(init, copies[ensemble])
        for (node, name, before), count in zip(missed, counts, strict=True):
            after = getattr(copies[node], name)
            if after.isnan().any() if after.is_floating_point() else after is before and write_count(after) == count:
                raise ValueError(
                    f"cannot initialise new members: neither reset_parameters() nor init sets {name!r} of "
                    f"{label(ensemble, node)}. Set it in init, or pass make_parallel the constructor"
                )
        yield copies[ensemble]


def _only_sets_tensors(node: nn.Module, plain: nn.Module) -> bool:
    """Whether one copy of a node can serve for every new member in turn, which is much faster."""
    method = resetter(plain)
    is_known = method is None or (getattr(method, "__module__", None) or "").startswith(("alf_lite.", "torch.nn."))
    differs = set(origin_of(node).kept) - set(node._parameters) or any(map(member_hooks, own_tensors(node).values()))
    return is_known and not differs and not shape_of(plain)


def _start_over(ensemble: nn.Module, copies: dict[nn.Module, nn.Module], with_init: bool) -> None:
    """Give a copy of a member the tensors and attributes of a new one, apart from what a reset will set."""
    built: dict[Remembered, nn.Module] = {}
    sources = {}
    for node in copies:
        origin = origin_of(node)
        if origin.constructor:
            if origin.constructor not in built:
                built[origin.constructor] = origin.constructor.separate(construct(origin.constructor))
                if origin.init and with_init:
                    run_init(origin.init, built[origin.constructor])
            sources[node] = _source(ensemble, node, built[origin.constructor])
    parts = counterparts(ensemble, copies[ensemble])
    for node, source in sources.items():
        parts |= {source: copies[node]} | {t: own_tensors(copies[node]).get(k) for k, t in own_tensors(source).items()}
    memo = memo_for(parts, *[origin_of(node).attributes for node in copies])
    for node, plain in copies.items():
        origin = origin_of(node)
        if node in sources:
            source = sources[node]
            _restore(plain, source._buffers | own_tensors(source), free_attributes(source) | origin.attributes, memo)
        elif not shape_of(plain):
            _restore(plain, origin.tensors, origin.attributes, memo, origin.kept)


@torch.no_grad()
def _restore(
    plain: nn.Module,
    tensors: dict[str, Tensor | None],
    attributes: dict[str, object],
    memo: dict[int, object],
    kept: Sequence[str] = (),
) -> None:
    """Make these the tensors and attributes of a plain node. Of its others, only those in ``kept`` stay."""
    state, stays = vars(plain), {*tensors, *kept}
    for name in {*free_attributes(plain), *tensor_attributes(plain)} - stays:
        del state[name]
    for name in plain._buffers.keys() - stays:
        del plain._buffers[name]
    for name, value in tensors.items():
        old = own_tensors(plain).get(name)
        if value is not None and value.is_meta:  # the ensemble has been given memory since
            continue
        if old is not None and value is not None and old.shape == value.shape:
            old.copy_(value)
            add_hooks(old, () if gradient_hooks(old) else gradient_hooks(value))
        else:
            table = plain._buffers if name in plain._buffers else state
            table[name] = None if value is None else clone(value.detach())
    state.update({name: copy_attribute(value, memo) for name, value in attributes.items()})


def _source(ensemble: nn.Module, node: nn.Module, built: nn.Module) -> nn.Module:
    """The part of what the constructor has built that stands for a node of the ensemble."""

    def shapes(module: nn.Module, skip: int) -> dict[str, list[int]]:
        return {name: list(p.shape[skip:]) for name, p in module._parameters.items() if p is not None}

    source = dict(built.named_modules(remove_duplicate=False)).get(origin_of(node).path)
    if source is None or type_name(source) != type_name(node) or shapes(source, 0) != shapes(node, 1):
        now = "none" if source is None else f"a {type_name(source)} with {shapes(source, 0)}"
        raise ValueError(
            f"cannot initialise new members: {label(ensemble, node)} has the parameters {shapes(node, 1)}, but the "
            f"constructor now builds {now}. Build each new member yourself, and pass it to set_member"
        )
    return source


def _mirror(copies: dict[nn.Module, nn.Module]) -> None:
    """Give each later twin the parameters of the first."""
    first: dict[object, nn.Module] = {}
    for node, plain in copies.items():
        twins = origin_of(node).twins
        if twins and first.setdefault(twins, plain) is not plain:
            for name, parameter in plain.named_parameters(recurse=False):
                parameter.copy_(getattr(first[twins], name))
