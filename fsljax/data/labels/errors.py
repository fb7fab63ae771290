"""The errors of a label file that may be passed over, because another file or the folders give the labels."""

from fsljax.core.errors import UserError


class NoLabels(UserError):
    """Raised when a file gives no labels. The caller may still find them in another file."""


class ImagesWithoutLabels(NoLabels):
    """Raised when a file names images but gives no labels, as a competition's test.csv does."""


class EmptyLabelColumn(ImagesWithoutLabels):
    """Raised when a table has a column for the labels, but nothing is written in it."""


class MissingColumn(UserError):
    """Raised when a table lacks a column that the user named. The user may have meant another table."""
