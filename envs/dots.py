"""`Dots`: move a hand to the coloured dot that the instruction names. A fast task for pi0.5.

Only the picture shows where the dots are, and only the instruction which one is meant.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

COLOURS = ("red", "green", "blue")
SIZE, SPEED, REACH = 32, 0.12, 0.2  # pixels a side; distances in a field from -1 to 1
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2), axis=-1)


def draw(dots: np.ndarray) -> np.ndarray:
    """Dot i lights channel i."""
    distance = np.linalg.norm(GRID[:, :, None] - dots, axis=-1)
    return (255 * np.clip(1.5 - distance / REACH, 0, 1)).astype(np.uint8)


class Dots(gym.Env):
    """Touching any dot ends the episode, and the right one pays 1."""

    action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8),
        state=spaces.Box(-1.0, 1.0, (2,), np.float32),
        task=spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz "),
    )

    def __init__(self, time_limit: int = 9, shuffle: str | None = None) -> None:
        """`shuffle` is "image" or "instruction": show that of another, random episode instead."""
        if shuffle not in (None, "image", "instruction"):
            raise ValueError(f"shuffle must be image or instruction, not {shuffle!r}")
        self.time_limit, self.shuffle = time_limit, shuffle

    def layout(self) -> tuple[np.ndarray, int]:
        rng = self.np_random
        angles = 2 * np.pi * (rng.random() + (rng.permutation(3) + rng.uniform(0, 0.3, 3)) / 3)
        dots = rng.uniform(0.55, 0.85, (3, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return dots, int(rng.integers(3))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        (self.dots, self.goal), (other_dots, other_goal) = self.layout(), self.layout()
        self.image = draw(other_dots if self.shuffle == "image" else self.dots)
        named = other_goal if self.shuffle == "instruction" else self.goal
        self.task = f"touch the {COLOURS[named]} dot"
        self.hand, self.steps = self.np_random.uniform(-0.1, 0.1, 2), 0
        return self.observe(), {}

    def observe(self) -> dict[str, Any]:
        return {"image": self.image, "state": self.hand.astype(np.float32), "task": self.task}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.hand = np.clip(self.hand + SPEED * np.clip(action, -1, 1), -1, 1)
        self.steps += 1
        touched = np.linalg.norm(self.dots - self.hand, axis=1) < REACH
        won, late = bool(touched[self.goal]), self.steps >= self.time_limit
        return self.observe(), float(won), bool(touched.any()), late, {"success": won}

    def scripted_action(self, rng: np.random.Generator, pace: float) -> np.ndarray:
        """Towards the goal at `pace` times the top speed, with an unsteady hand."""
        way = self.dots[self.goal] - self.hand
        return np.clip(pace * way / np.linalg.norm(way) + rng.normal(0, 0.15, 2), -1, 1)
