"""A density-shaded scatter plot, rasterized at the resolution at which the figure is rendered."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D, Transform

from ..._io.results.plot_scales import DENSITY_QUANTILES
from ..common import POINTS_PER_INCH
from .raster import MarkerRaster
from .shades import compute_distinct_strength_range, compute_strength_range, shade_colors

_VECTOR_DPI = 300
# For markers below this diameter in points, a higher resolution only increases the file size.
_SMALL_MARKER_DIAMETER = 2
_SMALL_MARKER_VECTOR_DPI = 180
# Quantizing red, green, blue and alpha to these levels is imperceptible, and halves a PDF's size.
_QUANTIZATION_LEVELS = np.array([40, 40, 40, 3])


class ShadedScatter(PathCollection):
    """A scatter plot whose color darkens where markers overlap. It adds itself to `ax`.

    Without `priorities`, a pixel shows the mean of its cells' `values`, weighted by `weights`.
    With `priorities`, it shows the cell with the highest priority. That is for category codes,
    where a mean would be the color of another label. So could a shade be, which limits the shading.
    Cells with weight 0 are drawn underneath, in the colormap's color for missing values.
    `densities` are the cell counts per unit area at equal steps of shading, or None for no shading.
    """

    def __init__(
        self,
        ax: Axes,
        positions: np.ndarray,
        values: np.ndarray,
        *,
        diameter: float,
        densities: np.ndarray | None,
        weights: np.ndarray,
        priorities: np.ndarray | None = None,
        **style: Any,
    ) -> None:
        marker = MarkerStyle("o")
        path = marker.get_path().transformed(marker.get_transform())
        super().__init__([path], [diameter**2], offsets=positions, edgecolors="none", **style)
        self.set(transform=Affine2D(), offset_transform=ax.transData)
        self.set_array(values)
        self.densities = densities
        self.weights = weights
        self.priorities = priorities
        ax.add_collection(self, autolim=False)

    def get_tightbbox(self, renderer: RendererBase | None = None) -> None:
        """Return None, because the cells are clipped to the axes and measuring them is slow."""

    def draw(self, renderer: RendererBase) -> None:
        """Draw the cells as one image that covers the axes."""
        if not self.get_visible():
            return
        assert self.axes is not None
        diameter = np.sqrt(self.get_sizes()[0]) * renderer.points_to_pixels(1)
        magnification = renderer.get_image_magnification()
        is_vector = renderer.option_scale_image()
        if is_vector:  # Vector output has print resolution even if the figure's dpi is lower.
            min_dpi = _SMALL_MARKER_VECTOR_DPI if diameter < _SMALL_MARKER_DIAMETER else _VECTOR_DPI
            magnification = max(magnification, min_dpi / POINTS_PER_INCH)
        origin = np.floor(self.axes.bbox.min)
        image_size = np.ceil((self.axes.bbox.max - origin) * magnification).astype(int)
        display_to_pixels = Affine2D().translate(-origin[0], -origin[1]).scale(magnification)
        data_to_pixels = self.get_offset_transform() + display_to_pixels
        image = self._render_image(data_to_pixels, image_size, diameter * magnification)

        context = renderer.new_gc()
        context.set_clip_rectangle(self.axes.bbox.frozen())
        if is_vector:
            width, height = image_size / magnification
            image_transform: Any = Affine2D().scale(width, height)
            renderer.draw_image(context, origin[0], origin[1], image, image_transform)
        else:
            renderer.draw_image(context, origin[0], origin[1], image)
        context.restore()
        self.stale = False

    def _render_image(
        self, data_to_pixels: Transform, image_size: np.ndarray, diameter: float
    ) -> np.ndarray:
        """Return an RGBA image. `image_size` (width, height) and `diameter` are in pixels."""
        centers = data_to_pixels.transform(np.asarray(self.get_offsets()))
        raster = MarkerRaster(centers, image_size, diameter)
        has_value = self.weights > 0
        background = get_background_color(self.axes)
        image = np.zeros((image_size.prod(), 4), np.uint8)
        image[:, :3] = 255 * background
        missing_rgba = self.cmap.get_bad()
        missing_color = background + (missing_rgba[:3] - background) * missing_rgba[3]
        if not has_value.all():
            coverage = raster.count_markers(~has_value).clip(0, 1)
            _composite_layer(image, coverage > 0, missing_color, coverage[coverage > 0])

        pixel_counts = raster.count_markers(has_value)
        is_covered = pixel_counts > 0
        covered_counts = pixel_counts[is_covered]
        pixel_values = self._aggregate_values(raster, has_value, is_covered)
        colors = self.to_rgba(pixel_values)[:, :3]
        if self.densities is not None:
            pixels_per_unit_area = abs(np.linalg.det(data_to_pixels.get_affine().get_matrix()))
            marker_area = raster.footprint.sum() / pixels_per_unit_area
            intensities = _compute_intensities(covered_counts, self.densities, marker_area)
            if self.priorities is None:
                low, high = compute_strength_range(colors, background)
            else:
                palette = self.cmap(np.arange(self.cmap.N))[:, :3]
                if not has_value.all():
                    palette = np.vstack([palette, missing_color])
                strength_range = compute_distinct_strength_range(palette, background)
                low, high = strength_range[:, pixel_values.astype(int)]
            colors = shade_colors(colors, low + (high - low) * intensities, background)
        _composite_layer(image, is_covered, colors, covered_counts.clip(0, 1))
        width, height = image_size
        return image.reshape(height, width, 4)

    def _aggregate_values(
        self, raster: MarkerRaster, has_value: np.ndarray, is_covered: np.ndarray
    ) -> np.ndarray:
        """Return the value of each pixel in `is_covered`, from the cells in `has_value`."""
        values = np.where(has_value, np.asarray(self.get_array()), 0)
        if self.priorities is not None:
            return values[raster.find_top_cells(self.priorities)[is_covered]]
        weighted_sums = raster.sum_weights(self.weights * values)[is_covered]
        total_weights = raster.sum_weights(self.weights)[is_covered]
        # Rounding must not move a mean out of range, where a colormap may be discontinuous.
        valid_values = values[has_value]
        low, high = (valid_values.min(), valid_values.max()) if len(valid_values) else (0, 0)
        return (weighted_sums / total_weights).clip(low, high)


def get_background_color(ax: Any) -> np.ndarray:
    """Return the RGB color behind the cells, or white if the axes and figure are transparent."""
    for color, is_visible in (
        (ax.get_facecolor(), ax.axison),
        (ax.get_figure(root=True).get_facecolor(), True),
    ):
        red, green, blue, alpha = to_rgba(color)
        if is_visible and alpha:
            return np.array([red, green, blue])
    return np.ones(3)


def _compute_intensities(
    counts: np.ndarray, densities: np.ndarray, marker_area: float
) -> np.ndarray:
    """Map each pixel's marker count to a shading intensity from 0 to 1."""
    # The scale runs from an isolated cell to twice the maximum density, so that the densest
    # region does not saturate.
    breakpoints = np.r_[0, densities[1:-1], 2 * densities[-1]]
    return np.interp(np.log(counts), np.log1p(breakpoints * marker_area), DENSITY_QUANTILES)


def _composite_layer(
    image: np.ndarray, mask: np.ndarray, colors: np.ndarray, alpha: np.ndarray
) -> None:
    """Alpha-composite `colors` over `image[mask]` in place, and quantize the result."""
    backdrop = image[mask] / 255
    backdrop_alpha = backdrop[:, 3] * (1 - alpha)
    total_alpha = np.maximum(alpha + backdrop_alpha, 1e-9)
    blended = colors + (backdrop[:, :3] - colors) * (backdrop_alpha / total_alpha)[:, None]
    rgba = np.column_stack([blended, total_alpha])
    image[mask] = 255 * np.round(rgba * _QUANTIZATION_LEVELS) / _QUANTIZATION_LEVELS
