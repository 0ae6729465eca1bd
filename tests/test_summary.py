import pytest
import torch
from torch import nn

from alf_lite import layers as L
from alf_lite import make_parallel, summary
from alf_lite import networks as N
from tests.catalogue import ACTION, CASES, OBSERVATION, DataDependent
from tests.probes import every_third


def test_the_table_of_a_network():
    table = summary(N.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=[200]).make_parallel(3))
    assert [row[:4] for row in table.rows] == [
        ("", "CriticNetwork", "[B, 3]", 4803),
        ("0", "NestConcat", "[B, 3, 6]", 0),
        ("1", "FC", "[B, 3, 200]", 4200),
        ("2", "FC", "[B, 3, 1]", 603),
        ("3", "Reshape", "[B, 3]", 0),
    ]
    assert table.rows[2].runs.startswith("kernel: linear (compiled")
    assert str(table).splitlines()[-1] == "4,803 parameters, 4,803 trainable; ensemble of 3"
    assert repr(table) == str(table)


def test_it_says_how_each_part_runs_and_why():
    net = N.Sequential(nn.Linear(4, 4), torch.relu, mean=lambda x: x - x.mean(1, True), branching=DataDependent())
    runs = {row.path: row.runs for row in summary(net.make_parallel(3)).rows}
    kinds = {path: text.replace(",", ":").split(":")[0] for path, text in runs.items()}
    assert kinds == {
        **{"": "kernel", "0": "kernel", "1": "kernel"},
        **{"mean": "vmap", "branching": "loop", "branching.fc": "loop"},
    }
    assert "no kernel" in runs["mean"] and "reads the values" in runs["branching"]


def test_a_plain_trunk_with_heads_and_frozen_weights():
    table = summary(N.Sequential(L.FC(4, 5), L.Replicate(3), N.WithPrior(L.FC(5, 2)).make_parallel(3)))
    assert [row.runs == "plain" for row in table.rows] == [True] * 3 + [False] * 3
    assert str(table).endswith("97 parameters, 61 trainable; not an ensemble")


def test_shapes_need_a_spec_or_an_input():
    ensemble = L.Conv2D(2, 4, 3).make_parallel(3)
    assert summary(ensemble).rows[0].output == "-"
    assert summary(ensemble, torch.ones(5, 3, 2, 6, 6)).rows[0].output == "[5, 3, 4, 4, 4]"
    assert summary(N.ActorDistributionNetwork(OBSERVATION, ACTION)).rows[0].output == "Normal[B, 2]"


@pytest.mark.parametrize("name", every_third(CASES))
def test_it_disturbs_nothing_and_shows_just_the_loops_that_run(name):
    ensemble = make_parallel(CASES[name].build(), 3)
    args = CASES[name].ensemble_args(ensemble)
    before, state = [t.clone() for t in ensemble.state_dict().values()], torch.get_rng_state()
    rows = summary(ensemble, *args).rows
    assert any(row.runs.startswith("loop") for row in rows) == CASES[name].loops
    assert rows[0].output != "-"
    torch.testing.assert_close(list(ensemble.state_dict().values()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", [name for name in CASES if isinstance(CASES[name].build(), N.Network)])
def test_a_plain_network_needs_no_input(name):
    net = CASES[name].build()
    assert (summary(net).rows[0].output == "-") == (net.input_tensor_spec is None)


def test_it_needs_a_module():
    with pytest.raises(TypeError, match="expected a module, got a list"):
        summary([])
