"""The preprocessing inside an exported graph, against Pillow and torchvision as training calls them."""

import numpy as np
import onnxruntime
import pytest
import rasterio
import torch
from onnx import helper

from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.preprocessing import Crop, Preprocessing
from fewsight.encoders.runtime.symbols import Recording, Symbol
from fewsight.encoders.training_files import RawForm, TrainingFiles
from fewsight.predictor.export.preprocessing_graph import preprocessed
from tests.deep_files import KINDS, write_files

SHAPES = [(32, 32), (32, 45), (64, 64), (7, 5), (333, 500), (701, 203), (96, 47), (43, 32)]
UNIT = PixelScaling(low=(0,) * 3, high=(1,) * 3, mean=(0.25,) * 3, std=(1,) * 3)
FITS = {
    "stretch": {},
    "crop": {"fit": "crop"},
    **{
        f"{library} {interpolation} {resized}": {
            "fit": "crop",
            "crop": Crop(resized=resized, interpolation=interpolation, library=library),
        }
        for library in ("timm", "transformers")
        for interpolation, resized in (("bicubic", 37), ("bilinear", (37, 35)))
    },
}


def graph_of(form, preprocessing):
    recording = Recording("test")
    image = Symbol(recording, "image", np.dtype(form.type))
    result = preprocessed(image, form, preprocessing)
    inputs = [image.declared(["images", "height", "width", form.bands])]
    graph = helper.make_graph(recording.nodes, "test", inputs, [result.declared(None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda images: session.run(None, {"image": images})[0]


def as_in_training(preprocessing, images):
    pixels = np.stack([preprocessing.fitted(image) for image in images])
    return preprocessing.inputs(pixels, torch.device("cpu"), torch.float32).numpy()


@pytest.mark.parametrize("fit", FITS)
def test_bytes_are_resized_cropped_and_rounded_as_in_training(fit):
    preprocessing = Preprocessing((32, 32), UNIT, **FITS[fit])
    graph = graph_of(RawForm.assumed(UNIT), preprocessing)
    for shape in SHAPES:
        images = np.random.default_rng(0).integers(256, size=(2, *shape, 3), dtype=np.uint8)
        levels = 255 * np.abs(graph(images) - as_in_training(preprocessing, images))
        # Without AVX2, torchvision does not keep bilinear resizing to integers.
        is_exact = "transformers bilinear" not in fit or "AVX" in torch.backends.cpu.get_cpu_capability()
        assert levels.max() < (0.01 if is_exact else 1.01), shape


@pytest.mark.parametrize("fit", ["stretch", "crop", "timm bicubic 37"])
@pytest.mark.parametrize(
    ("type", "marker"), [("int16", -9999), ("float32", np.nan), ("uint16", 7), ("uint8", 7)]
)
def test_gaps_are_resized_as_in_training(fit, type, marker):
    white = {"float32": 1, "uint8": 255}.get(type, 65535)
    scaling = UNIT.model_copy(update={"low": (20 / white,) * 3, "high": (240 / white,) * 3})
    preprocessing = Preprocessing((32, 32), scaling, **FITS[fit])
    declared = marker if marker == 7 else None
    form = RawForm(type=type, bands=3, scale=(1 / white,), no_data=(declared,), is_eight_bit=type == "uint8")
    graph = graph_of(form, preprocessing)
    for height, width in SHAPES:
        raw = np.random.default_rng(0).integers(10, 250, size=(2, height, width, 3)).astype(type)
        raw[0, : height // 3, width // 4 :] = raw[0, -2, 1] = marker
        nominal = np.where(raw == marker, np.nan, raw / np.float32(white)).astype(np.float32)
        images = [nominal[0], raw[1] if type == "uint8" else nominal[1]]
        expected = np.concatenate([as_in_training(preprocessing, [image]) for image in images])
        errors = np.abs(graph(raw) - expected)
        assert errors.max() < 0.005 and np.mean(errors > 1e-4) < 0.002, (height, width)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_raw_pixels_of_files_are_read_as_in_training(kind, tmp_path):
    files = write_files(tmp_path, kind)
    images = load_images(files)
    preprocessing = Preprocessing((16, 16), PixelScaling.fit(images))
    graph = graph_of(TrainingFiles.of(images, preprocessing.scaling)[0].form, preprocessing)
    for row in (0, -1):
        with rasterio.open(files[row]) as file:
            raw = np.moveaxis(file.read(), 0, 2)
        expected = as_in_training(preprocessing, [images.read(row)])
        np.testing.assert_allclose(graph(raw[None]), expected, atol=1e-4)
