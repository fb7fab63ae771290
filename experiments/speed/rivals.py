"""The same networks and training steps in PyTorch, set up for speed."""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
Sides = dict[str, Callable[[], None]]


class Residual(nn.Module):
    def __init__(self, before: nn.Module, main: nn.Module, shortcut: nn.Module | None):
        super().__init__()
        self.before, self.main, self.shortcut = before, main, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.before(x)
        return self.main(inner) + (self.shortcut(inner) if self.shortcut else x)


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def _conv4() -> list[nn.Module]:
    blocks = [
        (nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU(inplace=True))
        for inputs in (3, 64, 64, 64)
    ]
    return [layer for block in blocks for layer in block]


def _resnet12() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for a, b in (3, 64), (64, 160), (160, 320), (320, 640):
        convs = [(conv(c, b), nn.BatchNorm2d(b), nn.LeakyReLU(0.1, inplace=True)) for c in (a, b, b)]
        main, shortcut = nn.Sequential(*sum(convs, ())[:-1]), nn.Sequential(conv(a, b, 1), nn.BatchNorm2d(b))
        layers += [Residual(nn.Identity(), main, shortcut), nn.LeakyReLU(0.1, inplace=True), nn.MaxPool2d(2)]
    return layers


def _resnet18() -> list[nn.Module]:
    layers, a = [conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)], 64
    for b in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = 1 if a == b else 2
        first = conv(a, b, 3, stride), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
        main = nn.Sequential(*first, conv(b, b), nn.BatchNorm2d(b))
        shortcut = nn.Sequential(conv(a, b, 1, stride), nn.BatchNorm2d(b)) if a != b else None
        layers += [Residual(nn.Identity(), main, shortcut), nn.ReLU(inplace=True)]
        a = b
    return layers


def _wrn() -> list[nn.Module]:
    layers, a = [conv(3, 16)], 16
    for b, stride in [(w, s if n == 0 else 1) for w, s in ((160, 1), (320, 2), (640, 2)) for n in range(4)]:
        main = nn.Sequential(conv(a, b, 3, stride), nn.BatchNorm2d(b), nn.ReLU(inplace=True), conv(b, b))
        before = nn.Sequential(nn.BatchNorm2d(a), nn.ReLU(inplace=True))
        layers.append(Residual(before, main, conv(a, b, 1, stride) if a != b else None))
        a = b
    return [*layers, nn.BatchNorm2d(640), nn.ReLU(inplace=True)]


# Each network's layers, and the length of its feature.
_NETWORKS = {
    "conv4": (_conv4, 64),
    "resnet12": (_resnet12, 640),
    "resnet18": (_resnet18, 512),
    "wrn28_10": (_wrn, 640),
}


def backbone(name: str) -> nn.Module:
    network = nn.Sequential(*_NETWORKS[name][0](), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return network.to(DEVICE, memory_format=torch.channels_last)


def random_images(batch: int, size: int) -> torch.Tensor:
    return torch.rand(batch, 3, size, size, device=DEVICE).to(memory_format=torch.channels_last)


def sides(task: str, name: str, size: int, batch: int, calls: int, dtypes: Sequence[str]) -> Sides:
    """Returns the work in each type, with bfloat16 through autocast. A GPU also tries `torch.compile`."""
    if task == "inference":
        network, images = backbone(name).eval().requires_grad_(False), random_images(batch, size)
        forward, finish = lambda: network(images), lambda _: None
    else:
        labels = torch.arange(batch, device=DEVICE) % 64
        network, forward = {"cosine": _cosine, "exemplar": _exemplar}[task](name, labels, size)
        optimizer = torch.optim.SGD(
            network.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=GPU
        )

        def finish(loss: torch.Tensor) -> None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def side(function: Callable[[], torch.Tensor], autocast: bool) -> Callable[[], None]:
        def run() -> None:
            for _ in range(calls):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                    result = function()
                finish(result)
            if GPU:
                torch.cuda.synchronize()

        return run

    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    names = {"float32": "PyTorch", "bfloat16": "PyTorch with autocast"}
    found = {names[dtype]: side(forward, autocast=dtype == "bfloat16") for dtype in dtypes}
    return found | ({"`torch.compile`": side(torch.compile(forward), autocast=True)} if GPU else {})


def _cosine(name: str, labels: torch.Tensor, size: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    network, head = backbone(name), nn.Linear(_NETWORKS[name][1], 64, bias=False).to(DEVICE)
    images = random_images(len(labels), size)

    def loss() -> torch.Tensor:
        return F.cross_entropy(10 * F.normalize(network(images)) @ F.normalize(head.weight).T, labels)

    return nn.ModuleList([network, head]), loss


def _exemplar(name: str, labels: torch.Tensor, size: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    dim = _NETWORKS[name][1]
    head = nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 128)
    encoder = nn.Sequential(backbone(name), *head).to(DEVICE)
    trailing, images = copy.deepcopy(encoder).requires_grad_(False), random_images(len(labels), size)
    queue = F.normalize(torch.randn(65_536, 128, device=DEVICE))
    queued = torch.randint(64, (len(queue),), device=DEVICE)

    def loss() -> torch.Tensor:
        with torch.no_grad():
            torch._foreach_lerp_(list(trailing.parameters()), list(encoder.parameters()), 0.001)
            keys = F.normalize(trailing(images))
            queue[: len(keys)] = keys
        queries = F.normalize(encoder(images))
        negatives = (queries @ queue.T).masked_fill(labels[:, None] == queued, -torch.inf)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), negatives], 1)
        return F.cross_entropy(logits / 0.07, torch.zeros_like(labels))

    return encoder, loss
