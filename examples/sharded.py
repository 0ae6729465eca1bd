"""A deep ensemble whose members are spread over several processes, fitted to a noisy sine.

    .venv/bin/torchrun --standalone --nproc-per-node 2 examples/sharded.py

Each rank stores and trains its own members, on a GPU of its own if there are enough. The checkpoint loads
on any number of ranks: run it again with the same ``--checkpoint=DIRECTORY`` and it goes on from there.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from absl import app, flags
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from tqdm import trange

from alf_lite import TensorSpec
from alf_lite.distributed import shard_members
from alf_lite.networks import EncodingNetwork


def main(members: int, steps: int, checkpoint: Path | None) -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    is_first = dist.get_rank() == 0
    torch.manual_seed(0)  # so that all ranks sample the same batches

    network = EncodingNetwork(TensorSpec((1,)), fc_layer_params=(64, 64), activation=torch.tanh, last_layer_size=1)
    ensemble = shard_members(network.make_parallel(members), init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(ensemble.parameters(), lr=1e-2)

    def state() -> dict:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(ensemble, optimizer), strict=True))

    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(saved := state(), checkpoint_id=checkpoint)
        set_state_dict(ensemble, optimizer, **saved)

    for _ in trange(steps, disable=not is_first):
        x = 6 * torch.rand(128, 1, device=device) - 3
        target = x.sin() + 0.1 * torch.randn_like(x)
        prediction, _ = ensemble(x)  # [128, members, 1], on every rank
        optimizer.zero_grad()
        (prediction - target[:, None]).square().mean(0).sum().backward()
        optimizer.step()

    if checkpoint:
        dcp.save(state(), checkpoint_id=checkpoint)

    x = torch.linspace(-3, 3, 100, device=device)[:, None]
    with torch.no_grad():
        near, far = ensemble(x)[0], ensemble(x + 9)[0]
    if is_first:
        print(f"{members} members on {dist.get_world_size()} ranks ({device})")
        print(f"Error of the worst member: {(near - x.sin()[:, None]).square().mean(0).sqrt().max():.3f}")
        print(f"Disagreement: {near.std(1).mean():.3f} on the data, {far.std(1).mean():.3f} away from it")
    dist.destroy_process_group()
    time.sleep(0.5)  # gloo's threads outlive that call, and abort the process if Python exits as they free a tensor


if __name__ == "__main__":
    MEMBERS = flags.DEFINE_integer("members", 5, "The size of the ensemble.", lower_bound=2)
    STEPS = flags.DEFINE_integer("steps", 500, "The number of updates.", lower_bound=0)
    CHECKPOINT = flags.DEFINE_string("checkpoint", None, "A directory to resume from and to save in.")
    if "LOCAL_RANK" not in os.environ:  # started without torchrun
        raise SystemExit(__doc__)
    app.run(lambda _: main(MEMBERS.value, STEPS.value, Path(CHECKPOINT.value) if CHECKPOINT.value else None))
