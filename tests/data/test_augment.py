import colorsys
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from fsljax.config import AugmentConfig
from fsljax.data.augment import augment, blur, jitter, quarter_turns

IMAGE = np.random.default_rng(0).random((3, 6, 6), np.float32)


def plain_jitter(x, factors, hue, turns):
    for operation in np.argsort(turns):
        if operation == 3:
            hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in x.reshape(3, -1).T]
            x = np.array([colorsys.hsv_to_rgb((h + hue) % 1, s, v) for h, s, v in hsv]).T.reshape(x.shape)
        else:
            grey = np.tensordot([0.299, 0.587, 0.114], x, 1)
            other = [0, grey.mean(), grey][operation]
            x = np.clip(other + factors[operation] * (x - other), 0, 1)
    return x


def test_jitter_follows_a_plain_version_in_every_order():
    rng, compiled = np.random.default_rng(1), jax.jit(jitter)
    for turns in map(np.array, itertools.permutations(range(4))):
        factors, hue = rng.uniform(0.2, 1.8, 3), rng.uniform(-0.2, 0.2)
        expected = plain_jitter(IMAGE.astype(float), factors, hue, turns)
        np.testing.assert_allclose(compiled(IMAGE, factors, hue, turns), expected, atol=1e-5)


def test_blur_is_a_3x3_gaussian_that_shrinks_with_the_image():
    expected = ndimage.gaussian_filter(IMAGE, 1.5, radius=1, mode="mirror", axes=(1, 2))
    np.testing.assert_allclose(blur(IMAGE, 1.5, 1.0), expected, atol=1e-6)
    assert np.abs(blur(IMAGE, 1.5, 0.1) - IMAGE).max() < 0.02


def test_quarter_turns_go_anticlockwise():
    image = IMAGE.transpose(1, 2, 0)
    np.testing.assert_array_equal(quarter_turns(image[None])[0], [np.rot90(image, k) for k in range(4)])


def run(config, count=2000):
    pixels = np.broadcast_to((IMAGE.transpose(1, 2, 0) * 254 + 1).astype(np.uint8), (count, 6, 6, 3))
    result = jax.jit(lambda x: augment(x, jnp.ones(count), jax.random.key(0), config))(pixels)
    return pixels[0] / 255, np.asarray(result)


def test_each_operation_comes_at_its_rate():
    original, result = run(AugmentConfig(jitter=0.3, hue=0.1, grey=0.2, blur=0.1))
    kept, mirrored = (
        np.isclose(result, x, atol=1e-5).all((1, 2, 3)).mean() for x in (original, original[:, ::-1])
    )
    np.testing.assert_allclose([kept, mirrored], 0.5 * 0.7 * 0.8 * 0.9, atol=0.03)
    assert abs((np.ptp(result, axis=-1).max((1, 2)) < 1e-6).mean() - 0.2) < 0.03


def test_padding_gives_every_shift():
    original, result = run(AugmentConfig(crop="pad", padding=1, flip=False), 200)
    padded = np.pad(original, ((1, 1), (1, 1), (0, 0)))
    shifts = np.array([padded[y : y + 6, x : x + 6] for y in range(3) for x in range(3)])
    matches = np.isclose(result[:, None], shifts, atol=1e-6).all((2, 3, 4))
    assert matches.any(0).all() and matches.any(1).all()
