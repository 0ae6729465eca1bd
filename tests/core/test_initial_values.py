import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import BoundedTensorSpec, TensorSpec, layers, networks
from alf_lite.initializers import calculate_gain, variance_scaling_init

OBSERVATION, ACTION, CHOICE = TensorSpec((60,)), BoundedTensorSpec((40,)), BoundedTensorSpec((), "int64", 0, 39)
CUT = 2 / 0.87962566  # the cut, in standard deviations of the result


def assert_spread(members, std, largest):
    for weight in members.detach():
        assert float(weight.std()) == pytest.approx(std, rel=0.1)
        assert 0.9 * largest < weight.abs().max() <= largest * (1 + 1e-4)


def assert_uniform(members, bound):
    assert_spread(members, bound / math.sqrt(3), bound)


def assert_cut_normal(members, std):
    assert_spread(members, std, CUT * std)


def fcs(network):
    return [part for part in network.make_parallel(4).modules() if isinstance(part, layers.FC)]


@pytest.mark.parametrize(
    ("activations", "gain"),
    [
        ((torch.relu, torch.relu_, F.relu, nn.ReLU(inplace=True), lambda x: x.clamp(min=0)), 1.4142),
        ((torch.tanh, nn.Tanh()), 1.5925),
        ((torch.sigmoid,), 1.8462),
        ((F.elu, F.elu_), 1.2452),
        ((F.silu,), 1.6766),
        ((nn.PReLU(),), math.sqrt(2 / (1 + 0.25**2))),
        ((nn.Identity(), nn.Softmax(1), F.normalize, nn.GLU()), 1),
    ],
)
def test_gains(activations, gain):
    for activation in activations:
        assert calculate_gain(activation) == pytest.approx(gain, abs=1e-4)
        assert_cut_normal(layers.FC(100, 50, activation).make_parallel(2).weight, gain / 10)


@pytest.mark.parametrize(("mode", "fan"), [("fan_in", 100), ("fan_out", 400), ("fan_avg", 250)])
def test_variance_scaling(mode, fan):
    def draw(distribution):
        return variance_scaling_init(torch.empty(100, 25, 2, 2), 3, mode, distribution, nonlinearity=torch.relu)

    std = 3 * math.sqrt(2 / fan)
    assert_cut_normal(draw("truncated_normal")[None], std)
    assert_uniform(draw("uniform")[None], std * math.sqrt(3))
    normal = draw("untruncated_normal")
    assert float(normal.std()) == pytest.approx(std, rel=0.03)
    assert normal.max() > 3 * std


def test_bad_arguments_leave_the_tensor_alone():
    weight = torch.ones(2, 2)
    for options in ({"mode": "fan"}, {"distribution": "cauchy"}):
        with pytest.raises(ValueError, match=r"must be .* got '(fan|cauchy)'"):
            variance_scaling_init(weight, **options)
    with pytest.raises(ValueError, match=r"got shape \[2\]"):
        variance_scaling_init(weight[0])
    assert weight.eq(1).all()


def test_gain_and_bias_options():
    options = {"kernel_init_gain": 0.5, "bias_init_value": 0.25}
    for layer in (
        layers.FC(100, 50, torch.relu, **options),
        layers.Conv2D(25, 50, 2, **options),
        layers.ConvTranspose2D(25, 50, 2, **options),
    ):
        ensemble = layer.make_parallel(3)
        assert_cut_normal(ensemble.weight, 0.5 * math.sqrt(2) / 10)
        assert ensemble.bias.eq(0.25).all()


def test_use_torch_init():
    ensemble = layers.FC(23, 256, use_torch_init=True).make_parallel(10)
    largest = ensemble.weight.abs().amax((1, 2))
    assert ((largest > 0.20) & (largest <= 0.2086)).all()
    assert_uniform(ensemble.bias, 23**-0.5)


def test_an_initialiser_sees_one_member_at_a_time():
    kaiming = functools.partial(nn.init.kaiming_normal_, mode="fan_out")
    ensemble = layers.Conv2D(32, 32, 3, kernel_initializer=kaiming).make_parallel(4)
    first = ensemble.weight.detach().clone()
    ensemble.reset_parameters()
    assert not torch.equal(first, ensemble.weight)
    for weight in (first, ensemble.weight):
        assert weight.std((1, 2, 3, 4)).tolist() == pytest.approx([0.0833] * 4, rel=0.03)
    fc = layers.FC(5, 5, kernel_initializer=nn.init.orthogonal_, bias_initializer=nn.init.ones_).make_parallel(3)
    torch.testing.assert_close(fc.weight @ fc.weight.mT, torch.eye(5).expand(3, 5, 5))
    assert fc.bias.eq(1).all()


@pytest.mark.parametrize("option", ["kernel_initializer", "bias_initializer"])
@pytest.mark.parametrize("initializer", [torch.randn_like, lambda tensor: tensor[0].zero_()])
def test_an_initialiser_must_fill_its_tensor(option, initializer):
    with pytest.raises(ValueError, match=f"{option} must fill the whole of its argument in place"):
        layers.FC(4, 4, **{option: initializer})


@pytest.mark.parametrize("cell", [networks.LSTMCell, networks.GRUCell])
def test_cells_start_as_torch_does(cell):
    torch.manual_seed(1)
    ours = cell(3, 5)
    torch.manual_seed(1)
    torch.testing.assert_close(ours.state_dict(), getattr(nn, cell.__name__)(3, 5).state_dict())


def test_critic_and_actor():
    critic = networks.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=[400])
    actor = networks.ActorNetwork(TensorSpec((100,)), ACTION, fc_layer_params=[400])
    for hidden, last in map(fcs, (critic, actor)):
        assert_uniform(hidden.weight, 0.1)
        assert_uniform(last.weight, 0.003)
        assert not hidden.bias.any() and not last.bias.any()


def test_q_network():
    hidden, last = fcs(networks.QNetwork(OBSERVATION, CHOICE, fc_layer_params=[100]))
    assert_cut_normal(hidden.weight, math.sqrt(2 / 60))
    assert_uniform(last.weight, 0.003)
    assert last.bias.eq(-0.2).all()


def test_last_kernel_initializer():
    options = {"last_kernel_initializer": nn.init.ones_}
    for net in (
        networks.QNetwork(OBSERVATION, CHOICE, **options),
        networks.CriticNetwork((OBSERVATION, ACTION), **options),
    ):
        assert fcs(net)[-1].weight.eq(1).all()


def test_value_network():
    hidden, last = fcs(networks.ValueNetwork(OBSERVATION, fc_layer_params=[400]))
    assert_uniform(hidden.weight, math.sqrt(6 / 460))
    assert_uniform(last.weight, 0.03)


@pytest.mark.parametrize(("action", "gain"), [(ACTION, 0.3), (CHOICE, 0.1)])
def test_actor_distribution_network(action, gain):
    hidden, last = fcs(networks.ActorDistributionNetwork(OBSERVATION, action, fc_layer_params=[100]))
    assert_uniform(hidden.weight, math.sqrt(6 / 160))
    assert_cut_normal(last.weight, gain / 10)


@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_the_standard_deviation_starts_at_softplus_of_zero(state_dependent_std):
    actor = networks.ActorDistributionNetwork(OBSERVATION, ACTION, state_dependent_std=state_dependent_std)
    with torch.no_grad():
        for parameter in actor.parameters():
            parameter.add_(1)
    policy, _ = actor.copy().make_parallel(3)(torch.randn(5, 60))
    torch.testing.assert_close(policy.stddev, torch.full((5, 3, 40), math.log(2)))
