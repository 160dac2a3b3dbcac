"""Atomic replacement of a file or a directory, and recovery after a killed process."""

from __future__ import annotations

import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

_TEMPORARY_SUFFIX = ".scdensmap"
_REPLACEMENT_STEM = "new"
_BACKUP_NAME = "replaced"
_LOCK_NAME = "lock"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError with a message that names `path` instead of a temporary path."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(f"{path} could not be written, and is unchanged: {cause}") from error


@contextmanager
def replace_atomically(path: Path, input_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` unless the block raises an exception."""
    with create_temporary_directory(path) as temporary_directory:
        temporary_path = temporary_directory / f"{_REPLACEMENT_STEM}{path.suffix}"
        yield temporary_path
        with translate_write_errors(path):
            _set_permissions(temporary_path, path, input_path)
            # A rename cannot overwrite its destination if either path is a directory.
            if os.path.lexists(path) and (temporary_path.is_dir() or path.is_dir()):
                path.rename(temporary_directory / _BACKUP_NAME)
            try:
                temporary_path.replace(path)
            except BaseException:
                _restore_backup(temporary_directory, path)
                raise


@contextmanager
def create_temporary_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden directory beside `path`, which is locked for as long as it is in use."""
    with (
        TemporaryDirectory(_TEMPORARY_SUFFIX, f".{path.name}.", path.parent) as directory,
        open(Path(directory, _LOCK_NAME), "wb") as lock_file,
    ):
        _try_lock(lock_file)
        yield Path(directory)


def _try_lock(file: BinaryIO) -> bool:
    """Return whether an exclusive lock was acquired. The system releases it if the process dies."""
    # Windows and some network file systems have no `flock`, so nothing is removed there.
    with suppress(ImportError, OSError):
        import fcntl  # noqa: PLC0415

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def remove_abandoned_directories(path: Path) -> None:
    """Remove the temporary directories of `path` that no running process has locked."""
    # The random part has 8 characters, so the directories of `{path.name}.other` do not match.
    pattern = f".{glob.escape(path.name)}.{'?' * 8}{_TEMPORARY_SUFFIX}"
    for directory in path.parent.glob(pattern):
        with suppress(OSError):  # It can belong to another user, or to a run that just finished.
            with open(directory / _LOCK_NAME, "ab") as lock_file:
                is_abandoned = _try_lock(lock_file)
            if is_abandoned:
                _restore_backup(directory, path)
                shutil.rmtree(directory)


def _restore_backup(temporary_directory: Path, path: Path) -> None:
    """Move the previous `path` back, if it was moved aside and then not replaced."""
    backup_path = temporary_directory / _BACKUP_NAME
    # After the replacement, the backup may be partly deleted, and `path` removed on purpose.
    is_pending = (temporary_directory / f"{_REPLACEMENT_STEM}{path.suffix}").exists()
    if is_pending and os.path.lexists(backup_path) and not os.path.lexists(path):
        backup_path.rename(path)


def _set_permissions(temporary_path: Path, path: Path, input_path: Path | None) -> None:
    """Copy the permissions of `path` if it exists, or else restrict them to the input's readers."""
    if path.exists() and path.is_dir() == temporary_path.is_dir():
        # `os.chown` fails if the user is not in the file's group, and is missing on Windows.
        with suppress(PermissionError, AttributeError):
            os.chown(temporary_path, -1, path.stat().st_gid)
        shutil.copymode(path, temporary_path)
    elif input_path is not None:
        input_mode = input_path.stat().st_mode
        mode = stat.S_IMODE(temporary_path.stat().st_mode)
        if not input_mode & stat.S_IRGRP:
            mode &= ~stat.S_IRWXG
        if not input_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
        temporary_path.chmod(mode)
