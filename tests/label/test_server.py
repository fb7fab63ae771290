import asyncio
import contextlib
import http.client
import io
import json
import queue
import threading
import urllib.parse
from pathlib import Path

import pytest
from PIL import Image

pytest.importorskip("aiohttp")

from fsljax.label import server
from fsljax.label.actions import SavePlaces


@pytest.fixture
def served(start):
    """Runs a server in a thread, and gives a function that asks it, with its two tokens and its address."""
    outputs = SavePlaces.beside("labels.csv", classifier=None, answers=None, folders=None)
    labelling, listener, started = start(), server.listen(0), queue.Queue()
    address = listener.getsockname()

    def ready(*addresses):
        started.put((asyncio.current_task(), [urllib.parse.urlsplit(each).path for each in addresses]))

    def run():
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(server.serve(labelling, outputs, listener, ready))

    def ask(path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    task, (root, once) = started.get(timeout=20)
    yield ask, root, once, address
    task.get_loop().call_soon_threadsafe(task.cancel)
    thread.join()


def test_a_request_needs_the_token_this_host_and_no_other_origin(served):
    ask, root, once, (host, port) = served
    body = json.dumps({"labels": [[0, "blue"]]})
    assert host == "127.0.0.1"
    for path in "/", "/small/0", "/main.js", f"{root[:-2]}/", f"{root[:-1]}0/", "/%C3%A9/", f"/x{root}":
        assert ask(path)[0] == 403, path
    assert ask("/api/label", body)[0] == 403
    for headers in (
        {"Host": f"other.invalid:{port}"},
        {"Host": f"127.0.0.1.other.invalid:{port}"},
        {"Origin": "http://other.invalid"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ):
        assert ask(f"{root}small/0", **headers)[0] == ask(f"{root}api/label", body, **headers)[0] == 403
    assert "blue" not in Path("labels.csv").read_text()
    assert ask(f"{root}api/label", body, Origin=f"http://127.0.0.1:{port}")[0] == 200
    assert "blue0.png,blue" in Path("labels.csv").read_text()
    status, _, headers = ask(root, Host=f"localhost:{port}")
    assert status == 200 and "default-src 'self'" in headers["Content-Security-Policy"]
    assert ask(once)[2]["Location"] == root and ask(once)[0] == 403


def test_nothing_but_the_page_and_the_pictures_is_served(served):
    ask, root, _, _ = served
    assert Image.open(io.BytesIO(ask(f"{root}large/23")[1])).size == (64, 48)
    for path in "small/24", "small/-1", "small/blue0.png", "labels.csv", "..%2Fserver.py", "../labels.csv":
        assert ask(root + path)[0] in (403, 404), path
    assert ask(f"{root}api/sort_into", '{"folder": "elsewhere"}')[0] == 404
    for body in (
        "[",
        "[]",
        '{"labels": 3}',
        '{"labels": [[99, "a"]]}',
        '{"labels": [[0, 5]]}',
        '{"path": "x"}',
    ):
        status, content, _ = ask(f"{root}api/label", body)
        assert status == 400 and json.loads(content)["error"], body
    assert Path("labels.csv").read_text() == "path,label,guess\n"
