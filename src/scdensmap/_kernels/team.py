"""Sharing one kernel call among a team of threads, without the GIL.

An epoch of a small embedding takes less time than waking a thread and passing it the GIL. So
workers poll a *mailbox* in compiled code, and a kernel that calls `share_items` writes its own
arguments there. The caller processes chunks too, and waits only for those that a worker has begun.
A worker that has lost its core therefore delays nothing, unless it is in the middle of a chunk.

The mailbox is an int64 array with one cache line per row. Its first row describes the call,
the second counts completed chunks, and each later one counts one thread's unclaimed chunks. A
thread reads the first row only after it has claimed a chunk, so it never sees an earlier call's.
"""

from __future__ import annotations

import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .jit import compile_inline, compile_kernel
from .simd import IntrinsicDefinition, intrinsic, is_cuda_target

ROW_LENGTH = 16
"""128 bytes, because some CPUs transfer cache lines in pairs."""
HEADER_ROW_COUNT = 2
# The indices in the mailbox.
_FUNCTION, _ARGUMENTS, _ITEM_COUNT, THREAD_COUNT, CHUNKS_PER_THREAD, IS_CLOSED = range(6)
_COMPLETED_COUNT = ROW_LENGTH

_MAX_IDLE_YIELDS = 2000
"""About a millisecond, after which a worker goes back to sleep."""
_MAX_POLLS_BEFORE_YIELD = 200_000
"""The caller polls for longer than a short chunk takes, because a yield can cost a time slice."""
_YIELD_SYMBOL = "SwitchToThread" if os.name == "nt" else "sched_yield"

_FLOATS_PER_LINE = 16
_INT64 = ir.IntType(64)
_CHUNK_FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [_INT64] * 3)


def _get_element_address(builder: Any, mailbox: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(mailbox, _INT64.as_pointer()), [index])


@intrinsic
def _load_atomic(_typing_context: Any, _mailbox: Any, _index: Any) -> IntrinsicDefinition:
    """Return an element of the mailbox, atomically. `_mailbox` is its address."""

    def emit_load(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = _get_element_address(builder, *arguments)
        return builder.load_atomic(address, "acquire", 8, typ=_INT64)

    return types.int64(types.int64, types.int64), emit_load


@intrinsic
def _store_atomic(
    _typing_context: Any, _mailbox: Any, _index: Any, _value: Any
) -> IntrinsicDefinition:
    """Set an element of the mailbox, atomically and after all earlier writes."""

    def emit_store(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        mailbox, index, value = arguments
        builder.store_atomic(value, _get_element_address(builder, mailbox, index), "release", 8)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), emit_store


@intrinsic
def _fetch_add(
    _typing_context: Any, _mailbox: Any, _index: Any, _value: Any
) -> IntrinsicDefinition:
    """Add to an element of the mailbox atomically, and return its previous value."""

    def emit_add(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        mailbox, index, value = arguments
        address = _get_element_address(builder, mailbox, index)
        return builder.atomic_rmw("add", address, value, "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), emit_add


@intrinsic
def _yield_core(_typing_context: Any) -> IntrinsicDefinition:
    """Let any other runnable thread use this core."""

    def emit_yield(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        function = cgutils.get_or_insert_function(builder.module, function_type, _YIELD_SYMBOL)
        builder.call(function, [])
        return context.get_dummy_value()

    return types.none(), emit_yield


@intrinsic
def _call_chunk_function(
    _typing_context: Any, _function: Any, _arguments: Any, _start: Any, _stop: Any
) -> IntrinsicDefinition:
    """Call a function of `_define_chunk_function`, given its address."""

    def emit_call(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, *chunk_arguments = arguments
        builder.call(builder.inttoptr(address, _CHUNK_FUNCTION_TYPE.as_pointer()), chunk_arguments)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), emit_call


@compile_inline
def _get_queue_index(thread: int) -> int:
    return (HEADER_ROW_COUNT + thread) * ROW_LENGTH


@compile_inline
def _get_chunk_boundary(mailbox: int, queue: int, n_chunks_left: int) -> int:
    """Return the first item of the last `n_chunks_left` chunks of a queue. Chunks halve in size."""
    queue_length = 1 << _load_atomic(mailbox, CHUNKS_PER_THREAD)
    position = (queue + 1) * queue_length - ((1 << n_chunks_left) & ~1)
    return (
        _load_atomic(mailbox, _ITEM_COUNT)
        * position
        // (_load_atomic(mailbox, THREAD_COUNT) * queue_length)
    )


@compile_inline
def _process_chunks(mailbox: int, thread: int) -> None:
    """Process the chunks of `thread`, whose rows are in its cache, and then those of the others."""
    n_queues = _load_atomic(mailbox, THREAD_COUNT)
    for shift in range(n_queues):
        queue = (thread + shift) % n_queues
        while _load_atomic(mailbox, _get_queue_index(queue)) > 0:
            n_unclaimed = _fetch_add(mailbox, _get_queue_index(queue), -1)
            if n_unclaimed > 0:
                _call_chunk_function(
                    _load_atomic(mailbox, _FUNCTION),
                    _load_atomic(mailbox, _ARGUMENTS),
                    _get_chunk_boundary(mailbox, queue, n_unclaimed),
                    _get_chunk_boundary(mailbox, queue, n_unclaimed - 1),
                )
                _fetch_add(mailbox, _COMPLETED_COUNT, 1)


@compile_kernel
def serve_calls(mailbox: int, thread: int) -> None:
    """Process the chunks of each call, until none has come for a while or the mailbox closes."""
    n_yields = 0
    while n_yields < _MAX_IDLE_YIELDS and not _load_atomic(mailbox, IS_CLOSED):
        if _load_atomic(mailbox, _get_queue_index(thread)) > 0:
            _process_chunks(mailbox, thread)
            n_yields = 0
        else:
            _yield_core()
            n_yields += 1


def _submit_call(mailbox: int, function: int, arguments: int, n_items: int) -> None:
    """Write a call to the mailbox, and return when all its chunks are complete."""
    _store_atomic(mailbox, _FUNCTION, function)
    _store_atomic(mailbox, _ARGUMENTS, arguments)
    _store_atomic(mailbox, _ITEM_COUNT, n_items)
    _store_atomic(mailbox, _COMPLETED_COUNT, 0)
    n_threads = _load_atomic(mailbox, THREAD_COUNT)
    chunks_per_thread = _load_atomic(mailbox, CHUNKS_PER_THREAD)
    for thread in range(n_threads):
        _store_atomic(mailbox, _get_queue_index(thread), chunks_per_thread)
    _process_chunks(mailbox, 0)
    n_polls = 0
    while _load_atomic(mailbox, _COMPLETED_COUNT) < n_threads * chunks_per_thread:
        n_polls += 1
        if n_polls > _MAX_POLLS_BEFORE_YIELD:
            _yield_core()


def _define_chunk_function(kernel: Any, arguments_type: Any) -> Any:
    """Return an LLVM function of (arguments, start, stop) that calls the LLVM function `kernel`."""
    function = ir.Function(kernel.module, _CHUNK_FUNCTION_TYPE, f"{kernel.name}.chunk")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    address, start, stop = function.args
    arguments = builder.load(builder.inttoptr(address, arguments_type.as_pointer()))
    # numba's first two parameters receive the return value and any exception.
    outputs = [builder.alloca(parameter.type.pointee) for parameter in kernel.args[:2]]
    other_arguments = cgutils.unpack_tuple(builder, arguments)
    builder.call(kernel, [*outputs, start, stop, *other_arguments], attrs=["noinline"])
    builder.ret_void()
    return function


@intrinsic
def share_items(_typing_context: Any, _start: Any, _stop: Any) -> IntrinsicDefinition:
    """Return the first item that is left to this call, for `range(share_items(start, stop), stop)`.

    That is `start`, unless it is the negated address of a mailbox. The team then calls the
    enclosing kernel on chunks of `range(stop)`, and the result is `stop`. The kernel must take
    `start` and `stop` first, return nothing, never raise, and have no effect for an empty range.
    """

    def emit_sharing(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        start, stop = arguments
        if is_cuda_target(context):
            return start
        kernel = builder.function
        is_shared = builder.icmp_signed("<", start, _INT64(0))
        with builder.if_then(is_shared):
            other_arguments = cgutils.make_anonymous_struct(builder, kernel.args[4:])
            stored_arguments = cgutils.alloca_once(builder, other_arguments.type)
            builder.store(other_arguments, stored_arguments)
            function = _define_chunk_function(kernel, other_arguments.type)
            addresses = [builder.ptrtoint(value, _INT64) for value in (function, stored_arguments)]
            signature = types.none(*[types.int64] * 4)
            context.compile_internal(
                builder, _submit_call, signature, [builder.neg(start), *addresses, stop]
            )
        return builder.select(is_shared, stop, start)

    return types.int64(types.int64, types.int64), emit_sharing


@intrinsic
def touch_rows(
    _typing_context: Any, table: Any, _start: Any, _stop: Any, _is_write: Any
) -> IntrinsicDefinition:
    """Move rows of a C-contiguous float32 table to this core's cache. A write overwrites them.

    Lines that another core has used arrive ten times faster in one sweep than on demand. CPUs
    drop most of such a burst of prefetch instructions, so these are real accesses.
    """

    def emit_sweep(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if is_cuda_target(context):
            return context.get_dummy_value()
        table_value, start, stop, is_write = arguments
        array = context.make_array(table)(context, builder, table_value)
        n_columns = builder.extract_value(array.shape, 1)
        first, last = (builder.mul(row, n_columns) for row in (start, stop))
        with cgutils.for_range_slice(builder, first, last, _INT64(_FLOATS_PER_LINE)) as (index, _):
            address = builder.gep(array.data, [index])
            # Atomic accesses are not optimized away, and these compile to plain moves.
            with builder.if_else(is_write) as (if_write, if_read):
                with if_write:
                    builder.store_atomic(ir.FloatType()(0), address, "monotonic", 4)
                with if_read:
                    builder.load_atomic(address, "monotonic", 4, typ=ir.FloatType())
        return context.get_dummy_value()

    return types.none(table, types.int64, types.int64, types.boolean), emit_sweep
