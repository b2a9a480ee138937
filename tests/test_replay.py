"""PPO's critic replay, its layer norms and its rate for the noise."""

import pytest
import torch
from helpers import checkpoint, run_main, same_weights, sizes, untimed
from torch.testing import assert_close

from algos import clone
from algos import ppo_mujoco as ppo
from shared.buffers import Past
from shared.errors import UserError

SIZES = ["--num-envs", 4, "--num-steps", 8, "--minibatch-size", 16]
ALL_ON = ["--optimizer", "soap", "--replay", 3, "--layer-norm", "--std-lr", 0.01]


def numbered(iteration, steps=3, envs=200):
    """A rollout whose rewards tell their iteration, step and environment."""
    reward = 10_000.0 * iteration + 1000 * torch.arange(steps)[:, None] + torch.arange(envs)
    obs = reward[..., None].expand(-1, -1, 2)
    ends = {"terminated": reward % 3 == 0, "truncated": reward % 7 == 0}
    return {"reward": reward, "raw_obs": obs, "next_obs": -obs, **ends}


def test_a_draw_has_whole_trajectories_of_the_latest_rollouts():
    past = Past(3, num_steps=3, num_envs=200, obs_size=2)
    for iteration, kept in enumerate([{0}, {0, 1}, {0, 1, 2}, {1, 2, 3}, {2, 3, 4}]):
        past.add(numbered(iteration), iteration)
        drawn = past.draw()
        source = drawn["reward"][0] // 10_000
        assert set(source.tolist()) == kept
        for number in kept:
            for name, column in numbered(number).items():
                assert drawn[name][:, source == number].equal(column[:, source == number])


def test_earlier_states_are_half_of_the_critics_loss_and_none_of_the_actors():
    args = ppo.Args(value_coef=1.0)
    agent = ppo.Agent(1, 1, False, args)
    agent.critic = torch.nn.Identity()  # V(s) = s
    minibatch = {x: torch.ones(2) for x in ("old_log_prob", "old_value", "advantage")}
    minibatch |= {"obs": torch.ones(2, 1), "action": torch.ones(2, 1), "target": torch.zeros(2)}
    earlier = {"past_obs": torch.tensor([[2.0], [5.0]]), "past_target": torch.ones(2)}
    alone, both = (ppo.ppo_loss(agent, minibatch | x, args)[1] for x in ({}, earlier))
    assert alone["value_loss"] == 0.5 and both["value_loss"] == (1 + 1 + 1 + 16) / 4 / 2
    assert alone["policy_loss"] == both["policy_loss"]


def test_earlier_states_get_their_targets_from_the_critic_as_it_is_now():
    args = ppo.Args(replay=1, gamma=0.5, gae_lambda=0.5, epochs=1, minibatch_size=3)
    agent, past, seen = ppo.Agent(1, 1, False, args), Past(1, 3, 1, 1), {}
    agent.value = lambda obs: obs.squeeze(-1)
    states, never = torch.tensor([0.0, 1, 2]).view(3, 1, 1), torch.zeros(3, 1, dtype=torch.bool)
    steps = {"raw_obs": states, "next_obs": states + 1, "reward": torch.ones(3, 1)}
    steps |= {"terminated": states[..., 0] == 2, "truncated": never}
    past.add(steps, 0)

    def watched(agent, minibatch, args):
        pairs = minibatch["past_obs"].flatten().tolist(), minibatch["past_target"].tolist()
        seen.update(zip(*pairs, strict=True))
        return ppo.ppo_loss(agent, minibatch, args)

    now = {"reward": torch.zeros(3, 1), "action": states, "old_log_prob": torch.zeros(3, 1)}
    batch = ppo.add_advantages(agent, steps | now, args)
    ppo.update(agent, ppo.make_optimizer(agent, args), batch, past, args, watched)
    # The TD errors are 1.5, 1 and -1, and each passes a quarter of its sum back.
    assert seen == pytest.approx({2.0: 2 - 1, 1.0: 1 + 0.75, 0.0: 1.5 + 0.75 / 4})


def test_a_run_resumes_with_its_past(monkeypatch):
    flags = [*SIZES, *ALL_ON, "--total-steps", 32 * 7]
    run_main(ppo, *flags, "--run-dir", "whole")
    set_rates = ppo.set_rates
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ppo, "set_rates", lambda *a: 1 / (a[1] - 4) and set_rates(*a))
        run_main(ppo, *flags, "--run-dir", "cut")
    run_main(ppo, "--resume", "--run-dir", "cut")
    assert same_weights("whole", "cut") and untimed("whole") == untimed("cut")
    assert checkpoint("cut")["state"]["past"]["reward"].shape == (3, 4, 8)


def test_a_checkpoint_that_has_lost_its_past_is_refused():
    run_main(ppo, "--env", "CartPole", *SIZES, *ALL_ON, "--total-steps", 32, "--run-dir", "run")
    saved = checkpoint("run")
    del saved["state"]["past"]
    torch.save(saved, "run/checkpoint.pt")
    with pytest.raises(UserError, match="past does not fit"):
        run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 64)


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
@pytest.mark.parametrize(("std_lr", "step"), [(None, 0.05), (0.3, 0.15)])
def test_the_noise_moves_at_its_own_rate(optimizer, std_lr, step):
    args = ppo.Args(optimizer=optimizer, lr=0.1, std_lr=std_lr, init_std=1.0)
    agent = ppo.Agent(3, 2, False, args)
    stepper = ppo.make_optimizer(agent, args)
    ppo.set_rates(stepper, 5, 10, args)
    agent.log_std.sum().backward()
    stepper.step()  # Adam's first step is as long as its rate
    assert_close(agent.log_std.data, torch.full((2,), -step), atol=1e-4, rtol=0)


def test_layer_norms_make_both_networks_blind_to_the_scale_of_a_hidden_layer():
    agent, obs = ppo.Agent(3, 2, False, ppo.Args(layer_norm=True)), torch.randn(5, 3)
    for network in (agent.actor, agent.critic):
        before = network(obs)
        for layer in network[:-1:3]:
            layer.weight.data *= 10
        assert_close(network(obs), before, atol=1e-5, rtol=1e-2)


def test_fine_tuning_takes_the_layer_norms_of_its_source():
    run_main(ppo, *SIZES, *ALL_ON, "--total-steps", 32, "--run-dir", "source")
    tune = [*SIZES, "--total-steps", 32, "--init-from", "source"]
    run_main(ppo, *tune, "--run-dir", "tuned")  # the actor waits for its critic
    ours, theirs = (checkpoint(x)["state"]["agent"] for x in ("tuned", "source"))
    assert ours.keys() == theirs.keys() and ours["actor.1.bias"].equal(theirs["actor.1.bias"])
    with pytest.raises(UserError, match="needs --layer-norm, in"):
        run_main(ppo, *tune, "--no-layer-norm")
    cloned = clone.make_agent(sizes(3, 2), clone.Args(policy="gaussian"), cameras=False)
    assert not any(isinstance(x, torch.nn.LayerNorm) for x in cloned.modules())


def test_a_replay_that_cannot_fit_is_refused_by_name():
    with pytest.raises(UserError, match=r"(?s)GB are free.*--replay 1000000000000"):
        run_main(ppo, *SIZES, "--replay", 10**12)
