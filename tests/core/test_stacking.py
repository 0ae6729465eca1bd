"""What ``stack`` accepts and refuses, and modules whose copies could not be independent."""

import copy
import dataclasses
import enum
import functools
import math
import operator
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import copy_member, ensemble_size, join, make_parallel, member, reset_members, select, set_member, stack
from alf_lite.core.comparison import same
from alf_lite.core.graph import PerMember, merged
from alf_lite.layers import FC, Sequential
from tests.by_member import Custom, N, assert_runs, assert_same_call, randn

Mode = enum.Enum("Mode", "A B")
GLOBAL_LAYER = nn.Linear(4, 4)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def cyclic(k):
    ring = [k]
    ring.append(ring)
    return ring


@dataclasses.dataclass
class Careless:
    value: object = dataclasses.field(compare=False)


SETTINGS = {
    "careless equality": Careless,
    "number": lambda k: 0.5 + k,
    "nan": lambda k: [float("nan"), 1.0][k],
    "none": lambda k: [None, 0][k],
    "nest": lambda k: {"a": [1, (2, {k})]},
    "keys": lambda k: {k: 1},
    "length": lambda k: [0] * k,
    "range": range,
    "slice": slice,
    "dtype": lambda k: [torch.float32, torch.int8][k],
    "class": lambda k: [nn.ReLU, nn.Tanh][k],
    "enum": lambda k: list(Mode)[k],
    "builtin": lambda k: [torch.relu, torch.tanh][k],
    "tensor method": lambda k: [torch.Tensor.relu, torch.Tensor.tanh][k],
    "ufunc": lambda k: [np.sin, np.cos][k],
    "function": lambda k: [F.elu, F.gelu][k],
    "lambda": lambda k: [lambda x: x + 1, lambda x: x + 2][k],
    "closure": lambda k: lambda x: x * k,
    "default": lambda k: lambda x, k=k: x * k,
    "partial": lambda k: functools.partial(F.softmax, dim=k),
    "getter": operator.itemgetter,
    "array": lambda k: np.array([k, math.nan]),
    "table": lambda k: {"a": torch.tensor([k, math.nan])},
    "slots": Slotted,
    "distribution": lambda k: torch.distributions.Normal(k, 1.0),
    "unregistered module": lambda k: [nn.LeakyReLU(k)],
    "cycle": cyclic,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_member_keeps_its_own_attributes(name):
    first, like, unlike = (nn.Sequential(Custom(None, option=SETTINGS[name](k))) for k in (0, 0, 1))
    ensemble = stack([first, like])
    assert type(ensemble[0].option) is not PerMember
    set_member(ensemble, 1, unlike)
    for mixed in (ensemble, stack([first, unlike]), select(stack([unlike, first, like]), [1, 0])):
        for i in range(2):
            assert [same(member(mixed, i)[0].option, m[0].option, {}) for m in (first, unlike)] == [i == 0, i == 1]
    copy_member(ensemble, 0, 1)
    assert type(ensemble[0].option) is not PerMember


@pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
def test_the_code_reads_each_members_own_attribute():
    members = [Custom(lambda m, x: m.fc(x) * getattr(m, "gamma", 7)).double() for _ in range(N)]
    members[0].gamma, members[2].gamma = 0.5, torch.tensor([1.0, 2, 3, 4])
    assert_same_call(stack(members), members, randn(3, 4))
    members = [pointing(name) for name in ("fc", "other", "fc")]
    for plain in members:
        plain.double().function = lambda m, x: m.chosen[0](x)
    assert_same_call(stack(members), members, randn(3, 4))


def test_a_reset_leaves_each_stacked_member_its_own_setting():
    ensemble = stack([Custom(None, gamma=gamma) for gamma in (0.9, 0.99)])
    reset_members(ensemble)
    assert [member(ensemble, i).gamma for i in range(2)] == [0.9, 0.99]


def with_optimizer(steps):
    agent = Custom(lambda m, x: m.fc(x))
    agent.optimizer = torch.optim.Adam(agent.parameters(), 0.1)
    return train(agent, steps)


def train(agent, steps):
    for _ in range(steps):
        agent.optimizer.zero_grad()
        agent(torch.ones(1, 4)).square().sum().backward()
        agent.optimizer.step()
    return agent


def test_an_optimiser_in_an_attribute_goes_on_training_its_own_member():
    agents = [with_optimizer(steps) for steps in (0, 3, 1)]
    late = stack([with_optimizer(0)] * 3)
    set_member(late, 1, agents[1])
    ensemble = stack(agents)
    found = [member(e, 1) for e in (ensemble, late, copy.deepcopy(ensemble), select(ensemble, [1, 1]))]
    found.append(member(member(stack([ensemble, late]), 0), 1))
    train(agents[1], 2)
    for plain in found:
        torch.testing.assert_close(train(plain, 2).state_dict(), agents[1].state_dict())


@pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
def test_each_member_has_its_own_generator_unless_they_shared_one():
    def noisy(generator):
        return Custom(lambda m, x: x + torch.randn(x.shape, generator=m.generator), generator=generator)

    members, x = [noisy(torch.Generator().manual_seed(i)) for i in range(3)], torch.zeros(2, 3, 4)
    ensemble = stack(members)
    for _ in range(2):
        assert torch.equal(ensemble(x), torch.stack([m(x[:, 0]) for m in members], 1))
    shared = torch.Generator()
    ensemble = stack([noisy(shared) for _ in range(3)])
    copy_member(ensemble, 0, 1)
    assert ensemble(x).unique().numel() == x.numel()
    other = stack([noisy(torch.Generator().manual_seed(7))] * 3)
    assert join([ensemble, other])(torch.zeros(2, 6, 4)).unique().numel() == 48
    set_member(ensemble, 0, members[0])
    assert ensemble(x).unique().numel() == x.numel()
    seeds = iter(range(20))
    ensemble = make_parallel(lambda: noisy(torch.Generator().manual_seed(next(seeds))), 20)
    assert [member(ensemble, i).generator.initial_seed() for i in range(20)] == list(range(20))


def scaled_gradient(factor):
    layer = nn.Linear(1, 1)
    if factor != 1:
        layer.weight.register_hook(lambda grad: grad.view(1, 1) * factor)
    return layer


def gradients(ensemble):
    ensemble.zero_grad()
    ensemble(torch.ones(1, ensemble_size(ensemble), 1)).sum().backward()
    return ensemble.weight.grad.flatten().tolist()


def test_each_member_has_its_own_parameter_hooks():
    ensemble = stack([scaled_gradient(k) for k in (1, 2, 3)])
    assert gradients(ensemble) == [1, 2, 3]
    assert gradients(select(ensemble, [2, 0])) == gradients(stack([member(ensemble, 2), member(ensemble, 0)])) == [3, 1]
    set_member(ensemble, 1, scaled_gradient(5))
    copy_member(ensemble, 0, 2)
    reset_members(ensemble)
    assert gradients(ensemble) == [1, 5, 1]
    for source in (scaled_gradient(4), lambda: scaled_gradient(4)):
        ensemble = make_parallel(source, 2)
        reset_members(ensemble, [0])
        assert gradients(ensemble) == [4, 4]


def test_a_constructor_gives_a_reset_member_new_hooks():
    factors = iter([2, 3, 4])
    ensemble = make_parallel(lambda: scaled_gradient(next(factors)), 2)
    reset_members(ensemble, [0])
    assert gradients(ensemble) == [4, 3]


def test_a_learnable_tensor_attribute_learns():
    def build():
        return Custom(lambda m, x: x.sum(1) * m.log_alpha, log_alpha=torch.zeros(1, requires_grad=True))

    for ensemble in (make_parallel(build(), 2), make_parallel(build, 2), stack([build(), build()])):
        optimizer = torch.optim.Adam([ensemble.log_alpha], 0.1)
        ensemble(torch.ones(3, 2, 4)).sum().backward()
        optimizer.step()
        assert ensemble.log_alpha.flatten().tolist() == pytest.approx([-0.1, -0.1])
        reset_members(ensemble, [0], optimizer)
        assert ensemble.log_alpha.flatten().tolist() == pytest.approx([0, -0.1]) and ensemble.log_alpha.grad[0] == 0
        assert member(ensemble, 1).log_alpha.requires_grad


def tied(tie):
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = module[tie].weight
    return module


def pointing(name):
    module = Custom(None, other=nn.Linear(4, 4))
    module.chosen = [getattr(module, name)]
    return module


def hooked(scale):
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda m, args, y: y * scale)
    layer.register_load_state_dict_pre_hook(print)
    return layer


UNLIKE = {
    r"weight of Linear is .*\[2, 2\].*\[3, 2\]": lambda k: nn.Linear(2, 2 + k),
    "only one has bias": lambda k: nn.Linear(2, 2, bias=k),
    "float32.*float64": lambda k: nn.Linear(2, 2).to([torch.float32, torch.float64][k]),
    "requires_grad": lambda k: nn.Linear(2, 2).requires_grad_(bool(k)),
    "training of Dropout": lambda k: nn.Dropout().train(bool(k)),
    "the class .*ReLU.*Tanh": lambda k: [nn.ReLU, nn.Tanh][k](),
    "only one has Sequential.1": lambda k: nn.Sequential(*[nn.ReLU()] * (1 + k)),
    "order": lambda k: nn.Sequential(OrderedDict([("a", nn.ReLU()), ("b", nn.Sigmoid())][:: 1 - 2 * k])),
    "tied": tied,
    "stride of Conv1d": lambda k: nn.Conv1d(1, 1, 1, 1 + k),
    "batch_first": lambda k: nn.GRU(1, 1, batch_first=bool(k)),
    "func of Lambda": lambda k: [torch.relu, torch.tanh][k],
    "hooks": hooked,
    "the members' hooks": lambda k: make_parallel(hooked(k), 2),
    "ensemble shape": lambda k: make_parallel(nn.ReLU(), 2 + k),
    "activation": lambda k: FC(2, 2, [torch.relu, torch.tanh][k], kernel_initializer=nn.init.normal_),
}


@pytest.mark.parametrize("message", UNLIKE)
def test_structure_must_be_equal(message):
    build = UNLIKE[message]
    assert ensemble_size(stack([build(0), build(0)])) == 2
    with pytest.raises(ValueError, match=message):
        stack([build(0), build(1)])


def test_differences_that_do_not_matter():
    first = Custom(
        lambda m, x: m.fc(x),
        sizes=[4, np.int64(4)],
        rng=np.random.default_rng(0),
    )
    second = Custom(lambda m, x: m.fc(x), sizes=(4, 4), rng=np.random.default_rng(1))
    assert torch.equal(stack(iter([first, second])).fc.weight[1], second.fc.weight)


@pytest.mark.parametrize("modules", [[], nn.Linear(2, 2), nn.Sequential(nn.ReLU()), [nn.Linear], [3], "ab"])
def test_not_a_list_of_modules(modules):
    with pytest.raises((TypeError, ValueError), match=r"number of modules|list of modules|a module or a function"):
        stack(modules)


def test_stack_and_member_copy():
    members = [Custom(None, window=torch.full((2,), float(i)), sizes=[1]) for i in range(N)]
    ensemble = stack(members)
    back = member(ensemble, -1)
    assert type(back) is Custom and vars(back).keys() == vars(members[2]).keys() and back.window.tolist() == [2, 2]
    back.sizes.append(2)
    nn.init.zeros_(back.fc.weight)
    assert torch.equal(ensemble.fc.weight[2], members[2].fc.weight)
    nn.init.zeros_(ensemble.fc.weight)
    assert members[2].fc.weight.all() and ensemble.sizes == members[2].sizes == [1]


def test_tensor_set_on_an_ensemble_goes_to_every_member_whole():
    ensemble, x = make_parallel(Custom(lambda m, x: m.fc(x) * m.scale), 4), torch.randn(2, 4, 4)
    ensemble.scale = torch.arange(4.0)
    for plain in (member(ensemble, 1), member(member(stack([ensemble]), 0), 1)):
        torch.testing.assert_close(plain(x[:, 1]), ensemble(x)[:, 1])
        assert plain.scale.data_ptr() != ensemble.scale.data_ptr()


@pytest.mark.parametrize("container", [nn.Sequential, Sequential])
def test_ties_carry_over(container):
    f = FC(4, 4)
    ensemble = make_parallel(container(f, f), 3)
    assert sum(p.numel() for p in ensemble.parameters()) == 60
    for module in (ensemble, member(ensemble, 0)):
        assert module[0] is module[1]
    assert_runs("kernel", lambda: tied(0), randn(3, 2))


class Indirect(Custom):
    def __init__(self):
        super().__init__(lambda m, x: m.bound(m.steps[0](x)) + m.held.value + m.partial(x))
        self.steps, self.bound, self.held = [self.fc], self.twice, Slotted(self.fc.bias)
        self.partial = functools.partial(F.linear, weight=self.fc.weight)

    def twice(self, x):
        return self.fc(self.fc(x))


def test_attributes_that_point_into_the_module_follow_it():
    ensemble = assert_runs("vmap", Indirect, randn(3, 4))
    plain = member(ensemble, 1)
    assert plain.steps[0] is plain.fc and plain.bound.__self__ is plain and plain.held.value is plain.fc.bias


def closing_over_itself(attach):
    module = Custom(None)
    attach(module, lambda *args: module.fc(args[-1]))
    return module


def over(part):
    return lambda x: part(x)


def with_view():
    module = Custom(None)
    module.transposed = module.fc.weight.T
    return module


def with_shared_memory():
    module = Custom(None, decoder=nn.Linear(4, 4))
    module.decoder.weight = nn.Parameter(module.fc.weight.T)
    return module


def with_weight_hook(register):
    module = Custom(None)
    register(module.fc.weight, lambda grad: grad * module.fc.bias)
    return module


REFUSED = {
    "'hook on weight' closes over a Custom": lambda: with_weight_hook(torch.Tensor.register_hook),
    "post-accumulate-grad hook": lambda: with_weight_hook(torch.Tensor.register_post_accumulate_grad_hook),
    r"Sequential.1 \(Lambda\).*closes over a FC": lambda: Sequential(nn.ReLU(), over(FC(4, 4))),
    "closes over a Linear": lambda: lambda x: GLOBAL_LAYER(x),
    "closes over a BatchNorm1d": lambda: over(nn.BatchNorm1d(4, affine=False)),
    "closes over a Parameter": lambda: over(functools.partial(torch.mul, nn.Parameter(torch.ones(1)))),
    "'step' closes over a Custom": lambda: closing_over_itself(lambda m, f: setattr(m, "step", f)),
    "hooks' closes over a Custom": lambda: closing_over_itself(nn.Module.register_forward_hook),
    "'layers' refers to a Linear.*ModuleList": lambda: Custom(None, layers=[nn.Linear(4, 4)]),
    "'held' refers to a Linear": lambda: Custom(None, held=Slotted(nn.Linear(4, 4))),
    "Custom.transposed is a view of a parameter": with_view,
    "decoder.weight shares its memory with fc.weight": with_shared_memory,
    r"Custom.head \(LazyLinear\).*call it once": lambda: Custom(None, head=nn.LazyLinear(2)),
    "cannot copy the attribute 'lock' of Custom": lambda: Custom(None, lock=threading.Lock()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_members_that_could_not_be_independent(message):
    module = REFUSED[message]()
    for combine in (lambda: make_parallel(module, 2), lambda: stack([module, module])):
        with pytest.raises((ValueError, TypeError), match=message):
            combine()


def test_closure_over_constants_is_fine():
    scale, activation = torch.tensor([1.0, -2.0]), nn.ReLU()
    assert make_parallel(lambda x: activation(x * scale), 2)(torch.ones(1, 2, 2)).tolist() == [[[1, 0], [1, 0]]]


def test_a_view_with_merged_axes_can_be_printed():
    """The exporter of torch 2.11 prints each view that it meets."""
    layer = FC(4, 3, use_bn=True)
    assert repr(merged(layer.make_parallel(2).make_parallel(3))) == repr(layer.make_parallel(6))
