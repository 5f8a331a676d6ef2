"""The one path by which every command reads DATA."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples
from fewsight.data import splits_0_1
from fewsight.data.batches import with_batches
from fewsight.data.bursts import add_bursts
from fewsight.data.checks import notify_of_mixed_groups
from fewsight.data.conversion import ConvertedImages
from fewsight.data.dataset import Dataset, Origin, SetT, with_shared_labels
from fewsight.data.feature_dataset import FeatureDataset, features_in_memory
from fewsight.data.findings import Findings, check_named_columns, groups_of, refuse_unread_labels
from fewsight.data.good_images import are_anomalies_sought, with_good_images
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble, listed_images, notify_of_skipped, usable_images
from fewsight.data.io.containers import unpack
from fewsight.data.io.file_names import as_unicode, on_disk
from fewsight.data.io.in_memory import list_images
from fewsight.data.io.item_labels import Cells, annotations_of, columns_of
from fewsight.data.layouts.path import list_path
from fewsight.data.layouts.shard_files import exists_or_is_in_a_shard, shard_holding
from fewsight.data.masks.found import FoundMasks
from fewsight.data.masks.labelling import are_masks_the_labels, with_masks
from fewsight.data.name_groups import (
    add_pattern_groups,
    add_slide_groups,
    check_pattern_matched,
    suggest_groups,
)
from fewsight.data.names import as_text, split_in, unique_names
from fewsight.data.patients import add_patients
from fewsight.data.reading import on_one_scale
from fewsight.data.samples.gathering import gather_samples, merged
from fewsight.data.saved_labels.applying import with_saved_labels
from fewsight.data.saved_labels.settings import adopt_groups
from fewsight.data.saved_labels.table import CHECK, CHOSEN
from fewsight.data.stored_features import feature_files, read_features_and_columns
from fewsight.data.structure import Structure
from fewsight.data.subjects import SubjectColumn
from fewsight.data.tables.columns import are_of_predictions
from fewsight.data.tables.file_index import with_slashes
from fewsight.data.tables.keyed_columns import further_arrays, with_columns, with_usual_columns
from fewsight.data.tasks import with_task
from fewsight.targets.classes import Classes
from fewsight.targets.masks import Legend, Masks
from fewsight.targets.numbers import Numbers
from fewsight.targets.registry import TARGETS


class Indexed(Protocol):
    """An array, a list, an ``(images, labels)`` pair, a DataFrame, a data set, or a dictionary of splits."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


Data: TypeAlias = str | os.PathLike[str] | Indexed | ImageDataset | FeatureDataset

_NO_OPTIONS = Structure()


def load_data(
    data: Data,
    structure: Structure = _NO_OPTIONS,
    *,
    ignore_labels: bool = False,
    encoding: str | None = None,
    usual: Structure = _NO_OPTIONS,
    only_passes_labels_on: bool = False,
    takes_patch_tasks: bool = False,
    legend: Legend | None = None,
) -> ImageDataset | FeatureDataset:
    """Read images, or stored features. Skipped files and assumptions are reported as notices.

    Args:
        data: What the user gave as DATA.
        structure: What the user said of its samples, groups and batches.
        ignore_labels: Go on where the tables in a folder disagree or cannot be read.
        encoding: The text encoding of tables and of an archive's names, if it is not to be guessed.
        usual: As ``structure``, but it need not apply: what a stored model was made with.
        only_passes_labels_on: Take labels whose task is unclear as names, for a command that learns nothing.
        takes_patch_tasks: Whether the command can do segmentation and anomaly detection.
        legend: That of a stored model, by which masks are read that have no list of classes.
    """
    ((dataset, _),) = _load(
        [data], structure, encoding, ignore_labels, usual, only_passes_labels_on, takes_patch_tasks, legend
    )
    return dataset


def load_images(
    data: Data,
    structure: Structure = _NO_OPTIONS,
    *,
    encoding: str | None = None,
    only_passes_labels_on: bool = False,
) -> ImageDataset:
    """Do as :func:`load_data`, for a command that needs images."""
    return _images(load_data(data, structure, encoding=encoding, only_passes_labels_on=only_passes_labels_on))


def load_with_findings(
    data: Data, structure: Structure, encoding: str | None
) -> tuple[ImageDataset, Findings]:
    """Do as :func:`load_images`, and also return what the readers found."""
    ((dataset, findings),) = _load([data], structure, encoding)
    return _images(dataset), findings


def load_together(
    *data: Data | None,
    structure: Structure = _NO_OPTIONS,
    encoding: str | None = None,
    takes_patch_tasks: bool = False,
) -> list[Any]:
    """Read all the sets of one command, and give ``None`` for each that is ``None``.

    A subject has one group in them all, and a column that ``structure`` names need be in only one of them.
    """
    loaded = _load(
        [each for each in data if each is not None], structure, encoding, takes_patch_tasks=takes_patch_tasks
    )
    sets = iter([dataset for dataset, _ in loaded])
    return [None if each is None else next(sets) for each in data]


def load_images_together(
    *data: Data | None,
    structure: Structure = _NO_OPTIONS,
    must_use_labels: bool = False,
    encoding: str | None = None,
    takes_patch_tasks: bool = False,
) -> list[Any]:
    """Do as :func:`load_together`, for a command that needs images.

    With ``must_use_labels``, stop where the only labels to learn from are of a kind that is not read.
    """
    loaded = _load(
        [each for each in data if each is not None], structure, encoding, takes_patch_tasks=takes_patch_tasks
    )
    sets = iter([_images(dataset) for dataset, _ in loaded])
    if must_use_labels:
        refuse_unread_labels([(_with_label_keys(dataset), findings) for dataset, findings in loaded])
    return [None if each is None else next(sets) for each in data]


def _images(loaded: ImageDataset | FeatureDataset) -> ImageDataset:
    if isinstance(loaded, FeatureDataset):
        raise FewsightError(
            f"{loaded.name} holds features, and this needs images. Name a folder, archive or label table, "
            "and put a single grey image in a list. To fit a classifier to features, use compare."
        )
    return loaded


def _load(
    given: Sequence[Data],
    structure: Structure,
    encoding: str | None,
    ignore_labels: bool = False,
    usual: Structure = _NO_OPTIONS,
    only_passes_labels_on: bool = False,
    takes_patch_tasks: bool = False,
    legend: Legend | None = None,
) -> list[tuple[ImageDataset | FeatureDataset, Findings]]:
    if structure.task and TARGETS[structure.task].reads_patches and not takes_patch_tasks:
        raise FewsightError(
            f"This command works on whole images, and has no --task {structure.task}. Leave that out, or use "
            "fewsight run."
        )
    findings = [
        Findings(
            structure,
            usual,
            ignore_labels,
            encoding,
            only_passes_labels_on=only_passes_labels_on,
            takes_patch_tasks=takes_patch_tasks,
            masks=FoundMasks(legend=legend),
        )
        for _ in given
    ]
    if all(isinstance(data, ImageDataset | FeatureDataset) for data in given):
        return [(_list(data, found), found) for data, found in zip(given, findings, strict=True)]

    if not ignore_labels and not splits_0_1.in_force():
        adopt_groups([_home(_existing(data)) for data in given if _is_path(data)], findings)
    # Every set is listed before any file is decoded, so that a fault in a path or a table shows at once.
    listed = [_list(data, found) for data, found in zip(given, findings, strict=True)]
    listed = [_without_listed_masks(dataset, found) for dataset, found in zip(listed, findings, strict=True)]
    check_named_columns("--group", structure.group, findings)
    check_named_columns("--column", structure.column, findings)
    for dataset, found in zip(listed, findings, strict=True):
        add_pattern_groups(dataset.paths, found)
    check_pattern_matched(structure.group_pattern, listed[0].paths[0], findings)
    sets = [
        usable_images(dataset, names_skipped=not found.masks.files)
        if _is_path(data) and isinstance(dataset, ImageDataset)
        else dataset
        for data, dataset, found in zip(given, listed, findings, strict=True)
    ]
    sets = [
        replace(dataset, has_predicted_labels=True) if are_of_predictions(found.titles) else dataset
        for dataset, found in zip(sets, findings, strict=True)
    ]
    sets = [_with_asking_marked(dataset, found) for dataset, found in zip(sets, findings, strict=True)]
    if not splits_0_1.in_force():
        sets = with_saved_labels(sets, findings)
    sets = [
        replace(dataset, origin=_origin(data, dataset, found))
        for data, dataset, found in zip(given, _with_labels_settled(sets, findings), findings, strict=True)
    ]
    for dataset, found in zip(sets, findings, strict=True):
        # Only now is it known whether its masks were read.
        if found.masks.files and isinstance(dataset, ImageDataset):
            notify_of_skipped(dataset)

    add_patients(sets, findings)
    sets = with_batches(sets, findings)
    for data, dataset, found in zip(given, sets, findings, strict=True):
        if isinstance(dataset, ImageDataset) and not isinstance(data, ImageDataset):
            add_slide_groups(dataset, found)
            add_bursts(dataset, found)
    sets = _with_groups(sets, findings)
    if not ignore_labels:
        for dataset in sets:
            notify_of_mixed_groups(dataset)
            if any(dataset.label_keys()):
                suggest_groups(dataset)
    return list(zip(sets, findings, strict=True))


def _without_listed_masks(dataset: SetT, findings: Findings) -> SetT:
    """Take out the files that a table names as masks, where nothing else had told them from images."""
    masks = set(map(with_slashes, findings.masks.cells.values())) - findings.masks.cells.keys()
    if masks.isdisjoint(dataset.paths):
        return dataset
    return dataset.subset([row for row, path in enumerate(dataset.paths) if path not in masks])


def _with_asking_marked(dataset: SetT, findings: Findings) -> SetT:
    """Mark the images that a round, or a renamed table of ``label``, says were chosen or checks."""
    asked = dict.fromkeys(findings.from_rounds, CHOSEN) | findings.how_asked
    if not asked:
        return dataset
    chosen, checks = (
        frozenset(dataset.content_hashes[[asked.get(path) == how for path in dataset.paths]].tolist())
        for how in (CHOSEN, CHECK)
    )
    return replace(dataset, chosen=chosen, checks=checks)


def _with_labels_settled(sets: Sequence[Any], findings: Sequence[Findings]) -> list[Any]:
    """Settle the task, and give the labels its form."""
    if not findings[0].takes_patch_tasks or splits_0_1.in_force():
        for each in sets:
            if each.target_kind == Masks.kind and findings[0].needs_labels:
                raise FewsightError(
                    "This command takes no masks. Give the images alone, or use fewsight.run."
                )
        return with_task([_without_masks(each) for each in sets], findings)
    if are_anomalies_sought(sets, findings):
        return with_good_images(sets, findings)
    if are_masks_the_labels(sets, findings):
        return with_masks(sets, findings)
    return with_task([_without_masks(each) for each in sets], findings)


def _without_masks(dataset: SetT) -> SetT:
    if dataset.target_kind != Masks.kind:
        return dataset
    return replace(dataset, labels=[None] * len(dataset), target_kind=Classes.kind)


def _with_groups(sets: Sequence[SetT], findings: Sequence[Findings]) -> list[SetT]:
    """Settle the groups of a command's sets, and record how each level was found."""
    groups: Sequence[Sequence[str | None]] = [dataset.groups for dataset in sets]
    columns: list[SubjectColumn] = []
    if any(found.subjects for found in findings):
        # Every specimen may have a number of its own, which must not make its column pass for the classes.
        stand_ins = [
            replace(each, labels=[None] * len(each))
            if each.target_kind in (Numbers.kind, Masks.kind)
            else _with_label_keys(each)
            for each in sets
        ]
        groups, columns = groups_of(list(zip(stand_ins, findings, strict=True)))
    result = []
    for dataset, own, found in zip(sets, groups, findings, strict=True):
        levels = dataset.levels._replace(sample=found.sample_level or dataset.levels.sample)
        if columns:
            source = " and ".join(dict.fromkeys(column.in_words for column in columns))
            levels = levels._replace(group=source, group_noun=columns[0].noun)
        result.append(replace(dataset, groups=own, levels=levels))
    return result


def _origin(data: Data, dataset: Dataset, findings: Findings) -> Origin:
    """Say how one DATA lies, from what its readers found."""
    if not _is_path(data):
        return Origin("Python objects")
    has_labels = bool(dataset.is_labelled.any())
    tables = list(dict.fromkeys(findings.tables))
    layout = findings.layout or ("class folders" if has_labels and not findings.label_source else "a folder")
    if isinstance(dataset, FeatureDataset):
        return Origin("a file of features", "the array 'labels'" * has_labels)
    if tables and not findings.layout:
        layout = f"the table{'s' * (len(tables) > 1)} {examples(tables)}"
        layout += ", beside class folders" * (has_labels and not findings.label_source)
    return Origin(
        layout,
        (findings.label_source or "the folders' names") * has_labels,
        next(iter(findings.inferred_columns), None),
        tuple(findings.possible_labels),
        next(iter(findings.units), ""),
    )


def _with_label_keys(dataset: Dataset) -> Dataset:
    """Return a stand-in whose labels are texts, for the checks that only compare and count labels."""
    return replace(dataset, labels=dataset.label_keys())


def _is_path(data: Data) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(data, str | os.PathLike)


def _list(data: Data, findings: Findings) -> ImageDataset | FeatureDataset:
    """Return the rows of ``data``. The images at a path are not decoded yet."""
    if isinstance(data, ImageDataset | FeatureDataset):
        return data
    if not _is_path(data):
        return _read_objects(data, findings)
    path = _existing(data)
    if feature_files(path):
        features, further = read_features_and_columns(path, findings.structure)
        if path.suffix.lower() == ".npz":
            further = further_arrays(path, features)
        columns = with_usual_columns(features, further)
        if not columns and features.stored_hashes is None:
            findings.label_places = dict.fromkeys(filter(None, features.labels), path.name)
        return with_columns(features, path.name, columns, range(len(features)), findings)
    findings.home = _home(path)
    return listed_images(as_unicode(_short_name(path)), list_path(path, findings))


def _home(path: Path) -> Path:
    return path if path.is_dir() else (shard_holding(path) or path).parent


def _read_objects(data: Any, findings: Findings) -> ImageDataset | FeatureDataset:
    """Decode the images at once, as a data set gives an item's label only together with its image."""
    unpacked = unpack(data)
    items: ImageDataset | FeatureDataset
    of_items: Cells = {}
    if unpacked.holds_features:
        items = features_in_memory(unpacked.items, unpacked.names)
        cells, target_values = annotations_of(unpacked, len(items), findings.structure)
        kept = list(range(len(items)))
    else:
        files, of_items = list_images(unpacked, findings.structure.z)
        cells, target_values = annotations_of(unpacked, len(files.paths), findings.structure)
        listing, sources = gather_samples(files, findings)
        for title in ("label", "split"):
            if title in cells and len(sources) < len(files.paths):
                merged(title, [*map(as_text, cells[title])], sources, files.paths)
        items = assemble("images", listing)
        kept = [sources[row][0] for row in items.places[:, 1].tolist()]
    items = with_columns(
        items, "DATA", columns_of(of_items | cells, kept, findings.structure), kept, findings
    )
    if target_values is None:
        return items
    return replace(items, labels=[target_values.labels[row] for row in kept], target_kind=target_values.kind)


def _existing(data: str | os.PathLike[str]) -> Path:
    text = os.fspath(data)
    try:
        path = Path(on_disk(as_unicode(text))).expanduser()
        if text and exists_or_is_in_a_shard(path):
            return Path(os.path.abspath(path))  # noqa: PTH100  # Unlike resolve, it keeps a link's own name.
    except (OSError, RuntimeError) as error:
        raise FewsightError(f"Cannot open {text}: {error}. Check the path and its permissions.") from None
    if re.search(r"\{\d+\.\.\d+\}|\*.*\.(tar|parquet)$", text):
        raise FewsightError(
            f"'{text}' is a pattern. Name the folder of the shards, whose names give the splits."
        )
    raise FewsightError(f"'{text}' does not exist. Name a folder, archive or label table of images.")


def _short_name(path: Path) -> str:
    name = path.name if path.is_dir() else path.stem.removesuffix(".tar")
    mention = split_in(name)
    return f"{path.parent.name}/{name}" if mention and not mention[1] else name


def concatenate(sets: Sequence[ImageDataset]) -> ImageDataset:
    """Return one set after another. If paths would clash, each gets its set's name in front."""
    if len(sets) == 1:
        return sets[0]
    counts = {images.bands for images in sets}
    if len(counts) > 1 and counts != {1, 3}:
        each = " and ".join(f"{images.name} has {counted(images.bands, 'band')}" for images in sets)
        raise FewsightError(f"{each}. Data that are used together need the same bands.")
    paths = [path for images in sets for path in images.paths]
    if len(set(paths)) < len(paths):
        paths = unique_names([f"{images.name}/{path}" for images in sets for path in images.paths])
    labelled_alike = with_shared_labels(sets)
    places = []
    parts: list[ConvertedImages] = []
    for images in sets:
        places.append(images.places + np.array([len(parts), 0]))
        parts += images.parts
    joined = ImageDataset(
        name=" + ".join(dict.fromkeys(images.name for images in sets)),
        paths=paths,
        labels=[label for images in labelled_alike for label in images.labels],
        target_kind=labelled_alike[0].target_kind,
        label_type=labelled_alike[0].label_type,
        order=labelled_alike[0].order,
        chosen=frozenset().union(*(images.chosen for images in sets)),
        checks=frozenset().union(*(images.checks for images in sets)),
        groups=[group for images in sets for group in images.groups],
        splits=[split for images in sets for split in images.splits],
        skipped=list(dict.fromkeys(skip for images in sets for skip in images.skipped)),
        parts=tuple(parts),
        places=np.concatenate(places),
        wanted_bands=max(counts),
        columns={
            title: np.concatenate([images.columns.get(title, np.full(len(images), None)) for images in sets])
            for title in dict.fromkeys(title for images in sets for title in images.columns)
        },
        batch_title=next((images.batch_title for images in sets if images.batch_title), None),
        splits_by_batch=any(images.splits_by_batch for images in sets),
        levels=sets[0].levels,
        origin=sets[0].origin,
    )
    return on_one_scale(joined, sets[0])
