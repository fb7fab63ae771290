"""Users' text, so that it stays text in the formats that we write."""

import re

_LATEX = {c: "\\" + c for c in "#$%&_{}"} | {c: "{" + c + "}" for c in "[]*`'"}
_LATEX |= {
    character: f"\\text{name}{{}}"
    for character, name in zip(
        '\\^~<>|"',
        ["backslash", "asciicircum", "asciitilde", "less", "greater", "bar", "quotedbl"],
        strict=True,
    )
}


def csv_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell


def markdown_text(text: str) -> str:
    """On one line. An underscore inside a word means nothing, so it is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    """On one line. The braces stop ligatures, and keep a row's first character from `\\\\`."""
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"-(?=-)", "-{}", escaped).replace("±", r"$\pm$")
