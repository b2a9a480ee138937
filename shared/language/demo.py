"""Play one episode of an agent, with a model, a trained run or your own typing.

python -m shared.language.demo --env search --model Qwen/Qwen2.5-3B-Instruct
python -m shared.language.demo --run-dir runs/my_run
python -m shared.language.demo --env alfworld --human
"""

import itertools
import math
import sys
import tempfile
import traceback
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from shared.cli import with_saved
from shared.errors import UserError, printable, reported, require
from shared.flags import Count, Kwargs, Weight, Whole, check_ranges
from shared.hardware import init_torch
from shared.language.envs import LanguageFlags, TextEnvs, checked_flags
from shared.language.episodes import Episode, Reply
from shared.language.policy import Policy
from shared.storage.checkpoints import load_checkpoint, restore
from shared.storage.resuming import open_config
from shared.text_envs.contract import CheckedEnv, Host, Outcome
from shared.text_envs.messages import ReplyText, images_of, text_of
from shared.text_envs.tasks import Problems, find_class, limits_of, make_tasks

# What --run-dir supplies. With another --env, the run's task settings do not apply.
OF_MODEL = ["model", "processor_kwargs", "max_context"]
OF_TASK = ["env", "env_kwargs", "data", "eval_data", "prefill", "max_new_tokens", "max_turns"]
OF_TASK += ["data_encoding"]
WITHOUT_FLAGS = ["lora_rank", "system_prompt", "template_kwargs", "stop"]  # of the demo's own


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
    data_encoding: str | None = None
    """Of text files, such as cp1252 or utf-16. Default: UTF-8."""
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


class ShownEnv(CheckedEnv):
    """Prints all that the environment says, and keeps the score."""

    total, turns = 0.0, 0

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            outcome = super().call(method, *arguments)
        except UserError:
            raise
        except Exception:  # which training would sum up, and retry
            raise UserError(f"The environment failed.\n{traceback.format_exc()}") from None
        if method == "step":
            self.total, self.turns = self.total + outcome.reward, self.turns + 1
            for key in sorted(outcome.info.keys() - {"success"}):
                say(f"{key}: {outcome.info[key]}"[:1000])
        if outcome:
            self.show(outcome)
        return outcome

    def show(self, outcome: Outcome) -> None:
        self.last = outcome
        for message in outcome.messages:
            say(f"\n--- {message['role']} ---\n{text_of(message)}")
        for image in images_of(outcome.messages):
            with tempfile.NamedTemporaryFile(prefix="demo-", suffix=".png", delete=False) as file:
                image.save(file, "png")
            say(f"(the image is in {file.name})")
        if outcome.reward:
            say(f"reward: {outcome.reward:+g}")

    def invite_reply(self, prefill: str | None) -> str:
        prefill = self.last.prefill if prefill is None else prefill
        say(f"\n--- assistant ---\n{prefill}", end="")
        return prefill


def play_by_hand(args: Args, env: ShownEnv, problem: Problems) -> None:
    task, seed = problem[0]
    with closing(env):
        env.call("open", task)
        say("End each turn with a line that holds only a full stop. An empty turn quits.")
        env.call("reset", seed)
        while not env.last.ending and env.turns != args.max_turns:
            prefill = env.invite_reply(args.prefill)
            if not (lines := list(itertools.takewhile(lambda x: x.strip() != ".", sys.stdin))):
                break
            env.call("step", ReplyText(prefill + "".join(lines).removesuffix("\n")))


def stream_reply(sampler: Any, episode: Episode, max_tokens: int) -> Reply:
    shown = ""
    while not (ended := list(sampler.next_replies([episode], max_tokens))):
        so_far = sampler.chat.reply([episode.tokens[-1], *sampler.under_way[episode].tokens], 1)
        so_far = so_far.rstrip("\ufffd")  # a character may take several tokens
        say(so_far[len(shown) :], end="")
        shown = so_far
    ((_, reply),) = ended
    say(reply.text[len(shown) :], end="")
    say("")
    return reply


def play_with_model(args: Args, env: ShownEnv, problem: Problems, flags: LanguageFlags) -> None:
    """A held-out score as the scripts take it, on one problem."""
    device = init_torch(flags)
    with TextEnvs(flags) as envs:
        flags.eval = True  # so that it starts from the weights that --run-dir did
        policy = Policy(flags, envs.chat, device, reference=False)
        if args.run_dir:
            checkpoint = load_checkpoint(Path(args.run_dir), open_config(args.run_dir)["run_id"])
            require(checkpoint["state"], f"{args.run_dir} has no trained weights yet.")
            restore(checkpoint, {"policy": policy})
        sampler = policy.sampler(args.seed if args.temperature else None)
        envs.validation = problem
        envs.pool.hosts = {name: [Host(lambda: env, 1, in_process=True)] for name in args.env}
        envs.start_held_out()
        while envs.playing():
            for episode, feedback in envs.receive():
                is_full = len(episode.tokens + feedback.observation.tokens) >= envs.chat.max_context
                if feedback.ending or env.turns == args.max_turns or is_full:
                    envs.finish(episode, feedback.ending)
                    continue
                episode.add_segment(feedback.observation)
                env.invite_reply(args.prefill)
                reply = stream_reply(sampler, episode, envs.limits["max_new_tokens"])
                episode.add_reply(reply)
                envs.send(episode, reply.text)


def parse_args(argv: list[str] | None) -> tuple[Args, dict[str, Any]]:
    about = str(__doc__).partition("\n")[0]
    args, config = tyro.cli(Args, args=argv, description=about), {}
    if args.run_dir:
        config = open_config(args.run_dir)
        require("model" in config and "max_turns" in config, f"{args.run_dir} is no language run.")
        same_task = args.env in ([], config["env"])
        names = OF_MODEL + OF_TASK if same_task else OF_MODEL
        saved = {name: config[name] for name in names if name in config}
        args = with_saved(args, argv, saved, args.run_dir)
    check_ranges(args)
    require(args.env, "Name the environment to play with --env, such as --env search.")
    return args, config


def main(argv: list[str] | None = None) -> None:
    args, config = parse_args(argv)
    turn, index = divmod(args.seed, len(args.env))
    for limit, own in limits_of(find_class(args.env[index])).items():
        setattr(args, limit, getattr(args, limit) or own)
    # Training's flags, under which the environment runs on this thread, once and with no limit.
    flags = LanguageFlags(concurrent_envs=False, env_retries=0, episode_timeout=math.inf)
    vars(flags).update({name: config[name] for name in WITHOUT_FLAGS if name in config})
    vars(flags).update(vars(args), temperature=args.temperature or 1.0)
    task = make_tasks(checked_flags(flags), args.split)[index]
    env, problem = ShownEnv(), Problems([task], first_seed=turn, size=1)
    if args.human:
        play_by_hand(args, env, problem)
    else:
        play_with_model(args, env, problem, flags)
    cut = "max_turns" if env.turns == args.max_turns else "input" if args.human else "max_context"
    success = "" if env.last.success is None else f", success: {env.last.success}"
    ending = env.last.ending or cut
    say(f"\nReward: {env.total:g}{success}, turns: {env.turns}, ended by: {ending}")


if __name__ == "__main__":
    with reported():
        main()
