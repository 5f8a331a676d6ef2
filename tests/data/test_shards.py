import json
import os

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.io.store import allow_any_order
from tests.data.samples import load
from tests.pictures import photograph
from tests.released_models import save_released
from tests.shards import CLASSES, encoded, jpegs, write_files, write_hub_parquet, write_tar, write_tars

IMAGES = jpegs(24)
LABELS = [CLASSES[row % 3] for row in range(24)]


def left_out(images):
    return {skip.path: skip.reason for skip in images.skipped}


def two_parquet_files(folder, images):
    write_hub_parquet(folder / "data/train-00000-of-00002.parquet", images[:12])
    write_hub_parquet(folder / "data/train-00001-of-00002.parquet", images[12:])
    (folder / "README.md").write_text("A data set.")
    (folder / "figure.jpg").write_bytes(jpegs(1, seed=9)[0])
    return folder


@pytest.mark.parametrize("write", [write_tars, two_parquet_files])
def test_shards_give_what_the_same_files_give(write, tmp_path):
    large = encoded(photograph(np.random.default_rng(0), 1400))
    contents = [*IMAGES[:-1], large]
    files, _ = load(write_files(tmp_path / "files", contents))
    shards, _ = load(write(tmp_path / "shards", contents))
    assert shards.labels == files.labels == LABELS and set(shards.splits) == {None}
    assert (shards.content_hashes == files.content_hashes).all()
    assert (shards.file_properties() == files.file_properties()).all()
    assert (shards.resized(range(24), (40, 40)) == files.resized(range(24), (40, 40))).all()
    features = [fewsight.embed(tmp_path / name, "pixels").features for name in ("files", "shards")]
    assert (features[0] == features[1]).all()


def test_a_key_ends_at_the_first_dot_of_the_last_part(tmp_path):
    members = {"v1.0/a.jpg": IMAGES[0], "v1.0/b.jpg": IMAGES[1], "v1.0/b.cls": 1, "v1.0/a.cls": "0\n"}
    members |= {"v1.0/a.seg.png": IMAGES[2], "v1.0/a.txt": "A caption.", "v1.0/._a.jpg": b"litter"}
    images, notices = load(write_tar(tmp_path / "one.tar", members))
    assert images.paths == ["one.tar/v1.0/a.jpg", "one.tar/v1.0/b.jpg"] and images.labels == ["0", "1"]
    assert "not read: .seg.png, .txt" in notices and not images.skipped


def test_json_fields_are_a_tables_columns_and_names_give_the_splits(tmp_path):
    for split, rows in (("train", range(16)), ("test", range(16, 24))):
        members = {}
        for row in rows:
            fields = {"label": LABELS[row], "patient": f"p{row // 2}", "exif": {"iso": 100}}
            members |= {f"{row}.jpg": IMAGES[row], f"{row}.cls": row % 3, f"{row}.json": json.dumps(fields)}
        write_tar(tmp_path / f"stones-{split}-0000.tar.gz", members, "w:gz")
    images, _ = load(tmp_path)
    order = [*range(16, 24), *range(16)]
    assert images.labels == [LABELS[row] for row in order]
    assert images.groups == [f"p{row // 2}" for row in order]
    assert images.splits == ["test"] * 8 + ["train"] * 16


def test_a_tar_for_each_class_gives_the_labels_and_numbered_ones_give_none(tmp_path):
    for kind, name in enumerate(("n01440764", "n01443537")):
        members = {f"{row}.JPEG": IMAGES[row] for row in range(kind, 8, 2)}
        write_tar(tmp_path / "classes" / f"{name}.tar", members)
        write_tar(tmp_path / "parts" / f"part{kind}.tar", members)
    assert load(tmp_path / "classes")[0].labels == ["n01440764"] * 4 + ["n01443537"] * 4
    assert load(tmp_path / "parts")[0].labels == [None] * 8


def test_an_archive_is_still_unpacked_and_a_backup_among_images_is_no_shard(tmp_path):
    members = {f"{LABELS[row]}/{row}.jpg": IMAGES[row] for row in range(24)}
    assert load(write_tar(tmp_path / "photos-2024.tar", members))[0].paths[0] == "ash/0.jpg"
    write_tars(write_files(tmp_path / "files", IMAGES), IMAGES)
    assert load(tmp_path / "files")[0].paths == [f"{row:05}.jpg" for row in range(24)]


@pytest.mark.parametrize("damage", ["cut", "header", "zeros", "empty"])
def test_a_damaged_tar_is_named_and_its_whole_samples_are_kept(damage, tmp_path):
    shard = write_tars(tmp_path, IMAGES, 2) / "shard-000001.tar"
    content = shard.read_bytes()
    at = content.index(b"00016.cls")
    replaced = {"header": b"?" * 512, "zeros": bytes(2048)}.get(damage)
    shard.write_bytes(
        content[:at] + replaced + content[at + len(replaced) :] if replaced else content[: at + 9]
    )
    if damage == "empty":
        shard.write_bytes(b"")
    for _ in range(2):
        images, notices = load(tmp_path)
        assert images.labels == LABELS[: 12 if damage == "empty" else 16]
        assert "shard-000001.tar is a shard that is damaged" in notices
        assert list(left_out(images)) == ["shard-000001.tar"]


def test_damaged_samples_are_named(tmp_path):
    members = [("a.jpg", IMAGES[0]), ("a.cls", 0), ("b.jpg", IMAGES[1][:300]), ("b.cls", 1), ("c.cls", 1)]
    members += [("d.jpg", IMAGES[3]), ("d.json", "{"), ("e.jpg", IMAGES[4]), ("e.cls", b"\xff"), ("a.cls", 1)]
    images, notices = load(write_tar(tmp_path / "s.tar", members))
    assert (images.paths, images.labels) == (["s.tar/a.jpg"], ["0"]) and "5 files" in notices
    assert sorted(left_out(images)) == [f"s.tar/{name}" for name in ("a.cls", "b.jpg", "c", "d.jpg", "e.jpg")]


def test_damaged_parquet_is_named_by_file_group_and_row(tmp_path):
    write_hub_parquet(tmp_path / "0.parquet", [None, b"no image", *IMAGES[2:6]])
    whole = write_hub_parquet(tmp_path / "1.parquet", IMAGES[6:18], rows_in_a_group=6)
    content = bytearray(whole.read_bytes())
    (tmp_path / "2.parquet").write_bytes(content[:-100])
    start = parquet.read_metadata(whole).row_group(1).column(0).dictionary_page_offset
    content[start : start + 40] = b"\xff" * 40
    whole.write_bytes(content)
    images, notices = load(tmp_path)
    assert images.labels == LABELS[2:12] and "2.parquet is a shard that is damaged" in notices
    expected = {"0.parquet/0", "0.parquet/1", "2.parquet", *(f"1.parquet/{row}" for row in range(6, 12))}
    assert left_out(images).keys() == expected
    before = images.resized(range(10), (8, 8))
    allow_any_order(images.parts)
    assert (images.resized(range(10), (8, 8)) == before).all()
    with pytest.raises(FewsightError, match=r"2\.parquet is damaged"):
        load(tmp_path / "2.parquet")


def test_plain_bytes_and_hidden_test_labels_in_parquet(tmp_path):
    parquet.write_table(
        pa.table({"hash": [b"\1\2"] * 24, "jpg": IMAGES, "class": LABELS}), tmp_path / "a.parquet"
    )
    assert load(tmp_path / "a.parquet")[0].labels == LABELS
    write_hub_parquet(tmp_path / "hub/train.parquet", IMAGES[:12])
    write_hub_parquet(tmp_path / "hub/test.parquet", IMAGES[12:], [-1] * 12)
    images, _ = load(tmp_path / "hub")
    assert images.labels == [None] * 12 + LABELS[:12] and images.splits == ["test"] * 12 + ["train"] * 12
    assert set(load(tmp_path / "hub/test.parquet")[0].splits) == {None}


def test_a_shard_that_was_written_again_is_indexed_again(tmp_path):
    first, _ = load(write_tars(tmp_path, IMAGES, 2))
    status = (tmp_path / "shard-000000.tar").stat()
    write_tars(tmp_path, IMAGES[::-1], 2)
    os.utime(tmp_path / "shard-000000.tar", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (load(tmp_path)[0].content_hashes == first.content_hashes[::-1]).all()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("through_features", [False, True])
def test_a_subset_names_its_images_inside_the_shards(suffix, through_features, tmp_path):
    data = write_tars(tmp_path / "shards", IMAGES)
    whole, _ = load(data)
    if through_features:
        data = fewsight.embed(data, "pixels", tmp_path / "features.parquet").out
    chosen = fewsight.curate(data, 9, tmp_path / f"subset.{suffix}", method="random")
    subset, _ = load(tmp_path / f"subset.{suffix}")
    expected = whole.subset([whole.paths.index(path) for path in chosen.paths])
    assert (subset.content_hashes == expected.content_hashes).all() and subset.labels == expected.labels
    assert not (tmp_path / "subset-images").exists()


def test_a_typed_table_labels_images_in_shards_and_is_not_passed_over_in_silence(tmp_path):
    write_tars(tmp_path, IMAGES, 2, labelled=False)
    rows = ["shard-000001.tar/00013.jpg;oak", "shard-000000.tar/00002.jpg;elm", "shard-000000.tar/99.jpg;elm"]
    (tmp_path / "labels.csv").write_text("\n".join(["My labels", "File;Class", *rows]))
    whole, notices = load(tmp_path)
    images, _ = load(tmp_path / "labels.csv")
    assert "labels.csv lies beside shards" in notices
    assert images.labels == ["oak", "elm"] and (images.content_hashes == whole.content_hashes[[13, 2]]).all()
    assert list(left_out(images)) == ["shard-000000.tar/99.jpg"]


@pytest.mark.parametrize("write", [write_tars, two_parquet_files])
def test_the_path_of_one_image_in_a_shard_is_data(write, tmp_path):
    whole, _ = load(write(tmp_path, IMAGES))
    nearest = fewsight.similar(tmp_path / whole.paths[13], tmp_path, "pixels").matches[0]
    assert nearest.identical and nearest.match == whole.paths[13]
    with pytest.raises(FewsightError, match="There is no image"):
        load((tmp_path / whole.paths[13]).with_name("99.jpg"))


def test_a_pattern_of_shards_is_told_to_name_the_folder(tmp_path):
    with pytest.raises(FewsightError, match="Name the folder of the shards"):
        load(f"{tmp_path}/train-{{000..003}}.tar")


@pytest.mark.sweep
def test_what_the_libraries_write_is_read_as_they_read_it(tmp_path):
    import datasets
    import webdataset

    (tmp_path / "tars").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "tars/%06d.tar"), maxcount=7, verbose=0) as writer:
        for row, content in enumerate(IMAGES):
            writer.write({"__key__": f"v1.0/{row}", "jpg": content, "cls": row % 3})
    urls = sorted(map(str, (tmp_path / "tars").iterdir()))
    theirs = list(webdataset.WebDataset(urls, shardshuffle=False).decode("rgb8"))
    images, _ = load(tmp_path / "tars")
    assert images.labels == [str(sample["cls"]) for sample in theirs]
    assert all((images.read(row) == sample["jpg"]).all() for row, sample in enumerate(theirs))

    features = datasets.Features({"picture": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})
    cells = [{"bytes": content, "path": f"{row}.jpg"} for row, content in enumerate(IMAGES)]
    stored = datasets.Dataset.from_dict({"picture": cells, "label": LABELS}, features)
    stored.to_parquet(tmp_path / "hub.parquet")
    images, _ = load(tmp_path / "hub.parquet")
    assert images.labels == LABELS and images.paths[3] == "hub.parquet/3/3.jpg"
    assert all((images.read(row) == np.asarray(item["picture"])).all() for row, item in enumerate(stored))


def test_a_shard_that_ends_in_zeros_is_damaged_and_a_padded_one_is_not(tmp_path):
    shard = write_tars(tmp_path, IMAGES, shards=1) / "shard-000000.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole.ljust(2**20, b"\0"))
    assert len(load(tmp_path)[0]) == 24
    shard.write_bytes(whole[: len(whole) // 3].ljust(len(whole), b"\0"))
    images, notices = load(tmp_path)
    assert 0 < len(images) < 12 and "bytes are zeros" in notices


def test_names_with_dots_are_samples_of_their_own_and_a_depth_map_is_not(tmp_path):
    members = {f"scan.v1.{row}.jpg": IMAGES[row] for row in range(3)}
    members |= {"leaf.a.jpg": IMAGES[3], "leaf.a.cls": "ash", "leaf.b.jpg": IMAGES[4], "leaf.b.cls": "oak"}
    members |= {"room.rgb.jpg": IMAGES[5], "room.depth16.png": IMAGES[6], "room.cls": "elm"}
    images, _ = load(write_tar(tmp_path / "shard-0.tar", members))
    assert images.labels == [None] * 3 + ["ash", "oak", "elm"]
    assert images.paths[-1] == "shard-0.tar/room.rgb.jpg"


def test_a_number_beside_crawled_images_is_the_label_only_if_it_is_asked_for(tmp_path):
    members = {}
    for row, image in enumerate(IMAGES):
        members |= {f"{row}.jpg": image, f"{row}.json": json.dumps({"similarity": 0.2 + row / 100})}
    shard = write_tar(tmp_path / "00000.tar", members)
    assert fewsight.inspect(shard).task is None
    assert fewsight.inspect(shard, column="similarity").task == "regression"


@pytest.mark.parametrize("held_out", ["ILSVRC2012_img_val.tar", "ILSVRC2012_img_val"])
def test_a_validation_set_with_a_long_name_beside_train_is_one(held_out, tmp_path):
    parts = {
        "train/n01440764": IMAGES[:8],
        "train/bullet_train": IMAGES[8:16],
        "ILSVRC2012_img_val": IMAGES[16:],
    }
    for name, images in parts.items():
        members = {f"{row}.jpg": image for row, image in enumerate(images)}
        if held_out.endswith(".tar"):
            write_tar(tmp_path / f"{name}.tar", members)
            continue
        (tmp_path / name).mkdir(parents=True)
        for file, image in members.items():
            (tmp_path / name / file).write_bytes(image)
    result = fewsight.inspect(tmp_path)
    assert result.splits == {"train": 16, "val": 8} and len(result.classes) == 2
    assert fewsight.curate(tmp_path, 4, method="random").pool == 16


def test_what_the_names_of_shards_promise_or_join_is_said(tmp_path):
    for place, name in enumerate(["train-00000-of-00003", "test-00000-of-00001", "ood_test-00000-of-00001"]):
        write_hub_parquet(tmp_path / f"{name}.parquet", IMAGES[place::3])
    _, notices = load(tmp_path)
    assert "train-* has 1 of 3" in notices and "the test split: ood_test, test" in notices
    write_files(tmp_path / "loose", IMAGES[:6])
    assert "so its shards are not read" in load(tmp_path)[1]


@pytest.mark.parametrize("through_features", [False, True])
def test_a_subset_is_refused_once_its_shard_holds_other_pictures(through_features, tmp_path):
    rng = np.random.default_rng(0)
    images = [encoded(photograph(rng, 1400 if row == 0 else 32)) for row in range(12)]
    data = write_hub_parquet(tmp_path / "data/train.parquet", images)
    if through_features:
        model = save_released(tmp_path / "model", "timm")
        data = fewsight.embed(data, model, tmp_path / "features.parquet").out
    fewsight.curate(data, 11, tmp_path / "subset.csv", method="random")
    write_hub_parquet(tmp_path / "data/train.parquet", images, rows_in_a_group=3)
    subset, notices = load(tmp_path / "subset.csv")
    assert len(subset) == 11 and "fingerprint" not in notices
    write_hub_parquet(tmp_path / "data/train.parquet", images[::-1])
    with pytest.raises(FewsightError, match="shards have been rewritten"):
        load(tmp_path / "subset.csv")
