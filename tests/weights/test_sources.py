"""Our export, fingerprints, and telling paths from Hub names. The Hub here is a server on loopback."""

import dataclasses
import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from fsljax.config import Config
from fsljax.core.errors import UserError
from fsljax.models import BackboneConfig, build_backbone
from fsljax.runs import Run, first_backbone, origin
from fsljax.weights import fingerprint, hub, load_weights, names, save_weights
from fsljax.weights.export import read_training_splits
from fsljax.weights.tensors import named_tensors
from tests.bucket import Bucket

CONFIG = BackboneConfig("dinov2", (8,), "token", image_size=28, mean=(0.1, 0.2, 0.3), heads=2, grid=2)


def random_backbone(config):
    graph, state = nnx.split(build_backbone(config, abstract=True))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.device_put(rng.random(x.shape, "f")), state))


@pytest.fixture(scope="module")
def backbone():
    return random_backbone(CONFIG)


def test_an_export_restores_features_and_preprocessing(backbone, tmp_path):
    path = tmp_path / "new folder" / "modèle.SAFETENSORS"
    save_weights(backbone, path)
    loaded = load_weights(str(path))
    assert loaded.config == CONFIG
    x, run = np.random.default_rng(0).random((2, 28, 28, 3), np.float32), nnx.jit(lambda model, x: model(x))
    np.testing.assert_array_equal(run(loaded, x), run(backbone, x))
    assert list(path.parent.iterdir()) == [path]
    assert load_weights(path, image_size=56).config == dataclasses.replace(CONFIG, image_size=56)


def test_the_fingerprint_follows_the_feature_space(tmp_path):
    original = random_backbone(BackboneConfig("conv4", widths=(2,)))
    save_weights(original, tmp_path / "a.safetensors")
    copy = load_weights(tmp_path / "a.safetensors", image_size=32)
    copy.dtype = "bfloat16"
    seen = [fingerprint(original)]
    assert fingerprint(copy) == seen[0]
    for change in {"pooling": "unit"}, {"std": (1, 1, 1)}:
        copy.config = dataclasses.replace(copy.config, **change)
        seen.append(fingerprint(copy))
    for variable in copy.blocks[0].bn.mean, copy.blocks[0].conv.bias:
        variable[...] += 1e-3
        seen.append(fingerprint(copy))
    assert len(set(seen)) == 5


def test_the_training_size_survives_a_resize_and_a_save(backbone, tmp_path):
    save_weights(backbone, tmp_path / "a.safetensors")
    save_weights(load_weights(tmp_path / "a.safetensors", image_size=56), tmp_path / "b.safetensors")
    again = load_weights(tmp_path / "b.safetensors")
    assert (again.config.image_size, again.trained_size) == (56, 28)


def test_an_export_is_read_back_from_a_bucket(backbone, tmp_path, monkeypatch):
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    save_weights(backbone, path := bucket.root / "a.safetensors", {"train": {"classes": ["a"]}})
    assert fingerprint(load_weights(path)) == fingerprint(backbone)
    assert read_training_splits(path) == {"train": {"classes": ["a"]}}
    assert len(list((tmp_path / "bucket-cache").rglob("a.safetensors"))) == 1


def test_damage_anywhere_in_an_export_is_named_or_harmless(tmp_path):
    backbone, path = random_backbone(BackboneConfig("conv4", widths=(2,))), tmp_path / "a.safetensors"
    save_weights(backbone, path)
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.choice(len(sound), 400, replace=False):
        content = bytearray(sound)
        content[place] = content[place] ^ 1 << rng.integers(8) if place % 5 else 0
        path.write_bytes(content)
        if content == sound:
            continue
        try:
            loaded = load_weights(path)
        except UserError as error:
            assert "a.safetensors" in str(error) and "\n" not in str(error)
        else:
            assert (loaded.config, fingerprint(loaded)) == (backbone.config, fingerprint(backbone))


def test_a_format_1_export_opens_without_checksums(backbone, tmp_path):
    config = {name: value for name, value in dataclasses.asdict(CONFIG).items() if name != "hidden"}
    metadata = {"fsljax": json.dumps({"format": 1, "config": config, "splits": {}})}
    safetensors.numpy.save_file(named_tensors(backbone), tmp_path / "a.safetensors", metadata)
    assert fingerprint(load_weights(tmp_path / "a.safetensors")) == fingerprint(backbone)


def test_bad_files_are_named(backbone, tmp_path):
    path = tmp_path / "a.safetensors"
    for metadata, message in [
        (None, "not an fsljax export"),
        ({"fsljax": '{"format": 99}'}, "newer than this fsljax"),
        ({"fsljax": "{"}, "damaged"),
    ]:
        safetensors.numpy.save_file(named_tensors(backbone), path, metadata)
        with pytest.raises(UserError, match=message):
            load_weights(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"Cannot read .*a\.safetensors"):
        load_weights(path)
    with pytest.raises(UserError, match=r"has no config\.json"):
        load_weights(tmp_path)
    with pytest.raises(UserError, match=r"must end in \.safetensors"):
        save_weights(backbone, tmp_path / "a.pth")
    with pytest.raises(UserError, match="Did you mean 'tiered'"):
        load_weights(path, dataset="teired")


@pytest.fixture
def server(backbone, tmp_path, monkeypatch):
    """Serves the model `lab/tiny`. It hangs up while `down` is set, and lists its `requests`."""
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
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", server.commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.down, server.commit = [], False, "a" * 40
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
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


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
