"""What makes `predict` quick changes no answer, but for rounding. How quick it is, the benchmarks say."""

import json
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

from fsljax import Classifier
from fsljax.core import resources, sharding
from fsljax.evaluation import parse_method
from fsljax.features import embed
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.layers import Linear, with_bfloat16_products

PROGRAM = """
import json, sys, jax
from fsljax.cli import main
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
main(["predict", "--classifier", "saved.npz", "queries", "--output", "answers.csv"])
unwanted = "grain", "orbax", "matplotlib", "scipy.special", "fsljax.training", "fsljax.evaluation"
heavy = [name for name in unwanted if name in sys.modules]
print(json.dumps([heavy, events.count("cache_misses"), events.count("cache_hits")]))
"""


def test_a_second_command_compiles_nothing_and_imports_nothing_of_training(tiny, folders):
    classifier = Classifier(tiny).fit("support")
    classifier.save("saved.npz")
    plain = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}

    def run(home):
        env = plain | {"XDG_CACHE_HOME": str(folders / home), "JAX_PLATFORMS": "cpu"}
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, check=True)
        return *json.loads(done.stdout), (folders / "answers.csv").read_text()

    (_, first_misses, _, first), (heavy, misses, hits, second) = run("home"), run("home")
    assert (heavy, misses) == ([], 0) and hits == first_misses > 0
    assert (folders / "home/fsljax/compiled").stat().st_mode & 0o077 == 0
    assert first == second == run("saved.npz")[-1]  # No folder can be made in a file.
    labels = [line.split(",")[1] for line in first.splitlines()[1:]]
    assert labels == [answer.label for answer in classifier.predict("queries")]


@pytest.mark.parametrize("threads", [1, 3])
def test_work_done_ahead_keeps_its_order_and_stays_near(threads):
    taken = []
    items = (taken.append(n) or n for n in range(50))
    for n, result in enumerate(embed._ahead(lambda x: x * x, items, threads)):
        assert result == n * n and len(taken) <= n + 2 * threads + 1
    assert n == 49
    with pytest.raises(ZeroDivisionError):
        list(embed._ahead(lambda x: 1 / x, range(-9, 9), threads))


def test_adding_a_class_compiles_nothing_again(tiny, photo, caplog):
    classifier = Classifier(tiny).fit([photo("red", n) for n in range(34)], np.arange(34) // 2)

    def add(name):
        classifier.add([photo("blue", name), photo("green", name)], name).predict(photo("red", 99))

    add(20)
    with jax.log_compiles():
        add(21)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 21)(0)
    assert "Compiling" in caplog.text


def test_a_transductive_method_warns_of_fewer_queries_than_classes(tiny, folders, caplog):
    classifier = Classifier(tiny, "bd-cspn", transductive=True).fit("support")
    classifier.predict("queries")
    assert "fewer queries" not in caplog.text
    classifier.predict("queries/red.png")
    assert "fewer queries" in caplog.text


def test_bfloat16_products_round_their_factors_and_nothing_else():
    layer, x = Linear(300, 4, rngs=nnx.Rngs(0)), np.random.default_rng(0).normal(size=(3, 300)).astype("f")
    left, right = (np.asarray(y).astype(jax.numpy.bfloat16).astype(float) for y in (x, layer.kernel[...]))
    found = with_bfloat16_products(layer)(x)
    np.testing.assert_allclose(found, left @ right + np.asarray(layer.bias[...]), atol=1e-5)
    assert np.abs(found - layer(x)).max() > 1e-4


def test_the_default_takes_bfloat16_from_the_cpu_and_a_saved_classifier_keeps_it(
    folders, monkeypatch, plain_cpu
):
    def on_cpu(flags):
        (folders / "proc/cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")

    (folders / "proc").mkdir()
    monkeypatch.setattr(resources, "_ROOT", folders)
    monkeypatch.setattr(resources, "multiplies_bfloat16", plain_cpu)
    monkeypatch.setattr(sharding, "on_accelerator", lambda: False)
    backbone = build_backbone(BackboneConfig("vit", (16, 16), "token", image_size=16, patch=8, grid=2))
    found = {}
    for flags in "avx512f", "avx512f avx512_bf16":
        on_cpu(flags)
        each = [Classifier(backbone, method).fit("support") for method in ("adapt", "proto")]
        found[flags] = [np.asarray(classifier._fitted.photos.rows.features) for classifier in each]
    (exact, proto), (rounded, same_proto) = found.values()
    assert 0 < np.abs(rounded - exact).max() < 0.05 and (proto == same_proto).all()
    assert parse_method("whole:precision=float32+adapt").views.precision == "float32"

    each[0].save("saved.npz")
    size = len(pickle.dumps(each[0]._embed))
    each[0].predict("queries")
    assert len(pickle.dumps(each[0]._embed)) == size
    on_cpu("avx2")
    assert Classifier.load("saved.npz", backbone).predict("queries") == each[0].predict("queries")
