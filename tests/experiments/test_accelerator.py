import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from experiments import benchmark, compile_h100

ROOT = Path(__file__).parents[2]


def test_a_childs_lines_come_as_they_are_printed_and_outlast_its_deadline():
    code = "import time; print('first', flush=True); time.sleep(600)"
    child = benchmark.Child([sys.executable, "-c", code], deadline=None)
    lines = child.lines()
    assert next(lines) == "first"
    child.deadline = time.monotonic()
    assert list(lines) == [] and child.fault == "ran out of time"

    child = benchmark.Child([sys.executable, "-c", "print('last'); exit(3)"], deadline=None)
    assert list(child.lines()) == ["last"] and child.fault == "failed with status 3"


def test_the_accelerators_command_runs_every_group_and_saves_what_it_prints(tmp_path):
    output = tmp_path / "table.md"
    command = [sys.executable, "-m", "experiments.accelerator", "--tiny", "--rounds=1", f"--output={output}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    assert output.read_text(encoding="utf-8") == done.stdout
    rows = (
        "passed",
        "exemplar step",
        "loop, resident",
        "loop, streamed",
        "inference",
        "soc episodes",
        "k-means",
    )
    assert [row for row in (*rows, "Exemplar's input") if row not in done.stdout] == []


@pytest.mark.parametrize(("gigabytes", "fails"), [(16, False), (1e-4, True)])
def test_the_programs_are_described_rightly_enough_for_a_cpu_to_compile_them(gigabytes, fails):
    """The CUDA plugin is too large for the tests, so the simulated CPU devices stand in for H100s."""
    only = "`cosine:|COS|Extraction, conv4|`(tcpr|feat)`$" if not fails else "`proto`"
    args = compile_h100.parse(
        ["--devices", "4", "--preset", "demo", "--only", only, f"--gigabytes={gigabytes}"]
    )
    _, *rows = compile_h100.report(args, devices=lambda count: tuple(jax.devices()[:count]))
    assert len(rows) == (1 if fails else 5) and all(("**Failed:**" in row) == fails for row in rows), rows
