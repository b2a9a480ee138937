"""What GRPO adds on held-out problems in three agents, with SmolLM2-135M on one CPU thread.

python benchmarks/agent_learning.py
"""

import itertools
import json
import shlex
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any

import tyro
from agent_warm_start import warm_start
from common import in_fresh_process, machine, print_table, save_results, train

SHARED = "--threads 1 --eval-episodes 100"
SETTINGS = {  # chosen on the training curves of seed 100
    "miniwob": "--env-kwargs tasks=click-button --max-turns 1 --max-new-tokens 3 "
    """--prefill '{"action": "click", "id": ' --prompts 8 --group-size 4 --lr 3e-5 """
    "--iterations 10",
    "code": "--env-kwargs guided=true --max-turns 2 --max-new-tokens 14 "
    "--prompts 8 --group-size 4 --lr 2e-5 --iterations 12",
    "search": "--model warm --env-kwargs guided=true --max-turns 2 --max-new-tokens 8 "
    "--prompts 6 --group-size 4 --lr 2e-5 --iterations 20",
}


def measure(agent: str, seed: int, extra: str) -> dict[str, Any]:
    flags = f"--env {agent} {SETTINGS[agent]} {SHARED} --seed {seed} {extra}".strip()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        start = time.perf_counter()
        if agent == "search":
            in_fresh_process(warm_start, Path("warm"), seed)
        rows = train("grpo_llm", Path("run"), *shlex.split(flags))
    return {
        "agent": agent,
        "seed": seed,
        "before": rows[0]["eval/initial_success_rate"],
        "after": rows[-1]["eval/success_rate"],
        "return_before": round(rows[0]["eval/initial_episodic_return"], 3),
        "return_after": round(rows[-1]["eval/episodic_return"], 3),
        "seconds": round(time.perf_counter() - start),
        "curve": [round(row["charts/episodic_return"], 2) for row in rows],
        "command": f"python algos/grpo_llm.py {flags}",
        "commit": machine()["commit"],
    }


def main(
    agents: tuple[str, ...] = tuple(SETTINGS),
    seeds: tuple[int, ...] = (1, 2),
    extra: str = "",
    save: Path | None = None,
) -> None:
    """`extra` holds more flags for the script. Each run is added to `save` as it ends."""
    earlier = json.loads(save.read_text())["results"] if save and save.exists() else []
    results = {(run["agent"], run["seed"]): run for run in earlier}
    for seed, agent in itertools.product(seeds, agents):
        results[agent, seed] = measure(agent, seed, extra)
        print(results[agent, seed], flush=True)
        save_results(save, [results[key] for key in sorted(results)])
    columns = ["agent", "seed", "before", "after", "return_before", "return_after", "seconds"]
    print_table(columns, [[results[key][name] for name in columns] for key in sorted(results)])


if __name__ == "__main__":
    tyro.cli(main)
