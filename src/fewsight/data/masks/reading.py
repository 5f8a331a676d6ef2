"""Reading the masks of a command's images, or painting their shapes, as labels."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.threads import map_in_threads, worker_count
from fewsight.data.annotations.rasterising import class_mask, drawing_of
from fewsight.data.annotations.shapes import BACKGROUND, IGNORED
from fewsight.data.annotations.voc_masks import usual_colour
from fewsight.data.decoding.picture import Depth, Picture
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.masks.classes import MaskClasses, Survey, classes_of, notify_of_classes
from fewsight.data.masks.files import read_mask
from fewsight.data.masks.legend_files import ClassList, ListedClass, class_lists_near, published_lists
from fewsight.data.masks.sources import MaskSource
from fewsight.targets.masks import Legend, Mask

_Labels: TypeAlias = list[dict[int, Mask]]
"""For each set, the masks by their images' rows."""
_FIRST_TRANSPOSING_ORIENTATION = 5


class _Painted(NamedTuple):
    """One image's mask, before the classes are settled."""

    place: int
    row: int
    source: MaskSource
    shape: tuple[int, ...]
    """Of the upright image."""
    orientation: int
    """Its EXIF tag."""


def read_labels(
    sets: Sequence[ImageDataset], sources: Sequence[dict[int, MaskSource]], findings: Sequence[Findings]
) -> _Labels:
    """Return the masks of each set, or else those of its annotations' shapes."""
    labels = _of_drawings([None if own else images for images, own in zip(sets, sources, strict=True)])
    painted = []
    for place, (images, own) in enumerate(zip(sets, sources, strict=True)):
        tags = images.facts()["orientation"].tolist() if own else []
        painted += [
            _Painted(place, row, each, tuple(images.sizes[row].tolist()), tags[row])
            for row, each in own.items()
        ]
    used: list[object] = [each.source.content for each in painted]
    for lists, members in _by_their_lists(painted, findings[0]):
        classes, masks = _read_alike(members, lists, sets, findings[0])
        used.append(classes.listed_in and classes.listed_in.path)
        for each, mask in zip(members, masks, strict=True):
            labels[each.place][each.row] = mask
    for found, own in zip(findings, sources, strict=True):
        if own:
            found.layout = found.layout or "images with masks"
            found.label_source = f"masks, such as {next(iter(own.values())).name}"
            found.masks.used |= _names_in(found.masks.root, used)
    return labels


def _by_their_lists(
    painted: Sequence[_Painted], findings: Findings
) -> list[tuple[list[ClassList], list[_Painted]]]:
    """Group the masks by the nearest list of classes, as two exports may number theirs differently."""

    @cache
    def lists_near(folder: Path, root: Path) -> list[ClassList]:
        return list(class_lists_near(folder, root, findings.encoding))

    groups: dict[tuple[ListedClass, ...], tuple[list[ClassList], list[_Painted]]] = {}
    without = []
    for each in painted:
        _, content, root = each.source
        if isinstance(content, Path) and root and (lists := lists_near(content.parent, root)):
            groups.setdefault(tuple(lists[0].classes), ([*lists], []))[1].append(each)
        else:
            without.append(each)
    found = list(groups.values()) or [([], [])] * bool(without)
    for lists, members in found:
        members += without
        without = []
        lists += published_lists([each.source.name for each in members])
        lists += [ClassList.of(findings.masks.legend)] if findings.masks.legend else []
    return found


def _read_alike(
    painted: Sequence[_Painted], lists: Sequence[ClassList], sets: Sequence[ImageDataset], findings: Findings
) -> tuple[MaskClasses, list[Mask]]:
    """Read masks whose values all mean the same."""

    def survey(each: _Painted) -> Survey:
        return Survey.of(each.source.name, read_mask(each.source.content, each.source.name))

    def mask(each: _Painted) -> tuple[Mask, bool]:
        return _mask(each, sets[each.place].paths[each.row], classes, are_as_stored)

    workers = worker_count()
    surveys, masks, blurred = [], [], []
    with progress("Reading masks", 2 * len(painted)) as advance:
        for found in map_in_threads(survey, painted, workers, ahead=workers):
            surveys.append(found)
            advance(1)
        classes = classes_of(surveys, lists, findings.structure.void)
        are_as_stored = _are_painted_as_stored(painted, surveys)
        for own, was_blurred in map_in_threads(mask, painted, workers, ahead=workers):
            masks.append(own)
            blurred += [own.source] * was_blurred
            advance(1)
    notify_of_classes(classes, blurred)
    return classes, masks


def _are_painted_as_stored(painted: Sequence[_Painted], surveys: Sequence[Survey]) -> bool:
    """Tell whether the painter ignored the photographs' EXIF rotation, which only a turned shape can show."""
    are_as_stored = any(
        each.orientation >= _FIRST_TRANSPOSING_ORIENTATION and own.shape == each.shape[::-1] != each.shape
        for each, own in zip(painted, surveys, strict=True)
    )
    if turned := [each.source.name for each in painted if each.orientation > 1]:
        taken = "fit the pixels as stored, and are turned too" if are_as_stored else "are taken to be upright"
        notify(
            f"Some photographs are turned by their EXIF tag, and their masks {taken}. To check, look at the "
            "sheet of fewsight inspect --out",
            kind="masks of turned photographs",
            examples=turned,
        )
    return are_as_stored


def _names_in(root: Path, files: Sequence[object]) -> set[str]:
    return {
        file.relative_to(root).as_posix()
        for file in files
        if isinstance(file, Path) and file.is_relative_to(root)
    }


def _mask(painted: _Painted, image: str, classes: MaskClasses, is_as_stored: bool) -> tuple[Mask, bool]:
    """Return an image's mask, and whether it was blurred."""
    source = painted.source
    height, width = painted.shape

    def read() -> tuple[np.ndarray, bool]:
        indices, was_blurred = classes.indices(read_mask(source.content, source.name), source.name)
        if is_as_stored:
            upright = Picture(indices[..., None], Depth(0)).upright(painted.orientation).pixels[..., 0]
            indices = upright if upright.shape == painted.shape else indices
        if indices.shape != (height, width):
            raise FewsightError(
                f"The mask {source.name} is {indices.shape[1]} x {indices.shape[0]} pixels, and its image "
                f"{image} is {width} x {height}. Save it at the image's size or, if it "
                "belongs to another image, name the right folder with --masks."
            )
        return np.ascontiguousarray(indices), was_blurred

    indices, was_blurred = read()
    return _described(source.name, classes.legend, indices, lambda: read()[0]), was_blurred


def _described(source: str, legend: Legend, indices: np.ndarray, read: Callable[[], np.ndarray]) -> Mask:
    counts = np.bincount(indices.ravel() + 1, minlength=len(legend.names) + 1)[1:]
    digest = hashlib.blake2b(
        ascii((legend.names, indices.shape)).encode() + indices.tobytes(), digest_size=12
    )
    return Mask(source, legend, tuple(counts.tolist()), digest.hexdigest(), read)


def _of_drawings(sets: Sequence[ImageDataset | None]) -> _Labels:
    """Paint the shapes of the sets that have no masks. Whatever no shape covers is the background."""
    drawn = [
        (place, images, row, drawing)
        for place, images in enumerate(sets)
        if images is not None
        for row in range(len(images))
        if (drawing := drawing_of(images, row)) is not None
    ]
    classes = sorted(
        {shape.label for *_, drawing in drawn for shape in drawing.shapes} - {BACKGROUND, IGNORED}
    )
    indices = range(len(classes) + 1)
    legend = Legend(
        names=("other" if "background" in classes else "background", *classes),
        values=tuple(indices),
        is_named=True,
        palette=tuple(level for index in indices[:256] for level in usual_colour(index)),
    )
    labels: _Labels = [{} for _ in sets]
    for place, images, row, drawing in drawn:
        read = partial(_drawn, images, row, classes)
        labels[place][row] = _described(drawing.file, legend, read(), read)
    if any(shape.kind == "box" for *_, drawing in drawn for shape in drawing.shapes):
        notify(
            "Boxes are painted whole, so the model learns and is scored on boxes, and not on outlines.",
            kind="boxes taken as masks",
        )
    return labels


def _drawn(images: ImageDataset, row: int, classes: Sequence[str]) -> np.ndarray:
    mask = class_mask(images, row, classes)
    assert mask is not None
    return mask
