"""The one look at the test set, or at folds in its place: the stored predictor beside its rivals."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import counted, notify
from fewsight.core.results import Difference, ResultRow
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.chosen_labels import chosen_caution
from fewsight.evaluation.confounds import Confound, check_confounds
from fewsight.evaluation.fold_scorer import FoldScorer, ScoringFolds
from fewsight.evaluation.group_scores import LevelScores, group_scores
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.rows import Scored, like_for_like_differences, paired_differences
from fewsight.evaluation.scorer import Scorer
from fewsight.evaluation.splitting import Split
from fewsight.workflows.pretrain.collecting import AssetCollector
from fewsight.workflows.pretrain.verdict import Standing
from fewsight.workflows.run import policy
from fewsight.workflows.run.batch_scores import batch_scores
from fewsight.workflows.run.final_model import FinalModel
from fewsight.workflows.run.findings import RunFindings, ScoredImages, collect_findings
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.heat_pictures import heat_pictures
from fewsight.workflows.run.nested import nested_scores
from fewsight.workflows.run.recall_price import recall_prices
from fewsight.workflows.run.result import CROSS_VALIDATED_IMAGES, TEST_IMAGES
from fewsight.workflows.run.tried import SearchResult


class FinalScores(NamedTuple):
    """How the winner does. Without a test set there are no rows and no differences."""

    rows: list[ResultRow]
    """The first is the stored predictor's."""
    differences: list[Difference]
    effective_ranks: dict[str, float]
    findings: RunFindings = RunFindings()
    over_baselines: Standing | None = None
    """Of the stored predictor."""
    over_frozen: Standing | None = None
    """Of a probe on a winner that was trained, beside the same on the frozen encoder that it beat."""
    confound: Confound = Confound()
    """Set where the files' properties, the batch or another column may explain the score."""
    on_groups: LevelScores = LevelScores()
    on_batches: LevelScores = LevelScores()
    unscored: str = ""
    """Set where the score leaves a part of the stored predictor out, or is on images that a model chose."""
    scored: ScoredImages | None = None


def score_winner(
    model: FinalModel, search: SearchResult, split: Split[ImageDataset], folder: Path
) -> FinalScores:
    """Score the predictor, and probes on its encoder and on its rivals. Store their predictions and pictures.

    The rivals are the baselines, the incumbent and the leader if they lost, and a fusion's main part. Every
    probe learns from the same labels.
    """
    scorer = None if model.predictor is None else _scorer(model, search, split)
    if model.predictor is None or scorer is None:
        findings = _findings(model)
        return FinalScores([], [], _save_pictures(model, search, split, None, findings, folder), findings)

    winner = search.winner

    def probes_on(fitted: FittedEncoder, name: str | None = None) -> list[Scored]:
        return scorer.score(fitted.encoder, name=name)

    if isinstance(scorer, FoldScorer):
        plain, decided = (scores[scorer.folds.is_scored] for scores in nested_scores(search, scorer.folds))
    else:
        plain = model.predictor.scores(split.test)
        decided = split.target.decision_scores(plain, model.predictor.rule.calibration)
    note = model.note
    if model.frozen_head is not None:
        note += "; scored without its companion" if isinstance(scorer, FoldScorer) else "; with its companion"
    stored = scorer.of_scores("chosen", "classifier", decided, note)
    probes = probes_on(winner.fitted, "chosen" if model.frozen_head is None else winner.name)
    losers = [
        each for each in dict.fromkeys([search.incumbent, search.leader]) if each and each is not winner
    ]
    beaten = [scored for each in losers for scored in probes_on(each.fitted, each.name)]
    beaten += _without_companion(model, search, scorer)
    if model.single is not None and model.single.encoder.name != winner.fitted.encoder.name:
        beaten += scorer.score(model.single.encoder)
    twin = _untrained_classifier(model, search, scorer)
    baselines = [scored for each in search.baselines for scored in probes_on(each.fitted)]
    confounds = check_confounds(scorer, stored)

    head = split.target.head
    rivals = beaten + [each for each in baselines if each.encoder != winner.fitted.encoder.name]
    # Of each rival, the head that is most like the stored one.
    nearest = {each.encoder: each for each in [*rivals, *twin] if each.protocol in (head, stored.protocol)}
    differences = [row for rival in nearest.values() for row in paired_differences(stored, rival)]
    differences += like_for_like_differences(probes, rivals) + confounds.differences
    everything = [stored, *probes, *beaten, *twin, *baselines, *confounds.scored]
    scorer.write_predictions(folder / "predictions.csv", everything)

    to_beat = [*twin, *rivals[len(beaten) :], *confounds.scored]
    to_beat.sort(key=lambda each: each.protocol not in (head, stored.protocol))
    over_frozen = None
    if winner.fitted.training is not None and search.incumbent is not None:
        probe = next(each for each in probes if each.protocol == head)
        over_frozen = Standing.of(probe, [nearest[search.incumbent.name]])
    over_baselines = Standing.of(stored, to_beat) if to_beat else None
    images = scorer.split.test
    scored_on = CROSS_VALIDATED_IMAGES if isinstance(scorer, FoldScorer) else TEST_IMAGES
    scored_images = ScoredImages(images, stored, over_baselines, scored_on)
    findings = _findings(model, scored_images)
    without = replace(stored.held_out, scores=plain)
    findings = findings._replace(
        min_recall=recall_prices(without, images.labels, search.context.data.min_recall, model.given_up)
    )
    left_out = _unscored(model) if isinstance(scorer, FoldScorer) else ""
    return FinalScores(
        rows=scorer.rows(everything),
        differences=differences,
        effective_ranks=_save_pictures(model, search, split, stored.held_out, findings, folder, images),
        findings=findings,
        over_baselines=over_baselines,
        over_frozen=over_frozen,
        confound=confounds.confound,
        on_groups=group_scores(stored, to_beat, images),
        on_batches=batch_scores(model, search, images),
        unscored=" ".join(filter(None, [left_out, chosen_caution(images)])),
        scored=scored_images,
    )


def _scorer(model: FinalModel, search: SearchResult, split: Split[ImageDataset]) -> Scorer | None:
    """Return the scorer on the test set, or else on folds of the labels, if anything can be scored."""
    settings = search.context.settings
    data = search.context.data
    split = replace(split, train=model.labelled, validation=split.validation.subset([]))
    if len(split.test):
        return Scorer(split, settings.probes, settings.seed, settings.device)
    if not data.is_scored_by_folds:
        return None
    labelled = data.labelled
    y = labelled.y(data.target)
    folds = ScoringFolds.of(
        data.target, y, data.group_keys(labelled), data.is_scorable(labelled), settings.seed
    )
    _notify_of_folds(labelled, folds, model)
    if not folds.is_scored.any():
        return None
    return FoldScorer(split, folds, settings.probes, settings.seed, settings.device)


def _notify_of_folds(labelled: ImageDataset, folds: ScoringFolds, model: FinalModel) -> None:
    scored = labelled.subset(np.flatnonzero(folds.is_scored))
    if not len(scored):
        notify(
            f"Nothing can be held out to score on: the {counted(len(labelled), 'label')} are on too few "
            "separate images or groups that are new to the encoder. Label each class in more places.",
            kind="too few labels to hold any out",
        )
        return
    notify(
        f"There is no test split, and {counted(len(labelled), 'label')} are too few to spare one. So the "
        "score is by nested cross-validation, and the model then learned from them all.",
        kind="scored by nested cross-validation",
        count=len(scored),
    )
    absent = sorted(set(labelled.classes) - set(scored.classes))
    if absent:
        notify(
            "The scores do not cover the classes with too few images or groups to hold one out",
            kind="classes that the scores do not cover",
            examples=absent,
        )
    training = model.fitted.training if model.frozen_head is None else None
    if training is not None and np.isin(scored.content_hashes, training.images.content_hashes).any():
        notify(
            "The encoder was trained on the scored images, without their labels, as there are too few "
            "others. No label leaks, but new images may score lower. To measure that, give some with --test.",
            kind="an encoder was trained on these images, without their labels",
        )


def _without_companion(model: FinalModel, search: SearchResult, scorer: Scorer) -> list[Scored]:
    """Score the fusion's own classifier, which shows what its companion adds. It has no threshold."""
    if model.frozen_head is None or isinstance(scorer, FoldScorer) or search.context.data.min_recall:
        return []
    scores = model.frozen_head.scores(search.winner.fitted.encoder.features(scorer.split.test))
    return [scorer.of_scores(search.winner.name, "classifier", scores, model.note)]


def _unscored(model: FinalModel) -> str:
    """Say what cross-validation leaves out, and how far that can move the score."""
    if model.frozen_head is None or model.vote is None or model.vote.changed is None:
        return ""
    value, low, high = model.vote.changed
    return (
        "These scores leave out the network that votes beside it, as that learned from every "
        f"label. It changes {value:.1%} of the answers (95% interval {low:.1%} to {high:.1%}), and cannot "
        "move the accuracy by more than that. Only a test split can score both together."
    )


def _findings(model: FinalModel, scored: ScoredImages | None = None) -> RunFindings:
    if model.predictor is None:
        return RunFindings()
    return collect_findings(model.predictor, model.labelled, model.checked, scored)


def _untrained_classifier(model: FinalModel, search: SearchResult, scorer: Scorer) -> list[Scored]:
    """Score the winner's untrained form under the stored kind of head, where that is more than a probe.

    What such a head gains from the pool, or from undoing the whitening, is not due to training.
    """
    untrained = search.baselines[0].fitted
    is_a_probe = not model.uses_pool and not untrained.encoder.whitening_power
    if is_a_probe or not search.winner.candidate.starts_untrained or splits_0_1.in_force():
        return []
    name = untrained.encoder.name
    uses_pool = model.uses_pool and untrained.unlabelled is not None
    if isinstance(scorer, FoldScorer):
        inputs = search.validator.head_inputs(untrained, model.labelled, uses_pool)
        return [scorer.of_head(name, "classifier", *inputs, note=model.note)]
    head = search.validator.fit_head(untrained, model.labelled, uses_pool)
    features = untrained.encoder.features(scorer.split.test, scorer.target.layer)
    return [scorer.of_scores(name, "classifier", head.scores(features), model.note)]


def _save_pictures(
    model: FinalModel,
    search: SearchResult,
    split: Split[ImageDataset],
    tested: HeldOut | None,
    findings: RunFindings,
    folder: Path,
    scored: ImageDataset | None = None,
) -> dict[str, float]:
    """Store what the report shows of the two encoders, and return the effective ranks of their features."""
    settings = search.context.settings
    scaling = search.context.data.scaling
    winner = search.winner.fitted
    gallery = model.labelled if len(model.labelled) else split.pool.sample(policy.SHOWN_WITHOUT_LABELS)
    collector = AssetCollector(gallery, split.test, split.target, scaling, settings.bands, settings.seed)
    untrained = search.baselines[0].fitted
    # The parent's report has the map of an inherited encoder.
    with_map = not search.resources.is_short and search.context.given is None
    collector.add_encoder(untrained.encoder, with_map)
    collector.add_encoder(winner.encoder.renamed("chosen"), with_map)
    collector.add_saliency(winner.encoder.single)
    if model.fitted.training is not None:
        collector.add_task(model.fitted.training.finished.trainer)
    if tested is not None:
        collector.add_predictions(tested)
    collector.assets.strips += [case.drawn(collector) for case in findings.cases]
    if model.predictor is not None and scored is not None and not search.resources.is_short:
        collector.assets.strips += heat_pictures(model.predictor, scored, scaling, settings.bands)
    collector.assets.save(folder)
    return collector.effective_ranks
