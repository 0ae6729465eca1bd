"""The seeds of ``examples/ppo_seeds.py`` as one ensemble, beside as many plain agents that run one after another."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import gin
import gymnasium as gym
import torch

import alf_lite
from benchmarks import timing
from examples import ppo_seeds
from examples.ppo_seeds import Batch, Environments, Settings

HEADER = ["PPO on CartPole", "alf_lite, ms", "Plain agents in turn, ms", "Speed-up"]


def measure(device: torch.device, rounds: int) -> Iterator[list[str]]:
    """Rows for one iteration of the example, which runs on the CPU whatever ``device`` is."""
    alf_lite.load_config([Path(ppo_seeds.__file__).with_suffix(".gin")])
    cfg = Settings()  # type: ignore[call-arg]  # gin gives the arguments
    gin.clear_config()
    cfg = dataclasses.replace(cfg, lr=1e-6)  # so that all the rounds see episodes of the same length
    agents, envs = ppo_seeds.build(cfg)
    ours = _parts(cfg, agents, envs, alf_lite.optim.Adam(agents.parameters(), cfg.lr), ppo_seeds.update)
    plain = []
    for i in range(cfg.seeds):
        agent = alf_lite.member(agents, i)
        own = Environments(gym.make_vec(cfg.env_id, cfg.environments), (cfg.environments,), i)
        plain.append(_parts(cfg, agent, own, torch.optim.Adam(agent.parameters(), cfg.lr, fused=True), _plain_update))
    found = {}
    for name, call in ours.items():
        calls = {"ours": call, "plain": lambda name=name: [parts[name]() for parts in plain]}
        seconds = timing.race(calls, torch.device("cpu"), rounds)
        found[name] = seconds["ours"], seconds["plain"]
    acting, updating, _ = found.values()
    found["acting and updating"] = acting[0] + updating[0], acting[1] + updating[1]
    for name, (mine, theirs) in found.items():
        yield [f"{cfg.seeds} seeds, {name}", f"{1e3 * mine:.0f}", f"{1e3 * theirs:.0f}", f"{theirs / mine:.1f}"]


def _parts(
    cfg: Settings, agent: ppo_seeds.Agent, envs: Environments, optimizer: torch.optim.Optimizer, update: Callable
) -> dict[str, Callable[[], object]]:
    batch = ppo_seeds.collect(cfg, agent, envs)

    @torch.no_grad()
    def act() -> None:
        for _ in range(cfg.rollout_steps):
            agent.act(envs.obs)

    return {
        "acting": act,
        "updating": lambda: update(cfg, agent, optimizer, batch),
        "all, environments included": lambda: update(cfg, agent, optimizer, ppo_seeds.collect(cfg, agent, envs)),
    }


def _plain_update(cfg: Settings, agent: ppo_seeds.Agent, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    weights = list(agent.parameters())
    for _ in range(cfg.epochs):
        order = torch.randperm(len(batch.x))
        for minibatch in zip(*[each[order].tensor_split(cfg.minibatches) for each in batch], strict=True):
            optimizer.zero_grad()
            ppo_seeds.losses(cfg, agent, Batch(*minibatch)).backward()
            torch.nn.utils.clip_grad_norm_(weights, cfg.max_grad_norm, foreach=True)
            optimizer.step()
