"""What the user gave to ``run``: its settings, the test set, and the images that the search may use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fewsight.core.budget import Budget
from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.numbers import parse_count
from fewsight.data import splits_0_1
from fewsight.data.bands import check_bands, parse_bands
from fewsight.data.folds import groups_per_class
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, GroupColumns, concatenate, load_images_together
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import group_keys, groups_across
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import DEFAULT_MODELS
from fewsight.encoders.loading import encoder_version, is_output_folder
from fewsight.encoders.precision import checked_precision
from fewsight.encoders.preprocessing import checked_fit
from fewsight.evaluation import leaks
from fewsight.evaluation.seen_images import NOTHING_SEEN, is_unseen, seen_not_to_score
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split, split_data
from fewsight.methods.registry import METHODS
from fewsight.targets.base import Target
from fewsight.targets.min_recall import MinRecall, by_class_index, parse_min_recall
from fewsight.training.cost_model import probe_label_limit
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings
from fewsight.workflows.compare.encoders import encoder_specs
from fewsight.workflows.run import policy

_LABEL_FREE_METHOD = "simclr"
_SHARE_WORTH_THINNING = 0.1
_POOL_THAT_SPARES_LABELLED = 0.7
"""The share of the pool that must be left without the labelled images and their groups."""


@dataclass(frozen=True)
class RunSettings:
    """The options of ``run``, checked."""

    training: UserSettings
    """The budget and ``--set``, for every training that they fit."""
    has_recipe: bool
    """Whether the user said how to train, which leaves no choice of candidates."""
    from_scratch: bool
    named_models: list[str]
    """What ``--encoder`` names."""
    max_parameters: float
    bands: tuple[int, ...] | None
    fit: Fit | None
    precision: str
    seed: int
    device: torch.device
    min_recall: dict[str, float]

    @classmethod
    def read(
        cls,
        *,
        budget: str | None,
        from_scratch: bool,
        max_params: float | str | None,
        encoder: str | Path | Sequence[str | Path] | None,
        recipe: str | Path | None,
        bands: str | Sequence[int] | None,
        fit: str | None,
        precision: str,
        seed: int,
        device: str,
        overrides: Overrides,
        min_recall: MinRecall = None,
    ) -> Self:
        """Check the arguments of ``run`` that need no image, and refuse those that contradict each other."""
        dotted_keys = parse_overrides(overrides)
        has_recipe = recipe is not None or "method" in dotted_keys
        training = _training_settings(recipe, budget, dotted_keys, has_recipe)
        if encoder and (from_scratch or has_recipe):
            raise FewsightError(
                "--encoder names outside weights, which a run from scratch cannot use. Drop one."
            )
        if has_recipe and not from_scratch:
            notify(
                "A recipe or method was given, so the run is from scratch.",
                kind="a recipe was given, so the run is from scratch",
            )
        return cls(
            training=training,
            has_recipe=has_recipe,
            from_scratch=from_scratch or has_recipe,
            named_models=encoder_specs(encoder),
            max_parameters=math.inf if max_params is None else parse_count("max-params", max_params),
            bands=parse_bands(bands),
            fit=None if fit is None else checked_fit(fit),
            precision=checked_precision(precision),
            seed=seed,
            device=resolve_device(device),
            min_recall=parse_min_recall(min_recall),
        )

    @property
    def budget(self) -> Budget:
        """That of the whole run."""
        return self.training.budget

    @property
    def models(self) -> list[str]:
        """The pretrained models and output folders to consider, the most promising first."""
        return [] if self.from_scratch else self.named_models or list(DEFAULT_MODELS)

    @property
    def label_free_method(self) -> str:
        """The self-supervised method that the settings name, or else the usual one."""
        return self.training.method if _needs_only_images(self.training) else _LABEL_FREE_METHOD

    @property
    def probes(self) -> ProbeConfig:
        """How the test set is held out and scored."""
        limit = {"probe.bank_limit": probe_label_limit(self.budget)}
        return probe_settings(self.training.with_defaults(limit))

    @property
    def few_labels(self) -> int:
        """Up to how many labels are all cross-validated, where there is no test split."""
        return 0 if "probe.test_fraction" in self.training.settings else policy.FEW_LABELS

    def identity(self) -> dict[str, Any]:
        """Return what must be the same, besides the data, for a run to be resumed or replayed."""
        identity = self.training.identity() | {
            "seed": self.seed,
            "released": self.models,
            "bands": self.bands,
            "max_params": str(self.max_parameters),
        }
        # Release 0.1.0 always stretched, and took no output folder, so its runs have neither of these.
        if self.fit not in (None, "stretch"):
            identity["fit"] = self.fit
        if self.precision != "auto":
            identity["precision"] = self.precision
        if self.min_recall:
            identity["min_recall"] = [f"{name}={recall}" for name, recall in self.min_recall.items()]
        for spec in filter(is_output_folder, self.models):
            identity[f"the weights of {spec}"] = encoder_version(spec)
        return identity


def _training_settings(
    recipe: str | Path | None, budget: str | None, dotted_keys: Mapping[str, Any], has_recipe: bool
) -> UserSettings:
    """Return the user's settings, for the method that they name or whose table they use."""
    for method_type in METHODS.values():
        for key in method_type.label_settings.keys() & dotted_keys.keys():
            raise FewsightError(f"run decides for itself which labels may be trained on. Leave {key} unset.")
    if not has_recipe:
        tables = (key.partition(".")[0] for key in dotted_keys)
        method = next((table for table in tables if table in METHODS), _LABEL_FREE_METHOD)
        return UserSettings.read(method, recipe, budget, None, dotted_keys)
    settings = UserSettings.read(None, recipe, budget, None, dotted_keys)
    if not _needs_only_images(settings):
        raise FewsightError(
            f"run decides for itself when to use {settings.method}. To insist, use fewsight pretrain."
        )
    return settings


def _needs_only_images(settings: UserSettings) -> bool:
    return not (settings.method_type.needs_labels or settings.method_type.needs_teacher)


def read_split(
    given: Mapping[str, Data | None],
    settings: RunSettings,
    group: GroupColumns,
    encoding: str | None,
    folder_0_1: str | Path | None,
) -> tuple[Split[ImageDataset], dict[str, str]]:
    """Load ``data``, ``labelled`` and ``test``, and set a test set aside that no model has learned from.

    Returns the split, and the fingerprint of each data set that was given. ``folder_0_1`` is the run of
    release 0.1.0 that is resumed or replayed, if there is one.
    """
    # That release also ran where labels could not be used, and its folders resume as they began.
    loaded = load_images_together(
        *given.values(), group=group, encoding=encoding, must_use_labels=folder_0_1 is None
    )
    sets = {role: images for role, images in zip(given, loaded, strict=True) if images is not None}
    as_read_today = list(sets.values())
    if folder_0_1 is not None:
        sets = {role: splits_0_1.as_first_read(images, folder_0_1, role) for role, images in sets.items()}
    data = sets["data"]
    labelled = sets.get("labelled")
    test = sets.get("test")
    seen = seen_not_to_score(settings.models, data if labelled is None else labelled, test)
    split = split_data(
        data,
        labelled,
        test,
        settings.probes.test_fraction,
        settings.seed,
        seen,
        as_read_today,
        settings.few_labels,
    )
    if folder_0_1 is None:
        _refuse_unusable_labels(split, has_labelled=labelled is not None)
    for images in (split.train, split.test):
        # This refuses bands that do not convert to the pool's.
        images.with_bands(split.pool.bands)
    check_bands(settings.bands, split.pool.bands)
    return split, {role: images.fingerprint() for role, images in sets.items()}


def _refuse_unusable_labels(split: Split[ImageDataset], has_labelled: bool) -> None:
    """Stop a run that was given labels to learn from, and would end without a predictor."""
    if len(split.train):
        return
    if not split.target.labels_are_names:
        if has_labelled or any(images.is_labelled.any() for images in split.given):
            raise FewsightError(
                "No predictor can be fitted: the training images have no labels that differ. Put labelled "
                "images in the training split, or give them with --labelled."
            )
        return
    classes = sorted({name for images in split.given for name in images.classes})
    if has_labelled or len(classes) > 1:
        raise FewsightError(
            f"No classifier can be fitted: the data have {counted(len(classes), 'class', 'classes')} "
            f"({examples(classes)}), but fewer than two have labelled training images. Put labelled images "
            "of two or more classes in the training split, or give them with --labelled. To train an encoder "
            "alone, use fewsight pretrain."
        )


@dataclass(frozen=True)
class TrainingData:
    """All the images that the search may use."""

    pool: ImageDataset
    """What an encoder may train on. It has no other label than those of ``labelled``."""
    labelled: ImageDataset
    validation: ImageDataset
    """Empty when the labels are few, and cross-validation takes its place."""
    target: Target
    scaling: PixelScaling
    unscorable: np.ndarray
    """The content hashes of the labelled images that a model has learned from, and of their group mates."""
    test_count: int
    """How many test images there are to keep time for."""
    near_duplicates: int
    thinned: int
    """How many unlabelled copies were left out of the pool."""
    unlabelled: ImageDataset
    """The images of the pool that a head may learn from: one of each picture that has no label."""
    linked_groups: Mapping[int, int] = field(default_factory=dict)
    """By content hash, a key that an image shares with all that copies or groups link it to."""
    is_scored_by_folds: bool = False
    """Whether there is no test set, and nested cross-validation takes its place."""
    min_recall: Mapping[int, float] = field(default_factory=dict)
    """By the classes' places in the target."""

    def group_keys(self, images: ImageDataset) -> np.ndarray:
        """Return [n] names for the groups of labelled or ``unlabelled`` images, which hold across the two."""
        if not self.linked_groups:
            return group_keys(images)
        return np.array([self.linked_groups[each] for each in images.content_hashes.tolist()], dtype=np.int64)

    def is_scorable(self, images: ImageDataset) -> np.ndarray:
        """Return [n] bool: whether candidates may be scored on each of these labelled images."""
        return ~np.isin(images.content_hashes, self.unscorable)

    @property
    def has_new_labels(self) -> bool:
        """Whether there is any labelled image that candidates may be scored on."""
        return len(self.validation) > 0 or bool(self.is_scorable(self.labelled).any())


def training_data(split: Split[ImageDataset], settings: RunSettings) -> TrainingData:
    """Set validation images aside where there are enough labels, and leave many copies out of the pool."""
    seen = NOTHING_SEEN
    if len(split.train):
        labels = concatenate([split.train, split.validation]) if len(split.validation) else split.train
        seen = seen_not_to_score(settings.models, labels, None, for_validation=True)
    target = split.target
    is_timed = settings.budget.is_time and not splits_0_1.in_force()
    validation_size = partial(
        policy.validation_size, seconds=settings.budget.amount if is_timed else math.inf
    )
    split = split.with_validation(validation_size, settings.seed, seen)
    pool = _with_labels_of(split.train, split.pool)
    scaling = PixelScaling.fit(pool)
    if splits_0_1.in_force():
        # That release found fewer copies. Its runs planned with, and trained on, those that would go now.
        thinned_pool = Thinned(pool, 0, 0)
        test_count = len(split.test) + split.withdrawn
    else:
        thinned_pool = thinned(pool)
        test_count = len(split.test)
    pool = thinned_pool.pool
    unlabelled = _unlabelled_pictures(pool, split.train)
    is_scored_by_folds = not len(split.test) and 0 < len(split.train) <= settings.few_labels
    is_scored_by_folds &= not splits_0_1.in_force()
    if is_scored_by_folds:
        (others,) = leaks.apart_from([pool], split.train)
        # No network then trains on the images that are scored.
        if len(others) >= max(policy.SMALLEST_POOL, _POOL_THAT_SPARES_LABELLED * len(pool)):
            pool = others
    data = TrainingData(
        pool=pool,
        labelled=split.train,
        validation=split.validation,
        target=target,
        scaling=scaling,
        unscorable=split.train.content_hashes[~is_unseen(split.train, split.given, seen)],
        test_count=test_count,
        near_duplicates=thinned_pool.near_duplicates,
        thinned=thinned_pool.left_out,
        unlabelled=unlabelled,
        linked_groups=_linked_groups([split.train, split.validation], split.pool),
        is_scored_by_folds=is_scored_by_folds,
        min_recall=_checked_min_recall(settings.min_recall, split.train),
    )
    _notify_of_lone_labels(split.train)
    _notify_of_unscorable(data)
    return data


def _unlabelled_pictures(pool: ImageDataset, labelled: ImageDataset) -> ImageDataset:
    """Return one image of each picture that has no label. Copies would only be each other's neighbours."""
    if not len(labelled):
        return pool.subset([])
    (others,) = leaks.apart_from([pool], labelled, groups=False)
    others = others.sample(len(others))
    pictures = others.subset(np.sort(np.unique(others.copies(), return_index=True)[1]))
    # Release 0.1.0 gave its head no smaller pool.
    if splits_0_1.in_force() and len(pictures) + len(labelled) < max(500, 5 * len(labelled)):
        return pool.subset([])
    return pictures


def _linked_groups(labelled: Sequence[ImageDataset], pool: ImageDataset) -> dict[int, int]:
    """Name each group by its lowest content hash: that of a labelled image, if it has any."""
    if splits_0_1.in_force() or not len(labelled[0]):
        return {}
    sets = [*labelled, pool]
    groups = np.concatenate(groups_across(sets))
    hashes = np.concatenate([each.content_hashes for each in sets])
    order = np.lexsort((hashes, np.arange(len(hashes)) >= len(hashes) - len(pool)))
    _, firsts = np.unique(groups[order], return_index=True)
    keys = hashes[order[firsts]].view(np.int64)[np.unique(groups, return_inverse=True)[1]]
    return dict(zip(hashes.tolist(), keys.tolist(), strict=True))


def _lone_classes(labelled: ImageDataset) -> list[str]:
    """Return the classes whose labels are all on one picture or group."""
    if not len(labelled) or not labelled.target.labels_are_names:
        return []
    counts = groups_per_class(labelled.y(), labelled.group_ids())
    return [name for name, count in zip(labelled.classes, counts, strict=True) if count < 2]


def _notify_of_lone_labels(labelled: ImageDataset) -> None:
    lone = _lone_classes(labelled)
    if lone and not splits_0_1.in_force():
        notify(
            "These classes have a label on only one picture or group. The model learns them, but "
            "cross-validation and the probabilities cannot be checked on them. Label more of each",
            kind="classes with one label",
            examples=lone,
        )


def _checked_min_recall(wanted: Mapping[str, float], labelled: ImageDataset) -> dict[int, float]:
    if not wanted:
        return {}
    if not len(labelled) or not labelled.target.labels_are_names:
        raise FewsightError("--min-recall needs images that are labelled with classes. Leave it out.")
    indexed = by_class_index(wanted, labelled.classes)
    for name in set(_lone_classes(labelled)) & {labelled.classes[index] for index in indexed}:
        raise FewsightError(
            f"No threshold can be set for '{name}', as its labels are all on one picture or group. Label "
            "more of it, or leave --min-recall out."
        )
    return indexed


def _notify_of_unscorable(data: TrainingData) -> None:
    if not len(data.unscorable):
        return
    consequence = "Candidates are compared on other images."
    if not data.has_new_labels:
        consequence = (
            "So candidates cannot be compared, and the predictor may be too sure of itself. The test score "
            "is not affected. Add labelled images that are new to it."
        )
    notify(
        f"An encoder was trained on {len(data.unscorable):,} of the labelled training images, or on their "
        f"copies or group mates. {consequence}",
        kind="labelled images not validated on because an encoder was trained on them",
        count=len(data.unscorable),
    )


def _with_labels_of(labelled: ImageDataset, pool: ImageDataset) -> ImageDataset:
    """Return the pool with the labels of ``labelled`` and no others, joined by the images that it lacks."""
    labels = dict(zip(labelled.content_hashes.tolist(), labelled.labels, strict=True))
    pool = replace(pool, labels=[labels.get(each) for each in pool.content_hashes.tolist()])
    lacking = labelled.subset(np.flatnonzero(~np.isin(labelled.content_hashes, pool.content_hashes)))
    return concatenate([pool, lacking.with_bands(pool.bands)]) if len(lacking) else pool


class Thinned(NamedTuple):
    """A pool after :func:`thinned`."""

    pool: ImageDataset
    near_duplicates: int
    left_out: int


def thinned(pool: ImageDataset) -> Thinned:
    """Keep every labelled image and the largest copy of each other picture, if that drops many."""
    is_labelled = pool.is_labelled
    copies = pool.copies()
    hashes = pool.content_hashes
    best_first = np.lexsort((hashes, -pool.sizes.prod(axis=1), ~is_labelled))
    originals = best_first[np.unique(copies[best_first], return_index=True)[1]]

    distinct = pool.distinct_rows()
    near_duplicates = distinct[hashes[distinct] != hashes[originals[copies[distinct]]]]
    # The split has already told of the labelled ones.
    unlabelled = near_duplicates[~is_labelled[near_duplicates]]
    if len(unlabelled):
        notify(
            f"{counted(len(unlabelled), 'unlabelled near-duplicate')} among the training images",
            kind="unlabelled near-duplicates among the training images",
            examples=[f"{pool.paths[row]} ≈ {pool.paths[originals[copies[row]]]}" for row in unlabelled],
        )

    kept = np.union1d(originals, np.flatnonzero(is_labelled))
    left_out = len(pool) - len(kept)
    if left_out < _SHARE_WORTH_THINNING * len(pool) or len(kept) < 2:
        return Thinned(pool, len(near_duplicates), 0)
    notify(
        f"{left_out:,} of the {len(pool):,} training images are unlabelled duplicates or near-duplicates, "
        "so they are left out, and the time goes to the others.",
        kind="unlabelled copies left out of training",
        count=left_out,
    )
    return Thinned(pool.subset(kept), len(near_duplicates), left_out)
