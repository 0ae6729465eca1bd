"""DDP, FSDP2 and ``shard_members`` on real gloo processes. The checks themselves are in ``on_ranks``."""

import re
import runpy

import pytest
import torch
from torch import nn

from alf_lite import distributed, make_parallel, stack
from alf_lite.distributed import shard_members
from tests.probes import run_python

needs_gloo = pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")


def launch(directory, *jobs):
    """Run jobs such as ``"2:ddp"`` in turn, each on its number of ranks."""
    printed = run_python("-m", "tests.on_ranks", directory, *jobs)
    assert re.findall(r"^passed (\S+)$", printed, re.MULTILINE) == list(jobs)


@needs_gloo
def test_sharded_members_equal_the_whole_ensemble(tmp_path):
    launch(tmp_path, "2:sharded_equals_whole", "3:sharded_equals_whole", "3:second_order_gradients")


@needs_gloo
def test_sharded_members_in_use(tmp_path):
    launch(
        tmp_path,
        *(f"{ranks}:ranks_store_only_their_own" for ranks in (2, 3)),
        "3:shared_input_state_and_unroll",
        "3:foreign_code_keeps_its_state",
        "3:members_draw_separately_and_ranks_stay_in_step",
        "3:sharded_training",
        "3:bad_input_is_refused_on_every_rank",
        *("2:save_checkpoint", "1:load_checkpoint", "3:load_checkpoint"),
    )


@needs_gloo
def test_ddp_and_fsdp(tmp_path):
    launch(tmp_path, "2:ddp", "2:ddp_gives_every_replica_the_constants", "2:fsdp", "2:fsdp_layer_by_layer")


@needs_gloo
def test_the_torchrun_example_learns_and_resumes(tmp_path):
    def torchrun(ranks, steps):
        options = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        script = "examples/sharded.py", f"--steps={steps}", f"--checkpoint={tmp_path}"
        printed = run_python("-m", "torch.distributed.run", *options, f"--nproc-per-node={ranks}", *script)
        assert f"5 members on {ranks} ranks" in printed
        return [float(number) for number in re.findall(r"\d+\.\d+", printed[printed.index("Error of") :])]

    error, near, far = torchrun(2, steps=300)
    assert error < 0.1 and far > 3 * near
    assert torchrun(1, steps=0) == pytest.approx([error, near, far], abs=0.002)


def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(TypeError, match="expected an ensemble, got a plain Linear"):
        shard_members(nn.Linear(4, 2))
    with pytest.raises(ValueError, match="meta device"):
        shard_members(make_parallel(nn.Linear(4, 2), 3).to("meta"))
    hooked = nn.Linear(4, 2)
    hooked.bias.register_hook(torch.neg)
    with pytest.raises(ValueError, match="gradient hooks on 'bias'"):
        shard_members(stack([hooked, hooked]))
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard_members(make_parallel(nn.Linear(4, 2), 3))


@needs_gloo
@pytest.mark.parametrize(
    ("backends", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_the_default_mesh_is_on_a_device_that_the_process_group_serves(monkeypatch, backends, device):
    def init_device_mesh(device_type, shape):
        raise LookupError(f"{device_type} {shape}")

    for name, value in {"is_initialized": True, "get_world_size": 2, "get_backend_config": backends}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(distributed, "init_device_mesh", init_device_mesh)
    with pytest.raises(LookupError, match=rf"{device} \(2,\)"):
        shard_members(make_parallel(nn.Linear(4, 2), 3))


def test_the_module_loads_where_torch_has_no_distributed_package(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    names = runpy.run_path(distributed.__file__)
    assert "DTensor" not in names
    with pytest.raises(RuntimeError, match="needs a process group"):
        names["shard_members"](make_parallel(nn.Linear(4, 2), 3))
