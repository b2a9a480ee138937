"""Does a policy for PushTPixels look? Play it with its own images, then with another episode's.

    python benchmarks/pusht_blind.py runs/cells/dppo-pixels-pusht-21

The other episode is one that the same policy played, so its images are of the usual kind.
"""

from pathlib import Path
from typing import Annotated, Any

import torch
import tyro
from common import print_table, save_results

from algos import dppo_pixels
from shared.cli import parse_args
from shared.evaluation import load_agent, score
from shared.hardware import init_torch
from shared.make_envs import chunk_length
from shared.pixels import PixelEnvs

CAMERA = "images/pixels"


def successes(run: Path, episodes: int) -> dict[str, float]:
    """From the same starts both times. The pusher's own position and velocity are always true."""
    flags = ["--eval", "--no-greedy", "--run-dir", str(run), "--eval-episodes", str(episodes)]
    args = parse_args(dppo_pixels.Args, flags)
    with PixelEnvs(args, device := init_torch(args)) as envs:
        agent: Any = dppo_pixels.Agent(envs, args).to(device)
        load_agent(args, envs, agent)
        act, films = agent.act, [list[torch.Tensor]() for _ in range(episodes)]

        def filming(obs: Any, greedy: bool) -> torch.Tensor:
            films[len(envs.finished)].append(obs[CAMERA])
            return act(obs, greedy)

        def misled(obs: Any, greedy: bool) -> torch.Tensor:
            film, decision = films[len(envs.finished) - 1], envs.lengths[0] // chunk_length(args)
            return act(obs | {CAMERA: film[min(decision, len(film) - 1)]}, greedy)

        found = {}
        for name, agent.act in {"own": filming, "another's": misled}.items():
            envs.restart()
            found[name] = score(args, envs, agent)["success_rate"]
    return found


def main(
    runs: Annotated[list[Path], tyro.conf.Positional], episodes: int = 200, save: Path | None = None
) -> None:
    results: list[dict[str, Any]] = [{"run": x.name, **successes(x, episodes)} for x in runs]
    titles = ["Run", "Success with its own images", "With another episode's"]
    print_table(titles, [list(result.values()) for result in results])
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
