"""`--env remote`: a VectorEnv whose environments live in clients that come and go."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from shared.errors import EnvironmentsGone, UserError, say, warn
from shared.remote import plugrl
from shared.remote.lobby import FAULTS, Client, Lobby, verdict
from shared.remote.plugrl import Observation
from shared.remote.wire import field
from shared.run import Run, RunPart
from shared.simulators.spaces import ActionMap
from shared.vector_env import VectorEnv

COUNTS = ("disconnects", "timeouts", "bad_messages", "lost_decisions")
COLUMNS = {"reward": "f4", "terminated": "?", "truncated": "?", "valid": "?"}
COLUMNS |= {"steps": "i8", "success": "f8"}


class RemoteEnv(VectorEnv, RunPart):
    """Each step is one round trip to all clients, whatever the length of the chunk.

    If a client is lost, its rows of that step are not `valid`. Its replacement makes the step up
    in the next call, while the others stand still and their rows are not valid.
    Nor are those of a ragged client's environments that are in mid-chunk.
    `seen` holds the images and text that go with `obs`, and `reached` those of `next_obs`.
    """

    def __init__(self, lobby: Lobby, client_wait: float, scoring: bool) -> None:
        self.lobby, self.client_wait, self.replan = lobby, client_wait, lobby.replan
        self.asked_to_stop: Callable[[], int] = lambda: 0  # until a Run takes the signals over
        self.clients, self.layout = lobby.admit_first()
        super().__init__(
            simulator=lobby,
            name=self.layout.interface.name or "remote",
            seed=0,  # the lobby has dealt the seeds out
            obs_size=sum(self.layout.interface.observation.values()),
            action_map=ActionMap(**self.layout.actions),
            interface=self.layout.interface,
            can_reorder=not lobby.pixels,
            info_keys=lobby.info_keys,
            scoring=scoring,
        )
        say(f"{self.name} x {self.num_envs}: in {len(self.clients)} remote client(s)")

    def reset(self) -> None:
        """Clients reset themselves. This takes in the first ones."""
        count, self.counts = self.num_envs, Counter[str]()
        self.returns, self.lengths = np.zeros(count), np.zeros(count, np.int64)
        self.behind = np.zeros(count, bool)  # these slots have a step to make up
        self.lag = np.zeros(count, np.int64)  # calls since each was last given a chunk
        self.give_up_at = 0.0
        sample = self.clients[0].seen
        self.seen = {k: np.zeros((count, *x.shape[1:]), x.dtype) for k, x in sample.items()}
        self.seat(self.clients)

    def seat(self, clients: list[Client]) -> None:
        for client in clients:
            slots = client.asked_slots()
            for key, values in self.seen.items():
                values[slots] = client.seen[key]
            self.returns[slots], self.lengths[slots] = np.where(client.fresh, 0, np.nan), 0
        self.obs = self.observed(self.seen["obs"])[0]

    @property
    def first(self) -> Any:
        return self.lengths == 0

    @property
    def action_mask(self) -> Any:
        return self.seen.get("action_mask")

    def step(self, actions: Any, paused: Any = None) -> dict[str, np.ndarray]:
        step = self.step_chunk(actions[:, None])
        del step["executed"]
        return step

    def step_chunk(self, chunks: Any) -> dict[str, np.ndarray]:
        return self.decide(self.exchange, chunks)

    def exchange(self, chunks: np.ndarray) -> dict[str, np.ndarray]:
        """Send the chunks out, and gather what came of them."""
        plan = np.stack([self.action_map(actions) for actions in chunks.swapaxes(0, 1)])
        moving = [c for c in self.clients if self.behind[c.slots[0]]] or list(self.clients)
        self.lag = self.lag + 1
        for client in moving:
            self.lag[client.asked_slots()] = 0
            client.act(plan)

        # New arrays, since the caller's buffer still holds the last ones.
        self.seen = {key: values.copy() for key, values in self.seen.items()}
        self.reached = {key: values.copy() for key, values in self.seen.items()}
        step: dict[str, Any] = {name: np.zeros(self.num_envs, x) for name, x in COLUMNS.items()}
        step["info"], step["info_steps"] = np.zeros((2, self.num_envs, len(self.info_keys)))
        deadline = time.monotonic() + self.lobby.timeout
        gone = [client for client in moving if not self.hear(client, step, deadline)]

        # One replacement may take over from several clients, so all must owe a step or none.
        vacant = [slot for client in gone for slot in client.slots]
        self.behind[:] = False
        if not step["valid"][vacant].all():
            self.behind[vacant] = True
            self.counts["lost_decisions"] += len(vacant)
            for values in step.values():
                values[vacant] = 0

        steps, success = step.pop("steps"), step.pop("success")
        info, info_steps = step.pop("info"), step.pop("info_steps")
        step |= self.named(info.astype(np.float32))
        for i in range(self.replan) if self.info_keys else ():  # as if each step had the mean
            self.infos.append(np.where(i < info_steps, info / info_steps.clip(1), np.nan))
        step |= {"first": self.first, "lag": self.lag}
        step["next_obs"], self.obs = (self.observed(x["obs"])[0] for x in (self.reached, self.seen))
        ended = step["terminated"] | step["truncated"]
        self.count(step["reward"], steps, ended, success, self.nobody)
        if self.scoring and gone and not ended[0]:  # the policy's action may be what killed it
            self.lost.append(len(self.finished))
            self.finished.append((np.nan_to_num(self.returns[0]), self.lengths[0], np.nan))
            self.last_returns.append(float(self.finished[-1][0]))
        if not self.behind.any():
            self.give_up_at = 0.0
        if gone:
            self.replace(gone)
        else:
            self.lobby.all_answered()
        return step | {"executed": np.arange(self.replan) < steps[:, None]}

    def hear(self, client: Client, step: dict[str, np.ndarray], deadline: float) -> bool:
        """Fill in a client's rows from its `feedback` and next `infer`. False if it is lost."""

        def store(into: Observation, rows: dict[str, np.ndarray]) -> None:
            for key, values in rows.items():
                into[key][slots] = values

        try:
            data, slots = client.receive("feedback", deadline)
            outcome = plugrl.read_feedback(data, self.lengths[slots], self.replan)
            outcome |= plugrl.read_info(data["info"], self.info_keys, len(slots))
            store(self.reached, self.layout.read(field(data, "obs", dict), len(slots)))
            store(step, outcome)
            step["valid"][slots] = True
            data, slots = client.receive("infer", deadline)
            store(self.seen, self.layout.read(data, len(slots)))
        except plugrl.ShortChunks as error:  # all that it has sent was wrong, and so is all to come
            raise UserError(
                f"The client at {client.name} does not execute whole chunks: {error}.\n"
                "Make the trainer's --replan and the client's number of replan steps agree."
            ) from None
        except FAULTS as error:
            count, why, farewell = verdict(error)
            self.counts[count] += 1
            warn(
                f"Lost the client at {client.name}, with {len(client.slots)} environment(s): {why}."
            )
            self.lobby.release(client, farewell)
            return False
        return True

    def replace(self, gone: list[Client]) -> None:
        """The clock runs until a step succeeds, so clients that only ever fail cannot hold it."""
        wait, count = self.client_wait, sum(len(client.slots) for client in gone)
        self.give_up_at = self.give_up_at or time.monotonic() + wait
        clients: list[Client] = []
        while not clients:
            left = self.give_up_at - time.monotonic()
            if left <= 0 or self.asked_to_stop():
                when = f"within {wait:g} s (--client-wait)" if left <= 0 else "before the stop"
                raise EnvironmentsGone(
                    f"No working client took over {count} environment(s) on "
                    f"{self.lobby.listener.address} {when}."
                )
            clients = self.lobby.admit(min(left, 0.2))
        self.seat([client for client in clients if client not in self.clients])
        self.clients = clients

    def attach(self, run: Run) -> None:
        self.asked_to_stop = run.asked_to_stop

    def end_iteration(self) -> dict[str, int]:
        self.give_up_at = 0.0  # no clock runs through an update
        return {}

    def episode_stats(self) -> dict[str, float]:
        counts = {f"remote/{name}": self.counts.pop(name, 0) for name in COUNTS}
        return super().episode_stats() | ({} if self.scoring else counts)
