"""Whatever changes between two calls, no plan or view from before it is used."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from alf_lite import (
    Shared,
    call_members,
    layers,
    make_parallel,
    member,
    networks,
    polyak_update,
    register_kernel,
    route,
)
from alf_lite.core import axes
from alf_lite.core.guards import MAX_PLANS
from alf_lite.core.plans import Planner
from alf_lite.core.registry import KERNELS
from alf_lite.core.values import map_tensors
from tests.by_member import Custom
from tests.catalogue import ACTION, CASES, OBSERVATION
from tests.probes import LOOP_WARNING, assert_close, assert_equal, build, draw, in_double, observe, outputs, values

pytestmark = pytest.mark.filterwarnings(LOOP_WARNING)


class Scene:
    """An ensemble and the way in which it is called. Each ``change_`` method alters one thing."""

    def __init__(self, name):
        self.name, (self.ensemble, self.args) = name, build(name)
        self.context, self.calls = contextlib.nullcontext, 0
        self.last = list(self.ensemble.modules())[-1]

    def change_data(self):
        for parameter in self.ensemble.parameters():
            parameter.data = (parameter.data * 0.9).mT.contiguous().mT if parameter.ndim > 2 else parameter.data * 0.9

    def change_parameters(self):
        self.ensemble.load_state_dict(
            {k: (t * 0.9).to(t.dtype).contiguous() for k, t in self.ensemble.state_dict().items()}, assign=True
        )

    def change_requires_grad(self):
        for parameter in list(self.ensemble.parameters())[::2]:
            parameter.requires_grad_(False)

    def change_attributes(self):
        for part in self.ensemble.modules():
            for name, value in {"eps": 0.1, "scale": 0.5, "activation": torch.sigmoid, "negative_slope": 0.3}.items():
                if vars(part).get(name) is not None:
                    setattr(part, name, value)

    def change_child(self):
        for path, part in list(self.ensemble.named_modules())[1:][-1:]:
            new = copy.deepcopy(part)
            for parameter in new.parameters():
                parameter.data.neg_()
            self.ensemble.set_submodule(path, new)
            self.last = new

    def change_mode_of_a_part(self):
        self.last.train(not self.last.training)

    def change_mode(self):
        self.ensemble.train(not self.ensemble.training)

    def change_shape(self):
        self.args = draw(self.name, self.ensemble, 2)

    def change_strides(self):
        self.args = map_tensors(lambda x: x.transpose(0, -1).contiguous().transpose(0, -1), self.args)

    def change_grad_mode(self):
        self.context = torch.no_grad

    def change_autocast(self):
        self.context = lambda: torch.autocast("cpu", torch.bfloat16)

    def change_dtype(self):
        self.context = contextlib.nullcontext
        self.ensemble, self.args = in_double(self.ensemble, self.args)

    def change_hook(self):
        self.last.register_forward_hook(doubling)


def doubling(module, args, result):
    return result * 2 if isinstance(result, torch.Tensor) and result.is_floating_point() else None


def result_of(scene, module):
    def call(*args):
        result = module(*args)
        flags.extend(y.requires_grad for y in values(result))
        return result

    flags = []
    try:
        with scene.context():
            return observe(module, scene.args, call) if torch.is_grad_enabled() else outputs(call, scene.args), flags
    except (RuntimeError, NotImplementedError) as error:
        if "BFloat16" not in str(error):  # some of torch's operators lack it
            raise
        return None


@pytest.mark.parametrize("name", CASES)
def test_no_stale_plan(name):
    scene = Scene(name)
    result_of(scene, scene.ensemble)
    for change in [method for method in vars(Scene) if method.startswith("change_")]:
        if change == "change_hook":  # members have none of the ensemble's hooks, so they are compared before that
            check_against_members(scene)
        getattr(scene, change)()
        scene.ensemble.zero_grad()
        wanted = result_of(scene, copy.deepcopy(scene.ensemble))
        torch.testing.assert_close(
            result_of(scene, scene.ensemble), wanted, equal_nan=True, msg=f"{change}: {{}}".format
        )


def check_against_members(scene):
    ensemble = scene.ensemble.eval()
    outputs(ensemble, scene.args)
    plain, got = member(ensemble, 1), ensemble(*scene.args)
    own = axes.map_arguments(ensemble, lambda x, axis: x.select(axis + 1, 1).clone(), scene.args, {})[0]
    if not CASES[scene.name].random:
        got = axes.map_results(ensemble, lambda y, axis: y.select(min(axis + 1, y.ndim - 1), 1), got)
        assert_close(values(got), values(plain(*own)))


MODELS = {
    "network": lambda: networks.EncodingNetwork(OBSERVATION, fc_layer_params=(5, 4), use_fc_ln=True),
    "layers": lambda: layers.Sequential(layers.FC(4, 5, torch.relu), layers.Branch(layers.FC(5, 4), torch.neg)),
    "stock": lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Sequential(nn.Linear(5, 4), nn.Softmax(1))),
    "hand-written": lambda: Custom(lambda m, x, *_: m.fc(m.fc(x).relu())),
}
every_model = pytest.mark.parametrize("model", MODELS)


@pytest.mark.parametrize("model", ["network", "layers", "stock"])
def test_a_call_of_the_same_kind_is_not_planned_again(model, monkeypatch):
    ensemble, x, plans = make_parallel(MODELS[model], 3), torch.randn(2, 3, 4), []
    wanted = outputs(ensemble, [x]), values(call_members(ensemble, [1], x[:, :1]))
    monkeypatch.setattr(Planner, "__init__", lambda *args: plans.append(args))
    assert_equal((outputs(ensemble, [x]), values(call_members(ensemble, [1], x[:, :1]))), wanted)
    assert not plans


def dual(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones_like(x))))


def hooked(call, x):
    with nn.modules.module.register_module_forward_hook(doubling):
        return call(x)


WAYS = {
    "forward mode": dual,
    "global hook": hooked,
    "vmap": lambda call, x: torch.vmap(lambda scale: call(x) * scale)(torch.ones(2)),
    "make_fx": lambda call, x: make_fx(lambda x: call(x))(x)(x + 1),
    "trace": lambda call, x: torch.jit.trace(call, x)(x[:1] + 1),
    "autocast": lambda call, x: torch.autocast("cpu", torch.bfloat16)(call)(x),
    "inference mode": lambda call, x: torch.inference_mode()(call)(x),
    "another offset": lambda call, x: call(torch.cat([x, x + 1])[2:]),
    "negative bit": lambda call, x: call(torch._neg_view(x)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_the_latest_plan_is_not_taken_for_a_call_in_another_way(way, dtype):
    ensemble = (
        networks.ValueNetwork(OBSERVATION, fc_layer_params=(5, 4)).make_parallel(3).to(dtype).requires_grad_(False)
    )
    fresh, x = copy.deepcopy(ensemble), torch.randn(2, 4, dtype=dtype)
    ensemble(x), ensemble(x)
    assert_close(*[WAYS[way](lambda x, net=net: net(x)[0], x) for net in (ensemble, fresh)])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_after_an_ordinary_one_is_an_error():
    ensemble, x = make_parallel(MODELS["network"], 3), torch.ones(2, 4)
    ensemble(x), ensemble(x)
    with pytest.raises(RuntimeError, match="NestedTensor"):
        ensemble(torch.nested.nested_tensor(list(x)))


def test_a_hand_written_module_keeps_its_views_and_runs_its_python():
    seen = []
    ensemble = make_parallel(lambda: Custom(lambda m, x: seen.append(m) or m.fc(x)), 3)
    for _ in range(2):
        ensemble(torch.ones(2, 3, 4))
    assert len(seen) == 2 and seen[0] is seen[1]


@every_model
def test_plans_are_bounded_and_are_not_copied(model):
    ensemble = make_parallel(MODELS[model], 3)
    for size in range(1, 2 * MAX_PLANS):
        ensemble(torch.ones(size, 3, 4), *[f"text{size}"] * (model == "hand-written"))
    assert 0 < len(ensemble._plans) <= MAX_PLANS
    twins = [copy.deepcopy(ensemble), member(ensemble, 0)]
    for twin in twins if model == "hand-written" else [*twins, pickle.loads(pickle.dumps(ensemble))]:
        assert not any(vars(part).get("_plans") for part in twin.modules())


@every_model
def test_plans_keep_no_weights_alive(model):
    gc.disable()
    try:
        ensemble = make_parallel(MODELS[model], 3)
        ensemble(torch.ones(2, 3, 4))
        call_members(ensemble, [1], torch.ones(2, 1, 4))
        gc.collect()
        weights = [weakref.ref(parameter) for parameter in ensemble.parameters()]
        del ensemble
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_the_kernel_for_a_shared_input_that_learns_keeps_no_weights_alive():
    ensemble = make_parallel(lambda: Custom(lambda m, x: m.fc(x)), 3)
    gc.collect()
    gc.disable()
    try:
        ensemble(Shared(torch.ones(2, 4, requires_grad=True)))
        weight = weakref.ref(ensemble.fc.weight)
        del ensemble
        assert weight() is None
    finally:
        gc.enable()


@every_model
def test_threads_share_an_ensemble(model):
    ensemble, inputs, wrong = make_parallel(MODELS[model], 3), torch.randn(3, 2, 3, 4), []
    wanted = [values(ensemble(x)) for x in inputs]

    def work(i):
        for _ in range(40):
            whole, part = values(ensemble(inputs[i])), values(call_members(ensemble, [i], inputs[i][:, [i]]))
            pairs = zip([*whole, *part], [*wanted[i], *[y[:, [i]] for y in wanted[i]]], strict=True)
            wrong.append(not all(torch.allclose(a, b, atol=1e-6) for a, b in pairs))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 120


def test_a_kernel_that_is_registered_later_is_used(monkeypatch):
    ensemble, x = make_parallel(MODELS["stock"], 3), torch.ones(2, 3, 4)
    ensemble(x)
    monkeypatch.setitem(KERNELS, nn.Softmax, KERNELS[nn.Softmax])
    register_kernel(nn.Softmax)(lambda ensemble, x: torch.full_like(x, 7))
    assert (ensemble(x) == 7).all()


@pytest.mark.parametrize("kind", [nn.Linear, nn.ReLU, nn.Sequential])
@pytest.mark.parametrize(
    "build",
    [
        MODELS["stock"],
        MODELS["hand-written"],
        lambda: nn.Linear(4, 2),
        lambda: layers.Sequential(layers.FC(4, 4), nn.ReLU(), nn.Linear(4, 2)),
        lambda: Custom(lambda m, x: m.body(x), body=MODELS["stock"]()),
    ],
)
def test_a_stock_forward_that_is_patched_later_is_used(build, kind, monkeypatch):
    ensemble, x, old = make_parallel(build, 3), torch.randn(2, 3, 4), kind.forward
    ensemble(x), call_members(ensemble, [1], x[:, 1:2])
    monkeypatch.setattr(kind, "forward", lambda self, x: old(self, x) + 1)
    wanted = member(ensemble, 1)(x[:, 1])
    assert_close([ensemble(x)[:, 1], call_members(ensemble, [1], x[:, 1:2])[:, 0]], [wanted, wanted])


def test_steps_after_foreign_code_take_whatever_it_returns():
    sizes = iter([2, 5, 1])
    ensemble = layers.Sequential(lambda x: x[: next(sizes)], layers.FC(4, 3), layers.FC(3, 1), layers.Reshape(()))
    ensemble, x = ensemble.make_parallel(3), torch.randn(5, 3, 4)
    for size in (2, 5, 1):
        assert_close(ensemble(x), ensemble[2](ensemble[1](x[:size]))[..., 0])


def test_shared_input_by_plan_has_the_gradient_of_all_members():
    critics = networks.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=(5,)).make_parallel(3)
    for _ in range(2):
        x = torch.randn(4, 4), torch.randn(4, 2, requires_grad=True)
        totals = critics(x)[0].sum(), sum(member(critics, i)(x)[0].sum() for i in range(3))
        assert_close(*[torch.autograd.grad(total, x[1]) for total in totals])


@pytest.mark.parametrize(
    "build",
    [
        *MODELS.values(),
        lambda: nn.Linear(4, 2),
        lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 1)),
        lambda: networks.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(4, 5)), layers.FC(5, 1), layers.Reshape(())),
        lambda: layers.Sequential(layers.FC(4, 4), lambda x: x.flip(1), layers.FC(4, 2)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmin(1), nn.Linear(4, 2)),
        lambda: networks.ActorDistributionNetwork(OBSERVATION, ACTION, fc_layer_params=(5,)),
        lambda: networks.ActorDistributionNetwork(OBSERVATION, ACTION, state_dependent_std=True),
    ],
)
@torch.no_grad()
def test_weights_that_are_read_in_place_are_the_chosen_members(build):
    ensemble, x, order, index = make_parallel(build, 3), torch.randn(4, 3, 4), [2, 0, 1], torch.tensor([2, 0, 2, 1])
    whole = values(ensemble(x))
    for _ in range(2):  # as many members as there are, so that no shape would show a mistake
        assert_close(values(call_members(ensemble, order, x[:, order])), [y[:, order] for y in whole])
        assert_close(values(route(ensemble, index, x[range(4), index])), [y[range(4), index] for y in whole])


def test_polyak_update_follows_replaced_tensors():
    target, source, other = (make_parallel(MODELS["stock"], 3) for _ in range(3))
    polyak_update(target, source, 0.5)
    source[0].weight = nn.Parameter(torch.zeros(3, 5, 4))
    for given in (source, other):
        wanted = target[0].weight.lerp(given[0].weight, 0.5)
        polyak_update(target, given, 0.5)
        assert_close(target[0].weight, wanted)
    with pytest.raises(ValueError, match="needs like modules"):
        polyak_update(target, other.double(), 0.5)
