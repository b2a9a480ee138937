"""What a policy is shown of an environment: groups, boards, types and normalising wrappers."""

import json
from pathlib import Path

import pytest
import torch
from helpers import background, checkpoint, free_port, last_json, rows, run_main, start_module

from algos import ppo_mujoco as ppo
from algos import ppo_pixels, ppo_recurrent
from shared.cli import parse_args
from shared.errors import UserError
from shared.make_envs import make_envs
from shared.pixels import PixelEnvs

SIZES = ["--num-envs", 2, "--num-steps", 8, "--minibatch-size", 8, "--run-dir", "run"]
NORMALIZED = ["--env", "Pendulum", "--env-wrappers", "gymnasium.wrappers:NormalizeObservation"]


def as_released(*flags):
    """Make the run's config.json one from before these flags, with that release's time limit."""
    config = json.loads(Path("run/config.json").read_text()) | {"env_timeout": 60.0}
    Path("run/config.json").write_text(json.dumps({k: config[k] for k in config.keys() - flags}))


def observed_size():
    return len(checkpoint("run")["state"]["agent"]["normalizer.shift"])


@pytest.mark.parametrize(("env", "size"), [("user_envs:Groups", 1), ("robots:Busy", 9)])
def test_a_client_too_shows_the_actor_its_group_alone(env, size):
    port = free_port()
    flags = ["--env", "remote", "--port", port, "--num-envs", 4, "--num-steps", 8]
    trainer = background(run_main, ppo_recurrent, *flags, "--total-steps", 96, "--run-dir", "run")
    client = start_module("envs.client", "--env", env, "--port", port, "--num-envs", 4)
    try:
        trainer.result(120)
    finally:
        client.kill()
        client.communicate()
    assert observed_size() == size and max(row["checks/ratio_error"] for row in rows("run")) < 1e-5


@pytest.mark.parametrize(("flags", "size"), [([], 1), (["--all-groups"], 3)])
def test_the_actor_sees_its_group_alone_unless_asked(flags, size):
    run_main(ppo, "--env", "user_envs:Groups", *SIZES, "--total-steps", 16, *flags)
    assert observed_size() == size


def test_a_released_run_that_saw_all_groups_still_does_and_stays_in_its_process(capsys):
    run_main(ppo, "--env", "user_envs:Groups", *SIZES, "--total-steps", 16, "--all-groups")
    as_released("all_groups")
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 32, "--env-workers", 1)
    run_main(ppo, "--eval", "--run-dir", "run")
    out = capsys.readouterr().out
    assert observed_size() == 3 and last_json(out)["step"] == 32 and "worker" not in out


def test_a_timeout_of_60_is_kept_in_a_worker():
    with make_envs(ppo.Args(env="CartPole", num_envs=1, env_timeout=60)) as envs:
        assert envs.simulator.timeout == 60 and "worker" in envs.simulator.route


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "int32"), (300, "uint8"), (-1, "uint8")])
def test_values_that_the_declared_type_would_change_are_refused(value, dtype):
    with pytest.raises(UserError, match=f"declares obs as {dtype}"):
        make_envs(ppo.Args(env="user_envs:Shown", env_kwargs={"value": value, "dtype": dtype}))


def test_whole_floats_fit_an_integer_space_and_seeds_a_c_int():
    args = ppo.Args(env="user_envs:Shown", env_kwargs={"value": 3.0, "dtype": "int32"})
    with make_envs(args) as envs:
        assert (envs.obs == 3).all() and max(envs.seeds()) > 2**31  # Shown checks what it got


def test_a_one_hot_board_is_a_state_or_an_image_at_full_brightness(capsys):
    run_main(ppo, "--env", "user_envs:Board", "--total-steps", 16384, "--run-dir", "flat")
    assert rows("flat")[-1]["charts/episodic_return"] > 0.8  # chance is 0.5
    shown = []
    for top in (1, 255):
        args = ppo_pixels.Args(env="user_envs:Board", env_kwargs={"top": top}, num_envs=2)
        with PixelEnvs(args, torch.device("cpu")) as envs:
            shown.append(envs.obs["images/obs"])
    assert shown[0].equal(shown[1]) and shown[0].max() == 255


def test_a_released_run_keeps_its_dim_images():
    run_main(ppo_pixels, "--env", "user_envs:Board", *SIZES, "--total-steps", 16)
    as_released("all_groups", "stretch_images")
    with PixelEnvs(parse_args(ppo_pixels.Args, ["--eval", "--run-dir", "run"]), "cpu") as envs:
        assert envs.obs["images/obs"].max() == 1


def test_a_wrapper_whose_statistics_would_be_lost_is_refused(monkeypatch):
    with pytest.raises(UserError, match="statistics of NormalizeObservation"):
        run_main(ppo, *NORMALIZED, *SIZES)
    assert not Path("run").exists()
    with monkeypatch.context() as patch:  # as the release trained
        patch.setattr("shared.simulators.gym_envs.refuse_moving_statistics", lambda _: None)
        run_main(ppo, *NORMALIZED, *SIZES, "--total-steps", 16)
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 32)
    with pytest.raises(UserError, match="statistics of NormalizeObservation"):
        run_main(ppo, "--eval", "--run-dir", "run", "--export", "policy.pt2")
