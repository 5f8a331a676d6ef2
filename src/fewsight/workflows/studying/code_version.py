"""A fingerprint of a method's code, by which a study knows that its cells are stale."""

import ast
import hashlib
import inspect
import sys
from contextlib import suppress
from functools import cache

from fewsight.methods.base import Method
from fewsight.methods.registry import parse_method
from fewsight.methods.regularisers.sgc import Sgc

_PARTS = ("fewsight.methods.", "fewsight.nn.")


@cache
def code_version(method: str) -> str:
    """Of the files of the method, of its bases and of the parts that they import, less their comments."""
    kind, with_sgc = parse_method(method)
    classes = [base for base in kind.__mro__ if issubclass(base, Method)] + [Sgc] * with_sgc
    modules = {base.__module__ for base in classes}
    imported = (
        getattr(value, "__module__", None) for name in modules for value in vars(sys.modules[name]).values()
    )
    modules |= {name for name in imported if isinstance(name, str) and name.startswith(_PARTS)}
    modules -= {"fewsight.methods.registry"}
    return hashlib.sha256("".join(sorted(map(_bare_source, modules))).encode()).hexdigest()[:16]


def _bare_source(module: str) -> str:
    # A notebook has no file to read.
    with suppress(OSError, TypeError):
        tree = ast.parse(inspect.getsource(sys.modules[module]))
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [
                    line
                    for line in body
                    if not isinstance(getattr(line, "value", None), ast.Constant)
                    or not isinstance(line, ast.Expr)
                ]
        return "".join(ast.unparse(tree).split())
    return module
