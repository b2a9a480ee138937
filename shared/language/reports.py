"""What a language run says of its episodes: their statistics, failures, transcripts and scores."""

import json
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

from shared import ranks
from shared.errors import EnvironmentsGone, UserError
from shared.language.episodes import Episode, episode_stats, info_stats
from shared.language.transcripts import Transcripts
from shared.run import CURRENT, Run
from shared.storage.files import atomic_write
from shared.text_envs.scheduler import DroppedEpisode, Group

# Of calls, whether or not a retry then succeeded; of replaced environments; and of episodes.
COUNTS = ["env_start_errors", "env_step_errors", "env_timeouts", "env_restarts"]
COUNTS += ["env_init_failures", "lost_episodes", "stale_episodes", "long_prompts"]
MAX_UNLOGGED = 10_000  # episodes kept for a script that logs seldom, or never


def say(text: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(text)


def summary(title: str, envs: list[str], total: int) -> str:
    """`envs` has an entry for each episode concerned."""
    by_env = ", ".join(f"{env}: {count}" for env, count in sorted(Counter(envs).items()))
    return f"{title}: {len(envs)}/{total} trajectories ({len(envs) / total:.1%}) - by env: {by_env}"


def held_out_stats(episodes: list[Episode]) -> dict[str, float]:
    """Sampled K times each, a problem passes at K if any of its episodes succeeds."""
    stats = episode_stats(episodes) | info_stats(episodes)
    if "success_rate" in stats and episodes[0].samples:
        passed = {episode.problem for episode in episodes if episode.success}
        stats["pass_at_k"] = len(passed) / len({episode.problem for episode in episodes})
    return stats


def eval_scalars(episodes: list[Episode], prefix: str = "eval/") -> dict[str, float]:
    """Held-out episodes as scalars for the logs. Prints their return."""
    if not episodes:  # all were dropped, as a warning has said
        return {}
    stats, run = held_out_stats(episodes), CURRENT.get()
    when = f"at step {run.iteration + 1}" if run and "initial" not in prefix else "before training"
    count = len({episode.problem for episode in episodes})
    say(f"Held-out return {when}: {stats['episodic_return']:.3f} on {count} problems")
    kept = ("episodic_return", "success_rate", "pass_at_k", "rewards", "info")
    return {prefix + name: x for name, x in stats.items() if name.partition("/")[0] in kept}


def print_score(episodes: list[Episode], step: int) -> dict[str, float]:
    """The result of --eval, as one line of JSON."""
    result = held_out_stats(episodes) | {"step": step}
    say(json.dumps(result))
    if not CURRENT.get():
        ranks.leave()
    return result


class Reports:
    """The record that TextEnvs keeps of the iteration under way."""

    def __init__(self, envs: list[str], counts: Counter[tuple[str, str]]) -> None:
        """`counts` are this rank's failures by kind and environment, shared with the scheduler."""
        self.envs, self.counts = envs, counts
        self.run: Run | None = None
        self.episodes: list[Episode] = []  # all ranks' training episodes in this iteration
        self.unlogged: list[Episode] = []  # the same, since `episode_stats` was last called
        self.skipped = 0  # batches
        self.held_out: list[tuple[int, list[Episode]]] = []  # in this iteration, with their steps
        self.episode_log: Any = None  # with --save-episodes
        self.since = time.perf_counter()  # the start of `unlogged`, moved on by held-out play

    def attach(self, run: Run) -> None:
        self.run, self.since = run, time.perf_counter()
        if run.leader:
            run.progress.unit = "tokens"
            self.transcripts = Transcripts(run.folder, run.logs.board, run.iteration)

    def progress(self, text: str) -> None:
        if self.run and self.run.leader:
            self.run.progress.note(text)

    def add(self, groups: list[list[Episode]]) -> None:
        episodes = [episode for group in groups for episode in group]
        self.episodes += episodes
        self.unlogged += episodes

    def add_held_out(self, groups: list[list[Episode]], seconds: float) -> None:
        """Played before this iteration's training episodes, they show the last one's weights."""
        self.since += seconds
        if self.run:
            episodes = [episode for group in groups for episode in group]
            self.held_out.append((self.run.iteration + bool(self.episodes), episodes))

    def count_dropped(self, groups: list[Group], stale: bool = False) -> None:
        """The rest of a `stale` group was given up for being later than --max-lag allows."""
        for group in groups:
            name = group.task.name
            lost = [episode for episode in group.dropped if not episode.skipped]
            self.counts["lost_episodes", name] += len(lost)
            self.counts["env_init_failures", name] += sum(not x.started for x in lost)
            if stale:
                self.counts["stale_episodes", name] += group.size - len(group.dropped)

    def print_dropped(self, dropped: list[DroppedEpisode], total: int, title: str) -> None:
        if envs := [episode.env for episode in dropped if episode.skipped]:
            say(summary(f"{title} prompts skipped as too long", envs, total))
        dropped = [episode for episode in dropped if not episode.skipped]
        for started, what in ((False, "init failures"), (True, "failures in mid-episode")):
            if envs := [episode.env for episode in dropped if episode.started == started]:
                say(summary(f"{title} {what}", envs, total))

    def episode_stats(self) -> dict[str, float]:
        episodes, self.unlogged = self.unlogged, []
        if not episodes:
            return {}
        row = {f"charts/{name}": value for name, value in episode_stats(episodes).items()}
        row |= info_stats(episodes)
        tokens, now = sum(len(episode.sampled) for episode in episodes), time.perf_counter()
        row["charts/SPS"], self.since = tokens / (now - self.since), now
        for name in self.envs if len(self.envs) > 1 else ():
            if own := [episode.reward for episode in episodes if episode.env == name]:
                row[f"environment/{name}/episodic_return"] = sum(own) / len(own)
        return row

    def end_iteration(self) -> dict[str, int]:
        """Write transcripts. Returns the counts of all ranks, with zero where nothing happened."""
        if (run := self.run) and run.leader and self.episodes:
            sample = self.transcripts.write(run.iteration + 1, self.episodes)
            if self.held_out or run.iteration + 1 in (1, run.iterations):
                say(sample)
        if run and self.episode_log:
            played = [(step, episodes, "validation") for step, episodes in self.held_out]
            played.append((run.iteration + 1, self.episodes, "train"))
            for step, episodes, split in sorted(played, key=lambda x: (x[0], x[2])):
                self.episode_log.write(episodes, step, split)
        counts = sum(ranks.gather(self.counts), Counter[tuple[str, str]]())
        scalars = {"generate/skipped_batches": self.skipped}
        for name in COUNTS:
            own = {f"environment/{env}/{name}": counts[name, env] for env in self.envs}
            scalars |= {f"generate/{name}": sum(own.values()), **own}
        self.counts.clear()
        self.episodes, self.skipped, self.held_out = [], 0, []
        self.unlogged = self.unlogged[-MAX_UNLOGGED:]
        return scalars

    def save_failed_batch(self, episodes: list[Episode], error: BaseException) -> None:
        is_fault = isinstance(error, Exception) and not isinstance(error, EnvironmentsGone)
        if is_fault and episodes and self.run and self.run.leader:
            path = self.run.folder / "failed_batch.pt"
            with suppress(UserError):  # a full disk must not hide the error itself
                with atomic_write(path) as file:
                    torch.save([vars(episode) for episode in episodes], file)
                error.add_note(f"The episodes of this batch are saved in {path}")
