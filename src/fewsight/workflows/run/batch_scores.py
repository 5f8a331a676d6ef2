"""How the winner of a run does on a batch that it has never met."""

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.chosen_labels import chosen_caution
from fewsight.evaluation.group_scores import LevelScores
from fewsight.evaluation.new_batches import (
    already_on_new_batches,
    are_of_new_batches,
    new_batch_scores,
    of_test_batches,
)
from fewsight.workflows.run.final_model import FinalModel
from fewsight.workflows.run.tried import SearchResult

_MOST_IMAGES = 2000


def batch_scores(model: FinalModel, search: SearchResult, scored: ImageDataset) -> LevelScores:
    """Cross-validate by batch on the training labels, unless the ``scored`` images are of new batches."""
    if scored.batch_title is None or scored.target.layer != "pooled":
        return LevelScores()
    if are_of_new_batches(scored, model.labelled):
        return already_on_new_batches(scored)
    validator = search.validator
    images = model.labelled.subset(np.flatnonzero(validator.data.is_scorable(model.labelled))).sample(
        _MOST_IMAGES
    )
    # A network that was trained on the labels knows every batch.
    tried = search.winner if search.winner.fitted.head is None else search.incumbent
    if tried is None or (images.classes, images.target.names) != (
        model.labelled.classes,
        model.labelled.target.names,
    ):
        return LevelScores((), of_test_batches(scored, model.labelled))
    named = {"chosen" if tried is search.winner else tried.name: tried}
    named |= {each.fitted.encoder.name: each for each in search.baselines if each is not tried}
    entrants = {name: validator.head_inputs(each.fitted, images)[:2] for name, each in named.items()}
    subject = "it" if tried is search.winner else f"the frozen {tried.name}, which stands in for it,"
    scores = new_batch_scores(images, entrants, validator.seed, subject)
    if scores.rows and chosen_caution(images):
        caution = "That last score includes images that a model chose, so it is no fair estimate."
        return scores._replace(sentence=f"{scores.sentence} {caution}")
    return scores
