from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest

from scdensmap._plotting.fold_ticks import set_fold_ticks
from tests.plotting.helpers import parse_fold_labels


def render_fold_axis(low, high, figsize=None):
    figure, ax = plt.subplots(figsize=figsize)
    ax.set_xlim(np.log([low, high]))
    set_fold_ticks(ax.xaxis, power=1)
    figure.canvas.draw()
    return ax


@pytest.mark.parametrize(
    ("low", "high"), [(0.97, 1.02), (0.8, 1.1), (0.55, 1.8), (0.3, 9), (0.01, 40)]
)
def test_fold_labels_do_not_overlap(low, high):
    ax = render_fold_axis(low, high, figsize=(3.2, 1))
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) >= 3
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


@pytest.mark.parametrize(("low", "high"), [(0.2, 2.1), (0.1, 1.1), (0.02, 3), (1e-4, 1e3)])
def test_fold_labels_are_exact_decimals(low, high):
    ax = render_fold_axis(low, high)
    fold_changes = parse_fold_labels(ax.get_xticklabels())
    assert len(fold_changes) >= 3
    np.testing.assert_allclose(np.log(fold_changes), ax.get_xticks(), atol=1e-9)
