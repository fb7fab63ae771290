"""Exports a fitted classifier as one ONNX file. See docs/onnx.md."""

import importlib
import json
from collections.abc import Sequence

from etils import epath
from jaxtyping import Array, UInt8

from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.rejection import traced_accepted
from fsljax.classifier.thresholds import Threshold
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.features.method import Method
from fsljax.learners import Rows
from fsljax.models import Backbone
from fsljax.models.maps import PLAIN

# The version of the file's input, outputs and metadata. A further key or output does not change it.
FORMAT = 1


def check_export(path: epath.PathLike) -> None:
    """Checks, before a classifier is loaded, that onnx is installed and that `path` can be written."""
    try:
        # Importing `onnx` alone would succeed for any folder of that name.
        importlib.import_module("onnx.helper")
    except ImportError as error:
        raise UserError(f"Writing {path} needs an extra: pip install 'fsljax[onnx]'.") from error
    storage.check_replaceable(path)


def write_onnx(
    path: epath.PathLike, backbone: Backbone, method: Method, fit: FittedClassifier, threshold: Threshold
) -> None:
    """Writes the backbone and the fitted learner as one graph from uint8 images to class probabilities.

    With a threshold, the graph also says whether each image is of a known class.
    """
    check_export(path)
    from fsljax.onnx import tiles
    from fsljax.onnx.convert import convert
    from fsljax.onnx.graph import node, serialized
    from fsljax.onnx.primitives import Unsupported

    if reason := _obstacle(method):
        raise _refusal(method, reason)
    if threshold is not None:
        fit.check_threshold(threshold)
    views = method.views
    size, needs = views.size or backbone.config.image_size, method.needs
    framing = views.framing(backbone.config)

    def classify(read: Sequence[Array], pixels: UInt8[Array, "1 size size 3"]) -> list[Array]:
        """Returns the probabilities and then, if there is a threshold, 1 for known or 0 for unknown."""
        readouts = read if needs.readouts else ()
        query = Rows.of(read[-1][:, None], None, readouts, pixels if needs.pixels else None)
        probabilities = fit.traced_probabilities(query)
        if threshold is None:
            return [probabilities[0]]
        return [probabilities[0], traced_accepted(fit, query, probabilities, threshold).astype("float32")]

    def outputs(image: UInt8[Array, "size size 3"]) -> list[Array]:
        pixels = image[None]
        read = views.readout(needs)(backbone, pixels / 255)
        if framing.tile_above is None:
            return classify(read, pixels)
        # The further outputs take the batch as one long picture: first all of it, and then its tiles.
        averaged = [tiles.mean_of_other_images(x) for x in read]
        # They are reversed, so that `tiled` is the last output with or without a threshold.
        return [*classify(read, pixels), *reversed(classify(averaged, tiles.of_first_image(pixels)))]

    try:
        with PLAIN(True):
            source, *results = convert(outputs, (size, size, 3), "uint8")
    except Unsupported as error:
        reason = f"it or its backbone uses {error}, which fsljax cannot write as ONNX"
        raise _refusal(method, reason) from error
    metadata = {
        "format": FORMAT,
        "classes": fit.classes,
        "resize": {
            "size": size,
            "interpolation": backbone.config.interpolation,
            "crop_fraction": framing.crop_fraction,
            "squash": framing.squash,
            # A program that does not fold long pictures does far better to tile them than to squash them.
            "tile_above": framing.tile_above or framing.fold_above,
        },
        "fold_above": framing.fold_above,
        "pixel_scale": fit.photos.pixel_scale,
        "method": method.describe(),
        "threshold": threshold,
    }
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    names = ["images", "probabilities", "tiled"]
    if threshold is not None:
        names[2:2] = "known", "tiled_known"
        # Equal operations are written once, so `tiled` could lose its name to a step towards `tiled_known`.
        results[3:] = [node("Identity", [tiled], tiled.layout) for tiled in results[3:]]
    names = names[: 1 + len(results)]
    storage.write_bytes(path, serialized(source, results, names=names, metadata=texts))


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
