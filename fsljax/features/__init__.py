"""Computes feature vectors from images, and reads and writes the files that hold them."""

from fsljax.features.files import Features, load_features, save_features

__all__ = ["Features", "load_features", "save_features"]
