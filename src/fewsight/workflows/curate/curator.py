"""A pool with its hierarchy and its redundant images, from which subsets of any size are drawn."""

import hashlib
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from fewsight.core.division import process_count
from fewsight.core.messages import Notice, as_notice, collect_notices, notify, repeat_notice
from fewsight.curation.hierarchy import CurationConfig, Hierarchy, build_hierarchy
from fewsight.curation.near_duplicates import find_originals
from fewsight.curation.points import Points
from fewsight.curation.sampling import balanced_sample, random_sample
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.io.cache import entry_path, write_entry
from fewsight.data.io.large_arrays import row_pieces


@dataclass(frozen=True)
class Curator:
    """Draws subsets of a pool from one hierarchy of its features."""

    distinct: np.ndarray
    """The first row of each set of identical images. The hierarchy's points are these rows."""
    point_of: np.ndarray
    """[n] the point that each row is, or is a copy of."""
    hierarchy: Hierarchy
    originals: np.ndarray
    """For each point, the point that it nearly duplicates, or -1."""
    config: CurationConfig
    seed: int

    @classmethod
    def of(
        cls, pool: Dataset, matrix: np.ndarray, config: CurationConfig, seed: int, device: torch.device
    ) -> "Curator":
        """Cluster the pool's features ``matrix``, and find its near-duplicates."""
        distinct = pool.distinct_rows()
        order = np.argsort(pool.content_hashes[distinct])
        point_of = order[pool.content_hashes[distinct][order].searchsorted(pool.content_hashes)]
        # Of images, only the leader has all the features.
        is_shared = isinstance(pool, FeatureDataset) and process_count() > 1
        points = replace(Points.centred(matrix, device, distinct), is_shared=is_shared)
        hierarchy = _cached_hierarchy(points, config, seed)
        # Of two near-duplicates, the one farther from the centre stays.
        originals = find_originals(points, hierarchy.parents[0], -hierarchy.distances, config.near_duplicate)
        if config.near_duplicate:
            by_pixels = _first_of_each(pool.copies()[distinct], -hierarchy.distances)
            originals = np.where(by_pixels != np.arange(len(distinct)), by_pixels, originals)
        return cls(distinct, point_of, hierarchy, originals, config, seed)

    def balanced(self, size: int) -> np.ndarray:
        """Draw sorted rows. Near-duplicates, and after them copies, are drawn only to make up the size."""
        is_redundant = self.originals >= 0
        original = int((~is_redundant).sum())
        if size > original:
            notify(
                f"Only {original:,} images are neither duplicates nor near-duplicates, so a subset of "
                f"{size:,} holds {size - original:,} that are.",
                kind="copies drawn to make up the size",
                count=size - original,
            )
        rows = self.distinct[
            balanced_sample(self.hierarchy, size, is_redundant, self.seed, self.config.pick == "nearest")
        ]
        copies = np.setdiff1d(np.arange(len(self.point_of)), self.distinct)
        return np.union1d(rows, copies[random_sample(len(copies), size - len(rows), self.seed)])

    def top_clusters(self) -> np.ndarray:
        """Return each row's cluster at the highest level, numbered from the largest."""
        top = self.hierarchy.top()[self.point_of]
        return np.argsort(np.argsort(-np.bincount(top), kind="stable"))[top]


def _first_of_each(families: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return, for each point, the member of its family that comes first by ``order``."""
    ranked = np.argsort(order, kind="stable")
    _, first, family = np.unique(families[ranked], return_index=True, return_inverse=True)
    return ranked[first[family]][np.argsort(ranked)]


def _cached_hierarchy(points: Points, config: CurationConfig, seed: int) -> Hierarchy:
    """Build the hierarchy or read it from the cache, so that later commands draw from the same one."""
    settings = config.model_dump_json(exclude={"near_duplicate", "pick"})
    digest = hashlib.sha256(f"hierarchy 2 {settings} {seed} {points.matrix.shape}".encode())
    for array in chain([points.rows], row_pieces(points.matrix)):
        digest.update(np.ascontiguousarray(array).data)
    path = entry_path("features", f"{digest.hexdigest()[:32]}.npz")
    # A missing or damaged entry is simply made again.
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(path) as saved:
        parents = [saved[f"level {level}"] for level in range(int(saved["levels"]))]
        for text, record in json.loads(saved["notices"].item()):
            repeat_notice(Notice.from_record(text, record))
        return Hierarchy(parents, saved["distances"], saved["top"])
    with collect_notices() as notices:
        built = build_hierarchy(points, config, seed)
    arrays = {f"level {level}": parents for level, parents in enumerate(built.parents)}
    arrays |= {"distances": built.distances, "top": built.top_centres}
    arrays["notices"] = np.array(json.dumps([(notice, as_notice(notice).record()) for notice in notices]))
    write_entry(path, lambda file: np.savez(file, allow_pickle=False, levels=len(built.parents), **arrays))
    return built
