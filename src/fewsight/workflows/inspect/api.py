"""Counts and checks a data set, as every other command would read it."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.command_line import command_line
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, counted, examples
from fewsight.core.results import Record, Result, Skipped
from fewsight.core.run_folder import check_available, claim, claim_files
from fewsight.data.bands import parse_bands
from fewsight.data.batches import source_of_batches
from fewsight.data.checks import DataChecks, DataFaults, NearDuplicates, check, check_near_duplicates
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.picture import Depth
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_data, load_images
from fewsight.data.name_groups import suggest_groups
from fewsight.data.structure import GroupColumns, Order, Structure, Titles, Values
from fewsight.data.tables.numeric_cells import as_number
from fewsight.reporting.tables import TextTable
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.grades import Grades
from fewsight.targets.numbers import Numbers
from fewsight.workflows.inspect.distribution import Bar, distribution, drawn, in_words

_FILES_FOR_A_REASON = 10
_FEW_GRADES = 10
_BAR_TITLES: dict[str | None, str] = {
    "classification": "class",
    "ordinal": "grade",
    "regression": "value",
    "segmentation": "class",
}
_PAGE_SUFFIXES = (".html", ".htm")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


class Sizes(Record):
    """Height and width in pixels, of the images with the least, the median and the most area."""

    smallest: tuple[int, int]
    median: tuple[int, int]
    largest: tuple[int, int]
    distinct: int


class InspectResult(NearDuplicates, DataFaults, Result):
    """What a data set holds, and the faults that were found in it."""

    dataset: str
    summary: str
    images: int
    layout: str
    task: str | None
    """``None`` without labels."""
    label_source: str
    """What holds the labels, such as a column."""
    possible_columns: list[str]
    """Those that may hold the labels, in a table that has no label column."""
    distribution: list[Bar]
    command: str
    """The ``run`` that reads the data in the same way."""
    classes: dict[str, int]
    unlabelled: int
    splits: dict[str, int]
    classes_by_split: dict[str, dict[str, int]]
    groups: int
    batches: dict[str, int]
    """How many images each has."""
    levels: dict[str, str]
    """How samples, groups and batches were found, for each that there is."""
    sizes: Sizes | None
    """``None`` for features, as ``bands`` is."""
    bands: int | None
    depths: dict[str, int]
    skipped: list[Skipped]
    contact_sheets: list[Path]

    @property
    def next_step(self) -> str:
        """The last thing that is shown."""
        if self.task is None and self.possible_columns:
            return f"If '{self.possible_columns[0]}' is what you want to predict: {self.command}"
        return f"{'Next' if self.task else 'To get an encoder without labels'}: {self.command}"

    def tables(self) -> list[TextTable]:
        """Tabulate what was found, the labels, the files left out and the duplicates, where there are any."""
        by_split = self.classes_by_split if self.classes else {}
        bars = [
            [
                bar.label,
                f"{bar.images:,}",
                f"{bar.images / self.images:.1%}",
                *(f"{of.get(bar.label, 0):,}" for of in by_split.values()),
                blocks,
            ]
            for bar, blocks in zip(self.distribution, drawn(self.distribution), strict=True)
        ]
        found = {"layout": self.layout, "task": self.task, "labels": self.label_source, **self.levels}
        tables = [
            TextTable(["level", "what was found"], [[level, how] for level, how in found.items() if how]),
            TextTable([_BAR_TITLES.get(self.task, "label"), "images", "share", *by_split, ""], bars),
            _table_of_skipped(self.skipped),
            _table_of_sets("identical images", self.duplicates, self.conflicting_duplicates, self.leaks),
            _table_of_sets(
                "near-duplicates",
                self.near_duplicates,
                self.conflicting_near_duplicates,
                self.near_duplicate_leaks,
            ),
        ]
        return [table for table in tables if table.rows]


def _table_of_skipped(skipped: Sequence[Skipped]) -> TextTable:
    paths = defaultdict(list)
    for skip in skipped:
        paths[skip.reason].append(skip.path)
    rows = []
    for reason, own in paths.items():
        rows += [[path, reason] for path in own[:_FILES_FOR_A_REASON]]
        if len(own) > _FILES_FOR_A_REASON:
            rows.append([f"and {len(own) - _FILES_FOR_A_REASON:,} more, which --json lists", reason])
    return TextTable(["left out", "reason"], rows)


def _table_of_sets(
    title: str, sets: list[list[str]], conflicting: list[list[str]], leaking: list[list[str]]
) -> TextTable:
    """Give a row for each set of copies, those with a fault first."""
    faults = {
        "different labels": {paths[0] for paths in conflicting},
        "across splits": {paths[0] for paths in leaking},
    }
    rows = [
        [examples(paths, 6), ", ".join(fault for fault, firsts in faults.items() if paths[0] in firsts)]
        for paths in sets
    ]
    return TextTable([title, "fault"], sorted(rows, key=lambda row: not row[1]))


def inspect(
    data: Data,
    *,
    out: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    masks: str | Path | None = None,
    void: Values = None,
    normal: Values = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
) -> InspectResult:
    """Count and check the images in ``data``, read exactly as every other command reads them.

    Args:
        data: A folder, archive, label table or ``.npz``; or arrays, lists or a torch data set.
        out: Where to write a contact sheet: a ``.html`` or ``.png`` file, or a folder for both.
        task: With the next five, says what the labels are, as in :func:`run`.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        bands: The bands that the sheet shows as red, green and blue.
        seed: Decides which images the sheet shows.
    """
    shown_bands = parse_bands(bands)
    destination = None if out is None else _checked_destination(Path(out).expanduser(), data)
    with collect_notices() as notices:
        structure = Structure.of(
            group, group_pattern, batch, channel_pattern, z, task, column, order, masks, void, normal
        )
        loaded = load_data(data, structure, encoding=encoding, takes_patch_tasks=True)
        checks = check(loaded)
        checks.notify()
        if not any(loaded.label_keys()):
            # Loading has done so for labelled images.
            suggest_groups(loaded)
        near_duplicates = check_near_duplicates(loaded)
    flags = {
        **structure.as_flags(),
        **_likeliest_target(loaded, structure),
        "encoding": encoding,
        "out": "model",
    }
    command = command_line("compare" if isinstance(loaded, FeatureDataset) else "run", data, flags)
    result = _describe(loaded, checks, near_duplicates, notices, command)
    if destination is None:
        return result
    sheets = _write_sheets(destination, load_images(loaded), result, shown_bands, seed)
    return result.model_copy(update={"contact_sheets": sheets})


def _likeliest_target(data: Dataset, structure: Structure) -> dict[str, str]:
    """Return the options that read the first column which may hold the labels, where none were read."""
    if data.is_labelled.any() or not data.origin.unread:
        return {}
    title, cells, _ = data.origin.unread[0]
    values = [cell.replace(",", ".") for cell in cells if cell]
    numbers = {as_number(value) for value in values}
    are_repeated = 2 * len(numbers) <= len(values) and structure.task is None
    if are_repeated and any(number is not None and not number.is_integer() for number in numbers):
        return {"column": title, "task": Grades.kind if len(numbers) <= _FEW_GRADES else Numbers.kind}
    return {"column": title}


def _checked_destination(out: Path, data: Data) -> Path:
    if out.suffix.lower() in _PICTURE_SUFFIXES:
        source = Path(data).expanduser().resolve() if isinstance(data, str | os.PathLike) else None
        if source and out.resolve().is_relative_to(source):
            raise FewsightError(f"{out} would become one of the images in {data}. Give --out another place.")
    elif out.suffix.lower() not in _PAGE_SUFFIXES:
        check_available(out, "inspect")
    return out


def _tally(names: Sequence[str | None]) -> dict[str, int]:
    return dict(sorted(Counter(name for name in names if name is not None).items()))


def _describe(
    data: ImageDataset | FeatureDataset,
    checks: DataChecks,
    near_duplicates: NearDuplicates,
    notices: list[str],
    command: str,
) -> InspectResult:
    images = data if isinstance(data, ImageDataset) else None
    class_names = data.labels if data.classes or data.target_kind == Anomalies.kind else [None] * len(data)
    counts = _tally(data.splits)
    splits = {
        name: counts[name] for name in sorted(counts, key=lambda name: (name != "train", name != "val"))
    }
    depths = Counter(images.depths.tolist() if images else [])
    result = InspectResult(
        **dict(checks),
        **dict(near_duplicates),
        notices=notices,
        dataset=data.name,
        summary="",
        images=len(data),
        layout=data.origin.layout,
        task=data.target_kind if data.is_labelled.any() or data.target.reads_patches else None,
        label_source=data.origin.labels,
        possible_columns=list(dict.fromkeys(column.title for column in data.origin.unread)),
        distribution=distribution(data),
        command=command,
        classes=_tally(class_names),
        unlabelled=int((~data.is_labelled).sum()),
        splits=splits,
        classes_by_split={
            split: _tally(
                [label for label, own in zip(class_names, data.splits, strict=True) if own == split]
            )
            for split in splits
        },
        groups=len(set(data.groups) - {None}),
        batches=_tally(data.batches),
        levels=_levels(data),
        sizes=_sizes(images.sizes) if images else None,
        bands=images.bands if images else None,
        depths={str(Depth(depth)): count for depth, count in depths.items()},
        skipped=list(data.skipped),
        contact_sheets=[],
    )
    return result.model_copy(update={"summary": _summary(result, data)})


def _levels(data: Dataset) -> dict[str, str]:
    levels = {"sample": data.levels.sample}
    if any(data.groups):
        levels["group"] = _in_words(data.groups, "group", "groups", data.levels.group or "the data's own")
    if any(data.batches):
        levels["batch"] = _in_words(data.batches, "batch", "batches", source_of_batches(data))
    return {level: how for level, how in levels.items() if how}


def _in_words(names: Sequence[str | None], noun: str, plural: str, source: str) -> str:
    sizes = sorted(_tally(names).values())
    size = counted(sizes[0], "image") if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,} images"
    return f"{counted(len(sizes), noun, plural)} of {size}, by {source}"


def _sizes(sizes: np.ndarray) -> Sizes:
    smallest, median, largest = sizes[np.argsort(sizes.prod(axis=1))[[0, len(sizes) // 2, -1]]].tolist()
    return Sizes(smallest=smallest, median=median, largest=largest, distinct=len(np.unique(sizes, axis=0)))


def _summary(result: InspectResult, data: ImageDataset | FeatureDataset) -> str:
    if isinstance(data, FeatureDataset):
        form = f"{counted(data.features.shape[1], 'feature')} each"
    else:
        form = f"{counted(data.bands, 'band')}, {' and '.join(result.depths)}"
    sentences = [f"{result.dataset}: {counted(result.images, 'image')}, {form}"]
    if sizes := result.sizes:
        least, median, most = (f"{h} x {w}" for h, w in (sizes.smallest, sizes.median, sizes.largest))
        spread = f"from {least} to {most}, median {median}" if sizes.distinct > 1 else median
        sentences.append(f"Height x width {spread}")
    if data.is_labelled.any():
        sentences.append(
            in_words(data) + (f"; {result.unlabelled:,} unlabelled" if result.unlabelled else "")
        )
    else:
        sentences.append("No labels")
    if result.splits:
        sentences.append("Splits: " + ", ".join(f"{name} {count:,}" for name, count in result.splits.items()))
    if result.groups:
        sentences.append(counted(result.groups, "group"))
    if result.batches:
        sentences.append(counted(len(result.batches), "batch", "batches"))
    sentences.append(f"{counted(len(result.duplicates), 'set')} of duplicates")
    if isinstance(data, FeatureDataset) and data.stored_copy_keys is None:
        sentences.append("Near-duplicates are not recorded in this file")
    else:
        sentences.append(f"{counted(len(result.near_duplicates), 'set')} of near-duplicates")
    sentences.append(f"{counted(len(result.skipped), 'file')} left out")
    return ". ".join(sentences) + "."


def _write_sheets(
    out: Path, images: ImageDataset, result: InspectResult, bands: Sequence[int] | None, seed: int
) -> list[Path]:
    from fewsight.workflows.inspect import contact_sheet

    faulty = {paths[0] for paths in (*result.near_duplicate_leaks, *result.conflicting_near_duplicates)}
    near_duplicates = sorted(result.near_duplicates, key=lambda paths: paths[0] not in faulty)
    sheet = contact_sheet.choose_pictures(images, result.duplicates, near_duplicates, bands, seed)

    def write(path: Path) -> Path:
        if path.suffix.lower() in _PICTURE_SUFFIXES:
            return contact_sheet.write_picture(path, sheet)
        return contact_sheet.write_html(
            path, sheet, result.summary, result.notices, result.tables(), result.next_step
        )

    if out.suffix.lower() in _PAGE_SUFFIXES + _PICTURE_SUFFIXES:
        with claim_files("inspect", out):
            return [write(out)]
    with claim(out, "inspect", {}):
        return [write(out / "contact_sheet.html"), write(out / "contact_sheet.png")]
