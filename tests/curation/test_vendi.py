import numpy as np
import pytest

from fewsight.curation import points
from fewsight.curation.vendi import kernel_vendi, vendi


@pytest.mark.sweep
@pytest.mark.parametrize("order", [0.1, 0.5, 1, 2, 7, np.inf])
@pytest.mark.parametrize("shape", [(20, 50), (400, 30)])
def test_it_equals_the_package_in_both_forms(order, shape, monkeypatch):
    from vendi_score import vendi as package

    monkeypatch.setattr(points, "_VALUES_IN_A_PIECE", 1000)
    features = np.random.default_rng(0).normal(0.5, 1, shape)
    unit, q = features / np.linalg.norm(features, axis=1, keepdims=True), "inf" if order == np.inf else order
    theirs = package.score_dual(features, q) if shape[0] > shape[1] else package.score_K(unit @ unit.T, q)
    assert vendi(features, np.arange(len(features)), order) == pytest.approx(theirs, abs=1e-6)


def test_worked_values():
    kernel = np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    line = np.array([0, 0, 10, 10, 20, 20])
    assert kernel_vendi(kernel) == pytest.approx(2.1573, abs=1e-4)
    assert kernel_vendi(np.exp(-np.abs(line[:, None] - line))) == pytest.approx(2.9999, abs=1e-4)


@pytest.mark.sweep
def test_weights_act_as_in_the_package():
    from vendi_score import vendi as package

    kernel = np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    weights = np.array([0.5, 0.3, 0.2])
    assert kernel_vendi(kernel, 1, weights) == pytest.approx(package.score_K(kernel, p=weights), abs=1e-6)


@pytest.mark.parametrize("order", [0, 0.1, 1, 2000, np.inf])
def test_identical_rows_are_one_and_orthogonal_rows_are_all(order):
    assert vendi(np.tile(np.arange(1.0, 9), (30, 1)), np.arange(30), order) == pytest.approx(1)
    assert vendi(3 * np.eye(7), np.arange(7), order) == pytest.approx(7)
