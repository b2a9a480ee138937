"""Version 1's pi0.5 run, which adds the episodes' statistics to each row by itself."""

from collections.abc import Mapping
from typing import Any

from shared.pi05.robots import Robots
from shared.run import Run


class Pi05Run(Run):
    def __init__(self, args: Any, iterations: int, envs: Robots, **parts: Any) -> None:
        super().__init__(args, iterations, backbone=envs.model.backbone, envs=envs, **parts)
        self.envs, self.save_every = envs, min(max(1, iterations // 10), args.checkpoint_every)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        super().log(step, {**self.envs.remote.episode_stats(), **scalars})
