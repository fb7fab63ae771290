"""The classifier that RFS and Inv-Equ are evaluated with."""

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.logistic import Affine, fit_logistic
from fsljax.methods.sphere import normalize


@register("logistic")
class Logistic(Learner):
    """Logistic regression."""

    c: Positive = 1.0
    normalizes = True

    def fit(self, task: Task) -> Affine:
        return fit_logistic(normalize(task.support.features), task.labels, task.way, self.c)

    def score(self, state: Affine, query: Rows) -> Scores:
        return state(normalize(query.features))
