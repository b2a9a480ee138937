"""GRPO on `compare` through a real `vllm serve`, which docs/sampling.md shows how to start.

    python benchmarks/vllm_check.py --url http://127.0.0.1:8000

The server also samples the held-out scores, so those rise only if its weights change.
`--record-to FILE` instead keeps one response of each kind, which the tests' mock is held to.
"""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro
from common import print_table, read_metrics, save_results

from algos import grpo_llm as grpo
from shared.language.vllm import VllmServer


def record(url: str, file: Path) -> None:
    exchanges, call = {}, VllmServer.call

    def noting(server: VllmServer, path: str, body: Any = None) -> Any:
        response = call(server, path, body)
        exchanges[path] = {"request": body, "response": response}
        return response

    with tempfile.TemporaryDirectory() as folder, patch.object(VllmServer, "call", noting):
        for lora_rank in (2, None):
            args = grpo.Args(sampler="vllm", sampler_urls=[url], max_context=1024)
            args.run_dir = f"{folder}/{lora_rank}"
            vars(args).update(iterations=2, prompts=1, group_size=2, eval_every=0)
            vars(args).update(lora_rank=lora_rank, entropy_coef=0.1)
            grpo.main(args)
    exchanges = json.loads(json.dumps(exchanges).replace(folder, "RUN"))
    file.write_text(
        "{\n" + ",\n".join(f'"{k}": {json.dumps(x)}' for k, x in exchanges.items()) + "\n}\n"
    )


def main(url: str, seed: int = 1, record_to: Path | None = None, save: Path | None = None) -> None:
    if record_to:
        return record(url, record_to)
    with tempfile.TemporaryDirectory() as folder:
        args = grpo.Args(sampler="vllm", sampler_urls=[url], max_context=1024, seed=seed)
        args.run_dir, args.save_episodes = folder, True
        grpo.main(args)
        rows = read_metrics(Path(folder))
        with Path(folder, "episodes.jsonl").open() as file:
            versions = {name for line in file for name in json.loads(line)["weights"]}
    result = {
        "Held-out success before": rows[0]["eval/initial_success_rate"],
        "After": rows[-1]["eval/success_rate"],
        "Weights that the server named": len(versions),
        "Largest checks/sampler_kl": max(row["checks/sampler_kl"] for row in rows),
        "Server errors": sum(row["generate/sampler_errors"] for row in rows),
    }
    print_table(list(result), [[f"{x:.3g}" for x in result.values()]])
    save_results(save, [result])


if __name__ == "__main__":
    tyro.cli(main)
