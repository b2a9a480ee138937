"""PPO as legged robots are trained: a privileged critic, a rate steered by the KL, many worlds.

The actor sees what the real robot can sense, the `policy` group. The critic is thrown away after
training, so it may read what only a simulator knows, the `critic` group: true velocities, masses,
frictions. Its values, and so the advantages, can be less noisy for that.

Papers: Pinto et al. 2017, arxiv.org/abs/1710.06542, for the critic, and Rudin et al. 2021,
arxiv.org/abs/2109.11978, for the recipe. The equations: docs/ppo_asymmetric.md.

Where we depart from the recipe:
- A time limit is bootstrapped from the final observation, not from the one before it.
- Observations and rewards are normalised, and the value loss is not clipped.
- The desired KL falls over the run.
- A minibatch takes equally many steps from each world, so that ranks can share it out.

    python algos/ppo_asymmetric.py --env Quadruped

Under torchrun each rank steps its share of the worlds, and all make the same update.

Shapes: T steps, N worlds of this rank, B samples in a minibatch, O observation size, A action size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, kl_divergence
from torch.optim import Adam, Optimizer

from shared import ranks
from shared.buffers import RolloutBuffer, count_iterations, diagnostics
from shared.cli import launch
from shared.errors import require
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight
from shared.hardware import compiled, init_torch
from shared.make_envs import ControlFlags, make_envs
from shared.normalizers import ObservationNormalizer, RewardNormalizer
from shared.run import Run
from shared.vector_env import VectorEnv

Batch = dict[str, Tensor]


@dataclass(kw_only=True)
class Args(ControlFlags):
    """The algorithm's settings. --seed, the run folder and the hardware are inherited."""

    env: str = "Quadruped"
    """A short name, a Gymnasium id, module:Id or module:Class."""
    total_steps: Adjustable[Count] = 12_000_000
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 512
    """Worlds stepped together, over all ranks."""
    num_steps: Count = 24
    """Steps that each world takes in a rollout."""
    num_minibatches: Count = 4
    """Optimiser steps in an epoch. It must divide --num-steps."""
    epochs: Count = 4
    """Passes over each rollout."""

    lr: Positive = 1e-3
    """The first learning rate. Steering keeps it between 1e-5 and 1e-2."""
    desired_kl: Positive | None = 0.03
    """The rate is steered to keep the KL from the old policy near this. None: it stays."""
    anneal_kl: bool = True
    """Lower that KL in a straight line to zero, so that the policy settles."""
    gamma: Fraction = 0.97
    """Discount per step."""
    gae_lambda: Fraction = 0.9
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    clip: Positive = 0.2
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_coef: Weight = 1.0
    """Weight of the value loss."""
    entropy_coef: Weight = 0.003
    """Weight of the entropy bonus."""
    max_grad_norm: Positive = 1.0
    """Longer gradients are scaled down to this length."""
    widths: list[Count] = field(default_factory=lambda: [128, 128])
    """Of the hidden layers, in the actor and in the critic."""
    init_std: Positive = 0.3
    """The Gaussian policy's first standard deviation. Action bounds lie at -1 and 1."""

    compile: Adjustable[bool] = False
    """Run the loss through torch.compile, with CUDA graphs on a GPU."""

    @property
    def minibatch_size(self) -> int:
        return self.num_envs * self.num_steps // self.num_minibatches


# ---- Networks ----


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, widths: list[int], outputs: int, gain: float) -> nn.Module:
    sizes, layers = [inputs, *widths], []
    for before, after in pairwise(sizes):
        layers += [linear(before, after, math.sqrt(2)), nn.SiLU()]
    return nn.Sequential(*layers, linear(sizes[-1], outputs, gain))


class Agent(nn.Module):
    """The actor and the critic. Each takes its own group, once that has been normalised."""

    def __init__(self, obs_size: int, critic_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        self.critic_normalizer = ObservationNormalizer(critic_size, clip=5.0)
        # A small last layer makes the first policy the same in every state.
        self.actor = mlp(obs_size, args.widths, action_size, gain=0.01)
        self.critic = mlp(critic_size, args.widths, 1, gain=1.0)
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(args.init_std)))

    def value(self, critic_obs: Tensor) -> Tensor:
        return self.critic(critic_obs).squeeze(-1)

    def act(self, raw_obs: Tensor, greedy: bool) -> Tensor:
        """What --eval plays, and what --export writes."""
        mean = self.actor(self.normalizer(raw_obs))
        return mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)


# ---- Maths ----


def gaussian(mean: Tensor, log_std: Tensor) -> Distribution:
    # Validating the arguments would make the CPU wait for the GPU at every call.
    normal = Normal(mean, log_std.exp(), validate_args=False)
    return Independent(normal, 1, validate_args=False)  # sums log-probabilities over A


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [T, N]."""
    # Nothing follows a termination. A time limit only ends our view of the episode, so the
    # value of the state it reached still counts.
    td_error = reward + gamma * next_value * ~terminated - value
    # After either ending, the next row belongs to another episode and must not leak back.
    decay = gamma * gae_lambda * ~(terminated | truncated)

    advantage = list(td_error)  # T rows; a list is quicker to index than a tensor
    for t in reversed(range(len(reward) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The clipped surrogate, negated: moving a ratio past the clip earns nothing more."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped * advantage).mean()


def ppo_loss(agent: Agent, minibatch: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs."""
    policy = gaussian(agent.actor(minibatch["obs"]), agent.log_std)
    log_ratio = policy.log_prob(minibatch["action"]) - minibatch["old_log_prob"]  # [B]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN
    value = agent.value(minibatch["critic_obs"])  # [B]

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"], args.clip)
    critic_loss = 0.5 * (value - minibatch["target"]).square().mean()
    entropy = policy.entropy().mean()
    loss = actor_loss + args.value_coef * critic_loss - args.entropy_coef * entropy
    kl = kl_divergence(gaussian(minibatch["old_mean"], minibatch["old_log_std"]), policy).mean()
    parts = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy, "kl": kl}
    return loss, parts | {"log_ratio": log_ratio}


def steered(lr: Tensor, kl: Tensor, desired: float) -> Tensor:
    """The next learning rate. It is a tensor, since an `if` would make the CPU wait for the GPU."""
    factor = torch.where(kl > 2 * desired, 1 / 1.5, torch.where(kl < desired / 2, 1.5, 1.0))
    return (lr * factor).clamp(1e-5, 1e-2)


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: VectorEnv, args: Args, device: torch.device) -> Batch:
    """Act for T steps. Every tensor of the result is [T, N, ...]."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        mean = agent.actor(agent.normalizer(raw_obs))  # [N, A]
        # Each rank draws for all worlds and takes its share, so a world's noise is its own.
        noise = ranks.share(torch.randn(args.num_envs, envs.action_size, device=device), dim=0)
        action = mean + agent.log_std.exp() * noise
        # A private copy: if you later edit `action` by mistake, checks/ratio_error will show it.
        buffer.add(old_mean=mean, drawn=action.clone(), raw_critic_obs=envs.critic_obs)
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step(action)  # reward, next_obs, terminated, truncated, first
        buffer.add(raw_obs=raw_obs, action=action, next_critic_obs=envs.next_critic_obs, **outcome)
    batch = buffer.stack(device)
    batch["old_log_std"] = agent.log_std.expand_as(batch["old_mean"]).clone()
    batch["old_log_prob"] = gaussian(batch["old_mean"], agent.log_std).log_prob(batch.pop("drawn"))
    return batch


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """What the loss needs of the rollout."""
    critic_obs = agent.critic_normalizer(batch["raw_critic_obs"])
    value = agent.value(critic_obs)
    next_value = agent.value(agent.critic_normalizer(batch["next_critic_obs"]))
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    of_all_ranks = ranks.joined(advantage, dim=1)
    advantage = (advantage - of_all_ranks.mean()) / (of_all_ranks.std() + 1e-8)
    samples = {name: batch[name] for name in ("action", "old_mean", "old_log_std", "old_log_prob")}
    samples |= {"obs": agent.normalizer(batch["raw_obs"]), "critic_obs": critic_obs}
    return samples | {"old_value": value, "target": target, "advantage": advantage}


# ---- Update ----


def minibatches(batch: Batch, args: Args) -> Iterator[Batch]:
    """One epoch. Each world's steps are shuffled, and dealt out evenly among the minibatches."""
    device = batch["advantage"].device
    order = ranks.share(torch.rand(args.num_steps, args.num_envs, device=device).argsort(0), dim=1)
    worlds = torch.arange(order.shape[1], device=device)
    for steps in order.chunk(args.num_minibatches):  # [T / minibatches, N]
        rows = (steps * len(worlds) + worlds).flatten()
        yield {name: x.flatten(0, 1).index_select(0, rows) for name, x in batch.items()}


def update(
    agent: Agent, optimizer: Optimizer, batch: Batch, args: Args, loss_fn: Callable, left: float
) -> dict[str, float]:
    """`left` is the share of the run that is still to come."""
    parameters, (group,) = list(agent.parameters()), optimizer.param_groups
    # No weight has moved since the rollout, so every ratio must be 1. If not, there is a bug.
    with torch.no_grad():
        ratio_error = ppo_loss(agent, batch, args)[1]["log_ratio"].abs().max()

    rates = []
    for _ in range(args.epochs):
        record = []
        for minibatch in minibatches(batch, args):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch, args)
            loss.backward()
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})
            ranks.average([record[-1]["kl"], *(weight.grad for weight in parameters)])
            if args.desired_kl:
                desired = args.desired_kl * (left if args.anneal_kl else 1)
                group["lr"] = steered(group["lr"], record[-1]["kl"], desired)
            rates.append(group["lr"])
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
    scalars = diagnostics(record, batch, args.clip)  # of the last epoch
    scalars["charts/policy_std"] = agent.log_std.exp().mean().item()
    scalars["charts/learning_rate"] = torch.stack(rates).mean().item()
    return scalars | {"checks/ratio_error": ratio_error.item()}


# ---- Main ----


def main(args: Args) -> None:
    divides = args.num_steps % args.num_minibatches == 0
    require(divides, f"--num-minibatches must divide --num-steps {args.num_steps}.")
    iterations = count_iterations(args)
    device = init_torch(args)
    with make_envs(args, continuous=True, critic=True, among_ranks=True) as envs:
        agent = Agent(envs.obs_size, envs.critic_size, envs.action_size, args)
        agent.load_state_dict(ranks.gather(agent.state_dict())[0])  # all start as the first rank
        agent.to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        optimizer = Adam(agent.parameters(), torch.tensor(args.lr), eps=1e-5, fused=True)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        loss_fn = compiled(ppo_loss, device) if args.compile else ppo_loss

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                steps = rollout(agent, envs, args, device)
                reward_normalizer.update(*(ranks.joined(steps[x], 1) for x in ("reward", "first")))
                steps["reward"] = reward_normalizer(steps["reward"])
                batch = add_advantages(agent, steps, args)
                scalars = update(agent, optimizer, batch, args, loss_fn, 1 - iteration / iterations)
                # Only now, so that the update saw observations exactly as the rollout did.
                agent.normalizer.update(steps["raw_obs"], over_ranks=True)
                agent.critic_normalizer.update(steps["raw_critic_obs"], over_ranks=True)

                run.log(envs.steps, {**envs.episode_stats(), **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
