"""The command line: a script's Args, from its flags and from the run that they name."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import torch
import tyro

from shared.errors import reported, require, say
from shared.flags import (
    check_ranges,
    flag,
    is_remote,
    marked,
    read_flags,
    same_env,
    warn_if_changed,
)
from shared.storage.resuming import check_inherited, read_config

A = TypeVar("A")
Hidden = Annotated[Any, tyro.conf.Suppress]

# Flags, and the settings under which they do nothing. That only warns, so that a sweep can go on.
NO_EFFECT: list[tuple[tuple[str, ...], dict[str, object], str]] = [
    (("critic_warmup",), {"init_from": None}, "without --init-from"),
    (("target_kl", "refresh_advantages"), {"epochs": 1}, "with --epochs 1"),
    (("min_advantage_std",), {"normalize_advantages": False}, "with --no-normalize-advantages"),
    (("whole_chunk",), {"horizon": 1}, "with --horizon 1"),
    (("noise_level", "gaussian_floor"), {"policy": "diffusion"}, "on a diffusion policy"),
    (("gaussian_floor",), {"policy": "flow"}, "on a flow policy"),
    (("denoise_steps",), {"policy": "gaussian"}, "on a Gaussian policy"),
    (("first_clip", "denoise_gamma"), {"trained_denoise_steps": 1}, "with one trained step"),
    (("compile",), {"sampler": "vllm"}, "with --sampler vllm"),
    (("kl_estimator", "kl_in"), {"kl_coef": 0}, "with --kl-coef 0"),
    (("clip", "clip_high"), {"epochs": 1, "num_minibatches": 1}, "with one optimiser step a batch"),
]
# Flags that save memory, the first kind when lowered and the second when given.
SIZES = ["micro_batch_tokens", "sample_batch_size", "max_context"]
SIZES += ["micro_batch_size", "num_envs", "num_steps", "minibatch_size", "replay"]
SAVERS = ["activation_checkpointing", "lora_rank"]


def launch(main: Callable[[A], object], args_type: type[A]) -> None:
    with reported(to_save_memory(args_type)):
        main(parse_args(args_type))


def to_save_memory(args_type: type) -> str:
    """Advice that names only flags which the script has."""
    own = {field.name for field in dataclasses.fields(args_type)}
    sizes = " or ".join(flag(name) for name in SIZES if name in own)
    savers = " or ".join(flag(name) for name in SAVERS if name in own)
    return f"Lower {sizes or 'the sizes'}." + (f" Or pass {savers}." if savers else "")


def parse_args(args_type: type[A], argv: list[str] | None = None) -> A:
    """With --resume or --eval, the run's own settings take the place of the defaults.

    With --init-from, those that describe the policy and its environment do.
    """
    if {"-h", "--help"} & set(sys.argv if argv is None else argv):
        print_help(args_type)
    given: Any = read_flags(args_type, argv)
    typed, args = vars(given), given
    require(not (given.resume and given.eval), "Use --resume or --eval, not both.")
    for name in ("video", "save_demos", "export", "best"):
        require(given.eval or not typed.get(name), f"{flag(name)} needs --eval and --run-dir.")
    if given.resume or (given.eval and (given.run_dir or not given.can_eval_untrained)):
        forgotten = marked(given, "per call")
        if not torch.cuda.is_available():  # the run may have come from a machine with a GPU
            forgotten.add("device")
        saved = {k: x for k, x in read_config(given).items() if k in typed.keys() - forgotten}
        args = with_saved(given, argv, saved, given.run_dir)
    elif typed.get("init_from") and hasattr(given, "inherited_defaults"):
        args = with_saved(given, argv, given.inherited_defaults(), given.init_from)
        require(args.env, f"{args.init_from} was cloned without an environment. Pass --env.")

    check_ranges(args)
    for names, settings, when in NO_EFFECT:
        if settings.items() <= vars(args).items():
            for name in names:
                warn_if_changed(given, name, when)
    if vars(args).get("init_from"):
        warn_if_changed(given, "init_std", "with --init-from")
    return args


def with_saved(given: Any, argv: list[str] | None, saved: dict[str, Any], folder: str) -> Any:
    """Parse the command line again, with the `saved` settings of a run folder for defaults."""
    tuples = {name: tuple(x) for name, x in saved.items() if type(vars(given)[name]) is tuple}
    args = tyro.cli(type(given), args=argv, default=dataclasses.replace(given, **saved | tuples))
    if "env_kwargs" in saved:  # options add to the run's own, unless they are for another place
        own = saved["env_kwargs"] if same_env(args.env, saved["env"]) else {}
        args.env_kwargs = own | given.env_kwargs
        if left := sorted(saved["env_kwargs"].keys() - args.env_kwargs.keys()):
            say(
                f"{args.env} does not get the options of {saved['env']}: {', '.join(left)}",
                sys.stderr,
            )
    if saved.get("env_wrappers") and is_remote(args.env) and not is_remote(saved["env"]):
        args.env_wrappers = given.env_wrappers  # the client wraps it now
    if saved.get("eval_data") and given.data and not (given.eval_data or vars(given).get("resume")):
        args.eval_data = given.data  # it is the file that was named that is to be scored
    check_inherited(args, given, folder)
    return args


def print_help(args_type: Any) -> None:
    """A box for each class that declares flags, the script's own first.

    tyro groups only nested dataclasses, so each box is a subclass that hides all other flags.
    """
    owners = {name: owner for owner in args_type.__mro__ for name in inspect.get_annotations(owner)}
    names, boxes = [field.name for field in dataclasses.fields(args_type)], {}
    for owner in (x for x in args_type.__mro__ if x in map(owners.get, names)):
        hidden = [(x, Hidden, None) for x in names if owners[x] is not owner]
        title = owner.__name__.removesuffix("Flags").lower().replace("args", "algorithm")
        boxes[title] = dataclasses.make_dataclass(title, hidden, bases=(args_type,), kw_only=True)
        boxes[title].__doc__ = owner.__doc__.partition("\n")[0]
    about = (sys.modules[args_type.__module__].__doc__ or "").partition("\n")[0]
    grouped = dataclasses.make_dataclass("Grouped", list(boxes.items()))
    tyro.cli(grouped, args=["--help"], description=about, config=[tyro.conf.OmitArgPrefixes])
