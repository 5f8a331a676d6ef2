"""Finding the file that a table's cell means."""

import posixpath
import re
import sys
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property

from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.video import file_of
from fewsight.data.samples.naming import WILDCARD

_MOST_WILDCARDS = 6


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
    return list(dict.fromkeys([folded, file_of(folded), stem, re.sub(r"(^|/)0+(?=\d+$)", r"\1", stem)]))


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
            ending = self._by_tail.get(tail) or self._files_of_sample(tail)
            found = [file for file in ending if file.count("/") + file.count("\\") == tail.count("/")]
            if not found and search and (tail == tails[0] or is_absolute(written)):
                found = ending
            if found:
                return _narrowed(found, written, hints)
        return []

    @cached_property
    def _sorted_tails(self) -> list[str]:
        return sorted(self._by_tail)

    def _files_of_sample(self, tail: str) -> list[str]:
        """Return the files that a sample's name, such as ``A01_w*.tif``, stands for."""
        start, *others = tail.split(WILDCARD)
        if not 0 < len(others) <= _MOST_WILDCARDS:
            return []
        tails = self._sorted_tails
        candidates = tails[bisect_left(tails, start) : bisect_left(tails, start + chr(sys.maxunicode))]
        # A wildcard stands for one word if it can, so that 1_*.tif does not take in 1_b_DAPI.tif.
        for anything in ("[^/_]*", "[^/]*"):
            pattern = re.compile(anything.join(map(re.escape, (start, *others))))
            if found := [
                file for each in candidates if pattern.fullmatch(each) for file in self._by_tail[each]
            ]:
                return list(dict.fromkeys(found))
        return []


def are_one_thing(written: str, files: Sequence[str]) -> bool:
    """Tell whether what a cell could mean is one file, one video's frames or one sample's planes."""
    if len(files) > 1 and WILDCARD in written:
        depth = with_slashes(written).count("/") + 1
        return len({tuple(file.split("/")[:-depth]) for file in files}) == 1
    return len(files) < 2 or len(set(map(file_of, files))) == 1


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
