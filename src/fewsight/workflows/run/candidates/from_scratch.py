"""A small network that is trained on the user's images alone, with the labels or without them."""

from typing import Self

from fewsight.core.budget import Budget
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.training.defaults import FEWEST_IMAGES_TO_PROJECT
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import Training, set_up_training
from fewsight.workflows.run.candidates.base import FitContext, Situation
from fewsight.workflows.run.candidates.trained import (
    TrainedCandidate,
    settings_for,
    within_size_limit,
)
from fewsight.workflows.run.policy import FEW_LABELS

_FEATURES_FOR_FEW_LABELS = 256
_KEYS_OF_A_PATCHNET = {f"backbone.{key}" for key in ("size", "normalise", "stride", "readout", "features")}


class SupervisedFromScratch(TrainedCandidate):
    """A network that is trained on the labels by the target's supervised method."""

    kind = "supervised"
    is_supervised = True
    starts_untrained = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it if there are enough labels, unless the user said how to train."""
        resources = situation.resources
        applies = resources.can_train_on_labels and not resources.has_recipe and _is_worth_trying(situation)
        return [cls()] if applies else []

    def training(self, context: FitContext, budget: Budget) -> Training:
        method = context.data.target.supervised_method
        assert method is not None
        labelled = context.data.labelled.with_bands(context.data.pool.bands)
        return _training(_with_patch_net(settings_for(context, method, budget)), labelled, context)


class SelfSupervised(TrainedCandidate):
    """A network that is trained on the whole pool without labels."""

    kind = "self-supervised"
    starts_untrained = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it if most images are unlabelled, or nothing else can be trained."""
        resources = situation.resources
        is_mostly_unlabelled = resources.labelled < 0.5 * resources.pool
        applies = _is_worth_trying(situation) and (is_mostly_unlabelled or not situation.proposed)
        return [cls()] if applies else []

    @classmethod
    def check(cls, context: FitContext) -> None:
        """Set its training up, because every run but one on windows may have to fall back on it."""
        if context.settings.fit != "windows" or not context.settings.models:
            cls().training(context, context.settings.budget)

    def training(self, context: FitContext, budget: Budget) -> Training:
        settings = _with_patch_net(settings_for(context, context.settings.label_free_method, budget))
        if settings.settings.get("backbone.kind") != "patchnet":
            settings = settings_for(context, settings.method, budget, whiten=1.0)
        training = _training(settings, context.data.pool, context)
        config = training.recipe.backbone
        is_plain = (
            config.readout and training.recipe.whiten and len(training.images) >= FEWEST_IMAGES_TO_PROJECT
        )
        if is_plain and settings.auto and 0 < len(context.data.labelled) <= FEW_LABELS:
            # A few labels gain from features that views do not move. With many, kNN loses by them.
            settings = settings.with_defaults({"backbone.features": _FEATURES_FOR_FEW_LABELS})
            return _training(settings, context.data.pool, context)
        return training


def _is_worth_trying(situation: Situation) -> bool:
    """Return whether no pretrained model competes, or the images have more than the three bands it knows."""
    has_pretrained_rival = situation.incumbent is not None or any(each.sources for each in situation.proposed)
    return not has_pretrained_rival or situation.resources.bands > 3


def _with_patch_net(settings: UserSettings) -> UserSettings:
    """Choose that backbone, unless the user's settings or the method imply another."""
    implies_another = settings.method_type.needs_vit or any(
        key.startswith("backbone.") and key not in _KEYS_OF_A_PATCHNET for key in settings.settings
    )
    # A folder of release 0.1.0 must come to the model that it would have come to then.
    if implies_another or not settings.auto or splits_0_1.in_force():
        return settings
    return settings.with_defaults({"backbone.kind": "patchnet"})


def _training(settings: UserSettings, images: ImageDataset, context: FitContext) -> Training:
    training = set_up_training(
        settings,
        images,
        context.data.target,
        seed=context.settings.seed,
        device=context.settings.device,
        fit=context.settings.fit,
        scaling=context.data.scaling,
    )
    return within_size_limit(training, context)
