"""An output folder: it belongs to one request, and to one process at a time."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fewsight.core.config import describe_changes
from fewsight.core.errors import FewsightError
from fewsight.core.files import (
    PARTIAL_SUFFIX,
    check_writable,
    disk_faults_explained,
    leftovers_of,
    read_json,
    unwritable,
    write_json,
)

FORMAT_VERSION = 1
MANIFEST = "fewsight.json"
_LOCK = ".lock"
_HARMLESS = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini"}
_RECORDED_PACKAGES = ("fewsight", "torch", "timm", "transformers", "numpy", "scikit-learn", "pillow")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    kind: str
    """The command that made it."""
    request: dict[str, Any]
    """Everything asked for that can change the result, data fingerprints included."""

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """An existing output folder, for reading."""
        path = Path(path).expanduser()
        if not (path / MANIFEST).is_file():
            cause = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
            raise FewsightError(f"{path} {cause}. Name a folder that fewsight wrote with --out.")
        manifest = read_json(path / MANIFEST)
        try:
            if manifest["format"] > FORMAT_VERSION:
                raise FewsightError(
                    f"{path} has format {manifest['format']}, and this fewsight reads up to "
                    f"{FORMAT_VERSION}. Upgrade fewsight."
                )
            return cls(path, manifest["kind"], manifest["request"])
        except (KeyError, TypeError):
            raise FewsightError(f"{path / MANIFEST} is damaged. Restore it or run again.") from None


def check_available(out: str | Path, kind: str) -> None:
    """Refuse, before any slow work, a folder that holds something other than a run of this kind."""
    path = Path(out).expanduser()
    with disk_faults_explained(path):
        _check_contents(path, kind)


def _check_contents(path: Path, kind: str) -> None:
    if path.exists() and not path.is_dir():
        raise FewsightError(f"{path} is a file. Give --out a new or empty folder.")
    if (path / MANIFEST).exists():
        if (held := RunFolder.open(path).kind) != kind:
            raise FewsightError(f"{path} holds the output of `fewsight {held}`. Give --out another folder.")
    elif path.is_dir():
        names = (entry.name for entry in path.iterdir())
        if others := sorted(n for n in names if n not in _HARMLESS and not n.endswith(PARTIAL_SUFFIX)):
            raise FewsightError(
                f"{path} already holds other work ({others[0]}). Give --out a new or empty folder."
            )


def check_claimable(out: str | Path, kind: str) -> None:
    """For a command that can only claim its folder after slow work: refuse now what would be refused then."""
    path = Path(out).expanduser()
    check_available(path, kind)
    check_writable(path)
    if (path / _LOCK).exists():
        with _locked(path / _LOCK, path):
            pass


@contextmanager
def claim(out: str | Path, kind: str, request: Mapping[str, Any]) -> Iterator[RunFolder]:
    """Hold ``out`` for this request. The same request may come back to carry on; another is refused."""
    check_available(out, kind)
    folder = RunFolder(Path(out).expanduser(), kind, json.loads(json.dumps(request)))
    with _locked(folder.path / _LOCK, folder.path):
        _adopt(folder)
        yield folder


@contextmanager
def claim_files(*paths: Path | None) -> Iterator[None]:
    """As :func:`claim`, for a command whose output is files. A later command may replace them."""
    with ExitStack() as held:
        for path in filter(None, paths):
            held.enter_context(_locked(lock := path.with_name(f".{path.name}{_LOCK}"), path))
            held.callback(_tidy, lock)
            for leftover in leftovers_of(path):
                leftover.unlink()
        yield


def _tidy(lock: Path) -> None:
    # Windows keeps a file that is open, and the lock then deletes it on release.
    with suppress(OSError):
        lock.unlink()


@contextmanager
def _locked(file: Path, place: Path) -> Iterator[None]:
    lock = FileLock(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise FewsightError(
            f"Another fewsight is writing to {place}. Wait for it, or give --out another name."
        ) from None
    except OSError as error:
        raise unwritable(place, error) from error
    try:
        with disk_faults_explained(place):
            yield
    finally:
        lock.release()


def _adopt(folder: RunFolder) -> None:
    if not (folder.path / MANIFEST).exists():
        manifest = {"format": FORMAT_VERSION, "kind": folder.kind, "request": folder.request}
        write_json(folder.path / MANIFEST, manifest | {"versions": _versions()})
    elif changes := describe_changes(RunFolder.open(folder.path).request, folder.request):
        raise FewsightError(
            f"{folder.path} holds a different run:\n  "
            + "\n  ".join(changes)
            + "\nRepeat the first command to carry on with it, or give --out another folder."
        )
    for parent, folders, names in os.walk(folder.path):
        # A folder with its own lock may be in use, as a study's cell is by a job that outlived its command.
        folders[:] = [name for name in folders if not Path(parent, name, _LOCK).exists()]
        for name in names:
            if name.startswith(".") and name.endswith(PARTIAL_SUFFIX):
                Path(parent, name).unlink()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
