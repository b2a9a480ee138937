"""dppo_pixels.py: its maths, its rollouts here and through clients, and its exports."""

import inspect
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from camera_envs import Beacon, write_hdf5
from helpers import background, checkpoint, free_port, last_json, rows, run_main, same_weights
from torch.testing import assert_close

from algos import clone, dppo, dppo_pixels
from envs import client
from shared.errors import UserError
from shared.pixels import Frames, PixelEnvs

CPU, BEACON = torch.device("cpu"), "camera_envs:Beacon"
SIZES = ["--num-envs", 4, "--num-steps", 8, "--minibatch-size", 16, "--env-workers", 1]
SIZES += ["--threads", 1]
TUNE = ["--init-from", "clone", *SIZES, "--critic-warmup", 1]


def make_clone(*flags, steps=2, **options):
    write_hdf5("a.hdf5", **options)
    sizes = ["--hidden-size", 32, "--minibatch-size", 32, "--shift", 1, "--threads", 1]
    flags = ["--demos", "a.hdf5", "--env", BEACON, *sizes, "--total-steps", steps, *flags]
    run_main(clone, *flags, "--run-dir", "clone")


def collect(keep_frames=False, **settings):
    usual = {"env": BEACON, "num_envs": 3, "num_steps": 6, "env_workers": 1, "horizon": 3}
    args = dppo_pixels.Args(**usual | {"replan": 2, "minibatch_size": 6} | settings)
    with PixelEnvs(args, CPU) as envs:
        agent = dppo_pixels.Agent(envs, args)
        frames = Frames(envs, args.num_steps) if keep_frames else None
        return args, agent, dppo_pixels.rollout(agent, envs, args, frames), frames


def test_what_is_repeated_is_what_test_dppo_checks():
    for name in ("linear", "mlp", "ddpm_schedule", "step_log_prob", "gae", "bound_loss"):
        ours, theirs = (inspect.getsource(getattr(x, name)) for x in (dppo_pixels, dppo))
        assert ours == theirs
    for owner, name in (("Actor", "forward"), ("Agent", "step_towards"), ("Agent", "value")):
        ours, theirs = (getattr(getattr(x, owner), name) for x in (dppo_pixels, dppo))
        assert inspect.getsource(ours) == inspect.getsource(theirs)


@pytest.mark.parametrize("steps", [1, 2, 4, 9])
@pytest.mark.parametrize("level", [0, 0.3, 0.7, 1])
def test_a_flows_step_lands_on_the_blend_that_the_next_step_expects(steps, level):
    """With a right guess, x = (1 - t) action + t noise must stay so at each later t."""
    signal, spread, clean_share, x_share, std = dppo_pixels.flow_schedule(steps, level).T
    next_t = torch.arange(steps - 1, -1, -1).double() / steps
    assert_close(clean_share + x_share * signal, 1 - next_t)
    assert_close(torch.hypot(x_share * spread, std), next_t)
    assert_close(std, next_t * np.sin(level * np.pi / 2))


def test_without_new_noise_it_acts_as_the_clone_does(capsys):
    make_clone(steps=20)
    still = ["--noise-level", 0, "--critic-warmup", 9, "--total-steps", 32]
    run_main(dppo_pixels, *TUNE, *still, "--run-dir", "run")
    scores = []
    for script, folder in ((clone, "clone"), (dppo_pixels, "run")):
        run_main(script, "--eval", "--run-dir", folder)
        scores.append(last_json(capsys.readouterr().out)["episodic_return"])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize("policy", ["flow", "diffusion"])
def test_steps_are_scored_by_the_gaussians_that_drew_them(policy):
    args, agent, batch, frames = collect(True, policy=policy, num_envs=32, minibatch_size=192)
    residuals = (batch["chain"][:, :, 1:] - batch["mean"]) / batch["std"]
    assert_close(residuals.movedim(2, 0).flatten(1).std(1), torch.ones(4), atol=0.1, rtol=0)
    (minibatch,) = dppo_pixels.minibatches(dppo_pixels.add_advantages(agent, batch, args), 192)
    assert_close(agent.encoder(minibatch | frames[minibatch["rows"]]), minibatch["obs"])
    log_ratio = dppo_pixels.dppo_loss(agent, minibatch, args)[1]["log_ratio"]
    assert log_ratio.shape == (192, 4) and log_ratio.abs().max() < 1e-4


def test_the_loss_of_a_worked_example():
    args, agent, batch, _ = collect(num_envs=1, num_steps=2, denoise_steps=2, clip=0.1)
    minibatch = {name: x[:, 0] for name, x in batch.items()}
    minibatch["old_log_prob"] -= torch.tensor([[1.5, 0.8], [1.5, 0.8]]).log()  # the ratios
    minibatch |= {"advantage": torch.tensor([2.0, -1.0]), "target": torch.tensor([1.0, 3.0])}
    agent.value = lambda obs: torch.zeros(2)
    loss, parts = dppo_pixels.dppo_loss(agent, minibatch, replace(args, bound_coef=0))
    policy_loss = -(2 * 1.1 + 2 * 0.8 - 1.5 - 0.9) / 4
    assert parts["policy_loss"].item() == pytest.approx(policy_loss, abs=1e-4)
    assert loss.item() == pytest.approx(policy_loss + 0.5 * 0.5 * (1 + 9) / 2, abs=1e-4)


def test_a_time_limit_is_bootstrapped_from_the_last_image_and_a_chunk_stops_there(monkeypatch):
    def show(env):
        return {"front": np.full((16, 16, 3), env.t, np.uint8)}

    monkeypatch.setattr(Beacon, "show", show)
    monkeypatch.setattr(Beacon, "light", 0, raising=False)
    settings = {"env_kwargs": {"keys": "front"}, "gamma": 0.5, "gae_lambda": 0}
    monkeypatch.setattr(
        dppo_pixels.Keypoints, "forward", lambda _, x: x[:, 0, 0, :1].float().repeat(1, 64)
    )
    args, agent, batch, _ = collect(**settings)
    agent.value = lambda obs: obs[..., 0]  # the steps taken, as the image shows them
    target = dppo_pixels.add_advantages(agent, batch | {"reward": torch.ones(6, 3)}, args)["target"]
    assert target[:, 0].tolist() == [1 + 0.5 * 2, 1 + 0.5 * 4, 1 + 0.5 * 5] * 2

    outputs = []
    agent.actor.register_forward_hook(lambda _, __, output: outputs.append(output))
    first = {k: x[:, 0] for k, x in dppo_pixels.add_advantages(agent, batch, args).items()}
    gradient = torch.autograd.grad(dppo_pixels.dppo_loss(agent, first, args)[0], outputs)[0]
    touched = gradient.ne(0).any(-1).any(1)  # [T, H]
    assert touched.sum(1).tolist() == [2, 2, 1] * 2 and touched[:, 0].all()


@pytest.mark.parametrize("rate", [0, 1e-4])
def test_each_network_moves_only_when_it_should(rate):
    make_clone()
    start = checkpoint("clone")["state"]["agent"]
    for steps, moved in ((32, set()), (64, {"actor", "encoder"} if rate else {"actor"})):
        flags = ["--total-steps", steps, "--encoder-lr", rate, "--run-dir", steps]
        run_main(dppo_pixels, *TUNE, *flags)
        tuned = checkpoint(str(steps))["state"]["agent"]
        own = {k: k.replace("encoder.", "normalizer.", 1) for k in tuned if "critic" not in k}
        assert {k.split(".")[0] for k, x in own.items() if not tuned[k].equal(start[x])} == moved
    assert tuned["encoder.normalizer.shift"].tolist() == [2, 3]
    assert max(row["checks/ratio_error"] for row in rows("64")) < 1e-3


@pytest.mark.parametrize("flags", ["--policy flow", "--policy diffusion"])
def test_it_improves_on_a_clone_of_timid_demonstrations(flags, capsys):
    make_clone(*flags.split(), steps=150, gain=0.3)
    sizes = "--num-envs 16 --num-steps 16 --minibatch-size 64 --total-steps 6144 --gamma 0"
    run_main(dppo_pixels, *TUNE, *sizes.split(), "--clip", 0.2, "--run-dir", "run")
    assert rows("run")[0]["charts/episodic_return"] < -6
    run_main(dppo_pixels, "--eval", "--run-dir", "run")
    assert last_json(capsys.readouterr().out)["episodic_return"] > -3


def test_scoring_changes_no_training_and_a_run_goes_on_without_its_clone():
    make_clone("--horizon", 2)
    run_main(dppo_pixels, *TUNE, "--total-steps", 192, "--run-dir", "plain")
    scored = ["--eval-every", 1, "--eval-episodes", 1]
    run_main(dppo_pixels, *TUNE, "--total-steps", 192, *scored, "--run-dir", "run")
    assert same_weights("plain", "run") and "eval/episodic_return" in rows("run")[0]
    assert json.loads(Path("run/config.json").read_text())["gamma"] == 0.986  # for two steps
    shutil.rmtree("clone")
    run_main(dppo_pixels, "--resume", "--run-dir", "run", "--total-steps", 256)
    assert len(rows("run")) == 4
    run_main(dppo_pixels, *TUNE, "--init-from", "run", "--total-steps", 64, "--run-dir", "next")
    name = "actor.net.0.weight"
    assert checkpoint("next")["state"]["agent"][name].equal(
        checkpoint("run")["state"]["agent"][name]
    )


@pytest.mark.parametrize(
    ("env", "options", "keys"),
    [
        (BEACON, {"keys": "secret,left,side,taken,front"}, "front side taken left"),
        ("camera_envs:nested", {}, "pixels/side=side pixels/front=front taken"),
        ("camera_envs:bare", {}, "front"),
    ],
)
def test_a_client_trains_the_same_weights_as_this_process(env, options, keys, capsys):
    make_clone("--horizon", 3, "--replan", 2, "--env", env, "--obs-keys", *keys.split())
    flags, port = [*TUNE, "--total-steps", 192, "--encoder-lr", 1e-4], free_port()
    run_main(dppo_pixels, *flags, "--run-dir", "here")
    hosted = client.Args(env=env, env_kwargs=options, port=port, num_envs=4, wait=1)
    serving = background(client.main, hosted)
    run_main(dppo_pixels, *flags, "--env", "remote", "--port", port, "--run-dir", "there")
    serving.result(60)
    assert same_weights("here", "there")

    serving, scores = background(client.main, hosted), []
    for folder in ("there", "here"):
        run_main(dppo_pixels, "--eval", "--no-greedy", "--run-dir", folder)
        serving.result(60)
        scores += [x for x in capsys.readouterr().out.splitlines() if "episodic_return" in x]
    assert last_json(scores[0]) == pytest.approx(last_json(scores[1]))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_the_export_takes_the_cameras_own_images_and_scores_the_same(suffix, capsys):
    if suffix == "onnx":
        runtime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    make_clone("--horizon", 2, "--image-size", 16, "--env-kwargs", "side=32", side=32, steps=20)
    run_main(dppo_pixels, *TUNE, "--total-steps", 128, "--run-dir", "run")
    run_main(dppo_pixels, "--eval", "--run-dir", "run", "--export", f"a.{suffix}")
    args = dppo_pixels.Args(env=BEACON, env_kwargs={"side": 32}, image_size=16, num_envs=5)
    with PixelEnvs(args := replace(args, horizon=2, hidden_size=32), CPU) as envs:
        agent = dppo_pixels.Agent(envs, args)
        agent.load_state_dict(checkpoint("run")["state"]["agent"])
        given = {name: np.float32(envs.inner.obs[name]) for name in ("front", "side")}
        given["state"] = np.float32([[0, 5]] * 5)
        expected = 4 * agent.act(envs.obs, greedy=True).detach().clamp(-1, 1)
    assert given["front"].shape == (5, 32, 32, 3) and envs.shapes["images/front"] == (3, 16, 16)
    if suffix == "onnx":
        found = torch.tensor(runtime.InferenceSession("a.onnx").run(None, given)[0])
    else:
        found = torch.export.load("a.pt2").module()(*map(torch.tensor, given.values()))
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_gradient_does_not_depend_on_the_micro_batch_size():
    args, agent, batch, frames = collect(True, minibatch_size=18, epochs=1, max_grad_norm=1e9)
    gradients = []
    for size in (18, 5):
        still = torch.optim.SGD(agent.parameters(), lr=0)
        dppo_pixels.update(agent, still, batch, frames, replace(args, micro_batch_size=size))
        gradients.append({name: x.grad.clone() for name, x in agent.named_parameters()})
    assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert gradients[0]["encoder.cameras.1.net.0.weight"].abs().max() > 1e-4


def test_the_wrong_source_is_named():
    with pytest.raises(UserError, match="Name a clone with cameras"):
        run_main(dppo_pixels)
    make_clone()
    with pytest.raises(UserError, match=r"dppo_pixels\.py"):
        run_main(dppo, *TUNE)
    with pytest.raises(UserError, match="needs --image-size 128"):
        run_main(dppo_pixels, *TUNE, "--image-size", 8)
    shutil.rmtree("clone")
    make_clone("--env-kwargs", "keys=secret")
    with pytest.raises(UserError, match="a flow policy without cameras"):
        run_main(dppo_pixels, *TUNE, "--env-kwargs", "keys=secret,front")
    shutil.rmtree("clone")
    make_clone("--policy", "gaussian")
    with pytest.raises(UserError, match=r"gaussian policy with cameras.\n.*flow or diffusion"):
        run_main(dppo_pixels, *TUNE)
