"""Storing the results of `tl.project` in the query."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.util import hash_pandas_object

from ..._projection.pipeline import Projection
from .embeddings import matches_stored_embedding, read_plot_scales, write_embedding
from .keys import EmbeddingKeys, check_obsm_replaceable, check_result_key
from .plot_scales import PlotScales


class ProjectionMetadata(NamedTuple):
    """What the query's results copy from the reference."""

    record: dict[str, Any]
    plot_scales: PlotScales | None
    """None if the reference's positions were modified after they were stored."""
    label_dtypes: dict[str, pd.CategoricalDtype]
    label_colors: dict[str, list[str]]


def _hash_rows(positions: Any) -> pd.Series:
    return hash_pandas_object(pd.DataFrame(np.asarray(positions)), index=False)


def resolve_projection_keys(
    query: AnnData, reference: AnnData, reference_keys: EmbeddingKeys, key_added: str | None
) -> EmbeddingKeys:
    """Return the slots to write. Only `key_added` allows replacing the query's own embedding."""
    keys = reference_keys if key_added is None else EmbeddingKeys(key_added, key_added)
    check_result_key(query, keys.name, "embedding")
    check_obsm_replaceable(query, keys)
    is_projected = keys.outlier_flag in query.obs
    if key_added is not None or keys.obsm not in query.obsm or is_projected:
        return keys
    # A subset of the reference holds positions from the same embedding, which may be replaced.
    query_hashes = _hash_rows(query.obsm[keys.obsm])
    if not query_hashes.isin(_hash_rows(reference.obsm[keys.obsm])).all():
        raise ValueError(
            f"`query.obsm[{keys.obsm!r}]` holds a different embedding. Pass a `key_added`, such as "
            "'X_projected', or delete that embedding."
        )
    return keys


def check_label_keys(query: AnnData, keys: EmbeddingKeys, column: str) -> None:
    """Raise a ValueError if transferring `column` would overwrite an unrelated `obs` column."""
    label_key, confidence_key = keys.get_label_keys(column)
    # An earlier transfer writes both columns, so a single one was written by something else.
    has_unrelated_column = (label_key in query.obs) != (confidence_key in query.obs)
    reserved_keys = {
        keys.original_radius,
        keys.graph_radius,
        keys.embedding_radius,
        keys.outlier_flag,
    }
    if has_unrelated_column or label_key in reserved_keys:
        raise ValueError(
            f"Writing `query.obs[{label_key!r}]` and `query.obs[{confidence_key!r}]` would "
            "overwrite a column that is not a transferred label. Pass another `key_added`."
        )


def read_metadata(
    reference: AnnData,
    keys: EmbeddingKeys,
    positions: np.ndarray,
    labels: Mapping[str, pd.Categorical],
) -> ProjectionMetadata:
    """Return the metadata of the reference's embedding, whose current positions are `positions`."""
    record = {**deepcopy(reference.uns[keys.name]), "projected": True}
    record.pop("sizes", None)  # the group sizes describe the reference's cells
    is_unmodified = matches_stored_embedding(reference, keys, positions)
    return ProjectionMetadata(
        record,
        plot_scales=read_plot_scales(reference, keys) if is_unmodified else None,
        label_dtypes={column: values.dtype for column, values in labels.items()},
        label_colors={
            column: list(reference.uns[f"{column}_colors"])
            for column in labels
            if f"{column}_colors" in reference.uns
        },
    )


def store_projection(
    query: AnnData, keys: EmbeddingKeys, projection: Projection, metadata: ProjectionMetadata
) -> None:
    """Store the positions, radii, outlier flags and labels. Outliers get no label."""
    biological_radii = projection.biological_radii
    original_radii = projection.radii if biological_radii is None else biological_radii
    radii = (original_radii, projection.embedding_radii)
    write_embedding(query, keys, projection.positions, radii, metadata.record, metadata.plot_scales)
    if biological_radii is not None:
        query.obs[keys.graph_radius] = projection.radii
    query.obs[keys.outlier_flag] = projection.is_outlier
    for column, labels in projection.labels.items():
        label_key, confidence_key = keys.get_label_keys(column)
        codes = np.where(projection.is_outlier, -1, labels.codes)
        query.obs[label_key] = pd.Categorical.from_codes(codes, dtype=metadata.label_dtypes[column])
        query.obs[confidence_key] = np.where(codes < 0, np.nan, labels.confidence)
        if column in metadata.label_colors:
            query.uns[f"{label_key}_colors"] = metadata.label_colors[column]
