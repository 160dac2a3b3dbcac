"""The options and the messages of the `scdensmap` command."""

import os
import subprocess
import sys
from io import StringIO
from unittest.mock import Mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from scdensmap._cli import pipeline
from scdensmap._io.counts import source
from scdensmap._io.messages import format_option
from tests.biological_maps import make_count_adata
from tests.cli.helpers import read_adata, run_command
from tests.helpers import (
    compute_expected_radii,
    compute_purity,
    get_original_radii,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
)
from tests.simulators.counts import load_pbmc
from tests.simulators.designs import CellSource, simulate_confounded_batch


def test_demo_writes_plot(tmp_path, capsys):
    assert run_command("demo", "--plot", tmp_path / "demo.png") == 0
    assert plt.imread(tmp_path / "demo.png").std() > 0.05
    report = capsys.readouterr().out
    assert "densmap" in report
    assert 'radius="biological"' in report


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_count_options_reach_local_variability(input_path, output_path, method):
    adata = make_count_adata()
    adata.layers["spliced"] = adata.X.copy()
    adata.write_h5ad(input_path)
    options = f"--method {method} --radius biological --batch-key half --counts-layer spliced"
    assert run_command("embed", input_path, "-o", output_path, *options.split()) == 0
    result = read_adata(output_path)
    dm.tl.local_variability(adata, batch_key="half", counts_layer="spliced")
    assert result.uns[method]["params"]["radius"] == "biological"
    assert result.uns["local_variability"]["params"] == adata.uns["local_variability"]["params"]
    expected_radii = 2 * np.log(adata.obs["local_variability"])
    np.testing.assert_allclose(get_original_radii(result, method), expected_radii, rtol=1e-5)
    assert f"{method}_radius_graph" in result.obs


@pytest.mark.parametrize(("method", "dens_lambda"), [("densmap", 0.5), ("densne", 0)])
def test_seed_and_lambda_reach_embedding(input_path, output_path, method, dens_lambda):
    options = ["--method", method, "--seed", 3, "--lambda", dens_lambda]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0
    expected = read_adata(input_path)
    getattr(dm.tl, method)(expected, random_state=3, dens_lambda=dens_lambda)
    key = f"X_{method}"
    np.testing.assert_array_equal(read_adata(output_path).obsm[key], expected.obsm[key])


def test_use_rep_with_groupby_searches_for_counts_once(input_path, output_path, monkeypatch):
    make_count_adata().write_h5ad(input_path)
    search = Mock(wraps=source.list_candidate_matrices)
    monkeypatch.setattr(source, "list_candidate_matrices", search)
    options = ["--use-rep", "X_pca", "--groupby", "group"]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0
    assert search.call_count == 1


def test_corrected_graph_error_names_batch_flag(input_path, output_path, capsys):
    adata = make_count_adata()
    adata.obsm["X_harmony"] = adata.obsm["X_pca"] + 1  # no longer a PCA
    dm.pp.neighbors(adata, use_rep="X_harmony")
    adata.write_h5ad(input_path)
    assert run_command("embed", input_path, "-o", output_path, "--radius", "biological") == 1
    assert "Pass --batch-key." in capsys.readouterr().err


def test_missing_gpu_extra_prints_one_line_error(input_path, output_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert run_command("embed", input_path, "-o", output_path, "--device", "cuda") == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert "--device 'cuda' needs cupy" in error_line
    assert not output_path.exists()


def test_missing_cache_directory_error_names_environment_variable():
    # This locator fails without NUMBA_CACHE_DIR, as all of them do if nothing is writable.
    variables = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-m", "scdensmap", "demo"]
    process = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert process.returncode == 1
    (error_line,) = process.stderr.splitlines()
    assert "NUMBA_CACHE_DIR" in error_line


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "scdensmap", "embed", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--groupby" in process.stdout
    assert "numpy" not in process.stderr


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("n_jobs", "--threads"),
        ("use_rep", "--use-rep"),
        ("device", "--device"),
        ("scale_by", "--scale-by"),
        ("groupby", "--groupby"),
        ("sample_key", "--sample-key"),
        ("batch_key", "--batch-key"),
        ("mask_var", "--mask-var"),
        ("gene_symbols", "--gene-symbols"),
        ("condition_key", "--condition-key"),
        ("reference", "--reference"),
        ("covariates", "--covariates"),
        ("trend_key", "--trend-key"),
        ("counts_layer", "--counts-layer"),
        ("random_state", "--seed"),
        ("dens_lambda", "--lambda"),
        ("min_cells", "`min_cells` (in Python only)"),
    ],
)
def test_error_message_names_cli_flag(parameter, expected, capsys, monkeypatch):
    def raise_option_error(*_, **__):
        raise ValueError(format_option(parameter))

    monkeypatch.setattr(pipeline, "embed_file", raise_option_error)
    assert run_command("embed", "in.h5ad", "-o", "out.h5ad") == 1
    assert capsys.readouterr().err == f"scdensmap: {expected}\n"
    assert format_option(parameter) == f"`{parameter}`"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--reference a", "--reference needs --groupby"),
        ("--condition-key dose --sample-key donor", "pass their column as --groupby instead"),
        ("--batch-key batch", "--batch-key needs --groupby or --radius biological"),
        ("--radius biological --sample-key donor", "--sample-key needs --groupby"),
        ("--device cuda --method densne", "--device cuda needs --method densmap"),
        ("--gene-table genes.tsv", "--gene-table needs --groupby"),
        ("--neighborhoods --condition-key a", "needs --condition-key and --sample-key"),
        ("--lambda high", "--lambda: must be a number or auto"),
    ],
)
def test_incompatible_options_exit_with_usage_error(options, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command("embed", "in.h5ad", "-o", "out.h5ad", *options.split())
    assert expected in capsys.readouterr().err


def test_comparison_options_are_passed_to_variability(tmp_path, output_path, capsys):
    adata, _ = simulate_confounded_batch(CellSource(load_pbmc(), 300), np.random.default_rng(0))
    adata.obs["case"] = adata.obs["group"]
    adata.obs["group"] = "T"
    adata.layers["custom"] = adata.X
    adata.X = None
    adata.obsm["X_pca"], adata.obsm["X_scVI"] = np.random.default_rng(0).random((2, adata.n_obs, 5))
    input_path = tmp_path / "in.h5ad"
    adata.write_h5ad(input_path)
    arguments = ["embed", input_path, "-o", output_path, "--groupby", "group"]
    arguments += ["--condition-key", "case", "--reference", "1"]
    arguments += ["--sample-key", "donor", "--covariates", "batch", "age"]

    assert run_command(*arguments) == 1
    assert "--counts-layer" in capsys.readouterr().err
    assert run_command(*arguments, "--counts-layer", "custom", "--use-rep", "X_scVI") == 0

    printed_table = pd.read_table(StringIO(capsys.readouterr().out))
    design = {"condition_key": "case", "sample_key": "donor", "covariates": ["batch", "age"]}
    dm.tl.variability(adata, "group", reference=1, counts_layer="custom", **design)
    expected_ratios = dm.get.variability_df(adata)["ratio"]
    np.testing.assert_allclose(printed_table["ratio"], expected_ratios, rtol=1e-3)


def test_batch_and_gene_options_are_passed_to_variability(tmp_path, output_path):
    adata = load_pbmc()[:600].copy()
    adata.obs["library"] = np.arange(adata.n_obs) % 2
    adata.obsm["X_pca"] = np.random.default_rng(0).random((adata.n_obs, 5))
    adata.var["is_used"] = np.arange(adata.n_vars) % 2 == 0
    adata.var["label"] = adata.var_names
    adata.write_h5ad(tmp_path / "in.h5ad")
    arguments = ["embed", tmp_path / "in.h5ad", "-o", output_path, "--groupby", "cell_type"]
    arguments += ["--batch-key", "library", "--mask-var", "is_used", "--gene-symbols", "label"]
    assert run_command(*arguments) == 0
    params = read_adata(output_path).uns["variability"]["params"]
    expected = {"batch_key": "library", "mask_var": "is_used", "gene_symbols": "label"}
    assert {name: params[name] for name in expected} == expected


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_scale_by_validates_column_and_scales_groups(input_path, output_path, capsys, method):
    arguments = ["embed", input_path, "-o", output_path, "--method", method]
    assert run_command(*arguments, "--scale-by", "missing") == 1
    assert "--scale-by must be a column" in capsys.readouterr().err
    assert run_command(*arguments, "--scale-by", "type") == 0
    size_table = read_adata(output_path).uns[method]["sizes"]
    assert np.ptp(np.log(size_table["drawn_spread"] / size_table["true_spread"])) < 0.1


# The command prints this warning to stderr, where the test checks it.
@pytest.mark.filterwarnings("always:The file's graph was not built from")
def test_use_rep_builds_new_graph_and_preserves_stored_graph(tmp_path, output_path, capsys):
    adata = make_mixture_adata()
    points, labels = simulate_mixture(seed=1)
    adata.obsm["X_harmony"] = points
    input_path = tmp_path / "in.h5ad"
    adata.write_h5ad(input_path)

    assert run_command("embed", input_path, "-o", output_path, "--use-rep", "X_harmony") == 0
    assert "old one is kept" in capsys.readouterr().err
    result = read_adata(output_path)
    assert compute_purity(result.obsm["X_densmap"], labels).mean() > 0.95
    expected_radii = compute_expected_radii(points)
    np.testing.assert_allclose(get_original_radii(result), expected_radii, atol=0.01)
    expected_weights = make_graph_adata(points).obsp["connectivities"]
    assert abs(result.obsp["densmap_neighbors_connectivities"] - expected_weights).max() < 1e-3
    assert (result.obsp["connectivities"] != adata.obsp["connectivities"]).nnz == 0

    pca_output_path = tmp_path / "pca.h5ad"
    assert run_command("embed", input_path, "-o", pca_output_path, "--use-rep", "X_pca") == 0
    assert set(read_adata(pca_output_path).obsp) == set(adata.obsp)


@pytest.mark.filterwarnings("always:The file's graph was not built from")
@pytest.mark.parametrize("use_rep", [None, "X_pca"])
def test_variability_uses_counts_unless_requested_otherwise(input_path, output_path, use_rep):
    adata = make_count_adata()
    adata.obsm["X_harmony"] = np.random.default_rng(0).random((adata.n_obs, 5))
    adata.write_h5ad(input_path)
    options = ["--use-rep", "X_harmony", "--groupby", "group"]
    if use_rep:
        options += ["--variability-use-rep", use_rep]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0
    result = read_adata(output_path)
    assert result.uns["densmap_neighbors"]["params"]["use_rep"] == "X_harmony"
    expected = dm.get.variability_df(dm.tl.variability(adata, "group", use_rep=use_rep, copy=True))
    table = dm.get.variability_df(result)
    assert table["space"].str.startswith(use_rep or "counts").all()
    np.testing.assert_allclose(table["ratio"], expected["ratio"])


@pytest.mark.filterwarnings("always:No UMI counts were found")
def test_variability_without_counts_uses_embedded_representation(input_path, output_path, capsys):
    arguments = ["embed", input_path, "-o", output_path, "--groupby", "type"]
    assert run_command(*arguments) == 1
    assert "pass --variability-use-rep" in capsys.readouterr().err
    assert run_command(*arguments, "--use-rep", "X_pca") == 0
    output = capsys.readouterr()
    assert "No UMI counts were found" in output.err
    assert set(pd.read_table(StringIO(output.out))["space"]) == {"X_pca, noise included"}
