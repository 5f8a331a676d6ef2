"""No command replaces a file, unless that command wrote it and nobody has changed it since."""

import csv
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import fewsight
from fewsight.cli.app import app
from tests.pictures import striped, write_class_folders
from tests.small_runs import RUN, SETTINGS, STUDY, as_flags, write_scaling_runs

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

MINE = b"path,label\nwhat the user typed,by hand\n"
TRAINING = f"--budget 2steps --device cpu {as_flags(SETTINGS)}"
QUICK = "--encoder pixels --probe logistic --permutations 19"
# Every way in which a command writes. Each is run in an empty folder, beside the shared inputs.
WRITING = {
    "compare": f"compare ../images {QUICK} --out out",
    "curate": "curate ../images --size 5 --encoder pixels --out out.csv",
    "curate, features": "curate ../images --size 5 --size 7 --encoder pixels --out out.npz",
    "curate, to label": "curate ../pool --size 5 --encoder pixels --to-label --out out.csv",
    "curate, from an archive": "curate ../images.zip --size 2 --method random --out out.csv",
    "demo": f"demo --out out {TRAINING}",
    "embed": "embed ../images --encoder pixels --out out.npz",
    "export": "export ../best --out out",
    "inspect, folder": "inspect ../images --out out",
    "inspect, page": "inspect ../images --out out.html",
    "inspect, picture": "inspect ../images --out out.png",
    "predict": "predict ../best ../images --out out.csv",
    "predict, workbook": "predict ../best ../images --out out.xlsx",
    "predict, map": "predict ../best ../tiles --map out.tif",
    "pretrain": f"pretrain ../images --method simclr --out out {TRAINING}",
    "run": f"run ../images --from-scratch --out out {TRAINING}",
    "scaling": "scaling ../runs.csv --law effective-original --set starts=2 --set bootstrap=20 --out out",
    "sensitivity": "sensitivity ../images --encoder pixels --edit spots --label ash --out out",
    "similar": "similar ../pool ../images --encoder pixels --out out.csv",
    "study": "study ../study.toml --out out --device cpu",
    "tile": "tile ../scene.png --size 16 --out out",
}
WRITE_NOTHING_NEW = {"cache", "cost", "diversity", "evaluate", "report"}
# It keeps its own table, and merges what the user has edited there.
MERGING = {"label"}
SLOW = {"demo", "pretrain", "run", "scaling", "sensitivity", "study", "compare"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    images = write_class_folders(root / "images", per_class=8, side=16)
    shutil.copytree(images / "ash", root / "pool")
    shutil.make_archive(root / "images", "zip", images)
    Image.fromarray(striped(np.random.default_rng(0), 0, 32)).save(root / "scene.png")
    write_scaling_runs(root / "runs.csv")
    (root / "study.toml").write_text(STUDY)
    fewsight.tile(root / "scene.png", 16, root / "tiles")
    fewsight.run(images, root / "best", **RUN)
    return root


@pytest.fixture
def here(inputs, tmp_path, monkeypatch):
    """An empty working folder beside the inputs."""
    folder = inputs / tmp_path.name
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def best(inputs, here):
    return Path(shutil.copytree(inputs / "best", "best"))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def outputs_in(folder):
    """Every output, but only one of each type from the subfolders, where the same code writes many."""
    chosen = {}
    for file in sorted(contents(folder)):
        parts = file.relative_to(folder).parts
        if not file.name.startswith("."):
            chosen.setdefault(parts if len(parts) < 3 else (parts[1], file.suffix), file)
    return list(chosen.values())


def test_every_command_that_writes_is_tried():
    tried = {command.split()[0] for command in WRITING.values()}
    assert tried | WRITE_NOTHING_NEW | MERGING == set(typer.main.get_command(app).commands)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] if name in SLOW else []) for name in WRITING]
)
@pytest.mark.first_case
def test_no_output_of_any_command_replaces_a_file_of_the_users(here, cli, name):
    arguments = WRITING[name].split()
    assert cli(*arguments).code == 0
    assert cli(*arguments).code == 0, "a command may replace its own output"
    written = contents(here)
    outputs = outputs_in(here)
    assert outputs

    for output in outputs:
        # First the user edits the output.
        output.write_bytes(MINE + written[output])
        assert cli(*arguments).code in (0, 2)
        if (here / "out" / "report.html").exists():
            assert cli("report", "out").code in (0, 2)
        kept = contents(here).values()
        assert MINE + written[output] in kept, output
        assert not output.exists() or output.read_bytes() == MINE + written[output], output
        for file, content in written.items():
            file.write_bytes(content)

    for output in outputs:
        # Then they have a file of their own under its name, and the command has never run.
        for entry in here.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(MINE)
        outcome = cli(*arguments)
        assert output.read_bytes() == MINE, output
        assert outcome.code == 2 and "Error: " in outcome.err


@pytest.mark.parametrize(
    "target", ["images/labels.csv", "images/ash/000.png", "best/encoder.safetensors", "best/predictions.csv"]
)
def test_predict_replaces_no_input_and_nothing_of_its_model(inputs, best, cli, target):
    shutil.copytree(inputs / "images", "images")
    Path("images/labels.csv").write_text("path,label\nash/000.png,cedar\nbeech/000.png,beech\n")
    before = contents(".")
    outcome = cli("predict", best, "images", "--out", target)
    assert contents(".") == before
    assert outcome.code == 2 and Path(target).name in outcome.err


def test_one_command_does_not_replace_the_output_of_another(here, cli):
    assert cli(*WRITING["curate"].split()).code == 0
    subset = Path("out.csv").read_bytes()
    outcome = cli(*WRITING["predict"].split())
    assert Path("out.csv").read_bytes() == subset
    assert "fewsight curate" in outcome.err


def test_other_options_replace_the_same_commands_unchanged_output(here):
    for size in (5, 3):
        fewsight.curate("../images", size, "out.csv", method="random")
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize(
    ("edit", "encoding"),
    [
        (lambda text: text.replace("label", "species", 1), "utf-8"),
        (lambda text: text.replace(",group,note", "", 1), "utf-8"),
        (lambda text: f"Round one\n{text}", "utf-8"),
        (lambda text: text, "utf-16"),
    ],
    ids=["renamed", "deleted", "title", "utf-16"],
)
def test_a_filled_table_is_kept_however_it_was_saved(here, cli, edit, encoding):
    arguments = WRITING["curate, to label"].split()
    cli(*arguments)
    table = Path("out.csv")
    table.write_text(edit(table.read_text().replace(".png,,", ".png,oak,")), encoding)
    filled = table.read_bytes()
    outcome = cli(*arguments)
    assert table.read_bytes() == filled
    assert outcome.code == 2 and "has changed since" in outcome.err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_predictions_flow_into_a_named_pipe(here):
    os.mkfifo("pipe.csv")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe.csv").read_text()), daemon=True)
    reader.start()
    fewsight.predict("../best", "../images", out="pipe.csv")
    assert Path("pipe.csv").is_fifo()
    reader.join(30)
    assert len(list(csv.DictReader(received[0].splitlines()))) == 24


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
class TestLinks:
    def test_a_link_that_the_user_names_is_followed_and_kept(self, here):
        Path("latest.csv").symlink_to("monday.csv")
        for _ in range(2):
            fewsight.predict("../best", "../images", out="latest.csv")
        assert Path("latest.csv").is_symlink() and Path("monday.csv").read_text().startswith("path,")

    def test_nothing_is_written_through_a_link_in_a_study(self, here, cli):
        fewsight.study("../study.toml", "study", device="cpu")
        name = next(Path("study/tables").glob("*.md")).name
        shutil.rmtree("study/tables")
        Path("mine").mkdir()
        Path("mine", name).write_bytes(MINE)
        Path("study/tables").symlink_to("../mine")
        outcome = cli("report", "study")
        assert contents("mine") == {Path("mine", name): MINE}
        assert outcome.code == 2 and "tables is a link" in outcome.err

    def test_nothing_is_read_through_a_link_in_a_run(self, best, cli):
        Path("private.txt").write_text("my diary")
        (best / "recipe.toml").unlink()
        (best / "recipe.toml").symlink_to("../private.txt")
        outcome = cli("report", best)
        assert "my diary" not in (best / "report.html").read_text("utf-8")
        assert outcome.code == 2 and "recipe.toml is a link" in outcome.err

    def test_an_output_folder_may_itself_be_a_link(self, best):
        Path("latest").symlink_to(best)
        assert fewsight.report("latest").report.is_file()
        assert len(fewsight.predict("latest", "../images").predictions) == 24


def zero_the_last_quarter(file, _):
    content = file.read_bytes()
    file.write_bytes(content[: -len(content) // 4] + bytes(-(-len(content) // 4)))


def take_from_another_run(file, other):
    shutil.copyfile(other / file.name, file)


@pytest.fixture(scope="module")
def other_run(inputs):
    return Path(fewsight.run(inputs / "images", inputs / "other", seed=1, **RUN).out)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("classifier.json", take_from_another_run),
        ("classifier.safetensors", take_from_another_run),
        ("encoder.safetensors", take_from_another_run),
        ("encoder.safetensors", zero_the_last_quarter),
        ("result.json", take_from_another_run),
    ],
)
@pytest.mark.parametrize("command", ["predict best ../images", "export best --out model"])
def test_a_model_whose_files_do_not_belong_together_is_refused(best, other_run, cli, name, spoil, command):
    spoil(best / name, other_run)
    outcome = cli(*command.split())
    assert outcome.code == 2 and name in outcome.err


@pytest.mark.parametrize("name", ["encoder.safetensors", "classifier.safetensors"])
def test_repeating_a_run_makes_a_lost_model_file_again(best, cli, name):
    before = fewsight.predict(best, "../images").predictions
    (best / name).unlink()
    outcome = cli("predict", best, "../images")
    assert outcome.code == 2 and "repeat" in outcome.err.lower()
    fewsight.run("../images", best, **RUN)
    assert (best / name).exists()
    assert fewsight.predict(best, "../images").predictions == before


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_replaced_output_keeps_its_permissions_and_a_protected_one_stays(here, cli):
    table = fewsight.curate("../images", 5, "out.csv", method="random").subsets[0].out
    table.chmod(0o600)
    fewsight.curate("../images", 4, table, method="random")
    assert table.stat().st_mode & 0o777 == 0o600
    table.chmod(0o400)
    outcome = cli("curate", "../images", "--size", 3, "--method", "random", "--out", table)
    assert outcome.code == 2 and len(table.read_text().splitlines()) == 1 + 4


def test_a_model_that_has_lost_its_hashes_says_that_it_is_not_checked(best):
    (best / "fewsight.hashes").unlink(missing_ok=True)
    assert any("cannot be checked" in notice for notice in fewsight.predict(best, "../images").notices)
