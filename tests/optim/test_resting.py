"""A member that a call left out rests, as a separate network with no gradient does."""

import copy

import pytest
import torch
from torch import nn

from alf_lite import call_members, clip_grad_norm_, layers, make_parallel, member, optim, route, stack
from alf_lite.optim.resting import left_out, pick

N = 4
ADAM = {"lr": 0.1, "weight_decay": 0.1}
KINDS = {
    "Adam": (lambda e: optim.Adam(e.parameters(), **ADAM), lambda m: torch.optim.Adam(m.parameters(), **ADAM)),
    "AdamW, with rates": (
        lambda e: optim.Adam(e.parameters(), [0.1] * N, weight_decay=0.1, decoupled_weight_decay=True, amsgrad=True),
        lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True, **ADAM),
    ),
    "PerMember": (
        lambda e: optim.PerMember(e, KINDS["PerMember"][1]),
        lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.1),
    ),
}
# For each step, the calls whose gradients add up. None is a call of all the members.
STEPS = [[[0]], [[1, 1], [2]], [None], [[3]], [[0], None], [None, [2]], [[0, 1, 2, 3]], [[2]], [], [[1]]]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("factor", [1.0, 0.0, -0.0], ids=["gradients", "zeros", "minus zeros"])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_separate_networks(kind, factor, set_to_none):
    """A member that was called moves even if its gradient is zero."""
    plain = [nn.Linear(3, 2).double() for _ in range(N)]
    ensemble = stack(plain)
    optimizer, singles = KINDS[kind][0](ensemble), list(map(KINDS[kind][1], plain))
    for t, calls in enumerate(STEPS):
        for each in (optimizer, *singles):
            each.zero_grad(set_to_none)
        for indices in calls:
            chosen, weight = indices or range(N), factor if t > 2 else 1.0
            x = torch.rand(5, len(chosen), 3, dtype=torch.float64)
            (weight * (call_members(ensemble, indices, x) if indices else ensemble(x))).sum().backward()
            for position, i in enumerate(chosen):
                (weight * plain[i](x[:, position])).sum().backward()
        clip_grad_norm_(ensemble, 2.0)
        optimizer.step()
        for module, single in zip(plain, singles, strict=True):
            nn.utils.clip_grad_norm_(module.parameters(), 2.0)
            single.step()
        torch.testing.assert_close(ensemble.state_dict(), stack(plain).state_dict(), rtol=1e-9, atol=1e-11)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.log_std = nn.Linear(3, 2), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.body(x) * self.log_std.exp()


@pytest.mark.parametrize("build", [Policy, lambda: layers.Sequential(layers.FC(3, 8, torch.tanh), layers.FC(8, 2))])
@pytest.mark.parametrize(
    "call", [lambda e: route(e, [2, 0, 2], torch.ones(3, 3)), lambda e: call_members(e, [2, 0], torch.ones(3, 2, 3))]
)
def test_only_the_members_that_ran_move(build, call):
    ensemble = make_parallel(build, N)
    optimizer = optim.Adam(ensemble.parameters(), **ADAM)
    call(ensemble).sum().backward()
    optimizer.step()
    assert all(state["step"].tolist() == [1, 0, 1, 0] for state in optimizer.state.values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(N,), (N, 1), (N, 2, 3)], ids=str)
def test_the_mark_in_each_dtype(dtype, shape):
    weight = nn.Parameter(torch.ones(shape, dtype=dtype))
    pick(weight, torch.tensor([2, 0])).backward(-torch.zeros(2, *shape[1:], dtype=dtype))
    assert left_out(weight.grad).tolist() == [False, True, False, True]


def test_picking_has_every_derivative():
    weight, index = torch.randn(N, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 2])
    options = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(lambda w: pick(w, index).sin(), weight, **options)
    assert torch.autograd.gradgradcheck(lambda w: pick(w, index).sin(), weight)
    hessians = [torch.func.hessian(lambda w, f=f: f(w, index).sin().sum())(weight) for f in (pick, lambda w, i: w[i])]
    torch.testing.assert_close(*hessians)


def test_in_one_compiled_graph():
    def update(ensemble, optimizer, index):
        weights = list(ensemble.parameters())
        loss = call_members(ensemble, index, torch.ones(2, 2, 3)).square().sum()
        for weight, grad in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = grad
        optimizer.step()

    torch.compiler.reset()
    ensemble = stack([nn.Linear(3, 2) for _ in range(N)])
    run = ensemble, optim.Adam(ensemble.parameters(), **ADAM)
    eager, idle = copy.deepcopy(run), member(ensemble, 3)
    compiled = torch.compile(update, backend="aot_eager", fullgraph=True)
    for t, index in enumerate(torch.tensor([[0, 1], [2, 1], [2, 2]])):
        with torch._dynamo.config.patch(trace_autograd_ops=True, error_on_recompile=t > 0):
            compiled(*run, index)
        update(*eager, index)
    torch.testing.assert_close(ensemble.state_dict(), eager[0].state_dict())
    assert run[1].state[ensemble.bias]["step"].tolist() == [1, 2, 2, 0]
    assert torch.equal(ensemble.weight[3], idle.weight)
