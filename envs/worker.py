"""A server's worker: one text environment, on the main thread of a process of its own."""

import functools
import json
import os
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from shared.errors import UserError
from shared.language.classes import find_class
from shared.language.instance import Instance, Task, own_words
from shared.language.served import write_outcome
from shared.remote.wire import pack, unpack


def answer(instance: Instance, request: dict[str, Any]) -> dict[str, Any]:
    match request["call"]:
        case "open":
            make = functools.partial(find_class(request["env"]), **json.loads(request["options"]))
            instance.open(Task(request["env"], "", make))
        case "health":
            instance.check_health()
        case "reset":
            return write_outcome(instance.reset(request["seed"]))
        case "step":
            return write_outcome(instance.step(request["reply"]))
    return {}


def main(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    with closing(Instance()) as instance, suppress(EOFError, ConnectionError):
        while (request := unpack(pipe.recv_bytes()))["call"] != "close":
            try:
                reply = pack(answer(instance, request))
            except Exception as error:
                mistake = isinstance(error, UserError | ImportError) and request["call"] != "step"
                reply = pack({"error": own_words(error), "mistake": mistake})
            pipe.send_bytes(reply)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
