"""Printing a result, for people or as JSON."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fewsight.core.messages import launch_rank
from fewsight.core.results import Result
from fewsight.reporting.terminal import show_scores, show_table, show_text

if TYPE_CHECKING:
    from fewsight.evaluation.stored_models import ModelScores

ResultT = TypeVar("ResultT", bound=Result)


def emit(result: ResultT, as_json: bool, show: Callable[[ResultT], None]) -> None:
    """Write the result to stdout: exactly one JSON object, or whatever ``show`` prints."""
    if launch_rank():
        return
    if as_json:
        print(json.dumps(result.model_dump(), default=str, allow_nan=False))
    else:
        show(result)


def show_summary(result: Any) -> None:
    """Print the summary of any result that has one."""
    show_text(result.summary)


def show_report_or_hint(report: Path | None, hint: str) -> None:
    """Print where the report is or, if none was asked for, how to get one."""
    show_text(f"Report: {report}" if report else hint)


def show_model_scores(result: "ModelScores") -> None:
    """Print the stored models' recall of each class, their scores and the summary."""
    from fewsight.evaluation.patch_scores import overlap_table
    from fewsight.evaluation.stored_models import recall_table

    if result.recalls:
        show_table(*recall_table(result))
    if result.class_ious:
        show_table(*overlap_table(result.class_ious))
    show_scores(result)
