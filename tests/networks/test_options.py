"""The keyword arguments that the ready-made networks share are arguments of each, to every tool."""

import inspect
import runpy
import typing

import pytest
import torch

from alf_lite import ConfigError, TensorSpec, from_config
from alf_lite import networks as N
from alf_lite.core.layer import unbound
from tests.catalogue import ACTION, OBSERVATION
from tests.probes import ROOT


def test_the_signature_lists_each_option_with_its_type_and_default():
    parameters = inspect.signature(N.ValueNetwork).parameters
    assert {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY} == {
        **dict.fromkeys(["input_preprocessors", "preprocessing_combiner", "conv_layer_params", "fc_layer_params"]),
        **{"activation": torch.relu, "kernel_initializer": None, "use_fc_bn": False, "use_fc_ln": False},
        **{"dropout": 0.0, "name": None, "output_tensor_spec": TensorSpec(())},
    }
    assert parameters["use_fc_ln"].annotation is typing.get_type_hints(N.ValueNetwork.__init__)["use_fc_ln"] is bool


@pytest.mark.parametrize("build", [N.CriticNetwork, unbound(N.CriticNetwork)])
@pytest.mark.parametrize("name", ["fc_layer_params", "use_fc_lm", "options"])
def test_an_option_of_another_network_or_a_typo_is_refused(build, name):
    with pytest.raises(TypeError, match=f"CriticNetwork.* unexpected keyword argument '{name}'"):
        build((OBSERVATION, ACTION), **{name: (8,)})


def test_gin_binds_an_option_and_suggests_it_for_a_typo():
    assert from_config("sac_critic.gin", "CriticNetwork.use_fc_ln = True")[1].ln.weight.shape == (2, 256)
    with pytest.raises(ConfigError, match="did you mean use_fc_ln"):
        from_config("sac_critic.gin", "CriticNetwork.use_fc_lnn = True")


def test_the_reference_shows_the_options():
    text = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["render"]()
    (line,) = [line for line in text.splitlines() if line.startswith("`QNetwork(")]
    assert "activation=torch.relu, kernel_initializer=None, use_fc_bn=False" in line
