"""The command line: a script's Args, from its flags and from the run that they name."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tyro

from shared.errors import reported, require
from shared.flags import check_ranges, flag
from shared.no_effect import warn_of_flags_without_effect

A = TypeVar("A")


def parse_args(args_type: type[A], argv: list[str] | None = None) -> A:
    """With --resume or --eval, the run's own settings take the place of the defaults.

    With --init-from, those that describe the policy and its environment do.
    """
    about = (sys.modules[args_type.__module__].__doc__ or "").partition("\n")[0]
    given: Any = tyro.cli(args_type, args=argv, description=about)
    require(not (given.resume and given.eval), "Use --resume or --eval, not both.")
    for name in ("video", "save_demos", "export", "best"):
        require(
            given.eval or not vars(given).get(name), f"{flag(name)} needs --eval and --run-dir."
        )
    untrained = not given.run_dir and getattr(given, "can_eval_untrained", False)
    args = given
    if given.resume or (given.eval and not untrained):
        from shared.resuming import with_saved_settings

        args = with_saved_settings(given, argv)
    elif getattr(given, "init_from", None):
        from shared.init_from import with_source_settings

        args = with_source_settings(given, argv)
    check_ranges(args)
    warn_of_flags_without_effect(given, args)
    return args


def launch(main: Callable[[A], object], args_type: type[A]) -> None:
    with reported():
        main(parse_args(args_type))
