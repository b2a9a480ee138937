"""The codec and the checks on what arrives, against an independent codec and a seeded fuzzer."""

import copy
import pickle
import random
from contextlib import suppress

import msgpack
import numpy as np
import plugrl_client
import pytest

from shared.remote import plugrl
from shared.remote.wire import BadMessage, array, pack, unpack
from shared.text_envs.workers import read_outcome

ROWS = {"env_indices": np.arange(2), "step_ids": np.zeros(2, np.int64)}
OBS = {"states": {"x": np.ones((2, 3))}, "images": {"eye": np.ones((2, 2, 2, 3), np.uint8)}}
OBS["text"] = np.array(["pick", "up"])
LIMITS = {"low": -np.ones(2), "high": np.ones(2)}
INFER = {"message_type": "infer", **ROWS, "data": OBS}
INFER["spaces"] = {"env": "A-v0", "keys": ["states/x"], "actions": LIMITS}
ENDS = {"terminated": np.array([True, False]), "truncated": np.zeros(2, bool)}
INFO = {
    "episode": {"l": np.array([6, 0]), "s": np.ones(2, bool)},
    "plainrl_steps": np.array([2, 4]),
}
DATA = {"obs": OBS, "rewards": np.ones(2, np.float32), **ENDS, "info": INFO}
FEEDBACK = {"message_type": "feedback", **ROWS, "data": DATA}
PARTS = [{"text": "a"}, {"image": np.ones((2, 2, 3), np.uint8)}]
OUTCOME = {"messages": [{"role": "user", "content": PARTS}], "prefill": "", "reward": 1.0}
OUTCOME |= {"ending": "", "success": None, "info": "{}", "options": "{}"}


def raw(dtype, data, shape):
    return msgpack.packb(
        {"x": {b"__ndarray__": 1, b"data": data, b"dtype": dtype, b"shape": shape}}
    )


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<f2", "<i8", "|u1", "|b1", "<U3", ">U3"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_both_codecs_write_the_same_bytes_and_read_each_others(dtype, shape):
    values = np.asarray(np.random.default_rng(0).integers(0, 99, shape)).astype(dtype).T
    message = {"x": values, "scalar": np.float32(0.5)}
    assert pack(message) == plugrl_client.pack(message)
    ours = unpack(plugrl_client.pack(message))
    assert ours["x"].tolist() == values.tolist() and ours["scalar"] == 0.5
    assert ours["x"].flags.writeable and ours["x"].dtype.isnative


@pytest.mark.parametrize(
    "frame",
    [
        raw("|O", b"\0" * 8, [1]),
        raw("<c8", b"\0" * 8, [1]),
        raw("|V8", b"\0" * 8, [1]),
        raw("<f4,<f4", b"\0" * 8, [1]),
        raw("<f4", b"\0" * 7, [2]),
        raw("<f4", b"\0" * 8, [-2, -1]),
        raw("<f4", b"", [0, 2**62, 2**62]),
        raw("<U0", b"", [2**40]),
        raw("<U1", b"\xff" * 4, [1]),
        raw("|b1", b"\2", [1]),
        msgpack.packb({"x": msgpack.ExtType(1, b"")}),
        msgpack.packb({"x": msgpack.Timestamp(1)}),
        msgpack.packb({"x": [[{}] * 1000] * 1000}),
        b"\x91" * 5000 + b"\x01",
        b"\xdd\xff\xff\xff\xff",
        msgpack.packb([1]),
        pack({}) + b"\0",
        pickle.dumps({"x": 1}),
        "text",
    ],
    ids=lambda _: "",
)
def test_what_the_decoder_refuses(frame):
    with pytest.raises(BadMessage):
        unpack(frame)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (np.ones((2, 3), np.int64), "must be float"),
        (np.ones((3, 2)), r"shape \[3, 2\], not \[2, any\]"),
        (np.ones(2), "shape"),
        (np.full((2, 3), np.nan), "NaN"),
        (np.full((2, 3), 1e300), "infinity"),
        ([[1.0], [1.0]], "wrong type"),
    ],
)
def test_arrays_are_checked(values, complaint):
    with pytest.raises(BadMessage, match=complaint):
        array({"x": values}, "x", "f", 2, None)


def test_executed_steps_come_from_info_or_from_the_episodes_length():
    def steps(info):
        return plugrl.read_feedback(DATA | {"info": info}, np.array([3, 8]), 4)["steps"].tolist()

    assert steps(INFO) == [2, 4] and steps({"episode": INFO["episode"]}) == [3, 4]
    assert steps({}) == steps({"steps": np.array([70, 80])}) == steps({"task": "pick"}) == [4, 4]
    for info in ({"plainrl_steps": np.array([2, 3])}, {"plainrl_steps": np.array([0, 4])}):
        with pytest.raises(BadMessage):
            steps(info)


def read(message, layout):
    """What a trainer does with each kind of message. Returns the numbers that it would keep."""
    if "message_type" not in message:
        return [read_outcome(message).reward]
    rows = len(plugrl.indices_of(message))
    if "spaces" in message:
        return plugrl.read_layout(message, [], {}).read(message["data"], rows)["obs"]
    data = plugrl.message_of("feedback", message)
    reward = plugrl.read_feedback(data, np.zeros(rows, np.int64), 4)["reward"]
    return [*reward, *layout.read(plugrl.field(data, "obs", dict), rows)["obs"].ravel()]


def with_other_bytes(message, rng):
    frame = bytearray(pack(message))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(frame))
        frame[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(frame)


def with_another_value(message, rng):
    odd = [None, True, -1, 2**63, float("nan"), "", "<f4", b"x", [], [[]], {}, {b"k": 1}]
    shape = rng.choice([(), (0,), (1,), (2,), (2, 0), (2, 3), (2, 2, 2, 3)])
    odd += [np.full(shape, x) for x in (np.nan, 1.0, -1, True, "a", np.uint8(1), np.uint64(2**63))]
    message = inner = copy.deepcopy(message)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not isinstance(inner[key], dict | list) or rng.random() < 0.2:
            break
        inner = inner[key]
    if rng.random() < 0.15:
        del inner[key]
    else:
        inner[key] = rng.choice(odd)
    return pack(message)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mutate", [with_other_bytes, with_another_value])
@pytest.mark.parametrize(
    "message", [INFER, FEEDBACK, OUTCOME], ids=["infer", "feedback", "outcome"]
)
def test_a_fuzzed_message_is_refused_or_harmless(message, mutate):
    rng, layout, accepted = random.Random(0), plugrl.read_layout(INFER, [], {}), 0
    assert len(read(unpack(pack(message)), layout))
    for _ in range(4000):
        with suppress(BadMessage):
            assert np.isfinite(read(unpack(mutate(message, rng)), layout)).all()
            accepted += 1
    assert 0 < accepted < 3000
