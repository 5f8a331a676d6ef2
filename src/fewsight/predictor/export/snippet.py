"""The code that loads an exported model without fewsight, and the check that it gives our features."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.outputs import write_json, write_text
from fewsight.data.conversion import Reading
from fewsight.data.decoding.picture import WHITE
from fewsight.data.transforms.resizing import resize
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.preprocessing import Preprocessing

TOLERANCE = 1e-4

_SNIPPET = '''\
import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
{imports}

folder = {folder}
settings = json.loads((folder / "preprocessing.json").read_text("utf-8"))
{loading}


def as_in_training(image, mode):
    """Turn a PIL picture upright, convert its colours to sRGB, and lay it on the training background."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I;16", "I;16B", "F"):
        return image
    profile = image.info.get("icc_profile") if settings["converts_profiles"] else None
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode != "CMYK":
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # A damaged profile is ignored, as viewers ignore it.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    if opacity is not None:
        background = Image.new("RGB", image.size, (settings["background"],) * 3)
        image = Image.composite(image.convert("RGB"), background, opacity)
    return image.convert(mode)


{fitting}


def preprocess(image):
    """Make the model's input of a PIL picture, or of a uint8, uint16 or float array [height, width, bands].

    An array has its bands in the order of any band_names in preprocessing.json, and NaN for no data. If
    is_calibrated is true there, it holds floats to which the file's scale and offset have been applied.
    """
    low, high, mean, std = (settings[key] for key in ("low", "high", "mean", "std"))
    if isinstance(image, Image.Image):
        image = as_in_training(image, "RGB" if len(mean) == 3 else "L")
    pixels = np.atleast_3d(image)
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32) / (65535 if pixels.dtype.kind in "iu" else 1)
    unit = fitted(pixels, settings["size"], low, high)
    return np.nan_to_num((unit - mean) / std).transpose(2, 0, 1).astype(np.float32)


def embed(images):
    """Features [images, width]."""
    batch = np.stack([preprocess(image) for image in images])
{running}
'''
_STRETCHING = '''\
def fitted(pixels, size, low, high):
    """Stretch the whole image to the model's size, and bring its values into 0..1."""
    planes = [Image.fromarray(band).resize((size, size), Image.BICUBIC) for band in pixels.transpose(2, 0, 1)]
    values = np.dstack(planes) / (255 if pixels.dtype == np.uint8 else 1)
    return ((values - low) / np.subtract(high, low)).clip(0, 1)'''

_CROPPING = '''\
def fitted(pixels, size, low, high):
    """Scale the image to cover the model's size, cut out its centre, and bring its values into 0..1."""
    height, width = (round(side * (size / min(pixels.shape[:2]))) for side in pixels.shape[:2])
    bands = pixels.transpose(2, 0, 1)
    planes = [Image.fromarray(band).resize((width, height), Image.BICUBIC) for band in bands]
    top, left = (height - size) // 2, (width - size) // 2
    centre = np.dstack(planes)[top : top + size, left : left + size]
    values = centre / (255 if pixels.dtype == np.uint8 else 1)
    return ((values - low) / np.subtract(high, low)).clip(0, 1)'''

_CROPPING_AS_PRETRAINED = '''\
def fitted(pixels, size, low, high):
    """Bring the values into 0..1, and resize and crop them in eight bits, as the pretrained model did."""
    values = pixels / 255 if pixels.dtype == np.uint8 else pixels
    unit = ((values - low) / np.subtract(high, low)).clip(0, 1)
    unit = np.where(np.isnan(unit), settings["mean"], unit)
    pixels = (unit * 255).round().astype(np.uint8)
    crop = settings["crop"]
    if isinstance(crop["resized"], int):
        height, width = (crop["resized"] * side // min(pixels.shape[:2]) for side in pixels.shape[:2])
    else:
        height, width = crop["resized"]
{resizing}
    return pixels[top : top + size, left : left + size] / 255'''

# The libraries round pixel values, and the crop's corner, differently.
_RESIZING_BY_LIBRARY = {
    "timm": """\
    how = Image.Resampling[crop["interpolation"].upper()]
    bands = pixels.transpose(2, 0, 1)
    pixels = np.dstack([Image.fromarray(band).resize((width, height), how) for band in bands])
    top, left = round((height - size) / 2), round((width - size) / 2)""",
    "transformers": """\
    import torch
    from torchvision.transforms.v2 import InterpolationMode, functional

    planar = torch.from_numpy(pixels).permute(2, 0, 1)
    planar = functional.resize(planar, [height, width], InterpolationMode(crop["interpolation"]))
    pixels = planar.permute(1, 2, 0).numpy()
    top, left = (height - size) // 2, (width - size) // 2""",
}


def write_checked_snippet(
    encoder: NetworkEncoder, folder: Path, library: str, imports: str, loading: str, running: str
) -> tuple[str, float]:
    """Write ``load.py``, and return the same code for use anywhere and how far its features are from ours."""
    write_json(folder / "preprocessing.json", _described(encoder.preprocessing))
    fitting = _fitting_code(encoder.preprocessing)
    parts = {"imports": imports, "loading": loading, "fitting": fitting, "running": running}
    snippet = _SNIPPET.format(folder=f"Path({str(folder.resolve())!a})", **parts)
    difference, largest = _difference(encoder, snippet)
    # Made-up images can drive features far beyond 1, where float32 itself cannot hold 1e-4.
    if not difference <= TOLERANCE * max(1.0, largest / 10):
        raise FewsightError(
            f"The model in {folder} gives features up to {difference:.2g} from ours with this version "
            f"of {library}, so do not use it. Upgrade {library} and fewsight, and export again."
        )
    write_text(folder / "load.py", _SNIPPET.format(folder="Path(__file__).parent", **parts))
    return snippet, difference


def _fitting_code(preprocessing: Preprocessing) -> str:
    if preprocessing.crop is not None:
        return _CROPPING_AS_PRETRAINED.format(resizing=_RESIZING_BY_LIBRARY[preprocessing.crop.library])
    return _STRETCHING if preprocessing.fit == "stretch" else _CROPPING


def _described(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the content of ``preprocessing.json``."""
    scaling = preprocessing.scaling
    # A model of 0.1.0 has no record of how its images were read: without their profiles, and on white.
    reading = scaling.reading or Reading()
    return {
        "size": preprocessing.size[0],
        "fit": preprocessing.fit,
        "crop": preprocessing.crop and preprocessing.crop.model_dump(),
        **scaling.model_dump(exclude={"reading"}),
        "converts_profiles": scaling.reading is not None,
        "background": WHITE if reading.background is None else reading.background,
        "band_names": list(reading.band_names),
        "is_calibrated": any(values.is_calibrated for values in reading.ranges),
    }


def folded_statistics(encoder: NetworkEncoder) -> tuple[list[float], list[float]]:
    """Return the mean and deviation that do the whole scaling in one step, for tools that know no other."""
    scaling = encoder.preprocessing.scaling
    span = np.subtract(scaling.high, scaling.low)
    return (scaling.low + span * scaling.mean).tolist(), (span * scaling.std).tolist()


@torch.no_grad()
def _difference(encoder: NetworkEncoder, snippet: str) -> tuple[float, float]:
    """Run the very code that the user is given. Return its largest error, and our largest feature."""
    preprocessing = encoder.preprocessing
    images = _made_up_images(preprocessing)
    pixels = np.stack([preprocessing.fitted(image) for image in images])
    ours = encoder.module()(preprocessing.inputs(pixels, encoder.device, torch.float32)).numpy()
    namespace: dict[str, Any] = {}
    with seeded(0, "snippet"):
        exec(snippet, namespace)
    theirs = np.asarray(namespace["embed"](images))
    return float(np.abs(theirs - ours).max()), float(np.abs(ours).max())


def _made_up_images(preprocessing: Preprocessing) -> np.ndarray:
    """Return a few smooth images in the training images' range of values, of another shape than the input."""
    scaling = preprocessing.scaling
    height, width = preprocessing.size
    coarse = np.random.default_rng(0).normal(scaling.mean, scaling.std, (3, 5, 5, scaling.bands)).clip(0, 1)
    unit = np.stack([resize(image.astype(np.float32), (height + 7, width + 12)) for image in coarse])
    images = scaling.low + unit.clip(0, 1) * np.subtract(scaling.high, scaling.low)
    return (images * 255).astype(np.uint8) if scaling.is_identity else images.astype(np.float32)
