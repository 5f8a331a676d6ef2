"""The class masks of Pascal VOC, which hold indices or the colours of a label map."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.annotations.entries import label_name
from fewsight.data.annotations.export_folder import ExportFolder
from fewsight.data.annotations.shapes import BACKGROUND, IGNORED, DrawnShape
from fewsight.data.decoding.files import as_unreadable, opened, quiet_decoders, readable_formats
from fewsight.data.decoding.picture import Unreadable

LABEL_MAP = "labelmap.txt"
CLASS_LISTS = (LABEL_MAP, "class_names.txt")

PixelValue: TypeAlias = int | tuple[int, ...]

_VOID = 255
_MOST_VALUES = 4096
_COLOURED_LINE = re.compile(r"(.*?):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?")


class MaskLegend(NamedTuple):
    """The label of each index and of each colour."""

    file: str
    labels: Mapping[PixelValue, str]


def read_legend(folder: ExportFolder, file: str) -> MaskLegend:
    """Read a list of classes: one name on each line, or CVAT's ``name:r,g,b:parts:actions``."""
    classes: list[tuple[str, PixelValue | None]] = []
    for _, line in folder.lines(file):
        coloured = _COLOURED_LINE.fullmatch(line)
        name = coloured[1] if coloured else line.partition(":")[0] if file.endswith(LABEL_MAP) else line
        if not line.startswith("#") and name.strip() not in ("", IGNORED):
            label = BACKGROUND if name.strip().lower() == "background" else label_name(name)
            classes.append((label, tuple(map(int, coloured.groups()[1:])) if coloured else None))
    if posixpath.basename(file) == LABEL_MAP and all(label != BACKGROUND for label, _ in classes):
        classes.insert(0, (BACKGROUND, None))
    labels: dict[PixelValue, str] = {_VOID: IGNORED, usual_colour(_VOID): IGNORED}
    for index, (label, colour) in enumerate(classes):
        labels |= {index: label, colour or usual_colour(index): label}
    return MaskLegend(file, labels)


def usual_colour(index: int) -> tuple[int, ...]:
    """Return VOC's colour for an index, whose bits go to red, green and blue in turn, from the top down."""
    return tuple(sum((index >> (3 * bit + band) & 1) << (7 - bit) for bit in range(8)) for band in range(3))


def read_mask(
    folder: ExportFolder, file: str, legend: MaskLegend
) -> tuple[list[DrawnShape], tuple[int, int]]:
    """Return a shape for each class in a mask, and its width and height."""
    path = str(folder.path(file))
    with _opened_mask(path, file) as image:
        counts = image.getcolors(_MOST_VALUES)
        size = image.size
    values: Sequence[PixelValue] = [value for _, value in counts or []]  # type: ignore[misc]
    unknown = [value for value in values if value not in legend.labels]
    if unknown or counts is None:
        what = f"the value {min(unknown)}" if unknown else "thousands of colours"
        raise FewsightError(
            f"The mask {file} has {what}, for which {legend.file} has no class. Add the class there, or save "
            "the mask as PNG without smoothing."
        )
    shapes = [
        DrawnShape(legend.labels[value], "mask", (0, 0, *size), partial(_pixels_with, path, file, value))
        for value in sorted(values)
        if legend.labels[value] != BACKGROUND
    ]
    return shapes, size


def _pixels_with(path: str, file: str, value: PixelValue) -> np.ndarray:
    with _opened_mask(path, file) as image:
        return (np.atleast_3d(np.asarray(image)) == value).all(axis=2)


@contextmanager
def _opened_mask(path: str, file: str) -> Iterator[Image.Image]:
    """Open a mask as indices or as RGB. A palette's colours are only for show, and may repeat."""
    try:
        with (
            opened(path) as stream,
            as_unreadable(path),
            quiet_decoders(),
            Image.open(stream, formats=readable_formats()) as image,
        ):
            if image.mode in ("P", "L"):
                yield image
            elif image.mode == "1":
                yield image.convert("L").point(lambda value: value // 255)
            else:
                yield image.convert("I" if image.mode.startswith("I") else "RGB")
    except Unreadable as error:
        raise FewsightError(f"Cannot read the mask {file}: {error}. Export it again, or remove it.") from None
