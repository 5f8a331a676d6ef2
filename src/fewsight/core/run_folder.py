"""An output folder: it belongs to one request, and to one process at a time."""

import json
import os
import platform
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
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
)
from fewsight.core.messages import notify, say
from fewsight.core.outputs import (
    FOLDER_LEDGER,
    Destination,
    Ledger,
    check_replaceable,
    check_stays_inside,
    file_hash,
    is_stream,
    write_json,
    writing_to,
)

FORMAT_VERSION = 2
MANIFEST = "fewsight.json"
_LOCK = ".lock"

# The files of a stored model. docs/formats.md says what each holds.
ENCODER_WEIGHTS_FILE = "encoder.safetensors"
ENCODER_FILE = "encoder.json"
CHOSEN_ENCODER_FILE = "chosen_encoder.json"
IMAGE_TABLE_FILE = "seen.safetensors"
TRAINED_LAYER_FILE = "head.safetensors"
CLASSIFIER_FILE = "classifier.json"
CLASSIFIER_ARRAYS_FILE = "classifier.safetensors"
GROUND_FILE = "ground.json"
GRAPH_FILE = "graph.onnx"
GRAPH_DESCRIPTION_FILE = "graph.json"
FUSION_FILE = "fusion.json"
PATCHES_FILE = "patches.json"
FUSION_FOLDER = "fused"
"""It holds the further parts of a fused model, each as in a folder of its own."""
SINGLE_FOLDER = f"{FUSION_FOLDER}/single"
"""Beside a fused model: a classifier for the features of the folder's own encoder."""
# A model is whole without these, which only make it start sooner.
_OPTIONAL_FILES = (GRAPH_FILE, GRAPH_DESCRIPTION_FILE)
_MODEL_FILES = (
    ENCODER_WEIGHTS_FILE,
    ENCODER_FILE,
    IMAGE_TABLE_FILE,
    TRAINED_LAYER_FILE,
    CLASSIFIER_FILE,
    CLASSIFIER_ARRAYS_FILE,
    CHOSEN_ENCODER_FILE,
    GROUND_FILE,
    FUSION_FILE,
    PATCHES_FILE,
)

RESULT = "result.json"
COMPARISON = "results.json"
"""The result of ``compare``."""
_HARMLESS = {_LOCK, FOLDER_LEDGER, ".DS_Store", "Thumbs.db", "desktop.ini"}
_DATA_KEYS = ("data", "labelled", "test", "edited")
"""The keys of a request that hold the fingerprint of a data set."""
_RECORDED_PACKAGES = ("fewsight", "torch", "timm", "transformers", "numpy", "scikit-learn", "pillow")


@dataclass(frozen=True)
class RunFolder:
    """An output folder, as its manifest describes it."""

    path: Path
    kind: str
    """The command that made it."""
    request: dict[str, Any]
    """Everything asked for that can change the result, data fingerprints included."""
    format: int = FORMAT_VERSION
    """That of the release which made the folder. It stays so when a later release resumes it."""

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Open an existing output folder for reading."""
        path = Path(path).expanduser()
        if not (path / MANIFEST).is_file():
            cause = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
            raise FewsightError(f"{path} {cause}. Name a folder that fewsight wrote with --out.")
        check_stays_inside(path / MANIFEST, path)
        manifest = read_json(path / MANIFEST)
        try:
            if manifest["format"] > FORMAT_VERSION:
                raise FewsightError(
                    f"{path} has format {manifest['format']}, and this fewsight reads up to "
                    f"{FORMAT_VERSION}. Upgrade fewsight."
                )
            return cls(path, manifest["kind"], manifest["request"], manifest["format"])
        except (KeyError, TypeError):
            raise FewsightError(f"{path / MANIFEST} is damaged. Restore it or run again.") from None

    def check_model_files(self) -> None:
        """Refuse a model whose files, or whose scores, are not those that were written here together."""
        lost = self._check_and_list_lost_files()
        if self.format > 1 and not (self.path / FOLDER_LEDGER).exists():
            notify(
                f"{self.path} has lost its {FOLDER_LEDGER}, so it cannot be checked that its files belong "
                "together. Copy that file too.",
                kind="a model's files could not be checked",
            )
        if lost:
            raise FewsightError(
                f"{lost[0]} is missing. Restore it, or repeat the command that made the folder, which "
                "makes it again."
            )

    def is_finished(self) -> bool:
        """Tell whether a training has ended and its model is whole. If not, it can be resumed to its end."""
        if not (self.path / RESULT).exists():
            return False
        lost = self._check_and_list_lost_files()
        if lost:
            say(f"{lost[0]} is missing, so the model is made and scored again.")
            # Until then, the old scores must not stand beside new weights.
            (self.path / RESULT).unlink()
        return not lost

    def _check_and_list_lost_files(self) -> list[Path]:
        """Refuse any file of the model that has changed, and give those that are missing."""
        ledger = Ledger.inside(self.path)
        check_stays_inside(ledger.file, self.path)
        of_parts = [name for name in ledger.names() if name.startswith(f"{FUSION_FOLDER}/")]
        for name in (*_MODEL_FILES, *_OPTIONAL_FILES, RESULT, *of_parts):
            self._check_unchanged(self.path / name, ledger)
        expected = [name for name in _MODEL_FILES if ledger.versions(self.path / name)]
        expected += [name for name in of_parts if Path(name).name in _MODEL_FILES]
        # A folder of format 1 has no ledger to say what it held.
        if (self.path / RESULT).exists():
            expected.append(IMAGE_TABLE_FILE)
            # An encoder that is no single network is described by encoder.json instead.
            if ENCODER_FILE not in expected and not (self.path / ENCODER_FILE).exists():
                expected.insert(0, ENCODER_WEIGHTS_FILE)
            if any(self.path.glob("classifier.*")):
                expected += [CLASSIFIER_FILE, CLASSIFIER_ARRAYS_FILE]
        return [self.path / name for name in expected if not (self.path / name).exists()]

    def _check_unchanged(self, file: Path, ledger: Ledger) -> None:
        check_stays_inside(file, self.path)
        versions = ledger.versions(file)
        must_be_listed = self.format > 1 and ledger.file.exists()
        if file.exists() and (versions or must_be_listed) and file_hash(file) not in versions:
            raise FewsightError(
                f"{file} is not the file that fewsight wrote there: it is damaged, edited or from another "
                "run. Restore it, or delete it and repeat the command that made the folder."
            )


def format_of(folder: str | Path) -> int:
    """Give the format of an output folder, or the present format where there is no such folder yet."""
    is_made = (Path(folder).expanduser() / MANIFEST).is_file()
    return RunFolder.open(folder).format if is_made else FORMAT_VERSION


def check_available(out: str | Path, kind: str) -> None:
    """Refuse, before any slow work, a folder that holds something other than a run of this kind."""
    path = Path(out).expanduser()
    with disk_faults_explained(path):
        _check_contents(path, kind)


def _check_contents(path: Path, kind: str) -> None:
    if path.exists() and not path.is_dir():
        raise FewsightError(f"{path} is a file. Give --out a new or empty folder.")
    if (path / MANIFEST).exists():
        held = RunFolder.open(path).kind
        if held != kind:
            raise FewsightError(f"{path} holds the output of `fewsight {held}`. Give --out another folder.")
    elif path.is_dir():
        names = (entry.name for entry in path.iterdir())
        others = sorted(name for name in names if name not in _HARMLESS and not name.endswith(PARTIAL_SUFFIX))
        if others:
            raise FewsightError(
                f"{path} already holds other work ({others[0]}). Give --out a new or empty folder."
            )


def check_claimable(out: str | Path, kind: str) -> None:
    """Refuse now what :func:`claim` would refuse, for a command that can claim only after slow work."""
    path = Path(out).expanduser()
    check_available(path, kind)
    check_writable(path)
    if (path / _LOCK).exists():
        with _locked(path / _LOCK, path):
            pass


@contextmanager
def claim(
    out: str | Path,
    kind: str,
    request: Mapping[str, Any],
    describe_data: Callable[[Path], str | None] = lambda _: None,
    advice: str | None = None,
) -> Iterator[RunFolder]:
    """Hold ``out`` for this request. The same request may come back to resume; another is refused.

    Args:
        describe_data: Says how the data differ from those that the folder was made from, if it can.
        advice: What to do where a finished run was made from other data.
    """
    check_available(out, kind)
    path = Path(out).expanduser()
    folder = RunFolder(path, kind, json.loads(json.dumps(request)), format_of(path))
    with writing_in(folder), _locked(path / _LOCK, path):
        if (path / MANIFEST).exists():
            _check_same_request(folder, describe_data, advice)
        _adopt(folder)
        yield folder


@contextmanager
def writing_in(folder: RunFolder, entries: Sequence[str] | None = None) -> Iterator[None]:
    """Let a command replace its own files in ``folder``, once no link is found to lead out of it.

    In a folder of the user's own, ``entries`` names all that the command reads, and only those are checked.
    """
    paths = _links_in(folder.path) if entries is None else [folder.path / name for name in entries]
    for path in paths:
        check_stays_inside(path, folder.path)
    check_stays_inside(folder.path / FOLDER_LEDGER, folder.path)
    root = folder.path.absolute()
    # An export is handed on whole, so no copy of its earlier model card may be left in it.
    predates_ledgers = folder.format == 1 and folder.kind != "export"
    with writing_to(Destination(root, folder.kind, Ledger.inside(root), predates_ledgers)):
        yield


def _links_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        for name in (*folders, *names):
            # Building a Path for each of a million tiles would take most of the time.
            if os.path.islink(os.path.join(parent, name)):  # noqa: PTH114, PTH118
                yield Path(parent, name)


@contextmanager
def claim_files(command: str, *paths: Path | None) -> Iterator[None]:
    """Hold the loose files that ``command`` is to write, and refuse now any that it may not replace."""
    with ExitStack() as held:
        for path in filter(None, paths):
            with disk_faults_explained(path):
                if is_stream(path):
                    continue
                file = path.resolve()
                destination = Destination(path.absolute(), command, Ledger.beside(file))
                check_stays_inside(destination.ledger.file, file.parent)
                check_replaceable(file, destination)
                if file.exists() and not file.stat().st_mode & stat.S_IWUSR:
                    raise unwritable(path, PermissionError("it is write-protected"))
            lock = file.with_name(f".{file.name}{_LOCK}")
            held.enter_context(_locked(lock, path))
            held.callback(_tidy, lock)
            held.enter_context(writing_to(destination))
            for leftover in leftovers_of(file):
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
    """Write the manifest of a new folder, and clear away unfinished writes."""
    if not (folder.path / MANIFEST).exists():
        manifest = {"format": FORMAT_VERSION, "kind": folder.kind, "request": folder.request}
        write_json(folder.path / MANIFEST, manifest | {"versions": _versions()})
    for parent, folders, names in os.walk(folder.path):
        # A folder with its own lock may be in use, as a study's cell is by a job that outlived its command.
        folders[:] = [name for name in folders if not Path(parent, name, _LOCK).exists()]
        for name in names:
            if name.startswith(".") and name.endswith(PARTIAL_SUFFIX):
                Path(parent, name).unlink()


def _check_same_request(
    folder: RunFolder, describe_data: Callable[[Path], str | None], advice: str | None
) -> None:
    changes = describe_changes(RunFolder.open(folder.path).request, folder.request)
    if not changes:
        return
    others = [change for change in changes if change.partition(":")[0] not in _DATA_KEYS]
    has_other_data = len(others) < len(changes)
    if has_other_data:
        how = describe_data(folder.path) or "their images, labels, groups or splits"
        others.append(f"the data have changed: {how}")
    lines = [f"{folder.path} holds a different run:", *(f"  {change}" for change in others)]
    if has_other_data and advice and (folder.path / RESULT).exists():
        lines.append(advice)
    elif has_other_data:
        lines.append("Give --out another folder, or the first data to resume it.")
    else:
        lines.append("Repeat the first command to resume it, or give --out another folder.")
    if folder.format == 1 and has_other_data:
        lines.append(
            "If the data have not changed, a table or a zip that is not UTF-8 may now be read in another "
            "encoding than by fewsight 0.1.0. Name the earlier one with --encoding."
        )
    raise FewsightError("\n".join(lines))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
