"""A stage's figures, as lines of the run's `metrics.jsonl` and as TensorBoard events."""

import json
from typing import Any

from etils import epath

from fsljax.core import sharding, storage


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    file = run / "metrics.jsonl"
    # Whatever follows the last newline was cut short by a kill.
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


class MetricsLog:
    """Only the leading host writes. Lines from after the step that is resumed from are dropped."""

    def __init__(self, run: epath.Path, stage: str, resumed_step: int):
        self.file, self.stage, self.board = run / "metrics.jsonl", stage, None
        self.lines: list[str] = []
        if sharding.is_leader():
            import tensorboardX

            kept = (
                line for line in read_metrics(run) if line["stage"] != stage or line["step"] <= resumed_step
            )
            self.lines = [json.dumps(line) + "\n" for line in kept]
            storage.write_bytes(self.file, "".join(self.lines).encode())
            self.board = tensorboardX.SummaryWriter(
                str(run / "tensorboard" / stage), purge_step=resumed_step + 1
            )

    def write(self, step: int, figures: dict[str, float]) -> None:
        if self.board:
            self.lines.append(
                json.dumps({"format": storage.FORMAT, "stage": self.stage, "step": step, **figures}) + "\n"
            )
            if not storage.in_bucket(self.file):
                with self.file.open("a") as file:
                    file.write(self.lines[-1])
            for name, value in figures.items():
                self.board.add_scalar(name, value, step)

    def flush(self) -> None:
        """Before each checkpoint. An object in a bucket cannot be appended to, so it is written whole."""
        if self.board:
            self.board.flush()
            if storage.in_bucket(self.file):
                storage.write_bytes(self.file, "".join(self.lines).encode())

    def close(self) -> None:
        if self.board:
            self.board.close()
