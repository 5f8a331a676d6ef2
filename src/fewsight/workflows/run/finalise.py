"""After the search: fit the winner's head on the labels that there is time for, and tidy the folder."""

from dataclasses import replace
from pathlib import Path

from fewsight.core.messages import counted, notify
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.reporting.tables import difference_unit, shown_difference
from fewsight.training.checkpoint import CHECKPOINT
from fewsight.workflows.run import policy
from fewsight.workflows.run.arithmetic import MOST_CHANGED_LABELS, share_changed_by_fp32
from fewsight.workflows.run.final_model import FinalModel, fit_final_model
from fewsight.workflows.run.plan import CANDIDATES_FOLDER
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.pool import PoolSupply
from fewsight.workflows.run.tried import SearchResult, TriedCandidate


def fit_winner(search: SearchResult) -> FinalModel:
    """Return the winner, as a predictor if there are labels."""
    winner = search.winner
    data = search.context.data
    if not len(data.labelled):
        return FinalModel(winner.fitted, data.labelled, data.validation)
    if splits_0_1.in_force() and winner.fitted.head is None and winner.validation is not None:
        # That release chose without the pool, and gave it only to the winner.
        fitted = PoolSupply(search.validator, search.resources, search.plan).within_share(winner.fitted)
        winner = replace(
            winner, fitted=fitted, validation=search.validator.validate(fitted, winner.validation.labels)
        )
    companion = search.companion if search.winner is search.leader else None
    labelled = _final_labels(search)
    model = fit_final_model(winner.fitted, winner.validation, search.validator, labelled, companion)
    if companion is not None and model.frozen_head is not None:
        companion.outcome = "votes with the chosen"
    _notify_of_unused_pool(winner, search.resources)
    _notify_if_unsteady(model, search)
    return model


def _notify_of_unused_pool(winner: TriedCandidate, resources: Resources) -> None:
    """Say why the classifier does not learn from all the unlabelled images."""
    available = resources.unlabelled
    if (
        not available
        or resources.target.semi_supervised_head is None
        or winner.candidate.stage == "baselines"
    ):
        return
    validation = winner.validation
    used = len(winner.fitted.unlabelled or ())
    if validation is not None and validation.pool_loss is not None:
        metric = validation.held_out.metric
        change = shown_difference(metric, validation.pool_loss.value() - validation.held_out.value())
        notify(
            f"Learning from the unlabelled images by label propagation did worse by {validation.scored_on} "
            f"({change}{difference_unit(metric)}, and a higher loss), so the classifier does not use them.",
            kind="label propagation did worse and was not used",
        )
    elif winner.fitted.is_pool_foreign:
        notify(
            "The unlabelled images look like another kind of image than the labelled ones, so the classifier "
            "does not learn from them. Give unlabelled images that were taken as the labelled ones were.",
            kind="the pool is of another kind of image, and was not used",
        )
    elif not policy.wanted_unlabelled(resources):
        notify(
            f"The classifier does not learn from the {counted(available, 'unlabelled picture')}: beside "
            f"these labels it takes {policy.fewest_unlabelled(resources):,} to be of use.",
            kind="too few unlabelled images to learn from",
            count=available,
        )
    elif used < available:
        notify(
            f"The classifier had time to look at {used:,} of the {available:,} unlabelled images.",
            kind="unlabelled images not used for lack of time",
            count=available - used,
        )


def _notify_if_unsteady(model: FinalModel, search: SearchResult) -> None:
    if model.predictor is None or search.winner.validation is None:
        return
    encoder = model.predictor.encoder
    held_out = search.winner.held_out
    if model.frozen_head is not None and model.checked is not None:
        held_out = model.checked.held_out
    share = share_changed_by_fp32(encoder, model.predictor.head, held_out, search.context.data.pool)
    if share > MOST_CHANGED_LABELS:
        notify(
            f"The model was fitted and tested in {encoder.precision}. Where that is not available it runs in "
            f"fp32, and about {share:.1%} of images, those between two classes, get another label. With "
            "--precision fp32 it is slower, and the same everywhere.",
            kind="some labels depend on the arithmetic",
        )


def drop_checkpoints(folder: Path) -> None:
    """Delete the candidates' checkpoints, which serve only to resume. Their recipes and logs stay."""
    for checkpoint in (folder / CANDIDATES_FOLDER).glob(f"*/{CHECKPOINT}"):
        checkpoint.unlink()


def _final_labels(search: SearchResult) -> ImageDataset:
    """Return the labelled images, or as many as the encoders that will be tested have time to embed."""
    data = search.context.data
    resources = search.resources
    if not len(data.validation):
        return data.labelled
    flops = search.winner.fitted.flops
    embedded = 0
    if search.incumbent is not None and search.incumbent.validation is not None:
        embedded = search.incumbent.validation.labels
        if search.incumbent is not search.winner:
            flops += search.incumbent.fitted.flops
    seconds = search.plan.seconds_left("scoring", resources)
    if search.companion is not None:
        flops += search.companion.fitted.flops
        seconds -= resources.throughput.embedding_seconds(search.companion.fitted.flops, embedded)
    is_fused = search.incumbent is not None and bool(search.incumbent.fitted.encoder.blocks)
    count = policy.final_labels(resources, flops, embedded, seconds, is_fused)
    count = min(
        count, search.context.settings.probes.bank_limit or count, max(embedded, resources.most_labels)
    )
    if count < resources.labelled:
        notify(
            f"For lack of time, the final probes learn from about {count + resources.validation} of the "
            f"{resources.labelled + resources.validation} labelled images.",
            kind="labelled images not used for lack of time",
            count=resources.labelled - count,
        )
    return concatenate([search.validator.sample(count), data.validation])
