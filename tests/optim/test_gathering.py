"""Members that are selected or joined go on training exactly as they would have where they were."""

import copy

import pytest
import torch
from torch import nn

from alf_lite import flat_parameters, layers, make_parallel, member, optim, reset_members, stack
from alf_lite.optim.gathering import gather_optimizer

BUILDS = {
    "ours": lambda e, k: optim.Adam(e.parameters(), 0.01),
    "ours, unlike rates": lambda e, k: optim.Adam(e.parameters(), 0.01 * k, amsgrad=True),
    "ours, for each member": lambda e, k: optim.Adam(e.parameters(), [0.1, 0.02, 0.03 * k], (0.5, [0.9, 0.8, 0.7])),
    "stock": lambda e, k: torch.optim.RMSprop(e.parameters(), momentum=0.5),
    "PerMember": lambda e, k: optim.PerMember(e, lambda m: torch.optim.Adafactor(m.parameters(), 0.01 * k)),
}


def train(ensemble, optimizer):
    optimizer.zero_grad()
    ensemble(torch.ones(2, len(ensemble.weight), 3)).square().sum().backward()
    optimizer.step()


def trained(build, k=1):
    ensemble = make_parallel(nn.Linear(3, 2), 3)
    optimizer = build(ensemble, k)
    for _ in range(2):
        train(ensemble, optimizer)
    return optimizer, ensemble


def gather(parts):
    result = stack([member(ensemble, i) for _, ensemble, indices in parts for i in indices])
    return result, gather_optimizer(parts, result)


@pytest.mark.parametrize("choices", [[[2, 0, 2, 1]], [[2], [0, 1]]], ids=["select", "join"])
@pytest.mark.parametrize("name", BUILDS)
def test_members_go_on_as_before(name, choices):
    parts = [(*trained(BUILDS[name], k), indices) for k, indices in enumerate(choices, 1)]
    if name != "stock":
        reset_members(parts[0][1], [2], parts[0][0])
    result, gathered = gather(parts)
    assert type(gathered) is type(parts[0][0])
    for _ in range(2):
        train(result, gathered)
        for optimizer, ensemble, _ in parts:
            train(ensemble, optimizer)
    torch.testing.assert_close(flat_parameters(result), torch.cat([flat_parameters(e)[i] for _, e, i in parts]))


def test_a_shared_trunk_stays_in_the_optimiser():
    trunk, heads = nn.Linear(3, 3), make_parallel(nn.Linear(3, 2), 3)
    optimizer = optim.Adam([*trunk.parameters(), *heads.parameters()])
    nn.Sequential(trunk, layers.Replicate(3), heads)(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    result, gathered = gather([(optimizer, heads, [1])])
    assert set(gathered.param_groups[0]["params"]) == {*trunk.parameters(), *result.parameters()}
    torch.testing.assert_close(gathered.state[trunk.weight], optimizer.state[trunk.weight])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (BUILDS["ours"], "cannot join a RMSprop and a Adam"),
        (lambda e, k: torch.optim.RMSprop(e.parameters(), momentum=0.1), "differ in 'momentum'"),
        (lambda e, k: torch.optim.RMSprop([e.bias], momentum=0.5), "hold different parameters"),
        (BUILDS["stock"], "differ in 'step'"),
    ],
)
def test_unlike_optimisers_are_refused(other, message):
    parts = [(*trained(build), [0]) for build in (BUILDS["stock"], other)]
    train(parts[1][1], parts[1][0])
    before = copy.deepcopy(parts[0][0].state_dict()["state"])
    with pytest.raises(ValueError, match=message):
        gather(parts)
    torch.testing.assert_close(parts[0][0].state_dict()["state"], before)
