"""What the candidates that train a network share: their settings, and the limit on their size."""

from abc import abstractmethod
from dataclasses import replace

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.encoders.model_facts import ModelFacts
from fewsight.nn.backbone import STAGED_KINDS, BackboneConfig
from fewsight.nn.build import parameter_count
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import Training
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder

_NARROWEST = 8


class TrainedCandidate(Candidate):
    """A candidate that is one training."""

    stage = "training"

    @abstractmethod
    def training(self, context: FitContext, budget: Budget) -> Training:
        """Return its training, ready to run."""

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        return turn.train(self.training(context, turn.budget))


def models_by_promise(situation: Situation) -> list[ModelFacts]:
    """Return the models that can be had, with those of the incumbent first."""
    sources = () if situation.incumbent is None else situation.incumbent.sources
    leading = {source.model.name for source in sources}
    return sorted(situation.models, key=lambda model: model.name not in leading)


def should_learn_from_pool(situation: Situation) -> bool:
    """Return whether most images are unlabelled, or nothing can be trained on the labels alone."""
    has_supervised = any(candidate.is_supervised for candidate in situation.proposed)
    return situation.resources.is_mostly_unlabelled or not has_supervised


def settings_for(context: FitContext, method: str, budget: Budget, whiten: float = 0.0) -> UserSettings:
    """Return those of the user's settings that apply to ``method``, over the defaults of ``run``."""
    settings = context.settings.training.for_method(method, budget)
    if not settings.auto:
        return settings
    defaults = {"whiten": whiten} if whiten else {}
    return settings.with_defaults(defaults | {"speed.checkpoint_seconds": 30.0})


def settings_for_pretrained(context: FitContext, method: str, budget: Budget) -> UserSettings:
    """Return those settings without the user's backbone, which is meant for networks that start untrained."""
    settings = settings_for(context, method, budget)
    kept = {key: value for key, value in settings.settings.items() if not key.startswith("backbone.")}
    return replace(settings, settings=kept)


def within_size_limit(training: Training, context: FitContext) -> Training:
    """Return the training with its default backbone narrowed to fit ``--max-params``.

    A backbone that the user set is refused, and never changed.
    """
    recipe = training.recipe
    user_settings = training.user_settings
    is_set_by_user = bool({"backbone.stages", "backbone.width"} & user_settings.settings.keys())
    may_narrow = user_settings.auto and not is_set_by_user
    config = recipe.backbone
    while True:
        count = parameter_count(config, context.data.pool.bands, bool(recipe.whiten))
        if count <= context.settings.max_parameters:
            break
        narrower = _narrower(config) if may_narrow else config
        if narrower == config:
            raise FewsightError(
                f"--max-params is {context.settings.max_parameters:,.0f}, and the "
                f"{'smallest' if may_narrow else 'chosen'} backbone has {count:,} parameters. Raise the "
                "limit, or set a smaller backbone."
            )
        config = narrower
    if config == recipe.backbone:
        return training
    if config.kind in STAGED_KINDS:
        readout = {"backbone.readout": config.readout} if config.readout != recipe.backbone.readout else {}
        return training.with_settings({"backbone.stages": config.stages} | readout)
    return training.with_settings({"backbone.width": config.width})


def _narrower(config: BackboneConfig) -> BackboneConfig:
    """Return the backbone with its widest stage one step narrower, or itself if it cannot be narrowed."""

    def reduced(width: int) -> int:
        # Steps of 16 keep vector registers full, for as long as they can.
        return max(_NARROWEST, width - (16 if width > 32 else _NARROWEST))

    if config.kind == "vit":
        return config.model_copy(update={"width": reduced(config.width), "heads": 1})
    if config.kind not in STAGED_KINDS:
        return config
    if max(config.readout, default=0) > 1:
        # The projection of a grid has most of the weights.
        return config.model_copy(update={"readout": (1,) * len(config.stages)})
    widest = max(width for width, _ in config.stages)
    stages = tuple((reduced(width) if width == widest else width, layers) for width, layers in config.stages)
    return config.model_copy(update={"stages": stages})
