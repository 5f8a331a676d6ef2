import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.data import limits
from fewsight.data.io.archives import unpack
from fewsight.data.loading import load_images
from tests.data.samples import by_path, pixels_of, reasons, write_images

NAMES = ["test/é/a.png", "train/cat/a.png", "train/é/b.png"]


def pack(folder, kind):
    write_images(folder / "pets", *NAMES, "train/cat/._a.png")
    return Path(shutil.make_archive(folder / "packed", kind, folder, "pets"))


@pytest.fixture
def png(tmp_path):
    return (write_images(tmp_path / "source", "a.png") / "a.png").read_bytes()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder(tmp_path, kind):
    images, folder = load_images(pack(tmp_path, kind)), load_images(tmp_path / "pets")
    assert (images.name, images.paths, images.skipped) == ("packed", NAMES, [])
    assert images.fingerprint() == folder.fingerprint()


def zip_with_unmarked_name(folder, name, encoding):
    """Python flags every name beyond ASCII as UTF-8, so the name's bytes replace a placeholder."""
    raw = name.encode(encoding)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as packed:
        packed.writestr("#" * len(raw), b"")
    (folder / "packed.zip").write_bytes(buffer.getvalue().replace(b"#" * len(raw), raw))
    return folder / "packed.zip"


@pytest.mark.parametrize(
    ("name", "written", "named"),
    [("chêne.png", "utf-8", None), ("берёза.png", "cp866", None), ("表示.png", "cp932", "cp932")],
)
def test_a_zips_names_are_decoded_and_the_reading_is_stated_every_time(tmp_path, name, written, named):
    archive = zip_with_unmarked_name(tmp_path, name, written)
    for _ in range(2):
        with collect_notices() as notices:
            root = unpack(archive, named)[0]
        assert [file.name for file in root.iterdir()] == [name]
        assert [name[:-4] in notice for notice in notices] == ([] if written == "utf-8" else [True])


def test_another_encoding_unpacks_a_zip_again(tmp_path):
    archive = zip_with_unmarked_name(tmp_path, "é.png", "cp850")
    assert (unpack(archive, "cp866")[0] / "В.png").exists()
    assert (unpack(archive, "cp850")[0] / "é.png").exists()
    with pytest.raises(FewsightError, match="cannot be read as utf-8"):
        unpack(archive, "utf-8")


def test_a_changed_archive_is_unpacked_again(tmp_path, png):
    archive = pack(tmp_path, "zip")
    load_images(archive)
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("holiday\\a.png", png)
        packed.writestr("holiday\\b.png", png)
        packed.writestr("holiday\\labels.csv", "file,class\nb,oak\n")
    assert by_path(load_images(archive), "labels") == {"a.png": None, "b.png": "oak"}


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_nothing_is_written_outside_the_cache(tmp_path, monkeypatch, png, kind):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    names = [
        "a.png",
        "../../../../../out.png",
        "..\\..\\out.png",
        f"{tmp_path}/absolute.png",
        "link/through.png",
    ]
    archive = tmp_path / f"packed.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as packed:
            link = zipfile.ZipInfo("link")
            link.external_attr = 0o120777 << 16
            packed.writestr(link, str(tmp_path))
            for name in names:
                packed.writestr(name, png)
    else:
        with tarfile.open(archive, "w") as packed:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
            packed.addfile(link)
            for entry in map(tarfile.TarInfo, names):
                entry.size = len(png)
                packed.addfile(entry, io.BytesIO(png))
    assert set(reasons(load_images(archive))) == {"link", *names[1:3]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", archive.name, "source"]


def test_a_hard_link_in_a_tar_is_read(tmp_path, png):
    (tmp_path / "source/b.png").hardlink_to(tmp_path / "source/a.png")
    images = load_images(shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "source"))
    assert np.array_equal(images.read(1), pixels_of("a.png"))


def test_a_damaged_or_repeated_zip_entry_is_named(tmp_path, png):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        for name in ("bad.png", "good.png", "./good.png"):
            packed.writestr(name, png)
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"IDAT", b"IDAX", 1))
    skipped = reasons(load_images(tmp_path / "a.zip"))
    assert "damaged" in skipped["bad.png"]
    assert "repeated" in skipped["./good.png"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize(
    "lowered",
    [{"ARCHIVE_ENTRIES": 2}, {"ARCHIVE_BYTES": 300}, {"ARCHIVE_BYTES_AT_ANY_RATIO": 0, "ARCHIVE_RATIO": 0}],
)
def test_limits(tmp_path, monkeypatch, kind, lowered):
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    with pytest.raises(FewsightError, match="more than"):
        load_images(pack(tmp_path, kind))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_cut_off_archive_never_loses_images_silently(tmp_path, kind):
    archive = pack(tmp_path, kind)
    content = archive.read_bytes()

    @given(st.integers(0, len(content)) | st.sampled_from(range(0, len(content), 512)))
    def cut(length):
        archive.write_bytes(content[:length])
        try:
            assert load_images(archive).paths == NAMES
        except FewsightError as error:
            assert "cut off" in str(error)

    cut()
