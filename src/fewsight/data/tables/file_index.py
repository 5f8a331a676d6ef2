"""Finding the file that a table's cell means."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable

from fewsight.data.decoding.files import has_image_suffix


def with_slashes(written: str) -> str:
    """Normalise a path as a table has it, with forward slashes."""
    return posixpath.normpath(written.replace("\\", "/"))


def is_absolute(path: str) -> bool:
    """Tell whether a path with forward slashes is absolute on any system."""
    return bool(re.match(r"/|~/|[A-Za-z]:/", path))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _tails(path: str) -> list[str]:
    """Return ``a/b/c``, ``b/c`` and ``c`` for ``a/b/c``."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _spellings(path: str) -> list[str]:
    """Spell a path with its extension, without it, and without the zeros that a spreadsheet drops."""
    folded = _folded(path.replace("\\", "/"))  # As in a table's cell, so that both are parted alike.
    stem = folded.rpartition(".")[0] if has_image_suffix(folded) else folded
    return list(dict.fromkeys([folded, stem, re.sub(r"(^|/)0+(?=\d+$)", r"\1", stem)]))


class FileIndex:
    """Files by the ends of their paths, whatever the letter case, with or without the extension."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_tail: dict[str, list[str]] = {}
        for file in files:
            for spelling in _spellings(file):
                for tail in _tails(spelling):
                    self._by_tail.setdefault(tail, []).append(file)

    def find(self, written: str, hints: Iterable[str | None], search: bool) -> list[str]:
        """Return the files that ``written`` could mean. ``hints`` are folder names that may settle a tie.

        Without ``search``, a relative path must be a file's whole path. With it, either may have more folders
        in front than the other. Two folders that differ never match, except at the front of an absolute path.
        """
        tails = _tails(_folded(re.sub(r"^(\d+)\.0$", r"\1", written)))  # pandas saves the id 12 as 12.0.
        if not search and not is_absolute(written):
            tails = tails[:1]
        for tail in tails:
            ending = self._by_tail.get(tail, [])
            found = [file for file in ending if file.count("/") + file.count("\\") == tail.count("/")]
            if not found and search and (tail == tails[0] or is_absolute(written)):
                found = ending
            if found:
                return _narrowed(found, written, hints)
        return []


def _narrowed(files: list[str], written: str, hints: Iterable[str | None]) -> list[str]:
    """Prefer the files that lie in a hinted folder, and then those whose name has the written case."""
    for hint in filter(None, hints):
        if len(files) > 1:
            files = [file for file in files if _folded(hint) in _folded(file).split("/")[:-1]] or files
    if len(files) > 1:
        name = written.rpartition("/")[2]
        files = [file for file in files if _is_named(file, name)] or files
    return files


def _is_named(file: str, name: str) -> bool:
    own_name = file.rpartition("/")[2]
    return name in (own_name, own_name.rpartition(".")[0])
