"""Reads labels from the tables and exports that lie beside the images."""
