"""Hierarchical k-means with resampling, from "Automatic Data Curation for Self-Supervised Learning".

k-means puts more centres where data are dense, but less than in proportion. Clustering the centres again,
and clustering an even sample of each cluster again, spreads them ever more evenly over the data's support.

Departure: by default the first level is fitted on a sample, and all points are then assigned to it.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from fewsight.core.config import Config
from fewsight.core.messages import notify, progress
from fewsight.core.seeds import numpy_generator
from fewsight.curation.kmeans import Clusters, assign, kmeans, without_empty
from fewsight.curation.points import Points

_LARGEST_TOP = 32
_BRANCHING = 4.5


class CurationConfig(Config):
    """The keys of a curation recipe."""

    levels: tuple[PositiveInt, ...] = ()
    """The number of clusters at each level, from the data upwards. Empty follows the data."""
    resample: tuple[PositiveInt, ...] = ()
    """The points kept of each cluster when a level is fitted again; 1 does not resample."""
    resamplings: int = Field(10, ge=0)
    iterations: PositiveInt = 50
    fit_per_cluster: int = Field(64, ge=0)
    """The first level is fitted on at most this many points for each cluster; 0 takes all."""
    near_duplicate: float = Field(0.02, ge=0, lt=1)
    """Points whose centred features have a cosine above 1 minus this are near-duplicates.

    So are the copies that the pixels show. 0 finds none of either kind.
    """
    pick: Literal["random", "nearest"] = "random"

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if any(upper >= lower for lower, upper in pairwise(self.levels)):
            raise ValueError("levels must fall, like [600, 120, 30]")
        if self.resample and len(self.resample) != len(self.levels):
            raise ValueError("resample needs levels, and one number for each of them")
        return self


def default_levels(points: int) -> tuple[int, ...]:
    """Return the number of clusters at each level, for this many points.

    Balance comes from a small top level, and fine distinctions from a large first one.
    """
    levels = [max(min(2, points), min(points // 6, max(600, 2 * math.isqrt(points))))]
    while levels[-1] > _LARGEST_TOP:
        levels.append(max(_LARGEST_TOP // 2, round(levels[-1] / _BRANCHING)))
    return tuple(levels)


@dataclass(frozen=True)
class Hierarchy:
    """Clusters of points, clusters of those clusters, and so on."""

    parents: list[np.ndarray]
    """The first gives each point's cluster, the second each of those clusters' own, and so on."""
    distances: np.ndarray
    """[n] squared, from each point to its first-level centre."""
    top_centres: np.ndarray

    @property
    def levels(self) -> list[int]:
        """The number of clusters at each level."""
        return [int(parents.max()) + 1 for parents in self.parents]

    def top(self) -> np.ndarray:
        """Return each point's cluster at the highest level."""
        found = self.parents[0]
        for parents in self.parents[1:]:
            found = parents[found]
        return found


def build_hierarchy(points: Points, config: CurationConfig, seed: int) -> Hierarchy:
    """Cluster the points, and then each level's centres in turn."""
    levels = config.levels or default_levels(len(points))
    built: list[Clusters] = []
    for level, k in enumerate(levels):
        inputs = Points.plain(built[-1].centres.cpu().numpy(), points.device) if built else points
        kept = max(2, round(len(inputs) / k / 2)) if level else 1
        if config.resample:
            kept = config.resample[level]
        rng = numpy_generator(seed, "hierarchy", level)
        built.append(_level(inputs, k, kept, config, rng, may_sample=level == 0))
    found = [len(clusters.centres) for clusters in built]
    if any(count < 0.9 * k for count, k in zip(found, levels, strict=True)):
        notify(
            f"The features have too few distinct values for {list(levels)} clusters, so there are {found}.",
            kind="fewer clusters than were asked for",
        )
    top = built[-1].centres.cpu().numpy() + points.origin
    return Hierarchy([clusters.members for clusters in built], built[0].distances, top)


def _level(
    inputs: Points, k: int, kept: int, config: CurationConfig, rng: np.random.Generator, may_sample: bool
) -> Clusters:
    """Fit one level, and then again and again on the ``kept`` points nearest to each centre."""

    def fitted_on(places: np.ndarray) -> Clusters:
        with progress(f"Fitting {k:,} clusters", config.iterations) as advance:
            clusters = kmeans(inputs.subset(places), k, rng, config.iterations, advance)
        if len(places) == len(inputs):
            return clusters
        with progress("Assigning to clusters", len(inputs)) as advance:
            return without_empty(clusters.centres, *assign(inputs, clusters.centres, advance))

    sampled = len(inputs)
    if may_sample and config.fit_per_cluster:
        sampled = min(sampled, config.fit_per_cluster * k)
    clusters = fitted_on(np.sort(rng.permutation(len(inputs))[:sampled]))
    if kept == 1:
        return clusters
    for _ in range(config.resamplings):
        clusters = fitted_on(np.flatnonzero(ranks_within(clusters.members, clusters.distances) < kept))
    return clusters


def ranks_within(clusters: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each point's rank in its own cluster, from 0 and by rising key."""
    order = np.lexsort((keys, clusters))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - clusters[order].searchsorted(clusters[order])
    return ranks


def members_by_cluster(clusters: np.ndarray, keys: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the points of each cluster in turn, by rising key."""
    order = np.argsort(clusters, kind="stable") if keys is None else np.lexsort((keys, clusters))
    return np.split(order, np.bincount(clusters).cumsum()[:-1])
