"""Between an environment and pi0.5: scaled states and actions, prompts and pictures."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared.errors import require

PROMPT_TOKENS = 200  # lerobot's limit, without the pictures' tokens
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Scale:
    """Maps the quantiles of a model's data to -1 and 1, or its mean and deviation to 0 and 1."""

    def __init__(self, statistics: dict[str, Any], name: str) -> None:
        """`statistics` has PI05Processor's names, such as state_q01. `name` is state or actions."""
        for pair in ("q01", "q99"), ("mean", "std"):
            self.statistics = {f"{name}_{x}": statistics.get(f"{name}_{x}") for x in pair}
            if None not in self.statistics.values():
                break
        needs = f"{name}_q01 and {name}_q99, or {name}_mean and {name}_std"
        lists = all(
            isinstance(values, list) and all(isinstance(x, int | float) for x in values)
            for values in self.statistics.values()
        )
        require(lists, f"The model needs {needs}, as lists. Give a JSON file with --normalization.")
        first, second = (np.array(values, np.float64) for values in self.statistics.values())
        require(first.shape == second.shape, f"The statistics of the {name} differ in length.")
        ranged = pair == ("q01", "q99")
        self.centre = (first + second) / 2 if ranged else first
        self.radius = (second - first) / 2 if ranged else second
        sound = np.isfinite(self.centre + self.radius).all() and (self.radius >= 0).all()
        require(sound, f"The statistics of the {name} hold a NaN or a negative spread.")
        self.radius, self.size = np.maximum(self.radius, 1e-8), len(first)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.radius

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.radius + self.centre


class Processor:
    state_width = 0  # a shorter state is padded to this with zeros, after scaling

    def __init__(self, tokenizer: Any, statistics: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.state, self.actions = Scale(statistics, "state"), Scale(statistics, "actions")

    def prompts(self, texts: list[str], states: np.ndarray) -> list[str]:
        """pi0.5 has no input for the state: it reads it as numbers from -1 to 255."""
        padding = (0, 0), (0, max(self.state_width - self.state.size, 0))
        bins = np.digitize(np.pad(self.state.apply(states), padding), BIN_EDGES) - 1
        tasks = [text.strip().replace("_", " ").replace("\n", " ") for text in texts]
        return [
            f"Task: {task}, State: {' '.join(map(str, row))};\nAction: "
            for task, row in zip(tasks, bins, strict=True)
        ]

    def tokens(self, texts: list[str], states: np.ndarray) -> Tensor:
        """[N, PROMPT_TOKENS], filled up with -1. An instruction's special tokens stay text."""
        plain = {"add_special_tokens": False, "split_special_tokens": True}
        rows = self.tokenizer(self.prompts(texts, states), **plain)["input_ids"]
        tokens = np.full((len(rows), PROMPT_TOKENS), -1, np.int32)
        for row, ids, text in zip(tokens, rows, texts, strict=True):
            require(
                len(ids) < PROMPT_TOKENS,
                f"The instruction {text!r:.60} and the state take over {PROMPT_TOKENS} tokens.",
            )
            row[: len(ids) + 1] = [self.tokenizer.bos_token_id, *ids]
        return torch.from_numpy(tokens)


def pixel_values(images: Tensor, size: int) -> Tensor:
    """uint8 [B, height, width, 3] -> [B, 3, size, size] in [-1, 1], centred on black.

    This is lerobot's way, which trained the published weights. PI0ImageProcessor's differs.
    """
    pixels = images.permute(0, 3, 1, 2) / 255
    if pixels.shape[2:] != (size, size):
        height, width = (side * size // max(pixels.shape[2:]) for side in pixels.shape[2:])
        pixels = F.interpolate(pixels, (height, width), mode="bilinear")
        left, top = (size - width) // 2, (size - height) // 2
        pixels = F.pad(pixels, (left, size - width - left, top, size - height - top))
    return 2 * pixels - 1
