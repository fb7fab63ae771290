"""Damage at random places gives the same answer, or one line that names the file."""

import json
import shutil

import numpy as np
import pytest

from fsljax.config import Config
from fsljax.core import settings, storage
from fsljax.core.errors import DamagedFile, UserError
from fsljax.data.sources import packed
from fsljax.runs import Run

CONTENT = {"protocol": {"seed": 10, "data": "café"}, "results": [{"accuracy": 57.6, "ci95": 1e-05}]}
# The first is larger than what zipfile reads ahead, so that a shrunken shape would stop short of its CRC.
ARRAYS = {"vectors": np.arange(1600, dtype=np.float32).reshape(50, 32), "labels": np.arange(50)}


def flips(content, places):
    for place in places:
        changed = bytearray(content)
        changed[place // 8] ^= 1 << place % 8
        yield bytes(changed)


def damage(content, count, seed=0):
    """Flipped bits, runs of NUL bytes and cuts. Half lie near the ends, with a format's structure."""
    rng, size = np.random.default_rng(seed), len(content)
    places = np.concatenate([rng.integers(size, size=count), rng.integers(-250, 250, count) % size])
    yield from flips(content, 8 * places + rng.integers(8, size=len(places)))
    for start in places[::8]:
        end = min(start + rng.integers(1, 200), size)
        yield content[:start] + bytes(end - start) + content[end:]
        yield content[:start]
    yield bytes(size)


def assert_noticed(file, read, versions):
    expected, original, refused = read(), file.read_bytes(), 0
    for version in versions:
        file.write_bytes(version)
        try:
            found = read()
        except UserError as error:
            assert str(file) in str(error) and "\n" not in str(error)
            refused += 1
        else:
            np.testing.assert_equal(found, expected)
    file.write_bytes(original)
    assert refused


def test_every_bit_of_a_json_file_with_its_version_and_checksum(tmp_path):
    storage.write_json(file := tmp_path / "results.json", CONTENT)
    assert storage.read_json(file) == {"format": 2, **CONTENT}
    content = file.read_bytes()
    assert_noticed(file, lambda: storage.read_json(file), flips(content, range(8 * len(content))))


def test_a_newer_format_is_told_from_a_flipped_version(tmp_path, monkeypatch):
    with pytest.raises(DamagedFile):
        storage.loads_with_checksum(
            storage.dumps_with_checksum(CONTENT).replace('"format": 2', '"format": 3'), "file"
        )
    with monkeypatch.context() as later:
        later.setattr(storage.formats, "FORMAT", 3)
        text = storage.dumps_with_checksum(CONTENT)
    with pytest.raises(UserError, match="file has format 3, newer"):
        storage.loads_with_checksum(text, "file")


@pytest.mark.parametrize("name", ["config.json", "data.json"])
def test_a_runs_own_files(tmp_path, name):
    run, file = Run(tmp_path), tmp_path / name
    with run.claimed(Config(), {"path": "scenes", "splits": {"test": {"classes": ["a", "b"]}}}):
        stored = json.loads(file.read_text())
    lacking = [json.dumps({k: v for k, v in stored.items() if k != key}).encode() for key in stored]
    read = run.config if name == "config.json" else run.data
    assert_noticed(file, read, [*damage(file.read_bytes(), 100), *lacking])


def test_a_format_1_config_never_gives_a_traceback(tmp_path):
    """Without a checksum, a changed value cannot be noticed."""
    content = json.dumps({"format": 1, **settings.to_dict(Config())}, indent=1).encode()
    (tmp_path / "data.json").touch()
    for version in [*damage(content, 100), content.replace(b'"name"', b'"nbme"')]:
        (file := tmp_path / "config.json").write_bytes(version)
        try:
            Run(tmp_path).config()
        except UserError as error:
            assert str(file) in str(error)


def test_json_may_be_reformatted_and_edited_on_purpose(tmp_path):
    storage.write_json(file := tmp_path / "results.json", CONTENT)
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored, indent=4, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    assert storage.read_json(file)["protocol"] == CONTENT["protocol"]
    file.write_text(json.dumps(stored | {"results": []}))
    with pytest.raises(DamagedFile, match='set its "checksum" to null'):
        storage.read_json(file)
    file.write_text(json.dumps(stored | {"results": [], "checksum": None}))
    assert storage.read_json(file)["results"] == []


def test_format_1_opens_and_a_key_that_it_lacks_is_named(tmp_path):
    (file := tmp_path / "results.json").write_text(json.dumps({"format": 1, **CONTENT}))
    content = storage.read_json(file)
    assert content == {"format": 1, **CONTENT}
    with pytest.raises(DamagedFile, match=f"{file} is damaged: it lacks 'way'"):
        content["results"][0]["way"]
    np.savez(file := tmp_path / "old.npz", header='{"format": 1, "kind": "boxes"}', **ARRAYS)
    header, arrays = storage.read_arrays(file, "boxes")
    for part in header, arrays:
        with pytest.raises(DamagedFile, match=f"{file} is damaged: it lacks 'scores'"):
            part["scores"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_npz_file(tmp_path, version):
    file = tmp_path / "file.npz"
    if version == 1:
        np.savez(file, header='{"format": 1, "kind": "features"}', **ARRAYS)
    else:
        storage.write_arrays(file, "features", {}, **ARRAYS)
    expected = {"format": version, "kind": "features"}, ARRAYS
    np.testing.assert_equal(storage.read_arrays(file, "features"), expected)
    content = file.read_bytes()
    shape, directory = content.index(b"(50, 32)"), content.index(b"PK\x01\x02")
    places = [*range(8 * shape, 8 * shape + 64), *range(8 * directory, 8 * len(content), 3)]
    versions = [*damage(content, 100), *flips(content, places)]
    assert_noticed(file, lambda: storage.read_arrays(file, "features"), versions)


@pytest.mark.parametrize("change", [lambda a: a + 1, lambda a: a.T, lambda a: a.view(np.int32), None])
def test_an_array_that_changed_or_went_inside_a_sound_zip_file(tmp_path, change):
    storage.write_arrays(file := tmp_path / "file.npz", "features", {}, **ARRAYS)
    with np.load(file) as stored:
        arrays = dict(stored)
    vectors = arrays.pop("vectors")
    np.savez(file, **arrays, **({"vectors": change(vectors)} if change else {}))
    with pytest.raises(DamagedFile, match=f"{file} is damaged.*'vectors'"):
        storage.read_arrays(file, "features")


def unpacked(root):
    images = packed.read(storage.locate(root)).splits["all"]
    return [images.records[index] for index in range(len(images))], images.names, images.labels, images.sizes


@pytest.mark.parametrize("name", [packed.INDEX, "all-00001.array_record"])
def test_a_pack(pack, tmp_path, name):
    root = tmp_path / "pack"
    assert pack(root) == unpacked(root)[0]
    content = (root / name).read_bytes()
    filled = np.flatnonzero(np.frombuffer(content, np.uint8))  # A small shard is mostly padding.
    places = 8 * np.random.default_rng(0).choice(filled, 100) + np.arange(100) % 8
    assert_noticed(root / name, lambda: unpacked(root), [*damage(content, 30), *flips(content, places)])


def test_a_sound_shard_in_anothers_place(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "SHARD_BYTES", 1)
    pack(root := tmp_path / "pack")
    shutil.copy(root / "all-00000.array_record", root / "all-00001.array_record")
    with pytest.raises(DamagedFile, match="all-00001"):
        unpacked(root)
