"""A cell's work, and the folder that it is kept in under the hash of what decides its result."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.files import PARTIAL_SUFFIX, read_json, unwritable
from fewsight.core.outputs import write_json, write_text
from fewsight.core.results import Record
from fewsight.core.run_folder import RunFolder, format_of, writing_in
from fewsight.workflows.study.spec import CellOptions, Evaluation

END = "end"


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


class Scoring(Record):
    """One evaluation, with every setting of its probes. Adding one to a study trains nothing again."""

    key: str
    evaluation: Evaluation
    validates: bool


class Job(Record):
    identity: dict[str, Any]
    """Its ``settings``, ``data`` and ``code``, and the versions of any ``plugins``."""
    options: CellOptions
    settings: dict[str, Any]
    home: str | None
    data_root: str | None
    data_seed: int
    model_seed: int
    holds_out: bool
    """Whether validation images are kept from training, as they must be where it uses their labels."""
    points: list[str]
    """When it is scored: at checkpoints, at the ends of branches, and at its own end."""
    scorings: list[Scoring]

    @property
    def key(self) -> str:
        return digest(self.identity)


@dataclass(frozen=True)
class CellFolder:
    path: Path

    @classmethod
    def of(cls, study: Path, key: str) -> "CellFolder":
        return cls(study / "cells" / key)

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    def point(self, name: str) -> Path:
        return self.path / "encoders" / name

    def scores(self, point: str, scoring: Scoring) -> Path:
        return self.path / "scores" / f"{point}-{scoring.key}.json"

    def is_done(self, job: Job) -> bool:
        return all(self.scores(point, scoring).exists() for point in job.points for scoring in job.scorings)

    def read_job(self) -> Job:
        try:
            return Job.model_validate(read_json(self.path / "cell.json"))
        except ValidationError:
            raise FewsightError(
                f"{self.path / 'cell.json'} is damaged. Delete that folder, and repeat the command."
            ) from None

    def write_job(self, job: Job) -> None:
        with self._writing():
            write_json(self.path / "cell.json", job.model_dump(mode="json"))

    def failure(self) -> str:
        file = self.path / "failed.txt"
        return file.read_text("utf-8") if file.exists() else ""

    def record_failure(self, reason: str) -> None:
        if reason:
            with self._writing():
                write_text(self.path / "failed.txt", reason)
        else:
            (self.path / "failed.txt").unlink(missing_ok=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Waits for any worker or job that an earlier command left running here."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire()
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            for leftover in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            with self._writing():
                yield
        finally:
            lock.release()

    def _writing(self) -> AbstractContextManager[None]:
        """A cell has a ledger of its own, as jobs on several machines cannot safely add to one file."""
        return writing_in(RunFolder(self.path, "study", {}, format_of(self.path.parent.parent)))


def what_changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    names = {"settings": "its settings", "data": "its data", "code": "its method's code"}
    names["plugins"] = "a plugin's code"
    changed = [name for key, name in names.items() if digest(before.get(key)) != digest(after.get(key))]
    return f"{' and '.join(changed) or 'its evaluation'} changed"
