"""``Network``: a layer with a state and specs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite import _torch, nest
from alf_lite._torch import has_global_hooks
from alf_lite.core.graph import blank_member, same_generators, scratch_copy
from alf_lite.core.initialisation import Init
from alf_lite.core.layer import Layer, call_child
from alf_lite.core.plans import Planner, run_planned
from alf_lite.core.record import WRAPPERS, is_hooked, member_type, needs_wrapper
from alf_lite.core.stacking import fresh_copy
from alf_lite.core.stages import Run, preceded
from alf_lite.core.values import check_members, map_tensors, tensors_in
from alf_lite.errors import InputError, check_int, locate
from alf_lite.foreign import wrapper
from alf_lite.nest import Nest
from alf_lite.networks.batches import example_input, over_time, placement, sharing, step_by_step, zeros
from alf_lite.networks.independence import treats_rows_alone
from alf_lite.specs import TensorSpec, check_specs

Self = TypeVar("Self", bound="Network")


class Network(Layer):
    """A module that maps ``(x, state)`` to ``(y, state)``. Without a state it starts from zeros.

    An ensemble that has an input spec also takes shared ``[B, ...]`` input, leaf by leaf. A subclass
    defines ``forward(self, x, state=())`` for one member. Ensembles, containers and ``unroll`` give it zeros
    where there is no state, but a direct call of the plain subclass reaches its ``forward`` unchanged.

    Args:
        input_tensor_spec: A nest of specs for the input, or None if it is not known.
        state_spec: A nest of specs for the state.
        name: The default is the name of the class.
    """

    def __init__(self, input_tensor_spec: Nest = None, state_spec: Nest = (), name: str | None = None) -> None:
        super().__init__()
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        self._take(input_tensor_spec)
        self._state_spec = check_specs("state_spec", state_spec)
        self._name, self._name_depth = name or type(self).__name__, 0
        self._placement = torch.get_default_device(), torch.get_default_dtype()

    def _take(self, input_tensor_spec: Nest) -> None:
        self._input_spec = None if input_tensor_spec is None else check_specs("input_tensor_spec", input_tensor_spec)

    @property
    def name(self) -> str:
        """The name, with ``parallel_`` in front for an ensemble."""
        return "parallel_" * (len(self.ensemble_shape) - self._name_depth) + self._name

    @property
    def input_tensor_spec(self) -> Nest:
        """The spec of the input, with n in front for an ensemble; None if it is not known."""
        return None if self._input_spec is None else self._with_members(self._input_spec)

    @property
    def state_spec(self) -> Nest:
        """The spec of the state, with n in front for an ensemble; ``()`` if there is none."""
        return () if is_empty(self._state_spec) else self._with_members(self._state_spec)

    @property
    def output_spec(self) -> Nest:
        """The spec of the output, found by running a copy. For a distribution, that of its samples."""
        if self._input_spec is None:
            raise ValueError(f"{self.name} has no output_spec, as its input is not known; pass input_tensor_spec")
        return infer_output_spec(self, self.input_tensor_spec)

    @property
    def is_rnn(self) -> bool:
        """Whether the network has a state."""
        return len(nest.flatten(self.state_spec)) > 0

    def initial_state(self, batch_size: int) -> Nest:
        """A state of zeros, on the network's device and in its floating-point dtype."""
        return zeros(self.state_spec, check_int("batch_size", batch_size, 0), *placement(self))

    def copy(self: Self, name: str | None = None, init: Init | None = None) -> Self:
        """A network with the same structure and new weights. ``init`` is as in ``make_parallel``."""
        twin = fresh_copy(self, init)
        if name is not None:
            twin._name, twin._name_depth = name, len(self.ensemble_shape)
        return twin

    def forward(self, x: Nest, state: Nest = None) -> tuple[Nest, Nest]:
        try:
            if state is None:
                result = run_planned(self, x, Network._prepare_call)
            else:
                result = run_planned(self, (x, state), Network._prepare_call_with_state)
            if result is NotImplemented:
                x = self._validate(x)
                result = self._step(x, self._validate_state(x, state))
        except Exception as error:
            locate(error, self)
            raise
        if type(result[0]) is not Tensor and _torch.is_fully_sharded(self):
            # FSDP2 does not look inside a distribution, and would silently never reduce its gradients.
            hidden = tensors_in([leaf for leaf in nest.flatten(result[0]) if isinstance(leaf, Distribution)])
            _torch.reduce_gradients_from(self, hidden)
        return result

    def _prepare_call(self, planner: Planner, given: Nest) -> tuple[Nest, Run]:
        """As ``_prepare``, from an input as a user gives it to ``(y, state)``."""
        x = self._validate(given)
        state, share = self._validate_state(x, None), sharing(given, x)
        if not is_empty(state):
            result, step = self._prepare_step(planner, x, state)
            return result, lambda net, given: step(net, share(given), net._validate_state(given, None))
        y, run = self._prepare_shared(planner, given, x, share)
        return (y, ()), lambda net, given: (run(net, given), ())

    def _prepare_call_with_state(self, planner: Planner, inputs: tuple[Nest, Nest]) -> tuple[Nest, Run]:
        """The same from ``(x, state)``."""
        x = self._validate(inputs[0])
        if is_empty(state := self._validate_state(x, inputs[1])) or is_empty(inputs[1]):
            result, run = self._prepare_call(planner, inputs[0])
            return result, lambda net, inputs: run(net, inputs[0])
        (result, step), share = self._prepare_step(planner, x, state), sharing(inputs[0], x)
        return result, lambda net, inputs: step(net, share(inputs[0]), inputs[1])

    def _prepare(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        if type(self).forward is not Network.forward:
            return self.forward(x, ())[0], lambda net, x: net.forward(x, ())[0]
        if self.ensemble_shape:
            self._refuse_shared(x, 1 + len(self.ensemble_shape))
        return self._prepare_checked(planner, self._validate(x))

    def _prepare_shared(
        self, planner: Planner, given: Nest, x: Nest, share: Callable[[Nest], Nest]
    ) -> tuple[Nest, Run]:
        """As ``_prepare`` without a state, for an input ``given`` that ``share`` turns into ``x``."""
        y, run = self._prepare_checked(planner, x)
        return y, preceded(run, share)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        return self._step(x, ())[0], lambda net, x: net._step(x, ())[0]

    def _prepare_step(self, planner: Planner, x: Nest, state: Nest) -> tuple[Nest, Callable[[Any, Nest, Nest], Nest]]:
        """As ``_prepare_checked``, with a state."""
        return self._step(x, state), type(self)._step

    def __dir__(self) -> list[str]:
        # torch.jit.trace reads every attribute that is listed, and output_spec runs the network or raises.
        return [name for name in super().__dir__() if name != "output_spec"]

    def unroll(self, inputs: Nest, state: Nest = None, reset: Tensor | None = None) -> tuple[Nest, Nest]:
        """Run over time: inputs ``[T, B, ...]`` to outputs ``[T, B, ...]`` and the last state.

        Args:
            inputs: One input for each of T steps.
            state: The state before the first step. The default is zeros.
            reset: Booleans ``[T, B]``. A row's state is zeroed before each step where it is true.
        """
        try:
            sizes = [x.shape[:2] for x in tensors_in(inputs)]
            if not sizes or len(sizes[0]) < 2 or sizes[0][0] == 0 or any(size != sizes[0] for size in sizes):
                raise InputError(f"expected inputs [T, B, ...] with T at least 1, got {nest.describe(inputs)}")
            if reset is not None and (getattr(reset, "dtype", None) != torch.bool or reset.shape != sizes[0]):
                got = f"{nest.describe(reset)} of {getattr(reset, 'dtype', 'other values')}"
                raise InputError(f"expected reset to be booleans [T, B] = {list(sizes[0])}, got {got}")
            state = self._validate_state(self._validate(map_tensors(lambda x: x[0], inputs)), state)
            inputs = over_time(self._validate, inputs)
            if is_hooked(self) or has_global_hooks() or needs_wrapper(self):
                return step_by_step(self, inputs, state, reset)
            return self._unroll(inputs, state, reset)
        except Exception as error:
            locate(error, self)
            raise

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        """One step, on an input with its member axes and a state that fits the spec."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def _unroll(self, inputs: Nest, state: Nest, reset: Tensor | None) -> tuple[Nest, Nest]:
        if is_empty(state) and treats_rows_alone(self):
            return over_time(lambda x: self(x)[0], inputs), ()
        return step_by_step(self, inputs, state, reset)

    def _run_child(self, child: nn.Module, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        """One step of a child, which may be a layer."""
        if not isinstance(child, Network):
            return call_child(child, x), ()
        if self.ensemble_shape:
            child._refuse_shared(x, 1 + len(self.ensemble_shape))
        return child(x, state)

    def _unroll_child(self, child: nn.Module, inputs: Nest, state: Nest, reset: Tensor | None) -> tuple[Nest, Nest]:
        """All the steps of a child, which may be a layer."""
        if isinstance(child, Network):
            child._refuse_shared(inputs, 2 + len(self.ensemble_shape))
            return child.unroll(inputs, state, reset)
        if treats_rows_alone(child):
            return over_time(functools.partial(call_child, child), inputs), ()
        return step_by_step(functools.partial(self._run_child, child), inputs, (), None)

    def _refuse_shared(self, x: Nest, leading: int) -> None:
        """Inside an ensemble, an input that lacks an axis is a mistake: sharing it would mix the members."""
        for spec, leaf in zip(nest.flatten(self._input_spec), nest.flatten(x), strict=False):
            if spec is not None and isinstance(leaf, Tensor) and leaf.ndim < leading + len(spec.shape):
                wanted = nest.describe(self._input_spec)
                error = InputError(f"expected features {wanted} after {leading} leading axes, got {nest.describe(x)}")
                locate(error, self)
                raise error

    def _with_members(self, specs: Nest) -> Nest:
        shape = self.ensemble_shape
        return nest.map_structure(lambda spec: spec.with_leading(shape), specs) if shape else specs

    def _validate(self, x: Nest) -> Nest:
        """Check an input against the spec, and give the member axes to leaves that came without them."""
        if self._input_spec is None:
            return check_members(x, self.ensemble_shape) if self.ensemble_shape else x
        return nest.map_structure(functools.partial(self._validate_leaf, x), self._input_spec, x)

    def _validate_leaf(self, whole: Nest, spec: TensorSpec, x: Any) -> Tensor:
        members = self.ensemble_shape
        if isinstance(x, Tensor):
            shape = tuple(x.shape)  # slices faster than a torch.Size
            present = len(shape) - len(spec.shape) - 1  # member axes, then any further ones
            if present >= 0 and shape[present + 1 :] == spec.shape:
                if present < len(members):
                    if shape[1 : present + 1] == members[:present]:
                        while present < len(members):
                            present += 1
                            x = x.unsqueeze(present).expand(shape[0], *members[:present], *spec.shape)
                        return x
                elif shape[1 : len(members) + 1] == members and (present == len(members) or not self.is_rnn):
                    return x
        forms = dict.fromkeys("[" + ", ".join(map(str, ("B", *lead, *spec.shape))) + "]" for lead in (members, ()))
        path = next(path for path, leaf in zip(nest.paths(whole), nest.flatten(whole), strict=True) if leaf is x)
        raise InputError(f"expected input{'.' * bool(path)}{path} {' or shared '.join(forms)}, got {nest.describe(x)}")

    def _validate_state(self, x: Nest, state: Nest) -> Nest:
        spec = self.state_spec
        if is_empty(spec):
            if state is not None and not is_empty(state) and nest.flatten(state):
                raise InputError(f"expected no state, got {nest.describe(state)}")
            return ()
        first = x if isinstance(x, Tensor) else tensors_in(x)[0]
        if state is None or is_empty(state):
            return zeros(spec, first.shape[0], *placement(self, first))

        def check(part_spec: TensorSpec, part: Any) -> Tensor:
            if not isinstance(part, Tensor) or part.shape != (first.shape[0], *part_spec.shape):
                raise InputError
            return part

        try:
            return nest.map_structure(check, spec, state)
        except InputError:
            wanted = nest.map_structure(lambda part: part.with_leading(first.shape[:1]), spec)
            raise InputError(f"expected state {nest.describe(wanted)}, got {nest.describe(state)}") from None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A network without weights has nothing else to remember .to() by.
        device, dtype = self._placement
        usable = device.type != "meta" and torch.get_device_module(device).is_available()  # it may be unpickled
        moved = fn(torch.empty(0, device=device if usable else "cpu", dtype=dtype))
        self._placement = moved.device, moved.dtype
        return super()._apply(fn, recurse)


class ForeignNetwork(wrapper.Foreign, Network):
    """An ensemble of a subclass of ``Network`` that has a ``forward`` of its own."""

    @property
    def state_spec(self) -> Nest:
        if member_type(self).state_spec is Network.state_spec:  # type: ignore[attr-defined]
            return () if is_empty(self._state_spec) else self._with_members(self._state_spec)
        spec = blank_member(self).state_spec
        return nest.map_structure(lambda part: part.with_leading(self.ensemble_shape[:1]), spec)

    def forward(self, x: Nest, state: Nest = None, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        try:
            x = self._validate(x)
            return wrapper.call(self, "forward", x, self._validate_state(x, state), *args, **kwargs)
        except Exception as error:
            locate(error, self)
            raise


WRAPPERS[Network] = ForeignNetwork


def is_empty(state: Nest) -> bool:
    """Whether a state or its spec is ``()``."""
    return isinstance(state, (tuple, list)) and len(state) == 0


def state_spec_of(module: nn.Module | None) -> Nest:
    """The state spec of a container's child, which may be a layer."""
    return module.state_spec if isinstance(module, Network) else ()


def infer_output_spec(module: nn.Module, specs: Nest) -> Nest:
    """The spec of the output of a layer or network, found by running a copy of it."""
    scratch = scratch_copy(module).eval()
    with torch.no_grad(), same_generators(module):
        x = example_input(module, specs)
        y = scratch(x, scratch.initial_state(2))[0] if isinstance(scratch, Network) else scratch(x)

        def spec(leaf: Any) -> TensorSpec | None:
            value = leaf.sample() if isinstance(leaf, Distribution) else leaf
            return TensorSpec.from_tensor(value, 1) if isinstance(value, Tensor) else None

        return nest.map_structure(spec, y)
