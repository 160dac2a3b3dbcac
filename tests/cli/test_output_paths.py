"""The atomic replacement of the output, under errors and signals."""

import os
import shutil
import signal
import time
import warnings
from contextlib import suppress
from pathlib import Path

import anndata as ad
import psutil
import pytest
import zarr

from scdensmap._cli import writer
from scdensmap._cli.output_paths import prepare_output_path
from scdensmap._io.atomic import replace_atomically
from tests.cli.helpers import read_adata, requires_linux, run_command, write_adata
from tests.helpers import (
    make_mixture_adata,
)


@pytest.mark.parametrize("output_format", ["h5ad", "zarr"])
def test_overwrite_requires_force_and_is_atomic(input_path, output_format, monkeypatch):
    output_path = input_path.with_name(f"out.{output_format}")
    assert run_command("embed", input_path, "-o", output_path) == 0
    overwrite_arguments = ["embed", input_path, "-o", output_path, "--method", "densne"]
    assert run_command(*overwrite_arguments) == 1

    def fail_during_write(_adata, _changed_elements, _input_path, temporary_path):
        temporary_path.write_text("partial")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_adata", fail_during_write)
        assert run_command(*overwrite_arguments, "--force") == 1
    assert "X_densmap" in read_adata(output_path).obsm
    assert run_command(*overwrite_arguments, "--force") == 0
    assert set(read_adata(output_path).obsm) == {"X_pca", "X_densne"}
    assert len(list(input_path.parent.iterdir())) == 2


def test_force_preserves_non_anndata_directory(input_path):
    directory = input_path.with_name("documents.zarr")
    directory.mkdir()
    (directory / "thesis.tex").touch()
    assert run_command("embed", input_path, "-o", directory, "--force") == 1
    assert (directory / "thesis.tex").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "s.zarr/tables/t.zarr -o s.zarr",
        "in.h5ad -o s.zarr",
        "in.h5ad -o s.zarr/tables/t.zarr --plot s.zarr/tables/t.zarr/plot.png",
        "s.zarr/tables/t.zarr -o s.zarr/tables/t.zarr/uns/a.h5ad",
    ],
)
def test_force_rejects_nested_paths_and_parent_stores(input_path, arguments, monkeypatch):
    monkeypatch.chdir(input_path.parent)
    zarr.open_group("s.zarr", mode="w").create_group("images")
    make_mixture_adata().write_zarr("s.zarr/tables/t.zarr")
    original_paths = sorted(input_path.parent.rglob("*"))
    assert run_command("embed", *arguments.split(), "--force") == 1
    assert sorted(input_path.parent.rglob("*")) == original_paths


@requires_linux
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_write_preserves_output(input_path, signal_number, monkeypatch, capsys):
    def interrupt_parent_process(_adata, _changed_elements, _input_path, temporary_path):
        temporary_path.write_text("partial")
        os.kill(os.getppid(), signal_number)
        time.sleep(60)

    monkeypatch.setattr(writer, "_write_store", interrupt_parent_process)
    original_bytes = input_path.read_bytes()
    assert run_command("embed", input_path, "-o", input_path, "--force") == 128 + signal_number
    (error_line,) = capsys.readouterr().err.splitlines()
    assert signal_number.name in error_line
    assert input_path.read_bytes() == original_bytes
    assert list(input_path.parent.iterdir()) == [input_path]


@requires_linux
@pytest.mark.parametrize("spare_bytes", [-20_000, 100, 9000])
@pytest.mark.parametrize("input_format", ["h5ad", "zarr"])
def test_full_disk_reports_error_and_preserves_output(
    tmp_path, output_path, input_format, spare_bytes, capfd, monkeypatch
):
    import resource

    input_path = tmp_path / f"in.{input_format}"
    write_adata(make_mixture_adata(), input_path)
    write_adata(make_mixture_adata(), output_path)
    original_bytes = output_path.read_bytes()
    write_store = writer._write_store

    def write_with_size_limit(*arguments):
        size_limit = len(original_bytes) + spare_bytes
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        write_store(*arguments)

    monkeypatch.setattr(writer, "_write_store", write_with_size_limit)
    assert run_command("embed", input_path, "-o", output_path, "--force") == 1
    (error_line,) = capfd.readouterr().err.splitlines()
    assert f"{output_path} could not be written, and is unchanged: File too large" in error_line
    assert output_path.read_bytes() == original_bytes
    assert len(list(tmp_path.iterdir())) == 2


def test_unwritable_directory_fails_before_reading_input(
    tmp_path, output_path, capsys, monkeypatch
):
    def raise_permission_error(path, *_):
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(os, "mkdir", raise_permission_error)
    assert run_command("embed", tmp_path / "missing.h5ad", "-o", output_path) == 1
    assert capsys.readouterr().err.endswith(
        f" {output_path} could not be written, and is unchanged: Permission denied\n"
    )


def run_in_forked_process(function, *arguments):
    """Return the exit code of `function`, without waiting for the processes that it starts."""
    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        process_id = os.fork()
    if process_id == 0:
        try:
            function(*arguments)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def wait_for_exit(process_id, timeout=20):
    """Wait for an orphan process, which stays a zombie if the container's init does not reap it."""
    deadline = time.monotonic() + timeout
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            assert time.monotonic() < deadline, f"process {process_id} is still running"
            time.sleep(0.01)


@requires_linux
def test_sigkill_leaves_no_writer_and_rerun_removes_temporary_files(input_path, monkeypatch):
    def kill_parent_process(_adata, _changed_elements, _input_path, temporary_path):
        temporary_path.write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    def write_output():
        with replace_atomically(input_path) as temporary_path:
            writer.write_adata(ad.AnnData(), [], input_path, temporary_path)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_store", kill_parent_process)
        assert run_in_forked_process(write_output) == -signal.SIGKILL
    (partial_path,) = input_path.parent.glob(".*/*.h5ad")
    wait_for_exit(int(partial_path.read_text()))
    assert run_command("embed", input_path, "-o", input_path, "--force") == 0
    assert list(input_path.parent.iterdir()) == [input_path]


@requires_linux
def test_rerun_restores_store_after_sigkill_between_renames(tmp_path):
    path = tmp_path / "cells [1].zarr"
    make_mixture_adata().write_zarr(path)

    def replace_store():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with replace_atomically(path) as temporary_path:
            temporary_path.mkdir()

    assert run_in_forked_process(replace_store) == -signal.SIGKILL
    assert not path.exists()
    assert run_command("embed", path, "-o", path, "--force") == 0
    assert set(read_adata(path).obsm) == {"X_pca", "X_densmap"}
    assert list(tmp_path.iterdir()) == [path]


@requires_linux
def test_rerun_discards_backup_after_sigkill_during_cleanup(tmp_path):
    path = tmp_path / "out.zarr"
    path.mkdir()

    def delete_lock_and_exit(directory, **_):
        Path(directory, "lock").unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    def replace_store():
        shutil.rmtree = delete_lock_and_exit
        with replace_atomically(path) as temporary_path:
            temporary_path.mkdir()

    assert run_in_forked_process(replace_store) == -signal.SIGKILL
    path.rmdir()  # as Snakemake does before it reruns a job
    prepare_output_path(path, force=False)
    assert not list(tmp_path.iterdir())


def test_cleanup_preserves_temporary_files_of_running_command(output_path):
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_text("result")
        prepare_output_path(output_path, force=True)
    assert output_path.read_text() == "result"
