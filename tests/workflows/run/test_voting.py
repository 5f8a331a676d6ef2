"""A companion's share of the vote, on simulated scores."""

import numpy as np
import pytest

from fewsight.evaluation.held_out import HeldOut
from fewsight.heads.linear import LinearHead
from fewsight.targets.classes import Classes
from fewsight.workflows.run.voting import vote_by_agreement, vote_by_labels

Y = np.arange(2000) % 4


def scores(signal, seed, scale=1.0):
    return scale * (signal * np.eye(4)[Y] + np.random.default_rng(seed).normal(size=(len(Y), 4)))


def held_out(values):
    return HeldOut(values, Y, np.arange(len(Y)), Classes(list("abcd")))


def test_independent_equals_share_the_vote_whatever_their_scales():
    fusion, companion = held_out(scores(2, 0, scale=0.01)), held_out(scores(2, 1, scale=30))
    vote = vote_by_labels(fusion, companion, fusion)
    assert vote.share == pytest.approx(0.5, abs=0.11) and vote.held_out.value() > fusion.value() + 0.05


def test_a_companion_that_knows_nothing_new_is_left_out():
    fusion = scores(2, 0)
    blurred = held_out(fusion + scores(0, 1))
    assert not vote_by_labels(held_out(fusion), blurred, held_out(fusion)).is_joined
    assert not vote_by_agreement(fusion, scores(1, 1)).is_joined


def test_the_joined_head_gives_the_validated_scores_though_the_fusions_was_refitted_on_another_scale():
    fusion, companion = scores(2, 0), scores(2, 1)
    vote = vote_by_labels(held_out(fusion), held_out(companion), held_out(7 * fusion))
    head = vote.head(*(LinearHead(weight=scale * np.eye(4), bias=np.zeros(4)) for scale in (7, 1)))
    np.testing.assert_allclose(head.scores(np.hstack([fusion, companion])), vote.held_out.scores, atol=1e-3)


def test_the_changed_answers_bound_the_change_in_accuracy():
    fusion, companion = scores(2.5, 0), scores(5, 1, scale=20)
    vote = vote_by_agreement(fusion, companion)
    together = (vote.factors[0] * fusion + vote.factors[1] * companion).argmax(axis=1)
    assert (
        vote.is_joined
        and 0 < (together == Y).mean() - (fusion.argmax(axis=1) == Y).mean() <= vote.changed.value
    )
