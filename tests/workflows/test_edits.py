import numpy as np
import pytest

from fewsight.workflows.sensitivity import edits
from fewsight.workflows.sensitivity.edits import object_mask

ROWS, COLUMNS = np.ogrid[:60, :80]
DISC = np.hypot(ROWS - 30, COLUMNS - 25) < 18
SECOND = np.hypot(ROWS - 30, COLUMNS - 62) < 9


def scene(mask, colour=(30, 160, 60), backdrop=255):
    return np.where(mask[..., None], colour, backdrop).astype(np.uint8)


def test_the_mask_holds_every_object_and_its_highlights():
    picture = scene(DISC | SECOND)
    picture[28:32, 23:27] = 255
    mask = object_mask(picture)
    assert mask[DISC | SECOND].all()
    assert mask.sum() < 1.2 * (DISC | SECOND).sum()


def test_a_texture_or_a_blank_has_no_object():
    assert object_mask(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)) is None
    assert object_mask(np.zeros((40, 40, 3), dtype=np.uint8)) is None


@pytest.mark.parametrize("as_float", [False, True])
def test_spots_darken_only_the_object_and_the_sham_has_their_energy(as_float):
    picture, rng = scene(DISC).astype(np.float32) / 255 if as_float else scene(DISC), np.random.default_rng(0)
    spotted = edits.dark_spots(picture, DISC, np.zeros(3), rng)
    change = spotted.astype(float) - picture
    assert spotted.dtype == picture.dtype
    assert change.max() == 0
    assert not change[~DISC].any()
    assert 0.01 < change[DISC].any(axis=1).mean() < 0.2
    sham = edits.matched_noise(picture, spotted, rng).astype(float) - picture
    assert np.linalg.norm(sham) == pytest.approx(np.linalg.norm(change), rel=0.1)


def test_a_swap_brings_the_donors_backdrop_without_its_object():
    donor = scene(SECOND, (200, 0, 0), 90)[::2, ::2]
    swapped = edits.swap_backdrop(scene(DISC), DISC, donor, SECOND[::2, ::2])
    assert np.array_equal(swapped, scene(DISC, backdrop=90))


def test_shrinking_averages_blocks_and_leaves_small_images_alone():
    pixels = np.arange(36, dtype=np.float32).reshape(4, 9, 1)
    assert edits.shrunk(pixels, 2)[..., 0].tolist() == [[5, 7, 9, 11], [23, 25, 27, 29]]
    assert edits.shrunk(pixels, 3) is pixels
