"""Makes an archive of the files that a release stored, and of the numbers that it gives for them.

The script runs against the release itself, so that the archive shows what users have on their disks. Release
108dbda makes `format1.tar.xz`, and release 904ef4e makes `format2.tar.xz`:

    git worktree add ../release 904ef4e
    PYTHONPATH=../release python tests/release/make_fixtures.py

All images and features are synthetic. The files are as the release wrote them, with two exceptions. Stored
paths are made relative, and the release renews the checksums that cover them. Lock files and TensorBoard's
events are left out, because they name the machine.
"""

import contextlib
import importlib
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import fsljax

HERE = Path(__file__).resolve().parent
FORMATS = {"108dbda": "format1", "904ef4e": "format2"}  # Each name is that of a module and of its archive.


def relative_json(text, root, indent=None):
    """Removes `root` from the paths in a JSON text, and renews the text's checksum if it has one."""
    text = text.replace(f"{root}/", "")
    if "checksum" not in (content := json.loads(text)):
        return text
    from fsljax.core.storage import sealed  # Release 108dbda has no checksums.

    return sealed(content, indent) + ("\n" if text.endswith("\n") else "")


def names(path, root):
    """Tells whether a file holds the path `root`, either as text or in a NumPy string."""
    return any(str(root).encode(code) in path.read_bytes() for code in ("utf-8", "utf-32-le"))


def make_relative(root):
    for path in [path for path in Path().rglob("*") if path.is_file() and names(path, root)]:
        if path.suffix == ".json":
            path.write_text(relative_json(path.read_text(), root, indent=1))
        elif path.suffix == ".txt":
            path.write_text(path.read_text().replace(f"{root}/", ""))
        elif path.suffix == ".npz":
            arrays = dict(np.load(path))
            np.savez(path, **arrays | {"header": relative_json(str(arrays["header"]), root)})
        assert not names(path, root), path


def anonymous(member):
    if Path(member.name).name in ("tensorboard", ".lock", "scored.json", "scored.npz"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    release = Path(fsljax.__file__).resolve().parents[1]
    commit = subprocess.check_output(["git", "-C", release, "rev-parse", "HEAD"], text=True)[:7]
    assert commit in FORMATS, f"PYTHONPATH must lead to one of {list(FORMATS)}, not to {commit}"
    contents = importlib.import_module(FORMATS[commit])
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        Path("expected.json").write_text(json.dumps(contents.make(), indent=1))
        make_relative(Path.cwd())
        with tarfile.open(HERE / f"{FORMATS[commit]}.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
