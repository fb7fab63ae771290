"""A method is `views+transform+classifier`. Any of each goes with any of the others."""

import dataclasses
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from fsljax.core.errors import UserError, check_choice
from fsljax.core.parts import Choice
from fsljax.evaluation.classifiers import CLASSIFIERS, Problem
from fsljax.evaluation.transforms import TRANSFORMS, Task, default_k
from fsljax.features.views import VIEWS
from fsljax.methods.sphere import normalize

ROLES = {"views": VIEWS, "transform": TRANSFORMS, "classifier": CLASSIFIERS}
_DEFAULTS = {"views": "center", "transform": "l2", "classifier": "proto"}
_ALIASES = {"multicrop": "crops", "centre": "center", "none": "l2"}


@dataclasses.dataclass(frozen=True)
class Method:
    views: Choice
    transform: Choice
    classifier: Choice
    text: str = dataclasses.field(default="", compare=False)  # As typed.

    @property
    def uses_bank(self) -> bool:
        """`auto` does without one, but tries more with it."""
        return self.transform.part.needs_bank or self.transform.name == "auto"

    def describe(self) -> dict[str, Any]:
        return {role: getattr(self, role).describe() for role in ROLES}

    def with_bank(self, size: int) -> "Method":
        """With k as it will act on a bank of this size."""
        if self.transform.name != "tcpr":
            return self
        k = min(self.transform["k"], size) or default_k(size)
        return dataclasses.replace(self, transform=self.transform.replace(k=k))

    def scores(
        self,
        support: Float[Array, "way shot view dim"],
        query: Float[Array, "query view dim"],
        bank: Float[Array, "base dim"],
        key: PRNGKeyArray,
        mask: Bool[Array, "way shot"] | None = None,
    ) -> Float[Array, "query way"]:
        """For one task, from raw features. Where `mask` is false the support must be zero."""
        pooled = pool_views(support), pool_views(query)
        transform = self.transform(Task(pooled[0].reshape(-1, support.shape[-1]), pooled[1], bank))
        inputs = (support, query) if self.classifier.part.per_crop else pooled
        if self.transform.name != "l2" or not self.classifier.part.normalizes:
            inputs = transform(inputs[0]), transform(inputs[1])
        return self.classifier(Problem(*inputs, mask, key))


def _split(method: Method) -> tuple[list[Any], Any]:
    """Real numbers and k are traced, so trying other values compiles nothing. Views play no part in it."""
    traced, static = [], []
    for choice in method.transform, method.classifier:
        traced.append({k: v for k, v in choice.settings if k == "k" or isinstance(v, float)})
        static.append(choice.replace(**dict.fromkeys(traced[-1])))
    return traced, tuple(static)


def _join(static: tuple[Choice, Choice], traced: Any) -> Method:
    transform, classifier = (choice.replace(**values) for choice, values in zip(static, traced, strict=True))
    return Method(_choose("views", ["center"], False), transform, classifier)


jax.tree_util.register_pytree_node(Method, _split, _join)


def pool_views(x: Float[Array, "*batch view dim"]) -> Float[Array, "*batch dim"]:
    """The direction of the mean unit feature, at the views' mean length, since some transforms use length."""
    if x.shape[-2] == 1:
        return x[..., 0, :]
    return normalize(normalize(x).sum(-2)) * jnp.linalg.norm(x, axis=-1).mean(-1, keepdims=True)


def parse_method(text: str) -> Method:
    """For example `soc`, `crops:9+tcpr`, `tcpr:k=5000+proto` or `tcpr@reference`."""
    body, at, variant = (piece.strip() for piece in text.lower().partition("@"))
    if at:
        check_choice(f"variant in {text!r}:", variant, ["reference"])
    role_of = {name: role for role, parts in ROLES.items() for name in parts}
    typed: dict[str, list[str]] = {}
    for token in body.split("+"):
        name, *settings = re.sub(r"^(crops|multicrop)(?=\d)", r"\1:", token.replace(" ", "")).split(":")
        check_choice("method", name, [*role_of, *_ALIASES])
        name = _ALIASES.get(name, name)
        if (role := role_of[name]) in typed:
            raise UserError(f"The method {text!r} has both {typed[role][0]} and {name} as its {role}.")
        typed[role] = [name, *settings]

    names = dict(_DEFAULTS)
    for role, (name, *_) in typed.items():
        names |= ROLES[role][name].implies
    if at and typed.get("classifier", [""])[0] == "head":
        names["transform"] = "power"  # The baseline of TCPR's code.
    choices = {role: _choose(role, typed.get(role, [names[role]]), bool(at)) for role in ROLES}
    return Method(**choices, text=text.strip())


def _choose(role: str, typed: list[str], reference: bool) -> Choice:
    return Choice.of(typed[0], ROLES[role][typed[0]], typed[1:], reference)


def method_help() -> str:
    lines = [
        "A method is views+transform+classifier, such as crops:9+tcpr:k=5000+proto. Parts left out are",
        "center, l2 and proto, unless another part implies them. `multicrop` is crops+proto.",
        "`@reference` at the end selects the authors' code where it departs from their paper.",
        "A setting of 0 is automatic: size is the backbone's, and k is 10,000 or 26% of a smaller bank.",
    ]
    for role, parts in ROLES.items():
        lines.append(f"\n{role}:")
        for name, part in parts.items():
            notes = [f"{k}={v}" for k, v in part.defaults.items() if k != "reference"]
            notes += [f"implies {implied}" for implied in part.implies.values()]
            summary = (inspect.getdoc(part.function) or "").partition("\n")[0]
            lines.append(f"  {name:<18} {summary}" + (f" ({', '.join(notes)})" if notes else ""))
    return "\n".join(lines)
