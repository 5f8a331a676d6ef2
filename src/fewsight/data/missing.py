"""The ways in which people and programs write that a value is missing."""

import re
from collections.abc import Collection

_MARK = re.compile(
    r"n[/.]a\.?|nan|null|<na>|\\n|[-–—−]+|\?+|#(n/a|div/0!|ref!|value!|name\?|num!|null!)", re.IGNORECASE
)
_MARKS_IN_ONE_CASE = ("NA", "na", "NaT")
"""Na is sodium, and Nat a person."""
_MINUS_ONE = re.compile(r"[-−]1(\.0+)?")
_NEGATIVE = re.compile(r"[-−]\d+(\.\d+)?")
_ONE = re.compile(r"1(\.0+)?")
_UNLABELLED = ("unlabeled", "unlabelled")
_WORDS_FOR_NOBODY = ("none", "unknown", "missing", "unassigned", "not available")


def missing_labels(labels: Collection[str]) -> set[str]:
    """Find which of a data set's distinct labels mean "no label". A word such as ``none`` is a class."""
    has_plus = any(label.startswith("+") or label.endswith("+") for label in labels)
    missing = {label for label in labels if _is_mark(label) or label.casefold() in _UNLABELLED}
    if has_plus:
        missing = {label for label in missing if label.strip("-–—−")}  # Beside +, a dash is a minus.
    minus_ones = {label for label in labels if _MINUS_ONE.fullmatch(label)}
    others = set(labels) - missing - minus_ones
    is_binary = bool(others) and all(map(_ONE.fullmatch, others))
    is_signed_scale = any(label.startswith("+") for label in labels) or any(map(_NEGATIVE.fullmatch, others))
    return missing if is_binary or is_signed_scale else missing | minus_ones


def names_nobody(text: str) -> bool:
    """Whether a cell that should name a subject or a split says that there is none."""
    return _is_mark(text) or bool(_MINUS_ONE.fullmatch(text)) or text.casefold() in _WORDS_FOR_NOBODY


def _is_mark(text: str) -> bool:
    return text in _MARKS_IN_ONE_CASE or bool(_MARK.fullmatch(text))
