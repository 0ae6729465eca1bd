"""The peer outside PyTorch: ``jit(vmap(...))`` in JAX, with the whole update as one compiled function."""

import importlib
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders import RATE, TAU, Inputs, stacked
from benchmarks.families import Convolutions, Recurrence
from benchmarks.workloads import Workload


class JaxPeer:
    """Has the methods of a ``Contender``."""

    def __init__(self, workload: Workload, members: list[nn.Module], inputs: Inputs) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU's memory
        self.jax = jax = importlib.import_module("jax")
        self.workload, self.on_cpu = workload, inputs[0].is_cpu
        # JAX would round every product to TF32 on a GPU. torch does so only inside cuDNN.
        rounds = not self.on_cpu and isinstance(workload.family, (Convolutions, Recurrence))
        self.precision = "tensorfloat32" if rounds and torch.backends.cudnn.allow_tf32 else "float32"
        device = jax.devices("gpu" if inputs[0].is_cuda else "cpu")[0]

        def convert(tensor: Tensor) -> Any:
            return jax.device_put(tensor.cpu().numpy().copy(), device)

        weights = [convert(weight) for weight in workload.family.arrange(stacked(members))]
        count = sum(parameter.requires_grad for parameter in members[0].parameters())  # a prior's weights come last
        self.weights, self.frozen, self.inputs = weights[:count], weights[count:], [convert(x) for x in inputs]
        moments = [[convert(torch.zeros(weight.shape)) for weight in self.weights] for _ in range(2)]
        self.state = [weight.copy() for weight in self.weights], *moments, convert(torch.zeros(()))
        self._forward, self._gradient = jax.jit(self._apply), jax.jit(jax.grad(self._loss))
        self._update = jax.jit(self._step, donate_argnums=(0, 1))

    def forward(self) -> Any:
        return self._forward(self.weights + self.frozen, self.inputs).block_until_ready()

    def forward_and_backward(self) -> Any:
        return self.jax.block_until_ready(self._gradient(self.weights, self.frozen, self.inputs, 0.0))

    def update(self) -> None:
        some = np.array(self.workload.draw_targets() or [], np.int32)
        new = self._update(self.weights, self.state, self.frozen, self.inputs, some)
        self.weights, self.state = self.jax.block_until_ready(new)

    def results(self) -> tuple[Tensor, float]:
        grads = self.forward_and_backward() if len(self.workload.timings) > 1 else []
        size = sum(float(np.square(grad, dtype=np.float64).sum()) for grad in self.jax.device_get(grads)) ** 0.5
        return torch.tensor(self.jax.device_get(self.forward())), size

    def _apply(self, weights: list[Any], inputs: list[Any]) -> Any:
        x = self.jax.numpy.concatenate(inputs, -1)
        one = self.workload.family.in_jax
        if isinstance(self.workload.family, Convolutions) and self.on_cpu:
            # There XLA's backward pass of the grouped convolution that vmap makes is up to 100 times slower.
            return self.jax.numpy.stack([one(self.jax, own, x) for own in zip(*weights, strict=True)])
        with self.jax.default_matmul_precision(self.precision):
            axes = 0, None if self.workload.is_shared(x) else 0
            return self.jax.vmap(lambda own, x: one(self.jax, own, x), axes)(weights, x)

    def _loss(self, weights: list[Any], frozen: list[Any], inputs: list[Any], goal: Any) -> Any:
        if not self.workload.diversity:
            return ((self._apply(weights + frozen, inputs) - goal) ** 2).mean()
        jnp = self.jax.numpy
        observation, action = (jnp.broadcast_to(x, (self.workload.n, *x.shape)) for x in inputs)
        y, pull = self.jax.vjp(lambda action: self._apply(weights, [observation, action]), action)
        (slopes,) = pull(jnp.ones_like(y))
        directions = slopes / jnp.linalg.norm(slopes, axis=-1, keepdims=True)
        return ((y - goal) ** 2).mean() + (directions.mean(0) ** 2).mean()

    def _step(self, weights: list[Any], state: Any, frozen: list[Any], inputs: list[Any], some: Any) -> Any:
        targets, means, squares, count = state
        each = self.jax.tree.map
        goal = self._apply([t[some] if len(some) else t for t in targets + frozen], inputs).min(0)
        grads, count = self.jax.grad(self._loss)(weights, frozen, inputs, goal), count + 1
        means = each(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = each(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        rate, correction = RATE / (1 - 0.9**count), 1 - 0.999**count
        weights = each(lambda w, m, v: w - rate * m / ((v / correction) ** 0.5 + 1e-8), weights, means, squares)
        return weights, (each(lambda t, w: t + TAU * (w - t), targets, weights), means, squares, count)
