"""Removing empty space from a 2D embedding, by moving its separate components toward the center.

The embedding is rasterized. A component is a connected region of the pixels that lie within a
margin of any cell. It moves rigidly, and stops before it would overlap another component.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from . import constants

_GRID_SIZE = 96
_MAX_ROUNDS = 40
# In each round, a component moves up to this fraction of its distance from the center. Small steps
# keep the contraction nearly uniform, which preserves the arrangement.
_STEP_FRACTIONS = np.linspace(0, 0.12, 9)


def _rasterize_disks(centers: np.ndarray, radius: float, side: int) -> np.ndarray:
    """Return a square image that is true within `radius` of the flat pixel indices `centers`."""
    steps = np.arange(-int(radius), int(radius) + 1)
    offsets = (steps[:, None] * side + steps)[np.hypot(steps[:, None], steps) <= radius]
    image = np.zeros(side * side, bool)
    image[centers] = True
    image[np.flatnonzero(image)[:, None] + offsets] = True
    return image.reshape(side, side)


def _compute_pixel_shifts(labels: np.ndarray) -> np.ndarray:
    """Return the row and column shift of each component in `labels`, where 0 means empty."""
    side = len(labels)
    is_occupied = labels.ravel() > 0
    pixels = np.flatnonzero(is_occupied)
    pixel_components = labels.take(pixels) - 1
    pixel_counts = np.bincount(pixel_components)
    sums = np.transpose([np.bincount(pixel_components, axis) for axis in np.divmod(pixels, side)])
    offsets = sums.sum(axis=0) / len(pixels) - sums / pixel_counts[:, None]
    steps = (_STEP_FRACTIONS[:, None] * offsets[:, None]).round().astype(int)
    shifts = np.empty_like(offsets)
    # Inner components move first, which frees the space for the outer ones.
    for component in np.argsort(np.hypot(*offsets.T)):
        own_pixels = pixels[pixel_components == component]
        is_occupied[own_pixels] = False
        candidates = own_pixels + (steps[component] @ [side, 1])[:, None]
        step_index = np.append(is_occupied[candidates].any(axis=1), True).argmax() - 1
        is_occupied[candidates[step_index]] = True
        shifts[component] = steps[component, step_index]
    return shifts


def _compute_cell_shifts(coordinates: np.ndarray, pixel_size: float) -> np.ndarray | None:
    """Return the shifts of one round for the 2 × n `coordinates`, or None if packing is done."""
    lower_corner = coordinates.min(axis=1, keepdims=True)
    # With few cells, the margin must still connect the neighbors within a cluster.
    margin = _GRID_SIZE * max(constants.MIN_COMPONENT_GAP / 2, coordinates.shape[1] ** -0.5)
    padding = int(margin + _STEP_FRACTIONS[-1] * _GRID_SIZE) + 2
    side = _GRID_SIZE + 2 * padding
    rows, columns = ((coordinates - lower_corner) / pixel_size).astype(np.int32) + padding
    cell_pixels = rows * side + columns
    is_occupied = _rasterize_disks(cell_pixels, margin, side)
    if is_occupied.sum() > constants.MAX_PACKED_FRACTION * (_GRID_SIZE + 2 * margin) ** 2:
        return None
    labels, _ = ndimage.label(is_occupied)
    shifts = _compute_pixel_shifts(labels)
    if abs(shifts).max() <= 1:
        return None
    return (pixel_size * shifts.T).astype(np.float32).take(labels.take(cell_pixels) - 1, axis=1)


def pack_components(positions: np.ndarray) -> np.ndarray:
    """Return `positions` with the gaps between components narrowed. Only 2D input is changed."""
    if positions.shape[1] != 2:
        return positions
    coordinates = positions.T.copy()
    pixel_size = np.inf
    for _ in range(_MAX_ROUNDS):
        previous_pixel_size = pixel_size
        pixel_size = float(np.ptp(coordinates, axis=1).max()) / _GRID_SIZE
        # Once the frame has stopped shrinking, further moves would not enlarge any component.
        if not 0 < pixel_size < previous_pixel_size * (1 - 1 / _GRID_SIZE):
            break
        shifts = _compute_cell_shifts(coordinates, pixel_size)
        if shifts is None:
            break
        coordinates += shifts
    return coordinates.T.copy()
