"""The page of `fsljax label`: a thin server over `Labelling`, and the files in `static/`."""
