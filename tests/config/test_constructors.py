"""A constructor under gin: later members get the bindings that the first ones did."""

import copy
import os
import pickle

import gin
import pytest
import torch
from torch import nn

from alf_lite import from_config, layers, load_config, make_parallel, reset_members
from alf_lite.cli.command import main


@gin.configurable
class Biased(nn.Module):
    def __init__(self, value=0.0, head=None):
        super().__init__()
        self.own = nn.Parameter(torch.randn(2) * 0.01 + value)
        self.inner, self.head = layers.FC(2, 2), head

    def forward(self, x):
        return self.inner(x * self.own)


@gin.configurable
def build_biased(value, head):
    return Biased(value, head)


def bindings(name):
    return [f"{name}.value = %VALUE", "VALUE = 5", f"{name}.head = @nn.Linear()", "FC.bias_init_value = 2"] + [
        f"nn.Linear.{size}_features = 2" for size in ("in", "out")
    ]


def assert_resets_as_configured(ensemble):
    load_config([], ["Biased.value = -1", "FC.bias_init_value = -1", "FC.use_ln = True"])
    state = gin.config_str()
    before = ensemble.own.detach().clone()
    with gin.config_scope("other"):
        reset_members(ensemble, [1])
    assert ensemble.own.round().eq(5).all() and ensemble.inner.bias.eq(2).all()
    assert ensemble.own.eq(before).all(1).tolist() == [True, False]
    assert not torch.equal(*ensemble.head.weight) and gin.config_str() == state


@pytest.mark.parametrize("name", ["Biased", "scope/Biased", "build_biased", "scope/build_biased"])
@pytest.mark.parametrize("change", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_a_gin_file_names_a_constructor(name, change):
    ensemble = from_config([], ["ensemble.n = 2", f"ensemble.network = @{name}", *bindings(name)])
    assert_resets_as_configured(change(ensemble))


@pytest.mark.parametrize("constructor", [Biased, build_biased])
def test_a_script_passes_a_configurable_in_a_scope(constructor):
    load_config([], bindings(f"scope/{constructor.__name__}"))
    with gin.config_scope("scope"):
        ensemble = make_parallel(constructor, 2)
    gin.clear_config()
    assert_resets_as_configured(ensemble)


def test_a_stock_class_with_seeds():
    lines = ["ensemble.n = 2", "ensemble.network = @nn.Linear", "ensemble.seeds = [3, 4]"]
    ensemble = from_config([], [*lines, "nn.Linear.in_features = 2", "nn.Linear.out_features = 1"])
    ensemble = pickle.loads(pickle.dumps(ensemble))
    torch.manual_seed(4)
    reset_members(ensemble, [0])
    assert torch.equal(*ensemble.weight)


def test_the_command_checks_an_ensemble_that_only_its_constructor_can_initialise(capsys):
    lines = ["ensemble.n = 2", "ensemble.network = @Sequential", "Sequential.steps = [@Biased()]", "Biased.value = 3"]
    lines += ["Sequential.input_tensor_spec = @TensorSpec()", "TensorSpec.shape = (2,)"]
    assert main(["check", f"--gin_file={os.devnull}", *[f"--gin_param={line}" for line in lines]]) == 0
    assert "check passed" in capsys.readouterr().out
