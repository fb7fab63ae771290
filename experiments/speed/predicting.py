"""`predict` from JPEG files to answers, against transformers and ONNX Runtime at their best settings."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fsljax import Classifier
from fsljax.classifier.embedding import DEFAULT_BACKBONE
from fsljax.core import resources
from fsljax.weights import hub

from .stages import photos
from .timing import Effort, Row, Side, installed, race, seconds

Answerer = Callable[[Sequence[str]], object]


def predicting(effort: Effort) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, paths = Path(name), []
        for number, content in enumerate(photos(1, effort.pick(10, 200, 200)).records):
            (file := folder / f"{number}.jpg").write_bytes(content)
            paths.append(str(file))
        classifier = Classifier().fit(paths[:10], np.arange(10) % 5)
        classifier.save(folder / "saved.npz")
        np.save(folder / "prototypes.npy", prototypes := np.ones((5, classifier.backbone.dim), np.float32))
        model = str(hub.download(DEFAULT_BACKBONE))
        rivals = {"transformers": {}, "ONNX Runtime": {}} | dict(_rivals(model, folder, prototypes))
        for work, own, trial, rounds in (
            (f"A folder of {len(paths)} JPEGs", paths, paths[:16], min(effort.rounds, 3)),
            ("One photo, on a loaded classifier", paths[:1], paths[:1], 3 * effort.rounds),
        ):
            best = dict(_fastest(name, settings, trial, own) for name, settings in rivals.items())
            yield race(work, "photos", len(own), functools.partial(classifier.predict, own), best, rounds)
        script = Path(__file__).with_name("transformers_script.py"), model, folder / "prototypes.npy"
        theirs = {"transformers": _command(*script, paths[0]) if rivals["transformers"] else None}
        command = Path(sys.executable).with_name("fsljax")
        ours = _command(command, "predict", "--classifier", folder / "saved.npz", paths[0])
        yield race("The whole command, on one photo", "commands", 1, ours, theirs, effort.rounds)


def _command(*words: object) -> Side:
    return lambda: subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def _fastest(
    name: str, settings: Mapping[str, Answerer], trial: Sequence[str], paths: Sequence[str]
) -> tuple[str, Side | None]:
    if not settings:
        return name, None
    best = min(settings, key=lambda s: min(seconds(functools.partial(settings[s], trial)) for _ in range(2)))
    return f"{name} ({best})", functools.partial(settings[best], paths)


def _rivals(name: str, folder: Path, prototypes: np.ndarray) -> Iterator[tuple[str, dict[str, Answerer]]]:
    if not installed("transformers"):
        return
    import torch

    from .transformers_script import Network, load, network

    model, pixels = load(name)

    def answerer(features: Network, batch: int, threads: int = 1) -> Answerer:
        def answer(paths: Sequence[str]) -> np.ndarray:
            return (features(pixels(paths)) @ prototypes.T).argmax(1)

        def run(paths: Sequence[str]) -> object:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(answer, (paths[n : n + batch] for n in range(0, len(paths), batch))))

        return run

    types = {"float32": False} | ({"bfloat16": True} if torch.cpu._is_avx512_bf16_supported() else {})
    yield (
        "transformers",
        {
            f"{dtype}, batch {batch}": answerer(network(model, low), batch)
            for dtype, low in types.items()
            for batch in (1, 4, 16)
        },
    )
    if not (installed("onnxruntime") and installed("onnx")):
        return
    import onnxruntime

    example = torch.from_numpy(pixels([str(folder / "0.jpg")]))
    names = {"input_names": ["x"], "output_names": ["tokens", "y"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (example,), str(file := folder / "model.onnx"), dynamo=False, **names)

    def session(threads: int) -> Network:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        run = onnxruntime.InferenceSession(file, options).run
        return lambda x: run(["y"], {"x": x})[0]

    together, apart = session(cores := resources.cores()), session(1)
    settings = {f"batch {batch}": answerer(together, batch) for batch in (1, 4, 16)}
    yield "ONNX Runtime", settings | {"a photo on each core": answerer(apart, 1, cores)}
