"""A pytest plugin that lets no test be skipped unnoticed.

With `--list-skipped FILE` it writes down what was skipped, for an environment that has more to run as
`pytest @FILE`. Without, a skip fails the run, unless the test asks for something that CI does not promise.
"""

import re
from pathlib import Path

import pytest

# timm needs torchvision, which works only beside the very build of PyTorch that it was made for.
_EXCUSED = re.compile(
    "needs Chromium|(pdflatex|booktabs) is not installed|"  # .ci/run installs these, or warns that it cannot.
    "needs real images|set FSLJAX_TEST_|only root can|root may write|could not import '(timm|torchvision)'"
)


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, metavar="FILE")


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workerinput"):
        return
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    skipped = [each for each in reporter.stats.get("skipped", []) if not _EXCUSED.search(each.longrepr[2])]
    names = "".join(f"{name}\n" for name in sorted({each.nodeid for each in skipped}))
    if file := config.getoption("list_skipped"):
        file.write_text(names, encoding="utf-8")
    elif names:
        reporter.write_line(f"\nThese must not be skipped here:\n{names}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
