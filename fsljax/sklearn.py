"""Wraps `Classifier` as a scikit-learn estimator. No other module in the package needs scikit-learn."""

import warnings
from typing import TYPE_CHECKING, Self

import numpy as np
from etils import epath
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, column_or_1d

from fsljax.classifier import Classifier
from fsljax.classifier.classifier import DEFAULT_METHOD
from fsljax.classifier.inputs import Images
from fsljax.classifier.quality import Quality
from fsljax.classifier.thresholds import Threshold
from fsljax.core.errors import UserError
from fsljax.models import Backbone

if TYPE_CHECKING:
    from sklearn.utils import Tags


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot image classifier with scikit-learn's interface, whose arguments are those of `Classifier`.

    `X` holds paths, PIL images, RGB arrays or the bytes of image files. Labels keep their type. They are
    also the classes' names, for a backbone that reads text.

    With a `threshold`, `predict` gives a rejected image `unknown_label`, which is not in `classes_`. Its
    default is "unknown" if the labels are text, and otherwise -1. `predict_proba` ignores the threshold.
    """

    def __init__(
        self,
        backbone: Backbone | epath.PathLike | None = None,
        method: str = DEFAULT_METHOD,
        *,
        quality: Quality = "fast",
        image_size: int | None = None,
        base: epath.PathLike | None = None,
        transductive: bool = False,
        threshold: Threshold = None,
        unknown_label: str | float | None = None,
    ):
        self.backbone = backbone
        self.method = method
        self.quality = quality
        self.image_size = image_size
        self.base = base
        self.transductive = transductive
        self.threshold = threshold
        self.unknown_label = unknown_label

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False  # `X` holds images, and never a matrix of features.
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags

    def fit(self, X: Images, y: ArrayLike) -> Self:
        y = column_or_1d(y)
        assert_all_finite(y, input_name="y")
        with warnings.catch_warnings():
            # scikit-learn suspects a regression target if most labels are unique, as they are at one shot.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        params = self.get_params(deep=False)
        answers = _with_unknown(classes, params.pop("unknown_label"))
        classifier = Classifier(**params)
        if classifier.threshold is not None and answers[-1] in classes.tolist():
            raise UserError(
                f"{answers[-1]} is a class, so it cannot mean unknown. Give another unknown_label."
            )
        names = [str(label) or repr(label) for label in classes.tolist()]  # A name must not be empty.
        classifier.fit(_images(X), [names[label] for label in labels])
        if classifier.fitted and classifier.threshold is not None:
            classifier.fitted.check_threshold(classifier.threshold)
        # These are set only now, so that a failed fit leaves the estimator as it was.
        self.classes_, self.classifier_, self._answers = classes, classifier, answers
        self._index_of = {name: index for index, name in enumerate(names)}
        return self

    def predict_proba(self, X: Images) -> Float[np.ndarray, "image classes"]:
        check_is_fitted(self)
        # `Classifier` sorts its classes as text, where 10 comes before 9.
        order = np.argsort([self._index_of[name] for name in self.classifier_.classes])
        return self.classifier_.probabilities(_images(X))[:, order]

    def predict(self, X: Images) -> np.ndarray:
        check_is_fitted(self)
        if self.classifier_.threshold is None:
            return self.classes_[self.predict_proba(X).argmax(1)]
        indices = []
        for answer in self.classifier_.stream(_images(X)):
            if answer.status == "unreadable":
                raise UserError(f"Cannot read the image {answer.path}.")
            indices.append(-1 if answer.label is None else self._index_of[answer.label])
        return self._answers[indices]


def _with_unknown(classes: np.ndarray, unknown: str | float | None) -> np.ndarray:
    """Returns the classes and then the label for an unknown image, in a dtype that changes neither."""
    are_text = isinstance(classes[0], str)
    if unknown is None:
        unknown = "unknown" if are_text else -1
    return np.array([*classes.tolist(), unknown], None if isinstance(unknown, str) == are_text else object)


def _images(X: Images) -> Images:
    """Returns `X`, but refuses a numeric matrix.

    To scikit-learn a matrix has a sample in each row, but `Classifier` would read it as one greyscale image.
    """
    if getattr(X, "ndim", 0) == 2 and np.issubdtype(np.asarray(X).dtype, np.number):
        raise UserError(
            f"X is a matrix of shape {np.asarray(X).shape}. Give images, not features or flattened pixels, "
            "and put a lone image in a list."
        )
    return X
