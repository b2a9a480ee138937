"""What a control script steps: N environments, with actions mapped and episodes counted."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from shared.errors import UserError, require
from shared.spaces import ActionMap


class Step(NamedTuple):
    """What a simulator's step gives: fresh arrays, with a row for each environment."""

    next_obs: Any  # where the action led
    reward: Any
    terminated: Any
    truncated: Any
    success: Any  # NaN where the environment reports none
    obs: Any  # what to act on now: the same, or the start of a new episode


class Simulator(Protocol):
    """N environments, each of which resets itself as its episode ends. It may also have:

    info                the last step's --info-keys, [N, K], with NaN where one was absent
    action_mask         the actions that are legal now, [N, A]
    snapshot, restore   to be saved in checkpoints
    """

    def reset(self, seeds: list[int]) -> Any: ...

    def step(self, actions: Any, paused: Any) -> Step:
        """Those that are `paused` stand still: their reward is 0, and they do not end."""

    def close(self) -> None: ...


def first_seeds(seed: int, steps: int, num_envs: int) -> list[int]:
    # Not seed + i: the runs with seeds 1 and 2 would share all their environments but one.
    return np.random.SeedSequence([seed, steps]).generate_state(num_envs).tolist()


class VectorEnv:
    """`obs` is always what to act on next: by default, a float32 array of [N, obs_size]."""

    observation_space: Any = None  # of one environment; a remote client sends none
    action_space: Any = None
    info_keys: Sequence[str] = ()
    version = ""  # of the simulator, where that changes what an observation means
    scoring, rollout_length = False, 1  # TensorEnv needs to know
    held_out: "VectorEnv | None" = None  # a separate copy, once --eval-every has asked for one

    def __init__(
        self,
        simulator: Any,
        name: str,
        obs_size: int,
        action_map: ActionMap,
        num_envs: int,
        seed: int,
    ) -> None:
        self.simulator, self.name, self.num_envs, self.seed = simulator, name, num_envs, seed
        self.obs_size, self.action_map, self.choices = obs_size, action_map, action_map.choices
        self.action_size, self.discrete = action_map.size, action_map.discrete
        self.steps, self.nobody = 0, np.zeros(num_envs, bool)
        self.finished: list[tuple[float, int, float]] = []  # return, length, success
        self.last_returns: deque[float] = deque(maxlen=100)
        self.infos: list[np.ndarray] = []  # since they were last logged
        self.seen_keys: set[str] = set()
        with ExitStack() as unless_started:
            unless_started.callback(self.close)
            self.reset()
            unless_started.pop_all()

    @property
    def action_mask(self) -> Any:
        """[N, action_size], or None if every action is legal."""
        return getattr(self.simulator, "action_mask", None)

    def reset(self) -> None:
        seeds = first_seeds(self.seed, self.steps, self.num_envs)
        self.obs = self.checked("observation", self.simulator.reset(seeds))
        self.returns = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, np.int64)
        if self.obs.ndim == 2 and self.obs.shape[1] != self.obs_size:
            raise UserError(
                f"{self.name} gives {self.obs.shape[1]} observation values, but its "
                f"observation_space declares {self.obs_size}. Make the two agree."
            )

    def restart(self) -> None:
        """Go back to the very first episodes."""
        self.steps, self.finished = 0, []
        self.reset()

    def checked(self, what: str, values: Any) -> Any:
        if values.dtype.names:  # an observation in parts
            for name in values.dtype.names:
                self.checked(what, values[name])
        elif values.dtype != np.uint8:
            values = values.astype(np.float32, copy=False)
            if not np.isfinite(values).all():
                raise UserError(
                    f"{self.name} returned a NaN or infinite {what} (copy "
                    f"{np.argwhere(~np.isfinite(values))[0, 0]}, after {self.steps} steps). "
                    "Nothing was trained on it; fix the environment."
                )
        return values

    def step(self, actions: Any, paused: Any = None) -> dict[str, Any]:
        """Take one step in every environment not `paused`. Each entry returned is [N, ...].

        `next_obs` is where the action led, even if the environment has since been reset.
        `first` marks a step that began its episode. `info/<key>` is 0 where that key was absent.
        """
        actions = actions if isinstance(actions, np.ndarray) else actions.cpu().numpy()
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
        if self.info_keys:
            self.infos.append(self.simulator.info)
            step |= self.named(np.nan_to_num(self.simulator.info.astype(np.float32)))
        return step

    def named(self, info: Any) -> dict[str, Any]:
        return {f"info/{key}": info[:, k] for k, key in enumerate(self.info_keys)}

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

    def step_chunk(self, chunks: Any) -> dict[str, Any]:
        """Execute [N, R, A] actions in order, as one transition with the summed reward and info.

        An environment whose episode ends waits at the start of its next one for the others.
        `executed`, [N, R], marks the actions that were carried out.
        """
        chunks = chunks if isinstance(chunks, np.ndarray) else chunks.cpu().numpy()
        executed = np.zeros(chunks.shape[:2], bool)
        executed[:, 0] = True
        total = self.step(chunks[:, 0])
        for i in range(1, chunks.shape[1]):
            ended = total["terminated"] | total["truncated"]
            if ended.all():
                break
            step, executed[:, i] = self.step(chunks[:, i], ended), ~ended
            total["next_obs"] = np.where(ended[:, None], total["next_obs"], step["next_obs"])
            for name in step.keys() - {"next_obs", "first"}:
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
        for name, values in self.named(np.concatenate(self.infos)).items() if self.infos else ():
            if not np.isnan(values).all():
                stats[name] = float(np.nanmean(values))
            elif name not in self.seen_keys:
                print(f"warning: no step of {self.name} has had {name} so far.", flush=True)
            self.seen_keys.add(name)
        self.finished, self.infos = [], []
        return stats

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"name": self.name, "steps": self.steps}
        state |= {"last_returns": list(self.last_returns), "version": self.version}
        if hasattr(self.simulator, "snapshot") and isinstance(self.obs, np.ndarray):
            state["simulator"] = self.simulator.snapshot()
            state["episodes"] = [x.tolist() for x in (self.obs, self.returns, self.lengths)]
        return state

    def check_name(self, trained_on: str) -> None:
        require(
            trained_on == self.name or "remote" in (trained_on, self.name),  # a client gave no name
            f"The run trained on {trained_on}, not {self.name}. Pass --env {trained_on}.",
        )

    def check_version(self, parts: dict[str, Any]) -> None:
        """Against that of a checkpoint's environments or demonstrations."""
        theirs = parts.get("envs", parts.get("demos", {})).get("version")
        require(
            theirs == self.version or not (theirs and self.version),
            f"The policy learned from {theirs}, and {self.name} runs on {self.version}, whose "
            f"observations mean something else. Run the environment on {theirs}.",
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_name(state["name"])
        self.check_version({"envs": state})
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
        if self.held_out:
            self.held_out.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
