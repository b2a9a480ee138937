"""An env client: runs environments for a trainer that was started with `--env remote`.

    python -m envs.client --env Hopper --port 8000

It needs no torch, and speaks version 1 of PlugRL's protocol: docs/remote.md.
"""

import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from envs.hosted import Hosted
from shared.errors import UserError, printable, reported, require
from shared.flags import Count, Kwargs, Port, Seconds, Whole, check_ranges, read_flags
from shared.remote import plugrl, wire
from shared.remote.wire import BadMessage, expect, pack, unpack
from shared.simulators.gym_envs import Recipe

MAX_RESYNCS = 10  # in a row, with no step accepted between them


@dataclass
class Args:
    env: str
    """A short name, a Gymnasium id, or module:Id for your own environment."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environment, as key=value pairs or a JSON object."""
    num_envs: Count = 1
    """Environments to bring. If the trainer wants fewer, the rest stay idle."""
    host: str = "127.0.0.1"
    """The trainer's address. Its key, if it has one, is read from PLAINRL_KEY."""
    port: Port = 8000
    """The trainer's port."""
    wait: Seconds = 600.0
    """Seconds to wait for a trainer that has vanished. The first wait has no limit."""
    fast_path: bool = True
    """Step the five MuJoCo locomotion tasks as one batch instead of through Gymnasium."""
    seed: Whole | None = None
    """For a server that sends no seeds, such as PlugRL's. Default: a random one."""
    replan: Count | None = None
    """For such a server, the actions of a chunk to execute. Default: all."""
    env_wrappers: list[str] = field(default_factory=list)
    """Gymnasium wrappers to put around the environment, each as module:Class, innermost first."""


class Client:
    def __init__(self, args: Args, envs: Hosted) -> None:
        self.args, self.envs = args, envs
        self.trainer: Any = None  # the last one's id
        self.accepted = 0  # steps that this connection's trainer took without complaint

    def join(self, metadata: dict[str, Any]) -> int | None:
        """Start the episodes, unless this is the same trainer again. Returns the replan length."""
        if not self.envs.count or metadata.get("trainer_id") != self.trainer:
            seeds = np.random.SeedSequence(self.args.seed).generate_state(self.args.num_envs)
            given = wire.field(metadata, "seeds", list) if "seeds" in metadata else seeds.tolist()
            valid = all(type(seed) is int and seed >= 0 for seed in given)
            expect(valid and 0 < len(given) <= self.args.num_envs, "'seeds' does not fit")
            keys = wire.field(metadata, "info_keys", list) if "info_keys" in metadata else []
            expect(all(type(key) is str for key in keys), "'info_keys' are not names")
            self.envs.reset(given, keys)
            self.trainer = metadata.get("trainer_id")
            print(f"Connected with {len(given)} x {self.envs.name}", flush=True)
        replan = wire.field(metadata, "replan", int) if "replan" in metadata else self.args.replan
        expect(replan is None or replan > 0, "'replan' is not positive")
        return replan

    def serve(self, socket: ClientConnection) -> None:
        """Until the connection closes. Feedback only ever answers this connection's action."""

        def send(kind: str, step_ids: np.ndarray, data: dict[str, Any], **extra: Any) -> None:
            header = {"message_type": kind, "env_indices": indices, "step_ids": step_ids}
            frame = pack({**header, "data": data, **extra})
            require(
                len(frame) <= wire.MAX_BYTES,
                f"A message would take {len(frame) / 2**20:.0f} MiB, and {wire.MAX_BYTES // 2**20} "
                "is the limit. Use smaller images, or more clients with fewer --num-envs each.",
            )
            socket.send(frame)

        envs = self.envs
        replan = self.join(plugrl.message_of("metadata", unpack(socket.recv())))
        indices, fed = np.arange(envs.count, dtype=np.int64), False
        send("infer", envs.chunks, envs.observation(), spaces=envs.spaces)
        while True:
            data = plugrl.message_of("action", unpack(socket.recv()))
            self.accepted += fed
            ids = wire.array(data, "env_ids", "iu", envs.count) if "env_ids" in data else indices
            expect((ids == indices).all(), "the action is for other environments")
            plan = wire.array(data, "action", "fiu", None, envs.count, *envs.actions.shape or ())
            expect(len(plan) >= (replan or 1), f"the chunk has only {len(plan)} steps")
            step_ids, fed = envs.chunks + 1, True
            send("feedback", step_ids, envs.play(plan[:replan]))
            send("infer", envs.chunks, envs.observation())

    def connect(self, stack: ExitStack) -> ClientConnection:
        args, began = self.args, time.monotonic()
        offer = f"={self.envs.count}" if self.envs.count else str(args.num_envs)
        headers, pause = {plugrl.ENVS_HEADER: offer}, 0.05
        while True:
            try:
                return wire.dial(stack, args.host, args.port, wire.shared_key(), headers)
            except ConnectionError as error:
                if pause == 0.05:
                    print(f"Waiting for the trainer: {error}", flush=True)
                if self.envs.count and time.monotonic() - began > args.wait:
                    raise UserError(f"The trainer has been gone for {args.wait:g} s.") from error
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def run(self) -> None:
        resyncs, where = 0, wire.address(self.args.host, self.args.port)
        while True:
            self.accepted = 0
            try:
                with ExitStack() as stack:
                    self.serve(self.connect(stack))
            except BadMessage as error:
                raise UserError(f"The trainer at {where} broke the protocol: {error}.") from error
            except ConnectionClosed as closed:
                code, reason = (closed.rcvd.code, closed.rcvd.reason) if closed.rcvd else (0, "")
            if (code, reason) == plugrl.STOP or code == 1000:  # a normal closure
                print("The trainer has ended, or has all the environments that it wants.")
                return
            reason = printable(reason)
            require(code != plugrl.REFUSED, f"The trainer refuses this client: {reason}.")
            resyncs = 0 if self.accepted else resyncs + 1
            require(
                resyncs < MAX_RESYNCS,
                f"The trainer at {where} keeps closing the connection. Its log says why.",
            )
            print(f"Connection closed ({reason or 'no reason given'}).", file=sys.stderr)
            time.sleep(0.05 * resyncs**2)


def main(args: Args) -> None:
    check_ranges(args)
    envs = Hosted(
        Recipe(args.env, args.env_kwargs, args.env_wrappers), args.num_envs, args.fast_path
    )
    with closing(envs):
        Client(args, envs).run()


if __name__ == "__main__":
    with reported():
        main(read_flags(Args, about=__doc__.partition("\n")[0]))
