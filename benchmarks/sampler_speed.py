"""The built-in sampler against the last release's, transformers' and llama.cpp's.

    python benchmarks/sampler_speed.py --llama-server PATH

Each reply is made to end at a length drawn beforehand, so that all sides do the same work. The
released sampler comes from the git history. Each figure has a fresh process.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import transformers as hf
import tyro
from tiny_model import save_hybrid_model, save_tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, GROUP, PROMPT = 32, 8, 64  # sampled at once; episodes on a prompt; its tokens
END = 2  # SmolLM2's stop token


def work(episodes: int) -> list[tuple[list[int], int]]:
    """Prompts, and reply lengths spread evenly in their logarithm from 16 to 512."""
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 250), k=PROMPT) for _ in range(episodes // GROUP)]
    return [(prompts[i // GROUP], round(16 * 32 ** rng.random())) for i in range(episodes)]


def load(model: str, **settings: Any) -> tuple[Any, Callable[[list[int]], Any]]:
    """Whichever plainrl is on the path: today's, or the release."""
    from algos.grpo_llm import Args
    from shared.language.chat import Chat
    from shared.language.episodes import Episode, Segment
    from shared.language.policy import Policy

    def episode_of(prompt: list[int]) -> Episode:
        episode = Episode()
        episode.add_segment(Segment(prompt))
        return episode

    args = Args(model=model, max_new_tokens=512, max_turns=1, **settings)
    return Policy(args, Chat(model, {}, None), torch.device("cpu"), False), episode_of


def sample(policy: Any, episodes: list[Any], lengths: list[int], rows: int = ROWS) -> None:
    waiting, left = list(episodes), dict(zip(episodes, lengths, strict=True))
    sampler, policy.chat.stop_ids = policy.sampler(0), {END}
    draw = sampler.draw

    def scripted(hidden: Any) -> Any:
        for episode, (token, log_prob) in zip(list(sampler.under_way), draw(hidden), strict=True):
            left[episode] -= 1
            yield max(token, 20) if left[episode] else END, log_prob

    sampler.draw, under_way = scripted, list[Any]()
    while waiting or under_way:
        while waiting and len(under_way) < rows:
            under_way.append(waiting.pop(0))
        for episode, reply in sampler.next_replies(under_way, 512):
            episode.add_reply(reply)
            episode.ending = "terminated"
        under_way = [episode for episode in under_way if not episode.ending]


def plainrl(episodes: int) -> dict[str, float]:
    (policy, episode_of), (prompts, lengths) = load(MODEL), zip(*work(episodes), strict=True)
    start = time.perf_counter()
    sample(policy, [*map(episode_of, prompts)], list(lengths))
    return {"tokens_per_s": sum(lengths) / (time.perf_counter() - start)}


def llama_cpp(episodes: int, program: str) -> dict[str, float]:
    """At the fastest of its settings for fused attention and for one cache over all rows."""
    from llama_server import serving

    speeds = []
    for fused, cache in itertools.product(("on", "off"), ("--kv-unified", "--no-kv-unified")):
        server = serving(program, MODEL, ROWS, PROMPT + 512 + 1, "--flash-attn", fused, cache)
        with server as reply, ThreadPoolExecutor(ROWS) as clients:
            start = time.perf_counter()
            tokens = sum(clients.map(reply, *zip(*work(episodes), strict=True)))
            speeds.append(tokens / (time.perf_counter() - start))
    return {"tokens_per_s": max(speeds), "at_its_slowest": min(speeds)}


def hybrid(episodes: int) -> dict[str, float]:
    """Seconds to sample replies of 16 to 64 tokens and take their gradient, in tiny models."""
    seconds = {}
    for name, save in [("attention", save_tiny_model), ("hybrid", save_hybrid_model)]:
        with tempfile.TemporaryDirectory() as folder:
            save(folder)
            (policy, episode_of), times = load(folder), []
        for _ in range(4):
            start = time.perf_counter()
            played = [episode_of(prompt) for prompt, _ in work(episodes)]
            sample(policy, played, [16 + length % 49 for _, length in work(episodes)], episodes)
            for part in policy.micro_batches(played, list(range(episodes))):
                policy.log_probs(played, part)[0].sum().backward()
            times.append(time.perf_counter() - start)
        seconds[name] = median(times[1:])
    return seconds | {"ratio": seconds["hybrid"] / seconds["attention"]}


def generate(episodes: int) -> dict[str, float]:
    model: Any = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    jobs, start = work(episodes), time.perf_counter()
    for i in range(0, episodes, ROWS):
        prompts, lengths = zip(*jobs[i : i + ROWS], strict=True)
        count = {"min_new_tokens": max(lengths), "max_new_tokens": max(lengths)}
        model.generate(torch.tensor(prompts), do_sample=True, top_k=0, **count)
    return {"tokens_per_s": sum(n for _, n in jobs) / (time.perf_counter() - start)}


def continuous_batching(episodes: int) -> dict[str, float]:
    model: Any = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    settings = hf.GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)
    sizes = hf.ContinuousBatchingConfig(
        page_size=32,
        num_blocks=ROWS * 20,
        max_batch_tokens=1024,
        max_requests_per_batch=ROWS,
        return_logprobs=True,
    )
    with model.continuous_batching_context_manager(
        settings, continuous_batching_config=sizes
    ) as manager:
        jobs, start = work(episodes), time.perf_counter()
        for prompt, length in jobs:
            manager.add_request(prompt, max_new_tokens=length)
        tokens = sum(len(manager.get_result(timeout=3600).generated_tokens) for _ in jobs)
        return {"tokens_per_s": tokens / (time.perf_counter() - start)}


def prefill(_: int) -> dict[str, float]:
    (policy, episode_of), seconds = load(MODEL), {}
    prompt = random.Random(0).choices(range(100, 250), k=2000)
    for size in (1, 1, 8):  # the first warms up
        start = time.perf_counter()
        sample(policy, [episode_of(prompt) for _ in range(size)], [1] * size)
        seconds[size] = time.perf_counter() - start
    return {"eight_to_one": seconds[8] / seconds[1]}


def memory(tokens: int) -> dict[str, float]:
    """Two episodes each read one long observation, and are trained on in one micro-batch."""
    from shared.language.episodes import Segment

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        policy, episode_of = load(folder, micro_batch_tokens=2 * tokens)
    rng, process = random.Random(0), psutil.Process()
    episodes = [episode_of([1] * PROMPT) for _ in range(2)]
    for episode in episodes:
        episode.add_segment(Segment(rng.choices(range(100, 250), k=tokens - 2 * PROMPT)))
    used = [process.memory_info().rss]

    def watch() -> None:
        while True:
            used.append(process.memory_info().rss)
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    sample(policy, episodes, [4, 4])
    policy.log_probs(episodes, [0, 1])[0].sum().backward()
    return {"extra_mb": (max(used) - used[0]) / 1e6}


def main(
    episodes: int = 96, llama_server: str = "", save: Path | None = None, only: str = ""
) -> None:
    """`llama_server` is that program's path. `only` is a fresh process's one measurement."""
    if only:
        print(json.dumps(globals()[only](episodes)))
        return
    from common import RELEASE, ROOT, print_table, released_checkout, save_results, warn_if_busy

    warn_if_busy()
    results = []
    with released_checkout(RELEASE) as release:
        both = [("plainrl", episodes), ("hybrid", 64), ("prefill", 1)]
        both += [("memory", 2000), ("memory", 8000)]
        jobs = [(side, *job) for job in both for side in ("today", "released")]
        for side, name, size in [
            *jobs,
            ("", "generate", episodes),
            ("", "continuous_batching", episodes),
        ]:
            path = {"PYTHONPATH": release if side == "released" else str(ROOT)}
            command = [sys.executable, __file__, "--only", name, "--episodes", str(size)]
            output = subprocess.check_output(command, env=os.environ | path)
            results.append(
                {"work": name, "size": size, "side": side, **json.loads(output.splitlines()[-1])}
            )
    if llama_server:
        result = llama_cpp(episodes, llama_server)
        results.append({"work": "llama.cpp", "size": episodes, "side": "", **result})
    figures = [", ".join(f"{k} {x:.3g}" for k, x in list(r.items())[3:]) for r in results]
    print_table(
        ["Work", "Size", "Side", "Result"],
        [[*list(r.values())[:3], x] for r, x in zip(results, figures, strict=True)],
    )
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
