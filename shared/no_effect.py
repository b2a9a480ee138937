"""Flags that other settings leave without effect. They only warn, so that a sweep can go on."""

from shared.errors import warn
from shared.flags import flag

# The flags, the settings under which they do nothing, and the words for those.
CASES: list[tuple[tuple[str, ...], dict[str, object], str]] = [
    (("critic_warmup",), {"init_from": None}, "without --init-from"),
    (("target_kl", "refresh_advantages"), {"epochs": 1}, "with --epochs 1"),
    (("whole_chunk",), {"horizon": 1}, "with --horizon 1"),
    (("noise_level", "gaussian_floor"), {"policy": "diffusion"}, "on a diffusion policy"),
    (("gaussian_floor",), {"policy": "flow"}, "on a flow policy"),
    (("denoise_steps",), {"policy": "gaussian"}, "on a Gaussian policy"),
    (("first_clip", "denoise_gamma"), {"trained_denoise_steps": 1}, "with one trained step"),
    (("kl_estimator", "kl_in"), {"kl_coef": 0}, "with --kl-coef 0"),
    (("clip", "clip_high"), {"epochs": 1, "num_minibatches": 1}, "with one optimiser step a batch"),
]


def warn_if_changed(given: object, name: str, when: str) -> None:
    if getattr(given, name, None) != getattr(type(given), name, None):
        warn(f"{flag(name)} has no effect {when}.")


def warn_of_flags_without_effect(given: object, args: object) -> None:
    """`given` is the command line alone. `args` also has what it inherits from another run."""
    for names, settings, when in CASES:
        if settings.items() <= vars(args).items():
            for name in names:
                warn_if_changed(given, name, when)
    if getattr(args, "init_from", None):
        warn_if_changed(given, "init_std", "with --init-from")
