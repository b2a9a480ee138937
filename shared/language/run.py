"""A language run: Run, plus held-out scores, transcripts, the saved model and several ranks."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from tqdm import tqdm

from shared.checkpoints import atomic_write
from shared.errors import EnvironmentsGone, UserError
from shared.language import ranks
from shared.language.episodes import episode_stats
from shared.language.faults import warn
from shared.language.policy import Policy
from shared.language.rollouts import TextEnvs
from shared.language.transcripts import Transcripts
from shared.run import Run, load_trained


class OptimizerState:
    """An optimiser's state as whole tensors, so that any number of ranks can resume it."""

    def __init__(self, optimizer: torch.optim.Optimizer, policy: Policy) -> None:
        self.optimizer, self.parameters = optimizer, policy.trainable

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {key: ranks.for_saving(x) for key, x in self.optimizer.state[parameter].items()}
            for name, parameter in self.parameters.items()
            if self.optimizer.state.get(parameter)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            parameter = self.parameters[name]
            self.optimizer.state[parameter] = {
                key: ranks.shaped_like(parameter, x).to(parameter.device)
                for key, x in saved.items()
            }


class LanguageRun(Run):
    """A step is an iteration. Rank 0 alone writes to the folder and the terminal."""

    unit = "tokens"

    def __init__(
        self, args: Any, policy: Policy, optimizer: torch.optim.Optimizer, envs: TextEnvs
    ) -> None:
        adam = OptimizerState(optimizer, policy)
        super().__init__(args, args.iterations, policy=policy, optimizer=adam, envs=envs)
        self.policy, self.envs, self.leader = policy, envs, ranks.rank() == 0
        self.save_every = args.checkpoint_every
        self.initial: dict[str, float] = {}
        if policy.precision != torch.float32:  # rounding differs between sampling and scoring
            self.ratio_tolerance = 1.0

    def __enter__(self) -> Self:
        if self.leader:
            super().__enter__()
            self.transcripts = Transcripts(self.folder, self.logs.board, self.step)
            self.envs.show_progress = self.progress.note
        mine = (self.folder, self.config, self.iteration) if self.leader else None
        self.folder, self.config, done = next(filter(None, ranks.gather(mine)))
        if not self.leader:
            self.cleanup = ExitStack()
            self.catch_signals(self.cleanup)
            if done:
                self.load(self.config["run_id"])
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        broke = isinstance(error, Exception) and not isinstance(error, EnvironmentsGone)
        under_way = [
            e for group in self.envs.groups for e in self.envs.scheduler.episodes_of(group)
        ]
        if error and broke and self.leader and (episodes := self.envs.finished or under_way):
            path = self.folder / "failed_batch.pt"
            with suppress(UserError):  # a full disk must not hide the error itself
                with atomic_write(path) as file:
                    torch.save([vars(episode) for episode in episodes], file)
                error.add_note(f"The episodes of this batch are saved in {path}")
        super().__exit__(kind, error, trace)

    def __iter__(self) -> Iterator[int]:
        for iteration in super().__iter__():
            if iteration == 0:
                self.initial = self.validate("eval/initial_", "before training")
            self.began = time.perf_counter()
            yield iteration

    def validate(self, prefix: str, when: str) -> dict[str, float]:
        if not self.envs.validation or not self.args.eval_every:
            return {}
        try:
            stats = episode_stats(self.envs.validate(self.policy))
        except EnvironmentsGone as error:  # if training's have gone too, it will soon say so
            warn(f"No held-out score {when}. {error}")
            return {}
        if self.leader:
            score, count = stats["episodic_return"], stats["episodes"]
            tqdm.write(f"Held-out return {when}: {score:.3f} on {count} problems")
        kept = [name for name in ("episodic_return", "success_rate") if name in stats]
        return {prefix + name: stats[name] for name in kept}

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds the statistics of every episode sampled since the last call, trained on or not."""
        episodes = self.envs.finished
        row = {f"charts/{name}": value for name, value in episode_stats(episodes).items()}
        tokens = sum(len(episode.sampled) for episode in episodes)
        row["charts/SPS"] = tokens / (time.perf_counter() - self.began)
        for name in self.args.env if len(self.args.env) > 1 else ():
            if own := [episode.reward for episode in episodes if episode.env == name]:
                row[f"environment/{name}/episodic_return"] = sum(own) / len(own)

        due = step == self.iterations or step % (self.args.eval_every or self.iterations) == 0
        if self.leader:
            sample = self.transcripts.write(step, episodes)
            if due or step == 1:
                tqdm.write(sample)
        row |= self.initial | (self.validate("eval/", f"at step {step}") if due else {})
        row |= self.envs.end_iteration()
        if self.leader:
            super().log(step, row | dict(scalars))
        self.step = step
        self.initial, self.envs.finished = {}, []

    def asked_to_stop(self) -> int:
        return max(ranks.gather(self.stop_signal))

    def save(self) -> None:
        if self.leader:
            super().save()
        elif self.iteration:
            for part in self.parts.values():  # rank 0 needs every rank's shards
                part.state_dict()

    def finish(self) -> None:
        self.end(f"Finished. from_pretrained loads the model from {self.folder / 'model'}")

    def end(self, message: str) -> None:
        self.policy.save_pretrained(self.folder / "model")
        if self.leader:
            super().end(message)
        ranks.leave()


def evaluate(args: Any, envs: TextEnvs, policy: Policy) -> dict[str, float]:
    """`--eval`: greedy episodes of the run's last checkpoint."""
    step = load_trained(args, policy=policy)["step"]
    result = episode_stats(envs.validate(policy)) | {"step": step}
    if ranks.rank() == 0:
        if not envs.validation:
            print("There is no --eval-data, so this is the score on the training data.")
        print(json.dumps(result))
    ranks.leave()
    return result
