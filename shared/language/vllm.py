"""`--sampler vllm`: replies from `vllm serve` processes, which get each update's weights."""

import functools
import hashlib
import queue
import random
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import torch
from torch import Tensor

from shared import ranks
from shared.errors import EnvironmentsGone, UserError, describe, printable, require, warn, writing
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.model import LanguageModel
from shared.language.sampler import BaseSampler
from shared.text_envs.messages import tidy

HOW_TO_SERVE = "docs/sampling.md has the command that starts one."
PREFIX = "plainrl-"  # of the names that we give to weights
# Said in full, so that none of the settings that a model ships can apply.
SETTINGS: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
SETTINGS |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "ignore_eos": True}
SETTINGS |= {"logprobs": 0, "skip_special_tokens": False}
TRIAL_TEMPERATURE = 2.0  # far from 1, where raw and processed log-probabilities are the same
REST = 1.0  # seconds before a server that has failed is tried again


class ServerFailure(UserError):
    """It is down, slow, or has lost our weights. Another try may work."""


class Weights(NamedTuple):
    name: str
    folder: Path  # which every server can see
    is_adapter: bool


class VllmServer:
    def __init__(self, url: str, timeout: float, model: str) -> None:
        """Refuses one that serves another model, or takes no weights."""
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.url = re.sub(r"(?<=://)[^/]*@", "", url)  # as shown, without a proxy's password
        self.holds: Weights | None = None  # as far as we know
        self.loading, self.busy, self.rests_until = threading.Lock(), 0, 0.0
        # A connection for each request, however many there are, and none through HTTP_PROXY.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        try:
            self.http = httpx2.Client(base_url=url, timeout=timeout, limits=limits, trust_env=False)
            served = next(x for x in self.call("/v1/models")["data"] if not x.get("parent"))
            self.model, self.max_context = served["id"], served["max_model_len"]
            self.call("/weight_info")
        except (ServerFailure, httpx2.InvalidURL, LookupError, TypeError, StopIteration) as error:
            raise UserError(
                f"{self.url} is no vLLM server of 0.32 or later with VLLM_SERVER_DEV_MODE=1: "
                f"{error}.\n{HOW_TO_SERVE}"
            ) from None
        names = [Path(name).name.lower() for name in (self.model, served.get("root") or "")]
        require(
            Path(model).name.lower() in names,
            f"{self.url} serves {printable(self.model)}, not --model {model}.\n"
            f"If those are the same, start it with --served-model-name {Path(model).name}.",
        )

    def call(self, path: str, body: Any = None) -> Any:
        """A GET, or with a body a POST."""
        try:
            response = self.http.get(path) if body is None else self.http.post(path, json=body)
            if not response.is_success:
                said = printable(response.text[:300])
                raise ServerFailure(f"{self.url}{path} answered {response.status_code}: {said}")
            return response.json() if "json" in response.headers.get("Content-Type", "") else None
        except (httpx2.HTTPError, ValueError) as error:
            raise ServerFailure(f"{self.url} did not answer ({describe(error)})") from None

    def load_latest(self, history: list[Weights]) -> Weights:
        """Replies under way end on the old weights first, and its prefix cache is cleared."""
        with self.loading:
            earlier, weights = self.holds, history[-1]
            if earlier == weights:
                return weights
            self.holds, path = None, str(weights.folder)
            self.call("/pause?mode=wait", {})
            try:
                if weights.is_adapter:
                    adapter = {"lora_name": weights.name, "lora_path": path, "load_inplace": True}
                    self.call("/v1/load_lora_adapter", adapter)
                    if earlier:
                        self.call("/v1/unload_lora_adapter", {"lora_name": earlier.name})
                else:
                    self.call("/update_weight_version", {"new_version": f"{PREFIX}loading"})
                    reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
                    self.call("/collective_rpc", reload)
                    self.call("/update_weight_version", {"new_version": weights.name})
            finally:
                self.call("/resume", {})
            self.holds = weights
            return weights

    def generate(self, request: dict[str, Any], history: list[Weights]) -> tuple[Reply, Any]:
        """A reply from our weights, as yet without its text, and the prompt as it was expanded."""
        weights = self.load_latest(history)
        model = weights.name if weights.is_adapter else self.model
        answer = self.call("/inference/v1/generate", request | {"model": model})
        try:
            (choice,) = answer["choices"]
            drawn_by = {span["version"] for span in choice["weight_versions"]}
            tokens = [int(token) for token in choice["token_ids"]]
            log_probs = [x["logprob"] for x in choice["logprobs"]["content"]]
            is_whole = choice["finish_reason"] in ("stop", "length")
        except (LookupError, TypeError, ValueError) as error:
            raise ServerFailure(f"{self.url} gave a malformed reply ({describe(error)})") from None
        if not (is_whole and 0 < len(tokens) == len(log_probs)):
            raise ServerFailure(f"{self.url} broke off a reply")
        if weights.is_adapter:  # the versions are then those of the model under it
            if any(name.startswith(PREFIX) for name in drawn_by):
                raise ServerFailure(f"{self.url} has another run's weights. Start it again")
            drawn_by = {weights.name}
        # While the request waited its turn, a later update may have come.
        since = [x.name for x in history[history.index(weights) :]]
        if not drawn_by or not drawn_by <= set(since):
            raise ServerFailure(f"{self.url} has other weights than we gave it")
        reply = Reply(tokens, log_probs, "", "", min(drawn_by, key=since.index), approximate=True)
        return reply, answer.get("prompt_token_ids")


class VllmSampler(BaseSampler):
    """One for the whole run, so that under --max-lag its requests go on during an update."""

    def __init__(
        self, urls: list[str], timeout: float, model: str, chat: Chat, copy: Callable[[], Any]
    ) -> None:
        """`copy` makes the network on the CPU, and peft's handle on it if it has adapters."""
        require(urls, f"--sampler vllm needs --sampler-urls. {HOW_TO_SERVE}")
        self.servers = [VllmServer(url, timeout, model) for url in urls]
        room = min(server.max_context for server in self.servers)
        require(
            chat.max_context <= room,
            f"A server holds {room} tokens, and an episode may have {chat.max_context}. "
            f"Pass --max-context {room}, or raise its --max-model-len.",
        )
        chat.keeps_images = True
        self.timeout, self.chat, self.copy = timeout, chat, functools.cache(copy)
        self.home: Path | None = None  # of the weights' folders
        self.history: list[Weights] = []
        self.sent: list[str] = []  # each rank's fingerprint of the weights last sent
        self.under_way: dict[Episode, dict[str, Any]] = {}  # the requests that are still wanted
        self.answers: queue.SimpleQueue = queue.SimpleQueue()
        self.lock, self.failures = threading.Lock(), 0

    def serve(self, model: LanguageModel, weights: dict[str, Any], seed: int | None) -> None:
        """Sample as `model` would. Its trained `weights` are sent only if they have moved."""
        self.model, self.random = model, None if seed is None else random.Random(seed)
        present = ranks.gather(fingerprint(map(ranks.own_part, weights.values())))
        if present != self.sent:
            self.load_weights((name, ranks.whole(x.detach())) for name, x in weights.items())
            self.sent = present

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Rank 0 writes them to a folder, and has the servers load it."""
        self.sent, leads = [], ranks.rank() == 0
        new: Any = self.write(weights) if leads else None
        for _ in weights:  # the other ranks send it their shards
            pass
        self.history.append(ranks.gather(new)[0])
        with ThreadPool(len(self.servers)) as pool:
            errors = ranks.gather(pool.map(self.send, self.servers) if leads else [])[0]
        for server, error in zip(self.servers, errors, strict=True):
            if not error:  # or else it gets them with its next request
                server.holds = self.history[-1]
            if len(self.history) == 1:
                folder = self.history[0].folder
                require(not error, f"A server cannot load {folder}: {error}.\n{HOW_TO_SERVE}")
                self.check_log_probs(server)
        for old in new.folder.parent.glob(f"{PREFIX}*") if leads else ():
            if old not in [x.folder for x in self.history[-2:]]:
                shutil.rmtree(old)

    def write(self, weights: Iterable[tuple[str, Tensor]]) -> Weights:
        (network, lora), firsts = self.copy(), []
        for name, values in weights:
            network.get_parameter(name).data.copy_(values)
            firsts.append(values.flatten()[:64].clone())
        if not self.home:  # as under --eval
            self.scratch = tempfile.TemporaryDirectory(prefix="sampler-weights-", dir=".")
            self.home = Path(self.scratch.name)
        folder = self.home.absolute() / (PREFIX + fingerprint(firsts))
        with writing(folder, Exception):
            (lora or network).save_pretrained(folder)
        return Weights(folder.name, folder, is_adapter=lora is not None)

    def send(self, server: VllmServer) -> str:
        """Returns what went wrong, if anything."""
        try:
            server.load_latest(self.history)
        except ServerFailure as error:
            return str(error)
        return ""

    @torch.no_grad()
    def check_log_probs(self, server: VllmServer) -> None:
        """A trial reply, scored by the server and by the trainer."""
        episode, model, gaps = Episode(), self.model, []
        episode.add_segment(self.chat.prompt(tidy([{"role": "user", "content": "Hello?"}]), ""))
        request, usual = self.request(episode, 16), model.temperature
        request["sampling_params"].update(temperature=TRIAL_TEMPERATURE, seed=0, stop_token_ids=[])
        episode.add_reply(ranks.gather(server.generate(request, self.history)[0])[0])
        for temperature in (TRIAL_TEMPERATURE, 1.0):
            model.temperature = temperature
            gaps.append((model((episode,))[0].cpu() - torch.tensor(episode.log_probs)).abs().mean())
        model.temperature, (gap, raw_gap) = usual, gaps
        require(
            gap <= raw_gap or raw_gap >= 0.1,
            f"{server.url} gives log-probabilities from before the temperature. Start it with "
            "--logprobs-mode processed_logprobs.",
        )
        require(
            gap < 0.1, f"{server.url} has another model: log-probabilities differ by {gap:.2f}."
        )

    def request(self, episode: Episode, max_tokens: int) -> dict[str, Any]:
        """The server expands each image's placeholder itself, so it gets them unexpanded."""
        context = episode.contexts[-1]
        tokens, pictures = list(context.tokens), list[dict[str, str]]()
        for start, (length, short, urls) in reversed(context.unexpanded.items()):
            tokens[start : start + length] = short
            pictures[:0] = [{"type": "image_url", "url": url} for url in urls]
        settings = SETTINGS | {
            "max_tokens": min(max_tokens, self.chat.max_context - len(context.tokens)),
            "temperature": self.model.temperature if self.random else 0.0,
            "seed": self.random.randrange(2**31) if self.random else None,
            "stop_token_ids": sorted(self.chat.stop_ids),
            "stop": episode.options.get("stop", []),
        }
        if self.model.placeholders:
            settings["logit_bias"] = dict.fromkeys(self.model.placeholders, -100.0)
        request = {"token_ids": tokens, "sampling_params": settings}
        return request | ({"content_parts": pictures, "return_token_ids": True} if pictures else {})

    def ask(self, episode: Episode, request: dict[str, Any]) -> None:
        """On a thread of its own, until some server has given a reply from our weights."""
        deadline = None
        while self.under_way.get(episode) is request:
            with self.lock:
                now = time.monotonic()
                server = min(self.servers, key=lambda x: (max(x.rests_until, now), x.busy))
                server.busy += 1
            try:
                time.sleep(max(server.rests_until - now, 0))
                return self.answers.put((episode, request, server.generate(request, self.history)))
            except ServerFailure as error:
                with self.lock:
                    if not self.failures:
                        warn(f"{error}. Its replies are sampled again.")
                    self.failures += 1
                    server.holds, server.rests_until = None, time.monotonic() + REST
                deadline = deadline or time.monotonic() + self.timeout
                if time.monotonic() > deadline:
                    why = f"No server gave a reply within --sampler-timeout. Last error: {error}."
                    return self.answers.put((episode, request, EnvironmentsGone(why)))
            except Exception as error:  # or the trainer would wait for this reply for ever
                return self.answers.put((episode, request, error))
            finally:
                with self.lock:
                    server.busy -= 1

    def next_replies(
        self, episodes: list[Episode], max_tokens: int
    ) -> Iterator[tuple[Episode, Reply]]:
        new = {x: self.request(x, max_tokens) for x in episodes if x not in self.under_way}
        self.under_way = {x: new.get(x) or self.under_way[x] for x in episodes}
        for episode, request in new.items():
            threading.Thread(target=self.ask, args=(episode, request), daemon=True).start()
        if self.under_way and self.answers.empty():
            time.sleep(0.01)
        while not self.answers.empty():
            episode, request, answer = self.answers.get()
            if isinstance(answer, Exception):
                self.under_way = {}
                raise answer
            if self.under_way.get(episode) is request:
                del self.under_way[episode]
                yield episode, self.complete(episode, *answer)

    def complete(self, episode: Episode, reply: Reply, prompt: list[int] | None) -> Reply:
        context = episode.contexts[-1]
        require(
            not context.unexpanded or prompt == context.tokens,
            "The server turns an image into other tokens than the trainer does. Give its "
            "--mm-processor-kwargs what --processor-kwargs has.",
        )
        stopped = self.chat.has_stopped(reply.tokens, episode.options.get("stop", []))
        text = self.chat.reply([context.tokens[-1], *reply.tokens], start=1)
        stale = reply.weights != self.history[-1].name
        return reply._replace(text=text, stop="stop" if stopped else "length", stale=stale)

    def end_iteration(self) -> dict[str, int]:
        count, self.failures = self.failures, 0
        return {"generate/sampler_errors": sum(ranks.gather(count))}


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Of enough of each tensor to tell that an update has moved it."""
    firsts = torch.cat([x.detach().flatten()[:64].float() for x in weights])
    return hashlib.sha256(firsts.cpu().numpy().tobytes()).hexdigest()[:12]
