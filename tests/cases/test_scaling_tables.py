"""A table of runs is read as its author meant: series apart, totals left out, and its own base."""

import itertools

import numpy as np
import openpyxl
import pytest

import fewsight

sweep = pytest.mark.sweep
QUICK = {"starts": 4, "bootstrap": 20}
BUDGETS = np.logspace(3, 7, 9).round().astype(int).tolist()
FLOORS = {"eurosat": 0.05, "busi": 0.3}


def score(exposures, floor):
    return 1 - floor - 2 * exposures**-0.3


def write_table(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header.split(","), *rows]), "utf-8")
    return path


def noisy(values, spread=0.002):
    return (np.array(values) + np.random.default_rng(0).normal(0, spread, len(values))).round(5).tolist()


def two_series(path, title, spell=lambda name, place: name):
    runs = [(name, place, each) for name in FLOORS for place, each in enumerate(BUDGETS)]
    scores = noisy([score(each, FLOORS[name]) for name, _, each in runs])
    rows = [
        (spell(name, place), each, value) for (name, place, each), value in zip(runs, scores, strict=True)
    ]
    return write_table(path, f"{title},exposures,score", rows)


@pytest.mark.parametrize(
    ("title", "spell"),
    [
        ("Data set", lambda name, place: name.upper() if place == 3 else name),
        ("imagery", lambda name, place: name),
        pytest.param("dataset", lambda name, place: "" if place else name, marks=sweep),
        pytest.param("width", lambda name, place: len(name), marks=sweep),
    ],
)
def test_each_series_is_fitted_apart(tmp_path, title, spell):
    runs = two_series(tmp_path / "a.csv", title, spell)
    result = fewsight.scaling(runs, predict="exposures=500k", settings=QUICK)
    forecasts = [fit.predictions[0].value for fit in result.fits]
    assert forecasts == pytest.approx([score(5e5, floor) for floor in FLOORS.values()], abs=0.005)


@sweep
def test_the_terminal_and_the_page_name_each_series(tmp_path, cli):
    runs = two_series(tmp_path / "a.csv", "dataset")
    outcome = cli("scaling", runs, "--out", tmp_path / "fit", "--set", "bootstrap=20", "--set", "starts=4")
    page = fewsight.report(tmp_path / "fit").report.read_text("utf-8")
    for name in FLOORS:
        assert f"Runs with dataset = {name}" in outcome.out and f"Parameters (dataset = {name})" in page
    assert len(fewsight.scaling(runs, settings=QUICK | {"series": []}).fits) == 1


def test_seeds_machines_and_names_for_sizes_divide_nothing(tmp_path):
    runs = list(itertools.product(BUDGETS[::2], range(4)))
    # The law does not quite hold, so each budget has a miss of its own.
    scores = noisy([score(each, 0.1) + 0.01 * np.sin(each) for each, _ in runs])
    rows = [
        (f"run {place}", seed, "ab"[seed % 2], f"size {each}", each, scores[place])
        for place, (each, seed) in enumerate(runs)
    ]
    table = write_table(tmp_path / "a.csv", "name,seed,machine,size,exposures,score", rows)
    assert len(fewsight.scaling(table, settings=QUICK).fits) == 1


def test_a_series_with_too_few_runs_is_left_out_of_the_others_law(tmp_path):
    rows = [("a", each, score(each, 0.05)) for each in BUDGETS] + [("b", 10**7, 0.3), ("b", 10**6, 0.2)]
    result = fewsight.scaling(
        write_table(tmp_path / "a.csv", "dataset,exposures,score", rows), settings=QUICK
    )
    assert result.fits[0].parameters["E"] == pytest.approx(0.05, abs=0.005)
    assert [skip.path for skip in result.skipped] == ["row 11", "row 12"]


def test_the_base_of_the_data_constrained_law_comes_from_the_users_runs(tmp_path):
    def loss(size, tokens, unique):
        # With equal exponents and these amplitudes, the best size is 0.5 a token.
        useful = min(size, 0.5 * unique)
        effective_size = useful + useful * 4 * (1 - np.exp(-(size / useful - 1) / 4))
        effective_tokens = unique + unique * 8 * (1 - np.exp(-(tokens / unique - 1) / 8))
        return 0.3 + 40 * 0.5**0.3 / effective_size**0.3 + 40 / effective_tokens**0.3

    grid = itertools.product([10**6, 10**7, 10**9], [10**7, 10**8, 10**9], [1, 4, 32])
    runs = [(size, unique * passes, unique) for size, unique, passes in grid]
    rows = [(*run, value) for run, value in zip(runs, noisy([loss(*run) for run in runs], 5e-4), strict=True)]
    table = write_table(tmp_path / "a.csv", "params,tokens,unique_tokens,loss", rows)
    planned = "params=30M,tokens=600M,unique_tokens=50M"
    (fit,) = fewsight.scaling(table, "data-constrained", predict=planned, settings=QUICK).fits
    assert fit.predictions[0].value == pytest.approx(loss(3e7, 6e8, 5e7), rel=0.01)
    assert fit.parameters["R_D_star"] == pytest.approx(8, rel=0.1) and "E" in fit.intervals


SCORES = [round(score(each, 0.1), 4) for each in BUDGETS]


@pytest.mark.parametrize(
    "ending",
    [
        [("Total", sum(BUDGETS), sum(SCORES))],
        [("", "Total:", sum(SCORES)), ("", "Source: the lab book", "")],
        pytest.param([("Average", np.mean(BUDGETS), np.mean(SCORES))], marks=sweep),
        pytest.param([("Yhteensä", sum(BUDGETS), round(np.mean(SCORES), 3))], marks=sweep),
    ],
)
def test_a_total_is_no_run(tmp_path, cli, ending):
    rows = [(f"run {each}", each, value) for each, value in zip(BUDGETS, SCORES, strict=True)]
    table = write_table(tmp_path / "a.csv", "name,exposures,score", [*rows, *ending])
    result = cli("scaling", table, "--set", "bootstrap=20", "--set", "starts=4", "--json").json
    assert result["runs"] == {"exposures": BUDGETS, "score": SCORES}
    assert any("row 11" in notice for notice in result["notices"])


def test_a_setting_called_mean_is_no_summary(tmp_path):
    rows = [(pool, each, score(each, 0.1)) for pool in ("max", "mean") for each in BUDGETS]
    table = write_table(tmp_path / "a.csv", "pool,exposures,score", rows)
    assert len(fewsight.scaling(table, settings=QUICK).held_out) == 18


def test_the_sheets_of_a_workbook_are_series(tmp_path):
    book = openpyxl.Workbook()
    for name, floor in FLOORS.items():
        sheet = book.create_sheet(name)
        for row in [("exposures", "score"), *((n, score(n, floor)) for n in BUDGETS)]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    fits = fewsight.scaling(tmp_path / "a.xlsx", settings=QUICK).fits
    assert [fit.parameters["E"] for fit in fits] == pytest.approx(list(FLOORS.values()), abs=0.005)
