"""ppo_pixels.py, its frames and its environments."""

import inspect

import numpy as np
import pytest
import torch
import user_envs
from helpers import last_json, rows, run_main, same_weights
from torch.testing import assert_close

from algos import ppo_mujoco, ppo_pixels
from shared.errors import UserError
from shared.pixels import PixelEnvs
from shared.simulators.spaces import channels_first

CPU = torch.device("cpu")
SIZES = ["--num-envs", 4, "--num-steps", 16, "--minibatch-size", 32, "--hidden-size", 32]
SIZES += ["--env-workers", 1, "--threads", 1]


def test_what_is_repeated_is_what_test_ppo_checks():
    for name in ("gae", "clipped_policy_loss", "value_loss"):
        assert inspect.getsource(getattr(ppo_pixels, name)) == inspect.getsource(
            getattr(ppo_mujoco, name)
        )
    assert inspect.getsource(ppo_pixels.Agent.policy) == inspect.getsource(ppo_mujoco.Agent.policy)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((9, 8), (1, 9, 8)),
        ((9, 8, 3), (3, 9, 8)),
        ((3, 9, 8), (3, 9, 8)),
        ((2, 9, 8, 3), (6, 9, 8)),
    ],
)
def test_channels_come_first(shape, expected):
    assert channels_first(torch.zeros(5, *shape)).shape == (5, *expected)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("workers", [1, 2])
def test_stored_frames_give_back_the_stacks_that_were_acted_on(stack, workers):
    settings = {"num_envs": 2, "num_steps": 7, "frame_stack": stack, "env_workers": workers}
    args = ppo_pixels.Args(
        env="user_envs:Spot", env_kwargs={"steps": 5, "with_state": True}, **settings
    )
    with PixelEnvs(args, CPU) as envs:
        agent, seen, step = ppo_pixels.Agent(envs, args), [], envs.step
        envs.step = lambda action: seen.append(envs.obs["images/eye"]) or step(action)
        for _ in range(2):  # the second begins in mid-episode
            seen.clear()
            batch, frames = ppo_pixels.rollout(agent, envs, args, CPU)
            assert frames[batch["rows"].flatten(0, 1)]["images/eye"].equal(torch.cat(seen))
    (store,) = frames.stores.values()
    assert store.dtype == torch.uint8 and len(store) <= 2 * (7 + stack)
    darkest = torch.stack(seen)[:, 0].reshape(7, stack, -1).amin(-1)  # each frame's step number
    assert darkest[:5].tolist() == [
        x[-stack:] for x in ([0, 1, 2], [1, 2, 3], [2, 3, 4], [0] * 3, [0, 0, 1])
    ]


def test_a_time_limit_is_bootstrapped_from_the_final_stack():
    class Brightness(ppo_pixels.Agent):
        def forward(self, obs):
            return torch.zeros(2, 2), obs["images/obs"][:, -3:].flatten(1).amin(1).float()

    settings = {"num_envs": 2, "num_steps": 6, "env_workers": 1, "gamma": 0.5, "gae_lambda": 0}
    args = ppo_pixels.Args(env="user_envs:Spot", env_kwargs={"steps": 3}, **settings)
    with PixelEnvs(args, CPU) as envs:
        batch, _ = ppo_pixels.rollout(Brightness(envs, args), envs, args, CPU)
    target = ppo_pixels.add_advantages(batch | {"reward": torch.ones(6, 2)}, args)["target"]
    assert_close(target[:, 0], torch.tensor([1.5, 2, 2.5] * 2))


@pytest.mark.parametrize("kwargs", ["shape=[40,40,3]", "shape=[1,12,12] with_state=True"])
def test_it_learns_what_only_an_earlier_frame_shows(kwargs, capsys):
    env = ["--env", "user_envs:Spot", "--env-kwargs", *kwargs.split(), "--frame-stack", 2]
    run_main(ppo_pixels, *env, *SIZES, "--total-steps", 2560, "--lr", 1e-3, "--run-dir", "run")
    assert rows("run")[0]["charts/episodic_return"] < 0.75
    assert max(row["checks/ratio_error"] for row in rows("run")) < 1e-4
    run_main(ppo_pixels, "--eval", "--run-dir", "run", "--eval-episodes", 20)
    assert last_json(capsys.readouterr().out)["episodic_return"] == 1


def test_scoring_changes_no_training_and_a_run_resumes():
    flags = ["--env", "user_envs:Spot", *SIZES, "--total-steps", 192, "--run-dir"]
    run_main(ppo_pixels, *flags, "plain")
    run_main(ppo_pixels, *flags, "run", "--eval-every", 1)
    assert same_weights("plain", "run") and "eval/episodic_return" in rows("run")[0]
    run_main(ppo_pixels, "--resume", "--run-dir", "run", "--total-steps", 256)
    assert rows("run")[-1]["step"] == 256


@pytest.mark.parametrize("shape", [(3, 40, 40), (80, 80, 3)])
def test_an_image_of_another_shape_than_its_space_is_refused(shape, monkeypatch):
    monkeypatch.setattr(user_envs.Spot, "show", lambda _: np.zeros(shape, np.uint8))
    with pytest.raises(UserError, match=r"its space says \(40, 40, 3\)"):
        run_main(ppo_pixels, *SIZES, "--env", "user_envs:Spot")


def test_atari_is_preprocessed():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    with PixelEnvs(ppo_pixels.Args(num_envs=1), CPU) as envs:
        ale = envs.simulator.envs[0].unwrapped.ale
        before = ale.getEpisodeFrameNumber()
        envs.step(torch.tensor([0]))
        assert (
            envs.shapes["images/obs"] == (4, 84, 84) and ale.getEpisodeFrameNumber() == before + 4
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPole", "ppo_mujoco.py"),
        ("--env remote", "cannot train on --env remote"),
        ("--env user_envs:Spot --num-steps 100000000 --total-steps 999999999", "--num-steps"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        run_main(ppo_pixels, *SIZES, *flags.split())
