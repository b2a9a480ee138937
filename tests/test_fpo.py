"""The functions of algos/fpo.py against worked answers."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from algos import fpo
from shared.make_envs import make_envs

CPU = torch.device("cpu")


class Oracle(nn.Module):
    """The exact velocity, when `action` is the only action there is."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, obs, x, t):
        return (x - self.action) / t[..., None, None]


def collect(env="Pendulum", **settings):
    args = fpo.Args(env=env, **{"num_envs": 3, "num_steps": 8, "minibatch_size": 6, **settings})
    args.replan = args.replan or args.horizon
    with make_envs(args) as envs:
        agent = fpo.Agent(envs.obs_size, envs.action_size, args)
        nn.init.normal_(agent.actor.net[-1].weight, std=0.3)
        batch = fpo.rollout(agent, envs, args, CPU)
    return args, agent, fpo.add_advantages(agent, batch, args)


@pytest.mark.parametrize("steps", [1, 3, 10])
@pytest.mark.parametrize("weighting", ["noise", "velocity"])
def test_an_oracle_has_no_loss_and_recovers_the_action(steps, weighting):
    action = torch.randn(3, 2)
    agent = fpo.Agent(4, 2, fpo.Args(horizon=3, denoise_steps=steps))
    agent.actor = Oracle(action)
    assert_close(agent.sample(torch.randn(5, 4)), action.expand(5, 3, 2))
    batch = {
        "obs": torch.randn(5, 4),
        "action": action.expand(5, 3, 2),
        "noise": torch.randn(5, 7, 3, 2),
        "time": torch.rand(5, 7).clamp(min=0.01),
        "executed": torch.ones(5, 3, dtype=bool),
    }
    assert fpo.flow_loss(agent.actor, batch, weighting).max() < 1e-8
    assert fpo.flow_loss(Oracle(action + 1), batch, weighting).min() > 1e-8


@pytest.mark.parametrize(("weighting", "expected"), [("velocity", 2.75), ("noise", 2.75 * 9 / 16)])
def test_flow_loss_is_a_mean_over_dimensions_and_a_sum_over_executed_steps(weighting, expected):
    batch = {
        "obs": torch.zeros(1, 1),
        "action": torch.tensor([[[1.0, 0], [0, 0], [9, 9], [9, 9]]]),
        "noise": torch.tensor([[[[1.0, 2], [2, 0], [0, 0], [0, 0]]]]),
        "time": torch.tensor([[0.25]]),
        "executed": torch.tensor([[True, True, False]]),
    }
    # x is (1, 0.5) and (0.5, 0), and the velocities are (0, 2) and (2, 0). A network that returns
    # x is off by (1, -1.5) and (-1.5, 0).
    loss = fpo.flow_loss(lambda obs, x, t: x, batch, weighting)
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(("whole_chunk", "trained_steps"), [(False, 2), (True, 5)])
def test_which_steps_of_a_chunk_get_a_gradient(whole_chunk, trained_steps):
    args, agent, batch = collect(horizon=5, replan=2, whole_chunk=whole_chunk)
    loss, parts = fpo.fpo_loss(agent, batch, args)
    (gradient,) = torch.autograd.grad(loss, agent.actor.net[-1].bias)  # Pendulum: one for each step
    assert (gradient != 0).tolist() == [step < trained_steps for step in range(5)]
    assert parts["log_ratio"].abs().max() < 1e-5


def test_one_ratio_or_one_for_each_draw():
    new, old = torch.tensor([[1.0, 2.0]]), torch.tensor([[2.0, 1.5]])
    assert fpo.flow_log_ratio(new, old, per_sample=True).tolist() == [[1, -0.5]]
    assert fpo.flow_log_ratio(new, old, per_sample=False).tolist() == [[0.25]]


@pytest.mark.parametrize("per_sample", [True, False])
def test_a_relative_ratio_is_the_share_by_which_the_loss_fell(per_sample):
    args, agent, batch = collect(relative_ratio=True, per_sample_ratio=per_sample)
    loss = batch["old_loss"]
    for factor in (2, 1e9):
        batch["old_loss"] = factor * loss
        log_ratio = fpo.fpo_loss(agent, batch, args)[1]["log_ratio"].mean(-1)
        assert_close(log_ratio, (factor - 1) / (factor + 0.01 / loss.mean(-1)))
        assert log_ratio.max() <= 1 + 1e-6


@pytest.mark.parametrize("normalize", [True, False])
def test_the_shift_raises_the_advantages_and_leaves_the_critics_targets(normalize):
    parts = []
    for shift in (0, 0.25):
        torch.manual_seed(0)
        args, agent, batch = collect(advantage_shift=shift, normalize_advantages=normalize)
        parts.append(fpo.fpo_loss(agent, batch, args)[1])
    # Every ratio is 1, so the policy loss is minus the mean advantage.
    assert_close(parts[1]["policy_loss"], parts[0]["policy_loss"] - 0.25)
    assert_close(parts[1]["value_loss"], parts[0]["value_loss"])


@pytest.mark.parametrize(
    ("asymmetric", "objectives", "slopes"),
    [
        (False, [1.2, 0.5, -3.0, -1.6, -1.6], [0, 1, -2, 0, None]),
        (True, [1.2, 0.5, -3 - 1.25, -1 - 1.25, -1.6 - 0.2], [0, 1, -7, 3, 0]),
    ],
)
def test_trust_regions_by_hand(asymmetric, objectives, slopes):
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5, 0.8], requires_grad=True)
    loss = fpo.clipped_policy_loss(ratio, torch.tensor([1.0, 1, -2, -2, -2]), 0.2, asymmetric)
    assert loss.item() == pytest.approx(-sum(objectives) / 5)
    for found, slope in zip(torch.autograd.grad(-5 * loss, ratio)[0], slopes, strict=True):
        assert slope is None or found.item() == pytest.approx(slope, abs=1e-5)


@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.parametrize("weighting", ["noise", "velocity"])
def test_ratio_starts_at_one_and_follows_the_advantage(per_sample, weighting):
    options = {"per_sample_ratio": per_sample, "loss_weighting": weighting}
    args, agent, batch = collect(horizon=3, replan=2, **options)
    assert batch["action"].abs().max() > 1  # so the environment saw a clipped copy
    optimizer = torch.optim.SGD(agent.actor.parameters(), 1e-4)
    assert fpo.update(agent, optimizer, batch, args, fpo.fpo_loss)["checks/ratio_error"] < 1e-5
    log_ratio = fpo.fpo_loss(agent, batch, args)[1]["log_ratio"].mean(-1)
    lowered = batch["old_loss"] - fpo.flow_loss(agent.actor, batch, weighting)
    assert_close(log_ratio, lowered.mean(-1))
    assert (log_ratio * batch["advantage"]).mean() > 0


def test_fresh_noise_would_be_reported():
    args, agent, batch = collect()
    batch["noise"] = torch.randn_like(batch["noise"])
    scalars = fpo.update(agent, fpo.make_optimizer(agent, args), batch, args, fpo.fpo_loss)
    assert scalars["checks/ratio_error"] > 0.1 and all(map(math.isfinite, scalars.values()))


def test_an_untrained_flow_ends_in_the_first_gaussian():
    agent = fpo.Agent(1, 8, fpo.Args(denoise_steps=100, init_std=0.3))
    std, mean = torch.std_mean(agent.sample(torch.zeros(500, 1)))
    assert [mean.item(), std.item()] == pytest.approx([0, 0.3], abs=0.015)


def test_only_sampling_uses_noise():
    _, agent, _ = collect()
    obs = torch.randn(4, 3)
    assert agent.act(obs, greedy=True).equal(agent.act(obs, greedy=True))
    assert not agent.act(obs, greedy=False).equal(agent.act(obs, greedy=False))


def test_a_ratio_past_its_cap_is_still_pulled_back():
    args, agent, batch = collect()
    batch["advantage"] = -torch.ones_like(batch["advantage"])
    gradients = []
    for log_ratio in (2.999, 3.1, 90):
        loss = fpo.fpo_loss(agent, batch | {"old_loss": batch["old_loss"] + log_ratio}, args)[0]
        gradients.append(torch.autograd.grad(loss, agent.actor.net[-1].weight)[0])
    assert gradients[0].norm() > 1
    for gradient in gradients[1:]:
        assert_close(gradient, gradients[0], rtol=0.01, atol=0.01 * gradients[0].abs().max())
