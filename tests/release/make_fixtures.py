"""Makes `format1.tar.xz`: files that release 108dbda stored, and the numbers that it gives for them.

It runs against that commit and no other, so that the archive shows what users have on their disks:

    git worktree add ../release 108dbda
    PYTHONPATH=../release python tests/release/make_fixtures.py

All images and features are synthetic. The files are as the release wrote them, except that stored paths are
made relative, and lock files and TensorBoard's events, which name the machine, are left out.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import probes
from PIL import Image, ImageDraw
from probes import EPISODES, command

import fsljax

ARCHIVE = Path(__file__).resolve().with_name("format1.tar.xz")
RELEASE = Path(fsljax.__file__).resolve().parents[1]

RUN = """run --config cosoc:demo --data data --config.precision=float32 --config.seed=1
    --config.backbone.widths=8,16 --config.backbone.image_size=16 --config.eval.way=3 --config.eval.shots=2
    --config.eval.queries=3 --config.eval.episodes=12 --config.runtime.log_every=1 """
STAGE = "steps=6 batch_size=8 optimizer.learning_rate=0.01 validation.every=3 validation.method=proto"
STAGE += " validation.shot=2 validation.episodes=12"
RUN += " ".join(f"--config.{stage}.{item}" for stage in ("pretrain", "train") for item in STAGE.split())
COSOC = """--config.pretrain.objective.queue=24 --config.pretrain.objective.dim=8 --config.cos.crops=4
    --config.cos.clusters=2 --config.eval.methods=proto,soc,tcpr+proto"""

CLASSIFIERS = {
    "proto": "--method proto --threshold 0.6",
    "multicrop": "--method crops:3 --threshold auto",
    "simpleshot": "--method simpleshot --base features/base.npz",
    "head": "--method head --threshold 0.6",
    "tcpr": "--method tcpr --base data",
    "tcpr-support": "--method tcpr-support",
    "logistic": "--method logistic:c=10",
    "soc": "--method crops:3+soc --threshold 0.6",
    "guided": "--method guided",
}
METHODS = """proto euclidean head head@reference logistic soc soc@reference tcpr tcpr@reference tcpr-support
    tcpr-transductive tcpr-adaptive tcpr:k=5+proto simpleshot zn+head power+head tcpr+soc auto auto+soc"""
WEIGHTS = {
    "resnet12": {"widths": (4, 4, 4, 4), "pooling": "unit", "dropout": 0.1},
    "resnet18": {"widths": (4, 4, 4, 4)},
    "wrn28_10": {"widths": (4, 4, 4)},
    "dinov2": {"widths": (8,), "pooling": "token", "heads": 2, "patch": 4, "grid": 3},
}
COMMANDS = "run,evaluate,features,predict,report,import,export,data check,data pack"
CALLS = {
    "fsljax": """load_backbone Classifier Classifier.fit Classifier.add Classifier.remove Classifier.predict
        Classifier.stream Classifier.review Classifier.report Classifier.save Classifier.load""",
    "fsljax.methods": """soc_scores prototype_scores euclidean_scores cosine_head_scores logistic_scores
        task_centroid mean_centroid remove_projection simpleshot z_normalize power_transform shared_features
        foreground_scores fusion_probabilities cos.foreground_distances""",
    "fsljax.config_files": "load_config",
    "fsljax.pipeline": "run",
    "fsljax.presets": "base_config shorten",
    "fsljax.weights": "fingerprint load_weights save_weights",
    "fsljax.evaluation": "mean_and_interval",
    "fsljax.data.sources": "open_dataset",
    "fsljax.data.dataset": "Dataset",
}
CONFIGS = {
    "fsljax.config": """Config EvalConfig TrainConfig AugmentConfig OptimizerConfig ValidationConfig
        ObjectiveConfig""",
    "fsljax.models": "BackboneConfig",
    "fsljax.training.objectives": "Cosine Exemplar ProtoNet BaselinePlusPlus S2M2 InvEqu",
}


def draw(folder, count, rng, colour):
    """A class is an ellipse of roughly one colour, on any ground. Returns each image's box."""
    folder.mkdir(parents=True)
    boxes = {}
    for index in range(count):
        size = rng.integers(24, 36, 2)
        ground = rng.integers(70, 180, (2, 2, 3), np.uint8)
        image = Image.fromarray(ground).resize(tuple(size), Image.Resampling.NEAREST)
        corner = (size * rng.uniform(0, 0.35, 2)).astype(int)
        box = [*corner.tolist(), *(corner + size * 0.6).astype(int).tolist()]
        ImageDraw.Draw(image).ellipse(box, tuple(rng.normal(colour, 25).clip(0, 255).astype(int).tolist()))
        image.save(folder / f"{index}.png")
        boxes[folder / f"{index}.png"] = box
    return boxes


def make_inputs():
    rng, lines = np.random.default_rng(0), ["path,x0,y0,x1,y1"]
    for split, counts in {"train": (6, 7, 8, 9), "val": (6, 6, 6), "test": (6, 7, 8)}.items():
        for label, count in enumerate(counts):
            boxes = draw(Path("data", split, f"{split}{label}"), count, rng, rng.uniform(20, 235, 3))
            lines += [",".join(map(str, [path.relative_to("data"), *box])) for path, box in boxes.items()]
    Path("data/boxes.csv").write_text("\n".join(lines) + "\n")
    for name, count in {"ant": 1, "bee": 4, "crab": 7, "émeu": 10}.items():
        draw(Path("support", name), count, rng, colour := rng.uniform(20, 235, 3))
        draw(Path("queries", name), 2, rng, colour)
    draw(Path("queries/other"), 2, rng, (255, 0, 255))
    Image.new("RGB", (30, 30)).save("queries/other/black.png")
    Path("queries/broken.png").write_bytes(b"no image")

    # Skewed, overlapping and of uneven length, so that no two methods agree.
    Path("plain").mkdir()
    shared = rng.normal(0, 0.6, 12)
    for name, classes, views in ("test", 6, 3), ("val", 6, 3), ("base", 8, 1):
        x = shared + rng.normal(0, 0.4, (classes, 1, 1, 12)) + rng.normal(0, 0.45, (classes, 12, 1, 12))
        x = np.exp(
            x + rng.normal(0, 0.5, (classes, 12, views, 12)) + rng.normal(0, 0.3, (classes, 12, views, 1))
        )
        vectors = x.reshape(-1, views, 12).astype(np.float32)
        np.savez(f"plain/{name}.npz", vectors=vectors, labels=np.arange(classes).repeat(12))


def stop_run(arguments, stage, step):
    """Runs until SIGTERM arrives at this step."""
    from fsljax.training.logs import MetricsLog

    write = MetricsLog.write

    def write_and_signal(log, n, figures):
        write(log, n, figures)
        if (log.stage, n) == (stage, step):
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(MetricsLog, "write", write_and_signal):
        command(arguments, status=143)


def make_runs():
    stop_run(f"{RUN} {COSOC} --workdir stopped-in-pretrain", "pretrain", 4)
    shutil.copytree("stopped-in-pretrain", "stopped-in-train")
    stop_run("run --workdir stopped-in-train", "train", 4)
    shutil.copytree("stopped-in-train", "finished")
    command("run --workdir finished")
    return {"rows": probes.run_rows("finished"), "curves": probes.curves("finished")}


def make_weights():
    import torch
    from flax import nnx

    from fsljax.models import BackboneConfig, build_backbone
    from fsljax.weights import save_weights

    Path("weights").mkdir()
    command("export finished weights/exported.safetensors")
    rng = np.random.default_rng(1)
    for name, settings in WEIGHTS.items():
        config = BackboneConfig(name, image_size=16, **settings)
        model = nnx.eval_shape(lambda config=config: build_backbone(config))
        for path, variable in nnx.iter_graph(model):
            if isinstance(variable, nnx.Variable):
                mean = float(path[-1] in ("var", "scale"))
                variable.set_value(rng.normal(mean, 0.2, variable.shape).astype(np.float32))
        save_weights(model, f"weights/{name}.safetensors")

    state = {}  # CloserLook's Conv-4.
    for block, inputs in enumerate((3, 4, 4, 4)):
        layers = {"C": torch.nn.Conv2d(inputs, 4, 3), "BN": torch.nn.BatchNorm2d(4)}
        for layer, module in layers.items():
            for name, tensor in module.state_dict().items():
                values = rng.normal(
                    float(layer == "BN" and name in ("weight", "running_var")), 0.2, tensor.shape
                )
                state[f"feature.trunk.{block}.{layer}.{name}"] = torch.tensor(values, dtype=tensor.dtype)
    torch.save({"state": state}, "weights/closerlook.tar")
    command("import weights/closerlook.tar --workdir imported")
    sources = [
        "finished",
        "finished/pretrain",
        "stopped-in-train",
        "imported",
        "weights/exported.safetensors",
    ]
    return {name: probes.backbone(name) for name in sources + [f"weights/{n}.safetensors" for n in WEIGHTS]}


def make_features():
    Path("features").mkdir()
    for name, flags in {"base": "--split train", "center": "", "crops": "--views crops:3"}.items():
        command(f"features data --backbone finished {flags} --output features/{name}.npz")
    command("data pack data pack")
    lines = {
        "center": "features/center.npz --base finished/bank.npz --method proto,tcpr+proto",
        "crops": "features/crops.npz --method multicrop,crops:3+soc",
        "pack": "pack --backbone finished --method proto,box,tcpr+proto",
        "views": "data --backbone finished --method ft,rbd,mbd,guided --repeats 2 --seed 5",
        "seen": "data --backbone weights/exported.safetensors --split train --method proto",
    }
    return {name: [line, probes.evaluate(f"{line} {EPISODES}")] for name, line in lines.items()}


def make_classifiers():
    for name, flags in CLASSIFIERS.items():
        command(f"predict --support support --backbone finished {flags} --save classifiers/{name}.npz")
    return {name: probes.answers(fsljax.Classifier.load(f"classifiers/{name}.npz")) for name in CLASSIFIERS}


def interface():
    def names(modules):
        return [f"{module}:{name}" for module, listed in modules.items() for name in listed.split()]

    scripts = sorted(
        path.stem for path in (RELEASE / "experiments").glob("*.py") if "__main__" in path.read_text()
    )
    return {
        "flags": {name: probes.flags(command(f"{name} --help")) for name in COMMANDS.split(",")},
        "studies": {name: probes.study_flags(name) for name in scripts if "benchmark" not in name},
        "parameters": {name: probes.parameters(name) for name in names(CALLS)},
        "defaults": {name: probes.defaults(probes.find(name)()) for name in names(CONFIGS)},
    }


def make_relative(root):
    for path in [path for path in Path().rglob("*") if path.is_file()]:
        if path.suffix in (".json", ".txt"):
            path.write_text(path.read_text().replace(f"{root}/", ""))
        elif path.suffix == ".npz" and "header" in (arrays := dict(np.load(path))):
            np.savez(path, **arrays | {"header": str(arrays["header"]).replace(f"{root}/", "")})
        assert not any(str(root).encode(code) in path.read_bytes() for code in ("utf-8", "utf-32-le")), path


def anonymous(member):
    if Path(member.name).name in ("tensorboard", ".lock", "scored.json", "scored.npz"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    commit = subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"], text=True)
    assert commit.startswith("108dbda"), f"PYTHONPATH must lead to release 108dbda, not to {commit}"
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        make_inputs()
        expected = {"interface": interface(), "run": make_runs(), "weights": make_weights()}
        expected |= {"evaluations": make_features(), "classifiers": make_classifiers()}
        expected["edited"] = probes.edited(fsljax.Classifier.load("classifiers/proto.npz"))
        expected["review"] = fsljax.Classifier.load("classifiers/proto.npz").review().accuracy
        expected["methods"] = {f"{m} {s}": probes.method_row(m, s) for m in METHODS.split() for s in (1, 3)}
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        make_relative(Path.cwd())
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
