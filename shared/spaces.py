"""Between an environment's spaces and what a policy wants: flat observations, actions in [-1, 1].

Gymnasium is imported where it is used, since a trainer of remote environments may not have it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shared.errors import UserError, require

Path = tuple[str | int, ...]  # the keys that lead to a part of a nested observation


def leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The parts of a space that are no Dict or Tuple, in the order in which they are flattened."""
    inner = getattr(space, "spaces", None)
    if not isinstance(inner, dict | tuple):
        yield path, space
        return
    for key, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from leaves(part, (*path, key))


def part_of(obs: Any, path: Path) -> Any:
    return part_of(obs[path[0]], path[1:]) if path else obs


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "obs"


def is_image(space: Any) -> bool:
    return getattr(space, "dtype", None) == np.uint8 and len(space.shape) in (2, 3, 4)


class ObservationMap:
    """Makes an observation one float32 vector. Discrete parts become one-hot; text is left out."""

    def __init__(self, space: Any) -> None:
        from gymnasium import spaces

        numeric = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        self.parts = {path: x for path, x in leaves(space) if isinstance(x, numeric)}
        others = {path: type(x).__name__ for path, x in leaves(space) if path not in self.parts}
        require(
            self.parts,
            f"Observation space {', '.join(others.values())} is not supported.\n"
            "Wrap the environment to give Box, Discrete, MultiDiscrete or MultiBinary parts.",
        )
        self.left_out = [f"{name_of(path)} ({kind})" for path, kind in others.items()]
        self.size, self.flatten = sum(map(spaces.flatdim, self.parts.values())), spaces.flatten

    def __call__(self, obs: Any) -> np.ndarray:
        """A copy, since an environment may write its next observation into the same array."""
        parts: Any = [self.flatten(space, part_of(obs, path)) for path, space in self.parts.items()]
        return np.concatenate(parts, dtype=np.float32)


def observation_size(space: Any) -> int:
    return ObservationMap(space).size


def action_limits(space: Any) -> dict[str, Any]:
    """A Gymnasium action space as plain values, fit for ActionMap and for the wire."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return {"choices": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"choices": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"choices": np.full(space.shape, 2), "start": np.zeros(space.shape, space.dtype)}
    if isinstance(space, spaces.Box):
        return {"low": space.low, "high": space.high}
    raise UserError(
        f"Action space {type(space).__name__} is not supported.\n"
        "Wrap the environment to take Box, Discrete, MultiDiscrete or MultiBinary actions."
    )


class ActionMap:
    """Turns a batch of the policy's actions into the environment's, leaving the input as it is.

    Where a Box has both bounds, [-1, 1] is stretched over them. Every action is then clipped.
    `choices` has the options of each part of a MultiDiscrete or MultiBinary action, or is empty.
    """

    def __init__(self, low: Any = None, high: Any = None, choices: Any = 0, start: Any = 0) -> None:
        self.discrete, self.size, self.start = low is None, int(np.sum(choices)), start
        self.choices: list[int] = np.ravel(choices).tolist() if np.ndim(choices) else []
        self.shape, self.dtype = np.shape(start), np.asarray(start).dtype
        self.bounded = False
        if not self.discrete:
            self.size, self.shape, self.dtype = low.size, low.shape, low.dtype
            self.low, self.high = low.ravel(), high.ravel()
            # Some environments write "no bound" as the largest float32.
            bounds = np.array([self.low, self.high], np.float64)
            has_both = (np.abs(bounds) < 1e30).all(axis=0)
            self.bounded = bool(has_both.all())
            low, high = np.where(has_both, bounds, [[-1.0], [1.0]])
            self.centre, self.radius = (high + low) / 2, (high - low) / 2

    @classmethod
    def of(cls, space: Any) -> "ActionMap":
        return cls(**action_limits(space))

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            require(
                actions.ndim > 1 or not self.choices, "This script draws no MultiDiscrete actions."
            )
            return (actions.reshape(len(actions), *self.shape) + self.start).astype(self.dtype)
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        if self.dtype.kind != "f":
            scaled = scaled.round()
        return scaled.astype(self.dtype).reshape(len(actions), *self.shape)
