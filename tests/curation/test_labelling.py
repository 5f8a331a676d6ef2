"""The choice of images, the review and the advice on stopping, on simulated features."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

from fewsight.curation.labelling import review
from fewsight.curation.labelling.choosing import SCREEN, choose, greedy_cover
from fewsight.curation.labelling.model import Examples, LabelModel
from fewsight.curation.labelling.pool import LabellingPool
from fewsight.curation.labelling.progress import are_checks_due, progress_of
from fewsight.curation.labelling.space import LabelSpace, growing_spaces


class Clusters:
    """A pool with a cluster of each size."""

    def __init__(self, *sizes, noise=0.5, group_size=1):
        rng = np.random.default_rng(0)
        self.y = np.repeat(np.arange(len(sizes)), sizes)
        count = len(self.y)
        centres = rng.normal(size=(len(sizes), 24))
        self.features = (centres[self.y] + noise * rng.normal(size=(count, 24))).astype(np.float32)
        self.pool = LabellingPool(rng.permutation(count), np.arange(count) // group_size, np.arange(count))
        self.space = LabelSpace.of(self.features, (), self.pool, self.roles())

    def roles(self, training=(), checks=()):
        is_training, is_check = (np.isin(np.arange(len(self.y)), rows) for rows in (training, checks))
        return self.pool.roles(is_training | is_check, is_check, np.zeros(len(self.y), bool))

    def examples(self, rows, y=None):
        return Examples(rows, np.eye(self.y.max() + 1, dtype=bool)[(self.y if y is None else y)[rows]], False)

    def progress(self, training, checks, y_of_checks=None):
        examples = self.examples(training), self.examples(checks, y_of_checks)
        model = LabelModel.fit(self.space, examples[0])
        return progress_of(model, *examples, self.pool.groups[checks], self.roles(training, checks))


@pytest.mark.parametrize("seed", range(3))
def test_the_lazy_cover_picks_what_a_naive_loop_does(seed):
    rng = np.random.default_rng(seed)
    kernel, cover, weights = rng.random((30, 30)) ** 8, rng.random(30) / 9, rng.random(30)
    picks = greedy_cover(kernel, cover, weights, 8)
    for pick in picks:
        assert pick == np.argmax([np.maximum(row, cover) @ weights for row in kernel])
        cover = np.maximum(cover, kernel[pick])
    assert len(picks) == 8


def test_the_first_picks_reach_every_cluster_however_small():
    pool = Clusters(400, 200, 60, 30, 15)
    rows = pool.roles().to_choose
    assert set(pool.y[choose(pool.space, None, rows[:0], rows, 10)]) == {0, 1, 2, 3, 4}


def test_a_region_that_no_class_explains_is_asked_about():
    pool = Clusters(1500, 1500, 15)
    asked = np.array([row for row in pool.roles().to_choose if pool.y[row] < 2][:40])
    model = LabelModel.fit(pool.space, pool.examples(asked))
    rows = choose(pool.space, model, asked, pool.roles(asked).to_choose, SCREEN)
    assert 2 in pool.y[rows] and len({*rows} - {*asked}) == SCREEN


def test_whole_groups_are_reserved_and_stay_so():
    pool = Clusters(100, 100, group_size=4)
    first = pool.roles()
    assert first.is_reserved.sum() == 40
    assert not np.isin(pool.pool.groups[first.to_choose], pool.pool.groups[first.to_check]).any()
    later = pool.roles(first.to_choose[:50], first.to_check[:10])
    assert later.is_reserved.tolist() == first.is_reserved.tolist()
    assert later.checks.tolist() == first.to_check[:10].tolist()


def test_the_space_that_grows_ends_as_the_one_that_is_made_at_once():
    pool = Clusters(150, 150)
    *_, (space, count) = growing_spaces(pool.features.__getitem__, (), pool.pool, pool.roles())
    assert count == 300 and space.is_placed.all()
    assert space.points == pytest.approx(pool.space.points, abs=1e-4)
    assert np.linalg.norm(space.unsmoothed, axis=1) == pytest.approx(1, abs=1e-4)


def test_left_out_scores_are_those_of_a_ridge_regression_without_that_row():
    pool = Clusters(20, 20, 20, noise=2)
    examples = pool.examples(pool.pool.rows[:30])
    learned = np.arange(5, 30)
    view = pool.space.unsmoothed
    scores = review._left_out_ridge(view, examples, learned)
    for position, row in enumerate(examples.rows):
        rows, targets, _ = examples.take(learned[learned != position])
        fitted = Ridge(review._PENALTY).fit(view[rows], targets)
        assert scores[position] == pytest.approx(fitted.predict(view[[row]])[0], abs=1e-4)


def test_the_review_starts_with_the_flipped_labels_and_gives_the_true_ones():
    pool = Clusters(100, 100, 100)
    y = pool.y.copy()
    y[::10] = (y[::10] + 1) % 3
    examples = pool.examples(pool.pool.rows, y)
    rows, answers = review.disputed_labels(LabelModel.fit(pool.space, examples), examples)
    assert sorted(rows) == list(range(0, 300, 10)) and (answers.argmax(axis=1) == pool.y[rows]).all()


def test_the_accuracy_is_of_the_checks_and_the_advice_does_not_look_at_it():
    pool = Clusters(200, 200, 200)
    training, checks = pool.roles().to_choose[:90], pool.roles().to_check[:40]
    disputed = pool.y.copy()
    disputed[checks[:10]] = (disputed[checks[:10]] + 1) % 3
    good, poor = pool.progress(training, checks), pool.progress(training, checks, disputed)

    exact = stats.binomtest(30, 40).proportion_ci(method="exact")
    assert good.accuracy.value == 1
    assert (poor.accuracy.value, poor.accuracy.low, poor.accuracy.high) == pytest.approx((0.75, *exact))
    assert poor.baseline == np.bincount(disputed[checks]).max() / 40
    assert good.can_stop and poor.advice == good.advice


def test_there_is_no_stop_without_checks_with_few_labels_or_after_a_new_class():
    pool = Clusters(200, 200, 200)
    rows, checks = pool.roles().to_choose, pool.roles().to_check[:40]
    late = np.concatenate([rows[pool.y[rows] < 2][:89], rows[pool.y[rows] == 2][:1]])
    cases = {
        "Answer more checks": pool.progress(rows[:90], checks[:0]),
        "still few labels": pool.progress(rows[:30], checks),
        "a new class turned up": pool.progress(late, checks),
    }
    assert cases["Answer more checks"].accuracy is None
    for words, progress in cases.items():
        assert words in progress.advice and not progress.can_stop


def test_there_is_no_stop_while_labels_change_the_answers():
    pool = Clusters(200, 200, 200, noise=4)
    progress = pool.progress(pool.roles().to_choose[:90], pool.roles().to_check[:40])
    assert progress.changed_share > 0.05 and not progress.can_stop


def test_a_third_of_the_first_screens_are_checks_and_one_that_is_begun_is_finished():
    labels = checks = 0
    kinds = ""
    for _ in range(9):
        is_due = are_checks_due(labels, labels, checks)
        kinds += "LC"[is_due]
        labels, checks = labels + SCREEN * (not is_due), checks + SCREEN * is_due
    assert kinds == "LLCLLCLLC" and are_checks_due(40, 40, 25)
