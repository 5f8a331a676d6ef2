"""A study's claims: their arithmetic against a hand's, their coverage, and their way into the report."""

import numpy as np
import pytest
from scipy import stats

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images
from fewsight.workflows.study.draws import draw_classes
from fewsight.workflows.study.report.claims import claims_table, measured
from fewsight.workflows.study.result import LEADING, TRAILING, ClaimSpec, read_study_rows
from fewsight.workflows.study.spec import checked
from tests.pictures import write_class_folders
from tests.studies import write_study

AXES = ["arm", "length"]
A_OVER_B = {"text": "a leads", "experiment": "main", "of": {"arm": "a"}, "over": {"arm": "b"}}


def row(arm, seed, value, reach=0.03, **more):
    blank = dict.fromkeys([*LEADING, *AXES, *TRAILING], "") | {"gain": None, "drawn_share": None}
    usual = {"experiment": "main", "source": "ours", "encoder": "trained", "point": "end", "part": "task"}
    usual |= {"dataset": "set", "metric": "accuracy", "shown_as": "percent", "length": "short"}
    usual["higher_is_better"] = True
    own = {"arm": arm, "data_seed": str(seed), "model_seed": str(seed)}
    return blank | usual | own | {"value": value, "low": value - reach, "high": value + reach} | more


def paired(gains, length="short"):
    """Return rows in which arm a gains so much over b in each seed, give or take a point."""
    rows = []
    for seed, gain in enumerate(gains):
        versus = {"gain": gain, "gain_low": gain - 0.01, "gain_high": gain + 0.01, "versus": "arm=b"}
        rows += [row("a", seed, 0.5 + gain, length=length, **versus), row("b", seed, 0.5, length=length)]
    return rows


def student(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def test_a_paired_effect_joins_the_seeds_and_the_test_images():
    gains = [0.04, 0.05, 0.07]
    claim = measured(ClaimSpec(**A_OVER_B, published=12), AXES, paired(gains))
    reversed_claim = measured(
        ClaimSpec(**A_OVER_B | {"of": {"arm": "b"}, "over": {"arm": "a"}}), AXES, paired(gains)
    )

    mean, reach = 100 * np.mean(gains), 100 * np.hypot(0.01, student(gains))
    assert (claim.low, claim.value, claim.high) == pytest.approx((mean - reach, mean, mean + reach))
    assert claim.reading == "Shown. The published effect is larger."
    assert (reversed_claim.low, reversed_claim.high) == pytest.approx((-claim.high, -claim.low))
    assert reversed_claim.reading == "The reverse is shown."


def test_a_lower_error_is_a_lead():
    rows = [each | {"higher_is_better": False, "shown_as": "number"} for each in paired([-0.2, -0.2])]
    claim = measured(ClaimSpec(**A_OVER_B), AXES, rows)

    assert (claim.low, claim.value, claim.high) == pytest.approx((0.19, 0.2, 0.21))
    assert claims_table([claim.model_copy(update={"published": 0.03})]).rows[0][1] == "+0.03"


def test_a_difference_of_effects_is_taken_within_each_seed():
    short, long = np.array([0.04, 0.10, 0.20]), np.array([0.01, 0.08, 0.16])
    spec = ClaimSpec(**A_OVER_B, where={"length": "short"}, minus={"length": "long"})
    claim = measured(spec, AXES, paired(short) + paired(long, "long"))

    assert claim.value == pytest.approx(3)
    assert claim.high - claim.value == pytest.approx(100 * np.hypot(0.01 * 2**0.5, student(short - long)))


def test_a_claim_that_fits_several_scores_or_none_gets_no_number():
    rows = paired([0.04]) + paired([0.01], "long")
    vague = measured(ClaimSpec(**A_OVER_B), AXES, rows)
    absent = measured(ClaimSpec(**A_OVER_B, where={"length": "endless"}), AXES, rows)

    assert vague.value is None and "Name the length" in vague.reading
    assert absent.value is None and "length = endless, only long, short" in absent.reading


@pytest.mark.parametrize(("note", "is_marked"), [("leak in a task", True), ("penalty 0.01", False)])
def test_a_claim_is_marked_by_any_note_of_a_leak_and_by_no_other(note, is_marked):
    claim = measured(ClaimSpec(**A_OVER_B), AXES, [row("a", 0, 0.7, note=note), row("b", 0, 0.5)])

    assert ("marked: leak" in claim.reading) == ("marked" in claim.reading) == is_marked


def test_a_seed_that_lacks_a_data_set_is_left_out_whole():
    rows = [row(arm, seed, 0.5) for arm in "ab" for seed in (0, 1)]
    rows += [row("a", 0, 0.7, dataset="other"), row("b", 0, 0.5, dataset="other", note="leak")]
    claim = measured(ClaimSpec(**A_OVER_B), AXES, rows)

    assert (claim.value, claim.seeds) == (pytest.approx(10), 1)
    assert "one seed" in claim.reading and "leak" in claim.reading


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize("pool", [37, 40, 100, 2000])
def test_the_interval_over_draws_covers_the_population_however_small_the_pool(pool, correlation):
    rng = np.random.default_rng(0)
    reach = 1.96 / 37**0.5
    claims = []
    for _ in range(300):
        scores = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], pool).T
        rows = [
            row(arm, seed, scores[place, drawn].mean(), reach, drawn_share=37 / pool)
            for seed, drawn in enumerate(rng.permutation(pool)[:37] for _ in range(10))
            for place, arm in enumerate("ab")
        ]
        claims.append(measured(ClaimSpec(**A_OVER_B), AXES, rows))

    assert np.mean([claim.low < 0 < claim.high for claim in claims]) > 0.91
    if pool > 37:
        ideal = 1.96 * np.sqrt(2 * (1 - correlation) * (1 / pool + (1 - 37 / pool) / 370))
        assert np.mean([claim.high - claim.value for claim in claims]) < 100 * 1.25 * ideal


CLAIM = """
    seeds = [0, 1]
    baselines = ["untrained"]
    axes.method = ["simclr", "dino"]

    [[claim]]
    text = "<b>DINO leads"
    of = { method = "dino" }
    over = { method = "simclr" }
    published = 2
"""


def test_a_claim_is_returned_and_shown_and_agrees_with_the_paired_difference(tmp_path, cli):
    write_class_folders(tmp_path / "images", per_class=15)
    result = fewsight.study(write_study(tmp_path, CLAIM), tmp_path / "out", workers=1)

    (claim,), (difference,) = result.claims, result.differences
    assert (claim.low, claim.high) == pytest.approx((100 * difference.low, 100 * difference.high))
    assert "&lt;b&gt;DINO leads" in result.report.read_text("utf-8")
    assert "+2.0" in (tmp_path / "out/tables/claims.md").read_text("utf-8")
    assert (tmp_path / "out/figures/claims.pdf").exists()
    cli("report", tmp_path / "out", "--no-images")
    shared = (tmp_path / "out/report-no-images.html").read_text("utf-8")
    assert claim.reading in shared


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('of = { method = "dino"', 'of = { method = "dion"', "dino"),
        ("over = { method", "over = { metod", "method"),
    ],
)
def test_a_mistyped_claim_stops_the_study_before_any_training(tmp_path, right, wrong, message):
    with pytest.raises(FewsightError, match=f"claim.*{message}"):
        fewsight.study(write_study(tmp_path, CLAIM.replace(right, wrong)), tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"over": {"arm": "a"}}, "are the same"),
        ({"where": {"arm": "b"}}, "named by arm"),
        ({"minus": {"arm": "b"}}, "named by arm"),
        ({"where": {"length": "long"}, "minus": {"length": "long"}}, "changes nothing"),
    ],
)
def test_a_claim_that_is_no_difference_is_refused(change, message):
    with pytest.raises(FewsightError, match=message):
        checked(ClaimSpec, A_OVER_B | change, "A claim")


def test_each_seed_draws_its_own_classes_and_images(tmp_path):
    images = load_images(write_class_folders(tmp_path / "images", per_class=12))
    draws = [draw_classes(images, [3, 9], seed) for seed in range(8)]

    assert all(sorted(np.bincount(draw.images.y())) == [3, 9] and draw.share == 0.75 for draw in draws)
    assert len({tuple(draw.images.classes) for draw in draws}) > 1
    assert len({draw.images.fingerprint() for draw in draws}) == 8
    assert draw_classes(images, [9, 3], 0).images.fingerprint() == draws[0].images.fingerprint()
    with pytest.raises(FewsightError, match="have 12, 12"):
        draw_classes(images, [13, 2], 0)


@pytest.mark.usefixtures("blank_figures")
def test_a_study_compares_encoders_on_draws(tmp_path):
    write_class_folders(tmp_path / "images", per_class=12)
    (tmp_path / "study.toml").write_text(
        """
        data = "images"
        task = "compare"
        class_sizes = [6, 4]
        seeds = [0, 1]
        encoders = ["pixels", "classical"]
        probes = "logistic"
        permutations = 0

        [[claim]]
        text = "Pixels lead"
        of.encoder = "pixels"
        over.encoder = "classical"
        where.metric = "auc"
        """
    )
    result = fewsight.study(tmp_path / "study.toml", tmp_path / "out", workers=1)

    rows = [row for row in read_study_rows(tmp_path / "out/results.csv")[1] if row["metric"] == "auc"]
    assert {(row["n"], row["drawn_share"]) for row in rows} == {(10, 0.5)}
    means = [
        np.mean([row["value"] for row in rows if row["encoder"] == name]) for name in ("pixels", "classical")
    ]
    assert result.claims[0].value == pytest.approx(100 * (means[0] - means[1]))
    assert "draws 2 of its 3 classes, and 6 + 4 of their images" in result.report.read_text("utf-8")
    assert "AUC on draws from images by" in result.report.read_text("utf-8")
    fewer = fewsight.study(tmp_path / "study.toml", dry_run=True, settings={"encoders": ["pixels"]})
    assert any("cannot be measured: it names classical" in notice for notice in fewer.notices)
