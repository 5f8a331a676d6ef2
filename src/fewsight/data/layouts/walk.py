"""The files under a folder, without hidden files, system litter and fewsight's own output."""

import os
from contextlib import suppress
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.results import Skipped
from fewsight.core.run_folder import MANIFEST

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
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def walk(root: Path) -> tuple[list[str], list[Skipped]]:
    """Sorted relative paths with forward slashes, and the folders that could not be entered."""
    files: list[str] = []
    skipped: list[Skipped] = []
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    cache = os.path.realpath(cache_root())
    while pending:
        prefix, above = pending.pop()
        if prefix and (above[-1] == cache or os.path.lexists(root / prefix / MANIFEST)):
            continue
        try:
            with os.scandir(root / prefix) as entries:
                for entry in entries:
                    if is_litter(entry.name):
                        continue
                    if not _is_folder(entry):
                        files.append(prefix + entry.name)
                    elif any(Path(seen).is_relative_to(real := os.path.realpath(entry)) for seen in above):
                        skipped.append(
                            Skipped(path=prefix + entry.name, reason="a link to a folder above it")
                        )
                    else:
                        pending.append((f"{prefix}{entry.name}/", (*above, real)))
        except OSError as error:
            if not prefix:
                raise FewsightError(f"Cannot open {root}: {error.strerror}. Check its permissions.") from None
            skipped.append(Skipped(path=prefix, reason=f"a folder that cannot be opened ({error.strerror})"))
    files.sort()
    return files, skipped


def children(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files directly in ``folder``; none if it cannot be opened."""
    folders: list[str] = []
    files: list[str] = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not is_litter(entry.name):
                (folders if _is_folder(entry) else files).append(entry.name)
    return sorted(name for name in folders if not os.path.lexists(folder / name / MANIFEST)), sorted(files)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of links; opening it later gives the reason.
        return False
