"""The text encoders against those of transformers, from a text to its feature."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fsljax.core.errors import UserError
from fsljax.weights.text_models import has_text_encoder, load_text_model
from tests.models.reference import torch
from tests.weights.oracle import scrambled

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "photo", "of", "</s>"]
END, LENGTH = WORDS.index("</s>"), 6
TOWER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24}
TEXT = TOWER | {"vocab_size": len(WORDS), "max_position_embeddings": LENGTH, "eos_token_id": END}
VISION = TOWER | {"patch_size": 8, "image_size": 32}


def write_model(folder, name="SiglipModel", text=None, **settings):
    """Saves a small random model, with a tokenizer that knows a few words."""
    kind = getattr(pytest.importorskip("transformers"), name)
    model = scrambled(
        kind(kind.config_class(text_config=TEXT | (text or {}), vision_config=VISION, **settings))
    )
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("SiglipModel", {}, {}),
        ("CLIPModel", {}, {"projection_dim": 12}),
        ("CLIPModel", {"hidden_act": "gelu", "layer_norm_eps": 0.1}, {"projection_dim": 12}),
    ],
)
def test_text_features_equal_those_of_transformers(name, text, settings, tmp_path):
    model = write_model(tmp_path, name, text, **settings)
    texts = ["Cat", "a photo of a dog cat dog", "a zebra"]  # Padded, cut, and with an unknown word.
    tokens = torch.tensor([[3, *[END] * 5], [2, 5, 6, 2, 4, END], [2, 1, *[END] * 4]])
    expected = model(input_ids=tokens, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds.numpy()
    ours = load_text_model(tmp_path)
    np.testing.assert_allclose(ours(texts), expected, atol=1e-5)
    assert ours.logit_scale == pytest.approx(model.logit_scale.exp().item())


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    write_model(tmp_path)
    assert has_text_encoder(tmp_path)
    assert not has_text_encoder(tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="as a tokenizer"):
        load_text_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_text_model(tmp_path)
