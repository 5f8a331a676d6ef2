"""Splits and classes from the names of folders. ``docs/inputs.md`` states the rules."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fewsight.core.messages import notify
from fewsight.data.names import split_in
from fewsight.data.wording import counted, examples

Folder: TypeAlias = tuple[str, ...]

_CONTAINERS = {"images", "image", "imgs", "img", "data", "dataset", "jpegimages", "labeled", "labelled"}
_UNLABELLED = {"unlabeled", "unlabelled", "unsorted"}
_BATCH_NAME = re.compile(
    r"(19|20)\d\d[-_. ]?[01]\d[-_. ]?[0-3]\d.*|(19|20)\d\d[-_.][01]\d|[1-9]\d\d(?-i:[A-Z_][A-Z_\d]{4})|dcim"
    r"|(batch|shard|chunk|folder|images|fold)[-_ ]?\d+",
    re.IGNORECASE,
)


class FolderNames(NamedTuple):
    labels: list[str | None]
    splits: list[str | None]
    label_notices: list[str]
    """To be given unless the labels come from elsewhere."""


def read_folder_names(paths: Sequence[str]) -> FolderNames:
    counts = Counter(path.rpartition("/")[0] for path in paths)
    folders = _without_wrappers({name: tuple(filter(None, name.split("/"))) for name in counts})
    splits, folders = _take_splits(folders)
    labels: dict[str, str | None] = {}
    notices: list[str] = []
    for split in sorted(set(splits.values()), key=str):
        inside = _without_wrappers({name: folders[name] for name in counts if splits[name] == split})
        labels |= _classes(inside, counts, f"Under the {split} folder, " if split else "", notices)
    return FolderNames(
        [labels[path.rpartition("/")[0]] for path in paths],
        [splits[path.rpartition("/")[0]] for path in paths],
        notices,
    )


def _without_wrappers(folders: Mapping[str, Folder]) -> dict[str, Folder]:
    """Drop the leading folders that hold everything, down to the first that is a split or has siblings."""
    result = dict(folders)
    while (
        len(result) > 1
        and len({parts[:1] for parts in result.values()}) == 1
        and all(len(parts) > 1 for parts in result.values())
        and not _split_folders(result, 0)
    ):
        result = {name: parts[1:] for name, parts in result.items()}
    return result


def _meaningful(parts: Folder) -> Folder:
    return tuple(part for part in parts if part.lower() not in _CONTAINERS)


def _split_folders(folders: Mapping[str, Folder], level: int) -> dict[str, str]:
    """The split of each folder at this level, if they are splits. A class can be called train, too."""
    names = {parts[level] for parts in folders.values() if len(parts) > level}
    found = {name: mention for name in sorted(names) if (mention := split_in(name))}
    rests = Counter(rest for _, rest in set(found.values()))
    splits = {name: split for name, (split, rest) in found.items() if not rest or rests[rest] > 1}
    others = {name for name in names - splits.keys() if name.lower() not in _UNLABELLED | _CONTAINERS}
    several = len(set(splits.values())) > 1
    holds_folders = any(
        parts[level] in splits for parts in folders.values() if _meaningful(parts[level + 1 :])
    )
    if holds_folders:
        return splits if several or len(others) <= 2 else {}
    return splits if not others or (several and len(splits) >= len(others)) else {}


def _take_splits(folders: Mapping[str, Folder]) -> tuple[dict[str, str | None], dict[str, Folder]]:
    """The split of each folder, as in ``train/cat`` or ``cat/train``, and what is left of its path."""
    level = 0 if _split_folders(folders, 0) else 1
    named = _split_folders(folders, level)
    if not named:
        return dict.fromkeys(folders), dict(folders)
    splits = {
        name: named.get(parts[level]) if len(parts) > level else None for name, parts in folders.items()
    }
    if unusual := [f"{name} as {split}" for name, split in named.items() if name.lower() != split]:
        notify(f"Folders are read as splits: {examples(unusual)}.")
    if outside := sorted(name or "the top folder" for name in folders if not splits[name]):
        notify(f"Images outside the split folders belong to no split: {examples(outside)}.")
    if level == 1:
        # One folder above the splits is a wrapper; several are classes.
        kept = int(len({parts[0] for parts in folders.values() if parts}) > 1)
        return splits, {
            name: parts[:kept] + parts[2 if splits[name] else 1 :] for name, parts in folders.items()
        }
    # A folder beside the splits, such as extra or predict, is no class either. And unpacking often repeats
    # a name, as in seg_train/seg_train.
    branching = {parts[0] for parts in folders.values() if parts[1:2] != parts[:1]}
    return splits, {name: parts[1 if branching & {*parts[:1]} else 2 :] for name, parts in folders.items()}


def _classes(
    folders: Mapping[str, Folder], counts: Mapping[str, int], where: str, notices: list[str]
) -> dict[str, str | None]:
    unlabelled: dict[str, str | None] = dict.fromkeys(folders)
    paths = {name: _meaningful(parts) for name, parts in folders.items()}
    if len({parts for parts in folders.values() if len(parts) == 1}) > 2:
        # Beside "table" and "text", "image" is a class.
        paths = {name: parts[:1] + _meaningful(parts[1:]) for name, parts in folders.items()}
    named = {name: parts for name, parts in paths.items() if parts and parts[0].lower() not in _UNLABELLED}
    if not named:
        return unlabelled
    loose = sum(counts[name] for name, parts in paths.items() if not parts)
    direct = sum(counts[name] for name, parts in named.items() if len(parts) == 1)
    deeper = sum(counts[name] for name, parts in named.items() if len(parts) > 1)
    classes = sorted({parts[0] for parts in named.values()})

    doubt = None
    if all(_BATCH_NAME.fullmatch(name) for name in classes):
        doubt = "they are named like dates or batches"
    elif deeper >= direct or {parts[0] for parts in named.values() if len(parts) == 1} != set(classes):
        doubt = "images lie several folders deep, and any level could be the class"
    elif loose and len(classes) == 1:
        doubt = "there is only one, with images beside it"
    subject = f"{where}the" if where else "The"
    if doubt:
        notices.append(
            f"{subject} folders ({examples(classes)}) are not taken as classes: {doubt}. For labels, use one "
            "level of class folders, or a table with path, label and group columns."
        )
        return unlabelled
    if loose:
        notices.append(f"{subject} {counted(loose, 'image')} outside the class folders got no label.")
    if deeper:
        notices.append(
            f"{subject} {counted(deeper, 'image')} in subfolders of a class folder got that class."
        )
    return unlabelled | {name: parts[0] for name, parts in named.items()}
