"""Checks for a learner, a transform or an objective of your own."""

from fsljax.testing.learners import check_learner
from fsljax.testing.objectives import check_objective

__all__ = ["check_learner", "check_objective"]
