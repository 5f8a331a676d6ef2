"""What the user gave to ``run``: its settings, and its images with the test set apart."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from fewsight.core.budget import Budget
from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.numbers import parse_count
from fewsight.data import splits_0_1
from fewsight.data.bands import check_bands, parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_images_together
from fewsight.data.structure import GroupColumns, Order, Structure, Titles, Values
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import DEFAULT_MODELS
from fewsight.encoders.loading import encoder_version, is_output_folder
from fewsight.encoders.precision import checked_precision
from fewsight.encoders.preprocessing import checked_fit
from fewsight.evaluation.earlier_sides import EarlierSides
from fewsight.evaluation.label_faults import can_learn_from, constant_target, refuse_too_little
from fewsight.evaluation.seen_images import seen_not_to_score
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split, split_data
from fewsight.methods.registry import METHODS
from fewsight.targets.anomalies import USUAL_FALSE_ALARMS, Anomalies, checked_false_alarms
from fewsight.targets.classes import Classes
from fewsight.targets.masks import Masks
from fewsight.targets.min_recall import MinRecall, parse_min_recall
from fewsight.training.cost_model import probe_label_limit
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings
from fewsight.workflows.compare.encoders import encoder_specs
from fewsight.workflows.run import policy

LABEL_FREE_METHOD = "simclr"


@dataclass(frozen=True)
class RunOptions:
    """The options of ``run`` that are not data or folders, as they were given."""

    budget: str | None = None
    from_scratch: bool = False
    max_params: float | str | None = None
    min_recall: MinRecall = None
    encoder: str | Path | Sequence[str | Path] | None = None
    recipe: str | Path | None = None
    group: GroupColumns = None
    group_pattern: str | None = None
    batch: str | None = None
    channel_pattern: str | None = None
    z: str | None = None
    task: str | None = None
    column: Titles = None
    order: Order = None
    masks: str | Path | None = None
    void: Values = None
    normal: Values = None
    false_alarms: float | str | None = None
    bands: str | Sequence[int] | None = None
    fit: str | None = None
    encoding: str | None = None
    precision: str = "auto"
    seed: int = 0
    device: str = "auto"
    settings: Overrides = None

    @property
    def structure(self) -> Structure:
        """Those that say how the data are read."""
        task = Anomalies.kind if self.task is None and self.false_alarms is not None else self.task
        return Structure.of(
            self.group,
            self.group_pattern,
            self.batch,
            self.channel_pattern,
            self.z,
            task,
            self.column,
            self.order,
            self.masks,
            self.void,
            self.normal,
        )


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
    false_alarms: float
    structure: Structure
    encoding: str | None
    start: str | None = None
    """In an update: the folder whose trained encoder takes the place of all other models."""

    @classmethod
    def read(cls, options: RunOptions) -> Self:
        """Check the arguments of ``run`` that need no image, and refuse those that contradict each other."""
        dotted_keys = parse_overrides(options.settings)
        has_recipe = options.recipe is not None or "method" in dotted_keys
        training = _training_settings(options.recipe, options.budget, dotted_keys, has_recipe)
        if options.encoder and (options.from_scratch or has_recipe):
            raise FewsightError(
                "--encoder names outside weights, which a run from scratch cannot use. Drop one."
            )
        if options.false_alarms is not None and options.structure.task != Anomalies.kind:
            raise FewsightError(
                f"--false-alarms is for --task anomaly, and not {options.structure.task}. For classes, "
                "--min-recall sets a threshold."
            )
        if has_recipe and not options.from_scratch:
            notify(
                "A recipe or method was given, so the run is from scratch.",
                kind="a recipe was given, so the run is from scratch",
            )
        return cls(
            training=training,
            has_recipe=has_recipe,
            from_scratch=options.from_scratch or has_recipe,
            named_models=encoder_specs(options.encoder),
            max_parameters=math.inf
            if options.max_params is None
            else parse_count("max-params", options.max_params),
            bands=parse_bands(options.bands),
            fit=None if options.fit is None else checked_fit(options.fit),
            precision=checked_precision(options.precision),
            seed=options.seed,
            device=resolve_device(options.device),
            min_recall=parse_min_recall(options.min_recall),
            false_alarms=checked_false_alarms(options.false_alarms),
            structure=options.structure,
            encoding=options.encoding,
        )

    @property
    def budget(self) -> Budget:
        """That of the whole run."""
        return self.training.budget

    @property
    def models(self) -> list[str]:
        """The pretrained models and output folders to consider, the most promising first."""
        return self._asked_models if self.start is None else [self.start]

    @property
    def _asked_models(self) -> list[str]:
        return [] if self.from_scratch else self.named_models or list(DEFAULT_MODELS)

    @property
    def label_free_method(self) -> str:
        """The self-supervised method that the settings name, or else the usual one."""
        return self.training.method if _needs_only_images(self.training) else LABEL_FREE_METHOD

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
            "released": self._asked_models,
            "bands": self.bands,
            "max_params": str(self.max_parameters),
        }
        # The runs of release 0.1.0 have none of these.
        if self.fit is not None:
            identity["fit"] = self.fit
        if self.precision != "auto":
            identity["precision"] = self.precision
        if self.min_recall:
            identity["min_recall"] = [f"{name}={recall}" for name, recall in self.min_recall.items()]
        if self.false_alarms != USUAL_FALSE_ALARMS:
            identity["false_alarms"] = self.false_alarms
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
        method = next((table for table in tables if table in METHODS), LABEL_FREE_METHOD)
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
    folder_0_1: str | Path | None,
    earlier_sides: Callable[[Mapping[str, ImageDataset]], EarlierSides] | None = None,
) -> tuple[Split[ImageDataset], dict[str, ImageDataset]]:
    """Load ``data``, ``labelled`` and ``test``, and set a test set aside that no model has learned from.

    Returns the split, and each data set that was given. ``folder_0_1`` is the run of release 0.1.0 that is
    resumed or replayed, if there is one.
    """
    # That release also ran where labels could not be used, and its folders resume as they began.
    loaded = load_images_together(
        *given.values(),
        structure=settings.structure,
        encoding=settings.encoding,
        must_use_labels=folder_0_1 is None,
        takes_patch_tasks=folder_0_1 is None,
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
        None if earlier_sides is None else earlier_sides(sets),
    )
    if folder_0_1 is None:
        _refuse_unusable_labels(
            split, has_labelled=labelled is not None, is_named=bool(settings.structure.column)
        )
    for images in (split.train, split.test):
        # This refuses bands that do not convert to the pool's.
        images.with_bands(split.pool.bands)
    check_bands(settings.bands, split.pool.bands)
    return split, sets


def _refuse_unusable_labels(split: Split[ImageDataset], has_labelled: bool, is_named: bool) -> None:
    """Stop a run that was given labels to learn from, and would end without a predictor."""
    if len(split.train):
        refuse_too_little(split.train, split.target.fewest_groups)
        return
    if split.target.kind == Masks.kind:
        raise FewsightError(
            "No model can be fitted: the training images have no masks, or those show a single class. Paint "
            "two or more classes, such as an object and its background, in images of the training split."
        )
    if split.target.kind != Classes.kind:
        for images in split.given:
            if images.is_labelled.any() and not can_learn_from(images):
                raise FewsightError(constant_target(images))
        if has_labelled or any(images.is_labelled.any() for images in split.given):
            raise FewsightError(
                "No predictor can be fitted: the training images have no labels that differ. Put labelled "
                "images in the training split, or give them with --labelled."
            )
        return
    if is_named and len(split.given[0].classes) == 1:
        raise FewsightError(constant_target(split.given[0]))
    classes = sorted({name for images in split.given for name in images.classes})
    if has_labelled or len(classes) > 1:
        raise FewsightError(
            f"No classifier can be fitted: the data have {counted(len(classes), 'class', 'classes')} "
            f"({examples(classes)}), but fewer than two have labelled training images. Put labelled images "
            "of two or more classes in the training split, or give them with --labelled. To train an encoder "
            "alone, use fewsight pretrain."
        )
