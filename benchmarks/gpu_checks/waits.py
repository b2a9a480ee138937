"""How often the host waits for the device, as tests/test_pretend_gpu.py counts on its stand-in.

CUDA also makes the host wait for a copy to the device. The stand-in does not count those uploads,
so they are counted apart from the reads.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpu_checks import stand_ins
from gpu_checks.runner import Skip
from gpu_checks.training import Bench
from shared.language.episodes import Episode, Segment
from shared.language.loading import load_chat
from shared.language.policy import Policy

WARNING = "called a synchronizing CUDA operation"
COPIES = {"tensor", "as_tensor", "asarray", "new_tensor", "to", "cuda", "copy_"}
UPLOAD, SHORT, LONG = "upload", 8, 24


class Blame(TorchFunctionMode):
    """Counts PyTorch's warnings of a wait, by the name of the call that gave them."""

    def __init__(self, caught: list[Any], device: torch.device) -> None:
        super().__init__()
        self.caught, self.device, self.waits = caught, device, Counter[str]()

    def charge(self, name: str) -> None:
        self.waits[name] += sum(WARNING in str(warning.message) for warning in self.caught)
        self.caught.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.charge("other")
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "other")
        self.charge(UPLOAD if name in COPIES and result.device == self.device else name)
        return result


def count_waits(work: Callable[[], object], device: torch.device) -> Counter[str]:
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    with warnings.catch_warnings(record=True) as caught, Blame(caught, device) as blame:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            work()
        finally:
            set_mode("default")
        blame.charge("other")
    return +blame.waits


def per_step(short: Counter[str], long: Counter[str], reads: int, may_upload: bool) -> str:
    """Judges the waits that LONG steps have over SHORT ones. A step may read `reads` times."""
    assert long, "no wait was seen, although the results were read"
    more = {name: count / (LONG - SHORT) for name, count in (long - short).items()}
    uploads = more.pop(UPLOAD, 0)
    calls = f" ({', '.join(more)})" if more else ""
    detail = f"a step waits for {sum(more.values()):g} reads{calls} and {uploads:g} uploads"
    assert sum(more.values()) <= reads and (may_upload or not uploads), detail
    return detail


def measure(bench: Bench, count: Callable[[int], Counter[str]], reads: int, uploads: bool) -> str:
    _, short, long = map(count, (SHORT, SHORT, LONG))  # the first is a warm-up
    if bench.device.type != "cuda":
        raise Skip("the steps ran, but only CUDA has waits to count")
    return per_step(short, long, reads, uploads)


def control(bench: Bench, name: str, on_device: bool) -> str:
    """No wait at all with an environment on the device, and one read with one on the host."""
    settings = stand_ins.worlds_on(bench.device) if on_device else {"env": "Pendulum"}

    def count(steps: int) -> Counter[str]:
        script, args = bench.script(name, num_envs=2, num_steps=steps, **settings)
        with script.make_envs(args) as envs:
            discrete = [False] if name == "ppo_mujoco" else []
            agent = script.Agent(envs.obs_size, envs.action_size, *discrete, args).to(bench.device)
            rollout = partial(script.rollout, agent, envs, args, bench.device)
            return count_waits(rollout, bench.device)

    return measure(bench, count, reads=int(not on_device), uploads=not on_device)


def decoding(bench: Bench) -> str:
    """One read for each step of the sampler."""
    _, args = bench.script("grpo_llm", model=stand_ins.model(bench.folder, "qwen2"))
    chat = load_chat(args)
    chat.stop_ids = set()
    policy = Policy(args, chat, bench.device, reference=False)

    def count(steps: int) -> Counter[str]:
        episodes, sampler = [Episode() for _ in range(5)], policy.sampler(0)
        for length, episode in enumerate(episodes, 1):
            episode.add_segment(Segment([7] * length))
        return count_waits(lambda: list(sampler.replies(episodes, steps)), bench.device)

    return measure(bench, count, reads=1, uploads=True)
