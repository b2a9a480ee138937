"""Keeping passwords and keys out of all that is recorded or shown. docs/runs.md has the rules."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

HIDDEN = "<hidden>"
# Matched against the end of a name in snake_case. Keys into data and special tokens are no secrets.
SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|credentials?|authorization|cookie"
    r"|(api|access|auth)(key|token)|(^|_)(key|token|auth|pass|pwd))$"
)
PLAIN_NAME = re.compile(
    r"(^|_)((obs|observation|state|image|info|goal|action|answer|question|prompt|reward)_key"
    r"|(bos|eos|pad|unk|sep|cls|mask|image|video|stop|start|end)_token)$"
)
SECRET_TEXT = re.compile(
    r"(?:(?<=://)|^(?=\S+@[\w.-]+:\d))[^/\s]+(?=@)"  # the user and password in an address
    r"|\b(?:sk-|hf_|ghp_)[\w-]{20,}|(?<=^Bearer )\S+"  # tokens of well-known forms
)
URL = re.compile(r"(\w+://[^/?#\s]*)([^?#\s]*)(\S*)")  # the server, the path and the query
SHORTEST = 4  # characters; masking a shorter value wherever it occurs would garble other text

SEEN: set[str] = set()  # the secrets that this process has met


def parse_value(text: str) -> Any:
    """A word of the command line as JSON or Python, so false and False both work. Else as text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(re.sub(r"(?<![\w'\"])inf(?![\w'\"])", "1e999", text))
        return json.loads(json.dumps(value))  # as config.json will give it back
    return text


def hide(secret: Any) -> str:
    if isinstance(secret, dict | list | tuple):
        for part in secret.values() if isinstance(secret, dict) else secret:
            hide(part)
    elif len(str(secret)) >= SHORTEST and HIDDEN not in str(secret):
        SEEN.update([str(secret), repr(secret).strip("'\"")])
    return HIDDEN


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(SECRET_NAME.search(words)) and not PLAIN_NAME.search(words)


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of a JSON value with HIDDEN for each secret. `masked` knows those from then on."""
    if is_secret_name(name) and value and value is not True:
        return hide(value)
    if isinstance(value, dict):
        return {key: without_secrets(x, str(key)) for key, x in value.items()}
    if isinstance(value, list):
        return [without_secrets(x, name) for x in value]
    if not isinstance(value, str):
        return value
    for found in SECRET_TEXT.findall(value):
        hide(found.split(":", 1)[-1])  # a password is also quoted without its user
    value = SECRET_TEXT.sub(lambda found: hide(found[0]), value)
    if not (url := URL.fullmatch(value)):
        return value
    # A token may be any part of a sampler's path. In other paths it is a long word with a digit.
    token = r"(?<=/)(?!v1\b)[^/]+" if name == "sampler_urls" else r"(?=[\w-]*\d)[\w-]{20,}"
    path = re.sub(token, lambda found: hide(found[0]), url[2])
    return url[1] + path + re.sub(r"(?<==)[^&]+", lambda found: hide(found[0]), url[3])


def words_without_secrets(words: Iterable[str]) -> list[str]:
    """The same for a command line, whose words may be --flag=value, key=value or JSON."""
    kept, flag = [], ""
    for word in words:
        start = ""
        if word.startswith("--"):
            given, equals, word = word.partition("=")
            start, flag = given + equals, given[2:].replace("-", "_")
        key, equals, text = word.partition("=")
        if not (equals and key.isidentifier()):
            key, equals, text = "", "", word
        value = parse_value(text)
        clean = without_secrets(value, key or flag)
        if clean != value:
            text = clean if isinstance(clean, str) else json.dumps(clean)
        kept.append(start + key + equals + text)
    return kept


def masked(text: str) -> str:
    for secret in sorted(SEEN, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
