"""What ``run`` and ``pretrain`` return and store."""

from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.outputs import write_json
from fewsight.core.results import Difference, Record, ResultRow, RowRecord, ScoredResult, write_rows
from fewsight.core.run_folder import RESULT
from fewsight.reporting.old_verdicts import old_verdict_notices


class Exposure(Record):
    """What a run saw, in the terms of "Beyond Data Size"."""

    unique: int = 0
    """U: its training images, with duplicates counted once."""
    exposures: int = 0
    """C: steps times batch size."""
    repetitions: float = 0.0
    """R: exposures over unique images."""
    vendi: float | None = None
    """V: the diversity of its training images, if ``probe.diversity`` asked for it."""

    @classmethod
    def of(cls, unique: int, exposures: int, vendi: float | None) -> "Exposure":
        """Return the record of a run that saw ``exposures`` images in all, of ``unique`` different ones."""
        return Exposure(unique=unique, exposures=exposures, repetitions=exposures / unique, vendi=vendi)


class BranchResult(Exposure, RowRecord):
    """The scores of one ``--branch``, whose own folder is ``out``."""

    budget: str
    out: str
    summary: str
    results: list[ResultRow]


class TrainingResult(ScoredResult, Exposure):
    """The result of ``pretrain``."""

    out: str
    method: str
    chosen: str
    """The settings, in a sentence."""
    parameters: int
    steps: int
    images: int
    """How many images were trained on."""
    seconds: float
    """Spent in training steps."""
    classes: list[str]
    effective_rank: dict[str, float]
    """Of each encoder's features, out of ``width``."""
    width: int
    view: str = ""
    """What the encoder sees of an image, in words."""
    saliency: str
    """``attention`` or ``activation``: what the report's maps show, if it has any."""
    confusion_of: str = ""
    command: str
    exact_command: str
    """Takes the stored recipe and its step count."""
    branches: list[BranchResult] = Field(default_factory=list)

    @property
    def report(self) -> Path:
        """The path of the report."""
        return Path(self.out) / "report.html"

    def save(self, folder: Path) -> None:
        """Write the tables, and last the file that marks the folder as finished."""
        write_rows(folder / "results.csv", self.results)
        write_rows(folder / "differences.csv", self.differences, Difference)
        write_json(folder / RESULT, self.model_dump())

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the result of a finished folder."""
        if not (folder / RESULT).exists():
            raise FewsightError(f"The run in {folder} has not finished. Repeat its command to resume it.")
        try:
            result = cls.model_validate(read_json(folder / RESULT))
        except ValidationError as error:
            raise FewsightError(f"{folder / RESULT} is damaged. Delete it and repeat the command.") from error
        notices = [*result.notices, *old_verdict_notices(folder)]
        return result.model_copy(update={"out": str(folder), "notices": notices})
