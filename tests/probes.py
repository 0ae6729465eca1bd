"""Builds an ensemble from the catalogue and records what a call does, so that two ways to run it can be compared."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import Distribution

from alf_lite import make_parallel, nest, networks
from alf_lite.core.record import Batched, shape_of
from alf_lite.core.values import map_tensors, tensors_in
from tests.catalogue import CASES

ROOT = Path(__file__).parent.parent
LOOP_WARNING = "ignore::alf_lite.LoopWarning"


def some(*names):
    """The cases for a slow check: these, or the whole catalogue if ``ALF_LITE_TEST_ALL`` is set."""
    return list(CASES if os.environ.get("ALF_LITE_TEST_ALL") else names)


def every_third(names, first=0):
    """The cases for a sweep of middling cost: a third of these, or all if ``ALF_LITE_TEST_ALL`` is set."""
    return list(names) if os.environ.get("ALF_LITE_TEST_ALL") else list(names)[first::3]


def build(name, n=3, batch=5):
    """An ensemble whose members differ in every parameter, and arguments for it. A random one is in eval mode."""
    ensemble = make_parallel(CASES[name].build(), n).train(not CASES[name].random)
    with torch.no_grad():
        for parameter in ensemble.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return ensemble, draw(name, ensemble, batch)


def draw(name, module, batch=5):
    """Arguments for an ensemble or a plain module of the case ``name``, with a state that is not zero if it has one."""
    case = CASES[name]
    is_ensemble = len(shape_of(module)) > name.endswith("-ensemble")
    args = case.ensemble_args(module, batch) if is_ensemble else case.args(batch)
    if isinstance(module, networks.Network) and module.is_rnn:
        state = module.initial_state(batch)
        return *args, map_tensors(lambda s: torch.randn_like(s) if s.is_floating_point() else s.random_(2), state)
    return args


def in_double(module, args):
    """``module.double()`` and arguments for it."""
    return module.double(), map_tensors(lambda x: x.double() if x.is_floating_point() else x, args)


def values(result):
    """The tensors of a result. A distribution counts as those that it is made of."""
    return [t for leaf in nest.flatten(result) for t in _parts(leaf)]


def _parts(leaf):
    if not isinstance(leaf, Distribution):
        return tensors_in(leaf)
    if hasattr(leaf, "component_distribution"):
        return _parts(leaf.mixture_distribution) + _parts(leaf.component_distribution)
    if hasattr(leaf, "base_dist"):
        return _parts(leaf.base_dist)
    return [leaf._param] if hasattr(leaf, "_param") else [getattr(leaf, name) for name in leaf.arg_constraints]


def loss_of(result):
    return sum((y.sin() + y / 2).sum() for y in values(result) if y.is_floating_point())


def seed(value):
    """``torch.manual_seed``, without the millisecond that it spends on a traceback for each absent device."""
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(value)


def outputs(function, args):
    """The values of a call, with the same random numbers each time."""
    seed(1)
    return values(function(*args))


def observe(module, args, function=None):
    """The outputs, gradients and buffers after a call of ``function``, which defaults to ``module``."""
    args = map_tensors(lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), args)
    module.zero_grad()
    found = outputs(module if function is None else function, args)
    if any(y.requires_grad for y in found):
        loss_of(found).backward()
    return {
        "outputs": [y.detach() for y in found],
        "input gradients": [gradient(x) for x in tensors_in(args)],
        "gradients": {name: gradient(p) for name, p in module.named_parameters()},
        "buffers": {name: t.detach().clone() for name, t in module.named_buffers()},
    }


def gradient(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


class Flat(nn.Module):
    """A module as a map from tensors to tensors, which is what a saved program is."""

    def __init__(self, module, args):
        super().__init__()
        self.module, self.args = module, [args]

    def forward(self, *tensors):
        rest = iter(tensors)
        return tuple(values(self.module(*map_tensors(lambda _: next(rest), self.args[0]))))


def run_python(*arguments, timeout=600):
    """Run a fresh interpreter in the repository, and return what it printed."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def unless_torch_fails(name, check):
    """If the block fails, and so does ``check`` on a plain module with nothing of ours, skip with torch's reason."""
    try:
        yield
    except Exception:
        plain = CASES[name].build()
        if not any(isinstance(part, Batched) for part in plain.modules()):
            try:
                check(plain)
            except Exception as error:
                pytest.skip(f"{name} fails as a plain module too: {str(error).strip().splitlines()[0]}")
        raise
