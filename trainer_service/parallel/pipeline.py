"""Pipeline parallelism: one stage's part in a pipeline step, on torch's 1F1B schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from samebits.distributed.group import Group
from samebits.distributed.lockstep import Lockstep, PeerFailedError
from samebits.errors import explained
from samebits.models.base import Boundary

# Runs this stage's layers: from a micro-batch's index and the previous stage's activations, to the next stage's.
StageForward = Callable[[int, Sequence[Tensor]], Sequence[Tensor]]


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    other_dimensions = (0, 0) * (x.dim() - 1)
    return functional.pad(x, (*other_dimensions, 0, rows - len(x)))


class _ScheduledStage(nn.Module):
    """The stage as the schedule sees it. It pads the activations, since a schedule's shapes are fixed.

    After a failure it goes on with zeros: the other stages wait for its messages, and hear of it only at the end.
    """

    def __init__(
        self,
        stage_forward: StageForward,
        *,
        rows: Sequence[int],
        is_first: bool,
        zero_outputs: Sequence[Tensor],
        lockstep: Lockstep,
        after_backward: Callable[[], None] | None,
    ) -> None:
        super().__init__()
        self._stage_forward = stage_forward
        self._rows = rows
        self._is_first = is_first
        self._zero_outputs = zero_outputs
        self._lockstep = lockstep
        self.after_backward = after_backward
        self.failure: Exception | None = None

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Keep an error that the call can be refused with, such as a lack of memory, until the schedule has ended."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, PeerFailedError) or explained(error)):
                raise
            self.failure = error
            self._lockstep.tell_stage()

    def run(self, index: int, padded_inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run one micro-batch forward, and return its padded outputs."""
        if self.failure is None:
            with self.deferring_failure():
                inputs = [x[: self._rows[index]] for x in padded_inputs]
                outputs = self._stage_forward(index, inputs)
                return [_pad_rows(x, len(zeros)) for x, zeros in zip(outputs, self._zero_outputs, strict=True)]
        return list(self._zero_outputs)

    def forward(self, *inputs: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        if self._is_first:
            inputs = ()  # The schedule insists on an input, but the first stage reads its tokens from the batch.
        if not torch.is_grad_enabled():
            return tuple(self.run(int(index), inputs))
        anchor = torch.empty(0, requires_grad=True)  # It makes autograd call `backward` even with no inputs.
        return _SeparateGraph.apply(self, int(index), anchor, *inputs)


class _SeparateGraph(Function):
    """Keeps the stage's graph out of the schedule's, so that a failure in its backward pass can be deferred too."""

    @staticmethod
    def forward(ctx: Any, stage: _ScheduledStage, index: int, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        with torch.enable_grad():
            outputs = stage.run(index, leaves)
        ctx.graph = stage, leaves, outputs
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stage, leaves, outputs = ctx.graph
        ctx.graph = None  # The activations are freed when this returns.
        roots = [x for x in outputs if x.requires_grad]
        root_grads = [grad for x, grad in zip(outputs, grads, strict=True) if x.requires_grad]
        if roots and stage.failure is None:
            with stage.deferring_failure():
                torch.autograd.backward(roots, root_grads)
                if stage.after_backward:
                    stage.after_backward()
        input_grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        return None, None, None, *input_grads


def _examples(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Describe a stage's inputs or outputs. Without that, torch would infer the shapes and send them as pickles."""
    with_gradients = torch.is_grad_enabled()
    return tuple(x.detach().requires_grad_(with_gradients and x.is_floating_point()) for x in tensors)


def _loss_of(outputs: Sequence[Tensor], target: Tensor) -> Tensor:
    """The last stage's only output is the loss already."""
    return outputs[0].sum()


def run(
    stage_forward: StageForward,
    rows: Sequence[int],
    boundary: Boundary,
    group: Group,
    lockstep: Lockstep,
    device: torch.device,
    after_backward: Callable[[], None] | None = None,
) -> None:
    """Run some micro-batches through this rank's stage, and backward too if gradients are enabled.

    `rows` has each micro-batch's number of rows, and there must be at least as many micro-batches as stages.
    `boundary` has the shape and dtype of one row of each activation that crosses between stages.
    On the last stage, `stage_forward` returns the loss, as float64 [1].
    `after_backward` is called after each micro-batch's backward pass, in their order.
    """
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # It is slow to import.

    is_first = group.rank == 0
    is_last = group.rank == group.size - 1
    activations = [torch.zeros(max(rows), *shape, dtype=dtype, device=device) for shape, dtype in boundary]
    zero_outputs = [torch.zeros(1, dtype=torch.float64, device=device)] if is_last else activations
    stage = _ScheduledStage(
        stage_forward,
        rows=rows,
        is_first=is_first,
        zero_outputs=zero_outputs,
        lockstep=lockstep,
        after_backward=after_backward,
    )

    # The schedule splits these, and so tells the stage which micro-batch is next.
    indices = torch.arange(len(rows))
    torch_stage = PipelineStage(
        stage,
        stage_index=group.rank,
        num_stages=group.size,
        device=device,
        input_args=_examples([indices[:1]] if is_first else activations),
        output_args=_examples(zero_outputs),
        group=group.process,
    )
    schedule = Schedule1F1B(
        torch_stage,
        n_microbatches=len(rows),
        loss_fn=_loss_of if torch.is_grad_enabled() else None,
        scale_grads=False,  # The optimizer step divides, once, by the token count.
    )
    lockstep.agree()
    if is_first:
        schedule.step(indices, index=indices, target=indices, return_outputs=False)
    else:
        schedule.step(index=indices, target=indices, return_outputs=False)

    if stage.failure:
        try:
            raise stage.failure
        finally:
            stage.failure = None  # Its traceback holds the activations.
