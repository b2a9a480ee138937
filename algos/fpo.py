"""FPO: flow policy optimisation. PPO for a policy that turns noise into actions.

A flow policy can have many modes, but the probability of its action is costly to compute. Its
flow-matching loss is cheap, and falls as the action becomes more likely. So FPO keeps PPO and
replaces the probability ratio with exp(old loss - new loss).

Papers: McAllister et al. 2025, arxiv.org/abs/2507.21053, and FPO++, arxiv.org/abs/2602.02481.
The equations: docs/fpo.md.

Where we depart from the papers:
- Time limits, normalisers, layer norms, SOAP and --refresh-advantages are as in ppo_mujoco.py.
- Actions are clipped instead of squashed by tanh, and a small loss holds them within bounds.
- The actor starts as the flow of a Gaussian, not at zero velocity.
- Noise draws come in opposite pairs.
- Fine-tuning a clone adds three remedies, which have a section of their own.
- The networks are small and the flow takes few steps, to suit a CPU.

    python algos/fpo.py --env Hopper

Time runs from t = 1, pure noise, to t = 0, the action.
Shapes: T decisions, N environments, B samples in a minibatch, M noise draws for each,
O observation size, H steps in a chunk, R of them executed, A action size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn, optim

from shared.buffers import Batch, RolloutBuffer, count_iterations, diagnostics, mean_kl, minibatches
from shared.cli import launch
from shared.errors import require
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight
from shared.hardware import compiled, init_torch
from shared.make_envs import ControlFlags, make_envs
from shared.normalizers import ObservationNormalizer, RewardNormalizer
from shared.optimizers import Soap
from shared.pretrained import FinetuneFlags, load_pretrained
from shared.run import Run
from shared.vector_env import VectorEnv


@dataclass(kw_only=True)
class Args(FinetuneFlags, ControlFlags):
    """The algorithm's settings. --env, --seed, the run folder and the hardware are inherited."""

    total_steps: Adjustable[Count] = 409_600
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 16
    """Environments stepped together."""
    num_steps: Count = 64
    """Decisions that each environment makes in a rollout."""
    minibatch_size: Count = 256
    """Samples in one optimiser step."""
    epochs: Count = 4
    """Passes over each rollout."""

    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam along the principal axes of each layer's gradients."""
    lr: Adjustable[Positive] = 1e-3
    """The actor's learning rate."""
    critic_lr: Adjustable[Positive] = 3e-3
    """The same for the critic."""
    anneal_lr: bool = True
    """Lower both rates in a straight line to zero."""
    gamma: Fraction = 0.995
    """Discount per decision."""
    gae_lambda: Fraction = 0.93
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    refresh_advantages: bool = True
    """Estimate the advantages again before each epoch, with what the critic has learned."""
    normalize_advantages: bool = True
    """Give each rollout's advantages zero mean and unit variance."""
    clip: Positive = 0.1
    """How far a ratio may move from 1 and still be rewarded."""
    value_clip: Positive | None = None
    """How far a value may move from its old estimate and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    bound_coef: Weight | None = None
    """Weight of the bound loss. Default: 0.03, or 0 unless every action has both bounds."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once an epoch's mean KL from the old policy exceeds this."""
    hidden_size: Count = 64
    """Width of the hidden layers, in the actor and in the critic."""
    depth: Count = 2
    """The actor's hidden layers. The critic has two."""
    layer_norm: bool = True
    """Normalise each hidden layer, in the actor and in the critic."""
    init_std: Positive = 0.7
    """The first policy denoises towards a Gaussian this wide. Action bounds lie at -1 and 1."""
    horizon: Count = 1
    """Actions that the policy predicts at once: a chunk."""
    replan: Count | None = None
    """Actions of a chunk that are executed before the next decision. Default: all."""
    denoise_steps: Count = 4
    """Euler steps from noise to an action."""
    noise_draws: Count = 8
    """Draws of (noise, time) on which each action's flow-matching loss is estimated."""
    loss_weighting: Literal["noise", "velocity"] = "velocity"
    """Which prediction's squared error the loss is: the papers' epsilon and u modes."""
    per_sample_ratio: bool = True
    """FPO++: a ratio for each noise draw, instead of one from their mean loss."""
    asymmetric_clip: bool = True
    """FPO++: for negative advantages, pull the ratio back instead of clipping it."""

    # Three remedies for a clone's fine-tuning, which --init-from turns on.
    whole_chunk: bool = False
    """Count the actions of a chunk that were not executed in its loss, too."""
    relative_ratio: bool = False
    """Divide the change in an action's loss by its old loss, so that huge losses do not rule."""
    advantage_shift: Weight = 0.0
    """Added to every advantage, which keeps the flow fitted to its own actions."""
    # With --init-from, these replace the defaults above, which let a cloned skill drift apart.
    finetune_defaults: ClassVar[dict] = {"lr": 1.5e-4, "epochs": 2, "advantage_shift": 0.05}
    finetune_defaults |= {"whole_chunk": True, "relative_ratio": True}
    finetune_defaults |= {"denoise_steps": 10}  # or the source's own, if that is more
    # So do these, raised to the power of --replan: chunks then look no further than single steps.
    finetune_discounts: ClassVar[dict] = {"gamma": 0.993, "gae_lambda": 0.95}

    compile: Adjustable[bool] = False
    """Run the loss through torch.compile, with CUDA graphs on a GPU."""


# ---- Networks ----


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int, gain: float, depth: int, norm: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for width in [inputs] + [hidden] * (depth - 1):
        layers.append(linear(width, hidden, math.sqrt(2)))
        layers += [nn.LayerNorm(hidden), nn.SiLU()] if norm else [nn.SiLU()]
    return nn.Sequential(*layers, linear(hidden, outputs, gain))


class Actor(nn.Module):
    """Predicts the velocity, noise - action, from their blend x = t * noise + (1 - t) * action."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.tensor([1.0, 2.0, 4.0, 8.0]))
        self.variance = nn.Buffer(torch.tensor(args.init_std**2))
        chunk_size = args.horizon * action_size
        inputs = obs_size + chunk_size + 2 * len(self.frequencies)  # t comes as cosines and sines
        self.net = mlp(inputs, args.hidden_size, chunk_size, 0.01, args.depth, args.layer_norm)

    def forward(self, obs: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """[..., O], [..., H, A] and [...] -> [..., H, A]"""
        angles = t[..., None] * self.frequencies
        inputs = torch.cat([obs, x.flatten(-2), angles.cos(), angles.sin()], dim=-1)
        # If actions are N(0, variance), the best prediction is gain * x. The network adds to
        # that, so the first policy is a sound one and only the difference has to be learned.
        gain = (t - (1 - t) * self.variance) / (t.square() + (1 - t).square() * self.variance)
        return gain[..., None, None] * x + self.net(inputs).view_as(x)


class Agent(nn.Module):
    """The actor and the critic. Both take observations that have been through `normalizer`."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.chunk_shape, self.denoise_steps = (args.horizon, action_size), args.denoise_steps
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        self.actor = Actor(obs_size, action_size, args)
        self.critic = mlp(obs_size, args.hidden_size, 1, gain=1.0, depth=2, norm=args.layer_norm)

    def sample(self, obs: Tensor, greedy: bool = False) -> Tensor:
        """Follow the velocity back from noise, [N, O] -> [N, H, A]. Only that noise explores."""
        x = obs.new_zeros(obs.shape[0], *self.chunk_shape)
        if not greedy:
            x.normal_()
        for k in range(self.denoise_steps):
            t = obs.new_full((obs.shape[0],), 1 - k / self.denoise_steps)
            x = x - self.actor(obs, x, t) / self.denoise_steps
        return x

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [..., O] -> [...]

    def act(self, raw_obs: Tensor, greedy: bool) -> Tensor:
        """What --eval plays."""
        return self.sample(self.normalizer(raw_obs), greedy)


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


def velocity_error(actor: nn.Module, batch: Batch) -> Tensor:
    """The actor's error for each action under each of its noise draws, [..., M, H, A]."""
    action, noise = batch["action"].unsqueeze(-3), batch["noise"]  # [..., 1 or M, H, A]
    obs = batch["obs"].unsqueeze(-2).expand(*batch["time"].shape, -1)  # [..., M, O]
    t = batch["time"][..., None, None]
    # On the straight line from the action to the noise, the velocity is their difference.
    return actor(obs, t * noise + (1 - t) * action, batch["time"]) - (noise - action)


def sum_executed(x: Tensor, batch: Batch) -> Tensor:
    """[..., M, H] -> [..., M]. Steps that do not count as executed get no gradient."""
    executed = batch["executed"].unsqueeze(-2)  # [..., 1, R]
    return (x[..., : executed.shape[-1]] * executed).sum(-1)


def squared_error(error: Tensor, batch: Batch, weighting: str) -> Tensor:
    """[..., M, H, A] -> [..., M]: the mean over an action's numbers, and the sum over steps."""
    if weighting == "noise":  # the noise that a velocity v implies is x + (1 - t) v
        error = (1 - batch["time"][..., None, None]) * error
    return sum_executed(error.square().mean(-1), batch)


def flow_loss(actor: nn.Module, batch: Batch, weighting: str) -> Tensor:
    """The flow-matching loss of each action under each of its noise draws, [..., M]."""
    return squared_error(velocity_error(actor, batch), batch, weighting)


def flow_log_ratio(loss: Tensor, old_loss: Tensor, per_sample: bool) -> Tensor:
    """A lower loss stands for a likelier action. [..., M] -> [..., M], or [..., 1]."""
    return old_loss - loss if per_sample else (old_loss - loss).mean(-1, keepdim=True)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float, asymmetric: bool) -> Tensor:
    """The clipped surrogate, negated: moving a ratio past the clip earns nothing more."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    objective = torch.min(ratio * advantage, clipped * advantage)
    if asymmetric:
        # Making an action less likely means raising its loss, which has no ceiling. This
        # parabola peaks at a ratio of 1 - clip, and pulls back any that has gone further.
        pulled = ratio * advantage - advantage.abs() / (2 * clip) * (ratio - 1).square()
        objective = torch.where(advantage < 0, pulled, objective)
    return -objective.mean()


def bound_loss(action: Tensor) -> Tensor:
    """[..., A] -> [...]. Past a bound all actions do the same, so no reward pulls one back."""
    return (action.abs() - 1).relu().square().sum(-1)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    error = (value - target).square()
    if clip is not None:
        clipped = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.max(error, (clipped - target).square())
    return 0.5 * error.mean()


def fpo_loss(agent: Agent, minibatch: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs."""
    error = velocity_error(agent.actor, minibatch)  # [B, M, H, A]
    new_loss = squared_error(error, minibatch, args.loss_weighting)  # flow_loss, [B, M]
    log_ratio = flow_log_ratio(new_loss, minibatch["old_loss"], args.per_sample_ratio)
    log_ratio, advantage = apply_remedies(log_ratio, minibatch, args)
    # One stray draw must not outweigh the minibatch. The value is capped but not the gradient,
    # so a ratio that has strayed is still pulled back.
    ratio = (log_ratio + (log_ratio.clamp(max=3) - log_ratio).detach()).exp()
    value = agent.value(minibatch["obs"])  # [B]

    actor_loss = clipped_policy_loss(ratio, advantage[..., None], args.clip, args.asymmetric_clip)
    critic_loss = value_loss(value, minibatch["old_value"], minibatch["target"], args.value_clip)
    loss = actor_loss + args.value_coef * critic_loss
    if args.bound_coef:  # on the action that the velocity points to: x - t * velocity
        guess = minibatch["action"].unsqueeze(-3) - minibatch["time"][..., None, None] * error
        loss = loss + args.bound_coef * sum_executed(bound_loss(guess), minibatch).mean()
    return loss, {"log_ratio": log_ratio, "policy_loss": actor_loss, "value_loss": critic_loss}


# ---- Remedies for fine-tuning: without their flags, both functions change nothing ----


def counted_steps(executed: Tensor, args: Args) -> Tensor:
    """Denoising reads the end of a chunk to shape its start, so that end must not drift either."""
    return executed.new_ones(*executed.shape[:2], args.horizon) if args.whole_chunk else executed


def apply_remedies(log_ratio: Tensor, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """The log-ratios and the advantages that the policy's loss takes."""
    if args.relative_ratio:  # the 0.01 keeps a loss near zero from magnifying its change
        log_ratio = log_ratio / (batch["old_loss"].mean(-1, keepdim=True) + 0.01)
    # Within the clip, the shift is a small flow-matching loss on the policy's own actions.
    return log_ratio, batch["advantage"] + args.advantage_shift


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: VectorEnv, args: Args, device: torch.device) -> Batch:
    """Make T decisions. Whatever can wait until the end is done there, once for all of them."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        obs = agent.normalizer(raw_obs)
        action = agent.sample(obs)  # [N, H, A]
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step_chunk(action[:, : args.replan])
        buffer.add(raw_obs=raw_obs, obs=obs, action=action, **outcome)

    batch = buffer.stack(device)  # [T, N, ...]
    batch["executed"] = counted_steps(batch["executed"], args)
    # Drawn once and kept: with fresh draws, the old and the new loss would differ by chance.
    draws = (args.num_steps, args.num_envs, math.ceil(args.noise_draws / 2))
    k = torch.randint(args.denoise_steps, draws, device=device)
    time = 1 - k / args.denoise_steps  # only the times that `sample` visits
    noise = torch.randn(*draws, *agent.chunk_shape, device=device)
    # Each noise is also used negated, which cancels most of its effect on the gradient.
    batch["time"] = torch.cat([time, time], dim=2)[:, :, : args.noise_draws]
    batch["noise"] = torch.cat([noise, -noise], dim=2)[:, :, : args.noise_draws]
    batch["old_loss"] = flow_loss(agent.actor, batch, args.loss_weighting)
    return batch


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """The rollout, with what the loss needs added to it."""
    obs = agent.normalizer(batch["raw_obs"])
    value, next_value = agent.value(obs), agent.value(agent.normalizer(batch["next_obs"]))
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    if args.normalize_advantages:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return batch | {"obs": obs, "old_value": value, "target": target, "advantage": advantage}


# ---- Update ----


def make_optimizer(agent: Agent, args: Args) -> optim.Optimizer:
    actor = [(name, p) for name, p in agent.named_parameters() if not name.startswith("critic.")]
    parts = [{"params": list(part)} for part in (actor, agent.critic.named_parameters())]
    return Soap(parts) if args.optimizer == "soap" else optim.Adam(parts, eps=1e-5, fused=True)


def set_rates(optimizer: optim.Optimizer, iteration: int, total: int, args: Args) -> float:
    """Returns the actor's rate. A pretrained actor waits until its new critic has some sense."""
    left = 1 - iteration / total if args.anneal_lr else 1.0
    actor, critic = optimizer.param_groups
    actor["lr"] = 0.0 if args.init_from and iteration < args.critic_warmup else args.lr * left
    critic["lr"] = args.critic_lr * left
    return actor["lr"]


def update(
    agent: Agent, optimizer: optim.Optimizer, batch: Batch, args: Args, loss_fn: Callable
) -> dict[str, float]:
    # No weight has moved since the rollout, so every ratio must be 1. If not, there is a bug.
    with torch.no_grad():
        ratio_error = fpo_loss(agent, batch, args)[1]["log_ratio"].abs().max()

    for epoch in range(args.epochs):
        if epoch > 0 and args.refresh_advantages:  # the critic has learned since the last estimate
            batch = add_advantages(agent, batch, args) | {"old_value": batch["old_value"]}
        # Observations are the widest columns to shuffle, and the loss reads only `obs`.
        samples = {name: x for name, x in batch.items() if name not in ("raw_obs", "next_obs")}
        record = []
        for minibatch in minibatches(samples, args.minibatch_size):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch, args)
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})

        if args.target_kl is not None and mean_kl(record) > args.target_kl:
            break
    scalars = diagnostics(record, batch, args.clip)  # of the last epoch
    scalars["losses/flow_loss"] = batch["old_loss"].mean().item()
    return scalars | {"checks/ratio_error": ratio_error.item()}


# ---- Main ----


def main(args: Args) -> None:
    require(args.denoise_steps > 1, "One step cannot explore: raise --denoise-steps to 2 or more.")
    replan = args.replan or args.horizon
    require(replan <= args.horizon, f"--replan {replan} is more than --horizon {args.horizon}.")
    args = replace(args, replan=replan)  # a copy with the default filled in, for config.json
    iterations = count_iterations(args, replan)
    device = init_torch(args)
    with make_envs(args, continuous=True) as envs:
        if args.bound_coef is None:
            args = replace(args, bound_coef=0.03 if envs.action_map.bounded else 0.0)
        agent = Agent(envs.obs_size, envs.action_size, args).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        load_pretrained(args, envs, agent)
        optimizer = make_optimizer(agent, args)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        loss_fn = compiled(fpo_loss, device) if args.compile else fpo_loss

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                lr = set_rates(optimizer, iteration, iterations, args)
                steps = rollout(agent, envs, args, device)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                steps["reward"] = reward_normalizer(steps["reward"])
                batch = add_advantages(agent, steps, args)
                scalars = update(agent, optimizer, batch, args, loss_fn)
                # Only now, so that the update saw observations exactly as the rollout did.
                if not args.init_from:  # a pretrained policy keeps the statistics it knows
                    agent.normalizer.update(steps["raw_obs"])

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
