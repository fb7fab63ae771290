"""Rules for the package as a whole, which the import contract cannot state."""

import ast
import collections
import functools
import json
import subprocess
import sys
from pathlib import Path

import fsljax
from fsljax.core import settings, storage
from fsljax.models import BackboneConfig, build_backbone
from fsljax.runs import Run, import_weights
from fsljax.training.objectives.cosine import Cosine
from fsljax.weights import save_weights

PACKAGE = Path(fsljax.__file__).parent
PROGRAM = """
import json, sys, fsljax
fsljax.Classifier(sys.argv[1])
print(json.dumps([name for name in sys.modules if name.startswith("fsljax.")]))
"""


@functools.cache
def nodes():
    """Returns each class definition and each call of `isinstance` in the package, with its file."""
    return [
        (file.relative_to(PACKAGE), node)
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef) or getattr(getattr(node, "func", None), "id", "") == "isinstance"
    ]


def test_no_class_name_means_two_things():
    files = collections.defaultdict(list)
    for file, node in nodes():
        if isinstance(node, ast.ClassDef):
            files[node.name].append(str(file))
    assert "Backbone" in files
    assert {name: own for name, own in files.items() if len(own) > 1} == {}


def test_only_the_features_package_asks_what_kind_a_source_is():
    asking = {
        file
        for file, node in nodes()
        if isinstance(node, ast.Call)
        and {"Extractor", "Features"} & set(map(ast.unparse, ast.walk(node.args[1])))
    }
    assert [file for file in asking if file.parts[0] != "features"] == []


def test_a_classifier_on_a_runs_backbone_imports_no_training_evaluation_or_report(tmp_path):
    save_weights(build_backbone(BackboneConfig("conv4", widths=(4,))), tmp_path / "tiny.safetensors")
    import_weights(str(tmp_path / "tiny.safetensors"), run := tmp_path / "run")
    config = Run(run).config()
    config.train.objective = Cosine()
    storage.write_json(run / "config.json", settings.to_dict(config))
    done = subprocess.run([sys.executable, "-c", PROGRAM, run], capture_output=True, check=True)
    rooms = {name.split(".")[1] for name in json.loads(done.stdout)}
    assert "runs" in rooms and not rooms & {"training", "evaluation", "report"}
