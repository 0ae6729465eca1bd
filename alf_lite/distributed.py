"""Spreads the members of an ensemble over the ranks of ``torch.distributed``."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core import axes
from alf_lite.core.gradient_hooks import member_hooks
from alf_lite.core.graph import ABSENT, STRUCTURE, PerMember, all_tensors, clone, rebuild
from alf_lite.core.record import describe, shape_of
from alf_lite.core.stacking import as_ensemble
from alf_lite.core.values import Shared, check_members, map_tensors
from alf_lite.errors import locate
from alf_lite.members.subset import Subset
from alf_lite.nest import Nest
from alf_lite.networks.batches import over_time
from alf_lite.networks.network import Network

if dist.is_available():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

__all__ = ["Sharded", "shard_members"]


def shard_members(ensemble: nn.Module, mesh: "DeviceMesh | None" = None) -> "Sharded":
    """A copy of ``ensemble`` of which each rank stores and computes only its own members.

    Every rank calls it with the whole ``[B, n, ...]`` input, gets the whole output, and computes the same
    loss. The weights are those of the first rank's ``ensemble``. In turn, the ranks take ``ceil(n / ranks)``
    members each. One that is left with none keeps a spare member, which it runs to learn the shape of the output.

    Args:
        ensemble: Any ensemble. It is left as it was, and may be on the CPU while the mesh is on GPUs.
        mesh: A ``DeviceMesh`` with one dimension. The default is all ranks, on the ensemble's type of device,
            or on the GPUs if the process group has only NCCL.

    Example, under ``torchrun``::

        torch.distributed.init_process_group()
        critics = shard_members(make_parallel(critic, 10))
        optimizer = torch.optim.Adam(critics.parameters())
    """
    ensemble = as_ensemble(ensemble)
    devices = [tensor.device.type for _, tensor in all_tensors(ensemble)] or ["cpu"]
    if "meta" in devices:
        raise ValueError("an ensemble on the meta device has no weights to shard; build it on the CPU")
    for path, tensor in all_tensors(ensemble):
        if member_hooks(tensor):
            raise ValueError(f"the members have gradient hooks on {path!r}, which sharding would lose; remove them")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("shard_members needs a process group; call torch.distributed.init_process_group() first")
    if any(isinstance(tensor, DTensor) for _, tensor in all_tensors(ensemble)):
        raise ValueError("this ensemble is sharded already")
    mesh = init_device_mesh(_mesh_device(devices[0]), (dist.get_world_size(),)) if mesh is None else mesh
    if getattr(mesh, "ndim", None) != 1:
        raise ValueError(f"mesh must be a DeviceMesh with one dimension, such as mesh['members']; got {mesh!r}")
    return Sharded(ensemble, _Share(mesh, shape_of(ensemble)[0]))


def _mesh_device(preferred: str) -> str:
    """A type of device for which the default process group has a back end."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return preferred if preferred in served else served[0]


class Sharded(nn.Module):
    """What ``shard_members`` returns. It has the ensemble's ``state_dict`` keys, as DTensors sharded on axis 0.

    Calls, backward passes and ``gather`` are collective: all ranks must make them, in the same order.
    """

    _whole: Any

    def __init__(self, ensemble: nn.Module, share: "_Share") -> None:
        super().__init__()
        whole = rebuild(ensemble, share.distribute, deep=True)[ensemble]
        # Sharing the root's tables, rather than registering it as a child, keeps the keys of its state_dict.
        vars(self).update({name: vars(whole)[name] for name in (*STRUCTURE, "_non_persistent_buffers_set")})
        vars(self).update(_whole=whole, training=whole.training)
        self._share, self._first = share, _member_attributes(whole)
        self._spare = {} if share.own else {path: clone(t.detach()[-1:]) for path, t in all_tensors(ensemble)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        whole, share = self._whole, self._share
        try:
            if isinstance(whole, Network) and args:
                args = whole._validate(args[0]), *args[1:]
            args, kwargs = axes.map_arguments(whole, share.take, args, kwargs)
        except Exception as error:
            locate(error, whole)
            raise
        args, kwargs = nest.map_structure(share.take_unbatched, (args, kwargs))
        return axes.map_results(whole, share.join, self._call_own("forward", args, kwargs))

    def unroll(self, inputs: Nest, state: Nest = None, reset: Tensor | None = None) -> tuple[Nest, Nest]:
        """``Network.unroll``. The ranks exchange their results once, after the last step."""
        whole, share = self._whole, self._share
        if not isinstance(whole, Network):
            raise TypeError(f"only a network can be unrolled, and this is {describe(whole)}")
        inputs = map_tensors(lambda x: share.take(x, 1), over_time(whole._validate, inputs))
        outputs, state = self._call_own("unroll", (inputs, map_tensors(share.take, state), reset), {})
        return map_tensors(lambda y: share.join(y, 1), outputs), map_tensors(share.join, state)

    def gather(self) -> nn.Module:
        """An ordinary ensemble with copies of all the members, on every rank. Attributes that they set are pickled."""
        whole, share = self._whole, self._share
        with torch.no_grad():
            result = rebuild(whole, lambda t: clone(share.join(_local(t), -1)), deep=True)[whole]
        changed = {
            key: values for key, values in _member_attributes(whole).items() if values is not self._first.get(key)
        }
        found: list[Any] = [None] * share.mesh.size()
        own = {key: {i: values[i] for i in share.own} for key, values in changed.items()}
        dist.all_gather_object(found, own, share.mesh.get_group())
        for (path, name), new in (item for each in found for item in each.items()):
            state = vars(result.get_submodule(path))
            old = state.get(name, ABSENT)
            state[name] = PerMember(new.get(i, old[i] if type(old) is PerMember else old) for i in range(share.n))
        return result

    def train(self, mode: bool = True) -> "Sharded":
        self.training = self._whole.train(mode).training
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("name", "input_tensor_spec", "state_spec", "is_rnn", "initial_state"):
            return getattr(self._whole, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self._whole._get_name()}, n={self._share.n}, here={list(self._share.own)}"

    def _call_own(self, method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Nest:
        """Call this rank's members, on the live weights. What they write into themselves is kept."""
        whole, share = self._whole, self._share
        spare = {t: self._spare[path] for path, t in all_tensors(whole)} if self._spare else {}

        def own(tensor: Tensor) -> Tensor:
            local = _local(tensor)
            return torch.cat([local, spare[tensor].to(local)]) if spare else local

        indices = share.own or [share.n - 1]
        subset = Subset(whole, len(indices), lambda: indices, own)
        with self._own_random_numbers():
            result = subset.call(method, args, kwargs)
        subset.write_back(lambda node, name, new: None if new is None else share.wrap(new))
        return result

    @contextlib.contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Give each rank's members different noise, and keep the generators of ranks with one seed in step."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self._share.mesh.get_local_rank()
        on_cuda = self._share.mesh.device_type == "cuda"
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_cuda else []):
            torch.default_generator.manual_seed(seed)
            if on_cuda:
                torch.cuda.manual_seed(seed)
            yield


class _Share:
    """Which of ``n`` members this rank has, as DTensor deals them out, and the ways to and from them."""

    def __init__(self, mesh: "DeviceMesh", n: int) -> None:
        self.mesh, self.n, self.size = mesh, n, math.ceil(n / mesh.size())
        start = min(n, self.size * mesh.get_local_rank())
        self.own = range(start, min(n, start + self.size))

    def distribute(self, tensor: Tensor) -> Tensor:
        return distribute_tensor(tensor.detach(), self.mesh, [Shard(0)]).clone()

    def wrap(self, local: Tensor) -> Tensor:
        shape = torch.Size([self.n, *local.shape[1:]])
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local[: len(self.own)], self.mesh, [Shard(0)], shape=shape, stride=stride)

    def take(self, x: Tensor, batch_axis: int = 0) -> Tensor:
        """This rank's part of an input."""
        axis = batch_axis + 1
        own = _Take.apply(check_members(x, (self.n,), axis), self, axis)
        return own if self.own else torch.cat([own, x.detach().narrow(axis, self.n - 1, 1)], axis)

    def take_unbatched(self, leaf: object) -> object:
        """Let a scalar or ``Shared`` argument collect its gradient from all ranks."""

        def collect(x: Tensor) -> Tensor:
            return self.take(x.expand(1, self.n, *x.shape))[0, 0] if x.requires_grad else x

        if isinstance(leaf, Shared):
            return Shared(map_tensors(collect, leaf.value))
        return map_tensors(lambda x: x if x.ndim else collect(x), leaf)

    def join(self, y: Tensor, batch_axis: int = 0) -> Tensor:
        """The whole of a result, from each rank's part."""
        axis = min(batch_axis + 1, y.ndim - 1)
        return _Join.apply(y.narrow(axis, 0, len(self.own)), self, axis)


# Each is the other's backward pass, which gives gradients of every order.


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, share: _Share, axis: int) -> Tensor:
        ctx.place = share, axis
        return x.narrow(axis, share.own.start, len(share.own))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Join.apply(grad, *ctx.place), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, share: _Share, axis: int) -> Tensor:
        ctx.place = share, axis
        padded = y.new_zeros(*y.shape[:axis], share.size, *y.shape[axis + 1 :])
        padded.narrow(axis, 0, len(share.own)).copy_(y)
        parts = [torch.empty_like(padded) for _ in range(share.mesh.size())]
        dist.all_gather(parts, padded, share.mesh.get_group())
        return clone(torch.cat(parts, axis).narrow(axis, 0, share.n))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Take.apply(grad, *ctx.place), None, None


def _member_attributes(ensemble: nn.Module) -> dict[tuple[str, str], PerMember]:
    """The attributes that have a value for each member, by the path of their module and their name."""
    nodes = ensemble.named_modules()
    return {(path, name): v for path, node in nodes for name, v in vars(node).items() if type(v) is PerMember}


def _local(tensor: Any) -> Tensor:
    """This rank's rows of a weight or buffer, such that gradients and writes reach it."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
        return tensor.to_local()
