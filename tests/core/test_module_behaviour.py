"""Everything that an ``nn.Module`` does, over the whole catalogue."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

from alf_lite import from_config, layers, make_parallel, member, networks, stack
from alf_lite.core.values import map_tensors, tensors_in
from tests.catalogue import CASES
from tests.probes import (
    LOOP_WARNING,
    assert_close,
    assert_equal,
    build,
    draw,
    every_third,
    in_double,
    observe,
    outputs,
    run_python,
    unless_torch_fails,
    values,
)
from tests.stored.make import CONFIGS

pytestmark = pytest.mark.filterwarnings(
    LOOP_WARNING, "ignore:Full backward hook is firing", "ignore:For backward hooks"
)
every_case = pytest.mark.parametrize("name", every_third(CASES))


def paths_called(module, args):
    called = set()
    for path, part in module.named_modules():
        part.register_forward_hook(lambda *_, path=path: called.add(path))
    module(*args)
    return called


@every_case
def test_forward_hooks_run_once_and_see_all_members(name):
    ensemble, args = build(name)
    twin, seen = copy.deepcopy(ensemble), []
    handles = [
        ensemble.register_forward_pre_hook(lambda module, given: seen.append((module, given))),
        ensemble.register_forward_hook(lambda module, given, result: seen.append((module, result))),
    ]
    wanted = outputs(twin, args)
    assert_close(outputs(ensemble, args), wanted)
    for handle in handles:
        handle.remove()
    ensemble(*args)
    assert [module for module, _ in seen] == [ensemble, ensemble]
    assert_equal(tensors_in(seen[0][1]), tensors_in(args))
    assert_close(values(seen[1][1]), wanted)


@every_case
def test_hooks_on_children_run_and_change_nothing(name):
    ensemble, args = build(name)
    twin, plain, called = copy.deepcopy(ensemble), member(ensemble, 0), set()
    for path, part in ensemble.named_modules():
        part.register_forward_pre_hook(lambda *_, path=path: called.add(path))
    assert_close(observe(ensemble, args), observe(twin, args))
    assert called == paths_called(plain, draw(name, plain))


MODELS = {
    "layers": lambda: layers.Sequential(layers.FC(4, 4, torch.relu), layers.FC(4, 4), layers.FC(4, 2)),
    "networks": lambda: networks.Sequential(layers.FC(4, 4, torch.relu), layers.FC(4, 4), layers.FC(4, 2)),
    "stock": lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)),
    "hand-written": lambda: Chain(),
}


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.third(self.second(self.first(x)))


@pytest.fixture(params=MODELS)
def chain(request, tuned):
    """An ensemble of three linear layers that has been called, with their paths and its input."""
    ensemble, x = make_parallel(MODELS[request.param](), 3), torch.randn(5, 3, 4, requires_grad=True)
    ensemble(x)
    return ensemble, [path for path, part in ensemble.named_modules() if hasattr(part, "weight")], x


def test_hooks_replace_the_input_and_output_of_a_child(chain):
    ensemble, paths, x = chain
    first, second, third = map(ensemble.get_submodule, paths)
    scale = torch.tensor([[1.0], [2.0], [3.0]])
    wanted = third(second(first(x) * scale) + scale)
    second.register_forward_pre_hook(lambda module, args: args[0] * scale)
    second.register_forward_hook(lambda module, args, y: y + scale)
    assert_close(outputs(ensemble, [x]), [wanted])


def test_backward_hooks_see_and_replace_the_gradients_of_a_child(chain):
    ensemble, paths, x = chain
    wanted, seen = observe(ensemble, [x])["input gradients"][0], []
    child = ensemble.get_submodule(paths[1])
    child.register_full_backward_pre_hook(lambda module, outgoing: seen.append(outgoing[0].shape))
    child.register_full_backward_hook(lambda module, incoming, outgoing: (incoming[0] * 2,))
    assert_close(observe(ensemble, [x])["input gradients"][0], wanted * 2)
    assert seen == [(5, 3, 4)]


def test_a_replaced_child_is_the_one_that_runs(chain):
    ensemble, paths, x = chain
    first, _, third = map(ensemble.get_submodule, paths)
    new = make_parallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), 3)
    ensemble.set_submodule(paths[1], new)
    assert_close(outputs(ensemble, [x]), [third(new(first(x)))])
    assert_close(outputs(member(ensemble, 1), [x[:, 1]]), [third(new(first(x)))[:, 1]])


@pytest.mark.parametrize("child", [nn.Linear(4, 4), make_parallel(nn.Linear(4, 4), 2)], ids=["plain", "two"])
def test_a_child_of_another_size_is_refused(chain, child):
    ensemble, paths, x = chain
    with pytest.raises(ValueError, match="ensemble of 3"):
        ensemble.set_submodule(paths[1], child)
        ensemble(x)


@every_case
def test_backward_hooks_on_the_ensemble(name):
    ensemble, args = build(name)
    twin, seen = copy.deepcopy(ensemble), Counter()
    for key, parameter in ensemble.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, key=key: seen.update([key]))
    ensemble.register_full_backward_hook(lambda *_: seen.update(["module"]))
    assert_close(observe(ensemble, args), observe(twin, args))
    result = twin(*map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point()), args))
    hooked = any(getattr(y, "requires_grad", False) for y in (result if isinstance(result, tuple) else [result]))
    assert seen.pop("module", 0) == hooked  # torch sees only the tensors at the top of a result
    assert seen == Counter(key for key, p in twin.named_parameters() if p.grad is not None)


@every_case
def test_train_and_eval_reach_every_part(name):
    ensemble, args = build(name)
    plain = member(ensemble, 0)
    ensemble(*args)
    for mode in (False, True):
        assert ensemble.train(mode) is ensemble
        assert [part.training for part in ensemble.modules()] == [part.training for part in plain.train(mode).modules()]
    rebuilt = stack([member(ensemble, i).eval() for i in range(3)])
    assert_close(outputs(ensemble.eval(), args), outputs(rebuilt, args))


@every_case
def test_double(name):
    ensemble, args = build(name)
    ensemble(*args)
    reference = stack([in_double(member(ensemble, i), ())[0] for i in range(3)])
    ensemble, args = in_double(ensemble, args)
    assert {t.dtype for t in (*ensemble.parameters(), *ensemble.buffers()) if t.is_floating_point()} <= {torch.float64}
    torch.testing.assert_close(observe(ensemble, args), observe(reference, args))


@every_case
def test_the_meta_device(name):
    def on_meta(module, args):
        return outputs(module.to("meta"), map_tensors(lambda x: x.to("meta"), args))

    ensemble, args = build(name)
    wanted = outputs(ensemble, args)
    with unless_torch_fails(name, lambda plain: on_meta(plain, draw(name, plain))):
        got = on_meta(ensemble, args)
    assert [(y.shape, y.dtype, y.device.type) for y in got] == [(y.shape, y.dtype, "meta") for y in wanted]


@pytest.mark.parametrize("model", MODELS)
def test_an_ensemble_built_on_the_meta_device_takes_a_checkpoint(model):
    source, x = make_parallel(MODELS[model](), 3), torch.randn(5, 3, 4)
    with torch.device("meta"):
        assigned, filled = (make_parallel(MODELS[model](), 3) for _ in range(2))
    assert all(p.is_meta for p in assigned.parameters())
    assigned.load_state_dict(source.state_dict(), assign=True)
    filled.to_empty(device="cpu").load_state_dict(source.state_dict())
    for ensemble in (assigned, filled):
        assert_equal(observe(ensemble, [x]), observe(source, [x]))


@every_case
def test_zero_grad_apply_named_modules_and_repr(name):
    ensemble, args = build(name)
    observe(ensemble, args)
    ensemble.zero_grad()
    assert all(p.grad is None for p in ensemble.parameters())
    visited = []
    assert ensemble.apply(lambda part: visited.append(type(part))) is ensemble
    wanted = []
    member(ensemble, 0).apply(lambda part: wanted.append(type(part)))
    assert visited == wanted * 3
    plain = CASES[name].build()
    if isinstance(plain, nn.Module):
        assert list(dict(ensemble.named_modules())) == list(dict(plain.named_modules()))
    assert "n=3" in repr(ensemble)


@every_case
def test_a_deep_copy_is_equal_and_separate(name):
    ensemble, args = build(name)
    observe(ensemble, args)
    twin = copy.deepcopy(ensemble)
    ensemble.zero_grad()
    before = copy.deepcopy(dict(ensemble.named_buffers()))
    got = observe(twin, args)
    assert all(p.grad is None for p in ensemble.parameters())
    assert_equal(dict(ensemble.named_buffers()), before)
    assert_equal(got, observe(ensemble, args))


UNPICKLE = """
import pickle, sys, warnings
warnings.simplefilter("ignore")
with open(sys.argv[1], "rb") as file:
    saved = pickle.load(file)
from alf_lite import member
from tests.probes import observe
results = {}
for name, data in saved.items():
    ensemble, args = pickle.loads(data)
    results[name] = observe(ensemble, args), type(member(ensemble, 0)), member(ensemble, 0).state_dict()
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""


def test_pickles_run_in_a_fresh_process(tmp_path):
    built, saved, wanted = {name: build(name) for name in CASES}, {}, {}
    for config in CONFIGS:  # the other process has none of these bindings
        inputs = torch.load(config.with_suffix(".pt"))["inputs"]
        built[config.name] = from_config(config), [map_tensors(lambda x: x[0], inputs)]
    for name, (ensemble, args) in built.items():
        ensemble(*args)
        saved[name] = pickle.dumps((ensemble, args))
        wanted[name] = observe(ensemble, args), type(member(ensemble, 0)), member(ensemble, 0).state_dict()
    path = tmp_path / "ensembles.pickle"
    path.write_bytes(pickle.dumps(saved))
    run_python("-c", UNPICKLE, path)
    got = pickle.loads(path.read_bytes())
    assert {name: found[1] for name, found in got.items()} == {name: found[1] for name, found in wanted.items()}
    assert_close(
        {name: found[::2] for name, found in got.items()}, {name: found[::2] for name, found in wanted.items()}
    )
