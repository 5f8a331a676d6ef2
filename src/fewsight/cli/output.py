"""Printing a result, for people or as JSON."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fewsight.core.messages import launch_rank

if TYPE_CHECKING:
    from fewsight.core.results import Result
    from fewsight.workflows.pretrain.result import TrainingResult
    from fewsight.workflows.run.result import RunResult

ResultT = TypeVar("ResultT", bound="Result")


def emit(result: ResultT, as_json: bool, show: Callable[[ResultT], None]) -> None:
    """Write the result to stdout: exactly one JSON object, or whatever ``show`` prints."""
    if launch_rank():
        return
    if as_json:
        print(json.dumps(result.model_dump(), default=str, allow_nan=False))
    else:
        show(result)


def show_summary(result: Any) -> None:
    from fewsight.reporting.terminal import show_text

    show_text(result.summary)


def show_training(result: "TrainingResult") -> None:
    from fewsight.reporting.terminal import show_scores, show_text

    show_scores(result)
    for branch in result.branches:
        show_text(f"Branch at {branch.budget}, in {branch.out}: {branch.summary}")
    show_text(f"Report: {result.report}")


def show_run(result: "RunResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.run.result import candidate_table

    show_table(*candidate_table(result.candidates))
    show_text("\n".join(filter(None, (result.reason, result.cross_validation_summary, *result.outlook))))
    show_training(result)
