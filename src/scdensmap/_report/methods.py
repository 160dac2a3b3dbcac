"""The methods text, from the options that each result stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._io.messages import format_list
from .._io.results.keys import MIN_COUNT_RESULT_FORMAT
from .._plotting.common import format_method_name
from .._variability.estimators.chunking import MAX_CELLS_PER_UNIT
from .analysis import Analysis
from .phrases import quote_name

# The last release of each format whose results do not record their version.
_UNRECORDED_VERSIONS = {1: "0.2", 2: "0.5", 3: "0.7"}


def _format_software(entry: Mapping[str, Any]) -> str:
    version = entry.get("version")
    return f"scdensmap {version or _UNRECORDED_VERSIONS[entry['scdensmap_format']] + ' or earlier'}"


def _format_adjustments(params: Mapping[str, Any]) -> list[str]:
    sentences = []
    if params.get("mask_var"):
        sentences.append(f"Only the genes in {quote_name(params['mask_var'])} were used.")
    if params.get("batch_key"):
        sentences.append(f"Cells were measured within each {quote_name(params['batch_key'])}.")
    if len(params.get("covariates", ())):
        sentences.append(f"The covariates were {', '.join(map(quote_name, params['covariates']))}.")
    return sentences


def describe_analysis(analysis: Analysis) -> str:
    """Return the methods paragraph of a result of `tl.variability`."""
    params, stored_rows = analysis.params, analysis.entry["ratios"]
    groups = f"each {quote_name(params['groupby'])}" if params["groupby"] else "all cells"
    reference = "between all pairs"
    if analysis.rows["reference"].nunique() == 1:
        reference = f"with {analysis.rows['reference_name'].iloc[0]}"
    if analysis.is_trend:
        design = f"of {groups} was regressed on {quote_name(params['trend_key'])}"
    elif params["condition_key"]:
        conditions = format_list(list(analysis.rows["condition"].unique()))
        column = quote_name(params["condition_key"])
        design = f"in {conditions} was compared {reference} ({column}), within {groups}"
    else:
        design = f"of {groups} was compared {reference}"
    sentences = [
        f"Cell-to-cell variability {design}, using {_format_software(analysis.entry)} "
        f"(tl.variability, random seed {params['random_state']}).",
        *_describe_measure(analysis),
        *_format_adjustments(params),
    ]
    if analysis.entry["scdensmap_format"] < MIN_COUNT_RESULT_FORMAT:
        replicates = quote_name(params["sample_key"]) if analysis.has_samples else "cells"
        return " ".join([*sentences, f"The replicates were {replicates}."])

    sentences.append(
        f"A group needed {params['min_cells']} cells{' in a sample' * analysis.has_samples} to be "
        f"measured, and was subsampled to at most {MAX_CELLS_PER_UNIT:,}."
    )
    sentences.append(
        f"The replicates were the levels of {quote_name(params['sample_key'])}, and log "
        "variability was tested in a linear model with standard errors clustered by sample (CR2, "
        "Bell and McCaffrey's degrees of freedom), which accounts for any pairing."
        if analysis.has_samples
        else "Log variability was tested by Welch's test with cells as the replicates, so the "
        "inference does not extend to other samples."
    )
    if "limiting_factor" in stored_rows:
        sentences.append(
            "The 95% intervals and two-sided p-values also cover the estimates in which mislabeled "
            "cells, damaged cells, ambient RNA and technical noise were balanced."
        )
    if analysis.is_trend:
        sentences.append(
            "A slope test and a scan for any change were made, and curves were fitted as splines "
            "with a horseshoe prior."
        )
    sentences.append(
        "P-values were adjusted over all comparisons by the Benjamini-Hochberg method."
    )
    if "genes" in analysis.entry:
        sentences.append(
            "Each marker's spread (Gini's mean difference) was tested in the same model, with "
            "p-values adjusted within each comparison."
            if analysis.has_markers
            else "Single genes were tested against the change that their means predict, with "
            "p-values adjusted within each comparison."
        )
    if analysis.rows["responder_fraction"].notna().any():
        sentences.append(
            "The fraction of responding cells was estimated by a mixture model of the counts of "
            "genes that were induced at least twofold."
        )
    return " ".join(sentences)


def _describe_measure(analysis: Analysis) -> list[str]:
    rows = analysis.entry["ratios"]
    space = rows["space"].iloc[0]
    if analysis.entry["scdensmap_format"] < MIN_COUNT_RESULT_FORMAT:
        return [f"It was measured in {space}."]
    if not analysis.is_from_counts:
        return [
            f"It was measured as the mean Euclidean distance of cells to their centroid in "
            f"{space}.",
            f"Depth correction: {analysis.params['depth_correction']}.",
        ]
    genes = (
        "the well-expressed genes that the compared cells share"
        if rows["top_genes"].iloc[0] == "shared"
        else "each group's own well-expressed genes"
    )
    return [
        f"It was measured in {space} as the standard deviation of log expression between cells "
        f"(the dispersion), after removing technical noise, on {genes}."
    ]


def describe_embedding(entry: Mapping[str, Any]) -> str:
    """Return the methods paragraph of an embedding."""
    params, radii = entry["params"], entry["radii"]
    dimensions = f"{radii['n_dims']} dimensions of " if radii["n_dims"] else ""
    objective = "published" if params["objective"] == "published" else "adaptive-kernel"
    subject = (
        "The reference of these projected cells was" if entry.get("projected") else "Cells were"
    )
    option = "perplexity" if "perplexity" in params else "min_dist"
    sentences = [
        f"{subject} embedded by {format_method_name(entry['method'])} (Narayan, Berger and Cho, "
        f"Nature Biotechnology 39, 2021) as implemented in {_format_software(entry)}, with its "
        f"{objective} objective, λ = {params['dens_lambda']:g}, {option} {params[option]:g} and "
        f"random seed {params['random_state']}, from {radii['n_neighbors']} neighbors (not "
        f"counting the cell itself) in {dimensions}{quote_name(radii['use_rep'])} "
        f"({radii['metric']} distance)."
    ]
    if params.get("radius") == "biological":
        sentences.append(
            "Spacing was set by the local variability, which was estimated from UMI counts "
            "after removing technical noise."
        )
    if params.get("scale_by"):
        sentences.append(f"Each {quote_name(params['scale_by'])} was drawn to scale.")
    return " ".join(sentences)


def describe_neighborhoods(entry: Mapping[str, Any]) -> str:
    """Return the methods paragraph of `tl.local_variability` with `condition_key`."""
    params = entry["params"]
    sentences = [
        f"The levels of {quote_name(params['condition_key'])} were compared with "
        f"{entry['reference']} in overlapping neighborhoods of the neighbor graph, using "
        f"{_format_software(entry)} (tl.local_variability) with the levels of "
        f"{quote_name(params['sample_key'])} as the replicates.",
        *_format_adjustments(params),
        "P-values were adjusted over all cells and conditions by the Benjamini-Hochberg method.",
    ]
    return " ".join(sentences)
