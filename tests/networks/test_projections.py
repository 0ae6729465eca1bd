"""The policy heads against values that were worked out by hand."""

import functools
import math

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, TensorSpec, from_config, member, route
from alf_lite import layers as L
from alf_lite import networks as N
from alf_lite.testing import assert_parallel_equivalent
from tests.catalogue import ACTION, CHOICE, OBSERVATION

LINE = BoundedTensorSpec((1,), minimum=-1, maximum=3)  # its centre is 1, and its half range 2
ONE, DRAWS = torch.ones(1, 1), (20_000,)
LOG_ROOT = math.log(2 * math.pi) / 2
THIRDS = [0, math.log(2), math.log(5)]  # logits for 1/8, 2/8 and 5/8


@torch.no_grad()
def with_outputs(head, *outputs):
    """The head's distribution for the input 1, with weights that make its FCs give these outputs."""
    for fc, values in zip([part for part in head.modules() if isinstance(part, L.FC)], outputs, strict=True):
        fc.weight.copy_(torch.tensor(values).view_as(fc.weight) - fc.bias.unsqueeze(-1))
    with torch.enable_grad():
        return head(ONE)[0]


def log_prob(policy, value):
    return policy.log_prob(torch.tensor([[value]])).item()


def near(value, tolerance=1e-5):
    return pytest.approx(value, abs=tolerance)


def share_below(samples, value):
    return (samples < value).float().mean().item()


def test_normal():
    head = N.NormalProjectionNetwork(1, LINE, state_dependent_std=True, std_transform=N.clipped_exp)
    policy = with_outputs(head, [math.atanh(0.5)], [math.log(3)])  # mean 2, std 3
    assert log_prob(policy, 8.0) == near(-2 - math.log(3) - LOG_ROOT)
    assert share_below(policy.rsample(DRAWS), 5) == near(0.8413, 0.01)
    assert with_outputs(head, [0.0], [9.0]).stddev.item() == near(math.exp(2))
    assert with_outputs(head, [0.0], [-99.0]).stddev.log().item() == near(-20)


def test_normal_without_bounds_and_with_a_mean_transform():
    head = N.NormalProjectionNetwork(1, TensorSpec((1,)), squash_mean=False, std_bias_initializer_value=1)
    policy = with_outputs(head, [7.0])
    assert (policy.mean.item(), policy.stddev.item()) == (near(7), near(math.log(1 + math.e)))
    assert with_outputs(N.NormalProjectionNetwork(1, LINE, mean_transform=torch.square), [7.0]).mean.item() == near(49)


@pytest.mark.parametrize("transform", [None, D.TanhTransform(cache_size=1)])
def test_squashed_normal(transform):
    options = {"scale_distribution": True, "std_transform": torch.exp, "dist_squashing_transform": transform}
    policy = with_outputs(N.NormalProjectionNetwork(1, LINE, **options), [math.atanh(0.5) - 1])
    # The action 2 comes from tanh(z) = 0.5, one deviation above the mean, where the slope is 2 * (1 - 0.25).
    assert log_prob(policy, 2.0) == near(-0.5 - LOG_ROOT - math.log(1.5))
    assert share_below(policy.rsample(DRAWS), 2) == near(0.8413, 0.01)
    saturated = with_outputs(N.NormalProjectionNetwork(1, LINE, **options), [30.0])
    assert saturated.log_prob(saturated.rsample()).isfinite()


@pytest.mark.parametrize(("kind", "raw"), [("exp", math.log(1.5)), ("softplus", math.log(math.expm1(1.5)))])
def test_stable_normal(kind, raw):
    limits = {"inverse_std_transform": kind, "init_std": 2, "min_std": 1, "max_std": 3}
    for state_dependent_std in (False, True):
        head = N.StableNormalProjectionNetwork(1, LINE, state_dependent_std=state_dependent_std, **limits)
        assert head(ONE)[0].stddev.item() == near(2, 1e-3)
    policy = with_outputs(head, [math.atanh(0.5) / 1.5], [raw])  # std = 1 + 1 / (1.5 + 1 / 2), and the mean is 2
    assert log_prob(policy, 5.0) == near(-2 - math.log(1.5) - LOG_ROOT)
    assert share_below(policy.rsample(DRAWS), 0.5) == near(0.1587, 0.01)


def test_categorical():
    policy = with_outputs(N.CategoricalProjectionNetwork(1, CHOICE), THIRDS)
    assert policy.log_prob(torch.tensor([2])).item() == near(math.log(5 / 8))
    assert (policy.sample(DRAWS).flatten().bincount() / DRAWS[0]).tolist() == near([1 / 8, 2 / 8, 5 / 8], 0.01)


@pytest.mark.parametrize("mode", ["plain", "st", "gumbel", "st-gumbel"])
def test_one_hot(mode):
    head = N.OnehotCategoricalProjectionNetwork(1, CHOICE, mode=mode, gumbel_temperature=0.5)
    policy = with_outputs(head, THIRDS)
    assert policy.log_prob(torch.tensor([[0.0, 1, 0]])).item() == near(math.log(2 / 8))
    assert (policy.mode.tolist(), policy.has_rsample) == ([[0, 0, 1]], mode != "plain")
    assert policy.sample(DRAWS).mean((0, 1)).tolist() == near([1 / 8, 2 / 8, 5 / 8], 0.01)
    assert D.kl_divergence(policy, with_outputs(head, [0.0] * 3)).item() == near(math.log(3) - 0.900256)
    policy = with_outputs(head, THIRDS)
    if mode == "plain":
        with pytest.raises(NotImplementedError, match="no rsample"):
            policy.rsample()
        return
    samples = policy.rsample(DRAWS)
    assert (samples.argmax(-1).flatten().bincount() / DRAWS[0]).tolist() == near([1 / 8, 2 / 8, 5 / 8], 0.01)
    assert (samples.unique().tolist() == [0, 1]) == (mode != "gumbel")
    torch.manual_seed(1)
    (grad,) = torch.autograd.grad(policy.rsample()[0, 2], head[0].bias)
    torch.manual_seed(1)
    soft = ((torch.tensor(THIRDS) - torch.empty(3).exponential_().log()) / 0.5).softmax(0)
    wanted = torch.tensor([-5.0, -10, 15]) / 64 if mode == "st" else soft[2] * (torch.eye(3)[2] - soft) / 0.5
    assert_close(grad, wanted)


def test_beta():
    assert log_prob(N.BetaProjectionNetwork(1, LINE)(ONE)[0], 0.3) == near(-math.log(4))  # it starts as uniform
    head = N.BetaProjectionNetwork(1, LINE, activation=None, min_concentration=1)
    policy = with_outputs(head, [1.0, 2.0])  # Beta(2, 3), whose density is 12 u (1 - u)^2
    assert log_prob(policy, 0.0) == near(math.log(12 * 0.25 * 0.75**2 / 4))
    assert [policy.mean.item(), policy.mode.item(), policy.variance.item()] == near([0.6, 1 / 3, 0.64])
    assert policy.entropy().item() == near(9 / 4 - math.log(12) + math.log(4))
    assert share_below(policy.rsample(DRAWS), 1) == near(11 / 16, 0.01)
    assert math.isfinite(log_prob(policy, 3.0)) and log_prob(policy, 3.01) == -math.inf
    assert D.kl_divergence(policy, with_outputs(head, [0.0, 0.0])).item() == near(math.log(12) - 9 / 4)
    assert [with_outputs(head, raw).mode.item() for raw in ([-0.5, 1.0], [1.0, -0.5])] == [-1, 3]


def test_beta_clips_the_gradient_of_each_row_and_member():
    head = N.BetaProjectionNetwork(4, ACTION, activation=None, bias_init_value=1, grad_clip=0.5).make_parallel(2)
    policy = head(torch.ones(2, 4))[0].base_dist
    slopes = torch.tensor([[3.0, 0.03], [6.0, 0.06]]).unsqueeze(-1)  # for each row and member
    ((policy.concentration1 + 4 / 3 * policy.concentration0)[..., :1] * slopes).sum().backward()
    assert_close(head[0].bias.grad, torch.tensor([[0.6, 0, 0.8, 0], [0.09, 0, 0.12, 0]]))
    assert_parallel_equivalent(N.BetaProjectionNetwork(4, ACTION))


def test_truncated():
    head = N.TruncatedProjectionNetwork(1, LINE, state_dependent_scale=True, scale_transform=None, max_scale=1)
    policy = with_outputs(head, [math.atanh(0.5)], [5.0])  # N(2, 1) from 3 deviations below to 1 above
    mass, low, high = 0.8413447 - 0.0013499, 0.0044318, 0.2419707  # the last two are the densities at the ends
    assert log_prob(policy, 0.0) == near(-2 - LOG_ROOT - math.log(mass))
    assert (log_prob(policy, 3.01), policy.mode.item()) == (-math.inf, near(2))
    assert policy.mean.item() == near(2 + (low - high) / mass)
    assert policy.entropy().item() == near(LOG_ROOT + 0.5 + math.log(mass) - (3 * low + high) / (2 * mass))
    samples = policy.rsample(DRAWS)
    assert share_below(samples, 2) == near((0.5 - 0.0013499) / mass, 0.01)
    assert samples.min() >= -1 and samples.max() <= 3
    got, wanted = (torch.autograd.grad(y.mean(), head[0].mean.bias, retain_graph=True) for y in (samples, policy.mean))
    assert_close(got, wanted, rtol=0.03, atol=0)


@pytest.mark.parametrize(("scale", "wanted"), [(1e-6, -math.log(1e-6) - LOG_ROOT), (1e6, -math.log(4))])
def test_truncated_at_extreme_scales(scale, wanted):
    head = N.TruncatedProjectionNetwork(1, LINE, state_dependent_scale=True, scale_transform=None)
    policy = with_outputs(head, [0.0], [scale])
    assert log_prob(policy, 1.0) == near(wanted, 1e-4)
    assert policy.log_prob(policy.rsample(DRAWS)).isfinite().all()


def test_mixture():
    component = functools.partial(N.NormalProjectionNetwork, squash_mean=False, std_transform=torch.exp)
    policy = with_outputs(N.MixtureProjectionNetwork(1, LINE, 3, component), [0.0, 1.0, 100.0], THIRDS)
    assert log_prob(policy, 0.0) == near(math.log(1 / 8 + 2 / 8 * math.exp(-0.5)) - LOG_ROOT)
    assert share_below(policy.sample(DRAWS), 0) == near(0.5 / 8 + 2 / 8 * 0.1587, 0.01)
    assert share_below(policy.sample(DRAWS), 50) == near(3 / 8, 0.01)


CONSTRUCTORS = {
    "normal": N.NormalProjectionNetwork,
    "squashed": functools.partial(N.StableNormalProjectionNetwork, scale_distribution=True),
    "transformed": functools.partial(
        N.NormalProjectionNetwork, scale_distribution=True, dist_squashing_transform=D.TanhTransform()
    ),
    "beta": N.BetaProjectionNetwork,
    "truncated": N.TruncatedProjectionNetwork,
    "mixture": functools.partial(N.MixtureProjectionNetwork, num_components=3, component_ctor=N.BetaProjectionNetwork),
}


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_an_ensemble_gives_its_members_distributions_however_it_is_called(kind):
    specs = [ACTION, BoundedTensorSpec(()), BoundedTensorSpec((2, 3)), CHOICE, BoundedTensorSpec((2,), "int64", 0, 3)]
    net = N.ActorDistributionNetwork(
        OBSERVATION,
        specs,
        continuous_projection_net_ctor=CONSTRUCTORS[kind],
        discrete_projection_net_ctor=N.OnehotCategoricalProjectionNetwork,
    ).make_parallel(3)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(3, 3, 4)
    calls = [
        (net(x[0])[0], x[0], lambda t: t[:, 1]),
        (net.unroll(x)[0], x, lambda t: t[:, :, 1]),
        (net(x.unsqueeze(1).expand(3, 3, 3, 4))[0], x, lambda t: t[:, 1]),
        (route(net, [1, 0, 1], x[0])[0], x[0, ::2], lambda t: t[::2]),
    ]
    for policies, own_input, pick in calls:
        for policy, own in zip(policies, member(net, 1)(own_input)[0], strict=True):
            action = policy.sample()
            assert policy.support.check(action).all()
            assert_close(pick(policy.log_prob(action.clone())), own.log_prob(pick(action)), rtol=1e-3, atol=1e-3)
            assert policy.expand((2, *policy.batch_shape)).sample((4,)).shape == (4, 2, *action.shape)


def test_a_head_of_your_own_and_one_with_state():
    class Greedy(nn.Module):
        def __init__(self, input_size, action_spec):
            super().__init__()

        def forward(self, x):
            return D.Normal(x[:, :2], 1.0)

    noisy = functools.partial(N.CategoricalProjectionNetwork, fc_ctor=N.NoisyFC)
    net = N.ActorDistributionNetwork(
        OBSERVATION, (ACTION, CHOICE), continuous_projection_net_ctor=Greedy, discrete_projection_net_ctor=noisy
    )
    x = torch.randn(5, 4)
    (move, choice), _ = net(x)
    assert net.is_rnn and torch.equal(move.mean, x[:, :2]) and choice.probs.shape == (5, 3)


def test_gin_chooses_and_configures_the_heads():
    bindings = """
        ensemble.n = 2
        ensemble.network = @ActorDistributionNetwork()
        ActorDistributionNetwork.input_tensor_spec = @TensorSpec()
        ActorDistributionNetwork.action_spec = @BoundedTensorSpec()
        ActorDistributionNetwork.continuous_projection_net_ctor = @MixtureProjectionNetwork
        MixtureProjectionNetwork.num_components = 3
        MixtureProjectionNetwork.component_ctor = @part/NormalProjectionNetwork
        part/NormalProjectionNetwork.std_transform = @clipped_exp
        part/NormalProjectionNetwork.std_bias_initializer_value = 5.0
        clipped_exp.clip_value_max = 1
        TensorSpec.shape = (4,)
        BoundedTensorSpec.shape = (2,)
    """
    net = from_config([], [line.strip() for line in bindings.strip().splitlines()])
    for each in (net, net.copy()):
        assert_close(each(torch.ones(5, 4))[0].component_distribution.stddev, torch.full((5, 2, 3, 2), math.e))


FLAT = BoundedTensorSpec((2,), minimum=0, maximum=[1, 0])


@pytest.mark.parametrize(
    ("cls", "spec", "options", "phrase"),
    [
        (N.NormalProjectionNetwork, CHOICE, {}, "action_spec must be the spec of one continuous action"),
        (N.NormalProjectionNetwork, OBSERVATION, {}, "action_spec must be a BoundedTensorSpec"),
        (N.NormalProjectionNetwork, ACTION, {"squash_mean": "no"}, "squash_mean must be True or False"),
        (N.NormalProjectionNetwork, ACTION, {"projection_output_init_gain": -1}, "projection_output_init_gain"),
        (N.NormalProjectionNetwork, ACTION, {"dist_squashing_transform": D.TanhTransform()}, "scale_distribution="),
        (
            N.NormalProjectionNetwork,
            ACTION,
            {"dist_squashing_transform": D.ExpTransform(), "scale_distribution": True},
            "dist_squashing_transform must be",
        ),
        (N.NormalProjectionNetwork, ACTION, {"std_transform": "exp"}, "std_transform: expected a module or a function"),
        (N.TruncatedProjectionNetwork, ACTION, {"loc_transform": nn.Tanh}, "loc_transform: expected a module"),
        (N.StableNormalProjectionNetwork, ACTION, {"max_std": 1}, "init_std must lie strictly between"),
        (N.StableNormalProjectionNetwork, ACTION, {"inverse_std_transform": "relu"}, "inverse_std_transform must be"),
        (N.TruncatedProjectionNetwork, ACTION, {"min_scale": 2, "max_scale": 1}, "max_scale must be"),
        (N.TruncatedProjectionNetwork, FLAT, {}, "each minimum of action_spec"),
        (N.BetaProjectionNetwork, FLAT, {}, "each minimum of action_spec"),
        (N.BetaProjectionNetwork, ACTION, {"grad_clip": 0}, "grad_clip must be above 0"),
        (N.CategoricalProjectionNetwork, ACTION, {}, "action_spec must be a BoundedTensorSpec of integers"),
        (N.CategoricalProjectionNetwork, CHOICE, {"fc_ctor": L.FC(4, 3)}, "fc_ctor must be a class"),
        (N.OnehotCategoricalProjectionNetwork, CHOICE, {"mode": "soft"}, "mode must be 'st', "),
        (N.OnehotCategoricalProjectionNetwork, CHOICE, {"gumbel_temperature": 0}, "gumbel_temperature must be above"),
        (N.MixtureProjectionNetwork, ACTION, {"num_components": 0, "component_ctor": max}, "num_components must be"),
        (N.MixtureProjectionNetwork, ACTION, {"num_components": 2, "component_ctor": nn.Identity}, "component_ctor"),
    ],
)
def test_a_bad_argument_is_named(cls, spec, options, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        cls(4, spec, **options)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (
            {"continuous_projection_net_ctor": N.BetaProjectionNetwork(4, ACTION)},
            "_ctor must be a class.*built already",
        ),
        ({"discrete_projection_net_ctor": "Categorical"}, "discrete_projection_net_ctor must be a class"),
        ({"continuous_projection_net_ctor": dict}, "continuous_projection_net_ctor must build a module, got a dict"),
        ({"continuous_projection_net_ctor": N.BetaProjectionNetwork, "scale_distribution": True}, "give them to that"),
    ],
)
def test_a_bad_choice_of_head_is_named(options, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        N.ActorDistributionNetwork(OBSERVATION, ACTION, **options)
