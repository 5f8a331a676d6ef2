import ast
import json
import pickle
from pathlib import Path

import fewsight
from fewsight.core.messages import collect_notices, notify, shareable_lines
from fewsight.core.results import Result


def test_a_notice_keeps_its_record_through_json_and_pickle():
    with collect_notices() as notices:
        notify("5 files left out.", kind="files left out", examples=list("abcde"))
    assert notices == ["5 files left out: a, b, c and 2 more."]
    result = Result(notices=notices)
    stored = Result.model_validate(json.loads(json.dumps(result.model_dump())))
    for copy in (stored, pickle.loads(pickle.dumps(result))):
        assert copy.notice_records == [{"kind": "files left out", "count": 5, "examples": ["a", "b", "c"]}]
        assert shareable_lines(copy.notices) == ["Files left out: 5."]


def test_the_text_of_a_notice_without_a_record_is_never_shared():
    (line,) = shareable_lines(Result(notices=["secret.png is damaged."]).notices)
    assert "secret" not in line and "further notes" in line


def is_fixed_text(node):
    if isinstance(node, ast.IfExp):
        return is_fixed_text(node.body) and is_fixed_text(node.orelse)
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_every_kind_is_fixed_text_so_that_it_holds_nothing_of_the_users():
    kinds = {}
    for file in Path(fewsight.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "notify":
                kinds[f"{file.name}:{node.lineno}"] = {word.arg: word.value for word in node.keywords}.get(
                    "kind"
                )
    assert len(kinds) > 100
    assert [place for place, kind in kinds.items() if not is_fixed_text(kind)] == []
