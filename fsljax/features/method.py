"""Parses and describes methods. A method is `views+transform+classifier`, in any combination."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any, Self

from fsljax.core.errors import UserError, check_choice
from fsljax.core.parts import Part
from fsljax.core.plugins import load_entry_points
from fsljax.core.registry import code_fingerprint
from fsljax.features import grid, guided  # noqa: F401  (They register their names.)
from fsljax.features.views import Views
from fsljax.learners import Learner, Needs, Resources, Transform, TransformedLearner

ROLES: dict[str, type[Part]] = {"views": Views, "transform": Transform, "classifier": Learner}
_DEFAULTS = {"views": "center", "transform": "l2", "classifier": "proto"}
_ALIASES = {"multicrop": "crops", "centre": "center", "none": "l2"}


@dataclasses.dataclass(frozen=True)
class Method:
    """A few-shot method: the views of each image, a transform of their features, and a classifier."""

    views: Views
    transform: Transform
    classifier: Learner
    text: str = dataclasses.field(default="", compare=False)  # The method as the user typed it.
    # The settings of the views that `text` asks for. When features come from a file, it decides the rest.
    asked_views: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def described(cls, params: Mapping[str, Mapping[str, Any]], text: str) -> Self:
        """Builds a method from the result of `describe`."""
        parts = {
            role: base.kinds.find(params[role]["name"]).of(
                {k: v for k, v in params[role].items() if k != "name"}
            )
            for role, base in ROLES.items()
        }
        return cls(**parts, text=text)

    def describe(self) -> dict[str, Any]:
        """Returns the name and the settings of each part, by its role."""
        return {role: getattr(self, role).describe() for role in ROLES}

    @property
    def learner(self) -> TransformedLearner:
        return TransformedLearner(self.transform, self.classifier)

    @property
    def needs(self) -> Needs:
        return self.learner.needs

    @property
    def uses_bank(self) -> bool:
        """Whether the method can use a bank. Tuning needs none, but tries more candidates with one."""
        return self.needs.bank or self.needs.validation

    @property
    def code(self) -> str:
        """A fingerprint of the code of any user-defined parts. It is empty if all parts are built in."""
        return "".join(code_fingerprint(getattr(self, role)) for role in ROLES)

    def bind(self, given: Resources) -> Self:
        """Returns a copy whose transform and classifier hold the shared resources in `given`."""
        bound = self.learner.bind(given)
        return dataclasses.replace(self, transform=bound.transform, classifier=bound.classifier)


def parse_method(text: str) -> Method:
    """Parses a method such as `soc`, `crops:9+tcpr`, `tcpr:k=5000+proto` or `tcpr@reference`.

    A part that `text` leaves out is the one that another part implies, or else the default.
    """
    body, at, variant = (piece.strip() for piece in text.partition("@"))
    if at:
        check_choice(f"variant in {text!r}:", variant.lower(), ["reference"])
    typed: dict[str, dict[str, Any]] = {}  # The parts that `text` names, by role.
    names = dict(_DEFAULTS)  # The part to use for each role that `text` leaves out.
    # Split at each +, except in a number such as 1e+2.
    for token in re.split(r"(?i)(?<![\d.]e)\+|\+(?!\d)", body.replace(" ", "")):
        # "crops9" is short for "crops:9".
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
    # Implied views are required of a feature file only if the classifier compares single views.
    insists = method.needs.views and "views" in method.classifier.implies
    asked = params["views"] if "views" in typed or insists else {}
    return dataclasses.replace(method, asked_views={name: method.views.describe()[name] for name in asked})


def _find(typed: str) -> tuple[str, type[Part]]:
    """Returns the role and the class of the part with this name, ignoring case."""
    load_entry_points()
    parts = {name.lower(): (role, part) for role, base in ROLES.items() for name, part in base.kinds.items()}
    parts |= {alias: parts[name] for alias, name in _ALIASES.items()}
    try:
        check_choice("method", typed.lower(), parts)
    except UserError as error:
        raise UserError(f"{error} For one of your own, give its file with --plugin.") from None
    return parts[typed.lower()]


def _settings(part: type[Part], items: list[str]) -> dict[str, str]:
    """Parses items of the form "setting=value". A bare value belongs to the part's first setting."""
    known = {name.lower(): name for name in part.setting_names()}
    values = {}
    for item in items:
        setting, _, value = item.rpartition("=")
        name = known.get(setting.lower(), setting) if setting else next(iter(known.values()), item)
        if name in values:
            raise UserError(f"{part.name} is given the setting {name} twice. Give it once.")
        values[name] = value if part.is_text(name) else value.lower()
    return values


def method_help() -> str:
    """Returns the text of `--help` that lists every part with the first line of its docstring."""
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
