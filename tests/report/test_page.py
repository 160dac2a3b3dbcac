"""The page as a file: its parts, its escaping, its size and how it is written."""

import errno
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from scdensmap._report import page as page_module
from tests.helpers import ROOT, make_adata
from tests.report.helpers import (
    HOSTILE_LABELS,
    compare_conditions,
    make_hostile_study,
    make_study,
    write_page,
)

MAX_SIZE = 5_000_000


@pytest.fixture
def adata():
    return compare_conditions(make_study({"up": 1.5}))


def test_labels_stay_text_and_the_object_is_unchanged(tmp_path):
    adata = make_hostile_study()
    annotations = pickle.dumps((adata.obs, dict(adata.uns)))
    page = write_page(adata, tmp_path, title="<b>Title</b>")
    assert pickle.dumps((adata.obs, dict(adata.uns))) == annotations
    assert not plt.get_fignums()
    assert page.verdicts == dict(zip(HOSTILE_LABELS, ["higher", "unchanged", "lower"], strict=True))
    assert not {"script", "b"} & set(page.tags)
    assert f"using scdensmap {dm.__version__} (tl.variability" in page.text
    _, group_map, condition_map, *forest_plots = page.images
    assert {"ctrl", "stim"} <= set(condition_map.itertext())
    for image in group_map, *forest_plots:
        assert {label.replace("\x01", "\ufffd") for label in HOSTILE_LABELS} <= set(
            image.itertext()
        )
    assert len(forest_plots) == 2

    for name, frame in {
        "comparisons": dm.get.variability_df(adata),
        "samples": dm.get.variability_samples_df(adata),
        "power": dm.get.variability_power_df(adata),
    }.items():
        table = page.read_table(f"variability_{name}").sort_values("group", kind="stable")
        expected = frame.replace({"group": {"=1+1": "'=1+1"}}).sort_values("group", kind="stable")
        assert list(table["group"]) == list(expected["group"])
        numbers = expected.select_dtypes("float")
        np.testing.assert_allclose(table[numbers.columns], numbers, rtol=1e-9)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_released_formats_are_reported(format_version, tmp_path):
    adata = ad.read_h5ad(ROOT / "tests" / f"format_{format_version}.h5ad")
    is_outdated = format_version < 3
    with pytest.warns(UserWarning, match="or earlier") if is_outdated else nullcontext():
        page = write_page(adata, tmp_path)
    assert ("could mistake" in page.text) == is_outdated
    assert set(adata.uns["variability"]["ratios"]["group"]) <= set(page.verdicts)
    assert "nan" not in page.text.split()
    assert "left out." not in page.text
    assert ("gene sets" in page.text) == (format_version > 1)


def test_stale_result_is_flagged(adata, tmp_path):
    with pytest.warns(UserWarning, match="have changed"):
        page = write_page(adata[::2].copy(), tmp_path)
    assert page.text.index("have changed") < page.text.index("more variable in stim")


def test_incomplete_result_is_named_and_key_selects_one(adata, tmp_path):
    adata.uns["merged"] = {"scdensmap_format": 3, "tool": "variability"}
    assert "“merged” is left out" in write_page(adata, tmp_path).text
    assert "merged" not in write_page(adata, tmp_path, key=ad.acc.A.uns["variability"]).text


def test_result_without_any_ratio_says_why(tmp_path):
    page = write_page(compare_conditions(make_study({"a": 1}), min_cells=100), tmp_path)
    assert page.verdicts == {"a": "untested"}


def test_note_that_all_comparisons_share_is_listed_once(tmp_path):
    adata = make_study({"Infil. A": 1, "Infil. B": 1, "Infil. C": 1, "rare": 1})
    is_kept = (adata.obs["group"] != "rare") | (np.arange(adata.n_obs) % 40 == 0)
    dm.tl.variability(adata, "group", use_rep="X_pca", mask_obs=is_kept)
    text = write_page(adata, tmp_path).text
    assert text.count("The rest leaves out rare") == 1
    assert "All comparisons: The rest leaves out rare" in text


def test_embedding_alone_is_reported(tmp_path):
    adata = make_hostile_study()
    del adata.uns["variability"]
    page = write_page(adata, tmp_path)
    assert "No test has been run" in page.text
    assert "not biological variability" in page.text
    assert len(page.images) == 1


def replicate_groups(adata, group_count):
    """Replace the only group of the stored result by copies with random values."""
    rng = np.random.default_rng(0)
    entry = adata.uns["variability"]
    del entry["radii"]
    entry["samples"] = pd.concat([entry["samples"]] * group_count, ignore_index=True)
    copy_indices = np.arange(group_count).repeat(len(entry["samples"]) // group_count)
    entry["samples"]["row"] += 2 * copy_indices
    for name in "ratios", "units":
        row_count = len(entry[name])
        table = entry[name].iloc[np.tile(np.arange(row_count), group_count)].reset_index(drop=True)
        table["group"] = pd.Categorical.from_codes(
            np.arange(group_count).repeat(row_count), [f"guide {i}" for i in range(group_count)]
        )
        for column in table.select_dtypes("float"):
            table[column] *= rng.uniform(0.999, 1, len(table))
        entry[name] = table
    entry["ratios"].loc[entry["ratios"]["group"] == "guide 4321", ["pval", "pval_adj"]] = 1e-30


@pytest.mark.parametrize("group_count", [4400, pytest.param(100_000, marks=pytest.mark.slow)])
def test_screen_fits_the_size_limit_and_says_what_is_left_out(adata, group_count, tmp_path):
    replicate_groups(adata, group_count)
    page = write_page(adata, tmp_path)
    assert page.size < MAX_SIZE
    assert f"Of {group_count:,} comparisons, this page describes the 24" in page.text
    assert "guide 4321" in page.verdicts
    assert "guide 4321" in set(page.read_table("variability_comparisons")["group"])
    samples = page.read_table("variability_samples")
    assert (samples["group"] == "guide 4321").sum() == 16
    row_count = len(samples)
    is_complete = row_count == 16 * group_count
    assert is_complete or f"Of {16 * group_count:,} rows, only the {row_count:,}" in page.text


@pytest.mark.slow
def test_million_cells_fit_the_size_limit(tmp_path):
    rng = np.random.default_rng(0)
    n_cells = 1_000_000
    adata = make_adata(rng.normal(size=(n_cells, 2)), group=rng.integers(20, size=n_cells))
    # Labels and colors without any structure are the least compressible.
    adata.obsm["X_umap"] = rng.random((n_cells, 2))
    adata.obs["umap_radius_original"] = rng.normal(size=n_cells)
    adata.obs["group"] = adata.obs["group"].astype("category")
    dm.tl.variability(adata, "group", reference=0, use_rep="X_pca")
    page = write_page(adata, tmp_path, basis="umap")
    assert page.size < MAX_SIZE
    assert len(page.images) == 4


def test_images_beyond_their_budget_are_named(adata, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "_MAX_TOTAL_IMAGE_SIZE", 0)
    page = write_page(adata, tmp_path)
    assert not page.images
    assert "Left out to keep the page small: Overall variability" in page.text


def test_failed_write_keeps_the_existing_file(adata, tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    path.write_text("previous")

    def write_until_disk_is_full(self, content):
        self.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    with pytest.raises(OSError, match=r"report\.html could not be written, and is unchanged"):
        dm.write_report(adata, path)
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("data.h5ad", {}, r"ends in '\.html'"),
        ("missing/report.html", {}, "does not exist"),
        ("report.html", {"key": "other"}, "is not a result"),
        ("report.html", {"basis": "other"}, "no embedding 'other'"),
        ("report.html", {"ratio": 1}, "no change"),
    ],
)
def test_invalid_arguments_write_nothing(adata, file_name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dm.write_report(adata, tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())


def test_object_without_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Run `dm\.tl\.variability`"):
        dm.write_report(make_study({"a": 1}), tmp_path / "report.html")


def test_plotting_libraries_are_not_imported_before_the_call():
    code = (
        "import sys, scdensmap as dm; dm.write_report, dm.get.variability_power_df; "
        "assert not {'matplotlib', 'scdensmap._report.page'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
