"""Image sources, crops, training batches and episodes."""
