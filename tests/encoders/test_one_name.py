"""One name gives the same features wherever it is used, and no image is embedded twice."""

import runpy
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder
from tests.released_models import save_released
from tests.tiny import settings_for

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

FITS = [None, "crop"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_released(tmp_path_factory.mktemp("model"), "dinov2", crops=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oblong")
    rng = np.random.default_rng(0)
    for index in range(24):
        label = "ab"[index % 2]
        (folder / label).mkdir(exist_ok=True)
        pixels = rng.integers(256, size=(45, 70, 3), dtype=np.uint8) // (1 + index % 2)
        Image.fromarray(pixels).save(folder / label / f"{index}.png")
    return folder


def pictures(data):
    return [Image.open(data / path) for path in load_images(data).paths]


@torch.no_grad()
def by_transformers(model, data, fit):
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    if fit == "crop":
        inputs = processor(pictures(data), return_tensors="pt")
    else:
        whole = [picture.resize((32, 32), Image.Resampling.BICUBIC) for picture in pictures(data)]
        inputs = processor(whole, do_resize=False, do_center_crop=False, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(model)(**inputs).pooler_output.numpy()


@pytest.fixture
def embedded(monkeypatch):
    """The paths of all the images that go through a network."""
    paths = []
    batches = NetworkEncoder.batches

    def recording(self, images, *layers):
        paths.extend(images.paths)
        return batches(self, images, *layers)

    monkeypatch.setattr(NetworkEncoder, "batches", recording)
    return paths


COMMANDS = {
    "embed": lambda data, model, out, fit: fewsight.embed(data, model, fit=fit),
    "evaluate": lambda data, model, out, fit: fewsight.evaluate(data, model, fit=fit),
    "compare": lambda data, model, out, fit: fewsight.compare(data, [model], permutations=0, fit=fit),
    "curate": lambda data, model, out, fit: fewsight.curate(data, 6, encoder=model, fit=fit),
    "diversity": lambda data, model, out, fit: fewsight.diversity(data, model, fit=fit),
    "run": lambda data, model, out, fit: fewsight.run(data, out, encoder=[model], budget="1steps", fit=fit),
}


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_gets_the_librarys_features(command, fit, model, data, tmp_path, monkeypatch):
    expected = dict(zip(load_images(data).paths, by_transformers(model, data, fit), strict=True))
    used = {}
    features = Encoder.features

    def recording(self, dataset, layer="pooled"):
        found = features(self, dataset, layer)
        # `run` also tries a model at smaller sizes, and reads earlier layers after the pooled one.
        if self.pretrained_sources and not len(self.image_table) and self.preprocessing.size == (32, 32):
            used.update(zip(dataset.paths, found[:, : self.width], strict=True))
        return found

    monkeypatch.setattr(Encoder, "features", recording)
    COMMANDS[command](data, model, tmp_path / "out", fit)
    assert len(used) > len(expected) / 2
    np.testing.assert_allclose(list(used.values()), [expected[path] for path in used], atol=1e-4)


@pytest.mark.parametrize("fit", FITS)
def test_the_wrappers_give_the_librarys_features(fit, model, data):
    expected = by_transformers(model, data, fit)
    transformer = fewsight.SklearnEncoder(model, fit_mode=fit)
    np.testing.assert_allclose(transformer.fit_transform(pictures(data)), expected, atol=1e-4)
    module = fewsight.TorchEncoder(model, fit=fit)
    np.testing.assert_allclose(module(module.preprocess(pictures(data))).detach(), expected, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["dinov2", "timm"])
def test_a_folder_keeps_its_starts_crop_in_commands_and_exports(family, data, tmp_path):
    start = save_released(tmp_path / "start", family, crops=True)
    # At so low a rate, the trained encoder is still the pretrained model.
    settings = {"optim.lr": 1e-12, "optim.batch_size": 4, "optim.precision": "fp32"}
    out = tmp_path / "out"
    fewsight.pretrain(
        data, out, method="supervised", init=start, fit="crop", budget="1steps", settings=settings
    )
    own = fewsight.embed(data, out)
    assert own.fit == "crop"
    if family == "dinov2":
        np.testing.assert_allclose(own.features, by_transformers(start, data, "crop"), atol=1e-4)
    asked = fewsight.embed(data, out, fit="stretch")
    assert np.array_equal(asked.features, own.features)
    assert any("keeps the fit" in notice for notice in asked.notices)
    for format in ("timm", "transformers"):
        exported = fewsight.export(out, tmp_path / format, format=format).out
        embed = runpy.run_path(str(exported / "load.py"))["embed"]
        np.testing.assert_allclose(embed(pictures(data)), own.features, atol=1e-4)
    # An export's own description of its preprocessing, which its library reads, is the same crop.
    described = tmp_path / ("timm" if family == "timm" else "transformers")
    np.testing.assert_allclose(
        fewsight.embed(data, described_copy(described), fit="crop").features, own.features, atol=1e-4
    )


def described_copy(export):
    """Copy an export without fewsight's manifest, as it would arrive from a hub."""
    return shutil.copytree(export, f"{export}-published", ignore=shutil.ignore_patterns("fewsight.json"))


def test_a_network_that_is_trained_on_crops_is_exported_with_them(data, tmp_path):
    settings = settings_for("simclr")
    fewsight.pretrain(data, tmp_path / "out", method="simclr", fit="crop", budget="1steps", settings=settings)
    fewsight.export(tmp_path / "out", tmp_path / "model")
    embed = runpy.run_path(str(tmp_path / "model/load.py"))["embed"]
    features = fewsight.embed(data, tmp_path / "out").features
    np.testing.assert_allclose(embed(pictures(data)), features, atol=1e-4)
    stretched = [picture.resize((16, 16), Image.Resampling.BICUBIC) for picture in pictures(data)]
    assert not np.allclose(embed(stretched), features, atol=1e-3)


def test_adding_a_file_embeds_that_file_alone(model, data, tmp_path, embedded):
    folder = shutil.copytree(data, tmp_path / "data")
    before = fewsight.embed(folder, model)
    embedded.clear()
    Image.new("RGB", (50, 60), "teal").save(folder / "a" / "00.png")
    after = fewsight.embed(folder, model)
    assert embedded == ["a/00.png"]
    assert np.array_equal(after.features[[after.paths.index(path) for path in before.paths]], before.features)


def test_precision_does_not_depend_on_the_order_of_calls(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: True)
    found = []
    for order in (("bf16", "fp32"), ("fp32", "bf16")):
        monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / order[0]))
        found.append({each: fewsight.embed(data, model, precision=each).features for each in order})
    assert all(np.array_equal(found[0][each], found[1][each]) for each in ("bf16", "fp32"))
    assert not np.array_equal(found[0]["bf16"], found[0]["fp32"])


def test_a_teacher_needs_no_single_file_of_weights(data, tmp_path):
    teacher = save_released(tmp_path / "whole", "vit")
    shards = tmp_path / "shards"
    transformers.AutoModel.from_pretrained(teacher).save_pretrained(shards, max_shard_size="50KB")
    shutil.copy(tmp_path / "whole" / "preprocessor_config.json", shards)
    assert not (shards / "model.safetensors").exists()
    settings = settings_for("distil")
    result = fewsight.pretrain(data, tmp_path / "out", teacher=shards, budget="1steps", settings=settings)
    assert result.method == "distil"


def test_a_folders_table_has_the_images_of_its_start_and_teacher(data, tmp_path):
    def trained(name, images, **options):
        method = "distil" if options else "simclr"
        settings = settings_for(method)
        fewsight.pretrain(
            images, tmp_path / name, method=method, budget="1steps", settings=settings, **options
        )
        return ImageTable.load(tmp_path / name)

    noise = np.random.default_rng(1).integers(256, size=(2, 8, 16, 16, 3), dtype=np.uint8)
    start = trained("start", data)
    assert len(start.hashes("test")) == 4 and len(start.learned_from) == 20
    assert set(start.hashes("unlabelled", "test")) == set(load_images(data).content_hashes)
    teacher = trained("teacher", noise[0])
    student = trained("student", noise[1], init=tmp_path / "start", teacher=tmp_path / "teacher")
    own = load_images(noise[1]).content_hashes
    assert set(student.learned_from) == {*own, *start.learned_from, *teacher.learned_from}
    assert not student.used_labels


def test_a_compare_folder_stands_for_the_encoder_that_won(model, data, tmp_path):
    fewsight.compare(data, [model], out=tmp_path / "out", permutations=19, fit="crop")
    features = fewsight.embed(data, tmp_path / "out").features
    np.testing.assert_allclose(features, by_transformers(model, data, "crop"), atol=1e-4)
