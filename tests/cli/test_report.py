"""The subcommands `report` and `compare`, and the reuse of stored results."""

import sys
from io import StringIO

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import scdensmap as dm
from scdensmap._cli import pipeline
from scdensmap._cli.arguments import parse_command
from scdensmap._cli.steps import Steps
from tests.biological_maps import make_biological_map, make_count_adata
from tests.cli.helpers import run_command
from tests.helpers import make_mixture_adata
from tests.simulators.counts import build_populations, load_pbmc
from tests.simulators.neighborhoods import simulate_conditions

NEIGHBORHOOD_FLAGS = "--neighborhoods --condition-key condition --sample-key donor"


def save_and_load(adata, path):
    adata.write_h5ad(path)
    return ad.read_h5ad(path)


def is_reused(adata, key, flags):
    """Return whether the steps of `scdensmap report` keep the entry `uns[key]`."""
    entry = adata.uns[key]
    command = parse_command(["report", "in.h5ad", "-o", "out.html", *flags.split()])
    Steps(adata, command.options["analysis"], is_report=True).run_all()
    return adata.uns[key] is entry


@pytest.fixture
def skip_embedding(monkeypatch):
    monkeypatch.setattr(Steps, "_embed_cells", lambda _: None)


def test_compare_writes_tables_and_no_object(input_path, tmp_path, capsys):
    adata = make_count_adata()
    adata.write_h5ad(input_path)
    gene_path, table_path = tmp_path / "genes.tsv", tmp_path / "table.tsv"
    arguments = ["compare", input_path, "--groupby", "group"]
    assert run_command(*arguments, "--gene-table", gene_path) == 0
    printed_text = capsys.readouterr().out
    dm.tl.variability(adata, "group", genes=True)
    for source, read_table in (
        (StringIO(printed_text), dm.get.variability_df),
        (gene_path, dm.get.variability_genes_df),
    ):
        np.testing.assert_allclose(pd.read_table(source)["ratio"], read_table(adata)["ratio"])

    assert run_command(*arguments, "--genes", "--table", table_path) == 0
    assert not capsys.readouterr().out
    assert table_path.read_text("utf-8") == printed_text
    assert set(tmp_path.iterdir()) == {input_path, gene_path, table_path}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("report in.h5ad -o in.h5ad --force", "must end in .html"),
        ("compare in.h5ad --groupby type --table in.h5ad --force", "must end in .tsv"),
        ("compare in.h5ad --groupby type --table a.tsv --gene-table ./a.tsv", "different files"),
        ("compare in.h5ad --groupby type --gene-table old.tsv", "Pass --force"),
    ],
)
def test_unsafe_output_path_is_refused(input_path, arguments, expected, capsys, monkeypatch):
    monkeypatch.chdir(input_path.parent)
    input_path.with_name("old.tsv").write_text("old")
    contents = {path: path.read_bytes() for path in input_path.parent.iterdir()}
    assert run_command(*arguments.split()) == 1
    assert expected in capsys.readouterr().err
    assert {path: path.read_bytes() for path in input_path.parent.iterdir()} == contents


def test_report_from_counts_draws_biological_map(input_path, tmp_path):
    adata = make_count_adata()
    ad.AnnData(adata.X, adata.obs, obsm=dict(adata.obsm)).write_h5ad(input_path)
    input_bytes, report_path = input_path.read_bytes(), tmp_path / "report.html"
    options = ["--groupby", "group", "--title", "Pilot <1>"]
    assert run_command("report", input_path, "-o", report_path, *options) == 0
    page = report_path.read_text("utf-8")
    assert "<title>Pilot &lt;1&gt;</title>" in page
    assert "biological map" in page.lower()
    assert "tl.variability" in page
    assert input_path.read_bytes() == input_bytes
    assert set(tmp_path.iterdir()) == {input_path, report_path}


@pytest.mark.parametrize("flag", ["--lambda", "--ratio"])
def test_negative_number_is_rejected_before_comparison(input_path, flag, monkeypatch, capsys):
    monkeypatch.setattr(Steps, "_compare_groups", lambda _: pytest.fail("The comparison ran."))
    arguments = ["report", input_path, "-o", input_path.with_name("report.html"), flag, "-1"]
    assert run_command(*arguments) == 1
    assert f"{flag} must be a number" in capsys.readouterr().err


def test_missing_representation_is_rejected_before_comparison(input_path, monkeypatch, capsys):
    monkeypatch.setattr(Steps, "_compare_groups", lambda _: pytest.fail("The comparison ran."))
    ad.AnnData(make_count_adata().X).write_h5ad(input_path)
    assert run_command("report", input_path, "-o", input_path.with_name("report.html")) == 1
    assert "`sc.pp.pca(adata)` on log-normalized data" in capsys.readouterr().err


@pytest.mark.filterwarnings("always:No UMI counts were found")
def test_report_without_counts_uses_representation(input_path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sc.settings, "logfile", sys.stderr)
    adata = make_mixture_adata()
    adata.obs["half"] = np.where(np.arange(adata.n_obs) % 2, "odd", "even")
    adata.write_h5ad(input_path)
    arguments = ["report", input_path, "-o", tmp_path / "report.html"]
    assert run_command(*arguments, "--radius", "biological") == 1
    assert "UMI counts" in capsys.readouterr().err
    arguments += ["--groupby", "type", "--condition-key", "half", "--table", tmp_path / "table.tsv"]
    assert run_command(*arguments) == 0
    messages = capsys.readouterr().err
    assert "the map shows the graph's radii" in messages
    assert messages.count("is the baseline") == 1
    assert set(pd.read_table(tmp_path / "table.tsv")["space"]) == {"X_pca, noise included"}


def test_failed_table_leaves_no_other_output(input_path, output_path, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pipeline, "_write_table", raise_disk_full)
    options = ["--groupby", "type", "--variability-use-rep", "X_pca"]
    options += ["--table", output_path.with_name("table.tsv")]
    assert run_command("embed", input_path, "-o", output_path, *options) == 1
    assert "table.tsv could not be written" in capsys.readouterr().err
    assert list(input_path.parent.iterdir()) == [input_path]


@pytest.mark.usefixtures("skip_embedding")
@pytest.mark.parametrize(
    ("stored_options", "flags", "expected"),
    [
        ({}, "", True),
        ({"genes": True, "reference": "a"}, "--reference a", True),
        ({"condition_key": "half"}, "--condition-key half", True),
        ({"use_rep": "X_pca"}, "--variability-use-rep X_pca", True),
        ({"use_rep": "X_pca", "n_pcs": 5}, "--variability-use-rep X_pca", False),
        ({"use_rep": "X_pca"}, "", False),
        ({}, "--genes", False),
        ({}, "--seed 1", False),
        ({"batch_key": "half"}, "", False),
        ({"reference": "a"}, "", False),
        ({"groups": ["a"]}, "", False),
        ({"groups": ["a"], "reference": "b"}, "--reference b", False),
        ({"mask_obs": np.arange(900) > 0}, "", False),
        ({"mask_var": "is_used"}, "", False),
        ({"shared_genes": False}, "", False),
        ({"counts_layer": "other"}, "", False),
    ],
)
def test_comparison_is_reused_only_with_equal_options(input_path, stored_options, flags, expected):
    adata = make_count_adata()
    adata.layers["other"] = adata.X.copy()
    adata.var["is_used"] = np.arange(adata.n_vars) > 0
    dm.tl.variability(adata, "group", **stored_options)
    adata = save_and_load(adata, input_path)
    assert is_reused(adata, "variability", f"--groupby group {flags}") == expected


@pytest.mark.usefixtures("skip_embedding")
def test_comparison_is_recomputed_after_values_change():
    adata = make_count_adata()
    dm.tl.variability(adata, "group", use_rep="X_pca")
    adata.obsm["X_pca"] = 2 * adata.obsm["X_pca"]
    assert not is_reused(adata, "variability", "--groupby group --variability-use-rep X_pca")
    dm.tl.variability(adata, "group")
    adata.X = adata.X[::-1]
    assert not is_reused(adata, "variability", "--groupby group")


@pytest.mark.usefixtures("skip_embedding")
def test_comparison_is_recomputed_after_labels_are_permuted():
    adata = make_count_adata()
    dm.tl.variability(adata, "group", use_rep="X_pca")
    adata.obs["group"] = np.roll(adata.obs["group"].to_numpy(), 100)
    assert not is_reused(adata, "variability", "--groupby group --variability-use-rep X_pca")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", True),
        ("--radius biological --lambda 2 --seed 0 --use-rep X_pca", True),
        ("--radius graph", False),
        ("--lambda 1", False),
        ("--batch-key half", False),
    ],
)
def test_embedding_is_reused_only_with_equal_options(input_path, flags, expected):
    adata = save_and_load(make_biological_map(), input_path)
    assert is_reused(adata, "densmap", flags) == expected


def test_embedding_is_recomputed_after_its_inputs_change():
    moved, remeasured = make_biological_map(), make_biological_map()
    moved.obsm["X_densmap"] += 1
    dm.tl.local_variability(remeasured, batch_key="half")
    subset = dm.pp.neighbors(make_biological_map()[100:], copy=True)
    for adata in moved, remeasured, subset:
        assert not is_reused(adata, "densmap", "")


@pytest.mark.usefixtures("skip_embedding")
def test_neighborhoods_are_reused_until_labels_change(input_path):
    populations = build_populations(load_pbmc(), ["cell_type"], 300)[:2]
    adata = simulate_conditions(populations, [200, 100], np.random.default_rng(0), n_donors=3)
    dm.tl.local_variability(adata, condition_key="condition", sample_key="donor")
    adata = save_and_load(adata, input_path)
    assert is_reused(adata, "local_variability_ratio", NEIGHBORHOOD_FLAGS)
    adata.obs["donor"] = np.roll(adata.obs["donor"].to_numpy(), 1)
    assert not is_reused(adata, "local_variability_ratio", NEIGHBORHOOD_FLAGS)
