"""What ``label`` returns once the user has finished."""

from pathlib import Path

from fewsight.core.messages import counted
from fewsight.core.results import Result, Skipped
from fewsight.curation.labelling.progress import LabellingProgress


class LabelResult(Result):
    """The labels that a set has now, and how good the page's model is."""

    summary: str
    table: Path | None
    """Where the labels are, if any were saved."""
    table_fault: str
    """Why the table is behind its history, if it is."""
    task: str
    encoder: str | None
    images: int
    labelled: int
    saved: int
    """How many of the labels are in ``table``."""
    classes: dict[str, int]
    progress: LabellingProgress
    command: str
    """The one that makes a model from the labels."""
    skipped: list[Skipped]


def summary_of(result: LabelResult) -> str:
    """Say what is saved, what the checks show, and what to do next."""
    counts = f"{result.labelled:,} of {counted(result.images, 'image')} have a label."
    if result.table is None:
        return f"{counts} Nothing was saved."
    lines = [f"{counts} {result.table} holds {result.saved:,} of them."]
    if result.table_fault:
        lines.append(
            f"The latest are only in its history, which every command reads too. {result.table_fault}"
        )
    progress = result.progress
    if (score := progress.accuracy) is not None:
        lines.append(
            f"The page's model: {score.value:.0%} ({score.low:.0%} to {score.high:.0%}). {progress.basis}"
        )
    return "\n".join([*lines, f"To make the model: {result.command}"])
