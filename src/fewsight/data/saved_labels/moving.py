"""Keeps a label with its picture when files are moved, renamed or renumbered."""

import base64
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.video import file_of
from fewsight.data.io.file_names import on_disk
from fewsight.data.near_duplicates.signatures import are_copies_of
from fewsight.data.saved_labels.table import FINGERPRINT, Cells

# The letter in front keeps a spreadsheet from reading a number or a formula.
_FORM = re.compile(r"p([0-9a-f]{16})([\w-]{43})", re.ASCII)


class Fingerprints:
    """What a set's images look like, by their content hashes and their perceptual hashes."""

    def __init__(self, images: Dataset) -> None:
        self._hashes = images.content_hashes
        self._signatures = images.signatures()

    def cell(self, row: int) -> str:
        """Return an image's fingerprint, as the table holds it."""
        signature = base64.urlsafe_b64encode(self._signatures[row].tobytes()).decode()
        return f"p{int(self._hashes[row]):016x}{signature.rstrip('=')}"

    def changed(self, cells: Iterable[str | None]) -> list[int]:
        """Return the rows whose cell, one for each image, is the fingerprint of another picture."""
        matches = enumerate(_FORM.fullmatch(cell or "") for cell in cells)
        return [
            row
            for row, match in matches
            if match and int(self._hashes[row]) != int(match[1], 16) and not self._is_like(row, match[2])
        ]

    def moves(self, saved: Mapping[str, Cells], names: Sequence[str], table: Path) -> dict[str, str]:
        """Return the new name of each saved row whose picture is now elsewhere among ``names``.

        Stop where a row's path has come to hold another picture, and its own is not found.
        """
        rows = {name: row for row, name in enumerate(names)}
        matches = {name: _FORM.fullmatch(cells.get(FINGERPRINT, "")) for name, cells in saved.items()}
        displaced = {
            name: match
            for name, match in matches.items()
            if match and (name not in rows or int(self._hashes[rows[name]]) != int(match[1], 16))
        }
        wanted = np.array([int(match[1], 16) for match in displaced.values()], np.uint64)
        free: dict[int, list[str]] = defaultdict(list)
        for row in np.flatnonzero(np.isin(self._hashes, wanted)).tolist():
            if names[row] in displaced or names[row] not in saved:
                free[int(self._hashes[row])].append(names[row])
        moves = {}
        for name, match in displaced.items():
            # A file that lies outside this set has not moved, even if a copy of it is here.
            if (places := free[int(match[1], 16)]) and (name in rows or not is_there(table.parent, name)):
                moves[name] = places.pop()
        taken = set(moves.values())
        replaced = [
            name
            for name, match in displaced.items()
            if name in rows
            and name not in moves
            and (name in taken or not self._is_like(rows[name], match[2]))
        ]
        if replaced:
            raise FewsightError(
                f"{counted(len(replaced), 'row')} of {table} no longer name the picture that was labelled: "
                f"{examples(replaced)}. If a file holds another image now, delete its row. If it was only "
                f"edited, or is read with other options, empty its cell under '{FINGERPRINT}'."
            )
        return moves

    def _is_like(self, row: int, encoded: str) -> bool:
        signature = np.frombuffer(base64.urlsafe_b64decode(f"{encoded}="), np.uint8)
        return bool(are_copies_of(self._signatures[[row]], signature[None])[0])


def is_there(folder: Path, name: str) -> bool:
    """Tell whether the file of a table's row exists."""
    return os.path.lexists(folder / on_disk(file_of(name)))
