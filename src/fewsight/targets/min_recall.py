"""``--min-recall``: how much to favour a class so that a given share of it is found."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError, unknown_name

MinRecall: TypeAlias = str | Sequence[str] | Mapping[str, float] | None
_MOST_ROUNDS = 200


def parse_min_recall(given: MinRecall) -> dict[str, float]:
    """Return the recall that is asked of each class, from a mapping or from texts such as ``cracked=0.9``."""
    if isinstance(given, Mapping):
        given = [f"{name}={recall}" for name, recall in given.items()]
    wanted: dict[str, float] = {}
    if given is None:
        return wanted
    for text in given if isinstance(given, list | tuple) else [given]:
        name, _, number = (part.strip() for part in str(text).rpartition("="))
        try:
            recall = float(number.removesuffix("%").replace(",", ".")) / (100 if number.endswith("%") else 1)
        except ValueError:
            recall = np.nan
        if not name or not 0 < recall < 1:
            raise FewsightError(
                f"--min-recall '{text}' should be a class and a share above 0 and below 1, like cracked=0.9 "
                "or cracked=90%. No threshold can promise to find every image."
            )
        if wanted.setdefault(name, recall) != recall:
            raise FewsightError(f"--min-recall names '{name}' twice. Give one share for it.")
    return wanted


def by_class_index(wanted: Mapping[str, float], names: Sequence[str]) -> dict[int, float]:
    """Return ``wanted`` by the classes' places. A name may be in another letter case, if that is clear."""
    indexed = {}
    for name, recall in wanted.items():
        alike = [name] if name in names else [each for each in names if each.casefold() == name.casefold()]
        if len(alike) != 1:
            raise unknown_name("class in --min-recall", name, names)
        indexed[names.index(alike[0])] = recall
    if len(indexed) < len(wanted):
        raise FewsightError("--min-recall names a class twice. Give one share for it.")
    return indexed


def offsets_for(
    scores: np.ndarray, y: np.ndarray, wanted: Mapping[int, float]
) -> tuple[np.ndarray, list[int]]:
    """Return [C] the least to add to each class's score, and the classes whose recall was given up.

    ``scores`` [n, C] are held out. Where the recalls cannot all be had, those named last are given up.
    """
    kept = [index for index in wanted if (y == index).any()]
    while True:
        offsets = _joint_offsets(scores, y, {index: wanted[index] for index in kept})
        if offsets is not None:
            return offsets, [index for index in wanted if index not in kept]
        kept.pop()


def _joint_offsets(scores: np.ndarray, y: np.ndarray, wanted: Mapping[int, float]) -> np.ndarray | None:
    """Raise each class in turn, as raising one may cost another its recall. ``None`` if that never ends."""
    offsets = np.zeros(scores.shape[1])
    # Enough to win a tie.
    nudge = 1e-4 * (float(np.ptp(scores)) or 1.0) if scores.size else 0.0
    for _ in range(_MOST_ROUNDS):
        before = offsets.copy()
        for index, recall in wanted.items():
            own = scores[y == index]
            shortfalls = np.delete(own + offsets, index, axis=1).max(axis=1) - own[:, index]
            # A new image falls under the k-th smallest of n with the chance k / (n + 1).
            needed = float(np.quantile(shortfalls, recall, method="weibull"))
            if needed >= offsets[index]:
                offsets[index] = needed + nudge
        if np.array_equal(offsets, before):
            return offsets
    return None
