"""Runs `fsljax run ...` as `python -m fsljax.main ...`."""

import sys

from fsljax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["run", *sys.argv[1:]]))
