"""Changes to SGLang's HTTP routes: adapters arrive as safetensors bytes, and the ways to swap weights are shut.

SGLang's own route for an adapter's tensors unpickles them, and its other one needs a path on the sampler's disk.
"""

from __future__ import annotations

import asyncio
import importlib.util
import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import LoadLoRAAdapterReqInput, UnloadLoRAAdapterReqInput
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from samebits.adapters.file import DIGEST
from samebits.sampler.protocol import ADAPTER_ROUTE
from samebits.sglang_plugin import SPOOL

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_WRITE_BYTES = 4 << 20  # of an upload, at a time
_MAX_WAITING_WRITES = 4  # when the disk is slower than the network

# The starts of routes that change the weights, take pickles, or call parts of SGLang's own models that ours lacks.
_SHUT_PREFIXES = (
    "/update_weights_",
    "/begin_weight_update",
    "/end_weight_update",
    "/plugin_weight_update",
    "/weights_checker",
    "/init_weights_",
    "/destroy_weights_",
    "/send_weights_",
    "/get_weights_",
    "/load_lora_adapter_from_tensors",
    "/release_memory",
    "/resume_memory",
    "/checkpoint/",
    "/pd_role_switch",
    "/scale_elastic_ep",
    "/start_expert_distribution",
    "/stop_expert_distribution",
    "/dump_expert_distribution",
)


def _bad_request(message: str) -> Response:
    return JSONResponse({"error": {"message": message}}, status_code=HTTPStatus.BAD_REQUEST)


@asynccontextmanager
async def _temporary_file(folder: Path) -> AsyncIterator[IO[bytes]]:
    """Yield a new file, and then delete it in a thread, since that takes seconds if it is large."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        yield file
        await asyncio.to_thread(file.close)


async def _in_batches(request: Request) -> AsyncIterator[list[bytes]]:
    """Yield a request's body in lists of chunks. Waking a thread for each chunk would slow the event loop."""
    batch = []
    size = 0
    async for chunk in request.stream():
        batch.append(chunk)
        size += len(chunk)
        if size >= _WRITE_BYTES:
            yield batch
            batch = []
            size = 0
    yield batch


async def _receive(request: Request, file: IO[bytes]) -> None:
    """Write a request's body to a file. A thread writes each batch while the next ones arrive."""
    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(max_workers=1) as writer:
        async for batch in _in_batches(request):
            writes.append(writer.submit(file.writelines, batch))
            if len(writes) > _MAX_WAITING_WRITES:
                await asyncio.wrap_future(writes.popleft())  # raises the error of a full disk
        await asyncio.wrap_future(writer.submit(file.flush))
    for write in writes:
        write.result()


class _AdapterRoute:
    """Loads, unloads and looks up adapters by digest. An upload goes to a file, which SGLang's scheduler then reads.

    That file is deleted once each rank has taken its shard.

    At most `--max-host-loras` adapters are loaded: SGLang unloads the least recently used, and we forget them.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._spool = Path(os.environ[SPOOL])
        self._uploaded: set[str] = set()  # the digests that were loaded by this route

    async def handle(self, request: Request) -> Response:
        """Answer a PUT, a DELETE or a HEAD. Repeating one changes nothing."""
        digest = request.path_params["digest"]
        if not DIGEST.fullmatch(digest):
            return _bad_request("an adapter's digest is 32 hexadecimal digits")
        manager: TokenizerManager = http_server._global_state.tokenizer_manager

        async with _temporary_file(self._spool) as upload:
            try:
                await _receive(request, upload)  # before the lock, so that a slow sender blocks no one
            except ClientDisconnect:
                return _bad_request("the upload was broken off")
            async with self._lock:
                was_loaded = digest in manager.lora_registry.get_all_adapters()
                error = ""
                if request.method == "PUT" and not was_loaded:
                    error = await self._load(manager, digest, upload=Path(upload.name))
                elif request.method == "DELETE" and was_loaded:
                    error = await self._unload(manager, digest)
                self._forget_unloaded(manager)
        if request.method == "HEAD":
            return Response(status_code=HTTPStatus.OK if was_loaded else HTTPStatus.NOT_FOUND)
        if error:
            return _bad_request(error)
        return JSONResponse({"adapter_digest": digest, "was_loaded": was_loaded})

    async def _load(self, manager: TokenizerManager, digest: str, upload: Path) -> str:
        """Return the scheduler's reason for refusing the adapter, if it has one."""
        self._uploaded.add(digest)
        result = await manager.load_lora_adapter(LoadLoRAAdapterReqInput(lora_name=digest, lora_path=str(upload)))
        if digest in manager.pending_lora_unloads:  # only some ranks took it, and SGLang would refuse it from now on
            await self._unload(manager, digest)
        return result.error_message

    async def _unload(self, manager: TokenizerManager, digest: str) -> str:
        result = await manager.unload_lora_adapter(UnloadLoRAAdapterReqInput(lora_name=digest))
        return result.error_message

    def _forget_unloaded(self, manager: TokenizerManager) -> None:
        """Delete SGLang's notes of unloaded adapters, from which it would try to load them again."""
        for digest in self._uploaded.difference(manager.lora_registry.get_all_adapters()):
            manager.lora_ref_cache.pop(digest, None)
            self._uploaded.remove(digest)


async def _refuse(request: Request) -> Response:
    return _bad_request(f"{request.url.path} is shut in a samebits sampler; adapters and weights go to {ADAPTER_ROUTE}")


async def _refuse_responses(request: Request) -> Response:
    return _bad_request("this sampler does not serve the Responses API; use /v1/chat/completions")


def add_routes() -> None:
    """Put our routes in front of SGLang's, so that they are matched first."""
    AUTH_LEVELS[ADAPTER_ROUTE] = AuthLevel.ADMIN_OPTIONAL  # needs the admin key, if the server has one
    routes = [Route(ADAPTER_ROUTE, _AdapterRoute().handle, methods=["PUT", "DELETE", "HEAD"])]
    for path in AUTH_LEVELS:
        if path.startswith(_SHUT_PREFIXES):
            routes.append(Route(path, _refuse, methods=["GET", "POST", "PUT"]))
    if importlib.util.find_spec("openai_harmony") is None:  # Without it, SGLang answers there with a bare 500.
        routes.append(Route("/v1/responses", _refuse_responses, methods=["POST"]))
    http_server.app.router.routes[:0] = routes
