import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.core.run_folder import RunFolder, writing_in
from fewsight.data.loading import load_images
from fewsight.evaluation.confounds import BY_FILES
from fewsight.evaluation.held_out import Evidence, HeldOut, cross_validate
from fewsight.evaluation.rows import Scored
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.reporting.assets import ReportAssets
from fewsight.stats.classification import Accuracy
from fewsight.stats.intervals import Interval
from fewsight.targets.classes import Classes
from fewsight.workflows.run.doubtful_labels import doubtful_rows
from fewsight.workflows.run.findings import ScoredImages, collect_findings, mistakes
from fewsight.workflows.run.first_screen import first_screen
from fewsight.workflows.run.more_labels import plain_answer
from tests.pictures import striped
from tests.tiny import CONV

pytestmark = pytest.mark.usefixtures("blank_figures", "network_wins")

PLANTED = {"train/ash/planted-0.png": "beech", "train/cedar/planted-1.png": "ash"}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A run with two wrong training labels, whose test cedars mostly look like ashes."""
    home = tmp_path_factory.mktemp("home")
    rng = np.random.default_rng(0)
    looks = {
        "train": {"ash": [0] * 25, "beech": [1] * 25, "cedar": [2] * 25},
        "test": {"ash": [0] * 30, "beech": [1] * 20, "cedar": [2] * 3 + [0] * 7},
    }
    for part, classes in looks.items():
        for name, kinds in classes.items():
            (home / "data" / part / name).mkdir(parents=True)
            for row, kind in enumerate(kinds):
                Image.fromarray(striped(rng, kind, 16)).save(home / "data" / part / name / f"{row}.png")
    for path, name in PLANTED.items():
        Image.fromarray(striped(rng, ["ash", "beech"].index(name), 16)).save(home / "data" / path)
    return fewsight.run(
        home / "data", home / "Ann's model", budget="2steps", from_scratch=True, settings=CONV
    )


def opening(page):
    return re.search(r'(?s)<section id="first-screen">.*?</section>', page.read_text("utf-8"))[0]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def commands(page):
    return [shlex.split(html.unescape(line)) for line in re.findall(r"<pre>(.*?)</pre>", opening(page))]


def test_the_first_screen_gives_the_score_with_its_interval_baseline_and_weak_class(result):
    text = words(opening(result.report))
    own = result.results[0]
    rival = max(row.value for row in result.results if row.encoder != "chosen")
    assert "right on 88.3% of 60 test images" in text and f"{own.low:.1%} to {own.high:.1%}" in text
    assert "commonest class gets 50.0%" in text and f"gets {rival:.1%}" in text
    assert "weak on “cedar”, where it finds 3 of 10" in text and "takes 7 for “ash”" in text
    assert "(balanced accuracy), it gets 76.7%" in text and "balanced accuracy is 76.7%" in result.summary
    assert result.more_labels in text and "2 labels that may be wrong" in text
    assert 'class="warnings"' not in opening(result.report)


def test_its_commands_name_the_folder_as_it_is_now_and_work(result, cli, tmp_path, monkeypatch):
    shutil.copytree(result.out, tmp_path / "-Bob's $model")
    predict, export, _ = commands(fewsight.report(tmp_path / "-Bob's $model").report)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(result.out).parent / "data/test/ash", "NEW_IMAGES")
    assert cli(*predict[1:]).code == 0 and len(Path("predictions.csv").read_text("utf-8").splitlines()) == 31
    assert export == ["fewsight", "export", "./-Bob's $model", "--with-head", "--out", "./-Bob's $model-onnx"]


@pytest.mark.parametrize(
    "flags", ["", " --test TEST_IMAGES", " --labelled LABELLED_IMAGES --test TEST_IMAGES"]
)
def test_the_command_for_the_next_model_names_every_set_of_this_one(result, flags):
    made = result.model_copy(update={"command": f"fewsight run photos --out best{flags.lower()}"})
    update = first_screen(made, None, "best").steps[-1].command
    assert update == f"fewsight run IMAGES{flags} --update best --out best-2"


def test_raw_pixels_are_warned_of_and_not_offered_for_export(result, tmp_path):
    data = Path(result.out).parent / "data"
    fewsight.compare(data / "train", "pixels", probe="logistic", permutations=0, out=tmp_path)
    findings = collect_findings(fewsight.Predictor.load(tmp_path), load_images(data / "train"), None, None)
    screen = first_screen(
        result.model_copy(update={"method": "pixels", **findings.result_fields()}), None, "x"
    )
    assert "comparing raw pixels" in screen.warnings[0]
    assert [step.command.split()[1] for step in screen.steps] == ["predict", "run"]


def test_each_reason_to_distrust_the_score_is_a_warning(result):
    def warnings(**changes):
        return " ".join(first_screen(result.model_copy(update=changes), None, "best").warnings)

    own = result.results[0]
    assert warnings() == ""
    assert "camera tags" in warnings(caution=BY_FILES)
    assert "the plate" in warnings(caution="It goes by the plate.")
    assert "blind guess" in warnings(
        results=[own.model_copy(update={"low": own.baseline})], balanced_accuracy=None
    )
    assert "so few: 12" in warnings(results=[own.model_copy(update={"n": 12})])
    beaten = result.strongest_baseline.model_copy(update={"direction": "worse"})
    assert "simple method does better" in warnings(strongest_baseline=beaten)


def test_one_field_names_what_was_scored(result, tmp_path):
    folder = shutil.copytree(result.out, tmp_path / "copy")
    with writing_in(RunFolder.open(folder)):
        result.model_copy(update={"scored_on": "labelled images", "summary": "Use it."}).save(folder)
    text = words(fewsight.report(folder).report.read_text("utf-8"))
    assert "of 60 labelled images" in text and "test image" not in text.lower()
    assert "took no part in training" not in text


def test_mistakes_stand_beside_the_nearest_of_both_classes(result):
    strips = [strip for strip in ReportAssets.load(Path(result.out)).strips if strip.section == "mistakes"]
    assert len(strips) == 7
    predictor = fewsight.Predictor.load(result.out)
    images = load_images(Path(result.out).parent / "data")
    matrix, offset = predictor.encoder.inverse_whitening()
    features = (predictor.features(images) - offset) @ matrix.T
    is_training = np.array([path.startswith("train") for path in images.paths])
    features = features - features[is_training].mean(axis=0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    for strip in strips:
        assert (strip.title, strip.captions) == ("ash", ["cedar", "ash", "ash", "cedar", "cedar"])
        cosines = features @ features[list(images.paths).index(strip.paths[0])]
        nearest = [images.paths[row] for row in np.argsort(-cosines) if is_training[row]]
        expected = [[path for path in nearest if f"/{name}/" in path][:2] for name in ("ash", "cedar")]
        assert strip.paths[1:] == [*expected[0], *expected[1]]
        assert f"<figcaption>{strip.paths[0]}<" in result.report.read_text("utf-8")


def test_a_scored_image_that_is_also_labelled_has_no_neighbour_from_its_own_group(result):
    predictor = fewsight.Predictor.load(result.out)
    loaded = load_images(Path(result.out).parent / "data/test")
    # Every cedar but the last is of one subject.
    cedars = [row for row, label in enumerate(loaded.labels) if label == "cedar"]
    images = loaded.subset(range(len(loaded)))
    images.groups[:] = ["subject" if row in cedars[:-1] else None for row in range(len(images))]
    held_out = HeldOut(predictor.scores(images), images.y(), images.group_ids(), predictor.target)
    scored = ScoredImages(images, Scored("chosen", "classifier", "data", held_out), None)
    cases = collect_findings(predictor, images, None, scored).cases
    of_subject = [case for case in cases if case.image.groups == ["subject"]]
    assert len(of_subject) >= 6
    assert all(list(case.neighbours.paths[2:]) == [images.paths[cedars[-1]]] for case in of_subject)
    assert all(case.image.paths[0] not in case.neighbours.paths for case in cases)


def test_the_gallery_takes_the_surest_of_each_kind_of_mistake_in_turn():
    scores = np.eye(3)[[0, 2, 1, 1, 1]] * np.array([[9], [8], [1], [3], [2]])
    held_out = HeldOut(scores, np.zeros(5, dtype=int), np.arange(5), Classes("abc"))
    assert mistakes(held_out).tolist() == [3, 1, 4, 2]


def test_planted_labels_are_listed_and_a_shared_report_names_no_file(result):
    assert {row.path: row.predicted for row in result.doubtful_labels} == PLANTED
    assert result.checked_labels == 77
    page = result.report.read_text("utf-8")
    assert all(path in page for path in PLANTED) and "These are suggestions" in page
    shared = fewsight.report(result.out, images=False).report.read_text("utf-8")
    assert "2 of the 77 labels" in shared and "fewsight predict DIR" in shared
    assert not re.findall(r"\.png|Ann&|image/jpeg", shared)


def doubted(features, y):
    groups = np.arange(len(y))
    target = Classes([str(code) for code in range(y.max() + 1)])
    held_out = cross_validate(make_head("linear"), LabelledFeatures(features, y, groups), target, 0)
    order = np.linalg.norm(features[:, None] - features, axis=2).argsort(axis=1)[:, 1:]
    return set(doubtful_rows(held_out, lambda rows: y[order[rows]])[0].tolist())


def test_overlapping_classes_raise_few_false_alarms():
    rng = np.random.default_rng(0)
    truth = np.arange(600) % 4
    features = (2.8 * np.eye(8)[truth] + rng.normal(size=(600, 8))).astype(np.float32)
    assert len(doubted(features, truth)) <= 6
    found = doubted(features, np.where(np.arange(600) < 30, (truth + 1) % 4, truth))
    assert len(found & set(range(30))) >= 15 and len(found - set(range(30))) <= 6


@pytest.mark.parametrize("y", [np.arange(300) % 3, (np.arange(300) < 9).astype(int)])
def test_labels_that_cannot_be_learned_are_not_doubted(y):
    assert doubted(np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32), y) == set()


@pytest.mark.parametrize(
    ("difference", "is_surer", "labels", "answer"),
    [
        ((0.08, 0.02, 0.14), True, 100, "Probably yes"),
        ((0.03, -0.02, 0.08), True, 100, "Probably, but"),
        ((0.03, -0.02, 0.08), False, 100, "That cannot be told from"),
        ((0.0, -0.01, 0.01), False, 100, "Probably not much"),
        ((0.08, 0.02, 0.14), True, 20, "That cannot be told, as it was measured on only some"),
    ],
)
def test_more_labels_are_promised_only_on_evidence(difference, is_surer, labels, answer):
    evidence = Evidence(Interval(*difference), 0.01, is_surer)
    assert plain_answer(evidence, Accuracy(), labels, 100, is_of_winner=True).startswith(answer)
