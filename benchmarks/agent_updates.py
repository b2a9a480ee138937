"""One update of a real small model in each agent, on its default problems. It shows no learning.

python benchmarks/agent_updates.py
"""

import shlex
import tempfile
from pathlib import Path

import tyro
from common import print_table, save_results, train

# The entropy bonus, which AgentFly's recipes have too, gives a gradient where all rewards are 0.
SMALL = "--iterations 1 --prompts 1 --group-size 2 --max-turns 2 --max-new-tokens 16 "
SMALL += "--entropy-coef 0.001 --eval-every 0 --threads 1"
VISION = "--model HuggingFaceTB/SmolVLM-256M-Instruct --processor-kwargs do_image_splitting=false"
SCRIPTS = dict.fromkeys(["code", "gui", "webshop", "miniwob"], "grpo_llm")
SCRIPTS |= dict.fromkeys(
    ["search", "retrieve", "vlm_qa", "scienceworld", "alfworld"], "reinforce_pp_llm"
)
KEPT = ["charts/episodes", "charts/turns", "losses/grad_norm", "checks/ratio_error"]


def main(agents: tuple[str, ...] = tuple(SCRIPTS), save: Path | None = None) -> None:
    results = []
    for agent in agents:
        flags = f"--env {agent} {SMALL} {VISION if agent in ('gui', 'vlm_qa') else ''}".strip()
        with tempfile.TemporaryDirectory() as folder:
            (row,) = train(SCRIPTS[agent], Path(folder), *shlex.split(flags))
        command = f"python algos/{SCRIPTS[agent]}.py {flags}"
        results.append({"agent": agent, **{name: row[name] for name in KEPT}, "command": command})
        save_results(save, results)
    table = [[run["agent"], *(f"{run[name]:.2g}" for name in KEPT)] for run in results]
    print_table(["agent", *KEPT], table)


if __name__ == "__main__":
    tyro.cli(main)
