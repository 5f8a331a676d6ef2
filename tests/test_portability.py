"""Some conditions of Windows, imitated on the system that runs the tests."""

import io
import sys
from pathlib import Path

import pytest

from fewsight.cli.app import main
from fewsight.core.command_line import quoted_for_windows
from fewsight.core.outputs import write_text
from tests.pictures import write_class_folders


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\data\set-1", r"C:\data\set-1"),
        ("R&D", '"R&D"'),
        ("my data\\", '"my data\\\\"'),
        ('optim.name="a|b"', '"optim.name=""a|b"""'),
        ("", '""'),
    ],
)
def test_a_word_stays_one_word_for_windows(word, quoted):
    assert quoted_for_windows(word) == quoted


def test_a_file_that_is_busy_for_a_moment_is_replaced_all_the_same(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(13, "Access is denied")]

    def busy_once(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", busy_once)
    write_text(tmp_path / "a", "new")
    assert (tmp_path / "a").read_text("utf-8") == "new"


def test_names_are_printed_to_a_pipe_whose_encoding_lacks_them(tmp_path, monkeypatch):
    write_class_folders(tmp_path, ("松", "ash"), per_class=2)
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["inspect", str(tmp_path)])
    pipe.seek(0)
    assert "\\u677e" in pipe.read()
