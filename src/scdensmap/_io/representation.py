"""The representation: its slot, its number of dimensions, its metric and its batch shifts."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.acc import LayerAcc, MultiAcc
from scipy.sparse import csr_array, issparse

from .._backend.cpu import CpuBackend
from .._lazy import import_lazily
from .._neighbors.batches import remove_batch_shifts
from .._neighbors.metrics import (
    ANGULAR_METRICS,
    METRICS,
    orthogonalize_zero_rows,
    transform_to_euclidean,
)
from .._neighbors.points import PointSet, compute_typical_magnitude
from .backends import open_cpu_backend
from .matrices import load_array
from .messages import format_option
from .reporting import warn_unused_options
from .validation import check_integer

SKLEARN_METRICS = import_lazily("sklearn.neighbors:VALID_METRICS")

PCA_KEYS = ("X_pca", "pca")
METRIC_ALIASES = {
    "l1": "manhattan",
    "cityblock": "manhattan",
    "taxicab": "manhattan",
    "l2": "euclidean",
    "linf": "chebyshev",
    "angular": "cosine",
}
# Up to this many variables, Scanpy searches `X` instead of the PCA.
_MAX_VARIABLES_WITHOUT_PCA = 50
_MAX_VALUE_COUNT = 2**31
# Beyond this multiple of the typical magnitude, the other squared distances underflow in float32.
_MAX_RELATIVE_MAGNITUDE = 1e15


@dataclass(frozen=True)
class Representation:
    """A reference to the original space. Only the `read_` methods load its values."""

    use_rep: str
    """A key of `obsm`, "X", "layers.name", a MuData's "modality:key", or "" if unknown."""
    n_dims: int = 0
    """The number of leading columns to use, or 0 for all."""
    metric: str = "euclidean"

    @classmethod
    def from_name(cls, adata: AnnData, use_rep: object) -> Representation:
        """Return the representation that `use_rep` names, as a string or an `anndata.acc` slot."""
        match use_rep:
            case LayerAcc(k=None, scope=None):
                return cls("X")
            case LayerAcc(k=layer, scope=None):
                return cls(f"layers.{layer}")
            case MultiAcc(dim="obs", k=key, scope=None):
                return cls(key)
            case LayerAcc(scope=object(mod=modality)) | MultiAcc(scope=object(mod=modality)):
                unscoped = cls.from_name(adata, replace(use_rep, scope=None))
                return cls(f"{modality}:{unscoped.use_rep}")
        # `A.resolve` is not used because it rejects dotted keys such as "obsm.pca.harmony".
        name = str(use_rep)
        return cls(name if name in adata.obsm else name.removeprefix("obsm."))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Representation:
        """Return the representation that `to_record` described."""
        return cls(str(record["use_rep"]), int(record["n_dims"]), str(record["metric"]))

    def to_record(self) -> dict[str, Any]:
        """Return the description that is stored with a result."""
        return {"use_rep": self.use_rep, "n_dims": self.n_dims, "metric": self.metric}

    @property
    def is_known(self) -> bool:
        """Whether the slot is known. A stored graph may match no array in the object."""
        return bool(self.use_rep)

    @property
    def is_expression(self) -> bool:
        """Whether the columns are the object's variables, to which `n_pcs` does not apply."""
        return self.use_rep == "X" or self.use_rep.startswith("layers.")

    def with_batches(self, batches: np.ndarray, weights: csr_array) -> Representation:
        """Return this representation with batch shifts removed, using a batch-balanced graph."""
        return BatchCorrectedRepresentation(
            self.use_rep, self.n_dims, self.metric, batches=batches, weights=weights
        )

    def get_array(self, adata: AnnData) -> Any:
        """Return the array in the slot without loading it, or None if the slot is empty."""
        if self.use_rep in adata.obsm:
            return adata.obsm[self.use_rep]
        if self.use_rep == "X":
            return adata.X if adata.n_vars else None
        if self.use_rep.startswith("layers."):
            layers = getattr(adata, "layers", None) or {}  # a MuData has no layers
            return layers.get(self.use_rep.removeprefix("layers."))
        modality_name, _, key = self.use_rep.partition(":")
        modality = getattr(adata, "mod", {}).get(modality_name)
        if modality is None or not adata.obs_names.isin(modality.obs_names).all():
            return None
        return Representation(key).get_array(modality[adata.obs_names])

    def select_dimensions(self, array: Any) -> Any:
        """Return the first `n_dims` columns of `array`."""
        return array[:, : self.n_dims or None]

    def read_points(self, adata: AnnData, cpu: CpuBackend | None = None) -> PointSet:
        """Return the points to measure distances between. `cpu` runs any batch correction.

        Under an angular metric, the points have an extra column if any row is zero.
        """
        points, metric = self.read_coordinates(adata)
        if self.metric in ANGULAR_METRICS:
            points = orthogonalize_zero_rows(points)
        return PointSet(points, metric)

    def read_coordinates(self, adata: AnnData) -> PointSet:
        """Return the points without batch correction, and without the extra column for zero rows.

        Unlike the result of `read_points`, they are comparable between two objects.
        """
        array = self.get_array(adata)
        self._check_array(adata, array)
        points = self.select_dimensions(load_array(array))
        points = np.asarray(points.toarray() if issparse(points) else points)
        points, metric = transform_to_euclidean(self._convert_to_float(points), self.metric)
        return PointSet(points, metric)

    def _convert_to_float(self, points: np.ndarray) -> np.ndarray:
        """Return `points` as float32 or float64. Raise if distances cannot be computed in them."""
        magnitude = np.nan
        if points.dtype.kind in "biuf":
            points = points.astype(np.result_type(points.dtype, np.float32), copy=False)
            magnitude = float(np.maximum(points.max(), -points.min()))
        if not np.isfinite(magnitude):
            problem = "NaN, infinite or non-numeric values"
        elif magnitude > _MAX_RELATIVE_MAGNITUDE * compute_typical_magnitude(points):
            problem = (
                f"a value of magnitude {magnitude:.3g}, over {_MAX_RELATIVE_MAGNITUDE:g} times the "
                "typical one, which may be a fill value for missing data"
            )
        else:
            return points
        raise ValueError(
            f"The representation {self.use_rep!r} contains {problem}. Remove those cells, or "
            "recompute it."
        )

    def _check_array(self, adata: AnnData, array: Any) -> None:
        """Raise if `array` is missing or cannot be searched, without loading it."""
        subject = f"The representation {self.use_rep!r}"
        if array is None:
            cause = (
                f"{subject} is missing."
                if self.is_known
                else "The representation that the graph was built in is unknown."
            )
            raise ValueError(
                f"{cause} Pass {format_option('use_rep')}: {format_representation_choices(adata)}."
            )
        if self.metric not in METRICS and self.metric not in SKLEARN_METRICS.get("brute"):
            raise ValueError(
                f"The neighbor search does not support the graph's metric, {self.metric!r}. Run "
                f"`dm.pp.neighbors` on these cells with one of {list(METRICS)}."
            )
        min_columns = max(self.n_dims, 1)
        if len(array.shape) != 2 or array.shape[1] < min_columns:
            raise ValueError(
                f"{subject} has shape {array.shape}, but must be a matrix with {min_columns} or "
                f"more columns. Recompute it, or pass another {format_option('use_rep')} or "
                f"{format_option('n_pcs')}."
            )
        if array.shape[0] * (self.n_dims or array.shape[1]) > _MAX_VALUE_COUNT:
            raise ValueError(
                f"{subject} has over {_MAX_VALUE_COUNT:,} values. Run `sc.pp.pca(adata)` and pass "
                f"{format_option('use_rep', 'X_pca')}."
            )


@dataclass(frozen=True, kw_only=True)
class BatchCorrectedRepresentation(Representation):
    """The representation of a batch-balanced graph. Its points have each batch's shift removed."""

    batches: np.ndarray = field(compare=False)
    """Each cell's batch code."""
    weights: csr_array = field(compare=False)
    """The graph, which defines the regions within which batches are compared."""

    def read_points(self, adata: AnnData, cpu: CpuBackend | None = None) -> PointSet:
        """Return the points without their batch shifts. By default this uses all cores."""
        points, metric = super().read_points(adata)
        with open_cpu_backend(None) if cpu is None else nullcontext(cpu) as backend:
            corrected_points = remove_batch_shifts(points, self.batches, self.weights, backend)
        return PointSet(corrected_points, metric)


def _has_x(adata: AnnData) -> bool:
    return Representation("X").get_array(adata) is not None


def format_representation_choices(adata: AnnData) -> str:
    """Return the valid values of `use_rep`, for an error message."""
    modalities = getattr(adata, "mod", {})
    choices = ["X"] if not modalities and _has_x(adata) else []
    choices += [key for key in adata.obsm if key not in modalities]
    for name, modality in modalities.items():
        keys = ["X", *modality.obsm] if _has_x(modality) else modality.obsm
        choices += [f"{name}:{key}" for key in keys]
    return f"one of {choices}" if choices else "a key of `obsm`, which is currently empty"


def unwrap_scalar(value: object) -> Any:
    """Return a stored parameter as a scalar. Old files store scalars as arrays of size 1."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def read_neighbor_params(adata: AnnData, neighbors_key: str | None) -> dict[str, Any]:
    """Return `uns[neighbors_key]["params"]`, or an empty dict if it is missing."""
    record = adata.uns.get(neighbors_key or "neighbors")
    params = record.get("params") if isinstance(record, Mapping) else None
    return {key: unwrap_scalar(value) for key, value in (params or {}).items()}


def is_multimodal_graph(params: Mapping[str, Any]) -> bool:
    """Return whether `params` describe muon's graph, which combines several representations."""
    return "n_multineighbors" in params


def infer_representation(adata: AnnData, params: Mapping[str, Any]) -> Representation | None:
    """Return the representation that Scanpy would search, given a graph's `params`."""
    if is_multimodal_graph(params):
        return None
    use_rep = _infer_use_rep(adata, params)
    if use_rep is None:
        return None
    n_pcs = params.get("n_pcs")
    n_dims = 0 if n_pcs is None or Representation(use_rep).is_expression else int(n_pcs)
    metric = get_recorded_metric(params)
    return Representation(use_rep, n_dims, METRIC_ALIASES.get(metric, metric))


def get_recorded_metric(params: Mapping[str, Any]) -> str:
    """Return the metric that a graph's `params` name, or "euclidean" if they name none."""
    metric = params.get("metric")
    return metric if isinstance(metric, str) else "euclidean"


def _infer_use_rep(adata: AnnData, params: Mapping[str, Any]) -> str | None:
    if isinstance(params.get("layer"), str):
        return f"layers.{params['layer']}"
    if isinstance(params.get("use_rep"), str):
        return params["use_rep"]
    if params.get("n_pcs") == 0:
        return "X"
    pca_key = next((key for key in PCA_KEYS if key in adata.obsm), None)
    # Scanpy's rule applies only to a graph. Without `params`, an existing PCA takes precedence.
    if 0 < adata.n_vars <= _MAX_VARIABLES_WITHOUT_PCA and (params or pca_key is None):
        return "X"
    return pca_key


def resolve_representation(
    adata: AnnData, use_rep: str | None, n_pcs: int | None, params: Mapping[str, Any]
) -> Representation:
    """Return the representation for `use_rep` and `n_pcs`, with defaults from graph `params`."""
    representation = infer_representation(adata, params)
    if use_rep is not None:
        requested = Representation.from_name(adata, use_rep)
        if representation is None or representation.use_rep != requested.use_rep:
            representation = requested
    elif n_pcs == 0:
        return Representation("X")
    if representation is None:
        raise ValueError(
            "There is no representation to measure distances in. Run `sc.pp.pca(adata)` on "
            f"log-normalized data, or pass {format_option('use_rep')}: "
            f"{format_representation_choices(adata)}."
        )
    if n_pcs is None:
        return representation
    if representation.is_expression:
        reason = f"the representation is {representation.use_rep!r}, not a PCA"
        warn_unused_options({"n_pcs": n_pcs}, reason)
        return representation
    return replace(representation, n_dims=check_integer("n_pcs", n_pcs, 0))
