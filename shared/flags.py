"""The kinds of value that flags take, and the checks on them. The env clients use these too."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import tyro

from shared.errors import UserError, require, warn
from shared.storage.secrets import parse_value, words_without_secrets

T = TypeVar("T")

# A flag defines its run, and cannot change under --resume or --eval, unless it is one of these:
Adjustable = Annotated[T, "adjustable"]  # defaults to the run's own value
PerCall = Annotated[T, "adjustable", "per call"]  # belongs to one command, and is not remembered
Movable = Annotated[T, "adjustable", "path"]  # names files, whose contents the checkpoint verifies


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flags(args_type: type[T], argv: list[str] | None = None, about: str | None = None) -> T:
    argv = sys.argv[1:] if argv is None else argv
    try:
        return tyro.cli(args_type, args=argv, console_outputs=False)
    except SystemExit:  # tyro's message would fold a secret over lines, where no mask finds it
        tyro.cli(args_type, args=words_without_secrets(argv), description=about)
        raise UserError("A flag cannot take the secret that it was given.") from None


def is_remote(env: object) -> bool:
    return str(env).lower() == "remote"


def same_env(one: object, other: object) -> bool:
    """Hopper is Hopper-v5. It is the checkpoint that knows the version."""
    return len({re.sub(r"-v\d+$", "", str(env).lower()) for env in (one, other)}) == 1


def warn_if_changed(given: object, name: str, when: str) -> None:
    if getattr(given, name, None) != getattr(type(given), name, None):
        warn(f"{flag(name)} has no effect {when}.")


def parse_kwargs(words: list[str]) -> dict[str, Any]:
    kwargs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.isidentifier():
            kwargs[key] = parse_value(value)
            is_broken = kwargs[key] == value and value.startswith(tuple("([{"))
            require(not is_broken, f"Cannot read the option {key} as JSON or a Python value.")
        elif isinstance(whole := parse_value(word), dict):
            kwargs.update(whole)
        else:
            raise UserError(f"Options are key=value pairs or a JSON object, not {key[:12]!r}...")
    return kwargs


Kwargs = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="KEY=VALUE ...",
        instance_from_str=parse_kwargs,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda kwargs: [json.dumps(kwargs)],
    ),
]


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a numeric flag allows, and how to say so."""

    low: float
    high: float
    words: str


Count = Annotated[int, Range(1, math.inf, "at least 1")]
Limit: Any = Count | None  # None until the task's own is filled in, and a number from then on
Whole = Annotated[int, Range(0, math.inf, "0 or more")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "above 0")]
Weight = Annotated[float, Range(0, sys.float_info.max, "0 or more")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Port = Annotated[int, Range(0, 65535, "between 0 and 65535")]
Seconds = Annotated[float, Range(math.ulp(0), 1e6, "above 0 and at most a million")]


def marks(hint: Any) -> Iterator[Any]:
    """What is annotated anywhere in a type, such as the Range in `Adjustable[Count | None]`."""
    yield from getattr(hint, "__metadata__", ())
    for inner in get_args(hint):
        yield from marks(inner)


def flag_types(args: object) -> dict[str, Any]:
    return get_type_hints(type(args), include_extras=True)


def marked(args: object, mark: str) -> set[str]:
    """The names of the flags that are "adjustable", "per call" or a "path"."""
    return {name for name, hint in flag_types(args).items() if mark in marks(hint)}


def check_ranges(args: object) -> None:
    for name, hint in flag_types(args).items():
        value = getattr(args, name, None)
        for limits in marks(hint):
            if isinstance(limits, Range) and value is not None:
                values = value if isinstance(value, list) else [value]
                fits = all(limits.low <= x <= limits.high for x in values)
                require(fits, f"{flag(name)} must be {limits.words}, not {value}.")
