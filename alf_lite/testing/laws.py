"""The check of each law."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core import axes
from alf_lite.core.constructors import construct, is_constructor
from alf_lite.core.ensembles import make_parallel, stack
from alf_lite.core.graph import clone, same_generators, scratch_copy
from alf_lite.core.initialisation import Init
from alf_lite.core.layer import as_module
from alf_lite.core.stacking import member
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.errors import type_name
from alf_lite.nest import Nest
from alf_lite.testing.calls import (
    Arguments,
    as_arguments,
    generators_of,
    observe,
    plain_values,
    run,
    slice_inputs,
    slice_outputs,
    vary,
)

_RETRIES = 4
_TF32_EPS = 2**-10
_RANDOM_CALLS = 20


def assert_parallel_equivalent(
    module: Callable[..., object],
    example_input: Nest = None,
    n: int = 3,
    *,
    args: tuple[object, ...] = (),
    kwargs: dict[str, object] | None = None,
    init: Init | None = None,
    method: str = "forward",
) -> None:
    """Check that ``make_parallel(module, n)`` is ``n`` separate copies of ``module``, or raise ``AssertionError``.

    It compares outputs, state, buffers, and gradients of first and second order, in both train and eval mode
    (random layers are compared in eval mode only, and each member must get its own random numbers). It also checks the
    ``state_dict``, ``stack`` and ``member``, the initial weights, and that NaN in one member reaches no other.
    ``module`` and the random generators are left as they were.

    Args:
        module: Any layer, network, module, function or constructor.
        example_input: One member's ``[B, ...]`` input; a tuple of them if ``forward`` needs several. The
            default is a random one that fits the module's input spec.
        n: The number of members.
        args: Further arguments for one member.
        kwargs: Keyword arguments for one member.
        init: As in ``make_parallel``.
        method: The name of the method to check.

    >>> assert_parallel_equivalent(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
    """
    source = module if is_constructor(module) else as_module(module)
    with torch.random.fork_rng(devices=[]):
        module = source if isinstance(source, nn.Module) else construct(source)
    if not callable(getattr(module, method, None)):
        raise ValueError(f"{type_name(module)} has no method {method!r}")
    with same_generators(module, *tensors_in(example_input)), torch.enable_grad():
        ensemble = _check_initialisation(source, module, n, init)
        _check_structure(module, ensemble, n)
        example = (*as_arguments(module, example_input, method), *args), kwargs or {}
        _check_reversible(module, _nudged(ensemble), n)  # equal biases would hide a mix-up of members
        for training in (True, False):
            # Rounding can tip a value over ReLU's kink. Unlike a bug, that goes away with other weights.
            doubts = _check_function(_nudged(ensemble).train(training), example, n, method)
            for _ in range(_RETRIES):
                again = _check_function(_nudged(ensemble).train(training), example, n, method) if doubts else {}
                doubts = {what: error for what, error in doubts.items() if what in again}
            for error in doubts.values():
                raise error


@torch.no_grad()
def _nudged(module: nn.Module, size: float | None = 0.05) -> nn.Module:
    """A copy with noise on its weights, of the size of a rounding error if ``size`` is None."""
    copy = scratch_copy(module)
    for parameter in filter(torch.is_floating_point, copy.parameters()):
        parameter.add_(torch.randn_like(parameter), alpha=size or torch.finfo(parameter.dtype).eps)
    return copy


def _check_initialisation(source: Callable[..., object], module: nn.Module, n: int, init: Init | None) -> nn.Module:
    before = scratch_copy(module)
    ensembles = []
    for seed in (1, 1, 0):
        for generator in generators_of(module):
            generator.manual_seed(seed)
        ensembles.append(make_parallel(source, n, init))
    first, again, other = map(_tensors, ensembles)
    with _law("4, independent members"):
        _close(module.state_dict(), before.state_dict(), "the module before and after make_parallel", exact=True)
        _close(again, first, "two ensembles from one seed", exact=True)
        for key, values in first.items():
            if n > 1 and values[0].numel() > 4 and not torch.equal(values, other[key]):
                _require(not torch.equal(values[0], values[1]), f"members 0 and 1 have the same random {key}")
    return ensembles[0]


def _check_structure(module: nn.Module, ensemble: nn.Module, n: int) -> None:
    def layout(m: nn.Module, leading: tuple[int, ...]) -> list[object]:
        tensors = _tensors(m)
        ids = [id(t) for t in tensors.values()]
        return [
            (k, (*leading, *t.shape), t.dtype, t.device, t.requires_grad, ids.index(id(t))) for k, t in tensors.items()
        ]

    with _law("2, same shape of thing"):
        got, wanted = layout(ensemble, ()), layout(module, (n,))
        _require(got == wanted, f"the state_dict is {got}, not {wanted}")
        _require(all(t.is_contiguous() for t in _tensors(ensemble).values()), "a tensor is not contiguous")
        modes = [[(path, part.training) for path, part in m.named_modules()] for m in (ensemble, module)]
        _require(modes[0] == modes[1], "the submodules or their modes differ")


def _check_reversible(module: nn.Module, ensemble: nn.Module, n: int) -> None:
    members = [member(ensemble, i) for i in range(n)]
    stacked = stack(members)
    with _law("3, reversible"):
        _close(stacked.state_dict(), ensemble.state_dict(), "the ensemble and the stack of its members", exact=True)
        for i, original in enumerate(members):
            back = member(stacked, i)
            _require([type(m) for m in back.modules()] == [type(m) for m in module.modules()], "the classes differ")
            _close(back.state_dict(), original.state_dict(), f"member {i} and the module it was", exact=True)


def _check_function(ensemble: nn.Module, example: Arguments, n: int, method: str) -> dict[str, AssertionError]:
    """Check laws 1 and 5. Gradients that differ are returned, and any other fault is raised."""
    inputs = axes.map_arguments(ensemble, lambda x, axis: vary(x, axis, n), *example)
    mode = "train" if ensemble.training else "eval"
    if _is_random(ensemble, example, method):
        _check_randomness(scratch_copy(ensemble), example, n, method)
        for part in ensemble.modules():  # keep the norms in training, if dropout is all that is random
            part.training = part.training and bool(list(part.buffers()))
        if _is_random(ensemble, example, method):
            return {}
    members = [member(ensemble, i) for i in range(n)]
    untouched = scratch_copy(ensemble)
    originals = map_tensors(clone, inputs)
    outputs, rest = observe(ensemble, inputs, method)
    law, doubts = f"1, same function ({mode} mode)", {}
    with _law(law):
        _close(tensors_in(inputs), tensors_in(originals), "the input before and after the call", exact=True)
        for i, plain in enumerate(members):
            own_inputs = slice_inputs(ensemble, inputs, i)
            own_outputs, own_rest = observe(plain, own_inputs, method)
            _close(slice_outputs(ensemble, outputs, i), own_outputs, f"the outputs of member {i}")
            for name in own_rest:
                _require(name in rest, f"the members have {name}, and the ensemble has none")
                input_grads, tensors = rest[name]
                got = slice_inputs(ensemble, input_grads, i), {key: tensors[key][i] for key in own_rest[name][1]}
                wanted, what = own_rest[name], f"the {name} of member {i}"
                if name == "buffers":
                    _close(got, wanted, what)
                elif _differ(got, wanted):  # allow for how far rounding moves the member's own gradients
                    _, shaken = observe(_nudged(member(untouched, i), None), own_inputs, method)
                    try:
                        _close(got, wanted, what, slack=10 * _largest(map_tensors(_gap, shaken[name], wanted)))
                    except AssertionError as error:
                        doubts[what] = AssertionError(f"law {law}: {error}")
    with _law("5, no crosstalk"):
        _check_isolation(untouched, inputs, outputs, n, method)
    return doubts


@torch.no_grad()
def _check_randomness(ensemble: nn.Module, example: Arguments, n: int, method: str) -> None:
    """Members with equal weights and input must come to differ, if their results vary from call to call."""
    for tensor in (*ensemble.parameters(), *ensemble.buffers()):
        tensor[1:] = tensor[0]
    inputs = axes.map_arguments(ensemble, lambda x, axis: torch.stack([x] * n, axis + 1), *example)
    firsts = []
    for _ in range(_RANDOM_CALLS):
        outputs = plain_values(run(scratch_copy(ensemble), inputs, method))
        firsts.append(slice_outputs(ensemble, outputs, 0))
        if n == 1 or _differ(firsts[-1], slice_outputs(ensemble, outputs, 1)):
            return
    with _law("1, same function"):
        varied = sum(_differ(*pair) for pair in itertools.pairwise(firsts))
        _require(varied < _RANDOM_CALLS // 2, "members 0 and 1 draw the same random numbers")


def _check_isolation(ensemble: nn.Module, inputs: Arguments, outputs: Nest, n: int, method: str) -> None:
    def poison(x: Tensor, axis: int) -> Tensor:
        return x.index_fill(axis + 1, torch.tensor([0], device=x.device), math.nan) if x.is_floating_point() else x

    with torch.no_grad():
        for parameter in ensemble.parameters():
            parameter[0] = math.nan
    try:
        result = plain_values(run(ensemble, axes.map_arguments(ensemble, poison, *inputs), method))
    except ValueError as error:
        if "to satisfy the constraint" in str(error):  # a distribution refuses NaN, as the member's would
            return
        raise
    for i in range(1, n):
        got, wanted = (slice_outputs(ensemble, value, i) for value in (result, outputs))
        _close(got, wanted, f"the outputs of member {i} with and without NaN in member 0")


def _is_random(ensemble: nn.Module, example: Arguments, method: str) -> bool:
    first, used = member(ensemble, 0), generators_of(ensemble, *tensors_in(example))
    states = [generator.get_state() for generator in used]
    run(first, map_tensors(clone, example), method)
    return _differ(states, [generator.get_state() for generator in used])


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {key: t for key, t in module.state_dict(keep_vars=True).items() if not key.endswith("_extra_state")}


def _close(got: Nest, wanted: Nest, what: str, exact: bool = False, slack: float = 0) -> None:
    left, right = tensors_in(got), tensors_in(wanted)
    _require(len(left) == len(right), f"{what}: {nest.describe(got)} against {nest.describe(wanted)}")
    # One tolerance for all: a gradient that should be zero holds the rounding errors of its neighbours.
    size = max(_largest(right), 1e-2)
    for a, b in zip(left, right, strict=True):
        tolerance = 0 if exact or not b.is_floating_point() else _precision(b) ** 0.55
        options: dict[str, Any] = {"rtol": tolerance, "atol": tolerance * size + slack, "equal_nan": True}
        is_alike = (a.shape, a.dtype, a.device, a.layout) == (b.shape, b.dtype, b.device, torch.strided)
        if not (is_alike and b.layout is torch.strided and torch.allclose(a, b, **options)):  # much the faster
            torch.testing.assert_close(a, b, msg=lambda detail: f"{what} differ. {detail}", **options)


def _precision(tensor: Tensor) -> float:
    """On CUDA, cuDNN rounds the factors of float32 products to TF32 by default, and other products may too."""
    is_rounded = tensor.is_cuda and tensor.dtype == torch.float32
    return _TF32_EPS if is_rounded else torch.finfo(tensor.dtype).eps


def _largest(values: Nest) -> float:
    real = [t.detach() for t in tensors_in(values) if t.is_floating_point() and t.numel()]
    return max((float(t.nan_to_num(0, 0, 0).abs().max()) for t in real), default=0)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    return a - b if a.is_floating_point() else a


def _differ(got: Nest, wanted: Nest) -> bool:
    try:
        _close(got, wanted, "")
    except AssertionError:
        return True
    return False


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@contextlib.contextmanager
def _law(name: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"law {name}: {error}") from None
