"""The functions of algos/ppo_mujoco.py against worked answers."""

import math

import pytest
import torch
from helpers import last_json, rows, run_main, same_weights
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from algos import ppo_mujoco as ppo
from shared.buffers import Past
from shared.make_envs import make_envs

CPU, ZERO = torch.device("cpu"), torch.tensor(0.0)


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def collect(env="Pendulum", **settings):
    args = ppo.Args(env=env, **{"num_envs": 3, "num_steps": 8, "minibatch_size": 6, **settings})
    with make_envs(args) as envs:
        agent = ppo.Agent(envs.obs_size, envs.action_size, envs.discrete, args)
        return args, agent, ppo.rollout(agent, envs, args, CPU)


def past_of(args, batch):
    past = Past(args.replay, args.num_steps, args.num_envs, batch["raw_obs"].shape[-1])
    past.add(batch, 0)
    return past


def learn(args, agent, batch, lr=1e-3, loss_fn=ppo.ppo_loss):
    optimizer = torch.optim.Adam(agent.parameters(), lr, fused=True)
    samples = ppo.add_advantages(agent, batch, args)
    scalars = ppo.update(agent, optimizer, samples, past_of(args, batch), args, loss_fn)
    return scalars, int(next(iter(optimizer.state.values()))["step"])


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_a_time_limit_is_bootstrapped(terminated, truncated, target):
    ends = column(terminated, dtype=bool), column(truncated, dtype=bool)
    assert_close(ppo.gae(column(1), column(10), column(10), *ends, 0.9, 0.95) + 10, column(target))


def test_gae_with_endings_in_the_first_middle_and_last_slot():
    terminated, truncated = column(1, 0, 0, 0, 1, dtype=bool), column(0, 0, 1, 0, 0, dtype=bool)
    reward, value, next_value = column(1, 2, 3, 4, 5), column(2, 4, 6, 8, 2), column(9, 6, 10, 2, 9)
    # With gamma = lambda = 0.5 the TD errors are -1, 1, 2, -3, 3, and the trace decays by 0.25.
    advantage = ppo.gae(reward, value, next_value, terminated, truncated, 0.5, 0.5)
    assert_close(advantage, column(-1, 1.5, 2, -2.25, 3))


@pytest.mark.parametrize("seed", range(10))
def test_gae_equals_its_defining_sum(seed):
    torch.manual_seed(seed)
    reward, value, next_value = torch.randn(3, 7, 4)
    terminated, truncated = torch.rand(2, 7, 4) < 0.2
    gamma, lam = torch.rand(2).tolist()
    expected = torch.zeros(7, 4)
    for n in range(4):
        for t in range(7):
            for k in range(t, 7):
                future = 0 if terminated[k, n] else gamma * next_value[k, n]
                expected[t, n] += (gamma * lam) ** (k - t) * (reward[k, n] + future - value[k, n])
                if terminated[k, n] or truncated[k, n]:
                    break
    assert_close(ppo.gae(reward, value, next_value, terminated, truncated, gamma, lam), expected)


@pytest.mark.parametrize(("ending", "last"), [("truncated", 1.9), ("terminated", 1), ("both", 1)])
def test_bootstrap_uses_the_normalised_final_observation(ending, last):
    args, agent, batch = collect(
        "toy_envs:Counter", env_kwargs={"ending": ending}, gamma=0.9, gae_lambda=0.0
    )
    agent.critic = torch.nn.Identity()  # V(s) = normalised s
    agent.normalizer.update(torch.tensor([[-1.0], [3.0]]))  # 1, 2, 3 become 0, 0.5, 1
    target = ppo.add_advantages(agent, batch, args)["target"]
    assert_close(target[:6, 0], torch.tensor([1, 1.45, last] * 2))


def test_clip_stops_gains_and_keeps_losses():
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1], requires_grad=True)
    loss = ppo.clipped_policy_loss(ratio, torch.tensor([1.0, 1, -1, -1, 2]), 0.2)
    assert loss.item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8 + 2.2) / 5)
    assert_close(torch.autograd.grad(loss, ratio)[0], torch.tensor([0, -1, 1, 0, -2]) / 5)


def test_value_loss_with_and_without_clipping():
    value, old, target = torch.tensor([[2.0, -2], [0, 0], [3, 1]])
    assert ppo.value_loss(value, old, target, None).item() == pytest.approx((1 + 9) / 4)
    assert ppo.value_loss(value, old, target, 0.5).item() == pytest.approx((6.25 + 9) / 4)


@pytest.mark.parametrize(("size", "wanted"), [(2.0, 1), (0.02, 1), (0.003, 0.2), (0.0, 0)])
def test_only_advantages_that_differ_enough_are_scaled_to_unit_variance(size, wanted):
    args, agent, batch = collect(num_envs=1, num_steps=3, gamma=0.0)
    agent.value = lambda obs: torch.zeros(obs.shape[:-1])
    batch["reward"] = column(-size, 0, size)  # their standard deviation is `size`
    assert_close(ppo.add_advantages(agent, batch, args)["advantage"], column(-wanted, 0, wanted))


def test_exploration_is_shared_among_the_actions_and_fades(monkeypatch):
    weights, ppo_loss = [], ppo.ppo_loss

    def watched(agent, minibatch, args, exploration=None):
        if exploration is not None:
            weights.append(exploration.item())
        return ppo_loss(agent, minibatch, args)

    monkeypatch.setattr(ppo, "ppo_loss", watched)
    sizes = "--num-envs 2 --num-steps 4 --minibatch-size 8 --epochs 1 --total-steps 32"
    run_main(ppo, "--env", "Hopper", "--exploration", 1.2, *sizes.split())
    assert weights == pytest.approx([0.4, 0.3, 0.2, 0.1])
    for env, first in (("Pendulum", 1.2), ("Walker2d", 0.2)):
        weights.clear()
        run_main(ppo, "--env", env, "--exploration", 1.2, *sizes.split())
        assert weights[0] == pytest.approx(first)


@pytest.mark.parametrize(("obs_size", "decay"), [(3, 0.5), (65, 0.5), (65, 0.0)])
def test_each_step_decays_the_matrices_at_their_own_networks_rate(obs_size, decay):
    def flat_loss(agent, minibatch, args):
        loss, parts = ppo.ppo_loss(agent, minibatch, args)
        return 0 * loss, parts

    args = ppo.Args(weight_decay=decay, lr=0.1, critic_lr=0.5, epochs=1, minibatch_size=2, replay=0)
    agent = ppo.Agent(obs_size, 1, False, args)
    for weight in agent.parameters():
        torch.nn.init.constant_(weight, 0.1)
    optimizer = ppo.make_optimizer(agent, args)
    ppo.set_rates(optimizer, 0, 1, args)
    batch = {x: torch.zeros(4, 1) for x in ("old_log_prob", "old_value", "target", "advantage")}
    batch |= {"obs": torch.zeros(4, 1, obs_size), "action": torch.zeros(4, 1, 1)}
    ppo.update(agent, optimizer, batch, None, args, flat_loss)  # two steps
    for name, weight in agent.named_parameters():
        rate = 0.5 if name.startswith("critic") else 0.1
        kept = (1 - rate * decay) ** 2 if weight.ndim == 2 else 1
        assert weight.unique().tolist() == pytest.approx([0.1 * kept]), name


def test_whole_loss_and_diagnostics_by_hand():
    args = ppo.Args(init_std=2.0, entropy_coef=0.1, value_coef=0.25)
    agent = ppo.Agent(5, 3, False, args)  # at a zero observation, the mean and the value are 0
    log_prob = 3 * (-1 / 8 - math.log(2) - math.log(2 * math.pi) / 2)
    minibatch = {
        "obs": torch.zeros(2, 5),
        "action": torch.ones(2, 3),
        "old_log_prob": log_prob - torch.tensor([2.0, 1.0]).log(),
        "advantage": torch.tensor([1.0, -3.0]),
        "old_value": torch.tensor([0.0, 1.0]),
        "target": torch.tensor([2.0, 4.0]),
    }
    loss, parts = ppo.ppo_loss(agent, minibatch, args)
    entropy = 3 * (math.log(2) + math.log(2 * math.pi * math.e) / 2)
    assert loss.item() == pytest.approx(-(1.2 - 3) / 2 + 0.25 * 5 - 0.1 * entropy, abs=1e-5)
    exploring = ppo.ppo_loss(agent, minibatch, args, exploration=0.2)[0]
    assert (loss - exploring).item() == pytest.approx(0.2 * entropy, abs=1e-5)
    stats = ppo.diagnostics([parts], minibatch, args.clip)
    assert stats["losses/approx_kl"] == pytest.approx((1 - math.log(2)) / 2, abs=1e-5)
    assert stats["losses/clipfrac"] == 0.5
    assert stats["losses/explained_variance"] == pytest.approx(0.75)


def test_advantages_are_normalised_and_targets_are_not():
    args, agent, batch = collect()
    scaled = ppo.add_advantages(agent, batch, args)
    args.normalize_advantages = False
    plain = ppo.add_advantages(agent, batch, args)
    assert_close(torch.std_mean(scaled["advantage"]), (torch.tensor(1.0), torch.tensor(0.0)))
    assert_close(scaled["target"], plain["advantage"] + plain["old_value"])
    assert {scaled[name].shape for name in ("old_value", "target", "old_log_prob")} == {(8, 3)}


@pytest.mark.parametrize("env", ["Pendulum", "CartPole", "Hopper"])
def test_ratio_starts_at_one_even_when_actions_are_clipped(env):
    args, agent, batch = collect(env, init_std=5.0)
    assert agent.discrete or batch["action"].abs().max() > 2
    assert learn(args, agent, batch)[0]["checks/ratio_error"] < 1e-5


def test_training_on_a_clipped_action_is_reported():
    args = ppo.Args(env="Pendulum", num_envs=3, num_steps=8, minibatch_size=6, init_std=5.0)
    with make_envs(args) as envs:
        agent, step = ppo.Agent(3, 1, False, args), envs.step
        envs.step = lambda action: step(action.clamp_(-1, 1))
        batch = ppo.rollout(agent, envs, args, CPU)
    assert learn(args, agent, batch)[0]["checks/ratio_error"] > 0.1


def test_moving_the_normaliser_before_the_update_is_reported(monkeypatch, capsys):
    flags = "--env Pendulum --total-steps 2048 --num-envs 4 --num-steps 64 --minibatch-size 64"
    run_main(ppo, *flags.split(), "--run-dir", "sound")
    assert max(row["checks/ratio_error"] for row in rows("sound")) < 1e-4
    assert "ratio_error" not in capsys.readouterr().err

    def too_early(agent, batch, *rest, original=ppo.add_advantages):
        agent.normalizer.update(batch["raw_obs"])
        return original(agent, batch, *rest)

    monkeypatch.setattr(ppo, "add_advantages", too_early)
    run_main(ppo, *flags.split(), "--run-dir", "broken")
    assert "warning: checks/ratio_error" in capsys.readouterr().err


def test_a_huge_ratio_leaves_gradients_finite():
    args, agent, batch = collect()
    batch["old_log_prob"][0] -= 100
    scalars, _ = learn(args, agent, batch)
    assert all(p.isfinite().all() for p in agent.parameters())
    assert all(map(math.isfinite, scalars.values()))


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 20), (1e-9, 4), (1e9, 20)])
def test_kl_stop_ends_the_update_after_an_epoch(target_kl, steps):
    assert learn(*collect(epochs=5, target_kl=target_kl))[1] == steps


def test_gradients_are_clipped():
    args, agent, batch = collect(max_grad_norm=0.01)
    learn(args, agent, batch)
    norm = torch.cat([p.grad.flatten() for p in agent.parameters()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("target_kl", [None, 10.0])
@pytest.mark.parametrize("env", ["Pendulum", "CartPole"])
def test_only_a_kl_limit_reads_a_number_back_between_epochs(env, target_kl, monkeypatch):
    """Counts the calls that would make the CPU wait for a GPU."""
    reads = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(name in str(function) for name in ("_local_scalar", "nonzero", "masked_select")):
                reads.append(function)
            return function(*args, **(kwargs or {}))

    args, agent, batch = collect(env, epochs=3, target_kl=target_kl)
    samples, past = ppo.add_advantages(agent, batch, args), past_of(args, batch)
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append("tolist") or tolist(x))
    with Spy():
        ppo.update(agent, optimizer, samples, past, args, ppo.ppo_loss)
    # After the last epoch, when the GPU has nothing left to do: the logs' numbers.
    assert reads.index("tolist") == (3 if target_kl else 0)
    assert len(reads) - reads.index("tolist") == (2 if agent.discrete else 3)


def test_compiled_update_matches_eager():
    weights = []
    for loss_fn in (ppo.ppo_loss, ppo.compiled(ppo.ppo_loss, CPU)):
        torch.manual_seed(1)
        args, agent, batch = collect()
        learn(args, agent, batch, loss_fn=loss_fn)
        weights.append(agent.state_dict())
    assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_learning_rate_falls_in_a_straight_line():
    flags = "--env CartPole --total-steps 32 --num-envs 2 --num-steps 4 --minibatch-size 8 --lr 0.4"
    run_main(ppo, *flags.split(), "--run-dir", "run")
    rates = [row["charts/learning_rate"] for row in rows("run")]
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_a_gaussian_policys_deviation_is_logged():
    sizes = "--total-steps 8 --num-envs 2 --num-steps 4 --minibatch-size 8 --init-std 0.7"
    for env in ("Pendulum", "CartPole"):
        run_main(ppo, "--env", env, *sizes.split(), "--std-lr", 1e-9, "--run-dir", env)
    assert rows("Pendulum")[0]["charts/policy_std"] == pytest.approx(0.7)
    assert "charts/policy_std" not in rows("CartPole")[0]


def test_a_run_resumes_with_its_own_optimiser_to_the_same_end(monkeypatch):
    flags = ["--total-steps", 192, "--num-envs", 4, "--num-steps", 8, "--minibatch-size", 16]
    for name in ("adam", "soap"):
        run_main(ppo, *flags, "--optimizer", name, "--run-dir", name)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(ppo, "set_rates", lambda *a, f=ppo.set_rates: 1 / (a[1] - 3) and f(*a))
            run_main(ppo, *flags, "--optimizer", name, "--run-dir", f"{name}-cut")
        run_main(ppo, "--resume", "--run-dir", f"{name}-cut")
        assert same_weights(name, f"{name}-cut")
    assert not same_weights("adam", "soap")


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_categorical_policy_learns_cartpole(optimizer, capsys):
    flags = ["--env", "cartpole", "--optimizer", optimizer, "--total-steps", 80_000]
    run_main(ppo, *flags, "--run-dir", "run")
    run_main(ppo, "--eval", "--run-dir", "run")
    assert last_json(capsys.readouterr().out)["episodic_return"] > 150  # random play earns 22


def test_gaussian_policy_learns_from_nested_observations_and_wide_bounds(capsys):
    flags = "--env toy_envs:Aim-v0 --total-steps 10000 --num-steps 4 --minibatch-size 64"
    run_main(ppo, *flags.split(), "--run-dir", "run")
    run_main(ppo, "--eval", "--run-dir", "run", "--eval-episodes", 30)
    assert rows("run")[0]["charts/success_rate"] < 0.3
    result = last_json(capsys.readouterr().out)
    assert result["episodes"] == 30 and result["success_rate"] > 0.9
