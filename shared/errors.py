"""Errors that end a script with a message instead of a traceback, and imports that raise them."""

import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class EnvironmentsGone(UserError):
    """The environments cannot go on, but the trainer's state is whole and worth saving."""


@contextmanager
def reported() -> Iterator[None]:
    """Around a command's main function: a mistake shows no frames but the user's own."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        from shared.tracebacks import users_frames

        lines = [f"{users_frames(error)}error: {error}", *getattr(error, "__notes__", [])]
        sys.exit(printable("\n".join(lines)))
    except KeyboardInterrupt:
        sys.exit(130)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def writing(path: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise UserError(f"Cannot write {path} ({describe(error)}). Is the disk full?") from None


def describe(error: BaseException) -> str:
    """An exception on one line, for quoting in a UserError."""
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}")


def printable(text: str) -> str:
    """Somebody else's text, with control characters spelled out so that they stay text."""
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
