"""The keys that results are stored under, and the checks before reading or overwriting them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from ... import __version__
from ..messages import format_option
from ..representation import Representation
from .concatenation import check_single_run

FORMAT_VERSION = 3
"""The version of the format of the results in `uns`."""
MIN_COUNT_RESULT_FORMAT = 3
"""Spreads that were measured in counts are outdated in earlier formats."""
QUALITY_KEY = "embedding_quality"
_REQUIRED_PATHS = {
    "embedding": [
        "basis",
        "params/a",
        "params/b",
        "radii/use_rep",
        "radii/n_dims",
        "radii/metric",
        "radii/n_neighbors",
    ],
    "lambda_sweep": ["scores"],
    "variability": ["ratios", "space", "params/groupby", "params/sample_key"],
}
_EMBEDDING_KEY_PATTERN = re.compile(
    r"(X_)?(umap|tsne|densmap|densne|draw_graph_\w+)", re.IGNORECASE
)
# One of these is in the `params` of each of Scanpy's `umap`, `tsne` and `draw_graph`.
_SCANPY_EMBEDDING_PARAMS = {"a", "perplexity", "layout"}


@dataclass(frozen=True)
class EmbeddingKeys:
    """The keys of one embedding. As in Scanpy, only the default name gets "X_" in `obsm`."""

    name: str
    obsm: str

    @property
    def original_radius(self) -> str:
        """The `obs` column of the radii that the embedding preserves."""
        return f"{self.name}_radius_original"

    @property
    def graph_radius(self) -> str:
        """The `obs` column of the paper's radii on a biological map, which does not show them."""
        return f"{self.name}_radius_graph"

    @property
    def embedding_radius(self) -> str:
        """The `obs` column of the radii in the embedding."""
        return f"{self.name}_radius_embedding"

    @property
    def outlier_flag(self) -> str:
        """The `obs` column that flags the outliers of a projected query."""
        return f"{self.name}_outside"

    def get_label_keys(self, column: str) -> tuple[str, str]:
        """Return the `obs` columns of a transferred label and of its confidence."""
        return f"{self.name}_{column}", f"{self.name}_{column}_confidence"


def is_scdensmap_result(adata: AnnData, key: str, tool: str = "embedding") -> bool:
    """Return whether `uns[key]` is a result of `tool`. Raise if its format is too new to read."""
    entry = adata.uns.get(key)
    if not isinstance(entry, Mapping) or "scdensmap_format" not in entry:
        return False
    if entry["scdensmap_format"] > FORMAT_VERSION:
        raise ValueError(
            f"`uns[{key!r}]` is in format {entry['scdensmap_format']}, and this version of "
            f"scdensmap reads up to format {FORMAT_VERSION}. Upgrade scdensmap to use it."
        )
    return entry.get("tool") == tool


def check_key_name(key: object) -> str:
    """Return `key`, or raise if it is not a valid name in an HDF5 or Zarr file."""
    if not isinstance(key, str) or key in {"", ".", ".."} or "/" in key:
        raise ValueError(f"{format_option('key_added')} must be a name without '/', not {key!r}.")
    return key


def check_result_key(adata: AnnData, name: object, tool: str) -> str:
    """Return `name`, or raise if a result of `tool` would overwrite unrelated data in `uns`."""
    key = check_key_name(name)
    if key not in adata.uns or is_scdensmap_result(adata, key, tool):
        return key
    if tool == "embedding" and _is_scanpy_embedding(adata, key):
        return key
    raise ValueError(
        f"`uns[{key!r}]` exists and is not a result of this tool. Pass another "
        f"{format_option('key_added')}."
    )


def _is_scanpy_embedding(adata: AnnData, key: str) -> bool:
    entry = adata.uns[key]
    if key not in adata.obsm or not isinstance(entry, Mapping) or set(entry) != {"params"}:
        return False
    return not _SCANPY_EMBEDDING_PARAMS.isdisjoint(entry["params"])


def read_result(adata: AnnData, key: str, tool: str) -> Mapping[str, Any]:
    """Return `uns[key]`, or raise if it is not a complete result of `tool`."""
    if not is_scdensmap_result(adata, key, tool):
        raise ValueError(
            f"`uns[{key!r}]` is not a result of `dm.tl.{tool}`. Run that tool first, or pass its "
            "`key_added` as `key=`."
        )
    entry = adata.uns[key]
    for path in _REQUIRED_PATHS[tool]:
        section_name, _, name = path.rpartition("/")
        section = entry.get(section_name, {}) if section_name else entry
        if name not in section:
            raise ValueError(
                f"`uns[{key!r}]` has no {name!r} entry, as happens when objects with different "
                "results are concatenated. Run the tool again on these cells."
            )
    return entry


def resolve_output_keys(adata: AnnData, default_name: str, key_added: str | None) -> EmbeddingKeys:
    """Return the keys for a new embedding, or raise if they would overwrite unrelated data."""
    name = check_result_key(adata, default_name if key_added is None else key_added, "embedding")
    keys = EmbeddingKeys(name, f"X_{name}" if key_added is None else name)
    check_obsm_replaceable(adata, keys)
    return keys


def check_obsm_replaceable(adata: AnnData, keys: EmbeddingKeys) -> None:
    """Raise if `obsm[keys.obsm]` exists and is not recognizable as an embedding.

    Call `check_result_key` first, so that any entry in `uns[keys.name]` describes an embedding.
    """
    if keys.obsm not in adata.obsm or _EMBEDDING_KEY_PATTERN.fullmatch(keys.obsm):
        return
    entry = adata.uns.get(keys.name)
    is_previous_result = isinstance(entry, Mapping) and entry.get("basis", keys.obsm) == keys.obsm
    if not is_previous_result:
        raise build_obsm_conflict_error(keys.obsm)


def build_obsm_conflict_error(obsm_key: str) -> ValueError:
    """Return the error for an output key that holds unrelated data in `obsm`."""
    return ValueError(
        f"`obsm[{obsm_key!r}]` exists and is not a result of this tool. Pass another "
        f"{format_option('key_added')}, or delete it."
    )


def find_embedding_keys(adata: AnnData, basis: str, advice: str = "") -> EmbeddingKeys:
    """Return the keys of an existing embedding. `basis` may omit the "X_" prefix.

    `advice` ends the error message if there is no such embedding. One that was concatenated from
    several runs is refused too.
    """
    keys = _match_embedding_keys(adata, basis, advice)
    result_keys = find_result_keys(adata, keys)
    if result_keys is not None:
        check_single_run(adata, result_keys.name, keys.obsm)
    return keys


def find_result_keys(adata: AnnData, keys: EmbeddingKeys) -> EmbeddingKeys | None:
    """Return the keys of the embedding or sweep that wrote `obsm[keys.obsm]`, or None."""
    if is_scdensmap_result(adata, keys.name):
        return keys
    sweep_name, _, index = keys.obsm.rpartition("_")
    if not index.isdigit() or not is_scdensmap_result(adata, sweep_name, "lambda_sweep"):
        return None
    scores = adata.uns[sweep_name].get("scores")  # Concatenation drops it if the sweeps differ.
    is_in_sweep = scores is None or keys.obsm in list(scores["basis"])
    return EmbeddingKeys(sweep_name, keys.obsm) if is_in_sweep else None


def _match_embedding_keys(adata: AnnData, basis: str, advice: str) -> EmbeddingKeys:
    if is_scdensmap_result(adata, basis) and adata.uns[basis].get("basis", "") in adata.obsm:
        return EmbeddingKeys(basis, adata.uns[basis]["basis"])
    obsm_key = next((key for key in (basis, f"X_{basis}") if key in adata.obsm), None)
    if obsm_key is None:
        modalities = list(getattr(adata, "mod", {}))
        if modalities:
            advice = f"For a modality's embedding, pass the modality: `mdata[{modalities[0]!r}]`."
        raise ValueError(
            f"There is no embedding {basis!r}: `obsm` contains {list(adata.obsm)}. {advice}".strip()
        )
    if is_scdensmap_result(adata, obsm_key) or (obsm_key == basis and obsm_key in adata.uns):
        return EmbeddingKeys(obsm_key, obsm_key)
    name = obsm_key.removeprefix("X_")
    if is_scdensmap_result(adata, name) and adata.uns[name].get("basis", obsm_key) != obsm_key:
        # The short name belongs to another embedding, as with "X_umap" and `key_added="umap"`.
        return EmbeddingKeys(obsm_key, obsm_key)
    return EmbeddingKeys(name, obsm_key)


def read_positions(adata: AnnData, keys: EmbeddingKeys) -> np.ndarray:
    """Return an embedding's positions, or raise if they are not finite."""
    return Representation(keys.obsm).read_points(adata).points


def build_result(tool: str, **content: Any) -> dict[str, Any]:
    """Return an entry for `uns`, tagged with the format, the package version and the tool."""
    return {"scdensmap_format": FORMAT_VERSION, "version": __version__, "tool": tool, **content}


def check_writable(adata: AnnData, *, copy: bool) -> None:
    """Raise if results cannot be written to `adata`. Tools call this before they compute."""
    if adata.isbacked and adata.is_view and not copy:
        raise ValueError(
            "Results cannot be stored in a view of a backed file. Call its `.to_memory()` first."
        )


def delete_obs_columns(adata: AnnData, columns: Collection[str]) -> None:
    """Delete those of `columns` that are in `obs`."""
    if adata.is_view:
        adata.obs = adata.obs.copy()  # Unlike an assignment, `del` would leave `adata` a view.
    obs: Any = adata.obs
    for column in [column for column in obs if column in columns]:
        del obs[column]


def get_output_adata(adata: AnnData, *, copy: bool) -> AnnData:
    """Return the object to write results to: `adata`, or an in-memory copy of it."""
    if not copy:
        return adata
    return adata.to_memory(copy=True) if adata.isbacked else adata.copy()
