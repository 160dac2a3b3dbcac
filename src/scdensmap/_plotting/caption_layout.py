"""Fitting a caption below a figure, or below axes that the user created."""

from __future__ import annotations

from functools import partial
from textwrap import wrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from . import common

# In points: the padding above and below a caption, and the height of a panel's title.
_CAPTION_PADDING = 4
_TITLE_HEIGHT = 22
# Hinting widens the text at a low resolution, so lines fill only this fraction of their width.
_LINE_FILL_FRACTION = 0.92
# A user's figure grows if a caption would take more than this fraction of a row's height.
_MAX_HEIGHT_FRACTION = 0.4
# `subplots_adjust` takes at most this fraction of the figure's height for the bottom margin.
_MAX_BOTTOM_MARGIN = 0.6
_MAX_LAYOUT_PASS_COUNT = 10
_CAPTION_LABEL = "_scdensmap_caption"
_CAPTION_STYLE: dict = {"size": "small", "color": common.GRAY, "parse_math": False}


def add_figure_caption(axes: list[Axes], caption: str, *, is_user_figure: bool) -> None:
    """Add `caption`, unless it is empty, below the figure or below the user's `axes`."""
    if caption and is_user_figure:
        _add_caption_below_axes(axes, caption)
    elif caption:
        figure = axes[0].get_figure(root=True)
        assert figure is not None
        text = figure.supxlabel(_wrap_caption(caption, figure.get_figwidth()), **_CAPTION_STYLE)
        _extend_figure_bottom(figure, _measure_caption_height(text))
        if not _has_layout_engine(figure):
            text.set_y(_CAPTION_PADDING / common.POINTS_PER_INCH / figure.get_figheight())


def _wrap_caption(caption: str, width: float) -> str:
    """Return `caption` in lines of at most `width` inches, as measured in its font."""
    font = FontProperties(size=_CAPTION_STYLE["size"])
    max_width = _LINE_FILL_FRACTION * width * common.POINTS_PER_INCH
    mean_character_width = common.measure_text(caption, font)[0] / len(caption)
    line_length = max(int(max_width / mean_character_width), 1)
    while True:
        wrapped = "\n".join(wrap(caption, line_length))
        excess_factor = common.measure_text(wrapped, font)[0] / max_width
        if excess_factor <= 1 or line_length == 1:
            return wrapped
        line_length = max(int(line_length / excess_factor), 1)


def _measure_caption_height(text: Text) -> float:
    """Return the height of `text` with its padding, in inches."""
    assert text.figure is not None
    padding = 2 * _CAPTION_PADDING / common.POINTS_PER_INCH
    return text.get_window_extent().height / text.figure.dpi + padding


def _has_layout_engine(figure: Figure) -> bool:
    """Return whether `figure` adjusts itself. `Figure.tight_layout` leaves an inactive engine."""
    return isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine | TightLayoutEngine)


def _extend_figure_bottom(figure: Figure, height: float) -> None:
    """Add `height` inches below the axes of `figure`, which keep their sizes."""
    scale = figure.get_figheight() / (figure.get_figheight() + height)
    figure.set_figheight(figure.get_figheight() + height)
    if _has_layout_engine(figure):
        return
    boxes = [ax.get_position(original=True).frozen() for ax in figure.axes]
    # The parameters position later subplots, but not the axes that the user positioned.
    params = figure.subplotpars
    params.update(bottom=1 - scale * (1 - params.bottom), top=1 - scale * (1 - params.top))
    for ax, box in zip(figure.axes, boxes, strict=True):
        is_in_layout = ax.get_in_layout()
        ax.set_position((box.x0, 1 - scale * (1 - box.y0), box.width, scale * box.height))
        ax.set_in_layout(is_in_layout)


def _add_caption_below_axes(axes: list[Axes], caption: str) -> None:
    """Add `caption` below the first two panels of the bottom row, wrapped to their width.

    A figure gets each caption once, even if several calls draw the same embedding in it.
    """
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    previous_captions = _find_captions(axes[0])
    if any(
        _remove_whitespace(previous.get_text()) == _remove_whitespace(caption)
        for previous in previous_captions
    ):
        return
    if engine := figure.get_layout_engine():  # Long tick labels narrow the panels.
        engine.execute(figure)
    boxes = [panel.get_position(original=True) for panel in axes]
    bottom = min(box.y0 for box in boxes)
    bottom_row = sorted(
        (panel for panel, box in zip(axes, boxes, strict=True) if box.y0 < bottom + 0.01),
        key=lambda panel: panel.get_position().x0,
    )[:2]
    width = sum(panel.get_position().width * panel.figure.bbox.width for panel in bottom_row)
    offset = _measure_x_axis_height(bottom_row[0]) + _CAPTION_PADDING
    annotation = bottom_row[0].annotate(
        _wrap_caption(caption, width / figure.dpi),
        xy=(0.5, 0),  # A square panel shrinks toward its center when the margin grows.
        xytext=(0, -offset),
        xycoords=partial(_get_union_box, bottom_row),
        textcoords="offset points",
        ha="center",
        va="top",
        label=_CAPTION_LABEL,
        **_CAPTION_STYLE,
    )
    spec = bottom_row[0].get_subplotspec()
    row_count = 1 if spec is None else spec.get_topmost_subplotspec().get_gridspec().nrows
    height = _measure_caption_height(annotation)
    row_deficit = height / _MAX_HEIGHT_FRACTION - figure.get_figheight() / row_count
    if row_deficit > 0:
        figure.set_figheight(figure.get_figheight() + row_count * min(row_deficit, height))
    if engine and _has_layout_engine(figure):
        # An engine underestimates the margins of a square panel, but converges when repeated.
        for _ in range(_MAX_LAYOUT_PASS_COUNT):
            engine.execute(figure)
            if annotation.get_window_extent().y0 > 0:
                break
        return
    # A larger bottom margin narrows the gaps between rows, so earlier captions are fitted again.
    captions = [annotation, *previous_captions]
    for fitted in captions:
        _reserve_caption_space(fitted)
    # Margins do not move the axes that the user positioned.
    lowest = min(fitted.get_window_extent().y0 for fitted in captions) / figure.dpi
    if lowest < 0:
        _extend_figure_bottom(figure, _CAPTION_PADDING / common.POINTS_PER_INCH - lowest)


def _get_union_box(axes: list[Axes], _renderer: object) -> Bbox:
    return Bbox.union([ax.bbox for ax in axes])


def _measure_x_axis_height(ax: Axes) -> float:
    """Return how many points the x label and the tick labels extend below `ax`."""
    ax.apply_aspect()
    box = ax.xaxis.get_tightbbox() if ax.axison else None
    height = 0 if box is None else max(ax.bbox.y0 - box.y0, 0)
    return height * common.POINTS_PER_INCH / ax.figure.dpi


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _find_captions(ax: Axes) -> list[Annotation]:
    """Return the captions that were added to any panel in the figure of `ax`."""
    return [
        text
        for panel in ax.figure.axes
        for text in panel.texts
        if isinstance(text, Annotation) and text.get_label() == _CAPTION_LABEL
    ]


def _reserve_caption_space(annotation: Annotation) -> None:
    """Enlarge the bottom margin or the row spacing to fit `annotation` below its panel.

    All subplots shrink equally, so their areas stay comparable. A layout engine does this itself.
    """
    ax = annotation.axes
    assert isinstance(ax, Axes)
    figure, spec = ax.figure, ax.get_subplotspec()
    if not isinstance(figure, Figure) or spec is None:
        return
    pixels_per_point = figure.dpi / common.POINTS_PER_INCH
    margins = (_CAPTION_PADDING - annotation.xyann[1]) * pixels_per_point
    required_height = (annotation.get_window_extent().height + margins) / figure.bbox.height
    params = figure.subplotpars
    spec = spec.get_topmost_subplotspec()
    if spec.is_last_row():
        bottom = min(required_height, _MAX_BOTTOM_MARGIN * params.top)
        figure.subplots_adjust(bottom=max(params.bottom, bottom))
        return
    # The gap also holds the title of the next row. `hspace` is relative to the row height.
    gap = required_height + _TITLE_HEIGHT * pixels_per_point / figure.bbox.height
    n_rows = spec.get_gridspec().nrows
    row_height = (params.top - params.bottom - (n_rows - 1) * gap) / n_rows
    if row_height > 0:
        figure.subplots_adjust(hspace=max(params.hspace, gap / row_height))
