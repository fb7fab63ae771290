"""The flags that say where a data set keeps its classes, for every command that takes data."""

import argparse

from fsljax.data.layout import Layout


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the classes are (needed only if a message asks)")

    def add(flag: str, metavar: str, about: str) -> None:
        group.add_argument(flag, metavar=metavar, default="", help=about)

    add("--labels", "FILE", "the list or table that holds the labels; none takes them from the folders")
    add("--image-column", "NAME", "its column of file names, by title or by place from 1")
    add("--label-column", "NAME", "its column of classes; A,B,C for one-hot columns; none for the folders")
    add("--split-column", "NAME", "its column of train, val and test; none ignores it")
    add("--class-pattern", "REGEX", r"the class in a file's name, in parentheses: '(.+)_\d+$'")
    add("--class-level", "N", "which of nested folders is the class: 1, 2, or 1,2 for both together")
    group.add_argument("--pool-splits", action="store_true", help="take all splits as one unsplit set")


def layout_of(args: argparse.Namespace) -> Layout:
    return Layout.of(args)
