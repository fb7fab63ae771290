"""One reader for each form in which data sets are stored."""

from collections.abc import Iterator

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.data.boxes import BOXES_FILE
from fsljax.data.dataset import Dataset
from fsljax.data.images import SUFFIXES
from fsljax.data.layout import Layout
from fsljax.data.sources import arrays, cub, folders, lists, packed, tfds
from fsljax.data.sources.naming import split_named

# Each returns None for a folder that is not in its form. The first to answer wins, and what none
# of them claims is read as class folders.
READERS = (packed.read, tfds.read, arrays.read, lists.read, cub.read)


def open_dataset(data: str, layout: Layout | None = None) -> Dataset:
    """Lists a data set's images, without decoding them."""
    if data.partition(":")[0] == "scenes":
        from fsljax.data.sources import scenes

        return scenes.read(data)
    if data.startswith("tfds:"):
        return tfds.read_named(data.removeprefix("tfds:"))
    if not data or not locate(data).exists():
        raise UserError(f"There is no folder {data!r}. Give a data set's folder, tfds:NAME or scenes.")
    if not locate(data).is_dir():
        raise UserError(f"{data} is a file. Give the data set's folder, after unpacking it if need be.")
    for root in _unwrap(locate(data)):
        for reader in READERS:
            if dataset := reader(root):
                return dataset
    if dataset := folders.read(root):
        return dataset
    raise UserError(f"Found no images in {data}. Expected a folder of images for each class.")


def _unwrap(root: epath.Path) -> Iterator[epath.Path]:
    """The folder, and the lone folders that unpacking an archive leaves inside it."""
    for _ in range(4):
        yield root
        inside, files = folders.entries(root)
        if len(inside) != 1 or split_named(inside[0]) or BOXES_FILE in files:
            return
        root /= inside[0]
        if any(file.lower().endswith(SUFFIXES) for file in folders.entries(root)[1]):
            return
