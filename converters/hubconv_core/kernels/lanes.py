"""Sixteen float32 lanes as one Numba value, for loops that LLVM would not vectorize by itself.

`+`, `-`, `*` and `/` work on lanes and scalars. LLVM maps the type onto whatever registers the CPU has.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
_BYTES = ir.VectorType(ir.IntType(8), WIDTH)

_LanesType = type("_LanesType", (types.Type,), {"__module__": __name__})
_LANES = _LanesType("float32x16")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _operand(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == _LANES:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS([0] * WIDTH))


def _lanewise(result: Any = _LANES) -> Callable[[Callable[..., Any]], Any]:
    """Makes an IR builder callable in kernels. Scalar arguments fill all lanes."""

    def register(build: Callable[..., Any]) -> Any:
        def typer(*_kinds: Any) -> Any:
            return result

        # Kernels pass everything but the builder.
        typer.pysig = inspect.signature(partial(build, None))  # type: ignore[attr-defined]
        type_callable(build)(lambda _context: typer)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(
                builder,
                *(_operand(context, builder, *pair) for pair in zip(signature.args, values, strict=True)),
            )

        lower_builtin(build, types.VarArg(types.Any))(lower)
        return build

    return register


def _register_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _context: lambda left, right: _LANES if _LANES in (left, right) else None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_operand(context, builder, *pair) for pair in zip(signature.args, values, strict=True))
        return getattr(builder, instruction)(*operands)

    for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _register_operator(getattr(operator, _prefix + _name), _instruction)


def _call(builder: Any, name: str, result: Any, *values: Any, fastmath: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, values, fastmath=fastmath)


@_lanewise()
def fill(_builder: Any, value: Any) -> Any:
    return value


@_lanewise()
def if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@_lanewise()
def lesser(builder: Any, left: Any, right: Any) -> Any:
    """Gives the smaller of each pair. Like `greater`, it gives `right` where `left` is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@_lanewise()
def greater(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_lanewise()
def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return _call(builder, "fmuladd", _FLOATS, left, right, total)


@_lanewise()
def nearest(builder: Any, value: Any) -> Any:
    return _call(builder, "rint", _FLOATS, value)


@_lanewise()
def truncated(builder: Any, value: Any) -> Any:
    return _call(builder, "trunc", _FLOATS, value)


def _masked(builder: Any, value: Any, mask: int) -> Any:
    return builder.and_(builder.bitcast(value, _INTEGERS), _INTEGERS([mask] * WIDTH))


@_lanewise()
def magnitude(builder: Any, value: Any) -> Any:
    return builder.bitcast(_masked(builder, value, 0x7FFFFFFF), _FLOATS)


@_lanewise()
def binade(builder: Any, value: Any) -> Any:
    """Gives the power of two at or below the magnitude."""
    return builder.bitcast(_masked(builder, value, 0x7F800000), _FLOATS)


@_lanewise()
def biased_exponent(builder: Any, value: Any) -> Any:
    return builder.sitofp(builder.lshr(_masked(builder, value, 0x7F800000), _INTEGERS([23] * WIDTH)), _FLOATS)


@_lanewise()
def hadamard(builder: Any, value: Any) -> Any:
    """Applies an unnormalized Hadamard transform across the lanes.

    Of each four, output i is their sum less twice input 3 - i.
    """

    def swapped(lanes: Any, mask: int) -> Any:
        return builder.shuffle_vector(lanes, lanes, _INTEGERS([lane ^ mask for lane in range(WIDTH)]))

    for stride in (1, 4):
        pairs = builder.fadd(value, swapped(value, stride))
        differences = builder.fsub(value, swapped(value, stride))
        value = builder.fadd(pairs, swapped(differences, 2 * stride))
    return value


@_lanewise(types.float32)
def largest(builder: Any, value: Any) -> Any:
    return _fold(
        builder,
        value,
        lambda left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right),
    )


@_lanewise(types.float32)
def smallest(builder: Any, value: Any) -> Any:
    return _fold(
        builder,
        value,
        lambda left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right),
    )


@_lanewise(types.float32)
def total(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@_lanewise(types.uint16)
def bits_where_less(builder: Any, left: Any, right: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(WIDTH))


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := value.type.count // 2) > 0:
        picks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
        value = combine(*(builder.shuffle_vector(value, value, pick) for pick in picks))
    return builder.extract_element(value, ir.IntType(32)(0))


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), vector.as_pointer())


def get(_array: Any, _offset: int) -> Any:
    """Loads lanes from a flat float32 array.

    Like `put`, it exists only inside kernels and checks no bounds.
    """


def put(_array: Any, _offset: int, _value: Any) -> None:
    """Stores lanes in a flat array: as float32, or as bytes for whole numbers from -128 to 255."""


def _lower_get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_address(context, builder, signature, values, _FLOATS), align=4, typ=_FLOATS)


def _lower_put(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = values[2]
    if signature.args[0].dtype == types.uint8:
        value = builder.trunc(builder.fptosi(value, _INTEGERS), _BYTES)
    builder.store(value, _address(context, builder, signature, values, value.type), align=1)
    return context.get_dummy_value()


def transpose_four(_source: Any, _offset: int, _stride: int, _target: Any, _target_offset: int) -> None:
    """Copies four neighbours from each of 16 runs that lie `stride` apart, so that each run gets a lane.

    Both arrays are flat float32. It fills four sets of lanes in `target`, and checks no bounds.
    """


def _lower_transpose_four(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    def address(array: int, offset: Any, vector: Any) -> Any:
        data = context.make_array(signature.args[array])(context, builder, values[array]).data
        return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())

    def shuffled(left: Any, right: Any, picks: list[int]) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(picks))(picks))

    def joined(left: Any, right: Any) -> Any:
        return shuffled(left, right, list(range(2 * left.type.count)))

    def zipped(left: Any, right: Any, first: int) -> Any:
        starts = range(first, WIDTH, 4)
        return shuffled(left, right, [start + step for start in starts for step in (0, WIDTH, 1, WIDTH + 1)])

    offset, stride, target_offset = (
        context.cast(builder, values[index], signature.args[index], types.intp) for index in (1, 2, 4)
    )
    four = ir.VectorType(ir.FloatType(), 4)
    starts = (builder.add(offset, builder.mul(stride, stride.type(lane))) for lane in range(WIDTH))
    runs = [builder.load(address(0, start, four), align=4, typ=four) for start in starts]
    sets = [joined(joined(runs[n], runs[n + 4]), joined(runs[n + 8], runs[n + 12])) for n in range(4)]
    # Zipping twice transposes each four by four. No value leaves its 128 bits, which is cheap on every CPU.
    for _ in range(2):
        sets = [zipped(sets[n], sets[n + 2], first) for n in (0, 1) for first in (0, 2)]
    for number, lanes in enumerate(sets):
        place = builder.add(target_offset, target_offset.type(number * WIDTH))
        builder.store(lanes, address(3, place, _FLOATS), align=4)
    return context.get_dummy_value()


type_callable(transpose_four)(
    lambda _context: lambda _source, _offset, _stride, _target, _target_offset: types.none
)
lower_builtin(transpose_four, types.Array, types.Integer, types.Integer, types.Array, types.Integer)(
    _lower_transpose_four
)
type_callable(get)(lambda _context: lambda _array, _offset: _LANES)
type_callable(put)(lambda _context: lambda _array, _offset, _value: types.none)
lower_builtin(get, types.Array, types.Integer)(_lower_get)
lower_builtin(put, types.Array, types.Integer, _LanesType)(_lower_put)
