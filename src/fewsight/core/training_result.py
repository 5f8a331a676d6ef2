"""What ``run`` and ``pretrain`` return and store."""

from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json, write_json
from fewsight.core.results import Difference, ScoredResult, write_rows

RESULT = "result.json"


class TrainingResult(ScoredResult):
    out: str
    method: str
    chosen: str
    """The settings, in a sentence."""
    parameters: int
    steps: int
    images: int
    """How many different images were trained on."""
    seconds: float
    """Spent in training steps."""
    classes: list[str]
    effective_rank: dict[str, float]
    """Of each encoder's features, out of ``width``."""
    width: int
    saliency: str
    """``attention`` or ``activation``: what the report's maps show."""
    confusion_of: str = ""
    command: str
    exact_command: str
    """Takes the stored recipe and its step count."""

    @property
    def report(self) -> Path:
        return Path(self.out) / "report.html"

    def save(self, folder: Path) -> None:
        write_rows(folder / "results.csv", self.results)
        write_rows(folder / "differences.csv", self.differences, Difference)
        write_json(folder / RESULT, self.model_dump())

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / RESULT).exists():
            raise FewsightError(f"The run in {folder} has not finished. Repeat its command to carry on.")
        try:
            return cls.model_validate(read_json(folder / RESULT)).model_copy(update={"out": str(folder)})
        except ValidationError as error:
            raise FewsightError(f"{folder / RESULT} is damaged. Delete it and repeat the command.") from error
