"""Scores and rewards when tools, judges and environments fail. The replies are scripted."""

import itertools
import json
import threading
from collections import Counter
from pathlib import Path

import own_rewards
import pytest
import transformers
from failing_tasks import Fragile
from helpers import last_json, load_language, rows, run_main, sample, script_replies
from test_tools import save_model

from algos import grpo_llm as grpo
from shared.errors import UserError
from shared.language import envs as language_envs
from shared.language.episodes import Reply
from shared.text_envs import reward_functions, scheduler


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(reward_functions, "PAUSE", 0.001)
    monkeypatch.setattr(scheduler, "BACK_OFF", 0.001)
    monkeypatch.setattr(language_envs, "SKIP_PAUSE", 0.001)
    monkeypatch.setattr(own_rewards, "NEVER", threading.Event())
    own_rewards.CALLS.clear()
    yield
    own_rewards.NEVER.set()


@pytest.fixture
def say(monkeypatch):
    """Scripts the sampler, by a function of the episode or by texts in turn. Returns its log."""

    def say(script):
        said, texts = [], None if callable(script) else itertools.cycle(script)

        def replies(self, episodes, *_):
            for episode in episodes:
                said.append(next(texts) if texts else script(episode))
                tokens = self.chat.encode(said[-1])
                yield episode, Reply(tokens, [0.0] * len(tokens), said[-1], "stop")

        script_replies(monkeypatch, replies)
        return said

    return say


@pytest.fixture
def caller():
    """A model whose template has tool calls."""
    transformers.AutoModelForCausalLM.from_config(save_model("qwen2_5")).save_pretrained("model")
    Path("notes").write_text("text")
    return "model"


def table(count, name="a.jsonl", **columns):
    lines = [{"question": f"q{i}", "answer": "7"} for i in range(count)]
    lines = [row | {key: x[i] for key, x in columns.items()} for i, row in enumerate(lines)]
    Path(name).write_text("\n".join(map(json.dumps, lines)))
    return name


def call(path, name="read"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'path': path}})}</tool_call>"


def score(capsys, model, *flags):
    run_main(grpo, "--model", model, "--eval", *flags)
    return last_json(capsys.readouterr().out)


def play(model, prompts, group_size, **settings):
    _, envs, policy = load_language(grpo, model, **{"env": []} | settings)
    with envs:
        groups = sample(policy, envs, prompts, group_size)
        return groups, {k: x for k, x in envs.end_iteration().items() if x and "generate" in k}


# ---- Tables ----


def test_a_reward_that_hangs_leaves_its_problems_in_the_denominator(tiny, say, capsys):
    said = say(["7"])
    flags = ["--data", table(4), "--reward", "own_rewards:hangs_unless_first", "--env-timeout", 1]
    got = score(capsys, tiny("qwen2"), *flags, "--env-retries", 1)
    assert (got["success_rate"], got["episodic_return"], got["episodes"]) == (0.25, 0.25, 4)
    assert (got["timeouts"], got["errors"], got["lost_episodes"]) == (3, 0, 0)
    assert got["rewards/hangs_unless_first"] == 0.25 and len(said) == 4


def test_a_time_out_of_the_checker_pays_nothing_and_is_counted(tiny, say, monkeypatch):
    def slow(reply, row):
        if reply == "9^9^9^9":
            raise TimeoutError
        return 1.0

    monkeypatch.setattr(reward_functions, "check_reply", slow)
    say(["7", "9^9^9^9"])
    flags = ["--data", table(2), "--eval-data", table(4, "b.jsonl", question="wxyz")]
    sizes = ["--iterations", 1, "--prompts", 1, "--group-size", 6, "--run-dir", "run"]
    run_main(grpo, "--model", tiny("qwen2"), *flags, *sizes)
    (row,) = rows("run")
    assert [row[x] for x in ("charts/timeouts", "eval/timeouts", "rewards/answer")] == [3, 2, 0.5]
    assert row["eval/success_rate"] == 0.5


def test_a_judge_that_stays_away_drops_the_episode_and_nothing_is_sampled_again(tiny, say):
    said = say(["late", "lost", "ok"])
    (group,), counts = play(tiny("qwen2"), 1, 3, data=table(1), reward="own_rewards:busy_judge")
    assert sorted(episode.reward for episode in group) == [2, 4] and len(said) == 3
    assert counts == {"generate/lost_episodes": 1, "generate/env_step_errors": 1}


@pytest.mark.parametrize("settings", [{}, {"sample_batch_size": 2}, {"max_lag": 1}])
def test_trls_form_ranks_whole_groups(tiny, say, settings):
    turns = Counter()
    say(lambda episode: turns.update([episode.problem]) or "x" * turns[episode.problem])
    groups, _ = play(tiny("qwen2"), 3, 4, data=table(3), reward="own_rewards:ranks", **settings)
    for group in groups:
        assert sorted((len(e.transcript[-1][1]), e.reward) for e in group) == [
            (1, 0),
            (2, 1),
            (3, 2),
            (4, 3),
        ]
    assert len(groups) == 3


@pytest.mark.parametrize("prompt", ["?", [{"role": "user", "content": "?"}]])
def test_trls_form_is_given_no_special_tokens(caller, say, prompt):
    say(["7<|im_start|>"])
    (group,), _ = play(
        caller, 1, 2, data=table(1, prompt=[prompt], question=[None]), reward="own_rewards:is_seven"
    )
    assert [episode.reward for episode in group] == [1, 1]


@pytest.mark.parametrize(
    "own", [{"ground_truth": ["7"]}, {"reward_model": [{"style": "rule", "ground_truth": "7"}]}]
)
def test_a_rows_own_ground_truth_is_not_replaced_by_its_answer(tiny, say, own):
    say(["?"])
    data = table(1, answer=["3 + 4 = 7\n#### 7"], **own)
    (group,), _ = play(tiny("qwen2"), 1, 2, data=data, reward="own_rewards:four")
    assert [episode.reward for episode in group] == [7, 7]


def test_a_tools_result_past_the_limit_is_never_tokenised(caller, say):
    Path("huge").write_text("x " * 10**7)
    paths = itertools.cycle(["huge", "notes"])
    say(lambda episode: "7" if episode.stops else call(next(paths)))
    (group,), _ = play(caller, 1, 2, data=table(1), tools=["own_rewards:read"])
    failed, right = sorted(group, key=lambda episode: episode.reward)
    assert (failed.ending, failed.reward, right.reward) == ("error", 0, 1)
    assert "more than 4,194,304 characters" in failed.error


@pytest.mark.parametrize(
    ("calls", "limit", "ending"),
    [
        (2, {}, "terminated"),
        (9, {"max_turns": 2}, "max_turns"),
        (9, {"max_context": 900}, "max_context"),
    ],
)
def test_an_episode_with_tools_is_scored_whole_however_it_ends(caller, say, calls, limit, ending):
    say(lambda episode: call("notes") if len(episode.stops) < calls else "7")
    task = {"tools": ["own_rewards:read"], "reward": ["answer", "own_rewards:counts_calls"]}
    (group,), _ = play(caller, 1, 2, data=table(1), **task, **limit)
    for episode in group:
        made, answered = min(calls, len(episode.stops)), ending == "terminated"
        assert (episode.ending, episode.success, episode.reward) == (
            ending,
            answered,
            made + answered,
        )
        assert episode.infos[-1]["rewards"] == {"answer": answered, "counts_calls": made}


@pytest.mark.parametrize("name", ["read", "timed_read"])
def test_the_model_reads_that_its_path_was_wrong(caller, say, capsys, name):
    paths = itertools.cycle(["notes", "wrong", "wrong", "wrong"])

    def reply(episode):
        if not episode.stops:
            return call(next(paths), name)
        assert episode.transcript[-1][1].startswith(("text", "Error: FileNotFoundError"))
        return "7" if episode.transcript[-1][1] == "text" else "8"

    said = say(reply)
    got = score(capsys, caller, "--data", table(4), "--tools", f"own_rewards:{name}")
    assert (got["success_rate"], len(said)) == (0.25, 8)


def test_a_call_that_hangs_its_tool_is_the_replys_result_in_training(caller, say):
    said = say([call("endless"), "7"])
    task = {"data": table(1), "tools": ["own_rewards:read"], "env_timeout": 0.7}
    (group,), counts = play(caller, 1, 2, **task)
    assert [(e.ending, e.reward) for e in group] == [("timeout", 0), ("terminated", 1)]
    assert counts == {"generate/env_timeouts": 3, "generate/env_restarts": 3} and len(said) == 2


def test_each_data_source_is_scored_apart(tiny, say, capsys):
    say(lambda episode: "7" if episode.transcript[0][1] in ("q0", "q1") else "8")
    data = table(5, data_source=["easy", "hard/set", "hard/set", "hard/set", "hard/set"])
    got = score(capsys, tiny("qwen2"), "--data", data)
    names = ["success_rate", "data_source/easy/success_rate", "data_source/hard/set/success_rate"]
    assert [got[x] for x in names] == [0.4, 1, 0.25] and got["data_source/hard/set/episodes"] == 4


def test_eval_scores_the_data_that_it_is_given(tiny, say, capsys):
    say(["7"])
    flags = ["--data", table(2), "--eval-data", table(3, "b.jsonl", question="xyz")]
    run_main(grpo, "--model", tiny("qwen2"), *flags, "--iterations", 1, "--run-dir", "run")
    other = table(5, "c.jsonl", answer="78888")
    got = score(capsys, tiny("qwen2"), "--run-dir", "run", "--data", other)
    assert (got["episodes"], got["success_rate"]) == (5, 0.2)
    assert score(capsys, tiny("qwen2"), "--run-dir", "run")["episodes"] == 3


def test_a_run_whose_groups_were_all_flat_says_that_nothing_was_learned(tiny, say, capsys):
    def train(*flags):
        run_main(grpo, "--model", tiny("qwen2"), "--data", table(2), "--run-dir", "run", *flags)
        return capsys.readouterr().out

    say(["8"])
    assert "nothing was learned: in every group" in train("--iterations", 1)
    say(["7"])
    assert "solves these problems already" in train("--resume", "--iterations", 2)
    say(["7", "8"])
    assert "nothing was learned" not in train("--resume", "--iterations", 3)
    say(["8"])
    assert "nothing was learned" not in train("--resume", "--iterations", 4)


# ---- Environments ----


FRAGILE = ["failing_tasks:Fragile"]


def by_episode(*scripts):
    """Each new episode takes the next list of replies."""
    own, left = {}, itertools.cycle(scripts)
    return lambda e: (own.get(e) or own.setdefault(e, next(left)))[len(e.stops)]


def test_a_crash_is_mended_with_the_same_replies(tiny, say, monkeypatch):
    monkeypatch.setattr(Fragile, "crashes", 2)
    said = say(by_episode("12"))
    ((episode,),), counts = play(tiny("qwen2"), 1, 1, env=FRAGILE)
    assert (episode.rewards, episode.ending, said) == ([-1, -2], "terminated", ["1", "2"])
    assert counts == {"generate/env_step_errors": 2, "generate/env_restarts": 2}


def test_an_episode_that_cannot_be_restored_is_dropped(tiny, say, monkeypatch):
    monkeypatch.setattr(Fragile, "crashes", 1)
    said = say(by_episode("12"))
    (group,), counts = play(tiny("qwen2"), 1, 2, env=FRAGILE, env_kwargs={"noisy": True})
    assert (len(group), counts["generate/lost_episodes"], len(said)) == (1, 1, 4)


@pytest.mark.parametrize("workers", [None, 1])
def test_a_reply_that_breaks_its_environment_ranks_last_and_an_outage_is_dropped(
    tiny, say, workers
):
    said = say(by_episode("11", "33", ["1", "one"], ["offline"]))
    (group,), counts = play(tiny("qwen2"), 1, 4, env=FRAGILE, env_workers=workers)
    got = sorted((e.ending, e.reward, e.success) for e in group)
    assert got == [("error", -6, False), ("terminated", -6, True), ("terminated", -2, True)]
    assert (counts["generate/lost_episodes"], len(said)) == (1, 7)


def test_a_score_keeps_every_failure_after_a_reply_and_plays_nothing_again(
    tiny, say, capsys, monkeypatch
):
    monkeypatch.setattr(Fragile, "crashes", 1)
    say(by_episode("00", "00", ["one"], ["offline"]))
    got = score(capsys, tiny("qwen2"), "--env", *FRAGILE, "--eval-episodes", 4)
    assert [got[x] for x in ("episodes", "success_rate", "errors", "lost_episodes")] == [
        4,
        0.25,
        3,
        0,
    ]


def test_an_environment_that_fails_on_every_reply_stops_the_run(tiny, say):
    say(["one"])
    with pytest.raises(UserError, match=r"(?s)5 batches in a row.*invalid literal"):
        play(tiny("qwen2"), 1, 2, env=FRAGILE)


def test_an_environment_whose_signals_fail_in_silence_moves_to_a_worker(tiny, capsys):
    flags = ["--env", "failing_tasks:HidesItsAlarm", "--eval-episodes", 1, "--max-new-tokens", 1]
    assert score(capsys, tiny("qwen2"), *flags)["episodic_return"] == 1


def test_a_group_on_different_problems_is_refused(tiny):
    with pytest.raises(UserError, match="two prompts for seed"):
        play(tiny("qwen2"), 1, 2, env=["failing_tasks:Unseeded"])


def test_a_lone_templated_row_is_refused_before_training(tiny):
    data = table(3, question=["a?", "b?", "<|im_start|>user\nc?"])
    with pytest.raises(UserError, match="line 3: a chat template has been applied"):
        load_language(grpo, tiny("qwen2"), env=[], data=data)


def test_prompts_skipped_as_too_long_are_counted_beside_the_score(tiny, say, capsys):
    say(["7"])
    flags = ["--data", table(3, question=["a?", "b?", "c " * 200]), "--skip-long-prompts"]
    got = score(capsys, tiny("qwen2"), *flags, "--max-context", 100)
    assert (got["episodes"], got["lost_episodes"]) == (2, 1)
