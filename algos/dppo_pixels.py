"""DPPO from cameras: fine-tune a flow or diffusion policy that clone.py has fitted to images.

The algorithm is dppo.py's. Here an encoder turns each camera's image into keypoints, and the
actor and the critic take those, with the robot's own state, in the place of an observation.

Papers: Ren et al. 2024, arxiv.org/abs/2409.00588; for the keypoints Levine et al. 2016,
arxiv.org/abs/1504.00702; for a flow's steps Wang and Yu 2025, arxiv.org/abs/2509.05952.
The details: docs/dppo_pixels.md.

Where we depart from DPPO's paper, beyond what dppo.py does:
- The encoder is a small convolutional network, not a ViT, and fine-tuning shifts no images.
- Every denoising step has the same clip and the same advantage.

    python algos/dppo_pixels.py --init-from runs/clone

Step k = 0 starts from pure noise, at time t = 1. Step K - 1 gives the action.
Shapes: T decisions, N environments, K denoising steps, B decisions in a minibatch, O features,
C channels, H steps in a chunk, R of them executed, A action size.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn, optim
from torch.distributions import Normal

from shared.buffers import Batch, RolloutBuffer, count_iterations, diagnostics, minibatches, pieces
from shared.cli import launch
from shared.errors import require
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight, Whole
from shared.hardware import init_torch
from shared.make_envs import ControlFlags
from shared.normalizers import ObservationNormalizer, RewardNormalizer
from shared.optimizers import Soap
from shared.pixels import CameraFlags, Frames, Observation, PixelEnvs
from shared.pretrained import FinetuneFlags, load_pretrained
from shared.run import Run


@dataclass(kw_only=True)
class Args(FinetuneFlags, CameraFlags, ControlFlags):
    """The algorithm's settings. --init-from, --env, the run folder and so on are inherited."""

    total_steps: Adjustable[Count] = 6_000_000
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 128
    """Environments stepped together."""
    num_steps: Count = 64
    """Decisions that each environment makes in a rollout."""
    minibatch_size: Count = 1024
    """Decisions in one optimiser step, each with all its denoising steps."""
    micro_batch_size: Adjustable[Count | None] = None
    """Decisions in one pass of the encoder. Default: all, or on a CPU 64, which fit its cache."""
    epochs: Count = 3
    """Passes over each rollout."""
    critic_warmup: Whole = 5
    """The first iterations, in which only the critic learns."""

    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam along the principal axes of each layer's gradients."""
    lr: Adjustable[Positive] = 1e-3
    """The actor's first learning rate. All three rates fall in a straight line to zero."""
    critic_lr: Adjustable[Positive] = 1e-3
    """The same for the critic."""
    encoder_lr: Weight = 7e-4
    """The same for the encoder. At 0 it is frozen, and a rollout keeps features, not images."""
    gamma: Fraction = 0.993
    """Discount per decision. Default: this, to the power of --replan."""
    gae_lambda: Fraction = 0.915
    """0 trusts the critic after one step; 1 the observed rewards alone. Default: likewise."""
    finetune_discounts: ClassVar[dict] = {"gamma": gamma, "gae_lambda": gae_lambda}
    clip: Positive = 0.04
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    bound_coef: Weight = 0.03
    """Weight of the bound loss, if every action has both bounds."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    min_std: Positive = 0.05
    """The least noise that a denoising step adds."""
    noise_level: Fraction = 0.7
    """How much of its noise a flow's step draws anew, from none at 0 to all at 1."""

    hidden_size: Count = 64
    """Width of the hidden layers. This and the flags below default to the clone's."""
    depth: Count = 3
    """The actor's hidden layers. The critic has two."""
    horizon: Count = 1
    """Actions that the policy predicts at once: a chunk."""
    replan: Count | None = None
    """Actions of a chunk that are executed before the next decision."""
    policy: Literal["diffusion", "flow"] = "flow"
    """Denoise by DDPM, or by a stochastic version of a flow."""
    denoise_steps: Count = 4
    """Steps from noise to an action."""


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


class Keypoints(nn.Module):
    """Draws 32 heat maps of an image, and gives the centre of each: a spatial softmax."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        require(
            min(height, width) >= 8, f"An image of {height} x {width} is under 8 pixels a side."
        )
        layers: list[nn.Module] = []
        for kernel, stride, padding in [(4, 4, 0), (3, 2, 1), (3, 1, 1), (3, 1, 1)]:
            layers.append(nn.Conv2d(channels, 32, kernel, stride, padding))
            layers += [nn.GroupNorm(4, 32), nn.ReLU(inplace=True)]
            channels = 32
        self.net = nn.Sequential(*layers, nn.Conv2d(32, 32, 1, bias=False))
        sides = [torch.linspace(-2, 2, (pixels + 4) // 8) for pixels in (height, width)]
        self.places = nn.Buffer(torch.cartesian_prod(*sides))  # of a heat map's cells

    def forward(self, image: Tensor) -> Tensor:
        """Bytes, [B, C, height, width] -> [B, 64]"""
        # Convolutions are quickest with the channels of a pixel side by side in memory.
        pixels = image.to(torch.float32, copy=True, memory_format=torch.channels_last)
        heat = self.net(pixels.sub_(128).div_(128)).flatten(2).softmax(-1)
        return (heat @ self.places).flatten(1)


class Encoder(nn.Module):
    """Each camera's keypoints, and the normalised state."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.names = [name for name in shapes if name != "state"]
        self.cameras = nn.ModuleList(Keypoints(*shapes[name]) for name in self.names)
        self.normalizer = ObservationNormalizer(shapes["state"][0], clip=5.0)
        self.size = 64 * len(self.names) + shapes["state"][0]

    def forward(self, obs: Observation) -> Tensor:
        parts = [camera(obs[name]) for name, camera in zip(self.names, self.cameras, strict=True)]
        state = [self.normalizer(obs["state"])] if len(self.normalizer.shift) else []
        return torch.cat(parts + state, dim=1)  # [B, O]


class Actor(nn.Module):
    """Predicts the velocity, noise - action, from their blend x = t * noise + (1 - t) * action."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.tensor([1.0, 2.0, 4.0, 8.0]))
        self.variance = nn.Buffer(torch.tensor(1.0))  # the clone brings its own
        chunk_size = args.horizon * action_size
        inputs = obs_size + chunk_size + 2 * len(self.frequencies)  # t comes as cosines and sines
        self.net = mlp(inputs, args.hidden_size, chunk_size, 0.01, args.depth, norm=True)

    def forward(self, obs: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """[..., O], [..., H, A] and [...] -> [..., H, A]"""
        angles = t[..., None] * self.frequencies
        inputs = torch.cat([obs, x.flatten(-2), angles.cos(), angles.sin()], dim=-1)
        # If actions are N(0, variance), the best prediction is gain * x. The network adds to
        # that, so the first policy is a sound one and only the difference has to be learned.
        gain = (t - (1 - t) * self.variance) / (t.square() + (1 - t).square() * self.variance)
        return gain[..., None, None] * x + self.net(inputs).view_as(x)


class Agent(nn.Module):
    """The actor and the critic. Both take the features that `encoder` gives."""

    def __init__(self, envs: PixelEnvs, args: Args) -> None:
        super().__init__()
        self.chunk_shape, self.denoise_steps = (args.horizon, envs.action_size), args.denoise_steps
        steps, self.flow, self.min_std = args.denoise_steps, args.policy == "flow", args.min_std
        schedule = flow_schedule(steps, args.noise_level) if self.flow else ddpm_schedule(steps)
        self.schedule = nn.Buffer(schedule.float(), persistent=False)  # [K, 5]
        self.bounded = envs.action_map.bounded
        self.encoder = Encoder(envs.shapes)
        self.actor = Actor(self.encoder.size, envs.action_size, args)
        self.critic = mlp(self.encoder.size, args.hidden_size, 1, gain=1.0, depth=2, norm=True)

    def guess(self, obs: Tensor, x: Tensor, k: Tensor) -> Tensor:
        """The action that x seems to hide at step k. [..., O], [..., H, A], [...] -> [..., H, A]"""
        signal, spread, *_ = self.schedule[k, None, None].unbind(-1)
        # x = signal * action + spread * noise. Rescaled, it is the blend that the network knows.
        blend, t = x / (signal + spread), spread / (signal + spread)
        return blend - t * self.actor(obs, blend, t[..., 0, 0])

    def step_towards(self, clean: Tensor, x: Tensor, k: Tensor) -> Normal:
        """Step k goes part of the way from x to the guess, and adds noise."""
        *_, clean_share, x_share, std = self.schedule[k, None, None].unbind(-1)
        clean = clean if self.flow else clean.clamp(-1, 1)
        std = std.clamp(min=self.min_std)  # without a floor, the last steps would not explore
        return Normal(clean_share * clean + x_share * x, std, validate_args=False)

    def denoise(self, obs: Tensor, greedy: bool = False) -> list[Tensor]:
        """The chain, [N, K + 1, H, A], and its steps' means and deviations."""
        x = obs.new_zeros(obs.shape[0], *self.chunk_shape)
        chain, steps = [x if greedy else x.normal_()], []
        for k in range(self.denoise_steps):
            x, index = chain[-1], torch.full((obs.shape[0],), k, device=obs.device)
            steps.append(self.step_towards(self.guess(obs, x, index), x, index))
            chain.append(steps[-1].mean if greedy else steps[-1].rsample())
        means, stds = [step.mean for step in steps], [step.stddev for step in steps]
        return [torch.stack(part, dim=1) for part in (chain, means, stds)]

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [..., O] -> [...]

    def act(self, obs: Observation, greedy: bool) -> Tensor:
        """What --eval plays."""
        return self.denoise(self.encoder(obs), greedy)[0][:, -1]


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
    # A step blends the guess with noise again, for the next time. Part of that noise is what x
    # held, and the rest is new, so the steps explore without leaving any noise in the action.
    t = torch.arange(steps, 0, -1, dtype=torch.float64) / steps
    next_t, angle = t - 1 / steps, noise_level * math.pi / 2
    x_share = math.cos(angle) * next_t / t
    clean_share = 1 - next_t - x_share * (1 - t)
    return torch.stack([1 - t, t, clean_share, x_share, math.sin(angle) * next_t], dim=1)


def step_log_prob(step: Normal, x: Tensor, executed: Tensor) -> Tensor:
    """The executed numbers' log-probability, divided by R x A so that one clip suits any chunk."""
    log_prob = step.log_prob(x).mean(-1)[..., : executed.shape[-1]]  # [..., H, A] -> [..., R]
    # Not divided by the steps executed: an action can end the episode, and a divisor that
    # depends on the action would bias the gradient.
    return (log_prob * executed).mean(-1)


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


def bound_loss(action: Tensor) -> Tensor:
    """[..., A] -> [...]. Past a bound all actions do the same, so no reward pulls one back."""
    return (action.abs() - 1).relu().square().sum(-1)


def dppo_loss(agent: Agent, minibatch: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs. Each denoising step has a ratio."""
    obs, chain, executed = minibatch["obs"], minibatch["chain"], minibatch["executed"][:, None]
    x, next_x = chain[:, :-1], chain[:, 1:]  # [B, K, H, A]
    k = torch.arange(agent.denoise_steps, device=obs.device).expand(len(obs), -1)  # [B, K]
    clean = agent.guess(obs[:, None].expand(*k.shape, -1), x, k)
    log_prob = step_log_prob(agent.step_towards(clean, x, k), next_x, executed)
    log_ratio = log_prob - minibatch["old_log_prob"]  # [B, K]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"][:, None], args.clip)
    critic_loss = 0.5 * (agent.value(obs) - minibatch["target"]).square().mean()
    loss = actor_loss + args.value_coef * critic_loss
    if agent.bounded:
        outside = bound_loss(clean)[..., : args.replan] * executed  # [B, K, R]
        loss = loss + args.bound_coef * outside.sum(-1).mean()
    return loss, {"log_ratio": log_ratio, "policy_loss": actor_loss, "value_loss": critic_loss}


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: PixelEnvs, args: Args, frames: Frames | None) -> Batch:
    """Make T decisions. `obs` and `next_obs` are features. Any images go into `frames`."""
    buffer, obs = RolloutBuffer(args.num_steps), agent.encoder(envs.obs)  # [N, O]
    while not buffer.full:
        chain, mean, std = agent.denoise(obs)
        buffer.add(obs=obs, chain=chain, mean=mean, std=std)
        if frames:
            buffer.add(rows=frames.add(), state=envs.obs["state"])
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step_chunk(chain[:, -1, : args.replan])

        # The chunk led to what is seen now, except where a new episode has begun.
        reached, obs = outcome.pop("next_obs"), agent.encoder(envs.obs)
        next_obs = obs.clone()
        if envs.fresh.any():
            next_obs[envs.fresh] = agent.encoder({k: x[envs.fresh] for k, x in reached.items()})
        buffer.add(next_obs=next_obs, **outcome)
    batch = buffer.stack(envs.device)  # [T, N, ...]
    steps = Normal(batch["mean"], batch["std"], validate_args=False)  # [T, N, K, H, A]
    next_x, executed = batch["chain"][:, :, 1:], batch["executed"][:, :, None]
    batch["old_log_prob"] = step_log_prob(steps, next_x, executed)
    return batch


@torch.no_grad()
def add_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """The rollout, with what the loss needs added to it."""
    value, next_value = agent.value(batch["obs"]), agent.value(batch["next_obs"])
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return {"old_value": value} | batch | {"target": target, "advantage": advantage}


# ---- Update ----


def make_optimizer(agent: Agent, args: Args) -> optim.Optimizer:
    networks = agent.actor, agent.critic, agent.encoder
    parts = [{"params": list(network.named_parameters())} for network in networks]
    return Soap(parts) if args.optimizer == "soap" else optim.Adam(parts, eps=1e-5, fused=True)


def set_rates(optimizer: optim.Optimizer, iteration: int, total: int, args: Args) -> float:
    """Returns the actor's rate. The policy waits until its new critic has some sense."""
    left, is_warm = 1 - iteration / total, iteration >= args.critic_warmup
    actor, critic, encoder = optimizer.param_groups
    actor["lr"], encoder["lr"] = args.lr * left * is_warm, args.encoder_lr * left * is_warm
    critic["lr"] = args.critic_lr * left
    return actor["lr"]


def update(
    agent: Agent, optimizer: optim.Optimizer, batch: Batch, frames: Frames | None, args: Args
) -> dict[str, float]:
    piece_size = args.micro_batch_size or (64 if batch["obs"].is_cpu else args.minibatch_size)
    for epoch in range(args.epochs):
        batch, record = add_advantages(agent, batch, args), []  # with what the critic has learned
        for minibatch in minibatches(batch, args.minibatch_size):
            optimizer.zero_grad()
            for piece in pieces(minibatch, piece_size if frames else args.minibatch_size):
                if frames:  # the encoder is learning, so the features are computed again
                    piece["obs"] = agent.encoder(piece | frames[piece["rows"]])
                loss, parts = dppo_loss(agent, piece, args)
                (loss * len(piece["obs"]) / args.minibatch_size).backward()
                record.append({name: part.detach() for name, part in parts.items()})
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()

        if epoch == 0:  # at the first step no weight had moved, so every ratio must have been 1
            ratio_error = record[0]["log_ratio"].abs().max()
    scalars = diagnostics(record, batch, args.clip)  # of the last epoch
    scalars["charts/policy_std"] = batch["std"].mean().item()
    return scalars | {"checks/ratio_error": ratio_error.item()}


# ---- Main ----


def main(args: Args) -> None:
    require(args.init_from, "Name a clone with cameras in --init-from: see docs/dppo_pixels.md.")
    replan = args.replan or args.horizon
    require(replan <= args.horizon, f"--replan {replan} is more than --horizon {args.horizon}.")
    iterations = count_iterations(args, replan)
    device = init_torch(args)
    with PixelEnvs(args, device, continuous=True) as envs:
        agent = Agent(envs, args).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        load_pretrained(args, envs, agent)
        optimizer = make_optimizer(agent, args)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                lr = set_rates(optimizer, iteration, iterations, args)
                frames = Frames(envs, args.num_steps) if lr and args.encoder_lr else None
                steps = rollout(agent, envs, args, frames)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                steps["reward"] = reward_normalizer(steps["reward"])
                scalars = update(agent, optimizer, steps, frames, args)
                del frames  # before the next rollout takes as much again

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
