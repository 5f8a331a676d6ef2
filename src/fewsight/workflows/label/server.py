"""Serves the page, its pictures and its requests on the loopback address, in a thread of its own."""

import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, TypeVar

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fewsight.core.errors import FewsightError
from fewsight.core.messages import printable
from fewsight.core.results import Record
from fewsight.workflows.label.guard import Guard
from fewsight.workflows.label.labels import UserAnswer
from fewsight.workflows.label.pictures import LARGE_SIDE, SMALL_SIDE
from fewsight.workflows.label.screens import ScreenWish
from fewsight.workflows.label.session import Json, LabelSession

_LOOPBACK = "127.0.0.1"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_SECONDS_TO_STOP = 5

BodyT = TypeVar("BodyT", bound=BaseModel)


class _Nothing(Record):
    pass


class _Saving(Record):
    answers: list[UserAnswer]
    in_review: bool = False


class _Undoing(Record):
    revision: str
    rows: tuple[int, ...] = ()


class _NewClass(Record):
    name: str


class _Renaming(Record):
    old: str
    new: str


class _FolderChoice(Record):
    are_classes: bool


class PageServer:
    """Answers the page. Until it has a ``session``, it says that the images are being read."""

    session: LabelSession | None = None
    finished: threading.Event
    """Set when the user presses Finish."""

    def __init__(self, port: int) -> None:
        self.finished = threading.Event()
        self._files = {each.name: each.read_bytes() for each in (files(__package__) / "page").iterdir()}
        self._guard = Guard(Starlette(routes=self._routes()))
        try:
            self._socket = socket.create_server((_LOOPBACK, port))
        except (OSError, OverflowError) as error:
            raise FewsightError(
                f"Cannot listen on port {port}: {error}. Name another with --port, or leave that out."
            ) from None
        origin = f"http://{_LOOPBACK}:{self._socket.getsockname()[1]}"
        self.address = f"{origin}/{self._guard.token}/"
        self.address_for_one_visit = f"{origin}/{self._guard.ticket}"

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Serve for as long as the block lasts. A save that is under way at its end is completed."""
        config = uvicorn.Config(
            self._guard,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_STOP,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()
            self._socket.close()

    def _routes(self) -> list[Route]:
        actions = {
            "status": self._action(_Nothing, lambda session, _: session.status()),
            "screen": self._action(ScreenWish, LabelSession.screen),
            "progress": self._action(_Nothing, lambda session, _: session.progress()),
            "save": self._action(_Saving, lambda session, body: session.save(body.answers, body.in_review)),
            "undo": self._action(_Undoing, lambda session, body: session.undo(body.revision, body.rows)),
            "add-class": self._action(
                _NewClass, lambda session, body: session.change(lambda labels: labels.add_class(body.name))
            ),
            "rename-class": self._action(
                _Renaming,
                lambda session, body: session.change(lambda labels: labels.rename_class(body.old, body.new)),
            ),
            "folders": self._action(
                _FolderChoice,
                lambda session, body: session.change(
                    lambda labels: labels.take_folders_as_classes(body.are_classes)
                ),
            ),
            "finish": self._action(_Nothing, self._finish),
        }
        return [
            *(Route(f"/api/{name}", action, methods=["POST"]) for name, action in actions.items()),
            Route("/pictures/{row:int}", self._picture),
            Route("/pictures/{row:int}/large", self._picture),
            Route("/pictures/{row:int}/bands/{band:int}", self._picture),
            Route("/", self._page_file),
            Route("/{name}", self._page_file),
        ]

    def _action(
        self, body_type: type[BodyT], act: Callable[[LabelSession, BodyT], Json]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            if self.session is None:
                return JSONResponse({"isLoading": True}, 503)
            try:
                body = body_type.model_validate_json(await request.body() or b"{}")
            except ValidationError:
                return JSONResponse({"error": "The server did not understand. Reload the page."}, 400)
            try:
                return JSONResponse(await run_in_threadpool(act, self.session, body))
            except FewsightError as error:
                return JSONResponse({"error": printable(str(error))}, 409)

        return respond

    def _finish(self, *_: Any) -> Json:
        self.finished.set()
        return {}

    def _picture(self, request: Request) -> Response:
        session = self.session
        row, band = request.path_params["row"], request.path_params.get("band")
        if session is None or not session.has_image(row) or (band or 0) >= session.images.bands:
            return PlainTextResponse("The set has no such image.", 404)
        side = LARGE_SIDE if request.url.path.endswith("/large") else SMALL_SIDE
        try:
            return Response(session.pictures.png(row, side, band), media_type="image/png")
        except FewsightError as error:
            return PlainTextResponse(printable(str(error)), 410)

    def _page_file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._files:
            return PlainTextResponse("The page has no such file.", 404)
        return Response(self._files[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]])
