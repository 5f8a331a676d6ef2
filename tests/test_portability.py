"""The source assumes no POSIX system, outside the Slurm executor. No test here runs Windows."""

import ast
import io
import re
import sys
from pathlib import Path

import pytest

import fewsight
from fewsight.cli.app import main
from fewsight.core.command_line import quoted_for_windows
from fewsight.core.outputs import write_text
from tests.pictures import write_class_folders

SOURCE = Path(fewsight.__file__).parent
_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "select", "syslog", "termios", "tty"}
_NAMES = re.compile(
    r"os\.(fork|killpg|get[eg]?[ug]id|getpgrp|setsid|sched_\w+|sysconf|statvfs|uname|nice|getloadavg|mkfifo"
    r"|chown|symlink|link|pread|pwrite|fdatasync|posix_\w+|system|O_(NONBLOCK|DIRECTORY|NOFOLLOW))"
    r"|signal\.(SIG(?!INT$|TERM$|_)\w+|alarm|setitimer|pthread_\w+)|shlex\.(join|quote|split)|ctypes\.CDLL"
    r"|tempfile\.NamedTemporaryFile|.*\.(symlink_to|st_blocks)"
)
_TEXTS = re.compile(r"/(proc|sys|dev|tmp|etc|bin)(/.*)?|fork|forkserver")
# What makes each of these safe, as text that the same file must hold.
_GUARDED = {
    "os.sched_getaffinity": 'hasattr(os, "sched_getaffinity")',
    "os.link": "with suppress(OSError)",
    "shlex.quote": 'os.name == "nt"',
    "ctypes.CDLL": '"glibc"',
}
_PLACE_OF_ENCODING = {"read_text": 0, "write_text": 1}


def _uses_default_encoding(call):
    name, words = ast.unparse(call.func), {each.arg: each.value for each in call.keywords}
    method = name.rpartition(".")[2]
    if "encoding" in words:
        return False
    if method in _PLACE_OF_ENCODING and "." in name:
        return len(call.args) <= _PLACE_OF_ENCODING[method]
    if method not in ("open", "fdopen"):
        return "text" in words and name.startswith("subprocess.")
    is_function = name in ("open", "io.open", "os.fdopen")
    mode = words.get("mode") or next(iter(call.args[is_function:]), None)
    if mode is None:
        return True
    return isinstance(mode, ast.Constant) and bool(re.fullmatch("[rwaxt+]+", str(mode.value)))


def assumptions(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import():
                found = any(each.name in _MODULES for each in node.names)
            case ast.ImportFrom():
                names = [f"{node.module}.{each.name}" for each in node.names]
                found = node.module in _MODULES or any(map(_NAMES.fullmatch, names))
            case ast.Attribute():
                name = ast.unparse(node)
                found = _NAMES.fullmatch(name) and _GUARDED.get(name, "\0") not in text
            case ast.Constant(value=str()):
                found = _TEXTS.fullmatch(node.value)
            case ast.keyword():
                found = node.arg in ("shell", "preexec_fn", "pass_fds")
            case ast.Call():
                found = _uses_default_encoding(node)
            case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str()) | ast.JoinedStr()):
                parts = getattr(node.right, "values", [node.right])
                found = any(
                    re.search(r'[:*?"<>|]', each.value) for each in parts if isinstance(each, ast.Constant)
                )
            case _:
                found = False
        if found:
            yield f"{node.lineno}: {ast.unparse(node)}"


def test_the_source_holds_no_such_assumption():
    files = [file for file in SOURCE.rglob("*.py") if file != SOURCE / "studies" / "slurm.py"]
    found = [f"{file}:{each}" for file in files for each in assumptions(file.read_text("utf-8"))]
    assert len(files) > 100 and found == []


@pytest.mark.parametrize(
    "line",
    [
        "import fcntl",
        "from os import fork",
        "os.killpg(0, 2)",
        "signal.SIGKILL",
        "os.sched_getaffinity(0)",
        "Path('/proc/meminfo')",
        "get_context('fork')",
        "path.symlink_to(other)",
        "run(line, shell=True)",
        "subprocess.run(words, text=True)",
        "path.read_text()",
        "path.write_text(text)",
        "path.open()",
        "open(path, 'a')",
        "folder / f'{hour}:{minute}.log'",
    ],
)
def test_each_kind_would_be_found(line):
    assert list(assumptions(line))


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
