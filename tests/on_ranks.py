"""Checks that run on real gloo processes, each against the same work done by one process.

``python -m tests.on_ranks DIRECTORY RANKS:CHECK...`` forks the ranks, which meet through a file in the directory.
"""

import copy
import datetime
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo  # before the forks, or each rank would import it for each check
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from alf_lite import InputError, Shared, clip_grad_norm_, make_parallel, make_parallel_input, optim, polyak_update
from alf_lite.core.values import map_tensors
from alf_lite.distributed import shard_members
from tests.catalogue import CASES
from tests.foreign.test_attributes import Spectrum, actor
from tests.probes import assert_close, assert_equal, build, draw, every_third, loss_of, observe, some, values

FAMILIES = (
    *("FC-norms", "Conv2D", "Sequential-tied", "CriticNetwork-encoders", "ActorDistributionNetwork-nest"),
    *("LSTMEncodingNetwork", "Sequential-recurrent", "WithPrior", "nn.Sequential-conv", "nn.LSTM", "nn.Embedding"),
    *("nn.MultiheadAttention", "foreign-critic", "foreign-parameter", "foreign-module_list", "foreign-branching"),
    *("foreign-recurrent", "foreign-Network_subclass", "foreign-hooked", "FC-ensemble"),
)


def whole(value):
    return map_tensors(lambda t: t.full_tensor() if isinstance(t, DTensor) else t, value)


def each(names):
    """The cases in turn, with the same seed on all ranks."""
    for name in names:
        if dist.get_rank() == 0:
            print("case", name, flush=True)
        torch.manual_seed(0)
        yield name


def train(module, optimizer, batches):
    for args in batches:
        optimizer.zero_grad()
        loss_of(module(*map_tensors(torch.clone, args))).backward()
        if isinstance(optimizer, optim.Adam):
            clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()


def sharded_equals_whole(directory):
    """Five members are uneven on two ranks. On three, four members leave the last rank with none."""
    n = 5 if dist.get_world_size() == 2 else 4
    for name in each(every_third(CASES) if dist.get_world_size() == 2 else some(*FAMILIES)):
        ensemble, args = build(name, n)
        sharded = shard_members(ensemble)
        assert list(sharded.state_dict()) == list(ensemble.state_dict())
        assert_close(whole(observe(sharded, args)), observe(ensemble, args))
        assert_close(sharded.gather().state_dict(), ensemble.state_dict())


def ranks_store_only_their_own(directory):
    for n, counts in {2: {1: [1, 0], 5: [3, 2]}, 3: {1: [1, 0, 0], 5: [2, 2, 1]}}[dist.get_world_size()].items():
        torch.manual_seed(0)
        first = make_parallel(nn.Linear(4, 2), n)
        torch.manual_seed(dist.get_rank())
        sharded = shard_members(make_parallel(nn.Linear(4, 2), n))
        assert sharded.weight.to_local().untyped_storage().nbytes() == counts[dist.get_rank()] * 8 * 4
        torch.manual_seed(0)
        args = [torch.randn(5, n, 4)]
        assert_close(whole(observe(sharded, args)), observe(first, args))


def shared_input_state_and_unroll(directory):
    for name in each(["LSTMEncodingNetwork", "Sequential-recurrent", "foreign-Network_subclass"]):
        ensemble, (x, state) = build(name, 4)
        sharded = shard_members(ensemble)
        assert sharded.state_spec == ensemble.state_spec
        for args in ([x[:, 0]], [x[:, 0], state], [x, sharded.initial_state(5)]):
            assert_close(whole(observe(sharded, args)), observe(ensemble, args))
        args = torch.randn(3, 5, 4), state, torch.rand(3, 5) < 0.3
        assert_close(whole(observe(sharded, args, sharded.unroll)), observe(ensemble, args, ensemble.unroll))


def second_order_gradients(directory):
    def penalty(module):
        def run(x):
            (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
            return (slope[:, :, None] * slope[:, None]).sum(-1)  # couples the members

        return run

    ensemble, args = build("Sequential", 4)
    sharded = shard_members(ensemble)
    assert_close(whole(observe(sharded, args, penalty(sharded))), observe(ensemble, args, penalty(ensemble)))


class Tracker(nn.Module):
    """Takes arguments without a batch, returns a scalar, rebinds a buffer and sets attributes."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.calls, self.last = 0, 0.0

    def forward(self, x, mask, scale):
        y = self.fc(x) * mask * scale + self.mean + self.calls + self.last
        self.mean, self.calls, self.last = y.detach().mean(0), self.calls + 1, y.detach().mean().item()
        return y, y.mean()


def foreign_code_keeps_its_state(directory):
    def marked(module):
        return lambda x, mask, scale: module(x, scale=scale, mask=Shared(mask))

    ensemble, args = make_parallel(Tracker(), 4), (torch.randn(5, 4, 4), torch.rand(4), torch.tensor(0.5))
    sharded = shard_members(ensemble)
    for _ in range(3):
        assert_close(whole(observe(sharded, args, marked(sharded))), observe(ensemble, args, marked(ensemble)))
    gathered = sharded.gather()
    assert_close(observe(gathered, args, marked(gathered)), observe(ensemble, args, marked(ensemble)))


def members_draw_separately_and_ranks_stay_in_step(directory):
    sharded, x = shard_members(make_parallel(nn.Dropout(), 5)), torch.ones(4000, 5, requires_grad=True)
    y = checkpoint(sharded, x, use_reentrant=False)
    agreement = (y[:, :, None] == y[:, None]).float().mean(0)
    torch.testing.assert_close(agreement, (torch.eye(5) + 1) / 2, rtol=0, atol=0.05)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert not torch.equal(sharded(x), y)
    draws = [None] * dist.get_world_size()
    dist.all_gather_object(draws, torch.rand(()).item())
    assert len(set(draws)) == 1
    assert_equal(sharded.eval()(x), x)


def sharded_training(directory):
    optimizers = [
        torch.optim.Adam,
        lambda p: torch.optim.SGD(p, 0.01, 0.9),
        lambda p: optim.Adam(p, [0.1, 0.2, 0.3, 0.4], weight_decay=0.1, amsgrad=True),
    ]
    for name, make in zip(each(["CriticNetwork", "nn.Sequential-conv", "foreign-critic"]), optimizers, strict=True):
        ensemble, args = build(name, 4)
        args = map_tensors(Tensor.double, args)
        sharded, batches, found = shard_members(ensemble).double(), [args] * 3, []
        for module in (sharded, ensemble.double()):
            target = copy.deepcopy(module)
            train(module, make(module.parameters()), batches)
            polyak_update(target, module, 0.1)
            found.append(whole((module.state_dict(), target.state_dict(), values(target.eval()(*args)))))
        torch.testing.assert_close(*found)


def bad_input_is_refused_on_every_rank(directory):
    ensemble = make_parallel(nn.Linear(4, 2), 4)
    sharded = shard_members(ensemble)
    with pytest.raises(InputError, match=r"\[B, 4, ...\].*got \[5, 2, 4\]"):
        sharded(torch.ones(5, 2, 4))
    with pytest.raises(InputError, match="expected input"):
        sharded(torch.ones(5, 4, 3))
    with pytest.raises(TypeError, match="only a network"):
        sharded.unroll(torch.ones(2, 5, 4, 4))
    with pytest.raises(TypeError, match="expected an ensemble"):
        shard_members(sharded)
    with pytest.raises(ValueError, match="one dimension"):
        shard_members(ensemble, init_device_mesh("cpu", (dist.get_world_size(), 1)))
    with pytest.raises(ValueError, match="sharded already"):
        shard_members(fully_shard(copy.deepcopy(ensemble), mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
    assert_close(sharded(make_parallel_input(torch.ones(5, 4), 4)), ensemble(torch.ones(5, 4, 4)))


def training_run(steps, convert=shard_members, seed=0):
    torch.manual_seed(0)
    batches = [[torch.randn(6, 5, 2, 5, 3)] for _ in range(4)]
    torch.manual_seed(seed)
    module = convert(make_parallel(CASES["nn.Sequential-conv"].build(), 5))
    optimizer = torch.optim.Adam(module.parameters(), eps=1e-3)
    train(module, optimizer, batches[:steps])
    return module, optimizer, batches[steps:]


def save_checkpoint(directory):
    module, optimizer, _ = training_run(2)
    weights, moments = get_state_dict(module, optimizer)
    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=directory / "checkpoint")


def load_checkpoint(directory):
    """On one rank it loads into an ordinary ensemble."""
    module, optimizer, batches = training_run(2, shard_members if dist.get_world_size() > 1 else lambda e: e, seed=1)
    weights, moments = get_state_dict(module, optimizer)
    dcp.load({"weights": weights, "moments": moments}, checkpoint_id=directory / "checkpoint")
    set_state_dict(module, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(module, optimizer, batches)
    torch.testing.assert_close(whole(module.state_dict()), training_run(4, lambda e: e)[0].state_dict())


def data_parallel(wrap, names=FAMILIES):
    """Each rank has a batch of its own, and the gradient is the mean over the ranks."""
    for name in each(names):
        ensemble, _ = build(name)
        reference, size = copy.deepcopy(ensemble.eval()), dist.get_world_size()
        wrapped = wrap(ensemble)
        optimizers = [torch.optim.SGD(module.parameters(), 0.01) for module in (wrapped, reference)]
        for _ in range(2):
            batches = [draw(name, reference) for _ in range(size)]
            train(wrapped, optimizers[0], [batches[dist.get_rank()]])
            optimizers[1].zero_grad()
            (sum(loss_of(reference(*args)) for args in batches) / size).backward()
            optimizers[1].step()
        assert_close(whole(ensemble.state_dict()), reference.state_dict())


def ddp(directory):
    data_parallel(DistributedDataParallel)


def ddp_gives_every_replica_the_constants(directory):
    for plain in (Spectrum(), actor()):
        ensemble, x = make_parallel(plain, 3), torch.randn(5, 3, 16)
        wanted = copy.deepcopy(ensemble)(x)
        for constant in ensemble.buffers():
            constant.add_(dist.get_rank())
        assert_equal(DistributedDataParallel(ensemble)(x), wanted)


def fsdp(directory):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    data_parallel(lambda ensemble: fully_shard(ensemble, mesh=mesh))


def fsdp_layer_by_layer(directory):
    def wrap(ensemble):
        for part in reversed(list(ensemble.modules())):
            if part is ensemble or (hasattr(part, "weight") and "out_proj" not in vars(ensemble)["_modules"]):
                fully_shard(part, mesh=mesh)
        return ensemble

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    # The loop, and a layer with two member axes, slice their children's weights before FSDP would fetch them.
    data_parallel(wrap, [name for name in FAMILIES if not (CASES[name].loops or name.endswith("-ensemble"))])


def run(rank, size, check, directory, meeting):
    warnings.simplefilter("ignore")
    store = dist.FileStore(str(meeting), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=120))
    torch.manual_seed(0)
    check(directory)
    dist.barrier()
    dist.destroy_process_group()


def main(directory, jobs):
    for number, job in enumerate(jobs):
        size, name = job.split(":")
        arguments = int(size), globals()[name], directory, directory / f"meeting-{number}"
        torch.multiprocessing.start_processes(run, arguments, int(size), start_method="fork")
        print(f"passed {job}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
