import json
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import errors

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import NetworkEncoder, untrained_encoder
from fewsight.heads.linear import LinearHead
from fewsight.nn.backbone import BackboneConfig
from fewsight.training.step import Trainer
from fewsight.workflows.run import policy
from fewsight.workflows.run.fitting import FittedEncoder, Validator
from fewsight.workflows.run.training_data import TrainingData
from tests.pictures import striped, write_class_folders
from tests.released_models import save_released
from tests.tiny import CONV, make_images

pytestmark = pytest.mark.usefixtures("blank_figures")

BASELINES = ["untrained", "pixels"]
STORED = ("encoder.safetensors", "classifier.safetensors", "classifier.json")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_released(tmp_path_factory.mktemp(family), family) for family in ("dinov2", "timm")]


@pytest.fixture
def hurried(monkeypatch):
    """A run that sees a minute as over once a few steps are done, and so races as a long one would."""
    monkeypatch.setattr(policy, "_SHORTEST_TRAINING", 0)
    # What is tried must not depend on how quick or busy this machine is.
    monkeypatch.setattr(
        "fewsight.workflows.run.measuring._pace", lambda *_: policy.Pace(0.0, 0.1, 1e11, 1e11)
    )
    monkeypatch.setattr(policy, "TRIAL_SHARE", 0.001)
    monkeypatch.setattr("fewsight.workflows.run.candidates.fine_tuned._FEWEST_EXPOSURES", 0)
    monkeypatch.setattr("fewsight.training.setup.seconds_per_step", lambda *_: 4.0)
    monkeypatch.setattr("fewsight.training.pacing.Pacer.review", lambda self, timeline, *_: timeline)


@pytest.fixture
def no_baseline_wins(monkeypatch):
    monkeypatch.setattr("fewsight.workflows.run.search.baseline_ahead", lambda *_: None)


def let_challengers_win(monkeypatch):
    """Make every challenger look better than the incumbent."""
    monkeypatch.setattr("fewsight.workflows.run.search.replaces", lambda *_: True)


def stripes(count, seed=0, shift=0, bands=3):
    rng = np.random.default_rng(seed)
    pixels = np.stack([striped(rng, index % 3, 16, bands) for index in range(count)])
    return pixels, ["abc"[(index + shift) % 3] for index in range(count)]


def hashes(data):
    return np.unique(load_images(data).content_hashes)


def stored(folder):
    return [(Path(folder) / name).read_bytes() for name in STORED]


def test_a_tiny_set_keeps_a_frozen_encoder_with_the_statistics_of_compare(
    class_folders, models, cli, tmp_path
):
    words = [word for model in models for word in ("--encoder", model)]
    result = cli("run", class_folders, "--out", tmp_path / "out", "--budget", "1m", *words, "--json").json
    assert {each["kind"] for each in result["candidates"]} == {"fused", *BASELINES} and result["steps"] == 0
    assert [each["outcome"] for each in result["candidates"]].count("chosen") == 1
    assert all(row["p_adjusted"] < 0.05 for row in result["cross_validation"] if row["metric"] == "auc")
    assert (result["results"][0]["encoder"], result["results"][0]["protocol"]) == ("chosen", "classifier")
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(
        text in page for text in ("Outside weights were used", "beats shuffled labels", "More labels: with")
    )
    assert {row.label for row in fewsight.predict(tmp_path / "out", class_folders / "ash").predictions} == {
        "ash"
    }
    assert fewsight.export(tmp_path / "out", tmp_path / "timm").largest_difference < 1e-4
    again = cli(*shlex.split(result["exact_command"])[1:], "--json").json
    assert stored(again["out"]) == stored(result["out"])


@pytest.mark.parametrize("labels", [450, pytest.param(30, marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_a_replay_with_other_test_labels_changes_no_choice_and_no_weight(labels, models, hurried, tmp_path):
    pixels, names = stripes(1000 if labels == 30 else labels)
    options = {
        "labelled": (pixels[:labels], names[:labels]),
        "encoder": models,
        "budget": "1m",
        "settings": CONV,
    }
    first = fewsight.run(pixels, tmp_path / "first", test=stripes(30, seed=1), **options)
    wrong = fewsight.run(
        pixels, tmp_path / "wrong", test=stripes(30, seed=1, shift=1), replay=first.out, **options
    )
    kinds = {"fused", "fine-tuned"} if labels == 450 else {"fused", "distilled", "adapted"}
    assert {each.kind for each in first.candidates} == {*kinds, *BASELINES}
    assert {"dropped in screening", "dropped after its trial", "went on"} <= {
        c.outcome for c in first.candidates
    }
    assert (first.candidates, first.reason) == (wrong.candidates, wrong.reason)
    assert (
        stored(first.out) == stored(wrong.out) and first.results[0].value > 0.9 > 0.1 > wrong.results[0].value
    )
    logs = [sorted(Path(out).glob("candidates/*/metrics.jsonl")) for out in (first.out, wrong.out)]
    losses = [
        [[json.loads(line)["loss"] for line in log.read_text().splitlines()] for log in each] for each in logs
    ]
    assert losses[0] == losses[1] and len(losses[0]) == 3


@pytest.mark.sweep
def test_the_frozen_encoder_stays_unless_a_rival_is_shown_better(models, tmp_path, monkeypatch):
    options = {"test": stripes(30, seed=1), "encoder": models[0], "budget": "2steps"}
    kept = fewsight.run(stripes(450), tmp_path / "kept", **options)
    assert [each.outcome for each in kept.candidates if each.kind == "fine-tuned"] == [
        "not shown to be better"
    ]
    assert kept.method == "fused" and "frozen encoder is kept" in kept.reason
    let_challengers_win(monkeypatch)
    beaten = fewsight.run(stripes(450), tmp_path / "beaten", **options)
    assert beaten.method == "supervised"
    assert beaten.differences[0].reference == kept.winner
    table = ImageTable.load(Path(beaten.out))
    learned_from = table.of_encoder().hashes("labelled")
    assert len(learned_from) == 450 - policy.validation_size(450) + 1
    assert np.array_equal(np.setxor1d(table.hashes("validation"), learned_from), hashes(stripes(450)))
    assert np.array_equal(table.hashes("test"), hashes(options["test"]))
    assert not len(ImageTable.load(Path(kept.out)).of_encoder())


@pytest.mark.sweep
def test_a_stopped_run_resumes_to_the_same_weights(models, hurried, tmp_path, monkeypatch):
    options = {"test": stripes(30, seed=1), "encoder": models, "budget": "1m"}
    options["settings"] = {"speed.checkpoint_seconds": 0}
    step, taken = Trainer.step, []

    def stopping(self, clock):
        taken.append(clock.step)
        return 1 / 0 if taken.count(0) == 3 and taken[-2:] == [1, 2] else step(self, clock)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", stopping)
        fewsight.run(stripes(450), tmp_path / "stopped", **options)
    taken.clear()
    monkeypatch.setattr(Trainer, "step", lambda self, clock: taken.append(clock.step) or step(self, clock))
    resumed = fewsight.run(stripes(450), tmp_path / "stopped", **options)
    assert taken[0] == 2
    whole = fewsight.run(stripes(450), tmp_path / "whole", replay=resumed.out, **options)
    assert resumed.candidates == whole.candidates and stored(resumed.out) == stored(whole.out)


@pytest.mark.sweep
def test_a_size_limit_gives_a_student_whose_classifier_learns_from_the_pool(models, tmp_path):
    pixels, names = stripes(600)
    table = (pixels, [name if row < 12 else None for row, name in enumerate(names)])
    result = fewsight.run(
        table, tmp_path, test=stripes(30, seed=1), encoder=models[0], max_params="8k", budget="9steps"
    )
    assert (
        result.method == "distil"
        and 4000 < result.parameters <= 8000
        and result.outside_weights == models[:1]
    )
    assert result.results[0].note.startswith("propagation head, on 12 labels and 5")
    assert result.results[0].value > 0.9


@pytest.mark.usefixtures("no_baseline_wins")
def test_offline_it_goes_on_from_scratch_and_says_so(class_folders, tmp_path, monkeypatch):
    def offline(*_):
        raise errors.LocalEntryNotFoundError("no network")

    monkeypatch.setattr("fewsight.encoders.hub.source.hf_hub_download", offline)
    result = fewsight.run(class_folders, tmp_path, budget="2steps", settings=CONV)
    assert "No pretrained model could be had, so the run goes on from scratch." in result.notices
    assert (result.method, result.outside_weights) == (
        "simclr",
        [],
    ) and "uses no outside" in result.report.read_text()


@pytest.mark.sweep
@pytest.mark.usefixtures("no_baseline_wins")
def test_weights_that_fail_to_load_do_not_end_the_run(class_folders, models, tmp_path):
    broken = shutil.copytree(models[0], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")
    result = fewsight.run(class_folders, tmp_path / "out", encoder=broken, budget="2steps", settings=CONV)
    assert result.method == "simclr" and any("is left out" in notice for notice in result.notices)


def test_without_labels_a_frozen_encoder_is_kept_and_no_score_is_claimed(class_folders, models, tmp_path):
    result = fewsight.run(class_folders / "ash", tmp_path, encoder=models[0], budget="1m")
    assert (result.results, result.method) == ([], "frozen") and "not known" in result.summary


@pytest.mark.sweep
def test_many_bands_are_all_used(models, tmp_path):
    result = fewsight.run(stripes(450, bands=5), tmp_path, encoder=models[0], bands="2,1,0", budget="2steps")
    assert NetworkEncoder.load(tmp_path, "cpu").backbone.bands == 5 and result.results[0].value > 0.9


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--max-params", "few"], "like 800, 1.2M"),
        (["--max-params", "10"], "smallest backbone has"),
        (["--max-params", "1k", "--set", "backbone.stages=[[32,1],[64,1]]"], "chosen backbone has"),
        (["--from-scratch", "--encoder", "x"], "Drop one"),
        (["--encoder", "./absent"], "does not exist"),
        (["--encoder", "pixels"], "is a baseline"),
        (["--fit", "crpo"], "crop"),
        (["--bands", "3,2,1"], "names band 3"),
        (["--set", "distil.label_weight=1"], "Leave distil.label_weight unset"),
        (["--from-scratch", "--replay", "absent"], "is not a folder"),
        (["--set", "method=supervised"], "use fewsight pretrain"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(extra, message, cli, tmp_path):
    refused = cli(
        "run", write_class_folders(tmp_path / "data", per_class=3), "--out", tmp_path / "out", *extra
    )
    assert refused.code == 2 and message in refused.err and not (tmp_path / "out").exists()


@pytest.mark.sweep
def test_a_named_method_is_what_trains_however_many_labels_there_are(tmp_path):
    result = fewsight.run(stripes(600), tmp_path / "a", budget="2steps", settings=CONV | {"method": "byol"})
    assert (result.method, [each.kind for each in result.candidates]) == (
        "byol",
        ["self-supervised", *BASELINES],
    )
    with pytest.raises(fewsight.FewsightError, match=r"another command \(max_params"):
        fewsight.run(
            stripes(600),
            tmp_path / "b",
            budget="2steps",
            settings=CONV | {"method": "byol"},
            max_params="9M",
            replay=result.out,
        )


@pytest.mark.sweep
def test_many_labels_in_too_few_groups_to_validate_on_are_cross_validated(models, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fewsight.evaluation.splitting.hold_out", lambda labels, *_: np.zeros(len(labels), bool)
    )
    result = fewsight.run(
        stripes(480), tmp_path, test=stripes(30, seed=1), encoder=models[0], budget="2steps"
    )
    assert {each.scored_on for each in result.candidates} == {"cross-validation on 399 labels"}
    assert [each.kind for each in result.candidates[-3:]] == ["adapted", *BASELINES]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("pool_bands", "labelled_bands", "is_pretrained"),
    [
        (1, 3, False),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(1, 1, True), (3, 1, False)]),
    ],
)
def test_deep_grey_and_colour_images_mix(
    pool_bands, labelled_bands, is_pretrained, models, tmp_path, monkeypatch
):
    let_challengers_win(monkeypatch)
    monkeypatch.setattr("fewsight.workflows.run.search.baseline_ahead", lambda *_: None)
    (pool, _), (pixels, names) = stripes(20, 1, bands=pool_bands), stripes(540, bands=labelled_bands)
    pool, pixels = (each.astype(np.uint16) * 16 for each in (pool, pixels))
    source = {"encoder": models[0]} if is_pretrained else {"from_scratch": True, "settings": CONV}
    result = fewsight.run(pool, tmp_path, labelled=(pixels, names), budget="2steps", **source)
    assert result.method == "supervised" and len(fewsight.predict(tmp_path, pixels[:2]).predictions) == 2


@pytest.mark.sweep
def test_trials_that_fail_leave_the_others_their_turn(models, hurried, tmp_path, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda self, clock: None if self.method.student.config.kind == "vit" else step(self, clock),
    )
    result = fewsight.run(
        stripes(600), tmp_path / "one", encoder=models[:1], budget="1m", settings={"optim.batch_size": 8}
    )
    assert result.method == "fused" and "name what failed" in result.reason
    both = fewsight.run(
        stripes(600), tmp_path / "both", encoder=models, budget="1m", settings={"optim.batch_size": 8}
    )
    assert [each.name for each in both.candidates if each.kind == "fine-tuned"] == [
        f"fine-tuned {models[1]}{end}" for end in (" (trial)", "")
    ]


@pytest.mark.usefixtures("no_baseline_wins")
def test_a_budget_too_short_for_anything_still_trains_and_says_that_it_overran(class_folders, tmp_path):
    result = fewsight.run(class_folders, tmp_path, budget="1s", from_scratch=True, settings=CONV)
    assert result.steps > 0 and any("was overrun" in notice for notice in result.notices)


def test_a_probe_fitted_without_the_whitening_gives_the_same_logits_through_it():
    images = make_images(30)
    plain = untrained_encoder(
        "e", BackboneConfig(kind="conv", size=16), PixelScaling.fit(images), 0, torch.device("cpu")
    )
    no_hashes = np.zeros(0, np.uint64)
    data = TrainingData(
        images,
        images,
        images.subset([]),
        images.target,
        PixelScaling.fit(images),
        no_hashes,
        0,
        0,
        0,
        images.subset([]),
    )
    validator = Validator(data, seed=0)
    fitted = FittedEncoder(plain.whitened(images, 1))
    head = LinearHead(weight=np.eye(3, 128), bias=np.ones(3))
    np.testing.assert_allclose(
        validator.head_inputs(fitted, images).train.features, plain.embed(images), atol=1e-5
    )
    logits = validator.behind_whitening(head, fitted).scores(fitted.encoder.embed(images))
    np.testing.assert_allclose(logits, head.scores(plain.embed(images)), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("has_bf16", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_no_image_is_embedded_twice_and_all_as_predict_embeds_them(has_bf16, models, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: has_bf16)
    monkeypatch.setattr("fewsight.encoders.precision.FEWEST_FLOPS", 0)
    monkeypatch.setattr("fewsight.encoders.precision._USUALLY_QUICKEST_FIRST", ("bf16",))
    let_challengers_win(monkeypatch)
    precisions = defaultdict(list)
    batches = NetworkEncoder.batches

    def counting(self, images, layers):
        weights = self.fingerprint().split()[0]
        for content in images.content_hashes.tolist():
            precisions[weights, content].append(self.precision)
        return batches(self, images, layers)

    monkeypatch.setattr(NetworkEncoder, "batches", counting)
    test = stripes(30, seed=1)
    options = {"test": test, "encoder": models[0], "budget": "2steps", "settings": CONV}
    result = fewsight.run(stripes(450), tmp_path / "out", **options)
    assert all(len(each) == len(set(each)) for each in precisions.values())
    assert result.precision == ("bf16" if has_bf16 else "fp32")
    chosen = NetworkEncoder.load(result.out, "cpu").fingerprint()
    used = [
        precisions[chosen, content] for images in (test, stripes(450)) for content in hashes(images).tolist()
    ]
    assert all(result.precision in each for each in used)
    # Only the sample that a precision is checked on is embedded in two.
    assert sum(len(each) > 1 for each in used) <= 8


@pytest.mark.sweep
def test_an_output_folder_is_never_validated_or_tested_on_what_it_learned_from(tmp_path):
    pixels, names = stripes(700)
    earlier = fewsight.pretrain(
        (pixels[:400], names[:400]),
        tmp_path / "earlier",
        test=stripes(6, seed=1),
        method="supervised",
        budget="2steps",
        settings=CONV,
    )
    result = fewsight.run(
        (pixels, names), tmp_path / "out", encoder=earlier.out, budget="2steps", settings=CONV
    )
    assert [each.kind for each in result.candidates] == ["frozen", "fine-tuned", *BASELINES]
    table = ImageTable.load(tmp_path / "out")
    seen = hashes(pixels[:400])
    assert np.isin(table.hashes("test"), hashes(pixels[400:])).sum() == result.results[0].n > 30
    assert len(table.hashes("validation")) > 30
    assert not np.isin(table.hashes("test", "validation"), seen).any()
    assert np.isin(seen, table.of_encoder().learned_from).all()

    # With no new training label, nothing can be compared, and no score on the old ones is reported.
    options = {"test": (pixels[350:450], names[350:450]), "encoder": earlier.out, "budget": "2steps"}
    options["settings"] = CONV
    result = fewsight.run((pixels[:60], names[:60]), tmp_path / "few", **options)
    assert [each.value for each in result.candidates] == [None] and result.cross_validation == []
    assert result.results[0].n == 50

    shutil.rmtree(earlier.out)
    fewsight.pretrain(pixels[:20], earlier.out, method="simclr", budget="1steps", settings=CONV)
    with pytest.raises(fewsight.FewsightError, match="the weights of"):
        fewsight.run((pixels[:60], names[:60]), tmp_path / "few", **options)


@pytest.mark.sweep
def test_a_model_that_cannot_be_trained_wins_frozen_and_is_stored_by_its_name(class_folders, tmp_path):
    model = save_released(tmp_path / "model", "siglip")
    result = fewsight.run(class_folders, tmp_path / "out", encoder=model, budget="2steps", settings=CONV)
    assert (result.method, result.outside_weights) == ("frozen", [model])
    assert not (tmp_path / "out" / "encoder.safetensors").exists()
    assert {row.label for row in fewsight.predict(result.out, class_folders / "ash").predictions} == {"ash"}


@pytest.mark.sweep
def test_the_fit_is_stored_with_the_encoder_and_is_part_of_the_request(class_folders, tmp_path):
    model = save_released(tmp_path / "model", "dinov2", crops=True)
    options = {"encoder": model, "budget": "2steps"}
    result = fewsight.run(class_folders, tmp_path / "out", fit="crop", **options)
    assert NetworkEncoder.load(result.out, "cpu").preprocessing.fit == "crop"
    assert "--fit crop" in result.exact_command
    with pytest.raises(fewsight.FewsightError, match="fit: was 'crop', now unset"):
        fewsight.run(class_folders, tmp_path / "out", **options)


@pytest.mark.sweep
def test_a_table_is_read_in_the_encoding_that_is_named(class_folders, tmp_path):
    names = {"ash": "ясень", "beech": "бук", "cedar": "кедр"}
    rows = [f"{file},{names[file.parent.name]}" for file in sorted(class_folders.glob("*/*"))]
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(["path,label", *rows]), encoding="iso8859_5")
    options = {"budget": "1steps", "from_scratch": True, "settings": CONV}
    result = fewsight.run(table, tmp_path / "out", encoding="iso8859_5", **options)
    assert result.classes == sorted(names.values()) and "--encoding iso8859_5" in result.command
