import numpy as np
from sklearn.datasets import make_moons

from fewsight.evaluation.validation import HeldOut, cross_validated_probe
from fewsight.heads.propagation import LabelPropagation


def held_out(rng, truth, skill, units=None):
    logits = rng.normal(size=(len(truth), 3)) + skill * np.eye(3)[truth]
    return HeldOut(logits, truth, np.arange(len(truth)) if units is None else units)


def test_an_equal_rival_is_seldom_shown_better_and_a_better_one_usually():
    rng, truth = np.random.default_rng(0), np.arange(150) % 3

    def rate(skill):
        return np.mean(
            [held_out(rng, truth, skill).lead_over(held_out(rng, truth, 1.5)).is_shown for _ in range(40)]
        )

    assert rate(1.5) <= 0.075 and rate(2.5) >= 0.9 and rate(0.5) == 0


def test_copies_in_a_group_do_not_count_as_evidence():
    rng, truth = np.random.default_rng(1), np.arange(6) % 3
    better, worse = (held_out(rng, truth, skill) for skill in (3, 1))

    def copied(one, units):
        return HeldOut(one.logits.repeat(50, axis=0), truth.repeat(50), units)

    loose, grouped = np.arange(300), np.arange(4).repeat(75)
    assert copied(better, loose).lead_over(copied(worse, loose)).is_shown
    assert not copied(better, grouped).lead_over(copied(worse, grouped)).is_shown


def test_cross_validation_is_at_chance_on_grouped_noise():
    rng, units = np.random.default_rng(0), np.arange(60).repeat(4)
    found = [
        cross_validated_probe(rng.normal(size=(60, 80))[units], units % 2, units, 2, seed).accuracy
        for seed in range(20)
    ]
    assert abs(np.mean([each.value for each in found]) - 0.5) < 0.05
    assert sum(each.low < 0.5 < each.high for each in found) >= 16


def test_two_labels_spread_along_two_moons():
    points, truth = make_moons(600, noise=0.04, random_state=0)
    anchors = np.random.default_rng(0).uniform(-1, 2, (400, 2))
    features = np.exp(-20 * ((points[:, None] - anchors) ** 2).sum(axis=2)).astype(np.float32)
    rows = np.concatenate([np.flatnonzero(truth == label)[:1] for label in (0, 1)])
    nearest_label = np.linalg.norm(points[:, None] - points[rows], axis=2).argmin(axis=1)
    assert (
        (LabelPropagation(features).spread(rows, truth[rows], 2) == truth).mean()
        > 0.99
        > (nearest_label == truth).mean()
    )
