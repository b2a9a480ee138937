"""The checks among the benchmarks, at sizes that say nothing about speed."""

import subprocess
import sys
from pathlib import Path

import pytest
from grpo_speed import gradient_gap
from helpers import ENVIRON, ROOT

from algos import grpo_llm as grpo


def test_grpo_gradient_equals_trls(tiny):
    pytest.importorskip("trl", reason="needs the bench extra")
    Path("a.csv").write_text("question,answer,weight\nx,1,1\nlonger,2,3\nlongest of all,3,0\n")
    task = {"data": "a.csv", "reward": "toy_tasks:length_reward", "max_new_tokens": 8}
    result = gradient_gap(grpo.Args(tiny("mistral"), prompts=3, group_size=4, **task))
    assert result["gradient_norm"] > 0.1 and result["relative_gap"] < 1e-4


def test_the_gpu_check_covers_every_script_and_passes_on_the_cpu():
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--device=cpu", "--steps=4096"]
    done = subprocess.run(command, env=ENVIRON, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout
    assert all(f"| {path.stem}," in done.stdout for path in (ROOT / "algos").glob("[a-z]*.py"))
