"""The language scripts as users call them, on short and long inputs, against the last release.

    python benchmarks/language_speed.py

The texts and pictures are random, and so are the rewards, so that no episode is skipped.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro
from common import (
    RELEASE,
    ROOT,
    print_table,
    read_metrics,
    released_checkout,
    save_results,
    warn_if_busy,
)
from PIL import Image

WORDS = ["the", "a", "red", "small", "river", "house", "sees", "finds", "under", "near", "and"]
SEEING = "--model HuggingFaceTB/SmolVLM-256M-Instruct --processor-kwargs do_image_splitting=false"
RL = "--env language_speed:Noise --iterations 2 --eval-every 0 --prompts 2 --max-new-tokens 12"
SCORE = "grpo_llm --eval --env language_speed:Noise"
WORKS = {
    "cloning, 60 tokens": "clone_llm --data short.jsonl --iterations 4",
    "cloning, 2,000 tokens": "clone_llm --data long.jsonl --iterations 2 --batch-size 1",
    "PPO, short prompts": f"ppo_llm {RL} --prompts 8",
    "PPO, prompts of 700 tokens": f"ppo_llm {RL} --prompts 1 --env-kwargs words=700",
    "held-out, short prompts": f"{SCORE} --eval-episodes 64 --max-new-tokens 48",
    "held-out, 16 samples, 1,500 tokens": (
        f"{SCORE} --eval-episodes 2 --eval-samples 16 --max-new-tokens 48 --env-kwargs words=1500"
    ),
    "LoRA, short replies": f"grpo_llm {RL} --lora-rank 16 --prompts 8",
    "LoRA, replies of 96 tokens": f"grpo_llm {RL} --lora-rank 16 --prompts 1 --max-new-tokens 96",
    "one image": f"reinforce_pp_llm {RL} {SEEING} --group-size 4 --env-kwargs images=1",
    "three images": f"grpo_llm {RL} {SEEING} --prompts 1 --env-kwargs images=3",
    "3 turns": f"grpo_llm {RL} --group-size 4 --env-kwargs turns=3",
    "12 turns": f"grpo_llm {RL} --prompts 1 --group-size 4 --max-turns 12 --env-kwargs turns=12",
}


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


class Noise:
    def __init__(self, words: int = 20, turns: int = 1, images: int = 0) -> None:
        self.words, self.turns, self.images = words, turns, images

    def reset(self, *, seed: int) -> tuple[list[Any], dict]:
        rng, self.turn = random.Random(seed), 0
        content: Any = f"Go on with this story: {text(rng, self.words)}"
        if self.images:
            pixels = [rng.randbytes(3 * 64 * 64) for _ in range(self.images)]
            parts = [
                {"type": "image", "image": Image.frombytes("RGB", (64, 64), x)} for x in pixels
            ]
            content = [*parts, {"type": "text", "text": content}]
        return [{"role": "user", "content": content}], {}

    def step(self, reply: str) -> tuple[list[Any], float, bool, bool, dict]:
        rng, self.turn = random.Random(reply), self.turn + 1
        messages = [{"role": "user", "content": text(rng, rng.randint(10, 40))}]
        return messages, rng.random(), self.turn == self.turns, False, {}


def seconds(checkout: str, command: str) -> dict[str, float]:
    """Of the whole command, and of a training iteration after the first."""
    script, *flags = command.split()
    flags += [] if "--eval" in flags else ["--run-dir", "run"]
    path = {"PYTHONPATH": os.pathsep.join([checkout, str(ROOT / "benchmarks")])}
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(0)
        for name, words in [("short", 15), ("long", 1000)]:
            rows = [{"prompt": text(rng, words), "completion": text(rng, words)} for _ in range(64)]
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        call = [sys.executable, f"{checkout}/algos/{script}.py", "--device", "cpu", *flags]
        start = time.perf_counter()
        subprocess.run(call, cwd=folder, env=os.environ | path, check=True, stdout=sys.stderr)
        result = {"command": time.perf_counter() - start}
        if "--eval" not in flags:
            first, *later = read_metrics(Path(folder, "run"))
            result["iteration"] = (later[-1]["seconds"] - first["seconds"]) / len(later)
    return result


def main(only: str = "", save: Path | None = None) -> None:
    """`only` keeps the works whose names contain it."""
    warn_if_busy()
    results, table = [], []
    with released_checkout(RELEASE) as release:
        for work, command in (x for x in WORKS.items() if only in x[0]):
            today, then = seconds(str(ROOT), command), seconds(release, command)
            results.append({"work": work, "today": today, "released": then})
            cells = {k: f"{x:.1f} s, {then[k] / x:.1f}x" for k, x in today.items()}
            table.append([work, cells.get("iteration", ""), cells["command"]])
            print(table[-1], flush=True)
    print_table(["Work", "An iteration, and faster by", "The command, and faster by"], table)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
