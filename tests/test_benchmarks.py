"""The checks among the benchmarks, at sizes that say nothing about speed."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import ablation
import distill_speed
import distillation
import pusht_blind
import pytest
import torch
from faults import control_differences
from grpo_speed import gradient_gap
from helpers import ENVIRON, ROOT, run_main
from ppo_speed import best_times
from robot_speed import GymnasiumFuruta

from algos import clone, dppo_pixels
from algos import distill_llm as distill
from algos import grpo_llm as grpo
from envs.furuta import Furuta


def test_grpo_gradient_equals_trls(tiny):
    pytest.importorskip("trl", reason="needs the bench extra")
    Path("a.csv").write_text("question,answer,weight\nx,1,1\nlonger,2,3\nlongest of all,3,0\n")
    task = {"data": "a.csv", "reward": "toy_tasks:length_reward", "max_new_tokens": 8}
    result = gradient_gap(grpo.Args(model=tiny("mistral"), prompts=3, group_size=4, **task))
    assert result["gradient_norm"] > 0.1 and result["relative_gap"] < 1e-4


def test_both_sides_of_the_distillation_benchmark_get_the_same_batches(tiny):
    pytest.importorskip("trl", reason="needs the bench extra")
    Path("a.csv").write_text("question,answer\nx,1\nlonger,2\nlongest of all,3\nlast,4\n")
    sizes = {"prompts": 2, "group_size": 2, "max_new_tokens": 4, "iterations": 2}
    args = distill.Args(model=tiny("mistral"), teacher=tiny("mistral"), data="a.csv", **sizes)
    with patch.object(distill, "update", wraps=distill.update) as updates:
        distill_speed.ours(args)
    ours = [[x.tokens[: x.sampled[0]] for x in call.args[2]] for call in updates.call_args_list]

    trainer = distill_speed.trl_trainer(args, "trl")
    with patch.object(trainer, "compute_loss", wraps=trainer.compute_loss) as losses:
        trainer.train()
    batches = [call.args[1] for call in losses.call_args_list]
    theirs = [
        [
            ids[mask == 1].tolist()
            for ids, mask in zip(x["prompt_ids"], x["prompt_mask"], strict=True)
        ]
        for x in batches
    ]
    assert len(ours) == 2 and list(map(sorted, theirs)) == list(map(sorted, ours))


def test_a_students_cost_is_that_of_its_first_score_at_the_goal():
    def curve(*scores):
        return [distillation.Point(1000 * i, 10 * i, x) for i, x in enumerate(scores)]

    peer = {distillation.WARM: curve(0.4, 0.6, 0.8, 0.97, 0.95)}
    results = [peer | {"x": curve(0, 0.9, 0.95, 0.85)}, peer | {"x": curve(0, 0.89)}]
    row = ["x", "2,000", "0.85 / 0.89", "1,000 / never", "10 / never", "0.50 / never"]
    assert distillation.summary("x", results) == row


def test_injected_faults_are_counted_and_leave_no_trace():
    command = [sys.executable, ROOT / "benchmarks/faults.py", "--faults=24", "--timeout=4"]
    done = subprocess.run(command, env=ENVIRON, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| control | 12 |" in done.stdout and "| language | 12 |" in done.stdout


@pytest.mark.parametrize("column", [None, "reward", "action", "next_obs", "truncated", "raw_obs"])
def test_the_fault_benchmarks_comparison_notices_each_kind_of_difference(column):
    step = {"action": [0.5], "reward": 1.0, "terminated": False, "truncated": False}
    emitted = [{"obs": [t], "next_obs": [t + 1], **step} for t in (0, 1, 2, 7, 8, 9)]
    rows = {"raw_obs": [[0], [7]], "next_obs": [[3], [10]], "action": [[[0.5]] * 3] * 2}
    rows |= {"reward": [3, 3], "executed": [[True] * 3] * 2, "first": [True, True]}
    rows |= {"terminated": [False, False], "truncated": [True, False]}
    batch = {name: torch.tensor(values)[:, None] for name, values in rows.items()}
    if column:
        batch[column][0] = 0 if column == "truncated" else batch[column][0] + 1
    assert bool(control_differences(emitted, [batch])) == bool(column)


def test_the_two_furutas_of_the_speed_benchmark_are_one_task():
    ours, theirs = Furuta.as_gymnasium(), GymnasiumFuruta()
    assert ours.reset(seed=3)[0] == pytest.approx(theirs.reset(seed=3)[0])
    for action in torch.linspace(-0.2, 1, 60)[:, None].numpy():
        mine, other = ours.step(action), theirs.step(action)
        assert [*mine[0], *mine[1:3]] == pytest.approx([*other[0], other[1], bool(other[2])])
    assert mine[2]


def test_an_ablations_change_is_the_mean_over_tasks_with_its_standard_error():
    defaults = {"a": [90, 110], "b": [1000, 1000]}
    cost, error = ablation.change({"a": [50, 50], "b": [900, 1300]}, defaults)
    assert cost == pytest.approx((-0.5 + 0.1) / 2)
    # a: its two equal seeds count with the defaults' variance of 200. b: its own is 80,000.
    variances = (200 / 2 + 0.5**2 * 200 / 2) / 100**2, 80_000 / 2 / 1000**2
    assert error == pytest.approx(sum(variances) ** 0.5 / 2)


def test_the_ablations_paper_is_the_manuals_and_undoes_each_other_departure():
    manual = (ROOT / "docs/ppo.md").read_text().replace("\\\n", "")
    assert " ".join(ablation.PAPER.split()) in " ".join(manual.split())
    changed = {word for flags in ablation.DEPARTURES.values() for word in flags.split()}
    assert {word for word in changed if word.startswith("--")} <= set(ablation.PAPER.split())


def test_only_a_run_that_reached_the_goal_has_a_time_in_the_race():
    rows = [(1, 90, 2500), (1, 20, 2499), (2, 30, 900), (2, 40, 1000), (3, 70, 2600), (3, 60, 2600)]
    runs = [dict(zip(("seed", "seconds", "best return"), row, strict=True)) for row in rows]
    results = [run | {"env": "Hopper", "run": "SB3"} for run in runs]
    assert best_times(results, "Hopper", "SB3") == "90 / not reached / 60"


def test_the_blind_score_shows_each_episode_the_images_of_another(monkeypatch):
    import test_pusht  # which skips without its extra

    test_pusht.record("a.zarr")
    flags = "--demos a.zarr --env PushTPixels --env-kwargs max_episode_steps=4 --horizon 2"
    run_main(clone, *flags.split(), "--total-steps", 1, "--threads", 1, "--run-dir", "clone")
    flags = "--init-from clone --num-envs 1 --num-steps 2 --minibatch-size 2 --total-steps 4"
    run_main(dppo_pixels, *flags.split(), "--threads", 1, "--run-dir", "run")
    seen, act = [], dppo_pixels.Agent.act
    monkeypatch.setattr(dppo_pixels.Agent, "act", lambda *a: seen.append(a[1]) or act(*a))
    assert pusht_blind.successes(Path("run"), 3) == {"own": 0, "another's": 0}
    images, states = (torch.cat([x[key] for x in seen]) for key in ("images/pixels", "state"))
    assert images[6:].equal(images[:6].roll(2, 0)) and not images[0].equal(images[2])
    assert states[6::2].equal(states[:6:2])
