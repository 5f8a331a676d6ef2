"""The recorded plan: everything that a run took from the clock, the machine or the network.

All else follows from the data and the seed. So a stopped run carries on as it began, and another can
replay it.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fewsight.core.config import describe_changes
from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.outputs import write_json
from fewsight.core.run_folder import RunFolder, format_of

T = TypeVar("T")
JOURNAL = "plan.json"
OLD_SPLIT = "split as by 0.1.0"
_FREE_IN_A_REPLAY = ("data", "labelled", "test", "replay")


def recorded_entries(folder: str | Path, request: dict[str, Any]) -> dict[str, Any]:
    """The plan of an earlier run. Its data may differ, but nothing else of its ``request``."""
    stored = RunFolder.open(folder)
    if stored.kind != "run" or not (stored.path / JOURNAL).exists():
        raise FewsightError(f"{stored.path} holds no plan to replay. Name an output folder of fewsight run.")
    earlier = {key: value for key, value in stored.request.items() if key not in _FREE_IN_A_REPLAY}
    if changes := describe_changes(earlier, json.loads(json.dumps(request))):
        raise FewsightError(
            f"The plan in {stored.path} was made for another command ({'; '.join(changes)}). Repeat that "
            "command, or leave out --replay."
        )
    return _read(stored.path / JOURNAL)[0]


def has_old_split(folder: str | Path) -> bool:
    """Return whether this run has the split of release 0.1.0, as its own or from a run that it replays."""
    path = Path(folder).expanduser() / JOURNAL
    return format_of(folder) == 1 or (path.is_file() and OLD_SPLIT in _read(path)[0])


def _read(path: Path) -> tuple[dict[str, Any], float]:
    content = read_json(path)
    try:
        return dict(content["entries"]), float(content["seconds"])
    except (KeyError, TypeError, ValueError):
        raise FewsightError(f"{path} is damaged. Restore it, or give --out a new folder.") from None


class Journal:
    def __init__(self, folder: Path, clock: Callable[[], float], replayed: dict[str, Any]) -> None:
        self._path, self._clock = folder / JOURNAL, clock
        self.entries, self._earlier = _read(self._path) if self._path.exists() else (dict(replayed), 0.0)

    def spent(self) -> float:
        """Seconds so far, counting earlier attempts up to their last entry."""
        return self._earlier + self._clock()

    def recall(self, key: str, make: Callable[[], T]) -> T:
        """What was recorded under ``key``, or else ``make()``, which must survive JSON."""
        if key not in self.entries:
            self.entries[key] = make()
        write_json(self._path, {"seconds": self.spent(), "entries": self.entries})
        return self.entries[key]

    def catch_up(self, seconds: float) -> None:
        """Count time that an earlier attempt spent after its last entry."""
        self._earlier += seconds
