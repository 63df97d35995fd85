"""One of the trainer's samplers, with whether it is up and how busy it is."""

import asyncio
import logging
from collections.abc import AsyncIterable, Coroutine
from typing import Any, TypeVar

from samebits.errors import InvalidInputError, PreconditionError, SamebitsError, UnavailableError
from samebits.sampler.client import SamplerClient
from samebits.serving import telemetry

T = TypeVar("T")
_log = logging.getLogger(__name__)


class _TrainersClient(SamplerClient):
    """The trainer sends only adapters that it has checked, so a refusal of one is not the caller's fault."""

    async def upload(self, digest: str, chunks: AsyncIterable[bytes | memoryview]) -> bool:
        try:
            return await super().upload(digest, chunks)
        except InvalidInputError as error:
            raise PreconditionError(f"{self.public_url} cannot serve the adapter {digest}: {error}") from error


class WatchedSampler:
    """Calls of `client` go through `run`, so that they count as load, and end if the sampler hangs."""

    def __init__(self, url: str, key: str | None, admin_key: str | None) -> None:
        self.client = _TrainersClient(url, key, admin_key)
        self.up = True
        self.load = 0  # requests under way
        self._calls: set[asyncio.Task[Any]] = set()

    async def run(self, call: Coroutine[Any, Any, T], load: int = 1) -> T:
        """Await a call of this sampler that makes `load` requests, and learn from it whether the sampler is up."""
        task = asyncio.create_task(call)
        self._calls.add(task)
        self.load += load
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise UnavailableError(f"the sampler at {self.client.public_url} has stopped answering")
            result = task.result()
        except UnavailableError:
            self._mark(up=False)
            raise
        finally:
            task.cancel()  # If our caller has gone, closing the connection makes SGLang drop the requests.
            self._calls.remove(task)
            self.load -= load
        self._mark(up=True)
        return result

    async def probe(self, timeout_seconds: float) -> None:
        """Ask whether the sampler is up, and end its calls if it is silent.

        A request may rightly take minutes, so a hung sampler shows only in its silence to a small one.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                await self.client.request("GET", "/model_info")
        except TimeoutError:
            self._mark(up=False)
            for task in self._calls:
                task.cancel()
        except SamebitsError:
            self._mark(up=False)
        else:
            self._mark(up=True)

    def _mark(self, *, up: bool) -> None:
        url = self.client.public_url
        if up != self.up:
            _log.warning("a sampler is %s", "up" if up else "down", extra={"fields": {"sampler": url}})
        self.up = up
        telemetry.SAMPLER_UP.labels(url).set(up)
