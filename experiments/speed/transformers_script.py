"""What a user would write in place of `fsljax predict`: prototypes on a model of transformers.

python experiments/speed/transformers_script.py MODEL PROTOTYPES.npy PHOTO...
"""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

Network = Callable[[np.ndarray], np.ndarray]


def load(folder: str) -> tuple[torch.nn.Module, Callable[[Sequence[str]], np.ndarray]]:
    processor = AutoImageProcessor.from_pretrained(folder)

    def pixels(paths: Sequence[str]) -> np.ndarray:
        images = [Image.open(path).convert("RGB") for path in paths]
        return processor(images, return_tensors="np").pixel_values

    return AutoModel.from_pretrained(folder).eval(), pixels


def network(model: torch.nn.Module, bfloat16: bool = False) -> Network:
    def features(pixels: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return model(torch.from_numpy(pixels)).pooler_output.float().numpy()

    return features


if __name__ == "__main__":
    model, pixels = load(sys.argv[1])
    print((network(model)(pixels(sys.argv[3:])) @ np.load(sys.argv[2]).T).argmax(1))
