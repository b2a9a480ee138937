"""PPO: proximal policy optimisation, for MuJoCo or any other Gymnasium environment.

Act for a while, estimate how much better than expected each action turned out, and make the
better ones more likely. The same steps are reused for several epochs, so the objective stops
rewarding a change once an action's probability has moved by more than `clip`.

Paper: Schulman et al. 2017, arxiv.org/abs/1707.06347. The equations: docs/ppo.md.

Where we depart from the paper:
- A time limit is bootstrapped from the final observation instead of counting as a failure.
- Observations, rewards and advantages are normalised, and gradients are clipped.
- The optimiser is SOAP, with weight decay. The networks have layer norms, and SiLU for tanh.
- The critic also learns from the latest few rollouts.
- An entropy bonus that fades over the run keeps the policy from settling on its first gait.
- Many short rollouts and a few large minibatches replace one long rollout and many small ones.
- The critic and the noise have their own rates. Gamma is higher; lambda and the noise are lower.

    python algos/ppo_mujoco.py --env Hopper

Shapes: T steps, N environments, B samples in a minibatch, O observation size, A action size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.optim import Adam, Optimizer

from shared.buffers import Past, RolloutBuffer, count_iterations, diagnostics, mean_kl, minibatches
from shared.cli import launch
from shared.evaluation import evaluate, score_and_keep_best
from shared.flags import Adjustable, Count, Fraction, Positive, Weight, Whole
from shared.hardware import compiled, init_torch
from shared.make_envs import ControlFlags, make_envs
from shared.normalizers import ObservationNormalizer, RewardNormalizer, categorical
from shared.optimizers import Soap, decay_weights
from shared.pretrained import FinetuneFlags, load_pretrained
from shared.run import Run
from shared.vector_env import VectorEnv

Batch = dict[str, Tensor]


@dataclass(kw_only=True)
class Args(FinetuneFlags, ControlFlags):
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
    replay: Whole = 8
    """The critic also learns from this many of the latest rollouts."""

    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam along the principal axes of each layer's gradients."""
    lr: Adjustable[Positive] = 1.5e-3
    """The actor's learning rate."""
    critic_lr: Adjustable[Positive] = 3e-3
    """The same for the critic."""
    std_lr: Positive | None = 4.5e-3
    """The same for the Gaussian policy's log standard deviation. None: the actor's."""
    anneal_lr: bool = True
    """Lower the rates in a straight line to zero."""
    gamma: Fraction = 0.995
    """Discount per step."""
    gae_lambda: Fraction = 0.85
    """0 trusts the critic after one step; 1 trusts the observed rewards alone."""
    refresh_advantages: bool = False
    """Estimate the advantages again before each epoch, with what the critic has learned."""
    normalize_advantages: bool = True
    """Give each rollout's advantages zero mean and unit variance."""
    min_advantage_std: Weight = 0.015
    """A smaller deviation counts as this, so that a stuck policy feels the entropy bonus more."""
    clip: Positive = 0.2
    """How far an importance ratio may move from 1 and still be rewarded."""
    value_clip: Positive | None = None
    """How far a value may move from its old estimate and still be rewarded."""
    value_coef: Weight = 0.5
    """Weight of the value loss."""
    entropy_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    exploration: Weight = 0.07
    """More weight for that bonus: shared among the actions, and lowered to zero over the run."""
    weight_decay: Weight = 0.03
    """Shrinks the layers' weights as in AdamW."""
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
    init_std: Positive = 0.4
    """The Gaussian policy's first standard deviation. Action bounds lie at -1 and 1."""

    # With --init-from, these replace the defaults above. docs/clone.md gives the reasons.
    finetune_defaults: ClassVar[dict] = {"optimizer": "adam", "lr": 1e-4, "std_lr": None}
    finetune_defaults |= {"gae_lambda": 0.97, "replay": 0, "weight_decay": 0.0}
    finetune_defaults |= {"exploration": 0.0, "min_advantage_std": 0.0, "refresh_advantages": True}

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


class Agent(nn.Module):
    """The actor and the critic. Both take observations that have been through `normalizer`."""

    def __init__(
        self, obs_size: int, action_size: int, discrete: bool, args: Args, choices: Sequence = ()
    ) -> None:
        """`choices` are the sizes of a MultiDiscrete action's parts, which add up to A."""
        super().__init__()
        self.discrete, self.choices = discrete, choices
        self.normalizer = ObservationNormalizer(obs_size, clip=5.0)
        # A small last layer makes the first policy the same in every state: centred, or uniform.
        self.actor = mlp(obs_size, args.hidden_size, action_size, 0.01, args.depth, args.layer_norm)
        self.critic = mlp(obs_size, args.hidden_size, 1, gain=1.0, depth=2, norm=args.layer_norm)
        if not discrete:
            self.log_std = nn.Parameter(torch.full((action_size,), math.log(args.init_std)))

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
    if "past_obs" in minibatch:  # half of the critic's loss is on earlier states
        past_error = agent.value(minibatch["past_obs"]) - minibatch["past_target"]
        critic_loss = (critic_loss + 0.5 * past_error.square().mean()) / 2
    entropy = policy.entropy().mean()
    loss = actor_loss + args.value_coef * critic_loss - (args.entropy_coef + exploration) * entropy
    parts = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
    return loss, parts | {"log_ratio": log_ratio}


# ---- Rollout ----


@torch.no_grad()
def rollout(agent: Agent, envs: VectorEnv, args: Args, device: torch.device) -> Batch:
    """Act for T steps. Every tensor of the result is [T, N, ...]."""
    buffer = RolloutBuffer(args.num_steps)
    while not buffer.full:
        raw_obs = torch.as_tensor(envs.obs, device=device)  # [N, O]
        mask = envs.action_mask  # [N, A], or None if every action is legal
        output = agent.actor(agent.normalizer(raw_obs))  # [N, A]
        action = agent.sample(output, mask)
        # A private copy: if you later edit `action` by mistake, checks/ratio_error will show it.
        buffer.add(output=output, drawn=action.clone())
        # The environment gets a scaled and clipped copy. We train on the sample itself.
        outcome = envs.step(action)  # reward, next_obs, terminated, truncated, first
        buffer.add(raw_obs=raw_obs, mask=mask, action=action, **outcome)
    batch = buffer.stack(device)
    policy = agent.policy(batch.pop("output"), batch.get("mask"))  # of all T steps at once
    batch["old_log_prob"] = policy.log_prob(batch.pop("drawn"))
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
        std = (advantage.std() + 1e-8).clamp(min=args.min_advantage_std)
        advantage = (advantage - advantage.mean()) / std
    return batch | {"obs": obs, "old_value": value, "target": target, "advantage": advantage}


# ---- Update ----


def make_optimizer(agent: Agent, args: Args) -> Optimizer:
    actor = {name: p for name, p in agent.named_parameters() if not name.startswith("critic.")}
    parts = [actor, dict(agent.critic.named_parameters())]
    if args.std_lr and not agent.discrete:
        parts.append({"log_std": actor.pop("log_std")})
    groups = [{"params": list(part.items())} for part in parts]
    return Soap(groups) if args.optimizer == "soap" else Adam(groups, eps=1e-5, fused=True)


def set_rates(optimizer: Optimizer, iteration: int, total: int, args: Args) -> float:
    """Returns the actor's rate. A pretrained actor waits until its new critic has some sense."""
    left = 1 - iteration / total if args.anneal_lr else 1.0
    acting = 0.0 if args.init_from and iteration < args.critic_warmup else left
    rates = [args.lr * acting, args.critic_lr * left, (args.std_lr or args.lr) * acting]
    for group, rate in zip(optimizer.param_groups, rates, strict=False):  # --std-lr adds a third
        group["lr"] = rate
    return rates[0]


def update(
    agent: Agent, optimizer: Optimizer, batch: Batch, past: Past, args: Args, loss_fn: Callable
) -> dict[str, float]:
    parameters = list(agent.parameters())
    # No weight has moved since the rollout, so every ratio must be 1. If not, there is a bug.
    with torch.no_grad():
        ratio_error = ppo_loss(agent, batch, args)[1]["log_ratio"].abs().max()

    for epoch in range(args.epochs):
        if epoch > 0 and args.refresh_advantages:  # the critic has learned since the last estimate
            batch = add_advantages(agent, batch, args) | {"old_value": batch["old_value"]}
        # Observations are the widest columns to shuffle, and the loss reads only `obs`.
        samples = {name: x for name, x in batch.items() if name not in ("raw_obs", "next_obs")}
        if args.replay:  # targets for earlier states, by what the critic knows now
            earlier = add_advantages(agent, past.draw(), args)
            samples |= {"past_obs": earlier["obs"], "past_target": earlier["target"]}
        record = []
        for minibatch in minibatches(samples, args.minibatch_size):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, minibatch, args)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            decay_weights(optimizer, args.weight_decay)
            # Copies, because a CUDA graph writes its next outputs to the same memory.
            record.append({name: part.detach().clone() for name, part in parts.items()})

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
    with make_envs(args) as envs:
        agent = Agent(envs.obs_size, envs.action_size, envs.discrete, args, envs.choices).to(device)
        if args.eval:
            evaluate(args, envs, agent)
            return

        load_pretrained(args, envs, agent)
        optimizer = make_optimizer(agent, args)
        reward_normalizer = RewardNormalizer(args.num_envs, args.gamma, clip=10.0).to(device)
        past = Past(args.replay, args.num_steps, args.num_envs, envs.obs_size).to(device)
        loss_fn = compiled(ppo_loss, device) if args.compile else ppo_loss

        saved = {"agent": agent, "optimizer": optimizer, "reward_normalizer": reward_normalizer}
        with Run(args, iterations, envs=envs, past=past, **saved) as run:
            for iteration in run:
                lr = set_rates(optimizer, iteration, iterations, args)
                steps = rollout(agent, envs, args, device)
                reward_normalizer.update(steps["reward"], steps["first"])  # first of an episode
                steps["reward"] = reward_normalizer(steps["reward"])
                past.add(steps, iteration)
                batch = add_advantages(agent, steps, args)
                weight = args.exploration / envs.action_size * (1 - iteration / iterations)
                # As a tensor, since each new float would be compiled anew.
                exploring = partial(loss_fn, exploration=torch.tensor(weight, device=device))
                scalars = update(agent, optimizer, batch, past, args, exploring)
                # Only now, so that the update saw observations exactly as the rollout did.
                if not args.init_from:  # a pretrained policy keeps the statistics it knows
                    agent.normalizer.update(steps["raw_obs"])

                run.log(envs.steps, {**envs.episode_stats(), "charts/learning_rate": lr, **scalars})
                if run.is_due(args.eval_every):
                    run.log(envs.steps, score_and_keep_best(args, envs, agent))


if __name__ == "__main__":
    launch(main, Args)
