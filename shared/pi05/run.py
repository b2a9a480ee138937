"""A pi0.5 run: Run, plus episode statistics, warnings of collapse and the saved model."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from shared.errors import EnvironmentsGone
from shared.pi05.robots import Robots
from shared.run import Run, load_trained

LOSS_GROWTH, CLIPPED_SHARE = 10, 0.9  # beyond which we warn


class Pi05Run(Run):
    def __init__(self, args: Any, iterations: int, envs: Robots, **parts: Any) -> None:
        super().__init__(args, iterations, backbone=envs.model.backbone, envs=envs.remote, **parts)
        self.envs, self.least_loss = envs, math.inf
        self.save_every = min(self.save_every, args.checkpoint_every)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        super().log(step, {**self.envs.remote.episode_stats(), **scalars})
        loss, clipped = scalars["losses/flow_loss"], scalars["losses/clipfrac"]
        self.least_loss = min(self.least_loss, loss)
        if loss > LOSS_GROWTH * self.least_loss or clipped > CLIPPED_SHARE:
            tqdm.write(
                f"warning: the policy may be about to collapse: losses/flow_loss is {loss:.3g} "
                f"(once {self.least_loss:.3g}) and losses/clipfrac {clipped:.2f}. Lower --lr.",
                file=sys.stderr,
            )

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        super().__exit__(kind, error, trace)
        if isinstance(error, EnvironmentsGone):
            self.envs.model.save_pretrained(self.folder / "model")

    def finish(self) -> None:
        self.end(f"Finished. from_pretrained loads the model from {self.folder / 'model'}")

    def end(self, message: str) -> None:
        self.envs.model.save_pretrained(self.folder / "model")
        super().end(message)


@torch.no_grad()
def evaluate(args: Any, envs: Robots, agent: Any) -> dict[str, float]:
    """`--eval`: the run in --run-dir, or without that --model as it is, an episode at a time."""
    step = 0
    if args.run_dir:
        step = load_trained(args, backbone=envs.model.backbone, agent=agent)["step"]
    while len(envs.remote.finished) < args.eval_episodes:
        envs.step_chunk(agent.act(envs.prefix, args.greedy))
    result = {name.removeprefix("charts/"): x for name, x in envs.remote.episode_stats().items()}
    del result["return_last_100"]
    print(json.dumps(result | {"step": step}))
    return result
