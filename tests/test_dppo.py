"""The functions of algos/dppo.py against worked answers."""

import math

import pytest
import torch
from helpers import checkpoint, last_json, run_main
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

from algos import dppo, dppo_pi05
from shared.make_envs import make_envs

CPU = torch.device("cpu")
POLICIES = ["diffusion", "flow"]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = lambda obs, x, t: function(x, t[..., None, None])


def collect(env="Pendulum", **settings):
    args = dppo.Args(env=env, **{"num_envs": 3, "num_steps": 8, "minibatch_size": 6, **settings})
    args.replan = args.replan or args.horizon
    with make_envs(args) as envs:
        agent = dppo.Agent(envs.obs_size, envs.action_size, args)
        nn.init.normal_(agent.actor.net[-1].weight, std=0.3)
        batch = dppo.rollout(agent, envs, args, CPU)
    return args, agent, dppo.add_advantages(agent, batch, args)


def transition(agent, network, obs, x, k):
    return agent.step_towards(agent.guess(network, obs, x, k), x, k)


def alpha_bars(steps):
    """From the cleanest step to the noisiest, after a leading 1."""
    f = [math.cos((k / steps + 0.008) / 1.008 * math.pi / 2) ** 2 for k in range(steps + 1)]
    bars = [1.0]
    for k in range(steps):
        bars.append(bars[-1] * max(f[k + 1] / f[k], 0.001))
    return bars


def test_ddpm_deviations():
    ten, twenty = (dppo.ddpm_schedule(steps)[:, -1].flip(0).tolist() for steps in (10, 20))
    expected = [0, 0.144, 0.243, 0.327, 0.407, 0.488, 0.578, 0.687, 0.831, 0.987]
    assert ten == pytest.approx(expected, abs=6e-4)
    assert twenty[:5] + twenty[-1:] == pytest.approx(
        [0, 0.076, 0.123, 0.162, 0.195, 0.996], abs=6e-4
    )


@pytest.mark.parametrize(("steps", "entropy"), [(10, 0.3828), (20, -0.0040)])
def test_flow_entropy(steps, entropy):
    std = dppo.flow_schedule(steps, 1.0)[:, -1]
    assert Normal(0, std).entropy().mean().item() == pytest.approx(entropy, abs=1e-4)


def test_clip_schedule():
    expected = [1.00, 1.19, 1.45, 1.81, 2.32, 3.03, 4.01, 5.39, 7.32, 10.00]
    assert (1000 * dppo.clip_schedule(0.001, 0.01, 10)).tolist() == pytest.approx(
        expected, abs=6e-3
    )
    assert dppo.clip_schedule(0.001, 0.01, 1).tolist() == pytest.approx([0.01])


@pytest.mark.parametrize("k", range(6))
def test_a_ddpm_step_is_the_textbook_one_for_the_implied_noise(k):
    agent = dppo.Agent(1, 2, dppo.Args(denoise_steps=6, min_std=0.3))
    x, v = 2 * torch.randn(2, 50, 1, 2)
    cleaner, bar = alpha_bars(6)[5 - k : 7 - k]
    # Solve x = sqrt(bar) * action + sqrt(1 - bar) * noise and v = noise - action.
    beta, noise = 1 - bar / cleaner, (x + bar**0.5 * v) / (bar**0.5 + (1 - bar) ** 0.5)
    clean = ((x - (1 - bar) ** 0.5 * noise) / bar**0.5).clamp(-1, 1)
    mean = (beta * cleaner**0.5 * clean + (1 - beta) ** 0.5 * (1 - cleaner) * x) / (1 - bar)
    step = transition(agent, Function(lambda *_: v), None, x, torch.full((50,), k))
    assert_close(step.mean, mean, atol=1e-4, rtol=1e-4)
    std = max(0.3, (beta * (1 - cleaner) / (1 - bar)) ** 0.5)
    assert_close(step.stddev, torch.full_like(x, std))


@pytest.mark.parametrize("k", range(4))
def test_a_flow_step_is_the_sde(k):
    agent = dppo.Agent(1, 2, dppo.Args(policy="flow", denoise_steps=4, noise_level=0.7))
    x, v = 2 * torch.randn(2, 50, 1, 2)
    h, t = 0.25, 1 - k / 4
    s = 0.7 * math.sqrt(t / max(1 - t, h))
    step = transition(agent, Function(lambda *_: v), None, x, torch.full((50,), k))
    assert_close(step.mean, x - h * (v + s**2 / (2 * t) * (x + (1 - t) * v)))
    assert_close(step.stddev, torch.full_like(x, max(agent.min_std, s * h**0.5)))


def test_an_oracle_recovers_the_action_by_diffusion():
    action = torch.tensor([[0.7, -0.2]])
    agent = dppo.Agent(1, 2, dppo.Args(denoise_steps=8, min_std=1e-7))
    agent.actor = Function(lambda x, t: (x - action) / t)
    assert_close(agent.act(torch.zeros(9, 1), greedy=False), action.expand(9, 1, 2))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_long_untrained_chain_ends_in_the_first_gaussian(policy):
    """The actor starts as that Gaussian's exact denoiser, so any faulty step would show."""
    args = dppo.Args(policy=policy, denoise_steps=200, min_std=1e-7, init_std=0.3)
    std, mean = torch.std_mean(dppo.Agent(1, 8, args).act(torch.zeros(500, 1), greedy=False))
    assert [mean.item(), std.item()] == pytest.approx([0, 0.3], abs=0.015)


def test_log_prob_counts_what_was_executed_over_a_constant():
    x = torch.tensor([[[1.0, 3], [0, 2], [50, 50], [50, 50]]])
    found = dppo.step_log_prob(Normal(0.0, 1.0), x, torch.tensor([[True, True, False]]))
    assert found.item() == pytest.approx(-(14 / 2 + 2 * math.log(2 * math.pi)) / 6)


@pytest.mark.parametrize("script", [dppo, dppo_pi05])
def test_a_constant_advantage_has_no_gradient_where_an_action_can_end_the_episode(script):
    mean = torch.zeros((), requires_grad=True)
    quantiles = Normal(0.0, 1.0).icdf((torch.arange(100) + 0.5) / 100)
    x = torch.cartesian_prod(quantiles, quantiles)  # every chunk of two actions
    executed = torch.stack([x[:, 0].isfinite(), x[:, 0] < 0], 1)
    if script is dppo:
        log_prob = dppo.step_log_prob(Normal(mean, 1.0), x[..., None], executed)
    else:
        log_prob = script.step_log_prob(Normal(mean, 1.0), x[:, None, :, None], executed, 1)
    assert abs(torch.autograd.grad(log_prob.mean(), mean)[0]) < 1e-5


@pytest.mark.parametrize("policy", POLICIES)
def test_every_step_is_scored_with_the_noise_that_drew_it(policy):
    args, agent, batch = collect(policy=policy, num_envs=16, horizon=16, replan=1, min_std=0.3)
    batch = dppo.inner_process(agent, batch, args)
    step = transition(agent, agent.actor, batch["obs"], batch["x"], batch["k"])
    residual = (batch["next_x"] - step.mean) / step.stddev
    assert_close(residual.std((0, 2, 3)), torch.ones(agent.denoise_steps), atol=0.06, rtol=0)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("trained_denoise_steps", [1, 2, None])
def test_ratio_starts_at_one_and_the_base_stays_frozen(policy, trained_denoise_steps):
    args, agent, batch = collect(
        policy=policy, trained_denoise_steps=trained_denoise_steps, horizon=3, replan=2
    )
    before = {name: x.clone() for name, x in agent.state_dict().items()}
    optimizer = dppo.make_optimizer(agent, args)
    assert dppo.update(agent, optimizer, batch, args, dppo.dppo_loss)["checks/ratio_error"] < 1e-5
    moved = {
        name.split(".")[0] for name, x in agent.state_dict().items() if not x.equal(before[name])
    }
    assert moved == {"actor", "critic"} and hasattr(agent, "base") == bool(trained_denoise_steps)


def test_only_the_last_steps_use_the_trained_network():
    _, agent, _ = collect(policy="flow", denoise_steps=5, trained_denoise_steps=2)
    calls = []
    for name in ("base", "actor"):
        hook = lambda _, inputs, name=name: calls.append((name, round(inputs[2].item(), 3)))  # noqa: E731
        getattr(agent, name).register_forward_pre_hook(hook)
    assert agent.denoise(torch.zeros(1, 3))[0].shape[1] == 3
    assert calls == [("base", 1), ("base", 0.8), ("base", 0.6), ("actor", 0.4), ("actor", 0.2)]


def test_earlier_steps_get_less_advantage_and_a_tighter_clip():
    settings = {"denoise_gamma": 0.5, "first_clip": 0.01, "clip": 0.2}
    args, agent, batch = collect(denoise_steps=5, trained_denoise_steps=3, **settings)
    batch = dppo.inner_process(agent, batch, args)
    assert_close(batch["advantage"], batch["advantage"][:, -1:] * torch.tensor([0.25, 0.5, 1]))
    assert batch["advantage"][:, -1].std().item() == pytest.approx(1)
    assert batch["k"][7].tolist() == [2, 3, 4]
    assert batch["clip"][7, ::2].tolist() == pytest.approx([0.01, 0.2])
    assert batch["x"][:, 1:].equal(batch["next_x"][:, :-1])


def test_each_denoising_step_is_a_sample_once_an_epoch():
    args, agent, batch = collect(epochs=1, denoise_steps=4)
    batch["old_log_prob"], seen = torch.arange(96.0).view(8, 3, 4), []  # to tell the steps apart

    def spy(agent, minibatch, args):
        seen.append(minibatch["old_log_prob"])
        return dppo.dppo_loss(agent, minibatch, args)

    dppo.update(agent, dppo.make_optimizer(agent, args), batch, args, spy)
    assert len(seen) == 4 and sorted(torch.cat(seen).tolist()) == list(range(96))
    assert len(set((seen[0] // 4).tolist())) > 6  # more decisions than whole chains would give


def test_the_logged_deviation_is_the_mean_over_the_trained_steps():
    args, agent, batch = collect(denoise_steps=10, trained_denoise_steps=2, min_std=0.1)
    scalars = dppo.update(agent, dppo.make_optimizer(agent, args), batch, args, dppo.dppo_loss)
    assert scalars["charts/policy_std"] == pytest.approx((0.1 + 0.144) / 2, abs=1e-3)


@pytest.mark.parametrize("network", ["actor", "base"])
def test_a_reloaded_run_evaluates_with_both_networks(network, capsys):
    sizes = (
        "--num-envs 2 --num-steps 4 --minibatch-size 4 --total-steps 16 --trained-denoise-steps 2"
    )
    run_main(dppo, "--env", "Pendulum", *sizes.split(), "--run-dir", "run")
    saved, scores = checkpoint("run"), []
    for _ in range(2):
        run_main(dppo, "--eval", "--run-dir", "run", "--eval-episodes", 1)
        scores.append(last_json(capsys.readouterr().out)["episodic_return"])
        saved["state"]["agent"][f"{network}.net.4.bias"] += 0.5
        torch.save(saved, "run/checkpoint.pt")
    assert abs(scores[0] - scores[1]) > 0.1
