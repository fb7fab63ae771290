"""The search for near copies, on synthetic pictures."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.sparse.csgraph import connected_components

from fsljax.data import copies
from fsljax.data.copies import CopyIndex, candidates, group_copies, same_picture, signatures


def scene(seed, size=(160, 120)):
    """A picture with detail at several scales, like a photo."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(size) for n in (4, 9, 20)
    ]
    return Image.fromarray(np.average(layers, axis=0, weights=[3, 2, 1]).astype(np.uint8))


def resaved(image, factor=1.0, quality=75):
    buffer = io.BytesIO()
    image.resize((int(image.width * factor), int(image.height * factor))).save(
        buffer, "JPEG", quality=quality
    )
    return Image.open(buffer).convert("RGB")


def frame(image, k, width=120):
    """Frame k of a pan over `image`, by 1.25% of the frame's width at a time."""
    return resaved(image.resize((width, 90), box=(1.5 * k, 0, 1.5 * k + width, image.height)))


def on_ground(ground, shape, colour, x):
    picture = ground.copy()
    getattr(ImageDraw.Draw(picture), shape)((x, 50, x + 14, 64), fill=colour)
    return resaved(picture)


@pytest.fixture
def verified(monkeypatch):
    """The number of pairs in each call that verifies some."""
    counts = []
    monkeypatch.setattr(copies, "same_picture", lambda a, b: counts.append(len(a)) or same_picture(a, b))
    return counts


def mixture(seed):
    """Shuffled signatures of single pictures, re-saved ones and clips, and the scene that each one shows."""
    rng, pictures, scenes = np.random.default_rng(seed), [], []
    for number in range(30):
        image = scene([seed, number])
        kinds = [
            [image],
            [image, resaved(image, rng.uniform(0.6, 1.5), int(rng.integers(60, 95)))],
            [frame(image, k) for k in range(rng.integers(2, 7))],
        ]
        pictures += kinds[number % 3]
        scenes += [number] * len(kinds[number % 3])
    order = rng.permutation(len(pictures))
    return signatures(pictures)[order], np.array(scenes)[order]


def together(groups):
    return groups[:, None] == groups


@pytest.mark.parametrize("seed", range(3))
def test_the_groups_are_those_of_comparing_all_pairs(seed, monkeypatch):
    monkeypatch.setattr(candidates, "_LEAF", 16)
    signed, scenes = mixture(seed)
    first, second = np.triu_indices(len(signed), 1)
    matches = np.zeros((len(signed), len(signed)), bool)
    matches[first, second] = same_picture(signed[first], signed[second])
    groups = group_copies(signed)
    np.testing.assert_array_equal(
        together(groups), together(connected_components(matches, directed=False)[1])
    )
    np.testing.assert_array_equal(together(groups), together(scenes))
    np.testing.assert_array_equal(groups, together(groups).argmax(1))
    assert same_picture(signed[second], signed[first]).tolist() == matches[first, second].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_an_index_finds_what_comparing_all_pairs_finds(seed, monkeypatch):
    monkeypatch.setattr(candidates, "_LEAF", 16)
    signed, scenes = mixture(seed)
    known, queries = signed[:40], signed[40:]
    expected = [same_picture(known, np.broadcast_to(query, known.shape)).any() for query in queries]
    index = CopyIndex(known)
    found = np.concatenate([index.find(batch) for batch in np.array_split(queries, 3)])
    assert (found >= 0).tolist() == expected and 0 < sum(expected) < len(queries)
    np.testing.assert_array_equal(scenes[found[found >= 0]], scenes[40:][found >= 0])


def test_a_thumbnail_and_a_hand_held_frame_show_the_same_picture():
    image = scene(0, (640, 480))
    held = (
        image.rotate(1, Image.Resampling.BILINEAR).crop((24, 18, 620, 465)).point(lambda level: 1.03 * level)
    )
    pairs = [(image, resaved(image, 0.2, 80)), (image.crop((20, 15, 620, 465)), held)]
    assert same_picture(*map(signatures, zip(*pairs, strict=True))).all()


@pytest.mark.parametrize("ground", [scene(1), Image.new("RGB", (160, 120), "grey")])
def test_different_small_objects_on_one_ground_are_different_pictures(ground):
    # The two colours are equally bright.
    objects = itertools.product(["rectangle", "ellipse"], [(255, 0, 0), (0, 130, 0), "white"], [0, 70, 76])
    pictures = [on_ground(ground, *each) for each in objects]
    groups = group_copies(signatures([*pictures, resaved(pictures[4], 0.9, 85)]))
    assert groups.tolist() == [*range(len(pictures)), 4]


def test_a_picture_in_other_colours_is_a_different_picture():
    image = scene(2).convert("L").convert("RGB")
    tinted = Image.fromarray((np.asarray(image) * [1.1, 0.95, 1]).clip(0, 255).astype(np.uint8))
    assert group_copies(signatures([image, tinted, image.point(lambda level: 0.7 * level)])).tolist() == [
        0,
        1,
        2,
    ]


def test_blank_images_match_only_by_their_digests(verified):
    blanks = signatures(Image.new("RGB", (8, 8), (level, 0, 0)) for level in [0, 0, 1, 0] * 500)
    digests = np.arange(len(blanks)) % 1999
    assert group_copies(blanks, digests).tolist() == digests.tolist() and not verified
    assert (CopyIndex(blanks).find(blanks[:3]) == -1).all() and not same_picture(blanks[:1], blanks[:1])[0]


def test_noise_on_one_colour_is_never_one_picture():
    noisy = np.random.default_rng(0).normal(120, 3, (200, 32, 32, 3)).astype(np.uint8)
    assert group_copies(noisy).tolist() == list(range(200))


@pytest.mark.parametrize("kind", ["copies", "clip"])
def test_the_work_grows_only_with_the_images_when_all_are_alike(kind, verified):
    if kind == "copies":
        signed = np.repeat(signatures([scene(3), resaved(scene(3), 0.5)]), 520, axis=0)
    else:
        strip = Image.fromarray(np.hstack([scene(seed) for seed in range(7)]))
        signed = signatures(frame(strip, k) for k in range(600))
    assert not group_copies(signed).any() and sum(verified) < 4 * len(signed)


def test_sets_of_no_image_or_one_are_accepted():
    none, one = signatures([]), signatures([scene(0)])
    assert (group_copies(none).tolist(), group_copies(one).tolist()) == ([], [0])
    assert (CopyIndex(none).find(one).tolist(), CopyIndex(one).find(none).tolist()) == ([-1], [])
    assert CopyIndex(one).find(one).tolist() == [0]
