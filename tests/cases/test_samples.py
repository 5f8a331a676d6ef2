"""Several files, or part of one, as one sample: channels, bands, z-stacks and videos."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.decoding import video
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.structure import Structure
from tests.pictures import photograph
from tests.specimens import field, save, write_fields, write_photos, write_stack, write_table, write_video

GUID = "0A1B2C3D-4E5F-6071-8293-A4B5C6D7E8F{channel}"
NAMINGS = {
    "ImageXpress": "{kind}/A{well:02}_s{site}_w{channel}.tif",
    "ImageXpress with ids": "{kind}/TimePoint_1/screen_A{well:02}_s{site}_w{channel}" + GUID + ".TIF",
    "Opera": "{kind}/r01c{well:02}f{site:02}p01-ch{channel}sk1fk1fl1.tiff",
    "Yokogawa": "{kind}/p_A{well:02}_T0001F{site:03}L01A0{channel}Z01C0{channel}.tif",
    "IN Cell": "{kind}/A - {well:02}(fld {site} wv {channel}90 - Dye).tif",
    "Cellomics": "{kind}/p_A{well:02}f0{site}d{channel}.TIF",
    "Landsat": "{kind}/LC08_{well}{site}/LC08_{well}{site}_SR_B{channel}.TIF",
    "numbered": "{kind}/cell{well}{site}_ch{channel}.png",
    "Fiji": "{kind}/C{channel}-cell{well}{site}.tif",
}


def stored(images):
    return np.stack([np.moveaxis(images.read(row) * 65535, 2, 0).round() for row in range(len(images))])


def reasons(images):
    return {skip.path: skip.reason for skip in images.skipped}


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_files_of_a_field_are_one_sample(tmp_path, naming):
    fields = write_fields(tmp_path, NAMINGS[naming])
    images = load_images(tmp_path)
    assert sorted(each.tobytes() for each in stored(images).astype(np.uint16)) == sorted(
        each.tobytes() for each in fields
    )
    assert (images.labels, images.skipped) == (["ko"] * 6 + ["wt"] * 6, [])
    has_wells = naming not in ("Landsat", "numbered", "Fiji")
    assert len(set(images.groups) - {None}) == 6 * has_wells


def test_files_and_stacks_give_equal_features(tmp_path):
    for number, planes in enumerate(write_fields(tmp_path / "files")):
        write_stack(tmp_path / "stacks" / f"{number:02}.ome.tif", planes)
    for encoder in ("pixels", "random"):
        files, stacks = (fewsight.embed(tmp_path / name, encoder) for name in ("files", "stacks"))
        np.testing.assert_allclose(files.features, stacks.features, atol=1e-6)
    listed = fewsight.embed(sorted((tmp_path / "files").glob("*/*")), "pixels")
    assert np.array_equal(listed.features, fewsight.embed(tmp_path / "stacks", "pixels").features)


def test_thumbnails_are_left_out_and_a_lacking_channel_is_named(tmp_path):
    write_fields(tmp_path)
    save(tmp_path / "ko/A01_s1_w1_Thumb.tif", np.zeros((4, 4), np.uint8))
    (tmp_path / "wt/A04_s2_w3.tif").unlink()
    found = fewsight.inspect(tmp_path)
    left_out = reasons(found)
    assert (found.images, found.bands, left_out.pop("ko/A01_s1_w1_Thumb.tif")) == (11, 3, "a thumbnail")
    assert set(left_out) == {"wt/A04_s2_w1.tif", "wt/A04_s2_w2.tif"}
    assert all("lacks the channel w3; add" in reason for reason in left_out.values())
    assert found.levels["sample"] == "3 channels (w1, w2, w3), by ImageXpress's names"


@pytest.mark.parametrize("name", ["part{}_B{}.jpg", "part{}_B{}.png", "P0{}_w{}.png", "stone{}_ch{}.jpg"])
def test_photographs_that_are_named_like_bands_stay_apart(tmp_path, name):
    write_photos(tmp_path, [name.format(part, view) for part in range(3) for view in (1, 2)])
    assert len(load_images(tmp_path)) == 6


def test_grey_photographs_and_a_row_of_wells_are_no_bands(tmp_path):
    rng = np.random.default_rng(0)
    for view in (1, 2):
        save(tmp_path / f"grey/part_B{view}.png", photograph(rng, 16, 1))
        for row in "ABC":
            save(tmp_path / f"wells/plate_{row}0{view}.tif", field(rng, 0)[0])
    assert [len(load_images(tmp_path / name)) for name in ("grey", "wells")] == [2, 6]


def test_a_pattern_of_ones_own_and_none(tmp_path):
    fields = write_fields(tmp_path, "{kind}/stain {channel}/cell{well}{site}.tif")
    images = load_images(tmp_path, Structure.of(channel_pattern=r"stain (\d)"))
    assert np.array_equal(stored(images), fields) and images.classes == ["ko", "wt"]
    with pytest.raises(FewsightError, match="matches no file"):
        load_images(tmp_path, Structure.of(channel_pattern=r"dye(\d)"))
    with pytest.raises(FewsightError, match="not a regular expression"):
        fewsight.inspect(tmp_path, channel_pattern="(")
    write_fields(tmp_path / "plate")
    assert fewsight.inspect(tmp_path / "plate", channel_pattern="none").images == 36


def test_the_channels_of_a_sample_cannot_have_two_labels(tmp_path):
    write_fields(tmp_path, "A{well:02}_s{site}_w{channel}.tif")
    write_table(tmp_path / "labels.csv", "path,label", [("A01_s1_w1.tif", "ko"), ("A01_s1_w2.tif", "wt")])
    with pytest.raises(FewsightError, match=r"differ in their label.*--channel-pattern none"):
        load_images(tmp_path)


def test_the_bands_of_a_patch_are_stacked_at_the_finest_resolution(tmp_path):
    rng = np.random.default_rng(0)
    sides = dict.fromkeys(["B02", "B03", "B04", "B08"], 12) | {"B01": 2, "B8A": 6, "B09": 2, "B11": 6}
    patches = [f"S2A_MSIL2A_20170613T101031_{number}_45" for number in range(1, 13)]
    for patch in patches:
        for band, side in sides.items():
            save(
                tmp_path / patch / f"{patch}_{band}.tif",
                rng.integers(9000, size=(side, side), dtype=np.uint16),
            )
    labels = {patch: ("lake", "pasture")[number % 2] for number, patch in enumerate(patches)}
    table = write_table(tmp_path / "labels.csv", "id,label", labels.items())
    for data in (tmp_path, table):
        images = load_images(data)
        assert {
            path.partition("/")[0]: label for path, label in zip(images.paths, images.labels, strict=True)
        } == labels
    assert images.parts[0].reading.band_names == ("B01", "B02", "B03", "B04", "B08", "B8A", "B09", "B11")
    coarse = tifffile.imread(tmp_path / images.paths[0].replace("*", "8A"))
    assert np.array_equal(stored(images)[0, 5], np.kron(coarse, np.ones((2, 2))))


@pytest.mark.parametrize("form", ["CellProfiler", "long"])
def test_a_table_can_list_the_channels(tmp_path, form):
    fields = write_fields(tmp_path, "plate {kind}/{well}{site}{channel}.tif", channels=2)
    firsts = sorted(tmp_path.glob("*/*1.tif"))
    if form == "long":
        header = "path,field,channel,label"
        rows = [
            (f"{file.parent.name}/{file.name[:2]}{number}.tif", file.name[:2], name, file.parent.name[-2:])
            for file in firsts
            for number, name in ((1, "DNA"), (2, "Actin"))
        ]
    else:
        header = "FileName_DNA,PathName_DNA,FileName_Actin,PathName_Actin,Metadata_Label"
        folders = [rf"C:\screens\{file.parent.name}" for file in firsts]
        rows = [
            (file.name, folder, f"{file.name[:2]}2.tif", folder, folder[-2:])
            for file, folder in zip(firsts, folders, strict=True)
        ]
    for data in (write_table(tmp_path / "load_data.csv", header, rows), tmp_path):
        images = load_images(data)
        assert np.array_equal(stored(images), fields) and images.labels == ["ko"] * 6 + ["wt"] * 6


@pytest.mark.parametrize("z", [None, "mean", "middle"])
def test_a_z_stack_is_projected(tmp_path, z):
    volume = np.random.default_rng(0).integers(4000, size=(5, 2, 8, 8), dtype=np.uint16)
    expected = {None: volume.max(0), "mean": volume.mean(0).round(), "middle": volume[2]}[z]
    write_stack(tmp_path / "ome/a.ome.tif", volume, axes="ZCYX")
    save(tmp_path / "imagej/a.tif", volume[:, 0], imagej=True, metadata={"axes": "ZYX"})
    for depth, channel in np.ndindex(5, 2):
        save(
            tmp_path / f"opera/r01c01f01p{depth + 8:02}-ch{channel + 1}sk1fk1fl1.tiff", volume[depth, channel]
        )
    for name, bands in (("ome", 2), ("imagej", 1), ("opera", 2)):
        load_images(tmp_path / name)  # The cache now holds the default projection.
        assert np.array_equal(stored(load_images(tmp_path / name, Structure.of(z=z)))[0], expected[:bands])
        assert any((z or "maximum") in notice for notice in fewsight.inspect(tmp_path / name, z=z).notices)


def test_pages_of_no_known_kind_are_depths_only_if_the_user_says_so(tmp_path):
    volume = np.random.default_rng(0).integers(4000, size=(6, 8, 8), dtype=np.uint16)
    save(tmp_path / "a.tif", volume)
    assert np.array_equal(stored(load_images(tmp_path, Structure.of(z="max")))[0, 0], volume.max(0))
    with pytest.raises(FewsightError, match="if they are depths, give --z max"):
        load_images(tmp_path)


def test_only_true_colour_shares_a_range(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(4):
        write_stack(tmp_path / f"dyes/{number}.ome.tif", field(rng, 0), ("DAPI", "GFP", "Cy5"))
        save(
            tmp_path / f"bytes/{number}.tif",
            (field(rng, 0) // 41).astype("u1"),
            imagej=True,
            metadata={"axes": "CYX"},
        )
        save(tmp_path / f"called rgb/{number}.tif", np.moveaxis(field(rng, 0), 0, 2), photometric="rgb")
        save(
            tmp_path / f"colour/{number}.tif",
            photograph(rng) * np.array([40, 30, 20], "u2"),
            photometric="rgb",
        )
    for name in ("dyes", "bytes", "called rgb"):
        scaling = PixelScaling.fit(load_images(tmp_path / name))
        assert scaling.are_channels and scaling.high[0] > 10 * scaling.high[1]
    assert len(set(PixelScaling.fit(load_images(tmp_path / "colour")).high)) == 1


def test_a_video_gives_a_few_frames_as_one_group(tmp_path, monkeypatch):
    write_photos(tmp_path, ["fox/IMG_0001.JPG", "elk/IMG_0002.JPG"])
    write_video(tmp_path / "fox/IMG_0003.MP4", [np.full((32, 48, 3), 6 * at, np.uint8) for at in range(40)])
    (tmp_path / "elk/IMG_0004.MP4").write_text("#EXTM3U\nIMG_0002.JPG\n")
    images = load_images(tmp_path)
    assert images.paths[2:] == [f"fox/IMG_0003.MP4#{number}" for number in (1, 2, 3, 4)]
    assert images.labels[2:] == ["fox"] * 4 and images.group_ids().tolist() == [0, 1, 2, 2, 2, 2]
    np.testing.assert_allclose([images.read(row).mean() for row in range(2, 6)], [30, 90, 150, 210], atol=4)
    assert "damaged" in reasons(images)["elk/IMG_0004.MP4#1"]

    rows = [("fox/IMG_0003.MP4#2", "fox"), ("fox/IMG_0003.MP4#3", "empty")]
    assert load_images(write_table(tmp_path / "frames.txt", "path,label", rows)).labels == ["fox", "empty"]
    write_table(tmp_path / "labels.csv", "file,label", [("IMG_0003.MP4", "wolf")])
    assert load_images(tmp_path).labels[2:] == load_images(tmp_path / "labels.csv").labels == ["wolf"] * 4
    monkeypatch.setattr(video, "has_extra", lambda _: False)
    assert 'pip install "av' in reasons(load_images(tmp_path / "fox"))["IMG_0003.MP4"]


def test_a_changed_channel_is_read_again(tmp_path):
    fields = write_fields(tmp_path)
    load_images(tmp_path)
    save(tmp_path / "ko/A01_s1_w3.tif", fields[1][2])
    assert np.array_equal(stored(load_images(tmp_path))[0], [*fields[0][:2], fields[1][2]])


@pytest.mark.parametrize("pattern", [None, r"-(\d)\."])
def test_a_subset_and_a_labelling_round_name_whole_samples(tmp_path, pattern):
    name = "f{well}{site}-{channel}.tif" if pattern else "A{well:02}_s{site}_w{channel}.tif"
    write_fields(tmp_path / "data", name)
    structure = Structure.of(channel_pattern=pattern)
    whole = load_images(tmp_path / "data", structure)
    options = {"encoder": "pixels", "channel_pattern": pattern}
    fewsight.curate(tmp_path / "data", 4, tmp_path / "subset.csv", **options)
    subset = load_images(tmp_path / "subset.csv")
    assert (
        len(subset) == 4
        and subset.are_channels
        and np.isin(subset.content_hashes, whole.content_hashes).all()
    )
    table = tmp_path / "data/round.csv"
    fewsight.curate(tmp_path / "data", 3, table, to_label=True, **options)
    table.write_text(table.read_text("utf-8-sig").replace(".tif,,", ".tif,ko,"))
    assert load_images(tmp_path / "data", structure).labels.count("ko") == 3


def test_a_model_reads_new_files_as_it_read_its_own(tmp_path):
    write_fields(tmp_path / "old", wells=4)
    write_fields(tmp_path / "new", seed=1)
    for pattern, rows in ((None, 12), ("none", 36)):
        out = tmp_path / str(pattern)
        fewsight.compare(tmp_path / "old", "pixels", out=out, permutations=0, channel_pattern=pattern)
        assert len(fewsight.predict(out, tmp_path / "new").predictions) == rows
    predictor = fewsight.Predictor.load(tmp_path / "None")
    (answer,) = predictor.predict(sorted(tmp_path.glob("new/wt/A04_s1_*"))).predictions
    assert answer.probability == pytest.approx(predictor.predict(tmp_path / "new").predictions[6].probability)
    with pytest.raises(FewsightError, match="fitted on 3 channels"):
        predictor.predict(tmp_path / "new/wt/A04_s1_w1.tif")
    with pytest.raises(FewsightError, match="fitted on 3 channels"):
        predictor.predict(Image.new("L", (24, 24)))


def test_thumbnails_do_not_hide_a_sample_that_lacks_a_channel(tmp_path, cli):
    write_fields(tmp_path)
    for file in list(tmp_path.glob("*/*.tif")):
        shutil.copy(file, file.with_stem(f"{file.stem}_Thumb"))
    (tmp_path / "wt/A06_s2_w3.tif").unlink()

    outcome = cli("inspect", tmp_path)

    assert "lacks the channel w3" in " ".join(outcome.err.split())
    assert outcome.out.count("a thumbnail") == 11


def test_channels_are_known_by_their_dyes_and_not_by_their_numbers(tmp_path):
    planes = field(np.random.default_rng(0), 0, channels=2)
    for folder, dyes in (("monday", ("w1DAPI", "w2FITC")), ("tuesday", ("w2DAPI", "w1FITC"))):
        for dye, plane in zip(dyes, planes, strict=True):
            save(tmp_path / folder / f"A01_s1_{dye}.tif", plane)

    monday, tuesday = (load_images(tmp_path / folder) for folder in ("monday", "tuesday"))

    assert monday.bands == 2 and (monday.content_hashes == tuesday.content_hashes).all()


def test_cytations_names_give_channels_and_wells_and_an_overlay_is_left_out(tmp_path):
    write_fields(tmp_path / "cytation", "{kind}/B{well}_02_{channel}_{site}_Dye {channel}_001.tif")
    write_fields(tmp_path / "keyence", "{kind}/Image_XY{well}{site}_CH{channel}.tif")
    write_photos(tmp_path / "keyence", [f"ko/Image_XY{number}_Overlay.png" for number in range(12)])

    cytation, keyence = (fewsight.inspect(tmp_path / name) for name in ("cytation", "keyence"))

    assert (cytation.images, cytation.bands, cytation.groups) == (12, 3, 6)
    assert (keyence.images, keyence.bands, len(keyence.skipped)) == (12, 3, 12)


def test_the_wells_of_row_b_are_not_a_satellites_bands(tmp_path):
    wells = [f"B{number:02}" for number in range(2, 10)]
    for well, plane in zip(wells, field(np.random.default_rng(0), 0, channels=8), strict=True):
        save(tmp_path / f"scan_{well}.tif", plane)
    write_table(tmp_path / "map.csv", "Well,Label", zip(wells, "abababab", strict=True))

    result = fewsight.inspect(tmp_path)

    assert (result.bands, result.classes) == (1, {"a": 4, "b": 4})


def test_channels_that_a_table_does_not_list_do_not_outnumber_its_samples(tmp_path):
    write_fields(tmp_path, "f{well}{site}-{channel}x.tif", channels=4)
    rows = [(f"f{well}1-1x.tif", f"f{well}1-2x.tif", "ab"[well % 2]) for well in range(1, 7)]
    write_table(tmp_path / "fields.csv", "FileName_DNA,FileName_GFP,label", rows)

    result = fewsight.inspect(tmp_path)

    assert (result.images, result.bands, len(result.skipped)) == (6, 2, 36)


def test_plates_are_no_classes_when_their_map_has_no_labels_yet(tmp_path):
    for plate in (1, 2):
        write_fields(tmp_path / f"P{plate}", "A{well:02}_s{site}_w{channel}.tif", seed=plate)
    rows = [(f"P{plate + 1}", f"A0{well + 1}", "") for plate, well in np.ndindex(2, 6)]
    write_table(tmp_path / "map.csv", "Plate,Well,Label", rows)

    result = fewsight.inspect(tmp_path)

    assert not result.classes and len(result.batches) == 2
