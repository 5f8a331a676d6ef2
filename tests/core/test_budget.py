import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.core.numbers import parse_count

TEXTS = st.text(max_size=12) | st.lists(
    st.sampled_from(
        ["0", "1", "25", ".", " ", "-", "e", "k", "M", "s", "m", "h", "steps", "epoch", "images"]
    ),
    max_size=5,
).map("".join)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("90s", 90, "seconds"),
        (" 10 Minutes ", 600, "seconds"),
        ("1h30m", 5400, "seconds"),
        (".5h", 1800, "seconds"),
        ("200epochs", 200, "epochs"),
        ("1 step", 1, "steps"),
        ("1.1ksteps", 1100, "steps"),
        ("10Mimages", 10**7, "images"),
    ],
)
def test_budgets(text, amount, unit):
    assert Budget.parse(text) == Budget(amount, unit)


@pytest.mark.parametrize(("text", "count"), [("3k", 3000), ("4.1M", 4_100_000), ("2B", 2e9), ("2g", 2e9)])
def test_budgets_and_counts_take_the_same_suffixes(text, count):
    assert Budget.parse(f"{text}images").amount == parse_count("size", text) == count


@pytest.mark.parametrize(
    "text", ["", "10", "0s", "-5m", "1,5h", "1.5steps", "nanm", "1e3s", "10ms", "5 years"]
)
def test_bad_budgets_show_how_to_write_one(text):
    with pytest.raises(FewsightError, match="like 90s"):
        Budget.parse(text)


@given(TEXTS)
def test_any_text_gives_a_positive_budget_or_our_own_error(text):
    try:
        assert 0 < Budget.parse(text).amount < math.inf
    except FewsightError as error:
        assert text in str(error)


@given(st.integers(1, 10**9), st.sampled_from(["seconds", "epochs", "steps", "images"]))
def test_a_printed_budget_reads_back(amount, unit):
    assert Budget.parse(str(Budget(amount, unit))) == Budget(amount, unit)


@given(epochs=st.integers(1, 500), batches=st.integers(1, 500), batch=st.integers(1, 512))
def test_one_run_in_three_units(epochs, batches, batch):
    steps = epochs * batches
    texts = (f"{steps}steps", f"{epochs}epochs", f"{steps * batch}images")
    assert {Budget.parse(text).steps(batches * batch, batch) for text in texts} == {steps}
