"""Splits, classes and groups from the names of folders. ``docs/inputs.md`` states the rules."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fewsight.core.messages import Notice, counted, examples, notify
from fewsight.data import splits_0_1
from fewsight.data.findings import Findings
from fewsight.data.names import is_serial, split_in, words_of
from fewsight.data.subjects import SubjectColumn
from fewsight.data.tables.columns import FOLDER, VIEW_WORDS, Column

Folder: TypeAlias = tuple[str, ...]

SUBFOLDERS = SubjectColumn(table="", title="The subfolder", kind="subfolder", is_sure=False)
CONTAINERS = {"images", "image", "imgs", "img", "data", "dataset", "jpegimages", "labeled", "labelled"}
_UNLABELLED = {"unlabeled", "unlabelled", "unsorted"}
_BATCH_NAME = re.compile(
    r"(19|20)\d\d[-_. ]?[01]\d[-_. ]?[0-3]\d.*|(19|20)\d\d[-_.][01]\d|[1-9]\d\d(?-i:[A-Z_][A-Z_\d]{4})|dcim"
    r"|(batch|shard|chunk|folder|images|fold)[-_ ]?\d+",
    re.IGNORECASE,
)
_STORAGE_NAME = re.compile(
    r"(part|batch|shard|chunk|folder|images|fold|disk|vol|set)[-_ ]?\d+", re.IGNORECASE
)
_SUBJECT_NAME = re.compile(
    r"(patient|subject|participant|donor|specimen|case|p|pt|sub)[-_ ]?\w?\d*", re.IGNORECASE
)
_MOST_BATCH_FOLDERS = 30
"""With more folders above the classes, each is a subject, and no split parts it."""
_MOST_CODED_CLASSES = 4
_FEWEST_SUBFOLDERS = 2
_FEWEST_STORAGE_FOLDERS = 5
"""Parts and batches seldom mean anything, so they are groups only where that costs the split little."""
_ADVICE = "For labels, use one level of class folders, or a table with path, label and group columns."


class FolderNames(NamedTuple):
    """What the folders say of each image."""

    labels: list[str | None]
    splits: list[str | None]
    groups: list[str | None]
    batches: list[str | None]
    label_notices: list[Notice]
    """To be given unless the labels come from elsewhere."""
    unread_labels: list[str]
    """Why folders that may be classes were not taken as such."""

    def record(self, paths: Sequence[str], findings: Findings) -> None:
        """Add the groups and batches of the images at ``paths`` to the findings."""
        if subfolders := [(path, group) for path, group in zip(paths, self.groups, strict=True) if group]:
            findings.subjects[SUBFOLDERS] += subfolders
        if any(self.batches):
            findings.add_columns([Column(FOLDER, self.batches)], list(enumerate(paths)))


class _FolderLabels(NamedTuple):
    """What the folders of one split say."""

    paths: dict[str, Folder]
    """For each folder that has a class: the class, and then its subfolders."""
    notices: list[Notice]
    is_ambiguous: bool = False
    """Whether some level is likely to be the class, though it cannot be told which."""
    batches: Mapping[str, str] = {}
    """For each folder whose class lies beneath others: those."""


def read_folder_names(paths: Sequence[str], root_name: str = "") -> FolderNames:
    """Give each of these relative paths the split, class and group that its folders name."""
    parents = [sys.intern(path.rpartition("/")[0]) for path in paths]
    counts = Counter(parents)
    folders = _without_wrappers({name: tuple(filter(None, name.split("/"))) for name in counts})
    splits, folders = _take_splits(folders)
    by_split = {
        split: {name: folders[name] for name in counts if splits[name] == split}
        for split in sorted(set(splits.values()), key=str)
    }
    readings = {
        split: _classes(_without_wrappers(inside), counts, split) for split, inside in by_split.items()
    }
    # Where the classes of one split are plain to see, they show which level holds them in the others.
    plain = [each for each in readings.values() if all(len(parts) == 1 for parts in each.paths.values())]
    known = {parts[0].casefold() for each in plain for parts in each.paths.values()}
    for split, inside in by_split.items():
        if not any(parts[0].casefold() in known for parts in readings[split].paths.values()):
            readings[split] = _by_known_classes(inside, known) or readings[split]

    classed = {name: parts for each in readings.values() for name, parts in each.paths.items()}
    batches = {name: batch for each in readings.values() for name, batch in each.batches.items()}
    notices = [notice for each in readings.values() for notice in each.notices]
    groups = _subfolder_groups(classed, splits, root_name, notices)
    return FolderNames(
        [classed[parent][0] if parent in classed else None for parent in parents],
        [splits[parent] for parent in parents],
        [groups.get(parent) for parent in parents],
        [batches.get(parent) for parent in parents],
        notices,
        [notice for each in readings.values() if each.is_ambiguous for notice in each.notices],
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
    """Drop the folders, such as ``images``, that only hold files and name nothing."""
    return tuple(part for part in parts if part.lower() not in CONTAINERS)


def _split_folders(folders: Mapping[str, Folder], level: int) -> dict[str, str]:
    """Return the split of each folder at this level, if they are splits. A class can be called train too."""
    names = {parts[level] for parts in folders.values() if len(parts) > level}
    found = {name: mention for name in sorted(names) if (mention := split_in(name))}
    rests = Counter(rest for _, rest in set(found.values()))
    splits = {name: split for name, (split, rest) in found.items() if not rest or rests[rest] > 1}
    others = {name for name in names - splits.keys() if name.lower() not in _UNLABELLED | CONTAINERS}
    several = len(set(splits.values())) > 1
    holds_folders = any(
        parts[level] in splits for parts in folders.values() if _meaningful(parts[level + 1 :])
    )
    if holds_folders and others <= found.keys() and not splits_0_1.in_force():
        # Beside train/, ILSVRC2012_img_val is the missing split, and must not be trained on.
        lacking = {"val", "test"} - set(splits.values())
        splits |= {name: found[name][0] for name in others if found[name][0] in lacking}
    if holds_folders:
        return splits if several or len(others) <= 2 else {}
    return splits if not others or (several and len(splits) >= len(others)) else {}


def _take_splits(folders: Mapping[str, Folder]) -> tuple[dict[str, str | None], dict[str, Folder]]:
    """Return the split of each folder, as in ``train/cat`` or ``cat/train``, and what is left of its path."""
    level = 0 if _split_folders(folders, 0) else 1
    named = _split_folders(folders, level)
    if not named:
        return dict.fromkeys(folders), dict(folders)
    splits = {
        name: named.get(parts[level]) if len(parts) > level else None for name, parts in folders.items()
    }
    unusual = [f"{name} as {split}" for name, split in named.items() if name.lower() != split]
    if unusual:
        notify("Folders are read as splits", kind="folders read as splits", examples=unusual)
    outside = sorted(name or "the top folder" for name in folders if not splits[name])
    if outside:
        notify(
            "Images outside the split folders belong to no split",
            kind="folders outside the splits",
            examples=outside,
        )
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


def _classes(folders: Mapping[str, Folder], counts: Mapping[str, int], split: str | None) -> _FolderLabels:
    """Take the outermost folders of one split as its classes, unless another level could be the class."""
    paths = {name: _meaningful(parts) for name, parts in folders.items()}
    if len({parts for parts in folders.values() if len(parts) == 1}) > 2:
        # Beside "table" and "text", "image" is a class.
        paths = {name: parts[:1] + _meaningful(parts[1:]) for name, parts in folders.items()}
    named = {name: parts for name, parts in paths.items() if parts and parts[0].lower() not in _UNLABELLED}
    if not named:
        return _FolderLabels({}, [])
    loose = sum(counts[name] for name, parts in paths.items() if not parts)
    direct = sum(counts[name] for name, parts in named.items() if len(parts) == 1)
    deeper = sum(counts[name] for name, parts in named.items() if len(parts) > 1)
    classes = sorted({parts[0] for parts in named.values()})
    is_nested = deeper >= direct or {parts[0] for parts in named.values() if len(parts) == 1} != set(classes)
    recurring = _recurring_names(named.values()) if is_nested else []
    is_numbered = is_serial(classes) or all(_BATCH_NAME.fullmatch(name) for name in classes)

    if recurring and (in_batches := _classes_in_batches(named, recurring)):
        return in_batches
    doubt = None
    if recurring:
        doubt = f"images lie several folders deep, and the class may as well be {examples(recurring)}"
    elif all(_BATCH_NAME.fullmatch(name) for name in classes):
        doubt = "they are named like dates or batches"
    elif is_nested and (is_numbered or len(classes) == 1 or _is_uneven(named.values())):
        doubt = "images lie several folders deep, and any level could be the class"
    elif loose and len(classes) == 1:
        doubt = "there is only one, with images beside it"
    subject = f"Under the {split} folder, the" if split else "The"
    if doubt:
        text = f"{subject} folders ({examples(classes)}) are not taken as classes: {doubt}. {_ADVICE}"
        # A few codes, such as T1 and T2, may be classes. Many are subjects, and dates are neither.
        are_dates = all(name.isdecimal() or _BATCH_NAME.fullmatch(name) for name in classes)
        may_be_classes = not is_numbered or len(classes) <= _MOST_CODED_CLASSES
        may_hold_classes = not is_serial({parts[-1] for parts in named.values()})
        has_candidates = is_nested and len(classes) > 1 and (may_be_classes or may_hold_classes)
        is_ambiguous = bool(recurring) or (has_candidates and not are_dates)
        return _FolderLabels(
            {}, [Notice.of(text, "folders not taken as classes", len(classes))], is_ambiguous
        )
    notices = []
    if loose:
        text = f"{subject} {counted(loose, 'image')} outside the class folders got no label."
        notices.append(Notice.of(text, "images outside the class folders", loose))
    if deeper:
        text = f"{subject} {counted(deeper, 'image')} in subfolders of a class folder got that class"
        notices.append(Notice.of(text, "images labelled by an outer folder", deeper, classes))
    return _FolderLabels(named, notices)


def _classes_in_batches(paths: Mapping[str, Folder], recurring: Sequence[str]) -> _FolderLabels | None:
    """Take the level whose names recur as the class, and the folders above it as the batch."""
    levels = Counter(
        at for parts in paths.values() for at, part in enumerate(parts) if part.casefold() in recurring
    )
    level, count = levels.most_common(1)[0]
    are_views = any(word in VIEW_WORDS for name in recurring for word in words_of(name))
    is_even = level > 0 and 2 * count > len(paths) and all(len(parts) > level for parts in paths.values())
    if are_views or not is_even or splits_0_1.in_force():
        return None
    classed = {
        name: parts[level:] for name, parts in paths.items() if parts[level].lower() not in _UNLABELLED
    }
    batches = {name: "/".join(parts[:level]) for name, parts in paths.items()}
    parents = set(batches.values())
    are_subjects = len(parents) > _MOST_BATCH_FOLDERS or all(map(_SUBJECT_NAME.fullmatch, parents))
    notice = Notice.of(
        f"The names {examples(recurring)} recur under several folders, so they are the classes, and those "
        f"folders ({examples(sorted(parents))}) are {'groups' if are_subjects else 'batches'}. If it is the "
        "other way round, give the labels in a table.",
        "inner folders taken as classes",
        len(recurring),
    )
    if are_subjects:
        return _FolderLabels({name: (parts[0], batches[name]) for name, parts in classed.items()}, [notice])
    return _FolderLabels(classed, [notice], batches=batches)


def _recurring_names(paths: Collection[Folder]) -> list[str]:
    """Give the inner folders' names if they recur under several parents, as species do under sites."""
    for level in range(1, max(map(len, paths))):
        places = {parts[: level + 1] for parts in paths if len(parts) > level}
        parents = Counter(place[-1].casefold() for place in places)
        recurring = sorted(name for name, count in parents.items() if count > 1)
        # Patients and parts are numbered afresh in each class. Classes that are numbers start at 0.
        are_counters = all(name.isdecimal() for name in recurring) and "0" not in recurring
        are_batches = all(_BATCH_NAME.fullmatch(name) or _STORAGE_NAME.fullmatch(name) for name in recurring)
        if are_counters or are_batches or is_serial({place[-1] for place in places}):
            if not is_serial({parts[0] for parts in paths}):
                break  # What lies beneath a class's patients are their views, not classes.
        elif len(parents) > 1 and 4 * sum(parents[name] for name in recurring) >= len(places):
            return recurring
    return []


def _is_uneven(paths: Collection[Folder]) -> bool:
    """Tell whether only some outer folders have subfolders, and those are named as classes might be."""
    nested = {parts[0] for parts in paths if len(parts) > 1}
    inner = {parts[1] for parts in paths if len(parts) > 1}
    are_numbered = all(re.search(r"\d", name) for name in inner)
    return nested != {parts[0] for parts in paths} and not are_numbered


def _by_known_classes(folders: Mapping[str, Folder], known: Collection[str]) -> _FolderLabels | None:
    """Take as the class whichever level has the names that are classes in another split."""
    paths = {name: _meaningful(parts) for name, parts in folders.items()}
    for level in range(max(map(len, paths.values()))):
        names = {parts[level].casefold() for parts in paths.values() if len(parts) > level}
        if len(known) > 1 and 2 * len(names & {*known}) > len(known):
            classed = {
                name: (parts[level], *parts[:level], *parts[level + 1 :])
                for name, parts in paths.items()
                if len(parts) > level and parts[level].lower() not in _UNLABELLED
            }
            return _FolderLabels(classed, [])
    return None


def _subfolder_groups(
    classed: Mapping[str, Folder], splits: Mapping[str, str | None], root_name: str, notices: list[Notice]
) -> dict[str, str]:
    """Give each subfolder of a class a group, at the first level where the class has enough to split."""
    by_class: dict[str, dict[str, Folder]] = defaultdict(dict)
    for name, parts in classed.items():
        if len(parts) > 1:
            by_class[parts[0].casefold()][name] = parts[1:]
    mention = split_in(root_name)
    root_split = mention[0] if mention else None

    def group(name: str, parts: Folder) -> str:
        # A patient may be in two classes or two splits. But every split can have a part_1 of its own.
        is_local = _STORAGE_NAME.fullmatch(parts[-1]) or re.fullmatch(r"\d{1,2}", parts[-1])
        if not is_local:
            return parts[-1]
        # Bare numbers count each class's specimens afresh, while a batch is shared by the classes.
        own_class = classed[name][0] if parts[-1].isdecimal() else None
        return "/".join(filter(None, (splits[name] or root_split, own_class, *parts)))

    groups: dict[str, str] = {}
    too_few = []
    for _, inner in sorted(by_class.items()):
        for depth in range(1, max(map(len, inner.values())) + 1):
            found = {name: group(name, parts[:depth]) for name, parts in inner.items()}
            is_storage = all(_STORAGE_NAME.fullmatch(parts[:depth][-1]) for parts in inner.values())
            if len(set(found.values())) >= (_FEWEST_STORAGE_FOLDERS if is_storage else _FEWEST_SUBFOLDERS):
                groups |= found
                break
        else:
            too_few.append(classed[min(inner)][0])
    if groups:
        text = "Each subfolder of a class is a group, whose images stay on one side of every split"
        notices.append(Notice.of(text, "subfolders taken as groups", examples=sorted(set(groups.values()))))
    if too_few:
        text = "These classes have too few subfolders to split by, so their subfolders are not groups"
        notices.append(Notice.of(text, "subfolders not taken as groups", examples=too_few))
    return groups
