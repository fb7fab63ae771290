"""Logs a run's metrics to its `metrics.jsonl` and to TensorBoard. A failed write never stops training."""

import json
import logging
import re
import struct
import threading
import time
from typing import Any

from etils import epath

from fsljax.core import sharding, storage
from fsljax.core.errors import DamagedFile

logger = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30
_REST_SECONDS = 1  # Cloud Storage allows an object one write a second.
_CLOSING_SECONDS = 10


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    """Returns the lines of a run's `metrics.jsonl`. Raises `DamagedFile` if any line is damaged."""
    file = run / "metrics.jsonl"
    lines, damaged = _read(file)
    if damaged:
        raise DamagedFile(f"{file} is damaged at line {damaged[0]}. Delete that line to use the rest.")
    return lines


class MetricsLog:
    """Writes a run's metrics, on the leading host only. What cannot be written is kept, and tried again.

    A local file is appended to at once. An object in a bucket cannot be appended to, so a background thread
    uploads the whole file.
    """

    def __init__(self, run: epath.Path):
        self._run = run
        self._metrics = run / "metrics.jsonl"
        self._uploading = storage.in_bucket(run)
        # The lines that the file held before this process. It is never overwritten until they have been read.
        self._earlier: list[dict[str, Any]] | None = None
        self._resumed: dict[str, int] = {}  # The step from which each stage resumed.
        self._content: dict[epath.Path, bytearray] = {}  # The bytes that this process adds to each file.
        self._stored: dict[epath.Path, int] = {}  # How many of those bytes each file is known to hold.
        self._failing: set[epath.Path] = set()  # Files whose last write failed, so that each warns once.
        self._leading = sharding.is_leader()
        self._closing = False
        self._wake = threading.Event()
        self._uploader = threading.Thread(target=self._upload, name="fsljax-logs", daemon=True)
        if self._uploading and self._leading:
            self._uploader.start()

    def begin(self, stage: str, resumed_step: int) -> None:
        """Starts the log of a stage, and drops the stage's old lines from after `resumed_step`."""
        if not self._leading:
            return
        self._stage = stage
        self._resumed[stage] = resumed_step
        self._events = self._run / "tensorboard" / stage / f"events.out.tfevents.{time.time():.6f}.fsljax"
        self._stored.pop(self._metrics, None)  # The next write then replaces the file, and does not append.
        restart = _event(step=resumed_step + 1, session_log={"status": "START"})
        self._add(b"", _event(file_version="brain.Event:2") + restart)

    def write(self, step: int, figures: dict[str, float]) -> None:
        if self._leading:
            line = {"stage": self._stage, "step": step, **figures}
            scalars = [{"tag": name, "simple_value": value} for name, value in figures.items()]
            self._add(_encode(line), _event(step=step, summary={"value": scalars}))

    def flush(self) -> None:
        """Starts an upload, and does not wait for it."""
        self._wake.set()

    def close(self) -> None:
        """Makes a last attempt to write everything, and warns if a file is still incomplete."""
        self._closing = True
        self._wake.set()
        if self._uploader.is_alive():
            self._uploader.join(_CLOSING_SECONDS)
        elif not self._uploading:
            self._store()
        behind = [file for file, content in self._content.items() if self._stored.get(file) != len(content)]
        if behind:
            logger.warning("%s lacks its last figures. Checkpoints and results are not affected.", behind[0])

    def _add(self, line: bytes, event: bytes) -> None:
        for file, more in (self._metrics, line), (self._events, event):
            self._content.setdefault(file, bytearray()).extend(more)
        if not self._uploading:
            self._store()

    def _upload(self) -> None:
        while True:
            self._wake.wait(_UPLOAD_SECONDS)
            self._wake.clear()
            last = self._closing
            self._store()
            if last:
                return
            time.sleep(_REST_SECONDS)

    def _store(self) -> None:
        """Writes what each file lacks. After a failed write, the next attempt rewrites the whole file."""
        for file, content in list(self._content.items()):
            size, stored = len(content), self._stored.get(file)
            if stored == size:
                continue
            try:
                if stored is None or self._uploading:
                    earlier = self._kept() if file == self._metrics else b""
                    storage.write_bytes(file, earlier + content[:size])
                else:
                    with file.open("ab") as opened:
                        opened.write(content[stored:size])
            except Exception as error:
                self._stored.pop(file, None)
                if file not in self._failing:
                    logger.warning("Training goes on, but %s could not be written: %s", file, error)
                self._failing.add(file)
            else:
                self._stored[file] = size
                self._failing.discard(file)

    def _kept(self) -> bytes:
        """Returns the file's earlier lines, except those after the step that their stage resumed from."""
        if self._earlier is None:
            self._earlier, damaged = _read(self._metrics)
            if damaged:
                logger.warning(
                    "%s is damaged: dropping line %s.", self._metrics, ", ".join(map(str, damaged[:5]))
                )
        return b"".join(
            _encode(line)
            for line in self._earlier
            if line["step"] <= self._resumed.get(line["stage"], line["step"])
        )


def _encode(line: dict[str, Any]) -> bytes:
    return storage.dumps_with_checksum(line).encode() + b"\n"


def _decode(text: bytes, file: epath.Path) -> dict[str, Any] | None:
    """Parses one line, or returns None if it is damaged. Without a checksum, only its form is checked."""
    try:
        line = storage.loads_with_checksum(text, file) if b'"checksum"' in text else json.loads(text)
    except ValueError:
        return None
    if not isinstance(line, dict):
        return None
    not_numeric = [name for name, value in line.items() if not isinstance(value, int | float)]
    if not_numeric == ["stage"] and isinstance(line["stage"], str) and "step" in line:
        return dict(line)
    return None


def _read(file: epath.Path) -> tuple[list[dict[str, Any]], list[int]]:
    """Returns the intact lines, parsed, and the line numbers of the damaged ones."""
    texts = storage.read_bytes(file).split(b"\n") if storage.exists(file) else [b""]
    # The text after the last newline is no damage if it is empty, or is a line that a killed process left
    # without its closing brace. The pattern matches the printable ASCII characters below "}".
    if re.fullmatch(rb"[ -|]*", texts[-1]):
        texts.pop()
    lines = [_decode(text, file) for text in texts]
    return [line for line in lines if line], [number for number, line in enumerate(lines, 1) if not line]


def _event(**fields: Any) -> bytes:
    """Encodes one record of a TensorBoard events file.

    tensorboardX's own writer is not used, because it blocks for ever after one failed write.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    content = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(content)), content
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
