"""What a labelling tool's export holds, and how it gives each image its class."""

import dataclasses
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.labels.cell_table import title_key
from fsljax.data.labels.columns import CLASS
from fsljax.data.labels.errors import MissingColumn
from fsljax.data.labels.finder import ListedFile
from fsljax.data.layout import NONE, Layout

_USUAL_FIELDS = (*CLASS, "choice", "groundtruth", "groundtruthlabel")


@dataclasses.dataclass(frozen=True)
class Annotation:
    """What one annotator said about one image. An image that nobody has labelled has no labels."""

    image: str
    where: str  # File and entry, for messages.
    labels: dict[str, list[str]]  # The labels in each field. A field is a question, such as "species".
    split: str | None = None


@dataclasses.dataclass(frozen=True)
class Export:
    """The content of a file that a labelling tool wrote."""

    path: str
    tool: str
    annotations: list[Annotation]
    # The fields that are used only if there is no other, such as the labels of boxes.
    minor_fields: frozenset[str] = frozenset()
    also_read: tuple[epath.Path, ...] = ()  # Other files that were needed, such as a list of class names.

    def field(self, layout: Layout) -> str:
        """Returns the field that holds the classes. If several could, the user is asked."""
        values: dict[str, set[str]] = defaultdict(set)
        for annotation in self.annotations:
            for name, labels in annotation.labels.items():
                if labels:
                    values[name].update(labels)
        if not values:
            raise UserError(f"{self.path} is an export from {self.tool} in which no image has a label.")
        if layout.label_column:
            if named := [name for name in values if title_key(name) == title_key(layout.label_column)]:
                return layout.label_column if layout.label_column in named else named[0]
            raise MissingColumn(
                f"{self.path} has no labels called {layout.label_column!r}, only {abbreviate(list(values))}."
            )
        fields = [name for name in values if name not in self.minor_fields] or list(values)
        usual = [name for name in fields if title_key(name) in _USUAL_FIELDS and len(values[name]) > 1]
        if len(usual or fields) == 1:
            return (usual or fields)[0]
        choices = "".join(
            f"\n  --label-column {shlex.quote(name)} gives {len(values[name]):,}: "
            f"{abbreviate(sorted(values[name]), 3)}"
            for name in fields[:20]
        )
        raise UserError(f"{self.path} has several kinds of label. Which are the classes?{choices}")

    def entries(self, field: str, layout: Layout, notes: list[str]) -> list[ListedFile]:
        """Returns an entry for each label of each image. Warnings are appended to `notes`.

        If an image has several annotations, the labels that more than half of them give are taken.
        """
        by_image: dict[str, list[Annotation]] = defaultdict(list)
        for annotation in self.annotations:
            by_image[annotation.image].append(annotation)
        entries, unlabelled, disputed, outvoted = [], [], [], []
        for image, annotations in by_image.items():
            votes = Counter(frozenset(each.labels[field]) for each in annotations if each.labels.get(field))
            if not votes:
                unlabelled.append(image)
                continue
            labels, count = votes.most_common(1)[0]
            if 2 * count <= votes.total():
                disputed.append(image)
                continue
            if len(votes) > 1:
                outvoted.append(image)
            split = None if layout.split_column == NONE else annotations[0].split
            entries += [ListedFile(image, label, annotations[0].where, split) for label in sorted(labels)]
        if not entries:
            raise UserError(f"The annotators in {self.path} agree on no image. Review their labels.")
        others = {name for each in self.annotations for name, labels in each.labels.items() if labels}
        if (others := others - {field} - self.minor_fields) and not layout.label_column:
            rest = abbreviate(sorted(others))
            notes.append(f"Taking the classes of {self.path} from {field}, not {rest}. See --label-column.")
        notes += self._note("Leaving out the images that have no label", unlabelled)
        notes += self._note("Leaving out the images whose annotators disagree, with no majority,", disputed)
        notes += self._note("Taking the majority's label where annotators disagree", outvoted)
        return entries

    def _note(self, text: str, images: Sequence[str]) -> list[str]:
        return [f"{text} in {self.path}: {abbreviate(images, 3)}."] if images else []
