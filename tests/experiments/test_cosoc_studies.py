"""The studies that train. They share one folder of runs, so each variant is trained once."""

import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from experiments import shape
from experiments.classwise import class_accuracies
from experiments.common import variants
from experiments.common.study import Study, flags
from experiments.grad_cam import share_inside
from experiments.saliency import Cropped
from fsljax import pipeline, weights
from fsljax.core.errors import UserError
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Episodes
from fsljax.data.sources import open_dataset
from fsljax.evaluation.compare import Outcome
from fsljax.models import build_backbone
from fsljax.pipeline import stages
from fsljax.runs import Run


@pytest.fixture(scope="module")
def plain(arguments):
    return functools.cache(lambda *extra: Study("test", flags(""), [*arguments, *extra]))


def stored_accuracy(run):
    return pytest.approx(json.loads((run / "results.json").read_text())["results"][0]["accuracy"], abs=0.006)


def assert_differences(accuracies, differences):
    assert differences
    for name, (difference,) in differences.items():
        a, b = name.split(" vs ")
        assert difference == pytest.approx(accuracies[a][0] - accuracies[b][0], abs=0.016)


def test_foreground(study, plain):
    accuracies, differences, errors = study("foreground", "--recipes", "cosine")
    assert_differences(accuracies, differences)
    shares = {}
    for name in "original", "foreground", "fused":
        run = variants.trained_on(plain(), "cosine", name)
        assert accuracies[f"cosine: {name} → original"][0] == stored_accuracy(run)
        assert (
            accuracies[f"cosine: {name} → original"][0] < accuracies[f"cosine: {name} → foreground"][0] == 100
        )
        validated = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["validation_accuracy"]
        assert errors[f"cosine: {name}"][1] == pytest.approx(100 - validated, abs=0.06)
        train = Run(run).config().train
        shares[name] = train.foreground_share * (train.foreground == "boxes")
    assert shares == {"original": 0, "foreground": 1, "fused": 0.5}


def test_exemplar(study, plain):
    accuracies, differences = study("exemplar")
    assert_differences(accuracies, differences)
    assert accuracies["cosine → original"][0] == stored_accuracy(plain().run("cosine"))
    assert accuracies["Exemplar → original"][0] < accuracies["Exemplar → foreground"][0] == 100


def test_ablation(study, plain):
    accuracies, differences, _ = study("ablation")
    assert_differences(accuracies, differences)
    runs = {"CC": plain().run("cosine"), "CC+COS": variants.cos_from_scratch(plain())}
    runs |= {"CC+FT": variants.finetuned(plain(), cos=False), "CC+FT+COS": plain().run("cosoc")}
    for name, run in runs.items():
        assert accuracies[name][0] == stored_accuracy(run)
        assert (run / "cos" / "boxes.npz").exists() == ("COS" in name)
    # Both search with Exemplar's weights, whatever they then train from.
    a, b = (np.load(runs[name] / "cos" / "boxes.npz")["boxes"] for name in ("CC+COS", "CC+FT+COS"))
    np.testing.assert_array_equal(a, b)


def test_training_from_scratch_starts_from_the_baselines_weights(plain, monkeypatch):
    folder, starts, train = variants.cos_from_scratch(plain()), [], stages.train

    def noted(objective, *others):
        starts.append(weights.fingerprint(objective.backbone))
        train(objective, *others)

    monkeypatch.setattr(stages, "train", noted)
    pipeline.run(Run(folder).config(), folder)
    config = plain().config("cosine")
    assert starts[-1] == weights.fingerprint(build_backbone(config.backbone, config.seed))


def test_saliency(study):
    trained, gains, viewed, differences, overlap = study("saliency", "--detectors", "ft")
    assert_differences(trained, gains)
    assert_differences(viewed, differences)
    assert overlap["COS+FT"][0] > 0.8  # A bright square on a plain ground.
    assert viewed["COS"][0] < viewed["COS+FT"][0] <= viewed["COS+true box"][0] == 100


def test_cropped_records_hold_the_box_or_the_whole_image():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 16, 3), np.uint8)
    boxes = np.array([[0.25, 0.5, 0.75, 1], [np.nan] * 4])
    cropped = Cropped(ImageSet.build(["a", "b"], ["c", "c"], pixels), boxes)
    np.testing.assert_array_equal(cropped[0], pixels[0, 4:, 4:12])
    np.testing.assert_array_equal(cropped[1], pixels[1])


def test_cosoc_main_multicrop_and_alpha_beta_agree(study, plain):
    main, differences = study("cosoc_main")
    assert_differences(main, differences)
    cropped, differences = study("multicrop", "--recipes", "cosoc")
    assert_differences(cropped, differences)
    assert cropped["cosoc"][0] == stored_accuracy(plain().run("cosoc"))
    betas, differences, alphas, _ = study("alpha_beta")
    assert_differences(betas, differences)
    assert main["COSOC"] == cropped["cosoc, SOC"] == betas["beta=0.8"] != betas["beta=0.2"]
    assert all(value == main["COSOC"] for value in alphas.values())  # α is not applied at 1-shot.


@pytest.mark.filterwarnings("ignore:An input array is constant")  # Every model is perfect on foregrounds.
def test_classwise(study, plain):
    classes, _ = study("classwise")
    assert list(classes) == ["test2", "test1", "test0"]
    assert [row[0] for row in classes.values()] == [0.25, 0.16, 0.09]
    # Every episode holds all three classes, so their mean is the whole set's gain.
    a, b = (variants.trained_on(plain(), "cosine", images) for images in ("foreground", "original"))
    gain = stored_accuracy(a).expected - stored_accuracy(b).expected
    assert np.mean([row[1] for row in classes.values()]) == pytest.approx(gain, abs=0.006)


def test_class_accuracies_follow_each_episodes_classes():
    episodes = Episodes.of(np.array([[[0], [2]], [[2], [3]]]).repeat(3, axis=2), 1)
    predictions = np.array([[0, 0, 1, 0], [1, 1, 1, 0]])
    found = class_accuracies(Outcome(None, episodes, predictions), np.arange(4))
    np.testing.assert_array_equal(found, [100, np.nan, 25, 50])


def test_shape(study, boxed):
    (own,) = study("shape", "--recipes", "cosine", "--silhouettes", str(boxed / "silhouettes"))
    assert own["cosine"][0] > own["cosine"][1] and own["Exemplar"][2] > 0.6
    with pytest.raises(UserError, match="Give --silhouettes"):
        study("shape")
    with pytest.raises(UserError, match=r"paths like test/test0/0\.png"):
        study("shape", "--recipes", "cosine", "--silhouettes", str(boxed / "data" / "test"))


def test_silhouettes_of_scenes_match_their_images_in_a_subset(monkeypatch):
    monkeypatch.setattr(shape.scenes, "SHAPES", {"train": (1, 1), "val": (1, 1), "test": (2, 3)})
    (parser := flags("")).set_defaults(silhouettes=None)
    images = open_dataset("scenes:1").splits["test"].take(np.array([0, 1, 3, 4]))
    found = shape.drawings(Study("shape", parser, ["--data", "scenes:1", "--images", "2"]), images)
    boxes = [Image.fromarray(255 - drawing).getbbox() for drawing in found.values()]
    np.testing.assert_array_equal(boxes, images.boxes * shape.scenes.SIZE)


def test_tcpr_main(study):
    accuracies, differences = study("tcpr_main", "--recipes", "cosine", "--rivals")
    assert_differences(accuracies, differences)
    assert list(differences) == [
        f"cosine{x} + TCPR vs cosine{x}"
        for x in ("", ", reference", ", nine crops", ", nine crops, reference")
    ]
    assert differences["cosine + TCPR vs cosine"] != [0]


def test_grad_cam(study, plain):
    (shares,) = study("grad_cam", "--backbone", str(plain().run("cosine")), "--tasks", "8")
    before, after, difference = shares["share of the map in the true box"]
    assert 0 < before < 1 and 0 < after < 1 and before != after
    assert difference == pytest.approx(after - before, abs=0.002)


def test_share_inside_equals_a_count_of_pixels():
    cam = np.random.default_rng(0).random((1, 2, 4))
    fine = np.kron(cam[0], np.ones((10, 5)))
    share = share_inside(cam, np.array([[3, 6, 14, 19]]) / 20)
    assert share == pytest.approx(fine[6:19, 3:14].sum() / fine.sum())


def test_a_finished_run_is_left_as_it_is(plain):
    run = plain().run("cosine")
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*")}
    assert (
        plain("--config.eval.episodes=7", "--config.cos.crops=9", "--config.pretrain.steps=9").run("cosine")
        == run
    )
    assert {file: file.stat().st_mtime_ns for file in run.rglob("*")} == before


def test_an_unchanged_recipe_has_the_folder_of_fsljax_run():
    study = Study("test", flags(""), ["--config.seed=2", "--config.eval.episodes=9"])
    assert study.folder("cosoc", study.config("cosoc")).name == "cosoc-demo-scenes-seed2"
    assert (
        study.folder("cosoc", study.config("cosoc", {"cos.gamma": "0.4"})).name != "cosoc-demo-scenes-seed2"
    )


def test_other_images_under_the_same_name_are_refused(plain, boxed, tmp_path):
    plain().run("cosine")
    other = shutil.copytree(boxed / "data", tmp_path / "data")
    (other / "test" / "test0" / "0.png").unlink()
    with pytest.raises(UserError, match="are not those that"):
        plain("--data", str(other)).run("cosine")


def test_the_caption_counts_classes_seen_in_training(study, plain, boxed, tmp_path):
    flags = "--backbone", str(plain().run("cosine")), "--base", str(boxed / "data" / "val")
    study("class_centres", *flags, "--data", str(boxed / "data" / "train"))
    assert (
        "(24 images of 3 classes, 3 OF THEM SEEN IN TRAINING)" in (tmp_path / "class_centres.md").read_text()
    )


def test_mistakes_are_named_before_anything_trains(boxed, tmp_path):
    with pytest.raises(UserError, match="Unknown argument --episodes"):
        Study("test", flags(""), ["--episodes", "5"])
    with pytest.raises(UserError, match="--preset small"):
        Study("test", flags(""), ["--data", str(boxed / "data"), "--runs", str(tmp_path)]).run("cosine")
    assert not list(tmp_path.iterdir())
