"""Reads data sets, and turns their images into crops, training batches and episodes."""
