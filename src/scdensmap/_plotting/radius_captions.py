"""Caption sentences that say what an embedding's radii measure, and what they do not."""

from __future__ import annotations

from .._io.messages import format_option
from .._io.results.radii import RadiusRecord

PROJECTED_VARIABILITY_CAPTION = (
    "Each cell has the value of its neighbors in the reference, not the query's own variability."
)


def format_depth_caption(record: RadiusRecord, lead: str) -> str:
    """Return how much of the graph's radius depth explains, or "" if depth is unknown.

    `lead` is the subject and verb of the first sentence, which ends in "technical noise".
    """
    if record.depth_correlation is None:
        return ""
    if record.is_projected:
        scope = " in the reference"
    else:
        scope = " in the whole embedding" if record.is_subset else ""
    correlation = f"{record.depth_correlation:z.2f}".replace("-", "\N{MINUS SIGN}")
    caption = (
        f"{lead} technical noise. Sequencing depth explains about "
        f"{record.depth_correlation**2:.0%} of the radius{scope} (rank correlation {correlation})."
    )
    if record.is_biological:
        return caption
    option = format_option("radius", "biological").strip("`")
    return f"{caption} For biological variability, embed with {option}."
