"""A local folder that fsljax takes for a bucket. It counts requests, and fails when told to."""

import os

from fsspec.implementations.local import LocalFileSystem

from fsljax.core import storage
from fsljax.core.storage import files


class Bucket:
    """`requests` lists (method, path). `fail(method, path)` returns the error to raise, or None."""

    def __init__(self, root, monkeypatch):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.requests, self.fail = root, [], lambda method, path: None
        self._disk = LocalFileSystem(auto_mkdir=True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(root.with_name(f"{root.name}-cache")))
        monkeypatch.setattr(files, "_bucket", lambda path: self)
        for module in storage, files:
            monkeypatch.setattr(
                module, "in_bucket", lambda path: f"{os.fspath(path)}/".startswith(f"{root}/")
            )

    def __getattr__(self, method):
        def request(*args, **options):
            path = args[method == "put_file"]
            self.requests.append((method, path))
            if error := self.fail(method, path):
                raise error
            return getattr(self._disk, method)(*args, **options)

        return request
