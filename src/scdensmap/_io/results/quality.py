"""Storing the result of `tl.embedding_quality`."""

from __future__ import annotations

from typing import Any

from anndata import AnnData

from ..._embedding.evaluation import Evaluation
from ..embedding.quality import QualityRequest
from .keys import QUALITY_KEY


def store_evaluation(adata: AnnData, request: QualityRequest, evaluation: Evaluation) -> None:
    """Write the scores to `uns`, and the radii of another package's embedding to `obs`."""
    keys = request.keys
    if request.original_radii is not None:
        adata.obs[keys.original_radius] = request.original_radii
        adata.obs[keys.embedding_radius] = evaluation.embedding_radii
    entry: dict[str, Any] = {**evaluation.scores, "radius": request.radius_name}
    if request.groupby is not None:
        entry |= {"groupby": request.groupby, "sizes": evaluation.size_table}
    adata.uns[QUALITY_KEY] = {**adata.uns.get(QUALITY_KEY, {}), keys.name: entry}
