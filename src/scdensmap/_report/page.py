"""Rendering the page within its size limit."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined

from .. import __version__
from .blocks import Section
from .contents import Contents
from .downloads import build_downloads

_MAX_PAGE_SIZE = 4_900_000
_MAX_TOTAL_IMAGE_SIZE = 3_000_000


def render_page(contents: Contents, title: str, n_cells: int) -> bytes:
    """Return the HTML. The tables to download get the space that the rest leaves."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html")
    _remove_excess_images(contents.sections)
    context = vars(contents) | {"title": title, "n_cells": n_cells, "version": __version__}
    free_size = _MAX_PAGE_SIZE - len(template.render(context, downloads=[]).encode())
    downloads = build_downloads(contents.tables, max(free_size, 0))
    return template.render(context, downloads=downloads).encode()


def _remove_excess_images(sections: list[Section]) -> None:
    """Keep the images that fit in `_MAX_TOTAL_IMAGE_SIZE`, from the top of the page."""
    free_size = _MAX_TOTAL_IMAGE_SIZE
    for section in sections:
        for image in list(section.images):
            if len(image.uri) <= free_size:
                free_size -= len(image.uri)
            else:
                section.images.remove(image)
                section.notes.append(f"Left out to keep the page small: {image.description}.")
