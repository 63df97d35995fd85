"""The trainer's samplers: finding them, publishing to all, and sampling on the least busy of those that are up."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import httpx

from samebits.errors import InvalidInputError, PreconditionError, UnavailableError
from samebits.program import Program
from samebits.sampler.client import ReadAdapter, SamplerClient
from samebits.sampler.generate import Generated, Request
from samebits.sampler.protocol import says_adapter_is_missing
from samebits.serving import telemetry
from samebits.serving.growing_file import GrowingFile
from trainer_service.sessions.provenance import describe_difference
from trainer_service.sessions.watched_sampler import WatchedSampler
from trainer_service.settings import TrainerSettings

_DNS_PREFIX = "dns+"  # before a URL, it makes each address of the URL's host a sampler
_WATCH_SECONDS = 2


class Samplers:
    """The samplers that the `--sampler` flags name, directly or through DNS."""

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._fixed_urls: list[str] = []
        self._resolved_urls: dict[httpx.URL, set[str]] = {}  # by the URL whose host has their addresses
        for flag in settings.sampler or ():
            url = SamplerClient.normal_url(flag.removeprefix(_DNS_PREFIX))
            if flag.startswith(_DNS_PREFIX):
                self._resolved_urls[httpx.URL(url)] = set()
            else:
                self._fixed_urls.append(url)
        self._samplers: dict[str, WatchedSampler] = {}  # by URL
        self._update_samplers()

    async def watch(self) -> None:
        """Follow DNS, and probe the samplers that are busy or down, until this is cancelled."""
        probes: dict[WatchedSampler, asyncio.Task[None]] = {}
        while True:
            await self._resolve()
            probes = {sampler: probe for sampler, probe in probes.items() if not probe.done()}
            for sampler in self._samplers.values():
                if sampler not in probes and (sampler.load or not sampler.up):
                    probes[sampler] = asyncio.create_task(sampler.probe(self._settings.sampler_timeout))
            await asyncio.sleep(_WATCH_SECONDS)

    async def publish(self, digest: str, file: GrowingFile) -> None:
        """Return once the adapter serves on every sampler that is up. The others get it when they are next used."""
        await self._on_each(await self._all(), lambda client: client.upload(digest, file.read()))

    async def serving(self, digest: str, read_adapter: ReadAdapter) -> list[str]:
        """Send the adapter to the samplers that lack it. Return the URLs of those that have it, least busy first."""

        async def prepare(client: SamplerClient) -> None:
            if digest:
                await client.ensure_adapter(digest, read_adapter)
            else:
                await client.request("GET", "/model_info")

        ready = await self._on_each(await self._at_least_one(), prepare)
        return [sampler.client.public_url for sampler in sorted(ready, key=lambda sampler: sampler.load)]

    async def _on_each(
        self, samplers: Sequence[WatchedSampler], call: Callable[[SamplerClient], Coroutine[Any, Any, object]]
    ) -> list[WatchedSampler]:
        """Make a call on each sampler that is up, and return those that answered. It fails if none did."""
        receivers = [sampler for sampler in samplers if sampler.up] or samplers
        calls = [sampler.run(call(sampler.client)) for sampler in receivers]
        results = await asyncio.gather(*calls, return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        all_failed = len(failures) == len(results)
        for failure in failures:
            if all_failed or not isinstance(failure, UnavailableError):
                raise failure
        outcomes = zip(receivers, results, strict=True)
        return [sampler for sampler, result in outcomes if not isinstance(result, BaseException)]

    async def generate(
        self, requests: Sequence[Request], read_adapter: ReadAdapter, program: Program
    ) -> list[Generated]:
        """Run one prompt's requests on one sampler, and move on to the next if that one is down.

        `read_adapter` gives the file of an adapter that the sampler lacks. The sampler must run this `program`.
        """
        candidates = await self._at_least_one()
        while True:
            sampler = _least_busy(candidates)
            candidates.remove(sampler)
            url = sampler.client.public_url
            try:
                results = await sampler.run(sampler.client.generate_group(requests, read_adapter), load=len(requests))
            except UnavailableError:
                if not candidates:
                    raise
            except InvalidInputError as error:
                if not says_adapter_is_missing(str(error)):
                    raise
                raise UnavailableError(
                    f"the sampler at {url} keeps evicting the adapter before it is used; raise its --max-host-loras"
                ) from error
            else:
                await _check_provenance(requests, results, program=program, url=url)
                return results

    async def _at_least_one(self) -> list[WatchedSampler]:
        samplers = await self._all()
        if not samplers:
            raise PreconditionError("this trainer has no sampler; start it with --sampler URL")
        return samplers

    async def _all(self) -> list[WatchedSampler]:
        if self._resolved_urls and not self._samplers:
            await self._resolve()
            if not self._samplers:
                hosts = ", ".join(url.host for url in self._resolved_urls)
                raise UnavailableError(f"no sampler is found under {hosts}")
        return list(self._samplers.values())

    async def _resolve(self) -> None:
        loop = asyncio.get_running_loop()
        for url in self._resolved_urls:
            try:
                answers = await loop.getaddrinfo(url.host, port=None, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):  # The last answer stands.
                continue
            addresses = [socket_address[0] for *_, socket_address in answers]
            self._resolved_urls[url] = {str(url.copy_with(host=address)) for address in addresses}
        self._update_samplers()

    def _update_samplers(self) -> None:
        """Add the samplers that are new, and drop those that are gone once their requests have ended."""
        wanted = list(self._fixed_urls)
        for urls in self._resolved_urls.values():
            wanted += sorted(urls)
        for url in wanted:
            if url not in self._samplers:
                self._samplers[url] = WatchedSampler(
                    url, key=self._settings.sampler_key, admin_key=self._settings.sampler_admin_key
                )
        for url, sampler in list(self._samplers.items()):
            if url not in wanted and not sampler.load:
                del self._samplers[url]
                telemetry.SAMPLER_UP.remove(sampler.client.public_url)


def _least_busy(samplers: Sequence[WatchedSampler]) -> WatchedSampler:
    """Choose among the samplers that are up, or among all if none is."""
    up = [sampler for sampler in samplers if sampler.up]
    return min(up or samplers, key=lambda sampler: sampler.load)


async def _check_provenance(
    requests: Sequence[Request], results: Sequence[Generated], *, program: Program, url: str
) -> None:
    """Refuse rollouts of another program or adapter, which would otherwise look like a numerical mismatch later."""
    ours = program.fingerprint
    for request, result in zip(requests, results, strict=True):
        rollout = result.rollout
        if rollout.fingerprint and rollout.fingerprint != ours:
            difference = await asyncio.to_thread(describe_difference, rollout.fingerprint, program)
            raise PreconditionError(f"program mismatch between the sampler at {url} and this trainer: {difference}")
        if rollout.adapter_digest != request.adapter:
            raise PreconditionError(
                f"version mismatch: the sampler at {url} used the adapter '{rollout.adapter_digest}'"
            )
