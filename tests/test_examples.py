"""Each example learns at a small size when run as a script, and refuses a bad binding with one message."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from matplotlib.image import imread
from torch import nn

import alf_lite
from benchmarks import seeds
from examples import bootstrapped_dqn, dynamics, population, ppo_seeds, redq

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, directory, *bindings, **settings):
    """Runs a script elsewhere, with settings from a file and bindings from flags. Returns what it printed."""
    (directory / "small.gin").write_text("".join(f"{name}.{key} = {value!r}\n" for key, value in settings.items()))
    flags = ["--gin_file=small.gin", *(f"--gin_param={binding}" for binding in bindings)]
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", *flags],
        cwd=directory,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    assert imread(directory / f"{name}.png").std() > 0
    return done.stdout


def result(output, label):
    return float(re.search(rf"^{label}: (\S+)", output, re.MULTILINE)[1])


def test_redq_learns(tmp_path):
    sizes = "CriticNetwork.joint_fc_layer_params=(64, 64)", "ActorDistributionNetwork.fc_layer_params=(64, 64)"
    settings = {"steps": 2400, "critics": 4, "updates_per_step": 2, "batch_size": 128, "lr": 3e-3, "tau": 0.03}
    output = run("redq", tmp_path, *sizes, evaluations=1, **settings)
    assert "ensemble of 4" in output
    assert result(output, "Mean evaluation return") > -500  # about -1250 before training


def test_bootstrapped_dqn_learns(tmp_path):
    output = run("bootstrapped_dqn", tmp_path, steps=3000, evaluations=1)
    assert result(output, "Mean evaluation return") > 80  # about 22 for random actions


def test_dynamics_learns_and_knows_where_it_has_not(tmp_path):
    output = run("dynamics", tmp_path, transitions=2000, epochs=50, horizon=50)
    assert result(output, "Held-out error") < 0.05
    assert result(output, "Rollout error") < 0.25
    assert result(output, "Disagreement far from it") > 5 * result(output, "Disagreement on the data")


def test_population_learns(tmp_path):
    output = run("population", tmp_path, members=8, replaced=2, rounds=10)
    assert result(output, "Fixed rates") < 0.15  # the variance of the target is about 0.5
    assert result(output, "Exploit and explore") < 0.15


@pytest.mark.filterwarnings("error::alf_lite.LoopWarning")
def test_every_seed_of_ppo_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ppo_seeds.main([], ["ppo_seeds.seeds=3", "ppo_seeds.steps=6000"])
    printed = capsys.readouterr()
    returns = re.search(r"each seed: (.*)", printed.out)[1].split()
    assert len(returns) == 3 and min(map(float, returns)) > 50  # about 22 for random actions
    assert "100%" in printed.err and imread(tmp_path / "ppo_seeds.png").std() > 0


def small_ppo(**settings):
    alf_lite.load_config([EXAMPLES / "ppo_seeds.gin"])
    return ppo_seeds.Settings(**{"seeds": 2, "environments": 2, "rollout_steps": 5, "epochs": 1} | settings)


def test_no_seed_of_ppo_affects_another():
    def run(scale):
        agents, envs = ppo_seeds.build(cfg)
        envs.obs[:, 1] *= scale
        torch.manual_seed(0)
        batch = ppo_seeds.collect(cfg, agents, envs)
        batch.target[:, 1] *= scale
        ppo_seeds.update(cfg, agents, alf_lite.optim.Adam(agents.parameters()), batch)
        return [alf_lite.member(agents, i).state_dict() for i in range(2)]

    cfg = small_ppo(minibatches=2)
    usual, disturbed = run(1), run(100)
    torch.testing.assert_close(usual[0], disturbed[0], rtol=0, atol=0)
    assert not any(usual[1][name].equal(disturbed[1][name]) for name in ("normaliser.var", "critic.0.weight"))


def test_ppo_values_the_state_at_a_time_limit_and_skips_the_reset():
    cfg = small_ppo(gamma=0.5, gae_lambda=1.0, reward_scale=1.0)
    agents, envs = ppo_seeds.build(cfg)
    envs.envs.max_episode_steps = 2
    nn.init.zeros_(agents.critic[4].weight)
    nn.init.constant_(agents.critic[4].bias, 8.0)
    batch = ppo_seeds.collect(cfg, agents, envs)
    assert batch.counts[::2, 0].tolist() == [1, 1, 0, 1, 1]
    assert batch.target[batch.counts[:, 0] > 0][::2, 0].tolist() == [3.5, 5, 3.5, 5]


def test_the_benchmark_of_ppo_runs_both_sides(monkeypatch):
    monkeypatch.setattr(seeds, "Settings", functools.partial(ppo_seeds.Settings, seeds=2, rollout_steps=2, epochs=1))
    monkeypatch.setattr(seeds.timing, "_TURN", 1e-9)
    rows = list(seeds.measure(torch.device("cpu"), rounds=1))
    assert [len(row) for row in rows] == [len(seeds.HEADER)] * 4


def test_the_worst_member_takes_the_weights_of_the_best_and_a_rate_near_its_own():
    settings = "members=3", "rounds=2", "steps_per_round=1", "min_lr=1e-12", "max_lr=1e-10"  # too slow to move
    alf_lite.load_config(
        [EXAMPLES / "population.gin"], [f"population.{setting}" for setting in (*settings, "replaced=1")]
    )
    members = alf_lite.networks.EncodingNetwork(alf_lite.TensorSpec((2,)), last_layer_size=1).make_parallel(3)
    scores, rates = population.train(population.Settings(), members, 1, "test")
    best, middle, worst = scores[0].argsort().tolist()
    torch.testing.assert_close(scores[1, [best, middle, worst]], scores[0, [best, middle, best]])
    assert rates[1, [best, middle]].equal(rates[0, [best, middle]])
    assert (rates[1, worst] / rates[0, best]).log2().abs() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("example", "task", "method", "terminates"),
    [
        (redq, "Pendulum-v1", "update_critics", False),
        (bootstrapped_dqn, "CartPole-v1", "update", False),
        (bootstrapped_dqn, "CartPole-v1", "update", True),
    ],
)
def test_a_time_limit_is_not_a_terminal_state(monkeypatch, example, task, method, terminates):
    name = example.__name__.removeprefix("examples.")
    bindings = [f"{name}.steps=40", f"{name}.batch_size=32", *["redq.random_steps=38"] * (example is redq)]
    alf_lite.load_config([EXAMPLES / f"{name}.gin"], bindings)
    cfg, env = example.Settings(), gym.make(task, max_episode_steps=3)
    if terminates:
        env.unwrapped.x_threshold = 0
    agent, batches = example.Agent(cfg, env), []
    monkeypatch.setattr(agent, method, lambda *batch: batches.append(batch))
    monkeypatch.setattr(example, "evaluate", lambda *_: torch.zeros(()))
    example.train(cfg, env, agent)
    assert {flag for batch in batches for flag in batch[4].tolist()} == {float(terminates)}


@pytest.mark.parametrize(
    ("example", "binding", "message"),
    [
        (redq, "redq.stesp=10", "stesp"),
        (redq, "redq.steps=(", "redq.steps"),
        (redq, "redq.target_critics=11", "target_critics must be an integer from 1 to 10, got 11"),
        (redq, "redq.env_id='Pendulun-v1'", "Pendulun"),
        (redq, "redq.env_id='CartPole-v1'", "needs continuous"),
        (redq, "redq.env_id='absent:Task-v0'", "No module named 'absent'"),
        (redq, "critic/CriticNetwork.use_fc_ln=True", "critic/CriticNetwork.use_fc_ln"),
        (dynamics, "dynamics.elites=8", "elites must be an integer from 2 to 7, got 8"),
        (dynamics, "dynamics.env_id='CartPole-v1'", "continuous actions"),
        (dynamics, "DynamicsNetwork.joint_fc_layer_params=(64, -1)", "-1"),
        (bootstrapped_dqn, "bootstrapped_dqn.gamma='high'", "gamma must be a number in (0, 1], got 'high'"),
        (bootstrapped_dqn, "bootstrapped_dqn.env_id='Pendulum-v1'", "discrete actions"),
        (bootstrapped_dqn, "QNetwork.fc_layer_params=(8,)", "QNetwork.fc_layer_params"),
        (ppo_seeds, "ppo_seeds.gamma=2", "gamma must be a number from 0 to 1, got 2"),
        (ppo_seeds, "ppo_seeds.steps=10", "steps must be an integer of at least 512, got 10"),
        (ppo_seeds, "ppo_seeds.env_id='Pendulum-v1'", "discrete actions"),
        (population, "population.replaced=9", "replaced must be an integer from 1 to 8, got 9"),
        (population, "population.min_lr=0", "min_lr must be a positive number, got 0"),
    ],
)
def test_a_bad_binding_gives_one_message(monkeypatch, tmp_path, example, binding, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=rf"(?s)^error: .*{re.escape(message)}"):
        example.main([], [binding])
    assert not list(tmp_path.iterdir())
