"""Renaming classes and reordering rows change the score of no probe, even one that draws random numbers."""

import numpy as np
import pytest

import fewsight
from tests.falsification.data import faint_stripes
from tests.tiny import VIT

pytestmark = pytest.mark.sweep
SHORT = VIT | {"probe.sgd_epochs": 2, "probe.attentive_epochs": 2, "probe.batch_size": 8, "probe.draws": 2}


def assert_alike(scores_of):
    images, kinds = faint_stripes(60)
    order = np.random.default_rng(0).permutation(60)
    before = scores_of((images, np.take(["a", "b", "c"], kinds).tolist()))
    after = scores_of((images[order], np.take(["z", "x", "y"], kinds[order]).tolist()))
    for first, second in zip(before, after, strict=True):
        numbers = [(row.value, row.low, row.high, row.p, row.deviation) for row in (first, second)]
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-3), first


@pytest.mark.parametrize(
    ("protocol", "crops"), [("linear-sgd", False), ("linear-sgd", True), ("attentive", False)]
)
def test_the_protocols_of_evaluate(protocol, crops):
    settings = SHORT | {"probe.crops": crops, "probe.bootstrap": 50, "probe.test_fraction": 0.5}
    options = {"protocol": protocol, "label_fraction": [0.5, 1], "settings": settings}
    assert_alike(lambda data: fewsight.evaluate(data, "random", **options).results)


@pytest.mark.parametrize("probe", ["svm", "forest", "xgboost"])
def test_the_probes_of_compare(probe):
    settings = {"trees": 4, "rounds": 3, "features_per_tree": 8, "folds": 3, "repeats": 1}
    options = {"probe": probe, "permutations": 0, "settings": settings}
    assert_alike(lambda data: fewsight.compare(data, "classical", **options).results)
