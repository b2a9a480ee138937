"""Scoring a control policy, for --eval and --eval-every, and filming or recording it."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared.errors import require, say
from shared.flags import is_remote, marked
from shared.formats import demo_files, export, video
from shared.hardware import RandomState, seed_generators
from shared.make_envs import RecordingFlags, chunk_length
from shared.pretrained import hand_over
from shared.run import load_trained, run_training
from shared.storage.checkpoints import BEST, best_score, restore, storable, write_checkpoint
from shared.storage.resuming import check_unchanged, read_config


def evaluate(args: RecordingFlags, envs: Any, agent: Any) -> dict[str, float]:
    """Score `agent.act` with the weights in --run-dir, or inside a training loop as it is now."""
    if run := run_training(agent):
        result = score_in_training(args, envs, agent) | {"step": run.row.get("step", run.step)}
    else:
        checkpoint = load_agent(args, envs, agent)
        exporting = None
        if args.export:
            replan = chunk_length(args) if vars(args).get("horizon", 1) > 1 else None
            policy = export.Exported(envs, agent, args.greedy, replan)
            exporting = export.Export(Path(args.export), envs, policy, checkpoint["run_id"])
        result = score(args, envs, agent, exporting) | {"step": checkpoint["step"]}
        # Denoising from zero can be far worse than sampling, for a policy with several modes.
        if args.greedy and hasattr(agent, "denoise_steps") and not is_remote(args.env):
            envs.restart()
            sampling = replace(args, greedy=False, video=False, save_demos=None)
            result |= headline(score(sampling, envs, agent), "sampled_")
    say(json.dumps(result))
    return result


def score_and_keep_best(args: RecordingFlags, envs: Any, agent: Any) -> dict[str, float]:
    """For --eval-every: the `eval/` scalars. The best policy so far goes to best.pt."""
    run, result = run_training(agent), score_in_training(args, envs, agent)
    assert run, "hand the agent to Run, as one of its parts"
    run_id, score = run.config["run_id"], result["episodic_return"]
    scored_on = [args.eval_episodes, args.greedy]
    if score >= best_score(run.folder, run_id, scored_on):
        about = {"run_id": run_id, "step": envs.steps, "score": score, "scored_on": scored_on}
        state = {"agent": storable(agent.state_dict(), False, "agent")}
        write_checkpoint(run.folder, about | {"state": state}, BEST)
    return headline(result, "eval/")


def headline(result: dict[str, float], prefix: str) -> dict[str, float]:
    kept = ("episodic_return", "success_rate", "info")
    return {prefix + name: x for name, x in result.items() if name.partition("/")[0] in kept}


def score_in_training(args: RecordingFlags, envs: Any, agent: Any) -> dict[str, float]:
    """On a separate environment, from the same starts each time. Training is none the wiser."""
    with ExitStack() as stack:
        stack.callback(RandomState().load_state_dict, RandomState().state_dict())
        seed_generators(args.seed)
        if run_training(envs):
            envs = envs.scoring_copy()
            seed_generators(args.seed)
            envs.restart()
        return score(args, envs, agent)


def load_agent(args: RecordingFlags, envs: Any, agent: Any) -> dict[str, Any]:
    """Returns the checkpoint."""
    config = read_config(args)
    may_change = marked(args, "adjustable") | {"seed", "env_kwargs", "replan"}
    if not config["env"]:  # cloned without one
        may_change.add("env_wrappers")
    check_unchanged(args, config, may_change)
    checkpoint = load_trained(args)
    hand_over(config, checkpoint["state"], envs, same_task=True)
    restore(checkpoint, {"agent": agent})
    return checkpoint


@torch.no_grad()
def play_episode(
    args: RecordingFlags, envs: Any, agent: Any, watch: Callable, film: Callable = lambda: None
) -> list[list[Any]]:
    """Returns its steps, for --save-demos: none if a remote client did not see it through."""
    device, steps = next(agent.parameters()).device, []
    whole, state = len(envs.finished) - len(envs.lost), export.first_state(agent, device)
    state = state if state is None else state.expand(envs.num_envs, -1)
    while True:
        watch()
        obs = envs.obs if isinstance(envs.obs, dict) else torch.as_tensor(envs.obs, device=device)
        known = {"mask": envs.action_mask, "first": envs.first}
        known = {k: x if x is None else torch.as_tensor(x, device=device) for k, x in known.items()}
        chosen, state = export.act(agent, obs, args.greedy, state=state, **known)
        plan = chosen.cpu().numpy()
        is_chunk = plan.ndim == 3  # [1, H, A]
        for action in plan.swapaxes(0, 1)[: chunk_length(args)] if is_chunk else [plan]:
            film()
            obs, outcome = envs.obs, envs.step(action)
            if args.save_demos and outcome.get("valid", [True])[0]:
                taken = envs.action_map(action).reshape(len(action), -1)
                row = obs, taken, outcome["reward"], outcome["terminated"]
                steps.append([torch.as_tensor(x[:1]).cpu().numpy() for x in row])
            if not envs.lengths[0]:
                return steps if len(envs.finished) - len(envs.lost) > whole else []


def score(args: RecordingFlags, envs: Any, agent: Any, exporting: Any = None) -> dict[str, float]:
    """One episode after another. The first to end among parallel copies would be the short ones."""
    episodes, watch = [], exporting.watch if exporting else lambda: None
    if args.save_demos:
        demo_files.check_destination(Path(args.save_demos))
    if args.video:
        with video.filming(envs.simulator.envs[0], Path(str(args.run_dir), "video.mp4")) as film:
            episodes.append(play_episode(args, envs, agent, watch, film))
    while len(envs.finished) < args.eval_episodes:
        episodes.append(play_episode(args, envs, agent, watch))
    if exporting:
        with torch.random.fork_rng(devices=[]):  # a later score is as without the export
            exporting.write()
    if args.save_demos:
        record(args, envs, list(filter(None, episodes)))
    result = {name.removeprefix("charts/"): x for name, x in envs.episode_stats().items()}
    del result["return_last_100"]
    return result


def record(args: RecordingFlags, envs: Any, episodes: list[list[Any]]) -> None:
    require(episodes, f"No client saw an episode through, so {args.save_demos} is not written.")
    steps = (step for episode in episodes for step in episode)
    obs, actions, rewards, terminated = map(np.concatenate, zip(*steps, strict=True))
    env, options = (envs.interface.name, {}) if is_remote(args.env) else (args.env, args.env_kwargs)
    lengths = np.array(list(map(len, episodes)))
    demos = demo_files.Demos(obs, actions, lengths, env, options, envs.interface)
    demo_files.write_demos(Path(str(args.save_demos)), demos, rewards, terminated)
    say(f"Recorded {len(lengths):,} episodes in {args.save_demos}")
