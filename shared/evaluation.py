"""Scoring a control policy. scoring.py does the work."""

from typing import Any

from shared.make_envs import ControlFlags, RecordingFlags


def evaluate(args: RecordingFlags, envs: Any, agent: Any) -> dict[str, float]:
    """Score `agent.act` with the weights in --run-dir, or inside a training loop as it is now."""
    from shared import scoring

    return scoring.evaluate(args, envs, agent)


def score_and_keep_best(args: ControlFlags, envs: Any, agent: Any) -> dict[str, float]:
    """For --eval-every: the `eval/` scalars. The best policy so far goes to best.pt."""
    from shared import scoring

    return scoring.keep_best(args, envs, agent)
