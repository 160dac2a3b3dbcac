"""Label transfer by a weighted vote of the nearest reference cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._lazy import import_lazily
from .._neighbors.search.results import Neighbors

IsotonicRegression = import_lazily("sklearn.isotonic:IsotonicRegression")

# Cells of a compact type are close to all other cells, so each squared distance is divided by
# this power of the neighbor's mean squared distance to its neighbors.
_RADIUS_EXPONENT = 0.75
# A neighbor's weight falls by a factor of e over this many ranks.
_RANK_DECAY_LENGTH = 8
# A cell stays unlabeled if its labeled neighbors weigh less than this fraction of the median.
_MIN_LABELED_WEIGHT = 0.3


class Votes(NamedTuple):
    """The outcome of the vote for each cell."""

    codes: np.ndarray
    """The label with the largest weight, or -1 if no neighbor is labeled."""
    winning_weights: np.ndarray
    labeled_weights: np.ndarray
    """The total weight of the labeled neighbors."""

    def compute_fractions(self, min_denominator: float) -> np.ndarray:
        """Return the winning label's fraction of the labeled weight."""
        return self.winning_weights / np.maximum(self.labeled_weights, min_denominator)


class TransferredLabels(NamedTuple):
    """The label code of each query cell, or -1, and the probability that it is correct."""

    codes: np.ndarray
    confidence: np.ndarray


class KnnClassifier(NamedTuple):
    """Each cell's neighbors in the reference in rank order, and the weight of each rank."""

    neighbor_indices: np.ndarray
    rank_weights: np.ndarray

    @classmethod
    def from_neighbors(cls, neighbors: Neighbors, reference_radii: np.ndarray) -> KnnClassifier:
        """Rank `neighbors` by their distance relative to their radius."""
        log_distances = np.log(neighbors.squared_distances + 1e-300)
        relative_distances = log_distances - _RADIUS_EXPONENT * reference_radii[neighbors.indices]
        order = np.argsort(relative_distances, kind="stable")
        ranks = np.arange(order.shape[1])
        return cls(
            np.take_along_axis(neighbors.indices, order, axis=1),
            np.exp(-ranks / _RANK_DECAY_LENGTH),
        )

    def count_votes(self, reference_codes: np.ndarray) -> Votes:
        """Return each cell's winning label. The label of the nearer neighbor wins a tie."""
        neighbor_codes = reference_codes[self.neighbor_indices]
        winning_codes = np.full(len(neighbor_codes), -1)
        winning_weights = np.zeros(len(neighbor_codes))
        for candidate_codes in neighbor_codes.T:
            weights = np.vecdot(neighbor_codes == candidate_codes[:, None], self.rank_weights)
            weights[candidate_codes < 0] = 0
            winning_codes = np.where(weights > winning_weights, candidate_codes, winning_codes)
            winning_weights = np.maximum(weights, winning_weights)
        labeled_weights = np.vecdot(neighbor_codes >= 0, self.rank_weights)
        return Votes(winning_codes, winning_weights, labeled_weights)


def calibrate_votes(
    query_votes: Votes, landmark_votes: Votes, landmark_codes: np.ndarray
) -> TransferredLabels:
    """Return the query's labels. The confidence is the landmarks' accuracy at that vote fraction.

    `landmark_codes` are the true labels of the landmarks.
    """
    n_query_cells = len(query_votes.codes)
    is_labeled = landmark_codes >= 0
    if not is_labeled.any():
        return TransferredLabels(np.full(n_query_cells, -1), np.full(n_query_cells, np.nan))

    median_weight = max(np.median(landmark_votes.labeled_weights[is_labeled]), 1e-300)
    is_correct = landmark_votes.codes == landmark_codes
    calibration = IsotonicRegression(out_of_bounds="clip")
    calibration.fit(
        landmark_votes.compute_fractions(median_weight)[is_labeled], is_correct[is_labeled]
    )
    # A cell with unusually few labeled neighbors probably belongs to an unlabeled type.
    is_unlabeled_type = query_votes.labeled_weights < _MIN_LABELED_WEIGHT * median_weight
    return TransferredLabels(
        np.where(is_unlabeled_type, -1, query_votes.codes),
        calibration.predict(query_votes.compute_fractions(median_weight)),
    )
