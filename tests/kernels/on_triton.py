"""Runs the Triton kernels: on a GPU if there is one, and otherwise on the CPU by Triton's interpreter."""

import contextlib
import importlib.util
import math
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest
import torch
from packaging.version import Version

from alf_lite.kernels.context import is_ordinary
from alf_lite.kernels.cuda import launch, mlp, mlp_plan, recurrent, sums
from tests.kernels.guards import MARGIN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def obstacle():
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if DEVICE == "cuda":
        return launch.obstacle(0)
    is_broken = Version(version("triton")) < Version("3.7") and Version(np.__version__) >= Version("2.4")
    return "Triton 3.6's interpreter needs NumPy below 2.4" if is_broken else None


needs_triton = pytest.mark.skipif(obstacle() is not None, reason=str(obstacle()))


class Interpreted:
    """Stands in for a ``Kernel``, and checks that each argument is the multiple that its type promises."""

    def __init__(self, name, types, plan, warps, stages, device):
        self.function, self.types, self.plan = launch.function(name), tuple(types.values()), plan

    def __call__(self, programs, *arguments):
        # The interpreter would patch the language anew at every call of a function, which takes most of its time.
        interpreter, scopes = importlib.import_module("triton.runtime.interpreter"), {}

        def patch_once(function, patch=interpreter._patch_lang):
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch(function)
            return scopes[function.__module__]

        with np.errstate(all="ignore"), mock.patch.object(interpreter, "_patch_lang", patch_once):
            self.function[programs,](*map(typed, self.types, arguments), self.plan)


def typed(kind, value):
    if not isinstance(kind, str):
        return getattr(kind, "_make", tuple)([typed(*pair) for pair in zip(kind, value, strict=True)])
    language, interpreter = map(importlib.import_module, ("triton.language", "triton.runtime.interpreter"))
    name, _, multiple = kind.partition(":")
    assert not multiple or value % int(multiple) == 0
    dtype = language.str_to_ty(name, None)
    data = np.array([value], {"i64": np.int64, "fp32": np.float32, "fp64": np.float64}.get(name, np.uint64))
    return language.tensor(interpreter.TensorHandle(data, dtype), dtype)


@contextlib.contextmanager
def launches():
    """Inside, the kernels run wherever they can, and what they write starts as NaN between two margins.

    Yields the names of the kernels that are launched.
    """
    made, seen, real = [], [], launch.Kernel if DEVICE == "cuda" else Interpreted

    def empty(like, *shape, strides=None):
        made.append(like.new_full((math.prod(shape) + 2 * MARGIN,), 12345.0))
        inside = made[-1][MARGIN:-MARGIN].fill_(math.nan)
        return (inside.view(shape) if strides is None else inside.as_strided(shape, strides)).detach()

    class Listed(real):
        def __init__(self, name, *rest):
            super().__init__(name, *rest)
            self.name = name

        def __call__(self, *arguments):
            seen.append(self.name)
            super().__call__(*arguments)

    patches = [(launch, "empty", empty), (launch, "Kernel", Listed), (sums, "SHORTEST_PART", 64)]
    patches += [(form, "suits", lambda *_: True) for form in (mlp, recurrent)]
    if DEVICE == "cpu":
        patches += [(launch, "takes", is_ordinary), (launch, "processors", lambda _: 4)]
    with contextlib.ExitStack() as stack:
        for cache in (launch.compiled, mlp_plan.passes_of, recurrent.scan_of, recurrent.sums_of):
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(torch.device(DEVICE))
        yield seen
    for whole in made:
        assert (whole[:MARGIN] == 12345).all() and (whole[-MARGIN:] == 12345).all(), "a kernel wrote out of bounds"
