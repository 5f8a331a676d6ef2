import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run in one process per core, and lightly would otherwise ask its server for a newer version.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Make a sweep of every case but the first of a test that is marked ``first_case``."""
    met = set()
    for item in items:
        if item.get_closest_marker("first_case") and not item.get_closest_marker("sweep"):
            if item.function in met:
                item.add_marker(pytest.mark.sweep)
            met.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, for tests marked ``real_data``."""
    if "FEWSIGHT_DATA" not in os.environ:
        pytest.fail("Point FEWSIGHT_DATA at the real data sets.")
    return Path(os.environ["FEWSIGHT_DATA"])


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    """Three classes of twelve 24-pixel images. Shared, so not to be changed."""
    from tests.pictures import write_class_folders

    return write_class_folders(tmp_path_factory.mktemp("images") / "stripes")


@pytest.fixture(scope="module")
def blank_figures():
    """Build a module's figures but render none, which is half the time of a tiny run.

    It is for modules that are not about reports, and whose commands other tests draw in full.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: file.write(b"figure"))
        yield


@pytest.fixture(scope="module")
def network_wins():
    """Keep the baselines from winning ``run``, as they may well do against two steps of a tiny network.

    It is for tests that need a network in the folder, and are not about the choice.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewsight.workflows.run.search.baseline_ahead", lambda *_: None)
        patch.setattr("fewsight.workflows.run.nested.baseline_ahead", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def browser():
    """Chromium, for tests marked ``browser``."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.fail("These tests need chromium on PATH.")
    # Chromium's own calls home have nothing to do with the page.
    offline = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield started
        started.close()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a fewsight command in this process."""
    from fewsight.cli.app import main

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call
