"""PPO from images, for Atari or any Gymnasium environment that shows uint8 pictures.

The algorithm is ppo_mujoco.py's. Here one convolutional encoder feeds both the actor and the
critic. It sees the last few frames, since a single one does not show how things move.

Papers: Schulman et al. 2017, arxiv.org/abs/1707.06347, and for the encoder Mnih et al. 2015,
doi.org/10.1038/nature14236. The details: docs/ppo_pixels.md.

Where we depart from the papers:
- A time limit is bootstrapped from the final observation instead of counting as a failure.
- Rewards are normalised, not clipped to their sign, and losing a life does not end an episode.

    python algos/ppo_pixels.py --env ale_py:ALE/Pong-v5

Shapes: T steps, N environments, B samples in a minibatch, K stacked frames, C channels,
S state values, A action size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from shared.buffers import Batch, RolloutBuffer, count_iterations, diagnostics, mean_kl, minibatches
from shared.cli import launch
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight
from shared.hardware import compiled, init_torch
from shared.normalizers import ObservationNormalizer, RewardNormalizer, categorical
from shared.pixels import Frames, Observation, PixelEnvs, PixelFlags
from shared.run import Run


@dataclass(kw_only=True)
class Args(PixelFlags):
    """The algorithm's settings. --env, --seed, the run folder and the hardware are inherited."""

    total_steps: Adjustable[Count] = 1_000_000
    """Environment steps to train for, rounded down to whole rollouts."""
    num_envs: Count = 8
    """Environments stepped together."""
    num_steps: Count = 128
    """Steps that each environment takes in a rollout."""
    minibatch_size: Count = 256
    """Samples in one optimiser step."""
    epochs: Count = 4
    """Passes over each rollout."""

    lr: Adjustable[Positive] = 2.5e-4
    """Adam's learning rate."""
    anneal_lr: bool = True
    """Lower the rate in a straight line to zero."""
    gamma: Fraction = 0.99
    """Discount per step."""
    gae_lambda: Fraction = 0.95
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    normalize_advantages: bool = True
    """Give each rollout's advantages zero mean and unit variance."""
    clip: Positive = 0.2
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_clip: Positive | None = None
    """How far a value may move from its old estimate and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    entropy_coef: Weight = 0.01
    """Weight of the entropy bonus."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once an epoch's mean KL from the old policy exceeds this."""
    hidden_size: Count = 512
    """Width of the layer between the convolutions and the two heads."""
    init_std: Positive = 0.37
    """The Gaussian policy's first standard deviation. Action bounds lie at -1 and 1."""

    compile: Adjustable[bool] = False
    """Run the loss through torch.compile, with CUDA graphs on a GPU."""


# ---- Networks ----


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """[B, K x C, H, W] -> [B, features]."""
    sizes = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]  # the Nature paper's
    if min(height, width) < 36:  # too small for those
        sizes = [(32, 3, 1, 1), (64, 3, 2, 1)]
    layers: list[nn.Module] = []
    for filters, kernel, stride, padding in sizes:
        layer = nn.Conv2d(channels, filters, kernel, stride, padding)
        layers += [initialised(layer), nn.ReLU(inplace=True)]
        channels = filters
    return nn.Sequential(*layers, nn.Flatten())


class Agent(nn.Module):
    """An encoder for each image, one hidden layer over them and the state, and two linear heads."""

    def __init__(self, envs: PixelEnvs, args: Args) -> None:
        super().__init__()
        self.discrete, self.choices = envs.discrete, envs.choices
        self.images = {name: shape for name, shape in envs.shapes.items() if name != "state"}
        self.encoders = nn.ModuleList(convolutions(*shape) for shape in self.images.values())
        self.state_size = envs.shapes["state"][0]  # 0 if there are only images
        self.normalizer = ObservationNormalizer(self.state_size, clip=5.0)
        blank = {name: torch.zeros(1, *shape) for name, shape in envs.shapes.items()}
        self.trunk = initialised(nn.Linear(self.features(blank).shape[1], args.hidden_size))
        # A small last layer makes the first policy the same in every state: centred, or uniform.
        self.actor = initialised(nn.Linear(args.hidden_size, envs.action_size), gain=0.01)
        self.critic = initialised(nn.Linear(args.hidden_size, 1), gain=1.0)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.full((envs.action_size,), math.log(args.init_std)))

    def features(self, obs: Observation) -> Tensor:
        parts = [self.normalizer(obs["state"])] if self.state_size else []
        for name, encoder in zip(self.images, self.encoders, strict=True):
            # Convolutions are quickest with the channels of a pixel side by side in memory.
            pixels = obs[name].to(torch.float32, copy=True, memory_format=torch.channels_last)
            parts.append(encoder(pixels.mul_(1 / 255)))
        return torch.cat(parts, dim=1)

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """The actor's output, [B, A], and the value, [B]."""
        hidden = self.trunk(self.features(obs)).relu()
        return self.actor(hidden), self.critic(hidden).squeeze(-1)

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

    def act(self, obs: Observation, greedy: bool, mask: Tensor | None = None) -> Tensor:
        """What --eval plays."""
        output = self(obs)[0]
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

    advantage = list(td_error)  # T rows; a list is quicker to index than a tensor
    for t in reversed(range(len(reward) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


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


def ppo_loss(agent: Agent, minibatch: Batch, args: Args) -> tuple[Tensor, Batch]:
    """The loss to minimise, and its ingredients for the logs."""
    output, value = agent(minibatch)  # [B, A] and [B]
    policy = agent.policy(output, minibatch.get("mask"))
    log_ratio = policy.log_prob(minibatch["action"]) - minibatch["old_log_prob"]  # [B]
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn every gradient into NaN

    actor_loss = clipped_policy_loss(ratio, minibatch["advantage"], args.clip)
    critic_loss = value_loss(value, minibatch["old_value"], minibatch["target"], args.value_clip)
    entropy = policy.entropy().mean()
    loss = actor_loss + args.value_coef * critic_loss - args.entropy_coef * entropy
    return loss, {
        "log_ratio": log_ratio,
        "policy_loss": actor_loss,
        "value_loss": critic_loss,
        "entropy": entropy,
    }


# ---- Rollout ----


@torch.no_grad()
def rollout(
    agent: Agent, envs: PixelEnvs, args: Args, device: torch.device
) -> tuple[Batch, Frames]:
    """Act for T steps. The batch holds no image, only its `rows` in the Frames."""
    buffer, frames = RolloutBuffer(args.num_steps), Frames(envs, args.num_steps)
    output, value = agent(envs.obs)
    while not buffer.full:
        mask = envs.action_mask  # [N, A], or None if every action is legal
        action = agent.sample(output, mask)
        # A private copy: if you later edit `action` by mistake, checks/ratio_error will show it.
        buffer.add(output=output, drawn=action.clone())
        buffer.add(rows=frames.add(), state=envs.obs["state"], mask=mask, old_value=value)
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step(action)  # reward, next_obs, terminated, truncated, first

        # next_obs is valued now, so that it need not be stored. It differs from the new obs only
        # where an episode has ended, and there its value counts only after a time limit.
        next_obs = outcome.pop("next_obs")
        output, value = agent(envs.obs)
        next_value = agent(next_obs)[1] if outcome["truncated"].any() else value
        buffer.add(action=action, next_value=next_value, **outcome)
    batch = buffer.stack(device)
    policy = agent.policy(batch.pop("output"), batch.get("mask"))  # of all T steps at once
    batch["old_log_prob"] = policy.log_prob(batch.pop("drawn"))
    return batch, frames


def add_advantages(batch: Batch, args: Args) -> Batch:
    """The rollout, with what the loss needs added to it."""
    value, next_value = batch["old_value"], batch["next_value"]
    ends = batch["terminated"], batch["truncated"]
    advantage = gae(batch["reward"], value, next_value, *ends, args.gamma, args.gae_lambda)
    target = value + advantage
    if args.normalize_advantages:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return batch | {"target": target, "advantage": advantage}


# ---- Update ----


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    frames: Frames,
    args: Args,
    loss_fn: Callable,
) -> dict[str, float]:
    parameters = list(agent.parameters())
    for epoch in range(args.epochs):
        record = []
        for minibatch in minibatches(batch, args.minibatch_size):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch | frames[minibatch["rows"]], args)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})

        if epoch == 0:  # at the first step no weight had moved, so every ratio must have been 1
            ratio_error = record[0]["log_ratio"].abs().max()
        if args.target_kl is not None and mean_kl(record) > args.target_kl:
            break
    scalars = diagnostics(record, batch, args.clip)  # of the last epoch
    if not agent.discrete:
        scalars["charts/policy_std"] = agent.log_std.exp().mean().item()
    return scalars | {"checks/ratio_error": ratio_error.item()}


# ---- Main ----


def main(args: Args) -> None:
    iterations = count_iterations(args)
    device = init_torch(args)
    with PixelEnvs(args, device) as envs:
        agent = Agent(envs, args).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5, fused=True)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        loss_fn = compiled(ppo_loss, device) if args.compile else ppo_loss

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, **saved) as run:
            for iteration in run:
                lr = args.lr * (1 - iteration / iterations if args.anneal_lr else 1.0)
                optimizer.param_groups[0]["lr"] = lr
                steps, frames = rollout(agent, envs, args, device)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                steps["reward"] = reward_normalizer(steps["reward"])
                batch = add_advantages(steps, args)
                scalars = update(agent, optimizer, batch, frames, args, loss_fn)
                del frames  # before the next rollout takes as much again
                # Only now, so that the update saw states exactly as the rollout did.
                if agent.state_size:
                    agent.normalizer.update(steps["state"])

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
