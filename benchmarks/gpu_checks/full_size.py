"""A random model of Qwen2.5-3B's shape: its sampler's speed, and an update's memory.

On the CPU, a narrow model and short episodes rehearse the same calls.
"""

import math
import time
from typing import Any

import torch
from language_memory import QWEN_3B, Setup, gigabytes

from algos import grpo_llm
from gpu_checks import stand_ins
from gpu_checks.language import LIMITS
from gpu_checks.runner import Skip
from gpu_checks.training import Bench, within
from shared.hardware import cores
from shared.language.episodes import Episode, Segment
from shared.language.loading import load_chat
from shared.language.policy import Policy

PROMPT = 64  # tokens, where speed is measured
SPEED_GB = 14 * QWEN_3B.parameters / 1e9  # float32 weights and gradients, and three bf16 copies
# Rounding adds up over 36 layers, so the ratio gets the limit of a bf16 run's own warning.
DEEP_LIMITS = LIMITS["bf16"] | {"ratio_error": 1.0}
REHEARSAL = "at toy size: "


def load(bench: Bench, needed_gb: float, context: int, **settings: Any) -> tuple[Policy, Any]:
    on_gpu = bench.device.type == "cuda"
    if on_gpu and (total := torch.cuda.mem_get_info(bench.device)[1] / 1e9) < needed_gb:
        raise Skip(f"it needs {needed_gb:.0f} GB, and the GPU has {total:.0f}")
    torch.set_num_threads(cores() if on_gpu else 1)  # the weights pass through the CPU
    model = stand_ins.model(bench.folder, "3b" if on_gpu else "narrow 3b", bench.device)
    settings |= {"precision": "bf16", "activation_checkpointing": True, "entropy_coef": 0.01}
    _, args = bench.script(
        "grpo_llm", model=model, max_context=context, micro_batch_tokens=context, **settings
    )
    chat = load_chat(args)
    chat.stop_ids = set()  # every reply has its full length
    return Policy(args, chat, bench.device, reference=args.kl_coef > 0), args


def play(policy: Policy, lengths: list[int], reply: int) -> tuple[list[Episode], float]:
    """Replies to random prompts of these lengths, and the seconds that they took."""
    episodes = [Episode() for _ in lengths]
    for episode, length in zip(episodes, lengths, strict=True):
        # With a first token in common, all but one of them attend through a mask.
        episode.add_segment(Segment([0, *torch.randint(200, (length - 1,)).tolist()]))
    sampler, start = policy.sampler(0), time.perf_counter()
    replies = dict(sampler.replies(episodes, reply))
    seconds = time.perf_counter() - start
    for number, episode in enumerate(episodes):
        episode.add_reply(replies[episode])
        episode.rewards = [number % 2]
    return episodes, seconds


def step(policy: Policy, optimizer: Any, episodes: list[Episode], args: Any) -> list[str]:
    batch = grpo_llm.add_advantages(policy, episodes, args)
    scalars = grpo_llm.update(policy, optimizer, episodes, batch, args)
    assert math.isfinite(scalars["losses/grad_norm"]), "a gradient is not finite"
    return within([scalars], DEEP_LIMITS)


def speed(bench: Bench, **settings: Any) -> str:
    """Sampled tokens a second, prefill included, after a warm-up of the same shape."""
    on_gpu = bench.device.type == "cuda"
    rows, reply = (128, 256) if on_gpu else (4, 4)
    policy, args = load(bench, SPEED_GB, 512, sample_batch_size=rows, **settings)
    # Twice, since the cache grows in the first, and each of its sizes has its own CUDA graphs.
    warm_up = sum(play(policy, [PROMPT] * rows, reply)[1] for _ in range(2))
    episodes, seconds = play(policy, [PROMPT] * rows, reply)
    tokens = sum(len(episode.sampled) for episode in episodes)
    errors = step(policy, torch.optim.SGD(policy.parameters(), 1e-7), episodes[:4], args)
    rate = f"{tokens / seconds:,.0f} tokens/s in {rows} rows, after a warm-up of {warm_up:.0f} s"
    return REHEARSAL * (not on_gpu) + "; ".join([rate, *errors])


def update(bench: Bench) -> str:
    """Gradients at awkward lengths, then the peak memory of full contexts, against the manual's."""
    on_gpu = bench.device.type == "cuda"
    rows, context, reply = (32, 4096, 256) if on_gpu else (2, 256, 4)
    table = sum(gigabytes(QWEN_3B, Setup(1, context, rows, context)))
    policy, args = load(bench, table, context, sample_batch_size=rows, kl_coef=0.01)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-7, fused=True)
    for pack in (64, 192, 320, 1088):  # cuDNN's masked attention has failed at 64 modulo 128
        if pack < context:
            step(policy, optimizer, play(policy, [pack - 1] * 2, 2)[0], args)
    errors = step(policy, optimizer, play(policy, [context - reply] * rows, reply)[0][:4], args)
    if not on_gpu:
        return REHEARSAL + "; ".join(errors)
    peak = torch.cuda.max_memory_allocated(bench.device) / 1e9
    memory = f"{peak:.0f} GB, calculated {table:.0f}"
    assert peak < 1.1 * table, memory
    return "; ".join([memory, *errors])
