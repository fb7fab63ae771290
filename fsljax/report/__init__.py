"""Presents results as HTML pages, contact sheets and tables."""
