"""A method is `views+transform+classifier`. Any of each goes with any of the others."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any, Self

from fsljax.core.errors import UserError, check_choice
from fsljax.core.parts import Part
from fsljax.core.registry import code_fingerprint, load_entry_points
from fsljax.features import grid, guided  # noqa: F401  (They register their names.)
from fsljax.features.views import Views
from fsljax.learners import Chain, Given, Learner, Needs, Transform

ROLES: dict[str, type[Part]] = {"views": Views, "transform": Transform, "classifier": Learner}
_DEFAULTS = {"views": "center", "transform": "l2", "classifier": "proto"}
_ALIASES = {"multicrop": "crops", "centre": "center", "none": "l2"}


@dataclasses.dataclass(frozen=True)
class Method:
    views: Views
    transform: Transform
    classifier: Learner
    text: str = dataclasses.field(default="", compare=False)  # As typed.
    # What `text` says of the views. A feature file decides the rest.
    asked_views: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def described(cls, params: Mapping[str, Mapping[str, Any]], text: str) -> Self:
        """The inverse of `describe`."""
        parts = {
            role: base.kinds.find(params[role]["name"]).of(
                {k: v for k, v in params[role].items() if k != "name"}
            )
            for role, base in ROLES.items()
        }
        return cls(**parts, text=text)

    def describe(self) -> dict[str, Any]:
        return {role: getattr(self, role).describe() for role in ROLES}

    @property
    def learner(self) -> Chain:
        return Chain(self.transform, self.classifier)

    @property
    def needs(self) -> Needs:
        return self.learner.needs

    @property
    def uses_bank(self) -> bool:
        """Tuning does without one, but tries more with it."""
        return self.needs.bank or self.needs.validation

    @property
    def code(self) -> str:
        """Changes with the code of a user's parts. Empty for a method made of ours."""
        return "".join(code_fingerprint(getattr(self, role)) for role in ROLES)

    def bind(self, given: Given) -> Self:
        bound = self.learner.bind(given)
        return dataclasses.replace(self, transform=bound.transform, classifier=bound.classifier)


def parse_method(text: str) -> Method:
    """For example `soc`, `crops:9+tcpr`, `tcpr:k=5000+proto` or `tcpr@reference`."""
    body, at, variant = (piece.strip() for piece in text.partition("@"))
    if at:
        check_choice(f"variant in {text!r}:", variant.lower(), ["reference"])
    typed: dict[str, dict[str, Any]] = {}
    names = dict(_DEFAULTS)
    # The + of 1e+2 joins no parts.
    for token in re.split(r"(?i)(?<![\d.]e)\+|\+(?!\d)", body.replace(" ", "")):
        name, *items = re.sub(r"(?i)^(crops|multicrop)(?=\d)", r"\1:", token).split(":")
        role, part = _find(name)
        if role in typed:
            raise UserError(
                f"The method {text!r} has both {typed[role]['name']} and {part.name} as its {role}."
            )
        typed[role] = {"name": part.name, **_settings(part, items)}
        names |= {**part.implies, **(part.authors_imply if at else {})}

    params = {role: typed.get(role, {"name": names[role]}) for role in ROLES}
    if at:
        params = {role: {**ROLES[role].kinds[own["name"]].authors, **own} for role, own in params.items()}
    method = Method.described(params, text.strip())
    # Only a classifier that compares single views insists on those that it implies.
    insists = method.needs.views and "views" in method.classifier.implies
    asked = params["views"] if "views" in typed or insists else {}
    return dataclasses.replace(method, asked_views={name: method.views.describe()[name] for name in asked})


def _find(typed: str) -> tuple[str, type[Part]]:
    load_entry_points()
    parts = {name.lower(): (role, part) for role, base in ROLES.items() for name, part in base.kinds.items()}
    parts |= {alias: parts[name] for alias, name in _ALIASES.items()}
    try:
        check_choice("method", typed.lower(), parts)
    except UserError as error:
        raise UserError(f"{error} For one of your own, give its file with --plugin.") from None
    return parts[typed.lower()]


def _settings(part: type[Part], items: list[str]) -> dict[str, str]:
    """From "setting=value", or a bare value for the first setting."""
    known, values = {name.lower(): name for name in part.setting_names()}, {}
    for item in items:
        setting, _, value = item.rpartition("=")
        name = known.get(setting.lower(), setting) if setting else next(iter(known.values()), item)
        values[name] = value if part.is_text(name) else value.lower()
    return values


def method_help() -> str:
    load_entry_points()
    lines = [
        "A method is views+transform+classifier, such as crops:9+tcpr:k=5000+proto. Parts left out are",
        "center, l2 and proto, unless another part implies them. `multicrop` is crops+proto.",
        "`@reference` at the end selects the authors' code where it departs from their paper.",
        "A setting of 0 is automatic: size is the backbone's, and k is 10,000 or 26% of a smaller bank.",
    ]
    for role, base in ROLES.items():
        lines.append(f"\n{role}:")
        for name, part in sorted(base.kinds.items()):
            notes = [f"{k}={v}" for k, v in part.defaults().items() if k != "reference"]
            notes += [f"implies {implied}" for implied in part.implies.values()]
            summary = (inspect.getdoc(part) or "").partition("\n")[0]
            lines.append(f"  {name:<18} {summary}" + (f" ({', '.join(notes)})" if notes else ""))
    return "\n".join(lines)
