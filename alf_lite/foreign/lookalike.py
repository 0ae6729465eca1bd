"""Lets code that picks a model's layers by their type find them in an ensemble too."""

import inspect
import sys
from types import FrameType
from typing import Any

from torch import nn

from alf_lite.core.record import WRAPPERS, describe
from alf_lite.foreign.mentions import is_users_module, names_in
from alf_lite.foreign.wrapper import Foreign

# The parts of torch that pick norms by type. The rest of it, such as the compiler, must see the real class.
_PICKERS = ("torch.optim.swa_utils", "torch.nn.modules.batchnorm")
# These read a weight's shape, and would take the member axis for the outputs.
_INITIALISERS = {f"{name}_{kind}_" for name in ("xavier", "kaiming") for kind in ("uniform", "normal")}
_INITIALISERS |= {"orthogonal_", "eye_", "dirac_", "sparse_", "variance_scaling_init", "_calculate_fan_in_and_fan_out"}
_REAL_CLASS = vars(object)["__class__"]


class Lookalike(Foreign):
    """An ensemble of a stock layer. For a user's code, ``isinstance`` sees the members' class."""

    @property
    def __class__(self) -> type:
        caller = sys._getframe(1)
        home = caller.f_globals.get("__name__", "")
        if self._record.member_type is None or not (home in _PICKERS or is_users_module(home)):
            return type(self)
        self._check_not_initialising(caller)
        return self._record.member_type

    @__class__.setter
    def __class__(self, cls: type) -> None:  # as fully_shard does
        _REAL_CLASS.__set__(self, cls)

    def _check_not_initialising(self, caller: FrameType) -> None:
        has_matrix = any(p is not None and p.ndim > 1 + len(self.ensemble_shape) for p in self._parameters.values())
        found = _INITIALISERS & names_in(caller.f_code, caller.f_globals) if has_matrix else ()
        if found and "isinstance" in caller.f_code.co_names:
            raise TypeError(
                f"this code picks layers by type and uses {min(found)}, which would treat the weights of "
                f"{describe(self)} as those of one layer. Use model.apply(function), which gets each member's layer"
            )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self.__getstate__()  # pickle would compare the class with __class__


_HOMES = "activation batchnorm conv dropout flatten instancenorm linear normalization pooling rnn sparse"
for _home in (getattr(nn.modules, name) for name in _HOMES.split()):
    _classes = inspect.getmembers(_home, inspect.isclass)
    WRAPPERS.update({cls: Lookalike for _, cls in _classes if cls.__module__ == _home.__name__})
