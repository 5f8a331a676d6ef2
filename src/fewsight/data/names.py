"""The many ways in which people write the same split, class or group, or that a value is missing."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "holdout"], "test"),
}
_LETTERED_ID = re.compile(r"(?i:patient|subject|participant|donor|specimen|site|part|batch)([ _-]\w|[A-Z])")
_NUMBERED_CLASS = re.compile(
    r"(class|grade|stage|type|level|label|category|score|severity|digit|c(?=\d$)|n(?=\d{8}$))", re.IGNORECASE
)

# The ways in which people and programs write that a value is missing.
_MARK = re.compile(
    r"n[/.]a\.?|nan|null|<na>|\\n|[-–—−]+|\?+|#(n/a|div/0!|ref!|value!|name\?|num!|null!)", re.IGNORECASE
)
_CASE_SENSITIVE_MARKS = ("NA", "na", "NaT")
"""Na is sodium, and Nat a person."""
_MINUS_ONE = re.compile(r"[-−]1(\.0+)?")
_NEGATIVE = re.compile(r"[-−]\d*\.?\d+([eE][-+]?\d+)?")
_ONE = re.compile(r"1(\.0+)?")
_UNLABELLED = ("unlabeled", "unlabelled")
_WORDS_FOR_NO_ID = ("none", "unknown", "missing", "unassigned", "not available")


class Declared(str):
    """A label that the user has named as a grade. It is neither missing nor misspelt, even if it is -1."""


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words: ``TrainSet_2`` gives ``train``, ``set``, ``2``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def split_in(name: str) -> tuple[str, str] | None:
    """Return the split that a name mentions, and the rest of it: ``seg_test`` gives ``test``, ``seg``."""
    words = words_of(name)
    if "".join(words) in _SPLITS:
        return _SPLITS["".join(words)], ""
    found = [word for word in words if word in _SPLITS]
    if len(found) != 1:
        return None
    rest = (word for word in words if word not in (found[0], "set", "data", "dataset", "images", "split"))
    return _SPLITS[found[0]], " ".join(rest)


def held_out_rank(split: str | None) -> int:
    """Rank a split by how strictly it is held out. An image in two belongs to the higher one."""
    return (None, "train", "val", "test").index(split)


def is_serial(names: Collection[str]) -> bool:
    """Tell whether most of these names are ids or counters, such as ``G-001`` and ``site 2``.

    Small numbers, and names such as ``grade 2``, are how people write classes.
    """
    patterns = {name: re.sub(r"\d+", "#", name.casefold()) for name in names}
    counts = Counter(patterns.values())

    def is_id(name: str) -> bool:
        if name.isdecimal():
            return len(name) > 3
        if _LETTERED_ID.fullmatch(name):
            return True
        if _NUMBERED_CLASS.match(name) or "#" not in patterns[name]:
            return False
        return counts[patterns[name]] > 1 or bool(re.search(r"\d{4}", name))

    return 2 * sum(map(is_id, names)) > len(names)


def unify_labels(labels: Sequence[str | None]) -> list[str | None]:
    """Give each class one spelling, and turn the ways of writing "missing" into ``None``.

    ``cat``, ``Cat``, ``CAT`` and ``cat.`` are one class, as are ``1`` and ``1.0``, and Unicode's forms.
    Case tells apart labels of one or two letters, and those like ``AaBb``: they are letters or genotypes.
    """

    def key(label: str) -> str:
        plain_case = label in (label.lower(), label.upper(), label.capitalize(), label.title())
        return label.lower() if plain_case and len(label) > 2 else label

    declared = [label if isinstance(label, Declared) else None for label in labels]
    if any(declared):
        others = unify_labels([None if own else label for own, label in zip(declared, labels, strict=True)])
        return [own or other for own, other in zip(declared, others, strict=True)]
    counts = Counter(filter(None, labels))
    missing = missing_labels(counts)
    if missing:
        affected = sum(counts[name] for name in missing)
        notify(
            f"{counted(affected, 'image')} taken as unlabelled, as the label is "
            f"{' or '.join(map(repr, sorted(missing)))}. If that is a class, give it another name.",
            kind="labels taken as missing",
            count=affected,
        )
    return _unify([None if label in missing else label for label in labels], key, "class")


def unify_groups(groups: Sequence[str | None], *, zeros_matter: bool = False) -> list[str | None]:
    """Give each group one spelling, and turn the ways of writing "missing" into ``None``.

    Joining two groups is harmless, and parting one is a leak. So ``P-01`` and ``p1`` are one, and so are
    ``007`` and ``7``, unless ``zeros_matter`` because one table holds both.
    """

    def key(name: str) -> str:
        return name if zeros_matter and name.isdecimal() else group_key(name)

    counts = Counter(filter(None, groups))
    missing = {name for name in counts if is_missing_id(name)}
    if missing:
        affected = sum(counts[name] for name in missing)
        notify(
            f"{counted(affected, 'image')} given no group by "
            f"{' or '.join(map(repr, sorted(missing)))}, which is taken as missing.",
            kind="groups taken as missing",
            count=affected,
        )
    return _unify([None if name in missing else name for name in groups], key, "group")


def group_key(name: str) -> str:
    """Reduce an id to its letters and numbers, without case, punctuation or leading zeros."""
    text = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0")
    text = re.sub(r"^(patient|subject|participant)(?=[\W_]*\d)", "", text)
    parts = re.findall(r"[^\W\d_]+|\d+", text)
    return "".join(f"<{part.lstrip('0')}>" if part.isdecimal() else part for part in parts) or text


def _unify(names: Sequence[str | None], key: Callable[[str], str], noun: str) -> list[str | None]:
    """Give the names that share a ``key`` their commonest spelling, and say which were joined."""
    counts = Counter(names)
    families: dict[str, list[str]] = {}
    for name in sorted(filter(None, counts), key=lambda name: (-counts[name], name)):
        bare = re.sub(r"(?<=\w)\.$|(?<=\d)\.0$", "", _tidy(unicodedata.normalize("NFKC", name)))
        families.setdefault(key(bare), []).append(name)
    variants = (dict.fromkeys(map(_tidy, family)) for family in families.values())
    merged = [" = ".join(map(repr, spellings)) for spellings in variants if len(spellings) > 1]
    if merged:
        notify(f"Spellings taken as one {noun}", kind="spellings joined", count=len(merged), examples=merged)
    spelling = {name: _tidy(family[0]) or None for family in families.values() for name in family}
    return [spelling[name] if name else None for name in names]


def _tidy(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def split_named(text: str, where: str) -> str | None:
    """Return the split that a cell names. Refuse an unknown name, as a guess could train on test images."""
    if is_missing_id(text):
        return None
    words = words_of(text)
    if words in (["id", "val"], ["id", "test"], ["ood", "val"], ["ood", "test"]):
        return "_".join(words)
    split, rest = split_in(text) or (None, "")
    if split is None or rest:
        raise FewsightError(
            f"{where}: the split '{text}' is not known. Write train, val or test, or leave it empty. If the "
            "column is not about splits, rename it."
        )
    return split


def as_text(value: object) -> str | None:
    """Write a label or group as text: 3 and 3.0 give ``3``; nothing, blanks and NaN give ``None``."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, float):
        if math.isnan(value):
            return None
        value = int(value) if value.is_integer() else value
    return None if value is None else str(value).strip() or None


def unique_names(names: Sequence[str]) -> list[str]:
    """Number repeated names: the second ``a.jpg`` becomes ``a.jpg (2)``."""
    taken = set(names)
    if len(taken) == len(names):
        return list(names)
    copies: Counter[str] = Counter()
    result = []
    for name in names:
        copies[name] += 1
        if copies[name] > 1:
            while f"{name} ({copies[name]})" in taken:
                copies[name] += 1
            name = f"{name} ({copies[name]})"
        result.append(name)
    return result


def missing_labels(labels: Collection[str]) -> set[str]:
    """Find which of a data set's distinct labels mean "no label". A word such as ``none`` is a class."""
    has_plus = any(label.startswith("+") or label.endswith("+") for label in labels)
    missing = {label for label in labels if is_missing_mark(label) or label.casefold() in _UNLABELLED}
    if has_plus:
        missing = {label for label in missing if label.strip("-–—−")}  # Beside +, a dash is a minus.
    minus_ones = {label for label in labels if _MINUS_ONE.fullmatch(label)}
    others = set(labels) - missing - minus_ones
    is_binary = bool(others) and all(map(_ONE.fullmatch, others))
    is_signed_scale = any(label.startswith("+") for label in labels) or any(map(_NEGATIVE.fullmatch, others))
    return missing if is_binary or is_signed_scale else missing | minus_ones


def is_missing_id(text: str) -> bool:
    """Tell whether a cell that should name a subject or a split says that there is none."""
    return is_missing_mark(text) or bool(_MINUS_ONE.fullmatch(text)) or text.casefold() in _WORDS_FOR_NO_ID


def is_missing_mark(text: str) -> bool:
    """Tell whether a cell is one of the ways to write that a value is missing, such as ``n/a``."""
    return text in _CASE_SENSITIVE_MARKS or bool(_MARK.fullmatch(text))
