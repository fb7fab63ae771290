import itertools
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from scipy import stats

from experiments import compare_runs
from fsljax.cli import main
from fsljax.core import storage
from fsljax.data.episodes import sample_episodes
from fsljax.data.uneven_episodes import sample_imbalanced
from tests.release.stored import ARCHIVE
from tests.report.made_up import cells, edit, make_run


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
    assert table("s0", "s1", "s2", format="markdown").count("3 seeds") == 1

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


def test_results_of_the_same_weights_under_two_crops_get_a_row_each(table):
    make_run("a")
    content = storage.read_json("a/results.json")
    for number, rounding in (2, "none"), (3, "down"):
        protocol = content["protocol"] | {"crop_rounding": rounding}
        storage.write_json(f"a/results-{number}.json", content | {"protocol": protocol})
    methods = [record["method"] for record in table("a")]
    assert len(methods) == 4 and {"proto (crop_rounding=none)", "proto (crop_rounding=down)"} < set(methods)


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
        ("d1", "mine (init=none)", "proto (episodes=30)", "1"),
        ("d1", "mine (init=none)", "proto (episodes=20)", "1"),
        ("d1", "mine (init=other)", "proto", "1"),
        ("d2", "mine (init=none)", "proto", "1"),
    ]
    assert records[6]["difference"] == ""
    assert "images: d2" in table("a", "data", format="markdown")


def test_an_earlier_checkpoint_is_no_further_seed_and_other_episodes_are_no_training(table):
    make_run("a")
    content = storage.read_json("a/results.json")
    for number, change in (2, {"weights_fingerprint": "early"}), (3, {"seed": 1}):
        storage.write_json(f"a/results-{number}.json", content | {"protocol": content["protocol"] | change})
    counts = [(r["backbone"], r["training_seeds"], r["episode_seeds"]) for r in table("a")[::2]]
    assert counts == [("mine", "1", "2"), ("a", "1", "1")]
    assert "2 episode seeds" in table("a", format="markdown")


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
    [("nowhere", "There is no run"), ("b", "holds no results.json"), ("a/config.json", "holds no results")],
)
def test_what_is_no_result_is_named(path, message, capsys):
    make_run("a"), os.mkdir("b")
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


def test_the_caption_says_what_most_cells_share_and_notes_mark_the_rest(table):
    means = [make_run(f"s{seed}", seed).mean(1) for seed in range(3)]
    lone = make_run("lone", name="other").mean(1)
    text = table("s0", "s1", "s2", "lone", format="markdown")
    assert "the mean of 3 seeds" in text.splitlines()[0] and "(a) Accuracy: 1 seed" in text
    accuracies = [row[2] for row in cells(text)[1:]]
    assert [cell.endswith("(a)") for cell in accuracies] == [False, False, True, True]
    best = np.argmax([*np.mean(means, 0), *lone])
    assert [cell.startswith("**") for cell in accuracies] == [row == best for row in range(4)]


@pytest.mark.parametrize(
    ("swept", "names"),
    [
        ({"train.objective": ["cosine", "exemplar"]}, ["cosine", "exemplar"]),
        ({"pretrain.objective": ["none", "exemplar"]}, ["pretrain=none", "pretrain=exemplar"]),
        ({"train.optimizer.learning_rate": ["0.1", "1e-2"]}, ["learning_rate=0.1", "learning_rate=0.01"]),
        ({"backbone.widths": ["8,8", "8,16"]}, ["widths=8,8", "widths=8,16"]),
        (
            {"train.objective": ["cosine", "exemplar"], "train.steps": ["1", "2"]},
            ["cosine, steps=1", "cosine, steps=2", "exemplar, steps=1", "exemplar, steps=2"],
        ),
    ],
)
def test_the_rows_of_a_sweep_are_named_by_what_was_swept(swept, names, table):
    folders = [f"r{index}" for index in range(len(names))]
    for folder, values in zip(folders, itertools.product(*swept.values()), strict=True):
        make_run(folder, methods=["proto"], changes=dict(zip(swept, values, strict=True)))
    text = table(*folders, format="markdown")
    assert [row[0] for row in cells(text)[1:]] == names
    assert "with mine and the method proto:" in text and "also differ" not in text


def test_a_setting_that_no_name_shows_is_noted(table):
    make_run("a"), make_run("b", changes={"train.steps": "5", "train.batch_size": "8"})
    assert "also differ in train.batch_size." in table("a", "b", format="markdown")


def test_a_table_of_one_recipe_has_no_note_about_those_of_other_tables(table):
    make_run("a"), make_run("b", changes={"train.steps": "5", "train.batch_size": "8"})
    make_run("c", name="other")
    content = storage.read_json("b/results.json")
    on_val = [row | {"split": "val"} for row in content["results"]]
    storage.write_json("b/results-2.json", {"protocol": content["protocol"], "results": on_val})
    text = table("a", "b", "c", format="markdown")
    assert "split: val" in text and text.count("also differ") == 1


def test_the_code_of_a_users_objective_is_no_further_difference_from_a_built_in_one(table):
    make_run("a"), make_run("b", changes={"train.objective": "protonet"})
    content = storage.read_json("b/results.json")
    protocol = content["protocol"] | {"training_code": {"train": "c0"}}
    storage.write_json("b/results.json", {"protocol": protocol, "results": content["results"]})
    assert "also differ" not in table("a", "b", format="markdown")


def test_rows_take_the_names_that_the_user_gives(table, capsys):
    for steps in "123":
        make_run(f"r{steps}", changes={"train.steps": steps})
    flags = "--name", "steps=1=Short (n=1)", "--name", "r3/ = Long", "--name", "euclidean=L2"
    names = [row[:2] for row in cells(table("r1", "r2", "r3", *flags, format="markdown"))[2::2]]
    assert names == [["Short (n=1)", "L2"], ["steps=2", "L2"], ["Long", "L2"]]
    assert table("r1", "r2", "r3", *flags)[0]["backbone"] == "Short (n=1)"
    assert main(["table", "r1", "--name", "prot=P"]) == 1 and "mine, proto" in capsys.readouterr().err


def test_runs_of_an_edited_objective_are_not_seeds_of_each_other(table):
    for seed, code in enumerate(["c0", "c0", "c1"]):
        make_run(f"s{seed}", seed, methods=["proto"])
        recorded = {"training_code": {"train": {"code": code}}}
        edit(f"s{seed}/results.json", lambda content, new=recorded: content["protocol"].update(new))
    assert [record["training_seeds"] for record in table("s0", "s1", "s2")] == ["2", "1"]


def test_a_run_that_lacks_a_newer_setting_is_pooled_only_with_its_default(table):
    make_run("old", 0), make_run("new", 1), make_run("other", 2, changes={"cos.top_k": "2"})
    edit("old/config.json", lambda config: config["cos"].pop("top_k"))
    found = [(record["backbone"], record["training_seeds"]) for record in table("old", "new", "other")[::2]]
    assert found == [("mine (top_k=3)", "2"), ("mine (top_k=2)", "1")]


def test_only_a_method_that_uses_the_bank_is_kept_apart_by_it(table):
    for seed in range(2):
        make_run(f"s{seed}", seed, methods=["proto", "tcpr"])
        edit(f"s{seed}/results.json", lambda c, seed=seed: c["protocol"].update(base_fingerprint=f"b{seed}"))
    assert [record["method"] for record in table("s0", "s1")] == ["proto", "tcpr (bank=b0)", "tcpr (bank=b1)"]


def test_a_table_needs_no_jax():
    make_run("a"), make_run("b", 1, changes={"train.objective": "cosine"})
    program = (
        "import sys; from fsljax.cli import main; sys.exit(main(['table', 'a', 'b']) or 'jax' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert "proto" in subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
