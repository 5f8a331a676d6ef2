"""How much ground a model's training images cover, so that it is not used at another scale."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.wording import examples
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.ground import pixel_side

GROUND_FILE = "ground.json"
_TOLERANCE = 1.25
"""Scales within this factor count as one. Cutting at a whole number of pixels can miss by as much."""
_FILES_MEASURED, _FEWEST_IN_A_FOLDER = 400, 2


class GroundSize(Record):
    """The sides of the training images on the ground."""

    least: float
    usual: float
    most: float
    unit: str


class _Measure(NamedTuple):
    side: float
    pixel: float
    unit: str


def record_ground(folder: Path, items: Dataset) -> None:
    """Store the ground size of the images that a model learns from, if they are georeferenced."""
    measures = [each for own in _measures_by_folder(items).values() for each in own]
    if measures:
        unit = statistics.mode(each.unit for each in measures)
        sides = [each.side for each in measures if each.unit == unit]
        size = GroundSize(least=min(sides), usual=statistics.median_low(sides), most=max(sides), unit=unit)
        write_record(folder / GROUND_FILE, size)


def check_ground(folder: Path, items: Dataset) -> None:
    """Stop if the images of some scene cover more or less ground than those that the model learned from.

    Their pixel count may differ, because every image is resampled to the encoder's size.
    """
    if not (folder / GROUND_FILE).exists():
        return
    trained = read_record(folder / GROUND_FILE, GroundSize)
    faults, is_checked = [], False
    for scene, measures in _measures_by_folder(items).items():
        if comparable := sorted(each for each in measures if each.unit == trained.unit):
            is_checked = True
            side, pixel, unit = comparable[len(comparable) // 2]
            if not trained.least / _TOLERANCE <= side <= trained.most * _TOLERANCE:
                size = round(trained.usual / pixel)
                fix = f"cut it with --size {size}" if size >= 2 else "it is too coarse for this model"
                found = f"images of {_length(side, unit)}, at {_length(pixel, unit)} a pixel"
                faults.append(f"{scene.name} has {found}: {fix}")
    learned = f"The model learned from images that are {_length(trained.usual, trained.unit)} across"
    if faults:
        raise FewsightError(
            f"{learned}, and its answers at another ground resolution would be wrong. "
            f"{examples(faults, separator='; ')}. Give `fewsight tile` that size and a new --out; tiles of "
            "the same ground size are resampled to suit the model."
        )
    if not is_checked:
        notify(
            f"{learned}. These images do not say how much ground they cover, so that is not checked.",
            kind="ground size not checked",
        )


def _length(value: float, unit: str) -> str:
    return f"{float(f'{value:.3g}'):,g} {unit}"


def _measures_by_folder(items: Dataset) -> dict[Path, list[_Measure]]:
    """Of a sample of each folder's georeferenced files. The tiles of one scene share a folder."""
    files = defaultdict(list)
    for file in _files(items):
        if file.lower().endswith((".tif", ".tiff")):
            files[Path(file).parent].append(file)
    count = max(_FEWEST_IN_A_FOLDER, _FILES_MEASURED // max(1, len(files)))
    return {
        folder: list(filter(None, map(_measure, own[:: math.ceil(len(own) / count)])))
        for folder, own in files.items()
    }


def _files(items: Dataset) -> list[str]:
    if isinstance(items, ImageDataset):
        return list(filter(None, map(items.file, range(len(items)))))
    if isinstance(items, FeatureDataset) and items.root:
        return [str(Path(items.root, path)) for path in items.paths]
    return []


def _measure(file: str) -> _Measure | None:
    import tifffile  # Slow to import, and most sets have no TIFF.

    try:
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            place = Georeference.of_tags(page.tags)
    except (OSError, ValueError, IndexError):
        return None  # Features can outlive their images, and a name can lie about the format.
    if place is None or not place.has_extent:
        return None
    pixel = pixel_side(place, page.imagelength / 2, page.imagewidth / 2)
    side = pixel * math.sqrt(page.imagelength * page.imagewidth)
    return _Measure(side, pixel, "m" if place.system or place.is_geographic else "map units")
