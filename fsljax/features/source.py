"""The one interface between evaluation and whatever supplies its features."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from etils import epath
from jaxtyping import Int

from fsljax.data.episodes import Episodes
from fsljax.features.method import Method
from fsljax.models import Backbone

if TYPE_CHECKING:
    from fsljax.features.stored import Features


class UsedViews(NamedTuple):
    """The views that a method really gets from a source, which may differ from those that it names."""

    settings: dict[str, Any]
    precision: str | None  # The type that the backbone computed in. None if a file does not record it.


class FeatureSource(Protocol):
    """Labelled images, and a way to get their features.

    `Extractor` embeds images on demand, and `Features` holds features that were made before.
    """

    @property
    def name(self) -> str:
        """What messages call these images."""

    @property
    def labels(self) -> Int[np.ndarray, " image"]: ...

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def names(self) -> Sequence[str]:
        """The images' names. This is empty if they are not known."""

    @property
    def digests(self) -> np.ndarray | None:
        """A hash of each image's content, where known."""

    @property
    def copies(self) -> np.ndarray:
        """A value for each image, which is equal for exact copies of one image."""

    @property
    def groups(self) -> np.ndarray | None:
        """A value for each image, which is equal for near copies and for frames of one clip, where known."""

    @property
    def dim(self) -> int: ...

    @property
    def backbone(self) -> Backbone | None:
        """The network that makes the features, if it is at hand."""

    @property
    def origin(self) -> Mapping[str, Any]:
        """What made the features, where known: `backbone`, `weights` (its fingerprint), `image_size`..."""

    @property
    def fingerprint(self) -> str: ...

    def check(self, method: Method) -> None:
        """Raises `UserError` unless the source can supply the views, readouts and pixels of `method`."""

    def for_episodes(
        self, methods: Sequence[Method], drawn: Sequence[Episodes], seed: Sequence[int]
    ) -> Iterator[tuple[Method, "Features", Episodes]]:
        """Yields each method with its features and each set of episodes, which then index those features."""

    def views_used(self, method: Method) -> UsedViews: ...

    def as_bank(self) -> "Features":
        """Returns the features of all images, as a bank of base classes holds them."""

    def take(self, rows: Int[np.ndarray, " row"], name: str) -> "FeatureSource":
        """Returns a source of the images at `rows`, which messages call `name`."""

    def ignoring_near_copies(self) -> "FeatureSource":
        """Returns a source of the same images, in which only exact copies share a group."""

    def cached_in(self, folder: epath.Path) -> "FeatureSource":
        """Returns a source that keeps whatever it embeds in `folder`, and reuses what it finds there."""
