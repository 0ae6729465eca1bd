"""Compares an ensemble with the plain modules that it was stacked from."""

import warnings

import torch
from torch import nn

from alf_lite import LoopWarning, Shared, nest, stack
from alf_lite.core.record import Way
from alf_lite.core.values import map_tensors, tensors_in

N = 3
TOLERANCE = {"rtol": 1e-8, "atol": 1e-9}


def randn(*shape):
    """An input for N members, given one member's shape."""
    return torch.randn(shape[0], N, *shape[1:], dtype=torch.float64)


def distinct(build, n=N):
    """Plain modules in float64 that differ in every parameter, even those that start out constant."""
    members = [build().double() for _ in range(n)]
    with torch.no_grad():
        for parameter in nn.ModuleList(members).parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return members


def assert_same_call(ensemble, members, *args, method="__call__", **kwargs):
    """Outputs, gradients and buffers match, and the caller's tensors are left alone."""

    def call(module, inputs):
        outputs = tensors_in(getattr(module, method)(*inputs[0], **inputs[1]))
        terms = [y.sin().sum() for y in outputs if y.requires_grad]
        module.zero_grad()
        if terms:
            sum(terms).backward()
        return outputs

    def leaf(x):
        return x.detach().requires_grad_(x.is_floating_point() and x.ndim > 1 and x.stride(1) > 0)

    def gradient(x):
        return torch.zeros_like(x) if x.grad is None else x.grad.to_dense()

    inputs = map_tensors(leaf, (args, kwargs))
    before = [x.detach().clone() for x in tensors_in(inputs)]
    outputs = call(ensemble, inputs)
    torch.testing.assert_close(tensors_in(inputs), before, rtol=0, atol=0)
    for i, plain in enumerate(members):
        own = map_tensors(lambda x, i=i: (x[:, i] if x.ndim else x).detach().requires_grad_(x.requires_grad), inputs)
        copies = map_tensors(lambda x: x.clone(memory_format=torch.contiguous_format), own)
        wanted = call(plain, nest.map_structure(lambda x: x.value if isinstance(x, Shared) else x, copies))
        torch.testing.assert_close([y.select(min(1, y.ndim - 1), i) for y in outputs], wanted, **TOLERANCE)
        for whole, part in zip(tensors_in(inputs), tensors_in(own), strict=True):
            if whole.requires_grad:
                torch.testing.assert_close(gradient(whole)[:, i], gradient(part), **TOLERANCE)
        got = {name: gradient(p)[i] for name, p in ensemble.named_parameters()}
        torch.testing.assert_close(got, {name: gradient(p) for name, p in plain.named_parameters()}, **TOLERANCE)
        state = {name: t[i] for name, t in ensemble.state_dict().items()}
        torch.testing.assert_close(state, dict(plain.state_dict()), **TOLERANCE)


def assert_runs(path, build, *args, **kwargs):
    """The ensemble equals its members, twice in training and once in eval mode, and trains by ``path``."""
    members = distinct(build)
    ensemble = stack(members)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for training in (True, True, False):
            for module in (ensemble, *members):
                module.train(training)
            assert_same_call(ensemble, members, *args, **kwargs)
            assert not training or path_of(ensemble).startswith(path), path_of(ensemble)
    assert sum(w.category is LoopWarning for w in caught) == path.startswith("loop")
    return ensemble


def path_of(ensemble):
    """How the last call of foreign code ran: "kernel", "vmap", or "loop: " and the reason if any part looped."""
    everywhere = [node._record.runs for node in ensemble.modules()]
    runs = next((runs for runs in everywhere if runs.reason and everywhere[0].way is not Way.KERNEL), everywhere[0])
    return runs.way.value + f": {runs.reason}" * bool(runs.reason)


class Custom(nn.Module):
    """A hand-written module whose ``forward`` is ``function(self, ...)``."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        self.fc = nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
