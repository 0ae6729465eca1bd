"""The ready-made networks against the same computation written out."""

import copy
import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, TensorSpec, member, nest
from alf_lite import layers as L
from alf_lite import networks as N
from tests.catalogue import ACTION, CHOICE, OBSERVATION

CENTRE, HALF_RANGE = torch.tensor([0.0, 1]), torch.tensor([1.0, 2])


def parts(net, kind=L.FC):
    return [part for part in net.modules() if isinstance(part, kind)]


def affine(fc, x):
    return F.linear(x, fc.weight, fc.bias)


def randomised(net):
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    return net


def test_encoding_network():
    net = N.EncodingNetwork(
        {"b": TensorSpec((1, 5, 5), "uint8"), "a": TensorSpec((2, 5, 5))},
        input_preprocessors={"a": None, "b": L.Sequential(L.Cast(), L.Scale(1 / 255))},
        preprocessing_combiner=L.NestConcat(dim=0),
        conv_layer_params=[[4, 3, 2, 1], (2, (2, 3), 1)],
        fc_layer_params=[7],
        activation=F.elu,
        last_layer_size=6,
        last_activation=torch.tanh,
        output_tensor_spec=TensorSpec((2, 3)),
    )
    a, b = torch.randn(3, 2, 5, 5), torch.randint(256, (3, 1, 5, 5), dtype=torch.uint8)
    (first, second), (hidden, last) = parts(randomised(net), L.Conv2D), parts(net)
    h = F.elu(F.conv2d(torch.cat([a, b / 255], 1), first.weight, first.bias, 2, 1))
    h = F.elu(F.conv2d(h, second.weight, second.bias)).flatten(1)
    assert_close(net({"a": a, "b": b}), (affine(last, F.elu(affine(hidden, h))).tanh().view(3, 2, 3), ()))


def test_only_hidden_fcs_get_norms_and_dropout_and_each_has_its_own_activation():
    options = {"use_fc_bn": True, "use_fc_ln": True, "dropout": 0.1, "activation": nn.PReLU()}
    first, second, last = N.EncodingNetwork(OBSERVATION, fc_layer_params=(3, 3), last_layer_size=2, **options)
    assert [list(dict(fc.named_children())) for fc in (first, last)] == [["dropout", "ln", "bn", "activation"], []]
    assert first.activation.weight is not second.activation.weight


def test_lstm_encoding_network():
    net = N.LSTMEncodingNetwork(OBSERVATION, pre_fc_layer_params=[5], hidden_size=[3, 3], post_fc_layer_params=[2])
    before, first, second, after = net
    lstm, x = nn.LSTM(5, 3, 2), torch.randn(6, 7, 4)
    lstm.load_state_dict({f"{k}_l{i}": v for i, cell in enumerate((first, second)) for k, v in cell.named_parameters()})
    y, (h, c) = lstm(affine(before, x).relu())
    assert_close(net.unroll(x), (affine(after, y).relu(), [(), (h[0], c[0]), (h[1], c[1]), ()]))


def test_critic():
    sizes = {"observation_fc_layer_params": [3], "action_fc_layer_params": [5], "joint_fc_layer_params": [6]}
    net, o, a = randomised(N.CriticNetwork((OBSERVATION, ACTION), **sizes)), torch.randn(7, 4), torch.randn(7, 2)
    left, right, joint, last = parts(net)
    h = torch.cat([affine(left, o).relu(), affine(right, a).relu()], 1)
    assert_close(net((o, a))[0], affine(last, affine(joint, h).relu())[:, 0])


@pytest.mark.parametrize("pair", [lambda *values: values, namedtuple("Pair", "observation action")])
def test_the_observation_comes_first_in_the_join(pair):
    o, a = torch.randn(7, 4), torch.randn(7, 2)
    for cls in (N.CriticNetwork, N.DynamicsNetwork):
        net = randomised(cls(pair(OBSERVATION, ACTION), output_tensor_spec=TensorSpec((3,))))
        assert_close(net(pair(o, a))[0], affine(parts(net)[0], torch.cat([o, a], 1)))


@pytest.mark.parametrize("extra", [1, 6])
def test_further_axes_after_the_members_are_kept(extra):
    matrix = BoundedTensorSpec((2, 2))
    specs = matrix, {"a": TensorSpec(()), "b": CHOICE}
    x = nest.map_structure(
        lambda spec: spec.sample((5, 3, extra)) if spec.is_discrete else spec.randn((5, 3, extra)), specs
    )
    for net, inputs in (
        (N.CriticNetwork((matrix, TensorSpec(()))), (x[0], x[1]["a"])),
        (N.DynamicsNetwork(specs), x),
        (N.ActorNetwork(matrix, matrix), x[0]),
    ):
        ensemble = net.make_parallel(3)
        slices = [ensemble(nest.map_structure(lambda t, k=k: t[:, :, k], inputs))[0] for k in range(extra)]
        assert_close(ensemble(inputs)[0], torch.stack(slices, 2))


def test_q_and_value_networks():
    q, x = N.QNetwork(OBSERVATION, BoundedTensorSpec((), "int64", 2, 6)), torch.randn(7, 4)
    value = N.ValueNetwork(OBSERVATION)
    assert q.output_spec == TensorSpec((5,))
    assert_close((q(x)[0], value(x)[0]), (affine(q[0], x), affine(value[0], x)[:, 0]))


@pytest.mark.parametrize(
    "network", [lambda: N.QNetwork(TensorSpec((400,)), CHOICE), lambda: N.ValueNetwork(TensorSpec((400,)))]
)
def test_the_prior_of_a_network_that_starts_near_zero_is_not_flat(network):
    ensemble = N.WithPrior(network()).make_parallel(5)
    for each in (ensemble, ensemble.copy()):
        assert each.prior[0].weight.std().item() == pytest.approx(400**-0.5, rel=0.1)
        assert each.network[0].weight.abs().max() <= 0.03


def test_actor():
    net = randomised(N.ActorNetwork(OBSERVATION, {"arm": ACTION, "grip": BoundedTensorSpec(())}))
    (arm, grip), x = parts(net), torch.randn(7, 4)
    wanted = {"arm": CENTRE + HALF_RANGE * affine(arm, x).tanh(), "grip": 0.5 + 0.5 * affine(grip, x)[:, 0].tanh()}
    assert_close(net(x)[0], wanted)
    soft = randomised(N.ActorNetwork(OBSERVATION, ACTION, squashing_func=F.softsign))
    assert_close(soft(x)[0], CENTRE + HALF_RANGE * F.softsign(affine(soft[0], x)))


def test_saturated_actions_stay_within_their_bounds():
    spec = BoundedTensorSpec((500,), minimum=-torch.rand(500), maximum=torch.rand(500) * 3)
    action, _ = randomised(N.ActorNetwork(OBSERVATION, spec))(torch.randn(20, 4) * 1e4)
    assert ((spec.minimum <= action) & (action <= spec.maximum)).all()
    assert_close((action.amin(0), action.amax(0)), (spec.minimum, spec.maximum))


def test_bounds_are_constants_that_survive_the_meta_device():
    actor, x = randomised(N.ActorNetwork(OBSERVATION, ACTION).make_parallel(3)), torch.randn(7, 4)
    assert list(actor.state_dict()) == ["0.weight", "0.bias"]
    with torch.device("meta"):
        empty = N.ActorNetwork(OBSERVATION, ACTION).make_parallel(3)
    empty.to_empty(device="cpu").load_state_dict(actor.state_dict())
    assert_close(empty(x), actor(x))


@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_normal_policy(state_dependent_std):
    net = randomised(N.ActorDistributionNetwork(OBSERVATION, ACTION, state_dependent_std=state_dependent_std))
    x, head = torch.randn(7, 4), net[0]
    std = F.softplus(affine(head.std, x) if state_dependent_std else head.std)
    wanted, policy = D.Normal(CENTRE + HALF_RANGE * affine(head.mean, x).tanh(), std), net(x)[0]
    action = policy.sample()
    assert_close(policy.log_prob(action), wanted.log_prob(action).sum(1))
    assert_close((policy.mode, policy.entropy()), (wanted.mean, wanted.entropy().sum(1)))


def test_categorical_policy():
    net, x = randomised(N.ActorDistributionNetwork(OBSERVATION, CHOICE)), torch.randn(7, 4)
    assert type(net(x)[0]) is D.Categorical
    assert_close(net(x)[0].probs, affine(net[0], x).softmax(1))


@pytest.mark.parametrize("scale_distribution", [False, True])
def test_distributions_have_the_batch_and_members_as_batch_shape(scale_distribution):
    specs = [ACTION, BoundedTensorSpec(()), BoundedTensorSpec((2, 3)), CHOICE, BoundedTensorSpec((2,), "int64", 0, 4)]
    net = N.ActorDistributionNetwork(OBSERVATION, specs, scale_distribution=scale_distribution).make_parallel(3)
    x = torch.randn(6, 5, 4)
    for policies, batch in ((net(x[0])[0], (5, 3)), (net.unroll(x)[0], (6, 5, 3))):
        for policy, spec in zip(policies, specs, strict=True):
            assert (policy.batch_shape, policy.event_shape) == (batch, spec.shape)
            assert policy.log_prob(policy.sample((2,))).shape == (2, *batch)
            assert policy.expand((2, *batch)).mode.shape == (2, *batch, *spec.shape)


def test_squashed_policy_equals_torch():
    net = randomised(N.ActorDistributionNetwork(OBSERVATION, ACTION, scale_distribution=True)).double()
    x, head = torch.randn(50, 4).double(), net[0]
    transforms = [D.TanhTransform(), D.AffineTransform(CENTRE.double(), HALF_RANGE.double())]
    results = []
    for policy in (net(x)[0], None):
        normal = D.Normal(affine(head.mean, x), F.softplus(head.std))
        policy = policy or D.Independent(D.TransformedDistribution(normal, transforms), 1)
        torch.manual_seed(1)
        actions = policy.rsample(), policy.sample()
        values = [actions[0], *map(policy.log_prob, actions), policy.log_prob(policy.rsample())]
        grads = [torch.autograd.grad(v.sum(), list(net.parameters()), retain_graph=True) for v in values]
        results.append((values, grads))
    assert_close(*results)
    assert_close(net(x)[0].mode, CENTRE + HALF_RANGE * normal.mean.tanh())


def test_squashed_log_probabilities_are_finite_at_the_bounds():
    net = N.ActorDistributionNetwork(OBSERVATION, ACTION, scale_distribution=True)
    nn.init.constant_(net[0].mean.bias, 30)
    policy, _ = net(torch.zeros(2000, 4))
    action = policy.rsample()
    assert action.eq(ACTION.maximum).all()
    values = [policy.log_prob(value) for value in (action, ACTION.minimum, ACTION.maximum)]
    grads = torch.autograd.grad(sum(values).mean(), list(net.parameters()))
    assert all(value.isfinite().all() for value in (*values, *grads))
    entropy = 2 * math.log(math.log(2) * math.sqrt(2 * math.pi * math.e))
    log_slope = 2 * (math.log(4) - 2 * 30) + math.log(2)
    assert values[0].mean().item() == pytest.approx(-entropy - log_slope, abs=0.2)


def test_squashed_log_probabilities_keep_their_precision_under_autocast():
    net = N.ActorDistributionNetwork(OBSERVATION, ACTION, scale_distribution=True, state_dependent_std=True)
    with torch.autocast("cpu", torch.bfloat16):
        policy, _ = net(torch.randn(50, 4))
        action = policy.rsample()
        assert_close(policy.log_prob(action), policy.log_prob(action.clone()), rtol=1e-4, atol=1e-4)


def test_a_squashed_policy_has_a_kl_divergence_and_says_what_it_lacks():
    def policy(spec, bias):
        net = N.ActorDistributionNetwork(OBSERVATION, spec, scale_distribution=True)
        nn.init.constant_(net[0].mean.bias, bias)
        return net(torch.zeros(1, 4))[0]

    assert D.kl_divergence(policy(ACTION, 0), policy(ACTION, 1)).item() == pytest.approx(1 / math.log(2) ** 2)
    with pytest.raises(ValueError, match="same bounds"):
        D.kl_divergence(policy(ACTION, 0), policy(BoundedTensorSpec((2,)), 0))
    with pytest.raises(NotImplementedError, match="estimate it with -log_prob"):
        policy(ACTION, 0).entropy()
    with pytest.raises(NotImplementedError, match="use mode"):
        _ = policy(ACTION, 0).mean


def test_categorical_actions_that_do_not_start_at_zero_are_refused():
    with pytest.raises(ValueError, match="start at 0"):
        N.ActorDistributionNetwork(OBSERVATION, BoundedTensorSpec((), "int64", 1, 3))


def test_a_cast_follows_the_network_to_another_dtype():
    pixels = BoundedTensorSpec((4,), "uint8", 0, 255)
    net, x = N.ValueNetwork(pixels, input_preprocessors=L.Cast()).make_parallel(3), pixels.sample((5,))
    wanted = net(x)[0]
    assert_close(net.double()(x)[0], wanted.double(), rtol=1e-5, atol=1e-5)
    assert_close(member(net.to(torch.float32), 1)(x)[0], wanted[:, 1])
    assert L.Cast("int64").double()(x).dtype == torch.int64
    assert L.Cast("float16").to("cpu")(x).dtype == torch.float16


def test_gradients_of_a_free_std_land_on_the_copy():
    actor = N.ActorDistributionNetwork(OBSERVATION, ACTION).make_parallel(3)
    actor(torch.randn(5, 4))
    for twin in (copy.deepcopy(actor), member(actor, 1), actor.copy()):
        twin(torch.randn(5, 4))[0].entropy().sum().backward()
        assert twin[0].std.grad.ne(0).all()
    assert actor[0].std.grad is None


def test_dynamics_network_takes_discrete_actions_as_one_hot():
    net, o, a = N.DynamicsNetwork((OBSERVATION, CHOICE)), torch.randn(7, 4), CHOICE.sample((7,))
    assert_close(net((o, a))[0], affine(parts(net)[0], torch.cat([o, F.one_hot(a, 3)], 1)))


def test_the_log_variance_is_softly_bounded():
    net = N.DynamicsNetwork((TensorSpec((3,)), ACTION), prob=True)
    with torch.no_grad():
        parts(net)[0].bias.copy_(torch.tensor([1.0, 2, 3, -100, -5, 100]))
    normal, _ = net((torch.zeros(1, 3), torch.zeros(1, 2)))
    assert (normal.batch_shape, normal.mean.tolist()) == ((1,), [[1, 2, 3]])
    assert normal.variance.log().flatten().tolist() == pytest.approx([-10, -5, 0.5], abs=0.01)


def test_embedding_preprocessor():
    net = N.EmbeddingPreprocessor(BoundedTensorSpec((), "int32", -1, 2), 5).make_parallel(3)
    assert_close(net(torch.tensor([2, -1], dtype=torch.int32))[0], net.embedding.weight[:, [3, 0]].transpose(0, 1))
    for index in (-2, 3):
        with pytest.raises(IndexError):
            net(torch.tensor([index]))


def test_embedding_preprocessor_takes_images():
    options = {"conv_layer_params": [(2, 3, 1)], "fc_layer_params": [3], "last_activation": torch.tanh}
    net, x = randomised(N.EmbeddingPreprocessor(TensorSpec((1, 4, 4)), 5, **options)), torch.randn(7, 1, 4, 4)
    (conv,), (hidden, last) = parts(net, L.Conv2D), parts(net)
    h = F.conv2d(x, conv.weight, conv.bias).relu().flatten(1)
    assert_close(net(x)[0], affine(last, affine(hidden, h).relu()).tanh())


@pytest.mark.parametrize(
    ("cls", "specs", "after", "read", "finish"),
    [
        (N.ActorRNNNetwork, [ACTION], "actor", None, lambda y: CENTRE + HALF_RANGE * y.tanh()),
        (N.ActorDistributionRNNNetwork, [ACTION], "actor", "mean", lambda y: CENTRE + HALF_RANGE * y.tanh()),
        (N.ActorDistributionRNNNetwork, [CHOICE], "actor", "probs", lambda y: y.softmax(-1)),
        (N.QRNNNetwork, [CHOICE], "value", None, lambda y: y),
        (N.ValueRNNNetwork, [], "value", None, lambda y: y[..., 0]),
        (N.CriticRNNNetwork, [], "critic", None, lambda y: y[..., 0]),
    ],
)
def test_recurrent_networks(cls, specs, after, read, finish):
    x, sizes = torch.randn(6, 7, 6), {"lstm_hidden_size": 3, f"{after}_fc_layer_params": [2]}
    if after == "critic":
        net, inputs = cls((OBSERVATION, ACTION), joint_fc_layer_params=[5], **sizes), x.split([4, 2], -1)
    else:
        net, inputs = cls(TensorSpec((6,)), *specs, fc_layer_params=[5], **sizes), x
    (before, hidden, last), (cell,), lstm = parts(randomised(net)), parts(net, N.LSTMCell), nn.LSTM(5, 3)
    lstm.load_state_dict({f"{name}_l0": value for name, value in cell.named_parameters()})
    wanted, got = affine(last, affine(hidden, lstm(affine(before, x).relu())[0]).relu()), net.unroll(inputs)[0]
    assert_close(getattr(got, read) if read else got, finish(wanted))


def test_quantile_critic():
    sizes = {"obs_act_joint_fc_layer_params": [5], "tau_fc_layer_params": [6], "tau_embedding_dim": 2}
    net = N.CriticQuantileNetwork(
        (OBSERVATION, ACTION), TensorSpec((3,)), obs_act_tau_joint_fc_layer_params=[7], **sizes
    )
    ensemble, o, a, tau = randomised(net.make_parallel(3)), torch.randn(8, 4), torch.randn(8, 2), torch.rand(8, 3)
    joint, pair, hidden, fractions, mixed, last = parts(member(ensemble, 1))

    def normed(fc, x):
        return fc.ln(affine(fc, x))

    left = normed(pair, normed(joint, torch.cat([o, a], 1)).relu()).relu()
    cosines = torch.stack([(math.pi * tau).cos(), (2 * math.pi * tau).cos()], -1)
    right = normed(fractions, normed(hidden, cosines).relu()).sigmoid()
    wanted = affine(last, normed(mixed, left.unsqueeze(1) * right).relu())[..., 0]
    assert_close(ensemble(((o, a), tau))[0][:, 1], wanted, rtol=1e-4, atol=1e-4)


def test_image_networks():
    encoder = randomised(N.ImageEncodingNetwork(2, (6, 5), [(3, (3, 1), 2, 9)], same_padding=True, flatten_output=True))
    x, conv = torch.randn(7, 2, 6, 5), encoder[0]
    assert_close(encoder(x)[0], F.conv2d(x, conv.weight, conv.bias, 2, (1, 0)).relu().flatten(1))
    decoder = N.ImageDecodingNetwork(4, [(3, 3, 2, 1), (1, 2, 1)], (2, 3), 2, preprocess_fc_layer_params=[5])
    (first, second), (wide, last), z = parts(randomised(decoder)), parts(decoder, L.ConvTranspose2D), torch.randn(7, 4)
    h = affine(second, affine(first, z).relu()).relu().view(7, 2, 2, 3)
    h = F.conv_transpose2d(h, wide.weight, wide.bias, 2, 1).relu()
    assert_close(decoder(z)[0], F.conv_transpose2d(h, last.weight, last.bias).tanh())


def test_noisy_fc():
    net, x = N.NoisyFC(4, 9, new_noise_prob=0, activation=torch.tanh), torch.randn(4000, 4)
    assert_close((net.sigma.weight, net.sigma.bias), (torch.full((9, 4), 0.25), torch.full((9,), 0.5 / 3)))
    y, (noise_in, noise_out) = randomised(net)(x)
    weights = net.mean.weight + net.sigma.weight * noise_out.unsqueeze(2) * noise_in.unsqueeze(1)
    assert_close(y, ((weights @ x.unsqueeze(2))[..., 0] + net.mean.bias + net.sigma.bias * noise_out).tanh())
    assert (noise_out.pow(4).mean().item(), noise_out.mean().item()) == pytest.approx((1, 0), abs=0.03)
    assert_close(net(x, (noise_in, noise_out)), (y, (noise_in, noise_out)))
    assert_close(net.eval()(x, (noise_in, noise_out))[0], affine(net.mean, x).tanh())


def test_noisy_fc_renews_the_noise_of_each_row_and_member_separately():
    net, x = N.NoisyFC(4, 2, new_noise_prob=0.25).make_parallel(2), torch.ones(4000, 4)
    _, old = net(x)
    renewed_in, renewed_out = ((a != b).all(-1) for a, b in zip(old, net(x, old)[1], strict=True))
    assert torch.equal(renewed_in, renewed_out)
    assert (renewed_in.float().mean(), renewed_in.all(1).float().mean()) == pytest.approx((1 / 4, 1 / 16), abs=0.02)


QUANTILES = {
    "input_tensor_spec": (OBSERVATION, ACTION),
    "tau_spec": OBSERVATION,
    "obs_act_tau_joint_fc_layer_params": [4],
}


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: N.QRNNNetwork(OBSERVATION, CHOICE, lstm_hidden_size=[4, 0]), "lstm_hidden_size must be"),
        (lambda: N.ActorRNNNetwork(OBSERVATION, ACTION, actor_fc_layer_params=4), "actor_fc_layer_params must be"),
        (lambda: N.CriticQuantileNetwork(**QUANTILES | {"tau_spec": TensorSpec(())}), "tau_spec must be"),
        (lambda: N.CriticQuantileNetwork(**QUANTILES | {"obs_act_tau_joint_fc_layer_params": ()}), "at least one size"),
        (lambda: N.CriticQuantileNetwork(**QUANTILES, tau_input_processors=torch.cos), "tau_input_processors must"),
        (lambda: N.ImageEncodingNetwork(3, 8, []), "conv_layer_params must hold at least one"),
        (lambda: N.ImageEncodingNetwork(3, (8, 8, 3), [(2, 3, 1)]), "input_size must be an integer or a pair"),
        (lambda: N.ImageDecodingNetwork(3, (2, 3, 1), 4, 2), "each of transconv_layer_params"),
        (lambda: N.EmbeddingPreprocessor(CHOICE, 4, fc_layer_params=[3]), "fc_layer_params .* continuous input"),
        (lambda: N.NoisyFC(4, 2, new_noise_prob=2), "new_noise_prob must be"),
    ],
)
def test_a_bad_argument_is_named(build, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        build()
