"""Finds the machine code of a module of kernels: in memory, in the cache on disk, or by compiling it.

A cached file is named after everything that went into it, so an upgrade never finds a stale one. It is written under
another name and then moved into place, so processes that start together never see half of one.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import os
import re
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from alf_lite import _torch

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine, TargetMachine

_PROCESSOR = torch.backends.cpu.get_cpu_capability().lower()
CHOICE = os.environ.get("ALF_LITE_KERNELS", "")
INSTRUCTIONS = _PROCESSOR if CHOICE in ("", "triton") else CHOICE
"""Whose blocks to use. Those of ``avx512`` also run, slowly, on a processor that has only AVX2."""
if CHOICE not in ("", "avx512", "avx2", "triton", "portable"):
    raise ValueError(f"ALF_LITE_KERNELS must be avx512, avx2, triton or portable, or be unset, got {CHOICE!r}")
_TARGET = "x86-64-v4" if INSTRUCTIONS == _PROCESSOR == "avx512" else "x86-64-v3"
LANES, PANEL = (16, 64) if INSTRUCTIONS == "avx512" else (8, 16)
"""The floats in a vector, and the number of columns that the product likes best."""


def _read_sources() -> dict[str, bytes]:
    return {path.stem: path.read_bytes() for path in Path(__file__).parent.glob("*.py")}


_SOURCES = _read_sources()
VERSION = INSTRUCTIONS + hashlib.sha256(b"".join(sorted(_SOURCES.values()))).hexdigest()[:12]
"""Changes whenever a kernel, or the shape of what it returns, may have."""
_loaded: dict[str, "ExecutionEngine"] = {}
_engines: list["ExecutionEngine"] = []  # code is never freed, as its addresses are handed out
_failures: dict[str, str] = {}
_lock = threading.RLock()
if sys.platform == "linux":  # a child must not inherit a compiler that is half-way through
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@_torch.constant_when_compiled
def ready(module: str) -> bool:
    """Whether the kernels in ``module`` can run here. The first call loads them, and may compile them."""
    if module not in _loaded and module not in _failures:
        with _lock:
            if module not in _loaded and module not in _failures:
                _load(module)
    return module in _loaded


def obstacle(module: str) -> str | None:
    """Why the kernels in ``module`` cannot run here, as far as that is known without compiling them."""
    if module in _loaded or module in _failures:
        return _failures.get(module)
    if INSTRUCTIONS == "portable":
        return "ALF_LITE_KERNELS=portable"
    if sys.platform != "linux" or _PROCESSOR not in ("avx2", "avx512"):
        return "the kernels need Linux and AVX2"
    try:
        parallel_for()
    except (OSError, AttributeError):
        return "torch's thread interface cannot load"
    try:
        importlib.import_module("llvmlite.binding" if _cached(module) else "numba")
    except Exception:  # a broken install raises errors of many kinds
        return "Numba cannot load"
    return None


@functools.cache
def parallel_for() -> "ctypes._NamedFuncPointer":
    """The function of torch's stable C interface that runs a callback on its threads."""
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


@functools.cache
def entry(module: str, name: str) -> int:
    """The address of a task."""
    with _lock:
        if not ready(module):
            raise RuntimeError(f"this was compiled for alf_lite's CPU kernels, but here {_failures[module]}")
        return _loaded[module].get_function_address(symbol(module, name))


def symbol(module: str, name: str) -> str:
    return f"alf_lite.{module.rpartition('.')[2]}.{name}"


def machine(target: str = _TARGET) -> "TargetMachine":
    binding = importlib.import_module("llvmlite.binding")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(target, opt=3, reloc="static", jit=True)


def _load(module: str) -> None:
    if (reason := obstacle(module)) is not None:
        _failures[module] = reason
        return
    try:
        missing = [name for name in dict.fromkeys(["product", module]) if name not in _loaded]
        code = {name: _cached(name) for name in missing}
        if not all(code.values()):
            print(f"alf_lite: compiling {module} into {_folder()}, once, in a few seconds", file=sys.stderr)
        for name in missing:
            _link(name, code[name] or _save(name, _compile(name)))
    except Exception as error:
        _failures[module] = f"the kernels did not compile ({type(error).__name__})"
        warnings.warn(f"alf_lite uses torch's operators, as its kernels did not compile: {error}", stacklevel=2)


def _link(module: str, code: bytes) -> None:
    binding = importlib.import_module("llvmlite.binding")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    for name in (symbol(module, "product"), symbol(module, "copy")) if module == "product" else ():
        binding.add_symbol(name, engine.get_function_address(name))
    _engines.append(engine)
    _loaded[module] = engine


def _compile(module: str) -> bytes:
    target = machine()
    code = target.emit_object(importlib.import_module(f"{__package__}.compiler").build(module, target))
    if _read_sources() != _SOURCES:
        raise RuntimeError("alf_lite's files have changed since it was imported; restart the program")
    return code


def _save(module: str, code: bytes) -> bytes:
    with contextlib.suppress(OSError):  # without a cache, each process compiles for itself
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.chmod(file.name, 0o644)
        os.replace(file.name, _path(module))
    return code


def _cached(module: str) -> bytes | None:
    try:
        data = _path(module).read_bytes()
    except OSError:
        return None
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "alf_lite"
    return Path(os.environ.get("ALF_LITE_CACHE") or (default if default.is_absolute() else os.devnull))  # no home


def _path(module: str) -> Path:
    names = [module, "compiler"]
    for name in names:  # grows as it is read, to every file here that these import
        imported = re.findall(r"^from alf_lite\.kernels\.cpu\.(\w+)", _SOURCES.get(name, b"").decode(), re.MULTILINE)
        names += [other for other in imported if other not in names]
    digest = hashlib.sha256(b"".join(_SOURCES.get(name, b"") for name in names)).hexdigest()
    return _folder() / f"{module}-{INSTRUCTIONS}-{_TARGET}-{digest[:20]}.bin"
