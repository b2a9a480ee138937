"""Reading tool calls out of a reply, in the format that the model's own chat template writes.

transformers parses them, given a response template. Few tokenizers ship one, so the first of
FORMATS that reads back a call written by the chat template stands in.
"""

from contextlib import suppress
from typing import Any

PROBE = {"name": "get_tide", "arguments": {"port": "Le Havre"}}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def response_template(opening: str, closing: str, content: str = "json", **options: Any) -> Any:
    """A call lies between two patterns. It is an object with a name, unless `opening` has that."""
    call = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    call |= {"content": content, "content_args": options}
    call["transform"] = NAMED if "<name>" in opening else NAMED | {"function": "{content}"}
    return {"start_anchor": "\0", "fields": {"tool_calls": call, "content": {"content": "text"}}}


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


def read_calls(tokenizer: Any, template: Any, text: str, tools: list) -> list[dict[str, Any]]:
    """What cannot be read is one call with no name, so that the model can be told."""
    with suppress(Exception):  # the text is the model's, and each parser fails in its own way
        parsed = tokenizer.parse_response(text, template, prefix="", tools=tools)
        calls = [call["function"] for call in parsed.get("tool_calls") or ()]
        calls = [{"name": x["name"], "arguments": x.get("arguments") or {}} for x in calls]
        if all(type(x["name"]) is str and type(x["arguments"]) is dict for x in calls):
            return calls
    return [{"name": "", "arguments": {}}]


def find_format(tokenizer: Any, probe_text: str) -> Any:
    """`probe_text` is the reply that makes the call PROBE. Returns a response template, or None."""
    if own := getattr(tokenizer, "response_template", None):
        return own
    fitting = (x for x in FORMATS.values() if read_calls(tokenizer, x, probe_text, []) == [PROBE])
    return next(fitting, None)
