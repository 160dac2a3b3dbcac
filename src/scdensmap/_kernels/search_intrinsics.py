"""The inner loops of the neighbor search, as LLVM IR for any CPU.

numba compiles these much faster than the same loops in Python. All arrays are C-contiguous, and no
function checks bounds. The length of a row of coordinates is a multiple of `LANE_COUNT`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import LANE_COUNT, IntrinsicDefinition, emit_prefetch, intrinsic, shuffle_lanes

VECTORS_PER_PASS = 4
"""The number of accumulators per load of a block. More would not fit AVX2's registers."""
SLOTS_PER_BLOCK = 2 * LANE_COUNT
"""The number of points whose int16 accumulators have the size of one float32 vector."""

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_INT32_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), SLOTS_PER_BLOCK)
_INDEX = cgutils.intp_t


class _Row(NamedTuple):
    """`array[index]` in LLVM IR, as a flat sequence of scalars or vectors."""

    builder: Any
    address: Any
    length: Any
    """The size of the array's second axis."""

    def load_scalar(self, index: Any) -> Any:
        return self.builder.load(self.builder.gep(self.address, [index]))

    def store_scalar(self, index: Any, scalar: Any) -> None:
        self.builder.store(scalar, self.builder.gep(self.address, [index]))

    def load_vector(self, index: Any) -> Any:
        return self.builder.load(self.get_vector_address(index), align=1)

    def store_vector(self, index: Any, vector: Any) -> None:
        self.builder.store(vector, self.get_vector_address(index), align=1)

    def count_vectors(self) -> Any:
        return self.builder.udiv(self.length, _INDEX(LANE_COUNT))

    def get_vector_address(self, index: Any) -> Any:
        vector_type = ir.VectorType(self.address.type.pointee, LANE_COUNT)
        first_vector = self.builder.bitcast(self.address, vector_type.as_pointer())
        return self.builder.gep(first_vector, [index])


def _get_row(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> _Row:
    fields = context.make_array(array_type)(context, builder, array)
    _, *row_shape = cgutils.unpack_tuple(builder, fields.shape)
    for size in row_shape:
        index = builder.mul(index, size)
    return _Row(builder, builder.gep(fields.data, [index]), row_shape[0])


def _emit_loop(
    builder: Any, count: Any, initial: Sequence[Any], emit_body: Callable[..., Sequence[Any]]
) -> list[Any]:
    """Emit `state = emit_body(index, *state)` for `count >= 1` indices, and return the state.

    The loop is not unrolled, since that spills the accumulators and takes longer to compile.
    """
    entry = builder.block
    body, end = builder.append_basic_block("body"), builder.append_basic_block("end")
    builder.branch(body)
    builder.position_at_end(body)
    initial_values = [_INDEX(0), *initial]
    variables = [builder.phi(value.type) for value in initial_values]
    next_values = [builder.add(variables[0], _INDEX(1)), *emit_body(*variables)]
    for variable, first, following in zip(variables, initial_values, next_values, strict=True):
        variable.add_incoming(first, entry)
        variable.add_incoming(following, body)
    branch = builder.cbranch(builder.icmp_signed("<", next_values[0], count), body, end)
    # The first operand of a loop's metadata must be the node itself.
    metadata = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    metadata.operands = (metadata, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", metadata)
    builder.position_at_end(end)
    return next_values[1:]


def _select_lanes(builder: Any, lanes: Sequence[int], first: Any, second: Any = None) -> Any:
    return shuffle_lanes(builder, first, second or first, lanes)


def _broadcast_scalar(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANE_COUNT)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, _INT32(0))
    return _select_lanes(builder, [0] * LANE_COUNT, vector)


def _add_squared_difference(builder: Any, total: Any, first: Any, second: Any) -> Any:
    difference = builder.fsub(first, second)
    square = builder.fmul(difference, difference, flags=["contract"])
    return builder.fadd(total, square, flags=["contract"])


def _concatenate_pair(builder: Any, first: Any, second: Any) -> Any:
    return _select_lanes(builder, range(2 * first.type.count), first, second)


def _split_halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [_select_lanes(builder, range(start, start + half), vector) for start in (0, half)]


def _call_llvm(builder: Any, name: str, result_type: Any, *operands: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, operands, **options)


def _add_byte_products(context: Any, builder: Any, total: Any, signed: Any, unsigned: Any) -> Any:
    """Add the dot product of the two bytes in each int16 lane, which must fit int16."""
    _, _, cpu_features = context.codegen().magic_tuple()
    if "+avx2" in cpu_features:  # LLVM does not select this instruction for the portable form.
        bytes_type = ir.VectorType(ir.IntType(8), 4 * LANE_COUNT)
        a, b = (_split_halves(builder, builder.bitcast(x, bytes_type)) for x in (unsigned, signed))
        half_type = ir.VectorType(ir.IntType(16), LANE_COUNT)
        halves = map(partial(_call_llvm, builder, "x86.avx2.pmadd.ub.sw", half_type), a, b)
        return builder.add(total, _concatenate_pair(builder, *halves))
    shift = _INT16_VECTOR([8] * SLOTS_PER_BLOCK)
    high_bytes = [builder.bitcast(x, _INT16_VECTOR) for x in (signed, unsigned)]
    for x, y in high_bytes, [builder.shl(pairs, shift) for pairs in high_bytes]:
        total = builder.add(total, builder.mul(builder.ashr(x, shift), builder.lshr(y, shift)))
    return total


def _emit_pass(
    builder: Any, block: _Row, rows: Sequence[_Row], initial: Any, add_term: Callable[..., Any]
) -> list[Any]:
    """Return, for each of `rows`, the sum of its terms with each lane of `block`."""

    def emit_column(column: Any, *totals: Any) -> list[Any]:
        vector = block.load_vector(column)
        return [
            add_term(builder, total, vector, _broadcast_scalar(builder, row.load_scalar(column)))
            for row, total in zip(rows, totals, strict=True)
        ]

    return _emit_loop(builder, block.length, [initial] * len(rows), emit_column)


@intrinsic
def write_block_distances(
    _typing_context: Any, blocks: Any, block: Any, points: Any, first_point: Any, output: Any
) -> IntrinsicDefinition:
    """Write the squared distances from `blocks[block]` to `VECTORS_PER_PASS` rows of `points`.

    `blocks` has shape (blocks, dimensions, lanes), and `output` (blocks, points, lanes).
    """

    def emit_distances(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        blocks_value, block_value, points_value, start, output_value = arguments
        indices = [builder.add(start, _INDEX(offset)) for offset in range(VECTORS_PER_PASS)]
        totals = _emit_pass(
            builder,
            _get_row(context, builder, blocks, blocks_value, block_value),
            [_get_row(context, builder, points, points_value, index) for index in indices],
            _FLOAT_VECTOR(None),
            _add_squared_difference,
        )
        output_row = _get_row(context, builder, output, output_value, block_value)
        for index, total in zip(indices, totals, strict=True):
            output_row.store_vector(index, total)
        return context.get_dummy_value()

    return types.none(blocks, types.intp, points, types.intp, output), emit_distances


@intrinsic
def filter_block(
    _typing_context: Any, blocks: Any, point_terms: Any, block: Any, queries: Any, query_terms: Any
) -> IntrinsicDefinition:
    """Return two int64 masks that have a bit for each row of `queries` and slot of `blocks[block]`.

    The bit is set if `norm - scale * query_scale * (offset + point · query) < query_bound`. The sum
    in parentheses wraps around as an int16.

    - `blocks` is an int32 view of int8 values with shape (blocks, dimensions / 2, slots, 2).
    - `point_terms[block]` has the float32 norms, the float32 scales and the int16 offsets.
    - `queries` has `VECTORS_PER_PASS` rows, as `quantize_difference` writes them.
    - `query_terms` has a row of `(query_scale, query_bound)` for each of them.
    """

    def emit_filter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        blocks_value, terms_value, block_value, queries_value, query_terms_value = arguments
        indices = [_INDEX(index) for index in range(VECTORS_PER_PASS)]
        terms = _get_row(context, builder, point_terms, terms_value, block_value)
        totals = _emit_pass(
            builder,
            _get_row(context, builder, blocks, blocks_value, block_value),
            [_get_row(context, builder, queries, queries_value, index) for index in indices],
            builder.bitcast(terms.load_vector(_INDEX(4)), _INT16_VECTOR),
            partial(_add_byte_products, context),
        )
        norms, scales = ([terms.load_vector(_INDEX(i + half)) for half in (0, 1)] for i in (0, 2))
        masks = []
        for index, total in zip(indices, totals, strict=True):
            row = _get_row(context, builder, query_terms, query_terms_value, index)
            query_scale, bound = (
                _broadcast_scalar(builder, row.load_scalar(_INDEX(i))) for i in (0, 1)
            )
            halves = []
            for integers, norm, scale in zip(
                _split_halves(builder, total), norms, scales, strict=True
            ):
                product = builder.fmul(builder.sitofp(integers, _FLOAT_VECTOR), scale)
                product = builder.fmul(product, query_scale, flags=["contract"])
                distance = builder.fsub(norm, product, flags=["contract"])
                halves.append(builder.fcmp_ordered("<", distance, bound))
            mask = builder.bitcast(_concatenate_pair(builder, *halves), _INT32)
            masks.append(builder.zext(mask, _INT64))
        # LLVM would handle a concatenation of 64 booleans one lane at a time.
        integers = [
            builder.or_(low, builder.shl(high, _INT64(SLOTS_PER_BLOCK)))
            for low, high in (masks[:2], masks[2:])
        ]
        return context.make_tuple(builder, signature.return_type, integers)

    result_type = types.UniTuple(types.int64, 2)
    return result_type(blocks, point_terms, types.intp, queries, query_terms), emit_filter


@intrinsic
def quantize_difference(
    _typing_context: Any,
    first: Any,
    i: Any,
    second: Any,
    j: Any,
    factor: Any,
    shifts: Any,
    output: Any,
    k: Any,
) -> IntrinsicDefinition:
    """Write `(first[i] - second[j]) * factor + shifts[0]`, truncated to uint8, to `output[k]`.

    Each int32 of `output` holds one pair of coordinates twice, so that it can be broadcast.
    """

    def emit_quantize(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        a = _get_row(context, builder, first, *arguments[:2])
        b = _get_row(context, builder, second, *arguments[2:4])
        factors = _broadcast_scalar(builder, arguments[4])
        shift_row = _get_row(context, builder, shifts, arguments[5], _INDEX(0))
        pairs = _get_row(context, builder, output, *arguments[6:])
        result = pairs._replace(address=builder.bitcast(pairs.address, ir.IntType(16).as_pointer()))

        def emit_vector(index: Any) -> list[Any]:
            scaled = builder.fmul(builder.fsub(a.load_vector(index), b.load_vector(index)), factors)
            shifted = builder.fadd(scaled, shift_row.load_vector(index))
            integers = builder.fptoui(shifted, ir.VectorType(ir.IntType(8), LANE_COUNT))
            words = builder.bitcast(integers, ir.VectorType(ir.IntType(16), LANE_COUNT // 2))
            result.store_vector(
                index, _select_lanes(builder, [x // 2 for x in range(LANE_COUNT)], words)
            )
            return []

        _emit_loop(builder, a.count_vectors(), [], emit_vector)
        return context.get_dummy_value()

    index = types.intp
    signature = types.none(first, index, second, index, types.float32, shifts, output, index)
    return signature, emit_quantize


@intrinsic
def prefetch_row(_typing_context: Any, array: Any, i: Any) -> IntrinsicDefinition:
    """Prefetch `array[i]` into the CPU cache."""

    def emit_row_prefetch(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        row = _get_row(context, builder, array, *arguments)

        def emit_vector(index: Any) -> list[Any]:
            emit_prefetch(builder, row.get_vector_address(index))
            return []

        _emit_loop(builder, row.count_vectors(), [], emit_vector)
        return context.get_dummy_value()

    return types.none(array, types.intp), emit_row_prefetch


@intrinsic
def compute_squared_distance(
    _typing_context: Any, first: Any, i: Any, second: Any, j: Any
) -> IntrinsicDefinition:
    """Return the squared distance between `first[i]` and `second[j]`."""

    def emit_distance(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        a = _get_row(context, builder, first, *arguments[:2])
        b = _get_row(context, builder, second, *arguments[2:])

        def emit_vector(index: Any, total: Any) -> list[Any]:
            x, y = a.load_vector(index), b.load_vector(index)
            return [_add_squared_difference(builder, total, x, y)]

        (total,) = _emit_loop(builder, a.count_vectors(), [_FLOAT_VECTOR(None)], emit_vector)
        while total.type.count > 1:
            total = builder.fadd(*_split_halves(builder, total))
        return builder.extract_element(total, _INT32(0))

    return types.float32(first, types.intp, second, types.intp), emit_distance


@intrinsic
def replace_largest(
    _typing_context: Any, keys: Any, values: Any, maxima: Any, row: Any, key: Any, value: Any
) -> IntrinsicDefinition:
    """Replace the largest entry of `keys[row]` and `values[row]`, if `key` is smaller.

    Keys are not negative, and are sorted within each vector of a row. `maxima[row]` holds the
    largest key, and the bits of its vector's int32 index. No branch depends on `key`.
    """

    def emit_replace(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        key_row, value_row, maximum = (
            _get_row(context, builder, array_type, array, arguments[3])
            for array_type, array in zip(signature.args[:3], arguments[:3], strict=True)
        )
        new_keys, new_values = (_broadcast_scalar(builder, scalar) for scalar in arguments[4:])
        vector = builder.bitcast(maximum.load_scalar(_INDEX(1)), _INT32)
        old_keys, old_values = key_row.load_vector(vector), value_row.load_vector(vector)
        shift = [0, *range(LANE_COUNT, 2 * LANE_COUNT - 1)]
        shifted_keys = _select_lanes(builder, shift, _FLOAT_VECTOR(None), old_keys)
        shifted_values = _select_lanes(builder, shift, _INT32_VECTOR(None), old_values)
        is_shifted = builder.fcmp_ordered(">", shifted_keys, new_keys)
        other_keys = builder.select(is_shifted, shifted_keys, new_keys)
        other_values = builder.select(is_shifted, shifted_values, new_values)
        # LLVM would turn a `select` into a masked store, which is very slow on AMD's CPUs.
        minimum = partial(_call_llvm, builder, f"minnum.v{LANE_COUNT}f32", _FLOAT_VECTOR)
        key_row.store_vector(vector, minimum(old_keys, other_keys, fastmath=["nnan", "nsz"]))
        is_replaced = builder.fcmp_ordered(">", old_keys, new_keys)
        value_row.store_vector(vector, builder.select(is_replaced, other_values, old_values))

        def emit_argmax(index: Any, largest: Any, largest_index: Any) -> list[Any]:
            column = builder.add(builder.mul(index, _INDEX(LANE_COUNT)), _INDEX(LANE_COUNT - 1))
            # The bits have the same order as the keys, and integers are selected without a branch.
            bits = builder.bitcast(key_row.load_scalar(column), _INT32)
            is_larger = builder.icmp_signed(">", bits, largest)
            return [
                builder.select(is_larger, bits, largest),
                builder.select(is_larger, builder.trunc(index, _INT32), largest_index),
            ]

        fields = _emit_loop(builder, key_row.count_vectors(), [_INT32(0)] * 2, emit_argmax)
        for column, field in enumerate(fields):
            maximum.store_scalar(_INDEX(column), builder.bitcast(field, ir.FloatType()))
        return context.get_dummy_value()

    return types.none(keys, values, maxima, types.intp, keys.dtype, values.dtype), emit_replace
