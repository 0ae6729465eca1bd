"""The hooks that members have on their parameters. Each sees its own member's slice of the stacked gradient."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from alf_lite._torch import gradient_hooks

Hooks: TypeAlias = tuple[Callable[[Tensor], Tensor | None], ...]


class _ByMember:
    """The one hook of a stacked tensor that runs those of its members."""

    def __init__(self, hooks: list[Hooks]) -> None:
        self.hooks = hooks

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        parts = list(grad.unbind())
        for i, hooks in enumerate(self.hooks):
            for hook in hooks:
                changed = hook(parts[i])
                parts[i] = parts[i] if changed is None else changed
        return torch.stack(parts)


def member_hooks(stacked: Tensor) -> list[Hooks]:
    """Each member's hooks on a stacked tensor, or an empty list if none has any."""
    return next((hook.hooks for hook in gradient_hooks(stacked) if isinstance(hook, _ByMember)), [])


def set_member_hooks(stacked: Tensor, hooks: dict[int, Hooks]) -> None:
    """Replace the hooks of some members."""
    table = member_hooks(stacked)
    if not table and any(hooks.values()):
        table = [()] * len(stacked)
        add_hooks(stacked, [_ByMember(table)])
    for i in hooks if table else ():
        table[i] = hooks[i]


def add_hooks(tensor: Tensor, hooks: Iterable[Callable[..., Tensor | None]]) -> None:
    """Register hooks on a leaf, even one that is frozen for now."""
    for hook in hooks:
        trainable = tensor.requires_grad
        tensor.requires_grad_().register_hook(hook)
        tensor.requires_grad_(trainable)
