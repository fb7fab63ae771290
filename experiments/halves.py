"""Copies a folder of classes: the first half by name into train/, and the rest into test/.

    python -m experiments.halves birds20 birds
    python -m experiments.halves birds/train birds-tuning    # settings are chosen here, never on birds/test

A boxes.csv, whose first column is the path, goes along."""

import argparse
import csv
import shutil
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args(argv)
    if not args.source.is_dir() or args.target.exists():
        raise SystemExit(f"{args.source} must be a folder, and {args.target} must not exist yet.")
    classes = sorted(path.name for path in args.source.glob("[!.]*") if path.is_dir())
    splits = {name: "train" if 2 * place < len(classes) else "test" for place, name in enumerate(classes)}
    for name, split in splits.items():
        shutil.copytree(args.source / name, args.target / split / name)
    if (boxes := args.source / "boxes.csv").exists():
        header, *rows = filter(None, csv.reader(boxes.read_text("utf-8").splitlines()))
        moved = [[f"{splits[path.partition('/')[0]]}/{path}", *edges] for path, *edges in rows]
        with (args.target / boxes.name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *moved])


if __name__ == "__main__":
    main()
