"""A table as DATA whose paths are taken as they are written: a very long one, or one into shards."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples
from fewsight.core.results import Skipped
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import on_disk
from fewsight.data.io.listing import Files, Listing
from fewsight.data.io.text_column import repeated_rows, taken
from fewsight.data.layouts.shard_files import PATH_INTO_A_SHARD
from fewsight.data.saved_labels.table import FINGERPRINT
from fewsight.data.tables.keyed_columns import listing_with_columns
from fewsight.data.tables.long_tables import LongTable


def leads_into_a_shard(root: Path, path: str) -> bool:
    """Tell whether a table's path is one such as ``train-001.tar/a.jpg``."""
    found = PATH_INTO_A_SHARD.fullmatch(path)
    return found is not None and not (root / on_disk(found["shard"])).is_dir()


def list_exactly(path: Path, table: LongTable, findings: Findings) -> Listing:
    """List the images that the table at ``path`` names, each by a whole path or from the table's folder."""
    root = path.parent
    skipped = []
    if not all(table.paths):
        has_path = np.fromiter(map(bool, table.paths), bool, len(table.paths))
        rows = np.flatnonzero(~has_path).tolist()
        skipped += [Skipped(path=f"row {row + 1} of {path.name}", reason="it names no image") for row in rows]
        table = _rows_of(table, has_path)
    if repeats := repeated_rows(table.paths):
        raise FewsightError(
            f"{path.name} lists some images twice: {examples(taken(table.paths, np.array(repeats)))}. "
            "Give each one row."
        )
    if table.paths and leads_into_a_shard(root, table.paths[0]):
        from fewsight.data.layouts.shards import find_in_shards  # It imports Arrow.

        source, exists = find_in_shards(root, table.paths, findings)
        absent = taken(table.paths, np.flatnonzero(~exists))
        skipped += [Skipped(path=name, reason="its shard has no such image") for name in absent]
        table = _rows_of(table, exists)
        cells = next((each.cells for each in table.columns if each.title == FINGERPRINT), None)
        table = table._replace(columns=[each for each in table.columns if each.title != FINGERPRINT])
        listing = Listing(source, table.paths, fingerprints=cells)
    else:
        listing = Listing(Files(root, table.paths, z=findings.structure.z), table.paths)
    findings.tables.append(path.name)
    listing = listing_with_columns(listing, path.name, table.columns, findings)
    return replace(listing, skipped=skipped)


def _rows_of(table: LongTable, is_kept: np.ndarray) -> LongTable:
    if is_kept.all():
        return table
    rows = np.flatnonzero(is_kept)
    return LongTable(
        taken(table.paths, rows), [each._replace(cells=taken(each.cells, rows)) for each in table.columns]
    )
