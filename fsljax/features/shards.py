"""Keeps the finished parts of a long computation, so that it can resume after an interruption."""

import dataclasses
import hashlib
import json

import numpy as np
from etils import epath

from fsljax.core import sharding, storage

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ShardCache:
    """A folder of named arrays, which every host reads and the leader writes. With no folder, it is empty."""

    folder: epath.Path | None
    kind: str  # The kind that the files record, such as "feature shard".

    def read(self, name: str) -> Arrays | None:
        """Returns the shard of this name, or None if it has not been written."""
        if self.folder is None:
            return None
        file = self.folder / f"{name}.npz"
        if not sharding.broadcast_from_leader(storage.exists(file)):
            return None
        return storage.read_arrays(file, self.kind)[1]

    def write(self, name: str, arrays: Arrays) -> None:
        if self.folder is not None and sharding.is_leader():
            storage.write_arrays(self.folder / f"{name}.npz", self.kind, {}, **arrays)


def hash_of(inputs: object) -> str:
    """Returns a hash of JSON values. A shard is named by its inputs, so that only the same work reuses it."""
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
