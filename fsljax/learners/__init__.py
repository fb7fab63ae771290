"""Few-shot methods under one contract. Importing a method's file registers its name."""

from fsljax.learners import auto, head, logistic, prototypes, soc, tcpr, transforms  # noqa: F401
from fsljax.learners.contract import Chain, Given, Learner, Needs, Transform
from fsljax.learners.task import Rows, Task

__all__ = ["Chain", "Given", "Learner", "Needs", "Rows", "Task", "Transform"]
