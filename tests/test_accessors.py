"""Each parameter that names a slot takes an accessor, and a path under Scanpy's preset."""

import pickle
import re
from inspect import Parameter, signature

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A

import scdensmap as dm
from scdensmap._io.accessors import SLOT_KINDS
from tests.biological_maps import make_count_adata
from tests.helpers import make_adata, take_snapshot
from tests.plotting.helpers import get_figure_text

NAMESPACES = ("pp", "tl", "get", "pl")
FUNCTIONS = {
    f"{namespace}.{name}": getattr(getattr(dm, namespace), name)
    for namespace in NAMESPACES
    for name in getattr(dm, namespace).__all__
}
# Parameters that take strings, but not the name of a slot.
NON_SLOT_PARAMETERS = {"conditions", "gene_sets", "group", "groups", "metric", "reference"}


@pytest.fixture
def version_2_preset(monkeypatch):
    # Assignment would require optional packages, for functions that these tests do not call.
    monkeypatch.setitem(vars(sc.settings), "preset", sc.Preset.ScanpyV2Preview)


@pytest.fixture(params=["accessor", "path"])
def refer_to(request):
    """Return a function that converts a path to the argument under test."""
    if request.param == "accessor":
        return A.resolve
    request.getfixturevalue("version_2_preset")
    return str


@pytest.fixture(scope="module")
def cached_adata():
    adata = make_count_adata()
    rows = np.arange(adata.n_obs)
    adata.obs["donor"] = (rows % 6).astype(str)
    adata.obs["condition"] = np.where(rows % 2, "treated", "control")
    adata.obs["lane"] = (rows // 6 % 2).astype(str)
    adata.obs["age"] = (rows % 6) ** 2
    adata.obs["is_kept"] = rows % 7 > 0
    adata.var["is_kept"] = np.arange(adata.n_vars) % 5 > 0
    adata.var["symbol"] = "symbol_" + adata.var_names
    adata.layers["doubled"] = 2 * adata.X
    adata.layers["umis"] = adata.X.copy()
    adata.obsm["reversed"] = adata.obsm["X_pca"][::-1]
    dm.pp.neighbors(adata, 8, key_added="small")
    dm.tl.densmap(adata, maxiter=10)
    return adata


@pytest.fixture
def adata(cached_adata):
    return cached_adata.copy()


def list_slot_parameters(function):
    """Return the parameters that take free text, whether or not `SLOT_KINDS` has them."""
    return [
        name
        for name, parameter in signature(function).parameters.items()
        if re.search(r"\b(str|object|NameOrAccessor)\b", parameter.annotation)
        and name not in NON_SLOT_PARAMETERS
    ]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_slot_parameter_resolves_accessors(adata, name):
    function = FUNCTIONS[name]
    required = {
        name: adata if parameter.annotation == "AnnData" else "densmap"
        for name, parameter in signature(function).parameters.items()
        if parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_KEYWORD
    }
    adata.varm["loadings"] = np.zeros((adata.n_vars, 2))
    snapshot = take_snapshot(adata)
    parameters = list_slot_parameters(function)
    assert parameters
    assert set(parameters) <= set(SLOT_KINDS)
    for parameter in parameters:
        with pytest.raises(ValueError, match=rf"`{parameter}` takes an accessor such as `A\."):
            function(**required | {parameter: A.varm["loadings"]})
    assert take_snapshot(adata) == snapshot
    assert pickle.loads(pickle.dumps(function)) is function


def assert_equal_results(function, adata, paths, refer_to, **options):
    """Assert that referring to the slots in `paths` stores what their plain names do."""
    names = {parameter: path.partition(".")[2] for parameter, path in paths.items()}
    references = {parameter: refer_to(path) for parameter, path in paths.items()}
    actual, expected = adata.copy(), adata.copy()
    function(actual, **references, **options)
    function(expected, **names, **options)
    assert take_snapshot(actual) == take_snapshot(expected) != take_snapshot(adata)
    pd.testing.assert_frame_equal(actual.obs, expected.obs)


@pytest.mark.parametrize(
    ("name", "paths", "options"),
    [
        ("pp.neighbors", {"use_rep": "obsm.reversed", "key_added": "uns.new"}, {}),
        (
            "tl.densmap",
            {
                "init_pos": "obsm.reversed",
                "neighbors_key": "uns.small",
                "key_added": "obsm.X_new",
            },
            {"maxiter": 5},
        ),
        ("tl.lambda_sweep", {"init_pos": "obsm.reversed"}, {"lambdas": [1], "maxiter": 5}),
        ("tl.embedding_quality", {"basis": "obsm.X_densmap", "groupby": "obs.group"}, {}),
        (
            "tl.variability",
            {
                "groupby": "obs.group",
                "condition_key": "obs.condition",
                "sample_key": "obs.donor",
                "batch_key": "obs.lane",
                "covariates": "obs.age",
                "mask_obs": "obs.is_kept",
                "mask_var": "var.is_kept",
                "counts_layer": "layers.umis",
                "gene_symbols": "var.symbol",
            },
            {"genes": True},
        ),
        ("tl.local_variability", {"batch_key": "obs.lane", "key_added": "obs.spread"}, {}),
    ],
)
def test_references_give_results_of_names(adata, refer_to, name, paths, options):
    assert_equal_results(FUNCTIONS[name], adata, paths, refer_to, **options)


def test_project_resolves_slots_in_reference(adata, refer_to):
    query = make_adata(adata.obsm["X_pca"][::30])
    labels = [refer_to("obs.group"), "donor"]
    dm.tl.project(query, adata, labels=labels, basis=refer_to("obsm.X_densmap"))
    assert list(query.obs["densmap_group"]) == list(adata.obs["group"][::30])
    assert "densmap_donor" in query.obs


def test_graph_is_found_by_its_connectivities(adata, refer_to):
    dm.tl.densmap(adata, neighbors_key=refer_to("obsp.small_connectivities"), maxiter=5)
    assert adata.uns["densmap"]["radii"]["n_neighbors"] == 7
    with pytest.raises(ValueError, match="not the connectivities"):
        dm.tl.densmap(adata, neighbors_key=refer_to("obsp.distances"))


def test_plots_take_references(adata, refer_to):
    axes = dm.pl.densmap(
        adata,
        basis=refer_to("obsm.X_densmap"),
        color=refer_to("obs.group"),
        split_by=refer_to("obs.condition"),
        mask_obs=refer_to("obs.is_kept"),
        show=False,
    )
    assert [ax.get_title() for ax in axes] == ["control", "treated"]
    assert [text.get_text() for text in axes[1].get_legend().get_texts()] == [*"abc", "NA"]
    assert "R²" in dm.pl.radii(adata, [refer_to("obsm.X_densmap")], show=False).get_title()
    dm.tl.variability(adata, refer_to("obs.group"), key_added="other")
    figure = dm.pl.variability(adata, key=refer_to("uns.other"), return_fig=True)
    assert "Dispersion" in get_figure_text(figure)


def test_color_reads_exactly_the_referenced_vector(adata, refer_to):
    gene = adata.var_names[3]
    counts = adata.to_df()[gene]
    adata.raw = sc.AnnData(5 * adata.X, var=adata.var)
    adata.obs[gene] = -1.0
    for options, expected in [
        ({"color": refer_to(f"X[:,{gene}]")}, counts),
        ({"color": refer_to(f"layers.doubled[:,{gene}]")}, 2 * counts),
        ({"color": refer_to("obsm.X_pca.1")}, adata.obsm["X_pca"][:, 1]),
        (
            {
                "color": f"symbol_{gene}",
                "gene_symbols": refer_to("var.symbol"),
                "layer": refer_to("X"),
            },
            counts,
        ),
    ]:
        ax = dm.pl.densmap(adata, show=False, **options)
        np.testing.assert_array_equal(ax.collections[0].get_array(), expected)


def test_missing_slot_is_not_mistaken_for_another_meaning(adata):
    with pytest.raises(ValueError, match=r"init_pos=A.obsm\['random'\]` is missing"):
        dm.tl.densmap(adata, init_pos=A.obsm["random"])
    with pytest.raises(ValueError, match="is missing"):
        dm.pl.densmap(adata, color=A.obs[adata.var_names[0]])


def read_color(adata, color):
    return dm.pl.densmap(adata, color=color, show=False).collections[0].get_array()[0]


def test_preset_decides_only_between_existing_slots(adata, request):
    for value, column in enumerate(["x", "obs.x", "var.symbol", "obs.y", "container.id", "X"]):
        adata.obs[column] = float(value)
    assert read_color(adata, "obs.x") == 1
    request.getfixturevalue("version_2_preset")
    assert [read_color(adata, column) for column in adata.obs.columns[-6:]] == [0, 0, 2, 3, 4, 5]


def test_modality_accessors(adata):
    from mudata import MuData
    from mudata.acc import A

    protein = adata[::-1, :5].copy()
    protein.var_names = list("vwxyz")
    mdata = MuData({"rna": adata, "protein": protein})
    mdata.obsm["X_densmap"] = adata.obsm["X_densmap"]
    rna = A.mod["rna"]
    with pytest.raises(ValueError, match="pull_obs"):
        dm.tl.variability(mdata, rna.obs["group"])
    mdata.pull_obs()
    with pytest.raises(ValueError, match="nested object"):
        dm.tl.variability(mdata, rna.obs["group"], counts_layer=A.mod["protein"].layers["umis"])

    dm.tl.variability(
        mdata, rna.obs["group"], counts_layer=rna.layers["umis"], mask_var=rna.var["is_kept"]
    )
    dm.tl.variability(adata, "group", mask_var="is_kept")
    np.testing.assert_allclose(*(dm.get.variability_df(data)["ratio"] for data in (mdata, adata)))
    ax = dm.pl.densmap(mdata, color=A.mod["protein"].X[:, "v"], show=False)
    np.testing.assert_array_equal(ax.collections[0].get_array(), adata.to_df().iloc[:, 0])
