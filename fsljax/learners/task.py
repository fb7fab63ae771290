"""What a learner is shown: rows of images, and a task made of them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt8

from fsljax.methods.blocks import map_in_blocks
from fsljax.methods.sphere import unit

UNDECLARED: Any = None  # What a learner finds in place of something that its `Needs` does not ask for.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """One image a row. Outside a learner the arrays are NumPy's."""

    views: Float[Array, "row view dim"]
    features: Float[Array, "row dim"]  # The views pooled.
    boxes: Float[Array, "row view 4"]  # (x0, y0, x1, y1) from 0 to 1. NaN where a file does not say.
    real: Bool[Array, " row"]  # False for padding, which is zero throughout.
    readouts: tuple[Float[Array, "row _"], ...] = ()  # The backbone's layers, if `Needs` asks.
    pixels: UInt8[Array, "row size size 3"] = UNDECLARED  # RGB, of the first view, if `Needs` asks.

    @classmethod
    def of(cls, views: Any, boxes: Any = None, readouts: Any = (), pixels: Any = None) -> Self:
        if boxes is None:
            boxes = np.broadcast_to(np.float32(np.nan), (*views.shape[:2], 4))
        columns: Any = views, pool_views(views), boxes, np.ones(len(views), bool), tuple(readouts), pixels
        return cls(*columns)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        readouts = [arrays[f"readout{i}"] for i in range(sum(n.startswith("readout") for n in arrays))]
        return cls.of(arrays["vectors"], arrays.get("boxes"), readouts, arrays.get("pixels"))

    def arrays(self) -> dict[str, Any]:
        """As files hold them."""
        named = {"vectors": self.views, "boxes": self.boxes, "pixels": self.pixels}
        named |= {f"readout{i}": readout for i, readout in enumerate(self.readouts)}
        return {name: array for name, array in named.items() if array is not None}

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda x: x[rows], self)

    def joined(self, *others: Self) -> Self:
        return jax.tree.map(lambda *columns: np.concatenate(columns), self, *others)

    def only(self, kept: Bool[Array, " row"] | Literal[True]) -> Self:
        """The other rows become padding. A plain True lets XLA drop all later masking."""
        if kept is True:
            return dataclasses.replace(self, real=jnp.ones(len(self), bool))
        return jax.tree.map(lambda x: jnp.where(_along(kept, x), x, jnp.zeros((), x.dtype)), self)

    def mapped(self, function: Callable[[Float[Array, "*batch dim"]], Float[Array, "*batch new"]]) -> Self:
        """With `function` applied to every view and every pooled feature. Padding stays zero."""
        views, features = (
            jnp.where(_along(self.real, x), function(x), 0) for x in (self.views, self.features)
        )
        return dataclasses.replace(self, views=views, features=features)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """A labelled support. Classes may be of any size, and some of the `way` may have no row."""

    support: Rows
    labels: Int[Array, " row"]  # Sorted, but for the -1 of padding, which may lie anywhere.
    key: PRNGKeyArray
    query: Rows  # If `Needs` asks.
    way: int = dataclasses.field(metadata={"static": True})
    # Upper bounds on the classes' sizes, largest first: how many classes, and how many rows each.
    buckets: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    even: bool = dataclasses.field(metadata={"static": True})  # Classes of one size, and no padding.

    @property
    def onehot(self) -> Float[Array, "row way"]:
        return jax.nn.one_hot(self.labels, self.way, dtype=jnp.float32)

    @property
    def shots(self) -> Int[Array, " way"]:
        return self.class_sums(jnp.ones(len(self.labels), jnp.int32))

    @property
    def present(self) -> Bool[Array, " way"]:
        return self.shots > 0

    def class_sums(self, x: Shaped[Array, "row *shape"]) -> Shaped[Array, "way *shape"]:
        """`onehot.T @ x`, at a cost that does not grow with the way."""
        if self.even:
            return x.reshape(self.way, -1, *x.shape[1:]).sum(1)
        return jax.ops.segment_sum(x, self.labels, self.way)

    def class_means(self, x: Float[Array, "row *shape"]) -> Float[Array, "way *shape"]:
        return self.class_sums(x) / _along(jnp.maximum(self.shots, 1), x)

    def map_classes(
        self, function: Callable[[Float[Array, "shot view dim"], Bool[Array, " shot"]], Any], floats: int = 0
    ) -> Any:
        """`function(views, mask)` for each class, stacked. A class is padded only to those of like size.

        `floats` is the memory that one call takes, if that is much more than its input.
        """
        views, shots = self.support.views, self.shots
        if self.even:
            grouped = views.reshape(self.way, -1, *views.shape[1:])
            return map_in_blocks(function, (grouped, jnp.ones(grouped.shape[:2], bool)), floats)

        def gathered(rows: Array, mask: Array) -> Any:
            return function(jnp.where(mask[:, None, None], views[rows], 0), mask)

        order = jnp.argsort(jnp.where(self.labels < 0, self.way, self.labels))
        starts, by_size = shots.cumsum() - shots, jnp.argsort(-shots)
        results, done = [], 0
        for count, size in self.buckets:
            classes, places, done = by_size[done : done + count, None], jnp.arange(size), done + count
            inputs = order.take(starts[classes] + places, mode="clip"), places < shots[classes]
            results.append(map_in_blocks(gathered, inputs, max(floats, size * views[0].size)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[jnp.argsort(by_size)], *results)


def pool_views(x: Float[np.ndarray, "image view dim"]) -> Float[np.ndarray, "image dim"]:
    """The direction of the mean unit feature, at the views' mean length, since some transforms use length."""
    if x.shape[1] == 1:
        return x[:, 0]
    lengths = np.sqrt(np.einsum("ivd,ivd->iv", x, x))
    return unit(np.einsum("iv,ivd->id", 1 / np.maximum(lengths, 1e-12), x)) * lengths.mean(1, keepdims=True)


def _along(column: Array, x: Array) -> Array:
    return column.reshape(-1, *[1] * (x.ndim - 1))
