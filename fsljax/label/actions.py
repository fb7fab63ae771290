"""The actions that the page may ask for. Each passes its JSON arguments on to `Labelling`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from fsljax.classifier.labelling import Labelling
from fsljax.core import storage


@dataclasses.dataclass(frozen=True)
class SavePlaces:
    """The places to save to. The command line chooses them, so that a request can never name a file."""

    labels: str
    classifier: str
    answers: str
    folders: str

    @classmethod
    def beside(
        cls, labels: str, *, classifier: str | None, answers: str | None, folders: str | None
    ) -> "SavePlaces":
        """Names each output that is None after the file of labels."""
        stem = os.path.splitext(labels)[0]
        return cls(
            labels=labels,
            classifier=classifier or f"{stem}-classifier.npz",
            answers=answers or f"{stem}-answers.csv",
            folders=folders or f"{stem}-sorted",
        )


def actions(labelling: Labelling, outputs: SavePlaces) -> dict[str, Callable[..., object]]:
    """Returns the function for each action's name."""

    def about() -> dict[str, Any]:
        return {"pile": labelling.pile, "outputs": outputs, "no_class": labelling.NO_CLASS}

    def label(labels: list[tuple[int, str | None]]) -> None:
        labelling.label(dict(labels))

    def save_classifier() -> str:
        with storage.locked(outputs.classifier):
            labelling.classifier().save(outputs.classifier)
        return f"Saved the classifier as {outputs.classifier}."

    def save_answers() -> str:
        labelling.save_answers(outputs.answers)
        return f"Saved the answers as {outputs.answers}."

    def save_folders() -> str:
        return str(labelling.sort_into(outputs.folders))

    own: list[Callable[..., object]] = [about, label, save_classifier, save_answers, save_folders]
    passed_on: list[Callable[..., object]] = [
        *(labelling.progress, labelling.suggest, labelling.gallery, labelling.answers, labelling.nearest),
        *(labelling.add_class, labelling.rename_class, labelling.remove_class, labelling.undo),
    ]
    return {function.__name__: function for function in own + passed_on}
