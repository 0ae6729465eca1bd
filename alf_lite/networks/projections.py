"""The policy heads: networks from features ``[B, input_size]`` to a distribution over one action."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Distribution, Transform

from alf_lite.core.layer import unbound
from alf_lite.errors import check_bool, check_choice, check_constructor, check_float
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation, as_activation
from alf_lite.networks import heads
from alf_lite.networks.builder import Builder, vector_spec
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.options import HeadConstructor
from alf_lite.specs import BoundedTensorSpec, TensorSpec


class Projection(Pipeline):
    """A head that is only a list of steps, which an actor takes over as its own."""


class CategoricalProjectionNetwork(Projection):
    """A ``Categorical`` for each element of a discrete action.

    Args:
        input_size: The number of features.
        action_spec: A ``BoundedTensorSpec`` of integers from 0 to one maximum.
        fc_ctor: The class of the layer that gives the logits, such as ``NoisyFC``. The default is ``FC``.
        logits_init_output_factor: A factor on that layer's first weights.
        name: The network's name.

    >>> CategoricalProjectionNetwork(8, BoundedTensorSpec((), "int64", 0, 3))(torch.zeros(1, 8))[0].probs.tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """

    def __init__(
        self,
        input_size: int,
        action_spec: BoundedTensorSpec,
        *,
        fc_ctor: Callable[..., nn.Module] | None = None,
        logits_init_output_factor: float = 0.1,
        name: str | None = None,
    ) -> None:
        net = _logits(input_size, action_spec, logits_init_output_factor, fc_ctor, from_zero=True)
        super().__init__([*net.steps, heads.CategoricalPolicy(action_spec.ndim)], net.input_spec, name)


class OnehotCategoricalProjectionNetwork(Projection):
    """``CategoricalProjectionNetwork`` with one-hot samples, through which a gradient can pass.

    Args:
        mode: What ``rsample`` gives. ``"st"``: a one-hot vector with the gradient of the probabilities.
            ``"gumbel"``: a Gumbel-softmax sample. ``"st-gumbel"``: its largest entry as a one-hot vector, with the
            soft sample's gradient. ``"plain"`` has no ``rsample``.
        gumbel_temperature: That of the softmax in the two Gumbel modes.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: BoundedTensorSpec,
        *,
        logits_init_output_factor: float = 0.1,
        mode: str = "st",
        gumbel_temperature: float = 1.0,
        name: str | None = None,
    ) -> None:
        check_choice("mode", mode, ("st", "gumbel", "st-gumbel", "plain"))
        net = _logits(input_size, action_spec, logits_init_output_factor, None, from_zero=False)
        policy = heads.OneHotPolicy(action_spec.ndim, mode, _positive("gumbel_temperature", gumbel_temperature))
        super().__init__([*net.steps, policy], net.input_spec, name)


class NormalProjectionNetwork(Projection):
    """A diagonal Normal over a continuous action.

    Args:
        input_size: The number of features.
        action_spec: Its bounds must be finite if anything is squashed into them.
        activation: That of the FCs which give the mean and the standard deviation.
        projection_output_init_gain: A factor on their first weights.
        std_bias_initializer_value: The first standard deviation, before ``std_transform``.
        squash_mean: Whether tanh takes the mean into the bounds. ``scale_distribution`` overrides it.
        mean_transform: A function to apply to the mean in place of that.
        state_dependent_std: Whether the standard deviation comes from the features, or is a parameter.
        std_transform: Makes the standard deviation positive, as ``clipped_exp`` does.
        scale_distribution: Whether to squash the samples into the bounds, as SAC does. Log-probabilities stay
            finite at the bounds, and ``mode`` is the squashed mean.
        dist_squashing_transform: A torch ``Transform`` into ``(-1, 1)`` for that, in place of tanh.
        name: The network's name.

    >>> head = NormalProjectionNetwork(8, BoundedTensorSpec((2,)), std_transform=torch.exp)
    >>> policy, _ = head(torch.zeros(1, 8))
    >>> policy.mean.tolist(), policy.stddev.tolist()
    ([[0.5, 0.5]], [[1.0, 1.0]])
    """

    def __init__(
        self,
        input_size: int,
        action_spec: TensorSpec,
        *,
        activation: Activation = None,
        projection_output_init_gain: float = 0.3,
        std_bias_initializer_value: float = 0.0,
        squash_mean: bool = True,
        mean_transform: Activation = None,
        state_dependent_std: bool = False,
        std_transform: Activation = F.softplus,
        scale_distribution: bool = False,
        dist_squashing_transform: Transform | None = None,
        name: str | None = None,
    ) -> None:
        bias = check_float("std_bias_initializer_value", std_bias_initializer_value)
        learned = check_bool("state_dependent_std", state_dependent_std)
        mean, std = _mean_and_std(input_size, action_spec, activation, projection_output_init_gain, bias, learned)
        squashing = heads.Squashing(squash_mean, scale_distribution, mean_transform, dist_squashing_transform)
        spread = heads.Spread(std, as_activation(std_transform, "std_transform"))
        super().__init__([heads.NormalPolicy(action_spec, mean, spread, squashing)], vector_spec(input_size), name)


class StableNormalProjectionNetwork(Projection):
    """``NormalProjectionNetwork`` in a form whose curvature stays bounded as the standard deviation shrinks.

    For the FCs' outputs a and b, ``std = min_std + 1 / (f(b) + 1 / (max_std - min_std))`` and ``mean = a * std``.

    Args:
        inverse_std_transform: f, either ``"softplus"`` or ``"exp"``.
        init_std: The first standard deviation, which lies strictly between the next two.
        min_std: Its lower limit.
        max_std: Its upper limit, if there is one.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: TensorSpec,
        *,
        activation: Activation = None,
        projection_output_init_gain: float = 1e-5,
        squash_mean: bool = True,
        state_dependent_std: bool = False,
        inverse_std_transform: str = "softplus",
        scale_distribution: bool = False,
        init_std: float = 1.0,
        min_std: float = 0.0,
        max_std: float | None = None,
        dist_squashing_transform: Transform | None = None,
        name: str | None = None,
    ) -> None:
        low, high = check_float("min_std", min_std, 0), math.inf if max_std is None else check_float("max_std", max_std)
        if not low < check_float("init_std", init_std) < high:
            raise ValueError(
                f"init_std must lie strictly between min_std and max_std, {low} and {high}; got {init_std}"
            )
        first = 1 / (init_std - low) - 1 / (high - low)
        is_exp = check_choice("inverse_std_transform", inverse_std_transform, ("softplus", "exp")) == "exp"
        bias = math.log(first) if is_exp else first + math.log(-math.expm1(-first))
        learned = check_bool("state_dependent_std", state_dependent_std)
        mean, std = _mean_and_std(input_size, action_spec, activation, projection_output_init_gain, bias, learned)
        spread = heads.Spread(std, torch.exp if is_exp else F.softplus, low, high, inverse=True)
        squashing = heads.Squashing(squash_mean, scale_distribution, None, dist_squashing_transform)
        super().__init__([heads.NormalPolicy(action_spec, mean, spread, squashing)], vector_spec(input_size), name)


class TruncatedProjectionNetwork(Projection):
    """A diagonal Normal that is cut off at the bounds of the action.

    The arguments that are not listed are those of ``NormalProjectionNetwork``, with "scale" for "std".

    Args:
        loc_transform: Maps into ``[-1, 1]``, which is then stretched over the bounds to give the location.
        min_scale: A value below which the scale is clamped.
        max_scale: One above which it is.
        dist_ctor: Builds another elementwise distribution from ``loc``, ``scale``, ``lower_bound`` and
            ``upper_bound``, which all have one shape.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: BoundedTensorSpec,
        *,
        activation: Activation = None,
        projection_output_init_gain: float = 0.3,
        scale_bias_initializer_value: float = 0.0,
        state_dependent_scale: bool = False,
        loc_transform: Activation = torch.tanh,
        scale_transform: Activation = F.softplus,
        min_scale: float | None = None,
        max_scale: float | None = None,
        dist_ctor: Callable[..., Distribution] | None = None,
        name: str | None = None,
    ) -> None:
        low = 0.0 if min_scale is None else check_float("min_scale", min_scale, 0)
        high = math.inf if max_scale is None else check_float("max_scale", _positive("max_scale", max_scale), low)
        bias = check_float("scale_bias_initializer_value", scale_bias_initializer_value)
        learned = check_bool("state_dependent_scale", state_dependent_scale)
        loc, scale = _mean_and_std(input_size, action_spec, activation, projection_output_init_gain, bias, learned)
        spread = heads.Spread(scale, as_activation(scale_transform, "scale_transform"), low, high)
        policy = heads.TruncatedPolicy(action_spec, loc, spread, loc_transform, dist_ctor)
        super().__init__([policy], vector_spec(input_size), name)


class BetaProjectionNetwork(Projection):
    """A Beta distribution, stretched over the bounds, for each element of the action. It starts as uniform.

    Args:
        input_size: The number of features.
        action_spec: A continuous ``BoundedTensorSpec``.
        activation: Makes the concentrations positive. The FC gives every alpha, then every beta.
        min_concentration: A number to add to them.
        projection_output_init_gain: A factor on the FC's first weights.
        bias_init_value: Its first bias. The default's softplus is 1.
        grad_clip: The largest norm of the gradient of one row's concentrations, or None for no limit.
        name: The network's name.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: BoundedTensorSpec,
        *,
        activation: Activation = F.softplus,
        min_concentration: float = 0.0,
        projection_output_init_gain: float = 0.0,
        bias_init_value: float = math.log(math.e - 1),
        grad_clip: float | None = 0.01,
        name: str | None = None,
    ) -> None:
        limit = None if grad_clip is None else _positive("grad_clip", grad_clip)
        policy = heads.BetaPolicy(action_spec, check_float("min_concentration", min_concentration, 0), limit)
        bias = check_float("bias_init_value", bias_init_value)
        fc = _fc(input_size, 2 * action_spec.numel, activation, projection_output_init_gain, bias)
        super().__init__([fc, policy], vector_spec(input_size), name)


def _positive(name: str, value: float) -> float:
    if check_float(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)


def _fc(input_size: int, size: int, activation: Activation, gain: float, bias: float) -> FC:
    gain = check_float("projection_output_init_gain", gain, 0)
    return unbound(FC)(input_size, size, activation, kernel_init_gain=gain, bias_init_value=bias)


def _mean_and_std(
    input_size: int, spec: TensorSpec, activation: Activation, gain: float, bias: float, state_dependent: bool
) -> tuple[FC, FC | float]:
    size = heads.continuous(spec).numel
    mean = _fc(input_size, size, activation, gain, 0.0)
    return mean, _fc(input_size, size, activation, gain, bias) if state_dependent else bias


def _logits(input_size: int, spec: TensorSpec, gain: float, fc_ctor: HeadConstructor, from_zero: bool) -> Builder:
    count = heads.action_count(spec, from_zero)
    net, logits = Builder(vector_spec(input_size), {}), TensorSpec((*spec.shape, count), torch.float32)
    gain = check_float("logits_init_output_factor", gain, 0)
    fc = check_constructor("fc_ctor", fc_ctor or unbound(FC))(input_size, logits.numel, kernel_init_gain=gain)
    net.add(fc, TensorSpec((logits.numel,), torch.float32))
    net.reshape(logits)
    return net
