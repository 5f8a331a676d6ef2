from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fewsight.nn.patches import patchify, unpatchify
from tests.tiny import assert_same_value_and_gradients, make_trainer


def first_batch(name, settings=None):
    trainer, timeline = make_trainer(name, settings)
    return trainer.method, trainer.feed.batch(trainer.method, 0), timeline.at(0)


def standardised_square(image, index, side):
    row, column = divmod(int(index), image.shape[-1] // side)
    values = image[:, row * side : (row + 1) * side, column * side : (column + 1) * side].flatten()
    return (values - values.mean()) / (values.var() + 1e-6).sqrt()


def scrambled(images, where, side):
    """``images`` with other pixels in the squares that ``where`` [B, N] or [N] marks."""
    squares = patchify(images, side)
    return unpatchify(torch.where(where[..., None], 3 - 2 * squares.flip(-1), squares), side)


def assert_loss_is(expected, method, batch, clock):
    assert_same_value_and_gradients(sum(method(batch, clock).values()), expected, method.parameters())


def test_mae_equals_a_loop_that_restores_raster_order():
    method, batch, clock = first_batch("mae", {"mae.standardise_targets": True})
    errors = []
    for image, visible in zip(batch.views[0], batch.drawn["visible"].sort().values, strict=True):
        pooled, tokens = method.student(image[None], keep=visible[None])
        known = dict(zip(visible.tolist(), method.bridge(tokens[0]), strict=True))
        grid = [known.get(place, method.mask_token) + method.positions[place] for place in range(16)]
        painted = method.head(method.decoder(torch.stack([method.bridge(pooled[0]), *grid])[None]))[0, 1:]
        errors += [
            (painted[p] - standardised_square(image, p, 4)).square().mean()
            for p in range(16)
            if p not in known
        ]
    assert len(errors) == 6 * 12
    assert_loss_is(sum(errors) / len(errors), method, batch, clock)


def test_beit_equals_a_loop_on_nearest_codes():
    method, batch, clock = first_batch("beit")
    losses = []
    for image, hidden in zip(batch.views[0], batch.drawn["hidden"], strict=True):
        logits = method.head(method.student(image[None], replace=(hidden[None], method.mask_token)).tokens[0])
        codes = torch.cdist(patchify(image[None], 4)[0], method.codebook).argmin(dim=1)
        losses.append(functional.cross_entropy(logits[hidden], codes[hidden]))
    assert len(method.tokenise(patchify(batch.views[0], 4).flatten(0, 1)).unique()) > 4
    assert_loss_is(sum(losses) / len(losses), method, batch, clock)


def test_aim_equals_a_loop_over_targets_outside_the_prefix():
    method, batch, clock = first_batch("aim", {"aim.standardise_targets": True})
    losses = []
    for image, prefix in zip(batch.views[0], batch.drawn["prefix"].tolist(), strict=True):
        mask = torch.tensor([[key <= query or key < prefix for key in range(16)] for query in range(16)])
        outputs = method.head(method.student(image[None], attention=mask).tokens[0] + method.positions)
        errors = [
            (outputs[p - 1] - standardised_square(image, p, 4)).square().mean() for p in range(prefix, 16)
        ]
        losses.append(sum(errors) / len(errors))
    assert_loss_is(sum(losses) / len(losses), method, batch, clock)


@pytest.mark.parametrize(("block", "ahead", "loss"), [(2, 1, "l2"), (2, 2, "l1"), (1, 1, "l2")])
def test_xtra_equals_a_loop_over_next_blocks(block, ahead, loss):
    own = {"block": block, "ahead": ahead, "loss": loss, "standardise_targets": True}
    method, batch, clock = first_batch("xtra", {f"xtra.{key}": value for key, value in own.items()})
    block_of = [row // block * (4 // block) + column // block for row in range(4) for column in range(4)]
    mask = torch.tensor([[key <= query for key in block_of] for query in block_of])
    tokens = method.student(batch.views[0], attention=mask).tokens
    decoded, expected = method.decoder(method.bridge(tokens) + method.positions, mask), 0
    for distance, head in enumerate(method.heads, start=1):
        errors = [
            head(torch.cat([outputs[token] for token in range(16) if block_of[token] == source]))
            - standardised_square(image, source + distance, 4 * block)
            for image, outputs in zip(batch.views[0], decoded, strict=True)
            for source in range(max(block_of) + 1 - distance)
        ]
        expected = expected + torch.stack(errors).abs().pow(2 if loss == "l2" else 1).mean() / ahead
    assert_loss_is(expected, method, batch, clock)


def test_supervised_is_smoothed_cross_entropy():
    method, batch, clock = first_batch("supervised")
    log_p = method.head(method.student(batch.views[0]).pooled).log_softmax(dim=1)
    terms = [-0.9 * row[label] - 0.1 * row.mean() for row, label in zip(log_p, batch.labels, strict=True)]
    assert_loss_is(sum(terms) / len(terms), method, batch, clock)


@pytest.mark.parametrize("changed_from", [1, 2])
def test_later_blocks_never_change_an_earlier_xtra_prediction(changed_from):
    method, batch, _ = first_batch("xtra")
    other = scrambled(batch.views[0], torch.arange(4) >= changed_from, 8)
    before, after = method.predict(batch.views[0])[0], method.predict(other)[0]
    assert torch.equal(before[:, :changed_from], after[:, :changed_from])
    assert not torch.equal(before[:, changed_from], after[:, changed_from])


@pytest.mark.parametrize("changed_from", [5, 9, 14])
def test_later_patches_never_change_an_earlier_aim_prediction(changed_from):
    method, batch, _ = first_batch("aim")
    other, prefix = (
        scrambled(batch.views[0], torch.arange(16) >= changed_from, 4),
        torch.tensor([1, 2, 3, 4, 5, 5]),
    )
    before, after = method.predict(batch.views[0], prefix), method.predict(other, prefix)
    assert torch.equal(before[:, :changed_from], after[:, :changed_from])
    assert not torch.equal(before[:, changed_from], after[:, changed_from])


@pytest.mark.parametrize("name", ["mae", "beit", "ibot"])
def test_hidden_pixels_never_reach_the_encoder(name):
    method, batch, clock = first_batch(name)
    if name == "mae":
        hidden = [torch.zeros(6, 16, dtype=torch.bool).scatter_(1, batch.drawn["hidden"], True)]
    else:
        hidden = batch.drawn["masks"].unbind(1) if name == "ibot" else [batch.drawn["hidden"]]
    encoded = []
    method.student.register_forward_hook(lambda module, inputs, output: encoded.append(output.tokens))
    method(batch, clock)
    for masks in (hidden, [~mask for mask in hidden]):
        method(
            replace(batch, views=[scrambled(*pair, 4) for pair in zip(batch.views, masks, strict=True)]),
            clock,
        )
    assert torch.equal(encoded[0], encoded[1])
    assert not torch.equal(encoded[0], encoded[2])


@pytest.mark.parametrize("ratio", [0.01, 1.0])
@pytest.mark.parametrize("name", ["mae", "beit", "ibot"])
def test_a_two_by_two_grid_hides_one_patch_and_shows_one(name, ratio):
    own = (
        {"ibot.mask_ratio": [ratio, ratio], "ibot.mask_probability": 1}
        if name == "ibot"
        else {f"{name}.mask_ratio": ratio}
    )
    method, batch, clock = first_batch(name, own | {"backbone.patch": 8})
    drawn = batch.drawn["masks" if name == "ibot" else "hidden"]
    counts = torch.tensor(drawn.shape[1]) if name == "mae" else drawn.sum(dim=-1)
    assert 1 <= counts.min() <= counts.max() <= 3
    assert sum(method(batch, clock).values()).isfinite()
