"""Reading the arrays of an ``.npz`` of features. A large matrix is mapped where it lies."""

import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples
from fewsight.data.io import large_arrays

FORMAT = "fewsight_format"
"""A file of features without this entry, which is any that this version writes, has format 1."""
_NEWEST = 1
_SMALLEST_MAPPED = 2**26
_LENGTHS_IN_ZIP_HEADER = 26


def check_format(path: Path, entry: np.ndarray | None) -> None:
    """Refuse a file of features whose ``FORMAT`` is newer than this version's."""
    if entry is not None and int(entry.item()) > _NEWEST:
        raise FewsightError(
            f"{path} has format {entry.item()}, and this fewsight reads up to {_NEWEST}. Upgrade fewsight."
        )


def read_npz_features(path: Path, own_arrays: Sequence[str]) -> dict[str, np.ndarray]:
    """Return those of ``own_arrays`` that the file has."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            check_format(path, saved[FORMAT] if FORMAT in saved else None)  # noqa: SIM401
            names = [name for name in saved if name != FORMAT]
            mapped = _mapped_features(path, saved.zip) if "features" in names else {}
            wanted = [name for name in own_arrays if name in names and name not in mapped]
            arrays = {name: np.asarray(saved[name]) for name in wanted}
            arrays |= mapped
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise FewsightError(
                f"{path} holds pickled objects, which can run code when loaded. Save text as "
                "np.array(values, dtype=str)."
            ) from None
        raise FewsightError(f"Cannot read {path} as an .npz file: {error}. Save it again.") from None
    if "features" not in arrays:
        raise FewsightError(
            f"{path} has no array called 'features' (it has: {examples(names, 6) or 'none'}). "
            "Save one of shape [images, dimensions]."
        )
    return arrays


def _mapped_features(path: Path, archive: Any) -> dict[str, np.ndarray]:
    """Map the matrix where it lies on disk, if it is large and not compressed."""
    member = archive.getinfo("features.npy" if "features.npy" in archive.namelist() else "features")
    if member.compress_type != zipfile.ZIP_STORED or member.file_size < _SMALLEST_MAPPED:
        return {}
    with archive.open(member) as stream, path.open("rb") as file:
        if np.lib.format.read_magic(stream) != (1, 0):
            return {}
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if is_fortran or dtype.kind != "f":
            return {}
        header = stream.tell()
        while stream.read(2**22):
            pass  # Reading to the end checks the CRC.
        file.seek(member.header_offset + _LENGTHS_IN_ZIP_HEADER)
        start = sum(struct.unpack("<HH", file.read(4))) + file.tell() + header
        return {"features": large_arrays.mapped(file, shape, dtype, start)}
