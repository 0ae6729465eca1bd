"""``Module.apply`` for an ensemble: the function gets each member's layers, as plain modules."""

import gc
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from alf_lite import _torch
from alf_lite.core.graph import PerMember
from alf_lite.core.origins import note_setting
from alf_lite.foreign import loop
from alf_lite.foreign.arguments import Call, Inputs
from alf_lite.foreign.journal import Journal


def apply_to_members(ensemble: nn.Module, function: Callable[[nn.Module], object]) -> None:
    """Keep the values and settings that ``function`` changes. What would last only as long as the views is refused."""
    seen: list[tuple[weakref.ref[nn.Module], weakref.ref[nn.Parameter]]] = []

    def invoke(member: nn.Module, inputs: Inputs) -> None:
        hooks = RemovableHandle.next_id
        member.apply(function)  # type: ignore[arg-type]
        seen.extend((weakref.ref(part), weakref.ref(p)) for part in member.modules() for p in part.parameters(False))
        if RemovableHandle.next_id != hooks:
            raise ValueError("apply works on passing views of the members; register hooks on ensemble.modules()")

    def has_kept_weights() -> bool:
        return any(part() is None and weight() is not None for part, weight in seen)

    if any(hasattr(parameter, "device_mesh") for parameter in ensemble.parameters()):
        raise ValueError("apply cannot reach members that are sharded over processes; apply it before sharding")
    before = {node: dict(vars(node)) for node in ensemble.modules()}
    with torch.no_grad():
        loop.run(Call([ensemble], invoke, ((), {})))
    for node, old in before.items():
        for name, value in list(vars(node).items()):
            if value is not old.get(name) and type(value) is not PerMember:
                note_setting(node, name, value)
    # In an ensemble of ensembles, the outer journal holds weights too.
    if has_kept_weights() and not isinstance(_torch.top_function_mode(), Journal):
        gc.collect()
        if has_kept_weights():
            raise ValueError("the weights that apply shows get no gradients; collect them from ensemble.parameters()")
