"""Users' rewards in each of their forms: what they are given, and what becomes of their results."""

import io
import json
import os
import sys
import threading
import types
from pathlib import Path

import own_rewards
import pytest
from helpers import rows, run_main

from algos import grpo_llm as grpo
from shared.errors import UserError
from shared.language import loading
from shared.text_envs import reward_functions
from shared.text_envs.contract import Outage, Outcome, Overdue, Play
from shared.text_envs.messages import ReplyText, tidy
from shared.text_envs.pool import HostingFlags
from shared.text_envs.reward_functions import Judge
from shared.text_envs.tables import Row

ROW = {"question": "3 + 4?", "answer": "7", "Level": 2}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(reward_functions, "PAUSE", 0.001)
    own_rewards.CALLS.clear()


@pytest.fixture
def verdicts(monkeypatch):
    """What a judge makes of some replies. Each function is `reward` in a module of its own."""

    def verdicts(functions, replies, row=ROW, weights=(), **flags):
        paths = [x if type(x) is str else f"m{i}:reward" for i, x in enumerate(functions)]
        for i, function in enumerate(functions):
            monkeypatch.setitem(sys.modules, f"m{i}", types.SimpleNamespace(reward=function))
        asked = tidy(row.get("prompt") or [{"role": "user", "content": row["question"]}])
        outcomes = [
            Outcome(asked, "", info={"prompt_is_text": "prompt" not in row}),
            Outcome([], "", ending="terminated"),
        ]
        judge = Judge(paths, list(weights), HostingFlags(**flags))
        calls = judge(
            Row(row, "a.jsonl, line 1"), [Play(outcomes, [ReplyText(x)]) for x in replies]
        )
        return [call.exception() or call.result() for call in calls]

    return verdicts


@pytest.mark.parametrize(
    "function",
    [
        lambda reply, row: reply == row["answer"],
        lambda row, reply: reply == row["answer"],
        lambda predict_str, ground_truth: predict_str == ground_truth,
        lambda completion, answer, **rest: completion == answer and rest["level"] == 2,
        lambda prompt, completion, answer: completion == answer and prompt == "3 + 4?",
        lambda response, *, level, bonus=5: response == str(level + bonus),
        lambda reply, _: reply == "7",
        lambda solution_str, ground_truth, level=1: (solution_str == ground_truth) * level,
        lambda completions, answer, **_: [x == a for x, a in zip(completions, answer, strict=True)],
    ],
)
def test_arguments_are_bound_by_name(verdicts, function):
    assert [x.reward for x in verdicts([function], ["7", "8"])] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "success"),
    [
        ("7", True),
        ("8", False),
        ({"target": 7}, None),
        ("def f(x):\n    return three + four", None),
    ],
)
def test_success_is_given_only_for_an_answer_that_can_be_checked(verdicts, answer, success):
    (verdict,) = verdicts([lambda reply: 0.5], ["7"], ROW | {"answer": answer})
    assert (verdict.reward, verdict.success) == (0.5, success)


def test_a_reward_that_changes_its_row_changes_no_other_reward(verdicts):
    row = ROW | {"tests": [1, 2]}
    got = verdicts([lambda reply, row: row["tests"].pop()], ["a", "b", "c"], row)
    assert [x.reward for x in got] == [2, 2, 2]


@pytest.mark.parametrize(
    ("result", "reward"),
    [
        ({"overall": 0.1, "format": 1, "accuracy": 0}, 0.1),
        ({"score": 0.5, "judge_tokens": 212, "why": "terse"}, 0.5),
        ({"style": 0.25, "why": "terse"}, 0.25),
        ({"format": 0.1, "accuracy": 1}, None),
        ({"score": 1, "reward": 1}, None),
        ({"why": "terse"}, None),
        ({"score": "1"}, None),
        ((1, "right"), None),
    ],
)
def test_a_dict_has_one_total_or_is_refused(verdicts, result, reward):
    (got,) = verdicts([lambda reply: result], ["7"])
    if reward is None:
        assert isinstance(got, UserError) and "a.jsonl, line 1" in str(got)
    else:
        assert got.reward == reward


def test_functions_and_keys_of_one_name_are_all_logged_unweighted(verdicts):
    functions = [lambda reply: {"score": 2, "answer": 5}, lambda reply: {"score": 3}, "answer"]
    (got,) = verdicts(functions, ["7"], weights=[0.5, -1, 10])
    logged = {"m0:reward": 2, "m1:reward": 3, "answer": 1, "score": 2}
    assert got.info["rewards"] == logged | {"m0:reward/answer": 5, "m1:reward/score": 3}
    assert (got.reward, got.success) == (8, True)
    with pytest.raises(UserError, match="needs 3 finite numbers"):
        verdicts(functions, ["7"], weights=[1, 2])


def test_a_dicts_success_replaces_the_checkers(verdicts):
    got = verdicts(["answer", lambda reply: {"score": 0, "success": reply == "8"}], ["7", "8"])
    assert [(x.reward, x.success) for x in got] == [(1, False), (0, True)]


def test_trls_form_gets_messages_for_a_prompt_of_messages(verdicts):
    def chatty(prompts, completions, **_):
        return [x[0]["content"] == prompts[0][0]["content"] for x in completions]

    row = {"prompt": [{"role": "user", "content": "hi"}]}
    assert [x.reward for x in verdicts([chatty], ["hi", "ho"], row)] == [1, 0]


def test_trls_own_rewards_give_what_they_give_in_trl(verdicts):
    theirs = pytest.importorskip("trl.rewards", reason="needs the bench extra")
    replies = ["<think>\nHm\n</think>\n7", "7"]
    row = {"prompt": [{"role": "user", "content": "?"}]}
    expected = theirs.think_format_reward([[{"content": x}] for x in replies])
    assert [x.reward for x in verdicts([theirs.think_format_reward], replies, row)] == expected
    assert expected == [1, 0]


def test_a_reply_that_nothing_scores_gets_no_reward(verdicts):
    unscored, scored = verdicts([lambda reply: -1 if reply == "b" else None], ["a", "b"])
    assert isinstance(unscored, Outage) and scored.reward == -1


def test_trls_reward_on_token_ids_alone_takes_groups(verdicts):
    got = verdicts([lambda completion_ids, **_: [len(completion_ids)] * 2], ["a", "b"])
    assert [x.reward for x in got] == [2, 2]


def test_an_error_in_trls_form_says_what_a_completion_is(verdicts):
    (error,) = verdicts([lambda completions: [completions[0][0]["content"]]], ["a"])
    assert isinstance(error, UserError) and "is text if the row's prompt is" in str(error)


@pytest.mark.parametrize("error", own_rewards.PASSING, ids=repr)
def test_a_judges_passing_failure_is_tried_again_and_is_no_reward(verdicts, error, monkeypatch):
    monkeypatch.setattr(own_rewards, "PASSING", [error])
    late, lost, good = verdicts([own_rewards.busy_judge], ["late", "lost", "ok"])
    assert (late.reward, good.reward) == (4, 2) and isinstance(lost, Outage | Overdue)
    assert own_rewards.CALLS == {"late": 2, "lost": 3, "ok": 1}


@pytest.mark.parametrize("error", [KeyError("x"), own_rewards.status_error(401)], ids=repr)
def test_any_other_error_stops_the_run_if_it_comes_twice(verdicts, error, monkeypatch):
    monkeypatch.setattr(own_rewards, "PASSING", [error])
    late, lost = verdicts([own_rewards.busy_judge], ["late", "lost"])
    assert late.reward == 4 and isinstance(lost, UserError) and own_rewards.CALLS["lost"] == 2


@pytest.mark.parametrize(
    ("flags", "most"), [({"reward_concurrency": 3}, 3), ({"concurrent_envs": False}, 1)]
)
def test_calls_in_flight_are_capped(verdicts, flags, most):
    assert [x.reward for x in verdicts([own_rewards.crowded], "abcdefghi", **flags)] == [1] * 9
    assert own_rewards.CALLS["most"] == most


# ---- In a run ----


def train(tiny, *rewards, flags=()):
    Path("a.jsonl").write_text(json.dumps({"question": "3 + 4?", "answer": "7"}))
    sizes = ["--iterations", 2, "--prompts", 2, "--group-size", 2, "--max-new-tokens", 1]
    named = [x if x == "answer" else f"own_rewards:{x}" for x in rewards]
    task = ["--data", "a.jsonl", "--reward", *named, "--run-dir", "run"]
    run_main(grpo, "--model", tiny("qwen2"), *task, *sizes, *flags)
    return rows("run")[-1]


def test_rewards_of_every_form_are_added_up_and_logged_apart(tiny):
    row = train(tiny, "guarded", "alarmed", "judged", "batch", "four", "parts", "absent")
    logged = {k.removeprefix("rewards/"): x for k, x in row.items() if k.startswith("rewards/")}
    own = {"guarded": 1, "alarmed": 1, "judged": 2, "batch": 7, "four": 7, "parts": 0.25}
    keys = {"score": 7, "acc": 1, "total": 0.25, "tokens": 1, "was_cut": row["charts/cut_replies"]}
    assert logged == own | keys
    assert row["charts/episodic_return"] == sum(own.values()) and row["charts/success_rate"] == 1


def test_accuracy_is_kept_beside_a_reward_of_ones_own(tiny):
    row = train(tiny, "batch", flags=["--prefill", r"\boxed{7}"])
    assert (row["charts/episodic_return"], row["charts/success_rate"]) == (7, 1)
    run_main(grpo, "--resume", "--run-dir", "run", "--iterations", 3)


def test_the_default_can_be_one_of_several_with_weights(tiny):
    row = train(
        tiny, "answer", "batch", flags=["--prefill", r"\boxed{7}", "--reward-weights", 3, -1]
    )
    assert (row["rewards/answer"], row["charts/episodic_return"]) == (1, -4)
    run_main(grpo, "--resume", "--run-dir", "run", "--iterations", 3)
    assert rows("run")[-1]["charts/episodic_return"] == -4


@pytest.mark.parametrize("name", ["three", "wants_a_column", "blind"])
def test_a_form_that_cannot_work_is_refused_before_the_model_loads(tiny, monkeypatch, name):
    monkeypatch.delattr(loading, "load_network")
    with pytest.raises(UserError, match=f"(?s){name} (takes no reply|cannot be called).*by name"):
        train(tiny, name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("not_a_list", "must return a list"),
        ("alarmed_and_broken", r'(?s)row\["nothing"\].*KeyError'),
    ],
)
def test_mistakes_in_a_reward_are_shown(tiny, name, message):
    with pytest.raises(UserError, match=message):
        train(tiny, name)


@pytest.mark.parametrize("name", ["prints_it", "writes_it"])
def test_a_reward_that_takes_over_the_output_or_the_folder_gets_a_process(name, verdicts):
    before = sys.stdout, os.getcwd()
    results = verdicts([f"own_rewards:{name}"], list("123456"), reward_concurrency=3)
    assert [x.reward for x in results] == [1] * 6 and (sys.stdout, os.getcwd()) == before


def test_calls_that_overlap_may_not_assign_to_stdout(verdicts, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    began, replaced = threading.Barrier(2), threading.Barrier(2)

    def reward(reply):
        began.wait(30)
        sys.stdout = io.StringIO()
        replaced.wait(30)
        return 1

    for error in verdicts([reward], ["1", "2"], env_retries=0):
        assert isinstance(error, UserError) and "contextlib.redirect_stdout" in str(error)
