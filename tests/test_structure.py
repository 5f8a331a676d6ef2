"""Rules about the shape of the source that no linter checks."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

import fewsight

SOURCE = Path(fewsight.__file__).parent


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under ``TYPE_CHECKING`` count too."""
    graph = grimp.build_graph("fewsight", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for file in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(file.relative_to(SOURCE).as_posix())
    assert {name: places for name, places in files.items() if len(places) > 1} == {}
