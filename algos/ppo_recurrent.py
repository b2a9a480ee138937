"""PPO with memory: a GRU, for tasks in which one observation does not show the whole state.

The algorithm is ppo_mujoco.py's. Here a GRU sums up the episode so far, and the actor and the
critic both read that summary. A minibatch is a set of whole sequences, which the GRU plays again
from their first state, so that gradients flow back through time.

Papers: Schulman et al. 2017, arxiv.org/abs/1707.06347, and for the GRU Cho et al. 2014,
arxiv.org/abs/1406.1078. The details: docs/ppo_recurrent.md.

Where we depart from the papers:
- A time limit is bootstrapped from the final observation, read with that episode's memory.
- Observations, rewards and advantages are normalised, and gradients are clipped.

    python algos/ppo_recurrent.py --env CartPoleNoVel

Shapes: T steps, N environments, B sequences in a minibatch, O observation size, H hidden size,
A action size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.optim import Adam, Optimizer

from shared.buffers import RolloutBuffer, count_iterations, diagnostics
from shared.cli import launch
from shared.errors import require
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight
from shared.hardware import init_torch
from shared.make_envs import ControlFlags, make_envs
from shared.normalizers import ObservationNormalizer, RewardNormalizer, categorical
from shared.run import Run
from shared.vector_env import VectorEnv

Batch = dict[str, Tensor]


@dataclass(kw_only=True)
class Args(ControlFlags):
    """The algorithm's settings. --seed, the run folder and the hardware are inherited."""

    env: str = "CartPoleNoVel"
    """A short name, a Gymnasium id, module:Id or module:Class, or remote to wait for clients."""
    total_steps: Adjustable[Count] = 500_000
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 64
    """Environments stepped together."""
    num_steps: Count = 32
    """Steps that each environment takes in a rollout. Gradients reach back no further."""
    num_minibatches: Count = 4
    """Optimiser steps in an epoch. It must divide --num-envs."""
    epochs: Count = 4
    """Passes over each rollout."""

    lr: Adjustable[Positive] = 2e-3
    """The learning rate."""
    anneal_lr: bool = True
    """Lower the rate in a straight line to zero."""
    gamma: Fraction = 0.99
    """Discount per step."""
    gae_lambda: Fraction = 0.9
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    clip: Positive = 0.2
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    entropy_coef: Weight = 0.003
    """Weight of the entropy bonus."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    hidden_size: Count = 64
    """Width of the GRU's state, and of the layers before and after it."""
    init_std: Positive = 0.4
    """The Gaussian policy's first standard deviation. Action bounds lie at -1 and 1."""

    @property
    def minibatch_size(self) -> int:
        return self.num_envs * self.num_steps // self.num_minibatches


# ---- Networks ----


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def head(hidden: int, outputs: int, gain: float) -> nn.Module:
    layers = [linear(hidden, hidden, math.sqrt(2)), nn.LayerNorm(hidden), nn.SiLU()]
    return nn.Sequential(*layers, linear(hidden, outputs, gain))


class GRUThroughTime(torch.autograd.Function):
    """nn.GRUCell over T steps, with backpropagation through time written out.

    Autograd finds the same gradients from a loop over the cell, but it forms the weights' gradient
    anew at every step. Here that is one matrix product, and only the state's goes step by step.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, state: Tensor, goes_on: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        """`inputs`, [T, B, 3H], are the observations' terms in the two gates and the candidate."""
        sizes, steps = [2 * state.shape[1], state.shape[1]], []
        for to_gates, to_candidate, keep in zip(*inputs.split(sizes, 2), goes_on, strict=True):
            old = state * keep  # an episode starts with no memory
            gates, recalled = nn.functional.linear(old, weight, bias).split_with_sizes(sizes, 1)
            reset, update = (gates + to_gates).sigmoid_().chunk(2, 1)
            candidate = to_candidate.addcmul(reset, recalled).tanh_()  # adds reset * recalled
            state = candidate.lerp(old, update)  # (1 - update) * candidate + update * old
            steps.append((state, old, reset, update, recalled, candidate))
        states, *saved = map(torch.stack, zip(*steps, strict=True))  # each is [T, B, H]
        ctx.save_for_backward(goes_on, weight, *saved)
        return states

    @staticmethod
    def backward(ctx: Any, from_loss: Tensor) -> tuple[Tensor | None, ...]:
        goes_on, weight, old, reset, update, recalled, candidate = ctx.saved_tensors
        # The new state's derivative by the argument of the tanh and of each sigmoid.
        by_candidate = (1 - update) * (1 - candidate.square())
        by_reset = by_candidate * recalled * reset * (1 - reset)
        by_update = (old - candidate) * update * (1 - update)
        by_inputs = torch.stack([by_reset, by_update, by_candidate], 2)  # [T, B, 3, H]
        by_linear = torch.stack([by_reset, by_update, by_candidate * reset], 2)

        # A state reaches the loss directly, and through the state after it.
        steps = list(zip(from_loss, by_linear, update, goes_on, strict=True))
        from_future, totals = torch.zeros_like(old[0]), []
        for direct, slopes, retained, keep in reversed(steps):
            total = direct + from_future  # [B, H]
            through_linear = (total.unsqueeze(1) * slopes).flatten(1)  # [B, 3H]
            from_future = (total * retained).addmm_(through_linear, weight).mul_(keep)
            totals.append(total)

        total = torch.stack(totals[::-1]).unsqueeze(2)  # [T, B, 1, H]
        linear_grad = (total * by_linear).flatten(2).flatten(0, 1)  # [T * B, 3H]
        weight_grad, bias_grad = linear_grad.T @ old.flatten(0, 1), linear_grad.sum(0)
        return (total * by_inputs).flatten(2), from_future, None, weight_grad, bias_grad


class Agent(nn.Module):
    """An encoder and a GRU, whose state the actor and the critic share."""

    def __init__(
        self, obs_size: int, action_size: int, discrete: bool, args: Args, choices: Sequence = ()
    ) -> None:
        """`choices` are the sizes of a MultiDiscrete action's parts, which add up to A."""
        super().__init__()
        self.discrete, self.choices, self.state_size = discrete, choices, args.hidden_size
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        self.encoder = nn.Sequential(linear(obs_size, args.hidden_size, math.sqrt(2)), nn.SiLU())
        self.gru = nn.GRUCell(args.hidden_size, args.hidden_size)
        # A small last layer makes the first policy the same in every state: centred, or uniform.
        self.actor = head(args.hidden_size, action_size, gain=0.01)
        self.critic = head(args.hidden_size, 1, gain=1.0)
        if not discrete:
            self.log_std = nn.Parameter(torch.full((action_size,), math.log(args.init_std)))

    def remember(self, obs: Tensor, state: Tensor) -> Tensor:
        """The state after one more observation: [N, O], [N, H] -> [N, H]"""
        return self.gru(self.encoder(obs), state)

    def unroll(self, obs: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """The state after each step: [T, B, O], [B, H], [T, B] -> [T, B, H]"""
        gru, goes_on = self.gru, (~first[..., None]).to(state.dtype)
        inputs = nn.functional.linear(self.encoder(obs), gru.weight_ih, gru.bias_ih)
        return GRUThroughTime.apply(inputs, state, goes_on, gru.weight_hh, gru.bias_hh)

    def policy(self, output: Tensor, mask: Tensor | None = None) -> Distribution:
        """The distribution that the actor's output, [..., A], describes, over legal actions."""
        if self.discrete:
            return categorical(output, mask, self.choices)
        # Validating the arguments would make the CPU wait for the GPU at every call.
        normal = Normal(output, self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)  # sums log-probabilities over A

    def sample(self, output: Tensor, mask: Tensor | None) -> Tensor:
        if self.discrete:
            return self.policy(output, mask).sample()
        return output + self.log_std.exp() * torch.randn_like(output)  # quicker than policy()

    def value(self, state: Tensor) -> Tensor:
        return self.critic(state).squeeze(-1)  # [..., H] -> [...]

    def act(
        self, raw_obs: Tensor, greedy: bool, state: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What --eval plays. It hands the state back in, and zeros at an episode's start."""
        state = self.remember(self.normalizer(raw_obs), state)
        output = self.actor(state)
        return self.policy(output, mask).mode if greedy else self.sample(output, mask), state


class Memory(nn.Module):
    """Each environment's state between two rollouts. It is a module, so checkpoints hold it."""

    state: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.register_buffer("state", torch.zeros(args.num_envs, args.hidden_size))


# ---- Maths ----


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
    states = agent.unroll(minibatch["obs"], minibatch["old_state"][0], minibatch["first"])
    policy = agent.policy(agent.actor(states), minibatch.get("mask"))
    log_ratio = policy.log_prob(minibatch["action"]) - minibatch["old_log_prob"]  # [T, B]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"], args.clip)
    critic_loss = 0.5 * (agent.value(states) - minibatch["target"]).square().mean()
    entropy = policy.entropy().mean()
    loss = actor_loss + args.value_coef * critic_loss - args.entropy_coef * entropy
    parts = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
    return loss, parts | {"log_ratio": log_ratio}


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, memory: Memory, envs: VectorEnv, args: Args) -> Batch:
    """Act for T steps. Every tensor of the result is [T, N, ...]."""
    buffer, device = RolloutBuffer(args.num_steps), memory.state.device
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        mask = envs.action_mask  # [N, A], or None if every action is legal
        old_state = memory.state * ~torch.as_tensor(envs.first, device=device)[:, None]
        state = agent.remember(agent.normalizer(raw_obs), old_state)  # [N, H]
        output = agent.actor(state)  # [N, A]
        action = agent.sample(output, mask)
        # A private copy: if you later edit `action` by mistake, checks/ratio_error will show it.
        buffer.add(output=output, drawn=action.clone(), old_state=old_state, state=state)
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step(action)  # reward, next_obs, terminated, truncated, first
        buffer.add(raw_obs=raw_obs, mask=mask, action=action, **outcome)
        if "valid" in outcome:  # an environment that took no step sees the same observation again
            moved = torch.as_tensor(outcome["valid"], device=device)
            state = torch.where(moved[:, None], state, old_state)
        memory.state = state
    batch = buffer.stack(device)
    policy = agent.policy(batch.pop("output"), batch.get("mask"))  # of all T steps at once
    batch["old_log_prob"] = policy.log_prob(batch.pop("drawn"))
    return batch


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """The rollout, with what the loss needs added to it."""
    state, next_obs = batch["state"], agent.normalizer(batch["next_obs"])
    # Even where the episode has ended, its last observation is read with its own memory.
    next_state = agent.remember(next_obs.flatten(0, 1), state.flatten(0, 1)).view_as(state)
    value, next_value = agent.value(state), agent.value(next_state)
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    obs = agent.normalizer(batch["raw_obs"])
    return batch | {"obs": obs, "old_value": value, "target": target, "advantage": advantage}


# ---- Update ----


def minibatches(batch: Batch, args: Args) -> Iterator[Batch]:
    """One epoch: the environments are shuffled, and each one's steps stay in order. [T, B, ...]"""
    order = torch.randperm(args.num_envs, device=batch["obs"].device)
    for envs in order.chunk(args.num_minibatches):
        yield {name: values.index_select(1, envs) for name, values in batch.items()}


def update(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    parameters = list(agent.parameters())
    # No weight has moved since the rollout, so every ratio must be 1. If not, there is a bug.
    with torch.no_grad():
        ratio_error = ppo_loss(agent, batch, args)[1]["log_ratio"].abs().max()

    for _ in range(args.epochs):
        record = []
        for minibatch in minibatches(batch, args):
            optimizer.zero_grad()
            loss, parts = ppo_loss(agent, minibatch, args)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            record.append({name: part.detach() for name, part in parts.items()})
    scalars = diagnostics(record, batch, args.clip)  # of the last epoch
    if not agent.discrete:
        scalars["charts/policy_std"] = agent.log_std.exp().mean().item()
    return scalars | {"checks/ratio_error": ratio_error.item()}


# ---- Main ----


def main(args: Args) -> None:
    divides = args.num_envs % args.num_minibatches == 0
    require(divides, f"--num-minibatches must divide --num-envs {args.num_envs}.")
    iterations = count_iterations(args)
    device = init_torch(args)
    with make_envs(args) as envs:
        agent = Agent(envs.obs_size, envs.action_size, envs.discrete, args, envs.choices).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        optimizer = Adam(agent.parameters(), args.lr, eps=1e-5, fused=True)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        memory = Memory(args).to(device)

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, memory=memory, **saved) as run:
            for iteration in run:
                lr = args.lr * (1 - iteration / iterations if args.anneal_lr else 1)
                optimizer.param_groups[0]["lr"] = lr
                steps = rollout(agent, memory, envs, args)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                steps["reward"] = reward_normalizer(steps["reward"])
                scalars = update(agent, optimizer, add_advantages(agent, steps, args), args)
                # Only now, so that the update saw observations exactly as the rollout did.
                agent.normalizer.update(steps["raw_obs"])

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
