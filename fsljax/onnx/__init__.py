"""Exports a fitted classifier as one ONNX file. See docs/onnx.md."""

import importlib
import json

from etils import epath
from jaxtyping import Array, Float, UInt8

from fsljax.classifier.fitted import FittedClassifier
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.features.method import Method
from fsljax.learners import Rows
from fsljax.models import Backbone
from fsljax.models.maps import PLAIN

FORMAT = 1  # The version of the file's input, output and metadata.


def check_export(path: epath.PathLike) -> None:
    """Checks, before a classifier is loaded, that onnx is installed and that `path` can be written."""
    try:
        # Importing `onnx` alone would succeed for any folder of that name.
        importlib.import_module("onnx.helper")
    except ImportError as error:
        raise UserError(f"Writing {path} needs an extra: pip install 'fsljax[onnx]'.") from error
    storage.check_replaceable(path)


def write_onnx(path: epath.PathLike, backbone: Backbone, method: Method, fit: FittedClassifier) -> None:
    """Writes the backbone and the fitted learner as one graph from uint8 images to class probabilities."""
    check_export(path)
    from fsljax.onnx.convert import convert
    from fsljax.onnx.graph import serialized
    from fsljax.onnx.primitives import Unsupported

    if reason := _obstacle(method):
        raise _refusal(method, reason)
    views = method.views
    size, needs = views.size or backbone.config.image_size, method.needs
    framing = views.framing(backbone.config)

    def probabilities(image: UInt8[Array, "size size 3"]) -> Float[Array, " way"]:
        pixels = image[None]
        read = views.readout(needs)(backbone, pixels / 255)
        readouts = read if needs.readouts else ()
        query = Rows.of(read[-1][:, None], None, readouts, pixels if needs.pixels else None)
        return fit.traced_probabilities(query)[0]

    try:
        with PLAIN(True):
            source, result = convert(probabilities, (size, size, 3), "uint8")
    except Unsupported as error:
        reason = f"it or its backbone uses {error}, which fsljax cannot write as ONNX"
        raise _refusal(method, reason) from error
    metadata = {
        "format": FORMAT,
        "classes": fit.photos.classes,
        "resize": {
            "size": size,
            "interpolation": backbone.config.interpolation,
            "crop_fraction": framing.crop_fraction,
            "squash": framing.squash,
            "tile_above": framing.tile_above,
        },
        "fold_above": framing.fold_above,
        "pixel_scale": fit.photos.pixel_scale,
        "method": method.describe(),
    }
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    storage.write_bytes(path, serialized(source, result, names=("images", "probabilities"), metadata=texts))


def _obstacle(method: Method) -> str | None:
    """Returns the reason why this method cannot be exported, or None if none is known before tracing."""
    views = type(method.views)
    if method.needs.queries:
        return "its answer for one image depends on the other queries"
    if method.needs.views:
        return "it compares several views of an image, and the file is given one"
    if not vars(views).get("exportable"):
        return f"the views `{views.name}` choose their own boxes in an image, and the file is given just one"
    return None


def _refusal(method: Method, reason: str) -> UserError:
    return UserError(f"Cannot export {method.text}: {reason}. adapt, proto and tune export on our backbones.")
