"""Copies and views of a module graph. Stacking, ``member``, ``call_members`` and the loop all rest on this.

An ensemble's node has the member's own attributes, with ``ensemble_shape`` and a ``Record`` beside them.
"""

import copy
import enum
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from types import MethodType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from alf_lite._torch import CALL_HOOKS
from alf_lite.core.record import Batched, Record, describe, record_of, shape_of
from alf_lite.core.values import SCALARS
from alf_lite.errors import label

State: TypeAlias = dict[str, Any]
Edit: TypeAlias = Callable[[nn.Module, State], type]
"""Changes the ``__dict__`` for the copy of a node, and returns the copy's class."""

STRUCTURE = ("_parameters", "_buffers", "_modules")
ENSEMBLE_KEYS = ("ensemble_shape", "_record")
# nn.LSTM's second references to its weights, Module.compile's reference to the module, and cached plans.
DERIVED = ("_flat_weights", "_flat_weight_refs", "_compiled_call_impl", "_plans")
FSDP_PREFIX = "__composable_api"  # of the attributes in which FSDP2 keeps its process groups
_OLD_COMPILER = torch.__version__ < "2.13"
_HOLDER_KEYS = (*vars(nn.Module()), *ENSEMBLE_KEYS, "_size", "_keys")


class PerMember(tuple[Any, ...]):
    """The values of an attribute that differs between the members, one for each."""


class _Absent(enum.Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT
"""In a ``PerMember``, stands for a member that lacks the attribute."""


def rebuild(
    module: nn.Module, convert: Callable[[Tensor], Tensor], edit: Edit | None = None, deep: bool = False
) -> dict[nn.Module, Any]:
    """Copy the graph of ``module`` with each tensor converted, keeping ties. Maps each node to its copy.

    A view (``deep=False``) shares all other attributes, and takes a few microseconds a node. A deep copy
    shares nothing, and its parameters are new leaves. No constructor runs.
    """
    copies: dict[nn.Module, Any] = {}
    tensors: dict[Tensor, Tensor] = {}

    def tensor(old: Tensor | None) -> Tensor | None:
        if old is None:
            return None
        new = tensors.get(old)
        if new is None:
            new = convert(old)
            if deep and isinstance(old, nn.Parameter):
                new = nn.Parameter(new.detach(), old.requires_grad)
            elif deep:
                new = new.detach().requires_grad_(old.requires_grad and old.is_leaf)
            tensors[old] = new
        return new

    def visit(node: nn.Module) -> nn.Module:
        if node in copies:
            return copies[node]
        state = view_state(node, tensor)
        if deep:
            state = {name: value for name, value in state.items() if not name.startswith((FSDP_PREFIX, "_plans"))}
            state.update({name: tensor(value) for name, value in tensor_attributes(node).items()})
        new: nn.Module = object.__new__(type(node) if edit is None else edit(node, state))
        copies[node] = new
        state["_modules"] = {name: None if child is None else visit(child) for name, child in node._modules.items()}
        if _cannot_list_attributes():
            for name, value in {**state, "_attribute_names": tuple(state)}.items():
                new.__dict__[name] = value
        else:
            new.__dict__.update(state)
        return new

    visit(module)
    memo: dict[int, Any] = {}
    for node, new in copies.items():
        for name in list(vars(new)) if deep else record_of(node).aliases:
            if not memo:
                memo = {id(key): pair[1] for pair in (*copies.items(), *tensors.items()) for key in pair}
            if name in vars(new) and name not in STRUCTURE and (deep or not is_optimiser(vars(new)[name])):
                try:
                    vars(new)[name] = copy_attribute(vars(new)[name], memo)
                except TypeError as error:
                    raise TypeError(f"cannot copy the attribute {name!r} of {label(module, node)}: {error}") from error
        link_weights(new)
        if deep and isinstance(new, nn.RNNBase):
            new.flatten_parameters()  # for cuDNN; it does nothing on other devices
        if not deep and "forward" in node.__dict__ and "forward" in new.__dict__ and shape_of(node):
            new.__dict__["forward"] = copy_attribute(node.__dict__["forward"], {id(node): new})
    return copies


def view_state(node: nn.Module, convert: Callable[[Tensor], Any]) -> State:
    """The ``__dict__`` for a view of one node, with its parameters and buffers converted."""
    state = attributes(node)
    for name in DERIVED:
        state.pop(name, None)
    state["_plans"] = None
    for table in ("_parameters", "_buffers"):
        state[table] = {name: None if value is None else convert(value) for name, value in state[table].items()}
    return state


def link_weights(new: nn.Module) -> None:
    """Give a copy of a stock recurrent layer the second references that it keeps to its weights."""
    if isinstance(new, nn.RNNBase):
        weights = [getattr(new, name, None) for name in new._flat_weights_names]
        references = [None if weight is None else weakref.ref(weight) for weight in weights]
        new.__dict__["_flat_weights"], new.__dict__["_flat_weight_refs"] = weights, references


def attributes(node: nn.Module) -> State:
    """A copy of the ``__dict__`` of a node."""
    if not torch.compiler.is_dynamo_compiling():
        return dict(node.__dict__)
    names: Any = node.__dict__
    if _OLD_COMPILER:
        names = names.get("_attribute_names") or (node._attribute_table if isinstance(node, Batched) else _HOLDER_KEYS)
    # Code that had seen the plans would be compiled again whenever an eager call added one.
    return {name: node.__dict__[name] for name in names if name != "_plans" and name in node.__dict__}


def is_optimiser(value: Any) -> bool:
    """Whether an attribute holds an optimiser. A view has no use for one, and it is costly to copy."""
    return isinstance(value[0] if type(value) is PerMember else value, torch.optim.Optimizer)


def differs_by_member(state: State) -> bool:
    """Whether any of these attributes has a value for each member."""
    return PerMember in list(map(type, state.values()))


def _cannot_list_attributes() -> bool:
    """The compiler of torch 2.11 reads and writes a module's ``__dict__`` only one key at a time."""
    return _OLD_COMPILER and torch.compiler.is_dynamo_compiling()


def clone(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    return tensor.clone(memory_format=torch.contiguous_format)


def scratch_copy(module: nn.Module) -> Any:
    """A deep copy of ``module``, to run or overwrite without disturbing it."""
    return rebuild(module, clone, lambda node, state: type(node), deep=True)[module]


def same_generators(module: nn.Module, *tensors: Tensor) -> Any:
    """A context after which the random generators that ``module`` might use are as they were."""
    used = (*module.parameters(), *module.buffers(), *tensors)
    devices = list({tensor.device for tensor in used if not (tensor.is_cpu or tensor.is_meta)})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")


def without_axis(index: int | None, unhook: Container[nn.Module] = ()) -> Edit:
    """The edit that turns an ensemble into its member ``index``, or into any member if that is None.

    The nodes in ``unhook`` lose the hooks that were registered on the ensemble. A member's own hooks stay.
    """

    def edit(node: nn.Module, state: State) -> type:
        if not state.get("ensemble_shape"):
            raise ValueError(f"the ensemble holds {describe(node)}; replace it with an ensemble of the same size")
        if node in unhook:
            state.update({name: OrderedDict() for name in CALL_HOOKS})
            # A forward that was bound on the ensemble, as accelerate does, is like a hook on it.
            for name in [name for name, value in state.items() if name == "forward" or _is_method_of(node, value)]:
                del state[name]
        if index is not None:
            state.update({name: value[index] for name, value in state.items() if type(value) is PerMember})
            for name in [name for name, value in state.items() if value is ABSENT]:
                del state[name]
        record: Record = state["_record"]
        inner_shape = state["ensemble_shape"][1:]  # a merged view has fewer axes than records
        if inner_shape:
            state.update({"ensemble_shape": inner_shape, "_record": record.inner})
        else:
            del state["ensemble_shape"], state["_record"]
            bare = [name for name in record.tensor_attributes if name in state["_buffers"]]
            if bare:
                state.update({name: state["_buffers"].pop(name) for name in bare})
                state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"] - set(bare)
        if inner_shape and not record.wraps:
            return type(node)
        for name, value in record.hooks.items():
            state[name] = OrderedDict({**value, **state[name]}) if name in CALL_HOOKS else value
        for name, key, hook in state.get("_added_hooks") or ():
            state[name] = OrderedDict({**state[name], key: hook})
        return record.member_type or type(node)

    return edit


def _is_method_of(node: nn.Module, value: Any) -> bool:
    return isinstance(value, MethodType) and value.__self__ is node and value.__func__ is type(node).forward


def with_members(count: int, indices: Callable[[], Sequence[int]]) -> Edit:
    """The edit that keeps ``count`` of an ensemble's members. ``indices`` is called only if it is needed."""

    def edit(node: nn.Module, state: State) -> type:
        if "forward" in state and getattr(state["forward"], "__self__", None) is not node:
            raise ValueError(
                f"{describe(node)} has a forward that was set from outside, which would run all the members. "
                "Bind it with types.MethodType(function, ensemble), or use a hook"
            )
        state["ensemble_shape"] = (count, *state["ensemble_shape"][1:])
        for name, value in list(state.items()) if differs_by_member(state) else ():
            if type(value) is PerMember:
                state[name] = PerMember(value[i] for i in indices())
        return type(node)

    return edit


def merged(module: nn.Module) -> Any:
    """A view of an ensemble of ensembles in which its member axes are one."""
    depth = len(vars(module)["ensemble_shape"])

    def edit(node: nn.Module, state: State) -> type:
        shape = state["ensemble_shape"]
        state["ensemble_shape"] = (torch.Size(shape[:depth]).numel(), *shape[depth:])
        return type(node)

    return rebuild(module, lambda tensor: tensor.flatten(0, depth - 1), edit)[module]


def blank_member(module: nn.Module) -> Any:
    """A view of a member without its data, for reading settings and shapes."""
    return rebuild(module, lambda t: torch.empty(t.shape[1:], dtype=t.dtype, device="meta"), without_axis(0))[module]


def tensor_attributes(node: nn.Module) -> dict[str, Tensor]:
    """The tensor attributes of a plain node. One that is set on an ensemble is a setting of all its members."""
    return {} if shape_of(node) else {name: value for name, value in vars(node).items() if isinstance(value, Tensor)}


def own_tensors(node: nn.Module) -> dict[str, Tensor]:
    """The parameters, buffers and tensor attributes of a node, without its children's."""
    everything = {**tensor_attributes(node), **node._parameters, **node._buffers}
    return {name: value for name, value in everything.items() if value is not None}


def all_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a graph with its path. A tied tensor comes once for each path."""
    for path, node in module.named_modules(remove_duplicate=False):
        for name, tensor in own_tensors(node).items():
            yield f"{path}.{name}" if path else name, tensor


def copy_attribute(value: Any, memo: dict[int, Any]) -> Any:
    """``deepcopy`` for an attribute of a module."""
    if isinstance(value, (*SCALARS, ModuleType)):
        return value
    if isinstance(value, Tensor):
        return memo[id(value)] if id(value) in memo else clone(value.detach())
    if type(value) in (OrderedDict, set) and not value:  # most of a module's attributes are empty hook tables
        return type(value)()
    with _CopyResults():
        return copy.deepcopy(value, memo)


class _CopyResults(TorchFunctionMode):
    """Lets ``deepcopy`` pass the results that a ``forward`` left in an attribute, by detaching them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
