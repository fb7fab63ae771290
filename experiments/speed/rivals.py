"""The same networks and training steps in PyTorch, set up for speed."""

import copy
from collections.abc import Callable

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


def backbone(name: str) -> nn.Module:
    layers: list[nn.Module] = []
    if name == "resnet12":
        for a, b in (3, 64), (64, 160), (160, 320), (320, 640):
            convs = [(conv(c, b), nn.BatchNorm2d(b), nn.LeakyReLU(0.1, inplace=True)) for c in (a, b, b)]
            main, shortcut = (
                nn.Sequential(*sum(convs, ())[:-1]),
                nn.Sequential(conv(a, b, 1), nn.BatchNorm2d(b)),
            )
            layers += [
                Residual(nn.Identity(), main, shortcut),
                nn.LeakyReLU(0.1, inplace=True),
                nn.MaxPool2d(2),
            ]
    else:
        layers, a = [conv(3, 16)], 16
        for b, stride in [
            (w, s if n == 0 else 1) for w, s in ((160, 1), (320, 2), (640, 2)) for n in range(4)
        ]:
            main = nn.Sequential(conv(a, b, 3, stride), nn.BatchNorm2d(b), nn.ReLU(inplace=True), conv(b, b))
            before = nn.Sequential(nn.BatchNorm2d(a), nn.ReLU(inplace=True))
            layers.append(Residual(before, main, conv(a, b, 1, stride) if a != b else None))
            a = b
        layers += [nn.BatchNorm2d(640), nn.ReLU(inplace=True)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return network.to(DEVICE, memory_format=torch.channels_last)


def random_images(batch: int, size: int) -> torch.Tensor:
    return torch.rand(batch, 3, size, size, device=DEVICE).to(memory_format=torch.channels_last)


def inference(name: str, size: int, batch: int, calls: int) -> tuple[Sides, int]:
    """Also the number of parameters, which shows that the network is ours."""
    network, images = backbone(name).eval().requires_grad_(False), random_images(batch, size)
    sides = _sides(lambda: network(images), lambda _: None, calls, amp=False)
    return sides, sum(p.numel() for p in network.parameters())


def training(objective: str, size: int, batch: int, calls: int) -> Sides:
    labels = torch.arange(batch, device=DEVICE) % 64
    network, loss = {"cosine": _cosine, "exemplar": _exemplar}[objective](labels, size)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=GPU)

    def update(value: torch.Tensor) -> None:
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return _sides(loss, update, calls, amp=GPU)


def _sides(
    forward: Callable[[], torch.Tensor], finish: Callable[[torch.Tensor], None], calls: int, amp: bool
) -> Sides:
    def side(function: Callable[[], torch.Tensor]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(calls):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=amp):
                    result = function()
                finish(result)
            if GPU:
                torch.cuda.synchronize()

        return run

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = amp
    if GPU:
        return {"PyTorch": side(forward), "`torch.compile`": side(torch.compile(forward))}
    return {"PyTorch on the CPU": side(forward)}


def _cosine(labels: torch.Tensor, size: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    network, head = backbone("resnet12"), nn.Linear(640, 64, bias=False).to(DEVICE)
    images = random_images(len(labels), size)

    def loss() -> torch.Tensor:
        return F.cross_entropy(10 * F.normalize(network(images)) @ F.normalize(head.weight).T, labels)

    return nn.ModuleList([network, head]), loss


def _exemplar(labels: torch.Tensor, size: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    head = nn.Linear(640, 640), nn.ReLU(), nn.Linear(640, 128)
    encoder = nn.Sequential(backbone("resnet12"), *head).to(DEVICE)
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
