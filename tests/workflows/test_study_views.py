"""What a study's figures, tables and findings say, from made-up rows."""

import pytest

from fewsight.workflows.study.aggregation import published_rows
from fewsight.workflows.study.report.figures import study_figure
from fewsight.workflows.study.report.means import as_result_rows, summarise
from fewsight.workflows.study.report.page import findings
from fewsight.workflows.study.report.panels import FigureData, default_figures
from fewsight.workflows.study.report.tables import score_tables
from fewsight.workflows.study.result import LEADING, TRAILING, FigureSpec

AXES = ["views.local_crops", "subset"]
_TEXTS = (*LEADING, *AXES, "category", "versus", "note", "tuned", "headline")


def rows(value, crops="", subset="", *, seeds=3, gain=None, **changes):
    row = dict.fromkeys(TRAILING) | dict.fromkeys(_TEXTS, "") | dict(zip(AXES, (crops, subset), strict=True))
    row |= {"experiment": "main", "encoder": "trained", "point": "end", "dataset": "tiles", "part": "task"}
    row |= {"protocol": "knn", "metric": "accuracy", "baseline": 0.1, "source": "ours", "status": "done"}
    row |= {"higher_is_better": True, "shown_as": "percent"}
    row |= {"value": value, "low": value - 0.02, "high": value + 0.02}
    if gain is not None:
        row |= {"gain": gain, "gain_low": gain - 0.01, "gain_high": gain + 0.01}
        row |= {"versus": "views.local_crops=0"}
    return [row | changes] * seeds


GRID = [
    *rows(0.60, "0", "250"),
    *rows(0.65, "0", "4000"),
    *rows(0.605, "6", "250", gain=0.005),
    *rows(0.70, "6", "4000", gain=0.05, seeds=1),
    *rows(0.55, encoder="untrained"),
]


def view_of(table, **spec):
    return FigureData.of(FigureSpec(name="figure", **spec), AXES, summarise(AXES, table), [])


def drawn(view):
    return study_figure(view, view.every_panel).axes


def test_a_figure_names_its_axes_in_words_and_shows_its_baselines():
    (axes,) = drawn(view_of(GRID, x="subset", log_x=True))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("pretraining images (log scale)", "accuracy, %\nby kNN")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "0 local crops",
        "6 local crops",
        "untrained: 55.0",
        "one seed only",
        "blind guess: 10.0, not drawn",
    ]
    low, high = axes.get_ylim()
    assert 50 < low < 53 and 72 < high < 75


def test_published_points_can_be_laid_over_ours_and_are_named_as_published():
    published = {"x": [1000, 32000], "ViT": [41.0, 80.0]}
    summary = summarise(AXES, [row for row in GRID if row["views.local_crops"] != "6"])
    spec = FigureSpec(name="figure", x="subset", published=published, overlay=True)
    (axes,) = drawn(FigureData.of(spec, AXES, summary, list(published_rows(spec, summary))))
    assert [text.get_text() for text in axes.get_legend().get_texts()][:2] == ["this study", "published: ViT"]
    low, high = axes.get_ylim()
    assert low < 41 and high > 80


def test_a_blind_guess_near_or_above_the_scores_is_within_the_axis():
    (axes,) = drawn(view_of(rows(0.4, "0", baseline=0.57), x="views.local_crops", kind="bar"))
    assert axes.get_xlim()[1] > 57
    assert [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == ":"] == [pytest.approx(57)]


def test_panels_of_one_test_set_share_their_scale():
    first, second = drawn(view_of(GRID, x="subset", panels=["views.local_crops"]))
    assert first.get_ylim() == second.get_ylim()


def test_a_baseline_is_under_no_value_of_x_and_a_lone_seed_is_marked():
    view = view_of(GRID, x="subset")
    scores, baselines = score_tables(view)
    assert scores.header == ["pretraining images", "0 local crops", "6 local crops"]
    assert scores.rows[1] == ["4k", "65.0 (63.0 to 67.0)", "70.0 (68.0 to 72.0), 1 seed"]
    assert baselines.rows == [["untrained", "55.0 (53.0 to 57.0)"], ["blind guess", "10.0"]]
    assert "cover the test images only" in view.caption
    assert "cover seeds" not in view_of(rows(0.6, "0", "250", seeds=1), x="subset").caption


def test_an_arm_without_the_axis_is_a_level_and_a_baseline_of_another_protocol_is_not():
    others = [*rows(0.8, experiment="everything"), *rows(0.3, encoder="untrained", protocol="linear")]
    (panel,) = view_of([*GRID, *others], x="subset").panels
    assert [(level.encoder, round(level.point.value)) for level in panel.levels] == [
        ("untrained", 55),
        ("everything", 80),
    ]


def test_a_baseline_that_varies_along_x_is_a_series_with_its_name():
    table = [*GRID, *rows(0.5, "", "250", encoder="untrained")]
    (panel,) = view_of(table, x="subset", series=["views.local_crops"]).panels
    assert list(panel.series) == ["0 local crops", "6 local crops", "untrained"]


def test_a_figure_without_finished_cells_says_so():
    view = view_of(GRID, x="subset", where={"protocol": "attentive"})
    assert (drawn(view), score_tables(view), view.caption) == ([], [], "No finished cell has these scores.")


def test_each_metric_keeps_its_own_unit():
    table = [
        *rows(3.0, encoder="mae", metric="margin_drop", shown_as="number"),
        *rows(0.25, encoder="mae", metric="reclassification_rate"),
    ]
    summary = summarise(AXES, table)
    view = FigureData.of(default_figures(AXES, summary)[0], AXES, summary, [])
    assert [(panel.unit, panel.points[0].value) for panel in view.panels] == [
        ("margin drop", 3.0),
        ("share reclassified, %", 25.0),
    ]


def test_close_values_of_an_axis_stay_apart():
    view = view_of([*rows(0.6, "0.9995", "250"), *rows(0.7, "0.9996", "250")], x="subset")
    assert len(view.panels[0].series) == 2
    view = view_of([*rows(0.6, "0.9995"), *rows(0.7, "0.9996")], x="views.local_crops", kind="bar")
    assert [row[0] for row in score_tables(view)[0].rows] == ["0.9995", "0.9996"]


def test_a_finding_claims_only_the_differences_whose_intervals_leave_out_zero():
    assert findings(AXES, summarise(AXES, GRID)) == {
        "main": "The highest accuracy on tiles by kNN is 70.0% (68.0 to 72.0), for “6 local crops, "
        "4k pretraining images”. Baselines: untrained 55.0% (53.0 to 57.0), blind guess 10.0%. "
        "Against “0 local crops”, all else equal, 1 of 2 arms differs. Ahead: “6 local crops, "
        "4k pretraining images” by +5.0 points (+4.0 to +6.0). "
        "Some arms have only one seed, whose luck the intervals leave out."
    }
    unclear = [*rows(0.60, "0"), *rows(0.605, "6", gain=0.005, note="leak")]
    finding = findings(AXES, summarise(AXES, unclear))["main"]
    assert "no arm is clearly ahead or behind" in finding and "saw test images" in finding


def test_an_error_is_shown_as_a_number_of_which_less_is_better():
    error = {"metric": "mean_error", "higher_is_better": False, "shown_as": "number", "baseline": 9.0}
    error["label_fraction"] = 1.0
    table = [
        *rows(3.2, "0", **error),
        *rows(2.5, "4", gain=-0.7, **error),
        *rows(3.5, "6", gain=0.3, **error),
    ]
    said = findings(AXES, summarise(AXES, table))["main"]
    assert "The lowest mean error on tiles by kNN is 2.50 (2.48 to 2.52), for “4 local crops”." in said
    assert "Ahead: “4 local crops” by -0.70 (-0.71 to -0.69). Behind: “6 local crops” by +0.30" in said
    assert "blind guess 9.00." in said and "%" not in said and "points" not in said
    (axes,) = drawn(view_of(table, x="views.local_crops"))
    assert axes.get_ylabel() == "mean error (lower is better)\nby kNN" and 3.5 < axes.get_ylim()[1] < 4
    assert as_result_rows(AXES, summarise(AXES, table))[1][0].direction == "better"
