import itertools
import math

import numpy as np
import pytest

import fewsight
from fewsight.core.csv_text import write_csv
from fewsight.workflows.scaling.laws import C4_CONSTANTS, LAWS
from fewsight.workflows.scaling.runs import open_table

QUICK = {"starts": 8, "bootstrap": 30}
ADDITIVE = {"E": 0.1, "A": 20.0, "B": 0.3, "alpha": 0.35, "gamma": 0.4}
EFFECTIVE = {"E": 0.1, "A": 8.0, "beta": 0.25, "x": 300.0}
GRID = list(itertools.product([1e4, 1e5, 1e6, 1e7], [1, 3, 10, 40], [5, 20, 100]))


def additive(unique, repeats, vendi, p=ADDITIVE):
    return 1 - p["E"] - p["A"] / (unique * repeats) ** p["alpha"] - p["B"] / (vendi * repeats) ** p["gamma"]


def effective(unique, repeats, vendi, p=EFFECTIVE):
    return (
        1
        - p["E"]
        - p["A"] / (unique + unique * p["x"] * (1 - math.exp(-repeats * vendi / p["x"]))) ** p["beta"]
    )


def table(path, law, grid=GRID, noise=0.001):
    rng = np.random.default_rng(0)
    rows = [(int(u), int(u * r), v, min(1, max(0, law(u, r, v) + rng.normal(0, noise)))) for u, r, v in grid]
    write_csv(path, ("unique", "exposures", "vendi", "score"), rows)
    return path


@pytest.mark.parametrize(("law", "truth"), [(additive, ADDITIVE), (effective, EFFECTIVE)])
def test_known_parameters_are_recovered_and_beat_compute_alone(law, truth, tmp_path):
    grid = [run for run in GRID if law(*run) > 0.05]
    planned = ["unique=1M,exposures=5M,vendi=30", {"unique": 1, "exposures": 5e6, "vendi": 30}]
    result = fewsight.scaling(
        table(tmp_path / "a.csv", law, grid), law.__name__, predict=planned, settings=QUICK
    )
    (fit,) = result.fits
    assert fit.parameters == pytest.approx(truth, rel=0.08) and not fit.warnings
    assert all(
        abs(fit.parameters[name] - truth[name]) < high - low for name, (low, high) in fit.intervals.items()
    )
    assert result.held_out == [r > 20 or v > 80 for _, r, v in grid]
    assert fit.test.mse < 1e-5 < result.baseline.test.mse and fit.test.spearman > 0.98
    inside, outside = fit.predictions
    assert inside.low < law(1e6, 5, 30) < inside.high and not inside.outside
    assert outside.outside == ["unique", "repetitions"]


def test_separate_exponents_are_told_apart(tmp_path):
    runs = table(tmp_path / "a.csv", lambda u, r, v: 0.9 - 5 / (u * r) ** 0.3 - 0.5 / (v**0.6 * r**0.2))
    fit = fewsight.scaling(runs, "additive", settings=QUICK | {"separate_exponents": True}).fits[0]
    assert (fit.parameters["delta"], fit.parameters["gamma"]) == pytest.approx((0.6, 0.2), abs=0.04)


@pytest.mark.parametrize("noise", [0, 0.001])
@pytest.mark.parametrize(
    ("law", "grid", "lost"),
    [
        (additive, [(1e7 / r, r, v) for r in (1, 2, 5, 10) for v in (5, 20, 60)], "alpha"),
        (effective, [(u, r, 500) for u in (1e4, 1e5, 1e6, 1e7) for r in (20, 50, 100)], "x"),
    ],
)
@pytest.mark.first_case
def test_a_degenerate_design_is_flagged(law, grid, lost, noise, tmp_path):
    result = fewsight.scaling(table(tmp_path / "a.csv", law, grid, noise), law.__name__, settings=QUICK)
    assert lost in result.fits[0].unidentified and any("cannot identify" in line for line in result.notices)


def test_the_data_constrained_law_gives_the_published_spot_value():
    run = {"params": np.array([6.34e9]), "tokens": np.array([242e9]), "unique_tokens": np.array([25e9])}
    parameters = C4_CONSTANTS | {"R_D_star": 15.387756, "R_N_star": 5.309743}
    assert LAWS["data-constrained"].predict(parameters, run)[0] == pytest.approx(2.2256441, abs=2e-6)


def test_chinchilla_is_recovered_despite_an_outlier(tmp_path):
    rows = [
        [n, d, 1.7 + 400 / n**0.34 + 410 / d**0.28]
        for n in np.logspace(7, 10, 5)
        for d in np.logspace(8, 12, 5)
    ]
    rows[7][2] *= 1.5
    write_csv(tmp_path / "a.csv", ("params", "tokens", "loss"), rows)
    found = fewsight.scaling(tmp_path / "a.csv", settings=QUICK).fits[0].parameters
    assert (found["E"], found["alpha"], found["beta"]) == pytest.approx((1.7, 0.34, 0.28), rel=0.02)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("unique,exposures,vendi,score\n1,2,3,.1\n2,5,3,.2\n3,9,4,.3", "Too few runs"),
        (
            "unique,exposures,vendi,score\n" + "".join(f"{n},{n * n},{n},.5\n" for n in range(1, 12)),
            "unidentifiable",
        ),
        ("unique,vendi,score\n1,2,.1", "no column 'exposures'"),
        ("unique,exposures,vendi,score\n1,2,3,good", "row 2 of a.csv, score is 'good'"),
        ("unique,exposures,vendi,score\n0,2,3,.4", "unique is 0"),
        ("unique,exposures,vendi,score", "0 runs"),
        ('unique,exposures,vendi,score\n1,"1,500M",3,.4', "thousands or decimals"),
        ("", "is empty"),
    ],
)
def test_tables_that_cannot_be_fitted_are_refused(text, words, tmp_path, cli):
    (tmp_path / "a.csv").write_text(text)
    outcome = cli("scaling", tmp_path / "a.csv")
    assert outcome.code == 2 and words in outcome.err


@pytest.mark.parametrize(
    "text",
    [
        "Exposures;Score\n1.000;0,5\n20.000;0,625\n300.000;0,7\n4.000.000;0,75\n;0,1",
        'My runs\n\nexposures,score\n"1,000",50%\n20k,62.5%\n3e5,70%\n4M,75%\nn/a,1%',
        "exposures,score\n(images),[%]\n１０００,50\n2e4,62.5\n3e5,70\n4e6,75\n5,",
        "exposures\tscore\n1 000\t50\n20 000\t62.5\n300 000\t70\n4 000 000\t75\n5\t",
    ],
)
def test_numbers_are_read_as_people_write_them(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    result = fewsight.scaling(tmp_path / "a.csv", "compute", settings=QUICK)
    assert result.runs["exposures"] == [1e3, 2e4, 3e5, 4e6] and len(result.skipped) == 1
    assert result.runs["score"] == pytest.approx([0.5, 0.625, 0.7, 0.75])


@pytest.mark.sweep
def test_the_report_is_redrawn_from_its_folder(tmp_path, cli):
    runs = table(tmp_path / "a.csv", effective)
    assert (
        cli("scaling", runs, "--law", "effective", "--out", tmp_path / "fit", "--set", "bootstrap=20").code
        == 0
    )
    runs.unlink()
    assert "held-out" in fewsight.report(tmp_path / "fit").report.read_text("utf-8")
    assert len(list((tmp_path / "fit/figures").iterdir())) == 9


@pytest.mark.sweep
def test_seeds_neither_fake_a_hold_out_nor_shrink_an_interval_to_nothing(tmp_path):
    grid = [(1e5, 1, 5), (1e6, 1, 20), (1e5, 3, 60), (1e7, 1, 5)] + [(u, 40, 20) for u in (1e4, 1e5, 1e6)]
    result = fewsight.scaling(table(tmp_path / "a.csv", additive, grid * 3), settings=QUICK)
    # Three seeds of four settings are twelve runs, but too few to fit five parameters on.
    assert result.held_out == [False] * 21 and all(fit.test is None for fit in result.fits)
    assert "too few runs to test extrapolation" in result.summary
    wider = [*grid, (1e4, 3, 20), (1e6, 10, 5)]
    result = fewsight.scaling(table(tmp_path / "b.csv", additive, wider * 3), "additive", settings=QUICK)
    assert result.held_out == [r > 20 for _, r, _ in wider * 3] and result.fits[0].test.runs == 9
    alone = fewsight.scaling(table(tmp_path / "c.csv", additive, grid[:5] * 3), "compute", settings=QUICK)
    assert alone.fits[0].test.mse_low < alone.fits[0].test.mse_high


def test_a_filter_on_a_studys_table_keeps_only_finished_runs_once(tmp_path):
    titles = "experiment cell encoder point dataset protocol metric label_fraction headline "
    titles += "exposures unique vendi value"
    rows = [
        (experiment, n, encoder, point, "a", protocol, "accuracy", 1, is_lead, 10**n, 100, "", 1 - 0.8**n)
        for n in range(3, 9)
        for experiment in "xy"
        for encoder in ("trained", "supervised")
        for point in ("end", "50%")
        for protocol in ("knn", "linear")
        for is_lead in [(experiment, encoder, point, protocol) == ("x", "trained", "end", "knn")]
    ]
    write_csv(tmp_path / "a.csv", titles.split(), rows)
    for where in ({}, {"experiment": "x"}, {"protocol": "linear"}, {"experiment": "y", "protocol": "knn"}):
        assert len(open_table(tmp_path / "a.csv", where).rows) == 6
    laws = [fit.law for fit in fewsight.scaling(tmp_path / "a.csv", settings=QUICK).fits]
    assert laws == ["effective-original", "compute"]


@pytest.mark.real_data
def test_the_published_half_lives_and_a_warning_for_the_full_table(real_data):
    good, full = (
        fewsight.scaling(real_data / f"datablations_{name}.csv", "data-constrained", settings=QUICK).fits[0]
        for name in ("fit182", "runs")
    )
    assert (good.parameters["R_D_star"], good.parameters["R_N_star"]) == pytest.approx(
        (15.39, 5.31), rel=0.02
    )
    assert not good.warnings and full.unidentified
    assert good.rivals[-1]["R_D_star"] > 50 and good.intervals["R_D_star"][1] > 50
