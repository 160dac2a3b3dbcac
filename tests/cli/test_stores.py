"""The files that the command reads, and the contents of those that it writes."""

import stat
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata.acc import A

import scdensmap as dm
from scdensmap._cli.changes import find_changed_elements, take_slot_snapshot
from tests.biological_maps import make_biological_map
from tests.cli.helpers import read_adata, requires_linux, run_command, write_adata
from tests.helpers import (
    get_original_radii,
    make_mixture_adata,
    simulate_mixture,
    to_dense,
)


def read_encodings(path):
    encodings = {}

    def record_encoding(name, element):
        encodings[name] = element.attrs.get("encoding-type")

    with h5py.File(path) as file:
        file.visititems(record_encoding)
    return encodings


@pytest.mark.parametrize(("input_format", "output_format"), [("h5ad", "zarr"), ("zarr", "h5ad")])
@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_format_conversion_preserves_input(tmp_path, input_format, output_format, method, capsys):
    points, labels = simulate_mixture(200)
    adata = ad.AnnData(points, layers={"doubled": 2 * points}, uns={"note": {"a": 1}})
    adata.raw = adata.copy()
    adata.obs["type"] = labels
    adata.obs["text"] = np.array(["a", "b"] * 100, dtype=object)
    input_path = tmp_path / f"in.{input_format}"
    output_path = tmp_path / f"out.{output_format}"
    plot_path = tmp_path / "plot.pdf"
    write_adata(adata, input_path, convert_strings_to_categoricals=False)

    options = ["--method", method, "--use-rep", "X", "--plot", plot_path]
    options += ["--groupby", "type", "--variability-use-rep", "X"]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0

    result = read_adata(output_path)
    pd.testing.assert_frame_equal(result.obs[["type", "text"]], read_adata(input_path).obs)
    np.testing.assert_array_equal(result.layers["doubled"], 2 * result.raw.X)
    np.testing.assert_array_equal(result.X, points)
    assert result.uns["note"] == {"a": 1}
    assert result.obsm[f"X_{method}"].shape == (200, 2)
    assert len(dm.get.variability_df(result)) == len(capsys.readouterr().out.splitlines()) - 1
    assert set(tmp_path.iterdir()) == {input_path, output_path, plot_path}


@pytest.mark.parametrize(
    "defect", ["missing", "truncated", "text", "other hdf5", "empty store", "missing column"]
)
def test_invalid_input_prints_one_line_error(input_path, output_path, defect, capsys):
    options = []
    match defect:
        case "missing":
            input_path.unlink()
        case "truncated":
            input_path.write_bytes(input_path.read_bytes()[:3000])
        case "text":
            input_path.write_bytes(b"a,b\n1,2\n")
        case "other hdf5":
            with h5py.File(input_path, "w") as file:
                file["matrix/data"] = [1, 2]
        case "empty store":
            input_path = input_path.with_suffix(".zarr")
            input_path.mkdir()
        case "missing column":
            options = ["--groupby", "leiden"]
    assert run_command("embed", input_path, "-o", output_path, *options) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert "`groupby`" not in error_line
    assert ("leiden" if options else input_path.name) in error_line
    assert not output_path.exists()


@requires_linux
def test_h5ad_output_preserves_compression_permissions_and_encodings(tmp_path):
    mixture = make_mixture_adata()
    adata = ad.AnnData(np.ones((600, 2000), np.float32), mixture.obs, obsm=mixture.obsm)
    input_path = tmp_path / "in.h5ad"
    with ad.settings.override(allow_write_nullable_strings=False):
        adata.write_h5ad(input_path, compression="gzip")
    with h5py.File(input_path, "r+") as file:
        file.attrs["study"] = "example"
    input_path.chmod(0o600)
    original_encodings = read_encodings(input_path)
    options = ["--groupby", "type", "--variability-use-rep", "X_pca", "--force"]

    # The second run overwrites the results of the first.
    for output_path in (input_path, input_path, tmp_path / "out.h5ad"):
        assert run_command("embed", input_path, "-o", output_path, *options) == 0
        assert stat.S_IMODE(output_path.stat().st_mode) == 0o600
        output_encodings = read_encodings(output_path)
        assert original_encodings.items() <= output_encodings.items()
        assert "nullable-string-array" not in output_encodings.values()
        with h5py.File(output_path) as file:
            assert file["X"].compression == file["obsp/distances/data"].compression == "gzip"
            assert file.attrs["study"] == "example"
        assert len(dm.get.variability_df(read_adata(output_path))) == 6


def test_zarr_output_preserves_format_version_and_attributes(tmp_path):
    path = tmp_path / "in.zarr"
    ad.io.write_elem(zarr.open_group(path, mode="w", zarr_format=2), "/", make_mixture_adata())
    zarr.open_group(path, mode="r+").attrs["region"] = "cells"
    zarr.consolidate_metadata(path)
    assert run_command("embed", path, "-o", path, "--force") == 0
    assert not list(path.rglob("zarr.json"))
    assert zarr.open_group(path, mode="r").attrs["region"] == "cells"
    assert np.isfinite(get_original_radii(read_adata(path))).all()


def assert_same_elements(actual, expected):
    """Compare nested mappings, data frames, and dense or sparse arrays."""
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_index_type=False)
    elif hasattr(expected, "keys"):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same_elements(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(to_dense(actual), to_dense(expected))


def assert_same_results(actual, expected):
    for slot in ("obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns"):
        assert_same_elements(getattr(actual, slot), getattr(expected, slot))


@pytest.mark.parametrize("output_format", ["h5ad", "zarr"])
@pytest.mark.parametrize("input_format", ["h5ad", "zarr"])
def test_output_equals_python_result_with_indexed_keys(tmp_path, input_format, output_format):
    adata = make_mixture_adata()
    adata.obs["CD4/CD8"] = np.arange(adata.n_obs)
    adata.obsm["ADT/CLR"] = adata.obsm["X_pca"][:, :2].copy()
    adata.uns["gates"] = {"CD4/CD8": 1.5}
    input_path, output_path = tmp_path / f"in.{input_format}", tmp_path / f"out.{output_format}"
    write_adata(adata, input_path, compat="0.14")
    assert run_command("embed", input_path, "-o", output_path) == 0
    assert_same_results(read_adata(output_path), dm.tl.densmap(adata, copy=True))


@pytest.mark.parametrize("compat", ["0.13", "0.14"])
def test_rerun_removes_stale_results(input_path, compat):
    adata = make_biological_map()
    adata.write_h5ad(input_path, compat=compat)
    assert "densmap_radius_graph" in adata.obs
    assert run_command("embed", input_path, "-o", input_path, "--force") == 0
    dm.tl.densmap(adata)
    assert "densmap_radius_graph" not in adata.obs
    assert_same_results(read_adata(input_path), adata)


def test_result_with_slash_in_key_preserves_file_attributes(input_path, output_path):
    adata = read_adata(input_path)
    adata.obs["donor"] = pd.Categorical(np.arange(adata.n_obs) % 6)
    adata.obs["CD4/CD8"] = np.arange(adata.n_obs) % 6 / 2
    adata.write_h5ad(input_path, compat="0.14")
    with h5py.File(input_path, "r+") as file:
        file.attrs["study"] = "example"
    options = "--groupby type --sample-key donor --covariates CD4/CD8 --variability-use-rep X_pca"
    assert run_command("embed", input_path, "-o", output_path, *options.split()) == 0
    assert "CD4/CD8" in dm.get.variability_samples_df(read_adata(output_path))
    with h5py.File(output_path) as file:
        assert file.attrs["study"] == "example"


def test_conversion_preserves_stored_accessor(input_path):
    adata = read_adata(input_path)
    adata.uns["color"] = A.obs["type"]
    adata.write_h5ad(input_path, compat="0.14")
    output_path = input_path.with_suffix(".zarr")
    assert run_command("embed", input_path, "-o", output_path) == 0
    assert read_adata(output_path).uns["color"] == A.obs["type"]


@pytest.mark.parametrize("legacy_feature", ["no root encoding", "integer index"])
def test_legacy_h5ad_is_rewritten_with_its_compression(input_path, output_path, legacy_feature):
    adata = read_adata(input_path)
    adata.write_h5ad(input_path, compression="lzf")
    with h5py.File(input_path, "r+") as file:
        if legacy_feature == "no root encoding":
            file.attrs.clear()
        else:
            ad.io.write_elem(file, "obs", adata.obs.reset_index(drop=True))
    assert run_command("embed", input_path, "-o", output_path) == 0
    assert_same_results(read_adata(output_path), dm.tl.densmap(read_adata(input_path), copy=True))
    with h5py.File(output_path) as file:
        assert file["obsm/X_pca"].compression == file["obsm/X_densmap"].compression == "lzf"


def test_changed_elements_include_nested_entries():
    adata = make_mixture_adata()
    snapshot = take_slot_snapshot(adata)
    assert find_changed_elements(adata, snapshot) == []
    adata.uns["neighbors"]["params"]["n_neighbors"] = 1000
    assert find_changed_elements(adata, snapshot) == [A.uns["neighbors"]]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("output_name", ["table", "embedded"])
def test_table_within_zarr_store_is_read_and_written(tmp_path, output_name, capsys):
    store_path = tmp_path / "s.zarr"
    tables = zarr.open_group(store_path, mode="w").create_group("tables")
    ad.io.write_elem(tables, "table", make_mixture_adata())
    tables["table"].attrs["region"] = "cells"
    zarr.consolidate_metadata(store_path)
    input_path = store_path / "tables" / "table"

    assert run_command("embed", store_path, "-o", tmp_path / "out.h5ad") == 1
    assert f"Pass one that it contains: {input_path}." in capsys.readouterr().err
    assert run_command("embed", input_path, "-o", store_path / "zarr.json", "--force") == 1
    assert run_command("embed", input_path, "-o", input_path.with_name(output_name), "--force") == 0

    table = zarr.open_group(store_path, mode="r", use_consolidated=True)["tables"][output_name]
    assert table.attrs["region"] == "cells"
    assert_same_results(ad.io.read_elem(table), dm.tl.densmap(make_mixture_adata(), copy=True))


@requires_linux
def test_locked_input_is_reported_as_in_use(input_path, output_path, capsys):
    script = "import sys, h5py; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, input_path], **pipes) as process:
        process.stdout.readline()
        exit_status = run_command("embed", input_path, "-o", output_path)
        process.communicate(b"\n")
    assert exit_status == 1
    assert f"{input_path} is in use by another program" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "expected"),
    [(PermissionError(), "Permission denied"), (MemoryError(), "does not fit in memory")],
)
def test_read_error_names_its_cause(input_path, output_path, error, expected, capsys, monkeypatch):
    def raise_error(_path):
        raise error

    monkeypatch.setattr(ad, "read_h5ad", raise_error)
    assert run_command("embed", input_path, "-o", output_path) == 1
    assert expected in capsys.readouterr().err
