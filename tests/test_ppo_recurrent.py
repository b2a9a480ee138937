"""ppo_recurrent.py: what its memory holds, where that is cut, and what the gradients reach."""

import math
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import last_json, rows, run_main, same_weights, untimed
from torch.testing import assert_close

from algos import ppo_recurrent as script
from shared.errors import UserError
from shared.make_envs import make_envs
from shared.simulators.gym_envs import make_env


class Adding(torch.nn.Module):
    """In place of the GRU: the state is the sum of the episode's observations."""

    def forward(self, obs, state):
        return state + obs


class PlainLoop(script.Agent):
    """The loop that the manual gives for other cells, which leaves the gradients to autograd."""

    def unroll(self, obs, state, first):
        states = []
        for encoded, goes_on in zip(self.encoder(obs), ~first[..., None], strict=True):
            state = self.gru(encoded, state * goes_on)
            states.append(state)
        return torch.stack(states)


def adding_agent(args):
    agent = PlainLoop(1, 2, False, args)
    agent.encoder, agent.gru, agent.critic = torch.nn.Identity(), Adding(), torch.nn.Identity()
    agent.normalizer.clip = math.inf
    return agent


@pytest.mark.parametrize(("ending", "last"), [("truncated", 1 + 0.5 * -94), ("terminated", 1)])
@pytest.mark.parametrize("route", ["toy_envs:Counter", "fillers"])
def test_memory_crosses_rollouts_but_not_episodes_and_a_time_limit_uses_it(route, ending, last):
    """Counter shows -100, 1 and 2, and ends on 3."""
    kwargs = {"ending": ending} | ({"hidden": True} if route == "fillers" else {})
    env = "user_envs:vector" if route == "fillers" else route
    args = script.Args(env=env, env_kwargs=kwargs, num_envs=1, num_steps=4, hidden_size=1)
    args.gamma, args.gae_lambda = 0.5, 0
    agent, memory = adding_agent(args), script.Memory(args)
    with make_envs(args) as envs:
        first, second = (script.rollout(agent, memory, envs, args) for _ in range(2))
    assert first["state"].flatten().tolist() == [-100, -99, -97, -100]
    assert second["state"].flatten().tolist() == [-99, -97, -100, -99]
    batch = script.add_advantages(agent, second, args)
    assert batch["target"].flatten().tolist() == [1 - 48.5, last, 1 - 49.5, 1 - 48.5]
    assert agent.unroll(batch["obs"], batch["old_state"][0], batch["first"]).equal(batch["state"])


@pytest.mark.parametrize("seed", range(20))
def test_the_written_out_backward_pass_is_autograds_through_torchs_cell(seed):
    torch.manual_seed(seed)
    steps, sequences, hidden = torch.randint(1, 9, (3,)).tolist()
    agent = script.Agent(3, 2, True, script.Args(hidden_size=hidden)).double()
    obs = torch.randn(steps, sequences, 3, dtype=float, requires_grad=True)
    state = torch.randn(sequences, hidden, dtype=float, requires_grad=True)
    first = torch.rand(steps, sequences) < seed % 5 / 4  # from no starts to all
    leaves = [obs, state, *agent.gru.parameters(), *agent.encoder.parameters()]
    ours, expected = (x.unroll(agent, obs, state, first) for x in (script.Agent, PlainLoop))
    assert_close(ours, expected)
    from_loss = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(x, leaves, from_loss) for x in (ours, expected)))


def test_gradients_reach_back_to_the_episodes_start_and_no_further():
    agent = script.Agent(3, 2, True, script.Args(hidden_size=5))
    obs, state = torch.randn(6, 2, 3, requires_grad=True), torch.randn(2, 5, requires_grad=True)
    first = torch.zeros(6, 2, dtype=bool)
    first[2, 0] = True
    agent.unroll(obs, state, first)[4].sum().backward()
    assert obs.grad.ne(0).any(-1).T.int().tolist() == [[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0]]
    assert state.grad.ne(0).any(-1).tolist() == [False, True]


def test_the_loss_by_hand():
    args = script.Args(hidden_size=1, init_std=1.0, entropy_coef=0.1, value_coef=2.0)
    agent = adding_agent(args)
    agent.actor, agent.log_std = torch.nn.Identity(), torch.nn.Parameter(torch.zeros(1))
    peak = -0.5 * math.log(2 * math.pi)
    minibatch = {"obs": [1.0, 2], "old_state": [10.0, 99], "action": [11.0, 13]}  # states 11, 13
    minibatch = {name: torch.tensor(x).view(2, 1, 1) for name, x in minibatch.items()}
    columns = {"first": [False, False], "advantage": [1.0, -1], "target": [11.0, 11]}
    columns["old_log_prob"] = [peak - math.log(2)] * 2  # both ratios are 2
    minibatch |= {name: torch.tensor(x).view(2, 1) for name, x in columns.items()}
    expected = -(1.2 - 2) / 2 + 2 * 0.5 * 4 / 2 - 0.1 * (0.5 - peak)
    assert script.ppo_loss(agent, minibatch, args)[0].item() == pytest.approx(expected, abs=1e-5)


def test_a_minibatch_holds_whole_sequences_and_an_epoch_each_once():
    obs = torch.arange(8) + 10 * torch.arange(5)[:, None]
    pieces = [x["obs"] for x in script.minibatches({"obs": obs}, script.Args(num_envs=8))]
    assert all(x.shape == (5, 2) and x.diff(dim=0).eq(10).all() for x in pieces)
    assert sorted(torch.cat(pieces, 1)[0].tolist()) == list(range(8))


@pytest.mark.parametrize("env", ["Hopper", "user_envs:Cards", "user_envs:Switches"])
def test_the_first_ratio_is_1_for_each_kind_of_action(env):
    run_main(script, "--env", env, "--num-envs", 4, "--total-steps", 128 * 4, "--run-dir", "run")
    assert max(row["checks/ratio_error"] for row in rows("run")) < 1e-4


def test_a_resumed_run_has_its_memory_and_scoring_leaves_that_alone():
    flags = ["--env", "Hopper", "--num-envs", 4, "--num-steps", 8, "--no-anneal-lr"]
    run_main(script, *flags, "--total-steps", 192, "--run-dir", "whole")
    run_main(script, *flags, "--total-steps", 96, "--run-dir", "cut")
    run_main(script, "--resume", "--total-steps", 192, "--run-dir", "cut")
    assert same_weights("whole", "cut") and untimed("whole") == untimed("cut")
    run_main(script, *flags, "--total-steps", 192, "--run-dir", "scored", "--eval-every", 1)
    assert same_weights("whole", "scored")


def test_it_learns_what_only_memory_can(capsys):
    flags = "--env user_envs:Cue --total-steps 16000 --num-envs 16 --num-steps 8 --run-dir run"
    run_main(script, *flags.split())
    run_main(script, "--eval", "--run-dir", "run", "--eval-episodes", 40)
    assert last_json(capsys.readouterr().out)["episodic_return"] == 1


def test_minibatches_must_divide_the_environments():
    with pytest.raises(UserError, match="must divide --num-envs"):
        run_main(script, "--num-envs", 6)
    assert not list(Path().iterdir())


def test_cartpole_without_velocities_is_gymnasiums_but_for_those():
    ours, theirs = make_env("CartPoleNoVel", {}), gym.make("CartPole-v1")
    obs = ours.reset(seed=3)[0], theirs.reset(seed=3)[0]
    for _ in range(500):
        assert_close(obs[0], obs[1][[0, 2]])
        action = int(obs[1] @ [0.1, 0.5, 10, 2] > 0)
        (mine, *outcome), (full, *expected) = ours.step(action), theirs.step(action)
        assert outcome == expected
        obs = mine, full
    assert outcome[:3] == [1, False, True]
