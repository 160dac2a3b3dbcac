"""A numba SIMD type that holds one float32, or one point, for each of 16 cells.

Kernels do arithmetic on a `SimdVector` as on a scalar, and each operation compiles to one vector
instruction (two with AVX2, four with NEON). Accumulators stay in registers. Nothing depends on
LLVM's loop vectorizer, which cannot vectorize gathers or `pow`.

On a GPU, 16 threads run the same kernel on the same block. A vector then has one lane, and each
thread reads and writes the row of its lane.

Memory operands are C-contiguous float32 tables with one row per cell. A *pattern* describes the
fields of a row: an integer stands for one column, and a tuple for a point with one column per
element. For example, with `axes = (0, 1)`, `position, mass = load_fields(table, row, (axes, 0))`
reads a table of three columns. Only the pattern's type is used, so field sizes are compile-time
constants.

No function in this module checks bounds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 16

type SimdVector = Any
"""The annotation for a value of `SimdType`, which exists only in compiled code."""
type Axes = tuple[int, ...]
"""The pattern of one point."""

type IntrinsicDefinition = tuple[Any, Callable[..., Any]]
"""A numba signature, and the function that emits the LLVM IR for it."""

# numba's annotation includes the typing context in the signature, but callers do not pass it.
intrinsic: Callable[..., Callable[..., Any]] = _numba_intrinsic

_INT32 = ir.IntType(32)
# These let LLVM fuse multiplications with additions, and divide by a refined reciprocal estimate.
_FAST_MATH_FLAGS = ("contract", "nsz", "arcp", "afn", "ninf")


class SimdType(types.Type):
    """The numba type of `n_vectors` vectors: 1 for a scalar per cell, more for a point per cell."""

    def __init__(self, n_vectors: int, n_lanes: int) -> None:
        self.n_vectors = n_vectors
        self.n_lanes = n_lanes
        super().__init__(name=f"Simd{n_vectors}x{n_lanes}")


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, simd_type: SimdType) -> None:
        super().__init__(manager, simd_type, _get_llvm_type(simd_type))


def count_blocks(n_cells: int) -> int:
    """Return the number of blocks that hold `n_cells` cells."""
    return -(-n_cells // LANE_COUNT)


# Types and shuffles


def _get_float_vector_type(length: int) -> Any:
    return ir.VectorType(ir.FloatType(), length)


def _get_llvm_type(simd_type: SimdType) -> Any:
    return ir.ArrayType(_get_float_vector_type(simd_type.n_lanes), simd_type.n_vectors)


def is_cuda_target(context: Any) -> bool:
    """Return whether a typing or lowering context compiles for a GPU."""
    return type(context).__name__.startswith("CUDA")


def _get_lanes_per_thread(context: Any) -> int:
    return 1 if is_cuda_target(context) else LANE_COUNT


def _count_vectors(numba_type: Any) -> int:
    """Return the number of vectors in a `SimdType`, or in a field of a pattern."""
    if isinstance(numba_type, types.BaseTuple):
        return len(numba_type)
    return numba_type.n_vectors if isinstance(numba_type, SimdType) else 1


def shuffle_lanes(builder: Any, first: Any, second: Any, lane_indices: Sequence[int]) -> Any:
    """Return the lanes at `lane_indices` of the concatenation of `first` and `second`."""
    mask = ir.Constant(ir.VectorType(_INT32, len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(first, second, mask)


def _broadcast_scalar(context: Any, builder: Any, scalar: Any) -> Any:
    n_lanes = _get_lanes_per_thread(context)
    undefined = _get_float_vector_type(n_lanes)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, _INT32(0))
    return shuffle_lanes(builder, vector, vector, [0] * n_lanes)


def _broadcast_operands(
    context: Any, builder: Any, signature: Any, arguments: Any, n_vectors: int
) -> list[list[Any]]:
    """Return `n_vectors` vectors per argument. A scalar or a single vector is repeated."""
    operands = []
    for argument, argument_type in zip(arguments, signature.args, strict=True):
        if isinstance(argument_type, SimdType):
            vectors = cgutils.unpack_tuple(builder, argument, argument_type.n_vectors)
        else:
            scalar = context.cast(builder, argument, argument_type, types.float32)
            vectors = [_broadcast_scalar(context, builder, scalar)]
        operands.append(vectors * (n_vectors // len(vectors)))
    return operands


def _concatenate_vectors(builder: Any, vectors: Sequence[Any]) -> Any:
    """Concatenate vectors of equal length. `len(vectors)` must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    first = _concatenate_vectors(builder, vectors[:middle])
    second = _concatenate_vectors(builder, vectors[middle:])
    return shuffle_lanes(builder, first, second, range(2 * first.type.count))


# Arithmetic


def _infer_result_type(*operand_types: Any) -> SimdType | None:
    """Return the `SimdType` with the most vectors, or None if every operand is a scalar."""
    simd_types = [operand for operand in operand_types if isinstance(operand, SimdType)]
    return max(simd_types, key=_count_vectors, default=None)


def _register_elementwise(
    function: Callable[..., Any], emit_operation: Callable[..., Any], arity: int
) -> None:
    """Overload `function` for SIMD operands. One of two operands may be a scalar."""

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        n_vectors = signature.return_type.n_vectors
        operands = _broadcast_operands(context, builder, signature, arguments, n_vectors)
        results = [emit_operation(builder, *vectors) for vectors in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, results)

    # numba inspects the signature of a typing function, so each arity needs a separate one.
    def infer_unary_type(a: Any) -> SimdType | None:
        return _infer_result_type(a)

    def infer_binary_type(a: Any, b: Any) -> SimdType | None:
        return _infer_result_type(a, b)

    if arity == 1:
        type_callable(function)(lambda _context: infer_unary_type)
        lower_builtin(function, SimdType)(lower_call)
    else:
        type_callable(function)(lambda _context: infer_binary_type)
        lower_builtin(function, SimdType, SimdType)(lower_call)
        lower_builtin(function, SimdType, types.Number)(lower_call)
        lower_builtin(function, types.Number, SimdType)(lower_call)


def _register_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Overload Python's binary `operators` with one LLVM `instruction`."""

    def emit_instruction(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=_FAST_MATH_FLAGS)

    for function in operators:
        _register_elementwise(function, emit_instruction, arity=2)


def _define_elementwise(
    emit_operation: Callable[..., Any], arity: int
) -> Callable[..., SimdVector]:
    """Return a new elementwise function that only compiled code can call."""

    def reject_python_call(*_operands: SimdVector) -> SimdVector:
        raise TypeError("SIMD functions cannot run as Python. Call them from a compiled kernel.")

    _register_elementwise(reject_python_call, emit_operation, arity)
    return reject_python_call


def _emit_math_call(builder: Any, function_name: str, operand: Any) -> Any:
    """Apply the unary function `llvm.<function_name>` to each lane of `operand`."""

    def call_overload(argument: Any, type_suffix: str) -> Any:
        function_type = ir.FunctionType(argument.type, [argument.type])
        symbol = f"llvm.{function_name}.{type_suffix}"
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        return builder.call(function, [argument], fastmath=_FAST_MATH_FLAGS)

    if operand.type.count == LANE_COUNT:
        return call_overload(operand, f"v{LANE_COUNT}f32")
    # NVIDIA's compiler provides only the scalar overloads.
    scalar = builder.bitcast(operand, ir.FloatType())
    return builder.bitcast(call_overload(scalar, "f32"), operand.type)


def _emit_sqrt(builder: Any, x: Any) -> Any:
    return _emit_math_call(builder, "sqrt", x)


def _emit_floor(builder: Any, x: Any) -> Any:
    return _emit_math_call(builder, "floor", x)


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_less_than(builder: Any, a: Any, b: Any) -> Any:
    one_vector = a.type([1.0] * a.type.count)
    zero_vector = a.type(None)
    return builder.select(builder.fcmp_ordered("<", a, b), one_vector, zero_vector)


def _emit_bitcast_to_integer(builder: Any, x: Any) -> Any:
    integers = builder.bitcast(x, ir.VectorType(_INT32, x.type.count))
    return builder.sitofp(integers, x.type)


def _emit_bitcast_to_float(builder: Any, x: Any) -> Any:
    integers = builder.fptosi(x, ir.VectorType(_INT32, x.type.count))
    return builder.bitcast(integers, x.type)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv, operator.itruediv)

minimum = _define_elementwise(_emit_minimum, arity=2)
maximum = _define_elementwise(_emit_maximum, arity=2)
sqrt = _define_elementwise(_emit_sqrt, arity=1)
floor = _define_elementwise(_emit_floor, arity=1)
less_than = _define_elementwise(_emit_less_than, arity=2)
"""1.0 in the lanes where the first operand is less than the second, and 0.0 in the others."""
bitcast_to_integer = _define_elementwise(_emit_bitcast_to_integer, arity=1)
"""The bits of each lane reinterpreted as an int32, and then converted to float32."""
bitcast_to_float = _define_elementwise(_emit_bitcast_to_float, arity=1)
"""The inverse of `bitcast_to_integer`."""


@intrinsic
def compute_dot_product(_typing_context: Any, first: Any, second: Any) -> IntrinsicDefinition:
    """Return the dot product of two points, for each cell."""

    def emit_dot(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first_vectors = cgutils.unpack_tuple(builder, arguments[0])
        second_vectors = cgutils.unpack_tuple(builder, arguments[1])
        products = [
            builder.fmul(a, b, flags=_FAST_MATH_FLAGS)
            for a, b in zip(first_vectors, second_vectors, strict=True)
        ]
        total = products[0]
        for product in products[1:]:
            total = builder.fadd(total, product, flags=_FAST_MATH_FLAGS)
        return cgutils.pack_array(builder, [total])

    return SimdType(1, first.n_lanes)(first, second), emit_dot


@intrinsic
def mask_less_than(_typing_context: Any, first: Any, second: Any) -> IntrinsicDefinition:
    """Return an int64 with a bit set for each lane where `first < second`.

    `first` may have up to four vectors.
    """

    def emit_mask(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _broadcast_operands(context, builder, signature, arguments, first.n_vectors)
        a = _concatenate_vectors(builder, operands[0])
        b = _concatenate_vectors(builder, operands[1])
        mask = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(a.type.count))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(first, second), emit_mask


@intrinsic
def mask_other_threads(typing_context: Any) -> IntrinsicDefinition:
    """Return a mask of all lanes on a GPU, where a thread cannot see the other lanes, or else 0."""
    mask = 2**LANE_COUNT - 1 if is_cuda_target(typing_context) else 0
    return types.int64(), lambda *_unused: ir.IntType(64)(mask)


@intrinsic
def reduce_minimum(_typing_context: Any, point: Any) -> IntrinsicDefinition:
    """Return the minimum over the current thread's lanes, for each axis and in every lane."""

    def emit_reduction(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        for bit in range(point.n_lanes.bit_length() - 1):
            partners = [lane ^ 1 << bit for lane in range(point.n_lanes)]
            vectors = [
                _emit_minimum(builder, vector, shuffle_lanes(builder, vector, vector, partners))
                for vector in vectors
            ]
        return cgutils.pack_array(builder, vectors)

    return point(point), emit_reduction


@intrinsic
def count_trailing_zeros(_typing_context: Any, mask: Any) -> IntrinsicDefinition:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def emit_count(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return mask(mask), emit_count


@intrinsic
def make_zeros(typing_context: Any, pattern: Any) -> IntrinsicDefinition:
    """Return a zero scalar for each cell, or a zero point if `pattern` is a tuple."""
    result_type = SimdType(_count_vectors(pattern), _get_lanes_per_thread(typing_context))

    def emit_zeros(*_unused: Any) -> Any:
        return _get_llvm_type(result_type)(None)

    return result_type(pattern), emit_zeros


# Memory access


def _offset_by_thread_lane(context: Any, builder: Any, block_start: Any) -> Any:
    """Return the current thread's first index in the block that begins at `block_start`."""
    if not is_cuda_target(context):
        return block_start
    get_thread_id = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_INT32, []), "llvm.nvvm.read.ptx.sreg.tid.x"
    )
    lane = builder.urem(builder.call(get_thread_id, []), _INT32(LANE_COUNT))
    return builder.add(block_start, builder.zext(lane, block_start.type))


def _get_row_address(
    context: Any, builder: Any, array_type: Any, array: Any, row: Any, n_columns: int
) -> Any:
    data_address = context.make_array(array_type)(context, builder, array).data
    return builder.gep(data_address, [builder.mul(row, row.type(n_columns))], inbounds=True)


def _load_vector(builder: Any, address: Any, length: int) -> Any:
    vector_type = _get_float_vector_type(length)
    vector_address = builder.bitcast(address, vector_type.as_pointer())
    return builder.load(vector_address, align=4, typ=vector_type)


def _load_scalars(builder: Any, address: Any, count: int) -> list[Any]:
    return [builder.load(builder.gep(address, [_INT32(offset)])) for offset in range(count)]


def _load_row_indices(
    context: Any, builder: Any, array_type: Any, row_indices: Any, start: Any
) -> list[Any]:
    """Load one index for each of the current thread's lanes from `row_indices[start:]`."""
    thread_start = _offset_by_thread_lane(context, builder, start)
    address = _get_row_address(context, builder, array_type, row_indices, thread_start, 1)
    indices = _load_scalars(builder, address, _get_lanes_per_thread(context))
    return [builder.zext(index, cgutils.intp_t) for index in indices]


def _deinterleave_columns(builder: Any, row_major: Any, n_columns: int) -> list[Any]:
    """Return one vector per column, given one vector that holds consecutive rows."""
    length = row_major.type.count
    return [
        shuffle_lanes(builder, row_major, row_major, range(column, length, n_columns))
        for column in range(n_columns)
    ]


def _transpose_rows(builder: Any, rows: list[Any], n_columns: int) -> list[Any]:
    """Return one vector per column, given one vector per row. `n_columns` is 1, 2 or 4."""
    if n_columns < 4 or len(rows) == 1:
        return _deinterleave_columns(builder, _concatenate_vectors(builder, rows), n_columns)

    # Each 4 x 4 submatrix is transposed within a 128-bit segment, which is the range of the
    # hardware's shuffle instructions.
    def shuffle_segments(first: Any, second: Any, segment_mask: list[int], shift: int) -> Any:
        segment_starts = range(shift, LANE_COUNT, 4)
        lane_indices = [start + offset for start in segment_starts for offset in segment_mask]
        return shuffle_lanes(builder, first, second, lane_indices)

    interleave_mask = [0, LANE_COUNT, 1, LANE_COUNT + 1]
    pair_mask = [0, 1, LANE_COUNT, LANE_COUNT + 1]
    a, b, c, d = (_concatenate_vectors(builder, rows[offset::4]) for offset in range(4))
    ab_halves = [shuffle_segments(a, b, interleave_mask, shift) for shift in (0, 2)]
    cd_halves = [shuffle_segments(c, d, interleave_mask, shift) for shift in (0, 2)]
    return [
        shuffle_segments(ab, cd, pair_mask, shift)
        for ab, cd in zip(ab_halves, cd_halves, strict=True)
        for shift in (0, 2)
    ]


def _infer_fields_type(typing_context: Any, pattern: Any) -> Any:
    """Return the type of a tuple with one `SimdType` for each field of `pattern`."""
    n_lanes = _get_lanes_per_thread(typing_context)
    field_types = [SimdType(_count_vectors(field), n_lanes) for field in pattern]
    return types.BaseTuple.from_types(field_types)


def _count_columns(pattern: Any) -> int:
    return sum(_count_vectors(field) for field in pattern)


def _pack_fields(context: Any, builder: Any, fields_type: Any, columns: list[Any]) -> Any:
    """Return a tuple of type `fields_type`, given one vector per column."""
    fields = []
    start = 0
    for field_type in fields_type:
        stop = start + field_type.n_vectors
        fields.append(cgutils.pack_array(builder, columns[start:stop]))
        start = stop
    return context.make_tuple(builder, fields_type, fields)


def _unpack_fields(builder: Any, fields: Any) -> list[Any]:
    """Return one vector per column, given a tuple of SIMD values."""
    columns = []
    for field in cgutils.unpack_tuple(builder, fields):
        columns += cgutils.unpack_tuple(builder, field)
    return columns


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch of the cache line at `address`."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    # The constants select a read access, the highest temporal locality and the data cache.
    options = _INT32(0), _INT32(3), _INT32(1)
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *options])


@intrinsic
def prefetch_element(_typing_context: Any, array: Any, index: Any) -> IntrinsicDefinition:
    """Prefetch `array[index]` of a flat array into the CPU cache. `index` may be out of bounds."""

    def emit_element_prefetch(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if is_cuda_target(context):  # A GPU hides memory latency by running other threads.
            return context.get_dummy_value()
        array_value, index_value = arguments
        data_address = context.make_array(array)(context, builder, array_value).data
        emit_prefetch(builder, builder.gep(data_address, [index_value]))
        return context.get_dummy_value()

    return types.none(array, types.intp), emit_element_prefetch


@intrinsic
def load_fields(typing_context: Any, table: Any, row: Any, pattern: Any) -> IntrinsicDefinition:
    """Return the fields of the 16 rows of `table` that start at `row`."""
    fields_type = _infer_fields_type(typing_context, pattern)
    n_columns = _count_columns(pattern)

    def emit_load(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table_value, row_value, _ = arguments
        thread_row = _offset_by_thread_lane(context, builder, row_value)
        address = _get_row_address(context, builder, table, table_value, thread_row, n_columns)
        row_major = _load_vector(builder, address, n_columns * _get_lanes_per_thread(context))
        columns = _deinterleave_columns(builder, row_major, n_columns)
        return _pack_fields(context, builder, fields_type, columns)

    return fields_type(table, types.intp, pattern), emit_load


@intrinsic
def broadcast_row(typing_context: Any, table: Any, row: Any, pattern: Any) -> IntrinsicDefinition:
    """Return the fields of `table[row]`, repeated in every lane."""
    fields_type = _infer_fields_type(typing_context, pattern)
    n_columns = _count_columns(pattern)

    def emit_broadcast(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table_value, row_value, _ = arguments
        address = _get_row_address(context, builder, table, table_value, row_value, n_columns)
        scalars = _load_scalars(builder, address, n_columns)
        columns = [_broadcast_scalar(context, builder, scalar) for scalar in scalars]
        return _pack_fields(context, builder, fields_type, columns)

    return fields_type(table, types.intp, pattern), emit_broadcast


@intrinsic
def gather_fields(
    typing_context: Any, table: Any, row_indices: Any, start: Any, pattern: Any
) -> IntrinsicDefinition:
    """Return the fields of the rows `row_indices[start : start + 16]` of `table`.

    Loading complete rows and transposing them is faster than one hardware gather per column.
    """
    fields_type = _infer_fields_type(typing_context, pattern)
    n_columns = _count_columns(pattern)

    def emit_gather(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table_value, indices_value, start_value, _ = arguments
        row_addresses = [
            _get_row_address(context, builder, table, table_value, row, n_columns)
            for row in _load_row_indices(context, builder, row_indices, indices_value, start_value)
        ]
        columns: list[Any] = []
        while len(columns) < n_columns:
            # Chunks of 4, 2 or 1 columns fill a register exactly.
            chunk_size = next(size for size in (4, 2, 1) if size <= n_columns - len(columns))
            chunks = [
                _load_vector(builder, builder.gep(address, [_INT32(len(columns))]), chunk_size)
                for address in row_addresses
            ]
            columns += _transpose_rows(builder, chunks, chunk_size)
        return _pack_fields(context, builder, fields_type, columns)

    return fields_type(table, row_indices, types.intp, pattern), emit_gather


@intrinsic
def store_fields(_typing_context: Any, table: Any, row: Any, fields: Any) -> IntrinsicDefinition:
    """Write a tuple of SIMD values to the 16 rows of `table` that start at `row`."""

    def emit_store(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table_value, row_value, fields_value = arguments
        columns = _unpack_fields(builder, fields_value)
        n_columns = len(columns)
        n_lanes = _get_lanes_per_thread(context)
        next_power_of_two = 1 << (n_columns - 1).bit_length()
        padding = columns[: next_power_of_two - n_columns]
        column_major = _concatenate_vectors(builder, columns + padding)
        lane_indices = [
            column * n_lanes + lane for lane in range(n_lanes) for column in range(n_columns)
        ]
        row_major = shuffle_lanes(builder, column_major, column_major, lane_indices)
        thread_row = _offset_by_thread_lane(context, builder, row_value)
        address = _get_row_address(context, builder, table, table_value, thread_row, n_columns)
        builder.store(row_major, builder.bitcast(address, row_major.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(table, types.intp, fields), emit_store


@intrinsic
def scatter_fields(
    _typing_context: Any, table: Any, row_indices: Any, start: Any, fields: Any
) -> IntrinsicDefinition:
    """Write a tuple of SIMD values to the rows `row_indices[start : start + 16]` of `table`."""

    def emit_scatter(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table_value, indices_value, start_value, fields_value = arguments
        columns = _unpack_fields(builder, fields_value)
        rows = _load_row_indices(context, builder, row_indices, indices_value, start_value)
        for lane, row in enumerate(rows):
            address = _get_row_address(context, builder, table, table_value, row, len(columns))
            for column_index, column in enumerate(columns):
                scalar = builder.extract_element(column, _INT32(lane))
                builder.store(scalar, builder.gep(address, [_INT32(column_index)]))
        return context.get_dummy_value()

    return types.none(table, row_indices, types.intp, fields), emit_scatter
