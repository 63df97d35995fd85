"""The sampler under test: what it can do, and running a trial on it so that nothing is left behind."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from samebits.errors import PreconditionError, UnavailableError
from samebits.serving.sampler_client import Generated, Request, SamplerClient
from samebits.serving.sampler_protocol import STAMP, TRACE
from samebits_client import Fingerprint, SamplingParams

_ANSWER_SECONDS = 900


@dataclass(frozen=True)
class Trial:
    """Requests that are sent as one batch, to a cache that holds only what `before` left there."""

    requests: Sequence[Request]  # their adapters are digests
    before: Sequence[Request] = ()  # their adapters are unloaded again first
    retract: bool = False  # pause the sampler while they run, which retracts them
    rescore: bool = False  # afterwards, score each whole sequence as a prompt


@dataclass(frozen=True)
class Conventions:
    """What a stock server's logprobs are of."""

    tempered: bool
    filtered: bool

    def applied(self, params: SamplingParams) -> SamplingParams:
        if not params.temperature:  # stock SGLang scores a greedy token as if it were drawn at temperature 1
            return SamplingParams()
        kept = params if self.filtered else SamplingParams()
        return replace(kept, temperature=params.temperature if self.tempered else 1.0, seed=None)

    def __str__(self) -> str:
        return (
            f"{'after' if self.tempered else 'before'} temperature and {'after' if self.filtered else 'before'} filters"
        )


class Target:
    def __init__(self, client: SamplerClient, info: Mapping[str, Any], read_adapter: Callable[[str], bytes]) -> None:
        self.client, self.info, self._read_adapter = client, info, read_adapter
        ours = (info.get("internal_states") or [{}])[0].get(STAMP)
        self.fingerprint = Fingerprint(**ours["fingerprint"]) if ours else None
        self.names: dict[str, str] = {digest: name for name, digest in (ours or {}).get("adapters", {}).items()}
        self.loaded_count = len((ours or {}).get("adapters", ()))

    @staticmethod
    async def connect(client: SamplerClient, read_adapter: Callable[[str], bytes]) -> "Target":
        async with _patience(client):
            info = await client.json("GET", "/server_info")
        if not isinstance(info, dict) or "max_total_num_tokens" not in info:
            raise PreconditionError(f"{client.public_url} is no SGLang server: its /server_info is of another kind")
        return Target(client, info, read_adapter)

    async def conventions(self, prompt: Sequence[int]) -> Conventions:
        """Ask the server itself, by how the logprobs of its likeliest tokens move with the settings."""
        settings = [{"temperature": 1}, {"temperature": 4}, {"temperature": 4, "top_k": 2}]
        best = []
        for each in settings:
            body = {
                "input_ids": prompt,
                "sampling_params": {"max_new_tokens": 1, **each},
                "return_logprob": True,
                "top_logprobs_num": 8,
            }
            async with _patience(self.client):
                answer = await self.client.json("POST", "/generate", json=body)
            best.append(
                [-math.inf if entry[0] is None else entry[0] for entry in answer["meta_info"]["output_top_logprobs"][0]]
            )
        plain, hot, cut = best
        return Conventions(hot[0] - hot[-1] < (plain[0] - plain[-1]) / 2, cut[2] < hot[2] - 20)

    async def run(self, trial: Trial) -> list[Generated]:
        salt = secrets.token_hex(8)
        if trial.before:
            await self._send(trial.before, salt, retract=False)
        return await self._send(trial.requests, salt, trial.retract)

    async def _send(self, requests: Sequence[Request], salt: str, retract: bool) -> list[Generated]:
        stamped = self.fingerprint is not None
        named = [
            replace(r, adapter=self.names.get(r.adapter, r.adapter), salt=salt, notes=(*r.notes, TRACE))
            if stamped
            else replace(r, params=replace(r.params, seed=None), salt=salt)
            for r in requests
        ]
        async with AsyncExitStack() as undo, _patience(self.client):
            for digest in dict.fromkeys(r.adapter for r in requests if r.adapter and r.adapter not in self.names):
                if not await self.client.upload(digest, await asyncio.to_thread(self._read_adapter, digest)):
                    undo.push_async_callback(self.client.unload, digest)
            answers = asyncio.create_task(self.client.generate(named, stamped=stamped))
            undo.callback(answers.cancel)
            pause = 0.01
            while retract and not (await asyncio.wait([answers], timeout=pause))[0]:
                await self._retract()
                pause *= 2
            return await answers

    async def _retract(self) -> None:
        try:
            await self.client.json("POST", "/pause_generation", admin=True, json={"mode": "retract"})
        finally:
            await asyncio.shield(
                self.client.json("POST", "/continue_generation", admin=True, json={"torch_empty_cache": False})
            )


@asynccontextmanager
async def _patience(client: SamplerClient) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            yield
    except TimeoutError:
        raise UnavailableError(
            f"the sampler at {client.public_url} gave no answer in {_ANSWER_SECONDS} seconds"
        ) from None
