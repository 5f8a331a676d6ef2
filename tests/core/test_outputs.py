import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import FOLDER_LEDGER, write_bytes, written_by
from fewsight.core.run_folder import MANIFEST, claim, claim_files


@given(st.lists(st.sampled_from(["predict", "curate", "user", "delete"]), max_size=8))
def test_a_file_is_replaced_only_by_its_last_author(authors):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        last_author, content = None, None
        for number, author in enumerate(authors):
            new = f"{author} {number}".encode()
            if author == "delete":
                path.unlink(missing_ok=True)
                last_author, content = None, None
                continue
            if author == "user":
                path.write_bytes(new)
            else:
                with suppress(FewsightError), claim_files(author, path):
                    write_bytes(path, new)
            if author == "user" or last_author in (None, author):
                last_author, content = author, new
            assert path.read_bytes() == content


def test_outside_a_claim_a_write_only_creates(tmp_path):
    write_bytes(tmp_path / "new", b"first")
    with pytest.raises(FewsightError, match="not replaced"):
        write_bytes(tmp_path / "new", b"second")
    assert (tmp_path / "new").read_bytes() == b"first"


def test_an_edit_made_while_the_command_runs_is_kept(tmp_path):
    with claim_files("predict", path := tmp_path / "out.csv"):
        path.write_bytes(b"typed meanwhile")
        with pytest.raises(FewsightError, match="not replaced"):
            write_bytes(path, b"guesses")
    assert path.read_bytes() == b"typed meanwhile" and written_by(path) is None


def test_a_ledger_that_a_kill_cut_off_still_serves(tmp_path):
    with claim(tmp_path, "run", {}):
        write_bytes(tmp_path / "a.csv", b"1")
        write_bytes(tmp_path / "b.csv", b"1")
    ledger = tmp_path / FOLDER_LEDGER
    ledger.write_bytes(ledger.read_bytes() + b'\n{"path": "a.csv", "sha')
    for content in (b"2", b"3"):
        with claim(tmp_path, "run", {}):
            write_bytes(tmp_path / "a.csv", content)
    assert (tmp_path / "a.csv").read_bytes() == b"3"


def test_a_stored_name_cannot_lead_out_of_its_folder(tmp_path):
    with claim(tmp_path / "study", "study", {}), pytest.raises(FewsightError, match="leads out"):
        write_bytes(tmp_path / "study" / "tables" / ".." / ".." / "notes.md", b"table")
    assert not (tmp_path / "notes.md").exists()


def test_a_page_in_a_folder_without_hashes_is_kept_once_when_it_is_redrawn(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format": 1, "kind": "run", "request": {}}')
    (tmp_path / "report.html").write_bytes(b"perhaps edited")
    for content in (b"redrawn", b"redrawn again"):
        with claim(tmp_path, "run", {}):
            write_bytes(tmp_path / "report.html", content)
    assert (tmp_path / "report.html").read_bytes() == b"redrawn again"
    assert (tmp_path / "replaced/report.html").read_bytes() == b"perhaps edited"


@pytest.mark.parametrize("format", [1, 2])
def test_other_data_in_a_folder_of_0_1_point_to_the_encoding(tmp_path, format):
    manifest = {"format": format, "kind": "compare", "request": {"data": "abc"}}
    (tmp_path / "fewsight.json").write_text(json.dumps(manifest))
    with (
        pytest.raises(FewsightError, match="different run") as caught,
        claim(tmp_path, "compare", {"data": "xyz"}),
    ):
        pass
    assert ("--encoding" in str(caught.value)) == (format == 1)
