"""Parallelism, applied to a model from outside."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.utils.checkpoint import checkpoint

from samebits.program import Program
from trainer_service.lockstep import Lockstep, give_up

T = TypeVar("T")


class _AgreedGather(DefaultAllGather):
    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__()
        self._lockstep = lockstep

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._lockstep.agree()
        return super().__call__(*args, **kwargs)


class ShardedModel(nn.Module):
    """FSDP2 shards the base weights and only ever gathers them: they are frozen, and factors live outside it."""

    def __init__(self, program: Program, lockstep: Lockstep) -> None:
        super().__init__()
        self.model, self._lockstep = program.model, lockstep
        mesh = init_device_mesh(program.kernels.device.type, (dist.get_world_size(),))
        self.recomputes = False  # whether a layer's activations are made again in the backward pass, not kept
        for layer in self.model.layers:
            layer.forward = partial(self._run_layer, layer.forward)
            fully_shard(layer, mesh=mesh).set_custom_all_gather(_AgreedGather(lockstep))
        fully_shard(self, mesh=mesh).set_custom_all_gather(_AgreedGather(lockstep))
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

    def _run_layer(self, forward: Callable[..., tuple[Tensor, ...]], *inputs: object) -> tuple[Tensor, ...]:
        self._lockstep.tick()
        if self.recomputes and torch.is_grad_enabled():
            outputs = checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)
        else:
            outputs = forward(*inputs)
        if outputs[-1].requires_grad:
            outputs[-1].register_hook(self._lockstep.tick)
        return outputs

    def reset(self: Any) -> None:
        """Forget a pass that was cut short. A lone rank gathers nothing, so nothing depends on where that was."""
        if dist.get_world_size() > 1:
            if not hasattr(self, "reset_iter_state"):
                give_up("this version of torch cannot reset FSDP2 after a failed call")
            self.reset_iter_state()

    def forward(self, job: Callable[[], T]) -> T:
        """Run a job that calls the model once. The embedding and the head are whole only in here."""
        return job()
