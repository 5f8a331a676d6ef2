import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from fewsight.core.seeds import numpy_generator
from fewsight.data.splits import hold_out, label_subset
from fewsight.heads import knn
from fewsight.heads.attentive import AttentiveClassifier
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.knn import knn_scores
from fewsight.heads.linear import LinearHead
from fewsight.heads.sgd import AttentiveHead, sgd_linear_weights
from fewsight.targets.classes import Classes
from fewsight.workflows.pretrain.collecting import effective_rank

CPU = torch.device("cpu")
CLASSES = Classes(["a", "b", "c"])
labelled_units = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 15)), min_size=1, max_size=60)


def blobs(n, width, classes=3):
    labels = np.arange(n) % classes
    noise = np.random.default_rng(n).normal(size=(n, width))
    return (noise + np.random.default_rng(0).normal(size=(classes, width))[labels] / 2).astype(
        np.float32
    ), labels


def labelled(features, labels):
    return LabelledFeatures(features, labels, np.arange(len(labels)))


def test_knn_equals_scikit_learns():
    (bank, labels), (queries, _) = blobs(200, 8), blobs(50, 8)
    oracle = KNeighborsClassifier(20, weights=lambda distance: np.exp((1 - distance) / 0.07), metric="cosine")
    np.testing.assert_allclose(
        knn_scores(bank, labels, queries, 3), oracle.fit(bank, labels).predict_proba(queries), atol=1e-4
    )


@pytest.mark.parametrize("keys_at_once", [7, 199, 1000])
def test_neighbours_equal_a_full_sort_at_any_block_size(keys_at_once, monkeypatch):
    monkeypatch.setattr(knn, "_KEYS_AT_ONCE", keys_at_once)
    monkeypatch.setattr(knn, "_QUERIES_AT_ONCE", 16)
    keys = blobs(200, 8)[0]
    queries = blobs(50, 8)[0]
    expected = cosine_similarity(queries, keys)
    cosines, rows = knn.nearest(keys, queries, 20)
    np.testing.assert_array_equal(rows, np.argsort(-expected)[:, :20])
    np.testing.assert_allclose(cosines, np.take_along_axis(expected, rows, axis=1), atol=1e-5)


@pytest.mark.parametrize(("n", "width"), [(300, 10), (30, 100)])
def test_the_linear_probe_equals_scikit_learns(n, width):
    (features, labels), (queries, _) = blobs(n, width), blobs(40, width)
    features[:, 0], queries[:, 0] = 3, 3
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (0.01 * n), tol=1e-8, max_iter=1000))
    model = LinearHead(penalty=0.01).fit(labelled(features, labels), CLASSES, 0)
    expected = oracle.fit(features.astype(float), labels).predict_proba(queries)
    np.testing.assert_allclose(special.softmax(model.scores(queries), axis=1), expected, atol=5e-3)


def test_noise_gets_a_stronger_penalty_than_clean_signal():
    features, labels = blobs(400, 20)
    shuffled = np.random.default_rng(0).permutation(labels)
    clean = features + 5 * np.eye(20, dtype=np.float32)[labels]
    on_noise = LinearHead().fit(labelled(features, shuffled), CLASSES, 0)
    on_signal = LinearHead().fit(labelled(clean, labels), CLASSES, 0)
    assert on_noise.penalty > 10 * on_signal.penalty


def test_the_sgd_probe_equals_a_plain_pytorch_loop_at_each_rate():
    (features, labels), rates = blobs(70, 6), (0.1, 1.0)
    ours = sgd_linear_weights(labelled(features, labels), 3, rates, 5, 32, 0, CPU)
    for rate, weights in zip(rates, ours, strict=True):
        logits = features @ weights[:, :-1].T + weights[:, -1]
        rng, layer = numpy_generator(0, "sgd probe"), torch.nn.Linear(6, 3)
        layer.weight.data, layer.bias.data = torch.tensor(rng.normal(0, 0.01, (3, 6))).float(), torch.zeros(3)
        optimiser = torch.optim.SGD(layer.parameters(), rate * 32 / 256, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 5)
        for _ in range(5):
            for rows in np.split(rng.permutation(70), [32, 64]):
                optimiser.zero_grad()
                functional.cross_entropy(
                    layer(torch.tensor(features[rows])), torch.tensor(labels[rows])
                ).backward()
                optimiser.step()
            schedule.step()
        np.testing.assert_allclose(logits, layer(torch.tensor(features)).detach(), atol=1e-5)


def test_the_attentive_head_equals_plain_attention():
    torch.manual_seed(0)
    tokens = 3 * torch.randn(5, 7, 12) + 1
    head = AttentiveClassifier(tokens, 4, 3)
    head.query.data *= 100
    normed = functional.batch_norm(tokens.mT, None, None, training=True, eps=1e-6).mT
    keys, values = (layer(normed).unflatten(-1, (4, 3)).transpose(1, 2) for layer in (head.key, head.value))
    pooled = functional.scaled_dot_product_attention(head.query.expand(5, -1, -1, -1), keys, values)
    torch.testing.assert_close(head(tokens), head.classifier(pooled.flatten(1)))


def test_the_attentive_probe_finds_a_label_that_one_token_holds():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    tokens = rng.normal(size=(400, 64, 4)).astype(np.float32)
    tokens[np.arange(400), rng.integers(64, size=400), :2] = np.stack(
        [np.full(400, 6), 4 * labels - 2], axis=1
    )
    head = AttentiveHead(attentive_rates=[0.03], attentive_heads=1)
    fitted = head.fit(labelled(tokens[:300], labels[:300]), Classes(["a", "b"]), 0)
    assert (fitted.scores(tokens[300:]).argmax(axis=1) == labels[300:]).mean() > 0.95


@given(labelled_units, st.floats(0.05, 0.95), st.integers(0, 9))
def test_a_hold_out_keeps_units_whole_and_every_class_in_training(items, fraction, seed):
    labels, units = np.array(items).T
    held = hold_out(labels, units, fraction, seed)
    assert not set(units[held]) & set(units[~held])
    assert set(labels[~held]) == set(labels)


def test_a_hold_out_is_stratified():
    labels = np.repeat([0, 1, 2], [100, 20, 2])
    assert np.bincount(labels[hold_out(labels, np.arange(122), 0.2, 0)]).tolist() == [20, 4, 1]


def test_label_subsets_are_stratified_nested_and_differ_by_draw():
    labels = np.repeat([0, 1, 2], [100, 29, 2])
    small, large = (label_subset(labels, np.arange(131), fraction, 0) for fraction in (0.1, 0.29))
    assert np.bincount(labels[small]).tolist() == [10, 2, 1] and np.bincount(labels[large]).tolist() == [
        29,
        8,
        1,
    ]
    assert set(small) < set(large) and set(small) != set(label_subset(labels, np.arange(131), 0.1, 0, draw=1))


def test_effective_rank_counts_equal_directions():
    assert effective_rank(np.tile(np.eye(8)[:5], (4, 1))) == pytest.approx(5, abs=1e-3)
    assert effective_rank(np.ones((3, 8))) == pytest.approx(1, abs=1e-3)
