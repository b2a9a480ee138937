"""A model's chat template: rendering messages by it, and finding out by trial what it writes."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jinja2

from shared.errors import UserError, require
from shared.text_envs.messages import Message, images_of, text_of, tidy

Options = dict[str, Any]  # a problem's system_prompt, tools, template_kwargs and stop

REPLY = "REPLY7f3a9c"  # stands in for a text, to find out what a template writes around it
QUESTION = tidy([{"role": "user", "content": "?"}])
PLAIN_TEMPLATE = (  # for base models, which ship none
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


@functools.cache
def variables(template: str) -> set[str]:
    """The names that a template looks up, such as `tools` but not `message.tools`."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    return {
        text
        for (_, before), (kind, text) in itertools.pairwise(tokens)
        if kind == "name" and before != "."
    }


def calling(calls: Sequence[dict[str, Any]]) -> Message:
    """An assistant's message that makes these calls. Some templates want ids of nine digits."""
    listed = [{"id": f"{i:09}", "type": "function", "function": x} for i, x in enumerate(calls)]
    return {"role": "assistant", "content": [], "tool_calls": listed}


def with_calls_as_text(message: Message) -> Message:
    """For a template that would leave an assistant's calls out."""
    calls = [json.dumps(x.get("function", x)) for x in message.get("tool_calls") or ()]
    return message | {"content": message["content"] + [{"type": "text", "text": x} for x in calls]}


class Template:
    """Takes messages that `tidy` has been over."""

    def __init__(self, processor: Any, vision: bool) -> None:
        self.processor, self.vision = processor, vision
        self.tokenizer = getattr(processor, "tokenizer", processor)
        added = self.tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.checked: set[str] = set()  # the shapes of conversation that are known to come through

    def reads(self, variable: str) -> bool:
        source = self.processor.chat_template  # a dict, for a model that has several
        return any(
            variable in variables(x)
            for x in (source.values() if isinstance(source, dict) else [source])
        )

    def as_text(self, value: Any) -> Any:
        """Break special-token strings with a zero-width space, so that they stay text."""
        if isinstance(value, list):
            return [self.as_text(x) for x in value]
        if isinstance(value, dict):
            return {key: self.as_text(x) for key, x in value.items()}
        if not isinstance(value, str):
            return value
        return self.special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", value)

    def apply(self, messages: list[Message], options: Options, generation: bool) -> str:
        shown = [m if self.vision else m | {"content": text_of(m)} for m in messages]
        shown = self.as_text(shown)  # a copy
        for call in (call for message in shown for call in message.get("tool_calls") or ()):
            with suppress(KeyError, TypeError, ValueError):  # OpenAI's are JSON text
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        tools = {"tools": self.as_text(options["tools"])} if options.get("tools") else {}
        try:
            return self.processor.apply_chat_template(
                shown,
                tokenize=False,
                add_generation_prompt=generation,
                **tools | options.get("template_kwargs", {}),
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"The chat template refuses the roles {roles}: {error}") from error

    def once_each(
        self, write: Callable, messages: list[Message], options: Options, *more: Any
    ) -> str:
        """`write(messages, options, *more)`, after making sure that it shows each message once."""
        parts = [(m["role"], "tool_calls" in m, bool(text_of(m).strip())) for m in messages]
        used = bool(options.get("tools")), options.get("template_kwargs")
        if (shape := repr((write.__name__, parts, used, more))) not in self.checked:
            marks = {i: f"MARK7f3a{i}x" for i, (*_, has_text) in enumerate(parts) if has_text}
            marked = [
                m | {"content": [{"type": "text", "text": marks[i]}]} if i in marks else m
                for i, m in enumerate(messages)
            ]
            text = write(marked, options, *more)
            for i, mark in marks.items():
                require(
                    text.count(mark) == 1,
                    f"The chat template {'repeats' if mark in text else 'drops'} the {parts[i][0]} "
                    f"message of {', '.join(x[0] for x in parts)}. Use other roles or models.",
                )
            self.checked.add(shape)
        return write(messages, options, *more)

    def check_options(self, options: Options) -> None:
        for name in options.get("template_kwargs", ()):
            require(self.reads(name), f"The chat template has no option {name}.")
        require(
            not options.get("tools") or self.reads("tools"),
            "The chat template shows the model no tools. Use a model that was made to call them.",
        )

    def render(
        self, messages: list[Message], add_generation_prompt: bool = True, options: Any = None
    ) -> str:
        require(self.vision or not images_of(messages), "Images need a vision-language --model.")
        self.check_options(options or {})
        if any(m.get("tool_calls") for m in messages) and not self.around_call([], options or {}):
            messages = list(map(with_calls_as_text, messages))
        return self.once_each(self.apply, messages, options or {}, add_generation_prompt)

    def after_reply(
        self, messages: list[Message], add_generation_prompt: bool = True, options: Any = None
    ) -> str:
        """What the template writes from the end of a reply on.

        Cutting at a stand-in also works where a template rewrites earlier turns, as Qwen3's does.
        """
        earlier = QUESTION + tidy([{"role": "assistant", "content": REPLY}])
        return self.render(earlier + messages, add_generation_prompt, options).partition(REPLY)[2]

    def around_call(self, results: list[Message], options: Options) -> tuple[str, str] | None:
        """What follows a call's last argument: alone, and with these results and the next prompt.

        Some templates show a result only after its call. None for one that shows no calls.
        """
        names = [m.get("name") or "tool" for m in results if m["role"] == "tool"] or ["tool"]
        call = calling([{"name": name, "arguments": {"x": REPLY}} for name in names])
        ids = iter(x["id"] for x in call["tool_calls"])
        results = [m | {"tool_call_id": next(ids)} if m["role"] == "tool" else m for m in results]
        try:
            alone = self.apply([*QUESTION, call], options, False)
        except UserError:  # perhaps it takes one call at a time
            call["tool_calls"] = call["tool_calls"][:1]
            alone = ""
            with suppress(UserError):
                alone = self.apply([*QUESTION, call], options, False)
        if not (count := alone.count(REPLY)):
            return None
        followed = self.render([*QUESTION, call, *results], True, options) if results else alone
        return alone.rpartition(REPLY)[2], followed.split(REPLY, count)[-1]

    def spoken(self, message: Message, options: Options) -> str:
        """An assistant's message as the model would write it, with whatever closes its turn."""
        before = self.render(QUESTION, True, options)
        whole = self.render([*QUESTION, message], False, options)
        if whole.startswith(before) or message.get("tool_calls"):
            return whole[len(os.path.commonprefix([before, whole])) :]
        return self.as_text(text_of(message)) + self.after_reply([], False, options)
