"""GRPO against TRL's GRPOTrainer: seconds a step and peak memory, and one gradient compared.

    python benchmarks/grpo_speed.py --gsm8k train.jsonl

Both sides get the same model and precision, the same prompts in the same order, the same reward and
4 prompts x 8 samples. TRL's activation checkpointing is off, which is its faster setting.
GSM8K: github.com/openai/grade-school-math, grade_school_math/data/train.jsonl.
"""

import itertools
import json
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch
import tyro
from common import (
    in_fresh_process,
    print_table,
    read_metrics,
    save_results,
    warn_if_busy,
)

from algos import grpo_llm as grpo
from envs.compare import Compare
from shared.errors import import_extra
from shared.language.attention import PrefixTree, Row
from shared.language.envs import TextEnvs
from shared.language.episodes import Episode
from shared.language.linear import HAS_BF16, PreparedLinear
from shared.language.policy import Policy
from shared.text_envs import tables
from shared.text_envs.messages import tidy
from shared.text_envs.rewards import matches_answer


def operations(policy: Policy, episodes: list[Episode]) -> int:
    """In the linear layers: two for each weight and distinct token to sample, and six to train."""
    network, tree = policy.model.network, PrefixTree()
    for episode in episodes:
        tree.add(Row(episode.contexts[0], end=-1))
    layers = sum(x.numel() for x in network.get_decoder().layers.parameters())
    sources = {tuple(episode.tokens[:i]) for episode in episodes for i in episode.sampled}
    return 8 * (layers * len(tree.nodes) + network.lm_head.weight.numel() * len(sources))


def best_product(precision: str) -> dict[str, float]:
    """Operations a second in one of the model's layers, by PyTorch's default or packed weights."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layer, x = torch.nn.Linear(576, 1536, False, dtype=dtype), torch.randn(2048, 576, dtype=dtype)
    with torch.no_grad():
        ways = [partial(way, x) for way in (layer, PreparedLinear(layer, dtype))]
        seconds = min(min(timeit.repeat(way, number=5, repeat=20)) / 5 for way in ways)
    return {"rate": 2 * len(x) * layer.weight.numel() / seconds}


def ours(args: grpo.Args) -> dict[str, float]:
    update = patch.object(grpo, "update", wraps=grpo.update)
    with tempfile.TemporaryDirectory() as folder, update as updates:
        grpo.main(replace(args, run_dir=folder))
        first, *timed = read_metrics(Path(folder))
    return {
        "seconds": (timed[-1]["seconds"] - first["seconds"]) / len(timed),
        "tokens": mean(row["charts/episodic_length"] for row in timed),
        "operations": mean(operations(x.args[0], x.args[2]) for x in updates.call_args_list[1:]),
        "flat_groups": mean(row["charts/flat_groups"] for row in timed),
    }


def trl_rows(args: Any) -> list[dict[str, str]]:
    """The problems of `args`, in the order that we meet them."""
    envs, rows = TextEnvs(args), []
    args = envs.fill_in(args)
    for index in range(args.iterations * args.prompts):
        task, seed = envs.train[index]
        assert task.make
        messages, info = task.make().reset(seed=seed)
        prompt = envs.chat.render(tidy(messages)) + (args.prefill or "")
        rows.append({"prompt": prompt, "answer": info["row"]["answer"]})
    return rows


def trl_options(args: Any) -> dict[str, Any]:
    return {
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": args.prompts * args.group_size,
        "max_completion_length": args.max_new_tokens,
        "learning_rate": args.lr,
        "max_steps": args.iterations,
        "shuffle_dataset": False,
        "bf16": args.precision == "bf16",
        "activation_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def trl_trainer(args: grpo.Args, folder: str, reward: Any = None, **options: Any) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def correct(completions: list[str], answer: list[str], **_: Any) -> list[float | None]:
        pairs = zip(completions, answer, strict=True)
        return [matches_answer(reply, tables.Row({"answer": right})) for reply, right in pairs]

    config = GRPOConfig(folder, num_generations=args.group_size, **trl_options(args), **options)
    return GRPOTrainer(args.model, reward or correct, config, Dataset.from_list(trl_rows(args)))


def theirs(args: Any, make_trainer: Callable[[Any, str], Any] = trl_trainer) -> dict[str, float]:
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(args, folder)
        trainer.add_callback(Clock())
        trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history[1:-1]]
    return {"seconds": (ends[-1] - ends[0]) / (len(ends) - 1), "tokens": mean(lengths)}


def gradient_gap(args: grpo.Args) -> dict[str, float]:
    """We sample a batch and TRL's own first training step is fed it. Both take the gradient."""
    from transformers import TrainerCallback

    with TextEnvs(args) as envs:
        args = envs.fill_in(args)
        policy = Policy(args, envs.chat, torch.device("cpu"), reference=False)
        episodes, _ = grpo.rollout(policy, envs, args)
    grpo.backward(policy, episodes, grpo.add_advantages(policy, episodes, args), args)

    def replay(*_: Any) -> dict[str, Any]:
        prompts = [e.tokens[: e.sampled[0]] for e in episodes]
        replies = [e.tokens[e.sampled[0] :] for e in episodes]
        return {"prompt_ids": prompts, "completion_ids": replies, "logprobs": None}

    def reward(**_: Any) -> list[float]:
        return [episode.reward for episode in episodes]

    squares = torch.zeros(2)

    class Compared(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
            for name, parameter in kwargs["model"].named_parameters():
                gap = parameter.grad - policy.trainable[name].grad
                squares.add_(torch.stack([gap.square().sum(), parameter.grad.square().sum()]))

    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_trainer(replace(args, iterations=1), folder, reward, max_grad_norm=0.0)
        trainer.rollout_func = replay
        trainer.add_callback(Compared())
        trainer.train()
    gap, norm = squares.sqrt().tolist()
    return {"relative_gap": gap / norm, "gradient_norm": norm}


def write_comparisons(path: Path) -> str:
    env = Compare()
    with path.open("w") as file:
        for seed in range(200):
            print(
                json.dumps({"messages": env.reset(seed=seed)[0], "answer": env.answer}), file=file
            )
    return str(path)


def workloads(base: Any, folder: Path, gsm8k: Path | None) -> dict[str, Any]:
    """The flags of each, by name. The first is the shortest."""
    data = write_comparisons(folder / "compare.jsonl")
    short = replace(base, data=data, prefill=Compare.prefill, max_new_tokens=4)
    works = {"compare, 4 new tokens": short}
    if gsm8k:
        works["GSM8K, 64 new tokens"] = replace(base, data=str(gsm8k), max_new_tokens=64)
    if HAS_BF16:
        works |= {f"{name}, bf16": replace(x, precision="bf16") for name, x in works.items()}
    return works


def main(gsm8k: Path | None = None, steps: int = 3, save: Path | None = None) -> None:
    """`steps` are timed, after one that warms up."""
    import_extra("trl", "bench")
    warn_if_busy()
    base = grpo.Args(prompts=4, group_size=8, lr=1e-6, iterations=steps + 1, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        works = workloads(base, Path(folder), gsm8k)
        results: list[dict[str, Any]] = []
        for (work, args), skip in itertools.product(works.items(), (None, False, True)):
            if skip is None:
                side, result = "TRL", in_fresh_process(theirs, args)
                peer = result["seconds"]
            else:
                side = f"plainrl, skipping {'on' if skip else 'off'}"
                result = in_fresh_process(ours, replace(args, skip_zero_gradients=skip))
            if skip is False:
                best = result["best"] = in_fresh_process(best_product, args.precision)["rate"]
                result["share"] = result["operations"] / result["seconds"] / best
            results.append(
                {"work": work, "side": side, **result, "ratio": peer / result["seconds"]}
            )
        check = in_fresh_process(gradient_gap, next(iter(works.values())))

    formats = {"work": "{}", "side": "{}", "seconds": "{:.2f}", "ratio": "{:.1f}x"}
    formats |= {"peak_gb": "{:.1f} GB", "tokens": "{:.1f}", "flat_groups": "{:.0%}"}
    formats["share"] = "{:.0%}"
    print_table(
        [
            "Work",
            "Trainer",
            "s a step",
            "Faster by",
            "Peak memory",
            "Tokens a reply",
            "Flat groups",
            "Share of the best product",
        ],
        [[form.format(r[k]) if k in r else "" for k, form in formats.items()] for r in results],
    )
    print(f"|our gradient - TRL's| / |TRL's| on one batch: {check['relative_gap']:.1e}")
    save_results(save, [*results, check])


if __name__ == "__main__":
    tyro.cli(main)
