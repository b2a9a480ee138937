"""What a policy observes in Push-T, how it acts and what it is paid, for one world or a batch.

Points and vectors are complex numbers here, so that a rotation is a product.
"""

from typing import Any

import numpy as np

GOAL, GOAL_ANGLE = 256 + 256j, np.pi / 4
BAR, TIME_LIMIT, SUCCESS_REWARD = 0.95, 300, 30.0
FINE, CURVE = 15.0, 3.3  # an action a stands for FINE * sinh(CURVE * a) pixels
STATE_SIZE, OBS_SIZE = 5, 17


def points(xy: np.ndarray) -> np.ndarray:
    return xy[..., 0] + 1j * xy[..., 1]


def pairs(z: np.ndarray) -> np.ndarray:
    return np.stack([z.real, z.imag], axis=-1)


def features(state: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """From gym-pusht's states, [N, 5], and the pusher's velocities, [N, 2]."""
    pusher, block, angle = points(state[:, :2]), points(state[:, 2:4]), state[:, 4]
    to_block = np.exp(-1j * angle)  # turns a vector into the block's frame
    gap, turn = (GOAL - block) * to_block, np.exp(1j * GOAL_ANGLE) * to_block
    in_world = [pusher / 512, block / 512]  # the walls matter too
    in_block = [(pusher - block) * to_block / 100, points(velocity) * to_block / 100, gap / 100]
    # Success is a matter of a few pixels and degrees, which these magnify.
    close_up = [np.tanh(gap.real / 15), np.tanh(gap.imag / 15), np.tanh(np.angle(turn) / 0.2)]
    vectors = np.stack([*in_world, *in_block, turn, (GOAL - pusher) * to_block / 100], axis=1)
    return np.column_stack([pairs(vectors).reshape(len(state), -1), *close_up])


def targets(pusher: np.ndarray, actions: np.ndarray, angle: Any) -> np.ndarray:
    """gym-pusht's actions, [N, 2]. Ours are offsets from the pusher, in a frame at that angle."""
    offset = points(FINE * np.sinh(CURVE * actions.astype(np.float64))) * np.exp(1j * angle)
    return (pusher + pairs(offset)).clip(0, 512)


def offsets(pusher: np.ndarray, targets: np.ndarray, angle: Any) -> np.ndarray:
    """Our actions for gym-pusht's: the inverse of `targets`."""
    return np.arcsinh(pairs(points(targets - pusher) * np.exp(-1j * angle)) / FINE) / CURVE


def pusher_velocities(position: np.ndarray, velocity: np.ndarray, target: np.ndarray) -> list[Any]:
    """In each of a step's ten physics steps. The pusher is kinematic: the block cannot move it."""
    velocities = []
    for _ in range(10):
        velocity = velocity + (100 * (target - position) - 20 * velocity) * 0.01
        position = position + velocity * 0.01
        velocities.append(velocity)
    return velocities


def recorded_velocities(pusher: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The demonstrations hold none, but their actions imply them."""
    velocity, starts = np.zeros_like(targets), set(lengths.cumsum())
    for t in range(1, len(pusher)):
        if t not in starts:
            velocity[t] = pusher_velocities(pusher[t - 1], velocity[t - 1], targets[t - 1])[-1]
    return velocity


def reward_for(coverage: Any) -> Any:
    """From -1 with no overlap to 0 at the bar, so that it never pays to wait, and then a prize.

    Halving what is uncovered always earns the same, so the last pixels count as much as the first.
    """
    uncovered = np.maximum(1 - coverage, 1 - BAR)
    return np.where(coverage > BAR, SUCCESS_REWARD, np.log(uncovered) / np.log(1 - BAR) - 1)
