"""A lint that reads the source, but for the Slurm executor, for what only POSIX has. It runs nothing."""

import ast
import re
from pathlib import Path

import pytest

import fewsight

SOURCE = Path(fewsight.__file__).parent
_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "select", "syslog", "termios", "tty"}
_NAMES = re.compile(
    r"os\.(fork|killpg|get[eg]?[ug]id|getpgrp|setsid|sched_\w+|sysconf|statvfs|uname|nice|getloadavg|mkfifo"
    r"|chown|symlink|link|pread|pwrite|fdatasync|posix_\w+|system|O_(NONBLOCK|DIRECTORY|NOFOLLOW))"
    r"|signal\.(SIG(?!INT$|TERM$|_)\w+|alarm|setitimer|pthread_\w+)|shlex\.(join|quote|split)|ctypes\.CDLL"
    r"|tempfile\.NamedTemporaryFile|.*\.(symlink_to|st_blocks)"
)
_TEXTS = re.compile(r"/(proc|sys|dev|tmp|etc|bin)(/.*)?|fork|forkserver")
# Conditions that can hold only on a POSIX system, and conditions that hold on every Windows.
_IMPLIES_POSIX = re.compile(
    r"os\.name (== 'posix'|!= 'nt')|sys\.platform (== '(linux|darwin)'|!= 'win32')"
    r"|platform\.libc_ver.* == 'glibc'"
)
_HOLDS_ON_WINDOWS = re.compile(r"os\.name (== 'nt'|!= 'posix')|sys\.platform (== 'win32'|!= 'linux')")
# Windows has these, and they fail there on some disks or for some users.
_MAY_FAIL = {"os.link", "os.symlink"}
# rasterio's MemoryFile opens a raster.
_OPEN_NO_TEXT = {"memory.open"}
_PLACE_OF_ENCODING = {"read_text": 0, "write_text": 1}


def _uses_default_encoding(call):
    name, words = ast.unparse(call.func), {each.arg: each.value for each in call.keywords}
    method = name.rpartition(".")[2]
    if "encoding" in words or name in _OPEN_NO_TEXT:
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


def _rules_out_windows(condition, outcome, name):
    """Tell whether ``name`` is safe to use where ``condition`` has come out as ``outcome``."""
    match condition:
        case ast.UnaryOp(op=ast.Not()):
            return _rules_out_windows(condition.operand, not outcome, name)
        case ast.BoolOp():
            each_is_known = isinstance(condition.op, ast.And) == outcome
            return each_is_known and any(_rules_out_windows(part, outcome, name) for part in condition.values)
    text = ast.unparse(condition)
    if not outcome:
        return bool(_HOLDS_ON_WINDOWS.fullmatch(text))
    owner, _, attribute = name.rpartition(".")
    return text == f"hasattr({owner}, '{attribute}')" or bool(_IMPLIES_POSIX.fullmatch(text))


def _guards(parent, child, name):
    """Tell whether ``parent`` keeps Windows from running its part ``child``, or survives the failure."""
    if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
        is_in_body = child is parent.body or (isinstance(parent, ast.If) and child in parent.body)
        if _rules_out_windows(parent.test, is_in_body, name):
            return True
    if isinstance(parent, ast.BoolOp):
        earlier = parent.values[: parent.values.index(child)]
        return any(_rules_out_windows(each, isinstance(parent.op, ast.And), name) for each in earlier)
    body = getattr(parent, "body", None)
    if not isinstance(body, list) or child not in body:
        return False
    if name in _MAY_FAIL:
        handlers = [ast.unparse(each.type) for each in getattr(parent, "handlers", []) if each.type]
        contexts = [ast.unparse(each) for each in getattr(parent, "items", [])]
        if "OSError" in handlers or "suppress(OSError)" in contexts:
            return True
    return any(
        isinstance(earlier, ast.If)
        and isinstance(earlier.body[-1], ast.Return | ast.Raise)
        and _rules_out_windows(earlier.test, False, name)
        for earlier in body[: body.index(child)]
    )


def _is_guarded(node, name, parents):
    while node in parents:
        if _guards(parents[node], node, name):
            return True
        node = parents[node]
    return False


def assumptions(text):
    tree = ast.parse(text)
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                found = any(each.name in _MODULES for each in node.names)
            case ast.ImportFrom():
                names = [f"{node.module}.{each.name}" for each in node.names]
                found = node.module in _MODULES or any(map(_NAMES.fullmatch, names))
            case ast.Attribute():
                name = ast.unparse(node)
                found = _NAMES.fullmatch(name) and not _is_guarded(node, name, parents)
            case ast.Constant(value=str()):
                found = _TEXTS.fullmatch(node.value) and not _is_guarded(node, node.value, parents)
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
    files = [file for file in SOURCE.rglob("*.py") if file != SOURCE / "workflows/study/execute/slurm.py"]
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
        "if hasattr(os, 'sched_getaffinity'): pass\nos.sched_getaffinity(0)",
        "1 if hasattr(os, 'sched_getaffinity') else os.sched_getaffinity(0)",
        "if hasattr(os, 'fork'): os.killpg(0, 2)",
        "if os.name == 'posix' or hurry: os.fork()",
        "if os.name == 'nt': shlex.quote(word)",
        "with suppress(OSError): pass\nos.link(a, b)",
        "with suppress(OSError): os.getuid()",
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
    "line",
    [
        "os.sched_getaffinity(0) if hasattr(os, 'sched_getaffinity') else 1",
        "if os.name == 'nt': return word\nshlex.quote(word)",
        "if not hasattr(os, 'getuid'): return\nos.getuid()",
        "os.name == 'posix' and os.getuid()",
        "with suppress(OSError): os.link(a, b)",
    ],
)
def test_a_guard_around_the_use_is_accepted(line):
    assert list(assumptions(line)) == []
