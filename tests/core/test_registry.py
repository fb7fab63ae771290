import importlib.metadata
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import cloudpickle
import pytest

from fsljax.core import plugins
from fsljax.core.errors import UserError
from fsljax.core.plugins import load_plugin
from fsljax.core.registry import Registry, code_fingerprint, register

PART = """
from __future__ import annotations
import dataclasses
from beside import SCALE

Rate = float

@dataclasses.dataclass
class Part:
    rate: Rate = SCALE
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not Path(entry, "mine.py").exists()])
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # Other tests have a plugin of this name.
    (tmp_path / "beside.py").write_text("SCALE = 2.0")
    yield
    for name in "beside", "mine", "installed":
        sys.modules.pop(name, None)


def plugin(tmp_path, text=PART, name="mine.py"):
    (tmp_path / name).write_text(text)
    return load_plugin(tmp_path / name)


def test_a_plugin_is_a_real_module_imported_once(tmp_path):
    module = plugin(tmp_path)
    assert load_plugin(tmp_path / "mine.py") is module is sys.modules["mine"]
    assert load_plugin(tmp_path / "beside.py") is sys.modules["beside"]
    assert typing.get_type_hints(module.Part) == {"rate": float}
    assert pickle.loads(pickle.dumps(module.Part())).rate == 2


@pytest.mark.parametrize("name", ["json.py", "my part.v2.py"])
def test_a_file_that_import_cannot_name_hides_nothing_and_reaches_other_processes(tmp_path, name):
    sent = cloudpickle.dumps(plugin(tmp_path, name=name).Part(3.0))
    assert hasattr(sys.modules["json"], "dumps")
    receive = "import pickle, sys; print(pickle.load(sys.stdin.buffer).rate)"
    assert subprocess.check_output([sys.executable, "-c", receive], input=sent).strip() == b"3.0"


@pytest.mark.parametrize(
    ("text", "beside", "message"),
    [
        ("x = 1\ny = z", "", r"mine.py, line 2: NameError: name 'z'"),
        ("x = 1\n\ndef f(:", "", r"mine.py, line 3: SyntaxError"),
        ("import beside", "import json\njson.loads('')", r"beside.py, line 2: JSONDecodeError"),
        ("import beside", "\n\nif", r"beside.py, line 3: SyntaxError"),
        ("import fsljax\n@fsljax.register\nclass A: ...", "", r"mine.py, line 2: register needs a name"),
        ("import fsljax\n@fsljax.register('a')\nclass A: ...", "", r"mine.py, line 2: a must subclass"),
    ],
)
def test_a_mistake_is_one_line_with_its_place(tmp_path, text, beside, message):
    (tmp_path / "beside.py").write_text(beside)
    with pytest.raises(UserError, match=message) as raised:
        plugin(tmp_path, text)
    assert "\n" not in str(raised.value)
    assert plugin(tmp_path, "mended = True").mended


def test_the_fingerprint_follows_the_code_and_what_it_imports_but_not_comments(tmp_path):
    first = code_fingerprint(plugin(tmp_path).Part)
    assert code_fingerprint(plugin(tmp_path, PART + "# A remark.").Part()) == first
    assert code_fingerprint(plugin(tmp_path, PART + "x = 1").Part) != first
    (tmp_path / "beside.py").write_text("SCALE = 3.0")
    assert code_fingerprint(plugin(tmp_path).Part) not in (first, "")
    assert code_fingerprint(Registry) == ""


def test_a_part_without_a_file_has_a_fingerprint_too():
    def cell(result):
        exec(f"class Part:\n  def f(self): return {result}", namespace := {"__name__": "notebook"})
        return code_fingerprint(namespace["Part"])

    assert cell(1) == cell(1) != cell(2)


def test_our_names_cannot_be_taken():
    class Base:
        kinds = Registry("widget")

    Base.kinds["ours"] = UserError
    with pytest.raises(UserError, match="its own widget named 'ours'"):
        register("ours")(Base)
    register("theirs")(Base)
    assert register("theirs")(type("Again", (Base,), {})) is Base.kinds.find("theirs")


def test_an_entry_point_may_look_parts_up_and_a_broken_one_is_skipped(tmp_path, monkeypatch, caplog):
    (tmp_path / "installed.py").write_text(
        "from fsljax.core.registry import Registry\nkinds = Registry('widget')\nkinds['a'] = 1\n"
        "found = kinds.find('a')"
    )
    sys.path.append(str(tmp_path))
    entries = [importlib.metadata.EntryPoint("x", name, "") for name in ("not_there", "installed:found")]
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)
    monkeypatch.setattr(plugins, "_entry_points_begun", False)
    plugins.load_entry_points()
    assert sys.modules["installed"].found == 1
    assert caplog.text.count("not_there") == 2
