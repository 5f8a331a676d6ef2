"""The files under a folder, without hidden files, system litter and fewsight's own output."""

import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.results import Skipped
from fewsight.core.run_folder import MANIFEST
from fewsight.data import limits
from fewsight.data.decoding.files import is_system_fault
from fewsight.data.io.file_names import as_unicode, with_retries
from fewsight.data.saved_labels.files import is_saved_labels

Walked: TypeAlias = tuple[list[str], list[Skipped]]

_LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or was left by a system or a program."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def walk(root: Path) -> Walked:
    """Give the sorted relative paths, with forward slashes, and the folders that could not be entered."""
    files: list[str] = []
    skipped: list[Skipped] = []
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (Path(os.path.realpath(root)),))]
    cache = Path(os.path.realpath(cache_root()))
    while pending:
        prefix, above = pending.pop()
        if prefix and above[-1] == cache:
            continue
        if prefix.count("/") > limits.FOLDER_DEPTH:
            raise FewsightError(
                f"The folders in {root / prefix.partition('/')[0]} are nested more than "
                f"{limits.FOLDER_DEPTH} deep. Move the images nearer to the top, or name a deeper folder."
            )
        try:
            content = _content(root / prefix, must_exist=True)
        except OSError as error:
            if not prefix:
                raise FewsightError(f"Cannot open {root}: {error.strerror}. Check its permissions.") from None
            reason = f"a folder that cannot be opened ({error.strerror})"
            skipped.append(Skipped(path=as_unicode(prefix), reason=reason))
            continue
        if prefix and content.is_output:
            continue
        files += [prefix + name for name in content.files]
        for name in content.folders:
            real = Path(os.path.realpath(above[-1] / name))
            is_link = real != above[-1] / name
            if is_link and any(seen.is_relative_to(real) for seen in above):
                skipped.append(Skipped(path=as_unicode(prefix + name), reason="a link to a folder above it"))
            else:
                pending.append((f"{prefix}{name}/", (*above, real)))
    files.sort(key=as_unicode)
    return files, skipped


def children(folder: Path) -> tuple[list[str], list[str]]:
    """Give the names of the folders and of the files directly in ``folder``; none if it cannot be opened."""
    try:
        content = _content(folder, must_exist=False)
    except OSError:
        return [], []
    folders = [name for name in content.folders if not os.path.lexists(folder / name / MANIFEST)]
    return sorted(folders), sorted(content.files)


class _Content(NamedTuple):
    folders: list[str]
    files: list[str]
    is_output: bool
    """Whether fewsight made the folder."""


def _content(folder: Path, must_exist: bool) -> _Content:
    def read() -> _Content:
        folders: list[str] = []
        files: list[str] = []
        is_output = False
        with os.scandir(folder) as entries:
            for entry in entries:
                is_output |= entry.name == MANIFEST
                if not is_litter(entry.name) and not is_saved_labels(entry.name):
                    (folders if _is_folder(entry) else files).append(entry.name)
        return _Content(folders, files, is_output)

    return with_retries(read, folder, must_exist=must_exist)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if is_system_fault(error):
            raise
        return False  # A link that leads nowhere we may go; opening it later gives the reason.
