import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.models import BACKBONES, BackboneConfig
from fsljax.models.layers import TrainContext

NARROW = {
    "convnext": (4, 4, 8, 8),
    "resnet18": (4, 4, 8, 8),
    "resnet50": (4, 8, 8, 8),
    "wrn28_10": (4, 6, 8),
    "dinov2": (8, 8),
}


def abstract(name, **fields):
    return nnx.eval_shape(lambda: BACKBONES[name](BackboneConfig(name, **fields), rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("name", "count", "dim"),
    [
        ("conv4", 113_088, 64),
        ("resnet12", 12_424_320, 640),
        ("resnet18", 11_176_512, 512),
        ("resnet34", 21_284_672, 512),
        ("resnet50", 23_508_032, 2048),
        ("resnet101", 42_500_160, 2048),
        ("convnext", 27_820_128, 768),
        ("wrn28_10", 36_472_784, 640),
        ("dinov2", 22_056_576 - 384, 384),  # Less the mask token, which only pre-training uses.
    ],
)
def test_parameter_counts_are_the_published_ones(name, count, dim):
    backbone = abstract(name)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(backbone, nnx.Param))) == count
    assert backbone.dim == dim


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [("resnet18", 84, 3), ("resnet50", 1, 1), ("wrn28_10", 84, 21), ("dinov2", 128, 9), ("convnext", 70, 2)],
)
def test_training_in_bfloat16_stays_in_it_until_the_feature_map(name, size, side):
    backbone, dtypes = abstract(name, widths=NARROW[name], dropout=0.1), {}
    backbone.dtype = "bfloat16"

    def note(x, site):
        dtypes[site] = x.dtype
        return x

    def run(model):
        return model.feature_map(jnp.zeros((2, size, size, 3)), TrainContext(jax.random.key(0), mix=note))

    out = nnx.eval_shape(run, backbone)
    assert (out.shape, out.dtype) == ((2, side, side, 8), jnp.float32)
    assert dtypes == dict.fromkeys(range(len(backbone.stages()) + 1), jnp.bfloat16)


def test_wrn_mixes_at_four_sites_before_its_last_norm_and_drops_out_only_in_training():
    graph, state = nnx.split(abstract("wrn28_10", widths=(4, 6, 8), dropout=0.5))
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: rng.uniform(-0.2 if x.ndim > 1 else 0, 0.2, x.shape).astype("f"), state)
    pixels = rng.random((2, 8, 8, 3), np.float32)

    @jax.jit
    def run(state, seed):
        model, seen = nnx.merge(graph, state), []
        out = model.feature_map(
            pixels,
            TrainContext(jax.random.key(seed, impl="unsafe_rbg"), mix=lambda x, site: seen.append(x) or x),
        )
        return out, seen

    out, seen = run(state, 0)
    assert [x.shape[1:] for x in seen] == [(8, 8, 3), (8, 8, 4), (4, 4, 6), (2, 2, 8)]
    assert np.min(seen[-1]) < 0 <= np.min(out)
    assert not np.allclose(run(state, 1)[0], out)
    assert "random" not in str(jax.make_jaxpr(lambda state: nnx.merge(graph, state)(pixels))(state))


@pytest.mark.parametrize(
    ("name", "widths"), [("resnet18", (8, 8)), ("wrn28_10", (8,) * 4), ("dinov2", (8, 16))]
)
def test_widths_that_do_not_fit_are_refused(name, widths):
    with pytest.raises(UserError, match=f"{name} needs .* widths"):
        abstract(name, widths=widths)


def test_config_survives_json():
    config = BackboneConfig("dinov2", widths=(8, 8), mean=(0.1, 0.2, 0.3), swiglu=True)
    restored = settings.from_dict(BackboneConfig, json.loads(json.dumps(dataclasses.asdict(config))))
    assert restored == config
    assert hash(restored) == hash(config)
    with pytest.raises(UserError, match="Did you mean 'widths'"):
        settings.from_dict(BackboneConfig, {"width": [8]})
