"""Wraps `Classifier` as a scikit-learn estimator. No other module in the package needs scikit-learn."""

from typing import Any, Self

import numpy as np
from etils import epath
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import assert_all_finite, check_is_fitted, column_or_1d

from fsljax.classifier import Classifier
from fsljax.classifier.classifier import DEFAULT_METHOD
from fsljax.classifier.embedding import DEFAULT_BACKBONE
from fsljax.core.errors import UserError
from fsljax.models import Backbone


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot image classifier with scikit-learn's interface, whose arguments are those of `Classifier`.

    `X` holds paths, PIL images, RGB arrays or the bytes of image files. Labels keep their type.
    """

    def __init__(
        self,
        backbone: Backbone | epath.PathLike = DEFAULT_BACKBONE,
        method: str = DEFAULT_METHOD,
        *,
        image_size: int | None = None,
        base: epath.PathLike | None = None,
        transductive: bool = False,
    ):
        self.backbone = backbone
        self.method = method
        self.image_size = image_size
        self.base = base
        self.transductive = transductive

    def fit(self, X: Any, y: Any) -> Self:
        y = column_or_1d(y)
        assert_all_finite(y, input_name="y")
        self.classes_, labels = np.unique(y, return_inverse=True)
        classifier = Classifier(**self.get_params(deep=False))
        # `Classifier` sorts its classes as text, so zero padding keeps them in the order of `classes_`.
        self.classifier_ = classifier.fit(_images(X), [f"{label:09}" for label in labels])
        return self

    def predict_proba(self, X: Any) -> Float[np.ndarray, "image classes"]:
        check_is_fitted(self)
        return self.classifier_.probabilities(_images(X))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _images(X: Any) -> Any:
    """Returns `X`, but refuses a numeric matrix.

    To scikit-learn a matrix has a sample in each row, but `Classifier` would read it as one greyscale image.
    """
    if getattr(X, "ndim", 0) == 2 and np.issubdtype(np.asarray(X).dtype, np.number):
        raise UserError(
            f"X is a matrix of shape {X.shape}. Give images, not features or flattened pixels, and put a "
            "lone image in a list."
        )
    return X
