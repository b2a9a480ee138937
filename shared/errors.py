"""What a command tells its user: messages, warnings, and errors in place of tracebacks."""

import errno
import importlib
import io
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from shared.storage import secrets


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class EnvironmentsGone(UserError):
    """The environments cannot go on, but the trainer's state is whole and worth saving."""


class Output:
    """Stands in for stdout or stderr. It masks secrets, and a lost line does not lose the run."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.reader_left = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.attempt(self.stream.write, secrets.masked(text))
        return len(text)

    def flush(self) -> None:
        self.attempt(self.stream.flush)

    def attempt(self, method: Any, *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self.reader_left = isinstance(error, BrokenPipeError)
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def reported(to_save_memory: str = "Lower the sizes.") -> Iterator[None]:
    """Around a command's main function: a mistake shows no frames but the user's own."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    secrets.words_without_secrets(sys.argv)
    try:
        with redirect_stdout(Output(sys.stdout)), redirect_stderr(Output(sys.stderr)):
            yield
    except UserError as error:
        lines = [f"{users_frames(error)}error: {error}", *getattr(error, "__notes__", [])]
        sys.exit(printable("\n".join(lines)))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            lines = [f"error: Out of memory ({describe(error)}).", to_save_memory]
            sys.exit(printable("\n".join(lines + getattr(error, "__notes__", []))))
        if secrets.SEEN:
            sys.exit(printable(traceback.format_exc()))
        raise


def is_out_of_memory(error: Exception) -> bool:
    """torch, which not every command imports, has a class for it on a GPU but not on the CPU."""
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (MemoryError, on_gpu)) or "DefaultCPUAllocator: " in str(error)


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


def say(text: str, file: TextIO | None = None) -> None:
    """Print above the progress bar, if there is one. Under torchrun, rank 0 speaks for all."""
    bars = sys.modules.get("tqdm")
    if os.environ.get("RANK", "0") == "0":
        with bars.tqdm.external_write_mode(file) if bars else nullcontext():
            print(printable(text), file=file, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def writing(path: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        is_other = isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT)
        hint = "" if is_other else " Is the disk full?"
        raise UserError(f"Cannot write {path} ({describe(error)}).{hint}") from None


def describe(error: BaseException) -> str:
    """An exception on one line, for quoting in a UserError."""
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}")


def printable(text: str) -> str:
    """Somebody else's text, without secrets and with control characters spelled out."""
    text = secrets.masked(text)
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is needed but cannot be imported ({error}).\n"
            f'In the plainrl checkout, run: pip install -e ".[{extra}]"'
        ) from None


def import_builtin(module: str) -> ModuleType:
    """`envs` or one of its modules. Beside a copied script, that is absent or is the user's own."""
    try:
        found = importlib.import_module(module)
        if module != "envs" or hasattr(found, "CONTROL_TASKS"):  # theirs may hold copies of ours
            return found
        why = "another package has that name"
    except Exception as error:  # a user's own package may raise anything
        why = describe(error)
    raise UserError(f"{module} of plainrl's built-in tasks cannot be imported ({why}).")


def import_user_module(module: str) -> ModuleType:
    """Import a module named on the command line, looking in the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except (ImportError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(
            f"Cannot import {module!r} ({describe(error)}).\n"
            "Name a module that is installed or in the current folder, without .py."
        ) from error
