"""Lets only the user's own page reach the server.

The token keeps out other users of the machine. The checks of Host and Origin keep out other sites in the same
browser, which could point a name of theirs at the loopback address.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_REQUEST = 2**20
# Any port passes, as a tunnel may give the page another.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # The images may be of patients, and must not stay behind in the browser's cache.
    "Cache-Control": "no-store",
}


class Guard:
    """Passes a request on to ``app`` only if it comes from the page at the printed address."""

    token: str
    """The first part of every path."""
    ticket: str | None
    """It leads to the page once. Other users can read the command that opens a browser, so that gets this."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.token = secrets.token_urlsafe(24)
        self.ticket = secrets.token_urlsafe(24)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        respond = self._own_response(scope) or self._app
        await respond(scope | {"root_path": f"/{self.token}"}, receive, send_with_headers)  # type: ignore[operator]

    def _own_response(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host) or headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("Only the labelling page itself may ask this.", 403)
        first, slash, _ = scope["path"].removeprefix("/").partition("/")
        if _is_secret(first, self.ticket):
            self.ticket = None
            return RedirectResponse(f"/{self.token}/", 303)
        if not _is_secret(first, self.token):
            return PlainTextResponse("Open the whole address that `fewsight label` printed.", 403)
        if not slash:
            return RedirectResponse(f"/{self.token}/", 303)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > LARGEST_REQUEST:
            return PlainTextResponse(f"A request states its length, of {LARGEST_REQUEST} bytes at most.", 413)
        return None


def _is_secret(given: str, secret: str | None) -> bool:
    return secret is not None and secrets.compare_digest(given.encode(errors="replace"), secret.encode())
