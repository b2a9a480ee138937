"""What FPO and DPPO must do as PPO does, and the action chunks that they have in common."""

import inspect
import json
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, last_json, rows, run_main, same_weights, untimed
from torch.testing import assert_close

from algos import dppo, fpo
from algos import ppo_mujoco as ppo
from shared.cli import parse_args
from shared.errors import UserError
from shared.make_envs import make_envs
from shared.optimizers import Soap

CPU = torch.device("cpu")
SIZES = ["--num-envs", 4, "--num-steps", 8, "--minibatch-size", 16]
PAIRINGS = pytest.mark.parametrize(
    ("script", "flags"),
    [(fpo, []), (dppo, []), (dppo, ["--policy", "flow"])],
    ids=["fpo", "dppo-diffusion", "dppo-flow"],
)


def loss_of(script):
    return fpo.fpo_loss if script is fpo else dppo.dppo_loss


def samples_of(script, agent, steps, args):
    batch = script.add_advantages(agent, steps, args)
    return dppo.inner_process(agent, batch, args) if script is dppo else batch


def collect(script, *flags):
    args = parse_args(script.Args, [str(flag) for flag in (*SIZES, *flags)])
    with make_envs(args) as envs:
        agent = script.Agent(envs.obs_size, envs.action_size, args)
        return args, agent, script.rollout(agent, envs, args, CPU)


@pytest.mark.parametrize("script", [fpo, dppo])
def test_what_is_repeated_is_what_test_ppo_checks(script):
    for name in ("gae", "value_loss", "linear", "mlp"):
        assert inspect.getsource(getattr(script, name)) == inspect.getsource(getattr(ppo, name))
    for name in ("Actor", "add_advantages", "bound_loss", "make_optimizer", "set_rates"):
        assert inspect.getsource(getattr(fpo, name)) == inspect.getsource(getattr(dppo, name))
    ours, theirs = ([field.name for field in fields(s.Args)] for s in (script, ppo))
    gaussian = {"entropy_coef", "exploration", "min_advantage_std", "std_lr"}
    assert set(theirs) - set(ours) == gaussian | {"weight_decay", "replay"}
    assert [name for name in ours if name in theirs] == [name for name in theirs if name in ours]


@pytest.mark.parametrize("normalize", [True, False])
def test_fpo_estimates_advantages_as_ppo_does(normalize):
    args, agent, steps = collect(fpo, "--env", "Pendulum")
    args.normalize_advantages = normalize
    theirs = ppo.add_advantages(agent, steps, SimpleNamespace(**vars(args), min_advantage_std=0))
    assert_close(fpo.add_advantages(agent, steps, args), theirs, atol=0, rtol=0)


@pytest.mark.parametrize("iteration", [0, 25])
def test_fpo_sets_its_rates_as_ppo_does(iteration):
    rates = []
    for script in (fpo, ppo):
        optimizer = SimpleNamespace(param_groups=[{}, {}])
        args = script.Args(lr=1.0, critic_lr=2.0, init_from="clone")
        rates.append((script.set_rates(optimizer, iteration, 50, args), optimizer.param_groups))
    assert rates[0] == rates[1]


@pytest.mark.parametrize("script", [fpo, dppo])
@pytest.mark.parametrize(("name", "kind"), [("soap", Soap), ("adam", torch.optim.Adam)])
def test_either_optimiser_moves_each_network_at_its_own_rate(script, name, kind):
    args, agent, steps = collect(script, "--optimizer", name)
    optimizer, batch = script.make_optimizer(agent, args), script.add_advantages(agent, steps, args)
    assert type(optimizer) is kind
    for group, network in enumerate(("actor.", "critic.")):
        before = {key: x.clone() for key, x in agent.named_parameters()}
        optimizer.param_groups[group]["lr"], optimizer.param_groups[1 - group]["lr"] = 1e-3, 0.0
        script.update(agent, optimizer, batch, args, loss_of(script))
        moved = {key for key, x in agent.named_parameters() if not x.equal(before[key])}
        assert moved == {key for key in before if key.startswith(network)}


@pytest.mark.parametrize("norm", ["--layer-norm", "--no-layer-norm"])
def test_dppo_takes_over_a_flow_from_fpo_with_or_without_layer_norms(norm):
    run_main(fpo, *SIZES, norm, "--total-steps", 32, "--run-dir", "source")
    tuning = ["--init-from", "source", "--optimizer", "soap", "--critic-warmup", 0]
    run_main(dppo, *SIZES, *tuning, "--total-steps", 32, "--run-dir", "run")
    source, tuned = (checkpoint(x)["state"]["agent"] for x in ("source", "run"))
    actor = [key for key in source if key.startswith("actor.net.")]
    assert len(actor) == (10 if norm == "--layer-norm" else 6)
    for key in actor:
        assert tuned[key.replace("actor.", "base.")].equal(source[key])
        assert not tuned[key].equal(source[key])


@PAIRINGS
@pytest.mark.parametrize(("ending", "last"), [("truncated", 1 + 0.9 * 3), ("terminated", 1)])
def test_a_chunk_is_one_transition_with_one_discount(script, flags, ending, last):
    env = ["--env", "toy_envs:Counter", "--env-kwargs", f"ending={ending}"]
    settings = ["--horizon", 3, "--replan", 2, "--gamma", 0.9, "--gae-lambda", 0]
    args, agent, batch = collect(script, *flags, *env, *settings)
    agent.critic = torch.nn.Identity()  # V(s) = s
    target = script.add_advantages(agent, batch, args)["target"]
    assert_close(target.reshape(8, -1)[:4, 0], torch.tensor([2 + 0.9 * 2, last] * 2))


@pytest.mark.parametrize("script", [ppo, fpo, dppo])
@pytest.mark.parametrize("refresh", [True, False])
def test_each_epoch_takes_its_targets_from_the_critic_as_it_then_is(script, refresh, monkeypatch):
    """With a reward of 1, no ending and lambda 0, a target is 1 + gamma V(s')."""
    seen, minibatches, update = [], script.minibatches, script.update

    def constant_critic(agent, optimizer, *rest):
        def before_an_epoch(batch, size):
            seen.append([batch[x].unique().item() for x in ("target", "old_value")])
            yield from minibatches(batch, size)
            monkeypatch.setattr(script.Agent, "value", value_of(10.0 * len(seen)))

        monkeypatch.setattr(script, "minibatches", before_an_epoch)
        return update(agent, optimizer, *rest)

    def value_of(number):
        return lambda _, obs: torch.full(obs.shape[:-1], number)

    monkeypatch.setattr(script.Agent, "value", value_of(0.0))
    monkeypatch.setattr(script.RewardNormalizer, "forward", lambda _, x: torch.ones_like(x))
    monkeypatch.setattr(script, "update", constant_critic)
    flags = [
        "--env",
        "Pendulum",
        "--total-steps",
        "32",
        "--epochs",
        "3",
        "--gamma",
        "0.5",
        "--gae-lambda",
        "0",
    ]
    run_main(script, *SIZES, *flags, f"--{'' if refresh else 'no-'}refresh-advantages")
    assert seen == ([[1, 0], [6, 0], [11, 0]] if refresh else [[1, 0]] * 3)


@PAIRINGS
@pytest.mark.parametrize(("guess", "cost"), [(0.9, 0), (3.0, 4), (-1.5, 0.25)])
def test_the_bound_loss_is_the_squared_excess_of_each_executed_guess(script, flags, guess, cost):
    chunks = ["--env", "toy_envs:Counter", "--horizon", 3, "--replan", 2]
    args, agent, steps = collect(script, *flags, *chunks)
    batch = samples_of(script, agent, steps, args)
    agent.actor.forward = lambda obs, x, t: (x - guess) / t[..., None, None]
    batch["advantage"].zero_()
    loss = [loss_of(script)(agent, batch, replace(args, bound_coef=x))[0] for x in (0.0, 0.1)]
    executed = 1.5 * 2  # an episode has three steps in two decisions, and an action two numbers
    assert (loss[1] - loss[0]).item() == pytest.approx(0.1 * cost * executed, abs=1e-4)


@pytest.mark.parametrize("script", [fpo, dppo])
@pytest.mark.parametrize(("high", "weight"), [(2.0, 0.03), (np.inf, 0.0)])
def test_only_bounded_actions_get_a_bound_loss_by_default(script, high, weight, monkeypatch):
    def with_that_bound(name, **_):
        env = gym.envs.classic_control.PendulumEnv()
        env.action_space = gym.spaces.Box(-2.0, high, (1,))
        return env

    monkeypatch.setattr(gym, "make", with_that_bound)
    run_main(script, *SIZES, "--env", "Pendulum", "--total-steps", 32, "--run-dir", "run")
    assert json.loads(Path("run/config.json").read_text())["bound_coef"] == weight


@pytest.mark.parametrize("script", [fpo, dppo])
def test_the_args_that_trained_a_run_also_evaluate_it(script, capsys):
    sizes = {"num_envs": 2, "num_steps": 4, "minibatch_size": 8, "total_steps": 8}
    args = script.Args(env="Pendulum", run_dir="run", eval_episodes=1, **sizes)
    script.main(args)
    script.main(replace(args, eval=True))
    assert last_json(capsys.readouterr().out)["step"] == 8


@PAIRINGS
def test_steps_that_were_not_executed_get_no_gradient(script, flags):
    chunks = ["--env", "toy_envs:Counter", "--horizon", 3, "--replan", 2]
    args, agent, batch = collect(script, *flags, *chunks)
    samples = samples_of(script, agent, batch, args)
    outputs = []
    agent.actor.register_forward_hook(lambda _, __, output: outputs.append(output))
    gradient = torch.autograd.grad(loss_of(script)(agent, samples, args)[0], outputs)[0]
    touched = gradient.reshape(8, 4, -1, 3, 2).ne(0).any(-1).any(2).any(1)  # [T, H]
    assert touched.tolist() == [[True, True, False], [True, False, False]] * 4


@PAIRINGS
def test_a_chunked_run_resumes_to_the_same_end_on_either_route(script, flags, monkeypatch, capsys):
    flags = [*flags, *SIZES, "--horizon", 4, "--replan", 3, "--total-steps", 96 * 6]
    run_main(script, *flags, "--run-dir", "whole")
    run_main(script, *flags, "--run-dir", "plain", "--no-fast-path")
    set_rates = script.set_rates
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script, "set_rates", lambda *a: 1 / (a[1] - 3) and set_rates(*a))
        run_main(script, *flags, "--run-dir", "cut")
    run_main(script, "--resume", "--run-dir", "cut")
    assert same_weights("whole", "cut") and untimed("whole") == untimed("cut")
    assert same_weights("whole", "plain")
    assert 96 * 5 < rows("whole")[-1]["step"] < 96 * 6  # episodes ended in mid-chunk
    assert max(row["checks/ratio_error"] for row in rows("whole")) < 1e-4
    run_main(script, "--eval", "--run-dir", "cut", "--eval-episodes", 3)
    assert last_json(capsys.readouterr().out)["episodes"] == 3


@PAIRINGS
def test_learning_from_nested_observations_and_wide_bounds(script, flags, capsys):
    sizes = "--env toy_envs:Aim-v0 --total-steps 10000 --num-steps 4 --minibatch-size 64"
    run_main(script, *flags, *sizes.split(), "--run-dir", "run")
    run_main(script, "--eval", "--run-dir", "run", "--eval-episodes", 30)
    assert rows("run")[0]["charts/success_rate"] < 0.3
    assert last_json(capsys.readouterr().out)["success_rate"] > 0.9


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (fpo, "--env CartPole", "Discrete action space"),
        (dppo, "--env CartPole", "Discrete action space"),
        (fpo, "--horizon 2 --replan 3", "--replan 3 is more than"),
        (dppo, "--horizon 2 --replan 3", "--replan 3 is more than"),
        (fpo, "--horizon 4 --total-steps 2048", "less than one rollout"),
        (fpo, "--denoise-steps 1", "cannot explore"),
        (fpo, "--noise-draws 0", "at least 1"),
        (dppo, "--denoise-steps 3 --trained-denoise-steps 4", "exceeds --denoise-steps"),
        (dppo, "--min-std 0", "above 0"),
        (fpo, "--save-demos a.npz", "needs --eval"),
    ],
)
def test_bad_flags_leave_no_folder(script, flags, message):
    with pytest.raises(UserError, match=message):
        run_main(script, *flags.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("writer", "reader"), [(ppo, fpo), (fpo, dppo), (dppo, fpo), (dppo, ppo)])
def test_a_siblings_run_is_not_taken_for_ones_own(writer, reader):
    run_main(writer, *SIZES, "--total-steps", 32, "--run-dir", "run")
    with pytest.raises(UserError, match="another script"):
        run_main(reader, "--eval", "--run-dir", "run")
