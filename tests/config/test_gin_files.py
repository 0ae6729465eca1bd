"""gin files as people write them, and as they get them wrong."""

import re
from pathlib import Path

import gin
import pytest
import torch

from alf_lite import from_config, load_config
from alf_lite.config import ConfigError

CLEAN = """\
# A small critic.
ensemble.n = 2
ensemble.network = @CriticNetwork()
CriticNetwork.input_tensor_spec = (@observation/TensorSpec(), @action/BoundedTensorSpec())
CriticNetwork.joint_fc_layer_params = (8, 4)
CriticNetwork.activation = @torch.tanh
observation/TensorSpec.shape = (3,)
action/BoundedTensorSpec.shape = (2,)
action/BoundedTensorSpec.minimum = -1.0
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name).absolute()


def result(files, bindings=()):
    torch.manual_seed(0)
    return from_config(files, bindings)((torch.ones(1, 3), torch.ones(1, 2)))[0].tolist()


def message(files, bindings=()):
    with pytest.raises(ConfigError) as caught:
        from_config(files, bindings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "byte-order mark before a binding": CLEAN.partition("\n")[2].encode("utf-8-sig"),
    "tabs": CLEAN.replace(" ", "\t"),
    "indented with tabs": CLEAN.replace("\n", "\n\t"),
    "a block with tabs": CLEAN.replace("ensemble.", "\t").replace("\tn =", "ensemble:\n\tn ="),
    "non-ASCII comments": CLEAN.replace("\n", "  # Größe, 大小\u2028\n"),
    "lists for tuples": re.sub(r"= \((.*)\)", r"= [\1]", CLEAN),
    "no final newline": CLEAN.rstrip(),
    "a value over several lines": CLEAN.replace("(8, 4)", "\\\r\n  (8,  # wide\r\n\t4,\r\n)"),
    "a macro defined later": CLEAN.replace("(8, 4)", "%SIZES") + "SIZES = (8, 4)",
    "full names": CLEAN.replace("Critic", "alf_lite.networks.Critic"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_result(variant):
    assert result(write("a.gin", VARIANTS[variant])) == result(write("clean.gin", CLEAN))


def test_an_include_is_relative_to_the_including_file():
    write("my configs/common/base.gin", CLEAN.encode("utf-8-sig"))
    write("my configs/common/middle.gin", "include 'base.gin'\r\n")
    write("base.gin", "not this one")
    top = write("my configs/runs/top.gin", "include '../common/middle.gin'\ninclude '../common/base.gin'")
    assert result(top) == result("my configs/runs/top.gin") == result(write("clean.gin", CLEAN))


def test_later_files_and_then_bindings_override():
    write("a.gin", CLEAN)
    write("b.gin", "ensemble.n = 3")
    assert from_config(["a.gin", Path("b.gin")]).ensemble_shape == (3,)
    assert from_config(["a.gin", "b.gin"], ["ensemble.n = 4"]).ensemble_shape == (4,)


def test_a_shipped_config_can_be_included_and_a_local_file_comes_first():
    write("sac_critic.gin", CLEAN)
    assert from_config("sac_critic.gin")[1].weight.shape == (2, 8, 5)
    assert from_config(write("a.gin", "include 'redq_critic.gin'"))[1].weight.shape == (10, 256, 23)


def test_a_file_can_import_configurables(tmp_path, monkeypatch):
    write(
        "my_gin_layers.py",
        "import gin, torch\n@gin.configurable\ndef my_linear(size):\n  return torch.nn.Linear(size, size)",
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = "import my_gin_layers\nensemble.n = 2\nensemble.network = @my_linear()\nmy_linear.size = 3"
    assert from_config(write("a.gin", text)).weight.shape == (2, 3, 3)


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("@CriticNetwork", "@CriticNet", "3: unknown name CriticNet; did you mean CriticNetwork?"),
        ("CriticNetwork.act", "CritcNetwork.act", "6: unknown name CritcNetwork; did you mean CriticNetwork?"),
        (
            "(), @action/Bounded",
            "(),\n @action/Bouned",
            "5: unknown name BounedTensorSpec; did you mean BoundedTensorSpec?",
        ),
        ("@torch.tanh", "@F.elu", "6: unknown name F.elu; did you mean torch.nn.functional.elu?"),
        ("@torch.tanh", "@tanh", "6: tanh is ambiguous; write one of torch.tanh, torch.nn.functional.tanh"),
        ("@torch.tanh", "torch.tanh", "6: torch is not a value"),
        (
            "joint_fc_layer",
            "joint_fc",
            "5: CriticNetwork has no parameter joint_fc_params; did you mean joint_fc_layer_",
        ),
        (
            "\nobservation/",
            "\nobservaton/",
            "7: nothing uses observaton/TensorSpec.shape, as no reference has the scope observaton; "
            "did you mean observation?",
        ),
        (
            "action/BoundedTensorSpec.min",
            "acton/BoundedTensorSpec.min",
            "9: nothing uses acton/BoundedTensorSpec.minimum; did you mean action/BoundedTensorSpec.minimum?",
        ),
        ("(8, 4)", "%SIZE\nSIZES = (8, 4)", "5: the macro %SIZE is not defined; did you mean %SIZES?"),
        ("(8, 4)", "%gin.REQUIRED", "5: CriticNetwork.joint_fc_layer_params is %gin.REQUIRED"),
        ("(8, 4)", "(8, 4", "5: this '(' is never closed"),
        ("(8, 4)", "[8, 4)", "5: this '[' is never closed"),
        ("(8, 4)", "(8,\n4,", "5: this '(' is never closed"),
        ("-1.0", "[-1.0,", "9: this '[' is never closed"),
        ("(8, 4)", "(8 4)", "5: Expected ',' or ')'"),
        ("(8, 4)", "{[8]: 4}", "5: unhashable type"),
        ("-1.0", "-%LIMIT\nLIMIT = 0.5", "9: gin has no arithmetic"),
        ("n = 2", "n\xa0= 2", "2: no-break space can only be in a string or a comment"),
        ("n = 2", "n = 0", "2: cannot build ensemble: n must be an integer from 1 to 1,000,000, got 0"),
        (
            "# A small critic.",
            "CriticNetwork.use_fc_ln = 'False'",
            "1: CriticNetwork.use_fc_ln takes True or False, not",
        ),
        ("# A small critic.", "CriticNetwork.dropout = True", "1: CriticNetwork.dropout takes a number, not True"),
        ("(3,)", "3", "7: cannot build observation/TensorSpec: shape must be a list or tuple"),
        ("observation/TensorSpec.shape = (3,)", "", "4: cannot build observation/TensorSpec:"),
        ("# A small critic.", "import no_such_module", "1: No module named 'no_such_module'"),
        ("# A small critic.", "include 'other.gin'", "1: cannot find the gin file other.gin"),
        ("# A small critic.", "FC.use_ln = True", "1: nothing uses FC.use_ln; a binding reaches only the FC that"),
        ("# A small critic.", "EncodingNetwork.last_layer_size = 7", "1: nothing uses EncodingNetwork.last_layer_size"),
        ("# A small critic.", "SIZE = 7", "1: nothing uses SIZE"),
        (
            "# A small critic.",
            "TensorSpec.shape = (7,)",
            "1: nothing uses TensorSpec.shape, as observation/TensorSpec.shape overrides it at a.gin:7",
        ),
    ],
)
def test_a_mistake_gets_one_line_with_its_place(old, new, wanted):
    assert CLEAN.count(old) == 1
    write("a.gin", CLEAN.replace(old, new))
    assert message("a.gin").startswith(f"a.gin:{wanted}")


@pytest.mark.parametrize(
    "binding",
    [
        "FC.use_bias = 'no'",
        "FC.use_ln = 0.5",
        "FC.use_bn = [False]",
        "FC.use_bn = @torch.relu",
        "FC.bias_init_value = '1'",
        "FC.use_ln = %FLAG\nFLAG = %OTHER\nOTHER = 'False'",
        "QNetwork.fc_layer_params = (8, True)",
        "QNetwork.conv_layer_params = [(8, (3, '3'), 1)]",
        "nn.Dropout.p = True",
        "nn.Linear.bias = 'False'",
        "nn.LSTM.batch_first = 'False'",
        "nn.Conv2d.stride = (1, True)",
        "nn.ReLU.inplace = 'False'",
        "leaky_relu.negative_slope = True",
        "torch.clamp.max = True",
        "orthogonal_.gain = '2'",
        "variance_scaling_init.gain = True",
        "ensemble.seeds = [True]",
    ],
)
def test_a_flag_or_a_number_of_another_type_is_refused(binding):
    with pytest.raises(ConfigError, match=r"takes (True or False|a number), not"):
        load_config([], binding)
    assert gin.config_str() == ""


def test_values_that_serve_for_their_type_are_accepted():
    fine = ["FC.use_ln = 1", "FC.dropout = 0", "nn.Conv2d.padding = 'same'", "nn.Conv2d.stride = [1, 2]"]
    load_config([], [*fine, "nn.BatchNorm1d.momentum = None", "FC.use_bn = %FLAG", "FLAG = False"])
    assert gin.query_parameter("FC.use_ln") == 1
    with pytest.raises(ConfigError, match="use_bn takes True or False"):
        load_config([], "FLAG = 'False'")


def test_a_mistake_in_an_included_file_names_that_file():
    write("a.gin", "include 'sub/b.gin'")
    write("sub/b.gin", CLEAN.replace("(8, 4)", "(8, 4"))
    assert message("a.gin") == f"{Path('sub/b.gin')}:5: this '(' is never closed"


def test_a_mistake_in_a_binding_quotes_it():
    write("a.gin", CLEAN)
    assert (
        message("a.gin", ["ensemble.n = [", "ensemble.n = 3"]) == "binding 'ensemble.n = [': this '[' is never closed"
    )


def test_a_missing_file():
    assert message("redq_critc.gin") == "cannot find the gin file redq_critc.gin; did you mean redq_critic.gin?"
    assert message(".") == "cannot find the gin file ."


def test_an_empty_file():
    assert message(write("a.gin", "")).startswith("nothing binds ensemble.network")


def test_an_include_cycle():
    write("a.gin", "include 'b.gin'")
    write("b.gin", "\ninclude './a.gin'")
    assert message("a.gin") == "b.gin:2: the includes form a cycle: a.gin -> b.gin -> a.gin"


def test_a_network_that_contains_itself():
    write("a.gin", "ensemble.n = 2\nensemble.network = @Sequential()\nSequential.steps = [@Sequential()]")
    assert message("a.gin").startswith("a.gin:3: cannot build networks.Sequential: it is built from itself")


def test_the_size_limit():
    assert result(write("a.gin", CLEAN.ljust(10_000_000, "#"))) == result(write("clean.gin", CLEAN))
    write("a.gin", CLEAN.ljust(10_000_001, "#"))
    assert message("a.gin") == "a.gin: a gin file may be at most 10 MB, and this one is larger"


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 10)])
def test_another_encoding(encoding, line):
    write("a.gin", (CLEAN + "# Größe").encode(encoding))
    assert message("a.gin") == f"a.gin:{line}: this is not UTF-8 text; save the file as UTF-8"
