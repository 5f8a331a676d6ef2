"""A LibreOffice workbook gives what the same table gives as CSV."""

import zipfile

import pytest

import fewsight
from tests.pictures import write_class_folders

_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
)


def cell(value):
    if isinstance(value, int):
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
    return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'


def write_ods(path, rows, ending=""):
    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {_NAMESPACES}><office:body><office:spreadsheet>"
            f'<table:table table:name="Sheet1">{body}{ending}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


@pytest.fixture
def images(tmp_path):
    return write_class_folders(tmp_path / "images", per_class=4, side=16)


def test_its_groups_are_read(images):
    names = sorted(file.relative_to(images).as_posix() for file in images.rglob("*.png"))
    rows = [[name, number // 2] for number, name in enumerate(names)]
    write_ods(images / "meta.ods", [["Our patients"], ["path", "patient"], *rows])
    result = fewsight.inspect(images)
    assert (result.groups, result.skipped) == (6, [])


def test_one_about_something_else_stops_nothing(images):
    write_ods(images / "expenses.ods", [["item", "euros"], ["lamp", 12]])
    assert fewsight.inspect(images).classes == {"ash": 4, "beech": 4, "cedar": 4}


def test_one_of_a_billion_cells_is_refused(images):
    far_corner = (
        '<table:table-row table:number-rows-repeated="1000000"><table:table-cell/></table:table-row>'
        '<table:table-row><table:table-cell table:number-columns-repeated="1000"/>'
        f"{cell(1)}</table:table-row>"
    )
    write_ods(images / "meta.ods", [["path", "patient"]], far_corner)
    with pytest.raises(fewsight.FewsightError, match=r"meta\.ods"):
        fewsight.inspect(images)
