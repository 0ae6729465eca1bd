"""Runs foreign code that no kernel takes: under vmap, and where that fails, in the loop.

Every call tries vmap first, and undoes the attempt if it fails. So how a call runs, and which random numbers it
draws, never depends on the calls before it.
"""

from typing import Any

from alf_lite.core.record import Way, record_of
from alf_lite.foreign import children, loop, vmap
from alf_lite.foreign.arguments import Call
from alf_lite.foreign.fallback import explain, reason_to_loop, run_in_loop
from alf_lite.foreign.fusion import Escaped
from alf_lite.kernels.context import is_eager, is_recording


def run(call: Call, fuses: bool = True) -> Any:
    """Run a call under vmap if that is right, and otherwise in the loop."""
    module, eager = call.roots[0], is_eager()
    if not eager and is_recording():  # vmap does not survive export
        return loop.run(call)
    reason = reason_to_loop(module)
    if reason is None:
        try:
            result = vmap.run(call, children.prepare, fuses, eager)
        except Escaped:
            return run(call, fuses=False)
        except Exception as error:
            reason = explain(error)
        else:
            record_of(module).runs.note(Way.VMAP)
            return result
    return run_in_loop(call, reason)
