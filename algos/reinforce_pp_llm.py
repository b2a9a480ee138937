"""REINFORCE++: a policy gradient without a critic, for language and vision-language models.

Play each problem once. A token's return is the episode's reward, less a penalty for how far the
rest of the episode strays from the model we started with. Returns are whitened over the whole
batch, which takes the place of PPO's critic and of GRPO's groups. An episode may have many
turns: returns run across them, and only tokens that the model sampled are trained on.

Paper: Hu et al. 2025, arxiv.org/abs/2501.03262. The equations: docs/reinforce_pp.md.

Where we depart from the paper:
- A batch whose rewards are all equal gets zero advantages.

    python algos/reinforce_pp_llm.py
    With a group baseline:  --group-baseline --prompts 8 --group-size 8
    With KL in the loss:    --kl-in loss

Shapes: G episodes in a group, N in a batch, T sampled tokens in the longest.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from shared.buffers import Batch
from shared.cli import launch
from shared.errors import require
from shared.flags import Count, Kwargs, Positive, Seconds, Weight, Whole
from shared.language.episodes import Episode, group_sizes, minibatches, stack_episodes
from shared.language.policy import Policy
from shared.language.ranks import setup, sum_over_ranks
from shared.language.rollouts import TextEnvs
from shared.language.run import LanguageRun, evaluate


@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name, or a folder."""
    processor_kwargs: Kwargs = field(default_factory=dict)
    """Options for the model's tokenizer or image processor, such as max_pixels=200704."""
    env: list[str] = field(default_factory=list)
    """Built-in names or module:Class, mixed in each batch. Default: compare, or the --data."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environments, as key=value pairs or a JSON object."""
    data: str | None = None
    """A JSON Lines, JSON, CSV, TSV or Parquet file of problems."""
    reward: str | None = None
    """module:function, which scores (reply, row). Default: check the row's answer."""
    prefill: str | None = None
    """Text that starts each reply. Default: the task's own, if it has one."""
    seed: int = 1
    """Seeds the sampling and the order of the problems."""

    iterations: Count = 20
    """Batches to sample and learn from."""
    prompts: Count = 32
    """Problems in a batch."""
    group_size: Count = 1
    """Episodes on each problem."""
    num_minibatches: Count = 1
    """Optimiser steps in one pass over a batch."""
    epochs: Count = 1
    """Passes over each batch."""
    max_new_tokens: Count | None = None
    """Longest reply, per turn. Default: the task's own limit, or 256."""
    max_turns: Count | None = None
    """Most replies in an episode. Default: the task's own limit, or 8."""
    max_context: Count | None = None
    """Most tokens in an episode. Default: the model's limit."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in training alike."""
    max_lag: Whole = 0
    """Iterations that a slow group may run late; its tokens are then off-policy. 0 waits for it."""

    lr: Positive = 1e-5
    """Adam's learning rate. Models of a billion parameters and more want about 1e-6."""
    group_baseline: bool = False
    """Subtract from each reward the mean of its group. Needs --group-size 2 or more."""
    clip: Positive = 0.2
    """How far a probability ratio may move from 1 and still be rewarded."""
    kl_coef: Weight = 0.01
    """Weight of the KL penalty, which ties the policy to the model it started as."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Take the penalty from each token's reward, or add it to the loss."""
    entropy_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    max_grad_norm: Positive = 1.0
    """Longer gradients are scaled down to this length."""
    lora_rank: Count | None = None
    """Train LoRA adapters of this rank instead of all weights."""

    run_dir: str | None = None
    """The run folder. Default: a new one under runs/."""
    resume: bool = False
    """Continue the run in --run-dir."""
    eval: bool = False
    """Score the run in --run-dir instead of training."""
    eval_data: str | None = None
    """Held-out problems, in the form of --data."""
    eval_episodes: Count | None = None
    """Held-out problems to score. Default: all of --eval-data, or 128 of an --env."""
    eval_every: Whole = 20
    """Iterations between held-out scores. 0 turns them off."""
    checkpoint_every: Count = 20
    """Iterations between checkpoints."""
    wandb_project: str | None = None
    """Mirror the metrics to this Weights & Biases project."""

    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes CUDA if present."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the compute; weights stay float32. auto is bf16 on a GPU that has it."""
    threads: Count | None = None
    """PyTorch's CPU threads. Default: all cores."""
    micro_batch_tokens: Count = 1024
    """Tokens in one forward pass. Changes memory and speed, never the gradient."""
    sample_batch_size: Count = 128
    """Episodes sampled at once, on each rank."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    skip_zero_gradients: bool = True
    """Spend no compute on episodes that cannot change the gradient."""
    concurrent_envs: bool = True
    """Step each environment on a thread of its own. Turn off for code that is not thread-safe."""
    env_workers: Count | None = None
    """Run the environments in this many processes a rank. Default: heavy ones only, 4 a core."""
    env_servers: list[str] = field(default_factory=list)
    """Use the workers of `python -m envs.serve` at these host:port addresses instead."""
    env_timeout: Seconds = 60.0
    """Seconds that one reset or step may take."""
    episode_timeout: Seconds = 600.0
    """Seconds that all the calls of one episode may take."""
    env_retries: Whole = 2
    """Times to play an episode again after its environment fails, before leaving it out."""


# ---- Maths ----


def subtract_group_mean(reward: Tensor) -> Tensor:
    """How much better each episode did than its group. [G] -> [G]."""
    # Equal rewards need not equal their rounded mean, and whitening would magnify the difference.
    if reward.max() == reward.min():
        return torch.zeros_like(reward)
    return reward - reward.mean()


def token_returns(reward: Tensor, penalty: Tensor, mask: Tensor) -> Tensor:
    """The episode's reward, [N], less the penalties from each token on, [N, T]. No discount."""
    penalty_to_go = torch.where(mask, penalty, 0).flip(1).cumsum(1).flip(1)
    return torch.where(mask, reward[:, None] - penalty_to_go, 0)


def whiten(returns: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit variance over all the sampled tokens of the batch."""
    std, mean = torch.std_mean(returns[mask], correction=0)
    return torch.where(mask, (returns - mean) / (std + 1e-8), 0)


def token_weights(mask: Tensor) -> Tensor:
    """Each token's share in the loss of one optimiser step. [N, T] -> [N, T]."""
    return mask / mask.sum()


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The minimum takes the gloomier view: gains end at the clip, while losses count in full."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.min(ratio * advantage, clipped * advantage)


def kl_estimate(gap: Tensor, estimator: str) -> Tensor:
    """KL(policy, reference) from one sample's `gap`, log policy - log reference.

    k3 is unbiased in value, but its gradient is that of KL(reference, policy).
    k2 is biased in value, and its gradient is the right one.
    """
    return gap.square() / 2 if estimator == "k2" else (-gap).clamp(max=20).expm1() + gap


def token_loss(log_prob: Tensor, entropy: Tensor, batch: Batch, args: Args) -> Tensor:
    """The loss at each token, [N, T]."""
    # Padding is zeroed before exp, since masking afterwards would turn infinity into NaN.
    log_ratio = torch.where(batch["mask"], log_prob - batch["old_log_prob"], 0)
    ratio = log_ratio.clamp(max=20).exp()
    loss = clipped_policy_loss(ratio, batch["advantage"], args.clip)
    if args.kl_coef and args.kl_in == "loss":
        gap = torch.where(batch["mask"], log_prob - batch["reference_log_prob"], 0)
        loss = loss + args.kl_coef * kl_estimate(gap, "k2")
    return torch.where(batch["mask"], loss - args.entropy_coef * entropy, 0)


def has_gradient(batch: Batch, args: Args) -> Tensor:
    """Which episodes can move the weights, [N]. If you add a term to the loss, add it here."""
    kl_loss = args.kl_coef and args.kl_in == "loss"
    return batch["advantage"].any(dim=1) | bool(kl_loss or args.entropy_coef)


def diagnostics(log_ratio: Tensor, batch: Batch, args: Args) -> dict[str, Tensor]:
    """What one optimiser step's tokens say about the health of the update."""
    ratio = log_ratio.clamp(max=20).exp()
    of_update = {
        "losses/policy_loss": clipped_policy_loss(ratio, batch["advantage"], args.clip),
        "losses/approx_kl": ratio - 1 - log_ratio,
        "losses/clipfrac": ((ratio - 1).abs() > args.clip).float(),
    }
    of_sampler = {"losses/entropy": -batch["old_log_prob"]}  # estimated from the sampled tokens
    if args.kl_coef:
        gap = batch["old_log_prob"] - batch["reference_log_prob"]
        of_sampler["losses/reference_kl"] = kl_estimate(gap, "k3")
    trained = batch["mask"] & has_gradient(batch, args)[:, None]  # other ratios may be unknown
    return {
        **{name: x[trained].sum() / trained.sum().clamp(min=1) for name, x in of_update.items()},
        **{name: x[batch["mask"]].mean() for name, x in of_sampler.items()},
    }


# ---- Rollout ----


def rollout(policy: Policy, envs: TextEnvs, args: Args) -> list[Episode]:
    """N episodes, group after group."""
    groups = envs.sample(policy, args.prompts, args.group_size)
    return [episode for group in groups for episode in group]


def add_advantages(policy: Policy, episodes: list[Episode], args: Args) -> tuple[Batch, bool]:
    """What the loss needs from a rollout, and whether no episode beat its baseline."""
    batch = stack_episodes(episodes, policy.device)  # reward [N]; old_log_prob, mask [N, T]
    reward, penalty = batch["reward"], torch.zeros_like(batch["old_log_prob"])
    if args.kl_coef:
        batch["reference_log_prob"] = policy.reference_log_probs(episodes)
        if args.kl_in == "reward":
            penalty = args.kl_coef * (batch["old_log_prob"] - batch["reference_log_prob"])
    if args.group_baseline:
        reward = torch.cat([subtract_group_mean(x) for x in reward.split(group_sizes(episodes))])

    advantage = whiten(token_returns(reward, penalty, batch["mask"]), batch["mask"])
    # With equal rewards only the small penalties differ. Whitened, they would move the policy
    # as far as any reward does, even where they are no more than rounding errors.
    flat = bool(reward.max() == reward.min())
    batch["advantage"] = torch.zeros_like(advantage) if flat else advantage
    return batch, flat


# ---- Update ----


def backward(policy: Policy, episodes: list[Episode], batch: Batch, args: Args) -> Tensor:
    """Accumulate the gradient of one optimiser step. Returns the log-ratios it met, [N, T]."""
    # Fixed before any episode is skipped or the rest cut up, so neither changes the gradient.
    weight = token_weights(batch["mask"])
    rows = list(range(len(episodes)))
    if args.skip_zero_gradients:  # one row always stays, for checks/ratio_error
        rows = has_gradient(batch, args).nonzero().flatten().tolist() or [0]

    log_ratio = torch.zeros_like(weight)
    for piece in policy.micro_batches(episodes, rows):  # some of `rows`; none, on an idle GPU
        micro = {name: values[piece] for name, values in batch.items()}
        log_prob, entropy = policy.log_probs(episodes, piece, entropy=args.entropy_coef > 0)
        (token_loss(log_prob, entropy, micro, args) * weight[piece]).sum().backward()
        log_ratio[piece] = torch.where(micro["mask"], log_prob.detach() - micro["old_log_prob"], 0)
    return sum_over_ranks(log_ratio)  # under torchrun, each rank took some of the pieces


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    episodes: list[Episode],
    batch: Batch,
    args: Args,
) -> dict[str, float]:
    steps, ratio_errors = [], []
    for _ in range(args.epochs):
        for chosen, minibatch in minibatches(episodes, batch, args.num_minibatches):
            log_ratio = backward(policy, chosen, minibatch, args)
            grad_norm = policy.clip_gradients(args.max_grad_norm)
            if has_gradient(minibatch, args).any():  # else Adam would move on momentum alone
                optimizer.step()
            optimizer.zero_grad()
            steps.append(diagnostics(log_ratio, minibatch, args) | {"losses/grad_norm": grad_norm})
            ratio_errors.append((log_ratio * minibatch["fresh"]).abs().max())

    scalars = {name: sum(step[name].item() for step in steps) / len(steps) for name in steps[0]}
    # At the first step no weight had moved since sampling, so every ratio must have been 1.
    # Under --max-lag, that holds only for the `fresh` tokens, which the present weights drew.
    return scalars | {"checks/ratio_error": ratio_errors[0].item()}


# ---- Main ----


def main(args: Args) -> None:
    compared = args.group_size if args.group_baseline else args.prompts * args.group_size
    require(compared > 1, "A baseline needs two episodes to compare. Raise --group-size.")
    require(args.prompts % args.num_minibatches == 0, "--num-minibatches must divide --prompts.")
    device = setup(args)
    with TextEnvs(args) as envs:
        policy = Policy(args, envs.chat, device, reference=args.kl_coef > 0 and not args.eval)
        if args.eval:
            evaluate(args, envs, policy)
            return

        optimizer = torch.optim.Adam(policy.parameters(), args.lr, fused=True)
        with LanguageRun(args, policy, optimizer, envs) as run:
            for iteration in run:
                episodes = rollout(policy, envs, args)
                batch, flat = add_advantages(policy, episodes, args)
                scalars = update(policy, optimizer, episodes, batch, args)
                run.log(iteration + 1, {"charts/flat_batch": float(flat), **scalars})


if __name__ == "__main__":
    launch(main, Args)
