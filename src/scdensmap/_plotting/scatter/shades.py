"""The lighter and darker shades of a color that show density.

A shade has a *strength*: 0 is the background, 1 the color itself, and more is darker on a light
background and lighter on a dark one.
"""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

_LUMINANCE_WEIGHTS = np.array([0.2126, 0.7152, 0.0722])
_MIN_OPACITY = 0.4
# The minimum difference in luminance between an isolated cell and the background.
_MIN_CONTRAST = 0.34
_MAX_STRENGTH = 1.3
# A shade's distance from its label's color is at most this fraction of that from any other.
_MAX_DISTANCE_RATIO = 0.6
_STRENGTH_STEP_COUNT = 32
# From linear sRGB to XYZ, relative to the D65 white point.
_RGB_TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], _LUMINANCE_WEIGHTS, [0.0177, 0.1095, 0.8728]])


def compute_strength_range(colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the strengths of each color for an isolated cell, and for the densest region."""
    contrast = abs((colors - background) @ _LUMINANCE_WEIGHTS)
    min_strengths = (_MIN_CONTRAST / np.maximum(contrast, _MIN_CONTRAST)).clip(_MIN_OPACITY, 1)
    return np.array([min_strengths, np.full(len(colors), _MAX_STRENGTH)])


def compute_distinct_strength_range(palette: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the strength range of each color in which no shade resembles another of `palette`.

    Scanpy's palettes pair dark and light colors of one hue, which full shading would confuse.
    """
    colors, color_indices = np.unique(palette, axis=0, return_inverse=True)
    strengths = np.linspace(1, compute_strength_range(colors, background), _STRENGTH_STEP_COUNT)
    shades = _convert_to_cielab(shade_colors(colors, strengths, background))
    originals = _convert_to_cielab(colors)
    # If the nearest color is not the shade's own, the comparison with the second one fails too.
    nearest_distances, _ = KDTree(originals).query(shades, 2)
    own_distances = np.linalg.norm(shades - originals, axis=-1)
    is_distinct = own_distances <= _MAX_DISTANCE_RATIO * nearest_distances[..., 1]
    last_steps = np.logical_and.accumulate(is_distinct).sum(axis=0, keepdims=True) - 1
    return np.take_along_axis(strengths, last_steps, axis=0)[0][:, color_indices]


def shade_colors(colors: np.ndarray, strengths: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the shades of `colors`. The last axis of `strengths` has one entry per color."""
    blended = background + (colors - background) * np.minimum(strengths, 1)[..., None]
    target_luminance = 1 - np.round(background @ _LUMINANCE_WEIGHTS)
    return blended + (target_luminance - blended) * np.maximum(strengths - 1, 0)[..., None]


def _convert_to_cielab(rgb: np.ndarray) -> np.ndarray:
    """Return sRGB colors in CIELAB, where distances approximate perceived differences."""
    linear_rgb = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz = linear_rgb @ _RGB_TO_XYZ.T
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 4 / 29), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=-1)
