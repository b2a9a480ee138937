"""Scoring a control policy. scoring.py does the work."""

from typing import Any

from shared.make_envs import RecordingFlags
from shared.vector_env import VectorEnv


def evaluate(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """Score `agent.act` with the weights in --run-dir, or inside a training loop as it is now."""
    from shared import scoring

    return scoring.evaluate(args, envs, agent)
