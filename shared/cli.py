"""The command line: flags from a script's Args, and mistakes reported without a traceback."""

import ast
import dataclasses
import io
import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar, get_type_hints

import torch
import tyro

from shared.config import PER_CALL, flag, read_config, same_env
from shared.errors import UserError, require
from shared.pretrained import inherited_defaults

A = TypeVar("A")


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


def check_ranges(args: Any) -> None:
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        for option in (hint, *getattr(hint, "__args__", ())):  # `Count | None` has two
            for limits in getattr(option, "__metadata__", ()):
                if isinstance(limits, Range) and value is not None:
                    fits = limits.low <= value <= limits.high
                    require(fits, f"{flag(name)} must be {limits.words}, not {value}.")


def parse_args(args_type: type[A], argv: list[str] | None = None) -> A:
    """With --resume or --eval, the run's own settings take the place of the defaults.

    With --init-from, those that describe the policy and its environment do.
    """
    about = (sys.modules[args_type.__module__].__doc__ or "").partition("\n")[0]
    args: Any = tyro.cli(args_type, args=argv, description=about)
    require(not (args.resume and args.eval), "Use --resume or --eval, not both.")
    for name in ("video", "save_demos"):
        require(args.eval or not vars(args).get(name), f"{flag(name)} needs --eval and --run-dir.")
    if args.resume or args.eval:
        config = read_config(args)
        saved = {name: config[name] for name in vars(args).keys() & config.keys() - PER_CALL}
        if not torch.cuda.is_available():  # the run may have come from a machine with a GPU
            saved.pop("device", None)
        saved |= {k: tuple(x) for k, x in saved.items() if isinstance(getattr(args, k), tuple)}
        args = tyro.cli(args_type, args=argv, default=dataclasses.replace(args, **saved))
        args.env_kwargs = config.get("env_kwargs", {}) | args.env_kwargs
    elif getattr(args, "init_from", None):
        usual = args_type(init_from=args.init_from)  # type: ignore[call-arg]
        defaults: Any = dataclasses.replace(usual, **inherited_defaults(usual))  # type: ignore[type-var]
        given, args = args.env_kwargs, tyro.cli(args_type, args=argv, default=defaults)
        require(args.env, f"{args.init_from} was cloned without an environment. Pass --env.")
        args.env_kwargs = defaults.env_kwargs | given if same_env(args.env, defaults.env) else given
    check_ranges(args)
    return args


def launch(main: Callable[[A], object], args_type: type[A]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(parse_args(args_type))
    except UserError as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt:
        sys.exit(130)
