"""Running scripts as a user would, and reading what they leave behind."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from shared.cli import parse_args

ROOT = Path(__file__).parent.parent
ENVIRON = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}


def start(script, *flags, **options):
    command = [sys.executable, str(ROOT / "algos" / f"{script}.py"), *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{"env": ENVIRON, **pipes, **options})


def start_module(module, *flags, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", module, *map(str, flags)]
    return subprocess.Popen(command, **{"env": ENVIRON, **pipes, **options})


def background(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def without(*packages):
    """Environment variables under which these packages cannot be imported."""
    folder = Path("without", *packages[:1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for package in packages:
        (folder / f"{package}.py").write_text(f"raise ImportError('no {package} here')")
    return {**ENVIRON, "PYTHONPATH": os.pathsep.join([str(folder), ENVIRON["PYTHONPATH"]])}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_for_rows(process, folder, count):
    log, deadline = folder / "metrics.jsonl", time.monotonic() + 300
    while not log.exists() or log.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(folder) / name).read_text().splitlines()]


def untimed(folder):
    timed = ("seconds", "charts/SPS", "time/")
    return [{k: v for k, v in r.items() if not k.startswith(timed)} for r in rows(folder)]


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def same_weights(one, other, part="agent"):
    a, b = (checkpoint(folder)["state"][part] for folder in (one, other))
    assert a and a.keys() == b.keys()
    return all(torch.equal(a[name], b[name]) for name in a)


def run_main(script, *flags):
    """Run a script's module in this process, through its own flag parser."""
    script.main(parse_args(script.Args, [str(flag) for flag in flags]))


def load_language(script, model, reference=False, heads=None, **settings):
    """A language script's arguments, environments and policy, as its main would make them."""
    from shared.language.envs import TextEnvs
    from shared.language.policy import Policy

    defaults = {"env": ["toy_tasks:Chatter"], "prompts": 3, "group_size": 4}
    args = script.Args(model=model, **{**defaults, **settings})
    envs = TextEnvs(args)
    return envs.fill_in(args), envs, Policy(args, envs.chat, torch.device("cpu"), reference, heads)


def sample(policy, envs, prompts, group_size):
    """Groups of training episodes, through GRPO's own turn loop."""
    from algos import grpo_llm

    args = envs.fill_in(grpo_llm.Args(group_size=group_size))
    return grpo_llm.sample_groups(policy, envs, prompts, args)


def held_out(policy, envs):
    from algos import grpo_llm

    return grpo_llm.held_out(policy, envs, envs.fill_in(grpo_llm.Args()))


def script_replies(monkeypatch, replies):
    """Stands in for the sampler's next_replies, except in the trial of a model that is loaded."""
    from shared.language.sampler import TokenSampler, Trial

    monkeypatch.setattr(Trial, "next_replies", Trial.next_replies)
    monkeypatch.setattr(TokenSampler, "next_replies", replies)


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "nonzero")
        self.count += function.__name__ in reads
        return function(*args, **kwargs or {})


def last_json(text):
    return json.loads(text.splitlines()[-1])


def sizes(obs_size, action_size):
    """What clone.make_agent reads of an environment with a Box for its actions."""
    return SimpleNamespace(obs_size=obs_size, action_size=action_size, discrete=False)
