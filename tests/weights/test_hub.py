"""Downloads, refusals, and telling paths from Hub names. The Hub here is a server on loopback."""

import errno
import hashlib
import http.server
import json
import threading
from unittest import mock

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import file_download

from fsljax.config import Config
from fsljax.core.errors import UserError
from fsljax.runs import Run, first_backbone, origin
from fsljax.weights import fingerprint, hub, load_weights, names
from fsljax.weights.tensors import named_tensors
from tests.weights.test_sources import CONFIG, random_backbone


@pytest.fixture(scope="module")
def backbone():
    return random_backbone(CONFIG)


@pytest.fixture
def server(backbone, tmp_path, monkeypatch):
    """Serves the model `lab/tiny`. It hangs up while `down` is set, and lists its `requests`.

    It first gives the answers in `refusals`, each a status and the Hub's error code.
    """
    tensors = {
        names.torch_name(name, names.DINOV2): np.ascontiguousarray(
            x if not name.endswith("kernel") else x.T if x.ndim == 2 else x.transpose(3, 2, 0, 1)
        )
        for name, x in named_tensors(backbone).items()
    }
    config = {"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    files = {
        "config.json": json.dumps(config | {"patch_size": 14}).encode(),
        "preprocessor_config.json": json.dumps({"image_mean": CONFIG.mean}).encode(),
        "model.safetensors": safetensors.numpy.save(tensors),
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "/resolve/" in self.path:
                server.requests.append(self.path)
            if server.down:
                return
            body = files.get(self.path.rpartition("/")[2], b"") if self.path.startswith("/lab/tiny/") else b""
            status, code = (200, "") if body else (404, "EntryNotFound" if "/lab/tiny/" in self.path else "")
            if server.refusals and "/resolve/" in self.path:
                status, code = server.refusals.pop(0)
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", server.commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.down, server.commit = [], False, "a" * 40
        server.files, server.refusals = files, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # Before version 1, this module keeps a copy of the template.
        template = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        # Versions before 1 have no such session, and read the proxy settings for each request.
        close_session = getattr(huggingface_hub, "close_session", lambda: None)
        close_session()
        yield server
        server.shutdown()
    close_session()


def test_a_model_downloaded_once_needs_no_network(server, backbone):
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)
    server.requests, server.down = [], True
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)
    assert server.requests == []


def test_a_listed_name_means_its_pinned_commit_in_any_folder(server, backbone, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    assert hub.is_name("lab/tiny")
    (tmp_path / "lab" / "tiny").mkdir()
    monkeypatch.setitem(hub.REVISIONS, "lab/tiny", server.commit)
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)
    assert {request.split("/")[4] for request in server.requests} == {server.commit}


def test_a_run_resumes_on_a_new_machine_with_the_commit_that_it_began_with(server, tmp_path, monkeypatch):
    config, run = Config(init="lab/tiny"), Run(tmp_path / "run")
    config.backbone = first_backbone(config, run).config
    with run.claimed(config, {"path": "", "splits": {}} | origin(config, run)):
        server.requests = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    first_backbone(config, run)
    assert {request.split("/")[4] for request in server.requests} == {server.commit}


def test_with_no_network_one_try_ends_in_advice(server):
    server.down = True
    with pytest.raises(UserError, match="hf download lab/tiny --local-dir DIR"):
        load_weights("lab/tiny")
    assert len(server.requests) == 1


def test_an_unknown_name_may_be_either_mistake(server):
    with pytest.raises(
        UserError, match="no file or folder 'lab/tinny', and Hugging Face offers no such model"
    ):
        hub.download("lab/tinny")


@pytest.mark.parametrize(
    "source", ["runs/typo", "weights/best.tar", "./a/b", "a/b/c", "~/none", "resnet", ""]
)
def test_a_mistyped_path_never_reaches_the_hub(server, source):
    with pytest.raises(UserError, match=f"no file or folder '{source}'. Give the path"):
        load_weights(source)
    assert server.requests == []


def test_shards_and_a_joint_processor_are_downloaded_and_then_need_no_network(server, backbone):
    files = server.files
    tensors = safetensors.numpy.load(files.pop("model.safetensors"))
    places = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        files[shard] = safetensors.numpy.save({n: x for n, x in tensors.items() if places[n] == shard})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    files["processor_config.json"] = b'{"image_processor": %s}' % files.pop("preprocessor_config.json")
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)
    server.down = True
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (403, "GatedRepo", "is gated.*Accept its terms"),
        (401, "RepoNotFound", "no such model.*private"),
        (404, "RevisionNotFound", "no revision main"),
        (404, "EntryNotFound", r"lacks its config\.json"),
        (403, "", r"refused to send lab/tiny \(HTTP 403\)"),
        (429, "", r"too busy.*\(HTTP 429\)"),
    ],
)
def test_a_refusal_is_named(server, status, code, message):
    server.refusals = [(status, code)] * 99
    with pytest.raises(UserError, match=message):
        hub.download("lab/tiny")


def test_a_busy_hub_is_asked_again(server, backbone):
    server.refusals = [(429, ""), (503, "")]
    assert fingerprint(load_weights("lab/tiny")) == fingerprint(backbone)


def test_a_model_without_weights_that_we_read_is_not_called_misspelt(server):
    del server.files["model.safetensors"]
    with pytest.raises(UserError, match=r"has no model\.safetensors or pytorch_model\.bin"):
        hub.download("lab/tiny")


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(server, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full"))
    )
    with pytest.raises(UserError, match=r"Cannot store lab/tiny in .*: Full"):
        hub.download("lab/tiny")
