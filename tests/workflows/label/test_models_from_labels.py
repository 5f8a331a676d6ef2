"""``run`` scores on the random checks, and learns from what the model chose."""

import csv
from pathlib import Path

import pytest

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from tests.labelling import labelling, saved_rows, write_pool
from tests.released_models import save_released

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"encoder": save_released(tmp_path_factory.mktemp("model"), "dinov2"), "budget": "2steps"}


def answer(pool, screens):
    with labelling(pool) as user:
        for _ in range(screens):
            user.answer()


def checks_in(pool):
    return {path for path, row in saved_rows(pool).items() if row["asked"] == "check"}


def scored_by(result):
    with Path(result.out, "predictions.csv").open(encoding="utf-8-sig") as file:
        return {row["path"] for row in csv.DictReader(file)}


def test_run_and_its_update_score_on_the_checks_alone_and_never_learn_from_them(tmp_path, options):
    pool = write_pool(tmp_path / "pool", 200)
    answer(pool, 3)
    first = fewsight.run(pool, tmp_path / "first", **options)
    assert scored_by(first) == checks_in(pool) and len(checks_in(pool)) == 20
    assert "no fair estimate" not in first.summary

    answer(pool, 3)
    second = fewsight.run(pool, tmp_path / "second", update=first.out)
    assert scored_by(second) == checks_in(pool) and second.update.changes.newly_labelled == 60
    assert {row.n for row in second.update.results} == {40}
    images = load_images(pool)
    for result in (first, second):
        learned = frozenset(ImageTable.load(Path(result.out)).learned_from.tolist())
        assert learned and not learned & images.checks


@pytest.mark.first_case
@pytest.mark.parametrize("command", ["compare", "run"])
def test_a_score_on_chosen_images_is_not_passed_off_as_fair(tmp_path, options, command):
    pool = write_pool(tmp_path / "pool")
    answer(pool, 1)
    if command == "run":
        result = fewsight.run(pool, tmp_path / "out", **options)
    else:
        result = fewsight.compare(pool, "pixels", probe="logistic", permutations=0)
    assert "A model chose 20 of the 20 scored images" in result.summary
