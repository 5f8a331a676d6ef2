import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fewsight
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import untrained_encoder
from fewsight.evaluation.scorer import PROTOCOLS
from fewsight.nn.backbone import BackboneConfig
from tests.pictures import write_class_folders
from tests.released_models import save_released
from tests.tiny import VIT, make_images, settings_for

SHORT = VIT | {"probe.sgd_epochs": 3, "probe.attentive_epochs": 3, "probe.draws": 2}


@pytest.mark.parametrize("crops", [False, True])
def test_every_protocol_scores_a_backbone_beside_pixels(class_folders, crops):
    result = fewsight.evaluate(
        class_folders, "random", protocol=list(PROTOCOLS), settings=SHORT | {"probe.crops": crops}
    )
    scores = {row.protocol: row.value for row in result.results if row.encoder == "random"}
    assert list(scores) == list(PROTOCOLS) and min(scores["knn"], scores["attentive"]) > 0.8
    assert {row.reference for row in result.differences} == {"pixels"}


def test_label_fractions_are_means_over_draws(class_folders, cli):
    rows = cli(
        "evaluate",
        class_folders,
        "--encoder",
        "gaussian",
        "--protocol",
        "knn",
        "--label-fraction",
        0.2,
        "--label-fraction",
        1,
        "--json",
    ).json["results"]
    assert [(row["label_fraction"], row["note"]) for row in rows[:2]] == [
        (0.2, "mean of 5 label draws"),
        (1, "k = 20"),
    ]


def test_k_is_clamped_and_reported(tmp_path):
    train, test = (
        write_class_folders(tmp_path / name, per_class=n, seed=n) for name, n in (("a", 2), ("b", 1))
    )
    result = fewsight.evaluate(train, "pixels", test=test, protocol="knn")
    assert (result.results[0].note, result.results[0].n) == ("k = 6", 3)
    assert any("k = 6 in place of 20" in notice for notice in result.notices)


def test_labels_are_matched_by_name_when_the_test_set_lacks_a_class(class_folders, tmp_path):
    shutil.rmtree(write_class_folders(tmp_path / "test", ("ash", "Beech", "CEDAR"), seed=1) / "ash")
    row = fewsight.evaluate(class_folders, "pixels", test=tmp_path / "test").results[0]
    assert (row.value, row.baseline) == (1, 0.5)


def test_test_images_in_the_training_set_are_a_leak_and_left_out_of_it(tmp_path):
    train, test = (
        write_class_folders(tmp_path / name, per_class=n, seed=n) for name, n in (("a", 4), ("b", 2))
    )
    shutil.copy(test / "ash" / "000.png", train / "ash" / "copy.png")
    result = fewsight.evaluate(train, "pixels", test=test, protocol="knn")
    assert result.results[0].note == "k = 12" and any(
        n.startswith("Leak: 1 image") and "copy.png" in n for n in result.notices
    )
    with pytest.raises(fewsight.FewsightError, match="leak"):
        fewsight.evaluate(test, "pixels", test=test)


def write_grouped(root, with_groups):
    """Sixty scenes, each in five near-identical copies and with a label drawn at random."""
    rng, lines = np.random.default_rng(0), ["file,class,patient" if with_groups else "file,class"]
    root.mkdir()
    for scene in range(60):
        base, label = rng.integers(30, 220, (4, 4, 3)).repeat(4, 0).repeat(4, 1), rng.choice(["no", "yes"])
        for copy in range(5):
            Image.fromarray((base + rng.integers(-2, 3, base.shape)).astype(np.uint8)).save(
                root / f"{scene}-{copy}.png"
            )
            lines.append(f"{scene}-{copy}.png,{label}" + f",{scene}" * with_groups)
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


@pytest.mark.sweep
def test_near_identical_groups_with_random_labels_score_at_chance(tmp_path):
    table, half = write_grouped(tmp_path / "grouped", True), {"probe.test_fraction": 0.5}
    evaluated = fewsight.evaluate(table, "pixels", settings=half)
    ran = fewsight.run(
        table, tmp_path / "out", budget="10steps", from_scratch=True, settings=settings_for("dino") | half
    )
    assert all(row.low < 0.5 < row.high and row.value < 0.7 for row in evaluated.results + ran.results)
    # Without the column, the search for near-duplicates finds the same units.
    loose = fewsight.evaluate(write_grouped(tmp_path / "loose", False), "pixels", settings=half)
    assert [row.value for row in loose.results] == [row.value for row in evaluated.results]


def test_embed_writes_features_that_evaluate_scores_alike(class_folders, cli, tmp_path):
    written = cli("embed", class_folders, "--encoder", "random", "--out", tmp_path / "f.npz", "--json").json
    with np.load(tmp_path / "f.npz", allow_pickle=False) as stored:
        assert stored["features"].shape == (36, written["width"]) and stored["labels"][0] == "ash"
    direct = fewsight.evaluate(class_folders, "random").results[:2]
    stored = fewsight.evaluate(tmp_path / "f.npz").results
    assert [(row.encoder, row.n, row.value) for row in stored] == [
        ("features", 6, row.value) for row in direct
    ]
    assert stored[1].value == 1


def test_a_validation_split_tunes_and_is_not_scored(tmp_path):
    for seed, (name, count) in enumerate((("train", 4), ("valid", 3), ("test", 2))):
        write_class_folders(tmp_path / name, per_class=count, seed=seed)
    knn, linear = fewsight.evaluate(tmp_path, "pixels").results
    assert (knn.n, knn.note) == (6, "k = 12") and linear.note != f"penalty {1 / 12:.2g}"


@pytest.mark.parametrize("config", [{"kind": "conv"}, {"size": 16, "patch": 4, "depth": 2, "drop_path": 0.5}])
def test_embedding_twice_gives_the_same_features_and_changes_no_buffer(config):
    images = make_images()
    encoder = untrained_encoder(
        "e", BackboneConfig(**config), PixelScaling.fit(images), 0, torch.device("cpu")
    )
    before = encoder.fingerprint()
    np.testing.assert_array_equal(encoder.embed(images), encoder.embed(images))
    assert encoder.fingerprint() == before


def test_an_encoder_that_fails_to_load_does_not_stop_the_others(class_folders, tmp_path):
    result = fewsight.evaluate(class_folders, [tmp_path / "absent", "pixels"])
    assert {row.encoder for row in result.results} == {"pixels"} and any(
        "is left out" in n for n in result.notices
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "./absent"}, "absent"),
        ({"encoder": "pixels", "protocol": "attentive"}, "needs a network's token map"),
        ({"encoder": "pixels", "label_fraction": 10}, "Write 10% as 0.1"),
    ],
)
def test_mistakes_are_named(class_folders, options, message):
    with pytest.raises(fewsight.FewsightError, match=message):
        fewsight.evaluate(class_folders, **options)


def test_unlabelled_data_cannot_be_scored(class_folders):
    with pytest.raises(fewsight.FewsightError, match="too few labels"):
        fewsight.evaluate(class_folders / "ash", "pixels")


@pytest.mark.parametrize(("fit", "is_stated"), [(None, True), ("stretch", False), ("crop", False)])
def test_a_pretrained_models_default_fit_is_stated(class_folders, tmp_path, fit, is_stated):
    model = save_released(tmp_path / "model", "timm", crops=True)
    result = fewsight.evaluate(class_folders, [model, "pixels"], protocol="knn", fit=fit)
    assert any(notice.endswith(f"whole: {model}.") for notice in result.notices) == is_stated
