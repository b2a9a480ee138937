"""Picking out of an error's traceback the frames that belong to the user."""

import sys
import sysconfig
import traceback
from pathlib import Path


def is_users(filename: str) -> bool:
    """Whether a file is none of plainrl's, Python's or an installed package's."""
    others = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    others.append(Path(__file__).parent)
    tasks = sys.modules.get("envs")
    if tasks and hasattr(tasks, "CONTROL_TASKS"):  # otherwise envs/ is the user's own
        others.append(Path(str(tasks.__file__)).parent)
    path = Path(filename).resolve()
    return path.is_file() and not any(path.is_relative_to(x.resolve()) for x in others)


def users_frames(error: BaseException) -> str:
    """The traceback of what caused `error`, from where it entered the user's code, if it did."""
    cause = error.__cause__
    while cause:
        frames = traceback.extract_tb(cause.__traceback__)
        for start, frame in enumerate(frames):
            if is_users(frame.filename):
                shown = "".join(traceback.format_list(frames[start:]))
                return f"Traceback (most recent call last):\n{shown}"
        cause = cause.__cause__ or cause.__context__
    return ""
