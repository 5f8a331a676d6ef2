"""A run in words: the verdict, why the winner won, and what more would bring."""

from typing import Any

from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.curation.features import diversity_of
from fewsight.evaluation.held_out import HeldOut, weigh
from fewsight.evaluation.label_scores import label_sentences
from fewsight.evaluation.recall import are_uneven, has_learned, weak_classes
from fewsight.evaluation.rows import Scored
from fewsight.reporting.tables import (
    VERSUS,
    difference_unit,
    interval,
    metric_name,
    p_value,
    shown,
    shown_difference,
)
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.training.setup import describe
from fewsight.workflows.pretrain.result import Exposure
from fewsight.workflows.pretrain.verdict import HELPED, Standing, cautions, score_of
from fewsight.workflows.run.final_model import FinalModel
from fewsight.workflows.run.findings import RunFindings
from fewsight.workflows.run.first_screen import further_metrics
from fewsight.workflows.run.inputs import RunSettings
from fewsight.workflows.run.more_labels import with_more_labels
from fewsight.workflows.run.permutation_tests import permutation_tests
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.recall_price import price_sentences
from fewsight.workflows.run.result import CandidateRow, RunResult, Update
from fewsight.workflows.run.scoring import FinalScores
from fewsight.workflows.run.tried import SearchResult, TriedCandidate
from fewsight.workflows.run.voting import Vote

_UNUSED_SHARE = 0.25
_HEADS = {"knn": "kNN", "classifier": "the same classifier"}


def explained_result(
    search: SearchResult,
    model: FinalModel,
    scores: FinalScores,
    skipped: list[Skipped],
    command: str,
    exact_command: str,
    update: Update | None = None,
) -> RunResult:
    """Return the result of a run, with its findings in words."""
    winner = search.winner
    encoder = model.fitted.encoder
    companion = None if model.frozen_head is None else search.companion
    tried = search.tried if search.companion is None else [*search.tried, search.companion]
    data = search.context.data
    cross_validation, cross_validation_summary = permutation_tests(search)
    more_labels = with_more_labels(search)
    training = _training_fields(winner, search.context.settings)
    if companion is not None:
        of_companion = _training_fields(companion, search.context.settings)
        rounds = f"in {companion.candidate.rounds} rounds, the last " * (companion.candidate.rounds > 1)
        chosen = f"{training['chosen']} A companion votes beside it, which was trained {rounds}as "
        if winner.fitted.training is None:
            training = of_companion | {"method": winner.candidate.kind}
        training["chosen"] = chosen + of_companion["chosen"]
    if winner.candidate.kind == "pixels":
        notify(
            "A model on raw pixels serves predict and fewsight.Predictor, but cannot be exported.",
            kind="the model cannot be exported",
        )
    return RunResult(
        summary=_verdict(winner, companion, data.target, scores, update),
        update=update,
        results=scores.rows,
        differences=scores.differences,
        skipped=skipped,
        out=str(search.plan.folder),
        parameters=encoder.parameter_count,
        task=data.target.kind,
        classes=list(data.target.names),
        effective_rank=scores.effective_ranks,
        width=encoder.width,
        view=encoder.view,
        saliency=encoder.single.saliency_kind,
        single_encoder="" if encoder.single is encoder else encoder.single.name,
        confusion_of="chosen, classifier" if scores.rows else "",
        command=command,
        exact_command=exact_command,
        winner=winner.name if companion is None else f"{winner.name}, with {companion.name}",
        precision=encoder.precision,
        reason=" ".join(filter(None, [_reason(search), _of_companion(search, model.vote)])),
        candidates=[_candidate_row(each, search.resources) for each in tried],
        outside_weights=list(encoder.pretrained_sources),
        cross_validation=cross_validation,
        cross_validation_summary=cross_validation_summary,
        **scores.findings.result_fields(),
        more_labels=more_labels.answer,
        caution=scores.confound.caution,
        group_scores=list(scores.on_groups.rows),
        group_summary=scores.on_groups.sentence,
        batch_scores=list(scores.on_batches.rows),
        batch_summary=scores.on_batches.sentence,
        unscored=scores.unscored,
        near_duplicates=data.near_duplicates,
        thinned=data.thinned,
        **training,
        outlook=_outlook(search, more_labels.outlook),
    )


def _training_fields(winner: TriedCandidate, settings: RunSettings) -> dict[str, Any]:
    """Return the fields of the result that describe the winner's training."""
    if winner.fitted.training is None:
        chosen = f"{winner.name}, frozen."
        if winner.candidate.stage == "baselines":
            chosen = f"A baseline: {winner.name}."
        return {"method": winner.candidate.kind, "chosen": chosen, "steps": 0, "images": 0, "seconds": 0}
    images = winner.fitted.training.images
    _, recipe, state = winner.fitted.training.finished
    exposures = winner.fitted.training.exposures
    if winner.trial is not None and winner.trial.fitted.training is not None:
        exposures += winner.trial.fitted.training.exposures
    vendi = diversity_of(
        images, settings.probes.diversity, settings.bands, str(settings.device), settings.fit
    )
    return {
        "method": recipe.method,
        "chosen": describe(recipe, len(images), settings.device),
        "steps": state.steps,
        "images": len(images),
        "seconds": state.seconds,
        **Exposure.of(len(images.distinct_rows()), exposures, vendi).model_dump(),
    }


def _verdict(
    winner: TriedCandidate,
    companion: TriedCandidate | None,
    target: Target,
    scores: FinalScores,
    update: Update | None,
) -> str:
    """Say what to use, how well it does on the test set, and how that compares."""
    rows = scores.rows
    ranks = scores.effective_ranks
    opening = _opening(winner, companion, scores, update)
    if not rows:
        return (
            f"{opening} With no held-out labels to score on, its quality is not known. Its "
            f"{winner.fitted.encoder.width} features have an effective rank of {ranks['chosen']:.0f}, "
            f"against {ranks['untrained']:.0f} for an untrained network; a rank near 1 would mean collapse, "
            "but a high one proves nothing. Look at the report's neighbours, or give a few new labelled "
            "images with --labelled."
        )
    own = rows[0]
    score = f"Its classifier scores {shown(own, own.value)}"
    if target.kind != Classes.kind:
        direction = "" if own.higher_is_better else ", where lower is better,"
        score = f"Its {metric_name(own.metric)}{direction} is {shown(own, own.value)}"
    guess = target.metrics[0].baseline_is
    context = f"95% interval {interval(own)}; {guess} scores {shown(own, own.baseline)}"
    sentences = [
        scores.confound.warning,
        opening,
        f"{score} on {own.n} {scores.findings.scored_on} ({context}).",
    ]
    standing = scores.over_baselines
    if standing is not None:
        head = _HEADS.get(standing.rival.protocol, f"{_a(standing.rival.protocol)} probe")
        rival = "other baseline" if winner.candidate.stage == "baselines" else "baseline"
        sentences.append(
            f"That {VERSUS[standing.direction]} the strongest {rival}, {head} on {standing.rival_name}, "
            f"which scores {score_of(standing.rival)}: {standing.margin}."
        )
        sentences += _effect_of_training(winner, standing, scores.over_frozen)
    sentences += [further_metrics(rows), scores.on_groups.sentence, scores.on_batches.sentence]
    sentences += [scores.unscored, _balanced(scores.findings), *weak_classes(scores.findings.recalls)]
    sentences += label_sentences(list(scores.findings.label_scores))
    sentences += price_sentences(
        scores.findings.min_recall, scores.findings.recalls, scores.findings.precisions
    )
    return " ".join(filter(None, [*sentences, *cautions(own, target, scores.findings.scored_on)]))


def _a(word: str) -> str:
    return f"{'an' if word[0] in 'aeiou' else 'a'} {word}"


def _balanced(findings: RunFindings) -> str:
    """Give the balanced accuracy where the classes are uneven."""
    row = findings.balanced_accuracy
    if row is None or not are_uneven(findings.recalls):
        return ""
    return (
        f"The classes are uneven, and its balanced accuracy is {shown(row, row.value)} (95% interval "
        f"{interval(row)}; a blind guess scores {shown(row, row.baseline)})."
    )


def _opening(
    winner: TriedCandidate, companion: TriedCandidate | None, scores: FinalScores, update: Update | None
) -> str:
    """Name the winner, and recommend it unless its score may be luck or may rest on the files' properties."""
    model = f"the {winner.name}" if winner.fitted.training else f"{winner.name}, frozen"
    if companion is not None:
        model += f", with a {companion.name} beside it"
    if winner.candidate.stage == "baselines":
        model = f"a baseline, {winner.name}: nothing else that was tried did as well on the training labels"
    of_update = "" if update is None else f"{update.summary}\n"
    if scores.confound.warning:
        return f"{of_update}The best found is {model}."
    findings = scores.findings
    if scores.rows and not has_learned(scores.rows[0], findings.balanced_accuracy, findings.recalls):
        return f"{of_update}No model is shown to have learned the labels. The best found is {model}."
    return f"Use {model}." if update is None else f"{of_update}This model is {model}."


def _effect_of_training(
    winner: TriedCandidate, over_baselines: Standing, over_frozen: Standing | None
) -> list[str]:
    """Say whether training helped. That takes beating the baselines, and any frozen encoder too."""
    if over_frozen is None:
        return [f"{HELPED[over_baselines.direction]}."] if winner.candidate.starts_untrained else []
    # Two probes are compared, because the stored head may have had more to learn from than the rival's.
    direction = over_baselines.direction if over_frozen.direction == "better" else over_frozen.direction
    return [
        f"{HELPED[direction]}: by {_a(over_frozen.rival.protocol)} probe it differs from the frozen "
        f"{over_frozen.rival_name} by {over_frozen.margin}."
    ]


def _change(held_out: HeldOut, reference: HeldOut) -> str:
    """Return the headline metric minus the reference's, with its interval."""
    metric = held_out.metric
    value, low, high = (shown_difference(metric, each) for each in weigh(held_out, reference).difference)
    return f"{value}{difference_unit(metric)} (95% interval {low} to {high})"


def _reason(search: SearchResult) -> str:
    """Say why the winner won."""
    winner = search.winner
    leader = search.leader
    if winner is leader:
        return _reason_to_lead(search)
    assert winner.validation is not None
    return (
        f"By {winner.validation.scored_on}, the baseline {winner.name} differs from {leader.name}, the best "
        f"of the others, by {_change(winner.held_out, leader.held_out)} in "
        f"{metric_name(winner.held_out.metric.name)}, and its loss is lower."
    )


def _reason_to_lead(search: SearchResult) -> str:
    """Say why the winner was the best of the candidates that are not baselines."""
    resources = search.resources
    winner = search.winner
    incumbent = search.incumbent
    challenger = search.challenger
    if search.context.given is not None:
        return "It is the earlier model's encoder, under a new head."
    if resources.labelled and not resources.can_compare:
        return "No labelled training image is new to every model, so the likeliest candidate was taken."
    if winner.validation is None and winner is incumbent:
        return (
            "Without labels nothing can be shown to beat a frozen encoder, so none was trained. To train "
            "anyway, use --from-scratch, --max-params, or fewsight pretrain --init."
        )
    if winner.validation is None:
        return "Without labels candidates cannot be compared, so the likeliest one had all the time."
    if incumbent is not None and challenger is not None:
        evidence = weigh(challenger.held_out, incumbent.held_out)
        conclusion = "That shows it to be better."
        if not evidence.is_better and winner is challenger:
            conclusion = "It is quicker, and shown to lose less than a point."
        elif not evidence.is_better:
            conclusion = "That does not show it to be better. The frozen encoder is kept."
        return (
            f"By {winner.validation.scored_on}, {challenger.name} differs from {incumbent.name} by "
            f"{_change(challenger.held_out, incumbent.held_out)} in "
            f"{metric_name(winner.held_out.metric.name)}. The choice goes by their losses, a finer measure, "
            f"whose difference has p = {p_value(evidence.p)}. {conclusion}"
        )
    if search.companion is not None and winner is incumbent:
        return _among_the_frozen(search)
    if winner is incumbent:
        why = (
            "the notes above name what failed" if search.failures else "there were too few images or seconds"
        )
        return f"{_among_the_frozen(search)} No trained candidate competed: {why}."
    standing = (
        "It did best in the trials"
        if winner.trial and winner.trial.name != winner.name
        else "It was the one candidate that suited the data"
    )
    why = "none fits --max-params and the budget"
    if search.failures or not search.models:
        why = "none was to be used or could be had"
    return f"{standing}. No frozen encoder competed: {why}."


def _of_companion(search: SearchResult, vote: Vote | None) -> str:
    """Say why a network that was trained to vote beside the winner does, or does not."""
    if search.companion is None:
        return ""
    name = search.companion.name
    if vote is None:
        return f"A {name} is left out, together with the model that it was trained for."
    if vote.is_joined:
        return f"A {name} votes beside it. {vote.reason}"
    return f"A {name} was trained to vote beside it. {vote.reason} That is too little, so it is left out."


def _among_the_frozen(search: SearchResult) -> str:
    """Say why the incumbent won the screening."""
    count = len(search.screened)
    default = search.screened[0]
    if count == 1:
        return "It was the only frozen encoder that was on offer and fitted the budget."
    if not default.candidate.is_default:
        return f"It was the best of {count} frozen encoders, by its loss on held-out labels."
    if default is search.incumbent:
        return (
            f"It is the default, which does well on most kinds of image. None of {count - 1} other frozen "
            "encoders was shown to be better, or to be quicker at a loss of under a point."
        )
    if search.incumbent is not None and search.incumbent.candidate.extends_default:
        return "It is the default with finer detail, which lowered the loss on held-out labels."
    return f"Of {count} frozen encoders, it was shown to be better than the default, or quicker and no worse."


def _outlook(search: SearchResult, more_labels: str) -> list[str]:
    """Say what more labels, or more time, would be likely to bring."""
    resources = search.resources
    lines = [more_labels, _with_more_training(search.challenger), _with_larger_images(search)]
    seconds_left = search.plan.seconds_left("end", resources)
    if (
        resources.is_timed
        and search.context.given is None
        and seconds_left > _UNUSED_SHARE * resources.seconds
    ):
        lines.append(
            f"About {seconds_left:.0f} s of the budget were left, because nothing else worth trying fitted "
            "in them."
        )
    return [line for line in lines if line]


def _with_more_training(challenger: TriedCandidate | None) -> str:
    if challenger is None:
        return ""
    trial = challenger.trial
    if trial is None:
        return f"More time: {challenger.name} was scored only at its end, so the trend is not known."
    return (
        f"More time: the {metric_name(trial.held_out.metric.name)} of {challenger.name} changed by "
        f"{_change(challenger.held_out, trial.held_out)} between its first score and its end, after "
        f"{1 + challenger.seconds / trial.seconds:.0f} times as long. Expect less from doubling it again."
    )


def _with_larger_images(search: SearchResult) -> str:
    resources = search.resources
    if search.incumbent is None or not resources.has_new_labels:
        return ""
    screened = {
        (source.model.name, source.size)
        for tried in search.tried
        if tried.candidate.stage == "screening"
        for source in tried.candidate.sources
    }
    sources = search.incumbent.candidate.sources
    for model in search.models:
        if model.is_convolutional and any(source.model == model for source in sources[1:]):
            continue
        usual = max(model.flops)
        if model.parameter_count <= resources.max_parameters and (model.name, usual) not in screened:
            return f"A larger budget could also try {model.name} at its usual {usual} px."
    return ""


def _candidate_row(tried: TriedCandidate, resources: Resources) -> CandidateRow:
    """Return a candidate's line in the table of candidates."""
    encoder = tried.fitted.encoder
    metric = resources.target.metrics[0]
    scores = {}
    if tried.validation is not None:
        row = Scored(tried.name, "", "", tried.held_out).row(metric, tried.held_out.own_interval())
        scores = row.model_dump(include={"value", "low", "high", "baseline"})
        scores["scored_on"] = tried.validation.scored_on
    is_only_estimated = tried.fitted.slowness == 1
    sizes = [side for part in encoder.parts if part.preprocessing for side in part.preprocessing.size]
    return CandidateRow(
        name=tried.name,
        kind=tried.candidate.kind,
        outcome=tried.outcome,
        parameters=encoder.parameter_count,
        size=max(sizes, default=0),
        images_per_second=1
        / resources.throughput.embedding_seconds(
            tried.fitted.slowness * encoder.flops, 1, in_fp32=is_only_estimated
        ),
        seconds=tried.seconds,
        outside_weights=list(encoder.pretrained_sources),
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        shown_as=metric.shown_as,
        **scores,
    )
