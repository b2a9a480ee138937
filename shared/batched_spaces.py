"""The spaces of one world of a batched simulator."""

from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import require
from shared.spaces import leaves, part_of


def as_gymnasium(space: Any, drop_batch_axis: bool) -> gym.Space:
    """The space of one world. mjlab has space classes of its own."""
    if isinstance(inner := getattr(space, "spaces", None), dict):
        return gym.spaces.Dict([(k, as_gymnasium(x, drop_batch_axis)) for k, x in inner.items()])
    if not isinstance(space, gym.Space):
        low, high = (np.broadcast_to(x, space.shape).astype("f4") for x in (space.low, space.high))
        space = gym.spaces.Box(low, high)
    if not drop_batch_axis:
        return space
    if isinstance(space, gym.spaces.Box):
        return gym.spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    require(
        isinstance(space, gym.spaces.MultiDiscrete),
        "Give it a single_action_space and a single_observation_space.",
    )
    return space[0]


def spaces_of(env: Any, obs: Any) -> tuple[gym.Space, gym.Space]:
    for owner in (env, getattr(env, "unwrapped", env)):
        if hasattr(owner, "single_action_space") and hasattr(owner, "single_observation_space"):
            spaces = owner.single_observation_space, owner.single_action_space
            return as_gymnasium(spaces[0], False), as_gymnasium(spaces[1], False)
    path, space = next(leaves(env.observation_space))
    batched = len(space.shape) == np.ndim(part_of(obs, path))
    return as_gymnasium(env.observation_space, batched), as_gymnasium(env.action_space, batched)
