"""The tasks of a suite as splits to score on."""

from dataclasses import replace
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.data.image_set import ImageSet
from fewsight.data.suites.catalogue import Suite, SuiteTask
from fewsight.data.suites.finding import how_to_get, load_task, named_suite, suite_in_vtab_layout, task_folder
from fewsight.workflows.splitting import Split, split_data


def suite_at(root: Path, name: str | None) -> Suite | None:
    """The named suite; without a name, any in VTAB's layout that ``root`` holds."""
    if name is None:
        return suite_in_vtab_layout(root) if root.is_dir() else None
    return named_suite(name)


def task_split(task: SuiteTask, root: Path) -> Split[ImageSet]:
    """Probes are tuned on any validation split, and then learn from it too."""
    if (folder := task_folder(task, root)) is None:
        raise FewsightError(how_to_get(task, root))
    images = load_task(task, folder)
    tuning = frozenset(
        path for path, split in zip(images.paths, images.splits, strict=True) if split == "val"
    )
    if "test" not in images.splits:
        raise FewsightError(f"{task.name} at {folder} has no test split. Unpack it again.")
    merged = replace(images, splits=["train" if split == "val" else split for split in images.splits])
    split = split_data(merged, None, None, task.test_share, seed=0)
    if not len(split.test):
        raise FewsightError(f"{task.name} at {folder} has too few labels to score. Unpack it again.")
    return replace(split, test=replace(split.test, name=task.name), tuning_paths=tuning)
