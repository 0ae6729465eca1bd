"""Turn any PyTorch module into n independent copies that run as one batched module on ``[B, n, ...]``."""

from alf_lite import config, distributed, initializers, layers, nest, networks, optim, specs, testing
from alf_lite import networks as nn
from alf_lite.config import ConfigError, from_config, load_config
from alf_lite.core.ensembles import make_parallel, stack
from alf_lite.core.registry import register_kernel
from alf_lite.core.stacking import ensemble_size, member
from alf_lite.core.values import Shared, make_parallel_input, make_parallel_spec
from alf_lite.errors import InputError
from alf_lite.foreign.fallback import LoopWarning
from alf_lite.members.editing import (
    copy_member,
    flat_parameters,
    join,
    load_flat_parameters,
    load_members,
    reset_members,
    select,
    set_member,
)
from alf_lite.members.polyak import polyak_update
from alf_lite.members.routing import call_members, route
from alf_lite.optim.clipping import clip_grad_norm_
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.summary import summary

__all__ = [
    "BoundedTensorSpec",
    "ConfigError",
    "InputError",
    "LoopWarning",
    "Shared",
    "TensorSpec",
    "call_members",
    "clip_grad_norm_",
    "config",
    "copy_member",
    "distributed",
    "ensemble_size",
    "flat_parameters",
    "from_config",
    "initializers",
    "join",
    "layers",
    "load_config",
    "load_flat_parameters",
    "load_members",
    "make_parallel",
    "make_parallel_input",
    "make_parallel_spec",
    "member",
    "nest",
    "networks",
    "nn",
    "optim",
    "polyak_update",
    "register_kernel",
    "reset_members",
    "route",
    "select",
    "set_member",
    "specs",
    "stack",
    "summary",
    "testing",
]
