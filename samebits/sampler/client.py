"""The HTTP client of one SGLang server that runs the plugin. Every failure becomes an error of `samebits.errors`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import httpx

from samebits.errors import InvalidInputError, KeyRefusedError, PreconditionError, UnavailableError
from samebits.sampler.generate import Generated, Request, parse_answer, request_body
from samebits.sampler.protocol import ADAPTER_ROUTE, says_adapter_is_missing
from samebits_client import SamplingParams

_UPLOAD_CHUNK_BYTES = 1 << 20
_GENERATE_ATTEMPTS = 8  # other uploads can evict an adapter again before the request arrives
_CONNECT_SECONDS = 10
_KEEPALIVE_SECONDS = 2  # SGLang closes idle connections after 5 seconds; a request sent just then would be lost
_MAX_QUOTED_CHARACTERS = 300
_LEAST_SAVED_TOKENS = 256  # Fewer are not worth a forward pass of their own.

ReadAdapter = Callable[[str], Iterable[memoryview]]  # from an adapter's digest to its `file_parts`


class AdminKeyRefusedError(KeyRefusedError):
    """A sampler wants its admin key. It may still serve requests."""


def _error_message(response: httpx.Response) -> str:
    """Return the reason in a failed response. SGLang's routes put it in different places."""
    try:
        body = response.json()
        if isinstance(body.get("error"), dict):
            return str(body["error"]["message"])
        return str(body.get("message") or body)
    except (ValueError, KeyError, AttributeError):
        return response.text[:_MAX_QUOTED_CHARACTERS] or response.reason_phrase


async def in_chunks(parts: Iterable[bytes | memoryview]) -> AsyncIterator[memoryview]:
    """Stream an upload. Sent whole, it would be copied whole in each layer below."""
    for part in parts:
        for start in range(0, len(part), _UPLOAD_CHUNK_BYTES):
            yield memoryview(part)[start : start + _UPLOAD_CHUNK_BYTES]


class SamplerClient:
    """One sampler. `key` is SGLang's API key, and `admin_key` its admin key, which loading an adapter needs."""

    def __init__(self, url: str, key: str | None = None, admin_key: str | None = None) -> None:
        self.url = self.normal_url(url)
        self.public_url = str(httpx.URL(self.url).copy_with(username=None, password=None))  # for messages and reports
        self.key = key
        self.admin_key = admin_key
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=16, keepalive_expiry=_KEEPALIVE_SECONDS
            ),
            trust_env=False,
        )
        self._upload_lock = asyncio.Lock()
        self._upload_count = 0

    @staticmethod
    def normal_url(url: str) -> str:
        """Return the URL with a scheme and without a final slash, so that two spellings of it are equal."""
        with_scheme = url if "://" in url else f"http://{url}"
        normal = with_scheme.rstrip("/")
        try:
            if httpx.URL(normal).scheme not in ("http", "https"):
                raise httpx.InvalidURL("it must start with http:// or https://")
        except httpx.InvalidURL as error:
            raise InvalidInputError(f"the sampler's URL '{url}' is not valid: {error}") from error
        return normal

    async def request(self, method: str, path: str, *, admin: bool = False, **content: Any) -> httpx.Response:
        """Send one request, with httpx's `content` arguments. A refusal of the request itself is returned."""
        key = self.admin_key if admin and self.admin_key else self.key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            response = await self._http.request(method, self.url + path, headers=headers, **content)
        except httpx.HTTPError as error:
            raise UnavailableError(f"the sampler at {self.public_url} cannot be reached: {error!r}") from error
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if admin:
                raise AdminKeyRefusedError(f"the sampler at {self.public_url} wants its admin key for {path}")
            raise KeyRefusedError(f"the sampler at {self.public_url} wants its API key for {path}")
        if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise UnavailableError(f"the sampler at {self.public_url} failed: {_error_message(response)}")
        return response

    async def json(self, method: str, path: str, *, admin: bool = False, **content: Any) -> Any:
        """Send one request, and return the JSON of its answer. A refusal is raised."""
        response = await self.request(method, path, admin=admin, **content)
        return self._decode(response)

    async def upload(self, digest: str, chunks: AsyncIterable[bytes | memoryview]) -> bool:
        """Send an adapter's file. Return once the adapter serves, with whether it did before."""
        answer = await self.json("PUT", ADAPTER_ROUTE.format(digest=digest), admin=True, content=chunks)
        self._upload_count += 1
        return answer["was_loaded"]

    async def unload(self, digest: str) -> None:
        """Remove an adapter from the sampler, if it has it."""
        await self.json("DELETE", ADAPTER_ROUTE.format(digest=digest), admin=True)

    async def generate(
        self, requests: Sequence[Request], read_adapter: ReadAdapter | None = None, *, stamped: bool = True
    ) -> list[Generated]:
        """Sample a batch. `read_adapter` supplies adapters that the sampler lacks. A stock server is not `stamped`."""
        answers = await self.generate_json(requests, read_adapter)
        return [
            parse_answer(request.prompt, answer, stamped=stamped)
            for request, answer in zip(requests, answers, strict=True)
        ]

    async def generate_group(self, requests: Sequence[Request], read_adapter: ReadAdapter) -> list[Generated]:
        """Sample several continuations of one prompt under one adapter, and have the prompt prefilled only once.

        Requests in one prefill batch share nothing, so one that draws no token first fills the prefix cache.
        """
        leader = requests[0]
        prefix = leader.prompt[:-1]  # Each request must run the last token itself, for its logits.
        if len(prefix) * (len(requests) - 1) < _LEAST_SAVED_TOKENS:
            return await self.generate(requests, read_adapter)

        caching = Request(prefix, SamplingParams(max_tokens=0), adapter=leader.adapter, salt=leader.salt)
        (cached,) = await self.generate_json([caching], read_adapter)
        first, *others = await self.generate(requests, read_adapter)
        # What was computed just now counts as the first sample's work, and not as a cache hit.
        hits = min(first.meta["cached_tokens"], cached["meta_info"]["cached_tokens"])
        return [replace(first, meta={**first.meta, "cached_tokens": hits}), *others]

    async def generate_json(
        self, requests: Sequence[Request], read_adapter: ReadAdapter | None = None
    ) -> list[dict[str, Any]]:
        """Sample a batch, and leave each request's answer for `parse_answer`."""
        body = request_body(requests)
        for _ in range(_GENERATE_ATTEMPTS):
            uploads_before = self._upload_count
            response = await self.request("POST", "/generate", json=body)
            lacks_adapter = response.is_error and says_adapter_is_missing(response.text)
            if not lacks_adapter or read_adapter is None:
                break
            await self._upload_adapters(requests, read_adapter, uploads_before=uploads_before)
        answers = self._decode(response)
        if not isinstance(answers, list) or len(answers) != len(requests):
            raise PreconditionError(f"the sampler did not give one answer for each of {len(requests)} requests")
        return answers

    async def ensure_adapter(self, digest: str, read_adapter: ReadAdapter) -> None:
        """Upload the adapter, unless the sampler has it."""
        if not await self._has_adapter(digest):
            await self.upload(digest, in_chunks(await asyncio.to_thread(read_adapter, digest)))

    async def close(self) -> None:
        """Close the connections."""
        await self._http.aclose()

    async def _upload_adapters(
        self, requests: Sequence[Request], read_adapter: ReadAdapter, *, uploads_before: int
    ) -> None:
        """Upload the requests' adapters. Many calls find the same one missing at once, and only the first sends it."""
        digests = {request.adapter for request in requests if request.adapter}
        async with self._upload_lock:
            for digest in digests:
                may_have_arrived = self._upload_count != uploads_before
                if may_have_arrived and await self._has_adapter(digest):
                    continue
                await self.upload(digest, in_chunks(await asyncio.to_thread(read_adapter, digest)))

    async def _has_adapter(self, digest: str) -> bool:
        response = await self.request("HEAD", ADAPTER_ROUTE.format(digest=digest), admin=True)
        return response.is_success

    def _decode(self, response: httpx.Response) -> Any:
        if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            raise PreconditionError(
                f"{self.public_url} is no SGLang server with the samebits plugin: see `samebits sampler serve`"
            )
        if response.is_error:
            raise InvalidInputError(f"the sampler refused: {_error_message(response)}")
        try:
            return response.json()
        except ValueError as error:
            raise PreconditionError(f"{self.public_url} is no SGLang server: its answer is not JSON") from error
