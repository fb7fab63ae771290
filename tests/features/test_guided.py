import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from experiments.common.view_flops import view_flops
from fsljax import Classifier, load_backbone
from fsljax.core.errors import UserError
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation import parse_method
from fsljax.features.embed import Embedder
from fsljax.features.flops import pass_flops
from fsljax.features.guided import Guided, boxes_around, look, plan_looks
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights

CONV = {"name": "conv4", "widths": (16,), "image_size": 16, "mean": (0, 0, 0)}  # Black excites nothing.
DINO = {"name": "dinov2", "widths": (8, 8), "heads": 2, "patch": 4, "grid": 4, "image_size": 16}


@pytest.fixture(scope="module")
def conv():
    return build_backbone(BackboneConfig(**CONV))


def abstract(**settings):
    return nnx.eval_shape(lambda: build_backbone(BackboneConfig(**settings)))


def squares(count, seed=0):
    """A red, green or blue square somewhere on black, and its box."""
    corners = np.random.default_rng(seed).integers(0, [60, 40], (count, 2))
    photos = np.zeros((count, 60, 80, 3), np.uint8)
    for index, (x, y) in enumerate(corners):
        photos[index, y : y + 20, x : x + 20, index % 3] = 255
    return list(photos), np.concatenate([corners, corners + 20], 1) / [80, 60, 80, 60]


def as_set(photos):
    return survey(ImageSet.build([str(i) for i in range(len(photos))], ["x"] * len(photos), photos))


def guided(embed, images, seeds):
    return Guided()(embed, images, seeds).views


class Recorder(Embedder):
    def __call__(self, images, boxes, *args):
        self.boxes = boxes
        return super().__call__(images, boxes, *args)


def test_one_box_fits_even_heat_on_a_rectangle_whatever_the_faint_heat_around():
    heat = np.full((1, 8, 8), 0.05)
    heat[0, 1:4, 2:7] = 1
    np.testing.assert_allclose(boxes_around(heat, 1), [[[2 / 8, 1 / 8, 7 / 8, 4 / 8]]], atol=1e-6)


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_heat_that_says_nothing_gives_the_whole_image(value):
    np.testing.assert_allclose(boxes_around(np.full((1, 3, 3), value), 1)[0, 0], crops.WHOLE_IMAGE, atol=1e-6)


@pytest.mark.parametrize("count", [2, 3, 6])
def test_boxes_differ_and_lie_within_the_loosest(count):
    boxes = boxes_around(np.random.default_rng(count).random((50, 4, 4)) ** 8, count)
    assert boxes.shape == (50, count, 4) and boxes.min() >= 0 and boxes.max() <= 1
    assert (crops.area(boxes) > 0).all()
    assert (boxes[..., :2] >= boxes[:, :1, :2]).all() and (boxes[..., 2:] <= boxes[:, :1, 2:]).all()
    assert all(len(np.unique(own, axis=0)) == count for own in boxes)


def test_mean_pooling_is_weighted_by_each_places_product_with_the_mean(conv):
    pixels = np.random.default_rng(0).random((1, 8, 8, 3), np.float32)
    (feature, heat), grid = nnx.jit(lambda model: (look(model, pixels), model.feature_map(pixels)))(conv)
    places = np.asarray(grid).reshape(16, -1)
    products = places @ places.mean(0)
    np.testing.assert_allclose(heat[0], products / products.sum(), rtol=1e-4)
    np.testing.assert_allclose(feature[0], np.average(places, 0, products), rtol=1e-4)


def test_a_class_token_is_unchanged_and_its_heat_is_its_attention():
    model = build_backbone(BackboneConfig(**DINO, pooling="token"))
    pixels = np.random.default_rng(0).random((1, 12, 12, 3), np.float32)

    @nnx.jit
    def run(model):
        last = model.blocks[1]
        tokens = last.norm1(model.blocks[0](model.embedding(model.standardize(pixels), None), None))[0, 0]
        return look(model, pixels), model(pixels), last.query(tokens[0]), last.key(tokens)

    (feature, heat), token, query, keys = jax.device_get(run(model))
    weights = np.exp((keys * query).reshape(10, 2, 4).sum(-1) / 2)
    np.testing.assert_allclose(feature, token, atol=1e-5)
    np.testing.assert_allclose(heat[0], (weights / weights.sum(0)).mean(1)[1:], rtol=1e-4)


def test_it_looks_again_at_the_object_and_at_each_image_alone(conv):
    photos, truth = squares(9)
    done = []
    embed = Recorder(conv, done.append)
    features = guided(embed, as_set(photos), None)
    assert features.shape == (9, 7, 16) and sum(done) == 9
    loose, tight = embed.boxes[:, 0], embed.boxes[:, 1]
    assert (loose[:, :2] <= truth[:, :2]).all() and (loose[:, 2:] >= truth[:, 2:]).all()
    assert crops.iou(tight, truth).min() > 0.5  # The whole image has 0.08.
    # A lone photo is not padded to a batch, so its sums round otherwise.
    np.testing.assert_allclose(guided(embed, as_set(photos[4:5]), None)[0], features[4], 2e-6, 1e-6)


def test_a_small_photo_is_not_enlarged_into_a_blur(conv):
    photo = np.zeros((6, 8, 3), np.uint8)
    photo[0, 7] = 255
    guided(embed := Recorder(conv), as_set([photo]), None)
    assert ((embed.boxes[..., 2:] - embed.boxes[..., :2]) * [8, 6]).min() == pytest.approx(16 / 4)
    assert embed.boxes.min() >= 0 and embed.boxes.max() <= 1


@pytest.mark.parametrize(
    "settings",
    [
        CONV,
        CONV | {"pooling": "flatten"},
        CONV | {"pooling": "unit", "image_size": 22},
        DINO,
        DINO | {"pooling": "token"},
    ],
)
@pytest.mark.parametrize("budget", [3.5, 7])
def test_it_spends_most_of_its_budget_and_never_more(settings, budget):
    backbone = abstract(**settings)
    flops = view_flops(backbone, parse_method(f"guided:{budget}").views, as_set(squares(1)[0]))
    assert 0.7 * budget < flops / pass_flops(backbone, settings["image_size"]) <= budget


def test_resolution_comes_first_up_to_the_trained_size(conv, tmp_path):
    assert plan_looks(conv, 7) == (16, 6, 16)
    save_weights(build_backbone(BackboneConfig(**CONV | {"image_size": 40})), tmp_path / "a.safetensors")
    plan = plan_looks(load_backbone(tmp_path / "a.safetensors", 16), 7)
    assert plan == (16, 1, 36) and not plan.keeps_first


def test_an_odd_budget_buys_fewer_looks_rather_than_coarser_ones():
    assert plan_looks(abstract(name="conv4", widths=(4,) * 4, image_size=32), 6.6) == (32, 5, 32)


@pytest.mark.parametrize("settings, budget", [(CONV, 0.1), (CONV | {"pooling": "flatten"}, 1.5)])
def test_too_small_a_budget_is_refused(settings, budget):
    with pytest.raises(UserError, match="too small"):
        plan_looks(abstract(**settings), budget)


def test_a_blank_photo_has_finite_features(conv):
    assert jnp.isfinite(guided(Embedder(conv), as_set([np.zeros((9, 9, 3), np.uint8)]), None)).all()


def test_a_classifier_answers_with_a_crop(conv):
    classifier = Classifier(conv, "guided").fit(squares(3)[0], list("rgb"))
    answers = classifier.predict(squares(6, seed=1)[0])
    assert [answer.label for answer in answers] == list("rgbrgb")
    assert all(len(answer.crop) == 4 for answer in answers)
