"""Keeps the page private from the machine's other users, and from other sites in the same browser."""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

HOST = "127.0.0.1"
# The page may load only its own files, may not be framed, and leaves no photo in the browser's cache.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Admits only requests that have the token, and that are addressed to this machine by name."""

    def __init__(self) -> None:
        # The token begins every path. Unlike a cookie, it is never sent to other ports of this machine.
        self.token = secrets.token_hex(16)
        # Other users can read a browser's command line, so a browser is started with a token that works once.
        self.single_use_token: str | None = secrets.token_hex(16)

    def protect(self, app: web.Application) -> None:
        app.middlewares.append(self._admit)
        app.on_response_prepare.append(_add_headers)

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # A site that points its own name at 127.0.0.1 sends that name as the Host. The port is not checked,
        # since an SSH tunnel may change it.
        host = request.headers.get("Host", "")
        name, _, port = host.partition(":")
        if name not in (HOST, "localhost") or (port and not port.isdecimal()):
            raise web.HTTPForbidden(text=f"This page answers only at {HOST}.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="This page answers no other site.")
        given, slash, _ = request.path.removeprefix("/").partition("/")
        if _matches(given, self.single_use_token):
            self.single_use_token = None
            raise web.HTTPFound(f"/{self.token}/")
        if not _matches(given, self.token):
            raise web.HTTPForbidden(
                text="Open the whole address that fsljax label printed when it last started."
            )
        if not slash:
            raise web.HTTPFound(f"/{self.token}/")
        return await handler(request)


def _matches(given: str, token: str | None) -> bool:
    return token is not None and given.isascii() and secrets.compare_digest(given, token)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
