"""The five laws over the whole catalogue."""

import warnings
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from alf_lite import LoopWarning, make_parallel, make_parallel_input, networks
from alf_lite.core import axes
from alf_lite.core.graph import clone, scratch_copy
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.kernels import context, routine
from alf_lite.testing import assert_parallel_equivalent
from tests.catalogue import CASES
from tests.probes import every_third

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
every_case = pytest.mark.parametrize("name", CASES)


def check(module, args, n):
    assert_parallel_equivalent(module, args[0], n, args=args[1:])


def convert(args, *target):
    return map_tensors(lambda x: x.to(*target) if x.is_floating_point() else x.to(*target[:-1], x.dtype), args)


def has_matrices(name):
    return any(parameter.ndim == 2 for parameter in CASES[name].build().parameters())


@pytest.mark.parametrize("name", [name for name in CASES if not has_matrices(name) or name in every_third(CASES)])
def test_float32(name):
    """``test_tuned_kernels`` has all the cases with matrices."""
    check(CASES[name].build(), CASES[name].args(5), 3)


@every_case
def test_float64_with_as_many_rows_and_members_as_features(name):
    check(CASES[name].build().double(), convert(CASES[name].args(4), torch.float64), 4)


@pytest.mark.parametrize("name", every_third(CASES, 1))
def test_one_member(name):
    check(CASES[name].build(), CASES[name].args(4), 1)


@pytest.mark.parametrize("name", every_third(CASES, 2))
def test_ensemble_of_ensembles(name):
    inner = make_parallel(CASES[name].build().double(), 2)
    check(inner, convert(CASES[name].ensemble_args(inner, 3), torch.float64), 2)


@pytest.mark.parametrize("name", [name for name in CASES if has_matrices(name)])
def test_tuned_kernels(name, tuned):
    check(CASES[name].build(), CASES[name].args(7), 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cuda(name, dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(CASES[name].build().to("cuda", dtype), convert(CASES[name].args(5), "cuda", dtype), 3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[str(func)] += 1
        return func(*args, **(kwargs or {}))


def backward(outputs):
    terms = [y.sin().sum() for y in tensors_in(outputs) if y.requires_grad]
    torch.autograd.backward(terms)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.loops])
def test_operator_calls_do_not_grow_with_n(name):
    counts = []
    for n in (3, 7):
        ensemble = make_parallel(CASES[name].build(), n)
        args = CASES[name].ensemble_args(ensemble)
        ensemble(*args)  # the first call plans
        with Operators() as operators:
            backward(ensemble(*args))
        counts.append(operators.calls)
    assert counts[1] == counts[0]


@every_case
def test_only_the_marked_cases_loop_and_they_warn_once(name):
    ensemble = make_parallel(CASES[name].build(), 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for training in (True, False):
            ensemble.train(training)(*CASES[name].ensemble_args(ensemble))
    assert [warning.category for warning in caught].count(LoopWarning) == CASES[name].loops


def observe(ensemble, args):
    """The outputs of a call on a copy of ``ensemble``, and the gradients and buffers that it leaves."""
    ensemble = scratch_copy(ensemble)
    outputs = tensors_in(ensemble(*args))
    backward(outputs)
    return outputs, [p.grad for p in ensemble.parameters()], list(ensemble.buffers())


def check_shared_input(name):
    case = CASES[name]
    ensemble, args = make_parallel(case.build(), 4).train(not case.random), case.args(4)

    def share(x, axis):
        return make_parallel_input(x.movedim(axis, 0), 4).movedim((0, 1), (axis, axis + 1))

    before = map_tensors(clone, args)
    views = axes.map_arguments(ensemble, share, args, {})[0]
    wanted = observe(ensemble, map_tensors(clone, views))
    torch.testing.assert_close(observe(ensemble, views), wanted, rtol=1e-4, atol=1e-4)
    if isinstance(ensemble, networks.Network) and ensemble.input_tensor_spec is not None:
        torch.testing.assert_close(observe(ensemble, args), wanted, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(args, before, rtol=0, atol=0)


@every_case
def test_shared_input_equals_copies_of_it(name):
    check_shared_input(name)


@every_case
def test_shared_input_equals_copies_of_it_when_the_work_is_done_once(name, tuned, monkeypatch):
    monkeypatch.setattr(context, "_WORTH_SHARING", 0)
    check_shared_input(name)


@pytest.mark.parametrize(("name", "kernel"), [("FC", "mlp"), ("nn.LSTM", "recurrent")])
def test_the_fixture_reaches_the_tuned_kernels(name, kernel, tuned, monkeypatch):
    calls, run = [], routine.run
    monkeypatch.setattr(routine, "run", lambda name, *args: calls.append(name) or run(name, *args))
    ensemble = make_parallel(CASES[name].build(), 3)
    ensemble(*CASES[name].ensemble_args(ensemble, 7))
    assert kernel in calls
