"""Fingerprints of a plugin's code, which change with what it does and not with its comments.

They tell when a plugin's file must be loaded again, and when a result that it gave is stale. Built-in
methods have explicit versions instead.
"""

import ast
import hashlib
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_PLAIN_VALUES = (bool, int, float, str, tuple, list, dict)


def files_digest(files: Iterable[Path]) -> str:
    """Hash the syntax trees of Python files."""
    return _digest(sorted(ast.unparse(_bare_tree(file)) for file in files))


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def _bare_tree(file: Path) -> ast.Module:
    """Parse a file, and drop its docstrings."""
    tree = ast.parse(file.read_bytes(), file)
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [
                line
                for line in body
                if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return tree


def import_root(file: Path) -> Path:
    """Return the folder that has to be on ``sys.path`` for this file to be imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def with_own_imports(file: Path) -> set[Path]:
    """Return ``file`` and all that it imports, directly or not, from its own package or folder."""
    root = import_root(file)
    is_shared = root in map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    # An installed package lies beside every library, and a checkout may lie beside fewsight.
    home = root / file.relative_to(root).parts[0] if is_shared else root
    found: set[Path] = set()
    waiting = [file]
    while waiting:
        importer = waiting.pop()
        if importer in found:
            continue
        found.add(importer)
        for imported in _imported_files(importer, root):
            is_own = imported.is_relative_to(home) and not imported.is_relative_to(root / "fewsight")
            if is_own and imported.is_file():
                waiting.append(imported)
    return found


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """Yield every path at which a module that ``file`` imports could lie."""
    for node in ast.walk(_bare_tree(file)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        module = getattr(node, "module", None) or ""
        for alias in node.names:
            place = file.parents[level - 1] if level else root
            yield place / "__init__.py"
            for part in filter(None, [*module.split("."), *alias.name.split(".")]):
                place /= part
                yield from (place.with_name(f"{part}.py"), place / "__init__.py")


def live_digest(kind: type) -> str:
    """Hash a class that has no file, as in a notebook, by its bytecode and the globals that it names."""
    return _digest(_described(kind, kind.__module__, set()))


def _described(value: Any, module: str, seen: set[int]) -> Iterator[str]:
    """Yield a description of each constant, function and class of ``module`` that ``value`` reaches."""
    # A property or a method stands for its function.
    value = getattr(value, "fget", getattr(value, "__func__", value))
    if isinstance(value, _PLAIN_VALUES):
        yield repr(value)
    elif id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names}"
        known = vars(sys.modules[module]) if module in sys.modules else {}
        parts = [*value.co_consts, *(known[name] for name in value.co_names if name in known)]
    elif isinstance(value, FunctionType) and value.__module__ == module:
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, type) and value.__module__ == module:
        own = (member for name, member in vars(value).items() if callable(member) or name[:1] != "_")
        parts = [*value.__bases__, *own]
    for part in parts:
        yield from _described(part, module, seen)
