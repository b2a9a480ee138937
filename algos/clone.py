"""Behaviour cloning: fit a Gaussian, flow or diffusion policy to demonstrations.

The networks are the trainers' own, so that `--init-from` can fine-tune the result: a Gaussian
policy with ppo_mujoco.py, a flow with fpo.py or dppo.py, and a diffusion policy with dppo.py.
With cameras, dppo_pixels.py's encoder comes before them, and that script fine-tunes the result.
The losses: docs/clone.md. The file formats: docs/demonstrations.md.

    python algos/clone.py --demos hopper.npz --policy flow --run-dir runs/clone
    python algos/fpo.py --init-from runs/clone

Shapes: B samples in a minibatch, O observation size, H steps in a chunk, A action size.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from algos import dppo, dppo_pixels, fpo, ppo_mujoco
from shared.buffers import Batch, check_chunks
from shared.cli import launch
from shared.demos import CloneFlags, Demonstrations
from shared.errors import require
from shared.evaluation import evaluate
from shared.flags import Adjustable, Count, Fraction, Positive, Weight, Whole
from shared.hardware import init_torch
from shared.make_envs import make_envs
from shared.optimizers import Soap, decay_weights
from shared.pixels import PixelEnvs
from shared.run import Run

STEPS_PER_ITERATION = 100  # optimiser steps between rows of the logs


@dataclass(kw_only=True)
class Args(CloneFlags):
    """The algorithm's settings. --demos, --env, the run folder and the hardware are inherited."""

    total_steps: Adjustable[Count] = 10_000
    """Optimiser steps to train for."""
    minibatch_size: Count = 256
    """Samples in one optimiser step."""
    optimizer: Literal["soap", "adam"] | None = None
    """Default: Adam, or with cameras SOAP, which adds little to the cost of their steps."""
    lr: Adjustable[Positive] = 3e-3
    """The first learning rate. It falls to zero along a cosine."""
    max_grad_norm: Positive = 1.0
    """Longer gradients are scaled down to this length."""
    ema_decay: Fraction = 0.999
    """The policy is a moving average of the trained weights, with this decay. 0: no average."""

    policy: Literal["gaussian", "flow", "diffusion"] = "flow"
    """The kind of policy. For Discrete actions, gaussian gives a categorical one."""
    hidden_size: Count = 64
    """Width of the hidden layers."""
    depth: Count = 3
    """Hidden layers."""
    horizon: Count = 1
    """Actions that a flow or diffusion policy predicts at once: a chunk."""
    replan: Count | None = None
    """Actions of a chunk that are executed before the next decision. Default: all."""
    denoise_steps: Count = 4
    """Steps from noise to an action."""
    gaussian_floor: Positive = 0.1
    """The least standard deviation of a Gaussian policy, which fine-tuning needs to explore."""

    shift: Whole = 4
    """With cameras, each image is moved at random by up to this many pixels."""
    samples_per_image: Count = 4
    """With cameras, a step gives this many samples of a minibatch, each with its own noise."""
    weight_decay: Weight = 0.03
    """With cameras, how fast the linear layers' weights decay, as in AdamW."""


# ---- Networks ----


def make_agent(source: Any, args: Args, cameras: bool) -> Any:
    """`source` is the demonstrations or the environments: both give the sizes."""
    encoder = dppo_pixels.Encoder(source.shapes) if cameras else None
    sizes = encoder.size if encoder else source.obs_size, source.action_size
    shape: Any = {"hidden_size": args.hidden_size, "depth": args.depth, "layer_norm": cameras}
    if args.policy == "gaussian":
        require(args.horizon == 1, "A Gaussian policy predicts no chunks. Leave out --horizon.")
        agent: Any = ppo_mujoco.Agent(*sizes, source.discrete, ppo_mujoco.Args(**shape))
    else:
        remedy = "Clone them with --policy gaussian."
        require(not source.discrete, f"{args.env} has Discrete actions. {remedy}")
        trainer = fpo if args.policy == "flow" else dppo
        shape |= {"horizon": args.horizon, "denoise_steps": args.denoise_steps}
        agent = trainer.Agent(*sizes, trainer.Args(**shape))
    if encoder:  # like the normaliser, it makes the networks' input from what is observed
        agent.normalizer = encoder
    return agent


# ---- Maths ----


def gaussian_loss(agent: ppo_mujoco.Agent, obs: Tensor, minibatch: Batch) -> Tensor:
    """The negative log-likelihood, which fits the standard deviation too."""
    return -agent.policy(agent.actor(obs)).log_prob(minibatch["action"][:, 0]).mean()


def flow_loss(agent: fpo.Agent, obs: Tensor, minibatch: Batch) -> Tensor:
    """A flow may be asked for its velocity at any time."""
    return velocity_error(agent.actor, obs, minibatch, torch.rand(len(obs), device=obs.device))


def diffusion_loss(agent: dppo.Agent, obs: Tensor, minibatch: Batch) -> Tensor:
    """A diffusion policy is asked only at the K noise levels of its schedule."""
    k = torch.randint(agent.denoise_steps, (len(obs),), device=obs.device)
    signal, spread, *_ = agent.schedule[k].unbind(-1)
    return velocity_error(agent.actor, obs, minibatch, spread / (signal + spread))


def velocity_error(actor: nn.Module, obs: Tensor, minibatch: Batch, t: Tensor) -> Tensor:
    """The mean squared error at times t, [B], leaving out steps past the end of an episode."""
    action, noise = minibatch["action"], torch.randn_like(minibatch["action"])  # [B, H, A]
    x = torch.lerp(action, noise, t[:, None, None])
    error = (actor(obs, x, t) - (noise - action)).square().mean(-1)  # [B, H]
    return (error * minibatch["executed"]).sum() / minibatch["executed"].sum()


LOSSES: dict[str, Any] = {"gaussian": gaussian_loss, "flow": flow_loss, "diffusion": diffusion_loss}


@torch.no_grad()
def held_out_loss(agent: Any, held_out: Batch, args: Args) -> float:
    """With the same noise every time, so that a rise means overfitting and not chance."""
    obs = agent.normalizer(held_out["raw_obs"])
    with torch.random.fork_rng([obs.device] if obs.is_cuda else []):
        torch.manual_seed(0)
        return LOSSES[args.policy](agent, obs, held_out).item()


def shifted(images: Tensor, most: int) -> Tensor:
    """Moves each of [B, C, height, width] by its own whole pixels, repeating those at the edge."""
    (count, _, height, width), device = images.shape, images.device
    down, right = torch.randint(-most, most + 1, (2, count, 1, 1), device=device)
    row = (torch.arange(height, device=device)[:, None] + down).clamp(0, height - 1)
    column = (torch.arange(width, device=device) + right).clamp(0, width - 1)
    source = (torch.arange(count, device=device)[:, None, None] * height + row) * width + column
    pixels = images.movedim(1, -1).flatten(0, 2).index_select(0, source.flatten())
    return pixels.view(count, height, width, -1).movedim(-1, 1)


def draw(agent: Any, demos: Demonstrations, args: Args) -> tuple[Tensor, Batch]:
    """A minibatch, and the networks' input for it."""
    repeats = args.samples_per_image if demos.cameras else 1  # the encoder is most of the cost
    minibatch = demos.draw(math.ceil(args.minibatch_size / repeats))
    raw_obs = minibatch.pop("raw_obs")
    if not demos.cameras:
        return agent.normalizer(raw_obs), minibatch
    raw_obs |= {name: shifted(raw_obs[name], args.shift) for name in demos.cameras}
    repeated = {name: x.repeat_interleave(repeats, dim=0) for name, x in minibatch.items()}
    return agent.normalizer(raw_obs).repeat_interleave(repeats, dim=0), repeated


# ---- Update ----


@torch.no_grad()
def move_average(average: nn.Module, agent: nn.Module, step: int, decay: float) -> None:
    decay = min(decay, step / (step + 10))  # lower at first, to forget the random weights
    for slow, fast in zip(average.parameters(), agent.parameters(), strict=True):
        slow.lerp_(fast, 1 - decay)


def update(
    agent: Any,
    average: nn.Module,
    optimizer: torch.optim.Optimizer,
    demos: Demonstrations,
    steps: range,
    args: Args,
) -> dict[str, float]:
    parameters, losses = list(agent.parameters()), []
    for step in steps:
        lr = args.lr * (1 + math.cos(math.pi * step / args.total_steps)) / 2
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss = LOSSES[args.policy](agent, *draw(agent, demos, args))
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
        optimizer.step()
        decay_weights(optimizer, args.weight_decay if demos.cameras else 0)
        if hasattr(agent, "log_std"):
            agent.log_std.data.clamp_(min=math.log(args.gaussian_floor))
        if args.ema_decay:
            move_average(average, agent, step, args.ema_decay)
        losses.append(loss.detach())
    return {"charts/learning_rate": lr, "losses/clone_loss": torch.stack(losses).mean().item()}


# ---- Main ----


def completed(args: Args, cameras: bool) -> Args:
    """Applies the two defaults that depend on whether the policy has cameras."""
    if not (args.threads or cameras):
        torch.set_num_threads(1)  # a network of a few linear layers gains little from more
    return replace(args, optimizer=args.optimizer or ("soap" if cameras else "adam"))


def main(args: Args) -> None:
    check_chunks(args)
    device = init_torch(args)
    if args.eval:
        require(args.env, "The demonstrations named no environment to play in. Pass --env.")
        cameras = args.has_cameras()
        args = completed(args, cameras)
        with PixelEnvs(args, device) if cameras else make_envs(args) as envs:
            evaluate(args, envs, make_agent(envs, args, cameras).to(device))
        return

    demos = Demonstrations(args, device)
    args = replace(args, env=demos.env, env_kwargs=demos.env_kwargs)  # the file may name them
    cameras = bool(demos.cameras)
    args = completed(args, cameras)
    agent = make_agent(demos, args, cameras).to(device)
    normalizer = agent.normalizer.normalizer if cameras else agent.normalizer
    if demos.obs_size:
        normalizer.update(demos.columns["raw_obs"])
        normalizer.unscale_constant_features()
    optimizer: torch.optim.Optimizer = Soap(agent.named_parameters())
    if args.optimizer == "adam":
        optimizer = torch.optim.Adam(agent.parameters(), args.lr, fused=True)
    iterations = math.ceil(args.total_steps / STEPS_PER_ITERATION)

    # --eval and --init-from take the part that is called "agent".
    average = copy.deepcopy(agent) if args.ema_decay else agent
    saved = {"agent": average, "learner": agent} if args.ema_decay else {"agent": agent}
    with Run(args, iterations, demos=demos, optimizer=optimizer, **saved) as run:
        for iteration in run:
            stop = min((iteration + 1) * STEPS_PER_ITERATION, args.total_steps)
            steps = range(run.step, stop)  # a run that is extended may have ended in mid-iteration
            scalars = update(agent, average, optimizer, demos, steps, args)
            if len(demos.held_out["action"]):
                scalars["losses/held_out_loss"] = held_out_loss(average, demos.held_out, args)
            run.log(steps.stop, scalars)


if __name__ == "__main__":
    launch(main, Args)
