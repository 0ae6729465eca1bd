"""What foreign code may be given, and what it may do to it."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributions as D
from torch import nn

from alf_lite import InputError, Shared, layers, make_parallel, make_parallel_input, member, stack
from tests.by_member import Custom, N, assert_runs, distinct, path_of, randn

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
both_ways = pytest.mark.parametrize("path", ["vmap", "loop"])


def ensemble_of(function, path):
    """An ensemble that runs ``function(h, ...)`` on the output of a layer, and that layer's output for ``X``."""

    def forward(m, x, *args, **kwargs):
        h = m.fc(x)
        result = function(h, *args, **kwargs)
        if path == "loop":
            h.sum().item()
        return result

    ensemble = stack(distinct(lambda: Custom(forward)))
    return ensemble, ensemble.fc(X)


X = torch.arange(2.0 * N * 4, dtype=torch.float64).view(2, N, 4).sin()


def assign(h, cache):
    cache[:, 1] = h
    return cache.sum(1)


def add_to_part(h, cache):
    cache[:, 1] += h
    return cache.sum(1)


STORES = [
    assign,
    add_to_part,
    lambda h, cache: cache[:, 1].copy_(h).sum(),
    lambda h, cache: cache.index_copy_(1, torch.tensor([1]), h[:, None]).sum(),
    lambda h, cache: [cache.add_(h[:, None] * torch.tensor([[0], [1], [0]])), h][1],
]


@both_ways
@pytest.mark.parametrize("function", STORES)
def test_a_store_into_a_tensor_reaches_the_caller(function, path):
    (ensemble, h), cache = ensemble_of(function, path), torch.zeros(2, N, 3, 4, dtype=torch.float64)
    ensemble(X, cache)
    torch.testing.assert_close(cache, torch.stack([0 * h, h, 0 * h], 2))
    weight = ensemble.fc.weight
    torch.testing.assert_close(torch.autograd.grad(cache.sum(), weight), torch.autograd.grad(h.sum(), weight))
    assert path_of(ensemble).startswith(path)


@both_ways
@pytest.mark.parametrize("share", [Shared, lambda cache: make_parallel_input(cache, N)])
def test_different_stores_into_a_shared_tensor_are_refused(share, path):
    ensemble, cache = ensemble_of(assign, path)[0], torch.zeros(2, 3, 4, dtype=torch.float64)
    with pytest.raises(InputError, match="store different values in an argument"):
        ensemble(X, share(cache))
    assert not cache.any()


@both_ways
def test_a_store_into_an_argument_that_overlaps_another_is_refused(path):
    ensemble, h = ensemble_of(lambda h, cache, other: assign(h, cache) + other.sum(), path)
    both = torch.zeros(2, 2, N, 3, 4, dtype=torch.float64)
    with pytest.raises(ValueError, match="overlaps another"):
        ensemble(X, both[0], both[0, :, :, 1])
    assert not both.any()
    ensemble(X, both[0], both[1])
    torch.testing.assert_close(both[0, :, :, 1], h)


def test_our_containers_give_each_step_a_copy_in_an_ensemble_too():
    def blank(m, x):
        x[:, 0] = 0
        return x

    plain, x = layers.Branch(Custom(blank), torch.neg), torch.ones(2, N, 4)
    torch.testing.assert_close([y[:, 1] for y in plain.make_parallel(N)(x)], list(plain(x[:, 1])))
    assert x.all()


def test_a_compiled_call_loses_no_store():
    torch.compiler.reset()
    (ensemble, h), cache = ensemble_of(assign, "vmap"), torch.zeros(2, N, 3, 4, dtype=torch.float64)
    torch.compile(ensemble, backend="eager")(X, cache)
    torch.testing.assert_close(cache[:, :, 1], h)
    (ensemble, h), aux = ensemble_of(lambda h, aux: aux.append(h), "vmap"), []
    torch.compile(ensemble, backend="eager")(X, aux)
    torch.testing.assert_close(aux, [h])


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


@dataclasses.dataclass(slots=True)
class Slotted:
    h: object = None


@both_ways
def test_writes_into_containers_and_objects_reach_the_caller(path):
    def write(h, table, aux, box, slotted):
        table["inner"]["h"] = h
        del table["old"]
        aux.append(h.sum())
        box.count += 1
        box.h = slotted.h = h
        return table

    kept = randn(2, 1)
    table, aux, box, slotted = {"inner": {}, "old": 1, "kept": kept}, ["first"], Box(count=0), Slotted()
    ensemble, h = ensemble_of(write, path)
    assert ensemble(X, table, aux, box, slotted=slotted) is table
    assert list(table) == ["inner", "kept"] and table["kept"] is kept and (aux[0], box.count) == ("first", 1)
    torch.testing.assert_close([table["inner"]["h"], box.h, slotted.h, *aux[1:]], [h, h, h, h.sum((0, 2))])
    assert path_of(ensemble).startswith(path)


@both_ways
@pytest.mark.parametrize("kind", [Box, SimpleNamespace, Slotted])
def test_tensors_inside_an_object_are_dealt_out(kind, path):
    ensemble, h = ensemble_of(lambda h, box: h * box.h, path)
    torch.testing.assert_close(ensemble(X, kind(h=X)), h * X)
    with pytest.raises(InputError, match="Shared"):
        ensemble(X, kind(h=X[:, 0]))
    torch.testing.assert_close(ensemble(X, Shared(kind(h=X[:, 0]))), h * X[:, :1])


@both_ways
def test_a_numpy_array_with_a_member_axis_is_refused(path):
    ensemble, h = ensemble_of(lambda h, parts: h * torch.as_tensor(parts[0]).sum(), path)
    for parts in ([X.numpy()], [Box(x=X.numpy())]):
        with pytest.raises(InputError, match=r"NumPy array \[2, 3, 4\].*as_tensor"):
            ensemble(X, parts)
    torch.testing.assert_close(ensemble(X, [Shared(X.numpy())]), h * X.sum())
    torch.testing.assert_close(ensemble(X, [np.ones(2)]), 2 * h)
    with pytest.raises(InputError, match="write into a NumPy array"):
        ensemble_of(lambda h, array: array.fill(1), path)[0](X, np.zeros(2))


@both_ways
def test_state_that_came_back_as_a_list_can_be_passed_in_again(path):
    def step(h, past=None):
        past = past or Box(keys=[])
        past.keys.append(h)
        return sum(past.keys), past

    ensemble, h = ensemble_of(step, path)
    _, first = ensemble(X)
    _, second = ensemble(X, first)
    total, third = ensemble(X, past=second)
    assert isinstance(third, list) and [len(past.keys) for past in (*first, *third)] == [2] * N + [3] * N
    torch.testing.assert_close((total, third[1].keys[0]), (3 * h, h[:, 1]))
    assert path_of(ensemble).startswith(path)


def test_a_constant_result_is_each_members_own():
    class Recurrent(nn.Module):
        def initial_state(self, batch):
            return torch.zeros(batch, 4), [torch.zeros(())]

    h, (count,) = make_parallel(Recurrent, N).initial_state(2)
    h[:, 0], count[0] = 1, 1
    assert h.sum((0, 2)).tolist() == [8, 0, 0] and count.tolist() == [1, 0, 0]


def test_a_distribution_goes_in_and_comes_out_batched():
    def forward(m, x):
        return m.score(D.Normal(m.fc(x), 1.0), x)

    def build():
        return Custom(forward, score=Custom(lambda m, prior, x: prior.log_prob(m.fc(x))))

    assert_runs("vmap", build, randn(2, 4))
    ensemble = stack(distinct(lambda: Custom(lambda m, prior: D.Normal(m.fc(prior.mean), prior.scale))))
    torch.testing.assert_close(ensemble(D.Normal(X, 2.0)).mean, ensemble.fc(X))
    assert path_of(ensemble) == "vmap"


class Soft(nn.Linear):
    @torch.no_grad()
    def soft_update(self, other, tau, loops=False):
        for mine, theirs in zip(self.parameters(), other.parameters(), strict=True):
            mine.data.lerp_(theirs, tau)
        other.updates = getattr(other, "updates", 0) + 1
        return self.weight.sum().item() if loops else self


@pytest.mark.parametrize("loops", [False, True])
def test_a_method_takes_another_ensemble(loops):
    target, source = (make_parallel(lambda: Soft(4, 2), N) for _ in range(2))
    wanted = target.weight.lerp(source.weight, 0.25)
    result = target.soft_update(source, 0.25, loops)
    torch.testing.assert_close(target.weight, wanted)
    assert member(source, 1).updates == 1 and (loops or result is target)
    with pytest.raises(InputError, match="expected an ensemble of 3, got an ensemble of 2"):
        target.soft_update(make_parallel(lambda: Soft(4, 2), 2), 0.25)


@both_ways
def test_a_tensor_dict_goes_in_and_comes_out(path):
    tensordict = pytest.importorskip("tensordict")

    def act(h, data):
        assert data.batch_size == data["next"].batch_size == (2,)
        data["next", "h"] = h + data["x"]
        return data, data.select("x")

    data = tensordict.TensorDict({"x": X, "next": {"x": -X}}, [2, N])
    ensemble, h = ensemble_of(act, path)
    whole, part = ensemble(X, data)
    assert whole.batch_size == part.batch_size == (2, N) and path_of(ensemble).startswith(path)
    torch.testing.assert_close([data["next", "h"], whole["next", "h"], part["x"]], [h + X, h + X, X])
    policy = make_parallel(lambda: tensordict.nn.TensorDictModule(nn.Linear(4, 2).double(), ["x"], ["action"]), N)
    assert policy(data) is data
    torch.testing.assert_close(data["action"], policy.module(X))
