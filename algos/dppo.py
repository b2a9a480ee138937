"""DPPO: PPO for a diffusion or flow policy, with each denoising step treated as an action.

The probability of a denoised action is intractable, but every step on the way to it is a
Gaussian. So DPPO nests a short decision process, the denoising chain, inside each decision of
the environment. All its steps share that decision's advantage, and each has its own ratio.

Paper: Ren et al. 2024, arxiv.org/abs/2409.00588. The equations: docs/dppo.md.

Where we depart from the paper:
- Time limits, normalisers, layer norms, SOAP and --refresh-advantages are as in ppo_mujoco.py.
- The network predicts a velocity, not the noise, and starts as the denoiser of a Gaussian.
- Steps are scored by the very Gaussian that drew them: one noise floor, and no clamps.
- A small loss holds the network's guess at the action within bounds.

    python algos/dppo.py --env Hopper    # add --policy flow for a flow

Step k = 0 starts from pure noise, at time t = 1. Step K - 1 gives the action.
Shapes: T decisions, N environments, K denoising steps, J of them trained, B samples in a
minibatch, O observation size, H steps in a chunk, R of them executed, A action size.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn, optim
from torch.distributions import Normal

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

    total_steps: Adjustable[Count] = 1_228_800
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 32
    """Environments stepped together."""
    num_steps: Count = 64
    """Decisions that each environment makes in a rollout."""
    minibatch_size: Count = 512
    """Decisions' worth of denoising steps in one optimiser step."""
    epochs: Count = 3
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
    gae_lambda: Fraction = 0.9
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    refresh_advantages: bool = True
    """Estimate the advantages again before each epoch, with what the critic has learned."""
    normalize_advantages: bool = True
    """Give each rollout's advantages zero mean and unit variance."""
    clip: Positive = 0.04
    """How far an importance ratio may move from 1 and still be rewarded, at the last step."""
    first_clip: Positive | None = None
    """The same at the noisiest trained step, rising exponentially to --clip. Default: --clip."""
    denoise_gamma: Fraction = 1.0
    """Discount on the advantage for each denoising step that is still to come."""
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
    policy: Literal["diffusion", "flow"] = "diffusion"
    """Denoise by DDPM, or by a stochastic version of a flow."""
    denoise_steps: Count = 4
    """Steps from noise to an action."""
    trained_denoise_steps: Count | None = None
    """Train only this many last steps. Default: all, or half of them with --init-from."""
    min_std: Positive = 0.1
    """The least noise that a denoising step adds."""
    noise_level: Positive = 0.7
    """With --policy flow, scales the noise that the steps add."""

    # With --init-from, these replace the defaults above. Noise spoils a skill that is precise.
    finetune_defaults: ClassVar[dict] = {"lr": 1.5e-4, "min_std": 0.03, "noise_level": 0.3}
    finetune_defaults |= {"optimizer": "adam"}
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
        steps, self.flow, self.min_std = args.denoise_steps, args.policy == "flow", args.min_std
        self.frozen_steps = steps - (args.trained_denoise_steps or steps)
        schedule = flow_schedule(steps, args.noise_level) if self.flow else ddpm_schedule(steps)
        self.schedule = nn.Buffer(schedule.float(), persistent=False)  # [K, 5]
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        self.actor = Actor(obs_size, action_size, args)
        self.critic = mlp(obs_size, args.hidden_size, 1, gain=1.0, depth=2, norm=args.layer_norm)
        if self.frozen_steps:  # the first steps stay with the network that we started from
            self.base = copy.deepcopy(self.actor).requires_grad_(False)

    def guess(self, network: nn.Module, obs: Tensor, x: Tensor, k: Tensor) -> Tensor:
        """The action that x seems to hide at step k. [..., O], [..., H, A], [...] -> [..., H, A]"""
        signal, spread, *_ = self.schedule[k, None, None].unbind(-1)
        # x = signal * action + spread * noise. Rescaled, it is the blend that the network knows.
        blend, t = x / (signal + spread), spread / (signal + spread)
        return blend - t * network(obs, blend, t[..., 0, 0])

    def step_towards(self, clean: Tensor, x: Tensor, k: Tensor) -> Normal:
        """Step k goes part of the way from x to the guess, and adds noise."""
        *_, clean_share, x_share, std = self.schedule[k, None, None].unbind(-1)
        clean = clean if self.flow else clean.clamp(-1, 1)
        std = std.clamp(min=self.min_std)  # without a floor, the last steps would not explore
        return Normal(clean_share * clean + x_share * x, std, validate_args=False)

    def denoise(self, obs: Tensor, greedy: bool = False) -> list[Tensor]:
        """The trained part of the chain, [N, J + 1, H, A], and its steps' means and deviations."""
        x = obs.new_zeros(obs.shape[0], *self.chunk_shape)
        chain, steps = [x if greedy else x.normal_()], []
        for k in range(self.denoise_steps):
            network = self.base if k < self.frozen_steps else self.actor
            x, index = chain[-1], torch.full((obs.shape[0],), k, device=obs.device)
            steps.append(self.step_towards(self.guess(network, obs, x, index), x, index))
            chain.append(steps[-1].mean if greedy else steps[-1].rsample())
        means, stds = [step.mean for step in steps], [step.stddev for step in steps]
        return [torch.stack(part[self.frozen_steps :], dim=1) for part in (chain, means, stds)]

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [..., O] -> [...]

    def act(self, raw_obs: Tensor, greedy: bool) -> Tensor:
        """What --eval plays."""
        return self.denoise(self.normalizer(raw_obs), greedy)[0][:, -1]


# ---- Maths ----


def ddpm_schedule(steps: int) -> Tensor:
    """The cosine schedule. Each step has a row: signal, spread, clean_share, x_share and std."""
    progress = torch.arange(steps + 1, dtype=torch.float64) / steps
    f = torch.cos((progress + 0.008) / 1.008 * math.pi / 2).square()
    beta = (1 - f[1:] / f[:-1]).clamp(max=0.999)
    alpha_bar = (1 - beta).cumprod(0)
    alpha_bar_next = alpha_bar / (1 - beta)  # alpha_bar one step nearer to the action
    clean_share = beta * alpha_bar_next.sqrt() / (1 - alpha_bar)
    x_share = (1 - beta).sqrt() * (1 - alpha_bar_next) / (1 - alpha_bar)
    std = (beta * (1 - alpha_bar_next) / (1 - alpha_bar)).sqrt()
    columns = [alpha_bar.sqrt(), (1 - alpha_bar).sqrt(), clean_share, x_share, std]
    return torch.stack(columns, dim=1).flip(0)  # noisiest first


def flow_schedule(steps: int, noise_level: float) -> Tensor:
    """The same five numbers for a flow, whose signal is 1 - t and whose spread is t."""
    # Each Euler step adds noise of scale s, and a drift towards (1 - t) * action that offsets it.
    h, t = 1 / steps, torch.arange(steps, 0, -1, dtype=torch.float64) / steps
    s = noise_level * (t / (1 - t).clamp(min=h)).sqrt()
    drift = h * s.square() / (2 * t.square())
    clean_share, x_share = h / t + drift * (1 - t), 1 - h / t - drift
    return torch.stack([1 - t, t, clean_share, x_share, s * math.sqrt(h)], dim=1)


def step_log_prob(step: Normal, x: Tensor, executed: Tensor) -> Tensor:
    """The executed numbers' log-probability, divided by R x A so that one clip suits any chunk."""
    log_prob = step.log_prob(x).mean(-1)[..., : executed.shape[-1]]  # [..., H, A] -> [..., R]
    # Not divided by the steps executed: an action can end the episode, and a divisor that
    # depends on the action would bias the gradient.
    return (log_prob * executed).mean(-1)


def clip_schedule(first: float, last: float, steps: int) -> Tensor:
    """The clip of each trained step. A change at a noisy step moves every step after it."""
    exponent = torch.linspace(3, 0, steps).flip(0)  # 0 to 3; a single step gets 3
    return first + (last - first) * (exponent.expm1() / math.expm1(3))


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


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """The clipped surrogate, negated: moving a ratio past the clip earns nothing more."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped * advantage).mean()


def bound_loss(action: Tensor) -> Tensor:
    """[..., A] -> [...]. Past a bound all actions do the same, so no reward pulls one back."""
    return (action.abs() - 1).relu().square().sum(-1)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    error = (value - target).square()
    if clip is not None:
        clipped = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.max(error, (clipped - target).square())
    return 0.5 * error.mean()


def dppo_loss(agent: Agent, minibatch: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs. A sample is one denoising step."""
    x, k, executed = minibatch["x"], minibatch["k"], minibatch["executed"]
    clean = agent.guess(agent.actor, minibatch["obs"], x, k)  # [B, H, A]
    log_prob = step_log_prob(agent.step_towards(clean, x, k), minibatch["next_x"], executed)
    log_ratio = log_prob - minibatch["old_log_prob"]  # [B]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN
    value = agent.value(minibatch["obs"])  # [B]

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"], minibatch["clip"])
    critic_loss = value_loss(value, minibatch["old_value"], minibatch["target"], args.value_clip)
    loss = actor_loss + args.value_coef * critic_loss
    if args.bound_coef:
        outside = bound_loss(clean)[..., : args.replan] * executed  # [B, R]
        loss = loss + args.bound_coef * outside.sum(-1).mean()
    parts = {"log_ratio": log_ratio, "policy_loss": actor_loss, "value_loss": critic_loss}
    return loss, parts | {"clip": minibatch["clip"]}


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: VectorEnv, args: Args, device: torch.device) -> Batch:
    """Make T decisions. Whatever can wait until the end is done there, once for all of them."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        chain, mean, std = agent.denoise(agent.normalizer(raw_obs))
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step_chunk(chain[:, -1, : args.replan])
        buffer.add(raw_obs=raw_obs, chain=chain, mean=mean, std=std, **outcome)
    batch = buffer.stack(device)  # [T, N, ...]
    steps = Normal(batch["mean"], batch["std"], validate_args=False)  # [T, N, J, H, A]
    next_x, executed = batch["chain"][:, :, 1:], batch["executed"][:, :, None]
    batch["old_log_prob"] = step_log_prob(steps, next_x, executed)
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


def inner_process(agent: Agent, batch: Batch, args: Args) -> Batch:
    """Each decision becomes J samples, and its reward follows the last. -> [T * N, J, ...]"""
    batch = {name: values.flatten(0, 1) for name, values in batch.items()}
    chain, (decisions, trained) = batch["chain"], batch["old_log_prob"].shape
    of_decision = ("obs", "executed", "old_value", "target", "advantage")
    steps = {name: batch[name][:, None].repeat_interleave(trained, dim=1) for name in of_decision}
    steps |= {"x": chain[:, :-1], "next_x": chain[:, 1:], "old_log_prob": batch["old_log_prob"]}
    k = torch.arange(agent.frozen_steps, args.denoise_steps, device=chain.device)
    clip = clip_schedule(args.first_clip or args.clip, args.clip, trained).to(chain.device)
    steps["advantage"] *= args.denoise_gamma ** (args.denoise_steps - 1 - k)  # steps still to come
    return steps | {"k": k.expand(decisions, -1), "clip": clip.expand(decisions, -1)}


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
        log_ratio = dppo_loss(agent, inner_process(agent, batch, args), args)[1]["log_ratio"]

    for epoch in range(args.epochs):
        if epoch > 0 and args.refresh_advantages:  # the critic has learned since the last estimate
            batch = add_advantages(agent, batch, args) | {"old_value": batch["old_value"]}
        samples = inner_process(agent, batch, args)
        record = []
        for minibatch in minibatches(samples, args.minibatch_size * samples["k"].shape[1]):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch, args)
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})
        if args.target_kl is not None and mean_kl(record) > args.target_kl:
            break
    scalars = diagnostics(record, samples, args.clip)  # of the last epoch
    scalars["charts/policy_std"] = batch["std"].mean().item()
    return scalars | {"checks/ratio_error": log_ratio.abs().max().item()}


# ---- Main ----


def main(args: Args) -> None:
    total, replan = args.denoise_steps, args.replan or args.horizon
    trained = args.trained_denoise_steps or (math.ceil(total / 2) if args.init_from else total)
    require(trained <= total, f"--trained-denoise-steps exceeds --denoise-steps {total}.")
    require(replan <= args.horizon, f"--replan {replan} is more than --horizon {args.horizon}.")
    args = replace(args, replan=replan, trained_denoise_steps=trained)  # for config.json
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
        loss_fn = compiled(dppo_loss, device) if args.compile else dppo_loss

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
