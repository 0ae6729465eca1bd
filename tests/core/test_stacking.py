"""What ``stack`` accepts and refuses, and modules whose copies could not be independent."""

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

from alf_lite import ensemble_size, make_parallel, member, stack
from alf_lite.layers import FC, Sequential
from tests.by_member import Custom, N, assert_runs, randn

Mode = enum.Enum("Mode", "A B")
GLOBAL_LAYER = nn.Linear(4, 4)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def cyclic(k):
    ring = [k]
    ring.append(ring)
    return ring


SETTINGS = {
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
def test_settings_must_be_equal(name):
    first, like, unlike = (nn.Sequential(Custom(None, option=SETTINGS[name](k))) for k in (0, 0, 1))
    assert ensemble_size(stack([first, like])) == 2
    for modules in ([first, like, unlike], [unlike, unlike, first]):
        with pytest.raises(ValueError, match=r"modules 0 and 2.*option of Sequential.0 is .* in one and"):
            stack(modules)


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
    "chosen": lambda k: pointing(["fc", "other"][k]),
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


REFUSED = {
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
