"""The text of the status values that `_variability` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import assert_never

from ..._variability import status
from ..._variability.design import ArmName
from ..._variability.estimators.counts.regression import MIN_GENES
from ..._variability.status import ExclusionReason, Note
from ..messages import format_list, format_option

# Notes are stored in the file, so they always use the Python spelling of an option.
_DEPTH_ADVICE = "Measure the counts instead, or pass equalise_depth=False to accept that."


def _format_arm(arm: ArmName) -> str:
    return f"{arm.group} ({arm.condition})" if arm.condition else arm.group


def _format_reason(reason: ExclusionReason, min_cells: int) -> str:
    """Return the phrase that completes "The unit has ..."."""
    match reason:
        case ExclusionReason.TOO_FEW_CELLS:
            return f"fewer than {min_cells} cells"
        case ExclusionReason.TOO_FEW_CELLS_WITH_COUNTS:
            return f"fewer than {min_cells} cells with counts"
        case ExclusionReason.TOO_FEW_DISTINCT_CELLS:
            return f"fewer than {min_cells} distinct cells"
        case ExclusionReason.TOO_FEW_GENES:
            return f"fewer than {MIN_GENES} genes with enough counts"
        case ExclusionReason.TOO_FEW_CELLS_PER_BATCH:
            return "too few cells that share a batch"
        case ExclusionReason.READ_COUNTS:
            return "read counts instead of UMIs"
        case ExclusionReason.RESCALED_COUNTS:
            return "rescaled counts, as from SCTransform, instead of UMIs"
        case _:
            assert_never(reason)


def _format_confounding(covariate: status.ConfoundedCovariate) -> str:
    qualifier = ", given the covariates before it" if covariate.has_preceding_covariates else ""
    return (
        f"The covariate {covariate.name!r} is wholly confounded with this comparison{qualifier}, "
        "so their effects cannot be separated."
    )


def _format_note(note: Note, min_cells: int) -> str:
    match note:
        case status.EmptyArm(arm):
            return f"{_format_arm(arm)} has no cells."
        case status.ExcludedArm(arm, reason):
            return f"{_format_arm(arm)} has {_format_reason(reason, min_cells)}."
        case status.TooFewSamples(arm):
            return (
                f"{_format_arm(arm)} has fewer than 2 samples that can be measured, so there is "
                "no test."
            )
        case status.TooFewGenes(arm, is_local_radius=True):
            return f"{_format_arm(arm)} has too few well-expressed genes for a local radius."
        case status.TooFewGenes(arm):
            return (
                f"{_format_arm(arm)} has fewer than {MIN_GENES} genes with enough counts for this "
                "comparison."
            )
        case status.NoSpreadAboveNoise(arm):
            return f"{_format_arm(arm)} has no variability that stands out from counting noise."
        case status.ConstantTrend(arm):
            return f"{_format_arm(arm)} has too few cells at different values to show a trend."
        case status.ExcludedSamples(arm, reason, samples):
            noun, verb = ("samples", "were") if len(samples) > 1 else ("sample", "was")
            return (
                f"In {_format_arm(arm)}, {noun} {format_list(samples)} had "
                f"{_format_reason(reason, min_cells)} and {verb} left out."
            )
        case status.CellsWithoutCounts(arm, n_cells):
            return (
                "Cells without counts or depth, or with read counts instead of UMIs, were left "
                f"out: {n_cells:,} in {_format_arm(arm)}."
            )
        case status.CellsWithoutDepth(arm, n_cells):
            return f"The depth is unknown for {n_cells:,} of the cells in {_format_arm(arm)}."
        case status.EmptyRest():
            return "None of the other groups can be compared."
        case status.IncompleteRest(excluded_arms):
            names = format_list([_format_arm(arm) for arm in excluded_arms])
            return f"The rest leaves out {names}, which cannot be compared."
        case status.UnknownDepth():
            return (
                "Depth is unknown for whole groups or samples, or was recorded after normalizing, "
                f"so it could explain any difference in this space. {_DEPTH_ADVICE}"
            )
        case status.UnequalDepth(fold_change):
            return (
                f"Depth differs {fold_change:.2f}-fold here, which changes the noise in this "
                f"space. {_DEPTH_ADVICE}"
            )
        case status.UndefinedStandardError():
            return "There are too few samples to estimate the error of this comparison."
        case status.ConfoundedCovariate():
            return _format_confounding(note)
        case status.ConfoundedCurve():
            return "There is no curve, because depth or a covariate could explain its shape."
        case status.RareStateFound(arm, fraction, markers):
            return (
                f"In {_format_arm(arm)}, {fraction:.1%} of the cells are in a rare state that the "
                f"ratio can miss, marked by {', '.join(markers)}."
            )
        case _:
            assert_never(note)


def format_notes(notes: Iterable[Note], min_cells: int) -> str:
    """Return the text of the `note` column for one row."""
    return " ".join(_format_note(note, min_cells) for note in notes)


@contextmanager
def translate_confounding_error() -> Iterator[None]:
    """Convert a `ConfoundingError` to a `ValueError` with a message for the user."""
    try:
        yield
    except status.ConfoundingError as error:
        raise ValueError(
            f"{_format_confounding(error.covariate)} If it is removed from "
            f"{format_option('covariates')}, the result is the combined effect of both."
        ) from None
