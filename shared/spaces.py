"""Between an environment's spaces and what a policy wants: flat observations, actions in [-1, 1].

Gymnasium is imported where it is used, since a trainer of remote environments may not have it.
"""

from typing import Any

import numpy as np

from shared.errors import UserError, require


def observation_size(space: Any) -> int:
    """Length of a flattened observation. Discrete parts become one-hot."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return sum(map(observation_size, space.values()))
    if isinstance(space, spaces.Tuple):
        return sum(map(observation_size, space))
    require(
        isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary),
        f"Observation space {type(space).__name__} is not supported.\n"
        "Wrap the environment to give Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.",
    )
    return spaces.flatdim(space)


def action_limits(space: Any) -> dict[str, Any]:
    """A Gymnasium action space as plain values, fit for ActionMap and for the wire."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return {"choices": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Box):
        return {"low": space.low, "high": space.high}
    raise UserError(
        f"Action space {type(space).__name__} is not supported.\n"
        "Wrap the environment to take Box or Discrete actions."
    )


class ActionMap:
    """Turns a batch of the policy's actions into the environment's, leaving the input as it is.

    Where a Box has both bounds, [-1, 1] is stretched over them. Every action is then clipped.
    """

    def __init__(self, low: Any = None, high: Any = None, choices: int = 0, start: int = 0) -> None:
        self.discrete, self.size, self.start = choices > 0, choices, start
        if not self.discrete:
            self.size, self.shape, self.dtype = low.size, low.shape, low.dtype
            self.low, self.high = low.ravel(), high.ravel()
            # Some environments write "no bound" as the largest float32.
            bounds = np.array([self.low, self.high], np.float64)
            low, high = np.where((np.abs(bounds) < 1e30).all(axis=0), bounds, [[-1.0], [1.0]])
            self.centre, self.radius = (high + low) / 2, (high - low) / 2

    @classmethod
    def of(cls, space: Any) -> "ActionMap":
        return cls(**action_limits(space))

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            return actions + self.start
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        if self.dtype.kind != "f":
            scaled = scaled.round()
        return scaled.astype(self.dtype).reshape(len(actions), *self.shape)
