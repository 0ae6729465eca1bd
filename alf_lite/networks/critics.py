"""Ready-made networks on an observation and an action. See ``EncodingNetwork`` for the common arguments."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from alf_lite import nest
from alf_lite.core.layer import Layer, unbound
from alf_lite.errors import check_bool, check_int
from alf_lite.layers import NestConcat, NestMultiply, OneHot
from alf_lite.layers.activation import Activation, as_activation
from alf_lite.layers.affine import Initializer
from alf_lite.nest import Nest
from alf_lite.networks.builder import FAN_IN_UNIFORM, SCALAR, Builder, NearZero, single_spec
from alf_lite.networks.containers import Parallel, Pipeline
from alf_lite.networks.heads import BoundedNormal, action_count
from alf_lite.networks.options import CriticOptions, HiddenOptions, PairOptions, Sizes, Step, with_options
from alf_lite.specs import TensorSpec


class CriticNetwork(Pipeline):
    """``Q(observation, action)``: ``([B, ...], [B, ...])`` to ``[B]``.

    The observation and the action are encoded separately, then joined with the observation first. The other
    ``observation_`` and ``action_`` arguments are those of ``EncodingNetwork``.

    Args:
        input_tensor_spec: ``(observation_spec, action_spec)``; each may be a nest.
        observation_input_processors: The ``input_preprocessors`` of the observation.
        action_input_processors: Those of the action.
        observation_action_combiner: Joins the two vectors of features. The default is ``NestConcat()``.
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
        self, input_tensor_spec: Nest, *, output_tensor_spec: TensorSpec = SCALAR, **options: Unpack[CriticOptions]
    ) -> None:
        net = _joined(input_tensor_spec, options).hidden("joint_fc_layer_params", options["joint_fc_layer_params"])
        net.project(output_tensor_spec, kernel_initializer=options["last_kernel_initializer"] or NearZero())
        super().__init__(net.steps, input_tensor_spec, options["name"])


class CriticRNNNetwork(Pipeline):
    """A ``CriticNetwork`` with LSTM cells after its joint FCs. Its state is that of a ``Sequential``.

    Args:
        lstm_hidden_size: The size of the cell, or a list of sizes for several.
        critic_fc_layer_params: The sizes of the hidden FCs after the cells.
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        *,
        output_tensor_spec: TensorSpec = SCALAR,
        lstm_hidden_size: int | Sequence[int] = 100,
        critic_fc_layer_params: Sizes = None,
        **options: Unpack[CriticOptions],
    ) -> None:
        net = _joined(input_tensor_spec, options).hidden("joint_fc_layer_params", options["joint_fc_layer_params"])
        net.lstm("lstm_hidden_size", lstm_hidden_size).hidden("critic_fc_layer_params", critic_fc_layer_params)
        net.project(output_tensor_spec, kernel_initializer=options["last_kernel_initializer"] or NearZero())
        super().__init__(net.steps, input_tensor_spec, options["name"])


class CriticQuantileNetwork(Pipeline):
    """An implicit quantile critic, from ``((observation, action), tau)`` to the K quantiles ``tau`` of the return.

    The features of the pair are multiplied by those of each fraction, and further FCs give ``[B, K]``. The arguments
    that are not listed are those of ``CriticNetwork``.

    Args:
        tau_spec: That of the fractions, ``TensorSpec((K,))``.
        obs_act_tau_joint_fc_layer_params: The sizes of the hidden FCs after the product. The first is also the
            size of its two factors.
        obs_act_joint_fc_layer_params: The sizes of the hidden FCs after the observation and action are joined.
        obs_act_activation: That of the layers before the product on their side. The other hidden FCs have ReLU.
        tau_embedding_dim: A fraction starts as ``cos(pi * i * tau)`` for i from 1 to this.
        tau_input_processors: A module or function from ``[B, K]`` to ``[B, K, d]``, in place of the cosines.
        tau_fc_layer_params: The sizes of the hidden FCs after that.
        tau_activation: That of the fractions' last layer before the product.

    >>> specs = TensorSpec((17,)), TensorSpec((6,))
    >>> critic = CriticQuantileNetwork(specs, TensorSpec((32,)), obs_act_tau_joint_fc_layer_params=(64,))
    >>> critic(((torch.ones(8, 17), torch.ones(8, 6)), torch.rand(8, 32)))[0].shape
    torch.Size([8, 32])
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        tau_spec: TensorSpec,
        *,
        obs_act_tau_joint_fc_layer_params: Sequence[int],
        output_tensor_spec: TensorSpec = SCALAR,
        obs_act_joint_fc_layer_params: Sizes = None,
        obs_act_activation: Activation = torch.relu,
        tau_embedding_dim: int = 64,
        tau_input_processors: Step = None,
        tau_fc_layer_params: Sizes = None,
        tau_activation: Activation = torch.sigmoid,
        use_fc_bn: bool = False,
        use_fc_ln: bool = True,
        kernel_initializer: Initializer = None,
        name: str | None = None,
        **options: Unpack[PairOptions],
    ) -> None:
        sizes, argument = obs_act_tau_joint_fc_layer_params, "obs_act_tau_joint_fc_layer_params"
        if not (isinstance(sizes, (list, tuple)) and sizes):
            raise ValueError(f"{argument} must hold at least one size, such as (256,); got {sizes!r}")
        if single_spec("tau_spec", tau_spec).ndim != 1 or not tau_spec.is_continuous:
            raise ValueError(f"tau_spec must be that of a vector of fractions, got {tau_spec}")
        width, last = check_int(f"each of {argument}", sizes[0]), options["last_kernel_initializer"] or NearZero()
        hidden = {"use_fc_bn": use_fc_bn, "use_fc_ln": use_fc_ln, "kernel_initializer": kernel_initializer}
        activation = as_activation(obs_act_activation, "obs_act_activation")
        pair = _joined(input_tensor_spec, {**options, **hidden, "activation": activation})
        pair.hidden("obs_act_joint_fc_layer_params", obs_act_joint_fc_layer_params)
        factor = TensorSpec((1, width), torch.float32)
        pair.project(factor, pair.activation(), kernel_initializer=NearZero(), use_bn=use_fc_bn, use_ln=use_fc_ln)

        net = Builder((input_tensor_spec, tau_spec), hidden, FAN_IN_UNIFORM)
        tau = net.branch(tau_spec).preprocess(
            _Cosines(tau_embedding_dim) if tau_input_processors is None else tau_input_processors
        )
        if not isinstance(tau.spec, TensorSpec) or tau.spec.shape[:-1] != tau_spec.shape:
            raise ValueError(
                f"tau_input_processors must give a vector for each fraction, got {nest.describe(tau.spec)}"
            )
        # From here the specs describe one fraction, and the layers carry the axis of the fractions along.
        tau.spec = TensorSpec(tau.spec.shape[-1:], tau.spec.dtype)
        tau.hidden("tau_fc_layer_params", tau_fc_layer_params)
        tau.fc(width, as_activation(tau_activation, "tau_activation"), kernel_initializer=last, use_ln=use_fc_ln)
        net.steps.append(unbound(Parallel)((pair.module(), tau.module()), net.spec))
        net.add(unbound(NestMultiply)(), tau.spec)
        net.hidden(argument, sizes).project(output_tensor_spec, kernel_initializer=last)
        super().__init__(net.steps, net.input_spec, name)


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


class _Cosines(Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = check_int("tau_embedding_dim", size)

    def _compute(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-1) * torch.arange(1, self.size + 1, device=x.device) * math.pi).cos()


def _joined(specs: Nest, options: Mapping[str, object]) -> Builder:
    """The steps that encode an observation and an action, and combine them."""
    net = Builder(specs, options, FAN_IN_UNIFORM)
    observation, action = _observation_and_action(net)
    parts = [observation.encode("observation_"), action.encode("action_")]
    return net.join(parts, net.options["observation_action_combiner"])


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
