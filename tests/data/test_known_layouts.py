import os
import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.data.checks import check
from fewsight.data.loading import load_images
from tests.data.samples import by_path, load, noise, pixels_of, write_images

PCAM = "camelyonpatch_level_2_split_"


def test_tiny_imagenet(tmp_path):
    expected = {
        "test/images/test_0.JPEG": (None, "test"),
        "train/n01/images/n01_0.JPEG": ("n01", "train"),
        "train/n02/images/n02_0.JPEG": ("n02", "train"),
        "val/images/val_10.JPEG": ("n01", "val"),
        "val/images/val_2.JPEG": ("n02", "val"),
    }
    root = write_images(tmp_path / "tiny-imagenet-200", *expected)
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "val/val_annotations.txt").write_text(
        "val_2.JPEG\tn02\t0\t0\t5\t5\nval_10.JPEG\tn01\t0\t0\t5\t5\n"
    )
    for data in (root, tmp_path):
        images = load_images(data)
        assert (by_path(images, "labels", "splits"), images.skipped) == (expected, [])
    assert load_images(root / "val").labels == ["n01", "n02"]
    assert load_images(root / "train").labels == ["n01", "n02"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    ("files", "key"),
    [(["data_batch_1", "test_batch", "batches.meta"], "label"), (["train", "test", "meta"], "fine_label")],
)
def test_cifar(tmp_path, files, key, protocol):
    pixels = noise(0, (3, 32, 32, 3))
    planes = np.array([np.concatenate([image[..., band].ravel() for band in range(3)]) for image in pixels])
    contents = [
        {"data": planes[:2], f"{key}s": [1, 0]},
        {b"data": planes[2:], f"{key}s".encode(): [1]},
        {f"{key}_names": ["zebra", b"ant"]},
    ]
    for name, content in zip(files, contents, strict=True):
        (tmp_path / name).write_bytes(pickle.dumps(content, protocol))
    images = load_images(tmp_path)
    assert (images.labels, images.splits) == (["ant", "zebra", "ant"], ["train", "train", "test"])
    assert np.array_equal(images.store(32).take([0, 1, 2]), pixels)


def test_cifar_as_python_2_pickled_it(tmp_path):
    pixels = noise(1, 3072).tobytes()
    (tmp_path / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00" + pixels + b"tbU\x06labels]K\x03au."
    )
    images, notices = load(tmp_path)
    assert (images.read(0).transpose(2, 0, 1).tobytes(), images.labels) == (pixels, ["3"])
    assert "lacks data_batch_1" in notices


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(FewsightError, match="mkdir"):
        load_images(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_pcam(tmp_path):
    pixels = noise(2, (4, 8, 8, 3))
    for part, rows, labels in (("train", pixels[:2], [0, 1]), ("valid", pixels[2:], [1, 1])):
        for key, values in (("x", rows), ("y", np.array(labels, np.uint8).reshape(-1, 1, 1, 1))):
            with h5py.File(tmp_path / f"{PCAM}{part}_{key}.h5", "w") as file:
                file[key] = values
    (tmp_path / f"{PCAM}train_meta.csv").write_text(",coord_y,wsi\n0,5,slide_a\n1,9,slide_b\n")
    images = load_images(tmp_path)
    assert (images.labels, images.splits) == (["0", "1", "1", "1"], ["train", "train", "val", "val"])
    assert images.groups == ["slide_a", "slide_b", None, None]
    assert np.array_equal(images.store(8).take(range(4)), pixels)
    (tmp_path / f"{PCAM}valid_meta.csv").write_text("wsi\nslide_c\n")
    with pytest.raises(FewsightError, match="describes 1 patches"):
        load_images(tmp_path)


def test_a_vtab_task_whose_training_list_lacks_a_class(tmp_path):
    lists = {"train800": {"a 1.jpg": 10}, "val200": {"b.jpg": 2}, "test": {"c.jpg": 2}}
    lists["train800val200"] = lists["train800"] | lists["val200"]
    task = tmp_path / "dtd"
    for name, rows in lists.items():
        write_images(task, *(f"images/{name}/{file}" for file in rows))
        (task / f"{name}.txt").write_text(
            "".join(f"images/{name}/{file} {code}\r\n" for file, code in rows.items())
        )
    images = load_images(task)
    assert (images.labels, images.splits) == (["10", "2", "2"], ["train", "val", "test"])
    assert check(images).classes_not_in_training == ["2"]
    (tmp_path / "svhn").mkdir()
    with pytest.raises(FewsightError, match="Name one: "):
        load_images(tmp_path)


WILDS = {
    "iwildcam": (
        "metadata.csv",
        ",split,location_remapped,y,filename\n0,train,4,7,a.jpg\n1,id_val,4,0,b.jpg\n2,test,5,7,c.jpg",
        {"train/a.jpg": ("7", "train"), "train/b.jpg": ("0", "id_val"), "train/c.jpg": ("7", "test")},
    ),
    "camelyon17": (
        "metadata.csv",
        ",patient,node,x_coord,y_coord,tumor,center,split\n0,004,4,1,2,1,0,0\n1,004,4,3,2,0,0,1\n"
        "2,020,0,1,2,0,1,0\n3,040,1,1,2,1,2,1",
        {
            "patches/patient_004_node_4/patch_patient_004_node_4_x_1_y_2.png": ("1", "train"),
            "patches/patient_004_node_4/patch_patient_004_node_4_x_3_y_2.png": ("0", "id_val"),
            "patches/patient_020_node_0/patch_patient_020_node_0_x_1_y_2.png": ("0", "val"),
            "patches/patient_040_node_1/patch_patient_040_node_1_x_1_y_2.png": ("1", "test"),
        },
    ),
    "rxrx1": (
        "metadata.csv",
        "dataset,experiment,plate,well,site,sirna_id\ntrain,U-01,1,B02,1,9\ntrain,U-01,1,B02,2,9\nval,U-02,3,B03,2,4",
        {
            "images/U-01/Plate1/B02_s1.png": ("9", "train"),
            "images/U-01/Plate1/B02_s2.png": ("9", "id_test"),
            "images/U-02/Plate3/B03_s2.png": ("4", "val"),
        },
    ),
    "fmow": (
        "rgb_metadata.csv",
        "split,timestamp,category\nseq,2012-01-01T00:00:00Z,zoo\ntrain,2012-12-31T10:00:00Z,dam\n"
        "train,2013-01-01T00:00:00Z,zoo\nval,2015-06-01T00:00:00Z,port\ntest,2016-01-01T00:00:00Z,zoo\n"
        "test,2011-01-01T00:00:00Z,dam\ntest,2014-01-01T00:00:00Z,dam",
        {
            "images/rgb_img_1.png": ("dam", "train"),
            "images/rgb_img_3.png": ("port", "val"),
            "images/rgb_img_4.png": ("zoo", "test"),
            "images/rgb_img_5.png": ("dam", "id_test"),
        },
    ),
}


@pytest.mark.parametrize("name", WILDS)
def test_wilds(tmp_path, name):
    table, content, expected = WILDS[name]
    (write_images(tmp_path, *expected) / table).write_text(content)
    images = load_images(tmp_path)
    assert (by_path(images, "labels", "splits"), images.skipped) == (expected, [])
    assert np.array_equal(images.read(1), pixels_of(images.paths[1]))
    assert check(images).leaking_groups == []


INDEXES = {
    "val/val_annotations.txt": "a.png\tn01\t0\n",
    "train800.txt": "train/a.jpg 3\n",
    "data_batch_1": "(dp0\nVlabels\n(lp1\nI1\nas.",
    f"{PCAM}test_x.h5": "\x89HDF",
    **{f"{name}/{table}": content for name, (table, content, _) in WILDS.items()},
}


@given(
    st.sampled_from(list(INDEXES)),
    st.integers(0, 120),
    st.integers(0, 20),
    st.text(',\t\n "0a/\0é', max_size=5),
)
def test_a_damaged_index_gives_images_or_our_own_error(tmp_path_factory, index, start, length, patch):
    root = tmp_path_factory.mktemp("damaged")
    inner = root / index.partition("/")[0] if index.endswith(".csv") else root
    write_images(inner, "val/images/a.png", "train/a.jpg", "images/rgb_img_1.png", "patches/a.png")
    (root / index).write_text(INDEXES[index][:start] + patch + INDEXES[index][start + length :])
    try:
        assert len(load_images(root)) > 0
    except FewsightError as error:
        assert str(error)
