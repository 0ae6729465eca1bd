"""The keyword arguments that the ready-made networks share. ``EncodingNetwork`` describes them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypedDict, TypeVar, cast, get_args

import torch
from torch import nn

from alf_lite.layers.activation import Activation
from alf_lite.layers.affine import Initializer
from alf_lite.nest import Nest
from alf_lite.specs import TensorSpec

Sizes: TypeAlias = Sequence[int] | None
ConvParams: TypeAlias = Sequence[Sequence[int | Sequence[int]]] | None
Step: TypeAlias = Callable[[Nest], Nest] | None
HeadConstructor: TypeAlias = Callable[..., nn.Module] | None
Constructor = TypeVar("Constructor", bound=Callable[..., None])

DEFAULTS = {
    "activation": torch.relu,
    "use_fc_bn": False,
    "use_fc_ln": False,
    "dropout": 0.0,
    "lstm_hidden_size": 100,
}
"""Every other option defaults to None."""


class HiddenOptions(TypedDict, total=False):
    activation: Activation
    kernel_initializer: Initializer
    use_fc_bn: bool
    use_fc_ln: bool
    dropout: float
    name: str | None


class InputOptions(TypedDict, total=False):
    input_preprocessors: Nest
    preprocessing_combiner: Step
    conv_layer_params: ConvParams


class EncoderOptions(InputOptions, HiddenOptions, total=False):
    fc_layer_params: Sizes


class RecurrentOptions(EncoderOptions, total=False):
    lstm_hidden_size: int | Sequence[int]


class FeatureOptions(InputOptions, HiddenOptions, total=False):
    last_layer_size: int | None
    last_activation: Activation
    last_kernel_initializer: Initializer
    output_tensor_spec: TensorSpec | None


class PairOptions(TypedDict, total=False):
    observation_input_processors: Nest
    observation_preprocessing_combiner: Step
    observation_conv_layer_params: ConvParams
    observation_fc_layer_params: Sizes
    action_input_processors: Nest
    action_preprocessing_combiner: Step
    action_fc_layer_params: Sizes
    observation_action_combiner: Step
    last_kernel_initializer: Initializer


class CriticOptions(PairOptions, HiddenOptions, total=False):
    joint_fc_layer_params: Sizes


def with_options(init: Constructor) -> Constructor:
    """Decorator: make each key of ``**options: Unpack[SomeOptions]`` a keyword argument of its own.

    gin and ``help`` then list them, any other keyword is refused, and ``options`` arrives with every key set.
    """
    *own, options = inspect.signature(init).parameters.values()
    annotations = get_args(options.annotation)[0].__annotations__
    defaults = {name: DEFAULTS.get(name) for name in annotations}
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        for name, annotation in annotations.items()
    ]
    signature = inspect.Signature([*own, *shared], return_annotation=None)

    @functools.wraps(init)
    def constructor(*args: object, **kwargs: object) -> None:
        unknown = [name for name in kwargs if name not in signature.parameters]
        if unknown:
            raise TypeError(f"{init.__qualname__}() got an unexpected keyword argument {unknown[0]!r}")
        init(*args, **(defaults | kwargs))

    constructor.__annotations__ = {p.name: p.annotation for p in signature.parameters.values() if p.name != "self"}
    vars(constructor)["__signature__"] = signature
    del constructor.__wrapped__  # this is the real constructor, which code that goes round gin must still reach
    return cast(Constructor, constructor)
