"""Packs a call's datums into the planned micro-batches, deals those out to the ranks, and sorts the replies by datum.

The ranks get one pipeline step at a time, and other sessions' steps run in between. So a long call starves no one.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from samebits.adapters import Version
from samebits.serving.ranks import Message, Ranks, Tensors
from samebits.serving.shared_versions import share
from trainer_service.objectives import metrics
from trainer_service.sessions import planning
from trainer_service.sessions.planning import PlannedMicroBatch
from trainer_service.worker import packing
from trainer_service.worker.engine import Engine


@dataclass(frozen=True)
class MicroBatchResult:
    outputs: dict[int, Tensors]  # by the datum's index in the call
    metrics: dict[str, float]


async def run(
    ranks: Ranks[Engine],
    operation: str,
    *,
    datums: Sequence[Tensors],
    has_gradient: Sequence[bool],
    arguments: Mapping[str, object],
    spread: bool = True,
    version: Version | None = None,
) -> AsyncIterator[MicroBatchResult]:
    """Run an operation of the engine over all the datums, and yield each micro-batch's result.

    Every rank gets the `arguments`, the micro-batches of its data-parallel index, and access to the `version`.
    `planning.plan` describes `spread`. The results come in the order of the plan.
    """
    layout = ranks.engine.layout
    lengths = [len(datum["input_tokens"]) for datum in datums]
    filler = packing.filler(datums[0])

    def lead(messages: Sequence[Message]) -> list[Tensors]:
        if version:  # In one job with the step, so that no other call's version can displace it.
            share(ranks, version)
        return ranks.lead(operation, messages)

    steps = planning.plan(
        datums,
        has_gradient=has_gradient,
        layout=layout,
        token_budget=ranks.engine.token_budget,
        device=ranks.engine.program.kernels.device.type,
        spread=spread,
    )
    for step in steps:
        micro_batches = [_join(datums, planned, filler=filler, multiple=layout.cp) for planned in step.micro_batches]
        step_arguments = {**arguments, "backward": step.backward, "recompute": step.recompute}

        tensors = [packing.bundle(micro_batches[dp_rank :: layout.dp]) for dp_rank in range(layout.dp)]
        messages = [Message(tensors[layout.dp_rank(rank)], step_arguments) for rank in range(ranks.count)]
        replies = await ranks.here(lead, messages)

        by_replica: list[list[dict[int, Tensors]]] = [[] for _ in range(layout.dp)]
        for rank, reply in enumerate(replies):
            by_replica[layout.dp_rank(rank)].append(packing.unbundle(reply))
        for number, planned in enumerate(step.micro_batches):
            position, dp_rank = divmod(number, layout.dp)
            if planned.indices:
                yield _result([reply.get(position, {}) for reply in by_replica[dp_rank]], planned, lengths)


def _join(datums: Sequence[Tensors], planned: PlannedMicroBatch, *, filler: Tensors, multiple: int) -> Tensors:
    """Pack the planned datums, with filler tokens up to a positive multiple of `multiple`."""
    padding = -planned.rows % multiple if planned.rows else multiple
    micro_batch = packing.join([datums[index] for index in planned.indices] + [filler] * padding)
    if any(planned.shared_lengths):
        micro_batch["shared_lengths"] = torch.tensor(planned.shared_lengths)
    return micro_batch


def _result(replies: Sequence[Tensors], planned: PlannedMicroBatch, lengths: Sequence[int]) -> MicroBatchResult:
    """Merge the ranks' replies about one micro-batch, and cut its outputs into its datums'."""
    indices = planned.indices
    result = MicroBatchResult(
        outputs={index: {} for index in indices}, metrics={"shared_tokens:sum": sum(planned.shared_lengths)}
    )
    own_lengths = [lengths[index] for index in indices]
    for reply in replies:
        for name, x in reply.items():
            if metrics.is_metric(name):
                metrics.merge(result.metrics, {name: x.item()})
                continue
            without_filler = x[: sum(own_lengths)]
            for index, output in zip(indices, without_filler.split(own_lengths), strict=True):
                result.outputs[index][name] = output
    return result
