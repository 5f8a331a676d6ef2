import inspect
import os
import pickle
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fewsight
from fewsight import FewsightError, extend
from fewsight.core import plugins
from fewsight.methods.registry import METHODS
from fewsight.targets.classes import Classes
from fewsight.training.recipe import UserSettings, plugin_versions
from fewsight.training.setup import set_up_training
from fewsight.workflows.study.result import read_study_rows
from tests.pictures import write_class_folders
from tests.studies import write_study
from tests.tiny import CLASSES, CONV, VIT, flags, make_images

pytestmark = pytest.mark.usefixtures("blank_figures")

ROOT = Path(__file__).parent.parent
TINY = CONV | {"optim.batch_size": 6, "optim.precision": "fp32"}
HEAD = {"vicreg.hidden": [16], "vicreg.outputs": 8}
MIXER = {"backbone.kind": "mixer", "backbone.size": 16, "backbone.mixer.width": 8, "backbone.mixer.depth": 1}


def forget_plugins():
    """As a new process would start."""
    files = {file for file in plugins.plugin_files().values() if file}
    for name, module in list(sys.modules.items()):
        if Path(getattr(module, "__dict__", {}).get("__file__") or "") in files:
            del sys.modules[name]
    plugins._state = type(plugins._state)()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    write_class_folders(tmp_path / "images", per_class=8, side=16)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    forget_plugins()


def edit(file, old, new):
    text = Path(file).read_text("utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new), "utf-8")


def training_of(method, settings):
    request = UserSettings.read(method, budget="4steps", overrides={"optim.batch_size": 6} | settings)
    return set_up_training(request, make_images(), Classes(CLASSES), seed=0, device=torch.device("cpu"))


def trainer_of(method, settings):
    training = training_of(method, {"optim.precision": "fp32"} | settings)
    return training.trainer(training.recipe), training.recipe.timeline(12)


@pytest.mark.sweep
def test_the_guide_works_as_printed(cli, home):
    guide = (ROOT / "docs/guides/new-method.md").read_text("utf-8")
    assert re.search(r"```toml\n(.*?)```", guide, re.S)[1] in Path("vicreg-ablation.toml").read_text("utf-8")
    assert len(Path("vicreg.py").read_text("utf-8").splitlines()) < 100
    (home / "images").rename("photos")
    edit("vicreg-ablation.toml", "300steps", "2steps")
    edit("vicreg-ablation.toml", "[0, 1, 2]", "[0]")
    commands = "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).replace("300steps", "2steps").splitlines()
    for command in commands:
        forget_plugins()
        assert (outcome := cli(*shlex.split(command)[1:])).code == 0, outcome.err
    rows = read_study_rows(home / "ablation/results.csv")[1]
    assert {row["loss"] for row in rows if row["gain"] is not None} >= {"no variance", "no covariance"}
    assert "covariance = 4" in Path("second/recipe.toml").read_text() and Path("features.npz").exists()


@pytest.mark.sweep
def test_the_example_loss_is_that_of_a_peer():
    from lightly.loss import VICRegLoss

    extend.load("vicreg.py")
    z, example = 0.7 * torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0)), sys.modules["vicreg"]
    torch.testing.assert_close(example.vicreg_loss(z, example.VicregConfig()), VICRegLoss()(*z))


def test_a_run_belongs_to_its_code_but_a_slip_ties_nothing(cli):
    command = ["pretrain", "images", "--method", "vicreg", "--budget", "2steps", "--out", "run", "--json"]
    command += flags(TINY | HEAD | {"plugins": "vicreg.py"})
    edit("vicreg.py", "z[1])", "z[2])")
    with pytest.raises(IndexError):
        cli(*command)
    edit("vicreg.py", "z[2])", "z[1])")
    exact = cli(*command).json["exact_command"]
    assert "vicreg.py" not in Path("run/recipe.toml").read_text()
    edit("vicreg.py", "# The statistics", "# These statistics")
    assert "already finished" in cli(*command).err
    forget_plugins()
    assert cli(*shlex.split(exact)[1:]).code == 0
    assert len({Path(run, "encoder.safetensors").read_bytes() for run in ("run", "run-again")}) == 1
    edit("vicreg.py", "1e-4", "1e-3")
    assert "the code of the method vicreg" in cli(*command).err


@pytest.mark.sweep
def test_workers_load_plugins_and_only_cells_of_edited_code_go_stale(home):
    Path("eps.py").write_text("EPS = 1e-4\n")
    edit("vicreg.py", "1e-4", "EPS")
    edit("vicreg.py", "import torch\n", "import torch\nfrom eps import EPS\n")
    text = """
        plugins = ["vicreg.py", "cutout.py", "mixer.py"]
        seeds = [0]
        vicreg = { hidden = [16], outputs = 8 }
        settings.backbone.mixer = { width = 8, depth = 1 }
        [axes]
        arm = [
            { name = "method", method = "vicreg", vicreg.variance = 3 },
            { name = "view", method = "simclr", views.cutout.side = 0.5 },
            { name = "backbone", method = "simclr", backbone.kind = "mixer" },
        ]
    """
    study = write_study(home, text)

    def stale():
        cells = fewsight.study(study, "out", dry_run=True, executor="slurm").cells
        return [cell.axes["arm"] for cell in cells if cell.status != "done"]

    assert {cell.status for cell in fewsight.study(study, "out", workers=2).cells} == {"done"}
    edit("eps.py", "1e-4", "1e-3")
    assert stale() == ["method"] and sys.modules["vicreg"].EPS == 1e-3
    edit("cutout.py", "0.5)", "0.4)")
    edit("mixer.py", "x + places(x)", "places(x)")
    assert stale() == ["method", "view", "backbone"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_queued_job_loads_the_code_and_refuses_it_if_edited(home, monkeypatch, is_edited):
    def queue(keys, work, config, folder, ended):
        stored = pickle.dumps(work)
        forget_plugins()
        if is_edited:
            edit("vicreg.py", "1e-4", "1e-3")
        for key in keys:
            pickle.loads(stored)(key)
            ended(key, "")

    monkeypatch.setattr("fewsight.workflows.study.api.check_slurm", lambda: None)
    monkeypatch.setattr("fewsight.workflows.study.execute.dispatching.run_on_slurm", queue)
    study = write_study(home, 'plugins = "vicreg.py"\nmethod = "vicreg"\nseeds = [0]\n')
    if is_edited:
        with pytest.raises(FewsightError, match="changed since this cell was planned"):
            fewsight.study(study, "out", executor="slurm", settings=HEAD)
    else:
        assert fewsight.study(study, "out", executor="slurm", settings=HEAD).cells[0].status == "done"


@pytest.mark.sweep
def test_two_processes_train_a_plugin_as_one_does(home, monkeypatch):
    from tests.training.test_distributed import finish, start_two

    settings = TINY | HEAD | {"views.cutout.probability": 0.5, "optim.name": "sgd"}
    monkeypatch.setenv("FEWSIGHT_PLUGINS", os.pathsep.join(str(home / n) for n in ("vicreg.py", "cutout.py")))
    command = ["pretrain", home / "images", "--method", "vicreg", "--budget", "2steps", *flags(settings)]
    finish(start_two("-m", "fewsight", *command, "--out", home / "two"))
    fewsight.pretrain("images", "one", method="vicreg", budget="2steps", settings=settings)
    one, two = (fewsight.embed("images", run).features for run in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=1e-4)


def test_a_folder_never_runs_code_and_says_which_backbone_it_lacks(cli, monkeypatch):
    settings = MIXER | {"plugins": "mixer.py", "optim.batch_size": 6}
    fewsight.pretrain("images", "run", method="simclr", budget="2steps", settings=settings)
    before = fewsight.embed("images", "run").features
    assert before.shape == (24, 8) and "--format onnx" in cli("export", "run", "--out", "timm").err
    forget_plugins()
    shutil.copy("mixer.py", "run")
    outcome = cli("embed", "images", "--encoder", "run", "--out", "f.npz")
    assert outcome.code == 2 and "'mixer', which is not registered" in outcome.err
    assert cli("report", "run").code == 0 and not plugins.plugin_files()

    monkeypatch.setenv("FEWSIGHT_PLUGINS", "mixer.py")
    assert np.array_equal(fewsight.embed("images", "run").features, before)
    edit("mixer.py", "x + places(x)", "places(x)")
    extend.load("mixer.py")
    after = fewsight.embed("images", "run")
    assert not np.allclose(after.features, before) and "has changed since" in after.notices[0]


def test_an_installed_package_is_found_and_a_broken_one_stops_nothing(home, capsys):
    site = home / "site"
    for folder in ("own_lab", "own_lab-1.dist-info"):
        (site / folder).mkdir(parents=True)
    (site / "own_lab/__init__.py").touch()
    shutil.move("vicreg.py", site / "own_lab/methods.py")
    (site / "own_lab-1.dist-info/METADATA").write_text("Name: own-lab\nVersion: 1\n")
    points = "[fewsight.plugins]\nbroken = own_lab.gone\nmethods = own_lab.methods\n"
    (site / "own_lab-1.dist-info/entry_points.txt").write_text(points)
    sys.path.append(str(site))
    forget_plugins()
    assert UserSettings.read("vicreg+sgc", overrides=["vicreg.variance=2"]).method_config().variance == 2
    assert "own_lab.gone cannot be loaded" in capsys.readouterr().err
    del sys.modules["own_lab"]


def test_a_recipe_names_plugins_beside_itself_and_shadows_no_library(home):
    (home / "lab").mkdir()
    shutil.move("vicreg.py", "lab/random.py")
    Path("lab/recipe.toml").write_text('plugins = ["random.py"]\nmethod = "vicreg"\n')
    assert UserSettings.read(recipe="lab/recipe.toml").method == "vicreg"
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_view_changes_nothing_else_and_is_the_same_in_any_part_of_a_batch():
    extend.load("cutout.py")
    cases = ({}, {"views.cutout.probability": 0}, {"views.cutout.probability": 0.5})
    trainers = [trainer_of("simclr", TINY | case)[0] for case in cases]
    plain, never, half = (each.feed.batch(each.method, 1).views[0] for each in trainers)
    assert torch.equal(plain, never) and 0 < (plain != half).flatten(1).any(dim=1).sum() < 6
    assert 0 < (plain != half).float().mean() < 0.15
    torch.testing.assert_close(trainers[2].feed.batch(trainers[2].method, 1, slice(2, 5)).views[0], half[2:5])


def test_plugins_that_are_not_used_change_no_recipe():
    before = training_of("simclr", TINY).recipe.model_dump_json()
    extend.load("vicreg.py", "cutout.py", "mixer.py")
    assert training_of("simclr", TINY | {"backbone.mixer.depth": 2}).recipe.model_dump_json() == before


def documented_method():
    (code,) = re.findall(
        r"```python\n(import torch.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S
    )
    return code


def test_a_method_from_a_notebook_trains_and_its_edits_are_noticed(home, monkeypatch):
    notebook = type(sys)("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    versions = []
    for code in (documented_method(), documented_method(), documented_method().replace("4)", "5)")):
        exec(code, vars(notebook))
        versions.append(plugin_versions({"method": "rotation"}))
    assert versions[0] == versions[1] != versions[2]
    exec(documented_method(), vars(notebook))
    study = write_study(home, 'method = "rotation"\nseeds = [0]\n')
    with pytest.raises(FewsightError, match="Move it to a file"):
        fewsight.study(study, "out", workers=2)
    assert fewsight.study(study, "out").cells[0].status == "done"


@pytest.mark.parametrize("backbone", [VIT, MIXER], ids=["vit", "plugin"])
def test_a_plugin_is_costed_and_its_batch_is_never_split_unasked(backbone):
    extend.load("vicreg.py", "mixer.py")
    edit("vicreg.py", "batch_norm=True", "batch_norm=False")
    extend.load("vicreg.py")
    with pytest.raises(FewsightError, match="would change the gradient"):
        _ = training_of("vicreg", backbone | HEAD | {"optim.accumulate": 2}).recipe
    trainer, timeline = trainer_of("vicreg", backbone | HEAD)
    batch = trainer.feed.batch(trainer.method, 0)
    with FlopCounterMode(display=False) as counter:
        trainer.method(batch, timeline.at(0))
    assert 2 * trainer.method.macs() * 6 == pytest.approx(3 * counter.get_total_flops(), rel=0.35)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (None, {"plugins": []}, "plugins=FILE.py"),
        (None, {"plugins": "gone.py"}, "not a .py file that exists"),
        (None, {"plugins": "gone"}, "Install it"),
        (None, {"plugins": 3}, "cannot be 3"),
        (None, {"vicreg.varience": 1}, "vicreg.variance"),
        (None, {"vicreg.variance": -1}, "vicreg.variance cannot be -1"),
        (None, {"views.cutout.side": 2}, "cutout.side cannot be 2"),
        (None, {"backbone.kind": "mixr"}, "Did you mean 'mixer'"),
        (("vicreg.py", "import torch\n", "import toorch\n"), {}, "vicreg.py, line 8"),
        (("vicreg.py", "class Vicreg(", "class Vicreg(("), {}, "SyntaxError"),
        (("vicreg.py", '"vicreg"\n', '"dino"\n'), {}, "taken by fewsight"),
        (("vicreg.py", '"vicreg"\n', '"optim"\n'), {}, "taken by fewsight"),
        (("vicreg.py", '"vicreg"\n', '"VICReg"\n'), {}, "lower-case"),
        (("vicreg.py", "PositiveInt = 8192", "PositiveInt"), {}, "needs a default"),
        (
            ("vicreg.py", "class VicregCriterion", "@register\nclass VicregCriterion"),
            {},
            "cannot be registered",
        ),
        (("vicreg.py", "@register\n", ""), {}, "put @register on its class"),
        (("vicreg.py", "def make_criterion", "def criterion"), {}, "has no make_criterion()"),
        (("vicreg.py", "z[1])", 'z[1], reduction="none")'), {}, "one scalar tensor"),
        (("mixer.py", "return x\n", "return x.mean(dim=(2, 3))\n"), MIXER, "square map"),
    ],
)
def test_slips_get_their_cause(cli, change, settings, message):
    if change:
        edit(*change)
    settings = {"plugins": ["vicreg.py", "cutout.py", "mixer.py"]} | settings
    outcome = cli(
        "pretrain", "images", "--method", "vicreg", "--budget", "1steps", "--out", "run", *flags(settings)
    )
    assert outcome.code == 2 and message in outcome.err and not Path("run").exists()


def test_two_files_cannot_share_a_name():
    shutil.copy("vicreg.py", "copied.py")
    extend.load("vicreg.py")
    with pytest.raises(FewsightError, match=r"taken by .*vicreg\.py"):
        extend.load("copied.py")
    assert inspect.getfile(METHODS["vicreg"]).endswith("vicreg.py")
