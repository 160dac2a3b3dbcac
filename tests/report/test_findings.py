"""The sentences agree with a known truth and with the stored tables."""

import re

import anndata as ad
import numpy as np
import pytest

import scdensmap as dm
from scdensmap._report import phrases
from scdensmap._report.analysis import Analysis
from scdensmap._report.annotations import find_associations
from scdensmap._report.findings import build_findings
from scdensmap._report.maps import NeighborhoodResult
from tests.helpers import ROOT, make_adata
from tests.report.helpers import compare_conditions, make_study
from tests.simulators.counts import load_pbmc
from tests.simulators.designs import CellSource
from tests.simulators.pilots import Experiment
from tests.simulators.responder_designs import Induction, split_real_cells_with_response


def describe_findings(adata, key="variability"):
    """Return the first list of findings, and its findings by subject."""
    result = build_findings(Analysis(adata, key))[0]
    return result, {finding.subject: finding for finding in result.findings}


def read_percentages(sentence):
    numbers = re.findall(r"[−+]?[\d.]+(?=%)", sentence.replace("95% interval", ""))
    return [float(number.replace("−", "-")) for number in numbers]


def test_sentences_give_direction_effect_interval_and_replicates():
    adata = compare_conditions(make_study({"same": 1, "down": 0.7, "up": 1.5}))
    result, findings = describe_findings(adata)
    table = dm.get.variability_df(adata, measure="dispersion").set_index("group")
    changes = 100 * (table[["ratio", "ci_low", "ci_high"]] - 1)
    assert [finding.verdict for finding in result.findings] == ["higher", "lower", "unchanged"]
    assert "differs in 2 of 3 comparisons" in result.summary
    assert "more variable in stim than in ctrl" in findings["up"].sentence
    assert "less variable in stim than in ctrl" in findings["down"].sentence
    assert re.fullmatch(r"No detectable.* less to .* more .*missed\.", findings["same"].sentence)
    for group, finding in findings.items():
        assert "4 paired samples" in finding.sentence
        percentages = np.abs(read_percentages(finding.sentence))
        np.testing.assert_allclose(percentages, abs(changes.loc[group]), atol=0.5)


def test_sentences_name_the_design_and_the_reason_for_no_test():
    adata = make_study({"partial": 1.5, "unpaired": 1.5, "single": 1})
    obs = adata.obs
    is_stimulated = obs["condition"] == "stim"
    obs.loc[is_stimulated & (obs["group"] == "unpaired"), "donor"] += 10
    n_kept = obs["group"].map({"partial": 3, "unpaired": 20, "single": 1})
    _, findings = describe_findings(
        compare_conditions(adata, mask_obs=~is_stimulated | (obs["donor"] < n_kept))
    )
    assert "3 against 4 samples, 3 of them paired" in findings["partial"].sentence
    assert "4 against 4 samples, unpaired" in findings["unpaired"].sentence
    assert findings["single"].verdict == "untested"
    assert re.fullmatch(r"[^.]*fewer than 2 samples[^.]*\.", findings["single"].sentence)


def test_two_groups_are_compared_once_and_by_name():
    adata = make_study({"a": 1.5})
    dm.tl.variability(adata, "condition", sample_key="donor", use_rep="X_pca")
    (finding,) = describe_findings(adata)[0].findings
    assert finding.subject == "stim"
    assert "more variable than in ctrl" in finding.sentence


def test_cells_as_replicates_are_flagged():
    result, findings = describe_findings(
        compare_conditions(make_study({"up": 1.5}), sample_key=None)
    )
    assert "160 against 160 cells, no biological replicates" in findings["up"].sentence
    assert "these cells only" in result.warnings[0]


def test_result_that_fails_the_adjustment_is_inconclusive():
    adata = compare_conditions(make_study({"up": 1.5}))
    adata.uns["variability"]["ratios"]["pval_adj"] = 0.2
    result, findings = describe_findings(adata)
    assert findings["up"].verdict == "inconclusive"
    assert "No change" in result.summary
    assert "1 comparison is inconclusive" in result.summary


def test_imprecise_result_is_inconclusive():
    adata = compare_conditions(make_study({"same": 1}))
    adata.uns["variability"]["ratios"]["ci_high"] = 2.5
    result, findings = describe_findings(adata)
    assert findings["same"].verdict == "inconclusive"
    assert "to +150% could have been missed. 1 comparison is inconclusive" in result.summary


def collect_design_warnings(adata, **options):
    """Return the warnings of a comparison, except the last, which is about its representation."""
    return describe_findings(compare_conditions(adata, **options))[0].warnings[:-1]


def test_few_samples_in_either_arm_give_warning():
    adata = make_study({"same": 1})
    assert not collect_design_warnings(adata)
    is_kept = (adata.obs["condition"] == "stim") | (adata.obs["donor"] < 2)
    (warning,) = collect_design_warnings(adata, mask_obs=is_kept)
    assert "only 2 or 3 samples on one side" in warning


def test_only_pooled_batches_give_warning():
    adata = make_study({"a": 1, "b": 1, "c": 1})
    obs, points = adata.obs, adata.obsm["X_pca"]
    is_nucleus, is_substate, is_odd = np.random.default_rng(1).random((3, adata.n_obs)) < 0.5
    obs["protocol"], obs["odd"] = is_nucleus, is_odd
    obs["cluster"] = obs["group"].astype(str) + is_substate.astype(str)
    # Each shift adds a variance of 4 to the 10 of the noise.
    points[:, :2] += 4 * np.transpose([is_nucleus, is_substate])
    (warning,) = collect_design_warnings(adata)
    assert "differ in “protocol” (" in warning
    assert read_percentages(warning) == [pytest.approx(100 * 4 / 18, abs=2)]
    assert not collect_design_warnings(adata, batch_key="protocol")


def test_confounder_is_named():
    experiment = Experiment(4, 100, ratio=1, ambient_fraction=0.25)
    _, findings = describe_findings(
        experiment.simulate_result(CellSource(load_pbmc(), 500), np.random.default_rng(0))
    )
    assert findings["tested"].verdict == "unchanged"
    assert "limited by unequal ambient RNA" in findings["tested"].sentence


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_responders_are_reported(fraction):
    adata, options = split_real_cells_with_response(
        CellSource(load_pbmc()), np.random.default_rng(0), induction=Induction(fraction)
    )
    dm.tl.variability(adata, "group", **options)
    result, _ = describe_findings(adata)
    (remark,) = (text for finding in result.findings for text in finding.remarks)
    estimate, low, high = read_percentages(remark)
    assert low <= estimate <= high
    assert estimate == pytest.approx(100 * fraction, abs=7)
    assert ("The others do not" in remark) == (fraction < 1)
    assert ("adds heterogeneity" in result.summary) == (fraction < 1)
    assert "only the genes that both sides express well" in result.summary


def test_response_of_all_groups_is_reported_once():
    adata = compare_conditions(make_study({"a": 1, "b": 1}))
    table = adata.uns["variability"]["ratios"]
    table[["responder_fraction", "responder_ci_low", "responder_ci_high"]] = 0.99, 0.95, 1.0
    table["top_genes"] = "shared"
    table["responder_genes"] = np.where(table["group"] == "a", "MX1, ISG15", "ISG15, IFI6")
    result, _ = describe_findings(adata)
    assert "nearly all cells have raised levels of genes such as ISG15, " in result.summary
    assert not any(finding.remarks for finding in result.findings)


def test_trends_are_told_apart_by_shape():
    rng = np.random.default_rng(0)
    times = np.tile(np.linspace(0, 100, 1500), 3)
    groups = np.repeat(["flat", "rise", "peak"], 1500)
    peak = 0.5 * np.exp(-(((times - 50) / 12) ** 2))
    log_spreads = np.select([groups == "rise", groups == "peak"], [times / 100 * np.log(1.5), peak])
    points = rng.normal(size=(len(times), 10)) * np.exp(log_spreads)[:, None]
    adata = make_adata(points, group=groups, time=times)
    dm.tl.variability(adata, "group", trend_key="time", use_rep="X_pca")
    _, findings = describe_findings(adata)
    assert findings["flat"].verdict == "unchanged"
    assert findings["rise"].verdict == "higher"
    assert read_percentages(findings["rise"].sentence)[0] == pytest.approx(50, abs=8)
    position = re.match(r"Variability peaks at “time” ([\d.]+)", findings["peak"].sentence)[1]
    assert float(position) == pytest.approx(50, abs=5)


def test_trend_without_stored_range_is_described_over_its_range():
    adata = ad.read_h5ad(ROOT / "tests" / "format_3.h5ad")
    _, findings = describe_findings(adata, "trend")
    for row in dm.get.variability_df(adata, measure="dispersion", key="trend").itertuples():
        expected = 100 * (row.ratio ** np.ptp(adata.obs["age"]) - 1)
        assert abs(read_percentages(findings[row.group].sentence)[0]) == pytest.approx(
            abs(expected), abs=0.5
        )


def describe_neighborhoods(**ratio_and_p_value_by_group):
    adata = make_study(dict.fromkeys(ratio_and_p_value_by_group, 1))
    adata.obs[["ratio", "p"]] = [ratio_and_p_value_by_group[name] for name in adata.obs["group"]]
    params = {"sample_key": "donor"}
    adata.uns["ratio"] = {"pval_key": "p", "condition": "b", "reference": "a", "params": params}
    return NeighborhoodResult(adata, "ratio", "group").build_findings()


def test_untested_neighborhoods_are_not_called_unchanged():
    untested = np.nan, np.nan
    result = describe_neighborhoods(same=(0.9, 0.5), apart=untested)
    assert "No change was detected in the 50% of the cells that were tested" in result.summary
    assert "They include most of apart." in result.warnings[0]
    assert describe_neighborhoods(apart=untested).summary.startswith("No neighborhood could be")


def test_neighborhoods_are_located_by_group():
    (finding,) = describe_neighborhoods(up=(1.3, 0.01), same=(0.9, 0.5)).findings
    assert finding.subject == "Around 50% of the cells"
    assert "30% more variable in b than in a" in finding.sentence
    assert finding.remarks == ("These cells are mainly up (100%).",)


@pytest.mark.parametrize("predictor", ["condition_key", "trend_key"])
def test_only_confounded_sample_annotations_are_named(predictor):
    donors = np.repeat(np.arange(12), 30)
    obs = make_adata(
        np.zeros((len(donors), 2)),
        donor=donors,
        dose=donors // 6 if predictor == "condition_key" else donors / 2,
        site=np.where(donors < 6, "north", "south"),
        sex=donors % 2,
        cell_type=np.arange(len(donors)) % 3,
    ).obs
    params = dict.fromkeys(["condition_key", "trend_key", "groupby"], "")
    params |= {predictor: "dose", "sample_key": "donor", "covariates": []}
    assert [item.column for item in find_associations(obs, params)] == ["site"]
    assert not find_associations(obs, params | {"covariates": ["site"]})


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (phrases.format_change, 0.998, "−0.2%"),
        (phrases.format_change, np.inf, "over 100-fold"),
        (phrases.format_p_value, 0.0496, "= 0.0496"),
        (phrases.format_fraction, 0.997, "99.7%"),
        (phrases.format_number, 2.5e-9, "2.5e−09"),
    ],
)
def test_rounding_does_not_contradict_the_claim(format_value, value, expected):
    assert format_value(value) == expected
