"""Every private name of torch that the library uses, each with its reason.

A name that a later torch lacks is None here. That turns off the feature which needs it, and never breaks the import.
"""

import functools
from typing import Any

import torch


def find(path: str) -> Any:
    """The object at a dotted path below ``torch``, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


# ---- Modules ----

# ---- Running under vmap ----

# ---- Kernels ----

# ---- Optimisers ----

# ---- Several processes ----
