"""After the search: fit the winner's head on the labels that there is time for, and tidy the folder."""

from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.training.checkpoint import CHECKPOINT
from fewsight.workflows.run import policy
from fewsight.workflows.run.arithmetic import MOST_CHANGED_LABELS, share_changed_by_fp32
from fewsight.workflows.run.fitting import FinalModel
from fewsight.workflows.run.plan import CANDIDATES_FOLDER
from fewsight.workflows.run.search import SearchResult


def fit_winner(search: SearchResult, pool: ImageDataset) -> FinalModel:
    """Return the winner as a predictor. Its head may also learn from the unlabelled images of ``pool``."""
    winner = search.winner
    data = search.context.data
    if not len(data.labelled):
        return FinalModel(winner.fitted, data.labelled, data.validation)
    labelled = _final_labels(search)
    rows = pool.distinct_rows()
    unlabelled = pool.subset(rows[~np.isin(pool.content_hashes[rows], labelled.content_hashes)])
    unlabelled = unlabelled.sample(policy.affordable_unlabelled(search.resources, winner.fitted.flops))
    model = winner.candidate.fit_predictor(
        winner.fitted, winner.validation, search.validator, labelled, unlabelled
    )
    _notify_if_unsteady(model, search)
    return model


def _notify_if_unsteady(model: FinalModel, search: SearchResult) -> None:
    if model.predictor is None or search.winner.validation is None:
        return
    encoder = model.predictor.encoder
    share = share_changed_by_fp32(
        encoder, model.predictor.head, search.winner.held_out, search.context.data.pool
    )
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
    count = policy.final_labels(resources, flops, embedded, search.plan.seconds_left("scoring", resources))
    count = min(count, search.context.settings.probes.bank_limit or count)
    if count < resources.labelled:
        notify(
            f"For lack of time, the final probes learn from about {count + resources.validation} of the "
            f"{resources.labelled + resources.validation} labelled images.",
            kind="labelled images not used for lack of time",
            count=resources.labelled - count,
        )
    return concatenate([search.validator.sample(count), data.validation])
