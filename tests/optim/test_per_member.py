"""``optim.PerMember`` against the same optimisers on separate networks."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, Adagrad, AdamW, Muon, lr_scheduler

from alf_lite import copy_member, layers, make_parallel, member, optim, reset_members, stack

N = 3


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh())
        self.head = layers.FC(4, 2)

    def forward(self, x):
        return self.head(self.body(x))


class Counting(SGD):
    """Keeps its progress in the group, as Prodigy and the schedule-free optimisers do."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for p in group["params"]:
                p.grad = p.grad / group["k"]
        return super().step(closure)


def muon(module):
    matrices, others = ([p for p in module.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [Muon(matrices, 0.02), AdamW(others, 0.01)]


def by_type(module):
    norms = [p for part in module.modules() if isinstance(part, nn.LayerNorm) for p in part.parameters()]
    rest = [p for p in module.parameters() if all(p is not other for other in norms)]
    return AdamW([{"params": norms, "weight_decay": 0}, {"params": rest}], 0.01, weight_decay=0.5)


BUILDS = {
    "Muon": muon,
    "Adafactor": lambda m: Adafactor(m.parameters(), 0.05),
    "by type": by_type,
    "Adagrad": lambda m: Adagrad(m.parameters(), 0.1, lr_decay=0.3, initial_accumulator_value=0.2),
    "fused": lambda m: AdamW(m.parameters(), 0.01, fused=True),
    "progress in the group": lambda m: Counting(m.parameters(), 0.1, 0.9),
    "the head alone": lambda m: SGD(m.head.parameters(), 0.1, 0.9),
}


def as_list(built):
    return built if isinstance(built, list) else [built]


class Pair:
    """An ensemble under PerMember, and separate networks."""

    def __init__(self, build):
        self.build, self.plain = build, [Agent().double() for _ in range(N)]
        self.ensemble = stack(self.plain)
        self.optimizer = optim.PerMember(self.ensemble, build)
        self.stock = [as_list(build(module)) for module in self.plain]

    def step(self):
        x = torch.randn(5, N, 3, dtype=self.plain[0].head.weight.dtype)
        self.optimizer.zero_grad()
        self.ensemble(x).square().sum().backward()
        self.optimizer.step()
        for i, (module, optimizers) in enumerate(zip(self.plain, self.stock, strict=True)):
            module.zero_grad()
            module(x[:, i]).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(self.ensemble.state_dict(), stack(self.plain).state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", BUILDS)
def test_equals_separate_optimisers_through_a_copy_and_a_reset(name):
    pair = Pair(BUILDS[name])
    for step in range(6):
        if step == 2:
            reset_members(pair.ensemble, [1], pair.optimizer)
            pair.plain[1] = member(pair.ensemble, 1)
            pair.stock[1] = as_list(pair.build(pair.plain[1]))
        if step == 4:
            copy_member(pair.ensemble, 1, 2, pair.optimizer)
            pair.plain[2], pair.stock[2] = copy.deepcopy((pair.plain[1], pair.stock[1]))
        pair.step()


def test_a_reset_of_one_layer_leaves_the_state_of_the_others():
    pair = Pair(BUILDS["by type"])
    pair.step()
    reset_members(pair.ensemble.head, [0], pair.optimizer)
    pair.plain[0].load_state_dict(member(pair.ensemble, 0).state_dict())
    for p in pair.plain[0].head.parameters():
        del pair.stock[0][0].state[p]
    pair.step()


def test_members_keep_their_own_kinds_and_settings():
    kinds = iter([lambda p: SGD(p, 0.1, 0.9), lambda p: SGD(p, 0.2, 0.9), lambda p: AdamW(p, 0.3)])
    ensemble = make_parallel(nn.Linear(1, 1), N)
    optimizer = optim.PerMember(ensemble, lambda m: next(kinds)(m.parameters()))
    ensemble(torch.ones(1, N, 1)).sum().backward()
    optimizer.step()
    for target in (1, 2):
        copy_member(ensemble, 0, target, optimizer)
    before = ensemble.bias.detach().clone()
    optimizer.step()
    moves = (before - ensemble.bias).flatten().tolist()
    assert moves == pytest.approx([0.19, 0.38, 0.3 + 0.003 * before[2].item()], abs=1e-6)


@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
@pytest.mark.parametrize("make", [lambda o: lr_scheduler.StepLR(o, 1), lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9)])
def test_schedulers(make):
    pair = Pair(by_type)
    schedulers = [make(pair.optimizer), *(make(own[0]) for own in pair.stock)]
    for _ in range(3):
        pair.step()
        for scheduler in schedulers:
            scheduler.step()


def train(ensemble, optimizer):
    optimizer.zero_grad()
    ensemble(torch.ones(2, N, 3)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", ["Muon", "progress in the group"])
def test_checkpoints_and_copies_resume_bit_for_bit(name):
    runs = [(e := stack([Agent() for _ in range(N)]), optim.PerMember(e, BUILDS[name])) for _ in range(2)]
    train(*runs[0])
    torch.save([part.state_dict() for part in runs[0]], file := io.BytesIO())
    for part, saved in zip(runs[1], torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    runs += [copy.deepcopy(runs[0]), pickle.loads(pickle.dumps(runs[0]))]
    for run in runs:
        train(*run)
        torch.testing.assert_close(run[0].state_dict(), runs[0][0].state_dict(), rtol=0, atol=0)


def test_follows_weights_that_move():
    pair = Pair(lambda m: SGD(m.parameters(), 0.1))
    pair.step()
    for module in (pair.ensemble, *pair.plain):
        module.float()
    pair.step()
    for p in pair.ensemble.parameters():
        p.data = p.data.clone()
    pair.step()


@pytest.mark.parametrize("reduce", [lambda losses: losses, torch.sum])
def test_lbfgs_solves_each_members_own_problem(reduce):
    ensemble, x = make_parallel(nn.Linear(2, 1), N).double(), torch.randn(20, N, 2).double()
    y = x.sum(-1, keepdim=True) * torch.arange(N)[:, None]
    optimizer = optim.PerMember(ensemble, lambda m: torch.optim.LBFGS(m.parameters(), line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        losses = (ensemble(x) - y).square().mean((0, 2))
        losses.sum().backward()
        return reduce(losses.detach())

    optimizer.step(closure)
    assert ensemble.weight.flatten().tolist() == pytest.approx([0, 0, 1, 1, 2, 2], abs=1e-3)


def test_under_a_grad_scaler_and_the_compiler():
    ensemble = stack([Agent() for _ in range(N)])
    optimizer, scaler = optim.PerMember(ensemble, BUILDS["Adagrad"]), torch.amp.GradScaler("cpu", init_scale=8.0)
    twin, unscaled = copy.deepcopy((ensemble, optimizer))
    step = torch.compile(lambda: unscaled.step(), backend="eager")
    for _ in range(2):
        ensemble.zero_grad()
        scaler.scale(ensemble(torch.ones(2, N, 3)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        twin.zero_grad()
        twin(torch.ones(2, N, 3)).square().sum().backward()
        step()
    torch.testing.assert_close(ensemble.state_dict(), twin.state_dict())


def test_a_graph_from_before_the_step_is_refused():
    ensemble = make_parallel(nn.Linear(1, 1), N)
    ensemble.weight.grad, loss = torch.ones(N, 1, 1), ensemble.weight.square().sum()
    optim.PerMember(ensemble, lambda m: SGD(m.parameters(), fused=True)).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mistakes():
    def sgd(module):
        return SGD(module.parameters(), 0.1, 0.9)

    ensemble = make_parallel(nn.Linear(3, 1), N)
    with pytest.raises(TypeError, match="expected an ensemble"):
        optim.PerMember(nn.Linear(1, 1), sgd)
    with pytest.raises(TypeError, match="build must be a function"):
        optim.PerMember(ensemble, SGD)
    with pytest.raises(TypeError, match="must return a torch optimiser"):
        optim.PerMember(ensemble, lambda m: None)
    with pytest.raises(ValueError, match="only parameters of the member"):
        optim.PerMember(ensemble, lambda m: sgd(ensemble))
    optimizer = optim.PerMember(ensemble, sgd)
    train(ensemble, optimizer)
    before = copy.deepcopy(optimizer.state_dict())
    for other, message in [
        (sgd(ensemble), "not from alf_lite.optim.PerMember"),
        (optim.PerMember(make_parallel(nn.Linear(3, 1), 2), sgd), "has 2 members"),
        (optim.PerMember(ensemble, lambda m: SGD([m.bias])), "other parameter groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other.state_dict())
    with pytest.raises(TypeError, match="build a new one"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="none of this ensemble's"):
        copy_member(make_parallel(nn.Linear(3, 1), N), 0, 1, optimizer)
    torch.testing.assert_close(optimizer.state_dict()["members"], before["members"])


def test_clearing_the_state_reaches_every_member():
    ensemble = make_parallel(nn.Linear(2, 1), 3)
    optimizer = optim.PerMember(ensemble, lambda member: AdamW(member.parameters()))
    ensemble(torch.randn(4, 3, 2)).sum().backward()
    optimizer.step()
    assert len(optimizer.state) == 6
    optimizer.state.clear()
    assert [len(optimizer.optimizers(i)[0].state) for i in range(3)] == [0, 0, 0]
