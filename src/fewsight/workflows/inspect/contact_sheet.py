"""A sample of each class as fewsight reads it, so that a misread or a wrong label is seen at a glance."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from fewsight.core.messages import printable
from fewsight.core.outputs import write_bytes
from fewsight.core.seeds import numpy_generator
from fewsight.data.bands import preview, to_rgb8
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.masks.writing import class_colours
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.reporting.assets import ImageRow
from fewsight.reporting.overlays import nearest_resized, under_mask
from fewsight.reporting.page import write_page
from fewsight.reporting.tables import TextTable
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.label_sets import EMPTY, parse_label_set
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel

_SIDE = 112
_GAP = 6
_TITLE_HEIGHT = 26
_COLUMNS = 8
_MOST_CLASSES = 50
_MOST_DUPLICATE_SETS = 20
_LINES_OF_ONE_CLASS = 6


@dataclass(frozen=True)
class Sheet:
    """The rows of pictures on a contact sheet."""

    name: str
    classes: list[ImageRow]
    classes_not_shown: int
    duplicates: list[ImageRow]
    near_duplicates: list[ImageRow]


def choose_pictures(
    images: ImageDataset,
    duplicates: Sequence[Sequence[str]],
    near_duplicates: Sequence[Sequence[str]],
    bands: Sequence[int] | None,
    seed: int,
) -> Sheet:
    """Draw a sample of each class, and take the first sets of duplicates and near-duplicates."""
    scaling = PixelScaling.fit(images)
    names = [label if isinstance(label, str) else None for label in images.labels]
    titles = _rows_of(images)
    members: dict[str | None, list[int]] = {title: [] for title in (None, *images.target.stratum_names())}
    for index in numpy_generator(seed, "contact sheet").permutation(len(images)).tolist():
        for title in titles[index]:
            members.setdefault(title, []).append(index)
    labels = [title for title in members if members[title]]
    per_class = _COLUMNS * max(1, _LINES_OF_ONE_CLASS // len(labels))
    classes = {
        f"{label or 'No label'} ({len(members[label]):,})": members[label][:per_class]
        for label in labels[:_MOST_CLASSES]
    }
    position = {path: index for index, path in enumerate(images.paths)}

    def rows_of(sets: Sequence[Sequence[str]]) -> list[list[int]]:
        return [[position[path] for path in paths[:_COLUMNS]] for paths in sets[:_MOST_DUPLICATE_SETS]]

    identical = rows_of(duplicates)
    alike = rows_of(near_duplicates)

    shown = sorted({index for indices in (*classes.values(), *identical, *alike) for index in indices})
    batch = images.subset(shown).store((_SIDE, _SIDE)).take(np.arange(len(shown)))
    render = to_rgb8 if bands else preview
    pictures = dict(zip(shown, render(batch, scaling, bands), strict=True))
    if isinstance(images.target, Masks):
        colours = class_colours(images.target.legend)
        for row in filter(images.is_labelled.__getitem__, shown):
            indices = nearest_resized(images.target.indices(images.labels[row]), (_SIDE, _SIDE))
            pictures[row] = under_mask(pictures[row], indices, colours)

    def image_row(title: str, indices: Sequence[int]) -> ImageRow:
        rows = sorted(indices)
        shows_labels = not images.target.labels_are_names
        captions = [
            images.paths[row] + (f": {names[row]}" if shows_labels and names[row] else "") for row in rows
        ]
        return ImageRow("", title, np.stack([pictures[row] for row in rows]), captions)

    def row_of_copies(sign: str, indices: Sequence[int]) -> ImageRow:
        return image_row(sign.join(names[index] or "no label" for index in indices), indices)

    return Sheet(
        images.name,
        [image_row(title, indices) for title, indices in classes.items()],
        len(labels) - len(classes),
        [row_of_copies(" = ", indices) for indices in identical],
        [row_of_copies(" ≈ ", indices) for indices in alike],
    )


def _rows_of(images: ImageDataset) -> list[list[str | None]]:
    """Return the titles of the rows that each image may be shown in. Those without a label have ``None``."""
    target = images.target
    if isinstance(target, Multilabel):
        return [
            [label and EMPTY] if label in (None, EMPTY) else [*sorted(parse_label_set(label).present)]
            for label in images.labels
        ]
    if isinstance(target, Masks):
        return [[None if label is None else "Under their masks"] for label in images.labels]
    if isinstance(target, Anomalies):
        return [[label] for label in images.labels]
    titles = target.stratum_names()
    strata = target.strata(images.y()) if titles else np.zeros(len(images), np.int64)
    return [
        [titles[int(stratum)] if titles and label is not None else None]
        for label, stratum in zip(images.labels, strata, strict=True)
    ]


def write_html(
    path: Path,
    sheet: Sheet,
    summary: str,
    notices: Sequence[str],
    tables: Sequence[TextTable],
    next_step: str,
) -> Path:
    """Write the sheet as a page, under the summary, notices and tables of ``inspect``."""
    return write_page(
        path,
        "workflows/inspect/contact_sheet.html",
        sheet=sheet,
        summary=summary,
        notices=notices,
        tables=tables,
        next_step=next_step,
    )


def write_picture(path: Path, sheet: Sheet) -> Path:
    """Write the classes of the sheet as one PNG or JPEG file."""
    step = _SIDE + _GAP
    rows = sheet.classes
    if sheet.classes_not_shown:
        rows = [
            *rows,
            ImageRow("", f"{sheet.classes_not_shown:,} more classes are not shown", np.empty(0)),
        ]
    heights = [_TITLE_HEIGHT + step * math.ceil(len(row.pictures) / _COLUMNS) for row in rows]
    canvas = Image.new("RGB", (_GAP + step * _COLUMNS, sum(heights)), "white")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    for row, top in zip(rows, np.cumsum([0, *heights]).tolist(), strict=False):
        ImageDraw.Draw(canvas).text((_GAP, top + _GAP), printable(row.title)[:200], "black", font)
        for number, picture in enumerate(row.pictures):
            line, column = divmod(number, _COLUMNS)
            canvas.paste(Image.fromarray(picture), (_GAP + column * step, top + _TITLE_HEIGHT + line * step))
    buffer = io.BytesIO()
    canvas.save(buffer, format="PNG" if path.suffix.lower() == ".png" else "JPEG")
    write_bytes(path, buffer.getvalue())
    return path
