"""Asks a release, or today's code, for the numbers that the tests compare.

These functions use only what the docs of release 108dbda show, and run in the folder of the fixtures.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np

import fsljax
from fsljax.cli import main

EPISODES = "--way 3 --shot 2 --queries 3 --episodes 12"  # Those of the stored runs.


def command(line, status=0):
    """Standard output and standard error of `fsljax LINE`."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
    assert code == status, f"fsljax {line}\n{err.getvalue()}"
    return out.getvalue() + err.getvalue()


def scored(results, episodes):
    """A results file's rows, each with its episodes and its predictions, which are a string of digits."""
    content = json.loads(Path(results).read_text())
    with np.load(episodes) as arrays:
        for index, row in enumerate(content["results"]):
            del row["backbone"]  # A path.
            row["predictions"] = "".join(map(str, arrays[f"predictions_{index}"].ravel()))
            row["first_and_last_episode"] = arrays[f"episodes_{row['shot']}"][[0, -1]].ravel().tolist()
    return content["results"]


def evaluate(arguments):
    command(f"evaluate {arguments} --json scored.json --save-episodes scored.npz")
    return scored("scored.json", "scored.npz")


def method_row(method, shot):
    files = "plain/test.npz --base plain/base.npz --val plain/val.npz"
    return evaluate(f"{files} --method {method} --shot {shot} --way 4 --queries 6 --episodes 20 --seed 3")[0]


def run_rows(run, stem="results"):
    return scored(f"{run}/{stem}.json", f"{run}/{stem}-episodes.npz")


def curves(run):
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return {
        f"{stage} {name}": [
            [line["step"], line[name]] for line in lines if name in line and line["stage"] == stage
        ]
        for stage in ("pretrain", "train")
        for name in ("loss", "validation_accuracy")
    }


def backbone(source):
    from flax import nnx

    from fsljax.weights import fingerprint

    model = fsljax.load_backbone(source)
    side = model.config.image_size
    pixels = np.random.default_rng(0).random((1, side, side, 3), np.float32)
    features = nnx.jit(lambda model, x: model(x))(model, pixels)
    return {
        "fingerprint": fingerprint(model),
        "config": dataclasses.asdict(model.config),
        "features": np.asarray(features)[0, :16].tolist(),
    }


def answers(classifier):
    fields = "path", "label", "score", "status", "ranking", "nearest", "crop"
    rows = [{name: getattr(answer, name) for name in fields} for answer in classifier.predict("queries")]
    return {"classes": classifier.classes, "photos": sorted(classifier.photos), "predictions": rows}


def edited(classifier):
    classifier.add("data/test/test2", "extra")
    classifier.remove("ant", photos=sorted(classifier.photos)[-1][0])
    return answers(classifier)


def reviewed_and_edited(classifier):
    return {"review": classifier.review().accuracy, "edited": edited(classifier)}


def flags(help_text):
    """Those of the usage line, which lists each flag once."""
    return sorted(set(re.findall(r"--[a-z][a-z-]*", help_text.partition("\n\n")[0])))


def study_flags(name):
    with (
        mock.patch("sys.argv", [name, "--help", "--"] if name == "kill_and_resume" else [name, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    return flags(out.getvalue())


def find(name):
    module, _, attributes = name.partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def parameters(name):
    """The names that can be given by position, in order, and those that must be given."""
    every = inspect.signature(find(name)).parameters.values()
    return {
        "positional": [p.name for p in every if p.kind is p.POSITIONAL_OR_KEYWORD],
        "keywords": [p.name for p in every if p.kind is p.KEYWORD_ONLY],
        "required": [p.name for p in every if p.default is p.empty and p.kind is not p.VAR_KEYWORD],
    }


def defaults(config):
    """Each field and its value, in order, through nested configs."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: defaults(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}
