"""Ready-made networks that predict values and transitions. See ``EncodingNetwork`` for the common arguments."""

import torch
from torch import nn
from typing_extensions import Unpack

from alf_lite import nest
from alf_lite.core.layer import unbound
from alf_lite.errors import check_bool
from alf_lite.layers import NestConcat, OneHot
from alf_lite.layers.affine import Initializer
from alf_lite.nest import Nest
from alf_lite.networks.builder import FAN_IN_UNIFORM, XAVIER_UNIFORM, Builder, NearZero, single_spec
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.heads import BoundedNormal, action_count
from alf_lite.networks.options import CriticOptions, EncoderOptions, HiddenOptions, Sizes, with_options
from alf_lite.specs import TensorSpec

_SCALAR = TensorSpec((), torch.float32)


class CriticNetwork(Pipeline):
    """``Q(observation, action)``: ``([B, ...], [B, ...])`` to ``[B]``.

    The observation and the action are encoded separately, then joined with the observation first. The other
    ``observation_`` and ``action_`` arguments are those of ``EncodingNetwork``.

    Args:
        input_tensor_spec: ``(observation_spec, action_spec)``; each may be a nest.
        observation_input_processors: The ``input_preprocessors`` of the observation.
        action_input_processors: Those of the action.
        joint_fc_layer_params: The sizes of the hidden FCs after the join.
        output_tensor_spec: The shape of the value, such as ``(25,)`` for quantiles.
        last_kernel_initializer: That of the output layer. The default is ``U(-0.003, 0.003)``.

    >>> critics = CriticNetwork((TensorSpec((17,)), TensorSpec((6,))), joint_fc_layer_params=(64, 64)).make_parallel(10)
    >>> q, _ = critics((torch.ones(256, 17), torch.ones(256, 6)))
    >>> q.shape
    torch.Size([256, 10])
    """

    @with_options
    def __init__(
        self, input_tensor_spec: Nest, *, output_tensor_spec: TensorSpec = _SCALAR, **options: Unpack[CriticOptions]
    ) -> None:
        net = Builder(input_tensor_spec, options, FAN_IN_UNIFORM)
        observation, action = _observation_and_action(net)
        net.join([observation.encode("observation_"), action.encode("action_")])
        net.hidden("joint_fc_layer_params", options["joint_fc_layer_params"])
        net.project(output_tensor_spec, kernel_initializer=options["last_kernel_initializer"] or NearZero())
        super().__init__(net.steps, input_tensor_spec, options["name"])


class QNetwork(Pipeline):
    """The value of each discrete action: ``[B, maximum - minimum + 1]`` for each leaf of ``action_spec``.

    Args:
        last_kernel_initializer: That of the output layer. The default is ``U(-0.003, 0.003)``.

    >>> from alf_lite import BoundedTensorSpec
    >>> QNetwork(TensorSpec((4,)), BoundedTensorSpec((), "int64", 0, 2), fc_layer_params=[50]).output_spec.shape
    (3,)
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        last_kernel_initializer: Initializer = None,
        **options: Unpack[EncoderOptions],
    ) -> None:
        def head(part: Builder, spec: TensorSpec) -> None:
            values = TensorSpec((*spec.shape, action_count(spec)), torch.float32)
            part.project(values, kernel_initializer=last_kernel_initializer or NearZero(), bias_init_value=-0.2)

        net = Builder(input_tensor_spec, options).encode()
        net.for_each_action(action_spec, head)
        super().__init__(net.steps, input_tensor_spec, options["name"])


class ValueNetwork(Pipeline):
    """``V(observation)``: ``[B]``, or ``[B, *output_tensor_spec.shape]``.

    >>> ValueNetwork(TensorSpec((4,)), fc_layer_params=[64])(torch.ones(8, 4))[0].shape
    torch.Size([8])
    """

    @with_options
    def __init__(
        self, input_tensor_spec: Nest, *, output_tensor_spec: TensorSpec = _SCALAR, **options: Unpack[EncoderOptions]
    ) -> None:
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        net.project(output_tensor_spec, kernel_initializer=NearZero(0.03))
        super().__init__(net.steps, input_tensor_spec, options["name"])


class DynamicsNetwork(Pipeline):
    """Predicts a transition from ``(observation, action)``.

    The leaves of both are flattened and joined, and discrete ones become one-hot vectors.

    Args:
        input_tensor_spec: ``(observation_spec, action_spec)``; each may be a nest.
        joint_fc_layer_params: The sizes of the hidden FCs.
        output_tensor_spec: The shape of the prediction. The default is that of the observation.
        prob: Whether to return a diagonal Normal, whose log-variance is softly bounded to (-10, 0.5).

    >>> model = DynamicsNetwork((TensorSpec((3,)), TensorSpec((1,))), prob=True).make_parallel(7)
    >>> model((torch.ones(8, 3), torch.ones(8, 1)))[0].batch_shape
    torch.Size([8, 7])
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        *,
        joint_fc_layer_params: Sizes = None,
        output_tensor_spec: TensorSpec | None = None,
        prob: bool = False,
        **options: Unpack[HiddenOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options)
        observation, action = _observation_and_action(net)
        spec = single_spec("output_tensor_spec", observation.spec if output_tensor_spec is None else output_tensor_spec)
        net.join([_as_features(observation), _as_features(action)])
        net.hidden("joint_fc_layer_params", joint_fc_layer_params)
        if check_bool("prob", prob):
            net.fc(2 * spec.numel, kernel_initializer=net.initializer)
            net.add(BoundedNormal(spec.shape), spec)
        else:
            net.project(spec, kernel_initializer=net.initializer)
        super().__init__(net.steps, input_tensor_spec, options["name"])


def _observation_and_action(net: Builder) -> list[Builder]:
    if not isinstance(net.spec, (tuple, list)) or len(net.spec) != 2:
        raise TypeError(f"input_tensor_spec must be (observation_spec, action_spec), got {net.spec!r}")
    return [net.branch(spec) for spec in net.spec]


def _as_features(net: Builder) -> Builder:
    def leaf(spec: TensorSpec) -> nn.Module:
        part = net.branch(spec)
        if spec.is_discrete:
            part.add(unbound(OneHot)(action_count(spec, from_zero=True)))
        part.flatten()
        return part.module()

    if nest.is_nested(net.spec):
        return net.preprocess(nest.map_structure(leaf, net.spec), unbound(NestConcat)())
    return net.preprocess(leaf(net.spec) if net.spec.is_discrete else None)
