"""An exported classifier, used by the code in docs/onnx.md, against the classifier itself."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from fsljax import Classifier, cli
from fsljax.features import views
from fsljax.learners import Learner
from fsljax.models import BackboneConfig, build_backbone

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
TRANSFORMER = {"widths": (8, 8), "heads": 2, "patch": 4, "grid": 3, "pooling": "token", "image_size": 16}
CONV4 = BackboneConfig("conv4", widths=(8,), image_size=13, pooling="flatten")
PLUGIN = """
import fsljax, jax.numpy as jnp

@fsljax.register("onnx-own")
class Own(fsljax.Learner):
    sort: bool = False

    def fit(self, task):
        return task.class_means(task.support.features)

    def score(self, state, query):
        gaps = abs(query.features[:, None] - state)
        return -(jnp.sort(gaps)[..., :4] if self.sort else gaps).sum(-1)
"""


@pytest.fixture(autouse=True)
def snippet():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    exec(code := re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)[1], names := {})
    return names | {"code": code}


def fitted(config, method, photo):
    """With no weight left at 0 or 1, and with two classes that overlap, so that no answer is sure."""
    backbone, rng = build_backbone(config), np.random.default_rng(0)
    state = jax.tree.map(np.asarray, nnx.state(backbone))
    nnx.update(
        backbone, jax.tree.map(lambda x: x + rng.uniform(0, 0.1, x.shape).astype("f") * (x.ndim == 1), state)
    )
    colours = "red", "red", "blue", "blue", "green"
    return Classifier(backbone, method).fit(
        [photo(c, i) for i, c in enumerate(colours)], ["ä", "b", "ä", "b", "c"]
    )


def operations(file):
    import onnx

    onnx.checker.check_model(file, full_check=True)
    return [node.op_type for node in onnx.load(file).graph.node]


@pytest.mark.parametrize(
    ("config", "method", "expected"),
    [
        (
            BackboneConfig("dinov2", **TRANSFORMER, squash=False),
            "adapt",
            {"Gelu": 2, "Softmax": 3, "LayerNormalization": 6},
        ),
        (
            BackboneConfig("siglip", **TRANSFORMER, interpolation="bicubic"),
            "proto",
            {"Gelu": 3, "Softmax": 4},
        ),
        (
            BackboneConfig("resnet18", widths=(4, 4, 4, 4), image_size=32),
            "proto",
            {"Conv": 20, "Relu": 17, "Pad": 0},
        ),
        (BackboneConfig("resnet12", widths=(8,), image_size=16), "euclidean", {"Conv": 4, "LeakyRelu": 3}),
        (CONV4, "tune:steps=1:size=8:learning_rate=0.05", {"Conv": 6, "MaxPool": 6}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_file_gives_the_classifiers_probabilities(config, method, expected, snippet, photo, tmp_path):
    classifier, file = fitted(config, method, photo), tmp_path / "c.onnx"
    classifier.export(file)
    photos = [tmp_path / f"{colour}.png" for colour in ("red", "blue", "green", "white")]
    for path in photos:
        photo(path.stem, 99).save(path)
    wanted, answers = classifier.probabilities(photos), list(map(snippet["load"](file), photos))
    assert np.ptp(wanted, axis=0).min() > 0.02
    assert list(answers[0]) == classifier.classes
    np.testing.assert_allclose([list(answer.values()) for answer in answers], wanted, atol=2e-3)
    assert {op: operations(file).count(op) for op in expected} == expected

    session, size = snippet["onnxruntime"].InferenceSession(file), config.image_size
    assert [(x.type, x.shape) for x in session.get_inputs()] == [("tensor(uint8)", ["batch", size, size, 3])]
    assert [x.shape for x in session.get_outputs()] == [["batch", 3]]
    batch = np.stack([Image.open(path).resize((size, size)) for path in photos])
    alone = [session.run(None, {"images": image[None]})[0][0] for image in batch]
    np.testing.assert_allclose(session.run(None, {"images": batch})[0], alone, atol=1e-3)


@pytest.mark.parametrize("method", ["adapt", "whole+adapt", "whole+tune:steps=1:size=8:learning_rate=0.05"])
def test_the_file_agrees_for_every_shape_of_picture(method, snippet, photo, tmp_path):
    classifier, file = fitted(CONV4, method, photo), tmp_path / "c.onnx"
    classifier.export(file)
    parts = np.hstack(
        [photo(colour, 99).resize((20, 20)) for colour in ("red", "green", "blue", "red", "red")]
    )
    shapes = (40, 25), (41, 25), (50, 20), (60, 20), (20, 70), (100, 20), (7, 300)
    photos = [tmp_path / f"{width}x{height}.png" for width, height in shapes]
    for (width, height), path in zip(shapes, photos, strict=True):
        Image.fromarray(parts if width > height else parts.swapaxes(0, 1)).resize((width, height)).save(path)
    answers = [list(answer.values()) for answer in map(snippet["load"](file), photos)]
    np.testing.assert_allclose(answers, classifier.probabilities(photos), atol=2e-3)


@pytest.mark.parametrize(
    ("method", "threshold"), [("adapt", "auto"), ("whole+proto", "auto"), ("whole+proto", None)]
)
def test_the_file_rejects_what_predict_does(method, threshold, snippet, tiny, folders, photo):
    classifier = Classifier(tiny, method, threshold=threshold).fit("support")
    for step, share in enumerate(np.linspace(0, 1, 11)):
        for shape in (64, 48), (200, 48):
            blend = Image.blend(photo("blue", 50), photo("green", 50), share)
            blend.resize(shape).save(f"queries/{step}-{shape[0]}.png")
    if threshold is None:  # This takes a number between the lowest score and the highest.
        best = classifier.probabilities("queries").max(1)
        classifier.threshold = (best.min() + best.max()) / 2
    classifier.export("c.onnx")
    answers = classifier.predict("queries")
    assert {answer.status for answer in answers} == {"ok", "unknown"}
    rejecting, plain = snippet["load"]("c.onnx", reject=True), snippet["load"]("c.onnx")
    assert [rejecting(answer.path) is None for answer in answers] == [not answer.label for answer in answers]
    scores = [max(plain(answer.path).values()) for answer in answers]
    np.testing.assert_allclose(scores, [answer.score for answer in answers], atol=5e-3)
    assert operations("c.onnx")


def test_the_page_ignores_metadata_that_other_tools_add(snippet, tiny, photo, tmp_path):
    import onnx

    file, query = tmp_path / "c.onnx", tmp_path / "q.png"
    Classifier(tiny, "proto").fit([photo("red", 0), photo("blue", 0)], ["r", "b"]).export(file)
    model = onnx.load(file)
    model.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(model, file)
    photo("red", 1).save(query)
    found = snippet["load"](file)(query)
    assert found["r"] > found["b"]


def test_views_do_not_inherit_the_claim_to_be_exportable(tiny, photo, tmp_path, monkeypatch):
    class Corner(views.Center):
        name = "corner"

        def boxes(self, embed, images, seeds):
            return np.tile(np.float32([0, 0, 0.5, 0.5]), (len(images), 1, 1))

    monkeypatch.setitem(views.Views.kinds, "corner", Corner)
    classifier = Classifier(tiny, "corner").fit([photo("red", 0), photo("blue", 0)], ["r", "b"])
    with pytest.raises(ValueError, match="their own boxes"):
        classifier.export(tmp_path / "c.onnx")


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("soft-kmeans", "the other queries"),
        ("crops:2+soc", "several views"),
        ("crops:2+proto", "their own boxes"),
    ],
)
def test_a_method_that_one_view_cannot_serve_says_why(method, reason, tiny, photo, tmp_path):
    classifier = Classifier(tiny, method, transductive=True).fit(
        [photo("red", 0), photo("blue", 0)], ["r", "b"]
    )
    with pytest.raises(ValueError, match=reason):
        classifier.export(tmp_path / "c.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command(folders, write_backbone, snippet, capsys, monkeypatch):
    def fails(words, message):
        assert cli.main(["export", *words.split()]) == 1
        assert message in capsys.readouterr().err

    write_backbone("old.safetensors")
    Path("own.py").write_text(PLUGIN)
    predict = "predict queries --support support --backbone old.safetensors --plugin own.py --threshold 0.5"
    try:
        for method, file in ("onnx-own", "c.npz"), ("onnx-own:true", "sorts.npz"):
            assert cli.main([*predict.split(), "--method", method, "--save", file]) == 0
        fails("sorts.npz c.onnx", "uses JAX's sort")
        Path("old.safetensors").rename("new.safetensors")
        fails("c.npz c.onnx", "--backbone")
        fails("c.npz c.safetensors", "FILE.onnx")
        fails("new.safetensors c.onnx", "is no saved classifier")
        assert cli.main(["export", "c.npz", "c.onnx", "--backbone=new.safetensors", "--plugin=own.py"]) == 0
        assert snippet["load"]("c.onnx", reject=True)("queries/green.png")
    finally:
        Learner.kinds.pop("onnx-own", None)
    written = Path("c.onnx").read_bytes()
    fails("c.npz c.onnx --backbone new.safetensors", "c.onnx exists")
    assert Path("c.onnx").read_bytes() == written
    monkeypatch.setitem(sys.modules, "onnx.helper", None)
    fails("c.npz d.onnx", "fsljax[onnx]")

    program = f"import sys; sys.modules.update(jax=None, fsljax=None, onnx=None)\n{snippet['code']}\n"
    program += "found = load('c.onnx')('queries/green.png'); print(max(found, key=found.get))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "green"
