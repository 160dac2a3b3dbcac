"""Identifying and reading `.h5ad` files and Zarr stores."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata as ad
import zarr

from .._io.messages import format_list


def is_h5ad_path(path: Path) -> bool:
    """Return whether `path` names an HDF5 file. Every other supported path is a Zarr group."""
    return path.suffix == ".h5ad"


def check_store_path(path: Path) -> None:
    """Raise ValueError unless `path` is an `.h5ad` file, a Zarr store, or a group within one."""
    if path.name in ("", ".."):  # The output is renamed into place, so it needs a name.
        raise ValueError(f"{path} must end in the name of the file or store.")
    if is_h5ad_path(path) or path.suffix == ".zarr":
        return
    if path.is_file() or (_open_zarr_group(path) is None and _open_zarr_group(path.parent) is None):
        raise ValueError(f"{path} must end in .h5ad or .zarr, or be a group within a Zarr store.")


def _open_zarr_group(path: Path) -> zarr.Group | None:
    try:
        return zarr.open_group(path, mode="r")
    except (ValueError, OSError):
        return None


def is_anndata_store(path: Path) -> bool:
    """Return whether the Zarr group at `path` is a single AnnData object."""
    group = _open_zarr_group(path)
    return group is not None and group.attrs.get("encoding-type") == "anndata"


@contextmanager
def translate_lock_error(path: Path) -> Iterator[None]:
    """Re-raise HDF5's error for a file that another process has locked, with its cause."""
    try:
        yield
    except BlockingIOError as error:
        raise OSError(
            f"{path} is in use by another program, which has it open for writing. Close it there, "
            "or use a copy."
        ) from error


def read_adata(path: Path) -> ad.AnnData:
    """Read a file or store into memory."""
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    _check_not_container(path)
    with translate_lock_error(path):
        try:
            return ad.read_h5ad(path) if is_h5ad_path(path) else ad.read_zarr(path)
        except BlockingIOError:
            raise
        except PermissionError as error:
            raise OSError(f"{path} could not be read: Permission denied") from error
        except MemoryError as error:
            raise MemoryError(f"{path} does not fit in memory. {error}") from error
        except Exception as error:  # the readers raise many exception types for an invalid file
            raise ValueError(f"{path} is corrupt, or is not an AnnData file: {error}") from error


def _check_not_container(path: Path) -> None:
    """Raise ValueError if `path` is a store of several objects, as SpatialData and MuData write."""
    if not path.is_dir() or is_anndata_store(path):
        return
    members = [str(member) for member in sorted(path.glob("*/*/")) if is_anndata_store(member)]
    if members:
        raise ValueError(
            f"{path} is not an AnnData store. Pass one that it contains: {format_list(members)}."
        )


def reconsolidate_parent_groups(path: Path) -> None:
    """Update the consolidated metadata of the groups above `path`, which would hide the results."""
    for parent_path in (path.parent.resolve() / path.name).parents:
        group = _open_zarr_group(parent_path)
        if group is None:
            return
        if group.metadata.consolidated_metadata is not None:
            # Zarr warns about the format, and about members such as SpatialData's Parquet files.
            with warnings.catch_warnings(action="ignore"):
                zarr.consolidate_metadata(parent_path)
