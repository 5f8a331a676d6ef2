"""The one look at the test set: the stored predictor beside its rivals, and the report's pictures."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fewsight.core.results import Difference, ResultRow
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.network import untrained_encoder
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.rows import like_for_like_differences, paired_differences
from fewsight.evaluation.scorer import Scorer
from fewsight.evaluation.splitting import Split
from fewsight.training.resolving import untrained_backbone
from fewsight.workflows.pretrain.collecting import AssetCollector
from fewsight.workflows.run import policy
from fewsight.workflows.run.fitting import FinalModel
from fewsight.workflows.run.search import SearchResult


class FinalScores(NamedTuple):
    """How the winner does. Without a test set there are no rows and no differences."""

    rows: list[ResultRow]
    """The first is the stored predictor's."""
    differences: list[Difference]
    """The first is the stored predictor's, from its strongest rival."""
    effective_ranks: dict[str, float]


def score_on_test(
    model: FinalModel, search: SearchResult, split: Split[ImageDataset], folder: Path
) -> FinalScores:
    """Score the predictor, and probes on its encoder and on its rivals. Store their predictions and pictures.

    The rivals are the incumbent if it lost, an untrained network and raw pixels. Every probe learns from the
    same labels.
    """
    untrained = _untrained_baseline(search)
    if model.predictor is None or not len(split.test):
        return FinalScores([], [], _save_pictures(model, search, untrained, split, None, folder))

    settings = search.context.settings
    split = replace(split, train=model.labelled, validation=split.validation.subset([]))
    scorer = Scorer(split, settings.probes, settings.seed, settings.device)
    stored = scorer.of_scores("chosen", "classifier", model.predictor.scores(split.test), model.note)
    winner = search.winner.fitted
    probes = scorer.score(winner.encoder, name="chosen", train_encoder=winner.fast_encoder)

    rivals = []
    if search.incumbent is not None and search.incumbent is not search.winner:
        beaten = search.incumbent.fitted
        rivals += scorer.score(beaten.encoder, name=search.incumbent.name, train_encoder=beaten.fast_encoder)
    for baseline in (untrained, PixelEncoder(search.context.data.scaling)):
        if split.target.layer in baseline.layers:
            rivals += scorer.score(baseline)

    differences = []
    for rival in rivals:
        if rival.protocol == split.target.head:
            differences += paired_differences(stored, rival)
    differences += like_for_like_differences(probes, rivals)
    everything = [stored, *probes, *rivals]
    scorer.write_predictions(folder / "predictions.csv", everything)
    ranks = _save_pictures(model, search, untrained, split, stored.held_out, folder)
    return FinalScores(scorer.rows(everything), differences, ranks)


def _untrained_baseline(search: SearchResult) -> Encoder:
    """Return the winner before its training, or else a small network, whitened as the winner is."""
    data = search.context.data
    settings = search.context.settings
    winner = search.winner.fitted.encoder
    if search.winner.candidate.starts_untrained:
        own = winner.untrained(data.pool, settings.seed, "untrained")
        if own is not None:
            return own
    backbone = untrained_backbone(settings.training, data.pool, data.scaling, settings.device)
    fit = settings.fit or "stretch"
    small = untrained_encoder("untrained", backbone, data.scaling, settings.seed, settings.device, fit)
    return small.whitened(data.pool, winner.whitening_power)


def _save_pictures(
    model: FinalModel,
    search: SearchResult,
    untrained: Encoder,
    split: Split[ImageDataset],
    tested: HeldOut | None,
    folder: Path,
) -> dict[str, float]:
    """Store what the report shows of the two encoders, and return the effective ranks of their features."""
    settings = search.context.settings
    scaling = search.context.data.scaling
    winner = search.winner.fitted
    gallery = model.labelled if len(model.labelled) else split.pool.sample(policy.SHOWN_WITHOUT_LABELS)
    collector = AssetCollector(gallery, split.test, split.target, scaling, settings.bands, settings.seed)
    collector.add_encoder(untrained)
    collector.add_encoder(winner.encoder.renamed("chosen"), winner.fast_encoder)
    collector.add_saliency(winner.encoder)
    if winner.training is not None:
        collector.add_task(winner.training.finished.trainer)
    if tested is not None:
        collector.add_confusion(tested)
    collector.assets.save(folder)
    return collector.effective_ranks
