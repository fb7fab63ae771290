"""Convolutions arranged by hand for a lone CPU, where XLA's own are slow."""
