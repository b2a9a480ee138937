"""A few supervised steps on scripted `search` episodes, which teach the format and not the task.

The script searches for the name in the question, then answers with a job, city or year drawn at
random from what it found. Choosing among them is left for RL to learn.

python benchmarks/agent_warm_start.py --folder warm
"""

import random
import re
from pathlib import Path

import torch
import tyro

from algos.grpo_llm import Args
from envs.agents.search import CITIES, JOBS, Search
from shared.language.chat import Chat, tidy
from shared.language.episodes import Episode
from shared.language.policy import Policy


def scripted_episode(env: Search, chat: Chat, rng: random.Random) -> Episode:
    def say(argument: str) -> str:
        for token in [*chat.encode(argument + '"}'), chat.tokenizer.eos_token_id]:
            episode.add_sample(token, 0.0)
        return env.prefill + argument + '"}'

    episode, (messages, _) = Episode(), env.reset(seed=rng.randrange(2**30))
    episode.add_segment(chat.prompt(tidy(messages), env.prefill))
    found = env.step(say(re.findall(r"[A-Z]\w+", messages[-1]["content"])[-1]))[0]
    episode.add_segment(chat.observation(tidy(found), env.prefill, episode.tokens[-1]))
    facts = re.findall("|".join([*JOBS, *CITIES, r"\d{4}"]), found[0]["content"])
    say(rng.choice(facts or CITIES))
    return episode


def warm_start(
    folder: Path, seed: int = 1, steps: int = 4, batch: int = 8, model: str = Args.model
) -> dict[str, float]:
    torch.set_num_threads(1)
    env, chat, rng = Search(guided=True), Chat(model, {}, None), random.Random(seed)
    policy = Policy(Args(model), chat, torch.device("cpu"), reference=False)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-5)
    for _ in range(steps):
        episodes = [scripted_episode(env, chat, rng) for _ in range(batch)]
        loss = -policy.log_probs(episodes, list(range(batch)))[0].sum() / batch
        loss.backward()
        policy.clip_gradients(1.0)
        optimizer.step()
        optimizer.zero_grad()
    policy.save_pretrained(folder)
    return {"loss": loss.item()}


if __name__ == "__main__":
    print(tyro.cli(warm_start))
