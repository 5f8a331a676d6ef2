"""One pass that decodes every image of a source, and what is kept from it for later commands."""

import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import PIL

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import PARTIAL_SUFFIX
from fewsight.data.cache import locked, make_root, version_folder, writing_cache, writing_entry
from fewsight.data.decoding.files import NOT_AN_IMAGE, quiet_decoders, readable_formats
from fewsight.data.decoding.picture import Depth, Unreadable
from fewsight.data.listing import Source
from fewsight.data.parallel import map_rows

_DECODER_VERSION = 4
"""Raise it when the same file would give other pixels, reasons or notes."""
_LARGEST_KEPT_IMAGE = 2**18
_MOST_KEPT_BYTES = 2**32

_FACTS = np.dtype(
    [
        ("height", "i4"),
        ("width", "i4"),
        ("bands", "i4"),  # 0 for an unreadable image
        ("depth", "u1"),
        ("orientation", "u1"),
        ("digest", "u8"),
        ("offset", "i8"),  # of its pixels among those kept, or -1
        ("remark", "i4"),
    ]
)


@dataclass(frozen=True, eq=False)
class Survey:
    source: Source
    folder: Path | None
    """Its place in the cache. Images handed over in memory have none."""
    facts: np.ndarray
    remarks: list[list[str]]
    """By the ``remark`` of an image: why it is unreadable, or else what was assumed in reading it."""
    kept: np.ndarray
    """The mapped pixels of small images, which are quicker to read back than to decode again."""

    def pixels(self, row: int) -> np.ndarray:
        """[H, W, bands] as decoded; may be read-only."""
        height, width, bands, depth, orientation, digest, offset, _ = self.facts[row].item()
        if offset >= 0:
            dtype = np.uint8 if depth == Depth.EIGHT else np.float32
            return np.frombuffer(self.kept, dtype, height * width * bands, offset).reshape(height, width, -1)
        with suppress(Unreadable):
            picture = self.source.decode(row)
            if (picture.orientation, picture.digest()) == (orientation, digest):
                return picture.pixels
        raise FewsightError("An image changed or went away while fewsight was running. Repeat the command.")


def survey(source: Source) -> Survey:
    identity = source.identity()
    if identity is None:
        with scratch_file() as kept:
            facts, remarks = _decode_all(source, kept, in_memory=True)
            return Survey(source, None, facts, remarks, _mapped(kept))

    location, content = identity
    version = repr((content, _DECODER_VERSION, PIL.__version__, readable_formats()))
    folder = version_folder("images", location, version)
    with locked(folder):
        found = _load(source, folder)
        if found is None or _has_recovered(found):
            found = _build(source, folder)
            if _failed_rows(found) and (_has_recovered(found) or source.identity() != identity):
                raise MachineFault(
                    "Some images changed or were away while they were read, as on a network drive that lost "
                    "its connection. Repeat the command."
                )
    return found


def _failed_rows(found: Survey) -> list[int]:
    unread = np.flatnonzero(found.facts["bands"] == 0).tolist()
    return [row for row in unread if found.remarks[found.facts["remark"][row]] != [NOT_AN_IMAGE]]


def _has_recovered(found: Survey) -> bool:
    """Whether a file that failed can be read now. Any failure may have been the system's."""
    with quiet_decoders():
        for row in _failed_rows(found):
            with suppress(Unreadable):
                found.source.decode(row)
                return True
    return False


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A nameless file that lives as long as any map of it. Not in /tmp, which is often held in memory."""
    with writing_cache(), tempfile.TemporaryFile(dir=make_root()) as file:
        yield file


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, mode="r")) if file.seek(0, 2) else np.zeros(0, np.uint8)


def _load(source: Source, folder: Path) -> Survey | None:
    try:
        with np.load(folder / "survey.npz") as saved, (folder / "decoded").open("rb") as file:
            kept = _mapped(file)
            if len(kept) == saved["kept_bytes"]:
                return Survey(source, folder, saved["facts"], json.loads(saved["remarks"].tobytes()), kept)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass  # Absent or damaged: either way it is made again.
    return None


def _build(source: Source, folder: Path) -> Survey:
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)
    with writing_entry(folder / "decoded") as file:
        facts, remarks = _decode_all(source, file, in_memory=False)
    with (folder / "decoded").open("rb") as written:
        kept = _mapped(written)
    with writing_entry(folder / "survey.npz") as file:
        text = np.frombuffer(json.dumps(remarks).encode(), np.uint8)
        np.savez(file, facts=facts, remarks=text, kept_bytes=len(kept))
    return Survey(source, folder, facts, remarks, kept)


def _decode_all(source: Source, kept: IO[bytes], in_memory: bool) -> tuple[np.ndarray, list[list[str]]]:
    """Images in memory are all kept, and fetched in order: a data set may augment at random."""

    def examine(row: int) -> tuple[tuple[int, ...], tuple[str, ...], bytes]:
        try:
            picture = source.decode(row)
        except Unreadable as reason:
            return (0, 0, 0, 0, 0, 0), (str(reason),), b""
        keep = in_memory or picture.pixels.nbytes <= _LARGEST_KEPT_IMAGE
        found = (*picture.pixels.shape, picture.depth, picture.orientation, picture.digest())
        return found, picture.notes, picture.pixels.tobytes() if keep else b""

    facts = np.zeros(len(source), _FACTS)
    remarks: dict[tuple[str, ...], int] = {(): 0}
    end = 0
    with quiet_decoders():
        results = map_rows("Reading", examine, range(len(source)), threaded=not in_memory)
        for row, (found, remark, content) in enumerate(results):
            keep = bool(content) and (in_memory or end < _MOST_KEPT_BYTES)
            facts[row] = (*found, end if keep else -1, remarks.setdefault(remark, len(remarks)))
            if keep:
                end += kept.write(content + bytes(-len(content) % 4))  # Floats that follow stay aligned.
    return facts, [list(remark) for remark in remarks]
