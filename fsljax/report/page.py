"""Builds self-contained HTML pages. A plain string is always escaped: only `Html` passes as markup."""

import base64
import html
import importlib.resources
import io
import re
from collections.abc import Iterable

from etils import epath
from PIL import Image

from fsljax.core import storage
from fsljax.core.errors import UserError

_START = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="fsljax">'
STYLE = (importlib.resources.files("fsljax.report") / "style.css").read_text(encoding="utf-8")


class Html(str):
    """Markup in which all text has been escaped."""


def join(parts: Iterable[object]) -> Html:
    """Concatenates the parts, escaping all but those that are already `Html`."""
    return Html("".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Returns an element, as in `tag("p", "text", class_="note")`. Attribute names lose a trailing `_`."""
    return Html(f"<{name}{_attributes(attributes)}>{join(children)}</{name}>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def image(picture: Image.Image | bytes, alt: str, media: str = "image/png") -> Html:
    """Embeds a photo as a JPEG, or the bytes of a file of type `media` as they are."""
    if isinstance(picture, Image.Image):
        buffer = io.BytesIO()
        picture.convert("RGB").save(buffer, "JPEG", quality=80)
        picture, media = buffer.getvalue(), "image/jpeg"
    source = f"data:{media};base64,{base64.b64encode(picture).decode()}"
    return Html(f"<img{_attributes({'src': source, 'alt': alt})}>")


def with_contents(parts: Iterable[Html]) -> list[Html]:
    """Returns the parts after a table of contents, which links to each of them that is an `h2` heading."""
    links: list[Html] = []
    body: list[Html] = []
    for part in parts:
        if heading := re.fullmatch("<h2>([^<]*)</h2>", part):
            anchor = f"section-{len(links) + 1}"
            links.append(tag("li", tag("a", Html(heading[1]), href=f"#{anchor}")))
            body.append(tag("div", id=anchor))
        body.append(part)
    return [tag("nav", tag("ul", *links), class_="contents"), *body]


def write_page(path: epath.PathLike, title: str, *body: object) -> None:
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    head = f"{_START}{viewport}{tag('title', title)}<style>{STYLE}</style>"
    page = f"{head}\n{tag('body', tag('h1', title), *body, class_='report')}</html>\n"
    storage.write_bytes(path, page.encode(errors="replace"))  # A file's name need not be valid Unicode.


def check_replaceable(path: epath.PathLike) -> None:
    """Raises UserError if writing a page to `path` would replace anything but an earlier report."""
    storage.check_replaceable(path, "report", _START)


def checked_path(output: epath.PathLike) -> epath.Path:
    """Returns the path of a run's report, after checking its ending and that it may be written."""
    file = storage.locate(output)
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"A report's name must end in .html, unlike {output}.")
    check_replaceable(file)
    return file


def _attributes(attributes: dict[str, object]) -> str:
    return "".join(f' {name.rstrip("_")}="{html.escape(str(value))}"' for name, value in attributes.items())
