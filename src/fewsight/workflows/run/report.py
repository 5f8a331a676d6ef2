"""Draws the report of ``run`` from its stored results alone."""

from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.files import read_json
from fewsight.core.run_folder import RESULT
from fewsight.evaluation.label_scores import label_table
from fewsight.evaluation.recall import class_table
from fewsight.reporting.assets import ReportAssets
from fewsight.reporting.tables import TextTable, interval, percent
from fewsight.targets.registry import TARGETS
from fewsight.workflows.pretrain.report import draw_training
from fewsight.workflows.run.first_screen import first_screen
from fewsight.workflows.run.patches import report as patches_report
from fewsight.workflows.run.result import TEST_IMAGES, DoubtfulLabel, RunResult, candidate_table

_MIX_UPS_LISTED = 8


def draw(folder: Path, shareable: bool = False) -> Path:
    """Draw the report of ``run``, which sets plain answers and its candidates before that of ``pretrain``."""
    stored = RunResult.load(folder)
    typed = _as_typed(folder)
    name = "DIR" if shareable else str(typed or folder.resolve().name)
    if TARGETS[stored.task].reads_patches:
        return patches_report.draw(folder, stored, name, typed is not None, shareable)

    def more(result: RunResult, assets: ReportAssets) -> dict[str, Any]:
        confusion = assets.arrays.get("confusion")
        return {
            "screen": first_screen(result, confusion, name),
            "is_named_as_typed": typed is not None,
            "has_test_set": result.scored_on == TEST_IMAGES,
            "mix_ups": None if confusion is None else mix_up_table(confusion, result.classes),
            "classes": class_table(result.recalls, result.precisions, result.scored_on),
            "labels": label_table(result.label_scores),
            "doubts": _doubt_table(result.doubtful_labels),
            "candidate_table": candidate_table,
            "interval": interval,
        }

    return draw_training(folder, stored, "workflows/run/template.html", shareable, more)


def _as_typed(folder: Path) -> Path | None:
    """Return the relative path that the run was given for its folder, unless the folder has left it."""
    typed = Path(read_json(folder / RESULT)["out"])
    parts = tuple(part for part in typed.parts if part != "..")
    is_still_there = bool(parts) and folder.resolve().parts[-len(parts) :] == parts
    return typed if is_still_there and not typed.is_absolute() else None


def mix_up_table(confusion: np.ndarray, classes: list[str]) -> TextTable:
    """Return the commonest mistakes in ``confusion`` [true, predicted], which a large matrix cannot name."""
    errors = confusion - np.diag(np.diag(confusion))
    pairs = sorted(np.argwhere(errors).tolist(), key=lambda pair: -errors[pair[0], pair[1]])
    cells = [
        [classes[true], classes[predicted], f"{errors[true, predicted]} of {confusion[true].sum()}"]
        for true, predicted in pairs[:_MIX_UPS_LISTED]
    ]
    return TextTable(["labelled", "taken for", "images"], cells)


def _doubt_table(doubts: list[DoubtfulLabel]) -> TextTable:
    cells = [[row.path, row.label, row.predicted, percent(row.probability)] for row in doubts]
    return TextTable(["image", "labelled", "looks like", "model's confidence"], cells)
