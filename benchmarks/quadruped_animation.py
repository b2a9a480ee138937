"""The manual's animation: an exported quadruped follows commands in plain MuJoCo, and is pushed.

MUJOCO_GL=osmesa python benchmarks/quadruped_animation.py policy.onnx docs/quadruped.gif
"""

from pathlib import Path

import mujoco
import numpy as np
import tyro
from common import ROOT
from PIL import Image, ImageDraw
from play_quadruped import COMMANDS, PUSH, Player

SCENES = ["forward", "left", "turn left", "backward", "stand"]
STEPS, STRIDE = 90, 3  # in a scene; between frames


def main(policy: Path, out: Path, /) -> None:
    player, frames = Player(str(policy), str(ROOT / "envs/quadruped.xml")), []
    steps, camera = player.steps(np.random.default_rng(0)), mujoco.MjvCamera()
    camera.distance, camera.azimuth, camera.elevation = 1.1, 115, -18
    with mujoco.Renderer(player.model, 180, 280) as renderer:
        for scene in SCENES:
            player.command = np.array(COMMANDS[scene])
            for step in range(STEPS):
                if is_pushed := scene == "stand" and step >= 30:
                    player.data.qvel[:2] += PUSH * (step == 30)
                next(steps)
                if step % STRIDE == 0:
                    camera.lookat[:] = [*player.data.qpos[:2], 0.18]
                    renderer.update_scene(player.data, camera)
                    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
                    frames.append(Image.fromarray(renderer.render()))
                    label = "pushed" if is_pushed else scene
                    ImageDraw.Draw(frames[-1]).text((6, 4), label, "black")
    palette = frames[0].quantize(24, Image.Quantize.MAXCOVERAGE)
    first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
    first.save(out, save_all=True, append_images=rest, duration=20 * STRIDE, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
