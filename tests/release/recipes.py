"""Has a release write the files that every archive holds, in the current folder.

Each `make_` function returns the numbers that the release gives for the files that it wrote.
"""

import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import probes
from probes import EPISODES, command

import fsljax

RUN = """run --config cosoc:demo --data data --config.precision=float32 --config.seed=1
    --config.backbone.widths=8,16 --config.backbone.image_size=16 --config.eval.way=3 --config.eval.shots=2
    --config.eval.queries=3 --config.eval.episodes=12 --config.runtime.log_every=1 """
STAGE = "steps=6 batch_size=8 optimizer.learning_rate=0.01 validation.every=3 validation.method=proto"
STAGE += " validation.shot=2 validation.episodes=12"
RUN += " ".join(f"--config.{stage}.{item}" for stage in ("pretrain", "train") for item in STAGE.split())
COSOC = """--config.pretrain.objective.queue=24 --config.pretrain.objective.dim=8 --config.cos.crops=4
    --config.cos.clusters=2 --config.eval.methods=proto,soc,tcpr+proto"""


def stop_after(owner, name, wanted, arguments):
    """Runs a command, and sends it SIGTERM after a call of `owner.name` whose arguments are `wanted`."""
    original = getattr(owner, name)

    def call_and_signal(*args, **kwargs):
        original(*args, **kwargs)
        if wanted(*args):
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(owner, name, call_and_signal):
        command(arguments, status=143)


def stop_in_training(stage, arguments):
    """Runs a command until step 4 of this stage."""
    from fsljax.training.logs import MetricsLog

    def wanted(log, step, figures):
        current = log.stage if hasattr(log, "stage") else log._stage  # The two releases name it differently.
        return (current, step) == (stage, 4)

    stop_after(MetricsLog, "write", wanted, arguments)


def make_runs(stops):
    """Takes one run to its end, and keeps a copy from each place at which it is stopped.

    `stops` maps the name of each such place to a function that runs a command until there.
    """
    previous = None
    for place, stop in stops.items():
        folder = f"stopped-in-{place}"
        if previous:
            shutil.copytree(previous, folder)
        stop(place, f"run --workdir {folder}" if previous else f"{RUN} {COSOC} --workdir {folder}")
        previous = folder
    shutil.copytree(previous, "finished")
    command("run --workdir finished")
    return {"rows": probes.run_rows("finished"), "curves": probes.curves("finished")}


def make_weights(architectures):
    """Exports the finished run and a random backbone for each named config, and imports a checkpoint."""
    import torch
    from flax import nnx

    from fsljax.models import BackboneConfig, build_backbone
    from fsljax.weights import save_weights

    Path("weights").mkdir()
    command("export finished weights/exported.safetensors")
    rng = np.random.default_rng(1)
    for name, settings in architectures.items():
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
    sources += [f"weights/{name}.safetensors" for name in architectures]
    return {name: probes.backbone(name) for name in sources}


def make_features():
    """Writes feature files and a pack, and evaluates them and the images."""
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
    return evaluations(lines)


def evaluations(lines):
    """Returns each line of arguments for `fsljax evaluate` together with the rows that it gives."""
    return {name: [line, probes.evaluate(f"{line} {EPISODES}")] for name, line in lines.items()}


def make_classifiers(backbone, classifiers):
    """Fits and saves a classifier for each named line of flags."""
    for name, flags in classifiers.items():
        command(f"predict --support support --backbone {backbone} {flags} --save classifiers/{name}.npz")
    return {name: probes.answers(fsljax.Classifier.load(f"classifiers/{name}.npz")) for name in classifiers}
