"""Finds the kinds of view that destroy the labels, as a flip does to arrows, before anything is trained.

Probes on an untrained network and on raw pixels are cross-validated on the training labels: first on the
images as they are, and then with one kind of change. They learn from changed images too, so they lose only
where a changed image no longer shows its label, and not because it looks new.

With a few labels that loss is seldom significant. Going without flips costs little, and keeping them can
cost everything. So flips are also dropped if probes that never saw a mirror image get those wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from fewsight.core.messages import notify
from fewsight.core.results import LEVEL
from fewsight.core.seeds import numpy_generator
from fewsight.data import splits_0_1
from fewsight.data.folds import Fold, folds_of, stratified_assignment
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import group_keys, label_subset
from fewsight.data.transforms.tensors import unit_images
from fewsight.data.transforms.views import View, ViewsConfig
from fewsight.encoders.network import NetworkEncoder, untrained_encoder
from fewsight.encoders.preprocessing import batch_rows
from fewsight.evaluation.held_out import FOLDS, HeldOut, cross_validate, weigh
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.nn.backbone import BackboneConfig
from fewsight.training.setup import Training

_FEWEST_LABELS = 20
_MOST_LABELS = 400
_LARGEST_SIDE = 40
_SIDE_OF_PIXELS = 16
_IMAGES_AT_ONCE = 100
# Six kinds are tried, each against the luckier of two probes.
_LEVEL = LEVEL / 12
# Times the lead. A probe that was only lucky loses about all of it, and one that is misled about twice that.
_TOLERATED_LOSS_ON_MIRROR_IMAGES = 1.25
_NETWORK = 0
"""The place of its probe, before that on pixels."""


class _Change(NamedTuple):
    """One kind of change that views make."""

    without: Mapping[str, Any]
    """The keys of ``views`` that leave it out."""
    tolerated_loss: float
    """The share of the probes' lead over the baseline that it may cost."""
    tried_with: Mapping[str, Any] = {}
    """Settings that make it show in the check."""
    shifts: bool = False
    """Whether it moves things, which defeats a probe on pixels even where the label can still be seen."""


# Flips and turns keep every detail, so they cost nothing unless the label depends on them. The others always
# cost weak probes something, and are what training learns from.
_CHANGES = {
    "flips": _Change({"flip": 0.0}, 0.05),
    "quarter turns": _Change({"quarter_turns": False}, 0.05),
    "crops": _Change({"global_area": (1.0, 1.0), "aspect": (1.0, 1.0), "pad": 0.0}, 0.4, shifts=True),
    "changes of brightness and contrast": _Change({"brightness": 0.0, "contrast": 0.0}, 0.3),
    "changes of saturation and hue": _Change({"saturation": 0.0, "hue": 0.0}, 0.3),
    "greyscale": _Change({"grey": 0.0}, 0.7, tried_with={"grey": 1.0}),
}
_NO_CHANGE = {key: value for change in _CHANGES.values() for key, value in change.without.items()}
# A convolutional net reads whole images at the magnification of its crops.
_WITHOUT_CROPS = {"views.global_size": 0, "views.local_area": (1.0, 1.0)}


def destructive_views(training: Training, labelled: ImageDataset) -> list[str]:
    """Return the kinds of change in the default views that hide the labels. Those that were set stay."""
    user_settings = training.user_settings
    # A folder of release 0.1.0 goes on with the views that it began with.
    if not user_settings.auto or splits_0_1.in_force():
        return []
    if len(labelled) < _FEWEST_LABELS or training.target.layer != "pooled":
        return []
    views = training.recipe.views.model_dump()
    probes = _Probes(training, _sample(labelled, training))
    found = []
    for name, change in _CHANGES.items():
        own = {key: views[key] for key in change.without}
        is_set = any(f"views.{key}" in user_settings.settings for key in own)
        if own != change.without and not is_set:
            settings = {**own, **change.tried_with, "jitter": views["jitter"]}
            if probes.all_fail_on(settings, change) or ("flip" in own and probes.all_fail_on_mirror_images()):
                found.append(name)
    return found


def without_views(training: Training, kinds: Sequence[str]) -> Training:
    """Return the training without the kinds of change that :func:`destructive_views` found, and say so."""
    if not kinds:
        return training
    notify(
        "Held-out training labels can no longer be told after these changes, so the views leave them out: "
        f"{'; '.join(kinds)}.",
        kind="views that destroy the labels were dropped",
        count=len(kinds),
    )
    settings = {f"views.{key}": value for kind in kinds for key, value in _CHANGES[kind].without.items()}
    if "crops" in kinds:
        settings |= {
            key: v for key, v in _WITHOUT_CROPS.items() if key not in training.user_settings.settings
        }
    return training.with_settings(settings)


def _sample(labelled: ImageDataset, training: Training) -> ImageDataset:
    """Return some of the labelled images, in an order that depends on their content alone."""
    share = min(1.0, _MOST_LABELS / len(labelled))
    strata = training.target.strata(labelled.y(training.target))
    sample = labelled.subset(label_subset(strata, labelled.content_hashes, share, training.seed))
    return sample.sample(len(sample))


def _beats_baseline(held_out: HeldOut) -> bool:
    metric = held_out.metric
    _, low, high = held_out.interval()
    return all(metric.gain(limit - metric.baseline(held_out.y)) > 0 for limit in (low, high))


@dataclass(frozen=True)
class _Probes:
    """Two probes that cost no training: on an untrained network, and on raw pixels."""

    training: Training
    images: ImageDataset

    def all_fail_on(self, settings: Mapping[str, Any], change: _Change) -> bool:
        """Return whether no probe comes near the best score on unchanged images, under these views."""
        able = self._able
        if not able:
            return False
        if change.shifts and _NETWORK in able:
            able = {_NETWORK: able[_NETWORK]}
        best = min(able.values(), key=lambda clean: clean.loss)
        metric = best.metric
        tolerated = change.tolerated_loss * metric.gain(best.value() - metric.baseline(best.y))
        features = self._features(settings)
        for place in able:
            changed = self._held_out(features[place])
            if metric.gain(best.value() - changed.value()) <= tolerated:
                return False
            evidence = weigh(best, changed)
            if not evidence.is_better or evidence.p >= _LEVEL:
                return False
        return True

    def all_fail_on_mirror_images(self) -> bool:
        """Return whether probes that learn from unchanged images do worse than guessing on mirrored ones."""
        if not self._able:
            return False
        target = self.training.target
        y = self.images.y(target)
        groups = group_keys(self.images)
        assignment = stratified_assignment(target.strata(y), groups, FOLDS, self.training.seed)
        # The mirror images follow the others, and are only ever held out.
        folds = [Fold(train, test + len(y)) for train, test in folds_of(assignment)]
        mirrored = self._features({"flip": 1.0})
        for place, clean in self._able.items():
            features = np.concatenate([self._unchanged[place], mirrored[place]])
            both = LabelledFeatures(features, np.concatenate([y, y]), np.tile(groups, 2))
            scores = cross_validate(make_head(target.head), both, target, self.training.seed, repeats=[folds])
            loss = clean.value() - scores.subset(np.arange(len(y), len(both))).value()
            metric = clean.metric
            lead = clean.value() - metric.baseline(y)
            if metric.gain(loss) <= _TOLERATED_LOSS_ON_MIRROR_IMAGES * metric.gain(lead):
                return False
        return True

    @cached_property
    def _unchanged(self) -> tuple[np.ndarray, np.ndarray]:
        return self._features({})

    @cached_property
    def _able(self) -> dict[int, HeldOut]:
        """The probes that can tell the labels, by their places. Only they can tell what destroys them."""
        clean = map(self._held_out, self._unchanged)
        return {place: each for place, each in enumerate(clean) if _beats_baseline(each)}

    @cached_property
    def _network(self) -> NetworkEncoder:
        training = self.training
        config = BackboneConfig(kind="conv", size=min(_LARGEST_SIDE, training.recipe.backbone.size))
        network = untrained_encoder(
            "untrained", config, training.scaling, training.seed, training.device, training.fit
        )
        return network.with_fitted_statistics(self.images)

    def _features(self, settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return the network's features and the pixels, of one view of each image."""
        preprocessing = self._network.preprocessing
        side = preprocessing.size[0]
        config = ViewsConfig(**{**_NO_CHANGE, **settings})
        view = View(config, side, side, config.global_area, blur=0, solarise=0)
        store = preprocessing.adapt(self.images).store(side, preprocessing.fit)
        rng = numpy_generator(self.training.seed, "view check")
        pooled = []
        pixels = []
        for rows in batch_rows(len(store), _IMAGES_AT_ONCE):
            views = view(unit_images(store.take(rows), preprocessing.scaling, self.training.device), rng)
            pooled.append(self._network.encode_views(views).pooled)
            pixels.append(functional.interpolate(views.cpu(), _SIDE_OF_PIXELS, mode="area").flatten(1))
        return torch.cat(pooled).cpu().numpy(), torch.cat(pixels).numpy()

    def _held_out(self, features: np.ndarray) -> HeldOut:
        target = self.training.target
        data = LabelledFeatures(features, self.images.y(target), group_keys(self.images))
        return cross_validate(make_head(target.head), data, target, self.training.seed)
