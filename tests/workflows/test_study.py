import csv
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import stats

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.data.transforms.views import View
from fewsight.methods.dino import Dino
from fewsight.nn.build import backbone_type
from fewsight.reporting.table_files import latex_table, markdown_table
from fewsight.reporting.tables import TextTable
from fewsight.training.step import Trainer
from fewsight.workflows.scaling.laws import LAWS
from fewsight.workflows.scaling.runs import open_table, read_runs
from fewsight.workflows.study.result import read_study_rows
from tests.pictures import write_class_folders, write_vtab_task
from tests.studies import write_study


def rows_of(out, **wanted):
    rows = read_study_rows(out / "results.csv")[1]
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    write_class_folders(home / "images", per_class=15)
    for name, category in (("one", "natural"), ("two", "natural"), ("three", "structured")):
        write_vtab_task(home / "suite" / name, category)
    text = """
        seeds = [[5, 0], [6, 1]]
        checkpoints = ["50%"]
        baselines = ["untrained", "supervised"]
        exclude = [{ arm = "sim", subset = 24 }]
        evaluate = [
            { protocol = ["knn", "linear"] }, { suite = "suite", protocol = "knn", probe.k_choices = [1, 5] },
        ]
        [axes]
        arm = [{ name = "<i>dino", method = "dino" }, { name = "sim", method = "simclr" }]
        subset = [12, 24]
    """
    steps, step = [], Trainer.step

    def recorded(self, clock):
        if not clock.step:
            weight = next(self.method.student.parameters()).flatten()[0].item()
            steps.append(
                (
                    self.feed.seed,
                    self.seed,
                    len(self.feed.store),
                    self.feed.store.take(self.feed.rows(0)).tobytes(),
                    weight,
                )
            )
        return step(self, clock)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", recorded)
        return home, fewsight.study(write_study(home, text), home / "out"), steps


@pytest.mark.sweep
def test_arms_share_their_subset_start_and_order_within_a_seed(grid):
    _, result, steps = grid
    assert [cell.status for cell in result.cells] == ["done"] * 10 and len(steps) == 8
    small = [step for step in steps if step[2] == 12]
    assert len(small) == 4 and len(set(small)) == 2
    assert {(data, model) for data, model, *_ in steps} == {(5, 0), (6, 1)} and len(
        {step[4] for step in steps}
    ) == 2


def test_means_spreads_and_paired_differences_follow_from_the_rows(grid):
    home, result, _ = grid
    wanted = {"dataset": "images", "protocol": "linear", "point": "end", "subset": "12"}
    ours, theirs = (rows_of(home / "out", arm=arm, **wanted) for arm in ("sim", "<i>dino"))
    assert [row["gain"] for row in ours] == pytest.approx(
        [a["value"] - b["value"] for a, b in zip(ours, theirs, strict=True)], abs=1e-6
    )
    with (home / "out/summary.csv").open(encoding="utf-8") as file:
        rows = [
            row for row in csv.DictReader(file) if row["dataset"] == "suite mean" and row["point"] == "end"
        ]
    for row in rows:
        seeds = rows_of(
            home / "out", **{key: row[key] for key in ("arm", "subset", "encoder", "dataset", "point")}
        )
        values = [each["value"] for each in seeds]
        below = np.hypot(
            stats.t.ppf(0.975, 1) * stats.sem(values),
            np.mean([each["value"] - each["low"] for each in seeds]),
        )
        assert (float(row["value"]), float(row["low"])) == pytest.approx(
            (np.mean(values), max(0, np.mean(values) - below))
        )
    assert len(rows) == 4 and result.differences[0].reference == "arm=<i>dino"
    assert {row["step"] for row in rows_of(home / "out", encoder="trained")} == {2, 4}
    assert len({row["note"] for row in rows_of(home / "out", dataset="two")}) == 1
    assert (
        len(rows_of(home / "out", headline="True")) == 6 and len(rows_of(home / "out", protocol="head")) == 2
    )


@pytest.mark.sweep
def test_everything_is_redrawn_from_the_table_alone_with_text_as_text(grid, tmp_path):
    shutil.copy(grid[0] / "out/results.csv", tmp_path)
    page = fewsight.report(tmp_path / "results.csv").report.read_text("utf-8")
    assert "&lt;i&gt;dino" in page and "<i>dino" not in page
    assert {file.suffix for folder in ("figures", "tables") for file in (tmp_path / folder).iterdir()} == {
        ".svg",
        ".pdf",
        ".png",
        ".md",
        ".tex",
    }
    assert (tmp_path / "summary.csv").read_bytes() == (grid[0] / "out/summary.csv").read_bytes()
    table = TextTable(["a|b"], [[r"50% \input{x} <b>_"]])
    assert r"a\|b" in markdown_table(table) and r"50\% \textbackslash{}input\{x\}" in latex_table(table)


def test_a_cells_encoder_is_an_output_folder_that_knows_its_images(grid):
    home, result, _ = grid
    folder = home / "out" / result.cells[0].folder / "encoders/end"
    assert fewsight.embed(home / "images", folder).width == 16
    table = ImageTable.load(folder)
    assert (len(table.learned_from), len(table.hashes("test"))) == (12, 9)
    assert not np.isin(table.hashes("test"), table.learned_from).any()


def test_a_supervised_cell_predicts_what_it_was_scored_on(grid):
    home, result, _ = grid
    cell = result.cells[-1]
    folder = home / "out" / cell.folder / "encoders/end"
    images = load_images(home / "images")
    test = images.subset(
        np.flatnonzero(np.isin(images.content_hashes, ImageTable.load(folder).hashes("test")))
    )
    predicted = {each.path: each.label for each in fewsight.predict(folder, home / "images").predictions}
    right = [predicted[path] == label for path, label in zip(test.paths, test.labels, strict=True)]
    (row,) = rows_of(home / "out", protocol="head", model_seed=str(cell.model_seed))
    assert row["value"] == pytest.approx(np.mean(right))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Drawing takes longer than these studies do, so it is left out."""
    monkeypatch.setattr("fewsight.workflows.study.report.page.StoredStudy.figures", lambda _: [])
    write_class_folders(tmp_path / "images")
    return tmp_path


def run(home, text, **options):
    return fewsight.study(write_study(home, f"seeds = [0]\n{text}"), home / "out", **options)


def test_a_grown_grid_runs_only_new_cells_and_a_change_makes_cells_stale(home, monkeypatch):
    assert run(home, "axes.subset = [12]").ran == 1
    assert run(home, "axes.subset = [12, 18]").ran == 1
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "step")
        more = run(
            home,
            'axes.subset = [12, 18]\nevaluate = [{}, { protocol = "linear" }]\nspeed.checkpoint_seconds = 5',
        )
        assert [cell.status for cell in more.cells] == ["done"] * 2

    def reasons(text):
        return {(cell.status, cell.reason) for cell in run(home, text, dry_run=True).cells}

    assert reasons("axes.subset = [12]\noptim.lr = 0.5") == {("stale", "its settings changed")}
    with monkeypatch.context() as patch:
        for part in (Dino, View, backbone_type("conv")):
            patch.setattr(part, "version", part.version + 1)
            assert reasons("axes.subset = [12]") == {("stale", "its method's code changed")}
            patch.undo()
    (home / "images/ash/000.png").unlink()
    assert reasons("axes.subset = [12]") == {("stale", "its data changed")}
    assert run(home, "axes.subset = [12]", keep_stale=True).ran == 0 and rows_of(home / "out", status="stale")
    assert run(home, "axes.subset = [12]").ran == 1 and not rows_of(home / "out", status="stale")


def test_a_rate_is_chosen_on_validation_data_and_a_failed_cell_stops_nothing(home):
    text = 'method = "supervised"\nevaluate.protocol = "head"\noptim.name = "sgd"\noptim.clip = 0\n'
    text += 'tune."optim.lr" = [1e30, 1e-9, 0.2]'
    result = fewsight.study(
        write_study(home, f"seeds = [0, 1]\n{text}"), home / "out", settings={"budget": "30steps"}
    )
    assert [cell.status for cell in result.cells] == ["failed", "done", "done", "done"] and result.ran == 4
    assert "not finite" in result.cells[0].reason and any("failed" in notice for notice in result.notices)
    assert {row["tuned"] for row in rows_of(home / "out", part="task")} == {"optim.lr=0.2"}
    assert {row["unique"] for row in rows_of(home / "out", part="task")} == {24}


def test_two_test_sets_stay_apart_and_the_baseline_is_scored_on_the_first(home):
    for name, per_class in (("easy", 3), ("hard", 4)):
        write_class_folders(home / name, per_class=per_class, seed=per_class)
    run(home, 'baselines = ["supervised"]\nevaluate = [{ test = "easy" }, { test = "hard" }]')
    assert {(row["encoder"], row["dataset"], row["n"]) for row in rows_of(home / "out", part="task")} == {
        ("trained", "easy", 9),
        ("trained", "hard", 12),
        ("supervised", "easy", 9),
    }


def test_a_timed_runs_recipe_takes_the_studys_budget(home):
    (home / "timed.toml").write_text('budget = "2000steps"\noptim.replanned = [[2, 2000]]')
    run(home, 'recipe = "timed.toml"')
    assert (
        json.loads(next(home.glob("out/cells/*/cell.json")).read_text())["settings"]["optim.replanned"] == []
    )


def test_no_stand_in_curates_a_cell(home, monkeypatch):
    def offline(name):
        raise fewsight.FewsightError("There is no network.")

    monkeypatch.setattr("fewsight.curation.features.describe_model", offline)
    with pytest.raises(fewsight.FewsightError, match=r"no network.*curate_by"):
        run(home, 'selection = "balanced"\nsubset = 12')


def test_what_a_cell_doubts_reaches_the_study(home):
    for copy in range(9):
        shutil.copy(home / "images/ash/000.png", home / f"images/ash/copy{copy}.png")
    write_class_folders(home / "test", per_class=2, seed=1)
    result = run(home, 'test = "test"\nselection = "balanced"\ncurate_by = "pixels"\nsubset = 44')
    assert any("neither duplicates nor" in notice for notice in result.notices)


def test_equal_flops_buy_fewer_steps_of_a_costlier_arm(home):
    cells = run(home, 'axes."views.local_crops" = [0, 6]', dry_run=True, settings={"budget": "2Gflops"}).cells
    assert cells[0].steps > 1.5 * cells[1].steps and [cell.flops for cell in cells] == pytest.approx(
        [2e9] * 2, rel=0.02
    )
    assert not (home / "out").exists()


def test_curated_cells_with_branches_feed_scaling_as_they_are(home):
    text = """
        selection = "balanced"
        curate_by = "pixels"
        probe.diversity = "pixels"
        optim.schedule = "wsd"
        branches = ["4steps", "6steps"]
        axes.subset = [8, 20]
    """
    run(home, text, settings={"budget": "9steps"})
    rows = rows_of(home / "out", headline="True")
    assert [(row["unique"], row["exposures"]) for row in rows] == [
        (u, c) for u in (8, 20) for c in (24, 36, 54)
    ]
    assert rows[0]["vendi"] != rows[3]["vendi"] > 1
    assert read_runs(open_table(home / "out/results.csv", {}), [LAWS["additive"]])[0]["score"].tolist() == [
        row["value"] for row in rows
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('axes."views.local_crop" = [0, 2]', "Did you mean 'views.local_crops'"),
        ("axes.subset = [12, 999]", "only 30 training images"),
        ('axes.method = ["dino", "mae"]', "cannot train a convolutional backbone"),
        ("axes.subset = [12]\nexclude = [{ subsets = 12 }]", "Did you mean 'subset'"),
        ('evaluate.data = "elsewhere"', "elsewhere is not beside the study"),
        ('evaluate.suite = "remote-sensing"', "It is to be had from"),
        ('evaluate.protocl = "knn"', "Did you mean 'protocol'"),
        ('checkpoints = ["99steps"]', "only 4"),
        ('axes.budget = ["10m"]', "same on any machine"),
        ("axes.subset = 12", "axes"),
        ("evaluate = [{ probe.k = 1 }, { probe.k = 5 }]", "Two [[evaluate]] tables"),
        ("axes.subset = [12, 18]\nversus.subset = [12, 18]", "several values"),
        ('figure = [{ name = "a", x = "subsets" }]', "subsets"),
    ],
)
def test_what_cannot_work_is_reported_before_any_training(text, words, home, cli):
    outcome = cli("study", write_study(home, text), "--out", home / "out")
    assert outcome.code == 2 and words in outcome.err and not (home / "out").exists()


@pytest.mark.sweep
def test_a_killed_study_repeats_no_finished_cell_and_a_second_copy_is_refused(home):
    file, out = write_study(home, "seeds = [0, 1, 2]\naxes.subset = [12, 18]"), home / "out"
    command = [
        sys.executable,
        "-m",
        "fewsight",
        "study",
        file,
        "--out",
        out,
        "--workers",
        "2",
        "--set",
        "budget=40steps",
    ]
    first = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not list(out.glob("cells/*/log.txt")):
        assert first.poll() is None
        time.sleep(0.02)
    with pytest.raises(fewsight.FewsightError, match="Another fewsight"):
        fewsight.study(file, out, settings={"budget": "40steps"})
    while not list(out.glob("cells/*/scores/*.json")):
        time.sleep(0.01)
    first.kill()
    first.wait()
    finished = {path: path.stat().st_mtime_ns for path in out.glob("cells/*/scores/*.json")}
    result = fewsight.study(file, out, settings={"budget": "40steps"})
    assert (
        0 < result.ran <= 6 - len(finished)
        and {path: path.stat().st_mtime_ns for path in finished} == finished
    )
    whole = fewsight.study(file, home / "whole", settings={"budget": "40steps"})
    assert whole.results == result.results
