"""Responders and rare states, in real cells with a planted truth."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from scdensmap._io.counts.matrix import CountMatrix
from scdensmap._variability.states.responders import assign_sample_folds
from tests.simulators.confounder_designs import Confounder
from tests.simulators.counts import build_populations, load_pbmc, simulate_counts, stack_matrices
from tests.simulators.designs import CellSource, simulate_two_groups
from tests.simulators.responder_designs import (
    Induction,
    get_tested_mask,
    induce_genes,
    split_real_cells_with_response,
)


@pytest.fixture(scope="module")
def source():
    return CellSource(load_pbmc())


def build_case(source, induction=None, **design):
    return split_real_cells_with_response(source, np.random.default_rng(0), induction, **design)


def compute_row(adata, options):
    dm.tl.variability(adata, "group", **{"n_jobs": 1, **options})
    return dm.get.variability_df(adata, measure="dispersion").iloc[0]


@pytest.mark.parametrize(
    ("fraction", "design"),
    [
        (0.05, {}),
        (0.2, {"n_donors": 4, "donor_sd": 0.2}),
        (0.2, {"as_groups": True}),
        (0.5, {"confounder": Confounder("ambient", 0.2), "depth_fractions": (1, 0.5)}),
        (1, {}),
    ],
)
def test_responder_fraction_matches_truth(source, fraction, design):
    induction = Induction(fraction, strength_sd=0.7, gene_sd=0.7)
    row = compute_row(*build_case(source, induction, **design))
    assert row["responder_fraction"] == pytest.approx(fraction, abs=0.03)
    assert 0 < row["responder_ci_low"] <= fraction <= row["responder_ci_high"] <= 1


@pytest.mark.parametrize(
    "design",
    [
        {"depth_fractions": (1, 0.5), "duplicated_fraction": 0.15},
        {"confounder": Confounder("ambient", 0.2)},
        {"confounder": Confounder("damaged", 0.3)},
        {"confounder": Confounder("mislabeled", 0.1)},
    ],
)
def test_artifacts_are_no_response(source, design):
    row = compute_row(*build_case(source, **design))
    assert np.isnan(row["responder_fraction"])
    assert row["responder_genes"] == ""


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_response_of_other_types_is_separated_from_contamination(source, fraction):
    induction = Induction(fraction, other_types_respond=True)
    row = compute_row(*build_case(source, induction, confounder=Confounder("ambient", 0.1)))
    assert row["responder_fraction"] == pytest.approx(fraction or np.nan, abs=0.03, nan_ok=True)


def test_response_of_one_donor_does_not_generalize(source):
    adata, options = build_case(source, n_donors=4)
    mask = get_tested_mask(adata) & (adata.obs["donor"] == 0).to_numpy()
    induce_genes(adata, mask, Induction(1), np.random.default_rng(0))
    assert np.isnan(compute_row(adata, options)["responder_fraction"])
    pooled_row = compute_row(adata, options | {"sample_key": None})
    assert pooled_row["responder_fraction"] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("reference", ["ab", "bc", "cd", "bcd"])
def test_each_arm_has_samples_in_both_folds(reference):
    folds = assign_sample_folds(["a", "b"], list(reference))
    assert {folds["a"], folds["b"]} == {folds[sample] for sample in reference} == {0, 1}


def test_each_rare_state_is_reported_with_its_markers():
    adata, rng = load_pbmc(), np.random.default_rng(0)
    b_cells = rng.permutation(np.flatnonzero(adata.obs["cell_type"] == "B"))
    gene_sets = []
    for cells in b_cells[:20], b_cells[20:30]:
        mask = np.isin(np.arange(adata.n_obs), cells)
        genes = induce_genes(adata, mask, Induction(1, 0.1, 10), rng)
        gene_sets.append(set(adata.var_names[genes]))
    dm.tl.variability(adata, "cell_type", n_jobs=1)
    table = dm.get.variability_df(adata, measure="dispersion").set_index("group")
    assert "responder_fraction" not in table
    assert table.loc["B", "rare_state_fraction"] == pytest.approx(30 / len(b_cells), abs=0.01)
    sentences = table.loc["B", "note"].split("In B, ")[1:]
    for sentence, genes in zip(sentences, gene_sets, strict=True):
        assert set(sentence.split("marked by ")[1].strip(". ").split(", ")) <= genes
    axes = dm.pl.variability(adata, show=False)
    assert "rare cell state" in axes[0].figure.get_supxlabel().replace("\n", " ")
    plt.close("all")


def test_continuous_variation_is_no_rare_state(source):
    adata, options = simulate_two_groups(source, np.random.default_rng(0), (0.4, 0.8), 1000)
    assert compute_row(adata, options).filter(like="rare_state").isna().all()


def test_result_is_independent_of_threads_and_chunks(source, monkeypatch):
    adata, options = build_case(source, Induction(0.08), n_donors=3)
    expected = compute_row(adata, options).filter(regex="responder|rare_state_fraction$")
    assert expected.notna().all()
    monkeypatch.setattr(CountMatrix, "cells_per_read", 100)
    actual = compute_row(adata, options | {"n_jobs": 2})[expected.index]
    pd.testing.assert_series_equal(actual, expected, check_exact=True)


def test_stored_responders_are_plotted(source, tmp_path):
    adata, options = build_case(source, Induction(0.2))
    gene_sets = {"top": adata.var_names[np.argsort(-adata.X.sum(axis=0))[:100]]}
    compute_row(adata, options | {"gene_sets": gene_sets})
    expected = dm.get.variability_df(adata)
    assert list(expected["responder_fraction"].notna()) == list(expected["gene_set"] != "top")
    adata.write_h5ad(tmp_path / "result.h5ad")
    adata.write_zarr(tmp_path / "result.zarr")
    for stored in ad.read_h5ad(tmp_path / "result.h5ad"), ad.read_zarr(tmp_path / "result.zarr"):
        pd.testing.assert_frame_equal(dm.get.variability_df(stored), expected)
    panel = dm.pl.variability(stored, show=False)[-1]
    assert panel.get_title() == "Responders"
    assert [bar.get_width() for bar in panel.patches] == [expected["responder_fraction"][0]]
    user_axes = dm.pl.variability(stored, ax=plt.subplots(1, 4)[1], show=False)
    assert user_axes[-1].get_title() == "Mean expression"
    plt.close("all")


def test_donor_trait_that_is_unbalanced_by_chance_is_no_response():
    # 5 of 6 against 1 of 6 donors have the trait: p = 0.08 by Fisher's exact test.
    rng = np.random.default_rng(0)
    population = build_populations(load_pbmc(), ["cell_type"], 500)[3]
    has_trait = [1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]
    is_trait_gene = population.profile < np.quantile(population.profile, 0.05)
    matrices = [
        simulate_counts(population, 60, 0.4, rng, np.log(30) * is_trait_gene * trait)
        for trait in has_trait
    ]
    adata = stack_matrices(matrices, donor=list("abcdefghijkl"), condition=[*"aaaaaabbbbbb"])
    dm.tl.variability(adata, "condition", reference="a", sample_key="donor")
    assert dm.get.variability_df(adata)["responder_fraction"].isna().all()
