"""A PlugRL server that checks a client running the probe environment."""

import queue
import threading
from concurrent.futures import Future, wait

import numpy as np
from plugrl_client import RESYNC, STOP, episode_length, pack, unpack
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

TIMEOUT = 30
GRACE = 0.5  # How long to watch for a reconnection that must not happen.


def require(condition, rule):
    if not condition:
        raise AssertionError(rule)


def _array(parent, key, dtype, *shape):
    """Return parent[key], checked. "f" is any float type, and None in `shape` is any size."""
    value = parent.get(key)
    require(isinstance(value, np.ndarray), f"{key} must be an array")
    require(dtype in (value.dtype.str, value.dtype.kind), f"{key} must have dtype {dtype}")
    fits = all(want in (None, got) for want, got in zip(shape, value.shape, strict=False))
    require(fits and value.ndim == len(shape), f"{key} must have shape {shape}, not {value.shape}")
    return value


def _map(parent, key):
    value = parent.get(key)
    require(isinstance(value, dict), f"{key} must be a map")
    return value


def _observation(obs, n, action_dim):
    require(set(obs) == {"images", "states", "text"}, "an observation is images, states and text")
    images, states, text = _map(obs, "images"), _map(obs, "states"), obs["text"]
    for name in images:
        _array(images, name, "|u1", n, None, None, None)
    for name in states:
        _array(states, name, "f", n, None)
    if not isinstance(text, list):
        _array(obs, "text", "U", n)
    require(len(text) == n and all(isinstance(s, str) for s in text), "text must be n strings")
    return _array(states, "t", "f", n, 1)[:, 0], _array(states, "a", "f", n, action_dim)


def _info(info, ended, t):
    m = len(t)
    values = [x for v in info.values() for x in (v.values() if isinstance(v, dict) else [v])]
    batched = any(isinstance(v, np.ndarray) and v.shape[:1] == (m,) for v in values)
    require(batched or m == 1 or not info, "a non-empty info must hold an array of length m")
    episode = _map(info, "episode") if "episode" in info else {}
    for key in episode.keys() & {"r", "l", "s", "mask"}:
        require(np.shape(episode[key]) in ((), (m,)), f"info.episode.{key} must have length m")
    rows = ended & np.asarray(episode.get("mask", True), bool)
    for key in episode.keys() & {"r", "l"}:
        require((episode[key] == t)[rows].all(), f"info.episode.{key} must cover the whole episode")


def _next_frame(ws, timeout):
    """Return the next frame, or None if the client stays silent."""
    try:
        return ws.recv(timeout)
    except TimeoutError:
        return None
    except ConnectionClosed as closed:
        raise AssertionError(f"the client must stay until it is told to stop: {closed}") from None


class _Link:
    """What the checker knows about one connection."""

    def __init__(self, ws, envs, action_dim, horizon, replan, earlier=None):
        self.ws, self.envs, self.earlier = ws, envs, earlier
        self.action_dim, self.horizon, self.replan = action_dim, horizon, replan
        self.pending = {}  # index -> t when its outstanding chunk was issued
        self.last = {}  # index -> (t, a) that its next infer must show
        self.chunks = {}  # index -> chunks completed, if this link saw the episode begin
        self.transitions = 0

    def greet(self, slow):
        offered = self.ws.request.headers.get_all("Sec-WebSocket-Extensions")
        require("deflate" not in str(offered), "compression must not be offered")
        data = {
            "protocol_version": 1,
            "action_horizon": self.horizon,
            "action_dim": self.action_dim,
        }
        if slow:
            require(_next_frame(self.ws, 0.3) is None, "the client must wait for metadata")
            data["padding"] = "x" * 2**21
        self.send("metadata", data)

    def send(self, kind, data):
        try:
            self.ws.send(pack({"message_type": kind, "data": data}))
        except ConnectionClosed as closed:
            raise AssertionError(f"the client must accept {kind}: {closed}") from None

    def receive(self, kind):
        frame = _next_frame(self.ws, TIMEOUT)
        require(frame is not None, f"{kind} must arrive within {TIMEOUT} s")
        require(isinstance(frame, bytes), "frames must be binary")
        try:
            message = unpack(frame)
        except (ValueError, TypeError, KeyError) as error:
            raise AssertionError(f"a frame must be validly encoded: {error!r}") from error
        require(isinstance(message, dict), "a message must be a map")
        got = str(message.get("message_type"))
        stale = self.earlier and not self.pending and not self.last and got == "feedback"
        require(not stale, "no feedback may be sent for an action from an earlier connection")
        require(got == kind, f"message order: expected {kind}, got {got}")
        ids = _array(message, "env_indices", "<i8", None).tolist()
        require(ids and min(ids) >= 0, "env_indices must be non-empty and non-negative")
        require(len(set(ids)) == len(ids), "env_indices must not repeat")
        require(not np.any(message.get("reuse", False)), "reuse needs the server to offer it")
        for i, step in zip(ids, _array(message, "step_ids", "<i8", len(ids)), strict=True):
            # Zeros are always legal, and a feedback may or may not count its own chunk.
            count = self.chunks.get(i, step)
            legal = (0, count, count + (kind == "feedback"))
            require(step >= 0 and step in legal, "step_ids must be 0 or count the episode's chunks")
        return ids, _map(message, "data")

    def infer(self):
        ids, obs = self.receive("infer")
        require(not self.pending.keys() & ids, "an env must send feedback before its next infer")
        complete = len(ids) + len(self.pending) == self.envs and self.last.keys() <= set(ids)
        require(complete, "an infer must name exactly the envs that have no actions left")
        for i, t, a in zip(ids, *_observation(obs, len(ids), self.action_dim), strict=True):
            if i in self.last:
                want_t, want_a = self.last.pop(i)
                require(want_t or t == 0, "a terminal row must be followed by t = 0")
                same = not want_t or (t == want_t and np.array_equal(a, want_a))
                require(same, "an infer must repeat the last feedback's observation mid-episode")
            elif self.earlier:
                # Any part of the chunk that was outstanding may have run, and ended the episode.
                before, length = self.earlier.pending.get(i, t), episode_length(i)
                reach = before + self.horizon
                carried = (before <= t <= reach and t < length) or (t == 0 and reach >= length)
                require(carried, "envs must carry on after a reconnect")
            else:
                require(t == 0, "an env must start at t = 0")
            self.pending[i] = float(t)
            if t == 0:
                self.chunks[i] = 0
        return ids

    def act(self, ids):
        k, j, d = np.ix_(range(self.horizon), ids, range(self.action_dim))
        action = (10000 * k + 10 * j + d).astype("<f8")
        self.send("action", {"env_ids": np.array(ids, "<i8"), "action": action})

    def feedback(self):
        ids, data = self.receive("feedback")
        m = len(ids)
        ts, actions = _observation(_map(data, "obs"), m, self.action_dim)
        rewards, ended = _array(data, "rewards", "f", m), _array(data, "terminated", "|b1", m)
        require(not _array(data, "truncated", "|b1", m).any(), "the probe env never truncates")
        for i, t, a, reward, done in zip(ids, ts, actions, rewards, ended, strict=True):
            require(i in self.pending, "feedback must answer an outstanding action")
            steps, length = float(t) - self.pending.pop(i), episode_length(i)
            require(not done or t == length, "a terminal row must show the final observation")
            require(done or t < length, "terminated must be set when the episode ends")
            prefix = min(self.replan or self.horizon, self.horizon)
            require(steps in range(1, prefix + 1), f"a chunk must run 1 to {prefix} steps")
            require(done or not self.replan or steps == prefix, "a chunk must run replan steps")
            require(reward == steps, f"the reward must equal the change in t: {reward} != {steps}")
            want = 10000 * (steps - 1) + 10 * i + np.arange(self.action_dim)
            require(np.array_equal(a, want), f"a must be the last executed action: {a} != {want}")
            self.last[i] = (0 if done else t, a)
            if done or i in self.chunks:
                self.chunks[i] = 0 if done else self.chunks[i] + 1
        _info(_map(data, "info"), ended, ts)
        self.transitions += m

    def play(self, rounds):
        """Play whole rounds, then read one more infer and return its indices unanswered."""
        for _ in range(rounds):
            self.act(self.infer())
            self.feedback()
        return self.infer()

    def send_text(self):
        self.ws.send("this text frame is fatal")
        try:
            self.ws.recv(TIMEOUT)
        except ConnectionClosed:
            return
        except TimeoutError:
            pass
        raise AssertionError("the client must give up after a text frame")


def check(start_client, scenario, envs, action_dim=2, horizon=4, replan=None, rounds=20):
    """Play a scenario; return (what `start_client(port)` returned, transitions checked).

    `start_client` runs in its own thread, so it may block or return a handle at once. In the
    `text` scenario an exception that it raises is returned as its result. With `replan=None`,
    a chunk may run any number of steps from 1 to `horizon`.
    """
    if scenario not in ("basic", "resync", "text"):
        raise ValueError(f"unknown scenario {scenario!r}")
    arrivals, over, client, links = queue.Queue(), threading.Event(), Future(), []

    def hold(ws):
        arrivals.put(ws)
        over.wait(TIMEOUT * (2 * rounds + 10))
        ws.close(1001, STOP)

    def launch(port):
        try:
            client.set_result(start_client(port))
        except BaseException as error:
            client.set_exception(error)
            arrivals.put(None)

    def arrival(timeout):
        try:
            return arrivals.get(timeout=timeout)
        except queue.Empty:
            return None

    def accept(rule, earlier=None):
        ws = arrival(TIMEOUT)
        require(ws, rule)
        links.append(_Link(ws, envs, action_dim, horizon, replan, earlier))
        links[-1].greet(slow=scenario == "basic")
        return links[-1]

    with serve(hold, "127.0.0.1", 0, compression=None, max_size=None, close_timeout=2) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        threading.Thread(target=launch, args=[server.socket.getsockname()[1]], daemon=True).start()
        try:
            link = accept("the client must connect")
            if scenario == "resync":
                link.act(link.play(rounds // 2))
                link.ws.close(1001, RESYNC)
                link = accept("the client must reconnect after a resync", link)
                rounds -= rounds // 2
            link.play(rounds)
            if scenario == "text":
                link.send_text()
            else:
                link.ws.close(1001, STOP)
            last = "a text frame" if scenario == "text" else "the stop reason"
            require(not arrival(GRACE), f"the client must not reconnect after {last}")
            require(wait([client], TIMEOUT).done, f"the client must exit after {last}")
            error = client.exception()
            require(not error or scenario == "text", "the client must exit cleanly when stopped")
        except AssertionError as broken:
            if wait([client], 0.1).done and client.exception():
                raise broken from client.exception()
            raise
        finally:
            over.set()
            wait([client], 2)
    return error or client.result(), sum(link.transitions for link in links)
