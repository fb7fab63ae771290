"""Finds the local files behind the addresses at which a labelling tool showed them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from fsljax.core.text import path_key
from fsljax.data.labels.finder import Finder

_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.*)")  # Label Studio serves a local folder here.
_UPLOAD = re.compile(r"(^|/)data/upload/")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file.


def is_address(cell: str) -> bool:
    """Returns whether a cell is a URL, or one of Label Studio's paths on its own server."""
    return "://" in cell or bool(_LOCAL_FILE.match(cell) or _UPLOAD.search(cell))


def local_paths(addresses: Sequence[str], finder: Finder) -> list[str]:
    """Returns a path that `finder` can look up for each address.

    The tool's folders are often not the user's, so an image whose folder is not there is matched by its name
    alone. An uploaded image is also matched by the name that it had before the upload. A name that several
    addresses share matches nothing, because it could give an image another's label.
    """
    paths = {address: _path(address, finder) for address in addresses}
    missing = {address: path for address, path in paths.items() if not _is_there(path, finder)}
    if not missing:
        return [paths[address] for address in addresses]
    files: dict[str, list[str]] = defaultdict(list)
    for file in finder.tree.images():
        files[_name_key(file)].append(file)
    keys = {path: _name_key(path) for path in paths.values()}
    uses = Counter(keys.values())
    original_uses = Counter(_UPLOAD_PREFIX.sub("", key) for key in keys.values())
    for address, path in missing.items():
        folder, key = path_key(path).rpartition("/")[0], keys[path]
        uploaded, original = _UPLOAD.search(address), _UPLOAD_PREFIX.sub("", key)
        if key in files and uses[key] == 1 and (uploaded or not finder.has_class(folder)):
            found = files[key]
        elif uploaded and original in files and original_uses[original] == 1:
            found = files[original]
        else:
            continue
        if len(found) == 1:
            paths[address] = found[0]
    return [paths[address] for address in addresses]


def _path(address: str, finder: Finder) -> str:
    """Returns the path in an address, without percent-encoding and without a query such as a signature."""
    if not is_address(address) or finder.has_image(address):
        return address
    if local := _LOCAL_FILE.search(address):
        return local[1] if finder.has_image(local[1]) else unquote(local[1])
    return unquote(address.partition("?")[0])


def _is_there(path: str, finder: Finder) -> bool:
    return finder.has_image(path) or (os.path.isabs(path) and os.path.isfile(path))


def _name_key(path: str) -> str:
    """Returns a file's name as an upload stores it: with underscores for spaces, and no punctuation."""
    return re.sub(r"[^-\w.]", "", path_key(path).rpartition("/")[2].replace(" ", "_"))
