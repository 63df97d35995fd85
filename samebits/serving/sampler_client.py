"""One SGLang server that runs the plugin."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from samebits.errors import InvalidInputError, PreconditionError, UnavailableError
from samebits.serving.sampler_protocol import ADAPTER_ROUTE, KEPT_SETS, STAMP, UNKNOWN_ADAPTER
from samebits_client import Fingerprint, Rollout, SamplingParams


@dataclass(frozen=True)
class Generated:
    rollout: Rollout
    prompt_logprobs: Sequence[float]  # of each token after the first, if they were asked for
    cached_tokens: int


def _complaint(response: httpx.Response) -> str:
    try:
        body = response.json()
        return str(body["error"]["message"] if isinstance(body.get("error"), dict) else body.get("message") or body)
    except (ValueError, KeyError, AttributeError):
        return response.text[:300] or response.reason_phrase


def request_parameters(params: SamplingParams) -> dict[str, Any]:
    """SGLang's `sampling_params`."""
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or ()
    return {
        "max_new_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_k": params.top_k if params.top_k > 0 else -1,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "sampling_seed": params.seed,
        "stop": [stop for stop in stops if isinstance(stop, str)],
        "stop_token_ids": [stop for stop in stops if not isinstance(stop, str)],
        "ignore_eos": params.ignore_eos,
        "custom_params": {KEPT_SETS: True} if params.record_kept_sets else None,
    }


def parse_answer(prompt: Sequence[int], answer: dict[str, Any]) -> Generated:
    """From one answer of `/generate`. All but the prompt is what the sampler says that it did."""
    meta = answer["meta_info"]
    finish = meta.get("finish_reason") or {}
    if finish.get("type") == "abort":
        kind = InvalidInputError if finish.get("status_code") == 400 else UnavailableError
        raise kind(f"the sampler aborted the request: {finish.get('message')}")
    if not meta.get(STAMP):
        raise PreconditionError(
            "the sampler's answer has no program fingerprint, so it does not run the samebits plugin"
        )
    stamp, drawn = json.loads(meta[STAMP][0]), meta["output_token_logprobs"]
    used, tokens = stamp["sampling_params"], [entry[1] for entry in drawn]
    if len(tokens) != meta["completion_tokens"]:
        raise PreconditionError(f"the sampler gave {len(tokens)} logprobs for {meta['completion_tokens']} tokens")
    rollout = Rollout(
        list(prompt),
        tokens,
        [entry[0] for entry in drawn],
        SamplingParams(seed=used.pop("sampling_seed"), **used),
        Fingerprint(**stamp["fingerprint"]),
        stamp["adapter_digest"],
        "length" if finish.get("type") == "length" else "stop",
        meta.get(KEPT_SETS),
    )
    return Generated(rollout, [entry[0] for entry in meta.get("input_token_logprobs", [])[1:]], meta["cached_tokens"])


class SamplerClient:
    """`key` is SGLang's API key, and `admin_key` its admin key."""

    def __init__(self, url: str, key: str | None = None, admin_key: str | None = None) -> None:
        self.url = url.rstrip("/") if "://" in url else f"http://{url}"
        try:
            if httpx.URL(self.url).scheme not in ("http", "https"):
                raise httpx.InvalidURL("it must start with http:// or https://")
        except httpx.InvalidURL as error:
            raise InvalidInputError(f"the sampler's URL '{url}' is not valid: {error}") from error
        self._key, self._admin_key = key, admin_key or key
        # SGLang closes idle connections after 5 seconds; a request sent just then would be lost.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=2)
        self._http = httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10), limits=limits, trust_env=False)
        self._uploading = asyncio.Lock()
        self._uploads = 0

    async def request(self, method: str, path: str, admin: bool = False, **content: Any) -> httpx.Response:
        key = self._admin_key if admin else self._key
        try:
            response = await self._http.request(
                method, self.url + path, headers={"Authorization": f"Bearer {key}"} if key else {}, **content
            )
        except httpx.HTTPError as error:
            raise UnavailableError(f"the sampler at {self.url} cannot be reached: {error!r}") from error
        if response.status_code in (401, 403):
            raise PreconditionError(f"the sampler at {self.url} wants its {'admin' if admin else 'API'} key for {path}")
        if response.status_code >= 500:
            raise UnavailableError(f"the sampler at {self.url} failed: {_complaint(response)}")
        return response

    def _accepted(self, response: httpx.Response) -> httpx.Response:
        if response.status_code in (404, 405):
            raise PreconditionError(
                f"{self.url} is no SGLang server with the samebits plugin: see `samebits sampler serve`"
            )
        if response.is_error:
            raise InvalidInputError(f"the sampler refused: {_complaint(response)}")
        return response

    async def upload(self, digest: str, data: bytes) -> None:
        """Returns once the adapter serves. `data` is from `Adapter.to_bytes`."""
        self._accepted(await self.request("PUT", ADAPTER_ROUTE.format(digest=digest), admin=True, content=data))
        self._uploads += 1

    async def generate(
        self,
        prompts: Sequence[Sequence[int]],
        params: Sequence[SamplingParams],
        adapter: str = "",
        read_adapter: Callable[[str], bytes] | None = None,
        prompt_logprobs: Sequence[bool] | None = None,
    ) -> list[Generated]:
        """Sample a batch. If the sampler lacks the adapter, `read_adapter` supplies it."""
        body = {
            "input_ids": [list(prompt) for prompt in prompts],
            "sampling_params": [request_parameters(p) for p in params],
            "return_logprob": True,
            "logprob_start_len": [0 if wanted else -1 for wanted in prompt_logprobs or [False] * len(prompts)],
            "lora_path": adapter or None,
        }
        for _ in range(8):  # other uploads can evict the adapter again before the request arrives
            uploads = self._uploads
            response = await self.request("POST", "/generate", json=body)
            if not (response.is_error and read_adapter and UNKNOWN_ADAPTER in response.text):
                break
            async with self._uploading:
                if uploads == self._uploads or not await self._has(adapter):
                    await self.upload(adapter, await asyncio.to_thread(read_adapter, adapter))
        answers = self._accepted(response).json()
        return [parse_answer(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]

    async def _has(self, digest: str) -> bool:
        return (await self.request("HEAD", ADAPTER_ROUTE.format(digest=digest), admin=True)).is_success
