"""A policy head that mixes several copies of another."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily

from alf_lite.core.layer import unbound
from alf_lite.core.record import describe
from alf_lite.core.values import map_tensors
from alf_lite.errors import InputError, check_constructor, check_int
from alf_lite.nest import Nest
from alf_lite.networks.builder import vector_spec
from alf_lite.networks.network import Network
from alf_lite.networks.projections import CategoricalProjectionNetwork
from alf_lite.specs import BoundedTensorSpec, TensorSpec


class MixtureProjectionNetwork(Network):
    """A ``MixtureSameFamily``. Its components are an ensemble of one head, and it has no ``rsample``.

    Args:
        input_size: The number of features.
        action_spec: That of each component.
        num_components: How many there are.
        component_ctor: Builds a head from ``(input_size, action_spec)``, as ``NormalProjectionNetwork`` does.
        mixture_ctor: Builds the head that chooses a component. The default is ``CategoricalProjectionNetwork``.
        name: The network's name.

    >>> from alf_lite.networks import BetaProjectionNetwork
    >>> head = MixtureProjectionNetwork(8, BoundedTensorSpec((2,)), 5, BetaProjectionNetwork)
    >>> head(torch.zeros(1, 8))[0].component_distribution.batch_shape
    torch.Size([1, 5])
    """

    def __init__(
        self,
        input_size: int,
        action_spec: TensorSpec,
        num_components: int,
        component_ctor: Callable[..., Network],
        *,
        mixture_ctor: Callable[..., Network] | None = None,
        name: str | None = None,
    ) -> None:
        def build(argument: str, constructor: Callable[..., Network], spec: TensorSpec) -> Network:
            head = check_constructor(argument, constructor)(input_size, spec)
            if not isinstance(head, Network) or head.is_rnn:
                raise TypeError(f"{argument} must build a Network that has no state, got {describe(head)}")
            return head

        super().__init__(vector_spec(input_size), name=name)
        self.num_components = check_int("num_components", num_components)
        choice = unbound(BoundedTensorSpec)((), torch.int64, 0, num_components - 1)
        self.components = build("component_ctor", component_ctor, action_spec).make_parallel(num_components)
        self.mixture = build("mixture_ctor", mixture_ctor or unbound(CategoricalProjectionNetwork), choice)

    def _step(self, x: Tensor, state: Nest) -> tuple[Distribution, Nest]:
        axis = 1 + len(self.ensemble_shape)
        copies = x.unsqueeze(axis).expand(*x.shape[:axis], self.num_components, *x.shape[axis:])
        (weights, _), (components, _) = self.mixture(x), self.components(copies)
        if not (isinstance(weights, Categorical) and isinstance(components, Distribution)):
            got = f"{describe(weights)} and {describe(components)}"
            raise InputError(f"expected a Categorical from mixture_ctor and a distribution from component_ctor: {got}")
        if x.ndim > axis + 1:  # the components must be the last axis of the batch
            components = map_tensors(lambda tensor: tensor.movedim(axis, x.ndim - 1), components)
        return MixtureSameFamily(weights, components, validate_args=False), ()
