"""Every private name of torch that the library uses, each with its reason.

A name that a later torch lacks is None here. That turns off the feature which needs it, and never breaks the import.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.utils.parametrize
import torch.utils.checkpoint
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def find(path: str) -> Any:
    """The object at a dotted path below ``torch``, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# ---- Modules ----


# The tables in which a module keeps the hooks that change what a call does. They cannot be listed in public.
MAIN_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
CALL_HOOKS = *MAIN_HOOKS, "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"
# A table that is missing counts as one with hooks, which turns plans off.
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}", {0: None}) for name in MAIN_HOOKS)


def has_call_hooks(state: dict[str, Any]) -> bool:
    """Whether the module with this ``__dict__`` has hooks on its calls."""
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return bool(GLOBAL_HOOKS[0] or GLOBAL_HOOKS[1] or GLOBAL_HOOKS[2] or GLOBAL_HOOKS[3])


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been changed in place, or None where torch does not count. It has no public counter."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def tensor_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A check that fails on tensors of other types, shapes, strides, dtypes, devices or ``requires_grad`` than these.

    It may fail anyway. It is the compiler's guard, which takes a fifth of the time that Python needs to read those.
    """
    guards = find("_C._dynamo.guards.TensorGuards")
    plain = torch.Tensor, torch.nn.Parameter
    if guards is None or not all(type(t) in plain and t.layout is torch.strided and not t.is_nested for t in tensors):
        return lambda *_: False
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# A number that changes whenever a dictionary does, which saves reading all its entries. From Python 3.12, torch
# keeps it by watchers, and not every write to an object's attributes is sure to reach those.
dict_version = find("_C._dynamo.guards.dict_version") if sys.version_info < (3, 12) else None


def gradient_hooks(tensor: torch.Tensor) -> tuple[Callable[..., Any], ...]:
    """What ``register_hook`` has put on a tensor. Hooks can be added in public, but not listed."""
    return tuple((getattr(tensor, "_backward_hooks", None) or {}).values())


def accumulation_hooks(tensor: torch.Tensor) -> tuple[Callable[..., Any], ...]:
    """The same for ``register_post_accumulate_grad_hook``."""
    return tuple((getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values())


def forward_pre_hooks(module: torch.nn.Module) -> tuple[Callable[..., Any], ...]:
    """The same for ``register_forward_pre_hook``, by which the older weight and spectral norms work."""
    return tuple(getattr(module, "_forward_pre_hooks", {}).values())


def is_saved(module: torch.nn.Module, name: str) -> bool:
    """Whether a buffer is persistent. ``state_dict`` would tell too, but it runs hooks and visits every child."""
    return name not in getattr(module, "_non_persistent_buffers_set", ())


# ---- Running under vmap ----

# torch.vmap's own steps. Going through torch.vmap, or an autograd.Function to leave it, costs 100 microseconds a time.
_FUNCTORCH = """_vmap_increment_nesting _vmap_decrement_nesting maybe_current_level _add_batch_dim _remove_batch_dim
    _unwrap_batched get_unwrapped peek_interpreter_stack pop_dynamic_layer_stack push_dynamic_layer_stack"""
_STEPS = [find(f"_C._functorch.{name}") for name in _FUNCTORCH.split()]
_enter, leave_vmap, _level, add_batch_dim, remove_batch_dim, unwrap_batched, get_unwrapped = _STEPS[:7]
_top_transform, pop_transform, push_transform = _STEPS[7:]
_is_batched, _vmap_of = find("_C._functorch.is_batchedtensor"), find("_C._functorch.CVmapInterpreterPtr")
is_wrapped = find("_C._functorch.is_functorch_wrapped_tensor") or (lambda tensor: False)
_VMAP = find("_C._functorch.TransformType.Vmap")
is_batched: Callable[[torch.Tensor], bool] = _is_batched or (lambda tensor: False)
# The same steps in the form that torch.compile can trace.
traceable_vmap = find("_functorch.vmap")
_load_vmap_rules = functools.cache(lambda: traceable_vmap.lazy_load_decompositions())
# The stack of function modes, which an interrupt can leave unbalanced.
_mode_count, _mode_at = find("_C._len_torch_function_stack"), find("_C._get_function_stack_at")
push_function_mode, pop_function_mode = find("_C._push_on_torch_function_stack"), find("_C._pop_torch_function_stack")
_mode_switch, _set_mode_switch = find("_C._get_torch_function_state"), find("_C._set_torch_function_state")
without_function_modes = find("_C.DisableTorchFunction") or contextlib.nullcontext
# Activation checkpointing shows only as hooks on saved tensors, and ends its second pass with an error of its own.
_saved_tensor_hooks = find("_C._autograd._top_saved_tensors_default_hooks")
saved_tensor_hooks = functools.partial(_saved_tensor_hooks or bool, True)
StopRecomputation = find("utils.checkpoint._StopRecomputationError") or ()
is_any_autocast_enabled = find("_C._is_any_autocast_enabled") or (lambda: True)
is_left_aligned = find("_nested_tensor_from_mask_left_aligned")
# What weight norm calls. vmap would loop over it.
weight_norm = find("_weight_norm")
redispatch = find("overrides.redispatch_function")  # public, but new in torch 2.12
# Turns one Python tensor into another. torch.utils.swap_tensors refuses those that have weak references.
swap_tensors, _is_forward_grad_enabled = find("_C._swap_tensor_impl"), find("_C._is_fwd_grad_enabled")
CAN_FUSE_CALLS = bool(swap_tensors and _is_forward_grad_enabled)
_MODE_STEPS = _mode_count, _mode_at, pop_function_mode, _mode_switch, _set_mode_switch
HAS_VMAP = all([*_STEPS, *_MODE_STEPS, _is_batched, _vmap_of, _saved_tensor_hooks])


def enter_vmap(n: int) -> int:
    """Start a level of vmap over ``n`` members, and return its number. ``unwind`` ends it."""
    _load_vmap_rules()
    return _enter(n, "different")


def current_vmap() -> tuple[int, int] | None:
    """The level and size of the innermost ``torch.func`` transform, if that is a vmap."""
    transform = _top_transform()
    if transform is None or transform.key() != _VMAP:
        return None
    return transform.level(), _vmap_of(transform).batchSize()


def autograd_state() -> tuple[object, ...]:
    """What changes on the way into ``no_grad``, an ``autograd.Function``, a checkpoint or another transform."""
    return torch.is_grad_enabled(), _is_forward_grad_enabled(), _level(), saved_tensor_hooks()


def stack_depths() -> tuple[int, int, object]:
    """How many function modes and ``torch.func`` transforms are active, and whether such modes are switched on."""
    return (_mode_count(), _level() or 0, _mode_switch()) if HAS_VMAP else (0, 0, None)


def unwind(depths: tuple[int, int, object]) -> None:
    """Go back to when ``stack_depths`` returned ``depths``. An interrupt can skip the end of a ``with`` block."""
    if HAS_VMAP:
        _set_mode_switch(depths[2])
    while HAS_VMAP and _mode_count() > depths[0]:
        pop_function_mode()
    while HAS_VMAP and (_level() or 0) > depths[1]:
        leave_vmap()


def top_function_mode() -> Any:
    """The function mode that would see the next call, or None."""
    count = _mode_count()
    return _mode_at(count - 1) if count else None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ``tensor`` is a view of, or itself. torch has no public name for it."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


@functools.cache
def is_autocast(operator: str, device: str) -> bool:
    """Whether autocast has a policy for an operator on this type of device."""
    packet: Any = getattr(torch.ops.aten, operator, None) if operator else None
    key = f"Autocast{device.upper()}"
    names = [getattr(packet, name).name() for name in packet.overloads()] if hasattr(packet, "overloads") else []
    known = [name for name in names if find("_C._dispatch_has_kernel")(name)]
    return device in ("cpu", "cuda", "xpu", "mps") and any(_has_kernel(name, key) for name in known)


def forget_parametrised_values() -> None:
    """Empty the cache of ``parametrize.cached``, which cannot tell a module from its views."""
    getattr(torch.nn.utils.parametrize, "_cache", {}).clear()


def pass_for_parameter(tensor: torch.Tensor) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true, as torch does for the parameters of tensor subclasses."""
    tensor._is_param = True


def redirect_calls(module: torch.nn.Module, function: Callable[..., Any], is_alike: bool = False) -> None:
    """Have a call of ``module`` run ``function`` in place of its hooks and ``forward``, as ``Module.compile`` does."""
    function.__dict__["is_alike"] = is_alike
    module.__dict__["_compiled_call_impl"] = function


def is_redirected(module: torch.nn.Module) -> bool:
    """Whether ``Module.compile`` has been applied to a module, or ``redirect_calls`` has changed what it does."""
    function = module.__dict__.get("_compiled_call_impl")
    return function is not None and not getattr(function, "is_alike", False)


call_with_hooks = find("nn.Module._call_impl")


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Whether ``fully_shard`` has been applied to this very module. Its public class would import much of torch."""
    return hasattr(type(module), "_get_fsdp_state")


def reduce_gradients_from(module: Any, outputs: list[torch.Tensor]) -> None:
    """Tell FSDP2 of outputs of a fully sharded module that it has not found itself."""
    module._get_fsdp_state()._register_pre_backward_hook(outputs)


def break_graph(reason: str) -> None:
    """Stop ``torch.compile`` here. It has no public way to do so."""
    torch._dynamo.graph_break(msg=reason)


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``torch.compiler.disable``, without importing the compiler for a program that never compiles."""
    hidden = (find("_disable_dynamo") or torch.compiler.disable)(function)
    compiler = find("_C._dynamo.eval_frame.get_eval_frame_callback") or (lambda: "torch._dynamo" in sys.modules)
    return lambda *args: (hidden if torch.compiler.is_compiling() or compiler() else function)(*args)


# ---- Kernels ----


def constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, which would take a second to import the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


# What a Triton kernel is launched on. The public functions take several microseconds.
current_gpu = find("_C._cuda_getDevice") or torch.cuda.current_device
current_stream = find("_C._cuda_getCurrentRawStream") or (lambda device: torch.cuda.current_stream(device).cuda_stream)
_precision_of = find("_C._get_fp32_precision_getter") or (lambda *_: torch.backends.cuda.matmul.fp32_precision)
gpu_precision = functools.partial(_precision_of, "cuda", "matmul")
# Whether this backward pass needs a node. Without it, gradients that nobody asked for are worked out too.
will_engine_execute_node = find("_C._will_engine_execute_node")
# Tells a gradient of ``is_grads_batched=True``, which has no memory of its own.
is_legacy_batchedtensor = find("_C._functorch.is_legacy_batchedtensor")
# Whether torch.func is at work.
are_functorch_transforms_active = find("_C._are_functorch_transforms_active")
# How many TorchDispatchModes are active on this thread. They cannot see into a compiled kernel.
dispatch_mode_count = find("_C._len_torch_dispatch_stack") or (lambda: 1)
# What stands for a tensor while torch.compile traces.
TRACED_TENSORS = (find("_subclasses.fake_tensor.FakeTensor"), find("_subclasses.functional_tensor.FunctionalTensor"))


@functools.cache
def emulates(dtype: torch.dtype) -> bool:
    """Whether this is a half precision whose products oneDNN cannot take on this processor, so that they crawl."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_supported = find(f"ops.mkldnn._is_mkldnn_{name}_supported") if name else None
    return is_supported is not None and not is_supported()


def is_forward_mode() -> bool:
    """Whether forward-mode differentiation is on, which no public function tells without a tensor."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    """In torch 2.11 the public function is also true under torch.compile; the flag behind it is not."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


# The gates of nn.LSTMCell and nn.GRUCell on CUDA, as one operator. The public cells take one member's weights.
_FUSED_CELLS = {kind: find(f"ops.aten._thnn_fused_{kind}_cell.default") for kind in ("lstm", "gru")}
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")


def fused_cell(kind: str, device: torch.device) -> Callable[..., tuple[torch.Tensor, ...]] | None:
    """The fused ``"lstm"`` or ``"gru"`` cell, if torch has it for this device."""
    operator, key = _FUSED_CELLS[kind], {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta"}.get(device.type)
    return operator if operator and key and _has_kernel and _has_kernel(operator.name(), key) else None


# ---- Optimisers ----

# The kernels behind ``Adam(fused=True)``. Their public form takes one step count for a whole tensor.
fused_adam, fused_adamw = find("_fused_adam_"), find("_fused_adamw_")
# These update a list of tensors in one launch, and those kernels need them to keep their counts.
foreach_add_, foreach_addcmul_, foreach_zero_ = map(find, ("_foreach_add_", "_foreach_addcmul_", "_foreach_zero_"))


def on_lists(name: str) -> Any:
    """The tensor method ``name`` as a function of lists of tensors, which on a GPU needs fewer launches."""

    def in_turn(tensors: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
        columns = [value if isinstance(value, (list, tuple)) else [value] * len(tensors) for value in rest]
        return [getattr(tensor, name)(*others) for tensor, *others in zip(tensors, *columns, strict=True)]

    def unless_sharded(tensors: list[torch.Tensor], *rest: Any) -> Any:
        return (in_turn if any(hasattr(tensor, "device_mesh") for tensor in tensors) else at_once)(tensors, *rest)

    at_once = find(f"_foreach_{name}") or in_turn
    # In torch 2.11 a list of DTensors cannot be given a list of weights.
    return unless_sharded if name == "lerp_" and torch.__version__ < "2.13" else at_once


def keep_address(tensor: torch.Tensor) -> torch.Tensor:
    """Tell the compiler that ``tensor`` stays where it is. It makes no CUDA graph of code that writes to others."""
    mark = None if torch.compiler.is_compiling() else find("_dynamo.mark_static_address")
    if mark is not None:
        mark(tensor, guard=False)
    return tensor


class OptimizerProtocols:
    """What ``GradScaler`` and the schedulers ask of an optimiser."""

    # The scaler then sets ``grad_scale`` and ``found_inf`` on the optimiser, and does not wait for the device.
    _step_supports_amp_scaling = True
    state: Any

    @property
    def _opt_called(self) -> bool:
        return any(state["step"].is_meta or state["step"].any() for state in self.state.values() if state)

    @staticmethod
    def leave_unwrapped(step: Any) -> None:
        """Keep a scheduler from wrapping ``step`` to set ``_opt_called``, which ``torch.compile`` cannot trace."""
        step._wrapped_by_lr_sched = True

    @staticmethod
    def wrap_when_needed(step: _Function) -> _Function:
        """torch wraps ``step`` for its hooks and its profiler, which takes 15 microseconds even if there are none."""
        home = sys.modules[torch.optim.Optimizer.__module__]
        shared = [getattr(home, f"_global_optimizer_{kind}_hooks", True) for kind in ("pre", "post")]
        before, after = (f"_optimizer_step_{kind}_hooks" for kind in ("pre", "post"))
        wrapped = torch.optim.Optimizer.profile_hook_step(step)
        is_profiling = find("_C._autograd._profiler_enabled") or (lambda: True)

        @functools.wraps(step)
        def either(self: Any, *args: Any, **kwargs: Any) -> Any:
            if type(self).step is not either:  # torch has wrapped a subclass's own step, which called this
                return step(self, *args, **kwargs)
            if torch.compiler.is_compiling() or shared[0] or shared[1] or is_profiling():
                return wrapped(self, *args, **kwargs)
            has_hooks = vars(self).get(before, True) or vars(self).get(after, True)
            return (wrapped if has_hooks else step)(self, *args, **kwargs)

        either.__dict__["hooked"] = True
        return either  # type: ignore[return-value]


# ---- Several processes ----
