"""`--data`: an environment made from a table of questions, reward functions and maybe tools."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from shared.errors import UserError, describe, require
from shared.text_envs import rows as layout
from shared.text_envs.contract import Task, checked_options
from shared.text_envs.messages import Message, ReplyText, images_of
from shared.text_envs.reward_functions import DEFAULT, RewardFunction, total_reward
from shared.text_envs.rows import COLUMNS, Columns, fields_of, messages_of
from shared.text_envs.tables import Row, read_rows
from shared.text_envs.tasks import DataFlags, Problems, find
from shared.text_envs.tools import run_tools, schema_of


class Chat(Protocol):
    """What it takes to measure a prompt. shared.language.chat.Chat is one."""

    max_context: int

    def opening(self, messages: list[Message], options: dict[str, Any]) -> str: ...

    def prompt(self, messages: list[Message], prefill: str, options: dict[str, Any]) -> Any: ...


def options_for(fields: dict[str, Any], tools: Sequence[Callable]) -> dict[str, Any]:
    """A row's options. Its `tools` may name some of --tools, and otherwise it has them all."""
    options, known = layout.options_of(fields), {tool.__name__: tool for tool in tools}
    listed = options.get("tools", list(known))
    listed = listed if isinstance(listed, list) else [listed]
    options["tools"] = [known.get(x, layout.decoded(x)) if type(x) is str else x for x in listed]
    unknown = [x for x in options["tools"] if isinstance(x, str)]
    require(not unknown, f"its tool {unknown!r:.80} is no JSON schema, and is not in --tools.")
    return checked_options(options)


class Measure:
    """Finds the prompts that are too long, while rendering few of the others."""

    def __init__(
        self, chat: Chat, prefill: str, folder: Path, columns: Columns, tools: list
    ) -> None:
        self.chat, self.prefill, self.folder = chat, prefill, folder
        self.columns, self.tools = columns, tools
        self.frames: dict[Any, int] = {}  # the template's own bytes, for each shape of prompt

    def excess(self, row: Row, fields: dict[str, Any]) -> int:
        """The prompt's tokens if they do not fit, and else 0."""
        messages, shape, size = layout.chat_of(fields.get("prompt", [])), None, 0
        is_plain = all(len(m) == 2 and type(m.get("content")) is str for m in messages)
        if is_plain and "images" not in fields:
            system = str(fields.get("system_prompt", ""))
            others = [fields.get(name) for name in ("tools", "template_kwargs", "stop")]
            shape = (*(m.get("role") for m in messages), bool(system), repr(others))
            size = len("".join([system, *(m["content"] for m in messages)]).encode())
            # A token covers at least a byte, so most rows need no encoding to be known to fit.
            if self.frames.get(shape, np.inf) + size < self.chat.max_context:
                return 0

        messages, options = (
            messages_of(row, self.folder, self.columns),
            options_for(fields, self.tools),
        )
        whole = len((self.chat.opening(messages, options) + self.prefill).encode()) + 8
        if shape:
            self.frames[shape] = max(self.frames.get(shape, 0), whole - size)
        if whole < self.chat.max_context and not images_of(messages):
            return 0
        length = len(self.chat.prompt(messages, self.prefill, options).tokens)
        return length if length >= self.chat.max_context else 0


def load_problems(
    file: str,
    chat: Chat,
    prefill: str,
    needs_answer: bool,
    flags: DataFlags | None = None,
    split: str = "train",
) -> list[Row]:
    """Read and check every row, so that no mistake waits until mid-run to show."""
    flags = flags or DataFlags()
    columns, tools = layout.columns_with(flags.columns), [find(x, "--tools") for x in flags.tools]
    rows = read_rows(file, columns["prompt"], split)
    for name, column in flags.columns.items():
        named = {name: (str(column).lower(),)}
        found = any(fields_of(row, named) for row in rows)
        require(found, f"{file} has no column {column}. Its columns: {', '.join(rows[0])}.")
    measure, kept, answers = Measure(chat, prefill, Path(file).parent, columns, tools), [], []
    for row in tqdm(rows, f"Checking {file}", unit=" rows", delay=1, mininterval=1):
        try:
            length = measure.excess(row, fields := fields_of(row, columns))
            if needs_answer:
                layout.check_answer(fields.get("answer"))
            require(
                not length or flags.skip_long_prompts,
                f"the prompt has {length} tokens, and the context holds {chat.max_context}. "
                "Shorten it, or see --max-context and --skip-long-prompts.",
            )
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"{row.where}: unreadable prompt ({describe(error)}).") from error
        if not length:
            kept.append(row)
            answers.append(fields.get("answer"))
    if len(kept) < len(rows):
        print(f"{file}: skipped {len(rows) - len(kept):,} of {len(rows):,} rows as too long.")
    require(kept, f"No prompt in {file} fits the context of {chat.max_context} tokens.")
    if separator := kept[0].separator:
        layout.settle_decimal_mark(kept, list(map(str, answers)), separator, needs_answer)
    return kept


@functools.lru_cache(maxsize=4)
def epoch_order(first_seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([first_seed, epoch]).permutation(size)


class TableEnv:
    """Counting seeds up from `first_seed` visits every row once before any comes again."""

    max_turns = 1

    def __init__(
        self,
        file: str,
        rows: list[Row],
        reward: Callable | list[RewardFunction],
        first_seed: int,
        columns: Columns = COLUMNS,
        functions: Sequence[Callable] = (),
    ) -> None:
        """`functions` are those of --tools."""
        self.folder, self.rows, self.first_seed = Path(file).parent, rows, first_seed
        self.columns, self.functions = columns, functions
        self.rewards = [RewardFunction("reward", reward)] if callable(reward) else reward

    def reset(self, *, seed: int) -> tuple[list[Message], dict[str, Any]]:
        epoch, index = divmod(seed - self.first_seed, len(self.rows))
        row = self.rows[epoch_order(self.first_seed, epoch, len(self.rows))[index]]
        self.row, fields = for_rewards(row, self.columns), fields_of(row, self.columns)
        vars(self).update(dict.fromkeys(layout.OPTIONS), **options_for(fields, self.functions))
        return messages_of(row, self.folder, self.columns), {"source": row.where, "row": row}

    def step(self, reply: str) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        reply = reply if isinstance(reply, ReplyText) else ReplyText(reply)
        if self.functions and reply.tool_calls:
            offered = [schema["function"]["name"] for schema in vars(self)["tools"]]
            functions = [x for x in self.functions if x.__name__ in offered]
            return run_tools(functions, reply), 0.0, False, False, {}
        reward, info = total_reward(self.rewards, reply, self.row)
        return [], reward, True, False, info


def for_rewards(row: Row, columns: Columns) -> Row:
    """A copy that has its `answer` under that name, and its `prompt` if no usual column does."""
    fields, row = fields_of(row, columns), Row(row, row.where, row.decimal_mark)
    if "answer" in fields:
        row[row.spelled("answer")] = fields["answer"]
    if "prompt" not in fields_of(row):
        row["prompt"] = fields["prompt"]
    return row


def table_problems(
    file: str, split: str, flags: DataFlags, first_seed: int, chat: Chat
) -> Problems:
    paths = [flags.reward] if isinstance(flags.reward, str) else flags.reward or [DEFAULT]
    rewards, tools = list(map(RewardFunction, paths)), [find(x, "--tools") for x in flags.tools]
    for tool in tools:
        schema_of(tool)
    rows = load_problems(file, chat, flags.prefill or "", DEFAULT in paths, flags, split)
    columns = layout.columns_with(flags.columns)
    for reward in rewards:
        reward.bind(ReplyText(), for_rewards(rows[0], columns))
    make = functools.partial(TableEnv, file, rows, rewards, first_seed, columns, tools)
    identity = hashlib.sha256(ascii(rows).encode()).hexdigest()
    return Problems([Task("data", split, make)], first_seed, len(rows), identity)
