"""Scoring encoders on a split by the papers' protocols. No head is given a test label."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import notify
from fewsight.core.results import ResultRow
from fewsight.core.seeds import numpy_generator
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.cache import make_root
from fewsight.data.splits import group_keys, label_subset
from fewsight.data.transforms.views import View, ViewsConfig
from fewsight.encoders.base import Encoder
from fewsight.evaluation.held_out import HeldOut, validate
from fewsight.evaluation.rows import Scored, result_rows
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split
from fewsight.heads.base import Head, LabelledFeatures, split_for_tuning
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import head_for
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes

# Tokens lie on disk once whole, once for the rows being fitted, and once more for a label subset.
COPIES_OF_TOKENS = 3


class ScoringProtocol(NamedTuple):
    """A kind of head, and the layer of an encoder that it reads."""

    head: str
    layer: str
    takes_crops: bool = False


PROTOCOLS = {
    "knn": ScoringProtocol("knn", "pooled"),
    "linear": ScoringProtocol("linear", "pooled"),
    "linear-sgd": ScoringProtocol("linear-sgd", "pooled", takes_crops=True),
    "linear-last4": ScoringProtocol("linear-sgd", "last4", takes_crops=True),
    "attentive": ScoringProtocol("attentive", "tokens", takes_crops=True),
}


def protocol_named(name: str, target: Target) -> ScoringProtocol:
    """Return the protocol of this name. Any head's name is one, on the layer that the target reads."""
    return PROTOCOLS.get(name) or ScoringProtocol(name, target.layer)


def checked_protocols(protocols: str | Iterable[str] | None, target: Target | None = None) -> list[str]:
    """Return the names of the protocols, or the default ones. Without a target they are those of classes."""
    target = target or Classes()
    names = [protocols] if isinstance(protocols, str) else list(protocols or target.default_protocols)
    check_known("protocol", names, target.protocols)
    return list(dict.fromkeys(names))


def checked_fractions(fractions: float | Iterable[float] | None) -> list[float]:
    """Return the distinct label fractions from low to high, or 1 alone."""
    shares = sorted({fractions} if isinstance(fractions, int | float) else set(fractions or [1.0]))
    for share in shares:
        if not 0 < share <= 1:
            raise FewsightError(f"The label fraction {share} is not above 0 and at most 1. Write 10% as 0.1.")
    return shares


def obstacle(encoder: Encoder, protocol: str, crops: bool, target: Target | None = None) -> str | None:
    """Return why ``protocol`` cannot score this encoder, or ``None`` if it can."""
    needs = protocol_named(protocol, target or Classes())
    if crops and needs.takes_crops and not encoder.takes_views:
        return "probe.crops needs a backbone that fewsight trained, or random"
    if needs.layer in encoder.layers:
        return None
    if needs.layer == "last4":
        return "it needs a backbone that fewsight trained, or random"
    return "it needs a network's token map"


class _SplitFeatures(NamedTuple):
    train: LabelledFeatures
    validation: LabelledFeatures | None


class _HeldFeatures(NamedTuple):
    encoder: Encoder
    layer: str
    features: np.ndarray


class Scorer:
    """Fits heads on a split's training labels, and scores them on its test set."""

    def __init__(self, split: Split[Any], config: ProbeConfig, seed: int, device: torch.device) -> None:
        if not splits_0_1.in_force():
            # The order of the rows decides a head's batches, and which of equally near neighbours vote.
            split = replace(split, train=split.train.sample(len(split.train)))
        self.split = split
        self.config = config
        self.seed = seed
        self.device = device
        self.target = split.target
        self.test_groups = group_keys(split.test, split.test.group_ids())
        self._held: dict[str, _HeldFeatures] = {}

    @cached_property
    def test_y(self) -> np.ndarray:
        """The test labels, as the target encodes them."""
        return self.split.test.y(self.target)

    def score(
        self,
        encoder: Encoder,
        protocols: Sequence[str] | None = None,
        fractions: Sequence[float] = (1.0,),
        *,
        name: str | None = None,
        k: int | None = None,
    ) -> list[Scored]:
        """Return the test predictions of each protocol, by default the target's, at each label fraction.

        Args:
            name: What the rows call the encoder.
            k: The number of neighbours. Without it, ``probe.k_choices`` are tried on the first encoder.
        """
        name = name or encoder.name
        results = []
        for protocol in self.target.default_protocols if protocols is None else protocols:
            needs = protocol_named(protocol, self.target)
            features = self._split_features(encoder, needs.layer)
            test_features = self._features(encoder, "test", needs.layer)
            if test_features.shape[-1] != features.train.features.shape[-1]:
                raise FewsightError(
                    f"The training features have {features.train.features.shape[-1]} values and the test "
                    f"features {test_features.shape[-1]}. Embed both with the same encoder."
                )
            if protocol == "knn" and k is None and self.config.k_choices:
                self._choose_k(name, encoder, features)
            head = self._head(encoder, needs.head, k)
            for fraction in fractions:
                draws = []
                for fitted in self._fitted(head, features, fraction):
                    draws.append(fitted.scores(test_features))
                note = fitted.note if len(draws) == 1 else f"mean of {len(draws)} label draws"
                results.append(self.of_scores(name, protocol, draws[0], note, fraction, draws[1:]))
        return results

    def of_scores(
        self,
        name: str,
        protocol: str,
        scores: np.ndarray,
        note: str = "",
        label_fraction: float = 1.0,
        further_scores: Sequence[np.ndarray] = (),
    ) -> Scored:
        """Return the test predictions of any model, from its scores of the test images."""
        test = self.split.test
        held_out = self._held_out(scores, further_scores)
        baseline_y = test.y() if self.target.labels_are_names else None
        return Scored(name, protocol, test.name, held_out, note, label_fraction, baseline_y=baseline_y)

    def _held_out(self, scores: np.ndarray, further_scores: Sequence[np.ndarray]) -> HeldOut:
        return HeldOut(scores, self.test_y, self.test_groups, self.target, further_scores)

    def on_validation(self, encoder: Encoder, protocol: str, k: int | None = None) -> HeldOut | None:
        """Return the validation predictions of a head that is fitted without them, if any can be held out.

        This reads nothing of the test split.
        """
        needs = protocol_named(protocol, self.target)
        train, validation = self._split_features(encoder, needs.layer)
        kept, held = split_for_tuning(train, self.target, self.seed, validation)
        if not len(held):
            return None
        fitted = self._head(encoder, needs.head, k).fit(kept, self.target, self.seed)
        return validate(fitted, held, self.target)

    def rows(self, results: Iterable[Scored]) -> list[ResultRow]:
        """Return the result rows, with standard deviations if ``probe.bootstrap`` asks for them."""
        return [row for each in results for row in result_rows(each, None, self.config.bootstrap, self.seed)]

    def write_predictions(self, path: Path, results: Sequence[Scored]) -> None:
        """Write each test image's label and predictions. A label that is no single value is left blank."""
        test = self.split.test
        labels = [label if np.ndim(label) == 0 else None for label in test.labels]
        rows = (
            (each.encoder, each.protocol, *cells)
            for each in results
            for cells in zip(
                test.paths, labels, self.target.predicted_labels(each.held_out.scores), strict=True
            )
        )
        write_csv(path, ("encoder", "protocol", "path", "label", "predicted"), rows)

    def _head(self, encoder: Encoder, kind: str, k: int | None = None, chooses_k: bool = False) -> Head:
        settings = self.config.model_dump() | {"device": self.device, "k": k or self.config.k}
        if not chooses_k:
            del settings["k_choices"]
        return head_for(encoder, make_head(kind, settings))

    def _choose_k(self, name: str, encoder: Encoder, features: _SplitFeatures) -> None:
        """Choose k on this encoder's validation rows, and keep it for every encoder after it."""
        head = self._head(encoder, "knn", chooses_k=True)
        chosen = head.fit(features.train, self.target, self.seed, features.validation).chosen_settings
        self.config = self.config.model_copy(update={**chosen, "k_choices": ()})
        if chosen:
            notify(
                f"On {self.split.train.name}, k = {self.config.k} did best on validation data for {name}, "
                "and is kept for all.",
                kind="k was chosen on validation data",
            )
        else:
            notify(
                f"{self.split.train.name} has too few labels to choose k by, so it stays {self.config.k}.",
                kind="too few labels to choose k",
            )

    def _fitted(self, head: Head, features: _SplitFeatures, fraction: float) -> Iterator[Head]:
        """Yield the head fitted on all the labels, or on each draw of a ``fraction`` of them."""
        train, validation = features
        if fraction == 1:
            yield head.fit(train, self.target, self.seed, validation)
            return
        strata = self.target.strata(train.y)
        if (np.unique(strata, return_counts=True)[1] * fraction < 1 - 1e-9).any():
            kept = "classes" if self.target.labels_are_names else "strata"
            notify(
                f"At label fraction {fraction:g}, {kept} that would get no image keep one.",
                kind="small classes kept one label at a low label fraction",
            )
        for draw in range(self.config.draws):
            rows = label_subset(strata, self.split.train.content_hashes, fraction, self.seed, draw)
            # A validation split holds further labels, which a few-label score must not lean on.
            yield head.fit(train.subset(rows), self.target, self.seed)

    def _split_features(self, encoder: Encoder, layer: str) -> _SplitFeatures:
        split = self.split
        is_for_tuning = split.tuning_rows()
        takes_crops = self.config.crops and encoder.takes_views
        train = LabelledFeatures(
            self._features(encoder, "train", layer),
            split.train.y(self.target),
            self._train_groups,
            is_for_tuning if is_for_tuning.any() else None,
            partial(self._cropped_features, encoder, layer) if takes_crops else None,
        )
        if not len(split.validation):
            return _SplitFeatures(train, None)
        validation = LabelledFeatures(
            self._features(encoder, "validation", layer),
            split.validation.y(self.target),
            split.validation.group_ids(),
        )
        return _SplitFeatures(train, validation)

    @cached_property
    def _train_groups(self) -> np.ndarray:
        return group_keys(self.split.train)

    def _features(self, encoder: Encoder, part: str, layer: str) -> np.ndarray:
        """Return a layer for a part of the split. Only the latest is held, as tokens take much room."""
        held = self._held.get(part)
        if held is None or held.encoder is not encoder or held.layer != layer:
            self._held = {
                name: each for name, each in self._held.items() if each.layer == layer and name != part
            }
            dataset = getattr(self.split, part)
            if layer == "tokens":
                _check_room_for_tokens(encoder, dataset)
            self._held[part] = _HeldFeatures(encoder, layer, encoder.features(dataset, layer))
        return self._held[part].features

    def _cropped_features(self, encoder: Encoder, layer: str, epoch: int) -> np.ndarray:
        """Return a layer for one random resized crop and flip of each training image."""
        images: ImageDataset = self.split.train
        assert encoder.preprocessing is not None
        size = min(encoder.preprocessing.size)
        area = (self.config.crop_area, 1.0)
        view = View(ViewsConfig(jitter=0, grey=0), size, size, area, blur=0, solarise=0)
        crop = partial(view, rng=numpy_generator(self.seed, "probe crops", epoch))
        source_size = max(size, min(2 * size, int(np.median(images.sizes.min(axis=1)))))
        return encoder.features_of_views(images, layer, crop, source_size)


def _check_room_for_tokens(encoder: Encoder, dataset: Dataset) -> None:
    needed = COPIES_OF_TOKENS * len(dataset) * encoder.features(dataset.subset([0]), "tokens").nbytes
    if needed > shutil.disk_usage(make_root()).free:
        raise FewsightError(
            f"The token maps of {len(dataset)} images from {encoder.name} need about "
            f"{needed / 2**30:.0f} GiB of disk, more than the cache has free. Point FEWSIGHT_CACHE "
            "elsewhere, use fewer with --set probe.bank_limit=N, or use another protocol."
        )
