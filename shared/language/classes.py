"""From `--env` to environment classes and their options, in a trainer or in a server."""

import difflib
import hashlib
import importlib
import inspect
import json
from pathlib import Path
from typing import Any

from shared.errors import UserError, import_user_module, require

LIMITS = {"max_new_tokens": 256, "max_turns": 8}  # where neither a flag nor the task says


def find(name: str, flag: str) -> Any:
    """What `module:name` names."""
    module, colon, attribute = name.partition(":")
    require(colon, f"{flag} takes module:name, such as my_task:reward, not {name!r}.")
    found = getattr(import_user_module(module), attribute, None)
    require(callable(found), f"{flag} {name}: {module} has no function or class {attribute!r}.")
    return found


def find_class(name: str) -> Any:
    if ":" in name:
        return find(name, "--env")
    try:
        built_in = importlib.import_module("envs").LANGUAGE_TASKS
    except (ImportError, AttributeError):
        raise UserError(
            f"--env {name}: the built-in tasks are in plainrl's envs/, which cannot be imported "
            "here.\nUse --env module:Class or --data FILE."
        ) from None
    nearest = difflib.get_close_matches(name.lower(), built_in, n=1, cutoff=0)[0]
    require(nearest == name.lower(), f"No task {name!r}. Did you mean {nearest}, or module:Class?")
    module, _, attribute = built_in[nearest].partition(":")
    return getattr(importlib.import_module(module), attribute)


def class_options(args: Any, split: str) -> dict[str, dict[str, Any]]:
    """Each class gets the options that it accepts. One that no class accepts is an error."""
    data = args.data if split == "train" else args.eval_data or args.data
    given = {**args.env_kwargs, **({"data": data} if data else {})}
    options, unused = {}, set(given)
    for name in args.env:
        env_class = find_class(name)
        signature = inspect.signature(env_class)
        offered = {"split": split, **({"holdout": 0} if args.eval_data else {}), **given}
        kwargs = {k: v for k, v in offered.items() if k in signature.parameters}
        if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            kwargs |= given
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise UserError(f"Cannot create {name}: {error}. Check --env-kwargs.") from error
        if not inspect.isroutine(env_class):
            try:
                inspect.signature(env_class.reset).bind(None, seed=0)
                inspect.signature(env_class.step).bind(None, "reply")
            except (AttributeError, TypeError) as error:
                raise UserError(f"{name} needs reset(*, seed) and step(reply): {error}.") from error
        unused -= kwargs.keys()
        options[name] = kwargs
    require(not unused, f"{', '.join(args.env)} has no option {', '.join(sorted(unused))}.")
    return options


def limits_of(env_class: Any) -> dict[str, int]:
    limits = {name: getattr(env_class, name, default) for name, default in LIMITS.items()}
    for name, value in limits.items():
        require(isinstance(value, int), f"A task's {name} must be a number.")
    return limits


def data_identity(data: str | None) -> str:
    """Changes if the data does."""
    content = Path(data).read_bytes() if data and Path(data).is_file() else b""
    return hashlib.sha256(content).hexdigest() if content else Path(data or "").name


def catalogue(args: Any) -> dict[str, Any]:
    """All that a trainer needs to know of its classes. A server sends this in place of them."""
    classes = {name: find_class(name) for name in args.env}
    splits = all("split" in inspect.signature(x).parameters for x in classes.values())
    splits = splits and args.env_kwargs.get("holdout") != 0  # the agents then hold nothing out
    whole = args.data or args.env_kwargs.get("holdout") == 0
    return {
        "limits": {name: limits_of(env_class) for name, env_class in classes.items()},
        "options": json.dumps(args.env_kwargs, sort_keys=True),
        "data": data_identity(args.data),
        "eval_data": data_identity(args.eval_data),
        "held_out": bool(splits or args.eval_data or not whole),
    }
