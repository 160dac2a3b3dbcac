"""Count the false positives of screens whose groups are random draws of real cells.

    python -m benchmarks.null_screens DIRECTORY [--groups 90]

The control is the whole population, of at most 2,000 cells. `DIRECTORY` holds the count files.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array, vstack

from benchmarks import harness
from tests.helpers import run_variability
from tests.simulators.counts import thin_counts

_MAX_CONTROL_CELL_COUNT = 2000
_KANG, _HEART = "kang2018_counts.h5ad", "litvinukova2020_heart_counts.h5ad"
_MONOCYTES = "condition == 'ctrl' and cell_type == 'CD14 Mono'"
_T_CELLS = "condition == 'ctrl' and cell_type.str.contains('CD4|T act')"
_ENDOTHELIUM = "cell_type == 'Endothelial'"


class NullScreen(NamedTuple):
    """A population, and how groups are drawn from it."""

    title: str
    file_name: str
    query: str | None = None
    """Selects the population from `obs`."""
    group_sizes: tuple[int, ...] = (25, 50, 100)
    depth_fraction: float = 1
    """The groups are downsampled to this fraction of their counts."""
    batch_key: str | None = None
    sample_key: str | None = None


_SCREENS = [
    NullScreen("Kang's control CD14 monocytes", _KANG, _MONOCYTES),
    NullScreen("The same, groups at 30% depth", _KANG, _MONOCYTES, (50, 100, 200), 0.3),
    NullScreen("The same, 12 random batches", _KANG, _MONOCYTES, batch_key="random_batch"),
    NullScreen("The same, 4 random samples", _KANG, _MONOCYTES, (125,), sample_key="random_sample"),
    NullScreen("Kang's control CD4 and activated T cells", _KANG, _T_CELLS),
    NullScreen("Tung's iPSCs, from 3 individuals", "tung2017_ipsc_counts.h5ad"),
    NullScreen("Heart endothelium, cells and nuclei", _HEART, _ENDOTHELIUM),
    NullScreen(
        "The same, with the source as `batch_key`", _HEART, _ENDOTHELIUM, batch_key="source"
    ),
    NullScreen("Heart endothelium, nuclei only", _HEART, f"{_ENDOTHELIUM} and source == 'Nuclei'"),
    NullScreen("The heart's 4 types together", _HEART),
    NullScreen("Packer's ciliated neurons", "packer2019_ciliated_counts.h5ad"),
    NullScreen("PBMC 3k, all types together", "pbmc3k_counts.h5ad"),
]


def _draw_groups(population: AnnData, screen: NullScreen, group_count: int) -> AnnData:
    """Return the control, whose `obs["group"]` is 0, and the null groups."""
    rng = np.random.default_rng(0)
    control = rng.permutation(population.n_obs)[:_MAX_CONTROL_CELL_COUNT]
    sizes = list(islice(cycle(screen.group_sizes), group_count))
    drawn = np.concatenate([rng.choice(control, size, replace=False) for size in sizes])
    counts = csr_array(population.X)
    obs = population.obs.iloc[np.concatenate([control, drawn])].reset_index(drop=True)
    obs = obs.rename(index=str).assign(
        group=np.repeat(np.arange(group_count + 1).astype(str), [len(control), *sizes]),
        random_batch=rng.integers(12, size=len(obs)).astype(str),
        random_sample=rng.integers(4, size=len(obs)).astype(str),
    )
    drawn_counts = thin_counts(counts[drawn], screen.depth_fraction, rng)
    return AnnData(vstack([counts[control], drawn_counts], format="csr"), obs, population.var)


def iterate_rows(directory: Path, group_count: int) -> Iterator[harness.Row]:
    """Yield a row for each screen."""
    for screen in _SCREENS:
        population = ad.read_h5ad(directory / screen.file_name)
        if screen.query:
            population = population[population.obs.eval(screen.query).to_numpy()]
        table = run_variability(
            _draw_groups(population, screen, group_count),
            reference="0",
            batch_key=screen.batch_key,
            sample_key=screen.sample_key,
        )
        table = table.assign(
            is_tested=table["pval"].notna(),
            is_positive=table["pval"] < 0.05,
            is_discovery=table["pval_adj"] < 0.05,
        )
        by_measure = table.groupby("measure")
        sums = by_measure[["is_tested", "is_positive", "is_discovery"]].sum()
        results = sums.assign(ratio=by_measure["ratio"].median()).loc[
            ["dispersion", "local_radius"]
        ]
        yield {
            "Population": screen.title,
            "Cells per group": ", ".join(map(str, screen.group_sizes)),
            f"Tested, of {group_count}": harness.format_numbers(results["is_tested"], "d"),
            "Median ratio": harness.format_numbers(results["ratio"], ".2f"),
            "`pval` < 0.05": harness.format_numbers(results["is_positive"], "d"),
            "`pval_adj` < 0.05": harness.format_numbers(results["is_discovery"], "d"),
        }


def main() -> None:
    """Print a Markdown table. An entry is "dispersion / local radius"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--groups", type=int, default=90, help="the number of null groups")
    args = parser.parse_args()
    harness.print_table(iterate_rows(args.directory, args.groups))


if __name__ == "__main__":
    main()
