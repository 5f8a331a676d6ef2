"""Listing whatever a path names. A new kind of file that can be DATA is recognised in ``_list_file``."""

from dataclasses import replace
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.parquet import is_parquet
from fewsight.core.run_folder import MANIFEST, RunFolder
from fewsight.data.decoding.files import looks_like_image
from fewsight.data.decoding.video import is_video
from fewsight.data.findings import Findings
from fewsight.data.io.archives import is_archive, unpack
from fewsight.data.io.file_names import as_unicode, with_retries
from fewsight.data.io.listing import Files, Listing
from fewsight.data.io.text_column import TextColumn
from fewsight.data.layouts.annotation_file import read_annotation_file, read_json_lines
from fewsight.data.layouts.annotations import format_of
from fewsight.data.layouts.folder import read_folder
from fewsight.data.layouts.own_tables import apply_rounds, rounds_beside
from fewsight.data.layouts.shard_files import is_shard, shard_holding
from fewsight.data.layouts.table import read_table
from fewsight.data.layouts.walk import children
from fewsight.data.rasters.scenes import TABLE
from fewsight.data.samples.gathering import gather_samples
from fewsight.data.structure import OFF
from fewsight.data.tables.sheets import is_table_name


def list_path(path: Path, findings: Findings) -> Listing:
    """List the images that a folder, table, annotation file, image or archive stands for."""

    def read() -> Listing:
        return _list_folder(path, findings) if path.is_dir() else _list_file(path, findings)

    try:
        listing = with_retries(read, path, must_exist=True)
        if isinstance(listing.source, Files) and not isinstance(listing.paths, TextColumn):
            return gather_samples(listing, findings).listing
        if findings.asked.channel_pattern not in (None, OFF):
            raise FewsightError(
                "--channel-pattern joins files of a folder or of a short table, and not the images of shards "
                "or of a very long table. Save each sample as one TIFF with all its channels."
            )
        return listing
    except OSError as error:
        raise FewsightError(
            f"Cannot open {error.filename or path}: {error.strerror}. Check its permissions."
        ) from None


def _list_folder(path: Path, findings: Findings) -> Listing:
    # Output folders among images are passed over, but one that stands alone is what was meant.
    if children(path) == ([], []):
        manifests = list(path.glob(f"*/{MANIFEST}"))
        if len(manifests) == 1:
            path = manifests[0].parent
    if (path / MANIFEST).exists() and RunFolder.open(path).kind == "tile":
        if not (path / TABLE).exists():
            raise FewsightError(f"The tiles in {path} are not finished. Repeat `fewsight tile` to resume.")
        tiles = read_table(path / TABLE, findings)
        return apply_rounds(tiles, rounds_beside(path / TABLE, findings), findings)
    if (path / MANIFEST).exists():
        raise FewsightError(f"{path} is an output folder of fewsight. As DATA, name a folder of images.")
    return read_folder(path, findings)


def _list_file(path: Path, findings: Findings) -> Listing:
    if shard := shard_holding(path):
        from fewsight.data.layouts.shards import list_one_image  # It imports Arrow.

        return list_one_image(shard, path, findings)
    if path.is_file():
        if is_shard(path):
            from fewsight.data.layouts.shards import list_shards  # It imports Arrow.

            return list_shards(path.parent, [path.name], findings)
        if path.suffix.lower() == ".jsonl":
            return read_json_lines(path, findings)
        if format_name := format_of(path):
            return read_annotation_file(path, format_name, findings)
        if is_table_name(path) or is_parquet(path) or path.suffix.lower() in (".txt", ".tab"):
            return read_table(path, findings)
        if is_video(path.name) or looks_like_image(str(path)):
            return Listing(Files(path.parent, [path.name]), [as_unicode(path.name)])
        if is_archive(path):
            root, skipped, lease = unpack(path, findings.encoding)
            listing = _list_folder(root, findings)
            return replace(listing, skipped=[*skipped, *listing.skipped], lease=lease)
    raise FewsightError(
        f"{path} is not a kind of file that fewsight reads. Name a folder, an image, a zip or tar archive, "
        "a label table (.csv, .tsv, .xlsx), an annotation file (.json, .xml, .yaml), features (.npz) or a "
        ".parquet file."
    )
