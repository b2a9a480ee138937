"""What a pi0.5 script steps: remote environments, seen through the frozen backbone."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from shared.buffers import Batch
from shared.errors import require
from shared.flags import Adjustable, Count, Movable, is_remote
from shared.hardware import compute_dtype
from shared.make_envs import EnvFlags, remote_envs
from shared.pi05.model import (
    Backbone,
    Expert,
    load_original,
    load_processor,
    read_config,
    save_model,
)
from shared.remote.plugrl import Observation
from shared.run import Run, RunPart
from shared.storage.resuming import peek


@dataclass(kw_only=True)
class Pi05Flags(EnvFlags):
    """The model."""

    model: Movable[str] = "lerobot/pi05_libero_finetuned"
    """A Hugging Face name or a folder, as transformers or lerobot saves a pi0.5."""
    tokenizer: Movable[str | None] = None
    """The same for its tokenizer. Default: the model's own, or PaliGemma's."""
    normalization: Movable[str | None] = None
    """A JSON file with the statistics of states and actions. Default: the model's own."""
    cameras: list[str] = field(default_factory=list)
    """The client's pictures to use, in the model's order. Default: all, as it names them."""
    pad_state: bool = False
    """Pad the state in the prompt to the model's 32 numbers, as lerobot did up to 0.4.4."""
    precision: Adjustable[Literal["auto", "fp32", "bf16"]] = "auto"
    """Of the frozen backbone; the expert is float32. auto is bf16 on a GPU that has it."""
    env: str = "remote"
    """The environments always run in clients: python -m envs.client."""
    threads: Adjustable[Count | None] = None
    checkpoint_every: Adjustable[Count | None] = 1
    eval_episodes: Adjustable[Count] = 50

    can_eval_untrained = True  # without --run-dir, --eval scores --model itself
    # Not flags here: the script declares these itself, and plumbing reads them too.
    replan, micro_batch_size = 1, 1


class Pi05:
    """`--model`, loaded: `backbone`, `expert` and `processor`."""

    def __init__(self, args: Pi05Flags, device: torch.device) -> None:
        client = f"python -m envs.client --env {args.env}"
        require(is_remote(args.env), f"Leave out --env, and run it in a client: {client}")
        config = read_config(args.model)
        steps, width = config.chunk_size, config.max_action_dim
        require(args.replan <= steps, f"--replan is more than the model's chunk of {steps} steps.")
        self.source, self.device = args.model, device
        self.processor = load_processor(args.model, args.tokenizer, args.normalization)
        self.processor.state_width = getattr(config, "max_state_dim", width) * args.pad_state
        self.cameras = [f"images/{name}" for name in getattr(config, "cameras", ())]
        fits = self.processor.actions.size <= width
        require(fits, f"The statistics cover more than the model's {width} action values.")
        earlier_run = args.run_dir if args.resume or args.eval else None
        saved = peek(earlier_run, "backbone") if earlier_run else {}
        network = load_original(args.model, saved.get("origin", ""))
        precision = compute_dtype(args.precision, device)
        if device.type == "cuda" and precision != torch.float32:
            torch.set_float32_matmul_precision("high")  # TF32, for the float32 expert
        self.backbone = Backbone(network, precision, args.micro_batch_size)
        self.expert = Expert(network)
        network.to(device)

    def save_pretrained(self, folder: Path, step: int = 0) -> None:
        """The trained expert on the backbone as it was loaded, before any rounding to bf16."""
        network = load_original(self.source, self.backbone.origin)
        Expert(network).load_state_dict(self.expert.state_dict())
        network.config.cameras = [key.removeprefix("images/") for key in self.cameras]
        save_model(network, self.processor, folder, step)


class Robots(RunPart, AbstractContextManager):
    """`obs` is what to act on next, fit to be stored, and `prefix` is the backbone's reading of it.

    `obs` has the prompt's `tokens`, and the uint8 pictures under `images/<camera>`.
    """

    def __init__(self, args: Pi05Flags, model: Pi05) -> None:
        self.model, self.replan = model, args.replan
        self.remote = remote_envs(args, args.replan, pixels=True)
        self.action_size = self.remote.action_size
        self.state_dict, self.load_state_dict = self.remote.state_dict, self.remote.load_state_dict
        try:
            self.cameras = model.cameras = self.check(args.cameras)
            self.obs = self.observe(self.remote.seen)
            self.prefix = model.backbone(self.obs)
        except BaseException:
            self.remote.close()
            raise

    def check(self, chosen: list[str]) -> list[str]:
        remote, processor = self.remote, self.model.processor
        require(not remote.discrete, f"{remote.name} has Discrete actions, and pi0.5 needs a Box.")
        found = f"{remote.obs_size} state values and {remote.action_size} action values"
        wanted = f"{processor.state.size} state values and {processor.actions.size} action values"
        require(found == wanted, f"{remote.name} has {found}. The statistics cover {wanted}.")
        sent = sorted(key for key in remote.seen if key.startswith("images/"))
        own = [key for key in self.model.cameras if key in sent]
        cameras = [f"images/{name}" for name in chosen] or (own if len(own) == len(sent) else sent)
        require(cameras and set(cameras) <= set(sent), f"Check --cameras: the client sends {sent}.")
        require(all(remote.seen[key].shape[-1] == 3 for key in cameras), "Pictures must be RGB.")
        return cameras

    def observe(self, seen: Observation, rows: Any = slice(None)) -> Batch:
        tokens = self.model.processor.tokens(seen["text"][rows].tolist(), seen["obs"][rows])
        obs = {"tokens": tokens, **{key: torch.from_numpy(seen[key][rows]) for key in self.cameras}}
        return {name: values.to(self.model.device) for name, values in obs.items()}

    def step_chunk(self, chunks: Tensor) -> dict[str, Any]:
        """Execute the first R steps and A values of [N, H, D] actions, in the model's units.

        As VectorEnv.step_chunk, with `next_features` in place of `next_obs`. `timed_out` is the
        environment's own `truncated`, to which the buffer adds cuts where a client was lost.
        """
        remote, space = self.remote, self.remote.action_map
        actions = chunks[:, : self.replan, : self.action_size].cpu().numpy()
        actions = self.model.processor.actions.undo(actions)
        actions = (actions - space.centre) / space.radius.clip(1e-30)  # a VectorEnv takes [-1, 1]
        step: dict[str, Any] = remote.step_chunk(actions)
        self.obs = self.observe(remote.seen)
        self.prefix = self.model.backbone(self.obs)

        # Mostly the chunk led to what is now seen. After a termination no value is needed.
        features = self.prefix.features.clone()
        elsewhere = step["valid"] & ~step["terminated"] & (remote.lengths == 0)
        if len(rows := np.flatnonzero(elsewhere)):
            features[rows] = self.model.backbone(self.observe(remote.reached, rows)).features
        del step["next_obs"]
        # A script scores a chunk at once. If a ragged client reports it later, all of it counts.
        step["executed"] |= (~step["valid"] | (step["lag"] > 0))[:, None]
        step["executed"] = torch.from_numpy(step["executed"]).to(features.device)
        return step | {"next_features": features, "timed_out": step["truncated"].copy()}

    def attach(self, run: Run) -> None:
        self.run, self.least_loss = run, math.inf
        self.remote.attach(run)

    def end_iteration(self) -> dict[str, int]:
        loss = self.run.row.get("losses/flow_loss", math.nan)
        clipped = self.run.row.get("losses/clipfrac", math.nan)
        self.least_loss = min(self.least_loss, loss)
        if loss > 10 * self.least_loss or clipped > 0.9:
            signs = f"flow_loss is {loss:.3g} (once {self.least_loss:.3g}), clipfrac {clipped:.2f}"
            self.run.warn("collapse", f"the policy may be about to collapse: {signs}. Lower --lr.")
        return self.remote.end_iteration()

    def write_model(self, folder: Path, step: int) -> bool:
        self.model.save_pretrained(folder, step)
        return True

    def __exit__(self, *_: object) -> None:
        self.remote.close()
