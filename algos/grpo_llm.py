"""GRPO: group relative policy optimisation, for language and vision-language models.

Play each problem several times, and make the episodes that beat their group's mean more likely.
The group takes the place of PPO's critic. An episode may have many turns: all the tokens that
the model sampled share its advantage, and no other token is trained on.

Paper: Shao et al. 2024, arxiv.org/abs/2402.03300. The equations: docs/grpo.md.

Where we depart from the paper:
- The loss is a mean over tokens, not over episodes, so long failures are not let off lightly.
- There is no KL term unless --kl-coef asks for one.

    python algos/grpo_llm.py
    Dr. GRPO:  --no-scale-by-std --reduction constant
    DAPO:      --clip-high 0.28 --resample-rounds 10 --num-minibatches 4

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
    prompts: Count = 8
    """Problems in a batch."""
    group_size: Count = 8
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
    scale_by_std: bool = True
    """Divide advantages by their group's standard deviation."""
    reduction: Literal["token", "episode", "constant"] = "token"
    """What the summed loss is divided by. See token_weights."""
    resample_rounds: Whole = 0
    """Times to draw new problems in place of those whose episodes all earned the same."""
    clip: Positive = 0.2
    """How far a probability ratio may move from 1 and still be rewarded."""
    clip_high: Positive | None = None
    """A different limit for rising ratios. Default: --clip. Needs several steps a batch."""
    kl_coef: Weight = 0.0
    """Weight of the KL loss, which ties the policy to the model it started as."""
    kl_estimator: Literal["k2", "k3"] = "k3"
    """See kl_estimate."""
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


def group_advantages(reward: Tensor, scale_by_std: bool) -> Tensor:
    """How much better each episode did than its group. [G] -> [G]."""
    # Equal rewards need not equal their rounded mean, and scaling would magnify the difference.
    if reward.max() == reward.min():
        return torch.zeros_like(reward)
    advantage = reward - reward.mean()
    return advantage / (reward.std() + 1e-4) if scale_by_std else advantage


def token_weights(mask: Tensor, args: Args) -> Tensor:
    """Each token's share in the loss of one optimiser step. [N, T] -> [N, T]."""
    if args.reduction == "token":  # all tokens count alike
        return mask / mask.sum()
    if args.reduction == "episode":  # all episodes count alike, as in the paper
        return mask / mask.sum(dim=1, keepdim=True) / len(mask)
    assert args.max_new_tokens and args.max_turns  # TextEnvs has filled in the task's own
    return mask / (len(mask) * args.max_new_tokens * args.max_turns)  # whatever was sampled


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    """The minimum takes the gloomier view: gains end at the clip, while losses count in full."""
    clipped = ratio.clamp(1 - low, 1 + high)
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
    loss = clipped_policy_loss(ratio, batch["advantage"], args.clip, args.clip_high or args.clip)
    if args.kl_coef:
        gap = torch.where(batch["mask"], log_prob - batch["reference_log_prob"], 0)
        loss = loss + args.kl_coef * kl_estimate(gap, args.kl_estimator)
    return torch.where(batch["mask"], loss - args.entropy_coef * entropy, 0)


def has_gradient(batch: Batch, args: Args) -> Tensor:
    """Which episodes can move the weights, [N]. If you add a term to the loss, add it here."""
    return batch["advantage"].any(dim=1) | bool(args.kl_coef or args.entropy_coef)


def diagnostics(log_ratio: Tensor, batch: Batch, args: Args) -> dict[str, Tensor]:
    """What one optimiser step's tokens say about the health of the update."""
    high = args.clip_high or args.clip
    ratio = log_ratio.clamp(max=20).exp()
    of_update = {
        "losses/policy_loss": clipped_policy_loss(ratio, batch["advantage"], args.clip, high),
        "losses/approx_kl": ratio - 1 - log_ratio,
        "losses/clipfrac": ((ratio < 1 - args.clip) | (ratio > 1 + high)).float(),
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


def is_flat(group: list[Episode]) -> bool:
    return len({episode.reward for episode in group}) == 1


def rollout(policy: Policy, envs: TextEnvs, args: Args) -> tuple[list[Episode], float]:
    """N episodes, group after group, and the share of the first groups drawn that were flat."""
    groups = envs.sample(policy, args.prompts, args.group_size)
    flat_share = sum(map(is_flat, groups)) / len(groups)
    for _ in range(args.resample_rounds):  # a flat group teaches nothing, so try other problems
        useful = [group for group in groups if not is_flat(group)]
        if len(useful) < args.prompts:
            others = envs.sample(policy, args.prompts - len(useful), args.group_size)
            groups = (useful + others) or groups  # a failing environment may give none
    return [episode for group in groups for episode in group], flat_share


def add_advantages(policy: Policy, episodes: list[Episode], args: Args) -> Batch:
    """What the loss needs from a rollout."""
    batch = stack_episodes(episodes, policy.device)  # reward [N]; old_log_prob, mask [N, T]
    if args.kl_coef:
        batch["reference_log_prob"] = policy.reference_log_probs(episodes)
    groups = batch["reward"].split(group_sizes(episodes))
    advantage = torch.cat([group_advantages(reward, args.scale_by_std) for reward in groups])
    batch["advantage"] = advantage[:, None] * batch["mask"]
    return batch


# ---- Update ----


def backward(policy: Policy, episodes: list[Episode], batch: Batch, args: Args) -> Tensor:
    """Accumulate the gradient of one optimiser step. Returns the log-ratios it met, [N, T]."""
    # Fixed before any episode is skipped or the rest cut up, so neither changes the gradient.
    weight = token_weights(batch["mask"], args)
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
    require(args.group_size > 1, "GRPO compares episodes, so --group-size must be at least 2.")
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
                episodes, flat_share = rollout(policy, envs, args)
                batch = add_advantages(policy, episodes, args)
                scalars = update(policy, optimizer, episodes, batch, args)
                run.log(iteration + 1, {"charts/flat_groups": flat_share, **scalars})


if __name__ == "__main__":
    launch(main, Args)
