"""Parallelism, applied to a model from outside."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from samebits.program import Program

T = TypeVar("T")


class ShardedModel(nn.Module):
    """FSDP2 shards the base weights and only ever gathers them: they are frozen, and factors live outside it."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.model = program.model
        mesh = init_device_mesh(program.kernels.device.type, (dist.get_world_size(),))
        self.recomputes = False  # whether a layer's activations are made again in the backward pass, not kept
        for layer in self.model.layers:
            layer.forward = partial(self._run_layer, layer.forward)
            fully_shard(layer, mesh=mesh)
        fully_shard(self, mesh=mesh)
        program.load(dist.get_rank())
        if mesh.size() == 1:
            self._stay_gathered()

    def _stay_gathered(self) -> None:
        """A lone rank's shard is the whole, which FSDP2 would still copy twice a step. Gather once, and free it."""
        unit: Any
        for unit in (*self.model.layers, self):
            shards = [weight.to_local() for weight in unit.parameters() if hasattr(weight, "to_local")]
            unit.set_reshard_after_forward(False)
            unit.set_reshard_after_backward(False)
            unit.unshard()
            for shard in shards:
                shard.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def _run_layer(self, forward: Callable[..., T], *inputs: object) -> T:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)
        return forward(*inputs)

    def forward(self, job: Callable[[], T]) -> T:
        """Run a job that calls the model once. The embedding and the head are whole only in here."""
        return job()
