"""The unlabelled images that a candidate's head learns from: as many as there is time for, if they suit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.core.messages import counted, notify, progress, without_progress
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.heads.blocks import column_factors, mean_and_spread, usual_weighting
from fewsight.heads.neighbour_graph import unit
from fewsight.workflows.run import policy
from fewsight.workflows.run.fitting import FittedEncoder, Validator
from fewsight.workflows.run.plan import Plan
from fewsight.workflows.run.policy import Resources

STRAYS_FILE = "strays.csv"
_FIRST_INSTALMENT = 100
_SMALLEST_INSTALMENT = 16
_INSTALMENT_SECONDS = 4.0
_QUICKEST_BELIEVED = 0.6
"""As a share of the planned time. Features that were in the cache say nothing of those that are not."""
_LABELS_COMPARED = 100
_NEIGHBOURS_COMPARED = 3
_FOREIGN_ABOVE = 0.8
_SHARE_WORTH_NAMING = 0.05


@dataclass(frozen=True)
class PoolSupply:
    """Gives candidates their share of the unlabelled images."""

    validator: Validator
    resources: Resources
    plan: Plan

    def for_incumbent(self, fitted: FittedEncoder, key: str, kept_back: float) -> FittedEncoder:
        """Return the best frozen candidate with all the unlabelled images that it can embed in time."""
        resources = self.resources
        wanted = policy.wanted_unlabelled(resources)
        if not wanted or resources.is_short or splits_0_1.in_force():
            return fitted
        if self._is_foreign(fitted):
            return replace(fitted, is_pool_foreign=True)
        if resources.pace is None or resources.validation:
            count = policy.affordable_unlabelled(resources, fitted.flops, policy.FROZEN_SHARE_FOR_POOL)
        else:
            count = self.plan.recall(f"pool/{key}", lambda: self._embed_in_time(fitted, wanted, kept_back))
        return self._with_pool(fitted, count)

    def for_challenger(self, fitted: FittedEncoder) -> FittedEncoder:
        """Return a trained candidate with the unlabelled images that its training left time for."""
        return fitted if splits_0_1.in_force() else self.within_share(fitted)

    def within_share(self, fitted: FittedEncoder) -> FittedEncoder:
        """Return a candidate with the unlabelled images that it can embed in a small share of the time."""
        count = policy.affordable_unlabelled(self.resources, fitted.flops)
        if count and self._is_foreign(fitted):
            return replace(fitted, is_pool_foreign=True)
        return self._with_pool(fitted, count)

    def _with_pool(self, fitted: FittedEncoder, count: int) -> FittedEncoder:
        if count < policy.fewest_unlabelled(self.resources):
            return fitted
        return replace(fitted, unlabelled=self.validator.data.unlabelled.sample(count))

    def _embed_in_time(self, fitted: FittedEncoder, wanted: int, kept_back: float) -> int:
        """Embed the pool a few seconds' worth at a time, and return how many images there was time for."""
        resources = self.resources
        images = self.validator.data.unlabelled.sample(wanted)
        planned = resources.throughput.embedding_seconds(fitted.flops, 1)
        each = planned
        done = min(wanted, _FIRST_INSTALMENT)
        with progress("Embedding the unlabelled images", wanted) as advance, without_progress():
            advance(done)
            while done < wanted:
                started = self.plan.spent()
                closing = kept_back + policy.graph_seconds(resources, done)
                affordable = int((resources.seconds - started - closing) / each) - resources.test
                count = min(
                    wanted - done, affordable // 2, _SMALLEST_INSTALMENT + int(_INSTALMENT_SECONDS / each)
                )
                if count < min(_SMALLEST_INSTALMENT, wanted - done):
                    break
                fitted.encoder.features(images.subset(np.arange(done, done + count)), resources.target.layer)
                each = max((self.plan.spent() - started) / count, _QUICKEST_BELIEVED * planned)
                done += count
                advance(count)
        return done

    def _is_foreign(self, fitted: FittedEncoder) -> bool:
        """Return whether the pool holds another kind of image than the labelled ones."""
        data = self.validator.data
        labelled = self.validator.sample(_LABELS_COMPARED)
        encoder = fitted.encoder.unwhitened()
        pool = encoder.features(data.unlabelled.sample(_FIRST_INSTALMENT))
        apart = separation(encoder.features(labelled), data.group_keys(labelled), pool, encoder.blocks)
        return apart > _FOREIGN_ABOVE


def separation(
    labelled: np.ndarray, groups: np.ndarray, pool: np.ndarray, blocks: Sequence[FeatureBlock]
) -> float:
    """Return about 0 if the labelled images mix with the pool, and 1 if they keep wholly to themselves.

    It is the share of their nearest neighbours, from other groups, that are labelled, beyond chance.
    """
    both = np.concatenate([labelled, pool])
    mean, spread = mean_and_spread(both)
    points = unit((both - mean) * column_factors(spread, usual_weighting(blocks, len(mean))))
    cosines = points[: len(labelled)] @ points.T
    is_own_group = groups[:, None] == groups
    cosines[:, : len(labelled)][is_own_group] = -np.inf
    others = (~is_own_group).sum(axis=1)
    nearest = np.argsort(-cosines, axis=1)[:, : np.clip(others.min(), 1, _NEIGHBOURS_COMPARED)]
    by_chance = (others / (others + len(pool))).mean()
    return float(((nearest < len(labelled)).mean() - by_chance) / (1 - by_chance))


def named_strays(pool: ImageDataset, is_stray: np.ndarray) -> list[str]:
    """Give notice of the images of the pool that fit no class and return their paths, unless they are few."""
    if is_stray.mean() < _SHARE_WORTH_NAMING:
        return []
    paths = sorted(pool.subset(np.flatnonzero(is_stray)).paths)
    notify(
        "Part of the pool fits no class, and was not learned from. It may hold a class that has no labels, "
        f"or kinds of a class that no label shows. {STRAYS_FILE} lists these {len(paths):,} of "
        f"{counted(len(pool), 'unlabelled image')}. Look at them, and label some",
        kind="unlabelled images that fit no class",
        examples=paths,
    )
    return paths
