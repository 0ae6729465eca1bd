"""The names that a gin file can use."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import gin
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import initializers, layers, networks, optim, specs
from alf_lite.config import internals
from alf_lite.config.constructors import Configured
from alf_lite.config.freezing import freeze, freezing
from alf_lite.config.parameters import annotations
from alf_lite.core.constructors import BINDERS, construct, is_constructor
from alf_lite.core.ensembles import make_parallel
from alf_lite.core.initialisation import Init
from alf_lite.core.layer import as_module

_ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu mish glu tanh sigmoid softplus softsign hardtanh
    hardswish hardsigmoid logsigmoid softmax log_softmax normalize abs exp log log1p neg sqrt square sin cos clamp"""
_INITIALIZERS = """constant_ zeros_ ones_ eye_ uniform_ normal_ trunc_normal_ orthogonal_ xavier_uniform_ xavier_normal_
    kaiming_uniform_ kaiming_normal_"""
_TORCH_LAYERS = """Linear Embedding Flatten Unflatten Identity Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d
    BatchNorm1d BatchNorm2d LayerNorm RMSNorm GroupNorm Dropout Dropout1d Dropout2d MaxPool1d MaxPool2d AvgPool1d
    AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d Upsample LSTM GRU LSTMCell GRUCell ReLU ReLU6 LeakyReLU PReLU ELU SELU
    CELU GELU SiLU Mish GLU Tanh Sigmoid Softplus Softsign Hardtanh Hardswish Softmax LogSoftmax"""


def _ensemble(network: object = gin.REQUIRED, n: int = gin.REQUIRED, seeds: Sequence[int] | None = None) -> nn.Module:
    """The ensemble that the bindings ``ensemble.network`` and ``ensemble.n`` describe, after ``load_config``."""
    return _make_parallel(network, n, seeds=seeds)


def _make_parallel(module: Any, n: int, init: Init | None = None, seeds: Sequence[int] | None = None) -> nn.Module:
    # A constructor is not frozen, so that the references among its bindings are built anew for each member.
    frozen = freeze(module)
    source = functools.partial(construct, module) if is_constructor(frozen) and frozen is not module else frozen
    return make_parallel(source, n, freeze(init), seeds=seeds)


def _torch_sequential(steps: Sequence[object]) -> nn.Sequential:
    if not isinstance(steps, (list, tuple)):
        raise TypeError(f"steps must be a list, got {steps!r}")
    return nn.Sequential(*map(as_module, freeze(steps)))


def _configure_in_place(cls: Any, module: str) -> None:
    # Unwrapping keeps the bindings of a configurable base class, such as Scale, from its subclasses.
    raw = inspect.unwrap(cls.__init__)
    # Listing the parameters keeps **kwargs from taking any name, a mistyped one included.
    named = [name for name in annotations(raw) if name != "**"]
    cls.__init__ = plain = freezing(raw)
    configured = gin.configurable(cls.__name__, module, allowlist=named)(cls).__init__

    @functools.wraps(raw)
    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        # gin rewrites the errors that pass through it, which a program that binds nothing should not see.
        (configured if internals.is_configured() else plain)(self, *args, **kwargs)

    cls.__init__ = __init__


def _register_ours() -> None:
    for package in (layers, networks, specs):
        for cls in (getattr(package, name) for name in package.__all__):
            if isinstance(cls, type) and cls not in (layers.Layer, networks.Network):
                _configure_in_place(cls, package.__name__)
    _configure_in_place(optim.Adam, "alf_lite.optim")
    gin.external_configurable(networks.clipped_exp, module="alf_lite.networks")
    for name in initializers.__all__:
        gin.external_configurable(getattr(initializers, name), name, "alf_lite.initializers")
    gin.external_configurable(_make_parallel, "make_parallel", "alf_lite")
    for name in ("Sequential", "Branch", "LSTMCell", "GRUCell"):
        internals.add_alias(name, f"alf_lite.networks.{name}")
    internals.add_alias("Identity", "alf_lite.layers.Identity")


def _register_torch() -> None:
    taken = set(internals.selectors())  # by a program that registered some of these before it imported us
    activations = [name + suffix for name in _ACTIVATIONS.split() for suffix in ("", "_")]
    for home, names in ((torch, activations), (F, activations), (nn.init, _INITIALIZERS.split())):
        for name in names:
            if (function := getattr(home, name, None)) and f"{home.__name__}.{name}" not in taken:
                allowlist = list(annotations(function)) if inspect.isbuiltin(function) else None
                gin.external_configurable(function, name, home.__name__, allowlist)
    for name in _TORCH_LAYERS.split():
        cls, selector = getattr(nn, name), f"torch.nn.{name}"
        if selector in taken:
            continue
        if cls.__module__ == "torch.nn.modules.activation":
            # gin.torch.external_configurables has these under this name. A second would make "ReLU" ambiguous.
            gin.external_configurable(cls)
            for alias in (selector, f"nn.{name}"):
                internals.add_alias(alias, f"{cls.__module__}.{name}")
        else:  # Identity would swallow any keyword
            gin.external_configurable(cls, name, "torch.nn", ["self"] if cls is nn.Identity else None)
    if "torch.nn.Sequential" not in taken:
        gin.external_configurable(_torch_sequential, "Sequential", "torch.nn")


BINDERS.append(Configured.now)
with gin.unlock_config():  # a program may import us after gin.finalize
    ensemble = gin.external_configurable(_ensemble, "ensemble", "alf_lite")
    _register_ours()
    _register_torch()
