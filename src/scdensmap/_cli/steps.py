"""Running the public tools on the input, in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

from anndata import AnnData

from .. import pp, tl
from .._io.backends import open_cpu_backend
from .._io.counts.source import CountsNotFoundError
from .._io.graph.stored import is_graph_from_representation
from .._io.messages import use_cli_flags
from .._io.options import Options
from .._io.reporting import log_notice, suppress_repeated_notices, warn_user
from .._io.representation import Representation, resolve_representation
from .._io.results import matching
from .._io.results.keys import is_scdensmap_result
from .._io.results.pilots import check_planned_ratio
from .._io.validation import check_cell_count, check_number
from .._io.variability.inputs import resolve_variability_inputs
from .._io.variability.local_conditions import resolve_local_condition_inputs
from .arguments import Analysis
from .precompilation import precompile_densmap

_DEFAULT_NEIGHBORS_KEY = "neighbors"
_ALTERNATE_NEIGHBORS_KEY = "densmap_neighbors"


@dataclass
class Steps:
    """The steps of `analysis`. Each stores its result in `adata`."""

    adata: AnnData
    analysis: Analysis
    is_report: bool = False
    """Whether to reuse matching stored results, and to need no option for data without counts."""
    _wait_for_kernels: Callable[[], None] = lambda: None

    @suppress_repeated_notices()
    def run_all(self) -> None:
        """Run the requested steps. The comparisons come first, since they check most options."""
        self._check_later_steps()
        with ExitStack() as stack:
            if self.analysis.method == "densmap" and self.analysis.device == "cpu":
                self._wait_for_kernels = stack.enter_context(
                    precompile_densmap(self.analysis.n_jobs)
                )
            self._compare_groups()
            self._compare_neighborhoods()
            if self.analysis.method:
                self._embed_cells()

    def _check_later_steps(self) -> None:
        """Reject what the embedding or the report would, because a comparison can take minutes."""
        adata, use_rep = self.adata, self.analysis.embedding_options.get("use_rep")
        has_input = _DEFAULT_NEIGHBORS_KEY in adata.uns or f"X_{self.analysis.method}" in adata.obsm
        if self.analysis.method and not has_input:
            check_cell_count(adata)
            resolve_representation(adata, use_rep, None, {})
        if (dens_lambda := self.analysis.embedding_options.get("dens_lambda", "auto")) != "auto":
            check_number("dens_lambda", dens_lambda)
        if "ratio" in self.analysis.report_options:
            check_planned_ratio(self.analysis.report_options["ratio"])

    def _compare_groups(self) -> None:
        """Run any requested comparison in the counts, or else in the representation."""
        options = self.analysis.comparison_options
        if options is None:
            return
        use_rep = self.analysis.embedding_options.get("use_rep")
        has_source = bool(options.keys() & {"use_rep", "counts_layer", "mask_var"})
        is_optional = not has_source and (self.is_report or use_rep is not None)
        with _allow_missing_counts(
            is_optional, "variability is measured in the representation, noise included"
        ):
            return self._run_comparison(options)
        use_rep = use_rep or resolve_representation(self.adata, None, None, {}).use_rep
        self._run_comparison(options | {"use_rep": use_rep})

    def _embed_cells(self) -> None:
        """Compute the embedding. The default radius is biological if there are counts."""
        options = self.analysis.embedding_options
        is_optional = "radius" not in options and "counts_layer" not in self.analysis.count_options
        with _allow_missing_counts(is_optional, "the map shows the graph's radii"):
            return self._run_embedding({"radius": "biological"} | options)
        self._run_embedding(options | {"radius": "graph"})

    def _compare_neighborhoods(self) -> None:
        """Run any requested comparison of conditions in the neighborhoods of the graph."""
        if self.analysis.neighborhood_options is None:
            return
        n_jobs = self.analysis.n_jobs
        options: dict[str, Any] = {"neighbors_key": self._neighbors_key}
        options |= self.analysis.neighborhood_options
        if self.is_report:
            with open_cpu_backend(n_jobs) as cpu:
                all_options = Options.from_call(tl.local_variability, options)
                inputs = resolve_local_condition_inputs(self.adata, all_options, cpu)
            if matching.has_matching_neighborhoods(self.adata, inputs):
                return log_notice("Using the stored neighborhoods.")
        tl.local_variability(self.adata, n_jobs=n_jobs, **options)

    @cached_property
    def _neighbors_key(self) -> str:
        return _ensure_graph(self.adata, self.analysis)

    def _run_comparison(self, options: dict[str, Any]) -> None:
        adata = self.adata
        with use_cli_flags(self.analysis.comparison_flags):
            if self.is_report and is_scdensmap_result(adata, "variability", "variability"):
                values = Options.from_call(tl.variability, options).values
                names = signature(resolve_variability_inputs).parameters.keys() & values.keys()
                inputs = resolve_variability_inputs(adata, **{name: values[name] for name in names})
                if matching.has_matching_comparison(adata, values, inputs):
                    return log_notice("Using the stored comparison.")
            tl.variability(adata, n_jobs=self.analysis.n_jobs, **options)

    def _run_embedding(self, options: dict[str, Any]) -> None:
        adata, method, n_jobs = self.adata, self.analysis.method, self.analysis.n_jobs
        count_options = self.analysis.count_options
        if self.is_report and matching.has_matching_embedding(
            adata, method, options, count_options
        ):
            return log_notice("Using the stored embedding.")
        if count_options and options["radius"] == "biological":
            # The embedding reuses this result and its options.
            tl.local_variability(
                adata, neighbors_key=self._neighbors_key, n_jobs=n_jobs, **count_options
            )
        if method == "densmap":
            options = options | {
                "neighbors_key": self._neighbors_key,
                "device": self.analysis.device,
            }
        self._wait_for_kernels()
        getattr(tl, method)(adata, n_jobs=n_jobs, **options)


@contextmanager
def _allow_missing_counts(is_optional: bool, consequence: str) -> Iterator[None]:
    """If `is_optional`, turn the error of a tool that finds no counts into a warning."""
    try:
        yield
    except ValueError as error:
        cause = error.__context__
        if not is_optional or not isinstance(cause, CountsNotFoundError):
            raise
        warn_user(f"No UMI counts were found, so {consequence}. {cause}")


def _ensure_graph(adata: AnnData, analysis: Analysis) -> str:
    """Return the key of the graph to embed. Build the graph if no stored one matches `use_rep`."""
    check_cell_count(adata)
    use_rep, n_jobs = analysis.embedding_options.get("use_rep"), analysis.n_jobs
    options = {"random_state": analysis.embedding_options.get("random_state", 0), "n_jobs": n_jobs}
    if _DEFAULT_NEIGHBORS_KEY not in adata.uns:
        conflicting_keys = sorted({"connectivities", "distances"} & set(adata.obsp))
        if conflicting_keys:
            raise ValueError(
                f"`obsp` contains {conflicting_keys} but `uns['neighbors']` is missing, and a new "
                "graph would overwrite them. Run `dm.pp.neighbors` on the file first."
            )
        resolved_rep = resolve_representation(adata, use_rep, None, {}).use_rep
        pp.neighbors(adata, use_rep=resolved_rep, **options)
        return _DEFAULT_NEIGHBORS_KEY
    if use_rep is None:
        return _DEFAULT_NEIGHBORS_KEY

    resolved_rep = Representation.from_name(adata, use_rep).use_rep
    with open_cpu_backend(n_jobs) as cpu:
        if is_graph_from_representation(adata, resolved_rep, cpu):
            return _DEFAULT_NEIGHBORS_KEY
    pp.neighbors(adata, use_rep=resolved_rep, key_added=_ALTERNATE_NEIGHBORS_KEY, **options)
    warn_user(
        f"The file's graph was not built from {resolved_rep!r}, so a new graph is embedded. It is "
        f"stored as {_ALTERNATE_NEIGHBORS_KEY!r}, and the old one is kept."
    )
    return _ALTERNATE_NEIGHBORS_KEY
