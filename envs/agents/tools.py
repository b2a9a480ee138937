"""Typed Python functions as tools, and the ReAct format in which a model calls them."""

import inspect
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin, get_type_hints

Messages = list[dict[str, Any]]
Reset = tuple[Messages, dict[str, Any]]
Step = tuple[Messages, float, bool, bool, dict[str, Any]]

OBSERVATION_CHARS = 3000
REACT = "Thought: your reasoning\nAction: a tool's name\nInput: its arguments as a JSON object"
KINDS = {str: "text", int: "integer", float: "number", bool: "true or false"}


class BadCall(Exception):
    """The model's mistake. It reads the message as its next observation."""


def cut(text: str, limit: int = OBSERVATION_CHARS) -> str:
    """At most `limit` characters. The middle goes, since a traceback's point is at its end."""
    text, gap = text.encode(errors="replace").decode(), "\n[...]\n"  # no lone surrogates
    keep = (limit - len(gap)) // 2
    return text if len(text) <= limit else text[:keep] + gap + text[-keep:]


def prompt(system: str, task: Any) -> Reset:
    return [{"role": "system", "content": system}, {"role": "user", "content": task}], {}


def observe(text: str, reward: float = 0.0) -> Step:
    """The episode goes on."""
    message = {"role": "user", "content": cut(f"Observation: {text}")}
    return [message], reward, False, False, {"success": False}


def finish(reward: float, success: bool, **info: Any) -> Step:
    return [], float(reward), True, False, {"success": success, **info}


def first_object(text: str) -> dict[str, Any]:
    """The JSON object at the first brace. What follows it is ignored."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
    raise BadCall("Cannot find a whole JSON object.")


def parse_react(reply: str) -> tuple[str, dict[str, Any]]:
    """The first action's tool and arguments. A model may go on to imagine further turns."""
    action = re.search(r"(?im)(?:^|(?<=[.!?] ))[ *]*Action\**:[ *`\"]*([\w-]+)", reply)
    if not action:
        raise BadCall(f"Cannot find an action. Reply in this form:\n{REACT}")
    turn = re.split(r"(?im)^\W*(?:Observation|Action)\**:", reply[action.end() :])[0]
    given = re.search(r"(?is)Input\**:[\s*]*(\S.*)", turn)
    return action[1], first_object(given[1]) if given else {}


def kind_of(hint: Any) -> str:
    return " or ".join(map(json.dumps, get_args(hint))) if get_args(hint) else KINDS[hint]


def convert(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type that the tool declares. 3 passes for "3", and "3" for 3."""
    if get_origin(hint) is Literal:
        for choice in get_args(hint):
            if str(choice).lower() == str(value).lower():
                return choice
    elif hint is bool:
        if isinstance(value, bool):
            return value
    elif type(value) in (str, int, float):
        if hint is str:
            return str(value).encode(errors="replace").decode()
        with suppress(ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) and hint(number) == number:
                return hint(number)
    raise BadCall(f"{name} must be {kind_of(hint)}.")


class Tools:
    """Each function's name, docstring and parameters are all that the model is told of it.

    Parameters are str, int, float, bool or a Literal. A function returns its observation.
    """

    def __init__(self, *functions: Callable[..., str]) -> None:
        self.functions = {function.__name__: function for function in functions}
        self.hints, lines = {}, []
        for name, function in self.functions.items():
            hints = get_type_hints(function)
            self.hints[name] = {p: hints.get(p) for p in inspect.signature(function).parameters}
            for parameter, hint in self.hints[name].items():
                if hint not in KINDS and get_origin(hint) is not Literal:
                    raise TypeError(f"{name}: {parameter} must be str, int, float, bool or Literal")
            listed = ", ".join(f"{p}: {kind_of(hint)}" for p, hint in self.hints[name].items())
            lines.append(f"{name}({listed}): {inspect.getdoc(function) or ''}")
        self.listing = "\n".join(lines)
        self.instructions = f"Tools:\n{self.listing}\nCall one tool a turn, in this form:\n{REACT}"

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self.functions:
            raise BadCall(f"There is no {name!r:.40}. Use one of: {', '.join(self.functions)}.")
        function, hints = self.functions[name], self.hints[name]
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise BadCall(f"{name} takes {', '.join(hints) or 'no arguments'}: {error}.") from None
        return function(**{key: convert(key, x, hints[key]) for key, x in arguments.items()})

    def react(self, reply: str) -> str:
        """Run the tool that a ReAct reply calls. Any error but the model's own is raised."""
        try:
            return self.call(*parse_react(reply))
        except BadCall as error:
            return f"Error: {error}"
