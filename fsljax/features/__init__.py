"""Computes feature vectors from images, and reads and writes the files that hold them."""

from fsljax.features.files import load_features, save_features
from fsljax.features.stored import Features

__all__ = ["Features", "load_features", "save_features"]
