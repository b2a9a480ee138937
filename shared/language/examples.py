"""What clone_llm.py learns from: conversations or saved episodes, turned into Episodes."""

import hashlib
import itertools
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shared.config import RunFlags
from shared.errors import UserError, describe, require
from shared.flags import Adjustable, Count, Kwargs, Movable
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply, Segment
from shared.language.loading import ModelFlags, load_chat
from shared.language.reports import say
from shared.text_envs import rows as layout
from shared.text_envs.messages import Message, text_of, tidy
from shared.text_envs.table_env import epoch_order, options_for
from shared.text_envs.tables import Row, read_rows

ANSWER_COLUMNS = ("completion", "response", "output", "solution", "answer")


@dataclass
class ExampleFiles:
    data: Movable[str | None] = None
    """Conversations, in any form that RL's --data takes, or a run's episodes.jsonl."""
    _: KW_ONLY
    eval_data: Movable[str | None] = None
    """Held-out examples, in the same form."""
    min_reward: float | None = None
    """Keep only the examples whose `reward` is at least this."""
    columns: Kwargs = field(default_factory=dict)
    """Where the columns have other names, such as prompt=body answer=reply."""
    skip_long_prompts: bool = False
    """Leave out and count the examples that do not fit the context, instead of stopping."""


@dataclass(kw_only=True)
class ExampleFlags(RunFlags, ExampleFiles, ModelFlags):
    """All that plumbing alone reads, in clone_llm.py."""

    threads: Adjustable[Count | None] = None
    checkpoint_every: Adjustable[Count | None] = 100


def from_conversation(chat: Chat, messages: list[Message], options: dict[str, Any]) -> Episode:
    """Built turn by turn, as RL builds one. An assistant's `prefill` is read, not trained on."""
    episode, options, waiting = Episode(), chat.complete(options), []
    for message in messages:
        if message["role"] != "assistant":
            waiting.append(message)
            continue
        text, prefill = chat.spoken(message, options), message.get("prefill", "")
        require(text_of(message).startswith(prefill), "a reply does not start with its prefill.")
        if prefill:
            text = text[text.index(prefill) :].removeprefix(prefill)
        if episode.tokens:
            episode.add_segment(chat.observation(waiting, prefill, episode.tokens[-1], options))
        else:
            episode.add_segment(chat.prompt(waiting, prefill, options))
        closer = chat.find_closer(text)
        tokens, waiting = chat.encode(text[: closer.end()] if closer else text), []
        episode.add_reply(Reply(tokens, [0.0] * len(tokens), text, "stop"))
    require(episode.sampled, "it has no assistant's message, and no completion or answer.")
    return episode


def from_saved(chat: Chat, row: Row) -> Episode:
    """The very tokens that were read and sampled."""
    require(not row.get("images"), "its images were not saved, so it cannot be cloned.")
    require(
        max(row["tokens"]) < chat.vocab_size and chat.decode(row["tokens"]) == row["text"],
        "it was saved with another tokenizer. To clone it by its messages, pass --columns "
        "prompt=messages.",
    )
    episode = Episode()
    for turn in row["turns"]:
        start, end = turn["token_span"]
        episode.add_segment(Segment(row["tokens"][len(episode.tokens) : start]))
        episode.add_reply(Reply(row["tokens"][start:end], [0.0] * (end - start), "", turn["stop"]))
    return episode


class Examples:
    """Making this checks every row, before any model is loaded. Only the rows are kept."""

    def __init__(self, args: ExampleFlags) -> None:
        require(args.data, "Name the conversations or the episodes to clone with --data.")
        self.args, self.chat = args, load_chat(args)
        self.columns = {**layout.columns_with(args.columns)}
        if self.columns["answer"] == layout.COLUMNS["answer"]:
            self.columns["answer"] = ANSWER_COLUMNS
        self.train = self.read(str(args.data), "train")
        self.validation = self.read(args.eval_data, "validation") if args.eval_data else []
        self.digest = hashlib.sha256(ascii([row for row, _ in self.train]).encode()).hexdigest()

    def read(self, file: str, split: str) -> list[tuple[Row, Path]]:
        rows = every = read_rows(file, self.columns["prompt"], split)
        if split == "train":  # cloning a run's held-out episodes would spoil its score
            rows = [row for row in rows if "tokens" not in row or row.get("split") == "train"]
        if self.args.min_reward is not None:
            rows = [row for row in rows if reward_of(row) >= self.args.min_reward]
        kept, folder = [], Path(file).parent
        for row in tqdm(rows, f"Checking {file}", unit=" rows", delay=1):
            length = len(self.episode(row, folder).tokens)
            require(
                length <= self.chat.max_context or self.args.skip_long_prompts,
                f"{row.where}: it has {length} tokens, and the context holds "
                f"{self.chat.max_context}. See --max-context and --skip-long-prompts.",
            )
            kept += [(row, folder)] * (length <= self.chat.max_context)
        require(kept, f"None of the {len(every):,} rows of {file} is left. Check --min-reward.")
        say(f"{file}: {len(kept):,} of {len(every):,} examples; {len(rows) - len(kept):,} too long")
        return kept

    def episode(self, row: Row, folder: Path) -> Episode:
        try:
            if "tokens" in row and "turns" in row and not self.args.columns:
                return from_saved(self.chat, row)
            fields = layout.fields_of(row, self.columns)
            messages = layout.conversation_of(row, folder, self.columns)
            if messages[-1]["role"] != "assistant" and "answer" in fields:
                answer = layout.right_answers(fields["answer"])
                if not isinstance(answer[0], dict):  # TRL's completions may be messages
                    answer = [{"role": "assistant", "content": str(answer[0])}]
                messages += tidy(layout.chat_of(answer))
            return from_conversation(self.chat, messages, options_for(fields, ()))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"{row.where}: unreadable example ({describe(error)}).") from error

    def batch(self, iteration: int, size: int) -> list[Episode]:
        """Every example comes once, in shuffled order, before any comes again."""
        count, places = len(self.train), range(iteration * size, (iteration + 1) * size)
        order = (epoch_order(self.args.seed, i // count, count)[i % count] for i in places)
        return [self.episode(*self.train[i]) for i in order]

    def held_out(self) -> list[Episode]:
        if not self.validation:
            say("There is no --eval-data, so this is the loss on the training data.")
        return list(itertools.starmap(self.episode, self.validation or self.train))

    def state_dict(self) -> dict[str, str]:
        return {"digest": self.digest}

    def load_state_dict(self, state: dict[str, str]) -> None:
        require(state["digest"] == self.digest, "--data holds other data than the run began with.")


def reward_of(row: Row) -> float:
    try:
        return float(row["reward"])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{row.where}: --min-reward needs a number in `reward`.") from None
