"""Measures the accuracy of few-shot methods on episodes of features."""

from fsljax.core.statistics import mean_and_interval
from fsljax.evaluation.compare import compare
from fsljax.evaluation.runner import evaluate
from fsljax.features.method import parse_method

__all__ = ["compare", "evaluate", "mean_and_interval", "parse_method"]
