"""One reader for each form in which data sets are stored."""

from fsljax.data.dataset import Dataset
from fsljax.data.sources import folders
from fsljax.errors import UserError
from fsljax.storage import locate

# Each returns None for a path that is not in its form. The first to answer wins.
READERS = (folders.read,)


def open_dataset(data: str) -> Dataset:
    """Lists a data set's images, without reading them."""
    if data.partition(":")[0] == "scenes":
        from fsljax.data.sources import scenes

        return scenes.read(data)
    root = locate(data)
    if not data or not root.exists():
        raise UserError(f"There is no folder {data!r}. Give a data set's folder, tfds:NAME or scenes.")
    for reader in READERS:
        if dataset := reader(root):
            return dataset
    if not root.is_dir():
        raise UserError(f"{data} is a file. Give the data set's folder, after unpacking it if need be.")
    raise UserError(f"Found no images in {data}. Expected a folder of images for each class.")
