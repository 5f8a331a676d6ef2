"""New photographs and a new class arrive. The first model is checked, and the next is made from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight import FewsightError
from fewsight.encoders.network import NetworkEncoder
from fewsight.workflows.run.update.verdict import verdict_of
from tests.pictures import TINTS, photograph, with_object, write_leaves
from tests.released_models import save_released
from tests.small_runs import RUN, scored_in

pytestmark = pytest.mark.usefixtures("blank_figures")

OLD = ("miner", "phoma", "rust")
QUARTER = {"probe.test_fraction": 0.25}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("story")
    write_leaves(home / "first", dict.fromkeys(OLD, 16), seed=1)
    write_leaves(home / "march", dict.fromkeys(OLD, 8) | {"blight": 14}, seed=2)
    write_leaves(home / "april", dict.fromkeys(TINTS, 10), seed=3)
    for part in ("first", "march"):
        shutil.copytree(home / part, home / "all", dirs_exist_ok=True)
    return home


@pytest.fixture(scope="module")
def options(home):
    return {"encoder": save_released(home / "model", "dinov2"), "budget": "2steps"}


@pytest.fixture(scope="module")
def old(home, options):
    return fewsight.run(home / "first", home / "old", **options)


@pytest.fixture(scope="module")
def updated(home, old, tmp_path_factory):
    """The update on a machine with an empty cache, with the images that the pretrained model embedded."""
    embedded = []
    batches = NetworkEncoder.batches

    def counting(self, images, layers=("pooled",)):
        embedded.extend(images.paths if self.pretrained_sources else [])
        return batches(self, images, layers)

    before = contents(old.out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSIGHT_CACHE", str(tmp_path_factory.mktemp("empty")))
        patch.setattr(NetworkEncoder, "batches", counting)
        result = fewsight.run(home / "all", home / "new", update=old.out)
    assert contents(old.out) == before
    return result, embedded


@pytest.fixture(scope="module")
def new(updated):
    return updated[0]


def test_predict_on_class_folders_gives_the_accuracy_and_names_the_unknown_class(home, old):
    result = fewsight.predict(old.out, home / "march")
    is_right = [row.label == row.path.partition("/")[0] for row in result.predictions]
    whole, known = result.results
    assert (whole.value, whole.n, whole.baseline) == pytest.approx((np.mean(is_right), 38, 14 / 38))
    assert (known.note, known.n, known.value) == ("known classes", 24, pytest.approx(sum(is_right) / 24))
    assert result.unknown_classes == {old.out: ["blight"]}
    assert result.stored[0].value == old.results[0].value
    assert "worse than its stored score" in result.summary and "does not know “blight”" in result.summary


def test_without_labels_the_batch_is_found_to_have_changed(home, old):
    result = fewsight.predict(old.out, sorted((home / "march").glob("*/*.png")))
    assert not result.results and result.drift.changed and result.drift.p < 0.02
    assert all("blight" in path for path in result.drift.most_novel[:5])
    ordinary = [file for name in OLD for file in (home / "april" / name).iterdir()]
    assert not fewsight.predict(old.out, ordinary).drift.changed


def test_the_same_command_on_changed_data_says_what_changed_and_what_to_type(home, old, options, tmp_path):
    data = Path(shutil.copytree(home / "all", tmp_path / "leaves"))
    (data / "rust/1-0.png").rename(data / "miner/moved.png")
    (data / "rust/1-1.png").unlink()
    with pytest.raises(FewsightError) as refusal:
        fewsight.run(data, old.out, **options)
    assert "38 new images, 1 new class (blight), 1 changed label, 1 image gone" in str(refusal.value)
    assert f"fewsight run {data} --update {old.out} --out {old.out}-2" in str(refusal.value)


def test_compare_too_says_what_changed(home, tmp_path):
    options = {"encoder": "pixels", "probe": "logistic", "permutations": 0, "out": tmp_path}
    fewsight.compare(home / "first", **options)
    with pytest.raises(FewsightError, match="data have changed: 38 new images"):
        fewsight.compare(home / "all", **options)


def test_an_update_embeds_only_what_is_new_and_says_to_replace(home, old, updated):
    new, embedded = updated
    assert len(embedded) == 38 and all("/2-" in path for path in embedded)
    update = new.update
    assert (update.parent, update.verdict, update.changes.added) == (old.out, "replace", 38)
    assert new.summary.startswith("Replace the earlier model") and "blight" in new.classes
    assert {row.note: row.n for row in update.differences} == {
        "": 38,
        "shared classes": 24,
        "new classes": 14,
    }
    assert "Beside the earlier model" in new.report.read_text("utf-8")
    assert json.loads(Path(new.out, "fewsight.json").read_text())["request"]["update"]
    assert str(home) not in fewsight.report(new.out, images=False).report.read_text("utf-8")


@pytest.mark.sweep
def test_an_update_is_the_model_that_a_new_run_would_give(home, new, options, tmp_path):
    afresh = fewsight.run(home / "all", tmp_path, **options)
    assert afresh.winner == new.winner
    ours, theirs = (fewsight.predict(each.out, home / "april").to_frame() for each in (new, afresh))
    assert list(ours.label) == list(theirs.label) and ours.probability.to_numpy() == pytest.approx(
        theirs.probability
    )


def test_stored_models_are_scored_as_they_are_with_shared_and_new_classes_apart(home, old, new, cli):
    result = fewsight.evaluate(home / "april", model=[old.out, new.out])
    rows = {(row.encoder, row.note): row for row in result.results}
    for folder in (old.out, new.out):
        predictions = fewsight.predict(folder, home / "april").predictions
        accuracy = np.mean([row.label == row.path.partition("/")[0] for row in predictions])
        assert (rows[folder, ""].value, rows[folder, ""].protocol) == (pytest.approx(accuracy), "classifier")
    assert rows[old.out, "new classes"].value == 0 and rows[old.out, "shared classes"].n == 30
    directions = {row.note: row.direction for row in result.differences if row.encoder == old.out}
    assert directions == {"": "worse", "shared classes": "unclear", "new classes": "worse"}
    shown = cli("evaluate", home / "april", "--model", old.out, "--model", new.out).out
    assert "not known" in shown and f"{new.out} beats {old.out}: +" in shown


def test_what_any_of_the_models_learned_from_is_left_out_with_its_copies(home, old, new, tmp_path):
    data = Path(shutil.copytree(home / "april", tmp_path / "data"))
    shutil.copy(home / "march/rust/2-0.png", data / "rust/again.png")
    Image.open(home / "first/miner/1-0.png").resize((48, 48)).save(data / "miner/larger.jpg", quality=95)
    assert fewsight.evaluate(data, model=old.out).results[0].n == 41
    assert fewsight.evaluate(data, model=[old.out, new.out]).results[0].n == 40
    features = fewsight.embed(data, old.out, tmp_path / "features.npz").out
    assert fewsight.evaluate(features, model=old.out).results[0].n == 41
    with pytest.raises(FewsightError, match="any score would be a leak"):
        fewsight.evaluate(home / "first", model=old.out)
    result = fewsight.predict(old.out, home / "first")
    assert not result.results and any("would be a leak" in notice for notice in result.notices)


def test_new_images_are_grouped_by_the_column_that_the_model_was_given(home, tmp_path):
    def table(folder, first_lot):
        files = sorted(folder.glob("*/*.png"))
        lots = [f"L{first_lot + row // 2}" for row in range(len(files))]
        return {"path": files, "label": [file.parent.name for file in files], "lot": lots}

    quick = {"probe": "logistic", "permutations": 0}
    fewsight.compare(table(home / "first", 0), "pixels", group="lot", out=tmp_path, **quick)
    # Lots 20 to 23 are in both.
    for result in (
        fewsight.evaluate(table(home / "april", 20), model=tmp_path),
        fewsight.predict(tmp_path, table(home / "april", 20)),
    ):
        assert result.results[0].n == 32 and result.stored[0].metric == "accuracy"
    assert any("had groups" in notice for notice in fewsight.evaluate(home / "april", model=tmp_path).notices)


def test_labels_that_are_not_the_models_give_no_score(home, old, tmp_path):
    files = sorted((home / "april").glob("*/*.png"))
    labels = [file.parent.name for file in files]
    usual = fewsight.evaluate((files, labels), model=old.out).results
    assert fewsight.evaluate((files, [label.upper() for label in labels]), model=old.out).results == usual
    for others, cause in (
        (["monday", "tuesday"] * 20, "is a class of the model"),
        ([label.replace("miner", "miners") for label in labels], "two spellings"),
    ):
        result = fewsight.predict(old.out, (files, others))
        assert len(result.predictions) == 40 and not result.results and cause in " ".join(result.notices)
    fewsight.predict(old.out, files, out=tmp_path / "guesses.csv")
    with pytest.raises(FewsightError, match="own answers"):
        fewsight.evaluate(tmp_path / "guesses.csv", model=old.out)
    with pytest.raises(FewsightError, match="do not say which images"):
        fewsight.evaluate((fewsight.embed(files, old.out).features, labels), model=old.out)
    with pytest.raises(FewsightError, match="Leave out --encoder"):
        fewsight.evaluate(home / "april", "pixels", model=old.out)


def test_an_update_neither_forgets_nor_touches_the_earlier_folder(home, old, tmp_path):
    with pytest.raises(FewsightError, match="would forget them"):
        fewsight.run(home / "march", tmp_path / "out", update=old.out)
    for out in (old.out, Path(old.out, "next")):
        with pytest.raises(FewsightError, match="new folder outside it"):
            fewsight.run(home / "all", out, update=old.out)
    assert not (tmp_path / "out").exists() and not Path(old.out, "next").exists()


@pytest.mark.parametrize(
    ("overall", "shared", "new", "verdict"),
    [
        ("better", "worse", "better", "replace"),
        ("worse", "worse", "better", "keep"),
        ("unclear", "worse", "better", "keep"),
        ("unclear", "unclear", "better", "replace"),
        ("unclear", "better", "unclear", "unclear"),
    ],
)
def test_the_verdict(overall, shared, new, verdict):
    assert verdict_of({"": overall, "shared classes": shared, "new classes": new}) == verdict


@pytest.mark.sweep
def test_every_image_keeps_its_side_through_two_updates_with_corrections(home, options, tmp_path):
    data = Path(shutil.copytree(home / "first", tmp_path / "data"))
    first = fewsight.run(data, tmp_path / "1", **options, seed=5, min_recall="rust=0.8", settings=QUARTER)
    shutil.copytree(home / "march", data, dirs_exist_ok=True)
    second = fewsight.run(data, tmp_path / "2", update=first.out, seed=6)
    was_old = {path for path in scored_in(second.out) if "/1-" in path}
    assert was_old == scored_in(first.out) and len(scored_in(second.out) - was_old) == 10
    assert second.min_recall[0].label == "rust" and second.update.results[0].n == 22

    tested = sorted(scored_in(second.out))
    trained = next(path for path in sorted(data.glob("rust/*")) if f"rust/{path.name}" not in tested)
    trained.rename(data / "miner/corrected.png")
    Image.open(data / tested[0]).resize((48, 48)).save(data / tested[0].replace(".png", "-copy.png"))
    third = fewsight.run(data, tmp_path / "3", update=second.out)
    assert scored_in(third.out) == {*tested, tested[0].replace(".png", "-copy.png")}
    assert third.update.verdict == "unclear" and "changed labels" in third.update.summary
    assert fewsight.run(data, tmp_path / "3", update=second.out) == third


@pytest.mark.sweep
def test_a_test_image_that_gains_a_group_mate_in_training_is_on_neither_side(home, options, tmp_path):
    files = sorted((home / "first").glob("*/*.png"))
    labels = [file.parent.name for file in files]
    first = fewsight.run((files, labels), tmp_path / "1", **options, settings=QUARTER)
    tested = scored_in(first.out)
    linked = [min(tested), min(set(map(str, files)) - tested)]
    groups = ["both" if str(file) in linked else f"own {row}" for row, file in enumerate(files)]
    second = fewsight.run((files, labels, groups), tmp_path / "2", update=first.out)
    assert scored_in(second.out) == tested - {linked[0]}
    assert "on 36 labels" in second.results[0].note


@pytest.mark.sweep
def test_a_worse_model_does_not_replace_a_better(home, options, tmp_path):
    files = sorted((home / "first").glob("*/*.png"))
    labels = [file.parent.name for file in files]
    first = fewsight.run((files, labels), tmp_path / "1", **options, test=home / "april")
    with pytest.raises(FewsightError, match="was tested on"):
        fewsight.run((files, labels), tmp_path / "2", update=first.out)
    shuffled = np.random.default_rng(0).permutation(labels).tolist()
    second = fewsight.run((files, shuffled), tmp_path / "2", update=first.out, test=home / "april")
    assert second.update.verdict == "keep" and second.summary.startswith("Keep the earlier model.")


@pytest.mark.sweep
@pytest.mark.usefixtures("network_wins")
def test_an_update_goes_on_from_a_trained_encoder_and_is_scored_only_on_images_new_to_it(home, tmp_path):
    first = fewsight.run(home / "first", tmp_path / "1", **RUN)
    second = fewsight.run(home / "all", tmp_path / "2", update=first.out)
    assert first.out in second.winner and not second.outside_weights
    assert len(scored_in(second.out)) == 38 and all("/2-" in path for path in scored_in(second.out))


@pytest.mark.sweep
def test_other_options_for_the_encoder_bring_a_new_search(home, old, tmp_path):
    other = save_released(tmp_path / "other", "timm")
    result = fewsight.run(home / "all", tmp_path / "out", update=old.out, encoder=other)
    assert result.outside_weights == [str(other)] and result.update.results


@pytest.mark.sweep
def test_a_model_that_was_cross_validated_stays_so_until_the_new_labels_can_spare_a_test_set(
    home, old, tmp_path, monkeypatch
):
    monkeypatch.setattr("fewsight.workflows.run.policy.FEW_LABELS", 50)
    result = fewsight.run(home / "all", tmp_path / "few", update=old.out)
    assert (result.scored_on, result.results[0].n) == ("cross-validated images", 86)
    data = Path(shutil.copytree(home / "all", tmp_path / "data"))
    shutil.copytree(home / "april", data, dirs_exist_ok=True)
    result = fewsight.run(data, tmp_path / "many", update=old.out)
    assert result.scored_on == "test images" and not any("/1-" in path for path in scored_in(result.out))
    assert any("more than doubled" in notice for notice in result.notices)


@pytest.mark.sweep
def test_large_photographs_that_look_alike_are_known_again_by_predict(options, tmp_path):
    rng = np.random.default_rng(0)
    scene = np.asarray(Image.fromarray(photograph(rng, 64)).resize((2400, 1800)))
    for number in range(16):
        (tmp_path / "photos" / OLD[number % 2]).mkdir(parents=True, exist_ok=True)
        frame = Image.fromarray(with_object(rng, scene, size=200, noise=0))
        frame.save(tmp_path / "photos" / OLD[number % 2] / f"{number}.jpg")
    fewsight.run(tmp_path / "photos", tmp_path / "out", **options)
    result = fewsight.predict(tmp_path / "out", tmp_path / "photos")
    assert not result.results and any("would be a leak" in notice for notice in result.notices)


@pytest.mark.first_case
@pytest.mark.parametrize("name", ["orange", "phoma"])
def test_a_class_that_is_renamed_or_merged_is_no_gain(name, home, old, tmp_path):
    files = sorted([*home.glob("first/*/*.png"), *home.glob("april/[mpr]*/*.png")])
    labels = [file.parent.name.replace("rust", name) for file in files]
    update = fewsight.run((files, labels), tmp_path, update=old.out).update
    changes = update.changes
    assert changes.renamed_classes == {"rust": name}
    assert (changes.relabelled, changes.new_classes, changes.lost_classes) == (0, [], [])
    assert update.verdict == "unclear" and update.results[1].value > 0.9


@pytest.mark.sweep
def test_a_model_that_has_lost_a_class_is_not_recommended_outright(home, old, tmp_path):
    data = Path(shutil.copytree(home / "all", tmp_path / "data", ignore=shutil.ignore_patterns("rust")))
    result = fewsight.run(data, tmp_path / "out", update=old.out)
    assert result.update.differences[0].direction == "better" and result.update.verdict == "unclear"
    assert result.summary.startswith("This model no longer knows “rust”.")
    assert "1 class gone (rust)" in result.update.changes.in_words()
