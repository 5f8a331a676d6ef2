"""Records and pictures kept in an output folder, so that a report can be drawn again."""

from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from pydantic import ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.outputs import output_path, write_json
from fewsight.core.results import Record

RecordT = TypeVar("RecordT", bound=Record)
_PICTURES = "pictures"
_SIDE = 224


def write_record(path: Path, record: Record) -> None:
    """Store a record as JSON."""
    # pydantic's own JSON refuses file names that are not valid Unicode.
    content = record.model_dump()
    write_json(
        path, {key: str(value) if isinstance(value, Path) else value for key, value in content.items()}
    )


def read_record(path: Path, kind: type[RecordT]) -> RecordT:
    """Read a stored record of this ``kind``."""
    try:
        return kind.model_validate(read_json(path))
    except ValidationError:
        raise FewsightError(f"{path} is damaged. Restore it or run again.") from None


def store_picture(folder: Path, name: str, pixels: np.ndarray) -> str:
    """Keep a thumbnail of [H, W, 3] uint8, and give the name to find it by."""
    picture = Image.fromarray(pixels)
    picture.thumbnail((_SIDE, _SIDE))
    with output_path(folder / _PICTURES / f"{name}.png") as scratch:
        picture.save(scratch, format="PNG")
    return name


def read_picture(folder: Path, name: str) -> np.ndarray:
    """Read a thumbnail that :func:`store_picture` kept, as [H, W, 3] uint8."""
    path = folder / _PICTURES / f"{Path(name).name}.png"
    try:
        with Image.open(path) as picture:
            return np.asarray(picture.convert("RGB"))
    except OSError as error:
        raise FewsightError(f"Cannot read {path}: {error}. Restore the file or run again.") from error
