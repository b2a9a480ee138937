"""LeRobot's side of camera_speed.py, which runs this in a Python that has the lerobot package."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

BATCH = 64


def write(folder: str, cameras: int, height: int, width: int, steps: int) -> dict[str, float]:
    """A stand-in for a recording: a texture that drifts, and random states and actions."""
    rng, names = np.random.default_rng(0), [f"observation.images.{i}" for i in range(cameras)]
    features: Any = {name: {"dtype": "video", "shape": (height, width, 3)} for name in names}
    features |= {x: {"dtype": "float32", "shape": (2,)} for x in ("observation.state", "action")}
    features = {name: {"names": None} | feature for name, feature in features.items()}
    data = LeRobotDataset.create("bench/set", 30, features, root=folder)
    for _ in range(steps // 100):
        textures = rng.integers(256, size=(cameras, height // 8, width // 8, 3), dtype=np.uint8)
        textures = textures.repeat(8, axis=1).repeat(8, axis=2)
        for t in range(100):
            frame: Any = dict(zip(names, np.roll(textures, t, axis=2), strict=True))
            frame["observation.state"], frame["action"] = rng.random((2, 2), np.float32)
            data.add_frame(frame | {"task": "none"})
        data.save_episode()
    data.finalize()
    return {}


def seconds_each(function: Callable[[], object], count: int) -> float:
    function()
    start = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - start) / count


def load(folder: str, workers: int) -> dict[str, float]:
    """One shuffled pass, which decodes every frame, as each later pass does again."""
    start = time.perf_counter()
    data = LeRobotDataset("bench/set", root=folder)
    for _ in torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=workers):
        pass
    speed = len(data) / (time.perf_counter() - start)
    return {"first pass": speed, "later passes": speed}


def policy(cameras: int, height: int, width: int) -> dict[str, float]:
    """Its default diffusion policy. It gets images as small as ours, and our 4 denoising steps."""
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy

    shapes: Any = {f"observation.images.{i}": (3, height, width) for i in range(cameras)}
    inputs = {name: PolicyFeature(FeatureType.VISUAL, shape) for name, shape in shapes.items()}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (2,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
    settings = {"device": "cpu", "num_inference_steps": 4}
    model = DiffusionPolicy(
        DiffusionConfig(input_features=inputs, output_features=outputs, **settings)
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batch = {name: torch.rand(BATCH, 2, *feature.shape) for name, feature in inputs.items()}
    obs = {name: values[:1, 0] for name, values in batch.items()}
    batch |= {"action": torch.rand(BATCH, 16, 2), "action_is_pad": torch.zeros(BATCH, 16).bool()}

    def train() -> None:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()

    def act() -> None:
        model.reset()
        model.select_action(dict(obs))

    speeds = {"cloning": BATCH / seconds_each(train, 2), "acting": 1 / seconds_each(act, 10)}
    return speeds | {"parameters": sum(map(torch.numel, model.parameters()))}


if __name__ == "__main__":
    jobs: dict[str, Any] = {"write": write, "load": load, "policy": policy}
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(jobs[name](*arguments)))
