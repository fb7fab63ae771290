"""The plain data classes in which a `Labelling` reports its answers and its progress."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PhotoAnswer:
    """A photo's label or, if it has none, the classifier's guess."""

    photo: int  # The index in `Labelling.paths`.
    name: str  # The path from the pile.
    label: str | None
    guess: str | None  # None for a labelled photo, and until two classes have photos.
    ranking: tuple[tuple[str, float], ...]  # The best classes, with their scores.


@dataclasses.dataclass(frozen=True)
class ClassCount:
    """The numbers of a pile's photos that are labelled with a class, and that are guessed to be of it."""

    name: str
    labelled: int
    guessed: int
    of_support: bool  # Such a class cannot be renamed or removed.


@dataclasses.dataclass(frozen=True)
class LabellingProgress:
    """Says how far the labelling has come, and how well the classifier does."""

    photos: int
    labelled: int
    classes: list[ClassCount]  # In the order in which they were added, and `NO_CLASS` last.
    recent: tuple[int, int]  # How many of the latest labelled photos had been guessed rightly, of how many.
    expected_accuracy: float | None  # The mean score of the guesses for the unlabelled photos.
    last_change: str | None  # What `undo` would take back.
    last_change_is_outside: bool  # Whether another program made that change, by saving the file.
    is_current: bool  # Whether the guesses take all labels into account.
