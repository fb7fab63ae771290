import csv
import io
import shutil
import tarfile

import numpy as np
import pytest
from scipy import stats

from experiments import compare_runs
from fsljax.cli import main
from fsljax.config import Config, EvalConfig
from fsljax.core import settings, storage
from fsljax.data.episodes import sample_episodes
from fsljax.data.uneven_episodes import sample_imbalanced
from fsljax.evaluation import parse_method, results
from fsljax.evaluation.compare import Outcome
from fsljax.features import Features
from tests.release.stored import ARCHIVE

SOURCE = Features.of(np.ones((40, 1, 2)), np.arange(40) // 10, list("abcd"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(
    folder,
    seed=0,
    *,
    name="mine",
    episodes=0,
    data="d1",
    init="",
    count=30,
    shown="birds",
    sample=sample_episodes,
):
    """With made-up answers of two methods, whose accuracies it returns."""
    rng = np.random.default_rng(list(folder.encode()))
    drawn = sample(SOURCE.labels, SOURCE.classes, way=2, shot=1, queries=4, count=count, seed=episodes)
    outcomes = [
        Outcome(parse_method(m), drawn, rng.integers(0, 2, (count, 8))) for m in ("proto", "euclidean")
    ]
    storage.write_json(f"{folder}/config.json", settings.to_dict(Config(name, seed=seed, init=init)))
    storage.write_json(f"{folder}/data.json", {"splits": {"train": {"fingerprint": "t"}}})
    protocol = {"data": shown, "data_fingerprint": data, "weights_fingerprint": folder, "seed": episodes}
    rows = results.rows(outcomes, EvalConfig(), data=shown, backbone=folder, split="test")
    storage.write_json(f"{folder}/results.json", {"protocol": protocol, "results": rows})
    results.save_episodes(f"{folder}/results-episodes.npz", outcomes, SOURCE)
    return np.array([outcome.accuracies for outcome in outcomes])


@pytest.fixture
def table(capsys):
    def run(*paths, format="csv"):
        assert main(["table", *paths, "--format", format]) == 0
        text = capsys.readouterr().out
        return list(csv.DictReader(io.StringIO(text))) if format == "csv" else text

    return run


def gap(record):
    return (
        float(record["difference"]),
        float(record["difference_ci95"]),
        record["paired"],
        record["interval_over"],
    )


def expected(test, paired, over):
    low, high = test.confidence_interval()
    return pytest.approx((low + high) / 2, abs=1e-3), pytest.approx((high - low) / 2, abs=1e-3), paired, over


def test_seeds_of_a_recipe_are_pooled_and_paired(table):
    means = np.array([make_run(f"s{seed}", seed).mean(1) for seed in range(3)])
    first, second = table("s2", "s0", "s1", "s0/results.json")
    assert (first["training_seeds"], first["ci95"], first["difference"]) == ("3", "", "")
    assert float(first["accuracy"]) == pytest.approx(means[:, 0].mean(), abs=1e-3)
    assert float(first["sd"]) == pytest.approx(means[:, 0].std(ddof=1), abs=1e-3)
    assert gap(second) == expected(stats.ttest_rel(means[:, 1], means[:, 0]), "True", "seeds")
    assert "sd (3 seeds)" in table("s0", "s1", "s2", format="markdown")

    others = np.array([make_run(f"o{seed}", seed, name="other")[0].mean() for seed in (5, 6)])
    record = table("s0", "s1", "s2", "o5", "o6")[2]
    assert gap(record) == expected(stats.ttest_ind(others, means[:, 0], equal_var=False), "False", "seeds")


def test_a_runs_results_in_two_precisions_get_a_row_each(table):
    make_run("a")
    content = storage.read_json("a/results.json")
    halved = [row | {"precision": "bfloat16"} for row in content["results"]]
    storage.write_json("a/results-2.json", {"protocol": content["protocol"], "results": halved})
    methods = [record["method"] for record in table("a")]
    assert len(methods) == 4 and {"proto (precision=float32)", "proto (precision=bfloat16)"} < set(methods)


def test_seeds_that_trained_in_different_types_are_not_pooled(table):
    make_run("a"), make_run("b", seed=1)
    content = storage.read_json("b/results.json")
    protocol = content["protocol"] | {"training_precision": "bfloat16"}
    storage.write_json("b/results.json", {"protocol": protocol, "results": content["results"]})
    assert len(table("a", "b")) == 4 and "training precision=bfloat16" in table("a", "b", format="markdown")


def test_runs_are_paired_only_by_episodes_that_are_stored_theirs_and_the_same(table):
    a, b = make_run("a"), make_run("b", 1, name="other")
    make_run("c", name="third", episodes=1)
    records = table("a", "b", "c")
    assert gap(records[2]) == expected(stats.ttest_rel(b[0], a[0]), "True", "episodes")
    assert gap(records[4])[1:] == (
        pytest.approx(np.hypot(float(records[0]["ci95"]), float(records[4]["ci95"])), abs=1e-3),
        "False",
        "episodes",
    )
    shutil.copy("a/results-episodes.npz", "b")
    assert table("a", "b")[2]["paired"] == "False"
    shutil.copy("a/results.json", "alone.json")
    assert gap(table("alone.json")[1]) == expected(stats.ttest_rel(a[1], a[0]), "True", "episodes")


def test_what_differs_in_more_than_its_seed_is_kept_apart_and_named(table):
    make_run("a")
    make_run("recipe", 1, init="other")
    make_run("fewer", 2, count=20)
    make_run("data", 3, data="d2")
    records = table("a", "recipe", "fewer", "data")
    assert [
        (r["data_fingerprint"], r["backbone"], r["method"], r["training_seeds"]) for r in records[::2]
    ] == [
        ("d1", "mine (init=)", "proto (episodes=30)", "1"),
        ("d1", "mine (init=)", "proto (episodes=20)", "1"),
        ("d1", "mine (init=other)", "proto", "1"),
        ("d2", "mine", "proto", "1"),
    ]
    assert records[6]["difference"] == ""


def test_an_earlier_checkpoint_is_no_further_seed_and_other_episodes_are_no_training(table):
    make_run("a")
    content = storage.read_json("a/results.json")
    for number, change in (2, {"weights_fingerprint": "early"}), (3, {"seed": 1}):
        storage.write_json(f"a/results-{number}.json", content | {"protocol": content["protocol"] | change})
    counts = [(r["backbone"], r["training_seeds"], r["episode_seeds"]) for r in table("a")[::2]]
    assert counts == [("mine", "1", "2"), ("a", "1", "1")]
    assert "(2 episode seeds)" in table("a", format="markdown")


def test_names_stay_text(table):
    make_run("a", name="=1|<b>*x*\n_y_", shown=r"50% \input{x} & $a_b$")
    make_run("b", name="[x]--")
    assert table("a", "b")[0]["backbone"] == "'=1|<b>*x*\n_y_"
    assert r"| =1\|\<b\>\*x\* \_y\_ | proto" in table("a", "b", format="markdown")
    latex = table("a", "b", format="latex")
    assert r"50\% \textbackslash{}input\{x\} \& \$a\_b\$" in latex and "\n{[}x{]}-{}- & proto & " in latex
    assert r"$\pm$" in latex and latex.isascii()


def test_a_format_1_run_is_read_with_its_episodes(table):
    with tarfile.open(ARCHIVE) as archive:
        names = "config.json", "data.json", "results.json", "results-episodes.npz"
        archive.extractall(members=[archive.getmember(f"finished/{name}") for name in names], filter="data")
    stored = storage.read_json("finished/results.json")
    assert stored["format"] == 1
    records = table("finished")
    assert [float(r["accuracy"]) for r in records] == pytest.approx(
        [r["accuracy"] for r in stored["results"]], abs=1e-3
    )
    assert [r["paired"] for r in records] == ["", "True", "True"] and records[0]["backbone"] != "finished"


@pytest.mark.parametrize(
    ("path", "message"),
    [("nowhere", "There is no run"), (".", "holds no results.json"), ("a/config.json", "holds no results")],
)
def test_what_is_no_result_is_named(path, message, capsys):
    make_run("a")
    assert main(["table", path]) == 1 and message in capsys.readouterr().err


def test_a_users_method_is_not_pooled_across_changes_of_its_code(table):
    for seed in range(2):
        make_run(f"s{seed}", seed)
        content = storage.read_json(f"s{seed}/results.json")
        content["results"][1]["params"]["classifier"] = {"name": "a-plugin"}
        storage.write_json(f"s{seed}/results.json", content | {"made_from": {"code": f"c{seed}"}})
    found = [(r["method"], r["training_seeds"]) for r in table("s0", "s1")]
    assert found == [("proto", "2"), ("euclidean (code=c0)", "1"), ("euclidean (code=c1)", "1")]


@pytest.mark.parametrize("sample", [sample_episodes, sample_imbalanced])
def test_compare_runs_pairs_the_chosen_methods_on_any_kind_of_episode(sample, capsys):
    a, b = (make_run(name, sample=sample) for name in "ab")
    compare_runs.main(["a=euclidean", "b=proto"])
    low, high = stats.ttest_rel(b[0], a[1]).confidence_interval()
    assert f"{(low + high) / 2:+.2f} ± {(high - low) / 2:.2f}" in capsys.readouterr().out.splitlines()[3]
    make_run("c", episodes=1, sample=sample)
    for other, message in ("c=proto", "not evaluated on the same"), ("nowhere=proto", "There is no run"):
        with pytest.raises(SystemExit, match=message):
            compare_runs.main(["a=proto", other])
