"""Conversion of the arguments of `tl.project` to validated records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._backend.cpu import CpuBackend
from ..._projection.pipeline import QueryCells
from ..._projection.reference import MIN_REFERENCE_CELLS, ReferenceEmbedding
from ..labels import read_column, read_factor, to_categorical
from ..representation import Representation
from ..results.keys import (
    EmbeddingKeys,
    check_writable,
    find_embedding_keys,
    is_scdensmap_result,
    read_positions,
    read_result,
)
from ..results.projection import (
    ProjectionMetadata,
    check_label_keys,
    read_metadata,
    resolve_projection_keys,
)
from ..results.radii import read_embedding_radii, read_radius_record
from .points import read_aligned_points


class ProjectionInputs(NamedTuple):
    """The inputs of `project_cells`, and what is needed to store its result."""

    query: QueryCells
    reference: ReferenceEmbedding
    use_rep: str
    output_keys: EmbeddingKeys
    metadata: ProjectionMetadata


def _find_reference_keys(reference: AnnData, basis: str) -> EmbeddingKeys:
    keys = find_embedding_keys(reference, basis, "Run `dm.tl.densmap(reference)` first.")
    required_columns = {keys.original_radius}
    if read_radius_record(reference, keys).is_biological:
        required_columns.add(keys.graph_radius)
    if not is_scdensmap_result(reference, keys.name) or not required_columns <= set(reference.obs):
        raise ValueError(
            f"The reference's {basis!r} lacks the record or the radii that `dm.tl.densmap` and "
            "`dm.tl.densne` store. Run one of them on the reference."
        )
    return keys


def _read_radii(reference: AnnData, keys: EmbeddingKeys) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the graph's radii, and the biological radii if the embedding has them."""
    original_radii = np.asarray(reference.obs[keys.original_radius], float)
    if not read_radius_record(reference, keys).is_biological:
        return original_radii, None
    return np.asarray(reference.obs[keys.graph_radius], float), original_radii


def _read_labels(
    reference: AnnData, labels: str | Sequence[str] | None
) -> dict[str, pd.Categorical]:
    if labels is None:
        return {}
    columns = [labels] if isinstance(labels, str) else labels
    categoricals = {}
    for column in columns:
        read_factor(reference, column, "labels")  # validates the number of distinct values
        categoricals[column] = to_categorical(read_column(reference, column, "labels"))
    return categoricals


def _resolve_reference_representation(
    reference: AnnData, record: Mapping[str, Any], use_rep: str | None
) -> Representation:
    """Return the recorded representation and metric, unless `use_rep` names a different one."""
    recorded = Representation.from_record(record["radii"])
    if use_rep is None:
        return recorded
    requested = Representation.from_name(reference, use_rep)
    return recorded if requested.use_rep == recorded.use_rep else requested


def resolve_projection_inputs(
    query: AnnData,
    reference: AnnData,
    cpu: CpuBackend,
    *,
    labels: str | Sequence[str] | None,
    basis: str,
    use_rep: str | None,
    key_added: str | None,
    copy: bool,
) -> ProjectionInputs:
    """Validate the arguments of `tl.project` and read its inputs. Neither object is modified."""
    reference_keys = _find_reference_keys(reference, basis)
    if query is reference or query.n_obs == 0:
        raise ValueError(
            "`query` must be a different object from `reference`, with at least one cell."
        )
    check_writable(query, copy=copy)
    record = read_result(reference, reference_keys.name, "embedding")
    output_keys = resolve_projection_keys(query, reference, reference_keys, key_added)
    reference_labels = _read_labels(reference, labels)
    for column in reference_labels:
        check_label_keys(query, output_keys, column)

    representation = _resolve_reference_representation(reference, record, use_rep)
    points = read_aligned_points(query, reference, representation)
    graph_radii, biological_radii = _read_radii(reference, reference_keys)
    embedding = ReferenceEmbedding(
        points=points.reference,
        positions=read_positions(reference, reference_keys),
        radii=graph_radii,
        embedding_radii=read_embedding_radii(reference, reference_keys, cpu),
        n_neighbors=int(record["radii"]["n_neighbors"]),
        a=float(record["params"]["a"]),
        b=float(record["params"]["b"]),
        metric=points.metric,
        label_codes={column: values.codes for column, values in reference_labels.items()},
        biological_radii=biological_radii,
    )
    if not embedding.has_enough_cells:
        raise ValueError(
            f"`reference` needs at least {MIN_REFERENCE_CELLS} distinct cells with radii."
        )
    metadata = read_metadata(reference, reference_keys, embedding.positions, reference_labels)
    return ProjectionInputs(points.query, embedding, representation.use_rep, output_keys, metadata)
