"""The default fusion, joined by a small network that has adapted to the pool without labels."""

from dataclasses import replace
from typing import Self

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.fusion import FusedEncoder
from fewsight.methods.neighbours import Neighbours
from fewsight.training.defaults import DataFacts
from fewsight.training.setup import set_up_training
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.candidates.fused import texture_roles
from fewsight.workflows.run.candidates.trained import settings_for_pretrained
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel

SMALLEST_POOL = 1500
_FEWEST_EXPOSURES = 15_000
_EXPOSURES_FOR_A_LARGER_SIZE = 100_000
_SHARE_OF_TIME = 0.55
_CROP_SHARE_OF_SIZE = 5 / 8
_SETTINGS = {
    "optim.batch_size": 128,
    "optim.lr": 6e-3,
    "optim.backbone_lr_scale": 0.25,
    "optim.layer_decay": 1.0,
    "optim.freeze_backbone": "2%",
    "optim.warmup": "8%",
    "views.global_area": (0.2, 0.8),
    "views.brightness": 0.2,
    "views.contrast": 0.25,
    "views.saturation": 0.1,
    "views.hue": 0.0,
    "views.grey": 0.0,
}


class Extended(Candidate):
    """The incumbent's parts, and last the network that is trained.

    It keeps all the frozen features, and learns from no label, so cross-validation holds for it. A few
    labels cannot measure its gain, so it is taken unless the incumbent is shown to be better.
    """

    kind = "extended"
    stage = "training"

    @property
    def is_default(self) -> bool:
        return True

    @property
    def is_derived(self) -> bool:
        return True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it beside the default fusion, for a few labels and a large pool."""
        start = _network_to_adapt(situation)
        if start is None or situation.incumbent is None or situation.embedded < SMALLEST_POOL:
            return []
        return [cls((*situation.incumbent.sources, start))]

    @classmethod
    def seconds_to_keep(cls, situation: Situation) -> float:
        """Ask for half of the time, if the incumbent can embed a large enough pool in the rest."""
        resources = situation.resources
        seconds = _SHARE_OF_TIME * situation.seconds
        if situation.incumbent is None or _network_to_adapt(replace(situation, seconds=seconds)) is None:
            return 0.0
        flops = sum(resources.frozen_flops(*source) for source in situation.incumbent.sources)
        embedding = resources.throughput.embedding_seconds(flops, SMALLEST_POOL + resources.test)
        is_in_time = embedding <= situation.seconds - seconds
        return seconds if is_in_time and policy.wanted_unlabelled(resources) >= SMALLEST_POOL else 0.0

    @property
    def name(self) -> str:
        *frozen, start = self.sources
        return f"fused layers of {' + '.join(source.name for source in frozen)} + adapted {start.name}"

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        leader = turn.leader
        assert leader is not None and leader.unlabelled is not None
        fusion = leader.encoder
        assert isinstance(fusion, FusedEncoder)
        images = _trainable_part(leader.unlabelled, context)
        start = self.sources[-1]
        defaults = _SETTINGS | {
            "views.global_size": 8 * round(_CROP_SHARE_OF_SIZE * start.size / 8),
            "views.quarter_turns": not DataFacts.of(images, context.data.scaling).is_framed,
        }
        training = set_up_training(
            settings_for_pretrained(context, Neighbours.name, turn.budget).with_defaults(defaults),
            images,
            context.data.target,
            seed=context.settings.seed,
            device=context.settings.device,
            init=context.loader.load_trainable(start),
            teacher=fusion,
        )
        trained = turn.train(training)
        adapted = trained.encoder.unwhitened().renamed(f"adapted {start.model.name}")
        parts = [*fusion.parts, adapted.with_precision(fusion.precision)]
        extended = FusedEncoder(parts, [*texture_roles(self.sources[:-1]), True], fusion.main)
        return replace(leader, encoder=extended, training=trained.training)


def _trainable_part(unlabelled: ImageDataset, context: FitContext) -> ImageDataset:
    """Return the images that a network may train on, which may lack the group mates of scored ones."""
    rows = np.flatnonzero(np.isin(unlabelled.content_hashes, context.data.pool.content_hashes))
    return unlabelled.subset(rows) if len(rows) >= policy.SMALLEST_POOL else unlabelled


def _network_to_adapt(situation: Situation) -> SizedModel | None:
    """Return the first convolutional model at a size that there is time to train, if any."""
    resources = situation.resources
    incumbent = situation.incumbent
    if incumbent is None or not incumbent.is_default or resources.validation:
        return None
    room = resources.max_parameters - sum(source.model.parameter_count for source in incumbent.sources)
    for model in situation.models:
        if not model.is_convolutional or not model.is_trainable or model.parameter_count > room:
            continue
        exposures = {
            size: resources.throughput.exposures_within(situation.seconds, _CROP_SHARE_OF_SIZE**2 * flops, 1)
            for size, flops in model.flops.items()
        }
        size = max(
            (size for size in exposures if exposures[size] >= _EXPOSURES_FOR_A_LARGER_SIZE),
            default=min(exposures),
        )
        return SizedModel(model, size) if exposures[size] >= _FEWEST_EXPOSURES else None
    return None
