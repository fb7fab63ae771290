"""The text encoders of SigLIP and CLIP, which map a text to the space of their image encoder's features."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.models.attention import ACTIVATIONS, Attention, LayerNorm, Tokens, TransformerBlock
from fsljax.models.layers import Linear, normal


@dataclasses.dataclass(frozen=True)
class TextConfig:
    """Describes a text encoder."""

    vocabulary: int  # The number of different tokens.
    length: int  # The number of tokens that every text is cut or padded to.
    width: int
    hidden: int  # The width of the MLP.
    depth: int
    heads: int
    activation: str
    epsilon: float
    dim: int  # The length of the feature.
    causal: bool  # Whether a token attends only to itself and earlier tokens, as in CLIP.


class CausalBlock(TransformerBlock):
    """A transformer block in which no token attends to a later one."""

    def attention(self, x: Tokens, context: Tokens) -> Attention:
        query, key = self._split(self.query(x)), self._split(self.key(context))
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        return jax.nn.softmax(logits, where=jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool))


class TextEncoder(nnx.Module):
    """A transformer over a text's tokens. The feature is a projection of its output at one position."""

    def __init__(self, config: TextConfig, *, rngs: nnx.Rngs):
        width, activation = config.width, ACTIVATIONS[config.activation]
        block = CausalBlock if config.causal else TransformerBlock
        self.config = config
        self.tokens = nnx.Param(normal(rngs, (config.vocabulary, width)))
        self.positions = nnx.Param(normal(rngs, (config.length, width)))
        self.blocks = nnx.List(
            block(width, config.hidden, config.heads, activation, config.epsilon, gains=False, rngs=rngs)
            for _ in range(config.depth)
        )
        self.norm = LayerNorm(width, config.epsilon)
        self.projection = Linear(width, config.dim, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "text token"], lengths: Int[Array, " text"]
    ) -> Float[Array, "text dim"]:
        """Returns the features of padded texts. `lengths` counts each text's tokens without its padding.

        CLIP reads the feature at a text's own last token. SigLIP was trained to attend to the padding too,
        and reads the feature at the last position.
        """
        x = (self.tokens[...][tokens] + self.positions[...])[:, None]
        for block in self.blocks:
            x = block(x, None)
        last = x[jnp.arange(len(x)), 0, lengths - 1] if self.config.causal else x[:, 0, -1]
        return self.projection(self.norm(last))
