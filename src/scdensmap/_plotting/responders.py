"""The parts of `pl.variability` that show responders and rare states."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from .._io.messages import format_list


def has_responders(rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows with a responder fraction. Earlier formats have none."""
    return rows.reindex(columns=["responder_fraction"]).notna().to_numpy()[:, 0]


def needs_responder_panel(
    rows: pd.DataFrame, ax: Axes | Sequence[Axes] | None, n_other_panels: int
) -> bool:
    """Return whether `rows` have responders, and `ax` leaves a panel for them."""
    has_panel = ax is None or np.array(ax, dtype=object).size > n_other_panels
    return has_panel and bool(has_responders(rows).any())


def draw_responders(ax: Axes, rows: pd.DataFrame) -> None:
    """Draw each row's responder fraction as a bar with its interval, from the bottom up."""
    ax.lines[0].remove()  # The line at a log ratio of 0 would double the spine.
    for y, (row, is_drawn) in enumerate(zip(rows.itertuples(), has_responders(rows), strict=True)):
        if not is_drawn:
            continue
        ax.barh(y, row.responder_fraction, 0.55, color=row.color, alpha=0.6)
        ax.plot([row.responder_ci_low, row.responder_ci_high], [y, y], color="black", lw=1.2)
        ax.annotate(
            f"{row.responder_fraction:.0%}",
            (row.responder_ci_high, y),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            size="small",
        )
    ax.set_xlim(0, 1.2)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xticks(np.linspace(0, 1, 5))
    ax.spines["bottom"].set_bounds(0, 1)
    ax.set_xlabel("Cells that express\nthe induced genes")
    ax.set_title("Responders")


def format_rare_state_sentences(rows: pd.DataFrame) -> list[str]:
    """Return the caption's sentence on the rows that have a rare state, if there are any."""
    columns = rows.reindex(columns=["rare_state_fraction", "rare_state_fraction_reference"])
    names = list(rows.loc[columns.notna().any(axis=1), "comparison"].unique())
    if not names:
        return []
    return [f"The ratio can miss a rare cell state for {format_list(names)}; the table names it."]
