"""Options take their defaults from the tool's signature, and warnings point at the caller."""

from pathlib import Path

import pytest
from scipy.sparse import csr_array

import scdensmap as dm
from scdensmap._io.options import Options
from scdensmap._io.representation import Representation
from tests.helpers import make_mixture_adata

PACKAGE_DIRECTORY = Path(dm.__file__).parent


def test_options_fill_in_signature_defaults():
    options = Options.from_call(dm.tl.densne, {"adata": object(), "maxiter": 5})
    assert options["maxiter"] == 5
    assert options["perplexity"] == 30
    assert "adata" not in options.values


def test_options_reject_unknown_name():
    with pytest.raises(TypeError, match="min_dist"):
        Options.from_call(dm.tl.densne, {"min_dist": 0.5})


def test_unused_option_warning_names_only_changed_options():
    options = Options.from_call(dm.tl.densne, {"perplexity": 30, "metric": "cosine"})
    with pytest.warns(UserWarning, match=r"^`metric` has no effect"):
        options.warn_unused(["perplexity", "n_pcs", "metric"], "the graph is stored")


@pytest.mark.parametrize(
    "filename", ["<doctest scdensmap._tools.densmap[0]>", f"{PACKAGE_DIRECTORY}_analysis.py"]
)
def test_warning_is_attributed_to_calling_line(filename):
    code = compile("\ndm.pp.neighbors(adata, n_neighbors=50)", filename, "exec")
    # A doctest runs with the globals of the module that it documents.
    namespace = {"__name__": "scdensmap._tools.densmap", "dm": dm}
    namespace["adata"] = make_mixture_adata()[:20].copy()
    with pytest.warns(UserWarning, match="lowered") as warning_records:
        exec(code, namespace)
    assert [(record.filename, record.lineno) for record in warning_records] == [(filename, 2)]


def test_densmap_with_default_options_does_not_densify_sparse_points(monkeypatch):
    adata = make_mixture_adata()
    adata.obsm["X_pca"] = csr_array(adata.obsm["X_pca"])
    monkeypatch.setattr(Representation, "read_coordinates", lambda *_: pytest.fail("points read"))
    dm.tl.densmap(adata, maxiter=5)
