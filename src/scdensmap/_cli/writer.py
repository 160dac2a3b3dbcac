"""Writing the output with anndata, in a child process."""

from __future__ import annotations

import multiprocessing
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import anndata as ad
import h5py
import zarr

from .processes import start_child_process
from .stores import is_h5ad_path, translate_lock_error


def write_adata(
    adata: ad.AnnData, changed_elements: list[Any], input_path: Path, output_path: Path
) -> None:
    """Write `adata` in a child process, because h5py crashes its process if the disk is full."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = adata, changed_elements, input_path, output_path, sender
    with start_child_process(_run_writer_process, *arguments):
        sender.close()
        try:
            write_error = receiver.recv()
        except EOFError:
            write_error = OSError("the writer process was killed, possibly for lack of memory")
    if write_error:
        raise write_error


def _run_writer_process(
    adata: ad.AnnData,
    changed_elements: list[Any],
    input_path: Path,
    output_path: Path,
    sender: Connection,
) -> NoReturn:
    """Write the store, send None or an OSError to the parent process, and exit."""

    def exit_process(error: BaseException | None) -> NoReturn:
        sender.send(None if error is None else _convert_to_os_error(error))
        os._exit(0)

    # h5py reports an error on closing a dataset through these hooks, and does not raise it.
    sys.unraisablehook = lambda unraisable: exit_process(unraisable.exc_value)
    sys.excepthook = lambda _, error, __: exit_process(error)
    try:
        _write_store(adata, changed_elements, input_path, output_path)
    except Exception as error:  # noqa: BLE001 - raised in the parent process
        exit_process(error)
    exit_process(None)


def _convert_to_os_error(error: BaseException) -> OSError:
    """Return a picklable OSError with the errno of `error`, or else with its message."""
    errno_match = re.search(r"errno = (\d+)", str(error))  # HDF5 gives it only in a long message
    error_number = int(errno_match[1]) if errno_match else getattr(error, "errno", None)
    return OSError(error_number, "") if error_number else OSError(str(error))


def _write_store(
    adata: ad.AnnData, changed_elements: list[Any], input_path: Path, output_path: Path
) -> None:
    """Write the output in the first way that anndata accepts, from least to most invasive.

    Adding `changed_elements` to a copy of the input keeps all else byte for byte, but anndata
    refuses it for legacy files. Old encodings are the most portable, but exclude keys like "a/b".
    """
    with ExitStack() as open_files:
        input_root: Any
        if is_h5ad_path(input_path):  # HDF5's lock keeps other writers out during the copy.
            with translate_lock_error(input_path):
                input_root = open_files.enter_context(h5py.File(input_path))
        else:
            input_root = zarr.open_group(input_path, mode="r")
        write = _create_write_function(adata, input_root, output_path)
        is_same_format = is_h5ad_path(input_path) == is_h5ad_path(output_path)
        selections = [changed_elements, None] if is_same_format else [None]
        for selection, compat in product(selections, ad.WriteCompat):
            shutil.rmtree(output_path, ignore_errors=True)
            if selection is not None:
                _copy_contents(input_path, output_path)
            try:
                return write(use=selection, compat=compat)
            except (OSError, RuntimeError, MemoryError):
                raise
            except Exception as error:  # noqa: BLE001 - one of anndata's types for this is private
                last_error = error
        raise last_error


def _create_write_function(adata: ad.AnnData, input_root: Any, output_path: Path) -> Any:
    """Return anndata's writer, set to the input's string encoding, compression and Zarr version."""
    elements = list(_walk_elements(input_root))
    ad.settings.allow_write_nullable_strings = any(
        element.attrs.get("encoding-type") == "nullable-string-array" for element in elements
    )
    options: dict[str, Any] = {"convert_strings_to_categoricals": False}
    if is_h5ad_path(output_path):
        filters = {element.compression for element in elements if isinstance(element, h5py.Dataset)}
        options["compression"] = min(filters & {"gzip", "lzf"}, default=None)
        return partial(adata.write_h5ad, output_path, **options)
    if isinstance(input_root, zarr.Group):
        zarr.config.set({"default_zarr_format": input_root.metadata.zarr_format})
        options["consolidate_metadata"] = input_root.metadata.consolidated_metadata is not None
    return partial(adata.write_zarr, output_path, **options)


def _walk_elements(element: Any) -> Iterator[Any]:
    """Yield an HDF5 or Zarr element, and then all of its descendants."""
    yield element
    if hasattr(element, "keys"):
        for key in element:
            yield from _walk_elements(element[key])


def _copy_contents(source: Path, destination: Path) -> None:
    """Copy a file or directory tree without its permissions, which can be read-only."""
    if source.is_dir():
        destination.mkdir()
        for child in source.iterdir():
            _copy_contents(child, destination / child.name)
    else:
        shutil.copyfile(source, destination)
