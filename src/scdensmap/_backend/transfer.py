"""Copying sparse matrices to a device."""

from __future__ import annotations

from scipy.sparse import csr_array

from .._arrays.sparse import get_csr_arrays
from .._kernels.sparse import CsrArrays
from .protocol import Backend


def copy_csr_to_device(backend: Backend, matrix: csr_array) -> CsrArrays:
    """Return the CSR arrays of `matrix` on the device of `backend`."""
    return CsrArrays(*map(backend.to_device, get_csr_arrays(matrix)))
