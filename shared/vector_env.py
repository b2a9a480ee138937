"""What a control script steps: N environments, with actions mapped and episodes counted."""

from collections import deque
from typing import Any, Self

import numpy as np

from shared.errors import UserError, require
from shared.spaces import ActionMap


def first_seeds(seed: int, steps: int, num_envs: int) -> list[int]:
    # Not seed + i: the runs with seeds 1 and 2 would share all their environments but one.
    return np.random.SeedSequence([seed, steps]).generate_state(num_envs).tolist()


class VectorEnv:
    """`obs` is always the [N, obs_size] float32 array to act on next."""

    def __init__(
        self,
        simulator: Any,
        name: str,
        obs_size: int,
        action_map: ActionMap,
        num_envs: int,
        seed: int,
    ) -> None:
        """`simulator` is a shared.simulators.Simulator."""
        self.simulator, self.name, self.num_envs, self.seed = simulator, name, num_envs, seed
        self.obs_size, self.action_map = obs_size, action_map
        self.action_size, self.discrete = self.action_map.size, self.action_map.discrete
        self.steps = 0
        self.nobody = np.zeros(num_envs, bool)
        self.finished: list[tuple[float, int, float]] = []  # return, length, success
        self.last_returns: deque[float] = deque(maxlen=100)
        self.reset()

    def reset(self) -> None:
        seeds = first_seeds(self.seed, self.steps, self.num_envs)
        self.obs = self.checked("observation", self.simulator.reset(seeds))
        self.returns = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, np.int64)
        require(
            self.obs.shape[1] == self.obs_size,
            f"{self.name} gives {self.obs.shape[1]} observation values, but its observation_space "
            f"declares {self.obs_size}. Make the two agree.",
        )

    def checked(self, what: str, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            culprit = np.argwhere(~np.isfinite(values))[0, 0]
            raise UserError(
                f"{self.name} returned a NaN or infinite {what} (copy {culprit}, after "
                f"{self.steps} steps). Nothing was trained on it; fix the environment."
            )
        return values

    def step(self, actions: np.ndarray, paused: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Take one step in every environment not `paused`. Each entry returned is [N, ...].

        `next_obs` is where the action led, even if the environment has since been reset.
        `first` marks a step that began its episode.
        """
        require(np.isfinite(actions).all(), "The policy chose a NaN action. Try a lower --lr.")
        paused = self.nobody if paused is None else paused
        outcome = self.simulator.step(self.action_map(actions), paused)
        next_obs, reward, terminated, truncated, success, obs = outcome
        step = {
            "next_obs": self.checked("observation", next_obs),
            "reward": self.checked("reward", reward),
            "terminated": terminated,
            "truncated": truncated,
            "first": self.lengths == 0,
        }
        self.obs = step["next_obs"] if obs is next_obs else self.checked("observation", obs)
        self.count(reward, ~paused, terminated | truncated, success)
        return step

    def count(
        self, reward: np.ndarray, steps: np.ndarray, ended: np.ndarray, success: np.ndarray
    ) -> None:
        self.steps += int(steps.sum())
        self.returns += reward
        self.lengths += steps
        for i in ended.nonzero()[0]:
            self.finished.append((self.returns[i], self.lengths[i], success[i]))
            self.last_returns.append(float(self.returns[i]))
            self.returns[i] = self.lengths[i] = 0

    def step_chunk(self, chunks: np.ndarray) -> dict[str, np.ndarray]:
        """Execute [N, R, A] actions in order, as one transition with the summed reward.

        An environment whose episode ends waits at the start of its next one for the others.
        `executed`, [N, R], marks the actions that were carried out.
        """
        executed = np.zeros(chunks.shape[:2], bool)
        executed[:, 0] = True
        total = self.step(chunks[:, 0])
        for i in range(1, chunks.shape[1]):
            ended = total["terminated"] | total["truncated"]
            if ended.all():
                break
            step, executed[:, i] = self.step(chunks[:, i], ended), ~ended
            total["next_obs"] = np.where(ended[:, None], total["next_obs"], step["next_obs"])
            for name in ("reward", "terminated", "truncated"):
                total[name] = total[name] + step[name]
        return total | {"executed": executed}

    def episode_stats(self) -> dict[str, float]:
        """Means over the episodes that finished since the last call, from raw rewards."""
        stats: dict[str, float] = {"charts/episodes": len(self.finished)}
        if self.finished:
            returns, lengths, success = np.array(self.finished).T
            stats["charts/episodic_return"] = float(returns.mean())
            stats["charts/episodic_length"] = float(lengths.mean())
            if not np.isnan(success).all():  # some environments set the key only on success
                stats["charts/success_rate"] = float(np.nan_to_num(success).mean())
        if self.last_returns:
            stats["charts/return_last_100"] = float(np.mean(self.last_returns))
        self.finished.clear()
        return stats

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"name": self.name, "steps": self.steps}
        state["last_returns"] = list(self.last_returns)
        if hasattr(self.simulator, "snapshot"):
            state["simulator"] = self.simulator.snapshot()
            state["episodes"] = [x.tolist() for x in (self.obs, self.returns, self.lengths)]
        return state

    def check_name(self, trained_on: str) -> None:
        require(
            trained_on == self.name or "remote" in (trained_on, self.name),  # a client gave no name
            f"The run trained on {trained_on}, not {self.name}. Pass --env {trained_on}.",
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_name(state["name"])
        self.steps = state["steps"]
        self.last_returns = deque(state["last_returns"], maxlen=100)
        restore = getattr(self.simulator, "restore", None)
        if restore and "simulator" in state and restore(state["simulator"]):
            self.obs[:], self.returns[:], self.lengths[:] = state["episodes"]
        else:
            print("The simulator's state is not restored: the episodes under way start afresh.")
            self.reset()

    def close(self) -> None:
        self.simulator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
