"""Running the command in the test process, and reading and writing its files."""

import sys

import anndata as ad
import pytest

from scdensmap._cli import main

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs fork, signals and file modes"
)


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_adata(path):
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path)


def write_adata(adata, path, **options):
    write = adata.write_h5ad if path.suffix == ".h5ad" else adata.write_zarr
    write(path, **options)
