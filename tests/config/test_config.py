"""What gin can name, and what a module keeps of its bindings."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import gin
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import alf_lite
from alf_lite import BoundedTensorSpec, TensorSpec, from_config, layers, load_config, networks
from alf_lite.config import ConfigError, ensemble, internals, refuse_unused_bindings
from alf_lite.config.reading import SHIPPED
from alf_lite.core.layer import unbound
from alf_lite.networks.network import example_input
from tests.config import narrow

ROOT = Path(__file__).parents[2]
CONFIGS = sorted(path.name for path in SHIPPED.glob("*.gin"))
CLASSES = {
    f"{package.__name__}.{cls.__name__}": cls
    for package in (layers, networks, alf_lite.specs)
    for cls in map(vars(package).get, package.__all__)
    if isinstance(cls, type) and cls not in (layers.Layer, networks.Network)
}
ONE_FC = ["ensemble.n = 3", "ensemble.network = @FC()", "FC.input_size = 4", "FC.output_size = 2"]


@gin.configurable(module="test_config")
def times(x, factor=1.0):
    return x * factor


@gin.configurable(module="test_config")
def forbidden():
    raise AssertionError("a binding reached a part that the library builds for itself")


@gin.configurable(module="test_config")
class Activated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.activation(x)


@gin.configurable(module="test_config")
class Head(layers.FC):
    pass


def build(*bindings):
    return from_config([], bindings)


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "n", "output", "parameters", "is_rnn"),
    [
        ("sac_critic.gin", 2, (), 72_193, False),
        ("redq_critic.gin", 10, (), 72_193, False),
        ("temporal.gin", 5, (1,), 34_049, True),
        ("pixel_q.gin", 4, (6,), 1_687_206, False),
        ("recurrent.gin", 8, (1,), 134_529, True),
        ("dynamics.gin", 7, (17,), 132_234, False),
    ],
)
def test_shipped_config(name, n, output, parameters, is_rnn):
    net = from_config(name)
    assert net.output_spec.shape == (n, *output)
    assert sum(p.numel() for p in net.parameters()) == n * parameters
    assert net.is_rnn == is_rnn


def test_a_file_gives_the_same_ensemble_as_python():
    torch.manual_seed(1)
    got = from_config("sac_critic.gin")
    torch.manual_seed(1)
    specs = TensorSpec((17,)), BoundedTensorSpec((6,), minimum=-1.0, maximum=1.0)
    wanted = networks.CriticNetwork(specs, joint_fc_layer_params=(256, 256)).make_parallel(2)
    assert repr(got) == repr(wanted)
    assert got.input_tensor_spec == wanted.input_tensor_spec
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", CLASSES)
def test_every_public_class_can_be_named_and_refuses_a_mistyped_parameter(name):
    cls = CLASSES[name]
    assert gin.get_configurable(name) is cls
    assert gin.get_configurable(cls.__name__) is getattr(networks, cls.__name__, cls)
    with pytest.raises(ConfigError, match="has no parameter stepz"):
        load_config([], f"{name}.stepz = 1")


@pytest.mark.parametrize("name", ["torch.nn.Identity", "torch.nn.Linear", "torch.nn.Sequential", "gelu", "elu_"])
def test_torch_names_refuse_a_mistyped_parameter(name):
    with pytest.raises(ConfigError, match="has no parameter stepz"):
        load_config([], f"{name}.stepz = 1")


def test_classes_keep_their_signatures():
    assert list(inspect.signature(layers.FC).parameters)[:3] == ["input_size", "output_size", "activation"]


def test_errors_are_untouched_while_nothing_is_bound():
    with pytest.raises(ValueError) as caught:
        layers.FC(0, 1)
    assert caught.type is ValueError
    assert str(caught.value) == "input_size must be an integer of at least 1, got 0"


def test_bindings_reach_objects_built_from_python_and_arguments_win():
    load_config([], ["FC.output_size = 7", "FC.use_bias = False", "wide/FC.output_size = 9"])
    assert layers.FC(4).weight.shape == (7, 4)
    assert layers.FC(4).bias is None
    assert layers.FC(4, 2, use_bias=True).bias.shape == (2,)
    with gin.config_scope("wide"):
        assert layers.FC(4).weight.shape == (9, 4)


def test_the_bindings_of_a_base_class_do_not_reach_our_subclass():
    load_config([], "Scale.scale = 2")
    with pytest.raises(TypeError, match="scale"):
        layers.ScaleGradient()


def ready_made():
    vector, image = TensorSpec((3,), "float32"), TensorSpec((1, 5, 5), "float32")
    box, choice = BoundedTensorSpec((2,), "float32", -1, 1), BoundedTensorSpec((), "int64", 0, 2)
    encoder = {
        "input_preprocessors": {"a": None, "b": torch.tanh},
        "preprocessing_combiner": unbound(layers.NestSum)(),
        "conv_layer_params": [(2, 3, 1)],
        "use_fc_ln": True,
    }
    images, hidden = {"a": image, "b": image}, {"fc_layer_params": [4], **encoder}
    return [
        unbound(networks.EncodingNetwork)(images, last_layer_size=3, output_tensor_spec=vector, **hidden),
        unbound(networks.LSTMEncodingNetwork)(images, hidden_size=4, **encoder),
        unbound(networks.CriticNetwork)((vector, box), action_fc_layer_params=[4], joint_fc_layer_params=[4]),
        unbound(networks.QNetwork)(images, choice, **hidden),
        unbound(networks.ValueNetwork)(images, **hidden),
        unbound(networks.ActorNetwork)(images, {"a": box, "b": box}, **hidden),
        unbound(networks.ActorDistributionNetwork)(images, (box, choice), **hidden),
        unbound(networks.DynamicsNetwork)((vector, {"a": choice, "b": box}), prob=True, joint_fc_layer_params=[4]),
        unbound(networks.EmbeddingPreprocessor)(choice, 4),
        unbound(networks.WithPrior)(unbound(networks.GRUCell)(3, 4)),
        unbound(networks.Residue)(torch.cos, vector),
        unbound(networks.NetworkWrapper)(torch.sign, vector),
        unbound(networks.TemporalPool)(3, 2, 2, mode="avg"),
        unbound(networks.Delay)(vector, 2),
    ]


def test_bindings_never_reach_the_parts_that_the_library_builds():
    def observe():
        torch.manual_seed(0)
        nets = [net.make_parallel(2).copy() for net in ready_made()]
        alf_lite.summary(nets[0])
        return [(repr(net), net.output_spec, net.state_spec) for net in nets], [net.state_dict() for net in nets]

    wanted = observe()
    for selector in internals.selectors():
        if selector.startswith("alf_lite."):
            record = internals.look_up(selector)
            for name in set(record.allowlist or inspect.signature(record.wrapped).parameters) - {"self"}:
                load_config([], f"{selector}.{name} = @forbidden()")
    load_config([], ["LayerNorm.eps = @forbidden()", "Embedding.max_norm = @forbidden()"])
    got = observe()
    assert got[0] == wanted[0]
    torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=0)


@pytest.mark.parametrize("reference", ["@torch.relu", "@scope/torch.relu"])
def test_a_function_without_bindings_is_the_function_itself(reference):
    fc = build(*ONE_FC, f"FC.activation = {reference}")
    assert fc.activation is torch.relu


def test_relu_from_a_file_gets_its_gain():
    fc = build(*ONE_FC, "FC.input_size = 200", "FC.output_size = 200", "FC.activation = @torch.relu")
    assert fc.weight.std().item() == pytest.approx(0.1, rel=0.02)


def test_every_registered_torch_function_arrives_raw_and_pickles():
    names = [name for name in internals.selectors() if name.startswith("torch.") and name.split(".")[-1].islower()]
    assert {"torch.tanh", "torch.nn.functional.elu_", "torch.nn.init.orthogonal_"} <= set(names)
    for name in names:
        raw = functools.reduce(getattr, name.split(".")[1:], torch)
        assert pickle.loads(pickle.dumps(layers.Lambda(gin.get_configurable(name)))).func is raw


@pytest.mark.parametrize(
    ("bindings", "wanted"),
    [
        (["Lambda.func = @leaky_relu", "leaky_relu.negative_slope = 0.5"], -1.0),
        (["Lambda.func = @a/leaky_relu", "a/leaky_relu.negative_slope = %SLOPE", "SLOPE = 0.25"], -0.5),
        (["Lambda.func = @torch.clamp", "torch.clamp.min = -0.75"], -0.75),
        (["Lambda.func = @times"], -2.0),
        (["Lambda.func = @a/times", "a/times.factor = 3"], -6.0),
    ],
)
def test_a_function_keeps_the_bindings_that_it_was_built_with(bindings, wanted):
    net = build("ensemble.n = 2", "ensemble.network = @Lambda()", *bindings)
    load_config([], ["leaky_relu.negative_slope = 9", "times.factor = 9", "a/times.factor = 9"])
    x = torch.full((1, 2, 1), -2.0)
    restacked = alf_lite.stack([alf_lite.member(net, i) for i in range(2)])
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)), restacked, compiled):
        assert twin(x).tolist() == [[[wanted], [wanted]]]


@pytest.mark.parametrize(
    ("bindings", "wanted"),
    [
        (["Activated.activation = @torch.relu"], 0.0),
        (["Activated.activation = @leaky_relu", "leaky_relu.negative_slope = 0.5"], -1.0),
        (["Activated.activation = @a/leaky_relu", "a/leaky_relu.negative_slope = 0.25"], -0.5),
    ],
)
def test_a_users_own_module_gets_torch_functions_frozen_too(bindings, wanted):
    net = build("ensemble.n = 1", "ensemble.network = @Activated()", *bindings)
    assert pickle.loads(pickle.dumps(net))(torch.full((1, 1, 1), -2.0)).item() == wanted


def test_a_function_that_a_script_passes_on_gets_the_scope_of_the_layer():
    load_config([], ["Activated.activation = @leaky_relu", "critic/leaky_relu.negative_slope = 0.5"])
    activation = Activated().activation
    with gin.config_scope("critic"):
        assert layers.Lambda(activation)(torch.tensor(-2.0)).item() == -1


def test_a_users_subclass_can_be_configurable():
    head = build("ensemble.n = 2", "ensemble.network = @a/Head()", "a/Head.input_size = 3", "FC.output_size = 1")
    assert type(alf_lite.member(head, 0)) is Head
    assert head.weight.shape == (2, 1, 3)


def test_an_initialiser_keeps_its_bindings_for_later_draws():
    load_config([], ["a/FC.kernel_initializer = @constant_", "a/constant_.val = 3"])
    with gin.config_scope("a"):
        net = networks.Sequential(layers.FC(2, 2))
    gin.clear_config()
    load_config([], ["constant_.val = 5", "FC.use_bias = False"])
    members = net.make_parallel(3)
    alf_lite.reset_members(members)
    for twin in (net, net.copy(), members, members.copy()):
        assert twin[0].weight.unique().tolist() == [3]
        assert twin[0].bias is not None


def test_a_function_bound_to_a_function_is_frozen_too():
    fc = build(
        *ONE_FC, "FC.kernel_initializer = @variance_scaling_init", "variance_scaling_init.nonlinearity = @torch.tanh"
    )
    assert fc._kernel_initializer.keywords == {"nonlinearity": torch.tanh}


def test_a_raw_function_from_python_gets_no_bindings():
    load_config([], "leaky_relu.negative_slope = 0.5")
    assert layers.FC(2, 2, F.leaky_relu).activation is F.leaky_relu


def test_scoped_references_give_the_real_classes():
    net = build(
        "ensemble.n = 2",
        "ensemble.network = @a/Sequential()",
        "a/Sequential.steps = [@b/FC(), @b/torch.nn.Sequential()]",
        "a/Sequential.input_tensor_spec = @b/TensorSpec()",
        "b/torch.nn.Sequential.steps = [@c/torch.nn.Linear(), @c/torch.nn.ReLU(), @torch.tanh]",
        "b/TensorSpec.shape = [4]\nb/FC.input_size = 4\nb/FC.output_size = 3",
        "c/Linear.in_features = 3\nc/Linear.out_features = 1",
    )
    plain = alf_lite.member(net, 0)
    kinds = [networks.Sequential, layers.FC, nn.Sequential, nn.Linear, nn.ReLU, layers.Lambda]
    assert [type(part) for part in plain.modules()] == kinds
    assert type(plain.input_tensor_spec) is TensorSpec
    assert plain[1][2].func is torch.tanh


def test_named_steps_branches_dims_and_shape():
    net = build(
        "ensemble.n = 2",
        "ensemble.network = @Sequential()",
        "Sequential.steps = [('z', 'input', @Permute()), ['a', 'z', @Reshape()], ('a', @Branch())]",
        "Branch.branches = {'low': @torch.neg, 'high': @Identity()}",
        "Permute.dims = (1, 0)",
        "Reshape.shape = [-1]",
    )
    y, _ = net(torch.arange(4.0).view(1, 1, 2, 2).expand(1, 2, 2, 2))
    assert y["high"][0, 1].tolist() == [0, 2, 1, 3]
    assert y["low"][0, 1].tolist() == [0, -2, -1, -3]


def test_make_parallel_can_be_named():
    inner = ["ensemble.network = @make_parallel()", "make_parallel.module = @FC()", "make_parallel.n = 5"]
    assert build(*ONE_FC, *inner).weight.shape == (3, 5, 2, 4)


def test_a_configured_network_compiles_while_its_bindings_are_live():
    load_config("temporal.gin")
    net = ensemble()
    x = example_input(net, net.input_tensor_spec)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(x), net(x))


@pytest.mark.parametrize("bindings", [[], ["FC.use_ln = True"], ["ensemble.n = 0"], ["ensemble.n = ("]])
def test_from_config_neither_sees_nor_changes_the_state_of_gin(bindings):
    load_config([], ["import math", "times.factor = 2", "ensemble.n = 4", "CriticNetwork.use_fc_ln = True"])
    times(1)
    gin.finalize()
    before = gin.config_str(), gin.operative_config_str()
    with gin.config_scope("outer"):
        if bindings:
            with pytest.raises(ConfigError):
                from_config("sac_critic.gin", bindings)
        else:
            assert sum(p.numel() for p in from_config("sac_critic.gin").parameters()) == 2 * 72_193
        assert gin.current_scope() == ["outer"]
    assert (gin.config_str(), gin.operative_config_str()) == before
    assert gin.config_is_locked()


def test_a_failed_load_changes_nothing():
    load_config([], "times.factor = 2")
    with pytest.raises(ConfigError):
        load_config([], ["times.factor = 3", "FC.use_ln = True", "times.facter = 4"])
    assert times(1) == 2
    assert layers.FC(1, 1).ln is None


def test_a_script_can_refuse_unused_bindings():
    load_config([], ["actor/times.factor = 2", "critc/times.factor = 3"])
    for scope in ("actor", "critic"):
        with gin.config_scope(scope):
            times(1)
    with pytest.raises(ConfigError, match=r"nothing uses critc/times.factor; did you mean critic/times.factor\?"):
        refuse_unused_bindings()
    with gin.config_scope("critc"):
        times(1)
    refuse_unused_bindings()


@pytest.mark.parametrize(
    ("binding", "wanted"),
    [
        ("times.factor = 2", "as the code that calls times passes factor itself"),
        ("critc/times.factor = 2", "as it is never called in the scope critc; did you mean critic"),
    ],
)
def test_a_binding_that_the_script_overrides_is_explained(binding, wanted):
    load_config([], binding)
    with gin.config_scope("critic"):
        times(1, factor=3)
    with pytest.raises(ConfigError, match=wanted):
        refuse_unused_bindings()


def test_a_fresh_process_rebuilds_the_operative_config_and_loads_the_pickle(tmp_path):
    wired = [
        "ensemble.n = 2",
        "ensemble.network = @Sequential()",
        "Sequential.steps = [('z', 'input', @FC()), ('a', 'z', @Branch()), (('z', 'a.y', 'a.x'), @NestConcat())]",
        "Branch.branches = {'y': @y/FC(), 'x': @x/FC()}",
        "FC.input_size = 3\nFC.output_size = 3\nx/FC.output_size = 20",
        "y/FC.activation = @leaky_relu\ny/leaky_relu.negative_slope = 0.5",
    ]
    for i, (files, bindings) in enumerate(
        [([], wired), *((name, ["ensemble.n = 1", *narrow(name)]) for name in CONFIGS)]
    ):
        gin.clear_config()
        load_config(files, bindings)
        torch.manual_seed(0)
        torch.save(ensemble(), tmp_path / f"{i}.pt")
        (tmp_path / f"{i}.gin").write_text(gin.operative_config_str())
    python(f"""
import torch, alf_lite
for i in range({len(CONFIGS) + 1}):
    saved = torch.load({str(tmp_path)!r} + f"/{{i}}.pt", weights_only=False)
    torch.manual_seed(0)
    rebuilt = alf_lite.from_config({str(tmp_path)!r} + f"/{{i}}.gin")
    assert (repr(rebuilt), rebuilt.input_tensor_spec) == (repr(saved), saved.input_tensor_spec)
    torch.testing.assert_close(rebuilt.state_dict(), saved.state_dict(), rtol=0, atol=0)
    if i == 0:
        x = torch.randn(5, 3)
        torch.testing.assert_close(rebuilt(x), saved(x), rtol=0, atol=0)
""")


@pytest.mark.parametrize(
    "order", ["gin.torch.external_configurables, alf_lite", "alf_lite, gin.torch.external_configurables"]
)
def test_gins_own_torch_names_can_be_imported_too_and_torch_is_not_patched(order):
    python(f"""
import setuptools, torch  # setuptools supplies the distutils that gin.torch needs
before = torch.relu, torch.nn.Linear.__init__, torch.nn.ReLU.__init__, torch.nn.Module.__init__
import {order}
assert before == (torch.relu, torch.nn.Linear.__init__, torch.nn.ReLU.__init__, torch.nn.Module.__init__)
net = alf_lite.from_config([], '''
ensemble.n = 2
ensemble.network = @Sequential()
Sequential.steps = [@Cast(), @LeakyReLU(), @torch.nn.LeakyReLU()]
Cast.dtype = %torch.float64
torch.nn.LeakyReLU.negative_slope = 0.5
''')
assert net(-torch.ones(1, 2, 1))[0].tolist() == [[[-0.25], [-0.25]]]
""")
