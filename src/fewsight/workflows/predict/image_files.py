"""``predict --write-masks`` and ``--heatmaps``: a file for each image, in a folder that mirrors DATA."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import Destination, Ledger, check_replaceable, output_path
from fewsight.core.run_folder import MANIFEST, RunFolder, check_available, claim
from fewsight.data.bands import preview
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.file_names import on_disk
from fewsight.data.masks.writing import write_mask
from fewsight.data.names import unique_names
from fewsight.data.rasters.georeference import Georeference
from fewsight.predictor.predictor import Predictor
from fewsight.reporting.overlays import heat_colours, under_heat

_COMMAND = "predict"
_UNSAFE = re.compile(r'[<>:"\\|?*\x00-\x1f]')
_GEOREFERENCED = (".tif", ".tiff", ".jp2", ".vrt")


def check_folder(folder: Path, option: str) -> None:
    """Refuse, before any slow work, a folder that holds anything but this option's own files."""
    try:
        check_available(folder, _COMMAND)
    except FewsightError as error:
        raise FewsightError(str(error).replace("--out", option)) from None
    if (folder / MANIFEST).exists() and (other := RunFolder.open(folder).request.get("option")) != option:
        raise FewsightError(f"{folder} holds the files of {other}. Give {option} another folder.")


@contextmanager
def claim_folder(folder: Path, option: str, files: Sequence[Path]) -> Iterator[None]:
    """Hold the folder, once none of these files is found to have been edited since it was written."""
    with claim(folder, _COMMAND, {"option": option}):
        destination = Destination(folder.absolute(), _COMMAND, Ledger.inside(folder.absolute()))
        for file in files:
            check_replaceable(file.absolute(), destination)
        yield


def stems_for(paths: Sequence[str]) -> list[str]:
    """Return a relative path without an extension for each image. Images that share a stem keep theirs."""
    parts = [PurePosixPath(os.path.normpath(path).replace(os.sep, "/")).parts for path in paths]
    if any(own[0] in ("/", "..") or own[0].endswith(":") for own in parts):
        shared = len(os.path.commonprefix([own[:-1] for own in parts]))  # noqa: RUF071  # Of whole names.
        parts = [own[shared:] for own in parts]
    names = ["/".join(_UNSAFE.sub("_", part) for part in own if part not in ("/", "..")) for own in parts]
    stems = [name.rpartition(".")[0] if has_image_suffix(name) else name for name in names]
    counts = Counter(map(str.casefold, stems))
    return unique_names(
        [stem if counts[stem.casefold()] == 1 else name for stem, name in zip(stems, names, strict=True)]
    )


@dataclass(frozen=True)
class ImageFiles:
    """Writes each image's mask or, for a model that paints none, its heat map."""

    images: ImageDataset
    predictor: Predictor
    places: Sequence[Georeference | None]
    files: list[Path]

    @classmethod
    def of(cls, folder: Path, images: ImageDataset, predictor: Predictor) -> "ImageFiles":
        """Name the files. The mask of a georeferenced image is a GeoTIFF."""
        places = [_place_of(images.file(row)) if predictor.legend else None for row in range(len(images))]
        files = [
            folder / on_disk(f"{stem}{'.png' if place is None else '.tif'}")
            for stem, place in zip(stems_for(images.paths), places, strict=True)
        ]
        return cls(images, predictor, places, files)

    def write(self, row: int, found: np.ndarray) -> None:
        """Write one image's class indices, or its levels of heat and a picture of them."""
        file = self.files[row]
        if legend := self.predictor.legend:
            write_mask(file, found, legend, self.places[row])
            return
        levels = Image.fromarray(found)
        levels.putpalette(heat_colours().tobytes())
        with output_path(file, durable=False) as scratch:
            levels.save(scratch, format="PNG", compress_level=1)
        encoder = self.predictor.encoder.parts[0]
        assert encoder.preprocessing is not None
        picture = preview(encoder.as_read(self.images).read(row), encoder.preprocessing.scaling)
        with output_path(file.with_suffix(".overlay.jpg"), durable=False) as scratch:
            Image.fromarray(under_heat(picture, found)).save(scratch, format="JPEG", quality=90)


def _place_of(file: str | None) -> Georeference | None:
    if file is None or not file.lower().endswith(_GEOREFERENCED):
        return None
    from fewsight.data.rasters.opening import open_raster  # Slow to import, and most sets have no TIFF.

    try:
        with open_raster(Path(file)) as raster:
            return raster.place
    except Unreadable:
        return None  # It is a stack or a series, which has no single place.
