"""Figures as data URIs."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from urllib.parse import quote

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The browser draws the text, so that it is sharp at any size and has glyphs for any language.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "scdensmap"}
_RASTER_DPI = 150
_PADDING_INCHES = 0.1
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@contextmanager
def use_report_style() -> Iterator[None]:
    """Draw off screen, and independently of the user's matplotlib settings."""
    with plt.style.context(["default", _STYLE]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "Observation names are not unique")
        yield


def create_axes(width: float, height: float) -> Axes:
    """Return axes of this size in inches. The figure grows around their labels when encoded."""
    return Figure((width, height)).add_axes((0, 0, 1, 1))


def encode_figure(ax: Axes) -> str:
    """Return the figure of `ax` as a data URI, and close it."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    buffer = StringIO()
    try:
        # `bbox_inches="tight"` would draw the figure twice.
        bounds = figure.get_tightbbox().padded(_PADDING_INCHES)
        figure.savefig(
            buffer, format="svg", dpi=_RASTER_DPI, bbox_inches=bounds, metadata={"Date": None}
        )
    finally:
        plt.close(figure)
    svg = _INVALID_XML_PATTERN.sub("\ufffd", buffer.getvalue())
    return "data:image/svg+xml," + quote(svg, safe=" /+=:;,()")
