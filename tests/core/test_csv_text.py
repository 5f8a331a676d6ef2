import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.csv_text import csv_text, guard, unguard, write_csv


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_formula_is_made_text(text):
    assert guard(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "cat", "-1", "+2.5", "a=b", "'tis"])
def test_other_text_is_left_alone(text):
    assert guard(text) == text


def test_numbers_stay_numbers():
    assert csv_text(["value", "low"], [[-1e-9, None]]) == "value,low\r\n-1e-09,\r\n"


def test_an_xlsx_name_gets_a_workbook_whose_text_stays_text(tmp_path):
    write_csv(tmp_path / "a.XLSX", ["path", "label", "p"], [["=1+1\a", "007", 0.5]])
    _, row = openpyxl.load_workbook(tmp_path / "a.XLSX").active
    assert [(cell.value, cell.data_type) for cell in row] == [("=1+1\\x07", "s"), ("007", "s"), (0.5, "n")]


@given(st.lists(st.text("='+-@\t\r\n\",1.a é", max_size=6), min_size=2, max_size=4))
def test_any_cells_read_back_and_none_starts_a_formula(cells):
    header, row = csv.reader(io.StringIO(csv_text(cells, [cells]), newline=""))
    assert list(map(unguard, header)) == list(map(unguard, row)) == cells
    assert not any(cell.startswith(("=", "@", "\t", "\r")) for cell in header + row)
