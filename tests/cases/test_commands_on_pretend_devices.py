"""Every command works on a machine whose ``--device auto`` is CUDA or Apple MPS. No real GPU is used."""

import numpy as np
import pytest
import tifffile

import fewsight
from fewsight.cli.app import app
from tests.pictures import write_class_folders
from tests.pretend_device import KINDS, pretend_device
from tests.studies import write_study
from tests.tiny import HEADS, flags, settings_for

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

TAUGHT = ("distil", "semi-supervised", "self-training")


def training(method):
    settings = settings_for(method) | {"method": method, "probe.attentive_epochs": 1}
    settings = {key: value for key, value in settings.items() if not key.endswith(".teacher_width")}
    # The device chooses the precision.
    del settings["optim.precision"]
    return " ".join(["--budget 2steps", *(word.replace(" ", "") for word in flags(settings))])


_PROTOCOLS = "--protocol knn --protocol linear --protocol linear-sgd --protocol attentive"
_SHORT_PROBES = "--set probe.attentive_epochs=1 --set probe.sgd_epochs=1"
ON_THE_DEVICE = {
    **{
        f"pretrain {method}": f"pretrain {{images}} --out {{out}} {training(method)}"
        for method in (*HEADS, "dino+sgc")
        if method not in TAUGHT
    },
    **{
        f"pretrain {method}": f"pretrain {{images}} --teacher {{dinov2}} --out {{out}} {training(method)}"
        for method in TAUGHT
    },
    "pretrain distil online": f"pretrain {{images}} --teacher {{siglip}} --out {{out}} {training('distil')} "
    "--set distil.targets=online",
    "pretrain continued": "pretrain {images} --init {dinov2} --method simclr --budget 2steps --out {out}",
    "run from scratch": f"run {{images}} --out {{out}} {training('simclr')}",
    "run pretrained": "run {images} --encoder {dinov2} --budget 2steps --out {out}",
    "demo": "demo --budget 2steps --out {out}",
    "embed own": "embed {images} --encoder {run} --out {out}.npz",
    **{
        f"embed {family}": f"embed {{images}} --encoder {{{family}}} --out {{out}}.npz"
        for family in ("dinov2", "mae", "siglip", "timm")
    },
    "evaluate own": f"evaluate {{images}} --encoder {{run}} {_PROTOCOLS} {_SHORT_PROBES}",
    "evaluate pretrained": f"evaluate {{images}} --encoder {{dinov2}} {_PROTOCOLS} {_SHORT_PROBES}",
    "compare": "compare {images} --encoder random --probe logistic --permutations 9 --out {out}",
    "sensitivity": "sensitivity {images} --encoder random --edit spots --out {out}",
    "predict": "predict {run} {images} --out {out}.csv",
    "curate": "curate {images} --size 6 --encoder random --out {out}.csv",
    "curate to label": "curate {images}/ash --size 3 --to-label --encoder random --out {out}.csv",
    "diversity": "diversity {images} --encoder random",
    "similar": "similar {images} {images} --encoder random --out {out}.csv",
    "run update": "run {images} --update {run} --out {out}",
    "cost": f"cost {{images}} {training('simclr')}",
    "study": "study {study} --out {out}",
}
ON_THE_HOST = {
    "cache": "cache",
    "export": "export {run} --format timm --out {out}",
    "inspect": "inspect {images}",
    "report": "report {run}",
    "scaling": "scaling {runs} --law compute --set starts=2 --set bootstrap=20 --out {out}",
    "tile": "tile {scene} --size 16 --out {out}",
}
LINES = ON_THE_DEVICE | ON_THE_HOST
BY_DEFAULT = {("cuda", "embed timm"), ("mps", "pretrain mae")}


class Inputs(dict):
    """The files that the lines name, each made when it is first asked for."""

    def __missing__(self, name):
        home = self["home"]
        if name == "images":
            path = write_class_folders(home / name, per_class=6, side=16)
        elif name == "run":
            settings = settings_for("simclr") | {"method": "simclr"}
            path = fewsight.run(self["images"], home / name, budget="2steps", settings=settings).out
        elif name == "study":
            path = write_study(self["images"].parent, "seeds = [0]")
        elif name == "scene":
            path = home / "scene.tif"
            tifffile.imwrite(path, np.random.default_rng(0).integers(1, 4000, (48, 32), np.uint16))
        elif name == "runs":
            path = home / "runs.csv"
            rows = [f"1000,{1000 * 2**power},10,{0.9 - 0.5 / 1.4**power}" for power in range(8)]
            path.write_text("\n".join(["unique,exposures,vendi,score", *rows]), encoding="utf-8")
        else:
            from tests.released_models import save_released

            path = save_released(home / name, name)
        self[name] = path
        return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(home=tmp_path_factory.mktemp("inputs"))


def test_every_command_has_a_line():
    commands = {command.callback.__name__ for command in app.registered_commands}
    # `label` embeds as `curate --to-label` does, in a thread that the pretence does not reach.
    assert {line.split()[0] for line in LINES.values()} == commands - {"label"}


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        pytest.param(kind, case, marks=() if (kind, case) in BY_DEFAULT else pytest.mark.sweep)
        for kind in KINDS
        for case in LINES
    ],
)
def test_the_command_works(kind, case, inputs, cli, tmp_path, monkeypatch):
    inputs["out"] = tmp_path / "out"
    words = [word.format_map(inputs) for word in LINES[case].split()]
    # With a cache of its own, no features come from an earlier test.
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fewsight.workflows.cost._SECONDS_TO_TIME", 0.01)
    with pretend_device(kind) as device:
        try:
            outcome = cli(*words, "--json")
        except (RuntimeError, TypeError) as error:
            raise AssertionError(f"The command crashed: {error}") from error
    assert outcome.code == 0, outcome.err
    # Some commands would go on without an encoder or a cell that failed.
    assert not [word for word in ("failed", "same device", "numpy", "float64") if word in outcome.err]
    assert bool(device.operators) == (case in ON_THE_DEVICE)
