"""Networks around one block."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import Self

from alf_lite import nest
from alf_lite.core.constructors import Separate, construct, is_constructor
from alf_lite.core.graph import rebuild
from alf_lite.core.layer import as_module, call_child, input_spec
from alf_lite.core.stacking import fresh_copy
from alf_lite.errors import InputError, check_float
from alf_lite.layers.activation import Activation, activate, as_activation
from alf_lite.nest import Nest
from alf_lite.networks.builder import widen_outputs
from alf_lite.networks.containers import Container, RunChild
from alf_lite.networks.network import Network, is_empty, state_spec_of

Block: TypeAlias = Callable[..., object]
"""A network, layer, module or function."""


class NetworkWrapper(Network):
    """A module or function as a network.

    Args:
        module: Maps ``x`` to ``y``; or, with a ``state_spec``, ``(x, state)`` to ``(y, state)``.
        input_tensor_spec: A nest of specs for the input.
        state_spec: A nest of specs for the state.
        name: The network's name.

    >>> from alf_lite import TensorSpec
    >>> total = NetworkWrapper(lambda x, s: (x + s, x + s), TensorSpec(()), TensorSpec(()))
    >>> total.unroll(torch.ones(3, 1))[0].flatten()
    tensor([1., 2., 3.])
    """

    def __init__(self, module: Block, input_tensor_spec: Nest, state_spec: Nest = (), name: str | None = None) -> None:
        super().__init__(input_tensor_spec, state_spec, name)
        if isinstance(module, Network):
            raise TypeError(f"{module.name} is a network already, and needs no NetworkWrapper")
        self.module = as_module(module)

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        if is_empty(state):
            return call_child(self.module, x), ()
        return _pair(call_child(self.module, x, state), "(output, state)")


class Residue(Container):
    """``activation(x + block(x))``. The state is the block's.

    Args:
        block: A network, layer, module or function that keeps the shape of its input.
        input_tensor_spec: The default is the block's.
        activation: A function or a module.
        name: The network's name.
    """

    def __init__(
        self, block: Block, input_tensor_spec: Nest = None, activation: Activation = torch.relu, name: str | None = None
    ) -> None:
        block = as_module(block)
        super().__init__(input_spec(block) if input_tensor_spec is None else input_tensor_spec, name=name)
        self.block = block
        self.activation = as_activation(activation)

    @property
    def state_spec(self) -> Nest:
        return state_spec_of(self.block)

    def _flow(self, x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        y, state = run(self.block, x, state)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and y.shape == x.shape):
            raise InputError(f"expected the block to return a tensor {nest.describe(x)}, got {nest.describe(y)}")
        if isinstance(self.activation, nn.Module):
            return run(self.activation, x + y, ())[0], state
        return activate(self.activation, x + y), state


class Echo(Network):
    """Feeds part of a block's output back to it at the next step. The state is ``(block_state, echo)``.

    Args:
        block: A network from ``(x, echo)`` to ``(y, echo)``, or from a dict with the keys ``input`` and
            ``echo`` to one with ``output`` and ``echo``. It must have an input spec.
        input_tensor_spec: The spec of ``x``. The default is taken from the block's.
        name: The network's name.
    """

    def __init__(self, block: Block, input_tensor_spec: Nest = None, name: str | None = None) -> None:
        block = as_module(block)
        spec = input_spec(block)
        if spec is None:
            raise ValueError("Echo needs the spec of the echo: give the block an input_tensor_spec of (input, echo)")
        own_spec, echo_spec = _pair(spec, "a block with the input spec (input, echo)", "input")
        super().__init__(own_spec if input_tensor_spec is None else input_tensor_spec, echo_spec, name)
        self.block = block
        self._by_key = not isinstance(spec, (tuple, list))

    @property
    def state_spec(self) -> Nest:
        return state_spec_of(self.block), self._with_members(self._state_spec)

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        both = {"input": x, "echo": state[1]} if self._by_key else (x, state[1])
        result, block_state = self._run_child(self.block, both, state[0])
        y, echo = _pair(result, "(output, echo) from the block", "output")
        return y, (block_state, echo)


class WithPrior(Container):
    """A network plus ``scale`` times a frozen, separately initialised copy of it: a randomised prior function.

    The prior stays in eval mode and gets no gradient. The state is ``(network's, prior's)``, or ``()``.
    Where the network's last layer starts near zero, as in a ``QNetwork``, the prior's has weights of ordinary size.

    Args:
        network: A network, layer or module that returns tensors; or its constructor, which is called twice.
        scale: The weight of the prior.
        name: The network's name.

    >>> from alf_lite.layers import FC
    >>> [p.requires_grad for p in WithPrior(FC(4, 2)).parameters()]
    [True, True, False, False]
    """

    _frozen_copies = ("prior",)

    def __init__(self, network: Block, scale: float = 1.0, name: str | None = None) -> None:
        if is_constructor(network):
            module, prior = map(Separate(), (construct(network), construct(network)))
        else:
            module = as_module(network)
            prior = fresh_copy(module)
        super().__init__(input_spec(module), name=name)
        widen_outputs(prior)
        self.network = module
        self.prior = prior.requires_grad_(False).eval()
        self.scale = check_float("scale", scale)

    @property
    def state_spec(self) -> Nest:
        spec = state_spec_of(self.network)
        return () if is_empty(spec) else (spec, spec)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.prior.eval()
        return self

    def _flow(self, x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        prior = self.prior
        if torch.is_grad_enabled() and any(p.requires_grad for p in prior.parameters()):
            prior = rebuild(prior, Tensor.detach)[prior]  # somebody has unfrozen the whole model
        y, own_state = run(self.network, x, state[0] if state else ())
        offset, prior_state = run(prior, x, state[1] if state else ())
        if not all(isinstance(leaf, Tensor) for leaf in nest.flatten(y)):
            raise InputError(f"expected the network to return tensors, got {nest.describe(y)}")
        y = nest.map_structure(lambda a, b: torch.add(a, b, alpha=self.scale), y, offset)
        return y, (own_state, prior_state) if state else ()


def _pair(value: Nest, wanted: str, key: str | None = None) -> tuple[Nest, Nest]:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return value[0], value[1]
    if key and isinstance(value, dict) and set(value) == {key, "echo"}:
        return value[key], value["echo"]
    raise InputError(f"expected {wanted}, got {nest.describe(value)}")
