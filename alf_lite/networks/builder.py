"""Lays out the steps of a ready-made network, keeping track of the spec between them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core.graph import scratch_copy
from alf_lite.core.layer import as_module, unbound
from alf_lite.errors import check_bool, check_float, check_int
from alf_lite.initializers import variance_scaling_init
from alf_lite.layers import FC, Conv2D, ConvTranspose2D, GetFields, Identity, NestConcat, Reshape
from alf_lite.layers.activation import Activation
from alf_lite.layers.affine import Initializer
from alf_lite.layers.conv import Size2D
from alf_lite.nest import Nest
from alf_lite.networks.containers import Branch, Parallel, Pipeline
from alf_lite.networks.network import infer_output_spec
from alf_lite.networks.options import DEFAULTS, ConvParams, Sizes, Step
from alf_lite.networks.recurrent import LSTMCell
from alf_lite.specs import TensorSpec, check_specs

T = TypeVar("T")
SCALAR = TensorSpec((), torch.float32)
FAN_IN_UNIFORM = functools.partial(variance_scaling_init, gain=3**-0.5, distribution="uniform")
XAVIER_UNIFORM = functools.partial(variance_scaling_init, mode="fan_avg", distribution="uniform")


class NearZero:
    """The default initialiser of an output layer: ``U(-bound, bound)``."""

    def __init__(self, bound: float = 0.003) -> None:
        self.bound = bound

    def __call__(self, weight: Tensor) -> Tensor:
        return nn.init.uniform_(weight, -self.bound, self.bound)


def widen_outputs(network: nn.Module) -> None:
    """Give the ``NearZero`` layers weights of ordinary size. A frozen prior would otherwise be flat for good."""
    for part in network.modules():
        if isinstance(part, FC) and isinstance(part._kernel_initializer, NearZero):
            part._kernel_initializer = variance_scaling_init
            part.reset_parameters()


class Builder:
    """A growing list of steps. ``initializer`` is the network's default for its ``kernel_initializer``."""

    def __init__(self, spec: Nest, options: Mapping[str, object], initializer: Initializer = None) -> None:
        self.input_spec = self.spec = check_specs("input_tensor_spec", spec)
        self.steps: list[nn.Module] = []
        self.options: dict[str, Any] = {**DEFAULTS, **options}
        self.initializer = self.options.get("kernel_initializer") or initializer
        self._norms = {
            "use_bn": check_bool("use_fc_bn", self.options["use_fc_bn"]),
            "use_ln": check_bool("use_fc_ln", self.options["use_fc_ln"]),
            "dropout": check_float("dropout", self.options["dropout"], 0, 1),
        }

    def branch(self, spec: Nest) -> "Builder":
        """An empty builder with the same options."""
        return Builder(spec, self.options, self.initializer)

    def add(self, step: nn.Module, spec: Nest = None) -> None:
        """Append a step. Without the ``spec`` of its output, it is run to find that."""
        self.steps.append(step)
        self.spec = infer_output_spec(step, self.spec) if spec is None else spec

    def encode(self, prefix: str = "") -> "Builder":
        """Preprocess, convolve and apply hidden FCs, as the options that start with ``prefix`` ask."""
        option, convolutions = self.options.get, f"{prefix}conv_layer_params"
        preprocessors = option(f"{prefix}input_processors" if prefix else "input_preprocessors")
        self.preprocess(preprocessors, option(f"{prefix}preprocessing_combiner"))
        for params in conv_params(convolutions, option(convolutions)):
            self.convolve(Conv2D, params, self.activation())
        return self.hidden(f"{prefix}fc_layer_params", option(f"{prefix}fc_layer_params"))

    def preprocess(self, preprocessors: Nest, combiner: Step = None) -> "Builder":
        """Append a nest of preprocessors and a combiner, where they are given."""
        if preprocessors is not None:
            parts = nest.map_structure(lambda part: Identity() if part is None else part, preprocessors)
            self.add(unbound(Parallel)(parts, self.spec) if nest.is_nested(parts) else as_module(parts))
        if combiner is not None:
            self.add(as_module(combiner))
        return self

    def flatten(self) -> int:
        """Make the features one axis, and return its size."""
        spec = self._single()
        if not spec.is_continuous:
            raise ValueError(
                f"expected floating-point features, got {spec}; preprocess with Cast, OneHot or EmbeddingPreprocessor"
            )
        self.reshape(TensorSpec((spec.numel,), spec.dtype))
        return spec.numel

    def hidden(self, argument: str, sizes: Sizes) -> "Builder":
        """Append hidden FCs. ``argument`` is the user's name for ``sizes``."""
        for size in _sequence(argument, sizes, "(256,)"):
            size = check_int(f"each of {argument}", size)
            self.fc(size, self.activation(), kernel_initializer=self.initializer, **self._norms)
        return self

    def lstm(self, argument: str, sizes: int | Sequence[int]) -> "Builder":
        """Append one LSTM cell for each size."""
        for size in sizes if isinstance(sizes, (list, tuple)) else [sizes]:
            cell = unbound(LSTMCell)(self.flatten(), check_int(argument, size))
            self.add(cell, TensorSpec((cell.hidden_size,), self.spec.dtype))
        return self

    def recur(self, argument: str, sizes: Sizes) -> "Builder":
        """Append the cells of the option ``lstm_hidden_size``, then hidden FCs."""
        return self.lstm("lstm_hidden_size", self.options["lstm_hidden_size"]).hidden(argument, sizes)

    def fc(self, size: int, activation: Activation = None, **options: object) -> None:
        """Append one FC."""
        layer = unbound(FC)(self.flatten(), check_int("a layer's size", size), activation, **options)
        self.add(layer, TensorSpec((size,), self.spec.dtype))

    def project(self, spec: TensorSpec, activation: Activation = None, **options: object) -> None:
        """Append an output FC, and give its result the shape of ``spec``."""
        self.fc(single_spec("output_tensor_spec", spec).numel, activation, **options)
        self.reshape(spec)

    def reshape(self, spec: TensorSpec) -> None:
        """Give the features the shape of ``spec``."""
        if single_spec("output_tensor_spec", spec).numel != self._single().numel:
            raise ValueError(f"output_tensor_spec has {spec.numel} elements, but the last layer has {self.spec.numel}")
        if spec.shape != self.spec.shape:
            step = unbound(Reshape)(spec.shape)
            step._axes = self.spec.ndim
            self.add(step, spec)

    def join(self, parts: Sequence["Builder"], combiner: Step = None) -> "Builder":
        """Run one builder on each part of the input, and combine their features, by default side by side."""
        size = sum(part.flatten() for part in parts)
        if hasattr(self.spec, "_fields"):  # a namedtuple would be joined in the order of its names
            self.add(unbound(GetFields)(tuple(map(str, range(len(parts))))), tuple(self.spec))
        if any(part.steps for part in parts):
            self.steps.append(unbound(Parallel)(tuple(part.module() for part in parts), self.spec))
        self.spec = tuple(part.spec for part in parts)
        if combiner is None:
            self.add(unbound(NestConcat)(), TensorSpec((size,), parts[0].spec.dtype))
        return self.preprocess(None, combiner)

    def for_each_action(self, action_spec: Nest, head: Callable[["Builder", TensorSpec], None]) -> None:
        """Append ``head(builder, spec)`` for each leaf of ``action_spec``, all on the same features."""
        specs = nest.flatten(action_spec)
        if not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
            raise TypeError(f"action_spec must be a BoundedTensorSpec or a nest of them, got {action_spec!r}")
        self.flatten()
        if not nest.is_nested(action_spec):
            return head(self, action_spec)
        parts = [self.branch(self.spec) for _ in specs]
        for part, spec in zip(parts, specs, strict=True):
            head(part, spec)
        heads = nest.pack_sequence_as(action_spec, [part.module() for part in parts])
        self.add(unbound(Branch)(branches=heads), action_spec)

    def module(self) -> nn.Module:
        """The steps as one module."""
        return Pipeline(self.steps, self.input_spec, None) if self.steps else Identity()

    def convolve(self, kind: type[Conv2D | ConvTranspose2D], params: Sequence[Size2D], activation: Activation) -> None:
        """Append one convolution, given as ``(filters, kernel, stride[, padding])``."""
        spec = self._single()
        if spec.ndim != 3 or not spec.is_continuous:
            raise ValueError(f"convolutions need a floating-point input (C, H, W), got {spec}; preprocess it first")
        layer = unbound(kind)(spec.shape[0], *params[:2], activation, *params[2:], kernel_initializer=self.initializer)
        axes = zip(spec.shape[1:], layer.kernel_size, layer._options["stride"], layer._options["padding"], strict=True)
        image = [
            (size + 2 * padding - kernel) // stride + 1
            if kind is Conv2D
            else (size - 1) * stride + kernel - 2 * padding
            for size, kernel, stride, padding in axes
        ]
        if min(image) < 1:
            raise ValueError(f"the convolution {params} leaves nothing of its input {spec.shape}, read as (C, H, W)")
        self.add(layer, TensorSpec((layer.out_channels, *image), spec.dtype))

    def activation(self) -> Activation:
        """The hidden activation. A module is copied for each layer, so that their parameters are not tied."""
        activation = self.options["activation"]
        return scratch_copy(activation) if isinstance(activation, nn.Module) else activation

    def _single(self) -> TensorSpec:
        if nest.is_nested(self.spec):
            raise ValueError(
                f"expected one tensor, got the nest {nest.describe(self.spec)}; pass a combiner such as NestConcat()"
            )
        return self.spec


def single_spec(name: str, spec: Nest) -> TensorSpec:
    """Return ``spec``, or raise an error if it is not one spec."""
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"{name} must be a TensorSpec, got {spec!r}")
    return spec


def vector_spec(input_size: int) -> TensorSpec:
    """The spec of the features of a network that is given only their number."""
    return TensorSpec((check_int("input_size", input_size),), torch.float32)


def conv_params(name: str, params: ConvParams) -> list[tuple[Size2D, ...]]:
    """The user's list of convolutions, or an error that names it."""
    for layer in _sequence(name, params, "[(32, 3, 1)]"):
        if not isinstance(layer, (list, tuple)) or len(layer) not in (3, 4):
            raise ValueError(f"each of {name} must be (filters, kernel, stride[, padding]), got {layer!r}")
    return [tuple(layer) for layer in params or ()]


def _sequence(name: str, values: Sequence[T] | None, example: str) -> Sequence[T]:
    if values is not None and not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple, such as {example}; got {values!r}")
    return values or ()
