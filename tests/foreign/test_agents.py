"""Modules written as agents often are: with a target network, a normaliser, noise and an optimiser inside."""

import copy
import pickle

import pytest
import torch
from torch import nn

from alf_lite import BoundedTensorSpec, TensorSpec, make_parallel, member, networks, reset_members, stack

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


class Agent(nn.Module):
    def __init__(self, build=lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))):
        super().__init__()
        self.q, self.other = build(), build()
        self.target = copy.deepcopy(self.q)
        self.register_buffer("mean", torch.zeros(4))
        self._gain = 1.0

    def forward(self, x):
        return self._gain * self.q(x - self.mean)

    @property
    def gain(self):
        return self._gain

    @gain.setter
    def gain(self, value):
        self._gain = value

    def unfreeze(self):
        self.q.requires_grad_(True)

    def learn(self, x):
        self(x).sum().backward()
        self.optimizer.step()


def weights(module):
    return torch.cat([p.flatten(1) for p in module.parameters()], 1)


@pytest.mark.parametrize("build", [Agent, lambda: Agent(lambda: make_parallel(nn.Linear(4, 1), 2))])
@pytest.mark.parametrize("how", [make_parallel, lambda agent, n: stack([agent] * n)])
def test_a_copied_part_starts_as_a_copy_in_every_member(build, how):
    ensemble = how(build(), 3)
    assert torch.equal(weights(ensemble.q), weights(ensemble.target))
    ensemble, before = pickle.loads(pickle.dumps(ensemble)), weights(ensemble.q)
    reset_members(ensemble)
    assert torch.equal(weights(ensemble.q), weights(ensemble.target))
    for other in (before, weights(ensemble.other), weights(ensemble.q).roll(1, 0)):
        assert (weights(ensemble.q) != other).all()


def test_a_copied_part_can_be_reset_alone():
    ensemble = make_parallel(Agent(), 3)
    reset_members(ensemble.target)
    assert (weights(ensemble.q) != weights(ensemble.target)).all()


def test_a_tensor_without_the_member_axis_is_not_dealt_out():
    ensemble = make_parallel(Agent(), 3)
    for name, value in (("mean", torch.arange(4.0)), ("new", nn.Parameter(torch.zeros(4)))):
        with pytest.raises(ValueError, match=rf"must be \[3, ...\], but '{name}' is \[4\]"):
            setattr(ensemble, name, value)
    ensemble.mean = torch.ones(3, 4)
    ensemble.mean.data = torch.arange(4.0)
    with pytest.raises(ValueError, match=r"must be \[3, ...\], but 'mean' is \[4\]"):
        ensemble(torch.ones(5, 3, 4))


class Quiet(Agent):
    def train(self, mode=True):
        self._gain = 2.0 if mode else 0.5
        self.other.requires_grad_(mode)
        return super().train(mode)


class Merging(Agent):
    def train(self, mode=True):
        if mode != self.training:
            self.mean.add_(self.q[0].weight.detach()[0], alpha=-1 if mode else 1)
        return super().train(mode)


class OwnEval(Agent):
    def eval(self):
        self._gain = 0.5
        return super().eval()


@pytest.mark.parametrize("kind", [Quiet, Merging, OwnEval])
def test_all_that_a_members_own_train_and_eval_do_is_kept(kind):
    members, x = [kind() for _ in range(3)], torch.randn(5, 3, 4)
    ensemble, nested = stack(members), stack([stack(members)] * 2)
    for switch in ("eval", "train", "eval"):
        for module in (ensemble, nested, *members):
            getattr(module, switch)()
        wanted = torch.stack([plain(x[:, i]) for i, plain in enumerate(members)], 1)
        for got in (ensemble, member(nested, 1)):
            torch.testing.assert_close(got(x), wanted)
            assert [p.requires_grad for p in got.parameters()] == [p.requires_grad for p in members[0].parameters()]
            assert all(node.training == (switch == "train") for node in got.modules())


def test_setting_a_property_is_not_ignored():
    with pytest.raises(AttributeError, match="'gain' is a property of each member"):
        make_parallel(Agent(), 3).gain = 0.0


def test_unfreezing_in_a_method_is_not_ignored():
    ensemble = make_parallel(Agent, 3).requires_grad_(False)
    ensemble.unfreeze()
    assert [name for name, p in ensemble.named_parameters() if p.requires_grad] == [
        f"q.{name}" for name, _ in ensemble.q.named_parameters()
    ]


def test_an_optimiser_inside_steps_only_from_outside():
    agent, x = Agent(), torch.ones(5, 3, 4)
    agent.optimizer = torch.optim.SGD(agent.parameters(), lr=0.1)
    ensemble = make_parallel(agent, 3)
    for _ in range(2):
        with pytest.raises(ValueError, match="cannot step an optimiser during a call"):
            ensemble.learn(x)
    before = ensemble.q[2].bias.detach().clone()
    ensemble.zero_grad()
    ensemble(x).sum().backward()
    ensemble.optimizer.step()
    torch.testing.assert_close(ensemble.q[2].bias, before - 0.5)


def test_a_squashed_action_that_was_changed_in_place_has_its_own_log_probability():
    actor = networks.ActorDistributionNetwork(TensorSpec((3,)), BoundedTensorSpec((2,)), scale_distribution=True)
    policy, _ = actor(torch.ones(8, 3))
    action = policy.sample().mul_(0.5)
    torch.testing.assert_close(policy.log_prob(action), policy.log_prob(action.clone()))
