"""A server's worker: one text environment, on the main thread of a process of its own."""

import functools
import json
import os
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from shared.errors import UserError
from shared.remote.wire import pack, unpack
from shared.text_envs.contract import CheckedEnv, Task, explain
from shared.text_envs.tasks import create, find_class
from shared.text_envs.workers import read_reply, write_outcome


def answer(instance: CheckedEnv, request: dict[str, Any]) -> dict[str, Any]:
    match request["call"]:
        case "open":
            make = functools.partial(
                create, find_class(request["env"]), json.loads(request["options"])
            )
            instance.open(Task(request["env"], "", make))
        case "health":
            instance.check_health()
        case "reset":
            return write_outcome(instance.reset(request["seed"]))
        case "step":
            return write_outcome(instance.step(read_reply(request)))
    return {}


def main(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    with closing(CheckedEnv()) as env, suppress(EOFError, ConnectionError):
        while (request := unpack(pipe.recv_bytes()))["call"] != "close":
            try:
                reply = pack(answer(env, request))
            except Exception as error:
                mistake = isinstance(error, UserError | ImportError) and request["call"] != "step"
                reply = pack({"error": explain(error), "mistake": mistake})
            pipe.send_bytes(reply)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
