"""The page itself, in Chromium and by the keyboard alone."""

import errno
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fewsight.encoders.base import Encoder
from fewsight.workflows.label import api
from tests.labelling import KINDS, TABLE, kind_of, labelling, labelling_process, saved_labels, write_pool
from tests.reporting.browsing import DESKTOP, MARKUP, PHONE

pytestmark = pytest.mark.browser


class Tab:
    def __init__(self, page):
        self.page = page

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def expect(self, selector, text):
        self.page.locator(selector).filter(has_text=text).first.wait_for()

    def expect_count(self, selector, count):
        self.page.wait_for_function(
            "([selector, count]) => document.querySelectorAll(selector).length === count",
            arg=[selector, count],
        )

    def paths(self, selector=".card"):
        return self.page.eval_on_selector_all(selector, "cards => cards.map(card => card.title)")

    def type_in(self, key, text):
        self.press(key)
        self.page.locator("dialog[open] input").fill(text)
        self.page.locator("dialog[open] input").press("Enter")
        self.expect_count("dialog[open]", 0)

    def label_screen(self):
        """Give every image its true class, of which the first is the key 1."""
        paths = self.paths()
        self.press(*(str(1 + KINDS.index(kind_of(path))) for path in paths))
        self.expect_count(".is-saved", len(paths))
        return paths

    def enter(self):
        # The page ignores an Enter that comes before anyone could have looked.
        self.page.wait_for_timeout(600)
        self.press("Enter")


@pytest.fixture
def tab(browser):
    """Opens tabs. None may have an error, or ask for anything but its own server's files."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(30_000)

        def open_tab(user, width=DESKTOP, height=1200, waits=True):
            page = context.new_page()
            page.set_viewport_size({"width": width, "height": height})
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on(
                "console", lambda message: "Security Policy" in message.text and faults.append(message.text)
            )
            page.on(
                "request",
                lambda request: request.url.startswith((user.address, "data:")) or faults.append(request.url),
            )
            page.goto(user.address)
            if waits:
                page.locator("footer").wait_for()
            return Tab(page)

        yield open_tab
    assert faults == []


@pytest.fixture
def pool(tmp_path):
    return write_pool(tmp_path / "pool", 100)


@contextmanager
def with_classes(pool, **options):
    with labelling(pool, **options) as user:
        for name in KINDS:
            user.ask("add-class", name=name)
        yield user


def test_from_an_unlabelled_folder_to_the_finish(pool, tab):
    with labelling(pool) as user:
        page = tab(user)
        page.expect("#hint", "Press N to name the class")
        classes = []
        for count, path in enumerate(page.paths(), start=1):
            if kind_of(path) in classes:
                page.press(str(1 + classes.index(kind_of(path))))
            else:
                page.type_in("n", kind_of(path))
                classes.append(kind_of(path))
            page.expect_count(".is-saved", count)
        page.enter()
        page.expect("#go-on", "Accept 20 and go on")
        page.enter()
        page.expect("#title", "Random checks")
        assert page.page.locator(".card span").all_inner_texts() == [""] * 20
        page.press(*(str(1 + classes.index(kind_of(path))) for path in page.paths()))
        page.enter()
        page.expect("#accuracy", "100% (83% to 100%)")
        page.expect_count("#curve polyline", 1)
        page.page.locator("#finish").press("Enter")
        page.expect("#title", "Finished")
    labels = saved_labels(pool)
    assert len(labels) == 60 and labels == {path: kind_of(path) for path in labels}


def test_the_page_loads_and_takes_labels_before_any_image_is_embedded(pool, tab, monkeypatch):
    may_read, may_embed = threading.Event(), threading.Event()
    open_for_labelling, features = api.open_for_labelling, Encoder.features
    monkeypatch.setattr(
        api, "open_for_labelling", lambda *given: may_read.wait() and open_for_labelling(*given)
    )
    monkeypatch.setattr(Encoder, "features", lambda *given: may_embed.wait() and features(*given))
    with labelling(pool, waits=False) as user:
        try:
            page = tab(user, waits=False)
            page.expect("#title", "Reading the images")
            may_read.set()
            page.expect("#title", "Random images")
            page.type_in("n", "oak")
            page.expect_count(".is-saved", 1)
            page.expect("#embedding", "has seen 0 images")
        finally:
            may_read.set()
            may_embed.set()
        page.page.locator("#embedding").wait_for(state="hidden")
    assert list(saved_labels(pool).values()) == ["oak"]


def test_selecting_skipping_undoing_viewing_and_merging(pool, tab):
    with with_classes(pool) as user:
        page = tab(user)
        paths = page.paths()
        page.press("Shift+ArrowRight", "Shift+ArrowRight", "2", "s", "3")
        page.expect_count(".is-saved", 4)
        assert saved_labels(pool) == dict.fromkeys(paths[:3], "rust") | {paths[4]: "phoma"}
        assert page.paths(".is-skipped") == [paths[3]]

        page.press("u")
        page.expect_count(".is-saved", 3)
        page.type_in("n", "mistyped")
        page.expect_count(".is-saved", 4)
        page.press("u")
        page.expect_count("#classes button", 3)
        page.expect_count(".is-saved", 3)
        page.press("v")
        page.expect("#viewer", paths[4])
        page.press("1")
        page.expect("#viewer", paths[5])
        page.press("Escape")
        page.type_in("e", "rust")
        page.expect_count("#classes button", 2)
        assert saved_labels(pool) == dict.fromkeys([*paths[:3], paths[4]], "rust")

        page.expect_count(".is-saved", 0)
        page.press("m")
        page.expect("#title", "More like that one")


def test_enter_accepts_no_suggestion_that_was_never_in_view(pool, tab):
    with with_classes(pool) as user:
        user.answer()
        page = tab(user, PHONE, 700)
        page.expect("#go-on", "and see the rest")
        asked = page.paths()
        page.enter()
        page.expect(".is-saved", "✓")
        assert 20 < len(saved_labels(pool)) < 32
        for _ in range(8):
            if page.paths() == asked:
                page.enter()
        page.expect("#title", "Random checks")
    assert len(saved_labels(pool)) == 40


def test_several_labels_are_switched_and_saved_together(pool, tab):
    with with_classes(pool, task="multilabel") as user:
        page = tab(user)
        first, second, *_ = page.paths()
        page.press("1", "2", "3", "2")
        page.expect(".is-current", "miner, phoma?")
        assert not (pool / TABLE).exists() or saved_labels(pool) == {}
        page.press("a", "a")
        page.expect_count(".is-saved", 2)
    assert saved_labels(pool) == {first: "miner;phoma", second: "(none)"}


def test_a_labelled_set_opens_in_review(pool, tab):
    rows = [f"{file.name},{kind_of(file)}" for file in sorted(pool.iterdir())]
    (pool / "mine.csv").write_text("\n".join(["path,label", "000.png,rust", *rows[1:]]))
    with labelling(pool) as user:
        page = tab(user)
        page.expect(".card", "Model: miner")
        page.press("a")
        page.expect(".card", "✓ miner")
        page.enter()
        page.expect("#title", "No label is in doubt")
        page.press("l")
        page.expect("#title", "Nothing is left to label")
    assert saved_labels(pool) == {"000.png": "miner"}


def test_two_tabs_and_a_spreadsheet_lose_nothing(pool, tab):
    with with_classes(pool) as user:
        one, other = tab(user), tab(user)
        first, second, *_ = one.paths()
        one.press("1")
        one.expect_count(".is-saved", 1)
        other.press("2")
        other.expect("#message", "was labelled miner in another tab")
        assert saved_labels(pool) == {first: "miner"}

        with (pool / TABLE).open("a") as table:
            table.write("typed.png,phoma\n")
        other.press("Enter", "3")
        other.expect_count(".is-saved", 2)
    assert saved_labels(pool) == {first: "rust", second: "phoma", "typed.png": "phoma"}


def test_on_a_full_disk_nothing_shows_as_saved(pool, tab, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with with_classes(pool) as user:
        page = tab(user)
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", no_space)
            page.press("1")
            page.expect("#saved", "1 answer not saved")
            assert page.paths(".is-saved") == []
        page.press("Enter")
        page.expect(".is-saved", "miner")
    assert list(saved_labels(pool).values()) == ["miner"]


def test_a_killed_server_is_noticed_and_every_tick_is_on_disk(pool, tab):
    with labelling_process(pool) as (process, user):
        user.ask("add-class", name="oak")
        page = tab(user)
        page.press("1", "1")
        page.expect_count(".is-saved", 2)
        process.kill()
        process.wait()
        page.press("1")
        page.expect("#disconnected", "The server does not answer")
        page.expect(".is-unsaved", "Not saved: oak")
        assert page.paths(".is-saved") == list(saved_labels(pool))


def test_another_site_in_the_browser_gets_nothing_even_with_the_address(pool, browser):
    try_both = """async (address) => {
        await fetch(`${address}api/add-class`, { method: "POST", mode: "no-cors", body: '{"name": "oak"}' })
            .catch(() => {});
        const picture = Object.assign(new Image(), { src: `${address}pictures/0` });
        return picture.decode().then(() => true, () => false);
    }"""
    files = partial(SimpleHTTPRequestHandler, directory=pool)
    with (
        labelling(pool) as user,
        ThreadingHTTPServer(("127.0.0.1", 0), files) as site,
        browser.new_page() as page,
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        assert not page.evaluate(try_both, user.address) and user.classes() == {}
        page.goto(user.address)
        assert page.evaluate(try_both, user.address) and user.classes() == {"oak": 0}


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_names_stay_text_and_every_screen_fits(tmp_path, tab, width):
    name = MARKUP.replace(";", "")
    with labelling(write_pool(tmp_path / MARKUP, 60, MARKUP + "{number}.png")) as user:
        user.answer(lambda path: f"{name}{KINDS.index(kind_of(path))}")
        page = tab(user, width)
        for key, title in (
            ("l", "learn most"),
            ("c", "checks"),
            ("r", "in doubt"),
            ("d", "Done"),
            ("v", "Done"),
        ):
            page.press(key)
            page.expect("#title", title)
            page.page.wait_for_function(
                "() => [...document.querySelectorAll('.card img')].every(i => i.naturalWidth)"
            )
            assert page.page.evaluate("() => document.documentElement.scrollWidth") <= width
            assert page.page.locator(".injected").count() == 0
        page.expect("#viewer", MARKUP)
        page.expect("#classes", name)
