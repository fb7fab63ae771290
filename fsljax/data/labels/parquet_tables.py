"""Reads the columns of a Parquet file, other than those that hold images, as a table."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import DamagedFile, UserError, is_out_of_memory
from fsljax.data.downloads import check_download
from fsljax.data.labels.cell_table import CellTable
from fsljax.data.naming import kept_apart


def read(path: epath.Path) -> CellTable:
    """Reads every column except those of images. Class numbers become the names in the Hub's metadata."""
    with opened(path) as file:
        schema = file.schema_arrow
        cells = file.read([field.name for field in schema if not holds_images(field)]).to_pydict()
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for title, feature in about.get("info", {}).get("features", {}).items():
        if title in cells and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = kept_apart(dict(enumerate(feature.get("names", ()))))
            cells[title] = [names.get(number, number) for number in cells[title]]
    return CellTable.of_values(path, list(cells), list(zip(*cells.values(), strict=True)))


def holds_images(field: Any) -> bool:
    return bool(re.match(r"(large_)?binary|struct<(.*, )?bytes: ", str(field.type)))


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(
            f"Parquet files such as {path} need an extra: pip install 'fsljax[parquet]'."
        ) from error
    check_download(path)
    # A file in a bucket is downloaded first, so that a lost connection cannot be mistaken for damage.
    local = storage.local_copy(path)
    with storage.translated("read", path), open(local, "rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            # Arrow raises OSError for bad content too, but then without an error number.
            if is_out_of_memory(error) or getattr(error, "errno", None):
                raise
            raise DamagedFile(f"Cannot read {path} as Parquet. Is it whole? ({error})") from error
