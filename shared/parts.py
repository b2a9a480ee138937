"""What a run is made of: the parts that a script hands to Run, and their state for a checkpoint."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from shared import ranks
from shared.checkpoints import storable
from shared.errors import UserError
from shared.hardware import RandomState

if TYPE_CHECKING:
    from shared.run import Run

COPY_LIMIT = 2**22  # parameters; a part with more is too large to copy at every iteration


class RunPart:
    """Plumbing that takes a hand in its run. A script's own parts need none of this."""

    def attach(self, run: "Run") -> None:
        """The run's folder is open, and its checkpoint loaded."""

    def end_iteration(self) -> dict[str, int]:
        """Returns counts, which the run adds up until its next row."""
        return {}

    def interrupt(self, error: BaseException) -> bool:
        """An error is ending the run. Returns whether the ranks were each working alone."""
        return False

    def write_model(self, folder: Path, step: int) -> bool:
        """The run is ending. Returns whether this part had a model to write."""
        return False

    def for_checkpoint(self, optimizer: Optimizer) -> Any:
        """What is saved in an optimiser's place."""
        return optimizer


def weights_of(part: Any) -> list[torch.Tensor]:
    if isinstance(part, Optimizer):
        return [weight for group in part.param_groups for weight in group["params"]]
    has_weights = isinstance(part, torch.nn.Module | RunPart) and hasattr(part, "parameters")
    return [weight for weight in part.parameters() if weight.requires_grad] if has_weights else []


class Parts(dict[str, Any]):
    """An error may come in mid-iteration, so a snapshot is taken as each iteration ends.

    Large weights are not copied: they stand for themselves until an optimiser has `moved` them.
    """

    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__(rng=RandomState())
        self.update(parts)
        self.attached = [part for part in parts.values() if isinstance(part, RunPart)]
        self.optimizers = [part for part in parts.values() if isinstance(part, Optimizer)]
        weights = {name: weights_of(part) for name, part in parts.items()}
        self.weights = list({id(x): x for own in weights.values() for x in own}.values())
        limit = COPY_LIMIT if ranks.world_size() == 1 else 0  # copying shards means sending them
        self.large = {name for name, own in weights.items() if sum(map(torch.numel, own)) > limit}
        for name in parts:
            for plumbing in self.attached if isinstance(parts[name], Optimizer) else ():
                self[name] = plumbing.for_checkpoint(self[name])
        self.copies: dict[str, Any] = {}
        self.moved = False

    def state_of(self, name: str, clone: bool) -> Any:
        try:
            return storable(self[name].state_dict(), clone)
        except UserError as error:
            raise UserError(f"The run's part {name!r} cannot be saved. {error}") from None

    def state(self) -> dict[str, Any]:
        return {name: self.state_of(name, clone=False) for name in self}

    def snapshot(self) -> None:
        self.copies = {name: self.state_of(name, clone=True) for name in self.keys() - self.large}
        self.moved = False

    def state_at_snapshot(self) -> dict[str, Any] | None:
        if self.large and self.moved:
            return None
        return self.copies | {name: self.state_of(name, False) for name in sorted(self.large)}

    @torch.no_grad()
    def finite(self) -> bool:
        shards = [x.to_local() if hasattr(x, "to_local") else x for x in self.weights]
        return all(ranks.gather(bool(torch.nn.utils.get_total_norm(shards).isfinite())))
