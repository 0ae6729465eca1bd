"""Selecting, overwriting, resetting, averaging and clipping single members."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from alf_lite import (
    call_members,
    clip_grad_norm_,
    copy_member,
    flat_parameters,
    join,
    layers,
    load_flat_parameters,
    load_members,
    make_parallel,
    member,
    optim,
    polyak_update,
    reset_members,
    select,
    set_member,
    stack,
)
from alf_lite.core.graph import all_tensors
from tests import probes
from tests.by_member import Custom
from tests.catalogue import CASES
from tests.members.test_routing import Counter, facts
from tests.probes import every_third

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
every_case = pytest.mark.parametrize("name", every_third(CASES, 1))

STOCK = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"initial_accumulator_value": 0.3},
    "Adadelta": {},
    "Rprop": {},
    "Adam": {},
    "AdamW": {"amsgrad": True, "maximize": True},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "ASGD": {},
}


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))


def tensors(module, index=...):
    return {path: tensor.detach()[index].clone() for path, tensor in all_tensors(module)}


def used(name):
    """An ensemble whose members differ in their buffers too, with gradients."""
    ensemble, args = probes.build(name)
    probes.observe(ensemble, args)
    return ensemble


def step(module, optimizer, gradients=None):
    for i, parameter in enumerate(module.parameters()):
        parameter.grad = torch.randn_like(parameter) if gradients is None else gradients[i].clone()
    optimizer.step()


@every_case
def test_select_set_and_copy(name):
    ensemble = used(name)
    before, objects = tensors(ensemble), list(ensemble.parameters())
    chosen = select(ensemble, [2, -3, 2])
    probes.assert_equal(tensors(chosen), {path: tensor[[2, 0, 2]] for path, tensor in before.items()})
    assert [p.requires_grad and p.is_leaf for p in chosen.parameters()] == [p.requires_grad for p in objects]
    first = member(ensemble, 0)
    copy_member(ensemble, 2, 0)
    set_member(ensemble, 1, first)
    probes.assert_equal(tensors(ensemble), tensors(chosen))
    assert list(map(id, ensemble.parameters())) == list(map(id, objects))
    args = probes.draw(name, ensemble)
    probes.assert_close(probes.outputs(ensemble, args), probes.outputs(chosen, args))


@every_case
def test_reset_draws_what_make_parallel_would(name):
    plain = CASES[name].build()
    ensemble = make_parallel(plain, 3)
    with torch.no_grad():
        for tensor in ensemble.state_dict().values():
            tensor.add_(1)
    others = tensors(ensemble, [0, 2])
    torch.manual_seed(1)
    reset_members(ensemble, [1, 1])
    torch.manual_seed(1)
    probes.assert_equal(tensors(ensemble, 1), tensors(make_parallel(plain, 1), 0))
    probes.assert_equal(tensors(ensemble, [0, 2]), others)


@every_case
def test_flat_parameters_polyak_and_clipping(name):
    ensemble = used(name)
    flat = flat_parameters(ensemble).detach()
    target = select(ensemble, [1, 2, 0])
    load_flat_parameters(target, flat + 1)
    polyak_update(target, ensemble, 0.25)
    probes.assert_close(flat_parameters(target), flat + 0.75)
    probes.assert_equal(list(target.buffers()), list(ensemble.buffers()))
    members = [list(member(ensemble, i).parameters()) for i in range(3)]
    for i, parameters in enumerate(members):
        for own, whole in zip(parameters, ensemble.parameters(), strict=True):
            own.grad = None if whole.grad is None else whole.grad[i].clone()
    norms = clip_grad_norm_(ensemble, [0.1, 1.0, math.inf])
    for i, (parameters, limit) in enumerate(zip(members, [0.1, 1.0, math.inf], strict=True)):
        assert torch.equal(flat[i], parameters_to_vector(parameters or [torch.empty(0)]))
        probes.assert_close(norms[i], nn.utils.clip_grad_norm_(parameters or [torch.empty(0)], limit))
        probes.assert_close([probes.gradient(p)[i] for p in ensemble.parameters()], [*map(probes.gradient, parameters)])


def test_a_hundred_steps_equal_separately_trained_networks():
    rates, limits = [0.01, 0.003, 0.03, 0.001], [0.1, 1.0, 0.5, 100.0]
    members = [nn.Sequential(layers.FC(3, 5, torch.tanh, use_bn=True), nn.Linear(5, 1)).double() for _ in rates]
    singles = [torch.optim.Adam(m.parameters(), lr) for m, lr in zip(members, rates, strict=True)]
    ensemble = stack(members)
    optimizer = optim.Adam(ensemble.parameters(), rates)
    for t in range(100):
        if t == 30:
            reset_members(ensemble, [1], optimizer)
            members[1] = member(ensemble, 1)
            singles[1] = torch.optim.Adam(members[1].parameters(), rates[1])
        if t == 60:
            copy_member(ensemble, 1, 3, optimizer)
            members[3], singles[3] = copy.deepcopy((members[1], singles[1]))
            singles[3].param_groups[0]["lr"] = rates[3]
        x = torch.randn(8, 4, 3, dtype=torch.float64)
        y = x.sum(-1, keepdim=True).sin()
        optimizer.zero_grad()
        (ensemble(x) - y).square().mean(0).sum().backward()
        clip_grad_norm_(ensemble, limits)
        optimizer.step()
        for i, (plain, single) in enumerate(zip(members, singles, strict=True)):
            single.zero_grad()
            (plain(x[:, i]) - y[:, i]).square().mean().backward()
            nn.utils.clip_grad_norm_(plain.parameters(), limits[i])
            single.step()
    torch.testing.assert_close(ensemble.state_dict(), stack(members).state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", STOCK)
def test_a_copy_goes_on_like_its_source_under_a_stock_optimiser(name):
    ensemble = make_parallel(mlp(), 3).double()
    optimizer = getattr(torch.optim, name)(ensemble.parameters(), **STOCK[name])
    for _ in range(3):
        step(ensemble, optimizer)
    reset_members(ensemble, [0, 1], optimizer)
    for source, target in [(2, 1), (0, 2)]:
        copy_member(ensemble, source, target, optimizer)
    step(ensemble, optimizer, [torch.randn_like(p[0]).expand_as(p) for p in ensemble.parameters()])
    torch.testing.assert_close(tensors(ensemble, 2), tensors(ensemble, 0), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, STOCK[name]) for name in ("SGD", "RMSprop", "Adagrad", "Adadelta", "Rprop", "Adam", "AdamW")]
    + [("Adam", {"fused": True}), ("Adam", {"foreach": True, "weight_decay": 0.1})],
    ids=str,
)
def test_the_step_after_a_reset_is_a_fresh_stock_optimisers(name, settings):
    ensemble = make_parallel(mlp(), 3).double()
    optimizer = getattr(torch.optim, name)(ensemble.parameters(), **settings)
    for _ in range(3):
        step(ensemble, optimizer)
    for state in optimizer.state.values():
        state.get("step", torch.zeros(())).fill_(10_000)
    twin, untouched = copy.deepcopy((ensemble, optimizer))
    reset_members(ensemble, [1], optimizer)
    optimizer.zero_grad()
    optimizer.step()  # a step that is skipped does not count
    plain, gradients = member(ensemble, 1), [torch.randn_like(p) for p in ensemble.parameters()]
    step(ensemble, optimizer, gradients)
    step(twin, untouched, gradients)
    step(plain, getattr(torch.optim, name)(plain.parameters(), **settings), [g[1] for g in gradients])
    torch.testing.assert_close(tensors(ensemble, 1), tensors(plain), rtol=1e-10, atol=1e-12)
    probes.assert_equal(tensors(ensemble, [0, 2]), tensors(twin, [0, 2]))


def test_loading_a_checkpoint_undoes_a_reset():
    ensemble = make_parallel(mlp(), 3)
    optimizer = torch.optim.Adam(ensemble.parameters())
    step(ensemble, optimizer)
    twin, untouched = copy.deepcopy((ensemble, optimizer))
    reset_members(ensemble, None, optimizer)
    ensemble.load_state_dict(twin.state_dict())
    optimizer.load_state_dict(copy.deepcopy(untouched.state_dict()))
    for pair in (ensemble, optimizer), (twin, untouched):
        step(*pair, [torch.ones_like(p) for p in twin.parameters()])
    probes.assert_equal(tensors(ensemble), tensors(twin))


@pytest.mark.parametrize("kind", [optim.Adam, torch.optim.Adam])
@pytest.mark.parametrize("cure", [lambda e, o: reset_members(e, [1], o), lambda e, o: set_member(e, 1, mlp(), o)])
def test_a_diverged_member_recovers(kind, cure):
    ensemble = make_parallel(mlp(), 3)
    optimizer = kind(ensemble.parameters())
    ensemble(torch.randn(4, 3, 3).index_fill(1, torch.tensor(1), torch.nan)).sum().backward()
    assert clip_grad_norm_(ensemble, 1.0).isnan().tolist() == [False, True, False]
    optimizer.step()
    cure(ensemble, optimizer)
    optimizer.step()
    assert all(tensor.isfinite().all() for tensor in tensors(ensemble).values())


def test_heads_on_a_shared_trunk():
    model = nn.Sequential(nn.Linear(3, 3), layers.Replicate(3), make_parallel(nn.Linear(3, 1), 3))
    optimizer = optim.Adam(model.parameters())
    step(model, optimizer)
    reset_members(model[2], [0], optimizer)
    assert [optimizer.state[part.weight]["step"].tolist() for part in (model[0], model[2])] == [[1, 1, 1], [0, 1, 1]]


def test_reset_uses_init():
    ensemble = make_parallel(nn.Linear(1, 1), 3, init=lambda m: m.weight.fill_(1))
    load_flat_parameters(ensemble, torch.zeros(3, 2))
    reset_members(ensemble, [0])
    reset_members(ensemble, [2], init=lambda m: m.weight.fill_(2))
    reset_members(ensemble, [])
    assert ensemble.weight.flatten().tolist() == [1, 0, 2]


def test_attributes_that_differ_between_members():
    ensemble = stack([Counter() for _ in range(3)])
    for size in (1, 2):
        call_members(ensemble, [0], torch.ones(size, 1, 1))
    busy, idle = (2, [1, 2], [1, 1], 3), (0, [], [0], 0)
    assert facts(select(ensemble, [1, 0])) == [idle, busy]
    copy_member(ensemble, 0, 2)
    set_member(ensemble, 0, Counter())
    assert facts(ensemble) == [idle, idle, busy]
    reset_members(ensemble, [2])
    assert ensemble.total.tolist() == [0, 0, 0]


class ActNorm(nn.Module):
    """Sets its scale from the first batch that it sees, and remembers that in several ways."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
        self.ready, self.sizes, self.last, self.gain = False, [], None, 1.0

    def forward(self, x):
        if not self.ready:
            self.scale.data.copy_(1 / x.std(0))
            self.ready, self.first = True, x.sum()
        self.sizes.append(len(x))
        self.last = x.detach()
        return x * self.scale * self.gain


@pytest.mark.parametrize("source", [ActNorm, ActNorm(), None], ids=["constructor", "instance", "stack"])
def test_a_reset_forgets_what_forward_set(source):
    ensemble = make_parallel(source, 3) if source else stack([ActNorm() for _ in range(3)])
    ensemble(torch.randn(8, 3, 2))
    reset_members(ensemble, [1])
    new, old = member(ensemble, 1), member(ensemble, 2)
    assert (new.ready, new.sizes, new.last, hasattr(new, "first")) == (False, [], None, False)
    assert (old.ready, old.sizes, old.last.shape, old.first.shape) == (True, [8], (8, 2), ())
    x = 5 * torch.randn(8, 3, 2)
    torch.testing.assert_close(ensemble(x)[:, 1:], torch.stack([ActNorm()(x[:, 1]), old(x[:, 2])], 1))
    reset_members(ensemble)
    assert (ensemble.ready, ensemble.sizes, hasattr(ensemble, "first")) == (False, [], False)


@pytest.mark.parametrize("source", [ActNorm, ActNorm()], ids=["constructor", "instance"])
def test_a_reset_keeps_what_was_assigned_on_the_ensemble(source):
    ensemble = make_parallel(source, 2).eval()
    ensemble.gain, ensemble.label = 3.0, "run"
    ensemble.optimizer = optimizer = torch.optim.Adam(ensemble.parameters())
    step(ensemble, optimizer)
    reset_members(ensemble, [0])
    plain = ActNorm()
    plain.gain = 3.0
    set_member(ensemble, 1, plain)
    assert ensemble.optimizer is optimizer
    assert (ensemble.gain, ensemble.label, ensemble.training) == (3.0, "run", False)


def test_hooks_that_a_member_registered_on_itself_are_copied_and_reset():
    def forward(m, x):
        if x.sum() > 0:
            m.fc.register_forward_hook(lambda layer, args, y: y * 0)
        return m.fc(x)

    ensemble, x = make_parallel(Custom(forward), 3), -torch.ones(1, 3, 4)
    ensemble(x.index_fill(1, torch.tensor(0), 1))
    copy_member(ensemble, 0, 1)
    reset_members(ensemble, [0])
    assert ensemble(x)[0].any(1).tolist() == [True, False, True]


def test_a_buffer_that_forward_filled_in_can_only_be_reset_for_all():
    def build():
        module = Custom(lambda m, x: setattr(m, "mean", x.mean(0)))
        module.register_buffer("mean", None)
        return module

    ensemble = make_parallel(build, 2)
    ensemble(torch.ones(3, 2, 4))
    with pytest.raises(ValueError, match=r"buffer 'mean'.*None in some"):
        reset_members(ensemble, [0])
    reset_members(ensemble)
    assert ensemble.mean is None


class Interrupt(TorchDispatchMode):
    """Raises KeyboardInterrupt in place of one write."""

    def __init__(self, after):
        super().__init__()
        self.left = after

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= func._schema.is_mutable
        if self.left == 0 and func._schema.is_mutable:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


EDITS = {
    "set": lambda e, o, plain: set_member(e, 1, plain, o),
    "load": lambda e, o, plain: load_members(e, plain.state_dict(), [1], o),
    "copy": lambda e, o, plain: copy_member(e, 0, 1, o),
    "reset": lambda e, o, plain: reset_members(e, [1], o),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("kind", [optim.Adam, torch.optim.Adam])
def test_ctrl_c_leaves_an_edit_whole_or_undone(name, kind):
    def run(after):
        torch.manual_seed(0)
        ensemble, plain = make_parallel(lambda: nn.Linear(2, 2), 2), nn.Linear(2, 2)
        optimizer = kind(ensemble.parameters())
        step(ensemble, optimizer)
        outcome = "finished"
        try:
            with Interrupt(after):
                EDITS[name](ensemble, optimizer, plain)
        except KeyboardInterrupt:
            outcome = "interrupted"
        state = [t for p in ensemble.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        return outcome, [t.tolist() for t in state]

    (_, before), (_, whole), seen = run(1), run(-1), []
    while (result := run(len(seen) + 1))[0] == "interrupted":
        seen.append([before, whole].index(result[1]))
    assert before != whole and set(seen) == {0, 1}


def test_join():
    parts = [make_parallel(mlp, n) for n in (2, 1, 3)]
    joined = join(parts)
    probes.assert_equal(tensors(joined), {k: torch.cat([tensors(e)[k] for e in parts]) for k in tensors(joined)})
    reset_members(joined, [4])
    assert not torch.equal(joined[0].weight[4], parts[2][0].weight[1])
    reset_members(join([make_parallel(mlp(), 1), make_parallel(mlp(), 2)]))
    with pytest.raises(ValueError, match=r"ensembles 0 and 1.*weight of Sequential\.3"):
        join([parts[0], make_parallel(changed(3, nn.Linear(5, 2)), 2)])


@pytest.mark.parametrize("kind", [optim.Adam, torch.optim.Adam])
def test_members_go_on_as_they_were_after_select_and_join(kind):
    ensemble = make_parallel(mlp, 3)
    optimizer = kind(ensemble.parameters())
    step(ensemble, optimizer)
    parts = [select(ensemble, indices, optimizer) for indices in ([2], [0, 1])]
    joined, gathered = join(*zip(*parts, strict=True))
    gradients = [torch.randn_like(p) for p in ensemble.parameters()]
    step(ensemble, optimizer, gradients)
    step(joined, gathered, [gradient[[2, 0, 1]] for gradient in gradients])
    probes.assert_close(flat_parameters(joined) * 1000, flat_parameters(ensemble)[[2, 0, 1]] * 1000)


def test_joined_members_keep_their_attributes_and_are_not_reset_by_anothers_constructor():
    joined = join([make_parallel(lambda gamma=gamma: Custom(None, gamma=gamma), 2) for gamma in (0.5, 0.9)])
    assert [member(joined, i).gamma for i in range(4)] == [0.5, 0.5, 0.9, 0.9]
    with pytest.raises(ValueError, match=r"made in different ways.*set_member"):
        reset_members(joined, [3])


def test_a_plain_checkpoint_loads_into_some_members_or_all():
    ensemble, plain = make_parallel(mlp(), 3), mlp()
    plain(torch.randn(4, 3))
    other = tensors(ensemble, 1)
    load_members(ensemble, plain.state_dict(), [0, 2])
    probes.assert_equal([tensors(ensemble, i) for i in range(3)], [tensors(plain), other, tensors(plain)])
    load_members(ensemble, plain.state_dict())
    probes.assert_equal(tensors(ensemble, 1), tensors(plain))


@pytest.mark.parametrize("convert", [lambda m: m, lambda m: make_parallel(m, 3)], ids=["plain", "ensemble"])
def test_polyak_moves_tied_weights_once_and_copies_statistics(convert):
    f = layers.FC(4, 4, use_bn=True)
    target, source = (copy.deepcopy(convert(layers.Sequential(f, f))) for _ in range(2))
    for module, value in (target, 0), (source, 1):
        for tensor in module.state_dict().values():
            tensor.fill_(value)
    polyak_update(target, torch.compile(source, backend="eager"), 0.1)
    assert parameters_to_vector(target.parameters()).unique().tolist() == pytest.approx([0.1])
    assert all((buffer == 1).all() for buffer in target.buffers())


def test_polyak_at_its_ends_and_on_unusual_parameters():
    def build():
        module = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        module.count = nn.Parameter(torch.randint(1000, (2,)), requires_grad=False)
        return module

    target, source = build(), build()
    before = target.bias.detach().clone()
    polyak_update(target, source, 0)
    assert torch.equal(target.bias, before) and torch.equal(target.count, source.count)
    target.bias.data.fill_(torch.nan)
    polyak_update(target, source, 1)
    probes.assert_equal(tensors(target), tensors(source))


def test_polyak_leaves_caches_alone():
    target, source = (stack([Counter()] * 2) for _ in range(2))
    source(torch.ones(3, 2, 1))
    polyak_update(target, source, 0.1)
    call_members(source, [0], torch.ones(1, 1, 1))
    polyak_update(target, source, 0.1)
    assert facts(target) == [(0, [], [0], 4), (0, [], [0], 3)]


def untied():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def tied():
    module = untied()
    module[1].weight = module[0].weight
    return module


def test_different_ties_are_refused():
    with pytest.raises(ValueError, match="tied differently"):
        polyak_update(tied(), untied(), 0.1)
    with pytest.raises(ValueError, match="tied differently"):
        set_member(stack([tied(), tied()]), 0, untied())


def changed(position, part):
    module = mlp()
    module[position] = part
    return module


def failing_init(plain, calls=[]):  # noqa: B006
    calls.append(plain)
    return 1 / (len(calls) % 2)


MISTAKES = [
    (lambda e, o: select(e, [0, 3]), IndexError, "index 3 is out of range for an ensemble of 3"),
    (lambda e, o: select(e, []), ValueError, "at least one index"),
    (lambda e, o: select(e, 1), TypeError, "sequence of integers"),
    (lambda e, o: select(e, torch.tensor([True, False, True])), TypeError, "must be an integer"),
    (lambda e, o: set_member(e, -4, mlp(), o), IndexError, "index -4 is out of range"),
    (lambda e, o: set_member(e, 0.0, mlp(), o), TypeError, "must be an integer"),
    (lambda e, o: set_member(e, 0, mlp().state_dict(), o), TypeError, "expected a module"),
    (lambda e, o: set_member(e, 0, e, o), ValueError, "from an ensemble of 3 Sequential"),
    (lambda e, o: set_member(e, 0, changed(3, nn.Linear(5, 2)), o), ValueError, r"weight of Sequential\.3"),
    (lambda e, o: set_member(e, 0, changed(2, nn.ReLU()), o), ValueError, r"class of Sequential\.2"),
    (lambda e, o: set_member(e, 0, changed(1, nn.BatchNorm1d(5, affine=False)), o), ValueError, "only one has weight"),
    (lambda e, o: set_member(e, 0, mlp().double(), o), ValueError, "float64"),
    (lambda e, o: set_member(e, 0, changed(3, nn.Linear(5, 1, device="meta")), o), ValueError, "meta device"),
    (lambda e, o: copy_member(e, 0, 3, o), IndexError, "index 3 is out of range"),
    (lambda e, o: copy_member(e, True, 2, o), TypeError, "must be an integer"),
    (lambda e, o: copy_member(e, 0, 1, "adam"), TypeError, "must be a torch optimiser"),
    (lambda e, o: copy_member(e, 0, 1, optim.Adam(mlp().parameters())), ValueError, "none of this ensemble's"),
    (lambda e, o: copy_member(e, 0, 1, torch.optim.LBFGS(e.parameters())), TypeError, "one history"),
    (lambda e, o: reset_members(e, [0, 5], o), IndexError, "index 5 is out of range"),
    (lambda e, o: reset_members(e, o), TypeError, "sequence of integers"),
    (lambda e, o: reset_members(e, [0], o, init=3), TypeError, "init must be a function"),
    (lambda e, o: reset_members(e, [0, 1], o, init=failing_init), ZeroDivisionError, "division"),
    (lambda e, o: load_members(e, e.state_dict(), None, o), RuntimeError, "size mismatch for 0.weight"),
    (lambda e, o: load_members(e, mlp()[:2].state_dict(), None, o), RuntimeError, "Missing key.*3.weight"),
    (lambda e, o: join([e, e], [o]), TypeError, "one for each of the 2"),
    (lambda e, o: join(e), TypeError, "list of one or more ensembles"),
    (lambda e, o: join([e, mlp()]), TypeError, "expected an ensemble"),
    (lambda e, o: load_flat_parameters(e, torch.zeros(1, 36)), ValueError, r"expected \[3, 36\].*got \[1, 36\]"),
    (lambda e, o: load_flat_parameters(e, torch.zeros(3, 37)), ValueError, r"expected \[3, 36\]"),
    (lambda e, o: load_flat_parameters(e, [[0.0] * 36] * 3), TypeError, "expected a tensor"),
    (lambda e, o: polyak_update(e, mlp(), 0.1), ValueError, "an ensemble of 3 Sequential and a plain Sequential"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 1), 0.1), ValueError, "an ensemble of 1"),
    (lambda e, o: polyak_update(e, make_parallel(changed(3, nn.Linear(5, 2)), 3), 0.1), ValueError, r"Sequential\.3"),
    (lambda e, o: polyak_update(e, make_parallel(changed(2, nn.ReLU()), 3), 0.1), ValueError, r"Sequential\.2"),
    (lambda e, o: polyak_update(e, make_parallel(mlp()[:3], 3), 0.1), ValueError, r"only one has Sequential\.3"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 3).double(), 0.1), ValueError, "float64"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 3).to("meta"), 0.1), ValueError, "different devices"),
    (lambda e, o: polyak_update(e, e.parameters(), 0.1), TypeError, "expected two modules"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 3), 1.5), ValueError, "tau must be from 0 to 1"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 3), -0.1), ValueError, "tau must be at least 0"),
    (lambda e, o: polyak_update(e, make_parallel(mlp(), 3), None), TypeError, "tau must be a number"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_changes_nothing(mistake, error, message):
    ensemble = make_parallel(mlp(), 3)
    optimizer = optim.Adam(ensemble.parameters(), [0.1, 0.2, 0.3])
    step(ensemble, optimizer)

    def everything():
        return ensemble.state_dict(), optimizer.state_dict(), [p.grad for p in ensemble.parameters()]

    before = copy.deepcopy(everything())
    with pytest.raises(error, match=message):
        mistake(ensemble, optimizer)
    probes.assert_equal(everything(), before)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (select, ([0],)),
        (set_member, (0, None)),
        (copy_member, (0, 1)),
        (reset_members, ()),
        (load_members, ({},)),
        (flat_parameters, ()),
        (load_flat_parameters, (None,)),
    ],
)
def test_what_is_not_an_ensemble(function, args):
    with pytest.raises(TypeError, match="expected an ensemble, got a plain Linear"):
        function(nn.Linear(2, 2), *args)
    ensemble = make_parallel(mlp(), 3)
    ensemble[3].bias.data = torch.zeros(6)
    ensemble[3].bias.grad = torch.ones(6)
    with pytest.raises(ValueError, match=r"must be \[3, ...\], but '3.bias' is \[6\]"):
        function(ensemble, *args)
