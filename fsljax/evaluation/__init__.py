"""Measures the accuracy of few-shot methods on episodes of features."""

from fsljax.evaluation.compare import compare
from fsljax.evaluation.method import parse_method
from fsljax.evaluation.runner import evaluate
from fsljax.evaluation.statistics import mean_and_interval

__all__ = ["compare", "evaluate", "mean_and_interval", "parse_method"]
