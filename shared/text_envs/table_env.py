"""`--data FILE`: a one-turn environment made from a table of questions and a reward function."""

import functools
import hashlib
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from shared.errors import UserError, describe, require
from shared.text_envs.contract import Task
from shared.text_envs.messages import Message, check_reward, images_of, tidy
from shared.text_envs.rewards import matches_answer
from shared.text_envs.tables import Row, read_rows
from shared.text_envs.tasks import Problems, find

PROMPT_COLUMNS = ("messages", "prompt", "question")


class Chat(Protocol):
    """What it takes to measure a prompt. shared.language.chat.Chat is one."""

    max_context: int

    def render(self, messages: list[Message]) -> str: ...

    def prompt(self, messages: list[Message], prefill: str) -> Any: ...


def attach(images: list[Any], messages: list[Message]) -> None:
    """Images fill the messages' empty image parts. The rest open the first user message."""
    left = list(images)
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = [dict(part) for part in message["content"]]
            for part in message["content"]:
                if left and {key for key, value in part.items() if value} == {"type"}:
                    part["image"] = left.pop(0)
    if left:
        first = next((m for m in messages if m.get("role") == "user"), messages[-1])
        own = first["content"]
        own = [{"type": "text", "text": own}] if isinstance(own, str) else own
        first["content"] = [{"type": "image", "image": image} for image in left] + own


def messages_of(row: Row, folder: Path) -> list[Message]:
    """A row's prompt. Images are found relative to `folder`, the data file's."""

    def find(image: Any) -> Any:
        if isinstance(image, dict):  # as the datasets library writes them to Parquet
            return Image.open(io.BytesIO(image["bytes"])) if image.get("bytes") else image["path"]
        return str(folder / image) if isinstance(image, str) and "://" not in image else image

    column = next((name for name in PROMPT_COLUMNS if row.get(name) not in (None, "")), None)
    require(column, f"no question, prompt or messages. Its columns: {', '.join(row)}.")
    prompt = row[str(column)]
    if isinstance(prompt, str) and (column == "messages" or re.match(r'\[\s*\{\s*"', prompt)):
        prompt = json.loads(prompt)
    if isinstance(prompt, str | int | float):
        prompt = [{"role": "user", "content": str(prompt)}]
    require(isinstance(prompt, list) and prompt, f"{column} must be text or a list of messages.")
    messages = [{k.lower(): v for k, v in m.items() if v is not None} for m in prompt]
    images = row.get("images") or row.get("image") or []
    attach(images if isinstance(images, list) else [images], messages)
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = [
                {k: find(v) if k in ("image", "path") else v for k, v in part.items()}
                for part in message["content"]
            ]
    messages = tidy(messages)
    require(messages[-1]["role"] != "assistant", "the messages end with the assistant's answer.")
    return messages


def load_problems(file: str, chat: Chat, prefill: str, needs_answer: bool) -> list[Row]:
    """Read a file and check every row, so that no mistake waits until mid-run to show."""
    rows = read_rows(file, PROMPT_COLUMNS)
    for row in rows:
        try:
            messages = messages_of(row, Path(file).parent)
            require(
                not needs_answer or repr(row.get("answer")) not in ("None", "''", "[]", "nan"),
                "no answer for the default reward to check. Add one, or pass --reward.",
            )
            # A token covers at least a byte, so most rows need no encoding to be known to fit.
            size = len(chat.render(messages).encode() + prefill.encode()) + 8
            if size >= chat.max_context or images_of(messages):
                length = len(chat.prompt(messages, prefill).tokens)
                require(
                    length < chat.max_context,
                    f"the prompt has {length} tokens, and the context holds {chat.max_context}. "
                    "Shorten it, or see --max-context.",
                )
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
        except (AttributeError, KeyError, OSError, ValueError) as error:
            raise UserError(f"{row.where}: unreadable prompt ({describe(error)}).") from error
    return rows


@functools.lru_cache(maxsize=4)
def epoch_order(first_seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([first_seed, epoch]).permutation(size)


class TableEnv:
    """Counting seeds up from `first_seed` visits every row once before any comes again."""

    max_turns = 1

    def __init__(self, file: str, rows: list[Row], reward: Callable, first_seed: int) -> None:
        self.folder, self.rows = Path(file).parent, rows
        self.reward, self.first_seed = reward, first_seed

    def reset(self, *, seed: int) -> tuple[list[Message], dict[str, Any]]:
        epoch, index = divmod(seed - self.first_seed, len(self.rows))
        self.row = self.rows[epoch_order(self.first_seed, epoch, len(self.rows))[index]]
        return messages_of(self.row, self.folder), {}

    def step(self, reply: str) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        where = self.row.where
        try:
            reward = self.reward(reply, Row(self.row, where))
        except Exception as error:
            raise UserError(f"{where}: the reward function raised {describe(error)}") from error
        reward = check_reward(reward, f"{where}: the reward function")
        info = {"success": reward == 1} if self.reward is matches_answer else {}
        return [], reward, True, False, info


def table_problems(
    file: str, split: str, reward: str | None, first_seed: int, chat: Chat, prefill: str
) -> Problems:
    """`reward` is module:function, or None for the default one."""
    function = find(reward, "--reward") if reward else matches_answer
    rows = load_problems(file, chat, prefill, needs_answer=not reward)
    task = Task("data", split, functools.partial(TableEnv, file, rows, function, first_seed))
    return Problems([task], first_seed, len(rows), hashlib.sha256(ascii(rows).encode()).hexdigest())
