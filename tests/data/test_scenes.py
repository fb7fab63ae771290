import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from fsljax.data.sources import open_dataset, scenes


def test_the_ground_gives_base_classes_away_but_not_novel_ones():
    accuracy = {}
    for split in "train", "val":
        pixels, silhouettes = scenes.draw_split(split)
        ground = np.array(
            [np.median(image[~shape], axis=0) for image, shape in zip(pixels, silhouettes, strict=True)]
        )
        labels = np.arange(len(pixels)) // scenes.SHAPES[split][1]
        model = KNeighborsClassifier().fit(ground[::2], labels[::2])
        accuracy[split] = model.score(ground[1::2], labels[1::2]) * scenes.SHAPES[split][0]
    assert accuracy["train"] > 8 and accuracy["val"] < 1.7  # As multiples of chance.


def test_boxes_are_tight_and_the_seed_decides_the_images():
    data = open_dataset("scenes:1")
    pixels, silhouettes = scenes.draw_split("val", seed=1)
    images = data.splits["val"]
    assert data.synthetic and (pixels != scenes.draw_split("val", seed=2)[0]).any()
    for index in range(0, len(images), 37):
        np.testing.assert_array_equal(images.open(index), pixels[index])
        ys, xs = np.nonzero(silhouettes[index])
        np.testing.assert_allclose(
            images.boxes[index] * scenes.SIZE, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        )
