"""Hand-written modules equal their members, on the path that suits them."""

import dataclasses
import enum
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from alf_lite import InputError, Shared, make_parallel, make_parallel_input, member, stack
from tests.by_member import TOLERANCE, Custom, N, assert_runs, assert_same_call, distinct, path_of, randn

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
Mode = enum.Enum("Mode", "A B")
Pair = namedtuple("Pair", "z a")


@dataclasses.dataclass(frozen=True)
class Output:
    value: torch.Tensor
    extras: dict
    label: str = "output"


def in_place(m, x):
    x += m.fc.bias
    x[:, 0] = 1
    return F.relu(m.fc(x), inplace=True)


def fill(m, x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[:, :2] = m.fc(x)[:, 2:]
    return y


FORWARDS = {
    "cat": ("vmap", lambda m, x: torch.cat([m.fc(x), x], 1)),
    "view": ("vmap", lambda m, x: m.fc(x.view(-1).view(3, 4)).view(2, 6)),
    "batch statistics": ("vmap", lambda m, x: m.fc(x - x.mean(0))),
    "in place": ("vmap", in_place),
    "the input": ("vmap", lambda m, x: x),
    "constant": ("vmap", lambda m, x: torch.arange(9.0).view(3, 3)),
    "scalar": ("vmap", lambda m, x: m.fc(x).sum()),
    "nest": ("vmap", lambda m, x: {"b": Pair(m.fc(x), None), "a": [x.max(1), 3, "text", x.shape]}),
    "keys that do not sort": ("vmap", lambda m, x: {Mode.B: m.fc(x), Mode.A: x, "mode": Mode.A}),
    "none": ("vmap", lambda m, x: None),
    "dataclass": ("vmap", lambda m, x: Output(m.fc(x), {"x": x})),
    "namespace": ("vmap", lambda m, x: SimpleNamespace(y=m.fc(x))),
    "branch": ("loop", lambda m, x: m.fc(x) if m.fc(x).sum() > 0 else -x),
    "item": ("loop", lambda m, x: x * m.fc(x).max().item()),
    "mask": ("loop", lambda m, x: m.fc(x)[x > 0].sum() * x),
    "numpy": ("loop", lambda m, x: m.fc(torch.from_numpy(x.detach().numpy() * 2))),
    "fill": ("vmap", fill),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_forward(name, shared):
    path, function = FORWARDS[name]
    x = make_parallel_input(randn(3, 4)[:, 0], N) if shared else randn(3, 4)
    assert_runs("vmap" if shared and name in ("numpy", "mask") else path, lambda: Custom(function), x)


@pytest.mark.parametrize("path", ["vmap", "loop"])
def test_arguments_and_keywords(path):
    def forward(m, x, parts, power=1, *, mask, scale, mode=None):
        y = (m.fc(x) + parts.value * parts.extras["b"][0]).masked_fill(mask, 0) ** power * scale
        return y.tanh() if mode == "vmap" or y.sum().item() > 0 else y

    parts, mask = Output(randn(3, 4), {"b": [randn(3, 1)]}), Shared(torch.rand(3, 4) < 0.3)
    assert_runs(path, lambda: Custom(forward), randn(3, 4), parts, 2, mask=mask, scale=torch.tensor(0.5), mode=path)


@pytest.mark.parametrize("branch", [False, True])
def test_shared_argument_gets_gradients_and_no_writes(branch):
    def forward(m, x, table):
        return m.fc(x) * table.mul_(2) * (x.abs().sum().item() > 0 if branch else 1)

    members, x, source = distinct(lambda: Custom(forward)), randn(3, 4), torch.ones(4, requires_grad=True)
    table = source * 1
    y = stack(members)(x, Shared(table))
    wanted = torch.stack([plain(x[:, i], source * 1) for i, plain in enumerate(members)], 1)
    torch.testing.assert_close(y, wanted)
    torch.testing.assert_close(*[torch.autograd.grad(value.sum(), source) for value in (y, wanted)])
    assert table.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("step", [nn.LeakyReLU(0.5, inplace=True), lambda x: F.leaky_relu_(x, 0.5)])
def test_in_place_step_on_a_shared_input(step):
    x = -torch.ones(2, 4)
    assert (make_parallel(step, 3)(make_parallel_input(x, 3)) == -0.5).all() and (x == -1).all()


def test_wrong_member_axis_names_the_way_out():
    ensemble = make_parallel(Custom(lambda m, x, mask=None: m.fc(x)), 3)
    with pytest.raises(InputError, match=r"Custom: .*\[B, 3, ...\].*\[5, 7, 4\].*make_parallel_input"):
        ensemble(torch.ones(5, 7, 4))
    with pytest.raises(InputError, match="Shared"):
        ensemble(torch.ones(5, 3, 4), mask=torch.ones(5, 5))


def test_results_of_different_shapes_are_an_error():
    with pytest.raises(ValueError, match=r"cannot stack the results \[1\].*\[0\]"):
        make_parallel(lambda x: x[x > 0], 2)(torch.tensor([[1.0, -1.0]]))


def test_plain_values_that_differ_come_as_a_list():
    assert make_parallel(lambda x: (x.sum().item(), "same"), 2)(torch.tensor([[1.0, 2.0]])) == ([1.0, 2.0], "same")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_inside(kind, batch_first):
    def forward(m, x):
        m.rnn.flatten_parameters()
        y, _ = m.rnn(x, m.rnn(x)[1])
        return m.fc(y.contiguous().view(-1, 4))

    options = {"bidirectional": True, "batch_first": batch_first}
    assert_runs("vmap", lambda: Custom(forward, rnn=kind(4, 2, 2, **options)), randn(3, 2, 4))


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (4,)])
def test_sequential_inside(shape):
    def build():
        steps = [nn.Tanh(), nn.Linear(4, 3), nn.LayerNorm(3), nn.ReLU(True), nn.Linear(3, 3), nn.Softmax(0)]
        return Custom(lambda m, x: m.net(x).view(-1), net=nn.Sequential(*steps, nn.Linear(3, 2), nn.Sigmoid()))

    assert_runs("vmap", build, randn(*shape))


def test_sequential_inside_on_the_tuned_kernel(tuned):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))
    ensemble = make_parallel(Custom(lambda m, x: m.net(x).view(-1, 4).relu_(), net=net), N)
    plain, x = member(ensemble, 1), torch.randn(40, N, 4)
    for y in (ensemble(x)[:, 1], plain(x[:, 1])):
        y.square().sum().backward()
    torch.testing.assert_close(ensemble.net[0].weight.grad[1], plain.net[0].weight.grad)
    assert path_of(ensemble) == "vmap"


def test_packed_sequence_inside():
    def forward(m, x):
        return pad_packed_sequence(m.rnn(pack_padded_sequence(x, [3, 1], batch_first=True))[0], True)[0]

    assert_runs("loop", lambda: Custom(forward, rnn=nn.LSTM(4, 2)), randn(2, 3, 4))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_attention_inside():
    def build():
        block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        return Custom(lambda m, x, mask: m.block(m.fc(x), mask), block=block)

    x, mask = randn(3, 3, 4), torch.ones(3, 3, dtype=torch.bool).triu(1)
    ensemble = assert_runs("vmap", build, x, Shared(mask))
    with torch.no_grad():
        torch.testing.assert_close(ensemble(x, Shared(mask))[:, 1], member(ensemble, 1)(x[:, 1], mask))


class Agent(nn.Module):
    LIMIT = 2

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.heads = nn.ModuleDict({"value": nn.Linear(3, 1)})
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(3))])
        self.by_name = {"trunk": self.trunk}

    def get_value(self, x):
        return self.heads["value"](self.by_name["trunk"](x) * self.gains[0]).clamp(max=self.LIMIT)

    def penalty(self):
        return sum(p.square().sum() for p in self.parameters())

    def train(self, mode=True):
        super().train(mode)
        self.heads.eval()
        return self

    @staticmethod
    def width(size):
        return 2 * size

    @property
    def device(self):
        return self.gains[0].device


def test_other_methods_run_on_every_member():
    assert_runs("vmap", Agent, randn(3, 4), method="get_value")
    ensemble = assert_runs("vmap", Agent, method="penalty").train()
    assert ensemble.trunk.training and not ensemble.heads["value"].training
    assert (ensemble.LIMIT, ensemble.width(2)) == (2, 4)
    assert ensemble.device == torch.device("cpu")


def test_reset_parameters_of_an_ensemble_draws_each_member():
    ensemble = make_parallel(nn.Linear(23, 256), 10)
    before = ensemble.weight.detach().clone()
    ensemble.reset_parameters()
    largest = ensemble.weight.flatten(1).amax(1)
    assert not (ensemble.weight == before).any() and len(set(largest.tolist())) == 10
    assert ((largest > 0.2) & (largest <= 0.2086)).all()


def tril(y):
    return y[:, :, None].tril(-1).expand(-1, -1, 4).tril(-1) + y.exp().diag_embed()


def squashed(y):
    bounds = D.AffineTransform(torch.arange(4.0), torch.tensor(2.0))
    return D.TransformedDistribution(D.Normal(y, 0.1), [D.TanhTransform(cache_size=1), bounds])


DISTRIBUTIONS = {
    "Normal": lambda y: D.Normal(y, y[0].exp()),
    "scalar Normal": lambda y: D.Normal(y.sum(), 1.0),
    "Independent": lambda y: D.Independent(D.Normal(y, 1.0), 1),
    "Categorical": lambda y: D.Categorical(logits=y),
    "OneHotCategorical": lambda y: D.OneHotCategoricalStraightThrough(y.softmax(1)),
    "Bernoulli": lambda y: D.Bernoulli(logits=y),
    "Binomial": lambda y: D.Binomial(5, logits=y),
    "Multinomial": lambda y: D.Multinomial(5, logits=y),
    "Poisson": lambda y: D.Poisson(y.exp()),
    "Beta": lambda y: D.Beta(y.exp() + 1, 2.0),
    "Dirichlet": lambda y: D.Dirichlet(y.exp() + 1),
    "Gamma": lambda y: D.Gamma(y.exp() + 1, 2.0),
    "Uniform": lambda y: D.Uniform(y, y + 1),
    "Laplace": lambda y: D.Laplace(y, 1.0),
    "StudentT": lambda y: D.StudentT(3.0, y),
    "LogNormal": lambda y: D.LogNormal(y, 1.0),
    "HalfNormal": lambda y: D.HalfNormal(y.exp()),
    "Gumbel": lambda y: D.Gumbel(y, 1.0),
    "Weibull": lambda y: D.Weibull(y.exp(), 2.0),
    "Kumaraswamy": lambda y: D.Kumaraswamy(y.exp() + 1, 2.0),
    "VonMises": lambda y: D.VonMises(y, 2.0),
    "RelaxedBernoulli": lambda y: D.RelaxedBernoulli(torch.tensor(2.0), logits=y),
    "RelaxedOneHotCategorical": lambda y: D.RelaxedOneHotCategorical(torch.tensor(2.0), logits=y),
    "MultivariateNormal": lambda y: D.MultivariateNormal(y, scale_tril=tril(y)),
    "one covariance": lambda y: D.MultivariateNormal(y, y[0].exp().diag()),
    "LowRank": lambda y: D.LowRankMultivariateNormal(y, y.T[:, :2], y[0].exp()),
    "Mixture": lambda y: D.MixtureSameFamily(D.Categorical(logits=y), D.Normal(y, 1.0)),
    "one set of weights": lambda y: D.MixtureSameFamily(D.Categorical(logits=y[0]), D.Normal(y, 1.0)),
    "squashed": squashed,
    "Independent squashed": lambda y: D.Independent(squashed(y), 1),
    "learned scale": lambda y: D.TransformedDistribution(D.Normal(y, 1.0), D.AffineTransform(0, y[0, 0].exp()).inv),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution_as_output(name):
    members = distinct(lambda: Custom(lambda m, x: DISTRIBUTIONS[name](m.fc(x))))
    ensemble, x = stack(members), randn(2, 4)
    got = ensemble(x)
    sample = got.sample()
    log_prob = got.log_prob(sample)
    log_prob.sum().backward()
    for i, plain in enumerate(members):
        wanted = plain(x[:, i])
        axis = min(1, len(wanted.batch_shape))
        assert type(got) is type(wanted) and got.event_shape == wanted.event_shape
        assert got.batch_shape == (*wanted.batch_shape[:axis], N, *wanted.batch_shape[axis:])
        own = wanted.log_prob(sample.select(axis, i))
        own.sum().backward()
        torch.testing.assert_close((log_prob.select(axis, i), ensemble.fc.bias.grad[i]), (own, plain.fc.bias.grad))


def test_distribution_as_input():
    members, mean = distinct(lambda: Custom(lambda m, prior: m.fc(prior.mean))), randn(2, 4)
    wanted = [plain(D.Normal(mean[:, i], 1.0)) for i, plain in enumerate(members)]
    torch.testing.assert_close(stack(members)(D.Normal(mean, 1.0)), torch.stack(wanted, 1))


@pytest.mark.parametrize(
    "noise",
    [
        lambda m, x: torch.randn_like(x),
        lambda m, x: torch.randn(x.shape, generator=m.generator),
        lambda m, x: torch.randn(x.shape, generator=m.generator) * x.max().item(),
        lambda m, x: D.Normal(x, 1.0).rsample(),
        lambda m, x: D.Normal(x, 1.0, validate_args=False).sample(),
        lambda m, x: x * random.random(),
        lambda m, x: x * np.random.rand(312)[0],
        lambda m, x: x * m.sources[0].random(),
        lambda m, x: x * m.sources[1].random(),
    ],
)
def test_members_draw_their_own_noise(noise):
    module = Custom(noise, generator=torch.Generator(), sources=[np.random.default_rng(0), random.Random(0)])
    y = make_parallel(module, 2)(make_parallel_input(torch.ones(3, 4), 2))
    assert (y[:, 0] != y[:, 1]).all()


def test_actor_that_samples_stays_batched():
    def forward(m, x):
        policy = D.Normal(m.fc(x), 1e-3)
        action = policy.rsample()
        return action, policy.log_prob(action)

    ensemble, x = stack(distinct(lambda: Custom(forward))), randn(500, 4)
    action, log_prob = ensemble(x)
    noise = (action - ensemble.fc(x)) / 1e-3
    torch.testing.assert_close(noise.transpose(0, 1).flatten(1).cov(), torch.eye(N).double(), rtol=0, atol=0.15)
    torch.testing.assert_close(log_prob, D.Normal(ensemble.fc(x), 1e-3).log_prob(action))
    assert path_of(ensemble) == "vmap"


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def hooked(register, hook):
    layer = nn.Linear(4, 4)
    getattr(layer, register)(hook)
    return layer


ALTERED = {
    "forward hook": lambda: hooked("register_forward_hook", lambda m, args, y: y - y.mean(1, True) + m.bias),
    "pre-hook": lambda: hooked("register_forward_pre_hook", lambda m, args: args[0].flip(1)),
    "backward hook": lambda: hooked("register_full_backward_hook", lambda m, g, _: (g[0] / g[0].norm(),)),
    "parametrisation": lambda: parametrize.register_parametrization(nn.Linear(4, 4), "weight", Symmetric()),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ALTERED)
def test_altered_stock_module(name):
    build, x = ALTERED[name], randn(3, 4)
    path = "loop" if "hook" in name else "vmap"
    assert_runs(path, build, x)
    assert_runs(path, lambda: Custom(lambda m, x: m.part(x), part=build()), x)
    members = distinct(lambda: nn.Sequential(nn.Linear(4, 4), build(), nn.ReLU()))
    assert_same_call(stack(members), members, x)
    ensemble = make_parallel(build().double(), N)
    assert_same_call(ensemble, [member(ensemble, i) for i in range(N)], x)
    y = ensemble(torch.eye(4, dtype=torch.float64)[:, None].expand(4, N, 4)).diff(dim=0)
    assert not torch.allclose(y[:, 0], y[:, 1])


def test_cached_parametrisations_do_not_mix_members():
    ensemble, x = stack(distinct(ALTERED["parametrisation"])), randn(3, 4)
    with parametrize.cached():
        cached = ensemble(x)
    torch.testing.assert_close(cached, ensemble(x), **TOLERANCE)
