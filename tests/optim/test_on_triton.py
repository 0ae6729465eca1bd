"""Adam's Triton kernels against one ``torch.optim.Adam`` for each member."""

import copy
import math

import pytest
import torch
from torch import nn

from alf_lite import call_members, make_parallel, optim
from alf_lite.optim.settings import RecordedGroup
from tests.kernels.on_triton import DEVICE, launches, needs_triton
from tests.optim.test_adam import RATES, SETTINGS, N, Pair, build

pytestmark = needs_triton
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
STEP = ["adam_kernels.count", "adam_kernels.move"]


@pytest.fixture(autouse=True)
def seen():
    with launches() as names:
        yield names


@pytest.mark.parametrize("name", SETTINGS)
def test_equals_separate_optimisers(name, seen):
    pair = Pair(build(dtype=torch.float32), **SETTINGS[name])
    for step in range(3):
        if step == 1:
            pair.reset(1)
        pair.step(skip=["0.bias"] if step == 1 else [], **CLOSE)
    assert seen == STEP * 3


def test_more_parameters_than_one_launch_takes_and_members_of_several_blocks(seen):
    pair = Pair(make_parallel(nn.Sequential(nn.Linear(700, 3), *[nn.Linear(3, 3) for _ in range(8)]), N), lr=RATES)
    pair.step(**CLOSE)
    assert seen == STEP * 2


def test_parameters_that_belong_to_no_ensemble():
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(), (3,), (2, 5)]]
    theirs = copy.deepcopy(ours)
    for params, kind in ((ours, optim.Adam), (theirs, torch.optim.Adam)):
        optimizer = kind(params, 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in params).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_a_member_that_was_left_out_rests():
    ensemble = make_parallel(nn.Linear(1500, 3), 3)
    optimizer = optim.Adam(ensemble.parameters(), 0.1, weight_decay=0.1)
    before = ensemble.weight.detach().clone()
    call_members(ensemble, [0], torch.ones(2, 1, 1500)).sum().backward()
    ensemble.weight.grad[2, -1, -1] = 0.0  # one plain zero, far from the start, is a gradient
    optimizer.step()
    assert (ensemble.weight != before).flatten(1).any(1).tolist() == [True, False, True]
    assert [optimizer.state[p]["step"].tolist() for p in ensemble.parameters()] == [[1, 0, 1], [1, 0, 0]]


def test_a_scaler_unscales_the_gradients_and_skips_a_step_that_overflowed():
    scaled = build(dtype=torch.float32)
    plain, scaler = copy.deepcopy(scaled), torch.amp.GradScaler(DEVICE, 1024.0)
    first, second = (optim.Adam(each.parameters(), RATES, eps=0.1) for each in (scaled, plain))
    for factor in (1, math.inf, 2):
        x = torch.randn(5, N, 3)
        first.zero_grad()
        scaler.scale(scaled(x).sum() * factor).backward()
        scaler.step(first)
        scaler.update()
        if factor != math.inf:
            second.zero_grad()
            (plain(x).sum() * factor).backward()
            second.step()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), **CLOSE)
    torch.testing.assert_close(scaled[0].weight.grad, plain[0].weight.grad, **CLOSE)


def test_a_recorded_group_gives_its_settings_from_the_device(seen):
    pair = Pair(build(dtype=torch.float32), lr=0.01)
    groups = pair.optimizer.param_groups
    groups[0] = RecordedGroup(groups[0], torch.full((6, N), math.nan, dtype=torch.float64))
    for change in ({}, {"lr": 0.1, "eps": 0.5}):
        for optimizer in (pair.optimizer, *pair.stock):
            optimizer.param_groups[0].update(change)
        pair.step(**CLOSE)
    assert seen == STEP * 2
