"""``load.py``: the code that runs an exported model without fewsight."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewsight.core.outputs import write_json
from fewsight.data.conversion import Reading
from fewsight.data.decoding.files import REDUCED_SIDE
from fewsight.data.decoding.picture import LARGEST_MEASUREMENT, USUAL_NO_DATA, WHITE
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.encoders.training_files import RawForm


class Loading(NamedTuple):
    """The lines of the code that depend on the format."""

    library: str
    imports: str
    loading: str
    embedding: str | None = None
    """The end of a function that returns the features of ``batch``, or ``None`` for a whole predictor."""


_READING = '''\
import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
{imports}

with suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()

folder = {folder}
settings = json.loads((folder / "preprocessing.json").read_text("utf-8"))
files = settings["files"]
{loading}


def listed(images):
    """Return a list or a stack of images as it is, and a single image in a list."""
    shape = getattr(images, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4, files["bands"]))
    is_one = is_one_array or are_channel_files(images) or isinstance(images, (str, Path, bytes, Image.Image))
    return [images] if is_one else images


def are_channel_files(image):
    """Tell whether this is a tuple with a file for each channel, in the order of the training images."""
    is_tuple_of_paths = isinstance(image, tuple) and all(isinstance(each, (str, Path)) for each in image)
    return settings["stacks_files"] and is_tuple_of_paths


def read(image):
    """Return the raw pixels [height, width, bands] of a path, a PIL picture or its bytes, or an array."""
    if are_channel_files(image):
        return stacked([read(file) for file in image])
    if isinstance(image, bytes):
        return decoded(io.BytesIO(image))
    if isinstance(image, Image.Image):
        return as_in_training(image)
    if not isinstance(image, (str, Path)):
        return np.atleast_3d(image)
    # Pillow holds neither deep colour nor further bands.
    is_picture = files["type"] == "uint8" and files["bands"] in (1, 3)
    if Path(image).suffix.lower() in (".tif", ".tiff") and (not is_picture or has_pages(image)):
        import tifffile

        with tifffile.TiffFile(image) as tiff:
            axes = tiff.series[0].axes
            values = tiff.series[0].asarray()
        for place in (place for place, axis in enumerate(axes) if axis in "ZQI" and values.shape[place] > 1):
            values = projected(values, place)
        values = np.moveaxis(values, [axes.index(axis) for axis in "YX"], [0, 1])
        return values.reshape(*values.shape[:2], -1)[..., : files["bands"]]
    if not is_picture and files["bands"] > 1:
        import imagecodecs

        return np.atleast_3d(imagecodecs.imread(image))[..., : files["bands"]]
    return decoded(image)


def has_pages(file):
    """Tell whether a TIFF has channels or depths as pages, of which Pillow reads only the first."""
    with Image.open(file) as picture:
        return picture.mode == "L" and getattr(picture, "n_frames", 1) > 1


def projected(values, axis):
    """Reduce a z-stack to one plane, as in training."""
    if files["z"] == "middle":
        return values.take([values.shape[axis] // 2], axis)
    if files["z"] == "mean":
        mean = values.mean(axis, float, keepdims=True)
        return (mean if values.dtype.kind == "f" else mean.round()).astype(values.dtype)
    return np.fmax.reduce(values, axis, keepdims=True)


def stacked(channels):
    """Join channels at the size of the largest, by repeating the pixels of the others."""
    size = max((channel.shape[:2] for channel in channels), key=np.prod)

    def enlarged(channel):
        lines = [(2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, channel.shape)]
        return channel[np.ix_(*lines)]

    return np.dstack([enlarged(channel) for channel in channels])


def decoded(file):
    """Return the pixels of a picture's file. A large JPEG is decoded at a reduced size."""
    with Image.open(file) as picture:
        if settings["reduces_jpegs_to"]:
            picture.draft(picture.mode, (settings["reduces_jpegs_to"],) * 2)
        return as_in_training(picture)


def as_in_training(image):
    """Turn a PIL picture upright, convert its colours to sRGB, and lay it on the training background."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        pixels = np.atleast_3d(image)
        if image.mode == "I" and files["type"] in ("int16", "uint16"):  # Pillow widens some of these.
            return pixels.astype("int16" if pixels.min() < 0 else files["type"])
        return pixels.astype(pixels.dtype.name)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    profile = image.info.get("icc_profile") if settings["converts_profiles"] else None
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode != "CMYK":
        image = image.convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError):  # A damaged profile is ignored, as viewers ignore it.
            image = in_srgb(image, profile)
    image = image.convert(mode)
    if opacity is not None:
        background = Image.new("L", image.size, settings["background"]).convert(mode)
        image = Image.composite(image, background, opacity)
    return np.atleast_3d(image)


def in_srgb(image, profile):
    """Convert a picture's colours, unless its profile differs from sRGB only by rounding."""
    mode = image.mode
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    srgb = ImageCms.createProfile("sRGB")
    convert = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags).apply
    if mode != "CMYK":
        levels = np.stack(np.meshgrid(*[np.arange(0, 256, 15, dtype=np.uint8)] * len(mode)), axis=-1)
        probe = Image.frombytes(mode, (levels.size // len(mode), 1), levels.tobytes())
        if np.abs(np.asarray(convert(probe)).astype(int) - np.atleast_3d(probe)).max() <= 1:
            return image
    return convert(image).getchannel("G") if mode == "L" else convert(image)


'''

_PREDICTING = '''\
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])


def outputs(image):
    """Return the graph's outputs by their names, for one path, PIL picture or array."""
    pixels = read(image)
    if (pixels.shape[2], files["bands"]) == (1, 3):
        pixels = pixels.repeat(3, axis=2)
    elif (pixels.shape[2], files["bands"]) == (3, 1) and pixels.dtype == np.uint8:
        pixels = np.atleast_3d(Image.fromarray(pixels).convert("L"))
    if (pixels.dtype.name, pixels.shape[2]) != (files["type"], files["bands"]):
        raise ValueError(
            f"This image has {{pixels.shape[2]}} bands of {{pixels.dtype.name}}, and the model takes "
            f"{{files['bands']}} of {{files['type']}}, in the units of its training files."
        )
    values = session.run(None, {{"image": pixels.astype(files["type"])[None]}})
    return {{output.name: value[0] for output, value in zip(session.get_outputs(), values)}}


def predict(images):
    """Return a dict of the outputs for each path, PIL picture or array, with the label as its name."""
    rows = [
        {{name: value if name == "mask" else value.tolist() for name, value in outputs(each).items()}}
        for each in listed(images)
    ]
    return [row | {{"label": named(row["label"])}} if "label" in row else row for row in rows]


def named(label):
    """Return a class's name, or the names of an image's several labels joined by semicolons."""
    if isinstance(label, list):
        return ";".join(name for name, is_given in zip(classes, label) if is_given)
    return classes[label]
'''

_EMBEDDING = '''\
def nominal(raw):
    """Return uint8, or else floats with NaN for no data, in which an 8-bit or 16-bit type's white is 1."""
    form = files
    if raw.dtype.name != files["type"]:
        white = {{"uint8": 255, "uint16": 65535, "int16": 65535}}.get(raw.dtype.name, 1)
        form = dict(scale=1 / white, offset=0, no_data=None, band_order=None, is_eight_bit=white == 255)
    missing = raw.astype(np.float32) == np.array(form["no_data"], np.float32)
    if raw.dtype == np.uint8:
        missing &= missing.all(axis=2, keepdims=True)
    if raw.dtype.kind != "u":
        missing |= np.isin(raw, {markers}) | ~(np.abs(raw.astype(float)) < {largest})
    values = np.where(missing, np.nan, raw.astype(float)) * form["scale"] + form["offset"]
    if form["band_order"]:
        values = values[..., form["band_order"]]
    if form["is_eight_bit"] and not missing.any():
        return (values * 255).round().astype(np.uint8)
    return values.astype(np.float32)


{fitting}


def preprocess(image):
    """Make the model's input of a path, a PIL picture, or raw pixels [height, width, bands]."""
    low, high, mean, std = (settings[key] for key in ("low", "high", "mean", "std"))
    unit = fitted(nominal(read(image)), settings["size"], low, high)
    return np.nan_to_num((unit - mean) / std).transpose(2, 0, 1).astype(np.float32)


def embed(images):
    """Features [images, width]."""
    batch = np.stack([preprocess(image) for image in listed(images)])
{embedding}
'''

_RESIZING = '''\
def resized(pixels, height, width):
    """Return nominal floats at this size. Beside no-data, a pixel is the mean of what is known under it."""

    def resize(values, how):
        bands = values.transpose(2, 0, 1)
        return np.dstack([Image.fromarray(band).resize((width, height), how) for band in bands])

    values = resize(pixels, Image.BICUBIC)
    if np.isnan(values).any():
        share = resize((~np.isnan(pixels)).astype(np.float32), Image.BILINEAR)
        known = resize(np.nan_to_num(pixels), Image.BILINEAR) / np.where(share >= 0.5, share, np.nan)
        values = np.where(np.isnan(values), known, values)
    if values.shape[2] == 3 and len(settings["mean"]) == 1:
        values = values @ np.float32([0.299, 0.587, 0.114])
        values = np.atleast_3d(values.round() if pixels.dtype == np.uint8 else values)
    return values / (255 if pixels.dtype == np.uint8 else 1)


'''

_STRETCHING = '''\
def fitted(pixels, size, low, high):
    """Stretch the whole image to the model's size, and bring its values into 0..1."""
    return ((resized(pixels, size, size) - low) / np.subtract(high, low)).clip(0, 1)'''

_CROPPING = '''\
def fitted(pixels, size, low, high):
    """Scale the image to cover the model's size, cut out its centre, and bring its values into 0..1."""
    height, width = (round(side * (size / min(pixels.shape[:2]))) for side in pixels.shape[:2])
    top, left = (height - size) // 2, (width - size) // 2
    centre = resized(pixels, height, width)[top : top + size, left : left + size]
    return ((centre - low) / np.subtract(high, low)).clip(0, 1)'''

_PADDING = '''\
def fitted(pixels, size, low, high):
    """Scale the image to lie within the model's size, repeat its edges, and bring its values into 0..1."""
    sides = [max(1, round(side * (size / max(pixels.shape[:2])))) for side in pixels.shape[:2]]
    rows, columns = ((np.arange(size) + (side - size) // 2).clip(0, side - 1) for side in sides)
    return ((resized(pixels, *sides)[rows][:, columns] - low) / np.subtract(high, low)).clip(0, 1)'''

_CROPPING_AS_PRETRAINED = '''\
def fitted(pixels, size, low, high):
    """Bring the values into 0..1, and resize and crop them in eight bits, as the pretrained model did."""
    values = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
    unit = ((values - np.float32(low)) / np.float32(np.subtract(high, low))).clip(0, 1)
    unit = np.where(np.isnan(unit), np.float32(settings["mean"]), unit)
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


def snippet_for(preprocessing: Preprocessing, loading: Loading, folder: Path | None) -> str:
    """Return the code for the export in ``folder``, or else for one that it lies in."""
    template = _READING + (_PREDICTING if loading.embedding is None else _EMBEDDING)
    return template.format(
        folder="Path(__file__).parent" if folder is None else f"Path({str(folder.resolve())!a})",
        fitting=_fitting_code(preprocessing),
        markers=USUAL_NO_DATA,
        largest=LARGEST_MEASUREMENT,
        **loading._asdict(),
    )


def _fitting_code(preprocessing: Preprocessing) -> str:
    if preprocessing.crop is not None:
        return _CROPPING_AS_PRETRAINED.format(resizing=_RESIZING_BY_LIBRARY[preprocessing.crop.library])
    return _RESIZING + {"crop": _CROPPING, "pad": _PADDING}.get(preprocessing.fit, _STRETCHING)


def write_settings(folder: Path, preprocessing: Preprocessing, form: RawForm) -> None:
    """Write ``preprocessing.json``, which the code reads."""
    scaling = preprocessing.scaling
    # A model of 0.1.0 has no record of how its images were read: without their profiles, and on white.
    reading = scaling.reading or Reading()
    settings: dict[str, Any] = {
        "size": preprocessing.size[0],
        "fit": preprocessing.fit,
        "crop": preprocessing.crop and preprocessing.crop.model_dump(),
        **scaling.model_dump(exclude={"reading"}),
        "converts_profiles": scaling.reading is not None,
        "reduces_jpegs_to": REDUCED_SIDE if preprocessing.reduces_jpegs else None,
        "background": WHITE if reading.background is None else reading.background,
        "band_names": list(reading.band_names),
        "stacks_files": reading.is_stacked,
        "files": form.model_dump(),
    }
    write_json(folder / "preprocessing.json", settings)


def folded_statistics(encoder: NetworkEncoder) -> tuple[list[float], list[float]]:
    """Return the mean and deviation that do the whole scaling in one step, for tools that know no other."""
    scaling = encoder.preprocessing.scaling
    span = np.subtract(scaling.high, scaling.low)
    return (scaling.low + span * scaling.mean).tolist(), (span * scaling.std).tolist()
