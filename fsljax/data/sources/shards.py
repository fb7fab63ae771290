"""Reads the records of ArrayRecord shards, in which packs and TensorFlow Datasets keep their images."""

import bisect
import dataclasses
import itertools
import os
import zlib
from types import ModuleType
from typing import Any

import numpy as np
from etils import epath

from fsljax.core import storage, system
from fsljax.core.errors import DamagedFile, is_out_of_memory


def array_record() -> ModuleType:
    """Imports ArrayRecord's reader and writer, which Grain installs everywhere but on Windows."""
    try:
        from array_record.python import array_record_module
    except ModuleNotFoundError:
        system.refuse_on_windows("Packs and TensorFlow Datasets", "a folder of images")
    return array_record_module


@dataclasses.dataclass
class Shards:
    """The records of several shards, as one sequence.

    Each shard is opened on first use, and again after unpickling. A shard in a bucket is downloaded first, so
    that it costs one request and not one for each record.
    """

    counts: dict[epath.Path, int]  # The number of records in each shard.
    remedy: str  # What to do about a damaged shard, as a sentence.
    checksums: np.ndarray | None = None  # The CRC-32 of each record.
    version: str | None = None  # It changes whenever the content does. See `storage.local_copy`.

    def __post_init__(self) -> None:
        self._paths = list(self.counts)
        self._starts = [0, *itertools.accumulate(self.counts.values())]
        self._open: dict[int, tuple[os.PathLike, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]  # Checks the bounds and resolves a negative index.
        shard = bisect.bisect_right(self._starts, index) - 1
        file, reader = self._open.get(shard) or self._open.setdefault(shard, self._opened(shard))
        try:
            (content,) = reader.read([index - self._starts[shard]])
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise self._fault(shard, file) from error
        if self.checksums is not None and zlib.crc32(content) != self.checksums[index]:
            raise self._fault(shard, file)  # ArrayRecord's own hashes accept an intact shard of another pack.
        return content

    def _opened(self, shard: int) -> tuple[os.PathLike, Any]:
        open_reader = array_record().ArrayRecordReader
        path = self._paths[shard]
        file = storage.local_copy(path, self.version)
        reader = open_reader(str(file), "readahead_buffer_size:0", file_reader_buffer_size=2**15)
        if not reader.ok() or reader.num_records() != self.counts[path]:
            raise self._fault(shard, file)
        return file, reader

    def _fault(self, shard: int, file: os.PathLike) -> DamagedFile:
        """Returns the error for a damaged shard. A downloaded copy is removed, so that a retry fetches it."""
        path = self._paths[shard]
        self._open.pop(shard, None)
        # ArrayRecord reports a refusal or a dropped mount as it reports damage. This raises for those.
        storage.read_bytes(file, 1)
        if not storage.in_bucket(path):
            return DamagedFile(f"The shard {path} is damaged. {self.remedy}")
        storage.remove(file)
        return DamagedFile(
            f"The shard {path} is damaged, or this host's copy was. Try again first. {self.remedy}"
        )
