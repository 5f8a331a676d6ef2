"""Areas of a map's classes, reference points, and the sample to label."""

import csv
import json
import math

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio import Affine
from rasterio.warp import transform
from scipy.integrate import quad

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.data.rasters import class_map
from fewsight.workflows.predict.areas import ReferencePoints, area_table, class_areas, write_points_to_label

LEGEND = {1: "forest", 2: "water"}
GRID = Affine(10, 0, 500_000, 0, -10, 4_000_000)
pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(class_map, "_PIXELS_AT_ONCE", 700)


def write_map(path, values, crs="EPSG:32633", grid=GRID):
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], 1, crs, grid, "uint8") as file:
        file.write(values.astype(np.uint8), 1)
        file.write_colormap(1, {1: (0, 200, 0), 2: (0, 0, 200)})
    return path


@pytest.fixture
def lake(tmp_path):
    """Of 100 columns, 10 have no data, 70 are forest and 20 water."""
    return write_map(tmp_path / "lake.tif", np.repeat([[0] * 10 + [1] * 70 + [2] * 20], 100, axis=0))


def write_points(path, points):
    lines = [f"{500_005 + 10 * column},{3_999_995 - 10 * row},{label}" for row, column, label in points]
    path.write_text("\n".join(["x,y,label", *lines]))
    return ReferencePoints.read(path)


def hectares_between(south, north, degrees_wide):
    """The area of a quadrangle of WGS 84."""
    squared = 0.00669437999014
    strip = quad(
        lambda at: math.cos(at) / (1 - squared * math.sin(at) ** 2) ** 2, *np.radians([south, north])
    )
    return 6_378_137**2 * (1 - squared) * strip[0] * math.radians(degrees_wide) / 1e4


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_areas_are_those_of_the_ground_where_pixels_shrink_towards_the_pole(tmp_path, crs):
    (left, right), (top, bottom) = transform("EPSG:4326", crs, [10, 12], [70, 40])
    grid = Affine((right - left) / 20, 0, left, 0, (bottom - top) / 300, top)
    file = write_map(tmp_path / "a.tif", np.repeat([1, 2], 3000).reshape(300, 20), crs, grid)
    _, (middle,) = transform(crs, "EPSG:4326", [left], [(top + bottom) / 2])
    expected = [hectares_between(middle, 70, 2), hectares_between(40, middle, 2)]
    assert [each.mapped for each in class_areas(file, LEGEND, None)] == pytest.approx(expected, rel=1e-4)


def test_feet_are_not_metres_and_a_map_without_a_place_is_in_pixels(tmp_path):
    values = np.ones((100, 100))
    feet = write_map(tmp_path / "a.tif", values, "EPSG:2263", Affine(10, 0, 1e6, 0, -10, 2e5))
    tifffile.imwrite(tmp_path / "b.tif", values.astype(np.uint8))
    with collect_notices() as notices:
        on_ground, in_pixels = (class_areas(file, LEGEND, None)[0] for file in (feet, tmp_path / "b.tif"))
    assert (on_ground.mapped, on_ground.unit) == (pytest.approx(304.8**2 / 1e4, rel=1e-4), "ha")
    assert (in_pixels.mapped, in_pixels.unit, in_pixels.area) == (10_000, "pixels", None)
    assert "bias" in notices[0]


def test_points_correct_the_areas_but_for_those_off_the_map_or_on_no_data(lake, tmp_path):
    points = [(row, 20, "Water" if row < 2 else "forest") for row in range(10)]
    points += [(row, 90, "other" if row == 50 else "water") for row in range(50, 54)]
    points += [(5, 5, "water"), (5, 200, "water"), (-1, 20, "water")]
    with collect_notices() as notices:
        areas = class_areas(lake, LEGEND, write_points(tmp_path / "p.csv", points))
    # On its central meridian, UTM shrinks lengths by 0.9996.
    assert [each.area * 0.9996**2 for each in areas] == pytest.approx([56, 14 + 15, 5], rel=1e-5)
    assert [(each.label, each.pixels, each.n) for each in areas] == [
        ("forest", 7000, 14),
        ("water", 2000, 14),
        ("other", 0, 14),
    ]
    counts = {notice.kind: notice.count_of_cases for notice in notices}
    assert [each.count_of_cases for each in notices if each.kind == "reference points left out"] == [2, 1]
    assert "reference points taken as a random sample" in counts
    assert area_table(areas).rows[0][:3] == ["forest", "70.1 ha", "56.0 ha"]


def test_a_class_with_too_few_points_leaves_all_uncorrected(lake, tmp_path):
    reference = write_points(tmp_path / "p.csv", [(0, 20, "forest"), (1, 20, "forest"), (0, 90, "water")])
    with collect_notices() as notices:
        areas = class_areas(lake, LEGEND, reference)
    assert [each.area for each in areas] == [None, None] and "'water' (1)" in notices[-1]
    assert area_table(areas).header == ["class", "mapped area"]


def test_unfamiliar_ground_goes_to_the_classes_of_its_points(lake, tmp_path):
    points = [(row, column, "forest") for row in range(3) for column in (20, 90)]
    forest, unfamiliar = class_areas(
        lake, {1: "forest", 2: "(unfamiliar)"}, write_points(tmp_path / "p.csv", points)
    )
    assert forest.area == pytest.approx(forest.mapped + unfamiliar.mapped) and unfamiliar.area is None


@pytest.mark.parametrize("is_placed", [True, False])
def test_the_sample_is_stratified_blind_and_read_back(lake, tmp_path, is_placed):
    if not is_placed:
        tifffile.imwrite(lake, tifffile.imread(lake))
    out = tmp_path / "points.csv"
    write_points_to_label(lake, LEGEND, out)
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header == (["point", "lon", "lat", "label"] if is_placed else ["point", "x", "y", "label"])
    with pytest.raises(FewsightError, match="Fill in"):
        ReferencePoints.read(out)
    x, y = np.array([row[1:3] for row in rows], float).T
    columns = (np.array(transform("EPSG:4326", "EPSG:32633", x, y)[0]) - 500_000) / 10 if is_placed else x
    assert (columns.min() > 10, (columns < 80).sum(), (columns > 80).sum()) == (True, 233, 67)
    assert 0 < (columns[:50] > 80).sum() < 25
    # The lake is truly twice as wide as mapped.
    labels = [*np.where(columns > 60, "water", "forest")[:-7], *[""] * 7]
    lines = [",".join([*row[:3], label]) for row, label in zip(rows, labels, strict=True)]
    out.write_text("\n".join([",".join(header), *lines]))
    with collect_notices() as notices:
        water = class_areas(lake, LEGEND, ReferencePoints.read(out))[1]
    assert 1.5 < water.low / water.mapped < 2 < water.high / water.mapped < 2.5
    assert (water.n, notices[0].count_of_cases) == (293, 7)


def test_the_sample_follows_the_ground_and_not_the_pixels(tmp_path):
    file = write_map(tmp_path / "a.tif", np.ones((90, 4)), "EPSG:4326", Affine(1, 0, 0, 0, -1, 90))
    write_points_to_label(file, LEGEND, tmp_path / "p.csv")
    latitudes = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=2)
    assert (latitudes < 30).mean() == pytest.approx(0.5, abs=0.08)


def test_a_vector_file_of_points_is_read_and_one_of_polygons_refused(tmp_path):
    def read(kind, coordinates):
        geometry = {"type": kind, "coordinates": coordinates}
        feature = {"type": "Feature", "properties": {"id": 7, "class": "watter"}, "geometry": geometry}
        (tmp_path / "p.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
        return ReferencePoints.read(tmp_path / "p.geojson")

    points = read("Point", [15, 36])
    assert (points.positions.tolist(), points.crs) == ([[15, 36]], "EPSG:4326")
    with pytest.raises(FewsightError, match="Did you mean 'water'"):
        points.check_classes(LEGEND.values())
    with pytest.raises(FewsightError, match="no random sample"):
        read("Polygon", [[[0, 0], [1, 0], [1, 1], [0, 0]]])


def test_a_spreadsheets_table_is_read_and_a_repeated_point_counts_once(tmp_path):
    text = "Survey\nLatitude;Longitude;Land cover\n36,125;15,5;forest\n36,25;-15,75;water\n36,25;-15,75;water"
    (tmp_path / "p.csv").write_text(text)
    points = ReferencePoints.read(tmp_path / "p.csv")
    assert (points.positions.tolist(), points.labels) == (
        [[15.5, 36.125], [-15.75, 36.25]],
        ["forest", "water"],
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lon,lat,label\n15,136,water", "row 2 .* lat is 136"),
        ("lon,lat,label\n15,,water", "row 2 .* lat is missing"),
        ("lon,lat,label\n15,5,36,1,water", "more cells"),
        ("x,y,label\n1,2,water\n1,2,forest", "both"),
        ("place,label\nhere,water", "no header"),
    ],
)
def test_a_faulty_table_stops_at_once(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(FewsightError, match=cause):
        ReferencePoints.read(tmp_path / "p.csv")
