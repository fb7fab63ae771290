"""One reader for each form in which data sets are stored."""

from etils import epath

from fsljax.data.dataset import Dataset
from fsljax.data.sources import folders
from fsljax.errors import UserError

# Each returns None for a path that is not in its form. The first to answer wins.
READERS = (folders.read,)


def open_dataset(data: str) -> Dataset:
    """Lists a data set's images, without reading them."""
    if data.partition(":")[0] == "scenes":
        from fsljax.data.sources import scenes

        return scenes.read(data)
    for reader in READERS:
        if dataset := reader(epath.Path(data)):
            return dataset
    raise UserError(f"Found no images in {data}.")
