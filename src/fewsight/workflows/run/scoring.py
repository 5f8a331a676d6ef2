"""The one look at the test set: the stored predictor beside its rivals, and the report's pictures."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fewsight.core.results import Difference, ResultRow
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.file_baseline import check_files
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.rows import Scored, like_for_like_differences, paired_differences
from fewsight.evaluation.scorer import Scorer
from fewsight.evaluation.splitting import Split
from fewsight.workflows.pretrain.collecting import AssetCollector
from fewsight.workflows.pretrain.verdict import Standing
from fewsight.workflows.run import policy
from fewsight.workflows.run.findings import RunFindings, ScoredImages, collect_findings, held_out_labels
from fewsight.workflows.run.fitting import FinalModel, FittedEncoder
from fewsight.workflows.run.search import SearchResult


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
    warning: str = ""
    """Set where the files' properties alone may explain the score."""


def score_on_test(
    model: FinalModel, search: SearchResult, split: Split[ImageDataset], folder: Path
) -> FinalScores:
    """Score the predictor, and probes on its encoder and on its rivals. Store their predictions and pictures.

    The rivals are the baselines, and the incumbent and the leader if they lost. Every probe learns from the
    same labels.
    """
    if model.predictor is None or not len(split.test):
        findings = _findings(model, search)
        return FinalScores([], [], _save_pictures(model, search, split, None, findings, folder), findings)

    settings = search.context.settings
    winner = search.winner
    split = replace(split, train=model.labelled, validation=split.validation.subset([]))
    scorer = Scorer(split, settings.probes, settings.seed, settings.device)

    def probes_on(fitted: FittedEncoder, name: str | None = None) -> list[Scored]:
        return scorer.score(fitted.encoder, name=name)

    stored = scorer.of_scores("chosen", "classifier", model.predictor.scores(split.test), model.note)
    probes = probes_on(winner.fitted, "chosen")
    losers = [
        each for each in dict.fromkeys([search.incumbent, search.leader]) if each and each is not winner
    ]
    beaten = [scored for each in losers for scored in probes_on(each.fitted, each.name)]
    twin = _untrained_classifier(model, search, scorer)
    baselines = [scored for each in search.baselines for scored in probes_on(each.fitted)]
    files = check_files(scorer, stored)

    head = split.target.head
    rivals = beaten + [each for each in baselines if each.encoder != winner.fitted.encoder.name]
    # Of each rival, the head that is most like the stored one.
    nearest = {each.encoder: each for each in [*rivals, *twin] if each.protocol in (head, stored.protocol)}
    differences = [row for rival in nearest.values() for row in paired_differences(stored, rival)]
    differences += like_for_like_differences(probes, rivals) + files.differences
    everything = [stored, *probes, *beaten, *twin, *baselines, *files.scored]
    scorer.write_predictions(folder / "predictions.csv", everything)

    to_beat = [*twin, *rivals[len(beaten) :], *files.scored]
    to_beat.sort(key=lambda each: each.protocol not in (head, stored.protocol))
    over_frozen = None
    if winner.fitted.training is not None and search.incumbent is not None:
        probe = next(each for each in probes if each.protocol == head)
        over_frozen = Standing.of(probe, [nearest[search.incumbent.name]])
    over_baselines = Standing.of(stored, to_beat) if to_beat else None
    findings = _findings(model, search, ScoredImages(split.test, stored, over_baselines))
    return FinalScores(
        rows=scorer.rows(everything),
        differences=differences,
        effective_ranks=_save_pictures(model, search, split, stored.held_out, findings, folder),
        findings=findings,
        over_baselines=over_baselines,
        over_frozen=over_frozen,
        warning=files.warning,
    )


def _findings(model: FinalModel, search: SearchResult, scored: ScoredImages | None = None) -> RunFindings:
    if model.predictor is None:
        return RunFindings()
    checked = held_out_labels(model, search.validator)
    return collect_findings(model.predictor, model.labelled, checked, scored)


def _untrained_classifier(model: FinalModel, search: SearchResult, scorer: Scorer) -> list[Scored]:
    """Score the winner's untrained form under the stored kind of head, where that is more than a probe.

    What such a head gains from the pool, or from undoing the whitening, is not due to training.
    """
    untrained = search.baselines[0].fitted
    is_a_probe = model.unlabelled is None and not untrained.encoder.whitening_power
    if is_a_probe or not search.winner.candidate.starts_untrained or splits_0_1.in_force():
        return []
    head = search.validator.fit_head(untrained, model.labelled, model.unlabelled)
    features = untrained.encoder.features(scorer.split.test, scorer.target.layer)
    return [scorer.of_scores(untrained.encoder.name, "classifier", head.scores(features), model.note)]


def _save_pictures(
    model: FinalModel,
    search: SearchResult,
    split: Split[ImageDataset],
    tested: HeldOut | None,
    findings: RunFindings,
    folder: Path,
) -> dict[str, float]:
    """Store what the report shows of the two encoders, and return the effective ranks of their features."""
    settings = search.context.settings
    scaling = search.context.data.scaling
    winner = search.winner.fitted
    gallery = model.labelled if len(model.labelled) else split.pool.sample(policy.SHOWN_WITHOUT_LABELS)
    collector = AssetCollector(gallery, split.test, split.target, scaling, settings.bands, settings.seed)
    untrained = search.baselines[0].fitted
    with_map = not search.resources.is_short
    collector.add_encoder(untrained.encoder, with_map)
    collector.add_encoder(winner.encoder.renamed("chosen"), with_map)
    collector.add_saliency(winner.encoder)
    if winner.training is not None:
        collector.add_task(winner.training.finished.trainer)
    if tested is not None:
        collector.add_confusion(tested)
    collector.assets.strips += [case.drawn(collector) for case in findings.cases]
    collector.assets.save(folder)
    return collector.effective_ranks
