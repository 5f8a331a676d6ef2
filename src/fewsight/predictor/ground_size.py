"""How much ground a model's training images cover, so that it is not used at another scale."""

import math
import statistics
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples, notify
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import GROUND_FILE
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.rasters.georeference import Georeference, pixel_side

TOLERANCE = 1.25
"""Scales within this factor count as one. Cutting at a whole number of pixels can miss by as much."""
_FILES_MEASURED = 400
_FEWEST_IN_A_FOLDER = 2


class _Measure(NamedTuple):
    """The lengths on the ground of one image's side and of one of its pixels."""

    side: float
    pixel: float
    unit: str


class GroundSize(Record):
    """The sides of the training images on the ground."""

    least: float
    usual: float
    most: float
    unit: str

    @classmethod
    def of(cls, images: Dataset) -> Self | None:
        """Measure the images that a model learns from, or return ``None`` if they are not georeferenced."""
        measures = list(chain.from_iterable(_measures_by_folder(images).values()))
        if not measures:
            return None
        unit = statistics.mode(measure.unit for measure in measures)
        sides = [measure.side for measure in measures if measure.unit == unit]
        return cls(least=min(sides), usual=statistics.median_low(sides), most=max(sides), unit=unit)

    def save(self, folder: Path) -> None:
        """Write the size into an output folder."""
        write_record(folder / GROUND_FILE, self)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the size that an output folder holds, if it holds one."""
        return read_record(folder / GROUND_FILE, cls) if (folder / GROUND_FILE).exists() else None

    def check(self, images: Dataset) -> None:
        """Stop if the images of some scene cover more or less ground than the training images did.

        Their pixel count may differ, because every image is resampled to the encoder's size.
        """
        learned = f"The model learned from images that are {_length(self.usual, self.unit)} across"
        medians = {}
        for scene, measures in _measures_by_folder(images).items():
            comparable = [measure for measure in measures if measure.unit == self.unit]
            if comparable:
                medians[scene] = sorted(comparable)[len(comparable) // 2]
        if not medians:
            notify(
                f"{learned}. These images do not say how much ground they cover, so that is not checked.",
                kind="ground size not checked",
            )
        faults = [
            self._describe_fault(scene, measure)
            for scene, measure in medians.items()
            if not self.least / TOLERANCE <= measure.side <= self.most * TOLERANCE
        ]
        if faults:
            raise FewsightError(
                f"{learned}, and its answers at another ground resolution would be wrong. "
                f"{examples(faults, separator='; ')}. Give `fewsight tile` that size and a new --out; tiles "
                "of the same ground size are resampled to suit the model."
            )

    def _describe_fault(self, scene: Path, measure: _Measure) -> str:
        size = round(self.usual / measure.pixel)
        fix = f"cut it with --size {size}" if size >= 2 else "it is too coarse for this model"
        side = _length(measure.side, measure.unit)
        pixel = _length(measure.pixel, measure.unit)
        return f"{scene.name} has images of {side}, at {pixel} a pixel: {fix}"


def _length(value: float, unit: str) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g} {unit}"


def _measures_by_folder(images: Dataset) -> dict[Path, list[_Measure]]:
    """Measure a sample of each folder's georeferenced files. The tiles of one scene share a folder."""
    files_by_folder = defaultdict(list)
    for file in _files(images):
        if file.lower().endswith((".tif", ".tiff")):
            files_by_folder[Path(file).parent].append(file)
    measures = {}
    for folder, files in files_by_folder.items():
        wanted = max(_FEWEST_IN_A_FOLDER, _FILES_MEASURED // len(files_by_folder))
        sample = files[:: math.ceil(len(files) / wanted)]
        measures[folder] = [measure for measure in map(_measure, sample) if measure is not None]
    return measures


def _files(images: Dataset) -> list[str]:
    if isinstance(images, ImageDataset):
        return [source.path(row) for source, row in filter(None, map(images.files, range(len(images))))]
    if isinstance(images, FeatureDataset) and images.root:
        return [str(Path(images.root, path)) for path in images.paths]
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
