"""Fault injection on loopback: kills, hangs, exceptions and malformed replies, in real runs.

    python benchmarks/faults.py

Half go to the clients of a control run and half to the workers of a language run. The environments
are scripted (unreliable.py) and the language model is a small random stand-in. The exit status is 1
if a count is off, a process is left, or the trainer stored anything but what was emitted.
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import tyro
from common import ROOT, print_table, read_metrics, save_results
from tiny_model import save_tiny_model
from unreliable import KINDS

from algos import fpo, grpo_llm
from shared.buffers import Batch
from shared.remote.remote_env import RemoteEnv

CLIENT_SIZES, REPLAN = (1, 2, 3), 3


def plan_faults(folder: Path, count: int, seed: int) -> list[str]:
    for name in ("due", "injected", "ledger"):
        (folder / name).mkdir(parents=True)
    numbers = random.Random(seed).sample(range(count), count)
    return [f"{number}-{KINDS[number % len(KINDS)]}" for number in numbers]


def read_ledger(folder: Path) -> list[Any]:
    files = (folder / "ledger").iterdir()
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def leaked(folder: Path) -> int:
    """Processes that inherited this run's FAULTS_FOLDER and are still alive."""
    count = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            count += process.environ().get("FAULTS_FOLDER") == str(folder)
    return count


def total(rows: list[dict[str, float]], name: str) -> int:
    return int(sum(row[name] for row in rows))


def control_differences(emitted: list[dict[str, Any]], batches: list[Batch]) -> int:
    """Stored decisions that are not what a client sent, plus sent steps that were not stored."""
    steps, wrong = {tuple(step["obs"]): step for step in emitted}, 0
    for batch in batches:
        rows = {name: values.transpose(0, 1).tolist() for name, values in batch.items()}
        for env, starts in enumerate(rows["raw_obs"]):
            for t, obs in enumerate(starts):
                row, chunk = {name: values[env][t] for name, values in rows.items()}, []
                for _ in range(sum(row["executed"])):
                    chunk.append(steps.pop(tuple(obs), {}))
                    obs = chunk[-1].get("next_obs", ())
                if not chunk or not all(chunk):
                    wrong += 1
                    continue
                last, ended = chunk[-1], chunk[-1]["terminated"] or chunk[-1]["truncated"]
                # Where the next row does not go on from here, the advantage must not either.
                broken = t + 1 < len(starts) and starts[t + 1] != obs
                cut = row["truncated"] and not ended and rows["first"][env][t + 1]
                wrong += not (
                    [step["action"] for step in chunk] == row["action"][: len(chunk)]
                    and sum(step["reward"] for step in chunk) == row["reward"]
                    and (last["next_obs"], last["terminated"])
                    == (row["next_obs"], row["terminated"])
                    and (row["truncated"] == last["truncated"] or cut)
                    and (ended or cut or not broken)
                    and (ended or len(chunk) == REPLAN)
                )
    return wrong + len(steps)


def control_run(folder: Path, count: int, seed: int, timeout: float) -> dict[str, Any]:
    """FPO with chunks on three clients, which are started again whenever they fail."""
    faults, batches, over = plan_faults(folder, count, seed), [], threading.Event()
    clients: dict[int, Any] = {}
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    rollout, step_chunk, replace = fpo.rollout, RemoteEnv.step_chunk, RemoteEnv.replace
    luck = random.Random(seed)

    def supervise() -> None:
        while not over.wait(0.02):
            for size in CLIENT_SIZES:
                if size not in clients or clients[size].poll():
                    flags = ["--env", "Walk", "--num-envs", str(size), "--port", str(port)]
                    command = [sys.executable, str(ROOT / "benchmarks/unreliable.py"), *flags]
                    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                    clients[size] = psutil.Popen(command, **quiet)

    def arming(envs: RemoteEnv, chunks: Any) -> Any:  # also while a step is being made up
        if faults and luck.random() < 0.3:
            (folder / "due" / faults.pop()).touch()
        return step_chunk(envs, chunks)

    def reviving(envs: RemoteEnv, gone: Any) -> None:  # a frozen client thaws, or is replaced
        for client in list(clients.values()):
            with suppress(psutil.Error):
                if client.status() == psutil.STATUS_STOPPED:
                    client.resume() if luck.random() < 0.5 else client.kill()
        replace(envs, gone)

    def keeping(*arguments: Any) -> Batch:
        batches.append(rollout(*arguments))
        return dict(batches[-1])  # a copy, since the script goes on to scale its rewards

    args = fpo.Args(env="remote", seed=seed, port=port, env_timeout=timeout, client_wait=60)
    args.num_envs, args.num_steps, args.minibatch_size = sum(CLIENT_SIZES), 16, 32
    args.horizon, args.replan, args.run_dir, args.device = 4, REPLAN, str(folder / "run"), "cpu"
    args.total_steps = (count // 3 + 3) * args.num_envs * args.num_steps * REPLAN
    threading.Thread(target=supervise, daemon=True).start()
    try:
        with (
            patch.object(fpo, "rollout", keeping),
            patch.multiple(RemoteEnv, step_chunk=arming, replace=reviving),
        ):
            fpo.main(args)
        over.set()
        unclean = sum(client.wait(30) != 0 for client in clients.values())
        left = leaked(folder)
    finally:
        over.set()
        for client in list(clients.values()):
            with suppress(psutil.Error):
                client.kill()

    rows, emitted = read_metrics(folder / "run"), read_ledger(folder)
    kinds = Counter(file.name.split("-")[1] for file in (folder / "injected").iterdir())
    expected = {"disconnects": kinds["kill"] + kinds["exception"], "timeouts": kinds["hang"]}
    expected["bad_messages"] = kinds["malformed"]
    return {
        "run": "control",
        "injected": kinds.total(),
        "expected": expected,
        "counted": {name: total(rows, f"remote/{name}") for name in expected},
        "compared": len(emitted),
        "differences": control_differences(emitted, batches) + abs(rows[-1]["step"] - len(emitted)),
        "leaked": left + unclean,
    }


def language_run(folder: Path, count: int, seed: int, timeout: float) -> dict[str, Any]:
    """GRPO on four workers, with one retry, so that some episodes are lost for good."""
    for fault in plan_faults(folder, count, seed):
        (folder / "due" / fault).touch()
    torch.manual_seed(seed)
    save_tiny_model(str(folder / "model"))
    stored, add_advantages = Counter[str](), grpo_llm.add_advantages

    def keeping(policy: Any, episodes: list[Any], args: Any) -> Batch:
        for episode in episodes:
            texts = [text for _, text in episode.transcript]
            trained = policy.chat.decode(episode.tokens)
            if all(text.strip("\ufffd") in trained for text in texts):
                stored[json.dumps({"texts": texts, "rewards": episode.rewards})] += 1
        return add_advantages(policy, episodes, args)

    args = grpo_llm.Args(
        model=str(folder / "model"), env=["unreliable:Errand"], seed=seed, threads=1
    )
    args.prompts, args.group_size, args.iterations, args.eval_every = 4, 4, count // 4 + 3, 0
    args.env_workers, args.env_timeout, args.env_retries = 4, timeout, 1
    args.run_dir, args.device = str(folder / "run"), "cpu"
    with patch.object(grpo_llm, "add_advantages", keeping):
        grpo_llm.main(args)
    left = leaked(folder)

    rows, emitted = read_metrics(folder / "run"), Counter(map(json.dumps, read_ledger(folder)))
    faults = [file.name.split("-")[1:] for file in (folder / "injected").iterdir()]
    errors = Counter("hang" if kind == "hang" else where for kind, where in faults)
    expected = {"env_start_errors": errors["reset"], "env_step_errors": errors["step"]}
    expected |= {"env_timeouts": errors["hang"], "env_restarts": len(faults)}
    expected["lost_episodes"] = args.iterations * args.prompts * args.group_size - emitted.total()
    return {
        "run": "language",
        "injected": len(faults),
        "expected": expected,
        "counted": {name: total(rows, f"generate/{name}") for name in expected},
        "compared": emitted.total(),
        "differences": (stored - emitted).total() + (emitted - stored).total(),
        "leaked": left,
    }


def main(faults: int = 200, seed: int = 1, timeout: float = 2.0, save: Path | None = None) -> None:
    """`timeout` is --env-timeout. Raise it on a busy machine, where slow would pass for hung."""
    results, each = [], faults // 2
    for run in (control_run, language_run):
        with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, FAULTS_FOLDER=folder):
            began = time.perf_counter()
            with Path(folder, "log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
                results.append(run(Path(folder), each, seed, timeout))
            results[-1]["seconds"] = round(time.perf_counter() - began)
    table = []
    for r in results:
        counts = ", ".join(f"{k} {r['counted'][k]}/{n}" for k, n in r["expected"].items())
        table.append(
            [r["run"], r["injected"], counts, r["compared"], r["differences"], r["leaked"]]
        )
    print_table(["Run", "Faults", "Counted/expected", "Compared", "Differences", "Leaked"], table)
    save_results(save, results)
    wrong = [r["counted"] != r["expected"] or r["differences"] or r["leaked"] for r in results]
    sys.exit(any(wrong) or any(r["injected"] != each for r in results))


if __name__ == "__main__":
    tyro.cli(main)
