import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageCms

import fewsight
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import untrained_encoder
from fewsight.encoders.training_files import RawForm
from fewsight.nn.backbone import BackboneConfig
from fewsight.predictor.export.onnx import export_onnx
from fewsight.predictor.export.snippet import snippet_for, write_settings
from fewsight.predictor.export.timm import export_timm
from fewsight.predictor.export.transformers import export_transformers, refusal
from tests.pictures import photograph, write_class_folders
from tests.tiny import CONV, VIT, make_images, settings_for

_VIT = {"size": 16, "patch": 4, "width": 16, "depth": 2, "heads": 2}
BACKBONES = {
    "vit": _VIT | {"norm_eps": 1e-12},
    "dinov2": _VIT | {"layer_scale": 0.5, "pool": "mean"},
    "registers": _VIT | {"layer_scale": 0.5, "registers": 2},
    "causal": _VIT | {"cls_token": False, "pool": "mean", "causal_block": 2},
    "conv": {"kind": "conv", "size": 16, "stages": ((8, 1), (16, 2))},
    "timm": {"kind": "timm", "name": "test_resnet", "size": 32},
}
FORMATS = {"timm": export_timm, "transformers": export_transformers, "onnx": export_onnx}


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    ("format", "bands"), [("timm", 5), ("transformers", 5), pytest.param("onnx", 3, marks=pytest.mark.sweep)]
)
def test_every_backbone_gives_our_features_or_is_refused(backbone, format, bands, tmp_path):
    config, images = BackboneConfig(**BACKBONES[backbone]), make_images(bands=bands)
    if format == "transformers" and backbone in ("causal", "conv"):
        assert "transformers" in refusal(config)
        return
    encoder = untrained_encoder("e", config, PixelScaling.fit(images), 0, torch.device("cpu"))
    encoder = encoder.whitened(images, 0.5 * (backbone in ("conv", "vit")))
    loading = FORMATS[format](encoder, tmp_path)
    write_settings(tmp_path, encoder.preprocessing, RawForm.of(images))
    (tmp_path / "load.py").write_text(snippet_for(encoder.preprocessing, loading, None))
    embed = runpy.run_path(str(tmp_path / "load.py"))["embed"]
    for count in (1, 7):
        exported = embed([images.read(row) for row in range(count)])
        np.testing.assert_allclose(exported, encoder.embed(images)[:count], atol=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    data = write_class_folders(root / "a|b <i>")
    settings = settings_for("simclr", VIT) | {"whiten": 0.5}
    return data, fewsight.pretrain(data, root / "run", method="simclr", budget="3steps", settings=settings)


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
def test_the_printed_snippet_runs_without_fewsight(format, trained, cli, tmp_path):
    data, result = trained
    snippet = cli("export", result.out, "--format", format, "--out", tmp_path / "it's here").out
    script = f"""import sys
sys.modules.update(dict.fromkeys(["fewsight", *["torch"] * {format == "onnx"}]))
{snippet}
print(json.dumps(embed([Image.open(path) for path in sorted(Path(sys.argv[1]).iterdir())]).tolist()))"""
    exported = json.loads(subprocess.check_output([sys.executable, "-c", script, data / "ash"]))
    np.testing.assert_allclose(exported, fewsight.embed(data / "ash", result.out).features, atol=1e-4)
    card = (tmp_path / "it's here" / "README.md").read_text()
    assert "No outside weights" in card and "| trained | knn |" in card and "<i>" not in card


def test_the_snippet_lays_transparent_pixels_on_white_too(trained, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(2, size=(16, 16, 4), dtype=np.uint8) * 255)
    fewsight.export(trained[1].out, tmp_path)
    exported = runpy.run_path(str(tmp_path / "load.py"))["embed"]([picture])
    np.testing.assert_allclose(exported, fewsight.embed([picture], trained[1].out).features, atol=1e-4)


def test_a_backbone_without_that_form_is_refused_before_anything_is_written(class_folders, cli, tmp_path):
    fewsight.pretrain(class_folders, tmp_path / "run", budget="1steps", settings=settings_for("dino", CONV))
    refused = cli("export", tmp_path / "run", "--format", "transformers", "--out", tmp_path / "out")
    assert refused.code == 2 and "--format timm or onnx" in refused.err and not (tmp_path / "out").exists()


def test_the_snippet_converts_profiles_and_uses_the_training_background(tmp_path):
    rng = np.random.default_rng(0)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_green_swapped = (
        profile.replace(b"rXYZ", b"####").replace(b"gXYZ", b"rXYZ").replace(b"####", b"gXYZ")
    )
    (tmp_path / "shapes").mkdir()
    for number in range(8):
        white_shape = np.full((16, 16, 4), 255, np.uint8)
        white_shape[..., 3] = 255 * rng.integers(2, size=(16, 16))
        Image.fromarray(white_shape).save(tmp_path / f"shapes/{number}.png")
    coloured = rng.integers(256, size=(16, 16, 4), dtype=np.uint8)
    coloured[..., 3] = white_shape[..., 3]
    Image.fromarray(coloured).save(tmp_path / "shapes/profiled.png", icc_profile=red_and_green_swapped)
    fewsight.pretrain(
        tmp_path / "shapes", tmp_path / "run", budget="1steps", settings=settings_for("dino", CONV)
    )
    fewsight.export(tmp_path / "run", tmp_path / "model")
    embed = runpy.run_path(str(tmp_path / "model/load.py"))["embed"]
    exported = embed([Image.open(file) for file in sorted((tmp_path / "shapes").iterdir())])
    np.testing.assert_allclose(
        exported, fewsight.embed(tmp_path / "shapes", tmp_path / "run").features, atol=1e-4
    )


@pytest.mark.usefixtures("blank_figures")
def test_our_convolutional_net_loads_through_plain_timm(class_folders, tmp_path):
    settings = settings_for("simclr", CONV | {"backbone.stages": [[12, 2], [20, 1], [36, 3]]})
    fewsight.pretrain(class_folders, tmp_path / "run", method="simclr", budget="2steps", settings=settings)
    model = timm.create_model(
        f"local-dir:{fewsight.export(tmp_path / 'run', tmp_path / 'out').out}", pretrained=True
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted((class_folders / "ash").iterdir())
    features = model.eval()(torch.stack([transform(Image.open(file)) for file in files])).detach()
    np.testing.assert_allclose(features, fewsight.embed(files, tmp_path / "run").features, atol=1e-4)


@pytest.mark.usefixtures("blank_figures")
def test_the_whole_predictor_runs_with_only_onnx_runtime_and_pillow(trained, cli, tmp_path):
    data, result = trained
    model = fewsight.compare(data, result.out, probe="logistic", permutations=0, out=tmp_path / "model").out
    exported = cli("export", model, "--with-head", "--out", tmp_path / "out")
    assert "On 12 of your images" in exported.err
    rng = np.random.default_rng(0)
    files = sorted(data.glob("*/00[01].png"))
    scene = photograph(rng, 640)
    for height, width in ((600, 210), (200, 640), (9, 11)):
        files.append(tmp_path / f"{height}.png")
        Image.fromarray(scene[:height, :width]).save(files[-1])
    script = """import json, sys
sys.modules.update(dict.fromkeys(["fewsight", "torch"]))
import numpy as np, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
rows = []
for file in sys.argv[2:]:
    names = ["probabilities", "label", "unfamiliar"]
    shares, label, unfamiliar = session.run(names, {"image": np.asarray(Image.open(file))[None]})
    rows.append([classes[label[0]], bool(unfamiliar[0]), shares[0].tolist()])
print(json.dumps(rows))"""
    rows = json.loads(
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "out/model.onnx", *files])
    )
    ours = fewsight.predict(model, files, probabilities=True).predictions
    assert [row[:2] for row in rows] == [[row.label, row.unfamiliar] for row in ours]
    assert {row.unfamiliar for row in ours} == {False, True}
    shares = [[row.p_ash, row.p_beech, row.p_cedar] for row in ours]
    np.testing.assert_allclose([row[2] for row in rows], shares, atol=2e-3)
    predict = runpy.run_path(str(tmp_path / "out/load.py"))["predict"]
    assert [row["label"] for row in predict(files)] == [row.label for row in ours]
    for one in (str(files[0]), files[0].read_bytes(), np.asarray(Image.open(files[0]))):
        assert predict(one) == predict(files[:1])
    with pytest.raises(fewsight.FewsightError, match="is an export for other tools"):
        fewsight.Predictor.load(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "features of 36 training images" in card and "ash, beech, cedar" in card
    for file in (tmp_path / "out").iterdir():
        assert str(data.parent).encode() not in file.read_bytes(), file.name
