"""Reads the text encoder and the tokenizer of a SigLIP or CLIP model that transformers has saved."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.methods.sphere import unit
from fsljax.models.layers import ShapesOnly
from fsljax.models.text import TextConfig, TextEncoder
from fsljax.weights import hub, hub_models, model_files, names
from fsljax.weights.model_files import CONFIG, TOKENIZER
from fsljax.weights.preprocessing import Settings
from fsljax.weights.tensors import Tensors, fill

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BATCH = 2  # So few texts at a time keep a CPU busy, and waste little on padding.


class TextModelType(NamedTuple):
    """Describes the text encoder of one `model_type` of transformers."""

    causal: bool
    projection: str  # The name of its last layer.
    defaults: Settings  # transformers' defaults, which a config may leave out.


_TYPES = {
    "siglip": TextModelType(
        causal=False,
        projection="text_model.head",
        defaults={"num_attention_heads": 12, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "clip": TextModelType(
        causal=True,
        projection="text_projection",
        defaults={"num_attention_heads": 8, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"},
    ),
}
_RULES: list[names.RenameRule] = [
    (r"^\.?tokens", "embeddings.token_embedding.weight"),
    (r"^\.?positions", "embeddings.position_embedding.weight"),
    ("^norm", "final"),
    *names.SIGLIP,
    ("^final", "final_layer_norm"),
    ("^(?!projection)", "text_model."),
]


@dataclasses.dataclass(frozen=True, eq=False)
class TextModel:
    """A tokenizer and a text encoder. Calling it embeds texts."""

    tokenizer: "Tokenizer"
    encoder: TextEncoder
    logit_scale: float  # The model's own factor from an image's cosine with a text to a logit.

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "text dim"]:
        """Returns the feature of each text, at unit length."""
        # All of these models were trained on lower case, which the tokenizer of SigLIP 2 does not enforce.
        encoded = self.tokenizer.encode_batch([*map(str.lower, texts), *[""] * (-len(texts) % _BATCH)])
        tokens = np.array([text.ids for text in encoded], np.int32)
        lengths = np.array([sum(text.attention_mask) for text in encoded], np.int32)
        features = []
        with progress("Embedding the names", len(texts), "texts") as advance:
            for start in range(0, len(texts), _BATCH):
                batch = slice(start, start + _BATCH)
                features.append(np.asarray(_encode(self.encoder, tokens[batch], lengths[batch])))
                advance(len(texts[batch]))
        return unit(np.concatenate(features)[: len(texts)])


@jax.jit
def _encode(encoder: TextEncoder, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return encoder(tokens, lengths)


def has_text_encoder(source: str | os.PathLike[str]) -> bool:
    """Returns whether `source`, which `load_weights` accepts, is a model that also reads text."""
    folder = _folder(source)
    return (
        storage.is_dir(folder) and model_files.optional_settings(folder / CONFIG).get("model_type") in _TYPES
    )


def find_tokenizer(source: str | os.PathLike[str]) -> epath.Path:
    """Returns the file of a model's tokenizer, which is downloaded if need be."""
    folder = _folder(source)
    if hub.is_name(source):
        hub.download_file(os.fspath(source), TOKENIZER, commit=folder.name)
    if not storage.exists(folder / TOKENIZER):
        raise UserError(
            f"{source} has no {TOKENIZER}, which class names need. Copy the model's whole folder."
        )
    return folder / TOKENIZER


def load_text_model(source: str | os.PathLike[str]) -> TextModel:
    """Loads the text side of a model for which `has_text_encoder` is true."""
    name, folder = os.fspath(source), _folder(source)
    settings = model_files.read_settings(folder / CONFIG)
    kind = _TYPES[settings["model_type"]]
    weights = model_files.find_weights(folder, name)
    tensors = model_files.read_entries(weights, skip="vision_model.")[""]

    def misfit(reason: str) -> UserError:
        return UserError(f"{name} does not hold the text encoder that its {CONFIG} describes: {reason}.")

    try:
        config = _config(settings, kind, tensors)
        logit_scale = float(np.exp(tensors["logit_scale"].astype(np.float32)).item())
    except KeyError as error:
        raise misfit(f"fsljax finds no {error}") from error
    # CLIP's projection has no bias.
    tensors.setdefault(f"{kind.projection}.bias", np.zeros(config.dim, np.float32))
    encoder = nnx.eval_shape(lambda: TextEncoder(config, rngs=ShapesOnly(0)))
    fill(encoder, tensors, [*_RULES, ("^projection", kind.projection)], source=name, misfit=misfit)
    return TextModel(_tokenizer(find_tokenizer(source), config), encoder, logit_scale)


def _folder(source: str | os.PathLike[str]) -> epath.Path:
    return storage.locate(hub.download(os.fspath(source)) if hub.is_name(source) else source)


def _config(settings: Settings, kind: TextModelType, tensors: Tensors) -> TextConfig:
    """Reads the sizes from the tensors, and the rest from the settings."""
    text = kind.defaults | (settings.get("text_config_dict") or settings.get("text_config") or {})
    vocabulary, width = tensors["text_model.embeddings.token_embedding.weight"].shape
    return TextConfig(
        vocabulary=vocabulary,
        length=len(tensors["text_model.embeddings.position_embedding.weight"]),
        width=width,
        hidden=len(tensors["text_model.encoder.layers.0.mlp.fc1.weight"]),
        depth=sum(name.startswith("text_model.") and name.endswith("fc1.weight") for name in tensors),
        heads=text["num_attention_heads"],
        activation=hub_models.ACTIVATIONS[text["hidden_act"]],
        epsilon=text["layer_norm_eps"],
        dim=len(tensors[f"{kind.projection}.weight"]),
        causal=kind.causal,
    )


def _tokenizer(path: epath.Path, config: TextConfig) -> "Tokenizer":
    """Reads a tokenizer, and sets it to cut and pad every text to the encoder's length."""
    from tokenizers import Tokenizer

    content = storage.read_bytes(path)
    try:
        tokenizer = Tokenizer.from_buffer(content)
    except ValueError as error:
        raise UserError(f"Cannot read {path} as a tokenizer ({error}). Is it a whole copy?") from error
    if tokenizer.get_vocab_size() > config.vocabulary:
        raise UserError(f"{path} has more tokens than the model beside it. Copy the model's own tokenizer.")
    # SigLIP pads with its end-of-text token. SigLIP 2 has a token for padding, and names it in this file.
    padding = tokenizer.padding["pad_id"] if tokenizer.padding else tokenizer.encode("").ids[-1]
    tokenizer.enable_truncation(config.length)
    tokenizer.enable_padding(length=config.length, pad_id=padding)
    return tokenizer
