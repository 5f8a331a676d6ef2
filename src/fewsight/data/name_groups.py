"""Groups that the names of files give: by ``--group-pattern``, or by the rule that known groups follow."""

import re
from collections import Counter
from collections.abc import Sequence

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.findings import Findings
from fewsight.data.structure import search_path
from fewsight.data.subjects import SubjectColumn

BY_PATTERN = SubjectColumn(table="", title="--group-pattern", kind="name", is_named=True)

_OWN_FOLDER = r"([^/]+)/[^/]+$"
_NAME_RULES = (
    r"^([^/]+?)(?: \(\d+\))?\.\w+$",
    r"^([^_/]+)_",
    r"^([^_/]+_[^_/]+)_",
    r"^([^/]+)_[^_/]+$",
    r"^([^-/]+)-",
    r"^([^/]+)-[^-/]+$",
    r"^(\D*\d+)",
)
_FEWEST_GROUPS_TO_SUGGEST = 6


def groups_by_pattern(paths: Sequence[str], pattern: str) -> list[str | None]:
    """Return what the pattern's brackets match in each path, or all that it matches if it has none."""
    compiled = re.compile(pattern)
    matches = (search_path(compiled, path)[0] for path in paths)
    return [(found and "/".join(filter(None, found.groups() or [found[0]]))) or None for found in matches]


def add_pattern_groups(paths: Sequence[str], findings: Findings) -> None:
    """Add the subjects that ``--group-pattern`` finds, and name the images in which it finds none."""
    pattern = findings.structure.group_pattern
    if pattern is None:
        return
    groups = groups_by_pattern(paths, pattern)
    unmatched = [path for path, group in zip(paths, groups, strict=True) if not group]
    if any(groups):
        findings.subjects[BY_PATTERN] += [
            (path, group) for path, group in zip(paths, groups, strict=True) if group
        ]
    if unmatched:
        notify(
            f"--group-pattern does not match {counted(len(unmatched), 'image')}, so it gives them no group",
            kind="images that the group pattern does not match",
            examples=unmatched,
        )


def check_pattern_matched(pattern: str | None, example: str, findings: Sequence[Findings]) -> None:
    """Refuse a ``--group-pattern`` that matches no image of any set."""
    if pattern is not None and not any(BY_PATTERN in each.subjects for each in findings):
        raise FewsightError(
            f"--group-pattern '{pattern}' matches no image's name, such as {example}. Put brackets around "
            "the part that names the subject, as in '^([^_]+)_'."
        )


def naming_rule(images: Dataset) -> str | None:
    """Return a pattern that parts these images just as their groups do, if there is one."""
    grouped = [row for row, group in enumerate(images.groups) if group]
    if not 1 < len(set(images.groups) - {None}) < len(grouped):
        return None
    known = joined_by([images.groups[row] for row in grouped])
    for pattern in (_OWN_FOLDER, *_NAME_RULES):
        found = groups_by_pattern([images.paths[row] for row in grouped], pattern)
        if all(found) and (joined_by(found) == known).all():
            return pattern
    return None


def suggested_pattern(images: Dataset) -> tuple[str, int] | None:
    """Return a pattern, and its number of groups, where names seem to begin with a specimen's id."""
    labels = images.label_keys()
    for pattern in _NAME_RULES:
        found = groups_by_pattern(images.paths, pattern)
        sizes = Counter(found)
        if not all(found) or not max(_FEWEST_GROUPS_TO_SUGGEST, 2 * len(set(labels))) <= len(sizes):
            continue
        # A specimen has one label, a number in its name, and several images.
        pairs = set(zip(found, labels, strict=True))
        are_ids = all(re.search(r"\d", str(name)) for name in sizes)
        if are_ids and len(pairs) <= 1.1 * len(sizes) and 3 * len(sizes) <= 2 * len(found):
            return pattern, len(sizes)
    return None
