"""What a control script steps: N environments, with actions mapped and episodes counted."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shared.errors import UserError, require, say, warn
from shared.simulators.spaces import ActionMap, Interface, as_dtype, library, on_device, where

EVAL_SEED_OFFSET = 2**32  # evaluation never starts from the states that training did
EVAL_TIME_LIMIT = 10_000  # for environments that have none: a greedy policy can loop for ever
TIMES = ("time/acting", "time/environments")


class Step(NamedTuple):
    """What a simulator's step gives: fresh arrays, with a row for each environment."""

    next_obs: Any  # where the action led; an array, or a dict of them by name
    reward: Any
    terminated: Any
    truncated: Any
    success: Any  # NaN where the environment reports none
    obs: Any  # what to act on now: the same, or the start of a new episode
    info: Any = None  # [N, K], for --info-keys, with NaN where one was absent
    valid: Any = None  # the rows that are real steps, where a reset takes up a filler step
    diverged: Any = None  # the rows that ended because their physics blew up


class Simulator:
    """N environments, each of which resets itself as its episode ends. See shared/simulators/."""

    num_envs: int
    route = ""  # for the start-up line
    device: Any = None  # of its tensors, or None if it works in NumPy
    critic_size = 0  # the last columns of its observations, which are the critic's group
    action_mask: Any = None  # the actions that are legal now, [N, A]

    def reset(self, seeds: list[int]) -> Any:
        raise NotImplementedError

    def step(self, actions: Any, paused: Any) -> Step:
        """Those that are `paused` stand still: their reward is 0, and they do not end."""
        raise NotImplementedError

    def drawn(self, obs: Any) -> Any:
        """With its images. Steps may give something cheaper instead, as most are never seen."""
        return obs

    def between_rollouts(self, progress: float | None) -> None:
        """Told the share of the training that is done, or None if it serves a score."""

    def snapshot(self) -> dict[str, Any]:
        """For a checkpoint. Without one, a resumed run starts its episodes afresh."""
        return {}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        return False

    def close(self) -> None:
        pass


def first_seeds(seed: int, steps: int, num_envs: int) -> list[int]:
    # Not seed + i: the runs with seeds 1 and 2 would share all their environments but one.
    return np.random.SeedSequence([seed, steps]).generate_state(num_envs).tolist()


def all_finite(values: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size  # quicker than .all()


def play_chunk(chunks: Any, step: Callable[[Any, Any], dict], nobody: Any) -> dict[str, Any]:
    """Call `step(actions, paused)` on [N, R, ...] actions in order, and add up what it gives."""
    total, executed = step(chunks[:, 0], nobody), [~nobody]
    for i in range(1, chunks.shape[1]):
        ended = total["terminated"] | total["truncated"]
        executed.append(~ended)
        if isinstance(ended, np.ndarray) and ended.all():  # asking a tensor would read its device
            continue
        latest = step(chunks[:, i], ended)
        total["next_obs"] = where(ended, total["next_obs"], latest["next_obs"])
        for name in latest.keys() - {"next_obs", "first"}:
            total[name] = total[name] + latest[name]
    return total | {"executed": library(nobody).stack(executed, axis=1)}


@dataclass(kw_only=True, eq=False)
class VectorEnv(AbstractContextManager):
    """`obs` is always what to act on next: by default, a float32 array of [N, obs_size].

    Its arrays are NumPy's or torch's, as the simulator's are. Tensors stay on their device, and
    the host reads them once a rollout, to count the episodes and to look for NaN.

    `critic_obs` is the `critic` group that goes with `obs`, and `next_critic_obs` the one that goes
    with the last step's `next_obs`. Without such a group, they are those observations themselves.
    """

    simulator: Simulator
    name: str
    seed: int
    obs_size: int
    action_map: ActionMap
    observation_space: Any = None  # of one environment; a remote client sends none
    action_space: Any = None
    interface: Interface = field(default_factory=Interface)
    order: Any = None  # of the simulator's columns in `obs`, for a policy that knows another
    can_reorder: bool = True  # not where a script reads the observation's parts itself
    info_keys: Sequence[str] = ()
    quiet_keys: Sequence[str] = ()  # those that need no warning while they are absent
    rollout_length: int = 1
    seed_limit: int = 2**31
    total_steps: int = 0  # of the training
    scoring: bool = False  # then only the first environment counts, should there be more
    make_single: Callable[[], Simulator] | None = None  # for `scoring_copy`

    def __post_init__(self) -> None:
        self.num_envs, self.device = self.simulator.num_envs, self.simulator.device
        self.action_size, self.discrete = self.action_map.size, self.action_map.discrete
        self.choices = self.action_map.choices
        self.mapping = self.action_map.to(self.device) if self.device else self.action_map
        self.nobody = on_device(np.zeros(self.num_envs, bool), self.device)
        self.privileged = self.simulator.critic_size
        self.critic_size, self.steps, self.diverged = self.privileged or self.obs_size, 0, 0
        self.held_out: VectorEnv | None = None
        self.finished: list[tuple[float, int, float]] = []  # return, length, success
        self.lost: list[int] = []  # in a score, those of `finished` that a client left unfinished
        self.last_returns: deque[float] = deque(maxlen=100)
        self.infos: list[np.ndarray] = []  # since they were last logged
        self.unread: list[Any] = []  # steps that are still on the device
        self.decisions = 0  # since it was read
        self.seconds, self.last_step_ended = dict.fromkeys(TIMES, 0.0), 0.0
        try:
            self.reset()
        except BaseException:
            self.close()
            raise

    @property
    def action_mask(self) -> Any:
        """[N, action_size], or None if every action is legal."""
        return self.simulator.action_mask

    def reset(self) -> None:
        self.unread, self.decisions = [], 0
        self.first, self.finite = ~self.nobody, ~self.nobody
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self.simulator.between_rollouts(self.progress)
        shown = self.simulator.reset([seed % self.seed_limit for seed in self.seeds()])
        declared = self.obs_size + self.privileged
        if not isinstance(shown, dict) and shown.shape[1] != declared:
            raise UserError(
                f"{self.name} gives {shown.shape[1]} observation values, but its "
                f"observation_space declares {declared}. Make the two agree."
            )
        self.obs, self.critic_obs = self.observed(shown)

    def seeds(self) -> list[int]:
        return first_seeds(self.seed + EVAL_SEED_OFFSET * self.scoring, self.steps, self.num_envs)

    @property
    def progress(self) -> float | None:
        return None if self.scoring else min(1.0, self.steps / max(1, self.total_steps))

    def restart(self) -> None:
        """Go back to the very first episodes."""
        self.steps, self.finished = 0, []
        self.reset()

    def scoring_copy(self) -> Any:
        """A separate single environment, to score on while these train. It closes with them."""
        if not self.make_single:
            raise UserError("Remote environments cannot be scored while training.")
        if not self.held_out:
            self.held_out = replace(self, simulator=self.make_single(), scoring=True)
        return self.held_out

    # ---- Stepping ----

    def step(self, actions: Any, paused: Any = None) -> dict[str, Any]:
        """Take one step in every environment not `paused`. Each entry returned is [N, ...].

        `next_obs` is where the action led, even if the environment has since been reset.
        `first` marks a step that began its episode. `info/<key>` is 0 where that key was absent.
        """
        paused = self.nobody if paused is None else on_device(paused, self.device)
        return self.decide(self.advance, actions, paused)

    def step_chunk(self, chunks: Any) -> dict[str, Any]:
        """Execute [N, R, A] actions in order, as one transition with the summed reward and info.

        An environment whose episode ends waits at the start of its next one for the others.
        `executed`, [N, R], marks the actions that were carried out.
        """
        return self.decide(play_chunk, chunks, self.advance, self.nobody)

    def decide(self, play: Callable[..., dict], actions: Any, *arguments: Any) -> dict[str, Any]:
        """Play and time a step or a chunk, with the actions as the simulator's kind of array."""
        actions = on_device(actions, self.device)  # may wait for the policy, so comes first
        start = time.perf_counter()
        if not (self.device or all_finite(actions)):
            raise UserError("The policy chose a NaN action. Try a lower --lr.")
        step = play(actions, *arguments)
        self.decisions += 1
        # Fillers leave a rollout with no set length, so any decision may be its last.
        is_last = self.decisions >= self.rollout_length
        if is_last or self.scoring or "valid" in step:
            self.read_device()
        if is_last and not self.scoring:
            self.simulator.between_rollouts(self.progress)
        self.seconds["time/acting"] += start - (self.last_step_ended or start)
        self.last_step_ended = time.perf_counter()
        self.seconds["time/environments"] += self.last_step_ended - start
        return step

    def advance(self, actions: Any, paused: Any) -> dict[str, Any]:
        outcome = self.simulator.step(self.mapping(actions), paused)
        reached = next_obs, self.next_critic_obs = self.observed(outcome.next_obs)
        step = {
            "next_obs": next_obs,
            "reward": self.checked("reward", outcome.reward),
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "first": self.first,
        }
        same = outcome.obs is outcome.next_obs
        self.obs, self.critic_obs = reached if same else self.observed(outcome.obs)
        moved, ended = ~paused, outcome.terminated | outcome.truncated
        if outcome.valid is not None:
            step["valid"] = moved = outcome.valid
        self.first = ended | (self.first & ~moved)

        diverged = self.nobody if outcome.diverged is None else outcome.diverged
        columns = [outcome.reward, moved, ended, outcome.success, diverged]
        if self.info_keys:
            step |= self.named(library(ended).nan_to_num(as_dtype(outcome.info, np.float32)))
            columns += list(outcome.info.T)
        if self.device:
            self.unread.append(library(ended).stack([x.float() for x in (self.finite, *columns)]))
        else:
            self.count(*columns)
        return step

    def observed(self, shown: Any) -> tuple[Any, Any]:
        """The policy's observation and the critic's."""
        obs = critic_obs = self.checked("observation", shown)
        if self.privileged:
            obs, critic_obs = obs[:, : self.obs_size], obs[:, self.obs_size :]
        obs = obs if self.order is None else obs[:, self.order]
        return obs, critic_obs if self.privileged else obs

    def checked(self, what: str, values: Any) -> Any:
        """As float32, but for images. A NaN stops the run, on a device once that is read."""
        if isinstance(values, dict):
            return {name: self.checked(what, part) for name, part in values.items()}
        if values.ndim > 2:  # an image, which is bytes
            return values
        values = as_dtype(values, np.float32)
        if self.device:
            self.finite = self.finite & values.isfinite().reshape(len(values), -1).all(1)
        elif not all_finite(values):
            raise self.not_finite(what, np.argwhere(~np.isfinite(values))[0, 0])
        return values

    def not_finite(self, what: str, copy: int) -> UserError:
        return UserError(
            f"{self.name} returned a NaN or infinite {what} (copy {copy}, after {self.steps} "
            "steps). Nothing was trained on it; fix the environment."
        )

    def named(self, info: Any) -> dict[str, Any]:
        return {f"info/{key}": info[:, k] for k, key in enumerate(self.info_keys)}

    # ---- Counting ----

    def read_device(self) -> None:
        """A rollout ends with this, so nothing is trained on a step that it refuses."""
        steps, self.unread, self.decisions = self.unread, [], 0
        if steps:
            for finite, reward, moved, *rest in library(steps[0]).stack(steps).cpu().numpy():
                if not finite.all():
                    raise self.not_finite("observation or reward", finite.argmin())
                self.count(reward, moved > 0, *rest)

    def count(
        self, reward: Any, steps: Any, ended: Any, success: Any, diverged: Any, *info: Any
    ) -> None:
        """Each is a NumPy array of [N]. `info` has one for each of --info-keys."""
        counted = slice(1 if self.scoring else None)
        self.steps += int(steps.sum())
        self.returns += reward
        self.lengths += steps
        for i in ended[counted].nonzero()[0]:
            if not math.isnan(self.returns[i]):  # as where a remote client joined in mid-episode
                self.finished.append((self.returns[i], self.lengths[i], success[i]))
                self.last_returns.append(float(self.returns[i]))
            self.returns[i] = self.lengths[i] = 0
            self.diverged += int(diverged[i])
        if info:
            self.infos.append(np.stack(info, axis=1)[counted])

    def episode_stats(self) -> dict[str, float]:
        """Since the last call: means over the episodes that finished, from raw rewards.

        In training, also the seconds spent inside the steps, between them, and since the last.
        """
        self.read_device()
        stats: dict[str, float] = {"charts/episodes": len(self.finished)}
        if self.finished:
            returns, lengths, success = np.array(self.finished).T
            if self.scoring:
                # Where steps cost something, an episode would otherwise gain by being cut short.
                worst = np.delete(returns, self.lost).min(initial=np.inf)
                returns[self.lost] = np.minimum(returns[self.lost], worst)
                is_cut = (lengths == EVAL_TIME_LIMIT) & (not self.interface.time_limit)
                stats |= {"lost_episodes": len(self.lost), "cut_episodes": int(is_cut.sum())}
                stats["episodic_return_std"] = float(returns.std())
            stats["charts/episodic_return"] = float(returns.mean())
            stats["charts/episodic_length"] = float(lengths.mean())
            if not np.isnan(success).all():  # some environments set the key only on success
                stats["charts/success_rate"] = float(np.nan_to_num(success).mean())
        if self.diverged:
            stats["charts/diverged_episodes"] = self.diverged
        if self.last_returns:
            stats["charts/return_last_100"] = float(np.mean(self.last_returns))
        if self.infos:
            for key, values in zip(self.info_keys, np.concatenate(self.infos).T, strict=True):
                if not np.isnan(values).all():
                    stats[f"info/{key}"] = float(np.nanmean(values))
                elif key not in self.quiet_keys:
                    warn(f"no step of {self.name} has had info/{key} so far.")
            self.quiet_keys = self.info_keys
        if not self.scoring and self.last_step_ended:
            stats |= self.seconds | {"time/update": time.perf_counter() - self.last_step_ended}
        self.finished, self.lost, self.infos, self.diverged = [], [], [], 0
        self.seconds, self.last_step_ended = dict.fromkeys(TIMES, 0.0), 0.0
        return stats

    # ---- Saving and closing ----

    def state_dict(self) -> dict[str, Any]:
        state = dict(vars(self.interface), steps=self.steps, last_returns=list(self.last_returns))
        if snapshot := self.simulator.snapshot():
            state |= {"simulator": snapshot, "episodes": [self.obs, self.returns, self.lengths]}
            state |= {"critic_obs": self.critic_obs} if self.privileged else {}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adopt(Interface.stored(state), "Resume it in the environment that it began in.")
        self.steps = state["steps"]
        self.last_returns = deque(state["last_returns"], maxlen=100)
        if "simulator" in state and self.simulator.restore(state["simulator"]):
            obs, self.returns[:], self.lengths[:] = state["episodes"]
            self.obs, self.critic_obs = (
                on_device(np.asarray(x, np.float32), self.device)
                for x in (obs, state.get("critic_obs", obs))
            )
            self.first = on_device(self.lengths == 0, self.device)
        else:
            say("The simulator's state is not restored: the episodes under way start afresh.")
            self.reset()

    def adopt(self, learned: Interface, remedy: str, same_task: bool = True) -> None:
        """Show observations in the order that a stored policy knows, or refuse that policy."""
        why = learned.difference(self.interface, same_task)
        require(not why, f"The policy does not fit {self.name}: {why}.\n{remedy}")
        if (order := self.interface.columns(learned)) is not None:
            known = ", ".join(learned.observation)
            require(self.can_reorder, f"The policy observes {known}, in that order.\n{remedy}")
            self.order, self.obs = order, self.obs[:, order]
            self.critic_obs = self.critic_obs if self.privileged else self.obs
            self.interface = replace(self.interface, observation=learned.observation)
        if learned.action_range:
            self.take_range(learned.action_range)

    def take_range(self, ends: list[list[float]]) -> None:
        """A clone that met no environment scales its actions by the range of its data."""
        space, (low, high) = self.action_map, np.array(ends)
        fits = not space.discrete and space.size == len(low)
        require(fits, f"The policy's actions are {len(low)} numbers, and {self.name}'s are not.")
        slack = 1e-3 * (high - low)
        require(
            (space.low <= low + slack).all() and (high - slack <= space.high).all(),
            f"The policy's demonstrations had actions past the bounds of {self.name}.\n"
            "If their units are the same, clone them again with its own name in --env.",
        )
        self.action_map = space.narrowed(low, high)
        self.mapping = self.action_map.to(self.device) if self.device else self.action_map
        self.interface = replace(self.interface, action_range=ends)

    def close(self) -> None:
        self.simulator.close()
        if self.held_out:
            self.held_out.close()

    def __exit__(self, *_: object) -> None:
        self.close()
