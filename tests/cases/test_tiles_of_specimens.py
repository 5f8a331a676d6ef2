"""``tile`` on scenes that are a file for each band, and on slides that have a label and a patient."""

import numpy as np
import pytest
import rasterio

import fewsight
from fewsight.data.loading import load_images
from tests.pictures import photograph
from tests.specimens import save, write_table


def write_band(path, values, metres, east=500_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = rasterio.Affine(metres, 0, east, 0, -metres, 5_000_000)
    form = {"crs": "EPSG:32633", "transform": transform, "dtype": values.dtype, "count": 1}
    lossless = {"reversible": True, "quality": 100} if path.suffix == ".jp2" else {}
    with rasterio.open(path, "w", height=len(values), width=values.shape[1], **form, **lossless) as file:
        file.write(values, 1)


def band(rng, side):
    return rng.integers(1, 9000, (side, side), dtype=np.uint16)


def first_tile(folder):
    tiles = load_images(folder)
    return tiles.parts[0].reading.band_names, np.moveaxis(tiles.read(0) * 65535, 2, 0).round()


def test_landsats_bands_are_one_scene_without_its_quality_layer(tmp_path):
    rng = np.random.default_rng(0)
    bands = {name: band(rng, 32) for name in ("SR_B2", "SR_B3", "SR_B4", "ST_B10", "QA_PIXEL")}
    for name, values in bands.items():
        write_band(tmp_path / f"scenes/LC08_L2SP_190026_T1_{name}.TIF", values, 30)
    result = fewsight.tile(tmp_path / "scenes", 16, tmp_path / "tiles")
    names, tile = first_tile(result.out)
    assert (result.tiles, names) == (4, ("B2", "B3", "B4", "B10"))
    assert np.array_equal(tile, [values[:16, :16] for values in bands.values()][:4])
    assert [(skip.path[-12:], skip.reason[:15]) for skip in result.skipped] == [
        ("QA_PIXEL.TIF", "a quality layer")
    ]
    assert [each.name for each in (result.out / "tiles").iterdir()] == ["LC08_L2SP_190026_T1"]


def test_sentinels_resolutions_are_put_on_the_finest_grid(tmp_path):
    rng = np.random.default_rng(0)
    bands = {(name, 10): band(rng, 40) for name in ("B02", "B08")}
    bands |= {(name, 20): band(rng, 20) for name in ("B02", "B8A", "SCL")}
    for (name, metres), values in bands.items():
        write_band(tmp_path / f"IMG_DATA/R{metres}m/T33UUP_20240501_{name}_{metres}m.jp2", values, metres)
    names, tile = first_tile(fewsight.tile(tmp_path / "IMG_DATA", 15, tmp_path / "tiles", block=0).out)
    expected = [bands["B02", 10], bands["B08", 10], np.kron(bands["B8A", 20], np.ones((2, 2)))]
    assert names == ("B02", "B08", "B8A") and np.array_equal(tile, np.stack(expected)[:, :15, :15])


def test_bands_of_other_ground_are_not_stacked(tmp_path):
    rng = np.random.default_rng(0)
    for name, east in (("B2", 500_000), ("B3", 500_300)):
        write_band(tmp_path / f"scenes/scene_SR_{name}.TIF", band(rng, 32), 30, east)
    with pytest.raises(fewsight.FewsightError, match="B3 covers other ground"):
        fewsight.tile(tmp_path / "scenes", 16, tmp_path / "tiles")


def slide(rng):
    """Return two tiles of tissue over two of noisy glass."""
    glass = rng.normal((238, 236, 240), 5, (32, 64, 3)).clip(0, 255).astype(np.uint8)
    return np.concatenate([photograph(rng)[:32], glass])


def test_tiles_inherit_the_class_folder_and_glass_is_dropped(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        save(tmp_path / f"slides/{('benign', 'tumour')[number % 2]}/S{number}.tif", slide(rng))
    result = fewsight.tile(tmp_path / "slides", 32, tmp_path / "tiles", block=1)
    tiles = load_images(result.out)
    assert (result.tiles, result.blank, result.groups) == (12, 12, 6)
    assert all(
        ("benign", "tumour")[int(group[1]) % 2] == label
        for group, label in zip(tiles.groups, tiles.labels, strict=True)
    )
    assert not fewsight.inspect(tmp_path / "tiles").batches
    assert fewsight.tile(tmp_path / "slides", 32, tmp_path / "all", keep_blank=True).tiles == 24


@pytest.mark.parametrize(
    ("key", "given"), [("slide", "slides"), ("path", "slides"), ("path", "slides/cases.csv")]
)
def test_tiles_inherit_a_tables_label_and_patient(tmp_path, key, given):
    rng = np.random.default_rng(0)
    suffix = ".tif" * (key == "path")
    rows = [
        (f"S{at}{suffix}", ("benign", "tumour")[at // 2 % 2], f"P{at // 2}", f"L{at % 2}") for at in range(8)
    ]
    for number in range(8):
        save(tmp_path / f"slides/S{number}.tif", slide(rng))
    write_table(tmp_path / "slides/cases.csv", f"{key},label,patient,lab", rows)
    tiles = load_images(fewsight.tile(tmp_path / given, 32, tmp_path / "tiles").out)
    assert list(zip(tiles.labels, tiles.groups, tiles.batches, strict=True)) == [
        row[1:] for row in rows for _ in "ab"
    ]
