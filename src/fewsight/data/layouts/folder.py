"""Listing a folder: as a known benchmark, or else by its subfolders' names, tables and annotations."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import Notice, counted, notify, repeat_notice
from fewsight.core.outputs import written_by
from fewsight.core.results import Skipped
from fewsight.data import splits_0_1
from fewsight.data.annotations.export_folder import ExportFolder
from fewsight.data.annotations.joining import AnnotatedImages
from fewsight.data.annotations.reading import STUDIO_TABLE, VOC_MASK
from fewsight.data.annotations.voc import class_masks, class_masks_among, masks_and_previews
from fewsight.data.decoding.files import (
    NOT_AN_IMAGE,
    looks_like_image,
    quiet_decoders,
    read_file,
)
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.decoding.video import frames_of, is_video, why_videos_are_unread
from fewsight.data.findings import Findings, with_groups
from fewsight.data.io.file_names import as_unicode, on_disk, with_retries
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.annotated import (
    are_asked_for,
    files_accounted_for,
    folders_go_first,
    notify_of_class_folders,
    read_annotations,
    with_annotated_labels,
    with_annotated_splits,
    with_drawings,
)
from fewsight.data.layouts.annotations import Annotation, annotation_files, names_other_classes
from fewsight.data.layouts.benchmarks import list_benchmark
from fewsight.data.layouts.folder_names import FolderNames, read_folder_names
from fewsight.data.layouts.masks import masks_among
from fewsight.data.layouts.shard_files import shards_among
from fewsight.data.layouts.tables_in_folder import apply_tables
from fewsight.data.layouts.unmatched_tables import lists_wells
from fewsight.data.layouts.walk import Walked, walk
from fewsight.data.masks.found import masks_folder
from fewsight.data.names import is_serial
from fewsight.data.samples.gathering import planes_in
from fewsight.data.samples.wells import without_planes_folders
from fewsight.data.tables.sheets import is_table_name
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.masks import Masks

_MASK = "a mask, not an image"


def list_folder(root: Path, encoding: str | None = None) -> Listing:
    """List a folder that is used alone, so that its groups can be settled at once."""
    findings = Findings(encoding=encoding)
    return with_groups(read_folder(root, findings), findings)


def read_folder(root: Path, findings: Findings) -> Listing:
    """List a folder's images, with their labels and splits. Their subjects go to ``findings``."""
    if benchmark := list_benchmark(root):
        return benchmark
    walked = walk(root)
    if shards := shards_among(root, walked[0]):
        return _folder_of_shards(root, shards, *walked, findings)
    return _plain_folder(root, walked, findings)


def _folder_of_shards(
    root: Path, shards: Sequence[str], files: Sequence[str], skipped: Sequence[Skipped], findings: Findings
) -> Listing:
    from fewsight.data.layouts.shards import list_shards  # It imports Arrow.

    listing = list_shards(root, shards, findings)
    others = [as_unicode(name) for name in sorted({*files} - {*shards})]
    for name in others:
        if is_table_name(Path(name)) and not written_by(root / on_disk(name)):
            findings.add_unread_labels(
                f"{name} lies beside shards, and is not read. To use it, give it paths such as "
                f"{next(iter(listing.paths), 'a.tar/b.jpg')}, and name it as DATA."
            )
    beside = [Skipped(path=name, reason="a file beside the shards") for name in others]
    return replace(listing, skipped=[*listing.skipped, *skipped, *beside])


def images_in(root: Path) -> Listing:
    """List a folder's image files and frames, without its masks, and with nothing known of them."""
    return sorted_files(root)[0]


def sorted_files(
    root: Path, named_masks: str | None = None, walked: Walked | None = None
) -> tuple[Listing, set[str], list[str]]:
    """Return a folder's images, its masks and its other files. All in ``named_masks`` are masks."""
    files, skipped = walked or walk(root)
    images, others = _images_and_others(root, files)
    masks = masks_among(images, partial(_values, root)) | masks_and_previews(images, others)
    if named_masks and (folder := masks_folder(named_masks).resolve()).parent.is_relative_to(root.resolve()):
        start = f"{as_unicode(folder.relative_to(root.resolve()).as_posix())}/"
        masks |= {name for name in images if name.startswith(start)}
    images = [name for name in images if name not in masks]
    if not splits_0_1.in_force() and (videos := set(filter(is_video, others))):
        others = [name for name in others if name not in videos]
        if reason := why_videos_are_unread():
            skipped += [Skipped(path=name, reason=reason) for name in sorted(videos)]
        else:
            images = sorted([*images, *(frame for video in videos for frame in frames_of(video))])
    return Listing(Files(root, [on_disk(name) for name in images]), images, skipped=skipped), masks, others


def _plain_folder(root: Path, walked: Walked, findings: Findings) -> Listing:
    listing, masks, others = sorted_files(root, findings.asked.masks, walked)
    images = listing.paths
    exported = class_masks_among(sorted(masks))
    findings.masks = replace(
        findings.masks,
        root=root,
        files=exported or sorted(masks - masks_and_previews([*images, *masks], others)),
        are_exported=bool(exported),
    )
    annotations = annotation_files(root, others, images)
    folder = ExportFolder(root, images, [*others, *sorted(masks)], findings)
    annotated, fault = _read_annotations(folder, annotations)
    if not fault:
        _record_unread(sorted(masks), annotations, annotated, findings)
    formats = dict(annotations)
    skipped = [*listing.skipped, *(Skipped(path=name, reason=_MASK) for name in sorted(masks))]
    for name in others:
        reason = f"annotations ({formats[name]}), which are not read" if name in formats else NOT_AN_IMAGE
        skipped.append(Skipped(path=name, reason=reason))

    findings.has_wells = lambda: any(lists_wells(root / on_disk(name), findings.encoding) for name in others)
    named = read_folder_names(places_of_samples(listing, findings), as_unicode(root.name))
    folders = sorted({label for label in named.labels if label})
    uses_annotations = annotated is not None and not folders_go_first(annotated, folders, findings)
    if uses_annotations or findings.structure.task == Masks.kind:
        named = named._replace(labels=[None] * len(images), label_notices=[], unread_labels=[])
    elif not annotated and (masks or annotations):
        named = _without_doubtful_classes(root, named, annotations)
    listing = replace(listing, labels=named.labels, splits=named.splits, skipped=skipped)
    if annotated:
        listing = with_annotated_splits(listing, annotated)
        findings.has_folder_classes = bool(annotated.labels)
    listing = _with_tables(root, listing, annotations, findings)
    named.record(images, findings)
    are_folders_used = listing.labels == named.labels
    if fault:
        _raise_or_record(fault, listing, are_folders_used, findings)
    if are_folders_used:
        findings.unread_labels += named.unread_labels
        for notice in named.label_notices:
            repeat_notice(notice)
    if annotated is None:
        return listing
    listing = with_drawings(listing, annotated)
    if are_folders_used and not uses_annotations:
        notify_of_class_folders(annotated)
        return listing
    return with_annotated_labels(listing, annotated, folders if uses_annotations else [], findings)


def _read_annotations(
    folder: ExportFolder, annotations: Sequence[Annotation]
) -> tuple[AnnotatedImages | None, FewsightError | None]:
    """Read a folder's annotations. A fault is handed back, as other labels may make it harmless."""
    if splits_0_1.in_force():
        return None, None
    try:
        return read_annotations(
            folder, dict(annotations) | dict.fromkeys(class_masks(folder.others), VOC_MASK)
        ), None
    except MachineFault:
        raise
    except FewsightError as error:
        return None, error


def _raise_or_record(
    fault: FewsightError, listing: Listing, are_folders_used: bool, findings: Findings
) -> None:
    """Stop at a fault in the annotations, unless no labels are wanted, or folders or tables give them."""
    has_other_labels = len({label for label in listing.labels or [] if label}) > 1
    are_ruled_out = are_folders_used and (findings.structure.column or are_asked_for(None, findings))
    if findings.needs_labels and (are_ruled_out or not has_other_labels):
        raise fault
    findings.add_unread_labels(f"The annotations are not used. {fault}")


def places_of_samples(listing: Listing, findings: Findings) -> Sequence[str]:
    """Return each file's path without the folders that only hold its sample, or part its planes."""
    planes = planes_in(listing, findings)
    if not planes.of:
        return listing.paths
    places = {path: without_planes_folders(plane.sample) for path, plane in planes.of.items()}
    samples = set(places.values())
    if len({place.rpartition("/")[0] for place in samples}) == len(samples) > 1:
        places = {path: place.rpartition("/")[0] or place for path, place in places.items()}
    # A thumbnail or a quality layer says nothing of the folders.
    any_place = next(iter(places.values()))
    return [places.get(path, any_place if path in planes.left_out else path) for path in listing.paths]


def _images_and_others(root: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    images = []
    others = []
    for name in files:
        if looks_like_image(f"{root}/{name}"):
            images.append(as_unicode(name))
            continue
        path = root / name
        if not path.suffix and path.is_symlink() and not path.exists():
            # It is named as a folder is, so it may be a class on a drive that is away.
            with suppress(OSError):
                with_retries(path.stat, f"what the link {path} leads to", must_exist=True)
                raise MachineFault(f"{path} was away while {root.name} was read. Repeat the command.")
        others.append(as_unicode(name))
    return images, others


def _values(root: Path, name: str) -> np.ndarray | None:
    """Decode a file, to see whether it is a mask. Return ``None`` if it cannot be read."""
    try:
        with quiet_decoders():
            return read_file(str(root / on_disk(name))).pixels
    except Unreadable:
        return None


def _record_unread(
    masks: Sequence[str],
    annotations: Sequence[Annotation],
    annotated: AnnotatedImages | None,
    findings: Findings,
) -> None:
    """Record the masks and annotations that lie unread, if there are any."""
    accounted_for = files_accounted_for(annotated) if annotated else set()
    are_masks_read = findings.takes_patch_tasks and findings.structure.task in (
        None,
        Masks.kind,
        Anomalies.kind,
    )
    masks = [] if are_masks_read else [mask for mask in masks if mask not in accounted_for]
    annotations = [each for each in annotations if each.path not in accounted_for]
    if not masks and not annotations:
        return
    kinds = [f"{counted(len(masks), 'mask')} (such as {masks[0]})"] if masks else []
    for format_name, count in Counter(each.format for each in annotations).items():
        first = next(each.path for each in annotations if each.format == format_name)
        kinds.append(f"{counted(count, 'annotation file')} ({format_name}, such as {first})")
    findings.add_unread_labels(
        f"Beside the images, fewsight found {' and '.join(kinds)}, from which it reads no labels. To "
        "classify whole images, put them in class folders, or add a table with the columns path and label."
        + " To learn the masks, use fewsight run with --task segmentation."
        * bool(masks)
    )


def _without_doubtful_classes(
    root: Path, named: FolderNames, annotations: Sequence[Annotation]
) -> FolderNames:
    """Drop the folders' labels where they seem to be videos or patients, as often beside unread labels."""
    classes = sorted({label for label in named.labels if label})
    if not classes or not (is_serial(classes) or names_other_classes(root, annotations, classes)):
        return named
    notice = Notice.of(
        "Beside masks or annotations that may hold the real labels, the folders are not taken as classes. If "
        "they are classes, say so in a table with the columns path and label. The folders",
        kind="folders not taken as classes",
        examples=classes,
    )
    return named._replace(labels=[None] * len(named.labels), label_notices=[notice])


def _with_tables(
    root: Path, listing: Listing, annotations: Sequence[Annotation], findings: Findings
) -> Listing:
    # Tables are sought among the skipped files, and Label Studio's have a reader of their own.
    studio_tables = {each.path for each in annotations if each.format == STUDIO_TABLE}
    set_aside = [skip for skip in listing.skipped if skip.path in studio_tables]
    others = [skip for skip in listing.skipped if skip.path not in studio_tables]
    try:
        tabled = apply_tables(root, replace(listing, skipped=others), findings)
    except FewsightError as error:
        if not findings.ignore_labels or isinstance(error, MachineFault):
            raise
        notify(f"The tables in {root.name} are not used. {error}", kind="tables not used")
        return listing
    return replace(tabled, skipped=[*tabled.skipped, *set_aside])
