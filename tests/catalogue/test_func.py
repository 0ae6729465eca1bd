"""``torch.func`` transforms around an ensemble, over the whole catalogue."""

import pytest
import torch
from torch.func import functional_call

from alf_lite.core.values import map_tensors, tensors_in
from tests.catalogue import CASES
from tests.probes import (
    LOOP_WARNING,
    Flat,
    assert_close,
    build,
    draw,
    every_third,
    in_double,
    loss_of,
    unless_torch_fails,
)

pytestmark = pytest.mark.filterwarnings(
    LOOP_WARNING, "ignore:There is a performance drop", "ignore::DeprecationWarning"
)


def as_function(module, args):
    """The loss as a function of the parameters, the floating-point inputs and an offset, and their values."""
    flat, tensors = Flat(module, args), tensors_in(args)

    def loss(weights, inputs, offset):
        rest = iter(inputs)
        given = tuple(next(rest).clone() if x.is_floating_point() else x for x in tensors)
        return loss_of(functional_call(flat, weights, given)) + offset

    weights = {key: p.detach() for key, p in flat.named_parameters() if p.requires_grad}
    return loss, (weights, [x for x in tensors if x.is_floating_point()], torch.zeros((), dtype=torch.float64))


def by_autograd(loss, point):
    leaves = map_tensors(lambda t: t.clone().requires_grad_(), point)
    value = loss(*leaves)
    value.backward()
    return map_tensors(lambda t: torch.zeros_like(t) if t.grad is None else t.grad.to_dense(), leaves)


def check_grad(loss, point):
    assert_close(torch.func.grad(loss, (0, 1, 2))(*point), by_autograd(loss, point))


def check_jvp(loss, point):
    direction = map_tensors(torch.randn_like, point)
    slope = torch.func.jvp(loss, point, direction)[1]
    terms = torch.stack(tensors_in(map_tensors(lambda g, d: (g * d).sum(), by_autograd(loss, point), direction)))
    torch.testing.assert_close(slope, terms.sum())


def check_vmap(loss, point):
    points = [point, map_tensors(lambda t: t * 0.9, point)]
    got = torch.func.vmap(loss)(*map_tensors(lambda *parts: torch.stack(parts), *points))
    assert_close(got, torch.stack([loss(*each) for each in points]))


@pytest.mark.parametrize("check", [check_grad, check_jvp, check_vmap], ids=["grad", "jvp", "vmap"])
@pytest.mark.parametrize("name", every_third(CASES))
def test_transform(name, check):
    def run(module):
        loss, point = as_function(*in_double(module.eval(), draw(name, module)))
        check(loss, point)

    with unless_torch_fails(name, run):
        run(build(name)[0])
