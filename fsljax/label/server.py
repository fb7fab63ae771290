"""Serves the page, its pictures and its actions on 127.0.0.1."""

import asyncio
import dataclasses
import functools
import importlib.resources
import json
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from fsljax.classifier import previews
from fsljax.classifier.labelling import Labelling
from fsljax.core import threads
from fsljax.core.errors import UserError
from fsljax.label.actions import SavePlaces, actions
from fsljax.label.guards import HOST, Guard
from fsljax.report.page import STYLE

logger = logging.getLogger(__name__)

_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SIDES = {"small": previews.GALLERY_SIDE, "large": 1600}
_dumps = functools.partial(json.dumps, default=dataclasses.asdict)


def listen(port: int) -> socket.socket:
    """Opens a port of 127.0.0.1. For port 0, the system chooses a free one."""
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "No such port"
        raise UserError(
            f"Cannot listen on port {port}: {reason}. Give another, or --port 0 for any."
        ) from error


def application(labelling: Labelling, outputs: SavePlaces, guard: Guard) -> web.Application:
    """Builds the server. Pictures have numbers and the page's files a fixed list, so no path is opened."""
    static = importlib.resources.files("fsljax.label") / "static"
    files = {file.name: file.read_bytes() for file in static.iterdir() if file.name.endswith(tuple(_MEDIA))}
    files["style.css"] = STYLE.encode()
    functions = actions(labelling, outputs)
    decoders = ThreadPoolExecutor(threads.THREADS)  # Apart from the actions, so that a label never queues.

    async def file(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in files:
            raise web.HTTPNotFound
        return web.Response(body=files[name], content_type=_MEDIA[os.path.splitext(name)[1]], charset="utf-8")

    async def picture(request: web.Request) -> web.Response:
        photo, side = int(request.match_info["photo"]), _SIDES[request.match_info["size"]]
        try:
            body = await asyncio.get_running_loop().run_in_executor(decoders, labelling.picture, photo, side)
        except UserError as error:
            raise web.HTTPNotFound from error
        return web.Response(body=body, content_type="image/jpeg")

    async def act(request: web.Request) -> web.Response:
        if (function := functions.get(request.match_info["action"])) is None:
            raise web.HTTPNotFound
        try:
            result = await asyncio.to_thread(function, **await request.json())
        except UserError as error:
            return web.json_response({"error": str(error)}, status=400)
        except (AttributeError, TypeError, ValueError) as error:
            logger.warning("Refused a request for %s: %r", function.__name__, error)
            return web.json_response({"error": "The request was not understood."}, status=400)
        return web.json_response({"result": result}, dumps=_dumps)

    app = web.Application()
    guard.protect(app)
    app.router.add_get(f"/{guard.token}/", file)
    app.router.add_get(f"/{guard.token}/{{name}}", file)
    app.router.add_get(f"/{guard.token}/{{size:small|large}}/{{photo:[0-9]{{1,9}}}}", picture)
    app.router.add_post(f"/{guard.token}/api/{{action}}", act)
    return app


async def serve(
    labelling: Labelling, outputs: SavePlaces, listener: socket.socket, ready: Callable[[str, str], None]
) -> None:
    """Serves until it is cancelled. `ready` gets the page's address, and one that works only once."""
    guard = Guard()
    runner = web.AppRunner(application(labelling, outputs, guard), access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        origin = f"http://{HOST}:{listener.getsockname()[1]}"
        ready(f"{origin}/{guard.token}/", f"{origin}/{guard.single_use_token}/")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
