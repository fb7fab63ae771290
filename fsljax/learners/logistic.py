"""The classifier that RFS and Inv-Equ are evaluated with."""

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.logistic import Affine, fit_logistic
from fsljax.methods.sphere import normalize


@register("logistic")
class Logistic(Learner):
    """Fits logistic regression to the support's unit features."""

    c: Positive = 1.0  # The inverse strength of the L2 penalty.
    normalizes = True

    def fit(self, task: Task) -> Affine:
        return fit_logistic(normalize(task.support.features), task.labels, task.way, self.c)

    def score(self, state: Affine, query: Rows) -> Scores:
        return state(normalize(query.features))
