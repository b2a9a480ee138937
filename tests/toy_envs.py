"""Scripted Gymnasium environments whose right answers can be worked out by hand."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv


class Counter(gym.Env):
    """Shows -100 after a reset, then 1, 2, 3, all in one array. Every reward is 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, ending="terminated", fault=None, fault_at=0):
        self.ending, self.fault, self.fault_at = ending, fault, fault_at
        self.obs, self.lifetime = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs[0] = 0, -100
        return self.obs, {}

    def step(self, action):
        self.t += 1
        self.lifetime += 1
        self.obs[0], reward = self.t, 1.0
        if self.lifetime == self.fault_at:
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "raise":
                raise RuntimeError("the gearbox broke")
            if self.fault == "reward":
                reward = np.nan
            if self.fault == "observation":
                self.obs[0] = np.inf
        end = self.t == 3
        terminated, truncated = self.ending != "truncated", self.ending != "terminated"
        return self.obs, reward, end and terminated, end and truncated, {}


class Aim(gym.Env):
    """One step: name a point of [0, 512] that a nested observation gives away."""

    observation_space = spaces.Dict(
        side=spaces.Discrete(2), noise=spaces.Tuple([spaces.Box(0, 9, (2, 2)), spaces.Discrete(3)])
    )
    action_space = spaces.Box(0, 512, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        noise = self.np_random.uniform(0, 9, (2, 2)).astype(np.float32), 1
        self.obs = {"side": int(self.np_random.integers(2)), "noise": noise}
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs(action[0] - (100, 400)[self.obs["side"]])
        return self.obs, -miss, True, False, {"success": miss < 40}


class Spaces(Counter):
    def __init__(self, observation=None, action=None):
        super().__init__()
        if observation:
            self.observation_space = spaces.Dict(words=spaces.Text(5))
        if action:
            self.action_space = spaces.Text(3)


class Probe(gym.Env):
    """PlugRL's probe. Each copy made after `made` is cleared takes the next index."""

    made = []  # noqa: RUF012
    action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,), np.float64), a=action_space)

    def __init__(self):
        self.length = 3 + 2 * (len(self.made) % 3)
        self.made.append(self)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"t": np.zeros(1), "a": np.zeros(2)}, {}

    def step(self, action):
        self.t += 1
        return {"t": np.full(1, self.t), "a": action}, 1.0, self.t == self.length, False, {}


class Gallery(Counter):
    """Counter with a picture as bright as its count, and optionally words."""

    def __init__(self, words=False):
        super().__init__()
        parts = {"x": Counter.observation_space, "eye": spaces.Box(0, 255, (2, 4, 3), np.uint8)}
        self.observation_space = spaces.Dict(parts | ({"task": spaces.Text(9)} if words else {}))

    def show(self, obs, *rest):
        return {"x": obs, "eye": np.full((2, 4, 3), self.t, np.uint8), "task": "é" * self.t}, *rest

    def reset(self, **options):
        return self.show(*super().reset(**options))

    def step(self, action):
        return self.show(*super().step(action))


class FarHopper(HopperEnv):
    """Starts where a good policy is after a few seconds."""

    def reset_model(self):
        self.init_qpos[0] = 10
        return super().reset_model()


for env in (Counter, Aim, Spaces, Probe, Gallery, FarHopper):
    if f"{env.__name__}-v0" not in gym.registry:
        gym.register(f"{env.__name__}-v0", env)
