"""Which tables speak of a set's images: those in the images' folders, or in any folder above."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.file_names import as_unicode
from fewsight.data.io.listing import Files
from fewsight.data.io.text_column import taken
from fewsight.data.saved_labels.files import history_of, table_name
from fewsight.data.saved_labels.table import row_name
from fewsight.data.tables.columns import column_key, columns_by_role

_LONGEST_TARGET = 100


class FilePlaces(NamedTuple):
    """Where a set's images lie. An image of several files lies where its first does."""

    root: Path
    names: Sequence[str]
    """Relative to ``root``, or absolute."""

    @classmethod
    def of(cls, images: ImageDataset) -> "FilePlaces | None":
        """Return the places of a set as it was listed, if its images are files."""
        source = images.parts[0].listed.listing.source
        if not isinstance(source, Files) or len(images.parts) > 1:
            return None
        return cls(source.root, taken(source.names, images.places[:, 1]))

    def folders(self) -> dict[str, Path]:
        """Return the whole path of each folder, by the start of the names in it. Links keep their names."""
        starts = dict.fromkeys(map(_folder_part, self.names))
        return {start: Path(os.path.abspath(self.root / start)) for start in starts}  # noqa: PTH100

    def row_names(self, table: Path) -> list[str]:
        """Return what ``table`` calls each image."""
        starts = {start: _path_from(table.parent, folder) for start, folder in self.folders().items()}
        return [
            row_name(as_unicode(starts[start] + name[len(start) :]))
            for start, name in zip(map(_folder_part, self.names), self.names, strict=True)
        ]


def _folder_part(name: str) -> str:
    return name[: max(name.rfind("/"), name.rfind(os.sep)) + 1]


def _path_from(start: Path, folder: Path) -> str:
    if folder == start:
        return ""
    # On Windows, no relative path leads to another drive.
    return f"{os.path.relpath(folder, start) if folder.drive == start.drive else folder}/"


def target_of(findings: Findings) -> str:
    """Name the target that is being read, so that a table with several gets saved labels for each."""
    titles = [*map(column_key, findings.structure.column or findings.inferred_columns)]
    usual = columns_by_role(findings.titles).get("label", [])[:1]
    is_usual = titles == [column_key(findings.titles[column]) for column in usual]
    return "" if is_usual else "+".join(sorted(titles))[:_LONGEST_TARGET]


def tables_about(places: FilePlaces, home: Path | None, target: str) -> list[Path]:
    """Find the tables that may list these images, from the innermost. ``home`` is DATA's own folder."""
    starts = [*places.folders().values(), *([home] if home else [])]
    folders = dict.fromkeys(folder for start in starts for folder in (start, *start.parents))
    tables = (folder / table_name(target) for folder in folders)
    # Unlike Path.exists, this takes a folder that may not be entered as empty.
    found = [each for each in tables if any(map(os.path.exists, (each, history_of(each))))]
    return sorted(found, key=lambda table: -len(table.parts))
