"""`--sampler vllm`: replies from `vllm serve` processes, which get each update's weights."""

import hashlib
import queue
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shared import ranks
from shared.errors import EnvironmentsGone, UserError, require, warn, writing
from shared.language import saving
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.loading import ModelFlags
from shared.language.sampler import BaseSampler
from shared.language.vllm_server import HOW_TO_SERVE, PREFIX, ServerFailure, VllmServer, Weights
from shared.run import Run
from shared.text_envs.messages import tidy

if TYPE_CHECKING:
    from shared.language.policy import Policy

# Said in full, so that none of the settings that a model ships can apply.
WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
WHOLE_DISTRIBUTION |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
TRIAL_TEMPERATURE = 2.0  # far from 1, where raw and processed log-probabilities are the same
REST = 1.0  # seconds before a server that has failed is tried again


class VllmSampler(BaseSampler):
    """One for the whole run, so that under --max-lag its requests go on during an update."""

    def __init__(self, args: ModelFlags, chat: Chat) -> None:
        require(args.sampler == "vllm", "--sampler-urls goes with --sampler vllm.")
        require(args.sampler_urls, f"--sampler vllm needs --sampler-urls. {HOW_TO_SERVE}")
        self.args, self.chat = args, chat
        self.servers = [VllmServer(url, args.sampler_timeout) for url in args.sampler_urls]
        room = min(server.greet(args.model) for server in self.servers)
        require(
            chat.max_context <= room,
            f"A server holds {room} tokens, and an episode may have {chat.max_context}. "
            f"Pass --max-context {room}, or raise its --max-model-len.",
        )
        chat.keeps_images = True
        self.home: Path | None = None  # of the weights' folders
        self.copy: Any = None  # rank 0's, on the CPU, which writes them
        self.history: list[Weights] = []
        self.random: random.Random | None = None
        self.under_way: dict[Episode, object] = {}  # a ticket for each request that is still wanted
        self.answers: queue.SimpleQueue = queue.SimpleQueue()
        self.lock, self.failures = threading.Lock(), 0

    # ---- Weights ----

    def serving(self, policy: "Policy", seed: int | None) -> "VllmSampler":
        """With the policy's present weights. They are sent only if they have moved."""
        self.policy, self.random = policy, None if seed is None else random.Random(seed)
        shards = (x.to_local() if hasattr(x, "to_local") else x for x in policy.backbone.values())
        sample = torch.cat([x.detach().flatten()[:64] for x in shards]).cpu().numpy().tobytes()
        self.name = PREFIX + hashlib.sha256(b"".join(ranks.gather(sample))).hexdigest()[:12]
        if not self.history or self.name != self.history[-1].name:
            self.load_weights(saving.trained_weights(policy))
        return self

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if not self.home:  # as under --eval
            self.scratch = tempfile.TemporaryDirectory(prefix="sampler-weights-", dir=".")
            self.home = ranks.gather(Path(self.scratch.name).absolute())[0]
        new, leads = (
            Weights(self.name, self.home / self.name, bool(self.args.lora_rank)),
            ranks.rank() == 0,
        )
        if leads:
            self.copy = self.copy or saving.fresh_copy(self.policy, self.policy.precision)
        for name, values in weights:
            if leads:
                self.copy[0].get_parameter(name).data.copy_(values)
        if leads:
            with writing(new.folder, Exception):
                (self.copy[1] or self.copy[0]).save_pretrained(new.folder)
        self.history.append(ranks.gather(new)[0])  # which waits until the folder is whole
        self.send_weights(new, is_first=len(self.history) == 1)
        for old in self.home.glob(f"{PREFIX}*") if leads else ():
            if old.name not in [x.name for x in self.history[-2:]]:
                shutil.rmtree(old)

    def send_weights(self, new: Weights, is_first: bool) -> None:
        """A server that misses them gets them with its next request."""
        errors: dict[str, str] = {}

        def send(server: VllmServer) -> None:
            try:
                server.load_latest(self.history)
            except ServerFailure as error:
                errors[server.url] = str(error)

        threads = [threading.Thread(target=send, args=[x], daemon=True) for x in self.servers]
        for thread in threads if ranks.rank() == 0 else ():
            thread.start()
        for thread in threads if ranks.rank() == 0 else ():
            thread.join()
        errors = ranks.gather(errors)[0]
        for server in self.servers:
            if server.url not in errors:
                server.holds = new
            elif is_first:
                raise UserError(
                    f"A server cannot load {new.folder}: {errors[server.url]}.\n{HOW_TO_SERVE}"
                )
        for server in self.servers if is_first else ():
            self.check_log_probs(server)

    def check_log_probs(self, server: VllmServer) -> None:
        """A trial reply, scored by the server and by the trainer."""
        episode, model = Episode(), self.policy.model
        episode.add_segment(self.chat.prompt(tidy([{"role": "user", "content": "Hello?"}]), ""))
        request = self.request(episode, min(16, self.chat.max_context - len(episode.tokens)))
        request["sampling_params"] |= {"temperature": TRIAL_TEMPERATURE, "seed": 0}
        request["sampling_params"]["stop_token_ids"] = []
        try:
            reply = ranks.gather(server.generate(request, self.history[-1]))[0]
        except ServerFailure as error:
            raise UserError(f"A trial reply failed: {error}.") from None
        episode.add_reply(Reply(reply["tokens"], reply["log_probs"], "", "length"))
        gaps = []
        for model.temperature in (TRIAL_TEMPERATURE, 1.0):
            ours = self.policy.all_outputs([episode])["log_prob"][0].cpu()
            gaps.append((ours - torch.tensor(episode.log_probs)).abs().mean().item())
        model.temperature = self.args.temperature
        require(
            gaps[0] <= gaps[1] or gaps[1] >= 0.1,
            f"{server.url} gives log-probabilities from before the temperature. Start it with "
            "--logprobs-mode processed_logprobs.",
        )
        require(
            gaps[0] < 0.1,
            f"{server.url} has another model: log-probabilities differ by {gaps[0]:.2f}.",
        )

    # ---- Replies ----

    def request(self, episode: Episode, max_tokens: int) -> dict[str, Any]:
        """The server expands each image's placeholder itself, so it gets them unexpanded."""
        tokens, pictures = list(episode.tokens), list[dict[str, str]]()
        for start, (length, short, urls) in reversed(episode.unexpanded.items()):
            tokens[start : start + length] = short
            pictures[:0] = [{"type": "image_url", "url": url} for url in urls]
        settings: dict[str, Any] = {
            **WHOLE_DISTRIBUTION,
            "logprobs": 0,
            "skip_special_tokens": False,
        }
        settings["max_tokens"] = min(max_tokens, self.chat.max_context - len(episode.tokens))
        settings["temperature"] = self.args.temperature if self.random else 0.0
        settings["seed"] = self.random.randrange(2**31) if self.random else None
        settings |= {"ignore_eos": True, "stop_token_ids": sorted(self.chat.stop_ids)}
        settings["stop"] = episode.options.get("stop", [])
        if banned := self.policy.model.placeholders:
            settings["logit_bias"] = dict.fromkeys(banned, -100.0)
        request = {"token_ids": tokens, "sampling_params": settings}
        return request | ({"content_parts": pictures, "return_token_ids": True} if pictures else {})

    def ask(self, episode: Episode, ticket: object, request: dict[str, Any]) -> None:
        """On a thread of its own, until some server has given a reply from our weights."""
        deadline = None
        while self.under_way.get(episode) is ticket:
            with self.lock:
                now = time.monotonic()
                server = min(self.servers, key=lambda x: (max(x.rests_until, now), x.busy))
                server.busy += 1
            try:
                time.sleep(max(server.rests_until - now, 0))
                weights = server.load_latest(self.history)
                reply = server.generate(request, weights)
                # While it waited its turn, a later update may have come.
                since = [x.name for x in self.history[self.history.index(weights) :]]
                if not reply["weights"] <= set(since):
                    raise ServerFailure(f"{server.url} has other weights than we gave it")
                oldest = next(name for name in since if name in reply["weights"])
                return self.answers.put((episode, ticket, reply | {"weights": oldest}))
            except ServerFailure as error:
                self.note_failure(server, error)
                deadline = deadline or time.monotonic() + self.args.sampler_timeout
                if time.monotonic() > deadline:
                    why = (
                        f"No server gave a reply within --sampler-timeout. The last error: {error}."
                    )
                    return self.answers.put((episode, ticket, EnvironmentsGone(why)))
            except Exception as error:  # or the trainer would wait for this reply for ever
                return self.answers.put((episode, ticket, error))
            finally:
                with self.lock:
                    server.busy -= 1

    def note_failure(self, server: VllmServer, error: ServerFailure) -> None:
        with self.lock:
            if not self.failures:
                warn(f"{error}. Its replies are sampled again.")
            self.failures += 1
            server.holds, server.rests_until = None, time.monotonic() + REST

    def next_replies(
        self, episodes: list[Episode], max_tokens: int
    ) -> Iterator[tuple[Episode, Reply]]:
        new = {episode: object() for episode in episodes if episode not in self.under_way}
        self.under_way = {x: self.under_way.get(x) or new[x] for x in episodes}
        for episode, ticket in new.items():
            arguments = episode, ticket, self.request(episode, max_tokens)
            threading.Thread(target=self.ask, args=arguments, daemon=True).start()
        if self.under_way and self.answers.empty():
            time.sleep(0.01)
        while not self.answers.empty():
            episode, ticket, answer = self.answers.get()
            if isinstance(answer, Exception):
                self.under_way = {}
                raise answer
            if self.under_way.get(episode) is ticket:
                del self.under_way[episode]
                yield episode, self.as_reply(episode, answer)

    def as_reply(self, episode: Episode, answer: dict[str, Any]) -> Reply:
        require(
            not episode.unexpanded or answer["prompt"] == episode.tokens,
            "The server turns an image into other tokens than the trainer does. Give its "
            "--mm-processor-kwargs what --processor-kwargs has.",
        )
        tokens, drawn_by = answer["tokens"], answer["weights"]
        stopped = self.chat.has_stopped(tokens, episode.options.get("stop", []))
        text = self.chat.reply([episode.tokens[-1], *tokens], start=1)
        stop, stale = "stop" if stopped else "length", drawn_by != self.history[-1].name
        return Reply(tokens, answer["log_probs"], text, stop, drawn_by, stale, approximate=True)

    # ---- Within a run ----

    def attach(self, run: Run) -> None:
        self.home = self.home or run.folder.absolute() / "sampler_weights"

    def end_iteration(self) -> dict[str, int]:
        count, self.failures = self.failures, 0
        return {"generate/sampler_errors": sum(ranks.gather(count))}
