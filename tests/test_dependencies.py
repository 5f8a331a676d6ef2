import ast
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from fewsight.core import extras
from fewsight.core.errors import FewsightError

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FOR_DEVELOPERS = ("test", "dev", "peers")
EXTRAS = {
    name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in FOR_DEVELOPERS
}
SOURCES = sorted((ROOT / "src").rglob("*.py"))
# onnx and onnxscript are for PyTorch's exporter, tensorboard for its SummaryWriter, and gdown for downloads.
USED_THROUGH_OTHERS = {"gdown", "onnx", "onnxruntime", "onnxscript", "tensorboard"}


def names(requirements):
    """xgboost-cpu is another build of xgboost, and pydantic-core is the part of pydantic that it pins."""
    found = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {re.sub("-(cpu|core)$", "", name.lower().replace("_", "-")) for name in found}


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    modules = set()
    for node in (node for file in SOURCES for node in ast.walk(ast.parse(file.read_text("utf-8")))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    homes = packages_distributions()
    outside = modules - sys.stdlib_module_names - {"fewsight"}
    imported = names(homes.get(module, [module])[0] for module in outside)
    declared = names(PROJECT["dependencies"]).union(*map(names, EXTRAS.values()))
    # Only a call that asks for a DataFrame imports pandas.
    assert (imported - {"pandas"}) | USED_THROUGH_OTHERS == declared


def test_no_test_file_needs_a_peer_in_order_to_be_collected():
    """``make test`` installs no peer, so a test that uses one imports it itself and is marked ``sweep``."""
    peers = {name.replace("-", "_") for name in names(PROJECT["optional-dependencies"]["peers"])}
    importing = re.compile(rf"^(from|import) ({'|'.join(peers)})\b", re.MULTILINE)
    assert [
        file for file in (ROOT / "tests").rglob("*.py") if importing.search(file.read_text("utf-8"))
    ] == []


def test_every_dependency_has_a_lower_bound_to_test():
    needs = [*PROJECT["dependencies"], *(need for each in EXTRAS.values() for need in each)]
    assert [need for need in needs if not re.match(r"[\w-]+>=[\d.]+(;|$)", need)] == []


@pytest.mark.parametrize("extra", sorted({*EXTRAS, *extras.EXTRAS}))
def test_a_missing_extra_names_a_command_that_installs_it(extra, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    with pytest.raises(FewsightError) as caught:
        extras.require_extra(extra, "This")
    assert shlex.split(str(caught.value).partition(": ")[2]) == ["pip", "install", *EXTRAS[extra]]
