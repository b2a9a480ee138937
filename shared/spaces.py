"""Between Gymnasium's spaces and what a policy wants: flat observations, actions in [-1, 1]."""

import numpy as np
from gymnasium import Space, spaces

from shared.errors import UserError, require

FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def observation_size(space: Space) -> int:
    """Length of a flattened observation. Discrete parts become one-hot."""
    if isinstance(space, spaces.Dict):
        return sum(map(observation_size, space.values()))
    if isinstance(space, spaces.Tuple):
        return sum(map(observation_size, space))
    require(
        isinstance(space, FLAT_SPACES),
        f"Observation space {type(space).__name__} is not supported.\n"
        "Wrap the environment to give Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.",
    )
    return spaces.flatdim(space)


class ActionMap:
    """Turns a batch of the policy's actions into the environment's, leaving the input as it is.

    Where a Box has both bounds, [-1, 1] is stretched over them. Every action is then clipped.
    """

    def __init__(self, space: Space) -> None:
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.size, self.start = int(space.n), int(space.start)
        elif isinstance(space, spaces.Box):
            self.size, self.shape, self.dtype = space.low.size, space.shape, space.low.dtype
            self.low, self.high = space.low.ravel(), space.high.ravel()
            # Some environments write "no bound" as the largest float32.
            bounds = np.array([self.low, self.high], np.float64)
            low, high = np.where((np.abs(bounds) < 1e30).all(axis=0), bounds, [[-1.0], [1.0]])
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
        else:
            raise UserError(
                f"Action space {type(space).__name__} is not supported.\n"
                "Wrap the environment to take Box or Discrete actions."
            )

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            return actions + self.start
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        if self.dtype.kind != "f":
            scaled = scaled.round()
        return scaled.astype(self.dtype).reshape(len(actions), *self.shape)
