"""The tables and figures of both papers. Run each from the checkout, as `python -m experiments.NAME`."""
