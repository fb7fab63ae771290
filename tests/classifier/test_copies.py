"""Copies of a photo and frames of a clip count as one picture in folds, thresholds, reviews and scores."""

import io

import numpy as np
import pytest
from PIL import Image

from fsljax import Classifier
from fsljax.core.errors import UserError


def picture(seed):
    """Smooth colour noise. The classes below are arbitrary, so only a leaked copy can predict one."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), np.uint8)
    return Image.fromarray(coarse).resize((160, 128), Image.Resampling.BICUBIC)


def sent(image):
    """The smaller JPEG file that a messenger would make."""
    image.resize((144, 115)).save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def frames(seed, numbers):
    """Frames of a clip in which the camera pans by 1% a frame."""
    return [
        picture(seed).resize((128, 96), box=(1.4 * n, 0.5 * n, 1.4 * n + 128, 0.5 * n + 96)) for n in numbers
    ]


def test_a_support_that_was_saved_twice_is_as_accurate_and_refuses_as_few(tiny):
    photos, labels = [picture(seed) for seed in range(24)], np.arange(24) % 4
    twice = Classifier(tiny, threshold="auto:10%").fit([*photos, *map(sent, photos)], np.tile(labels, 2))
    review = twice.review()
    assert len(review.duplicates) == 24 and review.accuracy < 50  # Chance is 25%.
    answers = twice.predict(picture(seed) for seed in range(100, 160))
    assert sum(answer.status == "unknown" for answer in answers) <= 15
    twice.threshold = "auto:3%"
    with pytest.raises(UserError, match=r"needs 33 different photos .* there are 24"):
        twice.predict(photos[0])


def test_score_names_the_frames_of_support_clips_and_no_others(tiny, tmp_path):
    support = [frame for seed in range(4) for frame in frames(seed, [0, 3, 6, 9])]
    Classifier(tiny).fit(support, np.arange(16) // 8).save(tmp_path / "saved.npz")
    classifier = Classifier.load(tmp_path / "saved.npz")
    same_clips = [frame for seed in range(4) for frame in frames(seed, [1, 5, 8])]
    other_clips = [frame for seed in range(10, 22) for frame in frames(seed, [4])]
    score = classifier.score(same_clips + other_clips, np.arange(24) // 6 % 2)
    assert [name for name, _ in score.duplicates] == [f"#{n}" for n in range(12)]
    assert [original[0] for _, original in score.duplicates] == ["0"] * 6 + ["1"] * 6
    assert sorted(classifier.review().wanting) == ["0", "1"]  # Eight frames each, but only two pictures.


def test_one_clip_a_class_gives_no_accuracy_but_a_threshold_with_a_warning(tiny, caplog):
    classifier = Classifier(tiny, threshold="auto:10%")
    classifier.fit(frames(0, range(8)) + frames(1, range(8)), np.arange(16) // 8)
    assert classifier.review().accuracy is None and "fixed camera" in caplog.text
    answers = classifier.predict([*frames(1, [3.5]), picture(50)])
    assert [answer.label for answer in answers] == ["1", None]
