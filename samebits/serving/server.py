"""A gRPC server with health checks and reflection, which turns our errors into statuses."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from samebits import errors
from samebits_client.connection import MAX_MESSAGE_BYTES

_log = logging.getLogger(__name__)
_STATUSES = {
    errors.InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.PreconditionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DamagedError: grpc.StatusCode.DATA_LOSS,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_LONGEST_MESSAGE = 1200  # characters; a status must fit in a client's metadata limit
_GRACE_SECONDS = 2


async def _abort(context: grpc.aio.ServicerContext[Any, Any], error: Exception) -> None:
    code = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    if code is None:
        _log.error("a call failed", exc_info=error)
    message = str(error) if code else f"{type(error).__name__}: {error}"
    await context.abort(code or grpc.StatusCode.INTERNAL, message.encode()[:_LONGEST_MESSAGE].decode(errors="ignore"))


class _Statuses(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/samebits."):
            return handler
        kind = "_".join("stream" if s else "unary" for s in (handler.request_streaming, handler.response_streaming))
        behaviour = getattr(handler, kind)

        async def answer(request: Any, context: Any) -> Any:
            try:
                return await behaviour(request, context)
            except Exception as error:
                return await _abort(context, error)

        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            try:
                async for reply in behaviour(request, context):
                    yield reply
            except Exception as error:
                await _abort(context, error)

        return handler._replace(**{kind: stream if handler.response_streaming else answer})


def check_port(host: str, port: int) -> None:
    """Fail before a long model load if the address cannot be bound."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise errors.InvalidInputError(f"cannot listen on {host}:{port}: {error}") from error


async def serve(title: str, host: str, port: int, services: Mapping[str, Callable[[Any], None]]) -> None:
    """Run until SIGINT or SIGTERM. `services` maps each short service name to the function that adds it."""
    options = {"grpc.max_receive_message_length": MAX_MESSAGE_BYTES, "grpc.so_reuseport": 0}
    server = grpc.aio.server(interceptors=[_Statuses()], options=list(options.items()))
    names, status = [f"samebits.v1.{name}" for name in services], health.aio.HealthServicer()
    for add in services.values():
        add(server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    for name in names:
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    host = f"[{host}]" if ":" in host else host
    port = server.add_insecure_port(f"{host}:{port}")
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    gc.freeze()  # or each full collection walks all of torch and transformers, in the middle of a step
    await server.start()
    print(f"samebits {title} is ready on {host}:{port}", flush=True)
    await stop.wait()
    await status.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
