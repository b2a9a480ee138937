"""PPO: proximal policy optimisation, for MuJoCo or any other Gymnasium environment.

Act for a while, estimate how much better than expected each action turned out, and make the
better ones more likely. The same steps are reused for several epochs, so the objective stops
rewarding a change once an action's probability has moved by more than `clip`.

Paper: Schulman et al. 2017, arxiv.org/abs/1707.06347. The equations: docs/ppo.md.

Where we depart from the paper:
- A time limit is bootstrapped from the final observation instead of counting as a failure.
- Observations, rewards and advantages are normalised, and gradients are clipped.
- Advantages are estimated again before each epoch.
- An entropy bonus that fades over the run keeps the policy from settling on its first gait.
- Weights decay where there are many observations, which a small rollout would overfit.
- Many short rollouts and a few large minibatches replace one long rollout and many small ones.
- The networks use SiLU instead of tanh, and the policy starts with less noise.
- The critic has its own learning rate, gamma is higher and lambda is lower.

    python algos/ppo_mujoco.py --env Hopper

Shapes: T steps, N environments, B samples in a minibatch, O observation size, A action size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn.functional import pad

from shared.buffers import Batch, RolloutBuffer, count_iterations, minibatches
from shared.cli import launch
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight, Whole
from shared.hardware import compiled, init_torch
from shared.make_envs import ControlFlags, make_envs
from shared.normalizers import ObservationNormalizer, RewardNormalizer
from shared.pretrained import load_pretrained
from shared.run import Run
from shared.vector_env import VectorEnv

IMPOSSIBLE = -1e9  # a logit; not -inf, which the entropy would multiply by zero


@dataclass
class Args(ControlFlags):
    """The algorithm's settings. --env, --seed, the run folder and the hardware are inherited."""

    total_steps: Adjustable[Count] = 1_000_000
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 32
    """Environments stepped together."""
    num_steps: Count = 64
    """Steps that each environment takes in a rollout."""
    minibatch_size: Count = 512
    """Samples in one optimiser step."""
    epochs: Count = 4
    """Passes over each rollout."""

    lr: Adjustable[Positive] = 1.2e-3
    """Adam's learning rate for the actor."""
    critic_lr: Adjustable[Positive] = 3e-3
    """The same for the critic."""
    anneal_lr: bool = True
    """Lower both rates in a straight line to zero."""
    gamma: Fraction = 0.995
    """Discount per step."""
    gae_lambda: Fraction = 0.9
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    refresh_advantages: bool = True
    """Estimate the advantages again before each epoch, with what the critic has learned."""
    normalize_advantages: bool = True
    """Give each rollout's advantages zero mean and unit variance."""
    clip: Positive = 0.2
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_clip: Positive | None = None
    """How far a value may move from its old estimate and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    entropy_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    exploration: Weight = 0.1
    """More weight for that bonus: shared among the actions, and lowered to zero over the run."""
    weight_decay: Weight | None = None
    """Shrinks the layers' weights as in AdamW. None: 0.2 above 64 observations, and else 0."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once an epoch's mean KL from the old policy exceeds this."""
    hidden_size: Count = 64
    """Width of the hidden layers, in the actor and in the critic."""
    depth: Count = 2
    """The actor's hidden layers. The critic has two."""
    init_std: Positive = 0.4
    """The Gaussian policy's first standard deviation. Action bounds lie at -1 and 1."""

    init_from: str | None = None
    """Fine-tune the policy in this run folder, with more careful defaults: see docs/clone.md."""
    critic_warmup: Whole = 20
    """With --init-from, the first iterations, in which only the critic learns."""
    # With --init-from, these replace the defaults above. A new critic undervalues staying alive,
    # so advantages lean on the observed rewards instead.
    finetune_defaults: ClassVar[dict] = {
        "lr": 1e-4,
        "gae_lambda": 0.97,
        "exploration": 0.0,
        "weight_decay": 0.0,
    }

    compile: Adjustable[bool] = False
    """Run the loss through torch.compile, with CUDA graphs on a GPU."""


# ---- Networks ----


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(
    inputs: int, hidden: int, outputs: int, output_gain: float, depth: int = 2
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs] + [hidden] * (depth - 1):
        layers += [linear(width, hidden, math.sqrt(2)), nn.SiLU()]
    return nn.Sequential(*layers, linear(hidden, outputs, output_gain))


class Agent(nn.Module):
    """The actor and the critic. Both take observations that have been through `normalizer`."""

    def __init__(
        self,
        obs_size: int,
        action_size: int,
        discrete: bool,
        args: Args,
        choices: Sequence[int] = (),
    ) -> None:
        """`choices` are the sizes of a MultiDiscrete action's parts, which add up to A."""
        super().__init__()
        self.discrete, self.choices = discrete, choices
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        # A small last layer makes the first policy the same in every state: centred, or uniform.
        self.actor = mlp(obs_size, args.hidden_size, action_size, 0.01, args.depth)
        self.critic = mlp(obs_size, args.hidden_size, 1, output_gain=1.0)
        if not discrete:
            self.log_std = nn.Parameter(torch.full((action_size,), math.log(args.init_std)))

    def policy(self, output: Tensor, mask: Tensor | None = None) -> Distribution:
        """The distribution that the actor's output, [..., A], describes, over legal actions."""
        # Validating the arguments would make the CPU wait for the GPU at every call.
        if not self.discrete:
            normal = Normal(output, self.log_std.exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)  # sums log-probabilities over A
        logits = output if mask is None else output.masked_fill(~mask, IMPOSSIBLE)
        if not self.choices:
            return Categorical(logits=logits, validate_args=False)
        # One categorical for each part of the action, padded to the largest.
        parts = logits.split(list(self.choices), dim=-1)
        padded = [pad(x, (0, max(self.choices) - x.shape[-1]), value=IMPOSSIBLE) for x in parts]
        each = Categorical(logits=torch.stack(padded, dim=-2), validate_args=False)
        return Independent(each, 1, validate_args=False)

    def sample(self, output: Tensor, mask: Tensor | None) -> Tensor:
        if self.discrete:
            return self.policy(output, mask).sample()
        return output + self.log_std.exp() * torch.randn_like(output)  # quicker than policy()

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [..., O] -> [...]

    def act(self, raw_obs: Tensor, greedy: bool, mask: Tensor | None = None) -> Tensor:
        """What --eval plays."""
        output = self.actor(self.normalizer(raw_obs))
        return self.policy(output, mask).mode if greedy else self.sample(output, mask)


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

    advantage = td_error.clone()
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The clipped surrogate, negated: moving a ratio past the clip earns nothing more."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped * advantage).mean()


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    error = (value - target).square()
    if clip is not None:
        clipped = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.max(error, (clipped - target).square())
    return 0.5 * error.mean()


def ppo_loss(
    agent: Agent, minibatch: Batch, args: Args, exploration: Tensor | float = 0.0
) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs."""
    policy = agent.policy(agent.actor(minibatch["obs"]), minibatch.get("mask"))
    log_ratio = policy.log_prob(minibatch["action"]) - minibatch["old_log_prob"]  # [B]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN
    value = agent.value(minibatch["obs"])  # [B]

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"], args.clip)
    critic_loss = value_loss(value, minibatch["old_value"], minibatch["target"], args.value_clip)
    entropy = policy.entropy().mean()
    loss = actor_loss + args.value_coef * critic_loss - (args.entropy_coef + exploration) * entropy
    return loss, {
        "log_ratio": log_ratio,
        "policy_loss": actor_loss,
        "value_loss": critic_loss,
        "entropy": entropy,
    }


def diagnostics(record: list[Batch], batch: Batch, clip: float) -> dict[str, Tensor]:
    """What one epoch's minibatches say about the health of the update."""
    parts = {name: torch.stack([step[name] for step in record]) for name in record[0]}
    log_ratio, target = parts["log_ratio"], batch["target"]
    unexplained = (target - batch["old_value"]).var() / (target.var() + 1e-8)
    return {
        "losses/policy_loss": parts["policy_loss"].mean(),
        "losses/value_loss": parts["value_loss"].mean(),
        "losses/entropy": parts["entropy"].mean(),
        "losses/approx_kl": (log_ratio.clamp(max=20).expm1() - log_ratio).mean(),
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/clipfrac": (log_ratio.expm1().abs() > clip).float().mean(),
        "losses/explained_variance": 1 - unexplained,
    }


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: VectorEnv, args: Args, device: torch.device) -> Batch:
    """Act for T steps. Whatever can wait until the end is done there, once for all steps."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        output = agent.actor(agent.normalizer(raw_obs))  # [N, A]
        mask = envs.action_mask  # [N, A], or None if every action is legal
        if mask is not None:
            mask = torch.as_tensor(mask, device=device)
            buffer.add(mask=mask)
        action = agent.sample(output, mask)
        # A private copy: if you later edit `action` by mistake, checks/ratio_error will show it.
        buffer.add(output=output, drawn=action.clone())
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step(action)  # reward, next_obs, terminated, truncated, first
        buffer.add(raw_obs=raw_obs, action=action, **outcome)

    batch = buffer.stack(device)  # [T, N, ...]
    policy = agent.policy(batch["output"], batch.get("mask"))
    batch["old_log_prob"] = policy.log_prob(batch["drawn"])
    return batch


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, reward: Tensor, args: Args) -> Batch:
    """What the loss needs from a rollout. `reward` is the normalised one."""
    obs = agent.normalizer(batch["raw_obs"])
    value, next_value = agent.value(obs), agent.value(agent.normalizer(batch["next_obs"]))
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(reward, value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    if args.normalize_advantages:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return {
        "obs": obs,
        **{name: batch[name] for name in ("action", "old_log_prob", "mask") if name in batch},
        "old_value": value,
        "target": target,
        "advantage": advantage,
    }


# ---- Update ----


def make_optimizer(agent: Agent) -> torch.optim.Optimizer:
    actor = [p for name, p in agent.named_parameters() if not name.startswith("critic.")]
    groups = [{"params": list(part)} for part in (actor, agent.critic.parameters())]
    return torch.optim.Adam(groups, eps=1e-5, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, iteration: int, total: int, args: Args) -> float:
    """Returns the actor's rate. A pretrained actor waits until its new critic has some sense."""
    left = 1 - iteration / total if args.anneal_lr else 1.0
    actor, critic = optimizer.param_groups
    actor["lr"] = 0.0 if args.init_from and iteration < args.critic_warmup else args.lr * left
    critic["lr"] = args.critic_lr * left
    return actor["lr"]


def exploration_weight(action_size: int, progress: float, args: Args) -> float:
    """Entropy is a sum over actions, and noise costs more the more joints must work together."""
    return args.exploration / max(action_size, action_size**2 / 3) * (1 - progress)


@torch.no_grad()
def decay_weights(optimizer: torch.optim.Optimizer, obs_size: int, args: Args) -> None:
    """Only the layers' matrices shrink. AdamW would also pull log_std to 0, and so add noise."""
    usual = 0.2 if obs_size > 64 else 0.0
    decay = usual if args.weight_decay is None else args.weight_decay
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if decay and weight.ndim == 2:
                weight *= 1 - group["lr"] * decay


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    args: Args,
    loss_fn: Callable,
    make_batch: Callable[[], Batch] | None = None,
) -> dict[str, float]:
    parameters = list(agent.parameters())
    # No weight has moved since the rollout, so every ratio must be 1. If not, there is a bug.
    with torch.no_grad():
        ratio_error = ppo_loss(agent, batch, args)[1]["log_ratio"].abs().max()

    for epoch in range(args.epochs):
        if epoch > 0 and args.refresh_advantages and make_batch:
            batch = make_batch() | {"old_value": batch["old_value"]}  # new advantages and targets
        record = []
        for minibatch in minibatches(batch, args.minibatch_size):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch, args)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            decay_weights(optimizer, batch["obs"].shape[-1], args)
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})

        stats = diagnostics(record, batch, args.clip)
        stats["checks/ratio_error"] = ratio_error
        # Reading a number makes the CPU wait for the GPU, so read them all at once.
        scalars = dict(zip(stats, torch.stack(list(stats.values())).tolist(), strict=True))
        if args.target_kl is not None and scalars["losses/approx_kl"] > args.target_kl:
            break
    return scalars


# ---- Main ----


def main(args: Args) -> None:
    iterations = count_iterations(args)
    device = init_torch(args)
    with make_envs(args) as envs:
        agent = Agent(envs.obs_size, envs.action_size, envs.discrete, args, envs.choices).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        load_pretrained(args, envs, agent)
        optimizer = make_optimizer(agent)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        loss_fn = compiled(ppo_loss, device) if args.compile else ppo_loss

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                lr = set_rates(optimizer, iteration, iterations, args)
                steps = rollout(agent, envs, args, device)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                reward = reward_normalizer(steps["reward"])
                make_batch = partial(add_advantages, agent, steps, reward, args)
                exploration = exploration_weight(envs.action_size, iteration / iterations, args)
                loss = partial(loss_fn, exploration=torch.tensor(exploration, device=device))
                scalars = update(agent, optimizer, make_batch(), args, loss, make_batch)
                # Only now, so that the update saw observations exactly as the rollout did.
                if not args.init_from:  # a pretrained policy keeps the statistics it knows
                    agent.normalizer.update(steps["raw_obs"])

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
