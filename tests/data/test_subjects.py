import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images, load_images_together
from fewsight.data.structure import Structure
from fewsight.data.subjects import SubjectColumn, join_subjects
from tests.data.samples import noise, write_images


def items(**columns):
    rows = zip(*columns.values(), strict=True)
    return [{"image": noise(seed), **dict(zip(columns, row, strict=True))} for seed, row in enumerate(rows)]


@given(st.lists(st.tuples(*[st.none() | st.integers(0, 4)] * 3), min_size=1, max_size=10))
def test_groups_are_what_a_naive_search_reaches(rows):
    columns = {
        SubjectColumn("table", kind, kind, is_named=True): [
            (row, f"{kind}{cells[at]}") for row, cells in enumerate(rows) if cells[at] is not None
        ]
        for at, kind in enumerate("abc")
    }
    groups, _ = join_subjects(columns, [None] * len(rows))

    def share(first, second):
        return any(one is not None and one == other for one, other in zip(first, second, strict=True))

    for row, cells in enumerate(rows):
        reached = {other for other in range(len(rows)) if share(cells, rows[other])}
        for _ in rows:
            reached |= {at for at in range(len(rows)) if any(share(rows[at], rows[seen]) for seen in reached)}
        assert {other for other, group in enumerate(groups) if group and group == groups[row]} == reached


def test_any_column_can_be_named_as_a_group(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "meta.csv").write_text("path,Field No\na.png,1\nb.png,1\nc.png,2\n")
    assert load_images(tmp_path).groups == [None] * 3
    assert load_images(tmp_path, Structure.of("field_no")).groups == ["1", "1", "2"]
    with pytest.raises(FewsightError, match="Did you mean 'Field No'"):
        load_images(tmp_path, Structure.of(["Feld No"]))
    with pytest.raises(FewsightError, match="no table describes these images"):
        load_images(tmp_path / "a.png", Structure.of("field"))


def test_subjects_are_joined_across_sets_by_every_column():
    data = items(patient=["P-01", "P-01", "P-02"], nest=["x", "y", "z"])
    sets = load_images_together(
        data, None, [noise(9)], items(nest=["z"]), items(subject=["p1"]), structure=Structure.of("nest")
    )
    data, nothing, bare, by_nest, by_subject = sets
    assert (nothing, bare.groups) == (None, [None])
    assert data.groups == [*by_subject.groups * 2, *by_nest.groups]
    assert len(set(data.groups)) == 2


def test_a_run_needs_either_labels_or_none_that_lie_unread():
    pool = items(grade=["low", "high", "low"])
    with pytest.raises(FewsightError, match=r"would ignore your labels.*grade"):
        load_images_together(pool, must_use_labels=True)
    assert len(load_images_together(pool, items(label=["a", "b"]), must_use_labels=True)[0]) == 3
    assert len(load_images_together(items(width=[3, 4, 3]), must_use_labels=True)[0]) == 3
