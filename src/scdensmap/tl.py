"""Tools: embeddings, their scores, projection, and tests of variability."""

from ._io.accessors import accept_accessors
from ._tools.densmap import densmap
from ._tools.densne import densne
from ._tools.embedding_quality import embedding_quality
from ._tools.lambda_sweep import lambda_sweep
from ._tools.local_variability import local_variability
from ._tools.project import project
from ._tools.variability import variability

__all__ = [
    "densmap",
    "densne",
    "embedding_quality",
    "lambda_sweep",
    "local_variability",
    "project",
    "variability",
]
accept_accessors(globals())
