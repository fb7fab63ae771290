"""The layers of a vision transformer, computed as Hugging Face transformers computes them."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fsljax.models.backbone import BackboneConfig
from fsljax.models.layers import Linear, Map, ShapesOnly, TrainContext, normal, project_patches

# Any class token and registers, and then the patches. Tokens are shaped as a feature map of one row, so
# that they pass through a backbone's stages like any other map.
Tokens = Float[Array, "batch 1 token channel"]
Attention = Float[Array, "batch head token context"]
Activation = Callable[[Array], Array]


# `gelu` and `LayerNorm` are written out because the ONNX export recognises these exact expressions, and
# fuses each into one operator.
def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


def swiglu(x: Array) -> Array:
    gate, x = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * x


ACTIVATIONS: dict[str, Activation] = {"gelu": gelu, "gelu_tanh": jax.nn.gelu, "quick_gelu": quick_gelu}


class LayerNorm(nnx.Module):
    def __init__(self, channels: int, epsilon: float):
        self.scale, self.bias = nnx.Param(jnp.ones(channels)), nnx.Param(jnp.zeros(channels))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch channel"]) -> Float[Array, "*batch channel"]:
        y = x.astype(jnp.float32)
        y = y - y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * self.scale[...] + self.bias[...]).astype(x.dtype)


class Embedding(nnx.Module):
    """Projects an image's patches to tokens, adds position embeddings, and prepends any other tokens.

    The position embeddings are stored for `config.grid` patches a side, and are resized to fit the input.
    Registers (Darcet et al. 2024) are learnt tokens that follow the class token, and have no position.
    """

    def __init__(
        self, width: int, config: BackboneConfig, class_token: bool, norm: LayerNorm | None, *, rngs: nnx.Rngs
    ):
        def small(*shape: int) -> nnx.Param:
            drawn = not isinstance(rngs, ShapesOnly)
            return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape) if drawn else jnp.zeros(shape))

        self.patch, self.grid, self.antialias = config.patch, config.grid, config.antialias
        self.kernel, self.bias = small(self.patch, self.patch, 3, width), nnx.Param(jnp.zeros(width))
        self.token = small(1, 1, width) if class_token else None
        self.positions = small(1, int(class_token) + self.grid**2, width)
        self.registers = small(1, config.registers, width) if config.registers else None
        self.norm = norm

    def __call__(self, x: Map, train: TrainContext | None) -> Tokens:
        grid, rows, columns = self.grid, x.shape[1] // self.patch, x.shape[2] // self.patch
        x = project_patches(x, self.kernel[...])
        stored = self.positions[0, -(grid**2) :].reshape(grid, grid, -1)
        down, across = (bicubic(grid, side, self.antialias) for side in (rows, columns))
        positions = jnp.einsum("ri,cj,ijd->rcd", down, across, stored, precision="highest")
        x = x + (positions.reshape(rows * columns, -1) + self.bias[...]).astype(x.dtype)
        leading = [] if self.token is None else [self.token[...] + self.positions[0, :1]]
        if self.registers is not None:
            leading.append(self.registers[...])
        x = jnp.concatenate([*(tokens.astype(x.dtype).repeat(len(x), 0) for tokens in leading), x], 1)
        return (x if self.norm is None else self.norm(x))[:, None]


def bicubic(old: int, new: int, antialias: bool = False) -> Float[np.ndarray, "new old"]:
    """Returns the matrix of PyTorch's bicubic resize from `old` samples to `new`.

    With `antialias`, PyTorch takes Pillow's kernel, widens it when shrinking, and leaves out the taps beyond
    the border. Without, it takes a sharper kernel and repeats the border.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if antialias:
        weights = _cubic(np.abs(np.arange(old) - centres) / max(old / new, 1), a=-0.5)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    weights = _cubic(np.abs(taps - centres), a=-0.75)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Evaluates Keys's cubic kernel at the distances `d`."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))


class Attending(nnx.Module):
    """The multi-head attention and the MLP that `TransformerBlock` and `AttentionPool` have in common."""

    def __init__(
        self, width: int, hidden: int, heads: int, activation: Activation, epsilon: float, *, rngs: nnx.Rngs
    ):
        self.query, self.key, self.value, self.out = (Linear(width, width, rngs=rngs) for _ in range(4))
        self.norm2 = LayerNorm(width, epsilon)
        self.fc1 = Linear(width, 2 * hidden if activation is swiglu else hidden, rngs=rngs)
        self.fc2 = Linear(hidden, width, rngs=rngs)
        self.heads, self.activation = heads, activation

    def attend(self, x: Tokens, context: Tokens) -> Tokens:
        """Returns the output of multi-head attention, with queries from `x` and the rest from `context`."""
        mixed = self.attention(x, context).astype(x.dtype) @ self._split(self.value(context))
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))

    def attention(self, x: Tokens, context: Tokens) -> Attention:
        """Returns each head's attention weights, in float32."""
        query, key = self._split(self.query(x)), self._split(self.key(context))
        return jax.nn.softmax(((query * query.shape[-1] ** -0.5) @ key.mT).astype(jnp.float32))

    def mlp(self, x: Tokens) -> Tokens:
        return self.fc2(self.activation(self.fc1(self.norm2(x))))

    def _split(self, x: Tokens) -> Float[Array, "batch head token dim"]:
        return x.reshape(len(x), x.shape[2], self.heads, -1).swapaxes(1, 2)


class TransformerBlock(Attending):
    """A pre-norm transformer block. With `gains`, each residual branch is scaled by channel, as in DINOv2."""

    def __init__(
        self,
        width: int,
        hidden: int,
        heads: int,
        activation: Activation,
        epsilon: float,
        gains: bool,
        *,
        rngs: nnx.Rngs,
    ):
        super().__init__(width, hidden, heads, activation, epsilon, rngs=rngs)
        self.norm1 = LayerNorm(width, epsilon)
        self.gain1, self.gain2 = (nnx.Param(jnp.ones(width)) if gains else None for _ in range(2))

    def __call__(self, x: Tokens, train: TrainContext | None, keep: int | None = None) -> Tokens:
        """Applies the block. With `keep`, it returns only that many tokens, which still attend to all."""
        return self._forward(x, keep)

    @functools.partial(jax.jit, static_argnames="keep")  # All blocks then share one trace.
    def _forward(self, x: Tokens, keep: int | None) -> Tokens:
        y = self.norm1(x)
        return self.update(x[:, :, :keep], self.attend(y[:, :, :keep], y))

    def update(self, x: Tokens, attended: Tokens) -> Tokens:
        """Adds the attention's output to `x`, and then adds the MLP's output."""
        x = x + _scaled(attended, self.gain1)
        return x + _scaled(self.mlp(x), self.gain2)


class AttentionPool(Attending):
    """Pools the patches by attention from one learnt query token, the probe."""

    def __init__(
        self, width: int, hidden: int, heads: int, activation: Activation, epsilon: float, *, rngs: nnx.Rngs
    ):
        super().__init__(width, hidden, heads, activation, epsilon, rngs=rngs)
        self.probe = nnx.Param(normal(rngs, (1, 1, width)))

    def probes(self, patches: Tokens) -> Tokens:
        """Returns a copy of the probe for each image of the batch."""
        return jnp.broadcast_to(self.probe[...], patches[:, :, :1].shape)

    def __call__(self, patches: Tokens) -> Float[Array, "batch dim"]:
        x = self.attend(self.probes(patches), patches)
        return (x + self.mlp(x))[:, 0, 0]


def _scaled(x: Tokens, gain: nnx.Param | None) -> Tokens:
    return x if gain is None else gain[...].astype(x.dtype) * x
