"""Environments of the kinds that users bring: wrapped, masked, half ported, slow, batched."""

import os
import random
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from toy_envs import Counter


def punished_hopper():
    return gym.wrappers.TransformReward(gym.make("Hopper-v5"), lambda _: -1.0)


class Punish(gym.RewardWrapper):
    def reward(self, reward):
        return -1.0


def rescaled():
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward / 10)
    return gym.wrappers.RescaleAction(env, np.zeros(1, np.float32), np.ones(1, np.float32))


class Switches(gym.Env):
    """Copy what is shown. Each part that is right pays 1."""

    def __init__(self, binary=False):
        many = spaces.MultiDiscrete([4, 2, 3], start=[-1, 0, 5])
        self.observation_space = self.action_space = spaces.MultiBinary(3) if binary else many

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed) if seed is not None else None
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.shown, float((action == self.shown).sum()), True, False, {}


class Cards(gym.Env):
    """Draw each of five cards once. The observation does not say which are left."""

    action_space = spaces.Discrete(5)

    def __init__(self, by="info"):
        self.by, parts = by, {"x": spaces.Discrete(2), "action_mask": spaces.MultiBinary(5)}
        self.observation_space = spaces.Dict(parts) if by == "obs" else parts["x"]
        if by == "method":
            self.action_masks = lambda: self.left > 0

    def show(self):
        mask = {"action_mask": self.left.copy()}
        return {"x": 0, **mask} if self.by == "obs" else 0, mask if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.left = np.ones(5, np.int8)
        return self.show()

    def step(self, action):
        assert self.left[action], "an illegal action"
        self.left[action] = 0
        obs, info = self.show()
        return obs, 1.0, not self.left.any(), False, info


class Costly(Counter):
    """Its info holds a cost at every step, a bonus at the last, and things that are no numbers."""

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"cost": np.float32(self.t), "success": "maybe", "lock": lambda: 0, "v": np.ones(3)}
        return *outcome, info | ({"bonus": 7} if self.t == 3 else {})


class Throttle(Counter):
    """Pays its first action, which costs its square."""

    def step(self, action):
        return self.obs, float(action[0]), True, False, {"cost": action[0] ** 2}


class Exclusive(Counter):
    opened_in = None

    def __init__(self):
        super().__init__()
        assert Exclusive.opened_in != os.getpid(), "the device is taken"
        Exclusive.opened_in = os.getpid()


class Unseeded(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.rand() + random.random(), *rest


class Stuck(Counter):
    def step(self, action):
        if self.lifetime == 20:
            child = subprocess.Popen(["sleep", "600"])
            with Path("pids").open("a") as file:
                print(os.getpid(), child.pid, file=file)
            time.sleep(600)
        return super().step(action)


class OldReset(Counter):
    def reset(self):
        return self.obs


class BareReset(Counter):
    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32)


class Spot(gym.Env):
    """A spot shows on one side, then the picture goes dark. Name the side a step later."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(40, 40, 3), with_state=False, steps=2):
        self.shape, self.with_state, self.steps = tuple(shape), with_state, steps
        image = spaces.Box(0, 255, self.shape, np.uint8)
        parts = {"eye": image, "t": spaces.Discrete(9), "words": spaces.Text(3)}
        self.observation_space = spaces.Dict(parts) if with_state else image

    def show(self):
        image = np.full(self.shape, self.t, np.uint8)
        if self.t == 0:
            image.reshape(2, -1)[self.side] = 255
        return {"eye": image, "t": self.t, "words": "go"} if self.with_state else image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, int(self.np_random.integers(2))
        return self.show(), {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 2 and action == self.side)
        return self.show(), reward, self.t == self.steps == 2, self.t == self.steps, {}


def vector(num_envs, mode="NextStep", hidden=False, ending="truncated"):
    # Gymnasium keeps a final observation without copying it, so each needs an array of its own.
    envs = [lambda: gym.wrappers.TransformObservation(Costly(ending), np.copy, None)] * num_envs
    env = gym.vector.SyncVectorEnv(envs, autoreset_mode=AutoresetMode(mode), copy=False)
    return gym.vector.VectorWrapper(env) if hidden else env  # which may have no partial reset


class Worlds(gym.Env):
    """Counter for N worlds in tensors that it reuses. World i's episodes last 3 + i % 2 steps.

    It resets within the step, as Isaac Lab does, or waits to be reset if `like` is "disabled".
    """

    def __init__(self, num_envs=2, like="isaac", final=True, device="cpu"):
        self.num_envs, self.like, self.final = num_envs, like, final
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.single_observation_space = state = spaces.Box(-np.inf, np.inf, (1,))
        if like == "isaac":
            self.single_observation_space = spaces.Dict(policy=state, critic=state)
        batch_space = gym.vector.utils.batch_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.t, self.obs = torch.zeros(2, num_envs, 1, device=device)
        self.limit, self.extras = 3 + torch.arange(num_envs, device=device) % 2, {}
        if like == "disabled":
            self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    def show(self):
        self.obs.copy_(torch.where(self.t > 0, self.t, -100))
        return {"policy": self.obs, "critic": -self.obs} if self.like == "isaac" else self.obs

    def reset(self, *, seed=None, options=None):
        self.t[(options or {}).get("reset_mask", slice(None))] = 0
        return self.show(), {}

    def step(self, action):
        assert action.shape == (self.num_envs, 2) and action.device == self.t.device
        self.t += 1
        ended = self.t[:, 0] == self.limit
        self.extras["cost"] = self.t[:, 0].clone()
        if self.like != "disabled":
            if self.final:
                self.extras["final_obs"] = {"policy": self.t.clone()} | (
                    {"critic": -self.t} if self.final == "both" else {}
                )
            self.t *= ~ended[:, None]
        return self.show(), torch.ones_like(self.t[:, 0]), ended & False, ended, self.extras


class IsaacLab(Worlds):
    """A stand-in. It gives final observations only if its `cfg` says so at that step."""

    __module__ = "isaaclab.envs"

    def __init__(self, num_envs=2):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(compute_final_obs=False)

    def step(self, action):
        self.final = self.cfg.compute_final_obs
        return super().step(action)


class Legged:
    """A stand-in with the interface of rsl_rl 2: no spaces, no reset, and one flag for the ends."""

    num_actions = 2

    def __init__(self, num_envs):
        self.num_envs, self.worlds = num_envs, Worlds(num_envs)

    def get_observations(self):
        obs = self.worlds.show()
        return obs["policy"], {"observations": {"critic": obs["critic"]}}

    def step(self, action):
        _, reward, _, ended, _ = self.worlds.step(action)
        obs, extras = self.get_observations()
        late = ended & (self.worlds.limit == 3)  # the others fall
        return obs, reward, ended.long(), extras | {"time_outs": late}


def legged(num_envs):
    return Legged(num_envs)


def sb3(num_envs, ending="truncated", normalized=False):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    envs = DummyVecEnv(
        [lambda: gym.wrappers.TransformObservation(Costly(ending), np.copy, None)] * num_envs
    )
    return VecMonitor(VecNormalize(envs)) if normalized else envs


def normalizing(num_envs, mode):
    return gym.make_vec("CartPole-v1", num_envs, mode, wrappers=[gym.wrappers.NormalizeObservation])


class Doors(gym.Env):
    """Two of four doors are locked, and it says which `by` one of the three ways."""

    action_space = spaces.Discrete(4)

    def __init__(self, by):
        self.by, self.observation_space = by, spaces.Box(0, 1, (1,))
        if by == "observation":
            parts = {"x": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if by == "method":
            self.action_masks = lambda: self.open

    def show(self):
        self.open = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        obs, mask = np.zeros(1, "f4"), {"action_mask": self.open}
        return {
            "x": obs
        } | mask if self.by == "observation" else obs, mask if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 5)
        return self.show()

    def step(self, action):
        reward, self.left = float(self.open[action]), self.left - 1
        obs, info = self.show()
        return obs, reward, self.left == 0, False, info


def doors(num_envs, by, mode):
    makers = [lambda: Doors(by)] * num_envs
    if mode == "sb3":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv(makers)
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode(mode))


class Shown(gym.Env):
    """It always shows `value`, in a space of the given type."""

    action_space = spaces.Discrete(2)

    def __init__(self, value, dtype):
        self.value, self.observation_space = [value], spaces.Box(0, 9, (1,), np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        assert seed is None or seed < 2**31, "a C int"
        return np.array(self.value), {}

    def step(self, action):
        return np.array(self.value), 0.0, True, False, {}


class Groups(gym.Env):
    """The policy may see t, and the critic -t and 7."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(policy=spaces.Box(-9, 9, (1,)), critic=spaces.Box(-9, 9, (2,)))

    def show(self):
        return {"policy": np.float32([self.t]), "critic": np.float32([-self.t, 7])}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t += 1
        return self.show(), float(action[0]), False, self.t == 3, {}


class Cue(gym.Env):
    """It shows a sign, then nothing for three steps. Name the sign at the end."""

    action_space, observation_space = spaces.Discrete(2), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.sign = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), float(self.t == 4 and action == self.sign), self.t == 4, False, {}


class Board(gym.Env):
    """One-hot planes of a 12 x 12 board, with `top` for a piece. Name the half that holds it."""

    action_space = spaces.Discrete(2)

    def __init__(self, top=1):
        self.top, self.observation_space = top, spaces.Box(0, top, (12, 12, 8), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.obs = self.np_random.integers(12), np.zeros((12, 12, 8), np.uint8)
        self.obs[self.row, 0, 0] = self.top
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.row // 6), True, False, {}


if "OnlyVector-v0" not in gym.registry:
    gym.register("OnlyVector-v0", vector_entry_point=lambda num_envs, **_: vector(num_envs))
    gym.register("WrappedHopper-v0", punished_hopper)
    hopper = gym.spec("Hopper-v5").entry_point
    wrappers = (gym.envs.registration.WrapperSpec("Punish", "user_envs:Punish", {}),)
    gym.register("SpecHopper-v0", hopper, max_episode_steps=50, additional_wrappers=wrappers)
