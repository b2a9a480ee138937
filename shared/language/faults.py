"""Counting and reporting what went wrong with the environments."""

import sys
from collections import Counter

from tqdm import tqdm

from shared.errors import printable
from shared.language import ranks

# Of calls, whether or not a retry then succeeded; of replaced environments; and of episodes.
COUNTS = ["env_start_errors", "env_step_errors", "env_timeouts", "env_restarts"]
COUNTS += ["env_init_failures", "lost_episodes", "stale_episodes"]


def warn(text: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(f"warning: {printable(text)}", file=sys.stderr)


def summary(title: str, envs: list[str], total: int) -> str:
    """`envs` has an entry for each episode concerned."""
    by_env = ", ".join(f"{env}: {count}" for env, count in sorted(Counter(envs).items()))
    return f"{title}: {len(envs)}/{total} trajectories ({len(envs) / total:.1%}) - by env: {by_env}"


class Faults:
    """This rank's counts since the last iteration."""

    def __init__(self, envs: list[str]) -> None:
        self.envs = envs
        self.counts: Counter[tuple[str, str]] = Counter()
        self.shown: set[tuple[str, str]] = set()

    def add(self, name: str, env: str, error: str = "") -> None:
        """The first error of each kind in an iteration is shown."""
        self.counts[name, env] += 1
        if error and (name, env) not in self.shown:
            self.shown.add((name, env))
            gist = printable(error.strip().splitlines()[-1][:300])
            tqdm.write(f"warning: {env} failed: {gist}", file=sys.stderr)

    def scalars(self) -> dict[str, int]:
        """Summed over the ranks, and zero where nothing happened. Counting then starts afresh."""
        counts = sum(ranks.gather(self.counts), Counter[tuple[str, str]]())
        self.counts, self.shown = Counter(), set()
        scalars: dict[str, int] = {}
        for name in COUNTS:
            own = {f"environment/{env}/{name}": counts[name, env] for env in self.envs}
            scalars |= {f"generate/{name}": sum(own.values()), **own}
        return scalars
