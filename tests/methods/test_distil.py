import numpy as np
import pytest
import torch
from torch.nn import functional

from fewsight.nn.whitening import fit_whitening
from tests.tiny import VIT, assert_same_value_and_gradients, make_trainer


def unit(x):
    return x / x.norm()


def kl(teacher, student):
    p, q = (torch.stack(cosines).div(0.07).softmax(0) for cosines in (teacher, student))
    return (p * (p / q).log()).sum()


def test_cached_targets_are_each_images_own_and_labels_add_a_cross_entropy():
    trainer, timeline = make_trainer("distil", {"distil.label_weight": 2.0}, backbone=VIT)
    method, batch = trainer.method, trainer.feed.batch(trainer.method, 1)
    batch.labels[0] = -1
    pooled, targets = method.student.pooled(batch.views[0]), method.teacher.features[trainer.feed.rows(1)]
    naive = sum(1 - unit(method.projection(x)) @ unit(t) for x, t in zip(pooled, targets, strict=True))
    for x, label in zip(pooled[1:], batch.labels[1:], strict=True):
        log_p = method.head(x).log_softmax(0)
        naive = naive - 2 * (0.9 * log_p[label] + 0.1 * log_p.mean())
    assert_same_value_and_gradients(
        sum(method(batch, timeline.at(1)).values()), naive / 6, method.parameters()
    )
    assert method.teacher.features.mean(dim=0).abs().max() < 1e-4


def test_online_losses_equal_a_naive_loop_and_the_queue_moves_only_after_the_step():
    trainer, timeline = make_trainer("distil", {"distil.targets": "online", "distil.queue": 8}, backbone=VIT)
    trainer.step(timeline.at(0))
    method, batch = trainer.method, trainer.feed.batch(trainer.method, 1)
    share, earlier = batch.drawn["shares"][0], method.queue.clone()
    view = share * batch.views[0] + (1 - share) * batch.views[0][batch.drawn["partners"]]
    (pooled, tokens), taught = method.student(view), method.teacher.encode(view)
    queue, naive = [*map(unit, taught.pooled), *earlier[:2]], 0
    for image in range(6):
        ours, theirs = unit(method.projection(pooled[image])), unit(taught.pooled[image])
        naive = naive + kl([theirs @ q for q in queue], [ours @ q for q in queue])
        grid = method.patch_projection(tokens[image]).T.reshape(1, -1, 4, 4)
        ours = [unit(x) for x in functional.interpolate(grid, 3, mode="bilinear")[0].flatten(1).T]
        theirs = [unit(x) for x in taught.tokens[image]]
        for s, t in zip(ours, theirs, strict=True):
            naive = naive + kl([t @ other for other in theirs], [s @ other for other in ours]) / 9
    losses = method(batch, timeline.at(1))
    assert_same_value_and_gradients(sum(losses.values()), naive / 6, method.parameters(), tolerance=1e-4)
    assert torch.equal(method.queue, earlier)
    method.after_step(timeline.at(1))
    torch.testing.assert_close(method.queue, torch.stack(queue))


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_whitening_raises_the_variances_to_one_minus_its_power(power):
    rng = np.random.default_rng(0)
    features = 3 + rng.normal(size=(4000, 4)) * [1, 2, 3, 4] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    whitened = fit_whitening(features, power)(torch.tensor(features, dtype=torch.float32)).numpy()
    before, after = (np.linalg.eigvalsh(np.cov(x.T, bias=True)) for x in (features, whitened))
    np.testing.assert_allclose(after, (before / before.mean()) ** (1 - power), rtol=0.01)
    assert np.abs(whitened.mean(axis=0)).max() < 1e-4


def test_whitening_survives_constant_features():
    assert fit_whitening(np.ones((5, 3), np.float32), 1)(torch.ones(3)).abs().max() < 1e-3
