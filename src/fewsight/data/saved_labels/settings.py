"""What was settled while labelling, and holds for later commands: the task, the groups and the folders."""

from collections.abc import Collection, Sequence
from pathlib import Path

from fewsight.core.files import disk_faults_explained
from fewsight.core.messages import notify
from fewsight.data.findings import Findings
from fewsight.data.names import is_serial
from fewsight.data.saved_labels.files import histories_in
from fewsight.data.saved_labels.history import read_history, settings_after
from fewsight.data.saved_labels.store import LabelStore
from fewsight.data.structure import Structure
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.label_sets import EMPTY, SEPARATOR
from fewsight.targets.multilabel import Multilabel


def adopt_groups(homes: Sequence[Path], findings: Sequence[Findings]) -> None:
    """Group the images as when the checks were drawn, before any are listed. Otherwise the checks leak."""
    for history in (history for home in homes for history in histories_in(home)):
        with disk_faults_explained(history):
            settings = settings_after(read_history(history))
        before = findings[0].structure
        for found in findings:
            found.structure = found.structure.over(Structure.of(settings.group, settings.group_pattern))
        after = findings[0].structure
        added = [f"--group {title}" for title in after.group if title not in before.group]
        added += [f"--group-pattern {after.group_pattern}"] * (after.group_pattern != before.group_pattern)
        if added:
            notify(
                f"The images are grouped as in `fewsight label`: {' '.join(added)}.",
                kind="grouped as when they were labelled",
            )


def adopt_task(stores: Sequence[LabelStore], findings: Sequence[Findings]) -> None:
    """Take the task for which the labels were made, unless one was asked for."""
    store = next((each for each in reversed(stores) if each.settings.task), stores[-1])
    task = store.settings.task
    if task is None and any(SEPARATOR in label or label == EMPTY for label in store.labels().values()):
        task = Multilabel.kind
    structure = findings[0].structure
    if structure.task not in (None, task):
        return
    order = structure.order or (store.settings.classes if task == Grades.kind else ())
    if task not in (None, Classes.kind, structure.task):
        notify(
            f"The labels in {store.table.name} are for the task {task}. --task names another.",
            kind="the task was inferred",
        )
    for found in findings:
        found.structure = found.structure.model_copy(update={"task": task, "order": order})


def are_folders_classes(folders: Collection[str], stores: Sequence[LabelStore]) -> bool:
    """Tell whether a set's folders label its images: as was said on the page, or else by their names."""
    for store in reversed(stores):
        if store.settings.folders_are_classes is not None:
            return store.settings.folders_are_classes
    return len(folders) > 1 and not is_serial(folders)
