"""The command line: a script's Args, from its flags and from the run that they name."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import tyro

from shared.config import PER_CALL, is_remote, read_config, same_env
from shared.errors import reported, require
from shared.flags import check_ranges, flag
from shared.pretrained import inherited_defaults

A = TypeVar("A")


def parse_args(args_type: type[A], argv: list[str] | None = None) -> A:
    """With --resume or --eval, the run's own settings take the place of the defaults.

    With --init-from, those that describe the policy and its environment do.
    """
    about = (sys.modules[args_type.__module__].__doc__ or "").partition("\n")[0]
    args: Any = tyro.cli(args_type, args=argv, description=about)
    require(not (args.resume and args.eval), "Use --resume or --eval, not both.")
    for name in ("video", "save_demos"):
        require(args.eval or not vars(args).get(name), f"{flag(name)} needs --eval and --run-dir.")
    untrained = not args.run_dir and getattr(args, "can_eval_untrained", False)
    if args.resume or (args.eval and not untrained):
        config = read_config(args)
        saved = {name: config[name] for name in vars(args).keys() & config.keys() - PER_CALL}
        if not torch.cuda.is_available():  # the run may have come from a machine with a GPU
            saved.pop("device", None)
        saved |= {k: tuple(x) for k, x in saved.items() if isinstance(getattr(args, k), tuple)}
        given = args.env_kwargs
        args = tyro.cli(args_type, args=argv, default=dataclasses.replace(args, **saved))
        stayed = is_remote(args.env) == is_remote(config.get("env"))
        args.env_kwargs = config.get("env_kwargs", {}) | given if stayed else given
    elif getattr(args, "init_from", None):
        usual = args_type(init_from=args.init_from)  # type: ignore[call-arg]
        defaults: Any = dataclasses.replace(usual, **inherited_defaults(usual))  # type: ignore[type-var]
        given, args = args.env_kwargs, tyro.cli(args_type, args=argv, default=defaults)
        require(args.env, f"{args.init_from} was cloned without an environment. Pass --env.")
        args.env_kwargs = defaults.env_kwargs | given if same_env(args.env, defaults.env) else given
    check_ranges(args)
    return args


def launch(main: Callable[[A], object], args_type: type[A]) -> None:
    with reported():
        main(parse_args(args_type))
