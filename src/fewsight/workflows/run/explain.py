"""Why the winner won, how sure that is on few labels, and what more labels or time might bring."""

from fewsight.core.results import ResultRow
from fewsight.data import splits_0_1
from fewsight.data.folds import groups_per_class
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import group_keys
from fewsight.evaluation.comparison import Comparison, Trial, adjusted_floors, pick_winner
from fewsight.evaluation.cross_validation import Representation
from fewsight.evaluation.task import Task
from fewsight.reporting.tables import p_value, percent, points
from fewsight.stats.intervals import Interval
from fewsight.workflows.compare.rows import RowMaker, judge
from fewsight.workflows.compare.settings import CompareSettings
from fewsight.workflows.run import policy
from fewsight.workflows.run.search import Search
from fewsight.workflows.run.validator import Entry

_UNUSED_SHARE = 0.25


def _gain(interval: Interval) -> str:
    return f"{points(interval.value)} points (95% interval {points(interval.low)} to {points(interval.high)})"


def reason(search: Search, winner: Entry) -> str:
    frozen, contender = search.frozen, search.contender
    if winner.held_out is None:
        if winner is frozen:
            return (
                "Without labels nothing can be shown to beat a frozen encoder, so none was trained. To train "
                "anyway, use --from-scratch, --max-params, or fewsight pretrain --init."
            )
        return "Without labels candidates cannot be compared, so the likeliest one had all the time."
    if frozen and contender and frozen.held_out and contender.held_out:
        lead = contender.held_out.lead_over(frozen.held_out)
        versus = (
            f"By {contender.scored_on}, {contender.name} differs from {frozen.name} by "
            f"{_gain(lead.accuracy)} in accuracy, with p = {p_value(lead.p)} for the difference in "
            f"their probabilities' errors."
        )
        shown = "That shows it to be better." if lead.is_shown else "That does not show it to be better."
        return f"{versus} {shown}" + ("" if lead.is_shown else " The frozen encoder is kept.")
    if winner is frozen:
        why = (
            "the notes above name what failed" if search.failures else "there were too few images or seconds"
        )
        rivals = "the only frozen encoder that fitted the budget"
        if len(search.entries) > 1:
            rivals = f"the best of {len(search.entries)} frozen encoders, by the errors of its probabilities"
        return f"It was {rivals}. No trained candidate competed: {why}."
    why = "none fits --max-params and the budget"
    if search.failures or not search.offers:
        why = "none was to be used or could be had"
    rivals = "It did best in the trials" if winner.trial else "It was the one candidate that suited the data"
    return f"{rivals}. No frozen encoder competed: {why}."


def outlook(search: Search, winner: Entry) -> list[str]:
    lines = [_of_labels(search, winner)]
    contender, frozen = search.contender, search.frozen
    if contender and contender.held_out and contender.trial and contender.trial.held_out:
        gain = contender.held_out.lead_over(contender.trial.held_out).accuracy
        lines.append(
            f"More time: {contender.name} gained {_gain(gain)} between its trial and its end, after "
            f"{1 + contender.seconds / contender.trial.seconds:.0f} times as long. Expect less from "
            f"doubling it again."
        )
    elif contender:
        lines.append(f"More time: {contender.name} was scored only at its end, so the trend is not known.")
    for offer in search.offers if frozen else ():
        tried = [
            each.encoder.backbone.config.size for each in search.entries if each.encoder.name == offer.name
        ]
        if offer.parameters <= search.resources.max_parameters and max(offer.flops) not in tried:
            lines.append(f"A larger budget could also try {offer.name} at its usual {max(offer.flops)} px.")
            break
    if (
        search.budget.is_time
        and (left := search.left("at the end")) > _UNUSED_SHARE * search.resources.seconds
    ):
        lines.append(
            f"About {left:.0f} s of the budget were left, because nothing else worth trying fitted in them."
        )
    return lines


def _of_labels(search: Search, winner: Entry) -> str:
    referee = search.judge
    # Features that were trained on every label cannot show what half of the labels would give.
    entry = winner if winner.head is None else search.frozen
    if winner.held_out is None:
        return (
            "More labels: ten images of each class would let candidates be compared, and give a classifier."
        )
    if entry is None or entry.held_out is None:
        return "More labels: not measured, because every candidate was trained on all of them."
    if len(referee.validation):
        halved = referee.on_validation(entry, referee.sample(entry.learnt_from // 2))
    else:
        halved = referee.cross_validate(entry, referee.sample(search.resources.screened), 0.5)
    return (
        f"More labels: with {entry.name}, going from half of its {entry.learnt_from} labels to all gained "
        f"{_gain(entry.held_out.lead_over(halved).accuracy)}. Doubling them again usually brings a "
        f"little less."
    )


def few_label_statistics(search: Search, winner: Entry) -> tuple[list[ResultRow], str]:
    """Those of ``compare``, for every candidate: permutation tests, corrected over all of them."""
    labelled = search.judge.sample(search.resources.screened)
    if search.resources.validation or not len(labelled):
        return [], ""
    with splits_0_1.applied(splits_0_1.in_force() and splits_0_1.is_sound_for(labelled)):
        return _cross_validated(search, winner, labelled)


def _cross_validated(search: Search, winner: Entry, labelled: ImageDataset) -> tuple[list[ResultRow], str]:
    copies = group_keys(labelled, labelled.copies())
    task = Task(labelled.codes(search.judge.classes), group_keys(labelled), search.judge.seed, copies=copies)
    if (groups_per_class(task.labels, task.groups) > 1).sum() < 2:
        return [], "The labels are too few to cross-validate: that takes two images or groups in two classes."
    test = policy.permutation_test(search.resources, len(search.entries))
    if not test.permutations:
        return (
            [],
            "There was no time for permutation tests. Run fewsight compare, with this folder as an encoder.",
        )
    comparison = Comparison(
        task, CompareSettings(folds="auto" if test.leaves_one_out else 5, repeats=1).scheme(task)
    )
    permutations = {"logistic": test.permutations}
    encoders = {entry.name: Representation(entry.plain(labelled)) for entry in search.entries}
    trials, maker = comparison.trials(encoders, permutations), RowMaker(labelled.name, task)
    own = next(trial for trial in trials if trial.encoder == winner.name)
    verdict, p = judge(own, own.estimates["auc"], trials, adjusted_floors(permutations, len(trials)))
    finding = "beats shuffled labels" if verdict == "signal" else "cannot be told from luck"
    adjusted = f", adjusted for {len(trials)} candidates" if len(trials) > 1 else ""
    summary = (
        f"By {comparison.scheme} on the {len(labelled)} training labels, the winner {finding} "
        f"(p = {p_value(p)}{adjusted})."
    )
    if len(trials) > 1:
        summary += f" {_corrected(trials)}"
    rows = [row for trial in trials for row in maker.of_trial(trial, comparison.auc_within_folds(trial))]
    return [row for row in rows if row.metric in ("auc", "accuracy")], summary


def _corrected(trials: list[Trial]) -> str:
    accuracy = pick_winner(trials)[1]["accuracy"]
    low, high = map(percent, accuracy.limits())
    return (
        f"Corrected for picking, the best of them can be expected to score "
        f"{percent(accuracy.value)} ({low} to {high})."
    )
