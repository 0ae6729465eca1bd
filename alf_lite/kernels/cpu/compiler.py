"""Turns a module of kernels into machine code that needs neither Numba nor Python to run."""

import ctypes
import importlib
from collections.abc import Callable

from llvmlite import binding

from alf_lite.kernels.cpu.loading import symbol
from alf_lite.kernels.cpu.vector import EXPORTS, jit, parameters_of

# Numba's functions take the addresses of a result and of an exception first. Kernels have neither.
_SHARED = """
declare i32 @"{inner}"(ptr, ptr, {values})
define void @"{name}"({values}) {{
  %unused = alloca ptr
  call i32 @"{inner}"(ptr %unused, ptr %unused, {values})
  ret void
}}
"""
# torch gives each of its threads a range of workers. The number of workers comes before the task's own arguments.
_TASK = """
declare i32 @"{inner}"(ptr, ptr, i64, i64, i64)
define void @"{name}"(i64 %begin, i64 %end, ptr %table) {{
start:
  %unused = alloca ptr
  %workers = load i64, ptr %table
  %bytes = ptrtoint ptr %table to i64
  %floats = lshr i64 %bytes, 2
  %arguments = add i64 %floats, 2
  br label %loop
loop:
  %worker = phi i64 [%begin, %start], [%next, %loop]
  call i32 @"{inner}"(ptr %unused, ptr %unused, i64 %worker, i64 %workers, i64 %arguments)
  %next = add i64 %worker, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""


def build(name: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """The LLVM code of the tasks and shared functions in the module ``name``."""
    exports = EXPORTS[importlib.import_module(f"{__package__}.{name}").__name__].values()
    names = [symbol(function.__module__, function.__name__) for function in exports]
    for each in names:
        if not binding.address_of_symbol(each):  # Numba links its own copy of the code, which never runs
            binding.add_symbol(each, ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value)
    module = binding.parse_assembly("")
    for function, each in zip(exports, names, strict=True):
        module.link_in(_export(function, each))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in names and not value.name.startswith("llvm."):
            value.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith(("llvm.", "alf_lite.")):
            raise TypeError(f"the kernels in {name} use {value.name}, which exists only while Numba is loaded")
    return module


def _export(function: Callable[..., None], name: str) -> binding.ModuleRef:
    compiled, parameters = jit(function), parameters_of(function)
    compiled.compile(parameters)
    module = binding.parse_assembly(compiled.inspect_llvm(parameters))
    inner = compiled.overloads[parameters].fndesc.mangled_name
    if [str(a.type) for a in module.get_function(inner).arguments] != ["ptr"] * 2 + ["i64"] * len(parameters):
        raise TypeError("this version of Numba passes arguments in another way")
    template = _TASK if function.__code__.co_varnames[0] == "worker" else _SHARED
    values = ", ".join(f"i64 %v{i}" for i in range(len(parameters)))
    module.link_in(binding.parse_assembly(template.format(name=name, inner=inner, values=values)))
    return module
