"""Aggregation of circular markers into pixels."""

from __future__ import annotations

import numpy as np
from scipy.fft import irfft2, next_fast_len, rfft2

_MIN_PIXEL_COVERAGE = 0.05
_FFT_NOISE_THRESHOLD = 0.01
# A sort key holds a cell index in bits 0-30, a priority in bits 31-60, and a flag in bit 62.
_CELL_INDEX_BITS = 31
_COVERAGE_FLAG_BIT = 62


class MarkerRaster:
    """Reductions over the markers that cover each pixel. Results are flat, in row-major order.

    `centers`, `image_size` (width, height) and `diameter` are in pixels.
    """

    def __init__(self, centers: np.ndarray, image_size: np.ndarray, diameter: float) -> None:
        # The image is padded, because a marker with its center outside may still overlap it.
        self.padding = int(np.ceil(diameter / 2 - 0.5))
        offsets = np.arange(-self.padding, self.padding + 1)
        distances = np.hypot(offsets, offsets[:, None])
        # The fraction of each surrounding pixel that one marker covers.
        self.footprint = (max(diameter / 2, 0.5) + 0.5 - distances).clip(0, 1)
        self.footprint[self.footprint < _MIN_PIXEL_COVERAGE] = 0

        width, height = image_size + 2 * self.padding
        self.shape = height, width
        self.n_bins = height * width
        x = centers[:, 0] + self.padding
        y = centers[:, 1] + self.padding
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        # Cells outside the padded image go to one extra bin, which is discarded.
        self.bin_indices = np.where(
            is_inside, np.floor(y) * width + np.floor(x), self.n_bins
        ).astype(int)
        self.fft_shape = [next_fast_len(length, real=True) for length in self.shape]
        self.footprint_spectrum = rfft2(self.footprint, self.fft_shape)

    def sum_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return each pixel's sum of `weights`, each scaled by its marker's coverage."""
        histogram = np.bincount(self.bin_indices, weights, self.n_bins + 1)[:-1].reshape(self.shape)
        spectrum = rfft2(histogram, self.fft_shape) * self.footprint_spectrum
        return self._crop_padding(irfft2(spectrum, self.fft_shape))

    def count_markers(self, mask: np.ndarray) -> np.ndarray:
        """Return each pixel's total coverage by the cells in `mask`, with FFT noise set to 0."""
        counts = self.sum_weights(mask)
        return np.where(counts > _FFT_NOISE_THRESHOLD, counts, 0)

    def find_top_cells(self, priorities: np.ndarray) -> np.ndarray:
        """Return for each pixel the index of the covering cell with the highest priority.

        Markers that cover at least half of the pixel take precedence over the others.
        """
        # The priority and the cell index share one integer, so that the maximum yields both.
        priority_bits = priorities.astype(np.float32).view(np.int32).astype(np.int64) >> 1
        cell_keys = (priority_bits << _CELL_INDEX_BITS) + np.arange(len(priorities))
        bin_keys = np.zeros(self.n_bins + 1, np.int64)
        np.maximum.at(bin_keys, self.bin_indices, np.where(priorities > 0, cell_keys, 0))
        occupied_bins = np.flatnonzero(bin_keys[:-1])

        _, width = self.shape
        pixel_keys = np.zeros(self.n_bins + len(self.footprint) * (width + 1), np.int64)
        for (row_offset, column_offset), coverage in np.ndenumerate(self.footprint):
            if coverage:
                pixels = occupied_bins + row_offset * width + column_offset
                coverage_flag = int(coverage >= 0.5) << _COVERAGE_FLAG_BIT
                pixel_keys[pixels] = np.maximum(
                    pixel_keys[pixels], bin_keys[occupied_bins] + coverage_flag
                )
        image_keys = self._crop_padding(pixel_keys[: self.n_bins].reshape(self.shape))
        return image_keys % 2**_CELL_INDEX_BITS

    def _crop_padding(self, image: np.ndarray) -> np.ndarray:
        """Return the visible pixels of `image`, which the convolution has shifted by `padding`."""
        height, width = self.shape
        return image[2 * self.padding : height, 2 * self.padding : width].ravel()
