"""Decodes stored images to RGB pixels, whatever their transparency or bit depth."""
