"""A classifier of people's own photos: a few of each class in, named predictions out."""

from fsljax.classifier.classifier import Classifier
from fsljax.report.findings import Prediction

__all__ = ["Classifier", "Prediction"]
