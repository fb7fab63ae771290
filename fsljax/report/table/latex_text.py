"""Writes any text as ASCII that pdflatex prints without further packages, and estimates how wide it is."""

import math
import unicodedata

# Braces prevent ligatures, and stop the `\\` that ends a row from taking the next character as an argument.
_SYMBOLS = {c: "\\" + c for c in "#$%&_{}"} | {c: "{" + c + "}" for c in "[]*`'"}
_SYMBOLS |= {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",  # The default encoding has a straight quote only in the typewriter font.
    "\N{EN DASH}": "--{}",
    "\N{EM DASH}": "---{}",
    "\N{LEFT SINGLE QUOTATION MARK}": "{`}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "{'}",
    "\N{LEFT DOUBLE QUOTATION MARK}": "{``}",
    "\N{RIGHT DOUBLE QUOTATION MARK}": "{''}",
    "\N{MINUS SIGN}": "$-$",
    "°": r"$^\circ$",
}
_LETTERS = ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "i", "dag", "ddag", "S"]
_SYMBOLS |= {letter: rf"\{name}{{}}" for letter, name in zip("ßæÆœŒøØłŁ\u0131†‡§", _LETTERS, strict=True)}
_MATHS = ["pm", "times", "to", "leftarrow", "uparrow", "downarrow", "leq", "geq", "approx", "cdot", "infty"]
_SYMBOLS |= {sign: rf"$\{name}$" for sign, name in zip("±\u00d7→←↑↓≤≥≈·∞", _MATHS, strict=True)}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon"
_GREEK += " phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
for _name in _GREEK.split():
    _case = "CAPITAL" if _name.istitle() else "SMALL"
    _letter = unicodedata.lookup(f"GREEK {_case} LETTER {_name.upper().replace('LAMBDA', 'LAMDA')}")
    _SYMBOLS[_letter] = rf"$\{_name}$"
# Each combining accent, and the name of the command that sets it.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_BREAK_AFTER = "/_:+=,.@\\-"


def latex_text(text: str, longest: float = math.inf) -> str:
    """Escapes text and joins its lines. A word that is more than `longest` em wide may break across lines.

    A character that pdflatex has no font for is written as its code, such as [U+732B].
    """
    return " ".join(_word(word, longest) for word in _normalised(text).split())


def width_of(text: str) -> float:
    """Returns an estimate, which errs on the wide side, of the text's width in em."""
    return sum(map(_width, " ".join(_normalised(text).split())))


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}")


def _word(word: str, longest: float) -> str:
    breakable = width_of(word) > longest
    pieces: list[str] = []
    unbroken = 0.0
    for before, character in zip(" " + word, word, strict=False):
        natural = before in _BREAK_AFTER and not character.isdigit()
        if breakable and pieces and (natural or unbroken + _width(character) > longest):
            pieces.append(r"\allowbreak{}")
            unbroken = 0.0
        elif before == character and character in "-,":  # These would form a dash or a quotation mark.
            pieces.append("{}")
        pieces.append(_printed(character) or f"{{[}}U+{ord(character):04X}{{]}}")
        unbroken += _width(character)
    return "".join(pieces)


def _printed(character: str) -> str | None:
    """Returns the LaTeX that prints a character, or None if there is none."""
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    base, *accents = list(unicodedata.normalize("NFD", character))
    if not (" " <= base <= "~" and all(accent in _ACCENTS for accent in accents) and len(accents) < 2):
        return None
    if accents:
        return rf"\{_ACCENTS[accents[0]]}{{{base}}}" if base.isalpha() else None
    return _SYMBOLS.get(base, base)


def _width(character: str) -> float:
    if not _printed(character):
        return 6.0
    if character in " .,:;!'`|[]il":
        return 0.34
    if character in "()-fjrst":
        return 0.4
    if character in "MW\N{EM DASH}ÆŒ→←∞":
        return 1.05
    narrow = character.isascii() and (character.islower() or character.isdigit()) and character not in "mw"
    return 0.55 if narrow else 0.85
