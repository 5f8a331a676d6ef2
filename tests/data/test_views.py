from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as oracle

from fewsight.data.transforms import colour, geometry
from fewsight.data.transforms.views import ViewsConfig, _recoloured, draw_boxes, draw_jitter

PLAIN = ViewsConfig(
    global_area=(1, 1), aspect=(1, 1), flip=0, jitter=0, grey=0, blur=(0, 0, 0), solarise=(0, 0, 0)
)


def noise(count=4, bands=3, side=20):
    return torch.rand(count, bands, side, side, generator=torch.Generator().manual_seed(0))


def view_of(images, size=20, **changes):
    (view,) = PLAIN.model_copy(update=changes).global_views(size, 1)
    return view(images, np.random.default_rng(0))


@given(st.integers(0, 1000), st.integers(4, 40), st.sampled_from([0, 2**23]))
def test_crops_and_flips_equal_torchvision(seed, size, tabled):
    rng, images = np.random.default_rng(seed), noise()
    boxes, flips = draw_boxes(rng, 4, 20, (0.05, 1), (0.5, 2)), rng.random(4) < 0.5
    with mock.patch.object(geometry, "_MOST_TABLED_VALUES", tabled):
        crops = geometry.resized_crop(images, boxes, size, flips)
    for image, box, flip, crop in zip(images, boxes.tolist(), flips, crops, strict=True):
        expected = oracle.resized_crop(image, *box, [size, size], InterpolationMode.BICUBIC, antialias=True)
        torch.testing.assert_close(
            crop, (expected.flip(-1) if flip else expected).clamp(0, 1), atol=2e-5, rtol=0
        )


@given(st.integers(0, 1000), st.integers(4, 40), st.sampled_from([1, 3, 6]))
def test_crops_of_bytes_equal_pillows(seed, size, bands):
    rng = np.random.default_rng(seed)
    # Mid-tones, as the two clip an overshoot between their passes in different places.
    pixels = rng.integers(64, 192, size=(4, 20, 20, bands), dtype=np.uint8)
    boxes, flips = draw_boxes(rng, 4, 20, (0.05, 1), (0.5, 2)), rng.random(4) < 0.5
    crops = geometry.resized_crop(torch.from_numpy(pixels).permute(0, 3, 1, 2), boxes, size, flips)
    for image, (top, left, height, width), flip, crop in zip(pixels, boxes, flips, crops, strict=True):
        cut = Image.fromarray(image[top : top + height, left : left + width, -1])
        expected = np.asarray(cut.resize((size, size), Image.BICUBIC))
        np.testing.assert_allclose(255 * crop[-1], expected[:, ::-1] if flip else expected, atol=2.01)


@pytest.mark.parametrize("size", [7, 40])
def test_resize_equals_pillow(size):
    image = noise(1, 1)
    expected = np.asarray(Image.fromarray(image[0, 0].numpy()).resize((size, size), Image.BICUBIC)).clip(0, 1)
    np.testing.assert_allclose(geometry.resize(image, size)[0, 0], expected, atol=1e-5)


def test_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(noise(1, 1, 64)[0], (0.4, 1), (0.75, 4 / 3)) for _ in range(1500)]
    )
    ours = draw_boxes(np.random.default_rng(0), 1500, 64, (0.4, 1), (0.75, 4 / 3))
    assert min(stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue for column in range(4)) > 0.01


def test_quarter_turns_equal_pillow():
    images = noise(4, 1)
    for turns, (turned, image) in enumerate(
        zip(geometry.quarter_turn(images.clone(), np.arange(4)), images, strict=True)
    ):
        np.testing.assert_array_equal(turned[0], Image.fromarray(image[0].numpy()).rotate(90 * turns))


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (lambda images, a: colour.blend(images, a, 0 * a, 0 * a), oracle.adjust_brightness, [0, 0.6, 1, 1.8]),
        (lambda images, a: colour.blend(images, a, 0 * a, 1 - a), oracle.adjust_contrast, [0, 0.6, 1, 1.8]),
        (lambda images, a: colour.blend(images, a, 1 - a, 0 * a), oracle.adjust_saturation, [0, 0.6, 1, 1.8]),
        (colour.hue, oracle.adjust_hue, [-0.5, -0.1, 0, 0.37]),
    ],
)
def test_colour_changes_equal_torchvision(ours, theirs, amounts):
    images = noise()
    images[..., 0] = 0.5
    images[:, 1, 0] = images[:, 0, 0]
    expected = torch.stack([theirs(image, amount) for image, amount in zip(images, amounts, strict=True)])
    torch.testing.assert_close(
        ours(images, torch.tensor(amounts).view(4, 1, 1, 1)), expected, atol=1e-5, rtol=0
    )


def test_grey_and_solarise_equal_torchvision():
    images = noise()
    torch.testing.assert_close(view_of(images, grey=1), oracle.rgb_to_grayscale(images, 3))
    torch.testing.assert_close(view_of(images, solarise=(1, 0, 0)), oracle.solarize(images, 0.5))


@pytest.mark.parametrize("side", [20, 100])
def test_blur_equals_torchvision(side):
    images, sigmas = noise(side=side), [0.1, 0.7, 1.3, 2.0]
    expected = [
        oracle.gaussian_blur(image, [13, 13], [sigma]) for image, sigma in zip(images, sigmas, strict=True)
    ]
    torch.testing.assert_close(geometry.blur(images, np.array(sigmas), 6), torch.stack(expected))


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({"global_area": (0.2, 0.9)}, 8),
        ({"jitter": 1}, 8),
        ({"blur": (1, 0, 0), "blur_sigma": (0.5, 2)}, 8),
        ({"flip": 0.5}, 2),
        ({"quarter_turns": True}, 3),
        ({"grey": 0.5}, 2),
    ],
)
def test_copies_of_one_image_each_get_their_own_draw(changes, kinds):
    copies = noise(1).repeat(8, 1, 1, 1)
    assert len(view_of(copies, **changes).unique(dim=0)) >= kinds
    assert torch.equal(copies, noise(1).repeat(8, 1, 1, 1))


def test_jitter_is_torchvisions_four_changes_in_each_images_own_order():
    config, images = PLAIN.model_copy(update={"jitter": 0.8}), noise(200, side=6)
    blends, hues, turns = draw_jitter(np.random.default_rng(0), np.arange(200) < 160, config, is_colour=True)
    orders = set()
    for row, (image, ours) in enumerate(
        zip(images, _recoloured(images.clone(), blends, hues, turns), strict=True)
    ):
        steps = [
            (
                oracle.adjust_saturation
                if grey
                else oracle.adjust_contrast
                if mean
                else oracle.adjust_brightness,
                own,
            )
            for own, grey, mean in blends[..., row]
        ]
        steps.insert(turns[row], (oracle.adjust_hue, hues[row]))
        for change, amount in steps if row < 160 else ():
            image = change(image, amount)
        orders |= {tuple(change for change, _ in steps)} if row < 160 else set()
        torch.testing.assert_close(ours, image, atol=1e-4, rtol=0)
    assert len(orders) == 24


def test_part_of_a_batch_gets_the_draws_of_the_whole():
    view, images = ViewsConfig(quarter_turns=True).global_views(12, 2)[1], noise(16)
    part = view(images[6:12], np.random.default_rng(0), 16, slice(6, 12))
    torch.testing.assert_close(part, view(images, np.random.default_rng(0))[6:12])


def test_many_bands_get_no_hue_saturation_or_grey():
    images = noise(bands=13)
    changed = view_of(images, jitter=1, brightness=0, contrast=0, saturation=1, hue=0.5, grey=1)
    torch.testing.assert_close(changed, images)


def test_local_crops_are_native_or_upsampled_from_the_same_pixels():
    native = ViewsConfig(local_crops=3, local_size=8).local_views(20)
    upsampled = ViewsConfig(local_crops=3, local_size=8, upsample_local=True).local_views(20)
    small, large = (views[0](noise(), np.random.default_rng(1)) for views in (native, upsampled))
    assert len(native) == 3 and small.shape[-1] == 8
    torch.testing.assert_close(large, geometry.resize(small, 20))


def test_padding_gives_shifted_copies():
    (view,) = PLAIN.model_copy(update={"pad": 0.1}).global_views(20, 1)
    image = noise(1)
    shifts = oracle.pad(image, [2]).unfold(2, 20, 1).unfold(3, 20, 1).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    crops = replace(view, area=((20 / 24) ** 2,) * 2)(image.repeat(6, 1, 1, 1), np.random.default_rng(0))
    assert torch.cdist(crops.flatten(1).double(), shifts.flatten(1).double()).min(dim=1).values.max() < 1e-4
    assert len(crops.unique(dim=0)) > 3
