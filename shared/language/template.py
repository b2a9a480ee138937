"""A model's chat template: rendering messages, and reading tool calls as it writes them."""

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
from shared.text_envs.messages import Message, images_of, parts_of, text_of, tidy

Options = dict[str, Any]  # a problem's system_prompt, tools, template_kwargs and stop

REPLY = "REPLY7f3a9c"  # stands in for a text, to find out what a template writes around it
QUESTION = tidy([{"role": "user", "content": "?"}])
PLAIN_TEMPLATE = (  # for base models, which ship none
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
PROBE = {"name": "get_tide", "arguments": {"port": "Le Havre"}}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def response_template(opening: str, closing: str, content: str = "json", **options: Any) -> Any:
    """A call lies between two patterns. It is an object with a name, unless `opening` has that."""
    call = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    call |= {"content": content, "content_args": options}
    call["transform"] = NAMED if "<name>" in opening else NAMED | {"function": "{content}"}
    return {"start_anchor": "\0", "fields": {"tool_calls": call, "content": {"content": "text"}}}


# transformers parses tool calls, given a response template. Few tokenizers ship one.
FORMATS = {
    "Hermes, as in Qwen2.5 and Qwen3": response_template("<tool_call>", "</tool_call>"),
    "Qwen3-Coder, Qwen3.5 and Nemotron": response_template(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</function>\s*</tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM": response_template(
        r"<tool_call>(?P<name>[\w.-]+)\s*(?=<)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "Llama 3": response_template(
        r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        r"\}\s*(?:<\|eo[tm]_id\|>|\Z)",
    ),
    "Gemma 4": response_template(
        r"<\|tool_call>call:(?P<name>[\w.-]+)(?=\{)",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    "Harmony, as in gpt-oss": response_template(
        r"to=functions\.(?P<name>[\w.-]+)(?=[ <]).{0,60}?<\|message\|>", r"<\|call\|>"
    ),
    "Mistral": response_template(
        r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>"
    ),
}


@functools.cache
def variables(template: str) -> set[str]:
    """The names that a template looks up, such as `tools` but not `message.tools`."""
    pairs = itertools.pairwise(jinja2.Environment().lex(template))
    return {text for (*_, before), (_, kind, text) in pairs if kind == "name" and before != "."}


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
        sources = source.values() if isinstance(source, dict) else [source]
        return any(variable in variables(x) for x in sources)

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
        shown = self.as_text([m if self.vision else m | {"content": text_of(m)} for m in messages])
        for call in (call for message in shown for call in message.get("tool_calls") or ()):
            with suppress(KeyError, TypeError, ValueError):  # OpenAI's are JSON text
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        kwargs = {"tools": self.as_text(options["tools"])} if options.get("tools") else {}
        kwargs |= options.get("template_kwargs", {})
        try:
            return self.processor.apply_chat_template(
                shown, tokenize=False, add_generation_prompt=generation, **kwargs
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"The chat template refuses the roles {roles}: {error}") from error

    def check_shown_once(self, write: Callable, messages: list[Message], case: Any) -> None:
        """Some templates drop a message, or repeat it. `write` is tried on marks, to find out.

        That is done once for each sequence of roles and each `case`, which is whatever else counts.
        """
        roles = [message["role"] for message in messages]
        marks = {i: f"MARK7f3a{i}x" for i, m in enumerate(messages) if text_of(m).strip()}
        shape = repr((case, roles, marks, ["tool_calls" in message for message in messages]))
        if shape in self.checked:
            return
        marked = list(messages)
        for i, mark in marks.items():
            marked[i] = marked[i] | {"content": parts_of(mark)}
        text = write(marked)
        for i, mark in marks.items():
            require(
                text.count(mark) == 1,
                f"The chat template {'repeats' if mark in text else 'drops'} the {roles[i]} "
                f"message of {', '.join(roles)}. Use other roles or models.",
            )
        self.checked.add(shape)

    def render(self, messages: list[Message], generation: bool = True, options: Any = None) -> str:
        """With `generation`, the text ends with the opening of the assistant's next turn."""
        options = options or {}
        require(self.vision or not images_of(messages), "Images need a vision-language --model.")
        for name in options.get("template_kwargs", ()):
            require(self.reads(name), f"The chat template has no option {name}.")
        require(
            not options.get("tools") or self.reads("tools"),
            "The chat template shows the model no tools. Use a model that was made to call them.",
        )
        if any(m.get("tool_calls") for m in messages) and not self.around_call([], options):
            messages = list(map(with_calls_as_text, messages))
        case = generation, bool(options.get("tools")), options.get("template_kwargs")
        self.check_shown_once(lambda x: self.apply(x, options, generation), messages, case)
        return self.apply(messages, options, generation)

    def after_reply(self, messages: list[Message], generation: bool, options: Any = None) -> str:
        """What the template writes from the end of a reply on.

        Cutting at a stand-in also works where a template rewrites earlier turns, as Qwen3's does.
        """
        earlier = QUESTION + tidy([{"role": "assistant", "content": REPLY}])
        return self.render(earlier + messages, generation, options).partition(REPLY)[2]

    def around_call(self, results: list[Message], options: Options) -> tuple[str, str] | None:
        """What follows a call's last argument: alone, and with these results and the next prompt.

        Some templates show a result only after its call. None for one that shows no calls.
        """
        names = [m.get("name") or "tool" for m in results if m["role"] == "tool"] or ["tool"]
        call = calling([{"name": name, "arguments": {"x": REPLY}} for name in names])
        ids = iter(x["id"] for x in call["tool_calls"])
        results = [m | {"tool_call_id": next(ids)} if m["role"] == "tool" else m for m in results]
        alone, calls = "", call["tool_calls"]
        for tried in (calls, calls[:1]):  # some templates take one call at a time
            with suppress(UserError):
                call["tool_calls"] = tried
                alone = self.apply([*QUESTION, call], options, False)
                break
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

    @functools.cached_property
    def call_format(self) -> Any:
        """The tokenizer's own, or the first of FORMATS that reads back a trial call, or None."""
        try:
            trial = self.spoken(calling([PROBE]), {})
        except UserError:
            return None
        fitting = (x for x in FORMATS.values() if self.read_calls(trial, x, []) == [PROBE])
        return getattr(self.tokenizer, "response_template", None) or next(fitting, None)

    def read_calls(self, text: str, call_format: Any, tools: list) -> list[dict[str, Any]]:
        """What cannot be read is one call with no name, so that the model can be told."""
        with suppress(Exception):  # the text is the model's, and each parser fails in its own way
            parsed = self.tokenizer.parse_response(text, call_format, prefix="", tools=tools)
            calls = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [{"name": x["name"], "arguments": x.get("arguments") or {}} for x in calls]
            if all(type(x["name"]) is str and type(x["arguments"]) is dict for x in calls):
                return calls
        return [{"name": "", "arguments": {}}]
