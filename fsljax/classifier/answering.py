"""Reads and embeds queries a chunk at a time, for predictions, probabilities or suggestions."""

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from fsljax.classifier import checks, inputs, queries
from fsljax.classifier.candidates import Candidates
from fsljax.classifier.findings import Prediction, Suggestion
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.inputs import Images
from fsljax.classifier.photos import embed_rows
from fsljax.classifier.thresholds import Threshold
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.method import Method
from fsljax.learners import Rows

logger = logging.getLogger(__name__)


def predictions(
    embed: Embedder,
    method: Method,
    fitted: FittedClassifier,
    images: Images,
    threshold: Threshold,
    candidates: Candidates | None = None,
) -> Iterator[Prediction]:
    """Yields a prediction for each image, in order, and adds the images to any `candidates`."""
    fitted.check_threshold(threshold)
    for chunk in _read_queries(fitted, images):
        for fault in chunk.faults:
            logger.warning("%s", fault)
        answers = [Prediction(name, None, 0.0, "unreadable") for name in chunk.names]
        blank = np.asarray(chunk.readable.blank)
        for position in chunk.positions[blank]:
            answers[position] = Prediction(chunk.names[position], None, 0.0, "unknown")
        pictures = chunk.readable.take(np.flatnonzero(~blank))
        if len(pictures):
            rows = _embed_queries(embed, method, fitted, pictures)
            if candidates is not None:
                candidates.add(pictures, rows)
            found = fitted.predictions(pictures.names, rows, threshold)
            for position, answer in zip(chunk.positions[~blank], found, strict=True):
                answers[position] = answer
        if len(pictures) < len(answers):
            embed.advance(len(answers) - len(pictures))
        yield from answers


def probabilities(
    embed: Embedder, method: Method, fitted: FittedClassifier, images: Images
) -> Float[np.ndarray, "image classes"]:
    """Returns the probability of every class for each image. A blank image gets equal ones."""
    way = len(fitted.classes)
    found = [np.zeros((0, way))]
    for chunk in _read_queries(fitted, images):
        readable = chunk.all_images()
        of_chunk = fitted.probabilities(_embed_queries(embed, method, fitted, readable))
        found.append(np.where(np.asarray(readable.blank)[:, None], 1 / way, of_chunk))
    return np.concatenate(found)


def suggestions(
    embed: Embedder, method: Method, fitted: FittedClassifier | None, images: Images, count: int
) -> list[Suggestion]:
    """Returns the images that are most worth labelling. `fitted` is None if no class is known yet."""
    items, candidates = list(inputs.each_image(images)), Candidates(fitted)
    scale = fitted.photos.pixel_scale if fitted else None
    with progress("Embedding the images", len(items), "images") as advance:
        embed = dataclasses.replace(embed, advance=advance)
        for pictures in queries.read_pictures(items, scale, skipped=advance):
            candidates.add(pictures, _embed_queries(embed, method, fitted, pictures))
    if items and not len(candidates):
        raise UserError("Every image is blank or unreadable, so there is nothing to suggest.")
    return candidates.suggest(count)


def _embed_queries(
    embed: Embedder, method: Method, fitted: FittedClassifier | None, images: ImageSet
) -> Rows:
    if fitted and fitted.pile:
        return fitted.pile.rows_for(embed, method, images)
    return embed_rows(embed, method, images)


def _read_queries(fitted: FittedClassifier, images: Images) -> Iterator[queries.Chunk]:
    """Reads the queries as this classifier needs them. A transductive method gets all in a single chunk."""
    transductive = fitted.needs.queries
    size = None if transductive else queries.CHUNK
    for chunk in queries.read_in_chunks(images, size, fitted.photos.pixel_scale):
        if transductive:
            checks.warn_of_few_queries(len(chunk.names), len(fitted.photos.classes))
        yield chunk
