"""The two methods that choose their own batches: by a teacher's neighbours, and with a labelled stream."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional

from fewsight.methods.neighbours import nearest_rows
from fewsight.methods.semi_supervised import confident_labels
from tests.tiny import make_images, make_trainer


def test_neighbours_are_scikit_learns():
    features = np.random.default_rng(0).normal(2, 1, (40, 6))
    centred = features - features.mean(axis=0)
    expected = NearestNeighbors(n_neighbors=4, metric="cosine").fit(centred).kneighbors(centred)[1]
    np.testing.assert_array_equal(nearest_rows(torch.tensor(features), 4, directions=6), expected)


@pytest.mark.parametrize("batch_size", [6, 7])
def test_each_image_is_contrasted_with_one_of_its_neighbours(batch_size):
    settings = {"neighbours.count": 2, "optim.batch_size": batch_size}
    trainer, timeline = make_trainer("neighbours", settings, images=make_images(30))
    method = trainer.method
    batch = trainer.feed.batch(method, 0)
    rows = batch.rows.numpy()
    assert all(partner in method._nearest[row] for row, partner in zip(rows[:3], rows[3:6], strict=True))
    unit = functional.normalize(method.head(method.student.pooled(batch.views[0])))[:6]
    similarities = (unit @ unit.T / 0.2).exp()
    chances = [similarities[i, (i + 3) % 6] / (similarities[i].sum() - similarities[i, i]) for i in range(6)]
    expected = -torch.stack(chances).log().mean()
    torch.testing.assert_close(method(batch, timeline.at(0))["contrast"], expected, atol=1e-3, rtol=1e-3)


def test_the_surest_of_each_class_are_kept_however_large_it_is():
    scores = np.array([[9, 0], [8, 0], [7, 0], [6, 0], [0, 1], [0, 2], [np.nan, np.nan]])
    assert confident_labels(scores, 0.5).tolist() == [0, 0, -1, -1, -1, 1, -1]


def test_every_batch_has_labels_and_only_the_other_images_have_pseudo_labels():
    images = make_images(90)
    images = replace(images, labels=[label if row < 6 else None for row, label in enumerate(images.labels)])
    trainer, timeline = make_trainer("semi-supervised", {"optim.batch_size": 16}, images=images)
    method = trainer.method
    assert all((trainer.feed.batch(method, step).labels >= 0).sum() >= 2 for step in range(8))
    pseudo_labels = method._pseudo_labels.numpy()
    assert (pseudo_labels[:6] == -1).all() and 20 < (pseudo_labels >= 0).sum() < 60

    batch = trainer.feed.batch(method, 0)
    logits = method.head(method.student.pooled(batch.views[0]))
    each = [
        functional.cross_entropy(row, torch.tensor(pseudo_labels[image]), label_smoothing=0.1)
        for row, image in zip(logits, batch.rows, strict=True)
        if pseudo_labels[image] >= 0
    ]
    torch.testing.assert_close(method(batch, timeline.at(0))["pseudo_labels"], sum(each) / 16)
