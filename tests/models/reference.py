"""The backbones in PyTorch, with the tensor names of the code bases that publish weights."""

from collections import OrderedDict

import numpy as np
import pytest
from flax import nnx

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def group(**modules):
    return nn.ModuleDict(modules)


class Block12(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = conv(a, b, 3), conv(b, b, 3), conv(b, b, 3)
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(b) for _ in range(3))
        self.downsample = nn.Sequential(conv(a, b, 1), nn.BatchNorm2d(b))

    def forward(self, x):
        y = F.leaky_relu(self.bn1(self.conv1(x)), 0.1)
        y = F.leaky_relu(self.bn2(self.conv2(y)), 0.1)
        return F.max_pool2d(F.leaky_relu(self.bn3(self.conv3(y)) + self.downsample(x), 0.1), 2)


def resnet12(nested=False, widths=(4, 6, 8, 10)):
    blocks = [Block12(a, b) for a, b in zip((3, *widths), widths, strict=False)]
    return chain(**{f"layer{i}": nn.Sequential(b) if nested else b for i, b in enumerate(blocks, 1)})


class ResNetBlock(nn.Module):
    def __init__(self, a, b, stride, bottleneck):
        super().__init__()
        convs = [conv(a, b, 3, stride), conv(b, b, 3)]
        if bottleneck:
            convs = [conv(a, b // 4, 1), conv(b // 4, b // 4, 3, stride), conv(b // 4, b, 1)]
        for i, layer in enumerate(convs, 1):
            self.add_module(f"conv{i}", layer)
            self.add_module(f"bn{i}", nn.BatchNorm2d(layer.out_channels))
        self.downsample = nn.Sequential(*([conv(a, b, 1, stride), nn.BatchNorm2d(b)] if a != b else []))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if hasattr(self, "conv3"):
            y = self.bn3(self.conv3(y.relu()))
        return (y + self.downsample(x)).relu()


def resnet(depth, width=4):
    model = chain(
        conv1=conv(3, width, 7, 2), bn1=nn.BatchNorm2d(width), act=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1)
    )
    a = width
    for i, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        b, layer = width * 2**i * (4 if depth == 50 else 1), nn.Sequential()
        for j in range(count):
            layer.append(ResNetBlock(a, b, 2 if i and not j else 1, depth == 50))
            a = b
        model.add_module(f"layer{i + 1}", layer)
    return model


class TrunkBlock(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.C1, self.BN1 = conv(a, b, 3, b // a), nn.BatchNorm2d(b)
        self.C2, self.BN2 = conv(b, b, 3), nn.BatchNorm2d(b)
        self.shortcut = conv(a, b, 1, 2) if a != b else nn.Identity()
        self.BNshortcut = nn.BatchNorm2d(b) if a != b else nn.Identity()

    def forward(self, x):
        return (self.BN2(self.C2(self.BN1(self.C1(x)).relu())) + self.BNshortcut(self.shortcut(x))).relu()


def trunk_resnet18(widths=(4, 4, 8, 8, 16, 16, 32, 32)):
    blocks = [TrunkBlock(a, b) for a, b in zip((4, *widths), widths, strict=False)]
    return chain(
        trunk=nn.Sequential(conv(3, 4, 7, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks)
    )


class ConvBlock(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.C, self.BN = nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b)
        self.trunk = nn.Sequential(self.C, self.BN, nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        return self.trunk(x)


def conv4(depth=4):
    return chain(trunk=nn.Sequential(*(ConvBlock(5 if i else 3, 5) for i in range(depth))))


class WideBlock(nn.Module):
    def __init__(self, a, b, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(a), conv(a, b, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(b), conv(b, b, 3)
        self.convShortcut = conv(a, b, 1, stride) if a != b else None

    def forward(self, x):
        active = self.bn1(x).relu()
        y = self.conv2(self.bn2(self.conv1(active)).relu())
        return y + (self.convShortcut(active) if self.convShortcut else x)


def wrn(widths=(4, 6, 8)):
    blocks = {
        f"block{i}": chain(
            layer=nn.Sequential(WideBlock(a, b, min(i, 2)), *(WideBlock(b, b, 1) for _ in range(3)))
        )
        for i, (a, b) in enumerate(zip((16, *widths), widths, strict=False), 1)
    }
    return chain(conv1=conv(3, 16, 3), **blocks, bn1=nn.BatchNorm2d(widths[-1]), act=nn.ReLU())


class Dinov2(nn.Module):
    """Two blocks of 16 channels and two heads, with positions for 3×3 patches. Returns all tokens."""

    def __init__(self, swiglu=False):
        super().__init__()
        self.embeddings = group(patch_embeddings=group(projection=nn.Conv2d(3, 16, 14, 14)))
        for name, shape in ("cls_token", (1, 1)), ("mask_token", (1,)), ("position_embeddings", (1, 10)):
            self.embeddings.register_parameter(name, nn.Parameter(torch.randn(*shape, 16)))
        self.encoder = group(layer=nn.ModuleList(self.block(swiglu) for _ in range(2)))
        self.layernorm = nn.LayerNorm(16, 1e-6)

    def block(self, swiglu):
        plain = chain(fc1=nn.Linear(16, 64), act=nn.GELU(), fc2=nn.Linear(64, 16))
        gated = group(weights_in=nn.Linear(16, 96), weights_out=nn.Linear(48, 16))
        return group(
            attention=group(
                attention=group(**{name: nn.Linear(16, 16) for name in ("query", "key", "value")}),
                output=chain(dense=nn.Linear(16, 16)),
            ),
            mlp=gated if swiglu else plain,
            **{f"norm{i}": nn.LayerNorm(16, 1e-6) for i in (1, 2)},
            **{f"layer_scale{i}": nn.ParameterDict({"lambda1": torch.ones(16)}) for i in (1, 2)},
        )

    def forward(self, x):
        x, stored = self.embeddings.patch_embeddings.projection(x), self.embeddings.position_embeddings
        x = x + F.interpolate(stored[:, 1:].mT.reshape(1, 16, 3, 3), x.shape[2:], mode="bicubic")
        x = torch.cat([(self.embeddings.cls_token + stored[:, :1]).expand(len(x), 1, 16), x.flatten(2).mT], 1)
        for b in self.encoder.layer:
            qkv = [f(b.norm1(x)).unflatten(2, (2, 8)).transpose(1, 2) for f in b.attention.attention.values()]
            y = F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            x = x + b.layer_scale1.lambda1 * b.attention.output(y)
            if "weights_in" in dir(b.mlp):
                gate, y = b.mlp.weights_in(b.norm2(x)).chunk(2, -1)
                y = b.mlp.weights_out(F.silu(gate) * y)
            else:
                y = b.mlp(b.norm2(x))
            x = x + b.layer_scale2.lambda1 * y
        return self.layernorm(x)


def trained(build, *args, **kwargs):
    """A seeded model in which no tensor keeps its initial ones or zeros, so that none can be mistaken."""
    torch.manual_seed(0)
    model = build(*args, **kwargs).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.2, 0.2) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
        elif tensor.ndim == 4:
            nn.init.kaiming_normal_(tensor, nonlinearity="linear")
    return model


def pixels(*shape):
    return np.random.default_rng(0).random((*shape, 3), np.float32)


def standardize(x, statistics=IMAGENET):
    mean, std = (torch.tensor(values) for values in statistics)
    return ((torch.tensor(x) - mean) / std).permute(0, 3, 1, 2)


@nnx.jit
def features(backbone, x):
    return backbone(x)


def error(actual, expected):
    """The largest relative error of any image's feature."""
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    actual, expected = (np.reshape(x, (len(x), -1)) for x in (np.asarray(actual), expected))
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
