"""A whole REDQ update compiles as one graph."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from alf_lite import (
    call_members,
    clip_grad_norm_,
    copy_member,
    make_parallel,
    networks,
    optim,
    polyak_update,
    reset_members,
)
from tests import probes
from tests.catalogue import ACTION, OBSERVATION

RATES = [0.001 * (i + 1) for i in range(10)]


@pytest.fixture(autouse=True)
def compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


class Agent:
    def __init__(self, lr, device="cpu"):
        critic = networks.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=(8,))
        self.critics = critic.make_parallel(10).to(device)
        self.targets = copy.deepcopy(self.critics)
        self.optimizer = optim.Adam(self.critics.parameters(), lr, eps=1e-4)

    def update(self, inputs, rewards, indices):
        with torch.no_grad():
            returns = rewards + 0.99 * call_members(self.targets, indices, inputs)[0].amin(1)
        loss = (self.critics(inputs)[0] - returns[:, None]).square().mean(0).sum()
        parameters = list(self.critics.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        clip_grad_norm_(self.critics, 1.0)
        self.optimizer.step()
        polyak_update(self.targets, self.critics, 0.1)
        return loss.detach()

    def state(self):
        return self.critics.state_dict(), self.targets.state_dict(), self.optimizer.state_dict()["state"]


def batch(device="cpu"):
    inputs = torch.randn(6, 4, device=device), torch.randn(6, 2, device=device)
    return inputs, torch.randn(6, device=device), torch.randperm(10, device=device)[:2]


@pytest.mark.parametrize("lr", [0.01, RATES], ids=["uniform", "per member"])
def test_one_graph_whatever_the_indices(lr):
    agent = Agent(lr)
    eager, counter = copy.deepcopy(agent), CompileCounterWithBackend("aot_eager")
    update = torch.compile(agent.update, backend=counter, fullgraph=True)
    for t in range(4):
        if t == 2:
            for each in (agent, eager):
                torch.manual_seed(1)
                reset_members(each.critics, [3], each.optimizer)
                copy_member(each.critics, 3, 4, each.optimizer)
                if lr is RATES:
                    each.optimizer.set_member_settings(4, lr=0.05)
        args = batch()
        probes.assert_close(update(*args), eager.update(*args))
    probes.assert_close(agent.state(), eager.state())
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
@pytest.mark.parametrize(("lr", "graphs"), [(torch.tensor(0.01), 1), (0.01, 2), (RATES, 2)], ids=["tensor", "one", "n"])
def test_a_schedule_recompiles_at_most_once(lr, graphs):
    weights = [nn.Parameter(torch.zeros(10)) for _ in range(2)]
    optimizers = [optim.Adam([weight], lr) for weight in weights]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    steps = torch.compile(lambda: optimizers[0].step(), backend="aot_eager", fullgraph=True), optimizers[1].step
    for t in range(4):
        for weight, step, scheduler in zip(weights, steps, schedulers, strict=True):
            weight.grad = torch.ones(10)
            with torch._dynamo.config.patch(error_on_recompile=t >= graphs):
                step()
            scheduler.step()
    torch.testing.assert_close(*weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("lr", [0.01, RATES, torch.tensor(0.01)], ids=["uniform", "per member", "tensor"])
def test_the_graph_has_nothing_on_the_host(lr):
    devices = []

    def look(graph, inputs):
        found = [node.meta.get("example_value") for node in graph.graph.nodes]
        devices.extend(value.device.type for value in tree_leaves(found) if isinstance(value, torch.Tensor))
        return graph

    agent = Agent(lr, "meta")
    torch.compile(agent.update, backend=look, fullgraph=True)(*batch("meta"))
    assert set(devices) == {"meta"}
    # The compiler makes no CUDA graph of code that writes to tensors which may move.
    assert all(t._dynamo_static_input_type for state in agent.optimizer.state.values() for t in state.values())


def test_compiled_and_eager_steps_alternate():
    weights = [nn.Parameter(torch.zeros(10)) for _ in range(2)]
    mixed, eager = (optim.Adam([weight], RATES) for weight in weights)
    compiled = torch.compile(lambda: mixed.step(), backend="aot_eager", fullgraph=True)
    for step in (mixed.step, compiled, compiled, mixed.step, compiled, mixed.step):
        weights[0].grad = weights[1].grad = torch.randn(10)
        step()
        eager.step()
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-8)


def test_a_step_that_was_recorded_still_compiles():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad, optimizer = torch.ones(2), optim.Adam([weight], 0.1)
    with FlopCounterMode(display=False):
        optimizer.step()
    step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    step()
    optimizer.set_member_settings(1, lr=0.5)
    step()
    assert weight.tolist() == pytest.approx([-0.3, -0.7])


def test_on_fake_tensors():
    agent = Agent(0.01)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for module in (agent.critics, agent.targets):
            module.load_state_dict({key: mode.from_tensor(t) for key, t in module.state_dict().items()}, assign=True)
        agent.optimizer = optim.Adam(agent.critics.parameters())
        assert agent.update(*batch()).fake_mode is mode


@pytest.mark.parametrize("name", ["FC-norms", "LSTMCell", "foreign-module_list", "FC-ensemble"])
def test_call_members_compiles_with_state_and_buffers(name):
    ensemble, _ = probes.build(name)
    twin, counter = copy.deepcopy(ensemble), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda i, *args: call_members(ensemble, i, *args), backend=counter, fullgraph=True)
    args = probes.draw(name, ensemble)
    for index in torch.tensor([[2, 0, 2], [-2, 1, 0]]):
        got = probes.observe(ensemble, args, lambda *args, i=index: compiled(i, *args))
        probes.assert_close(got, probes.observe(twin, args, lambda *args, i=index: call_members(twin, i, *args)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("index", [3, -4])
def test_a_compiled_call_refuses_an_index_out_of_range(index):
    ensemble = make_parallel(nn.Linear(1, 1), 3)
    compiled = torch.compile(lambda i: call_members(ensemble, i, torch.ones(1, 1, 1)), backend="eager", fullgraph=True)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(torch.tensor([index]))
