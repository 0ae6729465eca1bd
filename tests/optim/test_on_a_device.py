"""What a GPU would be asked to do: the operators, uploads and waits of an update, and replays of a recorded step.

The meta device takes the GPU's path and refuses to be read, so a synchronisation there is an error.
"""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from alf_lite import (
    TensorSpec,
    call_members,
    clip_grad_norm_,
    copy_member,
    make_parallel,
    networks,
    optim,
    polyak_update,
    reset_members,
    route,
)
from alf_lite.optim.resting import pick

N = 10
RATES = [0.001 * (i + 1) for i in range(N)]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
every_rate = pytest.mark.parametrize("lr", [0.01, RATES], ids=["uniform", "per member"])


class Counter(TorchDispatchMode):
    """Lists the operators that do work on the meta device. Views and allocations launch nothing."""

    def __init__(self):
        super().__init__()
        self.operators, self.uploads, self.waits = [], 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        devices = {t.device.type for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)}
        if "meta" in devices and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.operators.append(name)
            if name in ("_to_copy", "copy_") and "cpu" in devices:
                self.uploads += 1
                self.waits += not ((kwargs or {}).get("non_blocking") or args[2:] == (True,))
        return result


def count(function):
    with Counter() as counter:
        function()
    return counter


class Redq:
    def __init__(self, lr, device="meta"):
        critic = networks.CriticNetwork((TensorSpec((17,)), TensorSpec((6,))), joint_fc_layer_params=(32, 32))
        self.critics = critic.make_parallel(N).to(device)
        self.targets = copy.deepcopy(self.critics)
        self.optimizer = optim.Adam(self.critics.parameters(), lr, eps=1e-4)
        self.inputs = torch.randn(64, 17, device=device), torch.randn(64, 6, device=device)

    def update(self, chosen):
        with torch.no_grad():
            goal = call_members(self.targets, chosen, self.inputs)[0].amin(1, keepdim=True)
        self.optimizer.zero_grad()
        (self.critics(self.inputs)[0] - goal).square().mean().backward()
        self.optimizer.step()
        polyak_update(self.targets, self.critics, 0.005)


class RedqByHand:
    def __init__(self):
        shapes = [(N, 23, 32), (N, 1, 32), (N, 32, 32), (N, 1, 32), (N, 32, 1), (N, 1, 1)]
        self.weights = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        self.targets = [torch.empty(shape, device="meta") for shape in shapes]
        self.moments = [[torch.empty(shape, device="meta") for shape in shapes] for _ in range(2)]
        self.steps = [torch.empty((), device="meta") for _ in shapes]
        self.inputs = torch.empty(64, 17, device="meta"), torch.empty(64, 6, device="meta")

    def run(self, weights):
        h = torch.cat(self.inputs, 1).expand(len(weights[0]), -1, -1)
        for k in (0, 2, 4):
            h = torch.baddbmm(weights[k + 1], h.relu() if k else h, weights[k])
        return h

    def update(self, chosen):
        with torch.no_grad():
            index = chosen if isinstance(chosen, torch.Tensor) else torch.tensor(chosen).to("meta")
            goal = self.run([t.index_select(0, index) for t in self.targets]).amin(0)
        grads = torch.autograd.grad((self.run(self.weights) - goal).square().mean(), self.weights)
        with torch.no_grad():  # what torch.optim.Adam(fused=True) does, which refuses the meta device
            torch._foreach_add_(self.steps, 1)
            options = {
                "beta1": 0.9,
                "beta2": 0.999,
                "weight_decay": 0,
                "eps": 1e-8,
                "amsgrad": False,
                "maximize": False,
            }
            torch._fused_adam_(self.weights, grads, *self.moments, [], self.steps, lr=0.01, **options)
            torch._foreach_lerp_(self.targets, self.weights, 0.005)


@every_rate
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("chosen", [torch.empty(2, dtype=torch.int64, device="meta"), [7, 2]], ids=["device", "host"])
def test_the_redq_update_takes_no_more_operators_than_by_hand(lr, reset, chosen):
    agent = Redq(lr)
    if reset:
        reset_members(agent.critics, [3], agent.optimizer)
    agent.update(chosen)
    ours, by_hand = (count(functools.partial(each.update, chosen)) for each in (agent, RedqByHand()))
    assert len(ours.operators) <= len(by_hand.operators), (ours.operators, by_hand.operators)
    assert (ours.uploads <= isinstance(chosen, list), ours.waits) == (True, 0)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x, y):
        return self.norm(self.body(x)) * y, y


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("build", "inputs"), [(lambda: nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), 1), (Scaled, 2)]
)
def test_routing_uploads_its_indices_once(build, inputs, grad):
    ensemble, index = make_parallel(build, N).to("meta"), [0] * 2000 + [3, 3, 7, 7, 7]  # too uneven for one call
    rows, both = ([torch.empty(*shape, 3, device="meta")] * inputs for shape in [(len(index),), (5, 2)])
    for call in [lambda: route(ensemble, index, *rows), lambda: call_members(ensemble, [7, 2], *both)] * 2:
        with torch.set_grad_enabled(grad):
            counter = count(call)
        assert (counter.uploads, counter.waits) == (1, 0)


def with_gradients(lr, n=N, **settings):
    ensemble = make_parallel(nn.Sequential(*[nn.Linear(3, 3) for _ in range(3)]), n).to("meta")
    for parameter in ensemble.parameters():
        parameter.grad = torch.empty_like(parameter)
    return ensemble, optim.Adam(ensemble.parameters(), lr, **settings)


@pytest.mark.parametrize(("lr", "scaled"), [(0.01, 3), (RATES, 4)], ids=["uniform", "per member"])
def test_a_step_takes_two_operators(lr, scaled):
    ensemble, optimizer = with_gradients(lr)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(2):
        if lr is RATES:  # the first step after a change prepares the tensors of rates
            assert count(optimizer.step).uploads == 0
        assert len(count(lambda: (optimizer.step(), scheduler.step())).operators) == 2
        # This is what a GradScaler does, which has no meta form.
        optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")
        assert len(count(optimizer.step).operators) == scaled
        del optimizer.grad_scale, optimizer.found_inf
        reset_members(ensemble, [3], optimizer)


def test_members_whose_counts_may_differ_are_not_given_one_count():
    class Lengths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            lengths.extend([len(args[5])] if func is torch.ops.aten._fused_adam_.default else [])
            return func(*args, **(kwargs or {}))

    (ensemble, optimizer), lengths = with_gradients(0.01), []
    with Lengths():
        optimizer.step()
        optimizer.step()
        reset_members(ensemble[0], [3], optimizer)
        optimizer.step()
    assert lengths == [6, 6, 6 * N]


@pytest.mark.parametrize("settings", [{"eps": RATES}, {"weight_decay": RATES}, {"lr": torch.tensor(0.1)}], ids=str)
def test_no_step_uploads_anything(settings):
    ensemble, optimizer = with_gradients(**{"lr": 0.01} | settings)
    assert count(optimizer.step).uploads == 0
    pick(ensemble[0].weight, torch.empty(2, dtype=torch.int64, device="meta")).sum().backward()
    optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")
    assert count(optimizer.step).uploads == 0


def test_settings_and_counts_follow_the_module_to_its_device():
    ensemble = make_parallel(nn.Linear(1, 1), N)
    optimizer = optim.Adam(ensemble.parameters(), RATES)
    for parameter in ensemble.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
        parameter.grad = torch.empty_like(parameter)
    optimizer.step()
    assert optimizer.param_groups[0]["lr_scale"].is_meta and optimizer.state[ensemble.bias]["step"].is_meta
    assert count(optimizer.step).uploads == 0


@pytest.mark.parametrize("limit", [1.0, RATES, torch.ones(N, device="meta")], ids=["number", "list", "tensor"])
def test_clipping_takes_few_operators(limit):
    ensemble, _ = with_gradients(0.01)
    counter = count(lambda: clip_grad_norm_(ensemble, limit))
    assert len(counter.operators) <= 7
    assert (counter.uploads, counter.waits) == (limit is RATES, 0)


class Recording(TorchDispatchMode):
    """As a CUDA graph does, keeps the operators with their numbers and the memory that they use, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        made = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map(lambda value: made.get(id(value), value), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            made.update({id(old): new for old, new in pairs if isinstance(old, torch.Tensor)})


def record(function, device):
    """Runs ``function`` once, and returns what replays it."""
    if device == "cpu":
        with Recording() as recording:
            function()
        return recording.replay
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    graph.replay()
    return graph.replay


EVENTS = {
    10: lambda e, o, saved: o.set_member_settings(2, lr=0.05),
    20: lambda e, o, saved: reset_members(e, [1], o),
    30: lambda e, o, saved: o.set_member_settings(3, betas=(0.5, 0.6), eps=0.1, weight_decay=0.2),
    40: lambda e, o, saved: copy_member(e, 1, 0, o),
    50: lambda e, o, saved: o.param_groups[0].update(eps=0.01, weight_decay=0.0),
    60: lambda e, o, saved: o.load_state_dict(saved),
    70: lambda e, o, saved: o.set_member_settings(2, lr=0.02, eps=0.5),
}
SCHEDULES = {
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.99),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, 200),  # which also changes beta1
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("lr", "schedule"), [(0.01, "one cycle"), (RATES, "exponential"), (torch.tensor(0.01), "exponential")], ids=str
)
def test_a_recorded_step_replayed_100_times_equals_100_eager_steps(lr, schedule, device):
    def run(recorded):
        torch.manual_seed(0)
        ensemble = make_parallel(nn.Linear(3, 2), N).to(device, torch.float64)
        optimizer = optim.Adam(ensemble.parameters(), lr)
        scheduler, step, saved = SCHEDULES[schedule](optimizer), optimizer.step, None
        for parameter in ensemble.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for t in range(-4, 100):
            for parameter in ensemble.parameters():
                parameter.grad.normal_()
                if t > 80:  # half of the members are left out
                    parameter.grad.fill_(-0.0)
                    chosen = torch.tensor([0, 1, 2, 3, 5], device=device)
                    pick(parameter, chosen).sin().sum().backward()
            if t == -1 and recorded:
                step = record(optimizer.step, device)
            elif t == 75:  # an eager step between replays
                optimizer.step()
            else:
                step()
            scheduler.step()
            saved = copy.deepcopy(optimizer.state_dict()) if t == 15 else saved
            EVENTS.get(t, lambda *_: None)(ensemble, optimizer, saved)
        return ensemble.state_dict(), optimizer.state_dict()["state"], [optimizer.member_settings(i) for i in range(N)]

    tolerance = 1e-10 if device == "cpu" else 1e-6  # the fused CUDA kernel takes a rate that is a tensor as float32
    torch.testing.assert_close(run(recorded=True), run(recorded=False), rtol=tolerance, atol=tolerance)


@needs_cuda
@every_rate
def test_nothing_synchronises_on_cuda(lr):
    agent, scaler = Redq(lr, "cuda"), torch.amp.GradScaler()
    agent.update([7, 2])
    reset_members(agent.critics, [3], agent.optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        agent.update([7, 2])
        scaler.scale(agent.critics(agent.inputs)[0].mean()).backward()
        scaler.unscale_(agent.optimizer)
        norms = clip_grad_norm_(agent.critics, RATES)
        scaler.step(agent.optimizer)
        scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norms.isfinite().all()


@needs_cuda
@every_rate
@pytest.mark.parametrize("how", ["captured", "compiled"])
def test_the_whole_update_as_a_cuda_graph(lr, how):
    agent, chosen = Redq(lr, "cuda"), torch.tensor([7, 2], device="cuda")
    eager, update = copy.deepcopy(agent), functools.partial(agent.update, chosen)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        update()
    torch.cuda.synchronize()
    if how == "captured":
        update = record(update, "cuda")
    else:
        (update := torch.compile(update, mode="reduce-overhead"))()
    for t in range(-2, 100):
        if t >= 0:
            chosen.copy_(torch.randperm(N)[:2])
            torch.compiler.cudagraph_mark_step_begin()
            update()
        eager.update(chosen)
    torch.testing.assert_close(agent.critics.state_dict(), eager.critics.state_dict(), rtol=1e-2, atol=1e-3)
