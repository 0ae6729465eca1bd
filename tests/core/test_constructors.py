"""Ensembles that are built by a constructor, and that remember it."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from torch import nn

from alf_lite import TensorSpec, layers, make_parallel, member, networks, reset_members, select, stack


class Agent(nn.Module):
    """No reset could do what this constructor does."""

    def __init__(self, gain=3.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.body[0].weight.data = gain * torch.linalg.qr(torch.randn(4, 4))[0]
        self.token = nn.Parameter(torch.randn(4))
        self.register_buffer("order", torch.randperm(4))
        self.shift = torch.rand(()).item()
        self.optimizer = torch.optim.SGD(self.parameters(), self.shift)

    def forward(self, x):
        return self.body(x + self.token)[:, self.order]


def build(gain=3.0):
    return Agent(gain)


def passing_on(*args, **kwargs):
    return Agent(*args, **kwargs)


def assert_is(plain, wanted):
    torch.testing.assert_close(plain.state_dict(), wanted.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert type(plain) is Agent and plain.shift == wanted.shift == plain.optimizer.param_groups[0]["lr"]
    assert all(a is b for a, b in zip(plain.optimizer.param_groups[0]["params"], plain.parameters(), strict=True))


def after_seed(seed, function):
    torch.manual_seed(seed)
    return function()


@pytest.mark.parametrize("constructor", [Agent, build, lambda: Agent(3), functools.partial(Agent, 3), passing_on])
def test_each_member_is_one_call_of_the_constructor(constructor):
    ensemble = after_seed(1, lambda: make_parallel(constructor, 3))
    for i, wanted in enumerate(after_seed(1, lambda: [Agent() for _ in range(3)])):
        assert_is(member(ensemble, i), wanted)


def test_seeds():
    state = torch.get_rng_state()
    ensemble = make_parallel(Agent, 3, seeds=torch.tensor([7, 0, 7]))
    assert torch.equal(state, torch.get_rng_state())
    for i, seed in enumerate([7, 0, 7]):
        assert_is(member(ensemble, i), after_seed(seed, Agent))


@pytest.mark.parametrize(
    ("module", "seeds", "message"),
    [
        (Agent, [1], "1 values for 2 members"),
        (Agent, 5, "seeds must be a list"),
        (Agent, [1, 2.5], "each seed must be an integer"),
        (nn.Linear(1, 1), [1, 2], "seeds needs a constructor"),
        (torch.relu, [1, 2], "seeds needs a constructor"),
    ],
)
def test_bad_seeds(module, seeds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_parallel(module, 2, seeds=seeds)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("change", [lambda e: e, copy.deepcopy, pickled, lambda e: select(e, [2, 2]), nn.Module.double])
def test_a_reset_calls_the_constructor(change):
    ensemble = change(make_parallel(functools.partial(Agent, 2), 3))
    other = member(ensemble, 0)
    after_seed(5, lambda: reset_members(ensemble, [1]))
    assert_is(member(ensemble, 1), after_seed(5, lambda: Agent(2)))
    assert_is(member(ensemble, 0), other)


def test_a_part_and_an_enclosing_ensemble_are_reset_by_the_constructor_too():
    ensemble = make_parallel(Agent, 2)
    token, wanted = ensemble.token.detach().clone(), after_seed(5, Agent)
    after_seed(5, lambda: reset_members(ensemble.body, [0]))
    assert torch.equal(ensemble.body[0].weight[0], wanted.body[0].weight) and torch.equal(ensemble.token, token)
    for nested in (make_parallel(make_parallel(Agent, 2), 2), make_parallel(lambda: make_parallel(Agent, 2), 2)):
        after_seed(5, lambda nested=nested: reset_members(nested, [1]))
        assert_is(member(member(nested, 1), 0), wanted)


def test_a_part_that_was_swapped_in_keeps_its_own_constructor():
    ensemble = make_parallel(Agent, 2)
    ensemble.body[0] = make_parallel(layers.FC(4, 4, kernel_initializer=nn.init.ones_), 2)
    reset_members(ensemble)
    assert ensemble.body[0].weight.eq(1).all()


def test_init_runs_after_the_constructor():
    ensemble = make_parallel(Agent, 3, lambda agent: agent.token.fill_(1))
    reset_members(ensemble, [0])
    reset_members(ensemble, [1], init=lambda agent: agent.token.fill_(2))
    assert ensemble.token[:, 0].tolist() == [1, 2, 1]


def test_copy_and_with_prior_use_the_constructor():
    def gain(weight):
        return torch.linalg.svdvals(weight).flatten().tolist()

    nets = make_parallel(lambda: networks.NetworkWrapper(Agent(), TensorSpec((4,))), 2)
    for twin in (nets.copy(), networks.WithPrior(nets).prior):
        assert gain(twin.module.body[0].weight) == pytest.approx([3] * 8, rel=1e-4)
        assert not torch.equal(twin.module.token, nets.module.token)
    both = networks.WithPrior(Agent)
    assert gain(both.prior.body[0].weight) == pytest.approx([3] * 4, rel=1e-4)
    assert not torch.equal(both.prior.token, both.network.token) and not both.prior.token.requires_grad


def test_a_constructor_that_is_lost_in_a_pickle_stops_only_resets(monkeypatch):
    saved = [pickle.dumps(make_parallel(constructor, 2)) for constructor in (lambda: Agent(), build)]
    monkeypatch.delattr(sys.modules[__name__], "build")
    for data, reason in zip(saved, ("could not be pickled", "could not be unpickled"), strict=True):
        ensemble = pickled(pickle.loads(data))
        assert ensemble.token.shape == (2, 4)
        with pytest.raises(ValueError, match=f"{reason}.*functools.partial.*set_member"):
            reset_members(ensemble, [0])


class Trainer:
    def __init__(self):
        self.agents = make_parallel(self.build, 2)

    def build(self):
        return nn.Linear(64, 64)


def test_a_constructor_that_refers_to_its_ensemble_is_left_out_of_the_pickle():
    data = pickle.dumps(Trainer())
    assert len(data) < 1.5 * 2 * 64 * 64 * 4
    with pytest.raises(ValueError, match="it refers to the ensemble"):
        reset_members(pickle.loads(data).agents)


def test_a_constructor_that_has_come_to_build_something_else():
    sizes = [2]
    ensemble = make_parallel(lambda: nn.Linear(2, sizes[0]), 2)
    sizes[0] = 1
    with pytest.raises(ValueError, match=r"constructor now builds a Linear with .*\[1, 2\]"):
        reset_members(ensemble)
    with pytest.raises(ValueError, match=r"constructor built modules 0 and 1.*weight of Linear"):
        make_parallel(lambda sizes=iter([1, 2]): nn.Linear(2, next(sizes)), 2)  # noqa: B008


def test_members_cannot_share_weights():
    trunk, statistics, activation = nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), nn.ReLU()
    for constructor, path in (
        (lambda: trunk, "Linear.weight"),
        (lambda: nn.Sequential(nn.Linear(2, 2), trunk), "Sequential.1.weight"),
        (lambda: nn.Sequential(statistics), "Sequential.0"),
    ):
        with pytest.raises(ValueError, match=f"two members the same {path}, .*deepcopy"):
            make_parallel(constructor, 2)
    with pytest.raises(ValueError, match="two members the same"):
        reset_members(make_parallel(lambda: trunk, 1))
    ensemble = make_parallel(lambda: nn.Sequential(copy.deepcopy(trunk), activation), 2)
    assert torch.equal(ensemble[0].weight[1], trunk.weight)


@pytest.mark.parametrize(
    "function",
    [
        torch.abs,
        lambda x: x.abs(),
        lambda *xs: xs[0].abs(),
        lambda *xs: sum(x.abs() for x in xs),
        lambda x=0: abs(x),
        torch.no_grad()(lambda x: x.abs()),
        functools.partial(lambda k, x: k * x.abs(), 1),
    ],
)
def test_a_function_of_an_input_is_not_a_constructor(function):
    assert make_parallel(function, 2)(-torch.ones(1, 2, 1)).flatten().tolist() == [1, 1]


def test_what_is_wrong_with_a_constructor_is_raised():
    with pytest.raises(TypeError, match=r"must return an nn\.Module, but this one returned the class Agent"):
        make_parallel(lambda: Agent, 2)
    with pytest.raises(TypeError, match="in_features"):
        make_parallel(nn.Linear, 2)
    with pytest.raises(ZeroDivisionError):
        make_parallel(lambda size=0: 1 / size, 2)
    with pytest.raises(TypeError, match="got a constructor; call it"):
        stack([lambda: Agent()])
