"""Classifies a user's own photos from a few labelled examples of each class."""

from fsljax.classifier.classifier import Classifier
from fsljax.classifier.findings import Prediction, Suggestion

__all__ = ["Classifier", "Prediction", "Suggestion"]
