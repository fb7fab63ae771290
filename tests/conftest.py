import tarfile
from pathlib import Path

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

ARCHIVES = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks a set of real images by name. Their licences keep them out of the repository."""
    root = tmp_path_factory.mktemp("real")

    def unpack(name):
        archive = ARCHIVES / f"{name}.tar.xz"
        if not archive.exists():
            pytest.skip(f"needs real images in {archive}")
        if not (root / name).exists():
            with tarfile.open(archive) as tar:
                tar.extractall(root, filter="data")
        return root / name

    return unpack
