"""Notices two things that a member may do outside any torch function: saving a file, and seeding torch's generator.

Saving is refused, as all members would write one file and only the last would be in it. Seeding needs the loop.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from alf_lite.foreign.operators import Refusal

SAVERS = {"save", "save_file", "save_model", "savez", "savez_compressed", "dump"}
SEEDERS = {"manual_seed", "set_rng_state"}
seedings = [0]
"""How often watched code has seeded torch's generator."""
_LIBRARIES = {"torch", "numpy", "safetensors", "joblib", "json"}
_ADVICE = (
    "the members cannot save themselves, as each would overwrite the last. Save the ensemble with "
    "torch.save(ensemble.state_dict(), path), or one member with member(ensemble, i)"
)


@contextlib.contextmanager
def watching_calls() -> Iterator[None]:
    """Look at each call before it runs. This slows Python down, and stands aside for a profiler."""
    is_free = sys.getprofile() is None
    try:
        if is_free:
            sys.setprofile(_on_call)
        yield
    finally:
        if is_free:
            sys.setprofile(None)


def check_not_saving() -> None:
    """Raise if a tensor is being pickled."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "__reduce_ex__":
        frame = frame.f_back
    if frame is not None:
        raise Refusal(_ADVICE)


def _on_call(frame: FrameType, event: str, argument: object) -> None:
    if event == "call":
        name = frame.f_code.co_name
        saves = name in SAVERS and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES
        if name in SEEDERS and frame.f_globals.get("__name__") == "torch.random":
            seedings[0] += 1
    else:  # pickle.dump gets a file that is open already
        saves = event == "c_call" and argument is open and not SAVERS.isdisjoint(frame.f_code.co_names)
    if saves:
        raise Refusal(_ADVICE)
