"""Builds galleries of photos, with the markup and the style that the labelling page has."""

import os
from collections import Counter
from collections.abc import Iterable

from fsljax.report.page import Html, tag


def gallery(cards: Iterable[Html]) -> Html:
    return tag("div", *cards, class_="gallery")


def card(picture: Html | str, answer: object, name: Html, *details: object) -> Html:
    """Returns a picture above its answer or class, its name from `ShortNames`, and any details."""
    caption = tag("figcaption", tag("span", answer, class_="answer"), name, *details)
    return tag("figure", picture, caption, class_="card")


class ShortNames:
    """Shows a path by its file's name, with its folder too if another path has that name."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._uses = Counter(map(os.path.basename, set(paths)))

    def __call__(self, path: str) -> Html:
        """Returns the short name. Pointing at it shows the whole path."""
        folder, name = os.path.split(path)
        short = os.path.join(os.path.basename(folder), name) if self._uses[name] > 1 else name
        return tag("span", short, class_="name", title=path)
