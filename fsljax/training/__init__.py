"""One training loop, and a file for each objective."""
