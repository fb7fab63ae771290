import numpy as np

from fsljax.classifier.calibration import calibrate
from fsljax.classifier.suggestions import Assessment, choose, choose_for, doubts, far_from_classes, sketch
from fsljax.features.method import parse_method
from fsljax.learners import Rows

RNG = np.random.default_rng(0)
# Four classes of one domain, and a fifth kind of subject that has nothing in common with them.
CENTRES = RNG.normal(size=(5, 64)) + np.r_[[3] * 4, -3][:, None] * RNG.normal(size=64)


def sketches(classes):
    noise = np.random.default_rng(len(classes)).normal(size=(len(classes), 64))
    return sketch(Rows.of((CENTRES[classes] + 0.3 * noise).astype(np.float32)[:, None]))


def test_a_sketch_keeps_the_distances_of_wide_features():
    early, output = (
        np.random.default_rng(dim).normal(size=(2, dim)).astype(np.float32) for dim in (2000, 900)
    )
    found = sketch(Rows.of(output[:, None], readouts=[early, early, output]))
    # Random unit vectors are a squared distance of 2 apart, and two layers add up.
    np.testing.assert_allclose(np.square(found[0] - found[1]).sum(1), [4, 2], rtol=0.2)


def test_the_doubtful_and_the_uncovered_come_first():
    classes = np.repeat(np.arange(4), 20)
    pile = sketches(classes)
    assert classes[choose(pile, 1, labelled=sketches(np.array([0, 1, 3]))).known].tolist() == [2]
    probabilities = np.where(classes[:, None] == 1, [0.5, 0.45, 0.05], [1.0, 0, 0])
    assert classes[choose(pile, 1, doubt=doubts(probabilities)).known].tolist() == [1]


def test_photos_of_no_class_are_set_apart_and_crowd_nothing_out():
    classes, labels = np.r_[np.repeat(np.arange(4), 10), [4] * 60], np.arange(4)
    pile, support = sketches(classes), sketches(labels)
    unknown = far_from_classes(pile, support, labels)
    np.testing.assert_array_equal(unknown, classes == 4)
    choice = choose(pile, 20, labelled=support, doubt=np.where(unknown, 1, 0.1), unknown=unknown)
    assert (classes[choice.known] < 4).sum() == 16
    assert classes[choice.unknown].tolist() == [4] * 4


def test_a_photo_of_a_class_that_has_only_a_name_is_not_unknown():
    classifier = calibrate(
        parse_method("proto").learner, Rows.of(CENTRES[:4, None].astype("f")), np.arange(4)
    )
    pile, ones = sketches(np.full(6, 4)), np.ones(6)
    for guess, unknown in (0, 2), (4, 0):
        assessment = Assessment(guess=np.full(6, guess), score=ones, doubt=ones, familiarity=ones)
        assert len(choose_for(classifier, pile, assessment, 2).unknown) == unknown
