"""Making masks the labels of a command's sets, where the task is segmentation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, notify
from fewsight.core.run_folder import MANIFEST
from fewsight.data.dataset import Dataset
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.masks.pairing import is_any_named, none_is_named
from fewsight.data.masks.reading import read_labels
from fewsight.data.masks.sources import mask_sources
from fewsight.targets.masks import Mask, Masks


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
    own = [(each.paths, known) for each, known in zip(sets, findings, strict=True) if known.masks.files]
    if not is_named and not any(is_any_named(paths, known.masks.files) for paths, known in own):
        # They may belong to other images. A command that learns stops at unread labels.
        for paths, known in own:
            known.add_unread_labels(none_is_named(paths, known.masks.files))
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
        labels = read_labels(images, mask_sources(images, findings), findings)
    except FewsightError as error:
        if findings[0].needs_labels or findings[0].asked.masks or isinstance(error, MachineFault):
            raise
        notify(f"The masks are not used. {error}", kind="labels not read")
        labels = [{} for _ in images]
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
