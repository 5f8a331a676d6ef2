"""Printing a result, for people or as JSON."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from fewsight.core.results import Result

ResultT = TypeVar("ResultT", bound="Result")


def emit(result: ResultT, as_json: bool, show: Callable[[ResultT], None]) -> None:
    """Write the result to stdout: exactly one JSON object, or whatever ``show`` prints."""
    if as_json:
        print(json.dumps(result.model_dump(), default=str, allow_nan=False))
    else:
        show(result)
