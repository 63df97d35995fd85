"""Rank 0 asks, and all ranks act. Messages are JSON and safetensors over gloo: torch's object collectives pickle."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import safetensors.torch
import torch
import torch.distributed as dist

from samebits.errors import SamebitsError
from samebits.kernels import select
from trainer_service.data import Tensors
from trainer_service.engine import Engine

T = TypeVar("T")
_log = logging.getLogger(__name__)
_IDLE = timedelta(days=3650)  # how long a rank may wait for its next operation


@dataclass(frozen=True)
class Message:
    tensors: Tensors = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)


class Ranks:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.count = engine, dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=_IDLE)
        device = engine.program.kernels.device
        # One thread, first come first served. A session queues one micro-batch at a time, so sessions take turns.
        self._thread = ThreadPoolExecutor(1, "engine", select, (device,))

    def _send(self, rank: int, header: object, tensors: Tensors) -> None:
        parts = [json.dumps(header).encode(), safetensors.torch.save({name: x.clone() for name, x in tensors.items()})]
        dist.send(torch.tensor([len(part) for part in parts]), rank, self._group)
        dist.send(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), rank, self._group)

    def _receive(self, rank: int) -> tuple[Any, Tensors]:
        sizes = torch.empty(2, dtype=torch.int64)
        dist.recv(sizes, rank, self._group)
        buffer = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        dist.recv(buffer, rank, self._group)
        header, tensors = (part.numpy().tobytes() for part in buffer.split(sizes.tolist()))
        return json.loads(header), safetensors.torch.load(tensors)

    def follow(self) -> None:
        """The life of every rank but 0."""
        while True:
            (operation, arguments), tensors = self._receive(0)
            try:
                reply = getattr(self.engine, operation)(tensors, **arguments)
            except SamebitsError:  # raised by all ranks alike; rank 0 reports it
                reply = None
            self._send(0, None, reply or {})

    def _lead(self, operation: str, messages: Sequence[Message]) -> list[Tensors]:
        refusal = None
        try:
            for rank, message in enumerate(messages[1:], 1):
                self._send(rank, [operation, message.arguments], message.tensors)
            try:
                own = getattr(self.engine, operation)(messages[0].tensors, **messages[0].arguments)
            except SamebitsError as error:
                own, refusal = None, error
            replies = [own or {}, *(self._receive(rank)[1] for rank in range(1, self.count))]
        except Exception:
            if self.count == 1:
                raise
            _log.exception("the ranks are out of step, so the trainer stops")  # going on would hang in a collective
            os._exit(1)
        if refusal:
            raise refusal
        return replies

    async def here(self, job: Callable[..., T], *arguments: Any) -> T:
        """Run on rank 0 alone, between operations."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, *arguments)

    async def each(self, operation: str, messages: Sequence[Message]) -> list[Tensors]:
        """One message for each rank, and one reply from each."""
        return await self.here(self._lead, operation, messages)

    async def all(self, operation: str, tensors: Tensors | None = None, **arguments: Any) -> Tensors:
        """The same message for all ranks, and rank 0's reply."""
        return (await self.each(operation, [Message(tensors or {}, arguments)] * self.count))[0]
