"""A flag that the other settings leave without effect gets a warning, and no other flag does."""

from importlib import import_module

import pytest
from helpers import run_main

from algos import ppo_mujoco as ppo
from shared.cli import parse_args

SIZES = ["--num-envs", 2, "--num-steps", 8, "--minibatch-size", 8, "--total-steps", 16]


@pytest.mark.parametrize(
    ("script", "flag", "without_effect", "with_effect"),
    [
        ("ppo_mujoco", "--target-kl 0.01", "--epochs 1", ""),
        ("ppo_mujoco", "--min-advantage-std 0.1", "--no-normalize-advantages", ""),
        ("fpo", "--whole-chunk", "", "--horizon 2"),
        ("dppo", "--noise-level 0.2", "", "--policy flow"),
        ("dppo", "--first-clip 0.01", "--trained-denoise-steps 1", ""),
        ("dppo", "--denoise-gamma 0.9", "--trained-denoise-steps 1", ""),
        ("clone", "--gaussian-floor 0.2", "", "--policy gaussian"),
        ("clone", "--denoise-steps 8", "--policy gaussian", ""),
        ("grpo_llm", "--kl-estimator k2", "", "--kl-coef 0.1"),
        ("grpo_llm", "--clip-high 0.28", "", "--num-minibatches 2"),
        ("ppo_llm", "--clip 0.1", "", "--epochs 2"),
        ("reinforce_pp_llm", "--kl-in loss", "--kl-coef 0", ""),
    ],
)
def test_a_flag_is_named_only_where_it_does_nothing(
    script, flag, without_effect, with_effect, capsys
):
    def warnings(flags):
        parse_args(import_module(f"algos.{script}").Args, flags.split())
        return capsys.readouterr().err

    assert f"warning: {flag.split()[0]} has no effect" in warnings(f"{flag} {without_effect}")
    assert warnings(f"{flag} {with_effect}") == warnings(without_effect) == ""


def test_fine_tuning_uses_the_warm_up_and_not_the_first_deviation(capsys):
    flags = ["--critic-warmup", "3", "--init-std", "0.2"]
    run_main(ppo, *SIZES, *flags, "--run-dir", "source")
    said = capsys.readouterr().err
    assert "--critic-warmup has no effect" in said and "--init-std" not in said

    parse_args(ppo.Args, ["--init-from", "source", *flags])
    assert capsys.readouterr().err == "warning: --init-std has no effect with --init-from.\n"
    parse_args(ppo.Args, ["--init-from", "source"])  # what is inherited was not asked for
    parse_args(ppo.Args, ["--resume", "--run-dir", "source"])
    assert capsys.readouterr().err == ""


def test_discrete_actions_have_no_deviation(capsys):
    run_main(ppo, *SIZES, "--env", "CartPole", "--init-std", 0.2, "--eval-every", 1)
    assert capsys.readouterr().err.count("--init-std has no effect on discrete actions") == 1
    run_main(ppo, *SIZES, "--env", "CartPole", "--std-lr", 0.2, "--run-dir", "source")
    assert capsys.readouterr().err == "warning: --std-lr has no effect on discrete actions.\n"
    run_main(ppo, *SIZES, "--init-from", "source")
    assert "--std-lr" not in capsys.readouterr().err
