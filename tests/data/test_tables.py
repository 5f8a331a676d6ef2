import csv
import io
import unicodedata

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError
from fewsight.data import limits
from fewsight.data.layouts.folder import list_folder
from fewsight.data.layouts.table import list_table
from fewsight.data.loading import load_data, load_images
from tests.data.samples import by_path, load, pixels_of, reasons, write_images

CLEAN = "path,label,group,split\nimg/a.png,chêne,007,train\nimg/b.png,ash,7,test\nimg/c.png,,7,val\n"
EXPECTED = {
    "img/a.png": ("chêne", "007", "train"),
    "img/b.png": ("ash", "7", "test"),
    "img/c.png": (None, "7", "val"),
}
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    **{name: CLEAN.replace(",", separator) for name, separator in zip("cstp", ",;\t|", strict=True)},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "title": "Images, labels\n\nExported,today\n" + CLEAN.replace(",", ";"),
    "title that is a column's name": "Images\n" + CLEAN,
    "title with a quote": '"Best" trees\n' + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " ,\xa0 ").replace("\n", " \n"),
    "quotes": CLEAN.replace("ash", ' "ash" '),
    "capitals": CLEAN.replace(HEADER, HEADER.upper())
    .replace("img/a.png", "IMG/A.PNG")
    .replace("test", "Testing"),
    "other names": "File Name,Class,patient_id,Set\n" + BODY,
    "more names": "image,category,Specimen,subset\n" + BODY,
    "titles of two words": "Photo File,Label,Specimen No.,Split\n" + BODY,
    "index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "another computer": CLEAN.replace("img/", "C:\\Users\\ann\\img\\"),
    "no extension": CLEAN.replace(".png", ""),
    "bare names": CLEAN.replace("img/", "").replace(".png", ""),
    "joined with itself": CLEAN + CLEAN,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("tables"), *EXPECTED)


def table(root, content, name="labels.csv"):
    (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root / name


def described(images):
    return by_path(images, "labels", "groups", "splits")


def workbook(path, *rows, merge=None):
    book = openpyxl.Workbook()
    book.active.append(["About this study"])
    sheet = book.create_sheet("Labels")
    for row in rows:
        sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(path)
    return path


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_result(root, way):
    images = load_images(table(root, SAVED[way]))
    assert (described(images), images.skipped) == (EXPECTED, [])
    assert np.array_equal(images.read(1), pixels_of("img/b.png"))


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "beschädigt"), ("cp1251", "берёза")])
def test_a_guessed_encoding_is_stated_with_a_label(root, encoding, label):
    images, notices = load(table(root, f"path,label\nimg/a.png,{label}\n".encode(encoding)))
    assert images.labels == [label]
    assert f"giving words like {label}" in notices
    assert "--encoding" in notices


def test_utf_8_is_known_by_one_accent_after_many_rows(root):
    rows = f"img/a.png,ash,{'x' * 1000}\n" * 300
    images, notices = load(table(root, f"path,label,note\n{rows}img/b.png,frêne,\n"))
    assert images.labels == ["ash", "frêne"]
    assert "read as" not in notices


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp932", "さくらの木"), ("gbk", "松"), ("cp1250", "dřín"), ("cp949", "소나무"), ("mac_roman", "chêne")],
)
def test_a_named_encoding_overrides_the_guess(tmp_path, encoding, name):
    write_images(tmp_path, f"{name}.png")
    path = table(tmp_path, f"path,label\n{name}.png,{name}\n".encode(encoding))
    assert list_table(path, encoding).labels == [name]
    assert list_folder(tmp_path, encoding).labels == [name]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("utf-8", "line 2 is not valid utf-8"),
        ("latin-99", "Unknown --encoding"),
        ("hex", "Unknown --encoding"),
    ],
)
def test_an_encoding_that_cannot_be_right_is_refused(root, encoding, message):
    with pytest.raises(FewsightError, match=message):
        list_table(table(root, "path,label\nimg/a.png,frêne\n".encode("cp1252")), encoding)


def test_a_workbook_with_numbers_and_merged_cells(tmp_path):
    write_images(tmp_path, "007.png", "010.png", "011.png")
    rows = [
        ["Trees"],
        [],
        [None, "Image", "Class", "Patient"],
        [None, 7, 1, "p1"],
        [None, 10, 2.0],
        [None, 11, "1"],
    ]
    images = load_images(workbook(tmp_path / "labels.xlsx", *rows, merge="D4:D5"))
    assert by_path(images, "labels", "groups") == {
        "007.png": ("1", "p1"),
        "010.png": ("2", "p1"),
        "011.png": ("1", None),
    }


def test_a_formula_without_a_result_is_not_an_empty_label(root):
    with pytest.raises(FewsightError, match=r"Row 2 .* formula"):
        load_images(workbook(root / "formula.xlsx", ["path", "label"], ["img/a.png", "=LOWER(C2)"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "path,label\nimg/a.png,ash\n\nimg/A,oak\n",
            "img/a.png has the label 'ash' in row 2 and 'oak' in row 4",
        ),
        ("path,split\nimg/a.png,train\nimg/a.png,test\n", "split 'train' in row 2 and 'test' in row 3"),
        ("path,split\nimg/a.png,tset\n", "Row 2 of labels.csv: the split 'tset'"),
        ("path,label\nimg/a.png,ash, mountain\n", "Row 2 .* more cells"),
        ('path,label\nimg/a.png,"ash\nimg/b.png,oak\n', "Row 2 .* quotation mark"),
        ("path,label,Label\nimg/a.png,ash,oak\n", "two columns"),
        ("img/a.png,ash\nimg/b.png,oak\n", "no column called path"),
        ("path,label\n", "no rows"),
        ("", "empty"),
        ("path,label\nother/a.png,ash\n", "None of the files"),
        (b"PK\3\4 cut off", "xlsx"),
    ],
)
def test_what_is_ambiguous_is_named(root, content, message):
    with pytest.raises(FewsightError, match=message):
        load_images(table(root, content))


@pytest.mark.parametrize("limit", ["TABLE_BYTES", "TABLE_ROWS"])
def test_past_the_limits_a_table_is_read_only_as_data_itself(root, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    assert len(load_images(table(root, CLEAN))) == CLEAN.count("\n") - 1
    with pytest.raises(FewsightError, match=r"larger than|more than"):
        load_images(root)


def test_missing_files_and_unlisted_images_are_named(root):
    images, notices = load(table(root, "path,label\nimg/gone.png,ash\nimg/b.png,oak\n,elm\n"))
    assert by_path(images, "labels") == {"img/b.png": "oak"}
    assert reasons(images) == {
        "img/gone.png": "no such file (row 2 of labels.csv)",
        "row 4 of labels.csv": "it names no file",
    }
    assert "leaves out 2 images" in notices


def test_a_name_is_never_matched_to_another_folders_file(tmp_path):
    write_images(tmp_path, "cat/1.png", "dog/1.png", "dog/2.png")
    images = load_images(table(tmp_path, "path,label\ncat/1.png,x\ncat/2.png,x\n"))
    assert (images.paths, list(reasons(images))) == (["cat/1.png"], ["cat/2.png"])
    with pytest.raises(FewsightError, match=r"any of cat/1.png, dog/1.png"):
        load_images(table(tmp_path, "path,label\n1.png,x\n"))
    assert load_images(table(tmp_path, "path,label\n1.png,dog\n")).paths == ["dog/1.png"]


def test_a_table_in_its_own_folder_and_absolute_paths(tmp_path):
    write_images(tmp_path, "img/a.png", "img/b.png")
    (tmp_path / "lists").mkdir()
    for start in ("img", "../img", tmp_path / "img"):
        images = load_images(table(tmp_path / "lists", f"path,label\n{start}/b.png,x\n"))
        assert np.array_equal(images.read(0), pixels_of("img/b.png"))


def test_spellings_of_a_label_or_group_are_joined_and_marks_for_nothing_are_missing(root):
    images, notices = load(
        table(root, "path,label,scene\nimg/a.png,NA,P1\nimg/b.png,Oak,p1\nimg/c.png,oak.,p2\n")
    )
    assert (images.labels, images.group_ids().tolist()) == ([None, "Oak", "Oak"], [0, 0, 1])
    assert "'Oak' = 'oak.'" in notices
    assert "1 image taken as unlabelled, as the label is 'NA'" in notices


def test_a_choice_between_columns_is_told(root):
    images, notices = load(table(root, "file,species,dx\nimg/a.png,dog,nevus\n"))
    assert described(images) == {"img/a.png": ("nevus", None, None)}
    assert "label is read from the column 'dx', not from species" in notices


def test_ids_that_pandas_saved_as_floats(tmp_path):
    assert load_images(table(write_images(tmp_path, "12.png"), "id,label\n12.0,ash\n")).paths == ["12.png"]


def test_our_own_csv_reads_back(tmp_path):
    write_images(tmp_path, "=1+1.png")
    write_csv(tmp_path / "labels.csv", ["path", "label"], [["=1+1.png", "@home"]])
    assert by_path(load_images(tmp_path / "labels.csv"), "labels") == {"=1+1.png": "@home"}


def test_a_table_inside_a_folder_is_used(tmp_path):
    table(write_images(tmp_path, *EXPECTED, "img/d.png"), CLEAN)
    images, notices = load(tmp_path)
    assert (described(images), images.skipped) == (EXPECTED | {"img/d.png": (None, None, None)}, [])
    assert "labels.csv" in notices


@pytest.mark.parametrize(
    ("header", "advice"),
    [
        ("Foto,label", "If 'Foto' in row 2 is the one, call it 'path'"),
        ("file,Gem type", "name it with --column: Gem type"),
    ],
)
def test_a_table_in_a_folder_with_an_unknown_title_says_what_to_rename(tmp_path, header, advice):
    table(write_images(tmp_path, "a.png"), f"Stones\n{header}\na.png,ruby\n")
    images, notices = load(tmp_path)
    assert images.labels == [None] and advice in notices


def test_the_one_folder_of_all_images_does_not_contradict_the_table(tmp_path):
    table(write_images(tmp_path, "photos/a.png", "photos/b.png"), "path,label\na.png,ash\n")
    images, notices = load(tmp_path)
    assert images.labels == ["ash", None] and "folder names" not in notices


@pytest.mark.parametrize(
    ("common", "rare", "is_doubted"),
    [("Emerald", "emerlad", True), ("grade 1", "grade 2", False), ("cat", "rat", False)],
)
def test_a_rare_label_that_is_nearly_a_common_one_is_named_and_kept(root, common, rare, is_doubted):
    rows = f"path,label\nimg/a.png,{common}\nimg/b.png,{rare}\nimg/c.png,{common}\n"
    images, notices = load(table(root, rows))
    assert images.labels == [common, rare, common]
    assert (f"'{rare}' in row 3 for '{common}'" in notices) == is_doubted


def test_groups_from_a_table_join_labels_from_folders(tmp_path):
    table(write_images(tmp_path, "cat/a.png", "dog/b.png"), "file,patient\nb.png,p2\na.png,p1\n")
    assert by_path(load_images(tmp_path), "labels", "groups") == {
        "cat/a.png": ("cat", "p1"),
        "dog/b.png": ("dog", "p2"),
    }


def test_a_table_for_each_split(tmp_path):
    write_images(tmp_path, "images/1.png", "images/2.png")
    table(tmp_path, "id,label\n1,ash\n", "train.csv")
    table(tmp_path, "id,label\n2,oak\n", "test.csv")
    images = load_images(tmp_path)
    assert (images.labels, images.splits) == (["ash", "oak"], ["train", "test"])


def test_predictions_and_rival_tables_in_a_folder_are_not_labels(tmp_path):
    table(write_images(tmp_path, "a.png"), "path,label,probability\na.png,ash,0.9\n", "out.csv")
    assert load_images(tmp_path).labels == [None]
    table(tmp_path, "path,label\na.png,ash\n", "ann.csv")
    table(tmp_path, "path,label\na.png,oak\n", "bob.csv")
    with pytest.raises(FewsightError, match=r"'ash' in row 2 of ann.csv and 'oak' in row 2 of bob.csv"):
        load(tmp_path)
    assert load_data(tmp_path, ignore_labels=True).labels == [None]


@given(
    label=st.text("abé字 ,;|\"'#/", min_size=1, max_size=8)
    .map(lambda text: " ".join(text.split()))
    .filter(bool),
    order=st.permutations(range(3)),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_writes_is_read_back(
    root, label, order, separator, line_end, quoting, encoding
):
    rows = [["path", "label", "group"], ["img/a.png", label, "g"], ["img/b.png", "other", label]]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([row[column] for column in order] for row in rows)
    images = load_images(table(root, text.getvalue().encode(encoding)))
    assert (images.labels, images.groups) == ([label, "other"], ["g", label])


PIECES = [
    b"path",
    b"label",
    b"split",
    b"img/a.png",
    b"..",
    b"~",
    b"/",
    b"\\",
    b"\xff\xfe",
    b"\x81",
    *map(bytes, zip(b',;\t"\n\r\0 ')),
]


@given(
    st.sampled_from([b"", b"path\n", CLEAN.encode()]),
    st.lists(st.sampled_from(PIECES) | st.binary(max_size=3)),
)
def test_any_bytes_give_images_or_our_own_error(root, start, pieces):
    try:
        assert set(load_images(table(root, start + b"".join(pieces))).paths) <= set(EXPECTED)
    except FewsightError as error:
        assert "labels" in str(error)
