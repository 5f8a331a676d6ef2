"""Making masks the labels of a command's sets, where the task is segmentation."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, notify, progress
from fewsight.core.run_folder import MANIFEST
from fewsight.core.threads import map_in_threads, worker_count
from fewsight.data.annotations.rasterising import class_mask, drawing_of
from fewsight.data.annotations.shapes import BACKGROUND, IGNORED
from fewsight.data.annotations.voc_masks import usual_colour
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.picture import Depth, Picture
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.masks.classes import MaskClasses, Survey, classes_of, notify_of_classes
from fewsight.data.masks.files import read_mask
from fewsight.data.masks.legend_files import ClassList, class_lists_near
from fewsight.data.masks.sources import MaskSource, mask_sources
from fewsight.targets.masks import Legend, Mask, Masks

_Labels: TypeAlias = list[dict[int, Mask]]
"""For each set, the masks by their images' rows."""
_FIRST_TRANSPOSING_ORIENTATION = 5


def are_masks_the_labels(sets: Sequence[Dataset], findings: Sequence[Findings]) -> bool:
    """Tell whether the task is segmentation, and say so where that is inferred or might have been."""
    task = findings[0].structure.task
    if task is not None or any(each.target_kind == Masks.kind for each in sets):
        return task in (None, Masks.kind) and (task is not None or findings[0].takes_patch_tasks)
    found = [each.masks for each in findings if each.masks.files or each.masks.cells]
    if not found or not findings[0].takes_patch_tasks:
        return False
    counts = Counter(label for each in sets for label in each.labels if label is not None)
    has_classes = len(counts) > 1 and max(counts.values()) > 1
    is_named = any(each.cells or each.are_exported for each in found)
    names_a_label = findings[0].structure.column and any(each.label_source for each in findings)
    if has_classes and (not is_named or names_a_label):
        notify(
            "The masks are not used, as the images have other labels. To learn the masks, give --task "
            "segmentation.",
            kind="masks not used",
        )
        return False
    notify(
        "The images have masks, so the task is segmentation. --task names another.",
        kind="the task was inferred",
    )
    return True


def with_masks(sets: Sequence[Dataset], findings: Sequence[Findings]) -> list[ImageDataset]:
    """Return the sets with their masks, or else their annotations' shapes, in place of any other labels."""
    images = [each for each in sets if isinstance(each, ImageDataset)]
    if len(images) < len(sets):
        raise FewsightError("Segmentation needs the images themselves, and a file of features holds none.")
    try:
        sources = mask_sources(images, findings)
    except FewsightError as error:
        if findings[0].needs_labels or findings[0].asked.masks or isinstance(error, MachineFault):
            raise
        notify(f"The masks are not used. {error}", kind="labels not read")
        sources = [{} for _ in images]
    labels = _read(images, sources, findings)
    if findings[0].needs_labels and not any(labels):
        raise FewsightError(
            f"Segmentation needs masks, and none was found for the images of {images[0].name}. Name their "
            "folder with --masks, or add a table with the columns path and mask."
        )
    return [_labelled(*each) for each in zip(images, labels, findings, strict=True)]


def _labelled(images: ImageDataset, masks: dict[int, Mask], findings: Findings) -> ImageDataset:
    if blank := [mask.source for mask in masks.values() if not any(mask.counts)]:
        notify(
            "Masks in which nothing is painted label nothing",
            kind="masks without a painted pixel",
            examples=blank,
        )
    labels = [masks[row] if row in masks and any(masks[row].counts) else None for row in range(len(images))]
    bare = [path for row, path in enumerate(images.paths) if row not in masks]
    if masks and bare and findings.needs_labels:
        notify(
            f"{counted(len(bare), 'image')} without a mask, taken as unlabelled and not as background. If "
            "one shows nothing but background, give it a blank mask",
            kind="images without a mask",
            examples=bare,
        )
    named = findings.asked.masks
    used = {mask.source for mask in masks.values()} | findings.masks.used
    findings.unread_labels.clear()
    return replace(
        images,
        labels=labels,
        target_kind=Masks.kind,
        has_predicted_labels=bool(named and masks) and (Path(str(named)).expanduser() / MANIFEST).exists(),
        skipped=[skip for skip in images.skipped if skip.path not in used],
    )


class _Painted(NamedTuple):
    """One image's mask, before the classes are settled."""

    place: int
    row: int
    source: MaskSource


def _read(
    sets: Sequence[ImageDataset], sources: Sequence[dict[int, MaskSource]], findings: Sequence[Findings]
) -> _Labels:
    labels = _of_drawings([None if own else images for images, own in zip(sets, sources, strict=True)])
    painted = [_Painted(place, *pair) for place, own in enumerate(sources) for pair in own.items()]
    if not painted:
        return labels

    def survey(each: _Painted) -> Survey:
        return Survey.of(each.source.name, read_mask(each.source.content, each.source.name))

    files = [each.source.content for each in painted if isinstance(each.source.content, Path)]
    root = painted[0].source.root
    workers = worker_count()
    lists = [*class_lists_near(files, root, findings[0].encoding)] if files and root else []
    if legend := findings[0].masks.legend:
        lists.append(ClassList.of(legend))
    with progress("Reading masks", 2 * len(painted)) as advance:
        surveys = []
        for found in map_in_threads(survey, painted, workers, ahead=workers):
            surveys.append(found)
            advance(1)
        classes = classes_of(surveys, lists, findings[0].structure.void)
        masks = map_in_threads(
            lambda each: _mask(sets[each.place], each, classes), painted, workers, ahead=workers
        )
        blurred = []
        for (place, row, _), (mask, was_blurred) in zip(painted, masks, strict=True):
            labels[place][row] = mask
            blurred += [mask.source] * was_blurred
            advance(1)
    notify_of_classes(classes, blurred)
    for each, own in zip(findings, sources, strict=True):
        if own:
            each.layout = each.layout or "images with masks"
            each.label_source = f"masks, such as {next(iter(own.values())).name}"
            each.masks.used |= _names_in(
                each.masks.root,
                [classes.listed_in and classes.listed_in.path, *(source.content for source in own.values())],
            )
    return labels


def _names_in(root: Path, files: Sequence[object]) -> set[str]:
    return {
        file.relative_to(root).as_posix()
        for file in files
        if isinstance(file, Path) and file.is_relative_to(root)
    }


def _mask(images: ImageDataset, painted: _Painted, classes: MaskClasses) -> tuple[Mask, bool]:
    """Return an image's mask, and whether it was blurred."""
    source = painted.source
    height, width = images.sizes[painted.row].tolist()
    orientation = int(images.subset([painted.row]).facts()["orientation"][0])

    def read() -> tuple[np.ndarray, bool]:
        indices, was_blurred = classes.indices(read_mask(source.content, source.name), source.name)
        if orientation >= _FIRST_TRANSPOSING_ORIENTATION and indices.shape == (width, height) != (
            height,
            width,
        ):
            # It was painted on the photograph as stored.
            indices = Picture(indices[..., None], Depth(0)).upright(orientation).pixels[..., 0]
        if indices.shape != (height, width):
            raise FewsightError(
                f"The mask {source.name} is {indices.shape[1]} x {indices.shape[0]} pixels, and its image "
                f"{images.paths[painted.row]} is {width} x {height}. Save it at the image's size or, if it "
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
