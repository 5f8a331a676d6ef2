import csv
import json
import shutil
from itertools import product

import pytest

import fewsight
from fewsight.core.records import write_record
from fewsight.reporting.page import figure_uri, new_figure
from tests.pictures import write_class_folders
from tests.reporting.browsing import DESKTOP, MARKUP, PHONE, visit
from tests.reporting.crowded import make_crowded
from tests.studies import write_study
from tests.tiny import CONV, VIT, settings_for

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("error:constrained_layout not applied")]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Markup names the folder, a class, every file, a duplicate and a file that cannot be read."""
    root = write_class_folders(tmp_path_factory.mktemp("data") / MARKUP, (MARKUP, "beech", "cedar"))
    for file in list(root.glob("*/*.png")):
        file.rename(file.with_name(f"{MARKUP}{file.name}"))
    shutil.copy(root / "beech" / f"{MARKUP}000.png", root / "beech" / f"{MARKUP}copy.png")
    (root / "cedar" / f"{MARKUP}.jpg").write_text("not a picture")
    return root


def run_page(images, out):
    return fewsight.run(images, out, budget="4steps", from_scratch=True, settings=CONV).report


def crowded_run_page(images, out):
    make_crowded(run_page(images, out).parent)
    return fewsight.report(out).report


def pretrain_page(images, out):
    settings = settings_for("dino", VIT)
    return fewsight.pretrain(images, out, method="dino+sgc", budget="2steps", settings=settings).report


def compare_page(images, out):
    return fewsight.compare(
        images, ["pixels", "classical"], probe="logistic", permutations=40, out=out
    ).report


def sensitivity_page(images, out):
    return fewsight.sensitivity(images, encoder="pixels", edit="spots", out=out).report


def inspect_page(images, out):
    fewsight.inspect(images, out=out)
    return out / "contact_sheet.html"


def curate_page(images, out):
    return fewsight.curate(images, [6, 12], out / "subset.csv", encoder="pixels").report


def scaling_page(_, out):
    table = out.parent / "runs.csv"
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([["unique", "exposures", "vendi", "score"], [1e3, 1e4, 10, ""]])
        for unique, exposures, vendi in product((1e3, 1e4, 1e5), (1e5, 3e5, 1e6), (20, 50)):
            writer.writerow([unique, exposures, vendi, 0.9 - (unique * exposures) ** -0.05 - 1 / vendi])
    planned, settings = "unique=1M,exposures=50M,vendi=60", {"bootstrap": 20, "starts": 2}
    result = fewsight.scaling(table, "additive", predict=planned, out=out, settings=settings)
    # A table of numbers brings no text of its own to the page.
    (out / "results.json").unlink()
    write_record(out / "results.json", result.model_copy(update={"notices": [MARKUP]}))
    return fewsight.report(out).report


def study_page(images, out):
    shutil.copytree(images, out.parent / "images")
    markup = json.dumps(MARKUP)
    text = f"""
        title = {markup}
        about = {markup}
        seeds = [0]
        [[experiment]]
        name = {markup}
        baselines = ["untrained"]
        axes.arm = [{{ name = {markup} }}, {{ name = "plain", method = "simclr" }}]
        axes.subset = [12, 18]
        [[figure]]
        name = "lines"
        title = {markup}
        x = "subset"
        series = ["arm"]
        published = {{ x = [1, 2], {markup} = [50, 60] }}
        [[figure]]
        name = "dots"
        x = "arm"
        y = "gain"
        kind = "bar"
    """
    return fewsight.study(write_study(out.parent, text), out).report


@pytest.mark.parametrize(
    "make",
    [
        run_page,
        crowded_run_page,
        pretrain_page,
        compare_page,
        sensitivity_page,
        inspect_page,
        curate_page,
        scaling_page,
        study_page,
    ],
)
def test_a_page_is_self_contained_fits_the_screen_and_shows_markup_as_text(make, images, browser, tmp_path):
    page = make(images, tmp_path / "out")
    for width in (PHONE, DESKTOP):
        text, faults = visit(browser, page, width)
        assert faults == {}
        assert MARKUP[:30] in text


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("console error", "<script>missing()</script>"),
        ("console error", "<script>console.error('wrong')</script>"),
        ("request", '<link rel="stylesheet" href="beside.css">'),
        ("request", '<iframe src="beside.css"></iframe>'),
        ("markup", f'<img alt="{MARKUP}">'),
        ("sideways scroll", f"<p>{'W' * 60}</p>"),
        ("sideways scroll", f"<details><summary>More</summary><p>{'W' * 60}</p></details>"),
        ("broken image", '<img src="data:image/jpeg;base64,AAAA">'),
        ("illegible chart", '<img style="max-width: 100%" src="CHART">'),
    ],
)
def test_each_check_fails_on_a_bad_page(kind, body, browser, tmp_path):
    (tmp_path / "beside.css").write_text("p { color: red }")
    page = tmp_path / "page.html"
    page.write_text("<!doctype html><p>Sound.</p>")
    assert visit(browser, page, PHONE) == ("Sound.", {})
    page.write_text(f"<!doctype html>{body.replace('CHART', figure_uri(new_figure(9, 1)[0]))}")
    assert kind in visit(browser, page, PHONE)[1]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("scrolling table", f'<div class="scroll" style="overflow-x: auto">{"W" * 200}</div>'),
        ("long first screen", '<section id="first-screen" style="height: 801px"></section>'),
    ],
)
def test_each_check_of_a_wide_screen_fails_on_a_bad_page(kind, body, browser, tmp_path):
    (tmp_path / "page.html").write_text(f"<!doctype html>{body}")
    assert list(visit(browser, tmp_path / "page.html", DESKTOP)[1]) == [kind]


def test_a_request_that_the_pages_own_policy_blocks_is_still_a_fault(images, browser, tmp_path):
    page = inspect_page(images, tmp_path / "out")
    page.write_text(
        page.read_text("utf-8").replace("<body>", '<body><script src="beside.js"></script>'), "utf-8"
    )
    assert "Content Security Policy" in visit(browser, page, PHONE)[1]["console error"][0]
