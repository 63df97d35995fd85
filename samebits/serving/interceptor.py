"""What happens around every gRPC call: its id, authentication, the queue's limit, its status, a log line and metrics.

A service's methods therefore only do their work, and raise the errors of `samebits.errors`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from samebits import errors
from samebits.runtime.logs import REQUEST_ID
from samebits.serving.access import OWNER, Access
from samebits.serving.calls import QueueLimit, Status, record_call, request_id, status_of_error
from samebits_client.errors import REQUEST_ID_KEY, STEP_KEY

_Context = grpc.aio.ServicerContext[Any, Any]
_Handler = Any  # gRPC's method handler: a named tuple whose class it keeps private

_DEADLINE_SLACK_SECONDS = 0.05


def _status_of_cancellation(context: _Context) -> Status:
    """gRPC cancels a call in the same way whether its caller left or its deadline passed."""
    seconds_left = context.time_remaining()
    if seconds_left is not None and seconds_left < _DEADLINE_SLACK_SECONDS:
        return Status(StatusCode.DEADLINE_EXCEEDED)
    return Status(StatusCode.CANCELLED)


async def _write(context: _Context, reply: Message) -> None:
    """Send one reply of a stream. If the caller has just left, gRPC may fail the write before it cancels the call."""
    try:
        await context.write(reply)
    except grpc.aio.InternalError as error:
        raise asyncio.CancelledError from error


def _certificate_names(context: _Context) -> list[bytes]:
    """Return the common names in the client's certificate, and then its alternative names."""
    common_names = context.auth_context().get("x509_common_name", ())
    return [*common_names, *(context.peer_identities() or ())]


def _behaviour_name(handler: _Handler) -> str:
    """Return the handler's field that holds the service's method, such as "unary_stream"."""
    request_kind = "stream" if handler.request_streaming else "unary"
    response_kind = "stream" if handler.response_streaming else "unary"
    return f"{request_kind}_{response_kind}"


def _invoke(handler: _Handler, method: str, *, request: Any, context: _Context) -> Any:
    """Parse the request's bytes, or its stream of them, and call the service's method.

    Parsing happens here, and not in gRPC, so that a malformed message is logged and refused as any bad input is.
    """

    def parse(data: bytes) -> Message:
        try:
            return handler.request_deserializer(data)
        except (DecodeError, TypeError) as error:
            raise errors.InvalidInputError(f"the request is no valid message for {method}: {error}") from error

    behaviour = getattr(handler, _behaviour_name(handler))
    if handler.request_streaming:
        return behaviour((parse(data) async for data in request), context)
    return behaviour(parse(request), context)


class Interceptor(grpc.aio.ServerInterceptor):
    """Wraps every method but the health checks."""

    def __init__(self, access: Access, queue_limit: QueueLimit) -> None:
        self._access = access
        self._queue_limit = queue_limit

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[_Handler]], handler_call_details: Any
    ) -> _Handler:
        """Return the handler for one arriving call."""
        handler = await continuation(handler_call_details)
        path = handler_call_details.method
        if handler is None or path.startswith("/grpc.health."):
            return handler
        method = path.rpartition("/")[2]
        metadata = dict(handler_call_details.invocation_metadata or ())

        async def answer_once(request: Any, context: _Context) -> Any:
            async with self._serving(method, metadata, context):
                return await _invoke(handler, method, request=request, context=context)

        async def answer_as_stream(request: Any, context: _Context) -> None:
            async with (
                self._serving(method, metadata, context),
                aclosing(_invoke(handler, method, request=request, context=context)) as replies,
            ):
                async for reply in replies:
                    await _write(context, reply)

        try:
            self._access.token_owner(metadata.get("authorization", ""))
        except errors.UnauthenticatedError:
            # Handled as a stream, the call is refused before its message is read.
            return grpc.stream_unary_rpc_method_handler(answer_once)
        answer = answer_as_stream if handler.response_streaming else answer_once
        return handler._replace(request_deserializer=None, **{_behaviour_name(handler): answer})

    @asynccontextmanager
    async def _serving(self, method: str, metadata: Mapping[str, str], context: _Context) -> AsyncIterator[None]:
        """Admit a call, run the block, and end the call with the status of whatever the block raised."""
        started = time.monotonic()
        REQUEST_ID.set(request_id(metadata))
        trailing_metadata = [(REQUEST_ID_KEY, REQUEST_ID.get())]
        context.set_trailing_metadata(tuple(trailing_metadata))
        status = Status(StatusCode.OK)
        owner = ""
        try:
            authorization = metadata.get("authorization", "")
            owner = self._access.token_owner(authorization) or self._access.certificate_owner(
                _certificate_names(context)
            )
            OWNER.set(owner)
            with self._queue_limit.place_for(owner):
                yield
        except (asyncio.CancelledError, GeneratorExit):
            status = _status_of_cancellation(context)
            raise
        except Exception as error:
            status = status_of_error(error)
            if isinstance(error, errors.RestoredError):
                trailing_metadata.append((STEP_KEY, str(error.step)))
        finally:
            record_call(method, owner=owner, status=status, seconds=time.monotonic() - started)
        if status.code != StatusCode.OK:
            await context.abort(status.code, status.message, tuple(trailing_metadata))
