"""Several layers of several pretrained models, as they are. It is the default, which others have to beat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from fewsight.encoders.fusion import FusedEncoder, size_for_texture
from fewsight.encoders.model_facts import ModelFacts
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.candidates.detailed import Detailed
from fewsight.workflows.run.candidates.frozen import Frozen
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel
from fewsight.workflows.run.policy import Resources

_MOST_PARTS = 3
_MOST_NAMED_PARTS = 4
# A convolutional net beside a ViT adds colour and texture, for which a small input is enough.
# Larger inputs gain more than further unlabelled images do, once there are this many of those.
_UNLABELLED_BEFORE_SIZE = 400
_UNLABELLED_BEFORE_MODELS = 2000
_SHARE_OF_TIME_WITH_FEW_LABELS = 0.9


@dataclass(frozen=True)
class Fused(Candidate):
    """The first model at the largest size that fits, with the others that there is time for."""

    within: tuple[int, ...] = ()
    """For a quicker form of the default: which of its parts are kept."""
    is_second: bool = False
    """Whether another fusion is the default."""

    kind = "fused"

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose the fusion and then each of its parts alone, which costs no further embedding."""
        resources = situation.resources
        if not resources.may_fuse or not resources.can_compare or resources.target.fused_head is None:
            return []
        # Where time is too short for that, the earlier layers of whatever fits still cost nothing.
        sources = affordable_fusion(resources, situation.models) or next(
            (each.sources for each in Frozen.propose(situation)), ()
        )
        sources = cls._leaving_time_for_detail(sources, situation)
        # Channels have no one picture that a model was trained on, unless the user has named its colours.
        other = affordable_channels(resources, situation.models)
        if other and not (resources.has_named_bands and sources):
            sources, other = other, sources
        if not sources or (len(sources) == 1 and not sources[0].model.is_resizable):
            return []
        subsets: list[tuple[int, ...]] = (
            [(index,) for index in range(len(sources))] if len(sources) > 1 else []
        )
        subsets += [(0, 1)] if len(sources) > 2 else []
        derived = [cls(tuple(sources[index] for index in kept), kept) for kept in subsets]
        fusions = [cls(sources), *derived]
        is_new = bool(other) and all(other != each.sources for each in fusions)
        return [*fusions, cls(other, is_second=True)] if is_new else fusions

    @classmethod
    def _leaving_time_for_detail(
        cls, sources: tuple[SizedModel, ...], situation: Situation
    ) -> tuple[SizedModel, ...]:
        """Drop a third model that would crowd out the finer view, which gains more where it gains at all."""

        def allows_detail(parts: tuple[SizedModel, ...]) -> bool:
            return bool(Detailed.propose(replace(situation, proposed=(cls(parts),))))

        if len(sources) < 3 or situation.resources.has_named_models or allows_detail(sources):
            return sources
        return sources[:2] if allows_detail(sources[:2]) else sources

    @property
    def is_default(self) -> bool:
        return not self.within and not self.is_second

    @property
    def is_derived(self) -> bool:
        return bool(self.within)

    @property
    def name(self) -> str:
        return f"fused layers of {' + '.join(source.name for source in self.sources)}"

    def screening_seconds(self, resources: Resources) -> float:
        return 0.0 if self.within else super().screening_seconds(resources)

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        if not self.within:
            return FittedEncoder(fusion_of(self.sources, context))
        assert turn.leader is not None
        parts = [turn.leader.encoder.parts[index] for index in self.within]
        return FittedEncoder(FusedEncoder(parts, texture_roles(self.sources)), slowness=turn.leader.slowness)


def fusion_of(sources: Sequence[SizedModel], context: FitContext) -> FusedEncoder:
    """Return the fusion of these models. Whitened features would hide an output folder's earlier layers."""
    parts = [context.loader.load(source).unwhitened() for source in sources]
    return FusedEncoder(parts, texture_roles(sources))


def texture_roles(sources: Sequence[SizedModel]) -> list[bool]:
    """Return whether each model is there for its colour and texture."""
    return [is_for_texture(source.model, sources[0].model) for source in sources]


def is_for_texture(model: ModelFacts, lead: ModelFacts) -> bool:
    """Return whether a model would add colour and texture to this first one."""
    return model.is_convolutional and not lead.is_convolutional


def affordable_fusion(resources: Resources, models: Sequence[ModelFacts]) -> tuple[SizedModel, ...]:
    """Return the parts of the best fusion within the time and the limit on parameters, or none."""
    models = [model for model in models if model.parameter_count <= resources.max_parameters]
    if not models:
        return ()
    lead, *others = models

    companions = [model for model in others if is_for_texture(model, lead)][:1]
    # Without its companion, the first model is the last resort.
    pairs = [
        (SizedModel(lead, size), *(sized_for_texture(model, size) for model in beside))
        for beside in (companions, [])
        for size in lead.flops
    ]
    # Where most of the time would go to scoring, more labels gain more than larger inputs do.
    options = [
        (pair, labels) for labels in (_ample_labels(resources), resources.fewest_labels) for pair in pairs
    ]
    chosen = next(
        (pair for pair, labels in options if _fits(resources, pair, labels, _UNLABELLED_BEFORE_SIZE)), ()
    )
    if not chosen or chosen[0].size < max(lead.flops):
        return chosen
    most_parts = _MOST_NAMED_PARTS if resources.has_named_models else _MOST_PARTS
    for model in [model for model in others if model not in companions][: most_parts - len(chosen)]:
        larger = (*chosen, SizedModel(model, max(model.flops)))
        if _fits(resources, larger, resources.labelled, _UNLABELLED_BEFORE_MODELS):
            chosen = larger
    return chosen


def affordable_channels(resources: Resources, models: Sequence[ModelFacts]) -> tuple[SizedModel, ...]:
    """Return the best fusion in time of the first model on the whole image, and models on each channel."""
    models = [model for model in models if model.is_resizable and model.is_trainable]
    if not resources.are_channels or not models:
        return ()
    lead = models[0]
    textures = [model.on_each_of(resources.bands) for model in models if is_for_texture(model, lead)][:1]
    on_each = lead.on_each_of(resources.bands)
    fusions = [
        (
            SizedModel(lead, size),
            SizedModel(on_each, size),
            *(sized_for_texture(model, size) for model in beside),
        )
        for beside in (textures, [])
        for size in lead.flops
    ]
    labels = _ample_labels(resources)
    return next((each for each in fusions if _fits(resources, each, labels, _UNLABELLED_BEFORE_SIZE)), ())


def _ample_labels(resources: Resources) -> int:
    return min(resources.labelled, max(resources.fewest_labels, resources.validation + resources.test))


def _fits(resources: Resources, sources: Sequence[SizedModel], labels: int, unlabelled: int) -> bool:
    if sum(source.model.parameter_count for source in sources) > resources.max_parameters:
        return False
    flops = sum(resources.frozen_flops(*source) for source in sources)
    seconds = sum(resources.loading_seconds(source.model) for source in sources)
    seconds += resources.scoring_seconds(flops, labels)
    if resources.validation:
        return seconds <= resources.frozen_seconds
    seconds += resources.throughput.embedding_seconds(
        flops, min(unlabelled, policy.wanted_unlabelled(resources))
    )
    return seconds <= _SHARE_OF_TIME_WITH_FEW_LABELS * resources.working_seconds


def sized_for_texture(model: ModelFacts, lead_size: int) -> SizedModel:
    """Return a convolutional model at the size that suits it beside a ViT of this one."""
    return SizedModel(model, size_for_texture(model.flops, lead_size))
