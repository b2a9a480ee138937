"""The agents' problems: loading them once, holding some out, and picking one by seed."""

import ast
import functools
import hashlib
import io
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from PIL import Image

from shared.errors import UserError, describe, require
from shared.text_envs.tables import Row

T = TypeVar("T")
P = ParamSpec("P")


def once(load: Callable[P, T]) -> Callable[P, T]:
    """Share a loader's result among all instances in a process, until a file it names changes."""
    results: dict[Any, T] = {}
    lock = threading.Lock()  # a batch's instances all start at the same moment

    @functools.wraps(load)
    def shared(*args: P.args, **kwargs: P.kwargs) -> T:
        values = [*args, *kwargs.values()]
        files = [x for x in values if isinstance(x, str) and os.path.exists(x)]
        key = repr((args, kwargs, [(os.path.abspath(x), os.stat(x).st_mtime_ns) for x in files]))
        with lock:
            if key not in results:
                results[key] = load(*args, **kwargs)
            return results[key]

    return shared


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plainrl")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    return folder


def take_split(
    problems: Sequence[T], key: Callable[[T], str], split: str, holdout: float
) -> list[T]:
    """One split's problems, shuffled. Those with equal keys fall in the same split.

    Validation gets the share `holdout` of the keys. At 0, either split gets them all.
    """
    require(
        type(holdout) in (int, float) and 0 <= holdout < 1,
        f"holdout must be at least 0 and below 1, not {holdout!r}.",
    )
    keys = [hashlib.sha256(ascii(key(problem)).encode()).digest() for problem in problems]
    held = set(sorted(set(keys))[: math.ceil(holdout * len(set(keys)))])
    order = sorted(range(len(keys)), key=lambda i: hashlib.sha256(keys[i] + b"%d" % i).digest())
    mine = [problems[i] for i in order if not holdout or (keys[i] in held) == (split != "train")]
    require(mine, "Too few problems to hold some out. Pass --eval-data, or --env-kwargs holdout=0.")
    return mine


def pick(problems: Sequence[T], seed: int) -> T:
    """Seeds count up, so every problem comes once before any comes again."""
    return problems[seed % len(problems)]


def names_of(option: Any) -> list[str]:
    """An option that lists names, as a list or with commas between them."""
    listed = option if isinstance(option, list | tuple) else str(option).split(",")
    return [str(name).strip() for name in listed if str(name).strip()]


def cell(row: Row, *names: str, default: Any = None) -> Any:
    """The first of these columns that the row fills. Without a default, one must be."""
    for name in names:
        value = row.get(name)
        if value not in (None, "", []) and value == value:  # NaN is an empty cell
            return value
    missing = f"{row.where}: no {' or '.join(names)}. Its columns: {', '.join(row)[:200]}."
    require(default is not None, missing)
    return default


def nested(value: Any) -> Any:
    """A list or object, which CSV holds as JSON or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(value.strip())
    return value


def as_list(value: Any) -> list[Any]:
    value = nested(value)
    return value if isinstance(value, list) else [value]


class Question(str):
    """Text that knows where in its file it stands."""

    where = ""


def located(text: str, row: Row) -> Question:
    question = Question(text)
    question.where = row.where
    return question


def question_of(row: Row) -> str:
    """From text, or from the last user message of a chat in either common spelling."""
    question = cell(row, "question", "prompt", "messages", "problem")
    chat = nested(question)
    if not (isinstance(chat, list) and all(isinstance(message, dict) for message in chat)):
        return located(str(question).strip(), row)
    asked = [m for m in chat if m.get("role", m.get("from")) in ("user", "human")]
    text = asked[-1].get("content", asked[-1].get("value")) if asked else None
    require(isinstance(text, str), f"{row.where}: the messages have no text from the user.")
    return located(str(text).strip(), row)


def open_image(source: Any, where: str) -> Image.Image:
    """From a path, or from bytes as Parquet files hold them."""
    source = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
    if isinstance(source, Image.Image):
        return source
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return image.convert("RGB")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{where}: cannot open the image ({describe(error)[:200]}).") from error
