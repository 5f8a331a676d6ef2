"""Only the page at the printed address gets in, and only to the set's images."""

import json
from urllib.parse import urlsplit

import pytest

from fewsight.workflows.label.guard import LARGEST_REQUEST
from fewsight.workflows.label.server import PageServer
from tests.labelling import User, labelling, write_pool

NEW_CLASS = json.dumps({"name": "intruder"})


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    folder = write_pool(tmp_path_factory.mktemp("pool"), 6)
    (folder / "secret.txt").write_text("Not an image.")
    with labelling(folder) as user:
        yield user


def test_the_server_listens_on_the_loopback_address_alone():
    server = PageServer(0)
    with server.serving():
        assert server._socket.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("start", ["/", "/wrong/", "//", "/%C3%A9/"])
def test_nothing_is_served_without_the_token(user, start):
    assert [user.request(start + path)[0] for path in ("", "main.js", "pictures/0")] == [403] * 3
    assert user.request(f"{start}api/add-class", NEW_CLASS)[0] == 403 and user.classes() == {}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "127.0.0.1.site.example"},
        {"Origin": "http://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_another_site_is_refused_even_with_the_token(user, headers):
    assert user.request("pictures/0", **headers)[0] == 403
    assert user.request("api/add-class", NEW_CLASS, **headers)[0] == 403 and user.classes() == {}


def test_the_page_is_served_through_a_tunnel_and_may_fetch_nothing_else(user):
    status, headers, _ = user.request("", Host="localhost:8000", Origin="http://localhost:8000")
    assert status == 200 and headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    "path",
    [
        "secret.txt",
        "000.png",
        "../secret.txt",
        "..%2Fserver.py",
        "pictures/6",
        "pictures/-1",
        "pictures/0/bands/3",
    ],
)
def test_only_the_page_and_the_sets_images_are_served(user, path):
    assert user.request(path)[0] == 404


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("not json", 400),
        ("[" * 10_000, 400),
        ('{"answers": [[6, null, null]]}', 409),
        ('{"answers": [[-1, null, null]]}', 409),
        ('{"answers": [[0, ["unknown"], null]]}', 409),
    ],
    ids=["text", "nested", "past the end", "negative", "unknown class"],
)
def test_a_bad_request_saves_nothing(user, body, status):
    assert user.request("api/save", body)[0] == status
    assert user.ask("status")["labelled"] == user.ask("status")["skipped"] == 0


def test_a_large_request_is_refused_unread(user):
    assert user.request("api/save", "", **{"Content-Length": str(LARGEST_REQUEST + 1)})[0] == 413


def test_the_address_that_opens_the_browser_works_once():
    server = PageServer(0)
    with server.serving():
        user, ticket = User(server.address), urlsplit(server.address_for_one_visit).path
        status, headers, _ = user.request(ticket)
        assert (status, headers["Location"]) == (303, urlsplit(server.address).path)
        assert user.request(ticket)[0] == 403
