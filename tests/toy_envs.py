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
            self.action_space = spaces.MultiBinary(3)


class FarHopper(HopperEnv):
    """Starts where a good policy is after a few seconds."""

    def reset_model(self):
        self.init_qpos[0] = 10
        return super().reset_model()


for env in (Counter, Aim, Spaces, FarHopper):
    if f"{env.__name__}-v0" not in gym.registry:
        gym.register(f"{env.__name__}-v0", env)
