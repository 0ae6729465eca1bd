"""The ``alf-lite`` command, and the wheel that ships it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gin
import pytest
from torch import nn

from alf_lite import from_config, layers, register_kernel
from alf_lite.cli import bench
from alf_lite.cli.command import main
from alf_lite.config import ConfigError
from alf_lite.config.reading import SHIPPED
from tests.config import narrow

ROOT = Path(__file__).parents[2]
CONFIGS = sorted(path.name for path in SHIPPED.glob("*.gin"))
QUICK = ["--batch_size=3", "--rounds=1"]


@gin.configurable(module="test_cli")
class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


@register_kernel(Doubling)
def wrong_kernel(module, x):
    return 3 * x


@gin.configurable(module="test_cli")
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x.unsqueeze(1))[0]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, steps=None):
        if steps:
            Path("steps.gin").write_text(
                f"ensemble.n = 2\nensemble.network = @Sequential()\nSequential.steps = {steps}\n"
                "Sequential.input_tensor_spec = @TensorSpec()\nTensorSpec.shape = (4,)"
            )
            arguments = (*arguments, "--gin_file=steps.gin")
        status, (out, err) = main([*QUICK, *arguments]), capsys.readouterr()
        return status, out, re.sub(r"alf_lite: compiling \w+ into .*\n", "", err)  # said only while the cache is empty

    return call


def test_no_command_does_all_three_on_redq(run):
    status, out, err = run()
    assert (status, err) == (0, "")
    assert out.index("721,930 parameters") < out.index("check passed") < out.index("forward+backward")
    assert re.search(r"alf_lite +loop +vmap\nforward +[\d.]+ ms( +[\d.]+ ms \([\d.]+x\)){2}\n", out)
    assert "not rewritten in torch.nn" in out


@pytest.mark.parametrize("name", sorted(set(CONFIGS) - {"redq_critic.gin"}))
def test_shipped_config(run, name):
    bindings = [f"--gin_param={binding}" for binding in ("ensemble.n = 2", *narrow(name))]
    status, out, err = run(f"--gin_file={name}", *bindings)
    assert (status, err) == (0, "")
    assert "ensemble of 2" in out and "check passed" in out and "forward+backward" in out


def test_flags_repeat_and_one_command_does_one_thing(run):
    Path("wide.gin").write_text("CriticNetwork.joint_fc_layer_params = [5]")
    status, out, _ = run(
        "summary",
        "--gin_file=sac_critic.gin",
        "--gin_file",
        "wide.gin",
        "--gin_param=ensemble.n=3",
        "--gin_param=observation/TensorSpec.shape=(1,)",
    )
    assert status == 0
    assert out.endswith("138 parameters, 138 trainable; ensemble of 3\n")


def test_the_operative_config_can_be_saved(run):
    assert run("summary", "--gin_param=ensemble.n=3", "--operative_config=used.gin")[0] == 0
    assert repr(from_config("used.gin")) == repr(from_config("redq_critic.gin", "ensemble.n=3"))


def test_vmap_failing_on_an_lstm_is_a_note(run):
    status, out, _ = run("bench", steps="[@test_cli.Recurrent()]")
    assert status == 0
    assert re.search(r"alf_lite +loop\n", out)
    assert "vmap is left out, as it fails here: " in out


def test_a_network_without_weights_is_timed_forward_only(run):
    status, out, _ = run(steps="[@torch.tanh, @Dropout()]")
    assert status == 0
    assert "\nforward " in out and "forward+backward" not in out


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_wrong_kernel_fails(run, command):
    wanted = "alf-lite: the ensemble's outputs differ from those of the loop over its members\n"
    assert run(command, steps="[@Doubling()]") == (1, "", wanted)


def test_wrong_gradients_fail():
    ensemble = layers.FC(4, 2).make_parallel(3)
    ensemble.weight.register_hook(lambda grad: grad.flip(0))
    with pytest.raises(AssertionError, match="gradients differ"):
        bench.compare_with_members(ensemble, 5)


def test_the_runners_take_turns(monkeypatch):
    monkeypatch.setattr(bench, "_TURN_SECONDS", 0)
    calls = []
    assert len(bench._median_seconds(calls.append, ["a", "b"], rounds=2)) == 2
    assert calls == ["a", "b"] * 3


def test_a_stock_sequential_can_be_timed():
    ensemble = layers.make_parallel_net(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.5, inplace=True)), 2)
    assert re.search(r"alf_lite +loop +vmap\n", bench.bench(ensemble, 3, 1))


@pytest.mark.parametrize(
    ("arguments", "status", "wanted"),
    [
        (["--gin_file=nowhere.gin"], 1, "cannot find the gin file nowhere.gin"),
        (["--gin_param=ensemble.n=("], 1, "binding 'ensemble.n=(': this '(' is never closed"),
        (["--gin_param=obs/TensorSpec.shape=(3,)"], 1, "binding 'obs/TensorSpec.shape=(3,)': nothing uses"),
        (["--gin_file=temporal.gin", "--gin_param=hidden/FC.input_size=5"], 1, "Sequential.4 (FC): expected input"),
        (["--operative_config=no/folder.gin"], 1, "[Errno 2] No such file or directory"),
        (["sumary"], 2, "unknown command sumary; did you mean summary?"),
        (["my.gin"], 2, "unknown command my.gin; write --gin_file=my.gin"),
        (["--gin_fil=a.gin"], 2, "Unknown command line flag 'gin_fil'. Did you mean: gin_file"),
        (["--batch_size=0"], 2, "flag --batch_size=0"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, status, wanted):
    got, out, err = run(*arguments)
    assert (got, out) == (status, "")
    assert err.startswith(f"alf-lite: {wanted}")
    assert len([line for line in err.splitlines() if not line.startswith("usage:")]) == 1


def test_a_network_without_an_input_spec_is_told_how_to_get_one(run):
    Path("a.gin").write_text("ensemble.n = 2\nensemble.network = @Identity()")
    status, _, err = run("check", "--gin_file=a.gin")
    assert status == 1
    assert "bind Sequential.input_tensor_spec" in err


def test_the_traceback_can_be_asked_for(run):
    with pytest.raises(ConfigError):
        run("--gin_file=nowhere.gin", "--traceback")


def test_help_lists_the_flags_and_configs(run):
    status, out, _ = run("--help")
    assert status == 0
    assert all(word in out for word in ("--gin_file", "--gin_param", "--rounds", *CONFIGS))


def test_the_wheel_is_complete_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("alf_lite", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    build = subprocess.run(command, capture_output=True, text=True)
    assert build.returncode == 0, build.stdout + build.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        names = set(wheel.namelist())
    modules = {path.relative_to(source).as_posix() for path in source.glob("alf_lite/**/*.py")}
    assert {"alf_lite/py.typed", *modules, *(f"alf_lite/configs/{name}" for name in CONFIGS)} <= names
    (metadata,) = site.glob("*.dist-info")
    assert (metadata / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "alf-lite = alf_lite.cli.command:run" in (metadata / "entry_points.txt").read_text()

    # The marker shows that the wheel's own config is the one that is read. The locale cannot decode its comment.
    with (site / "alf_lite/configs/redq_critic.gin").open("a", encoding="utf-8") as file:
        file.write("ensemble.n = 3  # Größe\n")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment = {**os.environ, **ascii_locale, "PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "alf_lite", *QUICK]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert all(part in result.stdout for part in ("trainable; ensemble of 3", "check passed", "forward+backward"))
