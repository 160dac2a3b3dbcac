"""Dividing by a cell's total couples its genes, which must not change the spread."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from tests.helpers import run_variability
from tests.simulators.counts import stack_matrices


def draw_counts(mean_counts, spread, rng):
    """Return Poisson counts of independent log-normal genes, whose log SD is `spread`."""
    levels = rng.lognormal(-(spread**2) / 2, spread, (3000, len(mean_counts)))
    return csr_matrix(rng.poisson(mean_counts * levels))


def compare_arms(reference, tested):
    adata = stack_matrices([reference, tested], group=["reference", "tested"])
    table = run_variability(adata, reference="reference", counts_layer="X")
    return table.set_index("measure").loc["dispersion"]


@pytest.mark.parametrize(("depth", "spread"), [(150, 0.3), (300, 0.2)])
def test_shallow_cells_have_true_spread(depth, spread):
    rng = np.random.default_rng(0)
    profile = rng.dirichlet(np.full(200, 0.5))
    row = compare_arms(*(draw_counts(total * profile, spread, rng) for total in (2000, depth)))
    assert row["ratio"] == pytest.approx(1, abs=0.035)


@pytest.mark.parametrize("top_proportion", [0.5, 0.6])
def test_dominant_gene_does_not_change_spread(top_proportion):
    rng = np.random.default_rng(0)
    profile = rng.dirichlet(np.full(20, 2))
    dominated = np.append(top_proportion, (1 - top_proportion) * profile[1:] / profile[1:].sum())
    row = compare_arms(*(draw_counts(3000 * shares, 0.3, rng) for shares in (profile, dominated)))
    assert row["ratio"] == pytest.approx(1, abs=0.02)
