"""A PlugRL env client that shares no code with the implementation it tests."""

import contextlib
import itertools
import math
import re
import socket
import time

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

STOP = "plugrl-server-stop"
RESYNC = "plugrl-server-resync"
TIMEOUT = 60
MAX_CONNECTIONS = 200


def _encode(value):
    if isinstance(value, np.ndarray):
        body = {b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
        return {b"__ndarray__": True, **body}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise TypeError(f"cannot encode {type(value).__name__}")


def _decode(fields):
    if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
        return fields
    if not re.fullmatch(r"[<>|][biufSU]\d+", fields[b"dtype"]):
        raise ValueError(f"forbidden type string {fields[b'dtype']!r}")
    dtype, data = np.dtype(fields[b"dtype"]), fields[b"data"]
    if b"__npgeneric__" in fields:
        return dtype.type(data)
    shape = fields[b"shape"]
    if min(shape, default=0) < 0 or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not make a {dtype.str} array of shape {shape}")
    if dtype.kind == "b" and max(data, default=0) > 1:
        raise ValueError("a boolean must be 0 or 1")
    return np.ndarray(shape, dtype, data).copy()


def _refuse_extension(code, data):
    raise ValueError(f"msgpack extension type {code}")


def pack(message):
    return msgpack.packb(message, default=_encode)


def unpack(frame):
    return msgpack.unpackb(frame, object_hook=_decode, ext_hook=_refuse_extension)


def episode_length(index):
    return 3 + 2 * (index % 3)


class ProbeEnv:
    """Pays 1 per step and shows its step count `t` and its last action `a`."""

    def __init__(self, index, action_dim=2):
        self.index, self.action_dim = index, action_dim
        self.reset()

    def reset(self):
        self.t, self.a, self.terminated = 0, np.zeros(self.action_dim), False

    def step(self, action):
        self.t += 1
        self.a = np.array(action, "<f8").reshape(self.action_dim)
        self.terminated = self.t == episode_length(self.index)
        return 1.0


def _receive(ws, kind):
    frame = ws.recv(TIMEOUT)
    if isinstance(frame, str):
        raise RuntimeError(f"the server sent a text frame: {frame[:200]}")
    message = unpack(frame)
    if message["message_type"] != kind:
        raise RuntimeError(f"expected {kind}, got {message['message_type']}")
    return message["data"]


def _dial(stack, port):
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            url = f"ws://127.0.0.1:{port}"
            return stack.enter_context(connect(url, proxy=None, compression=None, max_size=None))
        except (OSError, WebSocketException) as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no server on port {port}") from error
            time.sleep(0.05)


def run(
    port,
    envs=1,
    replan=None,
    action_dim=2,
    first_index=0,
    shuffle=False,
    text_as_list=False,
    episode_info=True,
    image=False,
    tamper=None,
    log=None,
):
    """Drive probe environments until told to stop; return every close reason, the stop included.

    `tamper(message, count)` sees each outgoing message, counted from 0 across connections. It
    returns a message, bytes or a str to send, or None to send the original, or it raises
    ConnectionAbortedError to cut the link. `log` gains one dict per chunk whose feedback was sent.
    """
    probes = [ProbeEnv(first_index + i, action_dim) for i in range(envs)]
    completed = dict.fromkeys(probes, 0)
    rng, counter, reasons = np.random.default_rng(0), itertools.count(), []

    def arrange(rows):
        return [rows[i] for i in rng.permutation(len(rows))] if shuffle else rows

    def observe(rows):
        t, text = np.array([[env.t] for env in rows], "<f8"), ["probe"] * len(rows)
        pixels = np.broadcast_to(t.astype("|u1")[:, None, None], (len(rows), 8, 8, 3))
        return {
            "images": {"camera": pixels} if image else {},
            "states": {"t": t, "a": np.stack([env.a for env in rows])},
            "text": text if text_as_list else np.array(text),
        }

    def send(ws, kind, rows, data):
        message = {
            "message_type": kind,
            "env_indices": np.array([env.index for env in rows], "<i8"),
            "step_ids": np.array([completed[env] for env in rows], "<i8"),
            "data": data,
        }
        if tamper and (changed := tamper(message, next(counter))) is not None:
            message = changed
        ws.send(message if isinstance(message, bytes | str) else pack(message))

    def request(ws, rows):
        send(ws, "infer", rows, observe(rows))
        data, indices = _receive(ws, "action"), [env.index for env in rows]
        action = data["action"]
        if list(data.get("env_ids", indices)) != indices or action.shape[1] != len(rows):
            raise RuntimeError(f"the action does not answer environments {indices}")
        return {env: action[:replan, row] for row, env in enumerate(rows)}

    def report(ws, rows, rewards):
        ended = np.array([env.terminated for env in rows])
        length = np.array([env.t for env in rows], "<i8") * ended
        episode = {"r": length.astype("<f8"), "l": length, "s": ended, "mask": ended}
        data = {
            "obs": observe(rows),
            "rewards": np.array(rewards, "<f4"),
            "terminated": ended,
            "truncated": np.zeros(len(rows), bool),
            "info": {"episode": episode} if episode_info and ended.any() else {},
        }
        send(ws, "feedback", rows, data)

    def play(ws):
        # Plans are local to this call, so no chunk outlives the connection that issued it.
        plans, chunks = {}, {}
        _receive(ws, "metadata")
        while True:
            if idle := [env for env in probes if env not in plans]:
                for env, plan in request(ws, arrange(idle)).items():
                    plans[env] = list(plan)
                    chunks[env] = {"env": env.index, "t": env.t, "actions": [], "reward": 0.0}
            for env in probes:
                chunks[env]["reward"] += env.step(plans[env].pop(0))
                chunks[env]["actions"].append(env.a)
            finished = arrange([env for env in probes if env.terminated or not plans[env]])
            try:
                if finished:
                    report(ws, finished, [chunks[env]["reward"] for env in finished])
                for env in finished if log is not None else []:
                    actions = np.array(chunks[env]["actions"])
                    log.append({**chunks[env], "actions": actions, "terminated": env.terminated})
            finally:
                # An episode that has ended is reset even if its feedback was lost.
                for env in finished:
                    del plans[env]
                    completed[env] = 0 if env.terminated else completed[env] + 1
                    if env.terminated:
                        env.reset()

    for _ in range(MAX_CONNECTIONS):
        with contextlib.ExitStack() as stack:
            ws = _dial(stack, port)
            try:
                play(ws)
            except ConnectionAbortedError:
                with contextlib.suppress(OSError):
                    ws.socket.shutdown(socket.SHUT_RDWR)
            except ConnectionClosed as closed:
                reasons.append(closed.rcvd.reason if closed.rcvd else "")
                if reasons[-1] == STOP:
                    return reasons
    raise RuntimeError(f"not stopped after {MAX_CONNECTIONS} connections: {reasons[-3:]}")
