"""Labels a pile of photos with a classifier's help. `fsljax label` is a page over this."""

from fsljax.classifier.labelling.labelling import Labelling

__all__ = ["Labelling"]
