"""The rows that compare the arms of a family by one measure, in every gene set."""

from __future__ import annotations

from functools import partial
from itertools import batched

import numpy as np

from ..design import Family
from ..estimators.units import LOCAL_RADIUS_INDEX, ArmLevels
from ..status import ConfoundingError, EmptyRest, IncompleteRest, Note
from .arms import MeasuredArm
from .contrasts import ContrastTest, compute_contrast_tests
from .inference import Estimate
from .levels import PartnerStatus, assess_partners, build_family_columns
from .model import FamilyModel
from .rows import (
    RatioRow,
    SampleRatio,
    build_exclusion_note,
    build_key_columns,
    build_summary_columns,
    build_test_columns,
    summarize_arm,
)

RADIUS_QUANTILES = (np.arange(200) + 0.5) / 200
# The gene sets that share a model are fitted together, up to this many units × arms × sets.
_MAX_VALUES_PER_FIT = 2**16


def _compute_radius_quantiles(arm: MeasuredArm) -> np.ndarray:
    log_radii = [result.log_radii for result in arm.measurements if result.log_radii is not None]
    return np.quantile(np.concatenate(log_radii), RADIUS_QUANTILES)


class _FamilyFit:
    """The fitted model of the comparable arms of a family. `arm_index` refers to those arms."""

    def __init__(
        self,
        arms: list[MeasuredArm],
        levels: list[ArmLevels],
        is_paired: np.ndarray,
        measure_index: int,
        *,
        require_equal_depth: bool,
    ) -> None:
        self._is_paired = is_paired
        contrast_weights = np.eye(len(arms)) - is_paired / is_paired.sum(axis=1, keepdims=True)
        self._model = model = FamilyModel(arms, contrast_weights=contrast_weights)
        log_lengths = build_family_columns(arms, levels, is_paired, measure_index)
        log_ratios = model.estimate_column_contrasts(log_lengths)
        _, n_sets, n_steps = log_ratios.value.shape
        tests = compute_contrast_tests(
            model,
            Estimate._make(array.reshape(-1, n_steps) for array in log_ratios),
            require_equal_depth=require_equal_depth,
        )
        self.tests = [tests[start : start + n_sets] for start in range(0, len(tests), n_sets)]
        """By arm and gene set, as are the log lengths."""
        unit_values = log_lengths.value[:, 0].transpose(1, 2, 0)
        arm_means = model.fit_arm_means(unit_values.reshape(len(unit_values), -1))
        arm_means = arm_means.reshape(len(arms), len(arms), n_sets)
        self.tested_log_lengths = arm_means.diagonal().T
        self.reference_log_lengths = self.tested_log_lengths - log_ratios.value[..., 0]
        self._residuals = unit_values - arm_means[model.arm_codes]
        self._quantiles = None
        if measure_index == LOCAL_RADIUS_INDEX and model.measurements[0].log_radii is not None:
            tested_quantiles = np.array([_compute_radius_quantiles(arm) for arm in arms])
            reference_quantiles = tested_quantiles - model.contrast(tested_quantiles, 1)
            self._quantiles = np.stack([tested_quantiles, reference_quantiles], axis=1)

    def compute_sample_ratios(self, arm_index: int) -> list[list[SampleRatio]]:
        """Return for each gene set the ratios of the tested samples, and then the reference's."""
        arm_codes, residuals = self._model.arm_codes, self._residuals[:, arm_index]
        log_ratios = residuals + np.log([test.ratio for test in self.tests[arm_index]])
        tested = self._average_by_sample("tested", arm_codes == arm_index, log_ratios)
        in_reference = self._is_paired[arm_index, arm_codes]
        references = self._average_by_sample("reference", in_reference, residuals)
        return [first + second for first, second in zip(tested, references, strict=True)]

    def _average_by_sample(
        self, role: str, unit_mask: np.ndarray, log_ratios: np.ndarray
    ) -> list[list[SampleRatio]]:
        """Return a ratio for each sample. In the rest, it is the mean over the sample's groups."""
        sample_codes = self._model.sample_codes[unit_mask]
        n_units = np.bincount(sample_codes)
        log_sums = np.zeros((len(n_units), log_ratios.shape[1]))
        np.add.at(log_sums, sample_codes, log_ratios[unit_mask])
        present_codes = np.flatnonzero(n_units)
        ratios = np.exp(log_sums[present_codes].T / n_units[present_codes]).tolist()
        names = self._model.sample_names[present_codes].tolist()
        return [list(map(partial(SampleRatio, role), names, set_ratios)) for set_ratios in ratios]

    def compute_relative_quantiles(self, arm_index: int) -> np.ndarray | None:
        """Return `RatioRow.radius_quantiles`, or None if the measure has no per-cell radii."""
        if self._quantiles is None:
            return None
        # Only a representation has them, and it has no gene sets.
        return self._quantiles[arm_index] - self.reference_log_lengths[arm_index, 0]


def _find_pairs(
    arms: list[MeasuredArm], statuses: PartnerStatus, measure_index: int
) -> tuple[np.ndarray, list[Note | None]]:
    """Return a matrix of the pairs that can be compared, and why each arm can be in none.

    `statuses` is arms × partners, for one gene set.
    """
    notes = [arm.get_missing_units_note() for arm in arms]
    has_units = np.array([note is None for note in notes])
    is_other = ~np.eye(len(arms), dtype=bool)
    has_spread = statuses.has_spread & is_other & has_units[:, None]
    # An arm that lacks the genes even on its own is the cause, so its partners get no note.
    lacks_genes = has_units & ~statuses.has_genes.diagonal()
    is_other &= lacks_genes[:, None] | ~lacks_genes | statuses.has_genes
    for index in np.flatnonzero(has_units & is_other.any(axis=1)):
        other_status = PartnerStatus._make(array[index, is_other[index]] for array in statuses)
        notes[index] = build_exclusion_note(arms[index], other_status, measure_index)
    return has_spread & has_spread.T, notes


def _collect_arm_notes(
    arms: list[MeasuredArm], notes: list[Note | None], is_paired: np.ndarray, tested_index: int
) -> list[Note | None]:
    """Return the notes on the tested arm and on its reference. `is_paired` is the arm's row."""
    row_notes = [notes[tested_index], *arms[tested_index].omission_notes]
    if len(arms) == 2:
        return [*row_notes, notes[1 - tested_index], *arms[1 - tested_index].omission_notes]
    if is_paired.any():
        unpaired_indices = np.setdiff1d(np.flatnonzero(~is_paired), tested_index)
        if len(unpaired_indices):
            row_notes.append(
                IncompleteRest([arms[index].design_arm.name for index in unpaired_indices])
            )
    elif notes[tested_index] is None or all(notes):
        row_notes.append(EmptyRest())
    return row_notes


def _compare_in_sets(
    family: Family,
    arms: list[MeasuredArm],
    levels: list[ArmLevels | None],
    statuses: PartnerStatus,
    n_sets: int,
    measure_index: int,
    *,
    require_equal_depth: bool,
) -> list[list[RatioRow]]:
    """Return the rows by tested arm and gene set, for `n_sets` sets with the same `statuses`."""
    is_paired, exclusion_notes = _find_pairs(arms, statuses, measure_index)
    is_comparable = is_paired.any(axis=1)
    comparable_indices = np.flatnonzero(is_comparable)
    fit, confounding_note = None, None
    if len(comparable_indices):
        comparable_levels = [levels[index] for index in comparable_indices]
        try:
            fit = _FamilyFit(
                [arms[index] for index in comparable_indices],
                [item.select_partners(comparable_indices) for item in comparable_levels if item],
                is_paired[np.ix_(comparable_indices, comparable_indices)],
                measure_index,
                require_equal_depth=require_equal_depth,
            )
        except ConfoundingError as error:
            confounding_note = error.covariate
    summaries = np.stack(
        [
            summarize_arm(arm, arm_levels, (n_sets, len(arms)), measure_index)
            for arm, arm_levels in zip(arms, levels, strict=True)
        ],
        axis=-2,
    )
    all_samples = set().union(*(arm.sample_names for arm in arms))
    has_sample = np.array(
        [[name in arm.sample_names for name in all_samples] for arm in arms], bool
    )

    rows = []
    for arm_index, arm in enumerate(arms[: family.n_tested]):
        # The columns describe the arm's pairs, or all its possible pairs if it has none.
        in_reference = is_paired[arm_index]
        if not in_reference.any():
            in_reference = np.arange(len(arms)) != arm_index
        n_reference_samples = has_sample[in_reference].any(axis=0).sum()
        tested_summaries = summaries[..., arm_index, in_reference]
        tested_columns = build_summary_columns(tested_summaries, 1, len(arm.sample_names))
        reference_columns = build_summary_columns(
            summaries[..., in_reference, arm_index], in_reference.sum(), n_reference_samples
        )
        tests, sample_ratios, radius_quantiles = [ContrastTest()] * n_sets, None, None
        if fit is not None and is_comparable[arm_index]:
            fit_index = int(is_comparable[:arm_index].sum())
            tests = fit.tests[fit_index]
            tested_columns["spread"] = np.exp(fit.tested_log_lengths[fit_index])
            reference_columns["spread"] = np.exp(fit.reference_log_lengths[fit_index])
            sample_ratios = fit.compute_sample_ratios(fit_index) if arm.has_samples else None
            radius_quantiles = fit.compute_relative_quantiles(fit_index)
        key_columns = build_key_columns(arm, family.reference, measure_index)
        names = [*tested_columns, *(f"{name}_reference" for name in reference_columns)]
        arrays = *tested_columns.values(), *reference_columns.values()
        values_by_set = zip(*(array.tolist() for array in arrays), strict=True)
        arm_notes = _collect_arm_notes(arms, exclusion_notes, is_paired[arm_index], arm_index)
        arm_rows = []
        for set_index, (test, values) in enumerate(zip(tests, values_by_set, strict=True)):
            columns = key_columns | build_test_columns(arm, test)
            columns.update(zip(names, values, strict=True))
            notes = [note for note in (test.failure_note, confounding_note, *arm_notes) if note]
            row = RatioRow(columns, notes)
            if test.failure_note is None:
                row.sample_ratios = sample_ratios[set_index] if sample_ratios else []
                row.radius_quantiles = radius_quantiles
            arm_rows.append(row)
        rows.append(arm_rows)
    return rows


def compare_arms(
    family: Family,
    arms: list[MeasuredArm],
    n_sets: int,
    measure_index: int,
    *,
    require_equal_depth: bool,
) -> list[list[RatioRow]]:
    """Return the rows by gene set and tested arm. `arms` corresponds to `family.arms`."""
    levels = [arm.get_levels(family.arms) for arm in arms]
    statuses = np.zeros((len(PartnerStatus._fields), n_sets, len(arms), len(arms)), bool)
    for index, arm_levels in enumerate(levels):
        if arm_levels is not None:
            statuses[:, :, index] = assess_partners(arm_levels, measure_index)
    sets_by_status: dict[bytes, list[int]] = {}
    for set_index in range(n_sets):
        sets_by_status.setdefault(statuses[:, set_index].tobytes(), []).append(set_index)
    sets_per_fit = 1 + _MAX_VALUES_PER_FIT // (1 + len(arms) * sum(len(arm.units) for arm in arms))

    rows_by_set: dict[int, list[RatioRow]] = {}
    for equal_sets in sets_by_status.values():
        for sets in map(np.array, batched(equal_sets, sets_per_fit)):
            rows = _compare_in_sets(
                family,
                arms,
                [arm_levels and arm_levels.select_sets(sets) for arm_levels in levels],
                PartnerStatus._make(statuses[:, sets[0]]),
                len(sets),
                measure_index,
                require_equal_depth=require_equal_depth,
            )
            rows_by_set.update(zip(sets, map(list, zip(*rows, strict=True)), strict=True))
    return [rows_by_set[set_index] for set_index in range(n_sets)]
