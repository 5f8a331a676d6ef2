"""``tile`` with polygons, points and mask rasters."""

import csv
import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import Affine
from rasterio.warp import reproject, transform, transform_bounds

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.rasters import class_raster
from fewsight.workflows.tile import painting

SIDE, SIZE, VOID = 64, 16, 255
UTM = "EPSG:32633"
GRID = Affine(10, 0, 500_000, 0, -10, 4_000_000)
pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::PendingDeprecationWarning"
)


def noise(side=SIDE):
    return np.random.default_rng(0).integers(1, 250, (side, side, 3), np.uint8)


def write_raster(path, values, crs=UTM, grid=GRID, **options):
    values = np.moveaxis(np.atleast_3d(values), 2, 0)
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], crs, grid, values.dtype, **options) as file:
        file.write(values)
    return path


@pytest.fixture
def home(tmp_path):
    return write_raster(tmp_path / "in" / "town.tif", noise()).parent


def on_ground(shape, crs=UTM):
    """Move a shape from the scene's pixels to a coordinate system."""
    return shapely.transform(shape, lambda points: np.transpose(transform(UTM, crs, *(GRID * points.T))))


def write_shapes(path, shapes, crs=UTM, is_stated=True, **attributes):
    geometries = shapely.to_wkb([shape and on_ground(shape, crs) for shape in shapes])
    columns = [
        np.array(cells, object if isinstance(cells[0], str) else None) for cells in attributes.values()
    ]
    kind = "Polygon" if path.suffix == ".shp" else "Unknown"
    stated = crs if is_stated else None
    options = {"geometry_type": kind, "crs": stated, "driver": "LIBKML" if path.suffix == ".kml" else None}
    pyogrio.raw.write(str(path), geometries, columns, list(attributes), **options)
    return path


def write_geojson(path, *geometries):
    features = [{"type": "Feature", "properties": {}, "geometry": each} for each in geometries]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def cut(home, **options):
    return fewsight.tile(home, SIZE, home.parent / "out", **options)


def rows_of(result):
    with result.table.open(encoding="utf-8") as file:
        return {(int(row["top"]), int(row["left"])): row for row in csv.DictReader(file)}


def mosaic(result, side=SIDE, void=VOID, source=None):
    whole = np.full((side, side), void, np.uint8)
    with result.table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["mask"] and source in (None, row["source"]):
                with Image.open(result.out / row["mask"]) as picture:
                    assert picture.mode == "L"
                    mask = np.asarray(picture)
                assert (mask != void).any()
                whole[int(row["top"]) :, int(row["left"]) :][: len(mask), : len(mask)] = mask
    return whole


def classes_of(result):
    return (result.out / "classes.txt").read_text("utf-8").splitlines()


def inside(shape):
    rows, columns = np.indices((SIDE, SIDE)) + 0.5
    return shapely.contains_xy(shape, columns, rows)


def kinds(result):
    return {notice.kind: notice for notice in result.notices}


FOREST = shapely.box(0, 0, 40, 32).difference(shapely.box(20, 20, 26, 26))
WATER = shapely.MultiPolygon([shapely.box(36, 2, 60, 12), shapely.Polygon([(3, 40), (30.2, 44), (9, 61.3)])])


def expected_cover():
    expected = np.select([inside(FOREST) & ~inside(WATER), inside(WATER) & ~inside(FOREST)], [1, 2], VOID)
    assert expected[22, 22] == expected[5, 38] == VOID
    return expected


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "crs", "is_stated"),
    [
        ("a.geojson", "EPSG:4326", True),
        ("a.gpkg", "EPSG:3857", True),
        ("a.kml", "EPSG:4326", True),
        ("a.shp", UTM, False),
        ("a.shp", "EPSG:4326", False),
        ("a.geojson", UTM, False),
    ],
)
def test_polygons_in_any_system_give_masks_with_holes_and_overlaps_void(home, name, crs, is_stated):
    write_shapes(home / name, [FOREST, WATER], crs, is_stated, landcover=["forest", "water"], ha=[0.5, 1.5])
    result = cut(home)
    assert np.array_equal(mosaic(result), expected_cover())
    assert classes_of(result) == ["1: forest", "2: water"]
    rows = rows_of(result)
    # The hole takes 14% of the second, and the third is half void.
    assert [rows[at]["label"] for at in ((0, 0), (16, 16), (16, 32))] == ["forest", "forest", ""]
    assert rows[48, 48]["mask"] == "" and result.masks == sum(bool(row["mask"]) for row in rows.values())
    assert ("coordinate system assumed" in kinds(result)) != is_stated
    assert "files not taken as rasters" not in kinds(result)
    bare = fewsight.tile(home, SIZE, home.parent / "bare", masks="none")
    assert [row["group"] for row in rows_of(bare).values()] == [row["group"] for row in rows.values()]
    assert "mask" not in rows_of(bare)[0, 0]


def test_faulty_features_are_repaired_or_left_out_in_pixel_coordinates(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(noise()).save(tmp_path / "in/slide.png")
    square, hole = [[2, 2], [30, 2], [30, 30], [2, 30]], [[25, 10], [35, 10], [35, 20], [25, 20], [25, 10]]
    bow_tie = [[0, 40], [21, 60], [21, 40], [0, 60], [0, 40]]
    write_geojson(
        tmp_path / "in/cells.json",
        {"type": "Polygon", "coordinates": [square, hole]},
        {"type": "Polygon", "coordinates": [bow_tie]},
        {"type": "LineString", "coordinates": square},
        None,
    )
    result = cut(tmp_path / "in", outside="background")
    wings = [shapely.Polygon([(x, 40), (10.5, 50), (x, 60)]) for x in (0, 21)]
    shape = shapely.union_all([shapely.Polygon(square).difference(shapely.Polygon(hole)), *wings])
    assert np.array_equal(mosaic(result), inside(shape))
    assert classes_of(result) == ["0: background", "1: cells"]
    assert kinds(result)["features that are no polygons or points"].count_of_cases == 2


def test_neither_the_scenes_no_data_nor_a_shape_without_a_class_is_background(tmp_path):
    values = noise()
    values[:4] = 0
    home = write_raster(tmp_path / "in/a.tif", values, nodata=0).parent
    boxes = [shapely.box(0, 0, 8, 8), shapely.box(20, 20, 30, 30)]
    write_shapes(home / "a.gpkg", boxes, label=["roof", None])
    expected = np.where(inside(boxes[1]), VOID, inside(boxes[0]))
    expected[:4] = VOID
    assert np.array_equal(mosaic(cut(home, outside="background")), expected)


def houses(*corners):
    return [shapely.box(x, y, x + 3, y + 3) for x, y in corners]


def test_one_class_has_background_only_where_somebody_looked(home):
    corner = houses(*((x, y) for x in (2, 8, 14) for y in (2, 8, 14)))
    write_shapes(home / "roofs.shp", corner, osm_id=list(range(1, 10)))
    mask = mosaic(cut(home))
    assert np.array_equal(mask[:17, :17], inside(shapely.union_all(corner))[:17, :17])
    assert (mask[24:] == VOID).all() and (mask[:, 24:] == VOID).all()

    everywhere = houses(*((x, y) for x in range(5, 60, 10) for y in range(5, 60, 10)))
    write_shapes(home / "roofs.shp", everywhere)
    result = fewsight.tile(home, SIZE, home.parent / "all")
    assert np.array_equal(mosaic(result), inside(shapely.union_all(everywhere)))
    assert {row["label"] for row in rows_of(result).values()} == {""}
    result = fewsight.tile(home, SIZE, home.parent / "void", outside="unlabelled")
    assert set(np.unique(mosaic(result))) == {1, VOID} and "masks of one class" in kinds(result)


def test_the_gap_between_two_surveyed_corners_is_not_background(home):
    corners = [(at + x, at + y) for at in (1, 54) for x in (0, 5) for y in (0, 5)]
    write_shapes(home / "roofs.shp", houses(*corners))
    mask = mosaic(cut(home))
    assert (mask[4, 4], mask[57, 57], mask[32, 32]) == (0, 0, VOID)


def test_points_label_their_tiles_if_they_agree_and_give_no_masks(home):
    points = [shapely.Point(at) for at in ((3, 3), (5, 9), (20, 3), (22, 9), (40, 50), (900, 3))]
    write_shapes(home / "p.geojson", points, "EPSG:4326", species=["oak", "Oak", "oak", "ash", "ash", "ash"])
    result = cut(home)
    rows = rows_of(result)
    assert {at: row["label"] for at, row in rows.items() if row["label"]} == {(0, 0): "oak", (48, 32): "ash"}
    assert "mask" not in rows[0, 0] and not (result.out / "classes.txt").exists()
    assert kinds(result)["shapes on no scene"].count_of_cases == 1
    assert fewsight.inspect(result.out).summary.count("2 classes")


def test_beside_polygons_a_point_paints_its_own_pixel(home):
    write_shapes(home / "a.gpkg", [FOREST, shapely.Point(50.5, 52.5)], label=["forest", "well"])
    result = cut(home)
    assert (
        np.argwhere(mosaic(result) == 2).tolist() == [[52, 50]] and rows_of(result)[48, 48]["label"] == "well"
    )


@pytest.mark.parametrize(
    ("attributes", "column", "outcome"),
    [
        ({"class_id": [4, 9], "class_name": ["b", "a"]}, None, ["1: a", "2: b"]),
        ({"kind": ["a", "b"], "owner": ["x", "y"]}, "Owner", ["1: x", "2: y"]),
        ({"fid_1": [1, 2], "area": [2.5, 3.5]}, None, ["0: background", "1: plots"]),
        ({"label": ["a", "b"]}, "none", ["0: background", "1: plots"]),
        ({"kind": ["a", "b"]}, None, "unclear .* 'kind' .*--column"),
        ({"label": ["a", "b"], "crop": ["c", "c"]}, None, "unclear .*--column"),
        ({"area": [2.5, 3.5]}, "area", "measurements"),
        ({"label": ["a", "b"]}, "lable", "Did you mean 'label'"),
    ],
)
def test_the_attribute_of_the_class_is_inferred_or_asked_for(home, attributes, column, outcome):
    write_shapes(home / "plots.gpkg", houses((2, 2), (20, 20)), **attributes)
    if isinstance(outcome, list):
        assert classes_of(cut(home, column=column)) == outcome
    else:
        with pytest.raises(FewsightError, match=outcome):
            cut(home, column=column)


def test_a_folder_with_a_file_for_each_class(home, cli):
    (folder := home.parent / "labels").mkdir()
    write_shapes(folder / "forest.shp", [FOREST])
    write_shapes(folder / "water.gpkg", [WATER])
    out = home.parent / "out"
    outcome = cli("tile", home, "--size", SIZE, "--out", out, "--masks", folder, "--column", "file", "--json")
    assert outcome.code == 0, outcome.err
    assert np.array_equal(mosaic(cut(home, masks=folder, column="file")), expected_cover())


def test_labels_elsewhere_stop_unless_they_only_lie_beside_a_scene_that_is_named(home):
    write_shapes(home / "far.gpkg", houses((1000, 0)))
    with pytest.raises(FewsightError, match=r"510000 to 510030 .* 500000 to 500640 .*--masks none"):
        cut(home)
    assert not (home.parent / "out").exists()
    assert fewsight.tile(home / "town.tif", SIZE, home.parent / "a").masks == 0
    write_shapes(home / "near.gpkg", houses((3, 3)))
    assert fewsight.tile(home / "town.tif", SIZE, home.parent / "b").masks == 1


def test_degrees_are_not_taken_for_the_pixels_of_a_scene_without_a_place(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(noise()).save(tmp_path / "in/a.png")
    write_shapes(tmp_path / "in/a.geojson", [FOREST], "EPSG:4326")
    with pytest.raises(FewsightError, match="without georeferencing"):
        cut(tmp_path / "in")


def test_outlines_and_cloud_masks_are_no_labels_and_no_imagery(home):
    write_shapes(home / "aoi.gpkg", [FOREST])
    write_raster(home / "town_cloud_mask.tif", inside(FOREST).astype(np.uint8))
    result = cut(home)
    assert (result.tiles, result.masks, kinds(result)["files not read as labels"].count_of_cases) == (
        16,
        0,
        2,
    )


@pytest.mark.parametrize(("crs", "side"), [("EPSG:4326", 23), ("EPSG:32634", 301), (UTM, 21)])
def test_a_mask_on_another_grid_is_warped_as_by_gdal(home, monkeypatch, crs, side):
    monkeypatch.setattr(class_raster, "_PIXELS_AT_ONCE", 500)
    left, bottom, right, top = transform_bounds(UTM, crs, 500_101, 3_999_303, 500_700, 4_000_052)
    grid = Affine((right - left) / side, 0, left, 0, (bottom - top) / side, top)
    values = np.random.default_rng(0).choice(np.uint8([3, 7, 9]), (side, side))
    write_raster(home / "landcover.tif", values, crs, grid, nodata=9)
    expected = np.zeros((SIDE, SIDE), np.uint8)
    places = {"src_transform": grid, "src_crs": crs, "dst_transform": GRID, "dst_crs": UTM}
    reproject(values, expected, src_nodata=9, dst_nodata=VOID, **places)
    result = cut(home)
    assert (mosaic(result) == expected).mean() > 0.99 and result.skipped == []
    assert classes_of(result) == ["3: 3", "7: 7"] and (expected[:, :4] == VOID).all()


STRIPES = np.repeat([np.arange(SIDE) // 22], SIDE, axis=0)


@pytest.mark.parametrize(
    ("stored", "written", "classes"),
    [
        ([0, 255, 0], [0, 255, 0], ["0: 0", "254: void", "255: 255"]),
        ([0, 1, 255], [0, 1, 255], ["0: 0", "1: 1"]),
        ([311, -5, 112], [2, 0, 1], ["0: -5", "1: 112", "2: 311"]),
    ],
)
def test_a_masks_values_are_kept_where_they_fit(home, stored, written, classes):
    write_raster(home / "town_mask.tif", np.int16(stored)[STRIPES], None, None)
    result = cut(home)
    void = 254 if "254: void" in classes else VOID
    assert classes_of(result) == classes and np.array_equal(
        mosaic(result, void=void), np.array(written)[STRIPES]
    )


def test_a_colour_table_gives_its_indices_and_categories_their_names(home):
    picture = Image.fromarray(STRIPES.astype(np.uint8))
    picture.putpalette([9, 9, 9, 200, 0, 0, 0, 0, 200])
    picture.save(home / "town.png")
    names = "".join(f"<Category>{name}</Category>" for name in ("No data", "crop", "water"))
    band = f'<PAMRasterBand band="1"><CategoryNames>{names}</CategoryNames></PAMRasterBand>'
    (home / "town.png.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    result = cut(home, masks=home / "town.png")
    assert classes_of(result) == ["1: crop", "2: water"] and result.tiles == 16
    assert np.array_equal(mosaic(result), np.array([VOID, 1, 2])[STRIPES])


def test_each_date_of_a_place_gets_its_own_mask_of_colours(tmp_path):
    colours = np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])
    for year, stripes in ((2020, STRIPES), (2021, STRIPES.T)):
        write_raster(tmp_path / f"in/town_{year}.tif", noise())
        write_raster(tmp_path / f"masks/town_{year}.tif", colours[stripes])
    result = cut(tmp_path / "in", masks=tmp_path / "masks")
    assert classes_of(result) == ["0: 0", "1: colour 0000ff", "2: colour ff0000"]
    assert np.array_equal(mosaic(result, source="town_2021.tif"), np.array([0, 2, 1])[STRIPES.T])


@pytest.mark.parametrize(
    ("values", "grid", "cause"),
    [
        (STRIPES / 2, GRID, "fractions"),
        (np.arange(SIDE**2, dtype=np.uint16).reshape(SIDE, SIDE), GRID, "different values"),
        (STRIPES.astype(np.uint8), Affine(10, 0, 510_000, 0, -10, 4_000_000), "510000 to .* 500000 to"),
        (STRIPES[:20].astype(np.uint8), None, "64 x 20 pixels"),
    ],
)
def test_a_raster_that_is_no_mask_of_the_scene_stops(home, values, grid, cause):
    file = write_raster(home.parent / "other.tif", values, grid and UTM, grid)
    with pytest.raises(FewsightError, match=cause):
        cut(home, masks=file)


def test_a_stopped_call_resumes_and_changed_labels_are_refused(home, monkeypatch):
    file = write_shapes(home / "a.gpkg", [FOREST, WATER], label=["forest", "water"])
    write, written = painting.write_image, []

    def write_and_stop(path, values):
        written.append(path.name)
        if len(written) == 6:
            raise KeyboardInterrupt
        write(path, values)

    monkeypatch.setattr(painting, "write_image", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        cut(home)
    assert not (home.parent / "out/tiles.csv").exists()
    (home.parent / "out/masks/town" / written[1]).unlink()
    result = cut(home)
    assert np.array_equal(mosaic(result), expected_cover())
    assert (written.count(written[0]), written.count(written[1])) == (1, 2)

    file.unlink()
    with pytest.raises(FewsightError, match=r"a\.gpkg .* not mixed"):
        cut(home)
    write_shapes(file, [FOREST, WATER], label=["water", "forest"])
    with pytest.raises(FewsightError, match="not mixed"):
        cut(home)
    assert np.array_equal(mosaic(result), expected_cover())


def test_a_scene_that_has_moved_gets_new_masks(home):
    write_shapes(home / "a.gpkg", [FOREST, WATER], label=["forest", "water"])
    cut(home)
    write_raster(home / "town.tif", noise(), grid=GRID * Affine.translation(32, 0))
    result = cut(home)
    assert np.array_equal(mosaic(result)[:, :32], expected_cover()[:, 32:])
    assert len(list(result.out.glob("masks/*/*"))) == result.masks


def test_a_folder_that_was_cut_without_labels_goes_on_so(home):
    table = cut(home).table.read_bytes()
    write_shapes(home / "a.gpkg", [FOREST])
    result = cut(home)
    assert result.table.read_bytes() == table and "new folder" in kinds(result)["files not read as labels"]


def test_a_class_map_stays_out_of_the_scenes_when_no_labels_are_wanted(home):
    write_raster(home / "landcover.tif", STRIPES.astype(np.uint8))
    assert [cut(home, masks="none").tiles for _ in range(2)] == [16, 16]


@pytest.mark.real_data
def test_published_footprints_and_a_published_mask(real_data, tmp_path):
    """The mask in this folder is of another place than its scene and footprints, so it is no oracle."""
    folder = real_data / "exports/geojson"
    footprints = shapely.union_all(shapely.from_geojson((folder / "geotiff_labels.geojson").read_text()))
    rows, columns = np.indices((900, 900)) + 0.5
    expected = shapely.contains_xy(footprints, 733_601 + columns / 2, 3_725_139 - rows / 2)
    result = fewsight.tile(folder, 300, tmp_path / "a")
    assert np.array_equal(mosaic(result, 900), expected)
    assert classes_of(result) == ["0: background", "1: building"]
    result = fewsight.tile(folder, 300, tmp_path / "b", masks=folder / "sample_fp_mask.tif")
    assert np.array_equal(mosaic(result, 900, 254), Image.open(folder / "sample_fp_mask.tif"))
    assert "masks matched by size" in kinds(result)
