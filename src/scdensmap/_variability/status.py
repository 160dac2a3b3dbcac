"""Typed status values: why a unit was excluded, and the notes of a result row.

`_io.variability.notes` converts them to text.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from .design import ArmName


class ExclusionReason(Enum):
    """Why a unit has no measurement. The required number of cells is `min_cells`."""

    TOO_FEW_CELLS = auto()
    TOO_FEW_CELLS_WITH_COUNTS = auto()
    TOO_FEW_DISTINCT_CELLS = auto()
    TOO_FEW_GENES = auto()
    TOO_FEW_CELLS_PER_BATCH = auto()
    READ_COUNTS = auto()
    """Too few cells remain without those that hold reads."""
    RESCALED_COUNTS = auto()


class Confounder(Enum):
    """A technical difference between arms, in the order of balancing. The values are stored."""

    MISLABELED_CELLS = "mislabeled cells"
    DAMAGED_CELLS = "damaged cells"
    AMBIENT_RNA = "ambient RNA"
    UNRESOLVED_AXES = "resolution"
    """Sub-states that only one arm has enough cells or depth to show. Only for the local radius."""
    TECHNICAL_NOISE = "technical noise"
    """The unknown source of the technical noise. It has a step for each extreme."""


@dataclass(frozen=True)
class EmptyArm:
    """`arm` has no cells."""

    arm: ArmName


@dataclass(frozen=True)
class ExcludedArm:
    """No unit of `arm` could be measured."""

    arm: ArmName
    reason: ExclusionReason


@dataclass(frozen=True)
class TooFewSamples:
    """`arm` has fewer than 2 measured samples."""

    arm: ArmName


@dataclass(frozen=True)
class TooFewGenes:
    """`arm` shares too few expressed genes with the other arms for a dispersion or local radius."""

    arm: ArmName
    is_local_radius: bool


@dataclass(frozen=True)
class NoSpreadAboveNoise:
    """The biological variance of `arm` is not significantly greater than 0."""

    arm: ArmName


@dataclass(frozen=True)
class ConstantTrend:
    """All measured units of `arm` have the same trend value."""

    arm: ArmName


@dataclass(frozen=True)
class ExcludedSamples:
    """Units of these `samples` of `arm` could not be measured."""

    arm: ArmName
    reason: ExclusionReason
    samples: list[str]


@dataclass(frozen=True)
class CellsWithoutCounts:
    """`n_cells` cells of `arm` were excluded because they have no UMI counts or no depth."""

    arm: ArmName
    n_cells: int


@dataclass(frozen=True)
class CellsWithoutDepth:
    """`n_cells` measured cells of `arm` have an unknown depth."""

    arm: ArmName
    n_cells: int


@dataclass(frozen=True)
class EmptyRest:
    """None of the arms that form the rest can be compared."""


@dataclass(frozen=True)
class IncompleteRest:
    """The rest omits `excluded_arms`, which cannot be compared."""

    excluded_arms: list[ArmName]


@dataclass(frozen=True)
class UnknownDepth:
    """Equal depth is required, but the depth of an entire unit is unknown."""


@dataclass(frozen=True)
class UnequalDepth:
    """Equal depth is required, but the depth differs by the factor `fold_change`."""

    fold_change: float


@dataclass(frozen=True)
class UndefinedStandardError:
    """The samples leave no degrees of freedom for the standard error of the contrast."""


@dataclass(frozen=True)
class ConfoundedCovariate:
    """The effect of the covariate `name` cannot be separated from the tested effect."""

    name: str
    has_preceding_covariates: bool
    """Whether other covariates were already in the model, and may be part of the collinearity."""


@dataclass(frozen=True)
class ConfoundedCurve:
    """A trend has a slope but no curve, because depth or a covariate could explain its shape."""


@dataclass(frozen=True)
class RareStateFound:
    """A `fraction` of the cells of `arm` share strong `markers`."""

    arm: ArmName
    fraction: float
    markers: list[str]


type Note = (
    EmptyArm
    | ExcludedArm
    | TooFewSamples
    | TooFewGenes
    | NoSpreadAboveNoise
    | ConstantTrend
    | ExcludedSamples
    | CellsWithoutCounts
    | CellsWithoutDepth
    | EmptyRest
    | IncompleteRest
    | UnknownDepth
    | UnequalDepth
    | UndefinedStandardError
    | ConfoundedCovariate
    | ConfoundedCurve
    | RareStateFound
)


class ConfoundingError(Exception):
    """A model cannot be fitted, because `covariate` is collinear with its predictors."""

    def __init__(self, covariate: ConfoundedCovariate) -> None:
        super().__init__(covariate)
        self.covariate = covariate
