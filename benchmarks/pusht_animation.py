"""The README's animation: a Push-T clone above, and its fine-tuned policy below, from equal starts.

    python benchmarks/pusht_animation.py --clone runs/clone --tuned runs/pusht --out docs/pusht.gif

It needs the `pusht` extra.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro
from common import run_script
from PIL import Image, ImageDraw

from envs.pusht import TIME_LIMIT, PushT

SIDE = 150  # of one episode's picture, in pixels


def episodes(script: str, run: Path, title: str, count: int) -> list[list[np.ndarray]]:
    """The frames of sampled episodes from seeds 0, 1 and so on."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "policy.pt2")
        run_script(script, "--eval", "--run-dir", run, "--no-greedy", "--export", file)
        policy = torch.export.load(file).module()
    torch.manual_seed(0)
    env, films = PushT("rgb_array"), []
    for seed in range(count):
        obs, _ = env.reset(seed=seed)
        plan, frames, success, late = list[np.ndarray](), [], False, False
        while not (success or late):
            plan = plan or list(policy(torch.tensor(obs, dtype=torch.float32)[None])[0].numpy())
            obs, _, success, late, info = env.step(plan.pop(0))
            frame = Image.fromarray(env.render()).resize((SIDE, SIDE), Image.Resampling.BOX)
            label = f"{title}  {info['coverage']:.2f}{'  done' * success}"
            ImageDraw.Draw(frame).text((6, 4), label, "darkgreen" if success else "black")
            frames.append(np.array(frame))
        films.append(frames)
    return films


def main(clone: Path, tuned: Path, out: Path, starts: int = 5) -> None:
    rows = [episodes("clone", clone, "clone", starts), episodes("dppo", tuned, "DPPO", starts)]
    sheets = [
        np.vstack([np.hstack([film[min(t, len(film) - 1)] for film in row]) for row in rows])
        for t in range(0, TIME_LIMIT + 30, 3)
    ]
    palette = Image.fromarray(sheets[-1]).quantize(32)
    first, *rest = (
        Image.fromarray(x).quantize(palette=palette, dither=Image.Dither.NONE) for x in sheets
    )
    first.save(out, save_all=True, append_images=rest, duration=100, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
