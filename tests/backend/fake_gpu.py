"""A fake CuPy and single-lane SIMD intrinsics, which run the CUDA backend without a GPU."""

import sys
import threading
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np
import scanpy  # noqa: F401 - imported first, so that it does not detect the fake CuPy
from numba.core.dispatcher import Dispatcher

from scdensmap._kernels import simd, team
from scdensmap._kernels.jit import get_threads_per_item


def unwrap_arrays(value):
    """Replace each `FakeDeviceArray` in `value` by its numpy array, and reject host arrays."""
    if isinstance(value, tuple | list):
        items = [unwrap_arrays(item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was passed to a GPU operation. Copy it with `to_device`.")
    return value.array if isinstance(value, FakeDeviceArray) else value


def _call_on_device(function, *args, **kwargs):
    """Call a numpy `function` with unwrapped arguments, and wrap an array or scalar result."""
    unwrapped_kwargs = {name: unwrap_arrays(value) for name, value in kwargs.items()}
    result = function(*unwrap_arrays(args), **unwrapped_kwargs)
    return FakeDeviceArray(result) if isinstance(result, np.ndarray | np.generic) else result


class FakeDeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Like a CuPy array, it rejects numpy operands and implicit conversion to a numpy array."""

    __module__ = "cupy"

    def __init__(self, array):
        self.array = np.asarray(array)

    def __array__(self, *_, **__):
        raise TypeError("A device array was converted implicitly. Copy it with `to_host`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert method == "__call__"
        return _call_on_device(ufunc, *args, **kwargs)

    def __array_function__(self, function, _types, args, kwargs):
        return _call_on_device(function, *args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.array, name)
        if callable(attribute):
            return partial(_call_on_device, attribute)
        return _call_on_device(lambda: attribute)

    def get(self):
        return self.array.copy()

    def set(self, array):
        np.copyto(self.array, array, casting="no")


def _make_delegating_method(name):
    return lambda self, *args: _call_on_device(getattr(self.array, name), *args)


for _name in "__getitem__", "__setitem__", "__len__", "__int__", "__float__", "__bool__":
    setattr(FakeDeviceArray, _name, _make_delegating_method(_name))


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _allocate_uninitialized(shape, dtype=float):
    """Fake `cupy.empty`. The fill values make a read of uninitialized memory fail a test."""
    fill_value = np.nan if np.dtype(dtype).kind == "f" else 2**30
    return FakeDeviceArray(np.full(shape, fill_value).astype(dtype))


def _build_fake_cupy():
    cupy = ModuleType("cupy")
    for name in "zeros", "ones", "full", "arange":
        setattr(cupy, name, partial(_call_on_device, getattr(np, name)))
    cupy.ndarray = FakeDeviceArray
    cupy.empty = _allocate_uninitialized
    cupy.asnumpy = FakeDeviceArray.get
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=lambda: None)
    cupy.cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(synchronize=lambda: None),
        Stream=SimpleNamespace(null=nullcontext()),
        runtime=SimpleNamespace(CUDARuntimeError=CUDARuntimeError),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    )
    return cupy


def install_fake_cupy(monkeypatch):
    """Register the fake CuPy, and return a copy of `scdensmap._backend.cuda` that uses it."""
    monkeypatch.setitem(sys.modules, "cupy", _build_fake_cupy())
    monkeypatch.setattr("scdensmap._io.backends.find_spec", lambda _: True)
    # Only a copy of the module is bound to the fake, so that tests on a real GPU are unaffected.
    spec = find_spec("scdensmap._backend.cuda")
    cuda_module = module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, cuda_module)
    spec.loader.exec_module(cuda_module)
    return cuda_module


# numba's CUDA simulator runs each GPU thread as Python code. The functions below implement the SIMD
# intrinsics for the single lane of such a thread, with bounds checks.


class _LaneValue(np.ndarray):
    """An array whose `+=` returns a new array, as it does for SIMD vectors in compiled code."""

    __iadd__ = np.ndarray.__add__


def _get_lane():
    return threading.current_thread().threadIdx.x % simd.LANE_COUNT


def _get_row_view(table, row, n_columns):
    assert table.dtype == np.float32
    assert table.flags.c_contiguous
    start = int(row) * n_columns
    assert 0 <= start <= table.size - n_columns
    return table.reshape(-1)[start : start + n_columns]


def _read_row(table, row, pattern):
    field_stops = np.cumsum([np.size(field) for field in pattern])
    values = _get_row_view(table, row, field_stops[-1]).copy()
    return tuple(np.split(values, field_stops[:-1]))


def _write_row(table, row, fields):
    values = np.concatenate(fields)
    _get_row_view(table, row, len(values))[:] = values


def _gather_row(table, rows, start, pattern):
    return _read_row(table, rows[start + _get_lane()], pattern)


def _scatter_row(table, rows, start, fields):
    _write_row(table, rows[start + _get_lane()], fields)


# Keyed by the intrinsic itself, so that renaming one fails at import.
_SINGLE_LANE_INTRINSICS = {
    simd.broadcast_row: _read_row,
    simd.load_fields: lambda table, row, pattern: _read_row(table, row + _get_lane(), pattern),
    simd.store_fields: lambda table, row, fields: _write_row(table, row + _get_lane(), fields),
    simd.gather_fields: _gather_row,
    simd.scatter_fields: _scatter_row,
    simd.make_zeros: lambda pattern: np.zeros(np.size(pattern), np.float32).view(_LaneValue),
    simd.compute_dot_product: lambda a, b: (a * b).sum(keepdims=True),
    simd.less_than: lambda a, b: np.less(a, b).astype(np.float32),
    simd.mask_less_than: lambda a, b: (a < b).any(),
    simd.bitcast_to_integer: lambda a: a.astype(np.float32).view(np.int32).astype(np.float32),
    simd.bitcast_to_float: lambda a: a.astype(np.int32).view(np.float32),
    simd.mask_other_threads: lambda: 2**simd.LANE_COUNT - 1,
    simd.reduce_minimum: lambda a: a,
    simd.count_trailing_zeros: lambda mask: (int(mask) & -int(mask)).bit_length() - 1,
    team.share_items: lambda start, _stop: start,
    team.touch_rows: lambda *_: None,
    simd.prefetch_element: lambda *_: None,
    simd.minimum: np.minimum,
    simd.maximum: np.maximum,
    simd.sqrt: np.sqrt,
    simd.floor: np.floor,
}


@cache
def to_python_function(kernel):
    """Return `kernel` and its callees as Python functions that use the single-lane intrinsics."""
    source_function = kernel.py_func
    namespace = dict(source_function.__globals__)
    for name in set(source_function.__code__.co_names) & set(namespace):
        if isinstance(namespace[name], Dispatcher):
            namespace[name] = to_python_function(namespace[name])
        elif callable(namespace[name]):
            namespace[name] = _SINGLE_LANE_INTRINSICS.get(namespace[name], namespace[name])
    function = FunctionType(source_function.__code__, namespace)
    function.threads_per_item = get_threads_per_item(kernel)
    return function


def install_simulator_backend(monkeypatch):
    """Make `device="cuda"` launch kernels on numba's simulator. Needs NUMBA_ENABLE_CUDASIM=1."""
    cuda_module = install_fake_cupy(monkeypatch)
    run_kernel = cuda_module.CudaBackend.run_kernel

    def run_python_kernel(backend, kernel, n_items, *arguments, cost=1):
        run_kernel(backend, to_python_function(kernel), n_items, *unwrap_arrays(arguments))

    monkeypatch.setattr(cuda_module.CudaBackend, "run_kernel", run_python_kernel)
    # The simulator starts an OS thread for each GPU thread, so the grid must be small.
    monkeypatch.setattr(cuda_module, "_MIN_GRID_SIZE", 1)
    monkeypatch.setattr(cuda_module, "_THREAD_BLOCK_SIZE", 32)
