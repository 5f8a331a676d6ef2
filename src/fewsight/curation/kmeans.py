"""Lloyd's k-means from a k-means++ start, with all of its heavy work in matrix products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from fewsight.core.division import divided, shares_of
from fewsight.curation.points import Points
from fewsight.nn.ops.matmul import linear

ASSIGN = "assign"
_FEWEST_PRODUCTS_TO_DIVIDE = 2**26
_CANDIDATES_AT_ONCE = 256
_LEAST_ACCEPTANCE = 0.25
# A squared distance from products is rounded at about this share of the squared norms.
_ROUNDING = 4e-6


class Clusters(NamedTuple):
    """The result of k-means."""

    centres: torch.Tensor
    """[k, D]. None of them is without members."""
    members: np.ndarray
    """[n] the cluster of each point."""
    distances: np.ndarray
    """[n] squared, to its centre."""


class Assignment(NamedTuple):
    """Rows whose nearest centres a follower is to find."""

    rows: np.ndarray
    origin: np.ndarray
    centres: np.ndarray


def _unwatched(_: int) -> None:
    """Report no progress."""


def assign(
    points: Points, centres: torch.Tensor, advance: Callable[[int], None] = _unwatched
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest centre, and its squared distance from it."""
    if not points.is_shared or len(points) * centres.numel() < _FEWEST_PRODUCTS_TO_DIVIDE:
        return _assign_alone(points, centres, advance)
    # Every piece is then the one that a single process would take, and is rounded alike.
    own, *others = shares_of(range(len(points)), points.piece_size(len(centres)))
    tasks = [
        Assignment(points.rows[rows.start : rows.stop], points.origin, centres.cpu().numpy())
        for rows in others
    ]

    def assign_own(_: object) -> list[tuple[np.ndarray, np.ndarray]]:
        first = points.subset(slice(own.stop))
        return [_assign_alone(first, centres, lambda count: advance(count * len(points) // len(first)))]

    shares = divided(ASSIGN, assign_own, [None, *tasks])
    members, distances = zip(*shares, strict=True)
    return np.concatenate(members), np.concatenate(distances)


def assign_share(
    matrix: np.ndarray, device: torch.device, task: Assignment
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Do a follower's share of :func:`assign`."""
    points = Points(matrix, task.rows, task.origin, device)
    return [_assign_alone(points, torch.from_numpy(task.centres).to(device))]


def _assign_alone(
    points: Points, centres: torch.Tensor, advance: Callable[[int], None] = _unwatched
) -> tuple[np.ndarray, np.ndarray]:
    bias = -0.5 * centres.square().sum(dim=1)
    members = np.empty(len(points), np.int64)
    distances = np.empty(len(points), np.float32)
    for where, piece in points.pieces(len(centres)):
        closeness = linear(piece, centres, bias)
        # NumPy's argmax is vectorised, and PyTorch's on a CPU is not.
        nearest = torch.from_numpy(closeness.numpy().argmax(axis=1)) if piece.is_cpu else closeness.argmax(1)
        norms = torch.linalg.vector_norm(piece, dim=1).square_()
        squared = norms - 2 * closeness.gather(1, nearest[:, None])[:, 0]
        members[where] = nearest.cpu().numpy()
        distances[where] = squared.masked_fill_(squared <= _ROUNDING * norms, 0).cpu().numpy()
        advance(len(piece))
    return members, distances


def plus_plus(points: Points, k: int, rng: np.random.Generator) -> torch.Tensor:
    """Draw up to ``k`` centres, each in proportion to its squared distance from those before it.

    Candidates are drawn by distances that may be out of date, and accepted with the ratio of the true
    distance to that one. So the law is exactly that of k-means++, with a few passes in place of k.
    """
    settled: list[torch.Tensor] = []
    fresh = points.take(rng.integers(len(points), size=1))
    stale = np.full(len(points), np.inf)
    while True:
        settled.append(fresh)
        wanted = k - sum(map(len, settled))
        if wanted:
            stale = np.minimum(stale, assign(points, fresh)[1])
        if not wanted or not stale.any():
            return torch.cat(settled)
        fresh = _accepted(points, stale, wanted, rng)


def _accepted(points: Points, stale: np.ndarray, wanted: int, rng: np.random.Generator) -> torch.Tensor:
    """Draw centres by rejection sampling, while the ``stale`` distances stay near the true ones."""
    totals = stale.cumsum()
    fresh = points.take(np.arange(0))
    while len(fresh) < wanted:
        count = min(_CANDIDATES_AT_ONCE, 2 * wanted)
        drawn = totals.searchsorted(rng.random(count) * totals[-1], side="right").clip(max=len(stale) - 1)
        candidates = points.take(drawn)
        thresholds = rng.random(count) * stale[drawn]
        among = torch.cdist(candidates, candidates).square_().cpu().numpy()
        among[drawn[:, None] == drawn] = 0
        current = stale[drawn]
        if len(fresh):
            current = np.minimum(current, torch.cdist(candidates, fresh).amin(dim=1).square_().cpu().numpy())
        taken: list[int] = []
        for place in range(count):
            if current[place] > thresholds[place] and len(fresh) + len(taken) < wanted:
                taken.append(place)
                current = np.minimum(current, among[place])
        fresh = torch.cat([fresh, candidates[taken]])
        if len(taken) < _LEAST_ACCEPTANCE * count:
            break
    return fresh


def kmeans(
    points: Points,
    k: int,
    rng: np.random.Generator,
    iterations: int = 50,
    advance: Callable[[int], None] = _unwatched,
) -> Clusters:
    """Cluster the points. There are fewer than ``k`` clusters if they have fewer distinct values."""
    points = points.resident()
    centres = plus_plus(points, min(k, len(points)), rng)
    members, distances = assign(points, centres)
    sums = torch.zeros_like(centres)
    before = np.full(len(points), -1)
    for _ in range(iterations):
        moved = np.flatnonzero(members != before)
        if not len(moved):
            break
        _shift(sums, points, moved, before, members)
        counts = torch.from_numpy(np.bincount(members, minlength=len(centres))).to(points.device)[:, None]
        changed = np.setdiff1d(np.union1d(before[moved], members[moved]), [-1])
        centres = torch.where(counts > 0, sums / counts.clamp(min=1), centres)
        before = members
        members, distances = _reassigned(points, centres, changed, members, distances)
        advance(1)
    return without_empty(centres, members, distances)


def _shift(sums: torch.Tensor, points: Points, moved: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Carry the points that moved from one cluster's sum to another's."""
    movers = points if len(moved) == len(points) else points.subset(moved)
    for where, piece in movers.pieces():
        sums.index_add_(0, torch.from_numpy(new[moved[where]]).to(sums.device), piece)
        if old[moved[0]] >= 0:
            sums.index_add_(0, torch.from_numpy(old[moved[where]]).to(sums.device), piece, alpha=-1)


def _reassigned(
    points: Points, centres: torch.Tensor, changed: np.ndarray, members: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Assign the points again after the centres ``changed`` have moved.

    A point can only leave for one of those, unless its own centre has drawn away from it.
    """
    if len(changed) > 0.6 * len(centres):
        return assign(points, centres)
    nearest, to_nearest = assign(points, centres[changed])
    is_nearer = to_nearest <= distances
    is_own_changed = np.isin(members, changed)
    members = np.where(is_nearer, changed[nearest], members)
    distances = np.where(is_nearer, to_nearest, distances)
    unsure = np.flatnonzero(is_own_changed & ~is_nearer)
    if len(unsure):
        members[unsure], distances[unsure] = assign(points.subset(unsure), centres)
    return members, distances


def without_empty(centres: torch.Tensor, members: np.ndarray, distances: np.ndarray) -> Clusters:
    """Drop the centres that have no members, and number the others from 0."""
    used, members = np.unique(members, return_inverse=True)
    return Clusters(centres[used], members, distances)
