import argparse
import collections
import os

import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.weights import fingerprint, load_weights
from fsljax.weights.torch_file import read_torch
from tests.models import reference
from tests.models.reference import IMAGENET, F, torch

MINI = (0.4712, 0.4499, 0.4031), (0.2726, 0.2634, 0.2794)
TIERED = (0.4783, 0.4564, 0.4101), (0.2634, 0.2577, 0.2709)
CIFAR = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
INV_EQU = (0.472141, 0.453308, 0.409961), (0.277184, 0.267750, 0.284490)
DEEP_EMD = (0.491373, 0.482353, 0.446667), (0.247059, 0.243529, 0.261569)
POOL = {
    "mean": lambda x: x.mean((2, 3)),
    "unit": lambda x: F.normalize(x, dim=1).mean((2, 3)),
    "flatten": lambda x: x.flatten(1),
}


def nested():
    return reference.resnet12(nested=True)


def save(path, model, entry, prefix="", legacy=False, others=None, **bookkeeping):
    state = collections.OrderedDict(others or {})
    state.update(model.state_dict(prefix=prefix))
    state["classifier.L.weight_v"] = torch.ones(200, 8)
    torch.save({"epoch": 3, entry: state, **bookkeeping}, path, _use_new_zipfile_serialization=not legacy)
    return path


@pytest.mark.parametrize(
    ("build", "entry", "prefix", "legacy", "pooling", "statistics", "resized", "size"),
    [
        (reference.resnet12, "state_dict", "backbone.", False, "unit", MINI, 92, 84),
        (reference.wrn, "state_dict", "backbone.", False, "unit", MINI, 92, 84),
        (reference.wrn, "state", "module.", True, "mean", IMAGENET, 92, 80),
        (reference.trunk_resnet18, "state", "feature.", True, "mean", IMAGENET, 257, 224),
        (reference.conv4, "state", "module.feature.", True, "flatten", IMAGENET, 96, 84),
        (nested, "model", "", False, "mean", INV_EQU, 84, 84),
        (nested, "params", "module.encoder.", True, "mean", DEEP_EMD, 92, 84),
    ],
)
def test_each_layout_gives_torchs_features(
    tmp_path, build, entry, prefix, legacy, pooling, statistics, resized, size
):
    model, x = reference.trained(build), reference.pixels(2, 37, 42)
    publisher = {"publisher": "DeepEMD"} if entry == "params" else {}
    backbone = load_weights(save(tmp_path / "best.tar", model, entry, prefix, legacy), **publisher)
    expected = POOL[pooling](model(reference.standardize(x, statistics)))
    assert reference.error(reference.features(backbone, x), expected) < 1e-4
    config = backbone.config
    assert (config.image_size, config.crop_fraction, config.squash) == (size, size / resized, True)


@pytest.mark.parametrize(
    ("build", "entry", "dataset", "statistics", "size"),
    [
        (reference.resnet12, "state_dict", "tiered", TIERED, 84),
        (nested, "model", "cifar", CIFAR, 32),
        (reference.wrn, "state", "cifar", IMAGENET, 32),
    ],
)
def test_the_data_set_picks_statistics_and_size(tmp_path, build, entry, dataset, statistics, size):
    config = load_weights(save(tmp_path / "a.pth", build(), entry), dataset=dataset).config
    assert ((config.mean, config.std), config.image_size) == (statistics, size)


def test_feat_and_deepemd_are_told_apart_or_asked_about(tmp_path):
    def view(path, dataset, publisher=None):
        config = load_weights(path, dataset=dataset, publisher=publisher).config
        return (*config.mean, *config.std, config.crop_fraction, config.squash)

    pretrained = save(tmp_path / "a.pth", nested(), "params", "encoder.")
    with pytest.raises(UserError, match=r"from DeepEMD or FEAT.*--publisher"):
        load_weights(pretrained)
    whole = save(
        tmp_path / "b.pth", nested(), "params", "encoder.", others={"slf_attn.fc.bias": torch.ones(2)}
    )
    feat = pytest.approx((*INV_EQU[0], *INV_EQU[1], 84 / 92, False), abs=1e-5)
    assert view(whole, "mini") == view(pretrained, "mini", "feat") == feat
    assert view(whole, "tiered")[6] == 1
    assert view(pretrained, "cifar", "deepemd") == (
        0.5071,
        0.4866,
        0.4409,
        0.2009,
        0.1984,
        0.2023,
        84 / 92,
        True,
    )
    with pytest.raises(UserError, match="Did you mean 'feat'"):
        load_weights(pretrained, publisher="feet")


def test_relation_net_and_maml_do_not_pass_for_conv4(tmp_path):
    others = {"relation_module.fc1.bias": torch.ones(8)}
    with pytest.raises(UserError, match="is a RelationNet"):
        load_weights(save(tmp_path / "a.tar", reference.trained(reference.conv4), "state", others=others))
    with pytest.raises(UserError, match="as MAML's are"):
        load_weights(save(tmp_path / "a.tar", reference.conv4(), "state", "feature."))


class Callback:
    """Unpickling one makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("legacy", [False, True])
def test_lightning_bookkeeping_and_key_encoder_are_ignored_and_nothing_runs(tmp_path, legacy):
    model = reference.trained(reference.resnet12)
    path = save(
        tmp_path / "last.ckpt",
        model,
        "state_dict",
        "backbone.",
        legacy,
        others=reference.resnet12().state_dict(prefix="backbone_m."),
        callbacks={Callback: {"score": torch.tensor(0.8)}, "hook": Callback(str(tmp_path / "ran"))},
        hyper_parameters=argparse.Namespace(lr=np.float64(0.1), sizes=np.arange(3), root=tmp_path, tags={1}),
        loops=[
            collections.defaultdict(list, a=[1]),
            collections.deque([1]),
            torch.nn.Linear(2, 2),
            torch.half,
        ],
    )
    plain = save(tmp_path / "plain.ckpt", model, "state_dict", "backbone.")
    assert fingerprint(load_weights(path)) == fingerprint(load_weights(plain))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("legacy", [False, True])
def test_views_and_dtypes_are_read_as_torch_wrote_them(tmp_path, legacy):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "slice": base[1, :, 1::2],
        "channels_last": base.to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(base[0, 0].T),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        **{str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.bool)},
    }
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    read = read_torch(tmp_path / "a.pt")[""]
    for name, tensor in state.items():
        np.testing.assert_array_equal(read[name].astype("f"), tensor.detach().float().numpy(), strict=True)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_download_cut_short_is_named(tmp_path, legacy):
    path = save(tmp_path / "a.tar", reference.conv4(), "state", legacy=legacy)
    content = path.read_bytes()
    for cut in b"", content[:100], content[:-30], b"<!DOCTYPE html><p>Quota exceeded":
        path.write_bytes(cut)
        with pytest.raises(UserError, match=r"a\.tar is not a PyTorch checkpoint, or is damaged"):
            load_weights(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.trunk.append(reference.ConvBlock(5, 5)), r"also has trunk\.4\.C\.weight"),
        (lambda model: setattr(model.trunk[1].C, "bias", None), r"lacks trunk\.1\.C\.bias"),
        (lambda model: setattr(model.trunk[2], "BN", torch.nn.BatchNorm2d(7)), r"has the shape \(7,\)"),
        (lambda model: model.trunk[3].BN.running_var.fill_(np.nan), "running_var in .* is not finite"),
        (lambda model: model.trunk.pop(3), "no backbone in a known layout"),
    ],
)
def test_another_network_is_refused_rather_than_half_loaded(tmp_path, change, message):
    model = reference.conv4()
    change(model)
    with pytest.raises(UserError, match=message):
        load_weights(save(tmp_path / "a.tar", model, "state"))


def test_a_whole_saved_model_is_refused_with_the_way_out(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"torch.save\(model.state_dict"):
        read_torch(tmp_path / "model.pt")
