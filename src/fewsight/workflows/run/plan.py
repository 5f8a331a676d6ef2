"""The stored plan: everything that a run took from the clock, the machine or the network.

All else follows from the data and the seed. So a stopped run resumes as it began, and another run can
replay it. These are its keys, where ATTEMPT is a candidate's key, with any ``/round-N`` or ``/trial``:

=============================  ===========================================================
``speed``                      The measured FLOPs a second
``pace``                       For a time budget, the fields of ``Pace``
``considered``                 For a very short one, the models that were looked at
``unavailable``                The models that could not be had, and why
``split_0_1``                  Present if the data are split by the rule of release 0.1.0
``left/MOMENT``                The seconds left at a stage of the run, or before an ATTEMPT
``failure/ATTEMPT``            Why it was left out; empty if it was not
``precision/ATTEMPT``          The arithmetic that its encoder embeds in
``slowness/ATTEMPT``           Its time to embed an image, over the planned one
``pool/ATTEMPT``               How many unlabelled images it had time to embed
``views/CANDIDATE``            The kinds of view that were found to destroy the labels
``folder/ATTEMPT``             Its training's folder, under ``candidates/``
``recipe/ATTEMPT``             Its training's recipe, with the step count, once that ended
``seconds/ATTEMPT``            How long it took
``seconds/ATTEMPT/validated``  How long it took to validate the best of the screened
=============================  ===========================================================
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fewsight.core.config import describe_changes
from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.messages import notify
from fewsight.core.outputs import write_json
from fewsight.core.run_folder import RunFolder, format_of
from fewsight.data import splits_0_1
from fewsight.workflows.run.policy import Resources

T = TypeVar("T")

PLAN_FILE = "plan.json"
PLAN_VERSION = 2
"""Raise it when a key changes its meaning. Release 0.1.0 wrote no version, which counts as 1."""
CANDIDATES_FOLDER = "candidates"
_SPLIT_0_1 = "split_0_1"
_FREE_IN_A_REPLAY = ("data", "labelled", "test", "replay")


def candidate_key(kind: str, models: Iterable[tuple[str, int]]) -> str:
    """Return the name that a plan knows a candidate by: its kind, and each model with its input size."""
    listed = ",".join(f"{name}:{size}" for name, size in models)
    return f"{kind}({listed})"


class Plan:
    """The plan of the run in ``folder``. It is written again whenever it is consulted."""

    def __init__(self, folder: Path, clock: Callable[[], float], replayed: "StoredPlan | None") -> None:
        self.folder = folder
        self.is_replay = replayed is not None
        self._clock = clock
        self._decisions = {} if replayed is None else dict(replayed.decisions)
        self._earlier_seconds = 0.0
        if (folder / PLAN_FILE).exists():
            self._resume(StoredPlan.read(folder))
        if splits_0_1.in_force():
            self._decisions[_SPLIT_0_1] = True
            if self.is_replay:
                notify(
                    "The replayed plan goes back to fewsight 0.1.0, so the data are split as it split them, "
                    "and no baseline can win.",
                    kind="a plan of an earlier release was replayed",
                )

    def _resume(self, stored: "StoredPlan") -> None:
        self._decisions = dict(stored.decisions)
        self._earlier_seconds = stored.seconds
        if stored.version < PLAN_VERSION:
            notify(
                "This run was begun by fewsight 0.1.0. Its plan was migrated, so it resumes with the "
                "choices and checkpoints that it had.",
                kind="the plan of an earlier release was migrated",
            )

    def __contains__(self, key: str) -> bool:
        return key in self._decisions

    def __getitem__(self, key: str) -> Any:
        return self._decisions[key]

    def recall(self, key: str, make: Callable[[], T]) -> T:
        """Return what is recorded under ``key``, or else record ``make()``, which must survive JSON."""
        value = self._decisions[key] if key in self._decisions else make()
        self.record(key, value)
        return value

    def record(self, key: str, value: Any) -> None:
        """Store ``value`` under ``key``, in place of whatever was there."""
        self._decisions[key] = value
        content = {"version": PLAN_VERSION, "seconds": self.spent(), "decisions": self._decisions}
        write_json(self.folder / PLAN_FILE, content)

    def spent(self) -> float:
        """Return the seconds so far, counting earlier commands up to their last record."""
        return self._earlier_seconds + self._clock()

    def seconds_left(self, moment: str, resources: Resources) -> float:
        """Return what was left of the budget when the run first reached this moment."""
        spent = self.spent() if resources.is_timed else 0.0
        return self.recall(f"left/{moment}", lambda: resources.seconds - spent)

    def add_spent(self, seconds: float) -> None:
        """Count time that an earlier command spent after its last record."""
        self._earlier_seconds += seconds

    def training_folder(self, attempt: str) -> Path:
        """Return the folder of this attempt's training, which does not depend on what was tried before."""
        kind = re.sub(r"\W+", "-", attempt.partition("(")[0])
        digest = hashlib.sha256(attempt.encode(errors="backslashreplace")).hexdigest()[:8]
        name = self.recall(f"folder/{attempt}", lambda: f"{kind}-{digest}")
        # A plan may come from someone else's folder, and must not lead out of ours.
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise _damaged(self.folder)
        return self.folder / CANDIDATES_FOLDER / name


@dataclass(frozen=True)
class StoredPlan:
    """A plan as it was read, with the keys of the present version."""

    version: int
    seconds: float
    decisions: dict[str, Any]
    digest: str
    """Of the decisions as they were written. It is part of the identity of a run that replays them."""

    @classmethod
    def read(cls, folder: Path) -> "StoredPlan":
        """Read the plan in ``folder``, and migrate one of release 0.1.0."""
        content = read_json(folder / PLAN_FILE)
        try:
            version = content.get("version", 1)
            if version > PLAN_VERSION:
                raise FewsightError(
                    f"{folder / PLAN_FILE} has version {version}, and this fewsight follows plans up to "
                    f"version {PLAN_VERSION}. Upgrade fewsight."
                )
            written = dict(content["entries" if version == 1 else "decisions"])
            decisions = _migrated(written, folder) if version == 1 else written
            digest = hashlib.sha256(json.dumps(written).encode()).hexdigest()[:16]
            return cls(version, float(content["seconds"]), decisions, digest)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise _damaged(folder) from None

    @classmethod
    def to_replay(cls, folder: str | Path, request: dict[str, Any]) -> "StoredPlan":
        """Read the plan of an earlier run. Its data may differ, but nothing else of its ``request``."""
        stored = RunFolder.open(folder)
        if stored.kind != "run" or not (stored.path / PLAN_FILE).exists():
            raise FewsightError(
                f"{stored.path} holds no plan to replay. Name an output folder of fewsight run."
            )
        earlier = {key: value for key, value in stored.request.items() if key not in _FREE_IN_A_REPLAY}
        changes = describe_changes(earlier, json.loads(json.dumps(request)))
        if changes:
            raise FewsightError(
                f"The plan in {stored.path} was made for another command ({'; '.join(changes)}). Repeat "
                "that command, or leave out --replay."
            )
        return cls.read(stored.path)


def folder_with_split_0_1(out: str | Path, replay: str | Path | None) -> str | Path | None:
    """Return the folder that binds a run to the split of release 0.1.0: its own, or the one it replays."""
    if format_of(out) == 1:
        return out
    if replay is None or format_of(replay) == 1:
        return replay
    path = Path(replay).expanduser()
    is_run = (path / PLAN_FILE).is_file() and RunFolder.open(path).kind == "run"
    return replay if is_run and _SPLIT_0_1 in StoredPlan.read(path).decisions else None


def _damaged(folder: Path) -> FewsightError:
    return FewsightError(f"{folder / PLAN_FILE} is damaged. Restore it, or give --out a new folder.")


# Release 0.1.0 keyed its plan by the names that it printed, and numbered its trainings in order.

_RENAMED_SINCE_0_1 = {
    "flops": "speed",
    "unavailable": "unavailable",
    "left before screening": "left/screening",
    "left before training": "left/training",
    "left after choosing": "left/scoring",
    "left at the end": "left/end",
}
_FROZEN_IN_0_1 = re.compile(r"(?P<model>.+) at (?P<size>\d+) px")
_TRAINED_IN_0_1 = re.compile(
    r"(?:(?P<alone>supervised|self-supervised) network|(?P<how>fine-tuned|adapted|student of) (?P<model>.+?))"
    r"(?P<trial> \(trial\))?"
)


def _migrated(entries: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the entries of a plan of release 0.1.0 under today's keys."""
    attempts, folders = _attempts_in_0_1(entries, folder)
    decisions = {f"folder/{attempt}": name for attempt, name in folders.items()}
    renamed = dict(_RENAMED_SINCE_0_1)
    for name, attempt in attempts.items():
        renamed[f"left before {name}"] = f"left/{attempt}"
        renamed[f"failure of {name}"] = f"failure/{attempt}"
        renamed[f"recipe of {name}"] = f"recipe/{attempt}"
        # It was timed once for each set of labels that scored it.
        timings = [key for key in entries if key.startswith(f"seconds of {name} on ")]
        renamed |= zip(timings, (f"seconds/{attempt}", f"seconds/{attempt}/validated"), strict=False)
    return decisions | {renamed[key]: value for key, value in entries.items() if key in renamed}


def _attempts_in_0_1(entries: dict[str, Any], folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the key of the attempt behind each printed name, and the folder of each attempt that trained."""
    attempts: dict[str, str] = {}
    folders: dict[str, str] = {}
    trainings = 0
    for key in entries:
        # Every attempt began by recording one of these.
        name = re.sub(r"^(failure of|left before) ", "", key)
        if name == key:
            continue
        if frozen := _FROZEN_IN_0_1.fullmatch(name):
            attempts[name] = candidate_key("frozen", [(frozen["model"], int(frozen["size"]))])
        elif trained := _TRAINED_IN_0_1.fullmatch(name):
            trainings += 1
            kind = trained["alone"] or trained["how"].replace("student of", "distilled")
            subfolder = f"{trainings}-{kind}"
            recipe = entries.get(f"recipe of {name}") or _begun_recipe(folder / CANDIDATES_FOLDER / subfolder)
            if recipe is None:
                continue
            size = recipe["distil"]["teacher_size"] if kind == "distilled" else recipe["backbone"]["size"]
            models = [(trained["model"], size)] if trained["model"] else []
            attempts[name] = candidate_key(kind, models) + ("/trial" if trained["trial"] else "")
            folders[attempts[name]] = subfolder
    return attempts, folders


def _begun_recipe(training_folder: Path) -> dict[str, Any] | None:
    """Return the recipe of a training that did not end, or ``None`` if it never took a step."""
    file = training_folder / PLAN_FILE
    return read_json(file)["recipe"] if file.exists() else None
