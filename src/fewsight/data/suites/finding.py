"""Finding a suite's tasks under a folder, and loading each with its split."""

import shutil
import sys
import threading
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.extras import require_extra
from fewsight.core.files import disk_faults_explained, is_disk_fault
from fewsight.core.messages import notify, say
from fewsight.core.seeds import numpy_generator
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.benchmarks import is_vtab_task
from fewsight.data.layouts.walk import children
from fewsight.data.splits import seeded_order
from fewsight.data.suites.published import SUITES, Suite, SuiteTask

CATEGORY_FILE = "category.txt"
_ROUNDING = 0.005
_stdout_lock = threading.Lock()
"""Redirections that overlap would leave stdout pointing at stderr for good."""


def named_suite(name: str) -> Suite:
    """Return the published suite with this name."""
    if name not in SUITES:
        raise unknown_name("suite", name, SUITES)
    return SUITES[name]


def suite_in_vtab_layout(root: Path) -> Suite | None:
    """Return VTAB-1k if most folders here are its tasks, and else a suite of whatever tasks there are."""
    vtab = SUITES["vtab-1k"]
    folders = [name for name in children(root)[0] if is_vtab_task(root / name)]
    known = {folder for task in vtab.tasks for folder in task.folders}
    unknown = [name for name in folders if name not in known or (root / name / CATEGORY_FILE).exists()]
    if 2 * len(unknown) < len(folders):
        if unknown:
            notify(
                f"In {root.name}, these are no tasks of VTAB-1k, and are not scored",
                kind="folders not scored",
                examples=unknown,
            )
        return vtab

    def category(name: str) -> str:
        file = root / name / CATEGORY_FILE
        return file.read_text("utf-8-sig", "replace").strip() if file.is_file() else ""

    tasks = tuple(SuiteTask(name, (name,), "", category=category(name)) for name in folders)
    return replace(vtab, name=root.name, tasks=tasks) if tasks else None


def task_folder(task: SuiteTask, root: Path) -> Path | None:
    """Find where a task lies under a suite's root, if it is there."""
    places = [base / folder for base in (root, root / "vtab-1k") for folder in task.folders]
    # A task without a source was found on disk, in VTAB's layout.
    has_vtab_layout = task in SUITES["vtab-1k"].tasks or not task.source
    return next(
        (place for place in places if place.is_dir() and is_vtab_task(place) == has_vtab_layout),
        None,
    )


def how_to_get(task: SuiteTask, root: Path) -> str:
    """Say where a missing task is expected, and where it can be had."""
    fetched = "; --download fetches it" if task.downloads else ""
    return f"{task.name} is not at {root / task.folders[0]}. It is to be had from {task.source}{fetched}."


def download(task: SuiteTask, root: Path) -> None:
    """Download a task, into a hidden folder first, so that half of it is never taken for the data set."""
    if not task.downloads:
        return
    staging = root / f".{task.name}.download"
    with disk_faults_explained(root), FileLock(root / f"{staging.name}.lock"):
        if task_folder(task, root) is not None:
            return
        if any(name == "PCAM" for name, _ in task.downloads):
            require_extra("pcam", "Downloading PCam, which lies on Google Drive,")
        say(f"Downloading {task.name} into {root}.")
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            _fetch(task, staging)
            _move_contents(staging, root)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _fetch(task: SuiteTask, folder: Path) -> None:
    from torchvision import datasets

    for name, arguments in task.downloads:
        try:
            with _stdout_lock, redirect_stdout(sys.stderr):
                getattr(datasets, name)(str(folder), download=True, **arguments)
        # Its downloaders raise whatever the network, an archive or a missing helper package does.
        except Exception as error:
            if is_disk_fault(error):
                raise
            # Not a MachineFault: one site that is down should not keep the other tasks from being scored.
            raise FewsightError(
                f"{task.name} could not be downloaded ({error}). Repeat the command to try again."
            ) from error


def _move_contents(source: Path, target: Path) -> None:
    """Move what ``target`` lacks into it. Folders go last, because a task is known by its folder."""
    for entry in sorted(source.iterdir(), key=Path.is_dir):
        place = target / entry.name
        if not place.exists():
            entry.rename(place)
        elif entry.is_dir() and place.is_dir():
            _move_contents(entry, place)


def load_task(task: SuiteTask, folder: Path) -> ImageDataset:
    """Load a task, split into ``train``, ``test`` and perhaps ``val``. Any draw has a fixed seed."""
    listing = task.read(folder)
    if task.draws_classes:
        listing = _with_drawn_classes(task, listing)
    images = assemble(task.name, listing)
    if len({*images.splits}) == 1:
        images = _with_drawn_split(task, images)
    images = images.subset(
        [row for row, split in enumerate(images.splits) if split in (None, "train", "val", "test")]
    )
    sizes = Counter(images.splits)
    found = {
        "training images": len(images) - sizes["test"],
        "test images": sizes["test"],
        "classes": len(images.classes),
    }
    expected = zip(found.items(), (task.train, task.test, task.classes), strict=True)
    wrong = [
        f"{count:,} {what}, not {due:,}"
        for (what, count), due in expected
        if due and abs(count - due) > _ROUNDING * due
    ]
    if wrong:
        notify(
            f"{task.name} has {' and '.join(wrong)} as published, so its score cannot be compared with "
            "published ones.",
            kind="a data set differs from the published one",
        )
    return images


def _with_drawn_classes(task: SuiteTask, listing: Listing) -> Listing:
    labels = listing.labels or []
    source = listing.source
    classes = sorted({label for label in labels if label})
    drawn = set(numpy_generator(0, "suite classes").permutation(classes)[: task.classes].tolist())
    if not isinstance(source, Files) or not drawn:
        raise FewsightError(f"{task.name} is drawn from ImageNet in class folders, and those were not found.")
    notify(
        f"The classes of {task.name} are not published, so a seeded draw stands in",
        kind="classes drawn at random",
        examples=sorted(drawn),
    )
    rows = [row for row, label in enumerate(labels) if label in drawn]
    names = [source.names[row] for row in rows]
    splits = listing.splits and [listing.splits[row] for row in rows]
    return Listing(
        Files(source.root, names),
        names,
        [labels[row] for row in rows],
        None,
        splits,
    )


def _with_drawn_split(task: SuiteTask, images: ImageDataset) -> ImageDataset:
    notify(
        f"{task.name} comes without a split, so a seeded {task.test_share:.0%} of each class is the "
        "test set.",
        kind="a test set drawn at random",
    )
    y = images.y()
    splits = np.full(len(images), "train", object)
    order = seeded_order(images.content_hashes, 0, "suite split")
    for code in range(len(images.classes)):
        rows = order[y[order] == code]
        tested = round(len(rows) * task.test_share)
        unused = round(len(rows) * task.validation_share)
        splits[rows[:tested]] = "test"
        splits[rows[tested : tested + unused]] = "unused"
    return replace(images, splits=splits.tolist())
