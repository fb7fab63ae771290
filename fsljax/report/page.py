"""Builds self-contained HTML pages. A plain string is always escaped: only `Html` passes as markup."""

import base64
import html
import io
from collections.abc import Iterable

from etils import epath
from PIL import Image

from fsljax.core import storage
from fsljax.core.errors import UserError

_START = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="fsljax">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d0d7de }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #e6e9ed }
th { background: #f6f8fa }
img { max-width: 100% }
figure { margin: 0 }
.row { display: flex; gap: .3rem }
.row figure { flex: 0 1 128px }
figcaption { max-width: 18rem; font-size: 12px; color: #57606a; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
@media (max-width: 40rem) {
  th, td { padding: .3rem; font-size: 13px }
  td { max-width: 7rem; overflow-wrap: break-word }
}
"""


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


def write_page(path: epath.PathLike, title: str, *body: object) -> None:
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    head = f"{_START}{viewport}{tag('title', title)}<style>{_STYLE}</style>"
    page = f"{head}\n{tag('body', tag('h1', title), *body)}</html>\n"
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
