import json

import pytest

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import output_path
from fewsight.core.run_folder import RunFolder, claim


def test_a_second_writer_is_refused_until_the_first_is_done(tmp_path):
    with claim(tmp_path, "run", {"seed": 0}), pytest.raises(FewsightError, match="Another fewsight"):
        claim(tmp_path, "run", {"seed": 0}).__enter__()
    with claim(tmp_path, "run", {"seed": 0}) as folder:
        assert folder == RunFolder.open(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "fewsight.json").write_text(json.dumps({"format": 99, "kind": "run", "request": {}}))
    with pytest.raises(FewsightError, match="Upgrade fewsight"):
        RunFolder.open(tmp_path)


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(FewsightError, match="No space left"), output_path(path) as scratch:
        scratch.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept", "old")]
