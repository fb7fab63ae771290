import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from experiments.common.view_flops import view_flops
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation import parse_method
from fsljax.features.flops import largest_size, pass_flops
from fsljax.models import BackboneConfig, build_backbone


def abstract(name, **settings):
    return nnx.eval_shape(lambda: build_backbone(BackboneConfig(name, **settings)))


def test_convolutions_match_a_hand_count():
    # The first layer has a fourth, empty input channel.
    multiply_adds = 20 * 20 * 9 * 4 * 6 + 10 * 10 * 9 * 6 * 10
    assert pass_flops(abstract("conv4", widths=(6, 10)), 20) == 2 * multiply_adds


def test_resnet18_has_its_well_known_cost():
    empty_channel = 112 * 112 * 49 * 64
    multiply_adds = pass_flops(abstract("resnet18"), 224) / 2 - empty_channel
    assert multiply_adds == pytest.approx(1.814e9, rel=1e-3)


def test_a_transformer_matches_a_hand_count_without_its_resized_positions():
    width, patches, tokens = 8, 9, 10
    backbone = abstract("dinov2", widths=(width, width), pooling="token", patch=4, grid=5)
    embedding = patches * 4 * 4 * 3 * width
    block = tokens * 12 * width**2 + 2 * tokens**2 * width
    last = tokens * 2 * width**2 + 10 * width**2 + 2 * tokens * width  # Only the class token is finished.
    assert pass_flops(backbone, 12) == 2 * (embedding + block + last)


@pytest.mark.parametrize("passes", [0.01, 0.3, 1, 2.5, 7])
def test_the_largest_size_is_that_of_a_full_search(passes):
    backbone = abstract("dinov2", widths=(8, 8), patch=7, grid=2, image_size=21)
    flops = passes * pass_flops(backbone, 21)
    affordable = [size for size in range(7, 64, 7) if pass_flops(backbone, size) <= flops]
    assert largest_size(backbone, flops) == max(affordable, default=0)


def test_a_view_costs_all_its_passes():
    backbone = abstract("conv4", widths=(6, 10), image_size=20)
    images = survey(ImageSet.build(["a", "b"], ["x", "y"], [np.zeros((9, 9, 3), np.uint8)] * 2))
    for text, passes in ("center", 1), ("whole:precision=bfloat16", 1), ("soc", 7), ("crops:3:size=40", 12):
        assert view_flops(backbone, parse_method(text).views, images) == passes * pass_flops(backbone, 20)


def test_each_turn_of_a_loop_counts():
    backbone = abstract("conv4", widths=(6, 10), image_size=20)

    def thrice(model, pixels):
        return jax.lax.map(model, jnp.stack([pixels] * 3))

    assert pass_flops(backbone, 20, thrice) == 3 * pass_flops(backbone, 20)
