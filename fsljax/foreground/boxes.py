"""Foreground boxes as they are stored: by image name, and relative to the image's size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.weights import same_fingerprint


@dataclasses.dataclass(frozen=True)
class ForegroundBoxes:
    """Each image's top-scoring boxes, best first, with their foreground scores."""

    names: Sequence[str]
    boxes: Float[np.ndarray, "image k 4"]
    scores: Float[np.ndarray, "image k"]
    made_from: dict[str, Any]  # The settings, and the fingerprints of the inputs, that gave these boxes.

    def save(self, path: epath.PathLike) -> None:
        header = {"names": list(self.names), "made_from": self.made_from}
        storage.write_arrays(path, "boxes", header, boxes=self.boxes, scores=self.scores)

    @classmethod
    def load(cls, path: epath.PathLike, made_from: dict[str, Any] | None = None) -> "ForegroundBoxes":
        """Reads stored boxes. Raises `UserError` if they were made from other inputs than `made_from`."""
        header, arrays = storage.read_arrays(path, "boxes")
        changed = [
            name
            for name, value in (made_from or {}).items()
            if not same_fingerprint(header["made_from"].get(name), value)
        ]
        if changed:
            raise UserError(
                f"{path} was made from other {' and '.join(changed)} than this run now has. "
                "Use another --workdir, or move that file away to make it again."
            )
        return cls(header["names"], arrays["boxes"], arrays["scores"], header["made_from"])
