"""Inference and training steps, against the same networks in PyTorch."""

import copy
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

from fsljax.config_files import load_config
from fsljax.core import sharding
from fsljax.data.batches import Batch
from fsljax.models import BackboneConfig, build_backbone
from fsljax.training.objective import Setup
from fsljax.training.step import make_step

from .timing import Row, race

GPU = jax.default_backend() == "gpu" and torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CALLS = 10 if sharding.on_accelerator() else 1  # Between two waits for the device.


class Residual(nn.Module):
    def __init__(self, before: nn.Module, main: nn.Module, shortcut: nn.Module | None):
        super().__init__()
        self.before, self.main, self.shortcut = before, main, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.before(x)
        return self.main(inner) + (self.shortcut(inner) if self.shortcut else x)


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def torch_backbone(name: str) -> nn.Module:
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


def torch_images(batch: int, size: int) -> torch.Tensor:
    return torch.rand(batch, 3, size, size, device=DEVICE).to(memory_format=torch.channels_last)


def torch_sides(
    forward: Callable[[], torch.Tensor], finish: Callable[[torch.Tensor], None], amp: bool
) -> dict[str, Callable[[], None]]:
    def side(function: Callable[[], torch.Tensor]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(CALLS):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=amp):
                    result = function()
                finish(result)
            if GPU:
                torch.cuda.synchronize()

        return run

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, amp
    sides = {f"PyTorch ({DEVICE})": side(forward)}
    return sides | {"torch.compile": side(torch.compile(forward))} if GPU else sides


def inference(rounds: int) -> Iterator[Row]:
    for name, size in ("resnet12", 84), ("wrn28_10", 80):
        yield _inference(name, size, 256 if sharding.on_accelerator() else 16, rounds)


def _inference(name: str, size: int, batch: int, rounds: int) -> Row:
    graph, state = nnx.split(build_backbone(BackboneConfig(name, image_size=size)))
    forward = jax.jit(lambda state, pixels: nnx.merge(graph, state)(pixels))
    pixels = jax.device_put(np.random.default_rng(0).random((batch, size, size, 3), np.float32))
    network, images = torch_backbone(name).eval().requires_grad_(False), torch_images(batch, size)
    assert sum(p.numel() for p in network.parameters()) == sum(
        p.size for p in jax.tree.leaves(state.filter(nnx.Param))
    )

    def ours() -> None:
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            jax.block_until_ready([forward(state, pixels) for _ in range(CALLS)])

    rivals = torch_sides(lambda: network(images), lambda _: None, amp=False)
    return race(f"{name} inference, {size} px, batch {batch}", "images", batch * CALLS, ours, rivals, rounds)


def training(rounds: int) -> Iterator[Row]:
    yield from (_training(stage, rounds) for stage in ("train", "pretrain"))


def _training(name: str, rounds: int) -> Row:
    """Our step includes its augmentation. PyTorch's does not, since its users do that on the host."""
    config = load_config("cosoc:paper")
    stage = getattr(config, name)
    batch, views = stage.batch_size if sharding.on_accelerator() else 16, stage.objective.views()
    setup = Setup(build_backbone(config.backbone), 64, 38_400, stage.augment, nnx.Rngs(0))
    step, state = make_step(stage.objective.build(setup), stage.optimizer, 1000, 0, "auto")
    pixels = np.random.default_rng(0).integers(0, 256, (batch, views, 84, 84, 3), np.uint8)
    labels = np.arange(batch, dtype=np.int32) % 64
    data = sharding.shard(Batch._make([pixels, np.ones((batch, views), np.float32), labels, labels]))

    def ours() -> None:
        nonlocal state
        for n in range(CALLS):
            state, _ = step(state, data, np.int32(n))
        jax.block_until_ready(state)

    network, loss = (_torch_cosine if views == 1 else _torch_exemplar)(torch.tensor(labels).long().to(DEVICE))
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)

    def update(value: torch.Tensor) -> None:
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    work = f"{stage.objective.name} step, resnet12, 84 px, batch {batch}"
    return race(work, "images", batch * CALLS, ours, torch_sides(loss, update, amp=GPU), rounds)


def _torch_cosine(labels: torch.Tensor) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    backbone, head = torch_backbone("resnet12"), nn.Linear(640, 64, bias=False).to(DEVICE)
    images = torch_images(len(labels), 84)

    def loss() -> torch.Tensor:
        return F.cross_entropy(10 * F.normalize(backbone(images)) @ F.normalize(head.weight).T, labels)

    return nn.ModuleList([backbone, head]), loss


def _torch_exemplar(labels: torch.Tensor) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    head = nn.Linear(640, 640), nn.ReLU(), nn.Linear(640, 128)
    encoder = nn.Sequential(torch_backbone("resnet12"), *head).to(DEVICE)
    trailing, images = copy.deepcopy(encoder).requires_grad_(False), torch_images(len(labels), 84)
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
