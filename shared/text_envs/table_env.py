"""`--data`: an environment made from a table of questions, reward functions and maybe tools."""

import copy
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shared.errors import UserError, require, say
from shared.text_envs import tables
from shared.text_envs.contract import OPTIONS, Task, checked_options
from shared.text_envs.messages import Message, ReplyText, chat_of, conversation_of, images_of
from shared.text_envs.reward_functions import DEFAULT, RewardFunction, total_reward
from shared.text_envs.rewards import check_answer, settle_decimal_mark
from shared.text_envs.tables import Columns, Row, as_list, fields_of, nested, without_nulls
from shared.text_envs.tasks import DataFlags, Problems, find
from shared.text_envs.tools import run_tools, schema_of


def options_of(fields: dict[str, Any], functions: Sequence[Callable]) -> dict[str, Any]:
    """A row's options. Its `tools` may name some of --tools, and otherwise it has them all."""
    known = {function.__name__: function for function in functions}
    listed = as_list(fields.get("tools", list(known)))
    tools = [known.get(x, nested(x)) if isinstance(x, str) else x for x in listed]
    unknown = [x for x in tools if isinstance(x, str)]
    require(not unknown, f"its tool {unknown!r:.80} is no JSON schema, and is not in --tools.")
    options = {name: nested(fields.get(name)) for name in ("template_kwargs", "stop")}
    options |= {"system_prompt": str(fields.get("system_prompt", "")), "tools": tools}
    return checked_options(without_nulls(options))


@functools.lru_cache(maxsize=4)
def epoch_order(first_seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([first_seed, epoch]).permutation(size)


def row_at(rows: list[Row], first_seed: int, index: int) -> Row:
    """As `index` counts up, every row comes once, in shuffled order, before any comes again."""
    epoch, place = divmod(index, len(rows))
    return rows[epoch_order(first_seed, epoch, len(rows))[place]]


@dataclass(eq=False)
class TableEnv:
    rows: list[Row]
    first_seed: int
    columns: Columns
    rewards: list[RewardFunction]
    functions: Sequence[Callable] = ()  # those of --tools

    def reset(self, *, seed: int) -> tuple[list[Message], dict[str, Any]]:
        row = row_at(self.rows, self.first_seed, seed - self.first_seed)
        self.row, fields = for_rewards(row, self.columns), fields_of(row, self.columns)
        self.options = options_of(fields, self.functions)
        for name in OPTIONS:  # an environment states its options as attributes
            setattr(self, name, self.options.get(name))
        return conversation_of(row, fields), {"source": row.where, "row": row}

    def step(self, reply: str) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        reply = reply if isinstance(reply, ReplyText) else ReplyText(reply)
        if self.functions and reply.tool_calls:
            offered = [schema["function"]["name"] for schema in self.options["tools"]]
            functions = [x for x in self.functions if x.__name__ in offered]
            return run_tools(functions, reply), 0.0, False, False, {}
        reward, info = total_reward(self.rewards, reply, self.row)
        return [], reward, True, False, info


def for_rewards(row: Row, columns: Columns) -> Row:
    """A copy that has its `answer` under that name, and its `prompt` if no usual column does."""
    fields, row = fields_of(row, columns), copy.copy(row)
    if "answer" in fields:
        row[row.spelled("answer")] = fields["answer"]
    if "prompt" not in fields_of(row):
        row["prompt"] = fields["prompt"]
    return row


@dataclass
class Measure:
    """Checks prompts and finds those that are too long, while rendering few of the others."""

    chat: Any  # the model's Chat
    prefill: str
    functions: Sequence[Callable]
    overhead: dict[Any, int] = field(default_factory=dict)  # the template's bytes, by shape

    def excess(self, row: Row, fields: dict[str, Any]) -> int:
        """The prompt's tokens if they do not fit, and else 0."""
        messages = chat_of(fields.get("prompt", []))
        shape, size = None, 0  # prompts of one shape differ only in their text, of `size` bytes
        is_plain = all(len(m) == 2 and type(m.get("content")) is str for m in messages)
        if is_plain and "images" not in fields:
            system = str(fields.get("system_prompt", ""))
            others = [fields.get(name) for name in ("tools", "template_kwargs", "stop")]
            shape = (*(m.get("role") for m in messages), bool(system), repr(others))
            size = len("".join([system, *(m["content"] for m in messages)]).encode())
            # A token covers at least a byte, so most rows need no encoding to be known to fit.
            if self.overhead.get(shape, np.inf) + size < self.chat.max_context:
                return 0

        messages, options = conversation_of(row, fields), options_of(fields, self.functions)
        is_answered = messages[-1]["role"] == "assistant"
        require(not is_answered, "the messages end with the assistant's answer.")
        whole = len((self.chat.opening(messages, options) + self.prefill).encode()) + 8
        if shape:
            self.overhead[shape] = max(self.overhead.get(shape, 0), whole - size)
        if whole < self.chat.max_context and not images_of(messages):
            return 0
        length = len(self.chat.prompt(messages, self.prefill, options).tokens)
        return length if length >= self.chat.max_context else 0


def table_problems(file: str, split: str, flags: DataFlags, first_seed: int, chat: Any) -> Problems:
    """Reads and checks every row, so that no mistake waits until mid-run to show."""
    paths = [flags.reward] if isinstance(flags.reward, str) else flags.reward or [DEFAULT]
    rewards = [RewardFunction(path) for path in paths]
    functions = [find(name, "--tools") for name in flags.tools]
    for function in functions:
        schema_of(function)
    columns = tables.columns_with(flags.columns)
    every = tables.read_rows(file, columns["prompt"], flags.data_encoding, split)
    for column in flags.columns.values():
        found = any(fields_of(row, {"named": (str(column).lower(),)}) for row in every)
        require(found, f"{file} has no column {column}. Its columns: {', '.join(every[0])}.")
    measure = Measure(chat, flags.prefill or "", functions)
    answers = []  # of the rows that fit

    def fits(row: Row) -> bool:
        fields = fields_of(row, columns)
        length = measure.excess(row, fields)
        if DEFAULT in paths:
            check_answer(fields.get("answer"))
        if not length:
            answers.append(str(fields.get("answer")))
        elif not flags.skip_long_prompts:
            raise UserError(
                f"the prompt has {length} tokens, and the context holds {chat.max_context}. "
                "Shorten it, or see --max-context and --skip-long-prompts."
            )
        return not length

    rows = list(itertools.compress(every, tables.map_rows(fits, every, "prompt")))
    if len(rows) < len(every):
        say(f"{file}: skipped {len(every) - len(rows):,} of {len(every):,} rows as too long.")
    require(rows, f"No prompt in {file} fits the context of {chat.max_context} tokens.")
    if rows[0].separator:
        settle_decimal_mark(rows, answers, strict=DEFAULT in paths)
    for reward in rewards:
        reward.bind(ReplyText(), for_rewards(rows[0], columns))
    make = functools.partial(TableEnv, rows, first_seed, columns, rewards, functions)
    identity = hashlib.sha256(ascii(rows).encode()).hexdigest()
    return Problems([Task("data", split, make)], first_seed, len(rows), identity)
