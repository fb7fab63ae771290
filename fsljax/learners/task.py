"""The inputs of a learner: the features of a set of images (`Rows`), and a few-shot task (`Task`)."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt8

from fsljax.methods.blocks import map_in_blocks
from fsljax.methods.sphere import unit

# The value of an input that a learner's `Needs` does not ask for. It is typed as `Any`, so that a learner
# that does ask for the input need not check for None.
UNDECLARED: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The embeddings of a set of images, with one image in each row of every array.

    A view is one crop of an image. The arrays are JAX's inside a learner, and NumPy's elsewhere.
    """

    views: Float[Array, "row view dim"]  # The feature of each view.
    features: Float[Array, "row dim"]  # One feature for each image, pooled over its views.
    boxes: Float[Array, "row view 4"]  # Each view's (x0, y0, x1, y1), from 0 to 1. NaN if unknown.
    real: Bool[Array, " row"]  # The padding mask: True for an image, False for a row of zeros.
    # If `Needs` asks: features from several layers, with the backbone's output feature last.
    readouts: tuple[Float[Array, "row _"], ...] = ()
    pixels: UInt8[Array, "row size size 3"] = UNDECLARED  # If `Needs` asks: the first view, in RGB.

    @classmethod
    def of(cls, views: Any, boxes: Any = None, readouts: Any = (), pixels: Any = None) -> Self:
        """Builds unpadded rows from the features of each image's views, and pools those features."""
        if boxes is None:
            boxes = np.broadcast_to(np.float32(np.nan), (*views.shape[:2], 4))
        # The fields are annotated as JAX arrays, but outside a learner they hold NumPy's.
        features: Any = pool_views(views)
        real: Any = np.ones(len(views), bool)
        return cls(
            views=views, features=features, boxes=boxes, real=real, readouts=tuple(readouts), pixels=pixels
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuilds rows from the named arrays that `arrays` returns."""
        readouts = [arrays[f"readout{i}"] for i in range(sum(n.startswith("readout") for n in arrays))]
        return cls.of(arrays["vectors"], arrays.get("boxes"), readouts, arrays.get("pixels"))

    @property
    def untransformed(self) -> Float[Array, "row dim"]:
        """The backbone's output feature, as it was before any transform. It needs the readouts."""
        return self.readouts[-1]

    @property
    def intermediate(self) -> tuple[Float[Array, "row _"], ...]:
        """The readouts other than the output feature."""
        return self.readouts[:-1]

    def arrays(self) -> dict[str, Any]:
        """Returns the arrays under the names that files store them by."""
        named = {"vectors": self.views, "boxes": self.boxes, "pixels": self.pixels}
        named |= {f"readout{i}": readout for i, readout in enumerate(self.readouts)}
        return {name: array for name, array in named.items() if array is not None}

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda x: x[rows], self)

    def joined(self, *others: Self) -> Self:
        """Returns these rows followed by those of `others`, as NumPy arrays."""
        return jax.tree.map(lambda *columns: np.concatenate(columns), self, *others)

    def only(self, kept: Bool[Array, " row"] | Literal[True]) -> Self:
        """Returns a copy in which the rows where `kept` is False have become padding.

        A Python `True` marks every row as real with a constant mask, which lets XLA drop all later masking.
        """
        if kept is True:
            return dataclasses.replace(self, real=jnp.ones(len(self), bool))
        return jax.tree.map(lambda x: jnp.where(_along(kept, x), x, jnp.zeros((), x.dtype)), self)

    def mapped(self, function: Callable[[Float[Array, "*batch dim"]], Float[Array, "*batch new"]]) -> Self:
        """Applies `function` to the feature of every view and to every pooled feature.

        Padding stays zero, and the readouts do not change.
        """
        views, features = (
            jnp.where(_along(self.real, x), function(x), 0) for x in (self.views, self.features)
        )
        return dataclasses.replace(self, views=views, features=features)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """One few-shot task: a labelled support set and, for a transductive method, the queries.

    Classes may have any number of rows. `way` counts classes of padding too, which have none.
    """

    support: Rows
    labels: Int[Array, " row"]  # In ascending order, except that padding is -1 and may lie anywhere.
    key: PRNGKeyArray
    query: Rows  # None unless `Needs` asks for the queries.
    way: int = dataclasses.field(metadata={"static": True})
    # Pairs of (number of classes, most rows in each), with the largest classes first. See `driver.TaskShape`.
    buckets: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    # True if all classes have the same size and there is no padding.
    even: bool = dataclasses.field(metadata={"static": True})

    @property
    def onehot(self) -> Float[Array, "row way"]:
        return jax.nn.one_hot(self.labels, self.way, dtype=jnp.float32)

    @property
    def shots(self) -> Int[Array, " way"]:
        """The number of support rows in each class."""
        return self.class_sums(jnp.ones(len(self.labels), jnp.int32))

    @property
    def present(self) -> Bool[Array, " way"]:
        """Whether each class has at least one support row."""
        return self.shots > 0

    def class_sums(self, x: Shaped[Array, "row *shape"]) -> Shaped[Array, "way *shape"]:
        """Sums `x` over each class's rows. Unlike `onehot.T @ x`, its cost does not grow with the way."""
        if self.even:
            return x.reshape(self.way, -1, *x.shape[1:]).sum(1)
        return jax.ops.segment_sum(x, self.labels, self.way)

    def class_means(self, x: Float[Array, "row *shape"]) -> Float[Array, "way *shape"]:
        return self.class_sums(x) / _along(jnp.maximum(self.shots, 1), x)

    def map_classes(
        self, function: Callable[[Float[Array, "shot view dim"], Bool[Array, " shot"]], Any], floats: int = 0
    ) -> Any:
        """Calls `function(views, mask)` on the support rows of each class, and stacks the results.

        `mask` marks the real rows. A class is padded to the size of its bucket, and not to that of the
        largest class. Give `floats`, the number of floats that one call holds in memory, if that is much more
        than the size of its input.
        """
        views, shots = self.support.views, self.shots
        if self.even:
            grouped = views.reshape(self.way, -1, *views.shape[1:])
            return map_in_blocks(function, (grouped, jnp.ones(grouped.shape[:2], bool)), floats)

        def gathered(rows: Array, mask: Array) -> Any:
            return function(jnp.where(mask[:, None, None], views[rows], 0), mask)

        # `order` lists the rows class by class, with the padding last. Class c begins at `starts[c]`.
        order = jnp.argsort(jnp.where(self.labels < 0, self.way, self.labels))
        starts = shots.cumsum() - shots
        by_size = jnp.argsort(-shots)
        results, done = [], 0
        for count, size in self.buckets:
            classes = by_size[done : done + count, None]
            offsets = jnp.arange(size)
            rows = order.take(starts[classes] + offsets, mode="clip")
            mask = offsets < shots[classes]
            results.append(map_in_blocks(gathered, (rows, mask), max(floats, size * views[0].size)))
            done += count
        # The results come in order of class size, and must be returned in order of label.
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[jnp.argsort(by_size)], *results)


def pool_views(x: Float[np.ndarray, "image view dim"]) -> Float[np.ndarray, "image dim"]:
    """Pools each image's views into one feature.

    The result has the direction of the mean of the unit features. It has the views' mean length, because some
    transforms use a feature's length.
    """
    if x.shape[1] == 1:
        return x[:, 0]
    lengths = np.sqrt(np.einsum("ivd,ivd->iv", x, x))
    return unit(np.einsum("iv,ivd->id", 1 / np.maximum(lengths, 1e-12), x)) * lengths.mean(1, keepdims=True)


def _along(column: Array, x: Array) -> Array:
    """Reshapes `column`, which has one value for each row, so that it broadcasts against `x`."""
    return column.reshape(-1, *[1] * (x.ndim - 1))
