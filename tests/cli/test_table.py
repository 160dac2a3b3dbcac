"""The table that the command prints."""

import csv
import os
import sys
from io import BytesIO, StringIO, TextIOWrapper

import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from scdensmap._io.table_text import format_table
from tests.cli.helpers import read_adata, run_command
from tests.helpers import (
    make_mixture_adata,
)


def test_table_uses_utf8_and_lf_with_windows_stdout(tmp_path, output_path, monkeypatch):
    adata = make_mixture_adata()
    adata.obs["type"] = adata.obs["type"].cat.rename_categories(["γδ T", "b", "c"])
    input_path = tmp_path / "in.h5ad"
    adata.write_h5ad(input_path)
    stdout_buffer = BytesIO()
    monkeypatch.setattr(sys, "stdout", TextIOWrapper(stdout_buffer, "cp1252", newline="\r\n"))
    monkeypatch.setattr(os, "linesep", "\r\n")
    options = ["--groupby", "type", "--variability-use-rep", "X_pca"]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0
    assert b"\r" not in stdout_buffer.getvalue()
    assert "γδ T" in set(pd.read_table(BytesIO(stdout_buffer.getvalue()))["group"])


def test_trend_key_needs_no_groupby(input_path, output_path, capsys):
    adata = read_adata(input_path)
    adata.obs["time"] = np.linspace(0, 1, adata.n_obs)
    adata.write_h5ad(input_path)
    run_command(
        "embed",
        input_path,
        "-o",
        output_path,
        "--trend-key",
        "time",
        "--variability-use-rep",
        "X_pca",
    )
    table = pd.read_csv(StringIO(capsys.readouterr().out), sep="\t")
    assert list(table["group"]) == ["all cells"] * 2
    assert table["peak_position"].between(0, 1).all()


def test_trend_effect_is_readable_in_any_unit(input_path, output_path, capsys):
    """The standard deviation doubles over the range of the trend, by construction."""
    adata = read_adata(input_path)
    progress = np.linspace(0, 1, adata.n_obs)
    noise = np.random.default_rng(0).normal(size=(adata.n_obs, 10))
    adata.obsm["X_state"] = noise * 2 ** progress[:, None]
    adata.obs["days"], adata.obs["molar"] = 30_000 * progress, 1e-9 * progress
    adata.write_h5ad(input_path)
    for column in ("days", "molar"):
        options = ["--trend-key", column, "--variability-use-rep", "X_state", "--force"]
        assert run_command("embed", input_path, "-o", output_path, *options) == 0
        row = pd.read_table(StringIO(capsys.readouterr().out), index_col="measure").loc[
            "dispersion"
        ]
        range_fraction = (row["trend_end"] - row["trend_start"]) / adata.obs[column].max()
        assert (
            1.5 < row["range_ratio_ci_low"] < 2**range_fraction < row["range_ratio_ci_high"] < 2.3
        )


def test_labels_are_escaped_in_table_and_unchanged_in_output(input_path, output_path, capsys):
    adata = read_adata(input_path)
    labels = ["=1+1", "+/- CD4", "-Dox", "@SUM(A1)"]
    adata.obs["label"] = pd.Categorical.from_codes(np.arange(adata.n_obs) % 4, labels)
    adata.write_h5ad(input_path)
    options = ["--groupby", "label", "--reference=-Dox", "--variability-use-rep", "X_pca"]
    assert run_command("embed", input_path, "-o", output_path, *options) == 0
    table = pd.read_table(StringIO(capsys.readouterr().out))
    assert set(table["group"]) == {"'=1+1", "'+/- CD4", "'@SUM(A1)"}
    assert set(table["reference"]) == {"'-Dox"}
    assert set(dm.get.variability_df(read_adata(output_path))["reference"]) == {"-Dox"}


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_format_table_escapes_only_formulas(dtype):
    escaped = ["-1+A1", " =A1", "\t=A1", "\r=A1", "＝A1", "+1", "-", "'quoted'"]
    unchanged = ["-1", "-7.5", "CD4+", "a\t=A1", "a\n=A1", 'say "a"']
    table = pd.DataFrame({"note": pd.Series(escaped + unchanged, dtype=dtype), "value": -1e-7})
    _, *rows = csv.reader(StringIO(format_table(table), newline=""), delimiter="\t")
    expected_notes = [f"'{text}" for text in escaped] + unchanged
    assert rows == [[note, "-1e-07"] for note in expected_notes]


def test_format_table_keeps_small_effects_and_large_positions():
    table = pd.DataFrame({"ratio": [1.00002], "peak_position": [20123.5], "pval": [np.nan]})
    assert format_table(table).splitlines()[1] == "1.00002\t20123.5\t"
