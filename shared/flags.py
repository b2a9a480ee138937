"""The kinds of value that flags take, and the checks on them. The env clients use these too."""

import ast
import dataclasses
import json
import math
import re
import sys
from contextlib import suppress
from typing import Annotated, Any, get_type_hints

import tyro

from shared.errors import UserError, require


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(text: str) -> Any:
    """JSON or Python, so false and False both work. The result is what config.json gives back."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(re.sub(r"(?<![\w'\"])inf(?![\w'\"])", "1e999", text))
        return json.loads(json.dumps(value))
    require(not text.startswith(tuple("([{")), f"Cannot read {text!r} as JSON or a Python value.")
    return text


def parse_kwargs(words: list[str]) -> dict[str, Any]:
    kwargs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.isidentifier():
            kwargs[key] = parse_value(value)
        elif isinstance(whole := parse_value(word), dict):
            kwargs.update(whole)
        else:
            raise UserError(f"Options are key=value pairs or a JSON object, not {word!r}.")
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
Whole = Annotated[int, Range(0, math.inf, "0 or more")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "above 0")]
Weight = Annotated[float, Range(0, sys.float_info.max, "0 or more")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Port = Annotated[int, Range(0, 65535, "between 0 and 65535")]
Seconds = Annotated[float, Range(math.ulp(0), 1e6, "above 0 and at most a million")]


def check_ranges(args: Any) -> None:
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        for option in (hint, *getattr(hint, "__args__", ())):  # `Count | None` has two
            for limits in getattr(option, "__metadata__", ()):
                if isinstance(limits, Range) and value is not None:
                    fits = limits.low <= value <= limits.high
                    require(fits, f"{flag(name)} must be {limits.words}, not {value}.")
