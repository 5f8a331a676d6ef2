"""Printing a result, for people or as JSON."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from fewsight.core.results import Result
    from fewsight.core.training_result import TrainingResult

ResultT = TypeVar("ResultT", bound="Result")


def emit(result: ResultT, as_json: bool, show: Callable[[ResultT], None]) -> None:
    """Write the result to stdout: exactly one JSON object, or whatever ``show`` prints."""
    if as_json:
        print(json.dumps(result.model_dump(), default=str, allow_nan=False))
    else:
        show(result)


def show_training(result: "TrainingResult") -> None:
    from fewsight.reporting.terminal import show_scores, show_text

    show_scores(result)
    show_text(f"Report: {result.report}")
