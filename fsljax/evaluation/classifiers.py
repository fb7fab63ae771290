"""Classifiers. Each scores one task's transformed queries against its classes."""

from typing import Literal, NamedTuple

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from fsljax.core.parts import Part
from fsljax.core.settings import Count, Fraction, Positive
from fsljax.methods.cosine_head import cosine_head_scores
from fsljax.methods.logistic import logistic_scores
from fsljax.methods.prototypes import euclidean_scores, prototype_scores
from fsljax.methods.soc import soc_scores

Scores = Float[Array, "query way"]


class Problem(NamedTuple):
    support: Float[Array, "way shot *crop dim"]
    query: Float[Array, "query *crop dim"]
    mask: Bool[Array, "way shot"] | None
    key: PRNGKeyArray


def proto(problem: Problem) -> Scores:
    """The cosine with each class's mean."""
    return prototype_scores(problem.support, problem.query, mask=problem.mask)


def euclidean(problem: Problem) -> Scores:
    """The distance to each class's mean."""
    return euclidean_scores(problem.support, problem.query, mask=problem.mask)


def head(
    problem: Problem, *, epochs: Count = 100, scale: Positive = 5.0, learning_rate: Positive = 0.01
) -> Scores:
    """TCPR's cosine classifier, trained on the support."""
    support, query, mask, key = problem
    return cosine_head_scores(
        support,
        query,
        key,
        mask=mask,
        epochs=epochs,
        scale=scale,
        learning_rate=learning_rate,
        normalize_input=False,  # The transform has decided on the length.
    )


def logistic(problem: Problem, *, c: Positive = 1.0) -> Scores:
    """Logistic regression."""
    return logistic_scores(problem.support, problem.query, mask=problem.mask, c=c)


def soc(
    problem: Problem,
    *,
    alpha: Fraction = 0.8,
    beta: Fraction = 0.8,
    search: Literal["auto", "exact", "iterative"] = "auto",
    reference: bool = False,
) -> Scores:
    """COSOC's matching of crops."""
    support, query, mask, _ = problem
    return soc_scores(support, query, alpha=alpha, beta=beta, mask=mask, search=search, reference=reference)


CLASSIFIERS = {
    "proto": Part(proto),
    "euclidean": Part(euclidean),
    "head": Part(head, normalizes=False),
    "logistic": Part(logistic),
    "soc": Part(soc, {"views": "crops"}, {"alpha": 1.0, "reference": True}, per_crop=True),
}
