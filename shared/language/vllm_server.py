"""One `vllm serve` process, over HTTP: giving it weights, and asking it for tokens."""

import base64
import json
import re
import threading
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from shared.errors import UserError, describe, printable, require

HOW_TO_SERVE = "docs/sampling.md has the command that starts one."
PREFIX = "plainrl-"  # of the names that we give to weights
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # servers are near at hand


class ServerFailure(Exception):
    """It is down, slow, or has lost our weights. Another try may work."""


class Weights(NamedTuple):
    """A folder that every server can see."""

    name: str
    folder: Path
    is_adapter: bool


class VllmServer:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        require(self.url.startswith(("http://", "https://")), f"{url} is no http(s) address.")
        self.headers = {"Content-Type": "application/json"}
        if login := re.search(r"(?<=://)([^/]*)@", self.url):  # for a proxy in front of it
            self.url = self.url.replace(login[0], "", 1)
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login[1])).decode()
            self.headers["Authorization"] = f"Basic {encoded}"
        self.timeout, self.model = timeout, ""
        self.holds: Weights | None = None  # as far as we know
        self.loading = threading.Lock()
        self.busy, self.rests_until = 0, 0.0

    def call(self, path: str, body: Any = None) -> Any:
        """A GET, or with a body a POST."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers)
        try:
            with DIRECT.open(request, timeout=self.timeout) as response:
                is_json = response.headers.get_content_type() == "application/json"
                return json.load(response) if is_json else None
        except urllib.error.HTTPError as error:
            said = printable(error.read(300).decode(errors="replace"))
            raise ServerFailure(f"{self.url}{path} answered {error.code}: {said}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise ServerFailure(f"{self.url} did not answer ({describe(error)})") from None

    def greet(self, model: str) -> int:
        """Refuse one that serves another model, or takes no weights. Returns its context's size."""
        try:
            served = next(x for x in self.call("/v1/models")["data"] if not x.get("parent"))
            self.call("/weight_info")
        except (ServerFailure, LookupError, TypeError, StopIteration) as error:
            raise UserError(
                f"{self.url} is no vLLM server of 0.32 or later with VLLM_SERVER_DEV_MODE=1: "
                f"{error}.\n{HOW_TO_SERVE}"
            ) from None
        self.model, names = served["id"], {served["id"], served.get("root") or ""}
        require(
            Path(model).name.lower() in {Path(name).name.lower() for name in names},
            f"{self.url} serves {printable(self.model)}, not --model {model}.\n"
            f"If those are the same, start it with --served-model-name {Path(model).name}.",
        )
        return served["max_model_len"]

    def load_latest(self, history: list[Weights]) -> Weights:
        """Replies under way end on the old weights first, and its prefix cache is cleared."""
        with self.loading:
            if (earlier := self.holds) == (weights := history[-1]):
                return weights
            self.holds, path = None, str(weights.folder.absolute())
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

    def generate(self, request: dict[str, Any], weights: Weights) -> dict[str, Any]:
        """The reply's `tokens` and `log_probs`, its `prompt` as expanded, and `weights`' names."""
        model = weights.name if weights.is_adapter else self.model
        answer = self.call("/inference/v1/generate", request | {"model": model})
        try:
            (choice,) = answer["choices"]
            drawn_by = {span["version"] for span in choice["weight_versions"]}
            reply = {"tokens": [int(token) for token in choice["token_ids"]]}
            reply["log_probs"] = [x["logprob"] for x in choice["logprobs"]["content"]]
            is_whole = choice["finish_reason"] in ("stop", "length")
        except (LookupError, TypeError, ValueError) as error:
            raise ServerFailure(f"{self.url} gave a malformed reply ({describe(error)})") from None
        if not (is_whole and 0 < len(reply["tokens"]) == len(reply["log_probs"])):
            raise ServerFailure(f"{self.url} broke off a reply")
        if weights.is_adapter and any(name.startswith(PREFIX) for name in drawn_by):
            raise ServerFailure(f"{self.url} has another run's weights. Start it again")
        names = {weights.name} if weights.is_adapter else drawn_by
        return reply | {"weights": names, "prompt": answer.get("prompt_token_ids")}
