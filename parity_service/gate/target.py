"""The sampler under test, and running a trial on it so that nothing is left behind."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from parity_service.gate.server_info import ServerInfo
from samebits.errors import KeyRefusedError, PreconditionError, SamebitsError, UnavailableError
from samebits.sampler.client import ReadAdapter, SamplerClient, in_chunks
from samebits.sampler.generate import Request
from samebits.sampler.protocol import TRACE

JsonAnswer = dict[str, Any]

_log = logging.getLogger(__name__)

_ANSWER_SECONDS = 900
_CHORE_SECONDS = 60  # for a call that generates nothing
_FIRST_RETRACTION_SECONDS = 0.01


class NoAnswerError(UnavailableError):
    """The sampler hangs."""


@dataclass(frozen=True)
class Trial:
    """Requests that are sent as one batch, to a prefix cache that holds only what `before` left there."""

    requests: Sequence[Request]  # they name their adapters by digest
    before: Sequence[Request] = ()  # sent first; their adapters are unloaded again before `requests` are sent
    retract: bool = False  # pause the sampler while the requests run, which retracts them
    rescore: bool = False  # afterwards, score each whole sequence as a prompt


@asynccontextmanager
async def _deadline(client: SamplerClient, seconds: int = _ANSWER_SECONDS) -> AsyncIterator[None]:
    """Raise `NoAnswerError` if the block takes longer than this."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise NoAnswerError(f"the sampler at {client.public_url} gave no answer in {seconds} seconds") from None


class Target:
    """A live sampler. `read_adapter` returns the file of an adapter that a trial names, to be uploaded."""

    def __init__(self, client: SamplerClient, info: ServerInfo, read_adapter: ReadAdapter) -> None:
        self.info = info
        self._client = client
        self._read_adapter = read_adapter
        # By digest, the name under which the sampler holds each adapter at the moment.
        self._adapter_names = {digest: name for name, digest in info.loaded_adapters.items()}

    @staticmethod
    async def connect(client: SamplerClient, read_adapter: ReadAdapter) -> "Target":
        """Ask the sampler about itself."""
        async with _deadline(client):
            info = await client.json("GET", "/server_info")
        if not isinstance(info, dict) or "max_total_num_tokens" not in info:
            raise PreconditionError(f"{client.public_url} is no SGLang server: its /server_info is of another kind")
        return Target(client, ServerInfo.from_json(info), read_adapter)

    async def is_alive(self) -> bool:
        """Say whether the sampler still answers."""
        try:
            async with _deadline(self._client, _CHORE_SECONDS):
                await self._client.json("GET", "/server_info")
        except SamebitsError:
            return False
        return True

    async def generate_json(self, body: Mapping[str, Any]) -> JsonAnswer:
        """Send one request to `/generate` just as it is."""
        async with _deadline(self._client):
            return await self._client.json("POST", "/generate", json=body)

    async def run(self, trial: Trial) -> list[JsonAnswer]:
        """Return the sampler's answer to each of the trial's requests."""
        cache_salt = secrets.token_hex(8)  # only requests with the same salt share the prefix cache
        if trial.before:
            await self._send(trial.before, cache_salt, retract=False)
        return await self._send(trial.requests, cache_salt, retract=trial.retract)

    @asynccontextmanager
    async def holding(self, adapters: Iterable[str]) -> AsyncIterator[None]:
        """Keep these adapters on the sampler during the block, and then unload those that it did not have before."""
        missing = [digest for digest in dict.fromkeys(adapters) if digest and digest not in self._adapter_names]
        to_unload = []
        try:
            for digest in missing:
                parts = await asyncio.to_thread(self._read_adapter, digest)
                to_unload.append(digest)  # the sampler may load it even if its answer never comes
                try:
                    async with _deadline(self._client):
                        was_loaded_before = await self._client.upload(digest, in_chunks(parts))
                except KeyRefusedError:
                    to_unload.remove(digest)
                    raise
                if was_loaded_before:
                    to_unload.remove(digest)
                self._adapter_names[digest] = digest
            yield
        finally:
            for digest in missing:
                self._adapter_names.pop(digest, None)
            for digest in to_unload:
                await self._unload(digest)

    async def _unload(self, digest: str) -> None:
        """Unload an adapter. A failure says nothing about the bits, and must not hide an answer or an earlier error."""
        try:
            async with _deadline(self._client, _CHORE_SECONDS):
                await self._client.unload(digest)
        except SamebitsError as error:
            _log.warning("the adapter %s may still be loaded: %s", digest, error)

    def _as_sent(self, request: Request, cache_salt: str) -> Request:
        if self.info.is_stock:  # it would draw by a rule of its own, and it traces nothing
            return replace(request, params=replace(request.params, seed=None), salt=cache_salt)
        name = self._adapter_names.get(request.adapter, request.adapter)
        return replace(request, adapter=name, salt=cache_salt, notes=(*request.notes, TRACE))

    async def _send(self, requests: Sequence[Request], cache_salt: str, *, retract: bool) -> list[JsonAnswer]:
        adapters = [request.adapter for request in requests]
        async with self.holding(adapters), _deadline(self._client):
            batch = [self._as_sent(request, cache_salt) for request in requests]
            answers = asyncio.create_task(self._client.generate_json(batch))
            try:
                if retract:
                    await self._retract_until_done(answers)
                return await answers
            finally:
                answers.cancel()

    async def _retract_until_done(self, answers: asyncio.Task[list[JsonAnswer]]) -> None:
        """Retract the running requests again and again, at doubling intervals, so that they do finish."""
        interval = _FIRST_RETRACTION_SECONDS
        while True:
            await asyncio.wait([answers], timeout=interval)
            if answers.done():
                return
            await self._retract()
            interval *= 2

    async def _retract(self) -> None:
        try:
            await self._client.json("POST", "/pause_generation", admin=True, json={"mode": "retract"})
        finally:
            resume = self._client.json("POST", "/continue_generation", admin=True, json={"torch_empty_cache": False})
            await asyncio.shield(resume)  # even a cancelled run must not leave the sampler paused
