"""Pseudo-labels, and batches with a labelled stream."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from fewsight.methods.semi_supervised import confident_labels
from tests.tiny import make_images, make_trainer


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


def test_without_the_teachers_features_every_image_of_a_batch_has_a_label_or_a_pseudo_label():
    images = make_images(90)
    images = replace(images, labels=[label if row < 6 else None for row, label in enumerate(images.labels)])
    settings = {"optim.batch_size": 16, "semi-supervised.feature_weight": 0}
    trainer, _ = make_trainer("semi-supervised", settings, images=images)
    for step in range(8):
        batch = trainer.feed.batch(trainer.method, step)
        assert ((batch.labels >= 0) ^ (trainer.method._pseudo_labels[batch.rows] >= 0)).all()


def test_self_training_gives_both_views_the_label_or_else_the_soft_pseudo_label():
    images = make_images(90)
    images = replace(images, labels=[label if row < 6 else None for row, label in enumerate(images.labels)])
    trainer, timeline = make_trainer("self-training", {"optim.batch_size": 16}, images=images)
    method = trainer.method
    batch = trainer.feed.batch(method, 0)
    log_p = method.head(method.student.pooled(torch.cat(batch.views))).log_softmax(1).unflatten(0, (2, -1))
    scores = method.teacher.scores
    spread = np.nanmean(scores.std(axis=1))
    of_labels = of_pseudo_labels = 0
    for view in log_p:
        for row, label, image in zip(view, batch.labels, batch.rows, strict=True):
            if label >= 0:
                of_labels -= 0.9 * row[label] + 0.1 * row.mean()
            elif not np.isnan(scores[image]).any():
                of_pseudo_labels -= row @ torch.tensor(3 * scores[image] / spread).softmax(0).float()

    losses = method(batch, timeline.at(0))

    assert (batch.labels[:2] >= 0).all()
    torch.testing.assert_close(losses["labels"], 0.5 * of_labels / 4)
    torch.testing.assert_close(losses["pseudo_labels"], of_pseudo_labels / 32)
