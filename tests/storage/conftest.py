import pytest

from fsljax.data.sources import open_dataset, packed


@pytest.fixture
def pack(make_folders, tmp_path, monkeypatch):
    """Packs twelve images in several shards, and returns the bytes of each."""
    monkeypatch.setattr(packed, "SHARD_BYTES", 4000)

    def write(out, seed=0):
        root = make_folders(tmp_path / f"images{seed}", {"a": 6, "b": 6}, seed)
        dataset = open_dataset(str(root))
        packed.pack(dataset, out)
        return [(root / name).read_bytes() for name in dataset.splits["all"].names]

    return write
