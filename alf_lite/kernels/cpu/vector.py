"""What the kernels are written in: a vector of float32 for Numba, raw memory, and typed functions.

An address is an integer that counts floats, so ``at + 1`` is the next float. Vectors have the arithmetic
operators, ``abs``, ``<``, ``<=`` and ``>``, and a number beside a vector stands for that number in every lane.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from alf_lite.kernels.cpu.loading import LANES, symbol

FLOAT, INT, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)

Vector: TypeAlias = Any
"""``LANES`` floats. It exists only in compiled code."""
Emit: TypeAlias = Callable[..., ir.Value]
"""Writes LLVM code, given the builder and the arguments."""


class _VectorType(types.Type):
    pass


_VECTOR, _MASK = _VectorType("vector"), _VectorType("mask")
_TYPES = {int: types.int64, float: types.float32, bool: types.boolean, Vector: _VECTOR, None: types.void}
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, FLOATS if kind == _VECTOR else ir.VectorType(ir.IntType(1), LANES)
    )
)

# ---- Functions ----

EXPORTS: dict[str, dict[str, Callable[..., None]]] = {}
"""For each module, the functions that can be called from outside it, by name."""


def jit(function: Callable[..., Any], inline: bool = False) -> Any:
    """A function for kernels to call. It is compiled when one first does, and only for its annotations.

    Those are ``int``, ``float``, ``bool``, ``Vector`` or a named tuple of numbers.
    """
    options: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher: Any = njit(forceinline=inline, **options)(function)
    # Numba would otherwise compile it again for each constant that it is given.
    resolve, parameters = dispatcher.get_call_template, parameters_of(function)
    dispatcher.get_call_template = lambda given, keywords: resolve(parameters, keywords)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """As ``jit``, for a small function that belongs inside its callers' loops."""
    return jit(function, inline=True)


def task(function: Callable[[int, int, int], None]) -> Callable[[int, int, int], None]:
    """Mark ``function(worker, workers, arguments)`` as one that ``launch`` can run."""
    EXPORTS.setdefault(function.__module__, {})[function.__name__] = function
    return function


def shared(function: Callable[..., None]) -> Any:
    """Compile a function of integers once, and not again into every kernel that calls it."""
    EXPORTS.setdefault(function.__module__, {})[function.__name__] = function
    return types.ExternalFunction(symbol(function.__module__, function.__name__), types.void(*parameters_of(function)))


def parameters_of(function: Callable[..., Any]) -> tuple[types.Type, ...]:
    return tuple(_numba_type(kind) for name, kind in function.__annotations__.items() if name != "return")


def _numba_type(kind: Any) -> types.Type:
    return _TYPES[kind] if kind in _TYPES else types.BaseTuple.from_types(parameters_of(kind), kind)


def primitive(result: Any, *parameters: Any) -> Callable[[Emit], Any]:
    """Turn a function that writes LLVM code into one that kernels can call."""

    def define(emit: Emit) -> Any:
        def handle() -> None:
            raise TypeError("only compiled code can call this")

        _define(handle, result, parameters, emit)
        return handle

    return define


def _define(handle: Any, result: Any, parameters: Sequence[Any], emit: Emit) -> None:
    result, *wanted = (kind if kind is _MASK else _numba_type(kind) for kind in (result, *parameters))
    is_operator = hasattr(operator, handle.__name__)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        def convert(value: ir.Value, given: types.Type, kind: types.Type) -> ir.Value:
            if kind == _VECTOR and given != _VECTOR:
                return broadcast(builder, context.cast(builder, value, given, types.float32))
            return context.cast(builder, value, given, kind)

        value = emit(builder, *map(convert, values, signature.args, wanted))
        return context.get_dummy_value() if result == types.void else value

    class Template(AbstractTemplate):
        key = handle

        def generic(self, given: Sequence[types.Type], keywords: object) -> Any:
            fits = len(given) == len(wanted) and (_VECTOR in given or not is_operator)
            return result(*map(types.unliteral, given)) if fits else None

    infer_global(handle, types.Function(Template))
    mixtures = itertools.product([_VECTOR, types.Number], repeat=len(wanted))
    for kinds in [m for m in mixtures if _VECTOR in m] if is_operator else [[types.VarArg(types.Any)]]:
        lower_builtin(handle, *kinds)(lower)


# ---- Pieces of LLVM code ----


def pointer(builder: ir.IRBuilder, at: ir.Value, kind: ir.Type = FLOAT) -> ir.Value:
    return builder.inttoptr(builder.shl(at, LONG(2)), kind.as_pointer())


def broadcast(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    empty = ir.VectorType(x.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, x, INT(0)), empty, INTS(None))


def call(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions on vectors."""
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), arguments)


@contextlib.contextmanager
def counted(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """A loop of at least one turn. LLVM may not unroll it, which would cost more registers than there are."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(LONG)
    yield index
    following = builder.add(index, LONG(1))
    index.add_incoming(LONG(0), before)
    index.add_incoming(following, builder.block)
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = hints, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    builder.cbranch(builder.icmp_signed("!=", following, count), body, after).set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def prefetch(builder: ir.IRBuilder, at: ir.Value) -> None:
    """Ask for a line of memory. The address need not be valid."""
    kind = ir.FunctionType(ir.VoidType(), [at.type, INT, INT, INT])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [at, INT(0), INT(2), INT(1)])


def below(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """The mask of the first ``count`` lanes."""
    return builder.icmp_signed("<", _lanes(builder, builder.neg(count)), INTS(None))


def _lanes(builder: ir.IRBuilder, first: ir.Value) -> ir.Value:
    return builder.add(broadcast(builder, builder.trunc(first, INT)), INTS(list(range(LANES))))


# ---- Memory ----

get = primitive(float, int)(lambda b, at: b.load(pointer(b, at)))
put = primitive(None, int, float)(lambda b, at, x: b.store(x, pointer(b, at)))
fetch = primitive(None, int)(lambda b, at: prefetch(b, pointer(b, at)))
load = primitive(Vector, int)(lambda b, at: b.load(pointer(b, at, FLOATS), align=4))
store = primitive(None, int, Vector)(lambda b, at, x: b.store(x, pointer(b, at, FLOATS), align=4))


def reader(record: type) -> Any:
    """A function ``read(at, i)`` for the ``i``-th named tuple in a table that ``launch.table`` made."""
    kinds = list(record.__annotations__.values())

    @primitive(record, int, int)
    def read(b: ir.IRBuilder, at: ir.Value, i: ir.Value) -> ir.Value:
        start = b.gep(pointer(b, at, LONG), [b.mul(i, LONG(len(kinds)))])
        fields = [b.load(b.gep(start, [LONG(j)])) for j in range(len(kinds))]
        fields = [b.bitcast(b.trunc(x, INT), FLOAT) if k is float else x for x, k in zip(fields, kinds, strict=True)]
        return cgutils.pack_array(b, fields) if len(set(kinds)) == 1 else cgutils.make_anonymous_struct(b, fields)

    return read


def local(floats: int) -> Any:
    """A function that gives the address of this many floats on its caller's stack."""

    @primitive(int)
    def reserve(b: ir.IRBuilder) -> ir.Value:
        space = cgutils.alloca_once(b, FLOAT, floats)
        space.align = 64
        return b.lshr(b.ptrtoint(space, LONG), LONG(2))

    return reserve


# ---- Arithmetic ----


def _operators() -> None:
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        # The flag lets a product and a sum become one instruction, and allows nothing else.
        emit = functools.partial(getattr(ir.IRBuilder, instruction), flags=["contract"])
        for form in (name, "i" + name):
            _define(getattr(operator, form), Vector, [Vector] * 2, emit)
    _define(operator.lt, _MASK, [Vector] * 2, lambda b, x, y: b.fcmp_ordered("<", x, y))
    _define(operator.le, _MASK, [Vector] * 2, lambda b, x, y: b.fcmp_ordered("<=", x, y))
    _define(operator.gt, _MASK, [Vector] * 2, lambda b, x, y: b.fcmp_ordered(">", x, y))
    _define(operator.neg, Vector, [Vector], lambda b, x: b.fneg(x))
    _define(abs, Vector, [Vector], lambda b, x: call(b, "fabs", x))


_operators()
splat = primitive(Vector, Vector)(lambda b, x: x)
sqrt = primitive(Vector, Vector)(lambda b, x: call(b, "sqrt", x))
copysign = primitive(Vector, Vector, Vector)(lambda b, x, sign: call(b, "copysign", x, sign))
where = primitive(Vector, _MASK, Vector, Vector)(lambda b, mask, x, y: b.select(mask, x, y))
lanes_below = primitive(_MASK, int)(below)
as_exponent = primitive(Vector, Vector)(lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTS), INTS([23] * LANES)), FLOATS))
"""The floats whose exponent fields are the lowest bits of ``x``."""


@primitive(float, Vector)
def total(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The sum of the lanes."""
    while (half := x.type.count // 2) > 0:
        low, high = (b.shuffle_vector(x, x, ir.VectorType(INT, half)(list(range(i, i + half)))) for i in (0, half))
        x = b.fadd(low, high)
    return b.extract_element(x, INT(0))


@primitive(Vector, int, int)
def uniform(b: ir.IRBuilder, key: ir.Value, first: ir.Value) -> ir.Value:
    """Numbers ``first`` and onwards of the random sequence in [0, 1) that a 64-bit key selects."""
    x = _lanes(b, first)
    for part, factor, shift in ((key, 0x7FEB352D, 15), (b.lshr(key, LONG(32)), 0x2C1B3C6D, 16), (key, 0x297A2D39, 15)):
        x = b.mul(b.xor(x, broadcast(b, b.trunc(part, INT))), INTS([factor] * LANES))
        x = b.xor(x, b.lshr(x, INTS([shift] * LANES)))
    return b.fmul(b.sitofp(b.lshr(x, INTS([8] * LANES)), FLOATS), FLOATS([2.0**-24] * LANES))
