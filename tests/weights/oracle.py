"""What the tests need to compare a backbone with its PyTorch original, from an image file to the feature."""

import numpy as np
from PIL import Image

import fsljax
from fsljax.data import crops
from tests.models import reference
from tests.models.reference import torch


def scrambled(model):
    """Gives every weight a random value that matters, as gains of 1e-6 and biases of 0 would not."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "running_var" in name or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim in (2, 4) else 0.3)
    return model.eval().requires_grad_(False)


def photos(folder):
    """Writes and opens two synthetic photos, whose sides leave odd margins around a central crop."""
    sizes = (101, 67), (75, 112)
    rng, paths = np.random.default_rng(0), [folder / f"{width}.png" for width, _ in sizes]
    for size, path in zip(sizes, paths, strict=True):
        Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize(size, Image.BICUBIC).save(path)
    return [Image.fromarray(np.asarray(Image.open(path))) for path in paths]


def pillow_processor(transformers, name):
    """Returns the class of an image processor that resizes with Pillow. transformers 5 renamed these."""
    return getattr(transformers, f"{name}ImageProcessorPil", None) or getattr(
        transformers, f"{name}ImageProcessor"
    )


def centre_views(config, images):
    """Returns the pixels in [0, 1] that the views `center` give a backbone."""
    sizes = np.array([image.size for image in images])
    boxes = crops.center_boxes(
        sizes, config.crop_fraction, config.squash, config.image_size, config.crop_rounding
    )
    cuts = [
        crops.resize_then_cut(*pair, config.image_size, config.interpolation)
        for pair in zip(images, boxes[:, None], strict=True)
    ]
    return np.concatenate(cuts).astype(np.float32) / 255


def assert_same_features(backbone, images, expected):
    actual = fsljax.embed(images, backbone)
    assert actual.shape == (len(images), backbone.dim)
    error = reference.error(actual, expected)
    assert error < 1e-3, error


def head_input(model, head, pixels):
    """Runs a classifier, and returns the feature that its head is given."""
    seen = []
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1)))
    model(pixels)
    return seen[0]
