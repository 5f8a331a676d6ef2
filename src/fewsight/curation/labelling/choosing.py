"""Chooses the images whose labels would teach most.

Each pick is the image that covers most of the pool that no label covers yet, as in "Uncertainty Herding: One
Active Learning Method for All Label Budgets". Without labels that is the middle of a cluster. With labels, an
image counts for more where the model is unsure. Unlike in that paper, it also counts for less in a crowded
region or a common class, so that rare classes turn up.
"""

import heapq

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.curation.labelling.model import LabelModel
from fewsight.curation.labelling.space import LabelSpace

SCREEN = 20
"""How many images are asked about at once."""
_MOST_CONSIDERED = 1500
_MOST_PICKS_AT_ONCE = 200
_MOST_COVERING = 2000
_KERNEL_WIDTH = 0.3
"""The fall in cosine over which an image's cover falls by a factor of e."""
_WEIGHT_OF_MARGIN = 3.0
_CLASS_SHARE_POWER = 0.5
_CLASS_PRIOR_COUNT = 5


def choose(
    space: LabelSpace, model: LabelModel | None, asked: np.ndarray, candidates: np.ndarray, count: int
) -> np.ndarray:
    """Return up to ``count`` placed ``candidates``, the most useful first after the rows ``asked``."""
    asked = asked[space.is_placed[asked]]
    candidates = candidates[space.is_placed[candidates]]
    worth = np.ones(len(candidates)) if model is None else _worth(model, candidates)
    shares = np.eye(len(space.views))[len(space.views) // 2] if model is None else model.shares
    picked = candidates[:0]
    while len(picked) < count and len(candidates):
        covering = np.concatenate([asked, picked])
        sample, chances = _sample(worth, len(covering))
        points, covering_points = (
            np.hstack(
                [np.float32(share**0.5) * view[rows] for view, share in zip(space.views, shares, strict=True)]
            )
            for rows in (candidates[sample], covering[-_MOST_COVERING:])
        )
        wanted = min(count - len(picked), _MOST_PICKS_AT_ONCE)
        picks = sample[_herd(points, covering_points, worth[sample], chances, wanted)]
        picked = np.concatenate([picked, candidates[picks]])
        candidates, worth = np.delete(candidates, picks), np.delete(worth, picks)
    return picked


def _worth(model: LabelModel, rows: np.ndarray) -> np.ndarray:
    """Return how much it matters that each row is covered."""
    scores = model.scores(rows)
    worth = np.exp(-_WEIGHT_OF_MARGIN * model.margins(scores))
    if model.examples.are_sets:
        return worth
    predicted = scores.argmax(axis=1)
    return worth / (np.bincount(predicted)[predicted] + _CLASS_PRIOR_COUNT) ** _CLASS_SHARE_POWER


def _sample(worth: np.ndarray, draw: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw the positions to consider in proportion to their ``worth``, and give the chance that each had."""
    if len(worth) <= _MOST_CONSIDERED:
        return np.arange(len(worth)), np.ones(len(worth))
    waits = numpy_generator(0, "images to consider", draw).exponential(size=len(worth)) / worth
    *sample, first_left_out = np.argpartition(waits, _MOST_CONSIDERED)[: _MOST_CONSIDERED + 1].tolist()
    return np.array(sample), -np.expm1(-worth[sample] * waits[first_left_out])


def _kernel(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.exp((some @ others.T - 1) / np.float32(_KERNEL_WIDTH))


def _herd(
    points: np.ndarray, covering: np.ndarray, worth: np.ndarray, chances: np.ndarray, count: int
) -> list[int]:
    """Pick ``count`` of the points, each for the greatest gain in weighted cover."""
    kernel = _kernel(points, points)
    crowding = kernel**2 @ (1 / chances).astype(np.float32)
    weights = (worth / chances / crowding).astype(np.float32)
    cover = _kernel(points, covering).max(axis=1, initial=0)
    return greedy_cover(kernel, cover, weights, count)


def greedy_cover(kernel: np.ndarray, cover: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Pick rows of ``kernel`` one by one, each to raise ``weights`` times the best ``cover`` so far the most.

    A row's gain can only fall, so it is worked out again only when its last value leads.
    """
    gains = np.maximum(kernel - cover, 0) @ weights
    waiting = sorted((-gain, row) for row, gain in enumerate(gains.tolist()))
    picks: list[int] = []
    while waiting and len(picks) < count:
        _, row = heapq.heappop(waiting)
        gain = float(np.maximum(kernel[row] - cover, 0) @ weights)
        if waiting and gain < -waiting[0][0]:
            heapq.heappush(waiting, (-gain, row))
        else:
            picks.append(row)
            cover = np.maximum(cover, kernel[row])
    return picks
