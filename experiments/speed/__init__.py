"""The rows of `experiments/benchmark.py`."""
