"""Converts a classifier to and from the header and arrays of its file.

The file holds the method with all of its settings, the features of the support and of any unlabelled photos,
the calibration, and the fitted state, whose arrays are named by their pytree paths.
"""

from typing import Any, NamedTuple

import numpy as np

from fsljax.classifier.calibration import HeldOut
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.names import ClassNames
from fsljax.classifier.photos import Photos
from fsljax.classifier.pile import Pile
from fsljax.core.errors import UserError
from fsljax.core.registry import code_fingerprint
from fsljax.data.pixels.scale import FULL_RANGE
from fsljax.features import Features
from fsljax.features.method import Method, parse_method
from fsljax.learners import Rows

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
_STATE = "state."
_SAMPLE = "held_out."
_PILE = "pile."


class Contents(NamedTuple):
    """What a classifier's file holds, apart from the plain values in its header."""

    method: Method
    bank: Features | None
    photos: Photos
    pile: Pile | None
    state: Arrays  # The learner's fitted state.
    inverse_temperature: float
    sample: HeldOut | None  # The cross-validation that calibrated it. Older files lack it.
    rejection_thresholds: dict[float, float]  # By false reject rate.


def pack(method: Method, bank: Features | None, fitted: FittedClassifier) -> tuple[Header, Arrays]:
    """Returns the header and arrays that store a method, its bank, its support and its fitted state."""
    photos, calibrated = fitted.photos, fitted.calibrated
    header: Header = {"method": method.text, "params": method.describe(), "code": method.code}
    header |= {"names": photos.names, "class_names": photos.class_names, "pixel_scale": photos.pixel_scale}
    header["scale"] = calibrated.inverse_temperature
    header["rejection_thresholds"] = list(calibrated.rejection_thresholds.items())
    arrays = photos.rows.arrays() | _prefixed(_STATE, calibrated.fitted.arrays())
    if calibrated.sample is not None:
        arrays |= _prefixed(_SAMPLE, calibrated.sample._asdict())
    if fitted.pile:
        arrays |= _prefixed(_PILE, fitted.pile.arrays())
    if bank:
        arrays |= {"bank": bank.rows.features, "bank_labels": bank.labels}
    return header, arrays | {
        "digests": photos.digests,
        "thumbnails": np.frombuffer(b"".join(photos.thumbnails), np.uint8),
        "thumbnail_ends": np.cumsum([len(file) for file in photos.thumbnails]),
    }


def unpack(header: Header, arrays: Arrays) -> Contents:
    """Inverts `pack`. Raises UserError if the method's code now needs other features than those stored."""
    if header["format"] == 1:
        _migrate(header, arrays)
    method = Method.described(header["params"], header["method"])
    bank = None
    if method.needs.bank:
        bank = Features.of(arrays["bank"][:, None], arrays["bank_labels"], [])
    files = [part.tobytes() for part in np.split(arrays["thumbnails"], arrays["thumbnail_ends"][:-1])]
    # A changed learner can be refitted from the stored features, but other features would need the photos.
    same_views = header["format"] == 1 or header["code"].startswith(code_fingerprint(method.views))
    held = "readout0" in arrays, "pixels" in arrays
    if not same_views or held != (method.needs.readouts, method.needs.pixels):
        raise UserError(
            f"The code of {method.text} has changed since this classifier was saved, and may see other "
            "features. Fit it again from the photos, with --support."
        )
    photos = Photos(
        names=header["names"],
        class_names=header["class_names"],
        digests=arrays["digests"],
        rows=Rows.from_arrays(arrays),
        thumbnails=files[: len(header["names"])],  # Splitting gives one part even if there is no photo.
        pixel_scale=dict(header["pixel_scale"]),
    )
    sample, pile = _with_prefix(_SAMPLE, arrays), _with_prefix(_PILE, arrays)
    return Contents(
        method=method,
        bank=bank,
        photos=photos,
        pile=Pile.from_arrays(pile) if pile else None,
        state=_with_offsets(_with_prefix(_STATE, arrays)),
        inverse_temperature=header["scale"],
        rejection_thresholds=dict(header.get("rejection_thresholds", [])),
        sample=HeldOut(**sample) if sample else None,
    )


def pack_names(names: ClassNames | None, classes: list[str]) -> tuple[Header, Arrays]:
    """Returns the entries that store the classes' texts with their features, so that no encoder is needed."""
    if names is None:
        return {}, {}
    header = {"descriptions": names.descriptions, "texts": names.prompts(classes)}
    return header, {"text_features": names.embed(classes)}


def unpack_names(header: Header, arrays: Arrays, source: str | None) -> ClassNames | None:
    """Inverts `pack_names`. `source` is the model that would embed the name of a further class."""
    if "texts" not in header:
        return None
    features = dict(zip(header["texts"], arrays["text_features"], strict=True))
    return ClassNames(source, header["descriptions"], features)


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Returns the arrays whose names begin with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _with_offsets(state: Arrays) -> Arrays:
    """Gives offsets of zero to a discriminant that was stored without any, so that it answers as before."""
    shares = [name for name in state if name.endswith(".discriminant.shares")]
    return {name.removesuffix("shares") + "offsets": np.zeros_like(state[name]) for name in shares} | state


def _migrate(header: Header, arrays: Arrays) -> None:
    """Upgrades the content of a format-1 file in place.

    Format 1 stored no fitted state, and the method only as it was typed. The method's defaults must therefore
    stay as they were, which tests/release checks.
    """
    method = parse_method(header["method"])
    if method.views.name == "focus":  # Only later releases have these views. `adapt` then implied `whole`.
        method = parse_method(f"whole+{header['method']}")
    header |= {"params": method.describe(), "code": "", "pixel_scale": FULL_RANGE}
    arrays |= {"vectors": arrays["features"], "bank_labels": np.zeros(len(arrays["bank"]), int)}
