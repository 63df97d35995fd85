"""Parallelism, applied to a model from outside."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samebits.program import Program

T = TypeVar("T")


class ShardedModel(nn.Module):
    """FSDP2 shards the base weights and only ever gathers them: they are frozen, and factors live outside it."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.model = program.model
        mesh = init_device_mesh(program.kernels.device.type, (dist.get_world_size(),))
        for layer in self.model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(self, mesh=mesh)
        program.load(dist.get_rank())

    def forward(self, job: Callable[[], T]) -> T:
        """Run a job that calls the model once. The embedding and the head are whole only in here."""
        return job()
