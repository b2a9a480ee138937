"""DPPO for pi0.5: fine-tune the action expert of a vision-language-action model.

dppo.py with a pretrained flow policy in place of the small one. A frozen backbone reads pictures,
state and instruction once; the expert and a small critic work from what it read. In training,
each Euler step adds noise, which makes it a Gaussian with a ratio of its own.

Papers: DPPO, arxiv.org/abs/2409.00588, and pi0.5, arxiv.org/abs/2504.16054. See docs/pi05.md.

Where we depart from dppo.py:
- Minibatches hold whole chains, so that the steps of one share the backbone's work.
- All steps are trained, under one clip and with no noise floor. --eval follows the plain flow.
- Rewards, advantages, time limits and the optimiser are fpo_pi05.py's.

    python algos/dppo_pi05.py --model lerobot/pi05_libero_finetuned
    python -m envs.client --env libero_10 --env-kwargs task=8

Step k = 0 starts from pure noise, at time t = 1. Step K - 1 gives the action.
Shapes: T decisions, N environments, B samples in a piece, K denoising steps, J some of them,
F features, H steps in a chunk, R of them executed, D values in a padded action, A of them real.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from shared.buffers import Batch, RolloutBuffer, count_iterations, diagnostics, minibatches, pieces
from shared.cli import launch
from shared.flags import Adjustable, Count, Fraction, Positive, Whole
from shared.hardware import init_torch
from shared.pi05.evaluation import evaluate
from shared.pi05.model import Prefix
from shared.pi05.robots import Pi05, Pi05Flags, Robots
from shared.run import Run


@dataclass(kw_only=True)
class Args(Pi05Flags):
    """The algorithm's settings. --model, --seed, the run folder and the hardware are inherited."""

    total_steps: Adjustable[Count] = 204_800
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 8
    """Environments stepped together."""
    num_steps: Count = 512
    """Decisions that each environment makes in a rollout."""
    minibatch_size: Count = 512
    """Samples in one optimiser step."""
    epochs: Count = 10
    """Passes over each rollout."""

    lr: Adjustable[Positive] = 1e-5
    """AdamW's learning rate for the actor."""
    critic_lr: Adjustable[Positive] = 1e-4
    """The same for the critic."""
    anneal_lr: bool = False
    """Lower both rates in a straight line to zero."""
    gamma: Fraction = 0.995
    """Discount per decision."""
    gae_lambda: Fraction = 0.99
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    time_limit_fails: bool = True
    """Running out of time fails the task, so nothing is bootstrapped from there."""
    clip: Positive = 0.01
    """How far a ratio may move from 1 and still be rewarded."""
    max_grad_norm: Positive = 25.0
    """Longer gradients are scaled down to this length."""
    hidden_size: Count = 256
    """Width of the critic's second hidden layer. Its first is twice that."""
    replan: Count = 5
    """Actions of a chunk that are executed before the next decision."""
    denoise_steps: Count = 10
    """Euler steps from noise to an action."""
    noise_level: Positive = 0.5
    """Scales the noise that the steps add."""
    critic_warmup: Whole = 1
    """The first iterations, in which only the critic learns."""

    micro_batch_size: Adjustable[Count] = 8
    """Samples in one forward pass. Changes memory and speed, never the gradient."""


# ---- Networks ----


class Agent(nn.Module):
    """The actor is pi0.5's expert. It predicts the velocity, noise - action, from a `prefix`.

    That is what the backbone made of an observation: the keys and values that the expert attends
    to, and `features`, the mean of its last outputs, which is all that the critic sees.
    """

    def __init__(self, model: Pi05, action_size: int, args: Args) -> None:
        super().__init__()
        self.action_size, self.denoise_steps = action_size, args.denoise_steps
        self.noise_level = args.noise_level
        self.backbone, self.actor = model.backbone, model.expert
        self.critic = nn.Sequential(
            nn.LayerNorm(model.backbone.feature_size),
            nn.Linear(model.backbone.feature_size, 2 * args.hidden_size),
            nn.ReLU(),
            nn.Linear(2 * args.hidden_size, args.hidden_size),
            nn.ReLU(),
            nn.Linear(args.hidden_size, 1),
        )

    def transition(self, prefix: Prefix, x: Tensor, k: Tensor) -> Normal:
        """Where denoising steps take x: [B, J, H, D] and their numbers, [J]."""
        h, time = 1 / self.denoise_steps, 1 - k / self.denoise_steps
        velocity, t = self.actor(prefix, x, time.expand(len(x), -1)), time[:, None, None]
        # An Euler step, with noise of scale s, and a drift towards the action that offsets it.
        # This is dppo.py's flow_schedule, written in the velocity.
        s = self.noise_level * (t / (1 - t).clamp(min=h)).sqrt()
        mean = x - h * (velocity + s.square() / (2 * t) * (x + (1 - t) * velocity))
        return Normal(mean, s * math.sqrt(h), validate_args=False)

    def denoise(self, prefix: Prefix) -> tuple[Tensor, Normal]:
        """The chain, [N, K + 1, H, D], and the Gaussians that its steps were drawn from."""
        x = prefix.features.new_empty(len(prefix.features), 1, *self.actor.chunk_shape)
        chain, steps = [x.normal_()], []
        for k in torch.arange(self.denoise_steps, device=x.device):
            steps.append(self.transition(prefix, chain[-1], k[None]))
            chain.append(steps[-1].rsample())
        mean, std = torch.cat([s.mean for s in steps], 1), torch.cat([s.stddev for s in steps], 1)
        return torch.cat(chain, 1), Normal(mean, std, validate_args=False)

    def value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)  # [..., F] -> [...]

    def act(self, prefix: Prefix, greedy: bool) -> Tensor:
        """What --eval plays: the flow with no added noise, as users of the saved model get it."""
        x = prefix.features.new_zeros(len(prefix.features), 1, *self.actor.chunk_shape)
        if not greedy:
            x.normal_()
        for k in range(self.denoise_steps):
            t = x.new_full(x.shape[:2], 1 - k / self.denoise_steps)
            x = x - self.actor(prefix, x, t) / self.denoise_steps
        return x[:, 0]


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


def step_log_prob(steps: Normal, x: Tensor, executed: Tensor, action_size: int) -> Tensor:
    """The executed numbers' log-probability, over R x A so that one clip suits any chunk. [B, K]"""
    # Padding and steps that were never executed earned nothing, and are most of the chunk.
    log_prob = steps.log_prob(x)[:, :, : executed.shape[-1], :action_size].mean(-1)  # [B, K, R]
    # Not divided by the steps executed: an action can end the episode, and a divisor that
    # depends on the action would bias the gradient.
    return (log_prob * executed[:, None]).mean(-1)


def flow_loss(agent: Agent, prefix: Prefix, action: Tensor, replan: int) -> Tensor:
    """Only for the logs: how far [N, H, D] actions are from what the expert would denoise to."""
    action, noise = action[:, None], torch.randn_like(action[:, None])
    t = torch.rand(len(action), 1, device=action.device)
    velocity = agent.actor(prefix, torch.lerp(action, noise, t[..., None, None]), t)
    error = 2 * nn.functional.huber_loss(velocity, noise - action, reduction="none")
    return error[:, 0, :replan, : agent.action_size].mean(-1).sum(-1)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The clipped surrogate, negated: moving a ratio past the clip earns nothing more."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped * advantage).mean()


def value_loss(agent: Agent, batch: Batch) -> Tensor:
    return 0.5 * (agent.value(batch["features"]) - batch["target"]).square().mean()


def dppo_loss(agent: Agent, piece: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs."""
    prefix, chain = agent.backbone(piece), piece["chain"]  # once, for all K steps
    k = torch.arange(args.denoise_steps, device=chain.device)
    steps = agent.transition(prefix, chain[:, :-1], k)
    log_prob = step_log_prob(steps, chain[:, 1:], piece["executed"], agent.action_size)
    log_ratio = log_prob - piece["old_log_prob"]  # [B, K]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN

    actor_loss = clipped_policy_loss(ratio, piece["advantage"][:, None], args.clip)
    critic_loss = value_loss(agent, piece)
    parts = {"log_ratio": log_ratio, "policy_loss": actor_loss, "value_loss": critic_loss}
    return actor_loss + critic_loss, parts


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: Robots, args: Args, device: torch.device) -> Batch:
    """Make T decisions. A prefix is too large to keep, so all that needs it is done at once."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        obs, prefix = envs.obs, envs.prefix
        chain, steps = agent.denoise(prefix)
        outcome = envs.step_chunk(chain[:, -1]) | {"chain": chain}
        old_log_prob = step_log_prob(steps, chain[:, 1:], outcome["executed"], agent.action_size)
        outcome["old_loss"] = flow_loss(agent, prefix, chain[:, -1], args.replan)
        buffer.add(**obs, **outcome, features=prefix.features, old_log_prob=old_log_prob)
    return buffer.stack(device)  # [T, N, ...]


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """The rollout, with what the loss needs added to it."""
    value, next_value = agent.value(batch["features"]), agent.value(batch["next_features"])
    # `timed_out` is the task's own limit. `truncated` also marks a lost client, never a failure.
    ends = batch["terminated"] | (batch["timed_out"] & args.time_limit_fails), batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    return batch | {"old_value": value, "target": value + advantage, "advantage": advantage}


# ---- Update ----


def make_optimizer(agent: Agent) -> torch.optim.Optimizer:
    groups = [{"params": list(part.parameters())} for part in (agent.actor, agent.critic)]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-5, weight_decay=1e-6, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, iteration: int, total: int, args: Args) -> float:
    """Returns the actor's rate. A pretrained actor waits until its new critic has some sense."""
    left = 1 - iteration / total if args.anneal_lr else 1.0
    actor, critic = optimizer.param_groups
    actor["lr"] = 0.0 if iteration < args.critic_warmup else args.lr * left
    critic["lr"] = args.critic_lr * left
    return actor["lr"]


def backward(agent: Agent, minibatch: Batch, args: Args) -> list[Batch]:
    """Accumulate the gradient of one optimiser step. Returns each piece's ingredients."""
    advantage, record = minibatch["advantage"], []
    minibatch = minibatch | {"advantage": (advantage - advantage.mean()) / (advantage.std() + 1e-8)}
    for piece in pieces(minibatch, args.micro_batch_size):
        loss, parts = dppo_loss(agent, piece, args)
        (loss * len(piece["advantage"]) / len(advantage)).backward()  # the last may be smaller
        record.append({name: part.detach() for name, part in parts.items()})
    return record


def warm_up_critic(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args
) -> dict[str, float]:
    """The critic reads stored features, so this needs no gradient through the expert."""
    stored = {name: batch[name] for name in ("features", "target")}
    for _ in range(args.epochs):
        for minibatch in minibatches(stored, args.minibatch_size):
            optimizer.zero_grad()
            value_loss(agent, minibatch).backward()
            nn.utils.clip_grad_norm_(agent.critic.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()

    with torch.no_grad():  # one piece shows whether the ratios are 1
        piece = next(minibatches(batch, args.micro_batch_size))
        parts = dppo_loss(agent, piece, args)[1] | {"value_loss": value_loss(agent, stored)}
    ratio_error = parts["log_ratio"].abs().max()
    return diagnostics([parts], batch, args.clip) | {"checks/ratio_error": ratio_error.item()}


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args
) -> dict[str, float]:
    for epoch in range(args.epochs):
        record = []
        for step, minibatch in enumerate(minibatches(batch, args.minibatch_size)):
            optimizer.zero_grad()
            record += backward(agent, minibatch, args)
            for group in optimizer.param_groups:
                nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm, foreach=True)
            optimizer.step()
            if epoch == step == 0:  # no weight had moved yet, so every ratio must have been 1
                ratio_error = torch.cat([part["log_ratio"] for part in record]).abs().max().item()
    return diagnostics(record, batch, args.clip) | {"checks/ratio_error": ratio_error}


# ---- Main ----


def main(args: Args) -> None:
    iterations = count_iterations(args, args.replan)
    device = init_torch(args)
    model = Pi05(args, device)
    with Robots(args, model) as envs:
        agent = Agent(model, envs.action_size, args).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        optimizer = make_optimizer(agent)
        saved = {"backbone": model.backbone, "agent": agent, "optimizer": optimizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                lr = set_rates(optimizer, iteration, iterations, args)
                batch = add_advantages(agent, rollout(agent, envs, args, device), args)
                learn = warm_up_critic if iteration < args.critic_warmup else update
                scalars = learn(agent, optimizer, batch, args)
                # Before a collapse, this grows and the clip fraction nears 1.
                scalars["losses/flow_loss"] = batch["old_loss"].mean().item()
                scalars |= {**envs.remote.episode_stats(), "charts/learning_rate": lr}
                run.log(envs.remote.steps, scalars)


if __name__ == "__main__":
    launch(main, Args)
