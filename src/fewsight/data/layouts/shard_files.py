"""What the names of files say of shards. Arrow is not imported for data that plainly are none."""

import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fewsight.core.messages import notify
from fewsight.core.parquet import is_parquet
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.io.archives import DAMAGE
from fewsight.data.names import split_in
from fewsight.data.shards.webdataset import CLASS_EXTENSIONS, members_of, split_name

_SUFFIX = r"\.(?:tar|tar\.gz|tgz|parquet)"
SHARD_NAME = re.compile(rf"(?P<stem>.*){_SUFFIX}", re.IGNORECASE)
PATH_INTO_A_SHARD = re.compile(rf"(?P<shard>.*?{_SUFFIX})/(?P<name>.+)", re.IGNORECASE | re.DOTALL)
_NAME_OF_A_SERIES = re.compile(r"shard.*|(.*[-_.])?0\d{4,}", re.IGNORECASE)
_ONE_OF_SO_MANY = re.compile(r"(?P<series>.*?)\d+-of-(?P<count>\d+)(-\w+)?\..*", re.DOTALL)
_MEMBERS_LOOKED_AT = 20
_MOST_LOOSE_IMAGES = 5
"""A published set may have a figure or two beside its shards."""
_FILES_LOOKED_AT = 20


def is_shard(path: Path) -> bool:
    """Tell whether one file is a shard, and not an archive to unpack or a table."""
    named = SHARD_NAME.fullmatch(path.name)
    if named is None:
        return False
    if is_parquet(path):
        from fewsight.data.tables.parquet import DamagedParquet, ParquetTable

        with suppress(DamagedParquet):
            return bool(ParquetTable(path).image_titles)
        return False
    if _NAME_OF_A_SERIES.fullmatch(named["stem"]):
        return True
    with suppress(OSError, *DAMAGE), tarfile.open(path) as archive:
        first = islice(members_of(archive), _MEMBERS_LOOKED_AT)
        return any(split_name(member.name)[1] in CLASS_EXTENSIONS for member in first)
    return False


def shard_holding(path: Path) -> Path | None:
    """Return the shard of a path such as ``train-001.tar/a.jpg``, or ``None`` for any other path."""
    return next((each for each in path.parents if SHARD_NAME.fullmatch(each.name) and each.is_file()), None)


def exists_or_is_in_a_shard(path: Path) -> bool:
    """Tell whether a path may be DATA. Whether its shard has that image shows only on reading."""
    return path.exists() or shard_holding(path) is not None


def shards_among(root: Path, files: Sequence[str]) -> list[str]:
    """Return the shards among a folder's files, or none if the folder is one of images."""
    names = [name for name in files if name.lower().endswith((".tar", ".tar.gz", ".tgz", ".parquet"))]
    if not names:
        return []
    loose = sum(map(has_image_suffix, files))
    tars = [name for name in names if not is_parquet(Path(name))]
    tables = [name for name in names if is_parquet(Path(name))]
    # With nothing else to read, plain tars of images will do. DICOM files and videos are no such nothing.
    if len(tars) > 1 and not loose and 2 * len(names) > len(files):
        return names
    tried = [*tars[:_FILES_LOOKED_AT], *tables[:_FILES_LOOKED_AT]]
    if not any(is_shard(root / name) for name in tried):
        return []
    if loose > _MOST_LOOSE_IMAGES:
        notify(
            f"The folder has {loose:,} loose images, so its shards are not read. To read those, put them in "
            "a folder of their own",
            kind="shards beside images",
            examples=names,
        )
        return []
    return names


def splits_by_name(names: Sequence[str]) -> dict[str, str]:
    """Return the split of each file that is named after one, as ``train-00001-of-00294.parquet`` is."""
    splits = {}
    series: dict[str, set[str]] = defaultdict(set)
    for name in names:
        stem = re.sub(f"{_SUFFIX}$", "", name.rpartition("/")[2], flags=re.IGNORECASE)
        if mention := split_in(stem):
            splits[name] = mention[0]
            series[mention[0]].add(re.sub(r"[-_.]*\d+(-of-.*)?$", "", stem))
    for split, stems in series.items():
        if len(stems) > 1 and split != "train":
            notify(f"Together, these are the {split} split", kind="splits joined", examples=sorted(stems))
    return splits


def notify_of_missing_parts(names: Sequence[str]) -> None:
    """Say where fewer files are there than names such as ``00001-of-00294`` promise."""
    parts = Counter(
        found.group("series", "count") for found in map(_ONE_OF_SO_MANY.fullmatch, names) if found
    )
    short = [
        f"{series}* has {present:,} of {int(count):,}"
        for (series, count), present in parts.items()
        if present < int(count)
    ]
    if short and len(names) > 1:
        notify("By their names, some files are missing", kind="missing shards", examples=short)
