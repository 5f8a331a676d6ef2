import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.csv_text import csv_text, guard, unguard


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_formula_is_made_text(text):
    assert guard(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "cat", "-1", "+2.5", "a=b", "'tis"])
def test_other_text_is_left_alone(text):
    assert guard(text) == text


def test_numbers_stay_numbers():
    assert csv_text(["value", "low"], [[-1e-9, None]]) == "value,low\r\n-1e-09,\r\n"


@given(st.lists(st.text("='+-@\t\r\n\",1.a é", max_size=6), min_size=2, max_size=4))
def test_any_cells_read_back_and_none_starts_a_formula(cells):
    header, row = csv.reader(io.StringIO(csv_text(cells, [cells]), newline=""))
    assert list(map(unguard, header)) == list(map(unguard, row)) == cells
    assert not any(cell.startswith(("=", "@", "\t", "\r")) for cell in header + row)
