"""Reads and writes the items of one Orbax checkpoint, as NumPy arrays and JSON.

One host writes, and each host reads independently. Arrays are read directly with TensorStore, in which Orbax
stores them. Orbax's own loader treats a failed look-up as a missing file, so a lost connection would look
like damage. That loader also prints a traceback for each array.
"""

import functools
import json
import logging
import os
import re
import sys
import urllib.parse
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from orbax.checkpoint._src.path import gcs_utils

from fsljax.core import storage
from fsljax.core.errors import DamagedFile, StorageError

# TensorStore raises ValueError for every failure, starting with a status. These statuses mean bad content.
_DAMAGE = re.compile("DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|INVALID_ARGUMENT|FAILED_PRECONDITION")
# A refused request or a dropped mount can have those statuses too.
_TRANSPORT = re.compile(r"http_response_code='(?!2|404|416)|os_error_code='(?!2')")
_JSON = "data.json"


def write(folder: epath.Path, arrays: dict[str, dict[str, Any]], progress: dict[str, Any]) -> None:
    """Writes a checkpoint from this host alone.

    It uses Orbax's older interface, because the newer one needs every host and so cannot run in a thread.
    """
    _hide_echoes_of_a_failed_write()
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handlers.add(
        "progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler(_JSON, multiprocessing_options=alone)
    )
    for name in arrays:
        trees = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone)
        handlers.add(name, ocp.args.PyTreeSave, trees)
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=handlers, composite_options=ocp.CompositeOptions(multiprocessing_options=alone)
    )
    items = {name: ocp.args.PyTreeSave(item) for name, item in arrays.items()}
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(
            folder, ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items), force=True
        )


def read_arrays(item: epath.Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Reads the named arrays of one item.

    Bad content raises `DamagedFile`, and a failure to reach the files raises `StorageError`.
    """
    try:
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": _key_value_store(item)}).result()
        opening = [
            tensorstore.open({"driver": "zarr3"}, kvstore=store / f"{name}/", read=True) for name in names
        ]
        reading = [array.result().read() for array in opening]
        return {name: array.result() for name, array in zip(names, reading, strict=True)}
    except MemoryError:
        raise
    except Exception as error:
        if (status := _DAMAGE.match(str(error))) and not _TRANSPORT.search(str(error)):
            raise damaged(item.parent, f"its {item.name} arrays cannot be read ({status[0]})") from error
        raise StorageError(f"Cannot read {item}: {brief(error)}. Nothing is lost. Try again.") from error


def read_progress(folder: epath.Path) -> dict[str, Any]:
    """Reads a checkpoint's `progress` item, in either stored format."""
    item = folder / "progress"
    if storage.exists(item / _JSON):
        return storage.loads_with_checksum(storage.read_bytes(item / _JSON), item / _JSON)
    # Format 1 stores the progress as a PyTree. It is copied first, so that any failure to restore the local
    # copy means damage and not a lost connection.
    with storage.temporary_folder() as local:
        with storage.filling_temporary_folder():
            _copy(item, epath.Path(local))
        try:
            text = json.dumps(
                ocp.PyTreeCheckpointHandler().restore(epath.Path(local)), default=np.ndarray.tolist
            )
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(folder, "its progress cannot be read") from error
    return storage.loads_with_checksum(text, item)


def damaged(folder: epath.Path, reason: str) -> DamagedFile:
    return DamagedFile(f"The checkpoint {folder} is damaged: {reason}.")


def brief(error: BaseException) -> str:
    """Returns the first line of an error's root cause, shortened for use in a message."""
    while error.__cause__:
        error = error.__cause__
    if number := re.search(r"os_error_code='(\d+)'", str(error)):  # TensorStore gives this after long paths.
        return os.strerror(int(number[1]))
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def _key_value_store(item: epath.Path) -> str | dict[str, Any]:
    """Returns TensorStore's description of the place of an item, with the driver that Orbax wrote it with."""
    if str(item).startswith("gs://"):  # A zonal bucket needs another driver than the others do.
        store = gcs_utils.get_kvstore_for_gcs(str(item))
        return store | {"path": store["path"].rstrip("/") + "/"}
    url = f"{item}/" if "://" in str(item) else f"file:///{item.as_posix().lstrip('/')}/"
    return urllib.parse.quote(url, safe=":/")


@functools.cache
def _hide_echoes_of_a_failed_write() -> None:
    """Stops one failed write from printing a traceback for each array. `write` still raises the failure.

    Each of Orbax's threads logs the error before passing it on. Orbax then closes its event loop, and
    TensorStore prints an error for each write that was under way, even after `write` has returned.
    """
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))
    previous = sys.unraisablehook

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            previous(unraisable)

    sys.unraisablehook = report


def _copy(folder: epath.Path, to: epath.Path) -> None:
    folders, files = storage.entries(folder)
    for name in files:
        storage.write_bytes(to / name, storage.read_bytes(folder / name))
    for name in folders:
        _copy(folder / name, to / name)
