"""PPO (Schulman et al., 2017) on many seeds at once.

``Agent`` is an ordinary module for one seed, in the style of CleanRL. ``make_parallel`` builds it once for each
seed, and from then on every tensor has the seeds on the axis after the batch. Each seed has its own weights,
environments, normaliser, minibatches and gradient clipping, so none affects another.

    scripts/example ppo_seeds
    scripts/example ppo_seeds --gin_param=ppo_seeds.seeds=64

The settings are in ppo_seeds.gin.
"""

import math
import sys
from collections import deque
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import gin
import gymnasium as gym
import numpy as np
import torch
from absl import app, flags
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import trange

import alf_lite
from alf_lite.errors import check_int

RECENT = 10  # a seed's return is the mean of this many episodes


@gin.configurable("ppo_seeds")
@dataclass
class Settings:
    env_id: str
    first_seed: int
    seeds: int
    steps: int
    environments: int
    rollout_steps: int
    epochs: int
    minibatches: int
    lr: float
    reward_scale: float
    gamma: float
    gae_lambda: float
    clip: float
    value_weight: float
    entropy_weight: float
    max_grad_norm: float

    def __post_init__(self) -> None:
        check_int("first_seed", self.first_seed, minimum=0, maximum=2**32)
        for name in ("seeds", "environments", "epochs"):
            check_int(name, getattr(self, name))
        batch = self.environments * check_int("rollout_steps", self.rollout_steps, minimum=2)
        check_int("steps", self.steps, minimum=batch)
        check_int("minibatches", self.minibatches, maximum=batch // 2)
        for name in (field.name for field in fields(self) if field.type is float):
            top = 1 if name in ("gamma", "gae_lambda") else 1000
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value <= top:
                raise ValueError(f"{name} must be a number from 0 to {top}, got {value!r}")


class Normaliser(nn.Module):
    """Scales observations by their running mean and variance."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.tensor(1e-4))

    def update(self, obs: Tensor) -> None:
        var, mean = torch.var_mean(obs, 0, correction=0)
        self.count = self.count + len(obs)
        share, delta = len(obs) / self.count, mean - self.mean
        self.mean = self.mean + share * delta
        self.var = torch.lerp(self.var + share * delta.square(), var, share)

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


def layer(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear


class Agent(nn.Module):
    """One seed's networks. Nothing in here knows about the others."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        observations, actions = envs.single_observation_space, envs.single_action_space
        if not (isinstance(observations, gym.spaces.Box) and isinstance(actions, gym.spaces.Discrete)):
            raise ValueError("this agent needs continuous observations and discrete actions")
        size = math.prod(observations.shape)
        self.normaliser = Normaliser(size)
        self.critic = nn.Sequential(layer(size, 64), nn.Tanh(), layer(64, 64), nn.Tanh(), layer(64, 1, 1.0))
        self.actor = nn.Sequential(layer(size, 64), nn.Tanh(), layer(64, 64), nn.Tanh(), layer(64, actions.n, 0.01))

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised observation, an action, its log-probability and the value."""
        self.normaliser.update(obs)
        x = self.normaliser(obs)
        policy = Categorical(logits=self.actor(x))
        action = policy.sample()
        return x, action, policy.log_prob(action), self.critic(x).squeeze(1)

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(self.normaliser(obs)).squeeze(1)

    def evaluate(self, x: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action's log-probability, the entropy and the value, for a normalised observation."""
        policy = Categorical(logits=self.actor(x))
        return policy.log_prob(action), policy.entropy(), self.critic(x).squeeze(1)


class Environments:
    """A vector environment whose tensors are ``[environments, seeds, ...]``, with each seed's recent returns."""

    def __init__(self, envs: gym.vector.VectorEnv, shape: tuple[int, ...], seed: int) -> None:
        self.envs, self.shape = envs, shape
        self.obs = torch.tensor(envs.reset(seed=seed)[0], dtype=torch.float32).view(*shape, -1)
        self.done, self.totals = np.zeros(envs.num_envs, bool), np.zeros(envs.num_envs)
        self.recent = [deque(maxlen=RECENT) for _ in range(envs.num_envs // shape[0])]

    def step(self, action: Tensor) -> Tensor:
        """The reward, whether the episode terminated, whether it ended at all, and whether this step counts."""
        counts = ~self.done  # the step after an episode's last only resets the environment
        obs, reward, terminated, truncated, _ = self.envs.step(action.flatten().numpy())
        self.obs, self.done = torch.tensor(obs, dtype=torch.float32).view(*self.shape, -1), terminated | truncated
        self.totals += reward
        for k in self.done.nonzero()[0]:
            self.recent[k % len(self.recent)].append(self.totals[k])
        self.totals[self.done] = 0
        return torch.from_numpy(np.array([reward, terminated, self.done, counts], np.float32)).view(4, *self.shape)

    def returns(self) -> list[float]:
        return [fmean(own or [math.nan]) for own in self.recent]


class Batch(NamedTuple):
    """Transitions, each ``[B, seeds, ...]``."""

    x: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor
    counts: Tensor


@torch.no_grad()
def collect(cfg: Settings, agents: Agent, envs: Environments) -> Batch:
    steps = []
    for _ in range(cfg.rollout_steps):
        x, action, log_prob, value = agents.act(envs.obs)
        steps.append((x, action, log_prob, value, envs.step(action)))
    x, action, log_prob, value, outcomes = map(torch.stack, zip(*steps, strict=True))
    reward, terminated, done, counts = outcomes.unbind(1)
    next_value = torch.cat([value[1:], agents.get_value(envs.obs)[None]])
    # A time limit is not a terminal state.
    advantage = cfg.reward_scale * reward + cfg.gamma * (1 - terminated) * next_value - value
    carried = cfg.gamma * cfg.gae_lambda * (1 - done)
    for t in reversed(range(cfg.rollout_steps - 1)):
        advantage[t] += carried[t] * advantage[t + 1]
    return Batch(*(each.flatten(0, 1) for each in (x, action, log_prob, advantage, advantage + value, counts)))


def losses(cfg: Settings, agents: Agent, batch: Batch) -> Tensor:
    """Each seed's loss. Every mean is over axis 0 alone, which keeps the seeds apart."""
    log_prob, entropy, value = agents.evaluate(batch.x, batch.action)
    weight = batch.counts / batch.counts.sum(0).clamp(min=1)
    advantage = batch.advantage - (weight * batch.advantage).sum(0)
    advantage = advantage / ((weight * advantage.square()).sum(0).sqrt() + 1e-8)
    ratio = (log_prob - batch.log_prob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - cfg.clip, 1 + cfg.clip) * advantage)
    error = 0.5 * (value - batch.target).square()
    return (weight * (cfg.value_weight * error - gain - cfg.entropy_weight * entropy)).sum(0)


def update(cfg: Settings, agents: Agent, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    seeds = torch.arange(cfg.seeds)
    for _ in range(cfg.epochs):
        order = torch.stack([torch.randperm(len(batch.x)) for _ in seeds], 1)  # each seed shuffles its own data
        shuffled = [each[order, seeds].tensor_split(cfg.minibatches) for each in batch]
        for minibatch in zip(*shuffled, strict=True):
            optimizer.zero_grad()
            losses(cfg, agents, Batch(*minibatch)).sum().backward()  # a sum gives each its own gradient
            alf_lite.clip_grad_norm_(agents, cfg.max_grad_norm)  # each by its own norm, unlike torch's
            optimizer.step()


def build(cfg: Settings) -> tuple[Agent, Environments]:
    envs = gym.make_vec(cfg.env_id, cfg.environments * cfg.seeds)
    seeds = range(cfg.first_seed, cfg.first_seed + cfg.seeds)
    agents = alf_lite.make_parallel(lambda: Agent(envs), cfg.seeds, seeds=seeds)
    return agents, Environments(envs, (cfg.environments, cfg.seeds), cfg.first_seed)


def train(cfg: Settings, agents: Agent, envs: Environments) -> Tensor:
    """Returns each seed's return after each iteration, ``[iterations, seeds]``."""
    torch.manual_seed(cfg.first_seed)  # for the actions and the minibatches
    iterations, curves = cfg.steps // (cfg.environments * cfg.rollout_steps), []
    optimizer = alf_lite.optim.Adam(agents.parameters(), cfg.lr, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, iterations)
    for _ in (progress := trange(iterations, desc=f"{cfg.seeds} seeds")):
        update(cfg, agents, optimizer, collect(cfg, agents, envs))
        scheduler.step()
        curves.append(envs.returns())
        progress.set_postfix_str(f"median return {median(curves[-1]):.0f}", refresh=False)
    return torch.tensor(curves)


def plot(cfg: Settings, curves: Tensor, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, steps = figure.subplots(), torch.arange(1, len(curves) + 1) * cfg.environments * cfg.rollout_steps
    axes.plot(steps, curves, color="C0", alpha=0.35, linewidth=1)[0].set_label("each seed")
    axes.plot(steps, curves.nanmedian(1).values, color="black", linewidth=2, label="median")
    axes.set(title=f"PPO on {cfg.env_id}, {cfg.seeds} seeds", xlabel="steps of each seed")
    axes.set(ylabel=f"mean return of the last {RECENT} episodes")
    axes.legend(loc="lower right")
    figure.savefig(path)


def main(files: list[str], bindings: list[str]) -> None:
    try:
        alf_lite.load_config([Path(__file__).with_suffix(".gin"), *files], bindings)
        cfg = Settings()  # type: ignore[call-arg]  # gin gives the arguments
        agents, envs = build(cfg)
        alf_lite.config.refuse_unused_bindings()
    except (ValueError, TypeError, ImportError, MemoryError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    curves = train(cfg, agents, envs)
    print("Last return of each seed:", *(f"{value:.0f}" for value in curves[-1]))
    print(f"Median return: {curves[-1].nanmedian():.0f}")
    plot(cfg, curves, path := Path("ppo_seeds.png").resolve())
    print(f"Saved {path}")


if __name__ == "__main__":
    flags.DEFINE_multi_string("gin_file", [], "A gin file to read after ppo_seeds.gin.")
    flags.DEFINE_multi_string("gin_param", [], "A binding, such as ppo_seeds.first_seed=17.")
    app.run(lambda argv: main(flags.FLAGS.gin_file, [*flags.FLAGS.gin_param, *argv[1:]]))
