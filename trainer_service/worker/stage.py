"""This rank's part of the model: its pipeline stage's layers, with every kind of parallelism applied from outside."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from samebits.batch import Batch
from samebits.distributed.group import cut
from samebits.distributed.lockstep import Lockstep, give_up
from samebits.errors import InvalidInputError
from samebits.models.base import LanguageModel
from samebits.program import Program
from trainer_service.parallel import context, expert_parallel
from trainer_service.parallel.groups import Groups


def _keep_own_part(model: LanguageModel, groups: Groups) -> None:
    """Remove the other stages' layers, and the other shards of the LM head."""
    pipeline = groups.pipeline
    head = groups.head
    if pipeline.size > len(model.layers):
        raise InvalidInputError(f"--pp {pipeline.size} is impossible: the model has {len(model.layers)} layers")
    if head.size > model.vocabulary:
        raise InvalidInputError(f"--head-shards {head.size} is impossible: the model has {model.vocabulary} tokens")
    if not (pipeline.alone and head.alone):
        model.untie()
    model.layers = model.layers[cut(pipeline.own(len(model.layers)))]
    model.lm_head.narrow([head.own(model.vocabulary)])
    if not groups.is_first_stage:
        model.embed_tokens = None
    if not groups.is_last_stage:
        del model.norm
        del model.lm_head


class _AgreedAllGather(DefaultAllGather):
    """FSDP2's all-gather, which first checks that no rank of the stage has failed and so would never join it."""

    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__()
        self._lockstep = lockstep

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._lockstep.agree_in_stage()
        return super().__call__(*args, **kwargs)


class Stage(nn.Module):
    """One pipeline stage, with its base weights sharded by FSDP2.

    FSDP2 only ever all-gathers here. The base weights are frozen, and the sessions' weights live outside it.
    """

    def __init__(self, program: Program, groups: Groups, lockstep: Lockstep) -> None:
        """Cut the program's model down to this rank's part, in place, and load its weights."""
        super().__init__()
        self.model = program.model
        self.recomputes = False  # whether the backward pass recomputes each layer's activations, to save memory
        self._groups = groups
        self._lockstep = lockstep

        _keep_own_part(self.model, groups)
        context.share_rows(self.model, groups.context)
        self._shard(program.kernels.device.type)
        program.load(groups.world)
        if groups.stage.size == 1:
            self._stay_gathered()

    def _shard(self, device_type: str) -> None:
        """Apply expert parallelism, and then FSDP2 with one unit for each layer and one for the rest."""
        groups = self._groups
        stage_mesh = init_device_mesh(
            device_type, (groups.pipeline.size, groups.stage.size), mesh_dim_names=("pipe", "stage")
        )["stage"]

        # FSDP2 would mix up weights that differ from rank to rank, so those stay out of the stage's units.
        rank_local: set[nn.Parameter] = set()
        if groups.is_last_stage and not groups.head.alone:
            rank_local.add(self.model.lm_head.weight)
        expert_layers = expert_parallel.share_experts(self.model, groups.experts)
        if groups.expert_replicas.alone:
            for experts in expert_layers:
                rank_local.update(experts.parameters())
        elif expert_layers:
            mesh_shape = (groups.pipeline.size, groups.expert_replicas.size, groups.experts.size)
            mesh = init_device_mesh(device_type, mesh_shape, mesh_dim_names=("pipe", "replicas", "experts"))
            replica_mesh = mesh["replicas"]
            for experts in expert_layers:
                self._make_unit(experts, replica_mesh, ignored=None)

        for layer in self.model.layers:
            layer.forward = partial(self._run_layer, layer.forward)
            self._make_unit(layer, stage_mesh, ignored=rank_local)
        self._make_unit(self, stage_mesh, ignored=rank_local)

    def _make_unit(self, module: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter] | None) -> None:
        unit = fully_shard(module, mesh=mesh, ignored_params=ignored)
        unit.set_custom_all_gather(_AgreedAllGather(self._lockstep))

    def _stay_gathered(self) -> None:
        """Gather each unit once, and free its shards.

        A lone rank's shard is the whole weight, which FSDP2 would still copy twice a step.
        """
        for module in (*self.model.layers, self):
            shards = [weight.to_local() for weight in module.parameters() if isinstance(weight, DTensor)]
            unit = cast(FSDPModule, module)
            unit.set_reshard_after_forward(reshard_after_forward=False)
            unit.set_reshard_after_backward(reshard_after_backward=False)
            unit.unshard()
            for shard in shards:
                shard.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def _run_layer(self, forward: Callable[..., tuple[Tensor, ...]], *inputs: object) -> tuple[Tensor, ...]:
        """Run one layer, and show the watchdog progress in both passes."""
        self._lockstep.tick()
        if self.recomputes and torch.is_grad_enabled():
            *state, batch = inputs
            kept_state = self.model.compact(tuple(state))
            lora = cast(Batch, batch).lora
            outputs = checkpoint(
                forward,
                *kept_state,
                batch,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (nullcontext(), self.model.reading(lora)),  # The second run is outside `forward`.
            )
        else:
            outputs = forward(*inputs)
        if outputs[-1].requires_grad:
            outputs[-1].register_hook(self._lockstep.tick)
        return outputs

    def reset(self) -> None:
        """Make FSDP2 forget a pass that was cut short."""
        if self._groups.stage.size == 1:  # A lone rank gathers nothing, so nothing depends on where the pass ended.
            return
        reset_fsdp = getattr(self, "reset_iter_state", None)
        if reset_fsdp is None:
            give_up("this version of torch cannot reset FSDP2 after a failed call")
        else:
            reset_fsdp()

    def forward(self, batch: Batch, received: Sequence[Tensor], finish: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        """Run the stage on the activations `received` from the previous one, and return those for the next.

        The last stage returns `finish` of the final hidden states [tokens, hidden] instead. That must run in here,
        since FSDP2 has the LM head gathered only during this call.
        """
        model = self.model
        if self.recomputes:
            batch.kept_attention = {}
        with model.reading(batch.lora):  # Only from here on, since FSDP2's first hook looks for its own parameters.
            state = model.begin(batch) if self._groups.is_first_stage else model.enter(received, batch)
            state = model.through_layers(state, batch)
            if self._groups.is_last_stage:
                return [finish(model.end(state, batch))]
            return model.leave(state, batch)
