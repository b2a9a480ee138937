"""Who may join a run: greeting clients, giving them the vacant slots, and sending them away."""

import re
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection

from shared.errors import say, warn
from shared.remote import plugrl
from shared.remote.plugrl import Layout, Observation
from shared.remote.wire import MAX_BYTES, BadMessage, Listener, address, expect, pack, unpack
from shared.vector_env import Simulator

FAULTS = (BadMessage, ConnectionClosed, TimeoutError)  # all that a client can do to us


class Unwanted(Exception):
    """A well-behaved client for which this run has no use."""


def verdict(error: Exception) -> tuple[str, str, tuple[int, str]]:
    """For a fault: the scalar that counts it, words for the log, and how to close."""
    if isinstance(error, TimeoutError):
        return "timeouts", "it did not answer within --env-timeout", plugrl.FROZEN
    if isinstance(error, ConnectionClosed):
        if error.sent and error.sent.code == 1009:
            return "bad_messages", f"a message was over {MAX_BYTES // 2**20} MiB", plugrl.RESYNC
        return "disconnects", "it disconnected", plugrl.RESYNC
    return "bad_messages", str(error), plugrl.RESYNC


class Client:
    """One connection. Its environment `indices[i]` fills the run's slot `slots[i]`."""

    def __init__(self, socket: ServerConnection, name: str) -> None:
        self.socket, self.name = socket, name
        self.slots: list[int] = []
        self.indices: list[int] = []  # its own numbers for those slots
        self.asked: list[int] = []  # those of its last `infer`, in order
        self.busy: set[int] = set()  # those that have a chunk, and have not reported on it
        self.seen: Observation = {}
        self.fresh = np.zeros(0, bool)  # which of its environments joined at an episode's start
        self.farewell, self.dismissed = plugrl.STOP, threading.Event()

    def receive(self, kind: str, deadline: float) -> tuple[dict[str, Any], list[int]]:
        """The next message's data, and the slot of each of its rows.

        A `feedback` may name any environments that have a chunk: the others are in mid-chunk.
        The `infer` that follows must name all that have none.
        """
        message = unpack(self.socket.recv(max(deadline - time.monotonic(), 0.01)))
        data, named = plugrl.message_of(kind, message), plugrl.indices_of(message)
        due = self.busy if kind == "feedback" else set(self.indices) - self.busy
        if not (set(named) <= due if kind == "feedback" else set(named) == due):
            raise BadMessage(f"its {kind} names environments {named!s:.60} of {sorted(due)!s:.60}")
        self.busy -= set(named)
        if kind == "infer":
            self.asked = named
        return data, self.slots_of(named)

    def slots_of(self, indices: list[int]) -> list[int]:
        slot_of = dict(zip(self.indices, self.slots, strict=True))
        return [slot_of[index] for index in indices]

    def act(self, plan: np.ndarray) -> None:
        """Of [R, N, ...] actions, send those that this client has asked for."""
        self.busy |= set(self.asked)
        data = {
            "env_ids": np.array(self.asked, np.int64),
            "action": plan[:, self.slots_of(self.asked)],
        }
        with suppress(ConnectionClosed):  # waiting for its feedback will tell
            self.socket.send(pack({"message_type": "action", "data": data}))

    def dismiss(self, farewell: tuple[int, str]) -> None:
        """Its own thread closes it, since a frozen client would make the closer wait."""
        self.farewell = farewell
        self.dismissed.set()


@dataclass(eq=False)
class Lobby(Simulator):
    """Clients are greeted on their own threads, so a silent or slow one holds nobody up.

    It stands where a simulator would, but RemoteEnv steps its clients itself.
    """

    address: tuple[str, int]
    timeout: float  # for a client's answer
    seeds: list[int]  # one for each slot
    replan: int
    info_keys: Sequence[str]
    options: dict[str, Any]  # --env-kwargs
    pixels: bool  # then the flat observation has the states alone

    def __post_init__(self) -> None:
        self.state_keys, self.actions = plugrl.described_spaces(self.options)
        self.metadata = {"protocol_version": 1, "server": "plainrl", "features": []}
        self.metadata |= {"action_horizon": self.replan, "replan": self.replan}
        self.metadata |= {"info_keys": list(self.info_keys), "trainer_id": uuid.uuid4().hex}
        if "low" in self.actions:
            self.metadata["action_dim"] = self.actions["low"].size
        self.num_envs = len(self.seeds)
        self.changed = threading.Condition()  # guards all that follows
        self.vacant = list(range(self.num_envs))
        self.ready: list[Client] = []  # greeted, and not yet handed to the trainer
        self.present: dict[Client, threading.Thread] = {}
        self.layout: Layout | None = None
        self.full_turns, self.open = 0, True
        self.listener = Listener(self.attend, *self.address)

    def attend(self, socket: ServerConnection) -> None:
        with suppress(OSError):  # it may be gone already
            client = Client(socket, address(*socket.remote_address[:2]))
            with self.changed:
                self.present[client] = threading.current_thread()
            try:
                self.greet(client)
            except Unwanted as reason:
                if self.open:
                    warn(f"Turned away the client at {client.name}: {reason}.")
                self.release(client, client.farewell)
            except FAULTS as error:
                _, why, farewell = verdict(error)
                warn(f"The client at {client.name} did not join: {why}.")
                self.release(client, farewell)
                time.sleep(0.2)  # some clients come straight back, to make the same mistake
            client.dismissed.wait()
            socket.close(*client.farewell if self.open else plugrl.STOP)
            with self.changed:
                del self.present[client]

    def greet(self, client: Client) -> None:
        assert client.socket.request
        offer = "".join(client.socket.request.headers.get_all(plugrl.ENVS_HEADER))
        ours, metadata = re.fullmatch(r"(=?)([1-9][0-9]{0,5})", offer), dict(self.metadata)
        if ours:  # its slots are known before the metadata goes out, and so are their seeds
            self.reserve(client, int(ours[2]), exact=bool(ours[1]))
            metadata["seeds"] = [self.seeds[slot] for slot in client.slots]
        client.socket.send(pack({"message_type": "metadata", "data": metadata}))
        infer = self.first_message(client)
        layout, client.asked = self.describe(infer), plugrl.indices_of(infer)
        client.indices, order = sorted(client.asked), np.argsort(client.asked)
        if not ours:
            self.reserve(client, len(order), exact=True)
        if len(order) != len(client.slots):
            raise BadMessage(f"it has {len(order)} environments for {len(client.slots)} seeds")

        with self.changed:
            if why := self.layout.difference(layout) if self.layout else "":
                if ours:
                    client.farewell = plugrl.REFUSED, ascii(why)[1:-1][:120]
                raise Unwanted(why)
            seen = (self.layout or layout).read(infer["data"], len(order))
            self.layout = self.layout or layout
            client.seen = {key: values[order] for key, values in seen.items()}
            # Other clients may send zeros for step_ids in mid-episode, as after a reconnect.
            client.fresh = (infer["step_ids"][order] == 0) & bool(ours or not self.full_turns)
            self.ready.append(client)
            self.changed.notify_all()

    def describe(self, infer: dict[str, Any]) -> Layout:
        layout = plugrl.read_layout(infer, self.state_keys, self.actions)
        if not layout.actions:
            raise Unwanted("it sends no spaces. Pass --env-kwargs action_size=N to the trainer")
        if self.pixels:
            layout.keys = [key for key in layout.keys if key.startswith("states/")]
            expect(layout.keys, "the observation has no states")
        return layout

    def first_message(self, client: Client) -> dict[str, Any]:
        """Slots that a silent client holds must come free in time for another to take them."""
        deadline = time.monotonic() + self.timeout
        while self.open and not (client.slots and time.monotonic() > deadline):
            with suppress(TimeoutError):
                return unpack(client.socket.recv(0.2))
        raise TimeoutError if self.open else Unwanted

    def reserve(self, client: Client, count: int, exact: bool) -> None:
        """Wait for vacant slots. A client is surplus once the others have all shown signs of life.

        Until then, it may be the replacement for one whose loss has not been noticed.
        """
        with self.changed:
            turns, needed = self.full_turns, count if exact else 1
            while self.open and len(self.vacant) < needed:
                hopeless = needed > self.num_envs or (self.vacant and not turns)
                if hopeless or self.full_turns > turns + 1:
                    raise Unwanted(
                        f"it brings {count}, and {len(self.vacant)} of the run's "
                        f"{self.num_envs} environments are still wanted"
                    )
                self.changed.wait()
            if not self.open:
                raise Unwanted
            client.slots, self.vacant = self.vacant[:count], self.vacant[count:]

    def release(self, client: Client, farewell: tuple[int, str]) -> None:
        with self.changed:
            self.vacant = sorted(self.vacant + client.slots)
            # A replacement must not replay its episodes, nor fail on the seed that it failed on.
            if client.seen or farewell in (plugrl.RESYNC, plugrl.FROZEN):
                for slot in client.slots:
                    self.seeds[slot] = int(np.random.default_rng(self.seeds[slot]).integers(2**32))
            self.changed.notify_all()
        client.dismiss(farewell)

    def admit(self, count: int, seconds: float) -> list[Client]:
        """The clients that fill `count` slots, or none if they are not all there in time."""
        with self.changed:
            if not self.changed.wait_for(lambda: self.count_ready() == count, max(seconds, 0)):
                return []
            clients, self.ready = self.ready, []
            return clients

    def admit_first(self) -> tuple[list[Client], Layout]:
        """The run's first clients, however long they take."""
        try:
            while True:
                here = self.count_ready()
                say(
                    f"Waiting on {self.listener.address}: {here} of {self.num_envs} environments "
                    "are here. To bring them: python -m envs.client --env NAME "
                    f"--num-envs {self.num_envs - here} --port {self.listener.port}"
                )
                if (clients := self.admit(self.num_envs, 30)) and self.layout:
                    return clients, self.layout
        except BaseException:
            self.close()
            raise

    def count_ready(self) -> int:
        return sum(len(client.slots) for client in self.ready)

    def all_answered(self) -> None:
        with self.changed:
            self.full_turns += 1
            self.changed.notify_all()

    def close(self) -> None:
        """Every client is told to stop, or it would dial for ever."""
        with self.changed:
            self.open = False
            self.changed.notify_all()
            present = dict(self.present)
        for client in present:
            client.dismiss(plugrl.STOP)
        for thread in present.values():
            thread.join(3)
        self.listener.close()
