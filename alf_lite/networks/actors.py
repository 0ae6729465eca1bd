"""Ready-made policies. See ``EncodingNetwork`` for the common arguments."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from typing_extensions import Unpack

from alf_lite.core.layer import unbound
from alf_lite.core.record import describe, is_hooked, is_ours
from alf_lite.errors import check_bool, check_constructor
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation
from alf_lite.nest import Nest
from alf_lite.networks.builder import FAN_IN_UNIFORM, XAVIER_UNIFORM, Builder, NearZero
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.heads import NormalPolicy, Spread, Squash, Squashing
from alf_lite.networks.options import EncoderOptions, HeadConstructor, RecurrentOptions, Sizes, with_options
from alf_lite.networks.projections import CategoricalProjectionNetwork, NormalProjectionNetwork, Projection
from alf_lite.specs import TensorSpec


class ActorNetwork(Pipeline):
    """A deterministic policy: ``centre + half range * squashing_func(FC(features))`` for each action leaf.

    Args:
        input_tensor_spec: A nest of specs for the observation.
        action_spec: A nest of continuous ``BoundedTensorSpec``.
        squashing_func: Maps into ``[-1, 1]``.

    >>> from alf_lite import BoundedTensorSpec
    >>> actor = ActorNetwork(TensorSpec((3,)), BoundedTensorSpec((1,), minimum=0, maximum=4))
    >>> actor(torch.zeros(1, 3))[0].item()
    2.0
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        squashing_func: Activation = torch.tanh,
        **options: Unpack[EncoderOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options, FAN_IN_UNIFORM).encode()
        super().__init__(_with_actions(net, action_spec, squashing_func), input_tensor_spec, options["name"])


class ActorRNNNetwork(Pipeline):
    """An ``ActorNetwork`` with LSTM cells after its encoder. Its state is that of a ``Sequential``.

    Args:
        lstm_hidden_size: The size of the cell, or a list of sizes for several.
        actor_fc_layer_params: The sizes of the hidden FCs after the cells.
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        actor_fc_layer_params: Sizes = None,
        squashing_func: Activation = torch.tanh,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options, FAN_IN_UNIFORM).encode()
        net.recur("actor_fc_layer_params", actor_fc_layer_params)
        super().__init__(_with_actions(net, action_spec, squashing_func), input_tensor_spec, options["name"])


class ActorDistributionNetwork(Pipeline):
    """A stochastic policy: a distribution for each action leaf, with batch shape ``[B]`` or ``[B, n]``.

    By default a discrete action gets a ``Categorical``, and a continuous one a diagonal Normal whose mean is squashed
    into the bounds. The standard deviation starts at ``softplus(0)``.

    Args:
        input_tensor_spec: A nest of specs for the observation.
        action_spec: A nest of ``BoundedTensorSpec``. Discrete ones start at 0.
        state_dependent_std: Whether the standard deviation comes from the features, or is a parameter.
        scale_distribution: Whether to squash the samples rather than the mean, as SAC does. Log-probabilities
            stay finite at the bounds, and ``mode`` is the squashed mean.
        discrete_projection_net_ctor: Builds the head of a discrete action from ``input_size`` and ``action_spec``,
            such as ``OnehotCategoricalProjectionNetwork``.
        continuous_projection_net_ctor: The same for a continuous action, such as ``BetaProjectionNetwork``. It
            takes the place of ``state_dependent_std`` and ``scale_distribution``.

    >>> from alf_lite import BoundedTensorSpec
    >>> actor = ActorDistributionNetwork(TensorSpec((3,)), BoundedTensorSpec((2,)), scale_distribution=True)
    >>> policy, _ = actor(torch.ones(8, 3))
    >>> policy.log_prob(policy.rsample()).shape
    torch.Size([8])
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        state_dependent_std: bool = False,
        scale_distribution: bool = False,
        discrete_projection_net_ctor: HeadConstructor = None,
        continuous_projection_net_ctor: HeadConstructor = None,
        **options: Unpack[EncoderOptions],
    ) -> None:
        switches = (
            check_bool("state_dependent_std", state_dependent_std),
            check_bool("scale_distribution", scale_distribution),
        )
        if continuous_projection_net_ctor is not None and any(switches):
            raise ValueError(
                "state_dependent_std and scale_distribution belong to the default head; with a "
                "continuous_projection_net_ctor, give them to that head"
            )
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        continuous = continuous_projection_net_ctor or _default_normal(*switches)
        steps = _with_heads(net, action_spec, discrete_projection_net_ctor, continuous)
        super().__init__(steps, input_tensor_spec, options["name"])


class ActorDistributionRNNNetwork(Pipeline):
    """An ``ActorDistributionNetwork`` with LSTM cells after its encoder, as in ``ActorRNNNetwork``.

    The default heads are ``CategoricalProjectionNetwork`` and ``NormalProjectionNetwork``.
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        actor_fc_layer_params: Sizes = None,
        discrete_projection_net_ctor: HeadConstructor = None,
        continuous_projection_net_ctor: HeadConstructor = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        net.recur("actor_fc_layer_params", actor_fc_layer_params)
        steps = _with_heads(net, action_spec, discrete_projection_net_ctor, continuous_projection_net_ctor)
        super().__init__(steps, input_tensor_spec, options["name"])


def _with_actions(net: Builder, action_spec: Nest, squashing_func: Activation) -> list[nn.Module]:
    def add(part: Builder, spec: TensorSpec) -> None:
        part.project(spec, kernel_initializer=NearZero())
        part.add(Squash(spec, squashing_func), spec)

    net.for_each_action(action_spec, add)
    return net.steps


def _with_heads(
    net: Builder, action_spec: Nest, discrete: HeadConstructor, continuous: HeadConstructor
) -> list[nn.Module]:
    constructors = {
        "discrete_projection_net_ctor": discrete or unbound(CategoricalProjectionNetwork),
        "continuous_projection_net_ctor": continuous or unbound(NormalProjectionNetwork),
    }
    for name, constructor in constructors.items():
        check_constructor(name, constructor)

    def add(part: Builder, spec: TensorSpec) -> None:
        name = "discrete_projection_net_ctor" if spec.is_discrete else "continuous_projection_net_ctor"
        head = constructors[name](input_size=part.flatten(), action_spec=spec)
        if not isinstance(head, nn.Module):
            raise TypeError(f"{name} must build a module, got {describe(head)}")
        if isinstance(head, Projection) and is_ours(type(head)) and not is_hooked(head):
            part.steps += head  # so that its FC fuses with the encoder's
        else:
            part.steps.append(head)

    net.for_each_action(action_spec, add)
    return net.steps


def _default_normal(state_dependent_std: bool, scale_distribution: bool) -> Callable[..., nn.Module]:
    """``NormalProjectionNetwork``, but its standard deviation starts alike for all inputs and is at least 1e-6."""

    def build(input_size: int, action_spec: TensorSpec) -> nn.Module:
        sizes = input_size, action_spec.numel
        mean = unbound(FC)(*sizes, kernel_init_gain=0.3)
        std = unbound(FC)(*sizes, kernel_initializer=nn.init.zeros_) if state_dependent_std else 0.0
        return NormalPolicy(action_spec, mean, Spread(std, F.softplus, 1e-6), Squashing(True, scale_distribution))

    return build
