"""Bootstrapped DQN with randomised priors (Osband et al., 2016 and 2018).

Each head is a Q-network plus a frozen random one, and learns from its own share of the transitions. One head,
chosen at random, acts greedily for a whole episode. That is all the exploration: there is no epsilon.

    scripts/example bootstrapped_dqn
    scripts/example bootstrapped_dqn --gin_param=WithPrior.scale=10

The settings are in bootstrapped_dqn.gin.
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path

import gin
import gymnasium as gym
import torch
import torch.nn.functional as F
from absl import app, flags
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

import alf_lite
from alf_lite.errors import check_int
from alf_lite.networks import EncodingNetwork, WithPrior
from alf_lite.specs import from_gym_space


@gin.configurable("bootstrapped_dqn")
@dataclass
class Settings:
    env_id: str
    seed: int
    steps: int
    heads: int
    mask_probability: float
    steps_per_update: int
    batch_size: int
    lr: float
    gamma: float
    tau: float
    evaluations: int
    evaluation_episodes: int

    def __post_init__(self) -> None:
        check_int("seed", self.seed, minimum=0, maximum=2**32)
        check_int("steps", self.steps, maximum=10_000_000)  # the replay buffer holds them all
        for name in ("heads", "steps_per_update", "batch_size", "evaluations", "evaluation_episodes"):
            check_int(name, getattr(self, name))
        for name in ("mask_probability", "lr", "gamma", "tau"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 < value <= 1:
                raise ValueError(f"{name} must be a number in (0, 1], got {value!r}")


class Agent:
    def __init__(self, cfg: Settings, env: gym.Env) -> None:
        observations, actions = env.observation_space, env.action_space
        if not (isinstance(observations, gym.spaces.Box) and isinstance(actions, gym.spaces.Discrete)):
            raise ValueError(
                f"DQN needs continuous observations and discrete actions, which {cfg.env_id} does not have"
            )
        self.cfg = cfg
        # Not a QNetwork: its output weights start near zero, which would leave the prior flat.
        head = WithPrior(EncodingNetwork(from_gym_space(observations), last_layer_size=actions.n))
        self.heads = head.make_parallel(cfg.heads)  # each head gets a new prior, too
        self.targets = copy.deepcopy(self.heads)
        self.optimizer = torch.optim.Adam(self.heads.network.parameters(), cfg.lr, fused=True)

    @torch.no_grad()
    def act(self, obs: Tensor, head: int) -> int:
        q, _ = alf_lite.call_members(self.heads, [head], obs[None])  # [1, 1, actions]: the others do not run
        return int(q.argmax())

    def update(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor, mask: Tensor
    ) -> None:
        with torch.no_grad():  # double Q-learning, each head with its own target
            next_action = self.heads(next_obs)[0].argmax(2, keepdim=True)
            next_value = self.targets(next_obs)[0].gather(2, next_action).squeeze(2)  # [B, n]
            target = reward[:, None] + self.cfg.gamma * (1 - terminated[:, None]) * next_value
        q, _ = self.heads(obs)  # [B, n, actions]
        taken = q[torch.arange(len(q)), :, action.long()]  # [B, n]
        loss = (mask * F.mse_loss(taken, target, reduction="none")).mean(0).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        alf_lite.polyak_update(self.targets.network, self.heads.network, self.cfg.tau)


@torch.no_grad()
def evaluate(cfg: Settings, agent: Agent) -> float:
    """The mean return when the heads vote on each action."""
    envs = gym.make_vec(cfg.env_id, cfg.evaluation_episodes, vectorization_mode="sync")
    obs, _ = envs.reset(seed=1_000_000)
    returns, running = torch.zeros(envs.num_envs), torch.ones(envs.num_envs, dtype=torch.bool)
    while running.any():
        q, _ = agent.heads(torch.tensor(obs).float())
        obs, reward, terminated, truncated, _ = envs.step(q.argmax(2).mode(1).values.numpy())
        returns += torch.tensor(reward) * running
        running &= ~torch.tensor(terminated | truncated)
    envs.close()
    return returns.mean().item()


def train(cfg: Settings, env: gym.Env, agent: Agent) -> tuple[dict[int, float], dict[int, float]]:
    """Returns the returns of the training episodes and of the evaluations, by step."""
    obs, _ = env.reset(seed=cfg.seed)
    # Observation, action, reward, next observation, terminated, and which heads learn from the transition.
    replay = [torch.zeros(cfg.steps, *shape) for shape in (obs.shape, (), (), obs.shape, (), (cfg.heads,))]
    episodes, curve = {}, {0: evaluate(cfg, agent)}
    head, episode_return = 0, 0.0
    for step in (progress := trange(1, cfg.steps + 1, desc=cfg.env_id)):
        action = agent.act(torch.tensor(obs).float(), head)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        mask = torch.rand(cfg.heads) < cfg.mask_probability
        # A time limit ends the episode, but the state it ends in keeps its value: only `terminated` is stored.
        for column, value in zip(replay, (obs, action, reward, next_obs, terminated, mask), strict=True):
            column[step - 1] = torch.as_tensor(value)
        obs, episode_return = next_obs, episode_return + float(reward)
        if terminated or truncated:
            episodes[step] = episode_return
            obs, _ = env.reset()
            head, episode_return = int(torch.randint(cfg.heads, ())), 0.0

        if step >= cfg.batch_size and step % cfg.steps_per_update == 0:
            rows = torch.randint(step, (cfg.batch_size,))
            agent.update(*(column[rows] for column in replay))

        if step * cfg.evaluations % cfg.steps < cfg.evaluations:  # evenly spaced, and at the last step
            curve[step] = evaluate(cfg, agent)
            progress.set_postfix_str(f"return {curve[step]:.0f}")
    return episodes, curve


def plot(cfg: Settings, episodes: dict[int, float], curve: dict[int, float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(list(episodes), list(episodes.values()), s=8, color="C1", label="training episode (one head)")
    axes.plot(list(curve), list(curve.values()), marker="o", label="evaluation (the heads vote)")
    axes.set(title=f"Bootstrapped DQN with priors on {cfg.env_id}", xlabel="environment steps", ylabel="return")
    axes.legend()
    figure.savefig(path)


def main(files: list[str], bindings: list[str]) -> None:
    try:
        alf_lite.load_config([Path(__file__).with_suffix(".gin"), *files], bindings)
        cfg = Settings()  # type: ignore[call-arg]  # gin gives the arguments
        torch.manual_seed(cfg.seed)
        env = gym.make(str(cfg.env_id))
        agent = Agent(cfg, env)
        alf_lite.config.refuse_unused_bindings()
    except (ValueError, TypeError, MemoryError, ImportError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    episodes, curve = train(cfg, env, agent)
    print(f"Mean evaluation return: {curve[cfg.steps]:.1f} over {cfg.evaluation_episodes} episodes")
    plot(cfg, episodes, curve, path := Path("bootstrapped_dqn.png").resolve())
    print(f"Saved {path}")


if __name__ == "__main__":
    flags.DEFINE_multi_string("gin_file", [], "A gin file to read after bootstrapped_dqn.gin.")
    flags.DEFINE_multi_string("gin_param", [], "A binding, such as bootstrapped_dqn.seed=2.")
    app.run(lambda argv: main(flags.FLAGS.gin_file, [*flags.FLAGS.gin_param, *argv[1:]]))
