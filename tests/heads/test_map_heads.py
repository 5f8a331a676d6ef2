"""The heads of anomalies and of masks, against naive loops."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fewsight.evaluation.patches.masks import has_sides
from fewsight.heads import nearest_patches
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.nearest_patches import NearestPatches
from fewsight.heads.pixel_classifier import PixelClassifier
from fewsight.heads.registry import head_from_arrays
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.masks import Legend, Masks


def test_the_bank_is_bounded_and_gives_the_distance_to_its_nearest_patch(monkeypatch):
    monkeypatch.setattr(nearest_patches, "BANK_SIZE", 150)
    monkeypatch.setattr(nearest_patches, "has_fast_bf16", lambda _: False)
    rows, queries = np.split(np.random.default_rng(0).normal(size=(630, 12)).astype(np.float32), [600])
    head = NearestPatches((12,)).fit(
        LabelledFeatures(rows, np.zeros(600), np.arange(600) // 200), Anomalies(), 0
    )
    assert np.bincount(head.owners).tolist() == [50, 50, 50]
    whitened = (
        queries / np.sqrt((queries**2).sum(axis=1, keepdims=True) + 1) - head.means[0]
    ) @ head.whitenings[0]
    naive = ((whitened[:, None] - head.banks[0]) ** 2).sum(axis=2)
    is_barred = head.owners == 1
    assert head.distances(queries, is_barred)[:, 0] == pytest.approx(
        naive[:, ~is_barred].min(axis=1), rel=1e-3
    )
    stored = head_from_arrays(head.kind, head.arrays())
    assert stored.scores(queries)[:, 0] == pytest.approx(np.sqrt(naive.min(axis=1)), rel=1e-3)


def test_a_rare_class_is_learned_an_absent_one_never_painted_and_maps_score_as_their_pixels_do():
    rng = np.random.default_rng(0)
    classes = (np.arange(400) < 100).astype(int)
    rows = (rng.normal(size=(400, 5)) + 3 * classes[:, None]).astype(np.float32)
    y = np.column_stack([classes, np.where(classes, 0.01 / 100, 0.99 / 300)])
    target = Masks(Legend(("a", "b", "c"), (0, 1, 2)))
    head = PixelClassifier((2, 3), 60).fit(LabelledFeatures(rows, y, np.zeros(400)), target, 0)
    assert np.mean(head.scores(rows).argmax(axis=1) == classes) > 0.97
    assert head.scores(10 * rows).argmax(axis=1).max() == 1

    maps = [
        torch.tensor(rng.normal(size=shape), dtype=torch.float32) for shape in ((1, 2, 6, 8), (1, 3, 3, 2))
    ]
    columns = torch.cat([maps[0], functional.interpolate(maps[1], (6, 8), mode="bilinear")], dim=1)
    with torch.no_grad():
        scores = head_from_arrays(head.kind, head.arrays()).as_module()(maps)
    np.testing.assert_allclose(
        scores[0].flatten(1).T, head.scores(columns[0].flatten(1).T.numpy()), atol=1e-2
    )


def test_images_are_not_mirrored_where_that_would_swap_two_classes():
    lungs = np.tile([0, 1, 0, 0, 2, 0], (4, 1))
    assert has_sides([lungs] * 3, 3)
    assert not has_sides([lungs, lungs[:, ::-1]], 3)
