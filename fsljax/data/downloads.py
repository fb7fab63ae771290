"""Recognises what a failed download leaves in place of the file that was wanted."""

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import read_bytes

_PAGE_STARTS = (b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")
_LFS_START = b"version https://git-lfs"


def check_download(path: epath.PathLike) -> None:
    """Raises `UserError` if a file of data is really a web page or a Git LFS pointer."""
    start = read_bytes(path, 1024).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(_PAGE_STARTS):
        raise UserError(
            f"{path} is a web page, which the server sent in place of the file. Download it again, "
            "in a browser if the site asks you to confirm or to sign in."
        )
    if start.startswith(_LFS_START):
        raise UserError(f"{path} is only a Git LFS pointer. Download the file itself with `git lfs pull`.")
