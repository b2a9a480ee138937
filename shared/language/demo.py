"""Play one episode of an agent, with a model, a trained run or your own typing.

python -m shared.language.demo --env search --model Qwen/Qwen2.5-3B-Instruct
python -m shared.language.demo --run-dir runs/my_run
python -m shared.language.demo --env alfworld --human
"""

import dataclasses
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor

from shared.errors import printable, reported, require
from shared.flags import Count, Kwargs, Weight, Whole, check_ranges
from shared.hardware import HardwareFlags, init_torch
from shared.language.chat import Chat
from shared.language.episodes import Episode
from shared.language.loading import ModelFlags
from shared.language.policy import Policy
from shared.language.sampler import TokenSampler
from shared.resuming import check_inherited, load_checkpoint, open_config, restore
from shared.text_envs.contract import CheckedEnv, Outcome, Task, checked_options
from shared.text_envs.messages import ReplyText, text_of
from shared.text_envs.tasks import TaskFlags, class_options, create, find_class, limits_of

# What --run-dir supplies. With another --env, the run's task settings do not apply.
OF_MODEL = ["model", "processor_kwargs", "max_context"]
OF_TASK = ["env", "env_kwargs", "data", "eval_data", "prefill", "max_new_tokens", "max_turns"]


@dataclass
class Args:
    env: list[str] = field(default_factory=list)
    """A built-in name or module:Class. Of several, --seed picks one."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environment, as key=value pairs or a JSON object."""
    data: str | None = None
    """The environment's data, as in training."""
    eval_data: str | None = None
    """Its held-out data, as in training."""
    split: Literal["validation", "train"] = "validation"
    """Where the problem comes from."""
    seed: Whole = 0
    """Picks the problem, and seeds the sampling."""
    human: bool = False
    """Type the turns yourself, and load no model."""
    run_dir: str | None = None
    """Use this run's last checkpoint, with its settings as the defaults."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name, or a folder."""
    processor_kwargs: Kwargs = field(default_factory=dict)
    """Options for the model's tokenizer or image processor."""
    prefill: str | None = None
    """Text that starts each reply. Default: the task's own, if it has one."""
    temperature: Weight = 0.0
    """0 takes the likeliest token."""
    max_new_tokens: Count | None = None
    """Longest reply, per turn. Default: the task's own limit."""
    max_turns: Count | None = None
    """Most replies. Default: the task's own limit."""
    max_context: Count | None = None
    """Most tokens in the episode. Default: the model's limit."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes CUDA if present."""
    threads: Count | None = None
    """PyTorch's CPU threads. Default: all cores."""


def say(text: str, end: str = "\n") -> None:
    print(printable(text.expandtabs(4)), end=end, flush=True)


def typed_reply(outcome: Outcome) -> str | None:
    typed = list(itertools.takewhile(lambda line: line.strip() != ".", sys.stdin))
    return ReplyText(outcome.prefill + "".join(typed).removesuffix("\n")) if typed else None


class Model(TokenSampler):
    """The trainer's sampler, which here also prints each token as it is drawn."""

    def __init__(self, args: Args, config: dict[str, Any], task: Task) -> None:
        device = init_torch(HardwareFlags(args.seed, device=args.device, threads=args.threads))
        temperature, lora_rank = args.temperature or 1.0, config.get("lora_rank")
        flags = ModelFlags(args.model, temperature=temperature, lora_rank=lora_rank)
        options = checked_options(config | {"tools": ()})
        chat = Chat(args.model, args.processor_kwargs, args.max_context, options)
        policy = Policy(flags, chat, device, reference=False, run_dir=args.run_dir)
        if args.run_dir:
            checkpoint = load_checkpoint(Path(args.run_dir), config["run_id"])
            require(checkpoint["state"], f"{args.run_dir} has no trained weights yet.")
            restore(checkpoint, {"policy": policy})
        generator = torch.Generator(device).manual_seed(args.seed) if args.temperature else None
        super().__init__(policy.model, chat, generator, flags.micro_batch_tokens)
        self.args, self.episode = args, Episode(env=task.name)
        self.drawn: list[int] = []  # of the reply under way
        self.text = ""

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        for token, log_prob in super().draw(hidden):
            self.drawn.append(token)
            text = self.chat.reply([self.episode.tokens[-1], *self.drawn], start=1)
            self.show(text.rstrip("\ufffd"))  # a character may take several tokens
            yield token, log_prob

    def show(self, text: str) -> None:
        say(text[len(self.text) :], end="")
        self.text = text

    def answer(self, outcome: Outcome) -> str | None:
        """None if the context is full."""
        assert self.args.max_new_tokens
        episode, chat = self.episode, self.chat
        if episode.tokens:
            last = episode.tokens[-1]
            observation = chat.observation(outcome.messages, outcome.prefill, last, episode.options)
        else:
            episode.options = chat.complete(outcome.options)
            observation = chat.prompt(outcome.messages, outcome.prefill, episode.options)
        if len(episode.tokens) + len(observation.tokens) >= chat.max_context:
            require(episode.tokens, "The prompt does not fit the context. See --max-context.")
            return None
        episode.add_segment(observation)
        self.drawn, self.text = [], ""
        ((_, reply),) = self.replies([episode], self.args.max_new_tokens)
        episode.add_reply(reply)
        self.show(reply.text)
        say("")
        return chat.describe_reply(outcome.prefill + reply.text, episode)


def show(outcome: Outcome) -> None:
    for message in outcome.messages:
        say(f"\n--- {message['role']} ---\n{text_of(message)}")
        for image in (part["image"] for part in message["content"] if "image" in part):
            with tempfile.NamedTemporaryFile(prefix="demo-", suffix=".png", delete=False) as file:
                image.save(file, "png")
            say(f"(the image is in {file.name})")


def play(args: Args, env: CheckedEnv, answer: Callable[[Outcome], str | None]) -> None:
    outcome, total, turns = env.reset(args.seed // len(args.env)), 0.0, 0
    show(outcome)
    while not outcome.ending and turns != args.max_turns:
        if args.prefill is not None:
            outcome = outcome._replace(prefill=args.prefill)
        say(f"\n--- assistant ---\n{outcome.prefill}", end="")
        if (reply := answer(outcome)) is None:
            break
        outcome = env.step(reply)
        total, turns = total + outcome.reward, turns + 1
        for key in sorted(outcome.info.keys() - {"success"}):
            say(f"{key}: {outcome.info[key]}"[:1000])
        show(outcome)
        if outcome.reward:
            say(f"reward: {outcome.reward:+g}")
    cut = "max_turns" if turns == args.max_turns else "input" if args.human else "max_context"
    success = "" if outcome.success is None else f", success: {outcome.success}"
    say(f"\nReward: {total:g}{success}, turns: {turns}, ended by: {outcome.ending or cut}")


def parse_args(argv: list[str] | None) -> tuple[Args, dict[str, Any]]:
    about = str(__doc__).partition("\n")[0]
    args, config = tyro.cli(Args, args=argv, description=about), {}
    if args.run_dir:
        config = open_config(args.run_dir)
        require("model" in config and "max_turns" in config, f"{args.run_dir} is no language run.")
        same_task = args.env in ([], config["env"])
        saved = {name: config[name] for name in OF_MODEL + OF_TASK * same_task}
        given = args
        args = tyro.cli(Args, args=argv, default=dataclasses.replace(args, **saved))
        args.env_kwargs = saved.get("env_kwargs", {}) | args.env_kwargs
        check_inherited(args, given, given.run_dir or "")
    check_ranges(args)
    require(args.env, "Name the environment to play with --env, such as --env search.")
    return args, config


def main(argv: list[str] | None = None) -> None:
    args, config = parse_args(argv)
    name = args.env[args.seed % len(args.env)]
    env_class = find_class(name)
    for limit, own in limits_of(env_class).items():
        setattr(args, limit, getattr(args, limit) or own)
    flags = TaskFlags(args.env, args.env_kwargs, args.data, eval_data=args.eval_data)
    options = class_options(flags, args.split)[name]
    task = Task(name, args.split, functools.partial(create, env_class, options))
    with closing(CheckedEnv()) as env:
        env.open(task)
        if args.human:
            say("End each turn with a line that holds only a full stop. An empty turn quits.")
        play(args, env, typed_reply if args.human else Model(args, config, task).answer)


if __name__ == "__main__":
    with reported():
        main()
