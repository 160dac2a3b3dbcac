"""Plots."""

from ._io.accessors import accept_accessors
from ._plotting.embedding import densmap, densne
from ._plotting.lambda_sweep import lambda_sweep
from ._plotting.radii import radii
from ._plotting.variability import variability
from ._plotting.variability_genes import variability_genes

__all__ = ["densmap", "densne", "lambda_sweep", "radii", "variability", "variability_genes"]
accept_accessors(globals())
