"""Runs the docs' Python, and the commands of the two pages meant to be typed. Other commands are parsed.

Recipes and `scenes` are shrunk, and every Hugging Face name stands for a tiny backbone.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from fsljax import cli, config_files, weights
from fsljax.config import ObjectiveConfig
from fsljax.data.sources import scenes
from fsljax.features.views import Views
from fsljax.learners import Learner, Transform
from fsljax.models import Backbone, BackboneConfig, build_backbone

ROOT = Path(__file__).parents[1]
PAGES = {name: ROOT / name for name in ("README.md", "CHANGELOG.md", "experiments/README.md")}
PAGES |= {page.name: page for page in (ROOT / "docs").glob("*.md")}
TYPED = ("tutorial.md", "extending.md")
TINY = {"backbone.widths": "8,16", "backbone.image_size": "8", "cos.crops": "4", "cos.clusters": "2"}
TINY |= {"eval.methods": "proto", "eval.shots": "1", "eval.episodes": "8"}
for stage in "pretrain", "train":
    TINY |= {f"{stage}.steps": "2", f"{stage}.batch_size": "8", f"{stage}.validation.every": "0"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)


def commands(code):
    for line in code.replace("\\\n", " ").splitlines():
        for part in line.split(" && "):
            if match := re.match(r"\s*(fsljax|python -m fsljax\.main) (.*)", part):
                yield ["run"] * (match[1] != "fsljax") + shlex.split(match[2], comments=True)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, make_folders):
    """What the pages call DIR, RUN, birds and new-photos."""
    root, real = tmp_path_factory.mktemp("docs"), config_files.with_overrides
    make_folders(root / "DIR", {f"{split}/{split}{i}": 16 for split in ("train", "test") for i in range(5)})
    make_folders(root / "birds", {"heron": 3, "wren": 2})
    make_folders(root, {"new-photos": 2})
    weights.save_weights(
        build_backbone(BackboneConfig("conv4", widths=(8,), image_size=8)), root / "hub.safetensors"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_files, "with_overrides", lambda config, given: real(config, TINY | given))
        patch.setattr(weights.hub, "download", lambda *_, **__: root / "hub.safetensors")
        patch.setattr(scenes, "SHAPES", {"train": (4, 6), "val": (5, 20), "test": (5, 20)})
        patch.chdir(root)
        assert cli.main(shlex.split("run --config cosoc:small --data DIR --workdir RUN --config.seed=1")) == 0
        yield root


@pytest.mark.parametrize("page", [p for p in sorted(PAGES) if any(kind == "python" for kind, _ in blocks(p))])
def test_a_pages_code_runs(page, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "page"))
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    registries = [base.kinds for base in (Learner, Transform, Views, ObjectiveConfig, Backbone)]
    before, names = [set(registry) for registry in registries], {}
    try:
        for kind, code in blocks(page):
            if kind == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
                Path(file[1]).write_text(code, encoding="utf-8")
            elif kind == "python":
                exec(compile(code, page, "exec"), names)
            elif page in TYPED:
                for words in commands(code):
                    assert cli.main(words) == 0, words
    finally:
        for registry, known in zip(registries, before, strict=True):
            for name in set(registry) - known:
                del registry[name]


def test_one_plugin_and_two_commands_take_an_objective_to_a_latex_table(
    prepared, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(prepared / "DIR", "DATA")
    (plugin,) = (code for _, code in blocks("extending.md") if code.startswith("# supcon.py"))
    Path("supcon.py").write_text(plugin, encoding="utf-8")
    (sweep, table), *_ = (list(commands(code)) for _, code in blocks("study.md") if "supcon.py" in code)
    try:
        assert cli.main([word.replace("0,1,2", "0,1") for word in sweep]) == 0  # Each seed compiles anew.
    finally:
        ObjectiveConfig.kinds.pop("supcon", None)
    assert len(list(Path("contrast").iterdir())) == 4
    capsys.readouterr()
    assert cli.main(table) == 0
    latex = capsys.readouterr().out
    rows = [line for line in latex.splitlines() if re.match(r".*(cosine|supcon).*&", line)]
    assert latex.count(r"\begin{tabular}") == 1 and "2 seeds" in latex
    assert ["supcon" in row for row in rows] == [False, True]


def test_every_command_in_the_docs_parses(monkeypatch):
    class Parsed(BaseException):
        pass

    def stop(args):
        raise Parsed

    monkeypatch.setattr(cli, "_load_plugins", stop)
    found = [words for page in PAGES for _, code in blocks(page) for words in commands(code)]
    assert len(found) > 20
    for words in found:
        with pytest.raises(Parsed):
            cli.main([word.strip("[]").replace("PX", "84") for word in words])


def test_every_link_leads_somewhere():
    def anchors(file):
        titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for name, page in PAGES.items():
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
        ):
            file = page.parent / path if path else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert not [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme]
