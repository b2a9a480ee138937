"""MP4 files: filming an environment, with or without a display, and finding frames by time."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import UserError, describe, import_extra, require
from shared.storage.files import is_ours, set_aside

MARK = "Filmed by plainrl"


def choose_headless_gl() -> None:
    """Point MuJoCo at an OpenGL that works without a display, unless the user has chosen one."""
    if sys.platform != "linux" or os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY"):
        return
    for backend in ("egl", "osmesa"):
        # In a child process, because a failed attempt leaves PyOpenGL bound to that backend.
        attempt = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8).make_current()"]
        environ = {**os.environ, "MUJOCO_GL": backend}
        if subprocess.run(attempt, env=environ, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    raise UserError(
        "A video needs OpenGL, and there is no display, EGL or OSMesa.\n"
        "On Debian or Ubuntu, run: apt-get install libosmesa6"
    )


def follow_robot(env: Any) -> None:
    """Use the model's tracking camera, unless the user chose a view. Gymnasium's stands still."""
    task: Any = env.unwrapped
    chosen = any("camera" in option for option in (env.spec.kwargs if env.spec else ()))
    names = [task.model.camera(i).name for i in range(task.model.ncam)]
    if "track" in names and not chosen and getattr(task.mujoco_renderer, "camera_id", None) == -1:
        task.mujoco_renderer.camera_id = names.index("track")


@contextmanager
def filming(env: Any, path: Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call at every step. It keeps about 25 frames a second, in real time."""
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    if hasattr(env.unwrapped, "mujoco_renderer") or hasattr(env.unwrapped, "robot"):
        choose_headless_gl()
    if hasattr(env.unwrapped, "mujoco_renderer"):
        follow_robot(env)
    try:
        height, width, _ = np.asarray(env.render()).shape
    except Exception as error:
        raise UserError(f"The environment cannot render frames ({describe(error)}).") from error

    rate = env.metadata.get("render_fps") or 25
    stride, steps = max(1, round(rate / 25)), itertools.count()
    if not is_ours(path, MARK):
        print(f"{path} is kept as {set_aside(path, 'video.earlier.mp4')}")
    options = {"macro_block_size": 2, "output_params": ["-metadata", f"comment={MARK}"]}
    video = ffmpeg.write_frames(str(path), (width, height), fps=rate / stride, **options)

    def film() -> None:
        if next(steps) % stride == 0:
            video.send(np.ascontiguousarray(env.render()))

    with closing(video):
        video.send(None)
        yield film
    print(f"Video: {path}")


def frames_at(path: Path, times: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    """The RGB frame at each of these rising times, in seconds. None is taken for its neighbour."""
    # As an open file of a stated format, since FFmpeg would follow a URL or a playlist.
    with path.open("rb") as file, import_extra("av", "lerobot").open(file, format="mp4") as video:
        stream = video.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        video.seek(int((times[0] - tolerance) / stream.time_base), stream=stream)  # to a key frame
        frames = video.decode(stream)
        for time in times:
            frame = next((x for x in frames if x.time >= time - tolerance), None)
            require(
                frame is not None and frame.time <= time + tolerance,
                f"{path} has no frame at {time:.3f} s, so its frames are out of step with the "
                "actions.\nIt was cut short, lost a frame, or has another rate than the data set.",
            )
            yield frame.to_ndarray(format="rgb24")  # type: ignore[union-attr]
