"""The flags that say where a data set keeps its classes, for every command that takes data."""

import argparse

from fsljax.data.layout import Layout


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the classes are (needed only if a message asks)")

    def add(flag: str, metavar: str, about: str) -> None:
        group.add_argument(flag, metavar=metavar, default="", help=about)

    add("--labels", "FILE", "the list or table that holds the labels; `none` uses the folder names")
    add("--image-column", "NAME", "the table's column of file names, by title or by number from 1")
    add("--label-column", "NAME", "the column of classes; A,B,C if one-hot; `none` uses the folder names")
    add("--split-column", "NAME", "the column that says train, val or test; `none` ignores it")
    add("--class-pattern", "REGEX", r"a pattern whose group is the class in a file's name, as in '(.+)_\d+$'")
    add(
        "--class-level",
        "N",
        "the level of nested folders that names the class: 1, 2, 1,2 for both, or 0 for one class",
    )
    group.add_argument("--pool-splits", action="store_true", help="take all splits as one unsplit set")
    group.add_argument("--skip-multi-label", action="store_true", help="leave out images with several labels")
    group.add_argument(
        "--keep-unlabelled", action="store_true", help="take a folder such as no_label for a class"
    )


def layout_of(args: argparse.Namespace) -> Layout:
    """Returns the layout that the flags describe."""
    return Layout.of(args)
