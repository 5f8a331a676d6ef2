"""One pass that decodes every image of a source, and what is kept from it for later commands."""

import json
import math
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import PIL

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import PARTIAL_SUFFIX
from fewsight.data.band_names import usable_names
from fewsight.data.decoding.files import NOT_AN_IMAGE, as_unreadable, quiet_decoders, readable_formats
from fewsight.data.decoding.picture import Picture, Unreadable
from fewsight.data.decoding.rendering import content_digest, rendered, rendering_digest
from fewsight.data.decoding.transparency import WHITE
from fewsight.data.io.cache import locked, make_root, version_folder, writing_cache, writing_entry
from fewsight.data.io.listing import Source
from fewsight.data.io.parallel import map_rows
from fewsight.data.traits import Trait, extremes_of, traits_of

DECODER_VERSION = 5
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
        ("stored_depth", "u1"),  # before any scale and offset made floats of it
        ("rendering", "u8"),  # a hash of what else than the digest decides its pixels
        ("traits", "u2"),
        ("least", "f4"),  # in the units of its file
        ("peak", "f4"),
        ("offset", "i8"),  # of its pixels among those kept, or -1
        ("remark", "i4"),
        ("naming", "i4"),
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
    namings: list[list[str]]
    """By the ``naming`` of an image: the names of its bands, or none."""
    kept: np.ndarray
    """The mapped pixels of small images, which are quicker to read back than to decode again."""

    def pixels(self, row: int, applies_metadata: bool = True, background: int = WHITE) -> np.ndarray:
        """[H, W, bands] in the file's own band order and units; may be read-only."""
        facts = self.facts[row]
        traits, offset = int(facts["traits"]), int(facts["offset"])
        differs = Trait.CORRECTED if not applies_metadata else Trait.TRANSPARENT * (background != WHITE)
        if offset >= 0 and not traits & differs:
            shape = (int(facts["height"]), int(facts["width"]), int(facts["bands"]))
            dtype = np.float32 if traits & Trait.FLOAT_PIXELS else np.uint8
            return np.frombuffer(self.kept, dtype, math.prod(shape), offset).reshape(shape)
        with suppress(Unreadable):
            picture = self.source.decode(row)
            # A data set in memory may augment at random.
            if self.folder is None or _is_unchanged(picture, facts):
                return rendered(picture, background).pixels if applies_metadata else picture.pixels
        raise FewsightError("An image changed or went away while fewsight was running. Repeat the command.")


def _is_unchanged(picture: Picture, facts: np.void) -> bool:
    return picture.orientation == facts["orientation"] and content_digest(picture) == int(facts["digest"])


def survey(source: Source) -> Survey:
    identity = source.identity()
    if identity is None:
        with scratch_file() as kept:
            facts, texts = _decode_all(source, kept, in_memory=True)
            return Survey(source, None, facts, kept=_mapped(kept), **texts)

    location, content = identity
    version = repr((content, DECODER_VERSION, PIL.__version__, readable_formats()))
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
                _decoded(found.source, row)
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
                return Survey(
                    source, folder, saved["facts"], kept=kept, **json.loads(saved["texts"].tobytes())
                )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass  # Absent or damaged: either way it is made again.
    return None


def _build(source: Source, folder: Path) -> Survey:
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)
    with writing_entry(folder / "decoded") as file:
        facts, texts = _decode_all(source, file, in_memory=False)
    with (folder / "decoded").open("rb") as written:
        kept = _mapped(written)
    with writing_entry(folder / "survey.npz") as file:
        text = np.frombuffer(json.dumps(texts).encode(), np.uint8)
        np.savez(file, facts=facts, texts=text, kept_bytes=len(kept))
    return Survey(source, folder, facts, kept=kept, **texts)


_NO_FACTS = (0,) * (_FACTS.names or ()).index("offset")


class _Examined(NamedTuple):
    facts: tuple[float, ...]
    """The fields of ``_FACTS`` that come before the offset."""
    remark: tuple[str, ...]
    band_names: tuple[str, ...] = ()
    content: bytes = b""


def _decoded(source: Source, row: int) -> tuple[Picture, Picture]:
    """An image as it is stored, and rendered."""
    picture = source.decode(row)
    with as_unreadable():
        return picture, rendered(picture)


def _examine(source: Source, row: int, in_memory: bool) -> _Examined:
    try:
        picture, result = _decoded(source, row)
    except Unreadable as reason:
        return _Examined(_NO_FACTS, (str(reason),))
    facts = (
        *result.pixels.shape,
        result.depth,
        picture.orientation,
        content_digest(picture),
        picture.depth,
        rendering_digest(picture, result),
        traits_of(picture, result),
        *extremes_of(result),
    )
    keep = in_memory or result.pixels.nbytes <= _LARGEST_KEPT_IMAGE
    return _Examined(
        facts, result.notes, usable_names(picture.band_names), result.pixels.tobytes() if keep else b""
    )


def _decode_all(
    source: Source, kept: IO[bytes], in_memory: bool
) -> tuple[np.ndarray, dict[str, list[list[str]]]]:
    """Images in memory are all kept, and fetched in order: a data set may augment at random."""
    facts = np.zeros(len(source), _FACTS)
    remarks: dict[tuple[str, ...], int] = {(): 0}
    namings: dict[tuple[str, ...], int] = {(): 0}
    end = 0
    examine = partial(_examine, source, in_memory=in_memory)
    with quiet_decoders():
        for row, found in enumerate(map_rows("Reading", examine, range(len(source)), threaded=not in_memory)):
            keep = bool(found.content) and (in_memory or end < _MOST_KEPT_BYTES)
            remark = remarks.setdefault(found.remark, len(remarks))
            naming = namings.setdefault(found.band_names, len(namings))
            facts[row] = (*found.facts, end if keep else -1, remark, naming)
            if keep:
                # Floats that follow stay aligned.
                end += kept.write(found.content + bytes(-len(found.content) % 4))
    return facts, {"remarks": [*map(list, remarks)], "namings": [*map(list, namings)]}
