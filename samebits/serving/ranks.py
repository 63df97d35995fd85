"""Remote calls among a server's ranks: rank 0 names an operation, every rank runs it, and each replies.

An operation is a method of each rank's `Worker`. Messages are JSON and safetensors over gloo, since torch's object
collectives would unpickle what they receive.
"""

import asyncio
import gc
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar

import safetensors.torch
import torch
import torch.distributed as dist

from samebits import errors
from samebits.distributed.lockstep import Lockstep, PeerFailedError, give_up
from samebits.errors import PreconditionError, SamebitsError
from samebits.kernels import select
from samebits.program import Program
from samebits.serving import telemetry

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]

_LEADER = 0
_IDLE_TIMEOUT = timedelta(days=3650)  # how long a rank may wait for its next operation


@dataclass(frozen=True)
class Message:
    """What one rank is given for an operation: tensors on the host, and keyword arguments that JSON can hold."""

    tensors: Tensors = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reply:
    """One rank's part of an operation's result, or the reason that it gave the operation up."""

    tensors: Tensors = field(default_factory=dict)
    refusal: SamebitsError | None = None
    peer_failed: bool = False  # it gave up only because another rank did


class _Packet(NamedTuple):
    """What travels between two ranks. From rank 0, an empty header means that there is no more work."""

    header: dict[str, Any]
    tensors: Tensors


class Worker:
    """What each rank does. An operation is a method `name(tensors, **arguments)`, which may return tensors."""

    program: Program
    lockstep: Lockstep

    def ping(self, tensors: Tensors) -> None:
        """Do nothing: the exchange itself shows that every rank is there."""

    def recover(self, operation: str) -> None:
        """Free what an operation that was given up has left behind."""
        self.release_memory({})

    def release_memory(self, tensors: Tensors) -> None:
        """Give the device back the memory that torch keeps for later."""
        gc.collect()
        torch.cuda.empty_cache()


WorkerT = TypeVar("WorkerT", bound=Worker)


class Ranks(Generic[WorkerT]):
    """All ranks, as one of them sees them. `engine` is this rank's worker.

    Rank 0 calls `all` or `each`, and every other rank calls `follow`. If an operation stands still for `hang_seconds`,
    the watchdog ends the process.
    """

    def __init__(self, engine: WorkerT, hang_seconds: float) -> None:
        self.engine = engine
        self.count = dist.get_world_size()
        engine.lockstep.start_watchdog(hang_seconds)
        self._group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        # One thread, first come first served. A session queues one micro-batch at a time, so sessions take turns.
        self.thread = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="engine",
            initializer=select,  # the current GPU is a setting of each thread
            initargs=(engine.program.kernels.device,),
        )

    async def all(self, operation: str, tensors: Tensors | None = None, **arguments: Any) -> Tensors:
        """Run an operation with the same message on every rank, and return their replies merged into one."""
        message = Message(tensors or {}, arguments)
        merged: Tensors = {}
        for reply in await self.each(operation, [message] * self.count):
            merged.update(reply)
        return merged

    async def each(self, operation: str, messages: Sequence[Message]) -> list[Tensors]:
        """Run an operation with one message for each rank, and return one reply from each."""
        return await self.here(self.lead, operation, messages)

    async def here(self, job: Callable[..., T], *arguments: Any) -> T:
        """Run a function on rank 0 alone, between operations."""
        return await asyncio.get_running_loop().run_in_executor(self.thread, job, *arguments)

    async def dismiss(self) -> None:
        """Tell the other ranks to return from `follow`."""
        for rank in range(1, self.count):
            await self.here(self._send, rank, _Packet(header={}, tensors={}))

    def lead(self, operation: str, messages: Sequence[Message]) -> list[Tensors]:
        """Do as `each` does, but block. Call it only on `thread`."""
        try:
            with self.engine.lockstep.watched(), telemetry.STEP_SECONDS.labels(operation).time():
                for rank, message in enumerate(messages[1:], start=1):
                    header = {"operation": operation, "arguments": message.arguments}
                    self._send(rank, _Packet(header, message.tensors))
                replies = [self._run_operation(operation, messages[_LEADER])]
                replies += [self._receive_reply(rank) for rank in range(1, self.count)]
        except Exception as error:
            # A lone rank survives a bug, unless that has broken CUDA for good. Several are now out of step.
            if self.count == 1 and not isinstance(error, torch.AcceleratorError):
                raise
            give_up("the ranks cannot go on", with_traceback=True)
        for reply in replies:
            if reply.refusal:
                raise reply.refusal
        if any(reply.peer_failed for reply in replies):
            raise PreconditionError("a rank gave this call up, and its reason was lost")
        return [reply.tensors for reply in replies]

    def follow(self) -> None:
        """Run rank 0's operations until it dismisses this rank.

        Rank 0 pings when it is idle. So after its first word silence is a fault, and the watchdog covers the wait too.
        """
        try:
            packet = self._receive(_LEADER)
            while packet.header:
                with self.engine.lockstep.watched():
                    message = Message(packet.tensors, packet.header["arguments"])
                    self._send_reply(self._run_operation(packet.header["operation"], message))
                    packet = self._receive(_LEADER)
        except Exception:
            give_up("the ranks are out of step", with_traceback=True)

    def _run_operation(self, operation: str, message: Message) -> _Reply:
        """Do this rank's part. If any rank refuses, all give the operation up, and that one says why."""
        lockstep = self.engine.lockstep
        try:
            method = getattr(self.engine, operation)
            tensors = method(message.tensors, **message.arguments)
            lockstep.agree()
            return _Reply(tensors or {})
        except PeerFailedError:
            reply = _Reply(peer_failed=True)
        except Exception as error:
            refusal = errors.explained(error)
            if refusal is None:
                raise
            reply = _Reply(refusal=refusal.with_traceback(None))  # its frames hold the operation's memory
        lockstep.abandon()
        self.engine.recover(operation)
        return reply

    def _send_reply(self, reply: _Reply) -> None:
        header: dict[str, Any] = {"peer_failed": reply.peer_failed}
        if reply.refusal:
            header["error"] = type(reply.refusal).__name__
            header["message"] = str(reply.refusal)
        self._send(_LEADER, _Packet(header, reply.tensors))

    def _receive_reply(self, rank: int) -> _Reply:
        header, tensors = self._receive(rank)
        if "error" not in header:
            return _Reply(tensors, peer_failed=header["peer_failed"])
        error_class = getattr(errors, header["error"], PreconditionError)
        return _Reply(refusal=error_class(f"rank {rank}: {header['message']}"))

    def _send(self, rank: int, packet: _Packet) -> None:
        """Send the sizes of the header and of the tensors, and then the bytes of both."""
        header_bytes = json.dumps(packet.header).encode()
        # safetensors takes neither strided tensors nor ones that share memory.
        tensor_bytes = safetensors.torch.save(
            {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in packet.tensors.items()}
        )
        sizes = torch.tensor([len(header_bytes), len(tensor_bytes)])
        payload = bytearray().join([header_bytes, tensor_bytes])
        dist.send(sizes, dst=rank, group=self._group)
        dist.send(torch.frombuffer(payload, dtype=torch.uint8), dst=rank, group=self._group)

    def _receive(self, rank: int) -> _Packet:
        sizes = torch.empty(2, dtype=torch.int64)
        dist.recv(sizes, src=rank, group=self._group)
        header_size, tensors_size = sizes.tolist()
        payload = torch.empty(header_size + tensors_size, dtype=torch.uint8)
        dist.recv(payload, src=rank, group=self._group)
        header_bytes = payload[:header_size].numpy().tobytes()
        tensor_bytes = payload[header_size:].numpy().tobytes()
        return _Packet(header=json.loads(header_bytes), tensors=safetensors.torch.load(tensor_bytes))
