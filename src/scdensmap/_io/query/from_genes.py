"""Reading the expression and the loadings from which the query's PCs are computed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array, vstack

from ..._projection.coverage import CoverageStatus, measure_missing_weight, measure_shared_counts
from ..._projection.novelty import SharedExpression
from ..._projection.pca import estimate_shrinkage
from ..._projection.pipeline import QueryCells
from ..._projection.pooling import select_variable_genes
from ..._projection.preprocessing import TransformFit
from ..._projection.transforms import log_normalize
from ..counts.expression import Expression, ExpressionChunk, find_expression
from ..counts.source import MAX_SUBSET_GENE_COUNT
from ..matrices import load_array
from ..reporting import log_info, warn_user
from ..representation import PCA_KEYS, Representation
from .genes import MatchedExpression, match_expression
from .preprocessing import CountReader, Preprocessing, ReferencePca, convert_to_counts

INTEGRATION_ADVICE = (
    "Compute a joint representation of both objects, and pass it as `use_rep=`. For Harmony, "
    "concatenate them, run the PCA and Harmony on all cells, split them, and embed the reference "
    "again. For scVI or scANVI, map the query with `load_query_data`, and store its latent "
    "coordinates in `query.obsm` under the reference's key."
)
_REFERENCE_CELLS_PER_CHUNK = 5000


def _read_loadings(
    reference: AnnData, representation: Representation
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the genes with a nonzero loading, and their loadings."""
    use_rep = representation.use_rep
    varm_keys = [use_rep, "PCs", *PCA_KEYS] if use_rep in PCA_KEYS else [use_rep]
    stored: Any = next((reference.varm[key] for key in varm_keys if key in reference.varm), None)
    n_pcs = representation.n_dims or representation.get_array(reference).shape[1]
    if stored is None or stored.shape[1] < n_pcs:
        raise ValueError(
            f"The query has no {use_rep!r}. It cannot be computed from the query's genes, because "
            f"it is not a PCA with loadings in `reference.varm`. {INTEGRATION_ADVICE}"
        )
    loadings = np.nan_to_num(np.asarray(load_array(stored), np.float32)[:, :n_pcs])
    is_used = loadings.any(axis=1)
    return np.flatnonzero(is_used), loadings[is_used]


def _require_expression(adata: AnnData, parameter_name: str, use_rep: str) -> Expression:
    expression = find_expression(adata)
    if expression is None:
        raise ValueError(
            f"The query has no {use_rep!r}. To compute it, the {parameter_name} needs counts or "
            f"log-normalized expression in `X`, `raw` or a layer named 'counts'. "
            f"{INTEGRATION_ADVICE}"
        )
    return expression


def _check_missing_genes(pca_genes: pd.Index, loadings: np.ndarray, is_missing: np.ndarray) -> None:
    """Warn if the query lacks genes of the PCA, or raise if their loadings are too large."""
    coverage = measure_missing_weight(loadings, is_missing)
    if coverage.status is CoverageStatus.COMPLETE:
        return
    problem = (
        f"The query lacks {is_missing.sum():,} of the {len(pca_genes):,} genes of the reference's "
        f"PCA, such as {list(pca_genes[is_missing][:3])}, which have {coverage.fraction:.0%} of "
        "its squared loadings. This includes genes that an outer join filled with 0 or NaN, and "
        "repeated names that cannot be matched."
    )
    if coverage.status is CoverageStatus.INSUFFICIENT:
        raise ValueError(
            f"{problem} Pass the query with all its genes, named as in the reference, or recompute "
            "the reference's PCA and embedding on the shared genes."
        )
    warn_user(f"{problem} They were imputed with the reference's mean.")


def _check_fit(fit: TransformFit, reference_expression: Expression, use_rep: str) -> None:
    if fit.is_accurate:
        return
    sentences = [
        f"The query has no {use_rep!r}, and it cannot be computed from the query's genes.",
        "The reference's PCs are not those of log-normalization, the shifted CLR or Pearson "
        "residuals of its counts, with or without scaling. The best of these leaves "
        f"{fit.unexplained_variance:.0%} of the variance of the stored PCs unexplained.",
    ]
    if reference_expression.is_subset_without_depths:
        sentences.append(
            "If genes were removed after normalization, the reference needs all genes in `raw`, "
            "or each cell's total over all genes in `obs['total_counts']`."
        )
    sentences.append(
        "No other step can be repeated on the query, whether size factors from another tool, "
        "`sc.pp.regress_out` or a batch correction."
    )
    raise ValueError(" ".join([*sentences, INTEGRATION_ADVICE]))


def _build_query_reader(preprocessing: Preprocessing, expression: MatchedExpression) -> CountReader:
    """Return a reader whose totals are the query's equivalent of the reference's."""
    reader, query = preprocessing.reader, expression.query
    genes = reader.summed_genes
    # A query that is a gene subset has recorded depths, which match totals over all genes.
    if genes is None or (
        query.depths is not None
        and len(genes) == len(expression.reference.genes) > MAX_SUBSET_GENE_COUNT
        and not preprocessing.needs_counts
    ):
        if not query.is_subset_without_depths:
            return reader._replace(summed_genes=None)
    else:
        chunk = expression.reference_subsample
        coverage = measure_shared_counts(
            chunk.compute_totals(genes.intersection(query.genes)), chunk.compute_totals(genes)
        )
        if coverage.status is not CoverageStatus.INSUFFICIENT:
            return reader._replace(count_fraction=coverage.fraction)
    raise ValueError(
        "The query lacks genes that account for a large fraction of each cell's counts, so it "
        "cannot be normalized like the reference. Pass the query with all its genes, or with each "
        "cell's total over all genes in `obs['total_counts']`."
    )


def _build_shared_normalizer(
    expression: MatchedExpression,
) -> Callable[[ExpressionChunk], csr_array]:
    """Return the function from a chunk of either object to its rows of `SharedExpression`."""
    shared_genes = expression.shared_genes
    columns, target_sum = select_variable_genes(*expression.shared_counts)
    genes = shared_genes[columns]
    return lambda chunk: log_normalize(
        chunk.select_genes(genes), chunk.compute_totals(shared_genes), target_sum
    )


def _read_normalized_cells(
    expression: Expression, normalize: Callable[[ExpressionChunk], csr_array], cells: np.ndarray
) -> csr_array:
    chunks = np.array_split(cells, 1 + len(cells) // _REFERENCE_CELLS_PER_CHUNK)
    return vstack([normalize(expression.read_cells(chunk)) for chunk in chunks], format="csr")


def compute_query_pcs(
    query: AnnData, reference: AnnData, representation: Representation
) -> QueryCells:
    """Apply the reference's preprocessing to `query`, if it reproduces the reference's PCs."""
    use_rep = representation.use_rep
    var_rows, loadings = _read_loadings(reference, representation)
    reference_expression = _require_expression(reference, "reference", use_rep)
    query_expression = _require_expression(query, "query", use_rep)
    expression = match_expression(query_expression, reference_expression, reference)
    # Without the metric, the PCs are read as stored instead of normalized to unit length.
    reference_pcs = Representation(use_rep, representation.n_dims).read_points(reference)[0]
    pca = ReferencePca(reference, expression, var_rows, loadings, reference_pcs)
    is_missing = ~pca.genes.isin(expression.query.genes)
    _check_missing_genes(pca.genes, loadings, is_missing)

    preprocessing = pca.infer_preprocessing()
    _check_fit(preprocessing.fit, expression.reference, use_rep)
    transform = preprocessing.fit.transform
    log_info(f"computing PCs from {expression.query.matrix.name!r} by {transform.normalization}")
    reader = _build_query_reader(preprocessing, expression)
    scaled_expression = transform.scale_counts(preprocessing.counts)
    transform = transform.impute_genes(is_missing, scaled_expression.mean(axis=0))

    normalize = _build_shared_normalizer(expression)
    source = convert_to_counts(expression.query) if preprocessing.needs_counts else expression.query
    query_pcs = np.empty((query.n_obs, reference_pcs.shape[1]), reference_pcs.dtype)
    normalized_chunks = []
    for chunk in source.iterate_chunks():
        query_pcs[chunk.cells] = transform.compute_pcs(reader.read_counts(chunk))
        normalized_chunks.append(normalize(chunk))
    return QueryCells(
        query_pcs,
        estimate_shrinkage(scaled_expression, reference_pcs, representation.metric),
        SharedExpression(
            vstack(normalized_chunks, format="csr"),
            partial(_read_normalized_cells, expression.reference, normalize),
        ),
    )
