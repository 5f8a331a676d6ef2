"""Draws the report of ``run`` from its stored results alone."""

from pathlib import Path

from fewsight.evaluation.recall import recall_table
from fewsight.workflows.pretrain.report import draw_training
from fewsight.workflows.run.result import RunResult, candidate_table


def draw(folder: Path, shareable: bool = False) -> Path:
    """Draw the report of ``run``, which adds its candidates to that of ``pretrain``."""
    result = RunResult.load(folder)
    template = "workflows/run/template.html"
    return draw_training(
        folder, result, template, shareable, candidate_table=candidate_table, recall_table=recall_table
    )
