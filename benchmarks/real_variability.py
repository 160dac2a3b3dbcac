"""Run `tl.variability` on real data, with checks that are independent of its estimator.

    python -m benchmarks.real_variability DIRECTORY [--repeats 200]

`--repeats` is the number of label permutations. The slower checks use a fraction of it.
"""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_array

import scdensmap as dm
from benchmarks import harness
from tests.simulators.counts import stack_matrices, thin_counts

_PAIRED_DESIGN = {"condition_key": "condition", "reference": "ctrl", "sample_key": "donor"}
_MIN_UNIT_SIZE = 20


def _compute_table(adata: ad.AnnData, groupby: str, **options: object) -> pd.DataFrame:
    dm.tl.variability(adata, groupby, **options)
    return dm.get.variability_df(adata)


def _format_interval(ratio: float, ci_low: float, ci_high: float) -> str:
    return f"{ratio:.2f} ({ci_low:.2f} to {ci_high:.2f})"


def _format_group_intervals(table: pd.DataFrame, measure: str) -> pd.Series:
    rows = table[table["measure"] == measure].set_index("group")
    return rows.apply(lambda row: _format_interval(row.ratio, row.ci_low, row.ci_high), axis=1)


def _format_mean_ratio(log_ratios: list[float]) -> str:
    """Return the geometric mean ratio, with the confidence interval of a t-test."""
    interval = stats.ttest_1samp(log_ratios, 0).confidence_interval()
    return _format_interval(*np.exp([np.mean(log_ratios), interval.low, interval.high]))


def _match_gene_means(unit_counts: list[csr_array], rng: np.random.Generator) -> list[np.ndarray]:
    """Thin each of the 1,000 most expressed genes to its lowest mean among the units."""
    means = np.array([counts.mean(axis=0) for counts in unit_counts])
    genes = np.argsort(-means.min(axis=0))[:1000]
    retained_fractions = means[:, genes].min(axis=0) / means[:, genes]
    return [
        rng.binomial(counts[:, genes].toarray().astype(int), fractions)
        for counts, fractions in zip(unit_counts, retained_fractions, strict=True)
    ]


def _compute_log_sd(counts: np.ndarray, target_depth: float) -> float:
    """Return the log of the root mean variance of log-normalized counts, including noise."""
    log_expression = np.log1p(target_depth * counts / counts.sum(axis=1, keepdims=True))
    return np.log(log_expression.var(axis=0, ddof=1).mean()) / 2


def _match_means_within_donors(adata: ad.AnnData) -> tuple[ad.AnnData, dict[str, list[float]]]:
    """Return counts with equal gene means in both conditions, and each type's log SD ratios."""
    rng = np.random.default_rng(0)
    counts = csr_array(adata.X)
    cells_by_unit = adata.obs.groupby(["cell_type", "donor", "condition"], observed=True).indices
    matrices = []
    block_labels = []
    log_sd_ratios = defaultdict(list)
    for cell_type, donor in dict.fromkeys(unit[:2] for unit in cells_by_unit):
        units = [(cell_type, donor, "ctrl"), (cell_type, donor, "stim")]
        unit_cells = [cells_by_unit.get(unit, []) for unit in units]
        if min(len(cells) for cells in unit_cells) < _MIN_UNIT_SIZE:
            continue
        control, stimulated = _match_gene_means([counts[cells] for cells in unit_cells], rng)
        depth = control.sum(axis=1).mean()
        log_sd_ratio = _compute_log_sd(stimulated, depth) - _compute_log_sd(control, depth)
        log_sd_ratios[cell_type].append(log_sd_ratio)
        matrices += [csr_array(control), csr_array(stimulated)]
        block_labels += units
    label_columns = pd.DataFrame(block_labels, columns=["type", "donor", "condition"])
    return stack_matrices(matrices, **label_columns), log_sd_ratios


def compare_conditions(adata: ad.AnnData) -> list[harness.Row]:
    """Return IFN-β against control, before and after matching each gene's mean within donors."""
    table = _compute_table(adata, "cell_type", **_PAIRED_DESIGN)
    matched_adata, log_sd_ratios = _match_means_within_donors(adata)
    matched_table = _compute_table(matched_adata, "type", **_PAIRED_DESIGN)
    dispersion_rows = table[table["measure"] == "dispersion"].set_index("group")
    columns = {
        "Local radius": _format_group_intervals(table, "local_radius"),
        "Dispersion": _format_group_intervals(table, "dispersion"),
        "Adjusted p": dispersion_rows["pval_adj"].map("{:.2f}".format),
        "Dispersion, means matched": _format_group_intervals(matched_table, "dispersion"),
        "Plain SD, means matched": pd.Series(log_sd_ratios).map(_format_mean_ratio),
    }
    return pd.DataFrame(columns).fillna("–").reset_index(names="Type").to_dict("records")


def _format_range(values: pd.Series) -> str:
    return f"{values.min():.2f} to {values.max():.2f}"


def check_subsampling(kang: ad.AnnData, n_repeats: int) -> Iterator[tuple[str, str]]:
    """Yield the ratio of NK cells to naive T cells, from subsamples and from all NK cells."""
    rng = np.random.default_rng(0)
    controls = kang[kang.obs["condition"] == "ctrl"]
    reference_counts, nk_counts = (
        csr_array(controls[controls.obs["cell_type"] == name].X) for name in ("CD4 Naive T", "NK")
    )
    nk_cell_count = nk_counts.shape[0]
    subsamples = [nk_counts[rng.permutation(nk_cell_count)[:25]] for _ in range(n_repeats)]
    matrices = [reference_counts, nk_counts, *subsamples]
    adata = stack_matrices(matrices, group=range(len(matrices)))
    table = _compute_table(adata, "group", reference=0).query("measure == 'dispersion'")
    is_complete = table["group"].astype(int) == 1
    ratios = [table["ratio"][~is_complete].mean(), table["ratio"][is_complete].item()]
    yield (
        f"Kang: NK against naive T cells, with 25 NK cells / with all {nk_cell_count}",
        harness.format_numbers(ratios, ".2f"),
    )


def check_thinning(kang: ad.AnnData, n_repeats: int) -> Iterator[tuple[str, str]]:
    """Yield the range of the mean factors by which the ratios change at half depth."""
    rng = np.random.default_rng(0)

    def compute_ratios(counts: csr_array) -> pd.Series:
        table = _compute_table(ad.AnnData(counts, kang.obs), "cell_type", **_PAIRED_DESIGN)
        return table.query("measure == 'dispersion'").set_index("group")["ratio"]

    ratios = pd.DataFrame(compute_ratios(thin_counts(kang.X, 0.5, rng)) for _ in range(n_repeats))
    factors = ratios.mean() / compute_ratios(kang.X)
    yield "Kang: each type's ratio at half depth, over that at full depth", _format_range(factors)


def check_mixtures(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the spread among wells of mixed bulk RNA, within mixtures and with mixtures pooled."""
    adata = ad.read_h5ad(directory / "cellbench_rnamix_counts.h5ad")
    adata.obs["wells"] = adata.obs["mixture"].astype(str) + adata.obs["protocol"].astype(str)
    within, pooled = (
        _compute_table(adata, "mRNA_amount", reference=30, sample_key=sample_key).query(
            "measure == 'dispersion'"
        )
        for sample_key in ("wells", None)
    )
    spreads = pd.concat([within["spread"], within["spread_reference"]])
    yield "Wells of the same mixture: spread", _format_range(spreads)
    yield "Wells of all mixtures: spread", _format_range(pooled["spread"])
    yield "Wells of all mixtures: ratio of less RNA to the most", _format_range(pooled["ratio"])


def check_permuted_labels(directory: Path, n_repeats: int) -> Iterator[tuple[str, str]]:
    """Yield the false positive rate for partly paired patients, with time points permuted."""
    rng = np.random.default_rng(0)
    with np.load(directory / "sadefeldman2018_melanoma.npz") as archive:
        obs = pd.DataFrame({key: archive[key] for key in ("patient", "timepoint")})
        adata = ad.AnnData(obs=obs.rename(index=str), obsm={"X_pca": archive["X"]})
    patient_codes, patients = pd.factorize(adata.obs["patient"])
    is_first_timepoint = adata.obs["timepoint"] == adata.obs["timepoint"].iloc[0]
    options = {"reference": False, "sample_key": "patient", "use_rep": "X_pca"}
    p_values = []
    for _ in range(n_repeats):
        is_swapped = rng.random(len(patients)) < 0.5
        adata.obs["permuted"] = is_first_timepoint ^ is_swapped[patient_codes]
        table = _compute_table(adata, "permuted", **options)
        p_values.append(table.query("measure == 'dispersion'")["pval"].item())
    rate = np.mean(np.less(p_values, 0.05))
    yield f"Melanoma: p < 0.05 in {n_repeats} permutations within patients", f"{rate:.1%}"


def main() -> None:
    """Print two Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--repeats", type=int, default=200)
    args = parser.parse_args()
    kang = ad.read_h5ad(args.directory / "kang2018_counts.h5ad")
    harness.print_table(compare_conditions(kang))
    checks = chain(
        check_subsampling(kang, math.ceil(args.repeats / 4)),
        check_thinning(kang, math.ceil(args.repeats / 40)),
        check_mixtures(args.directory),
        check_permuted_labels(args.directory, args.repeats),
    )
    harness.print_table({"Check": name, "Dispersion": result} for name, result in checks)


if __name__ == "__main__":
    main()
