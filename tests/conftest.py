import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from fsljax.core import resources

# With FSLJAX_TEST_DEVICE=1 the tests run on whatever JAX finds, compiled as a user's programs are.
if os.environ.get("FSLJAX_TEST_DEVICE") != "1":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # The tests spend their time compiling, not computing.
    jax.config.update("jax_disable_most_optimizations", True)

ARCHIVES = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure(config):
    """One compilation cache for the session. Its workers and subprocesses inherit the variables."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.mkdtemp(prefix="fsljax-compiled-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ.update(JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="session")
def plain_cpu():
    """Answers are compared to float32's rounding, so they must not depend on the CPU's instructions."""
    real, resources.multiplies_bfloat16 = resources.multiplies_bfloat16, lambda: False
    return real


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist crashes on captured output that names a file whose name is not UTF-8."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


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


@pytest.fixture(scope="session")
def make_folders():
    """Writes class folders in which a class is a colour under noise, and images vary in size."""

    def write(root, counts, seed=0):
        rng = np.random.default_rng(seed)
        for name, count in counts.items():
            (root / name).mkdir(parents=True)
            colour = rng.uniform(90, 165, 3)
            for index in range(count):
                pixels = rng.normal(colour + rng.normal(0, 15, 3), 30, (*rng.integers(16, 24, 2), 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")
        return root

    return write


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory, make_folders):
    counts = {f"train/base{i}": 8 + i for i in range(4)}
    counts |= {f"{split}/{split}{i}": 8 for split in ("val", "test") for i in range(3)}
    return make_folders(tmp_path_factory.mktemp("data") / "tiny", counts)


@pytest.fixture(scope="session")
def tiny_config():
    """The argument of --config for all of COSOC in a few seconds."""
    return f"{Path(__file__).parent / 'tiny_config.py'}:tiny"
