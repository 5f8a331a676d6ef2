"""The page beside a table to fill in. No image viewer shows a 13-band tile, so this one does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.reporting.curation_record import CurateResult
from fewsight.reporting.page import picture_uri, write_page

MOST_SHOWN = 1000


def draw(path: Path, result: CurateResult, pictures: Sequence[np.ndarray]) -> Path:
    """``pictures`` are those of the first rows of the largest table."""
    table = result.subsets[-1].out
    assert table is not None
    # A spreadsheet counts the header as row 1.
    rows = [
        (number, name.rpartition("/")[2], picture_uri(picture))
        for number, (name, picture) in enumerate(zip(result.paths, pictures, strict=False), start=2)
    ]
    return write_page(path, "to_label.html", result=result, table=table.name, rows=rows)
