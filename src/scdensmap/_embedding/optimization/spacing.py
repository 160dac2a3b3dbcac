"""The default density term, which matches the embedding radii to their targets up to a constant."""

from __future__ import annotations

import numpy as np

from .. import constants


def compute_target_radii(original_radii: np.ndarray) -> np.ndarray:
    """Return `original_radii` without extreme values, and magnified if they differ little.

    Distances concentrate in many dimensions, so at a slope of 1 the differences between radii
    would be lost in the random variation of the spacing.
    """
    finite_radii = original_radii[np.isfinite(original_radii)]
    if not len(finite_radii):
        return original_radii
    std = float(finite_radii.std())
    max_radius = finite_radii.mean() + constants.MAX_RADIUS_Z_SCORE * std
    slope = constants.VISIBLE_RADIUS_STD / max(std, 1e-30)
    return np.minimum(original_radii, max_radius) * min(max(slope, 1), constants.MAX_SLOPE)


class SpacingLoss:
    """A Huber loss on r_e - target, up to a common constant. Cells with a NaN target are ignored.

    A correlation would standardize the targets, and so magnify a small difference without limit.
    """

    def __init__(self, target_radii: np.ndarray, weight: float) -> None:
        is_valid = np.isfinite(target_radii)
        self._mask = is_valid.astype(np.float32)
        self._n_valid = max(int(is_valid.sum()), 1)
        self._target_radii = np.where(is_valid, target_radii, 0).astype(np.float32)
        self._weight = weight

    def _subtract_mean(self, values: np.ndarray) -> np.ndarray:
        return (values - (values * self._mask).sum() / self._n_valid) * self._mask

    def compute_residuals(self, radii: np.ndarray) -> np.ndarray:
        """Return the centered r_e - target for each cell. `radii` may be padded."""
        return self._subtract_mean(radii[: len(self._mask)] - self._target_radii)

    def compute_gradient(self, residuals: np.ndarray) -> np.ndarray:
        """Return the gradient of the loss with respect to the embedding radii."""
        limit = constants.MAX_RADIUS_RESIDUAL
        return self._weight * np.clip(residuals, -limit, limit)

    def compute_bandwidth_feedback(self, residuals: np.ndarray) -> np.ndarray:
        """Return the rate at which each cell's log 1/σ must grow to remove its residual.

        The loss alone leaves a residual that balances the graph's forces. A higher weight would
        reduce it, at the cost of neighbor recall.
        """
        limit = constants.MAX_FEEDBACK_RESIDUAL
        # Clipping shifts the mean, which would change the scale of the entire embedding.
        return self._subtract_mean(np.clip(residuals, -limit, limit))
