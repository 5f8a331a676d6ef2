"""Where the readers of one DATA came across masks."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.data.io.file_names import on_disk
from fewsight.data.tables.columns import column_key
from fewsight.targets.masks import Legend

_MASK_TITLE = re.compile(
    r"(path|file|filename)?(mask|seg|segmentation|annotation|gt|groundtruth|label)"
    r"(s|map|mask|path|file|name|image|img)*"
)


def is_mask_title(title: str) -> bool:
    """Tell whether a column of files or arrays with this title holds masks."""
    return bool(_MASK_TITLE.fullmatch(column_key(title)))


@dataclass
class FoundMasks:
    """The masks of one DATA, none of which has been paired or read yet."""

    root: Path = field(default_factory=Path)
    files: list[str] = field(default_factory=list)
    """Those that lie in the folder ``root``, by their paths from it."""
    are_exported: bool = False
    """Whether they are the class masks of a labelling tool's export."""
    cells: dict[str, str] = field(default_factory=dict)
    """For each image whose mask a table names: the cell."""
    legend: Legend | None = None
    """That of a stored model."""
    used: set[str] = field(default_factory=set)
    """The files under ``root`` that turned out to be labels, and so were not left out."""


def masks_folder(named: str) -> Path:
    """Return the folder that ``--masks`` names."""
    folder = Path(os.path.abspath(Path(on_disk(named)).expanduser()))  # noqa: PTH100  # Links keep their names.
    if not folder.is_dir():
        hint = " To label a scene by one file, use fewsight tile." * folder.is_file()
        raise FewsightError(f"--masks takes the folder that holds the masks, and {named} is no folder.{hint}")
    return folder
