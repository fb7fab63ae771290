"""DINOv2's vision transformer (Oquab et al. 2023), computed as Hugging Face transformers does."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.errors import UserError
from fsljax.models.backbone import Backbone, BackboneConfig, Pixels, Stage
from fsljax.models.layers import Linear, Map, Train

# The class token, then the patches. As a map of one row, they pass through stages like any other map.
Tokens = Float[Array, "batch 1 token channel"]


class LayerNorm(nnx.Module):
    epsilon = 1e-6

    def __init__(self, channels: int):
        self.scale, self.bias = nnx.Param(jnp.ones(channels)), nnx.Param(jnp.zeros(channels))

    def __call__(self, x: Tokens) -> Tokens:
        y = x.astype(jnp.float32)
        y = y - y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * self.scale[...] + self.bias[...]).astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, width: int, patch: int, grid: int, *, rngs: nnx.Rngs):
        def small(*shape: int) -> nnx.Param:
            return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape))

        self.kernel, self.bias = small(patch, patch, 3, width), nnx.Param(jnp.zeros(width))
        self.token, self.positions = small(1, 1, width), small(1, 1 + grid**2, width)
        self.patch, self.grid = patch, grid

    def __call__(self, x: Map, train: Train | None) -> Tokens:
        patch, grid = self.patch, self.grid
        batch, rows, columns = len(x), x.shape[1] // patch, x.shape[2] // patch
        # Pixels past the last whole patch are dropped, as transformers' strided convolution drops them.
        x = x[:, : rows * patch, : columns * patch].reshape(batch, rows, patch, columns, patch * 3)
        x = x.swapaxes(2, 3).reshape(batch, rows * columns, -1)
        x = x @ self.kernel[...].reshape(x.shape[-1], -1).astype(x.dtype)
        first, stored = self.positions[0, :1], self.positions[0, 1:].reshape(grid, grid, -1)
        positions = jnp.einsum(
            "ri,cj,ijd->rcd", bicubic(grid, rows), bicubic(grid, columns), stored, precision="highest"
        )
        x = x + (positions.reshape(rows * columns, -1) + self.bias[...]).astype(x.dtype)
        token = (self.token[...] + first).astype(x.dtype).repeat(batch, 0)
        return jnp.concatenate([token, x], 1)[:, None]


def bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's bicubic resize as a matrix. `jax.image.resize` has another kernel and another border."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, swiglu: bool, *, rngs: nnx.Rngs):
        self.norm1, self.norm2 = LayerNorm(width), LayerNorm(width)
        self.query, self.key, self.value, self.out = (Linear(width, width, rngs=rngs) for _ in range(4))
        hidden = 8 * math.ceil(8 * width // 3 / 8) if swiglu else 4 * width
        self.fc1 = Linear(width, 2 * hidden if swiglu else hidden, rngs=rngs)
        self.fc2 = Linear(hidden, width, rngs=rngs)
        self.gain1, self.gain2 = nnx.Param(jnp.ones(width)), nnx.Param(jnp.ones(width))
        self.heads, self.swiglu = heads, swiglu

    def __call__(self, x: Tokens, train: Train | None, keep: int | None = None) -> Tokens:
        """Computes only the first `keep` tokens, which still attend to all."""
        y = self.norm1(x)
        x = x[:, :, :keep] + self.gain1[...].astype(x.dtype) * self.attend(y[:, :, :keep], y)
        y = self.fc1(self.norm2(x))
        if self.swiglu:
            gate, y = jnp.split(y, 2, -1)
            y = jax.nn.silu(gate) * y
        else:
            y = 0.5 * y * (1 + jax.lax.erf(y * math.sqrt(0.5)))
        return x + self.gain2[...].astype(x.dtype) * self.fc2(y)

    def attend(self, x: Tokens, context: Tokens) -> Tokens:
        mixed = self.attention(x, context).astype(x.dtype) @ self._split(self.value(context))
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))

    def attention(self, x: Tokens, context: Tokens) -> Float[Array, "batch head token context"]:
        query, key = self._split(self.query(x)), self._split(self.key(context))
        return jax.nn.softmax(((query * query.shape[-1] ** -0.5) @ key.mT).astype(jnp.float32))

    def _split(self, x: Tokens) -> Float[Array, "batch head token dim"]:
        return x.reshape(len(x), x.shape[2], self.heads, -1).swapaxes(1, 2)


class DinoV2(Backbone):
    """`widths` has one entry for each block, and defaults to the small model's."""

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or (384,) * 12
        width, heads = widths[0], config.heads or max(widths[0] // 64, 1)
        if set(widths) != {width} or width % heads:
            raise UserError(f"dinov2 needs equal widths that its {heads} heads divide, not {widths}.")
        self.embedding = Embedding(width, config.patch, config.grid, rngs=rngs)
        self.blocks = nnx.List(Block(width, heads, config.swiglu, rngs=rngs) for _ in widths)
        self.norm = LayerNorm(width)
        self.channels, self.min_size, self.heads = width, config.patch, heads

    def stages(self) -> Sequence[Stage]:
        return [self.embedding, *self.blocks]

    def feature_map(self, pixels: Pixels, train: Train | None = None) -> Map:
        """The patch tokens. Pooling them does not give the class token: call the model for that."""
        rows, columns = (side // self.config.patch for side in pixels.shape[1:3])
        return self._tokens(pixels, train)[:, 0, 1:].reshape(len(pixels), rows, columns, -1)

    def __call__(self, pixels: Pixels, train: Train | None = None) -> Float[Array, "batch dim"]:
        if self.config.pooling != "token":
            return super().__call__(pixels, train)
        return self._tokens(pixels, train, keep=1)[:, 0, 0]

    def token_and_attention(
        self, pixels: Pixels
    ) -> tuple[Float[Array, "batch dim"], Float[Array, "batch patch"]]:
        """The class token, and its attention to each patch in the last block, as the mean over heads."""
        x, last = self.standardize(pixels), self.blocks[-1]
        for stage in self.stages()[:-1]:
            x = stage(x, None)
        y = last.norm1(x)
        attention = last.attention(y[:, :, :1], y)[:, :, 0, 1:].mean(1)
        return self.norm(last(x, None, keep=1).astype(jnp.float32))[:, 0, 0], attention

    def _tokens(self, pixels: Pixels, train: Train | None, keep: int | None = None) -> Tokens:
        mix = train.mix if train and train.mix else lambda x, site: x
        stages: list[Stage] = [*self.stages()[:-1], functools.partial(self.blocks[-1], keep=keep)]
        x = mix(self.standardize(pixels), 0)
        for site, stage in enumerate(stages, 1):
            x = mix(stage(x, train), site)
        return self.norm(x.astype(jnp.float32))
