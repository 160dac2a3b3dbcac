"""Validating and writing the output paths of the command."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

from .._io.atomic import (
    create_temporary_directory,
    remove_abandoned_directories,
    replace_atomically,
    translate_write_errors,
)
from .interrupts import InterruptHandler
from .stores import is_anndata_store

type Writer = Callable[[Path], object]
"""A function that writes one output to the given temporary path."""


def check_paths_not_nested(paths: list[Path]) -> None:
    """Raise ValueError if one path is inside another. Paths may be equal."""
    for inner_path, outer_path in permutations(paths, 2):
        # A symbolic link can point into a store, or be located inside one.
        link_target = inner_path.resolve()
        link_location = inner_path.parent.resolve() / inner_path.name
        if outer_path.resolve() in (*link_target.parents, *link_location.parents):
            raise ValueError(
                f"{inner_path} is inside {outer_path}, so writing one would corrupt the other. "
                "Choose another output path."
            )


def prepare_output_path(path: Path, *, force: bool) -> None:
    """Clean up after killed runs, and raise an error if `path` must not or cannot be written."""
    if not path.parent.is_dir():
        raise ValueError(f"The directory {path.parent} does not exist.")
    remove_abandoned_directories(path)
    if os.path.lexists(path) and not force:
        raise ValueError(f"{path} exists. Pass --force to replace it.")
    if path.is_dir() and not is_anndata_store(path):
        raise ValueError(f"{path} is a directory, and not an AnnData store. Choose another name.")
    with translate_write_errors(path), create_temporary_directory(path):
        pass


def write_outputs(
    writers: Mapping[Path, Writer], input_path: Path | None, interrupt_handler: InterruptHandler
) -> None:
    """Call the `writers` in order, and replace their paths only after all have succeeded."""
    with ExitStack() as replacements:
        temporary_paths = {}
        for path in reversed(list(writers)):  # The stack exits in reverse order.
            with translate_write_errors(path):
                temporary_paths[path] = replacements.enter_context(
                    replace_atomically(path, input_path)
                )
        for path, write in writers.items():
            with translate_write_errors(path):
                write(temporary_paths[path])
        interrupt_handler.begin_commit()
