"""The many ways in which people write the same split or class."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.wording import examples

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "holdout"], "test"),
}
_LIKENESS = 0.8


def words_of(name: str) -> list[str]:
    """``TrainSet_2`` gives ``train``, ``set``, ``2``."""
    return re.findall(
        r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).casefold()
    )


def split_in(name: str) -> tuple[str, str] | None:
    """The split that a name mentions and the rest of the name: ``seg_test`` gives ``test``, ``seg``."""
    words = words_of(name)
    if "".join(words) in _SPLITS:
        return _SPLITS["".join(words)], ""
    found = [word for word in words if word in _SPLITS]
    if len(found) != 1:
        return None
    rest = (word for word in words if word not in (found[0], "set", "data", "dataset", "images", "split"))
    return _SPLITS[found[0]], " ".join(rest)


def unify_labels(labels: Sequence[str | None]) -> list[str | None]:
    """One spelling for ``cat``, ``Cat``, ``CAT`` and ``cat.``, for ``1`` and ``1.0``, and for Unicode forms.

    Case tells apart labels of one or two letters, and those like ``AaBb``: they are letters or genotypes.
    """

    def key(label: str) -> str:
        plain_case = label in (label.lower(), label.upper(), label.capitalize(), label.title())
        return label.lower() if plain_case and len(label) > 2 else label

    return _unify(labels, key, "class")


def unify_groups(groups: Sequence[str | None]) -> list[str | None]:
    """Case never tells groups apart: joining two is harmless, and parting one is a leak."""
    return _unify(groups, str.casefold, "group")


def _unify(names: Sequence[str | None], key: Callable[[str], str], kind: str) -> list[str | None]:
    counts = Counter(names)
    families: dict[str, list[str]] = {}
    for name in sorted(filter(None, counts), key=lambda name: (-counts[name], name)):
        bare = re.sub(r"(?<=\w)\.$|(?<=\d)\.0$", "", _tidy(unicodedata.normalize("NFKC", name)))
        families.setdefault(key(bare), []).append(name)
    variants = (dict.fromkeys(map(_tidy, family)) for family in families.values())
    if merged := [" = ".join(map(repr, spellings)) for spellings in variants if len(spellings) > 1]:
        notify(f"Spellings taken as one {kind}: {examples(merged)}.")
    spelling = {name: _tidy(family[0]) or None for family in families.values() for name in family}
    return [spelling[name] if name else None for name in names]


def _tidy(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def look_alike(first: str, second: str) -> bool:
    """Whether two class names may be spellings of one, such as ``light`` and ``lights``.

    Names that differ in a number or in a word of one or two letters, as grades and types do, are meant.
    """
    first_words, second_words = words_of(first), words_of(second)
    first_letters, second_letters = "".join(first_words), "".join(second_words)
    if [int(number) for number in re.findall(r"\d+", first)] != [
        int(number) for number in re.findall(r"\d+", second)
    ]:
        return False
    if first_letters.isdecimal() and second_letters.isdecimal():
        return first.isdecimal() and second.isdecimal()
    shorter, longer = sorted((first_letters, second_letters), key=len)
    if len(shorter) < 3:
        return False
    if longer in (shorter, f"{shorter}s", f"{shorter}es", f"{shorter[:-1]}ies"):
        return True
    if any(len(word) < 3 for word in {*first_words} ^ {*second_words}):
        return False
    if longer.endswith(shorter):
        return False  # A prefix changes the meaning, as in normal and abnormal.
    return SequenceMatcher(None, shorter, longer).ratio() >= _LIKENESS


def split_named(text: str, where: str) -> str:
    """The split that a cell names. A guess could train on test images, so an unknown name is refused."""
    words = words_of(text)
    if words in (["id", "val"], ["id", "test"], ["ood", "val"], ["ood", "test"]):
        return "_".join(words)
    split, rest = split_in(text) or (None, "")
    if split is None or rest:
        raise FewsightError(
            f"{where}: the split '{text}' is not known. Write train, val or test, or leave it empty."
        )
    return split


def as_text(value: object) -> str | None:
    """A label or group as text: 3 and 3.0 give ``3``; nothing, blanks and NaN give ``None``."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, float):
        if math.isnan(value):
            return None
        value = int(value) if value.is_integer() else value
    return None if value is None else str(value).strip() or None


def unique_names(names: Sequence[str]) -> list[str]:
    """The second ``a.jpg`` becomes ``a.jpg (2)``."""
    taken = set(names)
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
