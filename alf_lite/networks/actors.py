"""Ready-made policies. See ``EncodingNetwork`` for the common arguments."""

import torch
from typing_extensions import Unpack

from alf_lite.errors import check_bool
from alf_lite.layers.activation import Activation
from alf_lite.nest import Nest
from alf_lite.networks.builder import FAN_IN_UNIFORM, XAVIER_UNIFORM, Builder, NearZero
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.heads import CategoricalPolicy, NormalPolicy, Squash, action_count
from alf_lite.networks.options import EncoderOptions, with_options
from alf_lite.specs import BoundedTensorSpec, TensorSpec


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
        def head(part: Builder, spec: BoundedTensorSpec) -> None:
            part.project(spec, kernel_initializer=NearZero())
            part.add(Squash(spec, squashing_func), spec)

        net = Builder(input_tensor_spec, options, FAN_IN_UNIFORM).encode()
        net.for_each_action(action_spec, head)
        super().__init__(net.steps, input_tensor_spec, options["name"])


class ActorDistributionNetwork(Pipeline):
    """A stochastic policy: a distribution for each action leaf, with batch shape ``[B]`` or ``[B, n]``.

    A discrete action gets a ``Categorical``, and a continuous one a diagonal Normal whose mean is squashed
    into the bounds. The standard deviation starts at ``softplus(0)``.

    Args:
        input_tensor_spec: A nest of specs for the observation.
        action_spec: A nest of ``BoundedTensorSpec``. Discrete ones start at 0.
        state_dependent_std: Whether the standard deviation comes from the features, or is a parameter.
        scale_distribution: Whether to squash the samples rather than the mean, as SAC does. Log-probabilities
            stay finite at the bounds, and ``mode`` is the squashed mean.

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
        **options: Unpack[EncoderOptions],
    ) -> None:
        def head(part: Builder, spec: BoundedTensorSpec) -> None:
            if spec.is_discrete:
                logits = TensorSpec((*spec.shape, action_count(spec, from_zero=True)), torch.float32)
                part.project(logits, kernel_init_gain=0.1)
                part.add(CategoricalPolicy(spec.ndim), spec)
            else:
                part.add(NormalPolicy(part.flatten(), spec, state_dependent_std, scale_distribution), spec)

        check_bool("state_dependent_std", state_dependent_std)
        check_bool("scale_distribution", scale_distribution)
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        net.for_each_action(action_spec, head)
        super().__init__(net.steps, input_tensor_spec, options["name"])
