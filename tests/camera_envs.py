"""A task that only its cameras can solve, and scripted demonstrations of it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces


class Beacon(gym.Env):
    """Point at a light that moves at every step. `front` shows its x, and `side` its y.

    The state is the number of steps taken and of those left. `secret` gives the light away.
    """

    action_space = spaces.Box(-4.0, 4.0, (2,))

    def __init__(self, keys="front,side,taken,left", side=16, steps=5):
        self.side, self.steps = side, steps
        parts = {name: spaces.Box(0, 255, (side, side, 3), np.uint8) for name in ("front", "side")}
        parts |= {name: spaces.Box(0, 99, (1,)) for name in ("taken", "left")}
        parts["secret"] = spaces.Box(-4, 4, (2,))
        self.observation_space = spaces.Dict([(key, parts[key]) for key in keys.split(",")])

    def show(self):
        halves = self.np_random.integers(2, size=2)
        self.light, images = (
            np.float32(4 * halves - 2),
            np.zeros((2, 2, self.side**2 // 2, 3), "u1"),
        )
        images[[0, 1], halves] = 255
        front, side = images.reshape(2, self.side, self.side, 3)
        obs = {"front": front, "side": side, "secret": self.light}
        obs |= {"taken": np.float32([self.t]), "left": np.float32([self.steps - self.t])}
        return {key: obs[key] for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t, reward = self.t + 1, -float(np.abs(action - self.light).mean())
        return self.show(), reward, False, self.t == self.steps, {}


def nested(**options):
    """With its cameras in a group, as in gym-aloha."""

    def grouped(obs):
        return {"pixels": {"front": obs["front"], "side": obs["side"]}, "taken": obs["taken"]}

    env = Beacon(**options)
    parts = grouped(env.observation_space)
    space = spaces.Dict(parts | {"pixels": spaces.Dict(parts["pixels"])})
    return gym.wrappers.TransformObservation(env, grouped, space)


def bare():
    """Its whole observation is one image."""
    env = Beacon()
    space = env.observation_space["front"]
    return gym.wrappers.TransformObservation(env, lambda obs: obs["front"], space)


def episodes(count=8, gain=1.0, **options):
    """Each is a dict of arrays. The actions are the light's place, times `gain`."""
    env = Beacon("front,side,taken,left,secret", **options)
    for seed in range(count):
        steps = [env.reset(seed=seed)[0]]
        steps += [env.step(0)[0] for _ in range(env.steps - 1)]
        columns = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
        yield columns | {"action": gain * columns["secret"]}


def write_hdf5(path, storage=None, **options):
    with pytest.importorskip("h5py", reason="needs the hdf5 extra").File(path, "w") as file:
        for number, columns in enumerate(episodes(**options)):
            file[f"data/demo_{number}/actions"] = columns.pop("action")
            for key, values in columns.items():
                file.create_dataset(f"data/demo_{number}/obs/{key}", data=values, **storage or {})
