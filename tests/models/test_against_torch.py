"""Training passes and gradients. Inference is compared in tests/weights, once for each layout."""

import jax
import numpy as np
import pytest
from flax import nnx

from fsljax.models import BackboneConfig
from fsljax.models.attention import bicubic
from fsljax.models.layers import TrainContext
from fsljax.weights import names
from fsljax.weights.tensors import Weights, assemble
from tests.models import reference
from tests.models.reference import F, torch

CASES = {
    "resnet12": (reference.resnet12, names.RESNET12, {"widths": (4, 6)}, {"widths": (4, 6)}),
    "resnet18": (reference.resnet, names.TORCHVISION, {"depth": 18}, {"widths": (4, 8, 16, 32)}),
    "dinov2": (
        reference.Dinov2,
        names.DINOV2,
        {},
        {"widths": (16, 16), "heads": 2, "grid": 3, "pooling": "token"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_running_statistics(name):
    build, rules, arguments, settings = CASES[name]
    model = reference.trained(build, **arguments).train()
    tensors = {key: value.numpy() for key, value in model.state_dict().items()}
    backbone = assemble(Weights(BackboneConfig(name, **settings), tensors, rules), name)
    x = reference.pixels(4, 35, 42)
    upstream = np.random.default_rng(1).normal(size=(4, backbone.dim)).astype(np.float32)

    def loss(backbone):
        return (backbone(x, TrainContext(jax.random.key(0))) * upstream).sum()

    grads = nnx.jit(nnx.grad(loss))(backbone)
    out = model(reference.standardize(x))
    (out[:, 0] if name == "dinov2" else out.mean((2, 3))).backward(torch.tensor(upstream))

    expected = {key: value.grad for key, value in model.named_parameters()} | dict(model.named_buffers())
    flat = [*nnx.to_flat_state(grads), *nnx.to_flat_state(nnx.state(backbone, nnx.BatchStat))]
    assert len(flat) == len([key for key in expected if not key.endswith(("tracked", "mask_token"))])
    for path, variable in flat:
        key = names.torch_name(".".join(map(str, path)), rules)
        wanted = expected[key].numpy()
        if path[-1] == "kernel":
            wanted = wanted.transpose(2, 3, 1, 0) if wanted.ndim == 4 else wanted.T
        tolerance = 1e-3 * np.abs(wanted).max() + 1e-5
        np.testing.assert_allclose(variable.get_value(), wanted, atol=tolerance, err_msg=key)


@pytest.mark.parametrize(("old", "new"), [(37, 1), (37, 16), (37, 37), (37, 50), (1, 3), (2, 7)])
@pytest.mark.parametrize("antialias", [False, True])
def test_bicubic_is_torchs(old, new, antialias):
    x = np.random.default_rng(0).normal(size=(old, old))
    expected = F.interpolate(torch.tensor(x)[None, None], (new, new), mode="bicubic", antialias=antialias)[
        0, 0
    ]
    matrix = bicubic(old, new, antialias)
    np.testing.assert_allclose(matrix @ x @ matrix.T, expected, atol=1e-5)
