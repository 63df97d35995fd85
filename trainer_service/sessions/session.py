"""A session as rank 0 sees it. The ranks hold its weights; this keeps the counts that span ranks and calls."""

import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property

from samebits.errors import ExhaustedError, InvalidInputError, PreconditionError, RestoredError, SamebitsError
from samebits.kernels.quantised import Matrix
from samebits.serving import telemetry
from samebits.serving.ranks import Ranks, Tensors
from samebits_client import AdamParams
from trainer_service.objectives import metrics
from trainer_service.objectives.losses import Loss
from trainer_service.parameters.config import EXPERTS, LM_HEAD, TRUNK, VALUE_HEAD, SessionConfig
from trainer_service.parameters.masters import master_shapes, trainable_keys
from trainer_service.parameters.optimizer import state_shapes
from trainer_service.parameters.shards import Shards
from trainer_service.sessions import datums, dispatch, provenance
from trainer_service.sessions.calls import CallQueue, Turn
from trainer_service.sessions.details import CheckpointDetails, SessionDetails
from trainer_service.sessions.export import Export, present_digest
from trainer_service.sessions.manifests import Labels
from trainer_service.sessions.records import DatumOutput, SessionInfo, WorkResult
from trainer_service.sessions.transfers import Transfers
from trainer_service.sessions.work import CheckedWork
from trainer_service.worker.engine import Engine

BASE_MODEL_DIGEST = ""
_FORWARD_THROUGHPUT = telemetry.Throughput("forward")
_FORWARD_BACKWARD_THROUGHPUT = telemetry.Throughput("forward_backward")
_PROMETHEUS_COUNTERS = {
    "sampled_tokens:sum": telemetry.COMPARED,
    "differing_tokens:sum": telemetry.DIFFERING,
    "differing_fresh_tokens:sum": telemetry.DIFFERING_FRESH,
    "stale_tokens:sum": telemetry.STALE,
    "other_program_tokens:sum": telemetry.OTHER_PROGRAM,
}


@dataclass
class _OpenBatch:
    """A batch that is under way. It may span several calls."""

    loss: Loss
    backward: bool
    datums: int = 0  # so far
    metrics: dict[str, float] = field(default_factory=dict)

    def is_continued_by(self, work: CheckedWork) -> bool:
        return (
            work.loss.name == self.loss.name
            and work.loss.option_values == self.loss.option_values
            and work.backward == self.backward
            and work.first_datum == self.datums
        )


class Session:
    """One set of trained weights with its optimizer. Its async methods run one at a time, through `calls`."""

    def __init__(self, session_id: str, config: SessionConfig, ranks: Ranks[Engine], details: SessionDetails) -> None:
        self.id = session_id
        self.config = config
        self.details = details
        self.calls = CallQueue()
        self.step = 0
        self.interrupted = False
        self.incarnation = secrets.token_hex(4)
        self.present_adapters: set[str] = set()  # the digests that are known to give the present weights' bits
        self._ranks = ranks
        self._last_used = time.monotonic()
        self._state_key: str | None = None  # under which the ranks hold its state; None until it is opened
        self._batch: _OpenBatch | None = None
        self._gradient_tokens: int | None = None  # what the next step divides by; None while there is no gradient

    def info(self) -> SessionInfo:
        return SessionInfo(
            session_id=self.id,
            config=self.config,
            step=self.step,
            interrupted=self.interrupted,
            incarnation=self.incarnation,
            details=self.details,
            last_used=time.time() - self.idle_seconds,
        )

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_used

    def mark_used(self) -> None:
        self._last_used = time.monotonic()

    def labels(self, checkpoint: CheckpointDetails) -> Labels:
        """Return the labels of a checkpoint that this session saves now."""
        return Labels(
            expires=None if checkpoint.ttl_seconds is None else time.time() + checkpoint.ttl_seconds,
            metadata=dict(checkpoint.metadata),
            session_name=self.details.name,
            session_metadata=dict(self.details.metadata),
            session_rank=self.config.rank,
        )

    def admit(self, incarnation: str) -> None:
        """Refuse a call that would be applied to a state other than the one that its caller believes in."""
        if self.interrupted or incarnation not in ("", self.incarnation):
            raise RestoredError(
                f"the trainer restarted, and the session {self.id} went back to a checkpoint. It is now at step"
                f" {self.step}: resume it, and go on from there",
                self.step,
            )

    async def open(
        self,
        source: Shards | Mapping[str, Matrix],
        step: int,
        *,
        with_optimizer: bool = False,
        save: Callable[[Transfers], Awaitable[None]] | None = None,
        new: bool = False,
    ) -> None:
        """Build a state from `source` beside the present one, let `save` write it, and only then switch to it.

        So a failure, for want of memory or of disk, leaves the session as it was, with its gradient.
        """
        program = self._ranks.engine.program
        wanted = state_shapes(self.config, program) if with_optimizer else master_shapes(self.config, program)
        available = source.pieces if isinstance(source, Shards) else source
        loaded = [name for name in wanted if name in available]

        key = secrets.token_hex(8)
        transfers = Transfers(self._ranks, key, self.config)
        await self._ranks.all("open", session=key, config=self.config.to_manifest(), new=new, awaited=loaded)
        try:
            if loaded:
                await transfers.load(source, keys=loaded)
            if save:
                await save(transfers)
        except BaseException:
            await self._ranks.all("close", session=key)
            raise

        await self.close()
        self._state_key = key
        self._batch = None
        self._gradient_tokens = None
        self.step = step
        if not loaded:
            self.present_adapters = {BASE_MODEL_DIGEST}  # Fresh weights change nothing yet.
            return
        self.present_adapters = set()
        # The session is open now, and the digest only serves a metric. torch runs out of memory in a RuntimeError.
        with contextlib.suppress(SamebitsError, MemoryError, RuntimeError):
            self.present_adapters = {await present_digest(self._ranks, key, self.config)}

    async def close(self) -> None:
        """Free the state that the ranks hold."""
        if self._state_key is not None:
            await self._ranks.all("close", session=self._state_key)

    async def run(self, work: CheckedWork, turn: Turn) -> WorkResult:
        """Run one call of a batch. The batch's gradient counts only once its last call has succeeded."""
        parts = self._reached_parts(work)
        batch = await self._batch_of(work)
        try:
            outputs = await self._run_micro_batches(work, batch, turn)
            batch.datums += len(work.datums)
            if work.backward and not work.more:
                await self._commit(batch, parts)
        except BaseException:
            await self._drop_batch()
            raise
        if not work.more:
            await self._drop_batch()
        return WorkResult(
            outputs=outputs, metrics=metrics.with_means(batch.metrics), program_mismatch=work.program_mismatch
        )

    async def optim_step(self, adam: AdamParams) -> dict[str, float]:
        """Apply the committed gradient, if there is one, and return the step's metrics."""
        await self._drop_batch()
        tokens = self._gradient_tokens
        if tokens is None:
            return {"grad_norm": 0.0, "tokens": 0, "step": self.step}

        self._gradient_tokens = None
        try:
            reply = await self._ranks.all("step", session=self._state_key, adam=asdict(adam), tokens=tokens)
        except ExhaustedError:
            self._gradient_tokens = tokens  # The ranks still have the gradient.
            raise
        self.step += 1
        self.present_adapters = set()
        return {"grad_norm": reply["norm"].item(), "tokens": tokens, "step": self.step}

    async def export(self) -> Export:
        """Begin to export the rounded weights, and remember their digest as that of the present weights."""
        assert self._state_key is not None
        export = await Export.of(self._ranks, self._state_key, self.config)
        self.present_adapters.add(export.digest)
        return export

    def transfers(self) -> Transfers:
        """Return what saves the float32 masters and the optimizer's state."""
        assert self._state_key is not None
        return Transfers(self._ranks, self._state_key, self.config)

    @cached_property
    def _trainable_parts(self) -> set[str]:
        """This is not found before it is needed, since an interrupted session may have been made for another model."""
        return set(trainable_keys(self.config, self._ranks.engine.program))

    def _reached_parts(self, work: CheckedWork) -> list[str]:
        """Check that this session can run the loss, and return the trainable parts that its gradient reaches."""
        name = work.loss.name
        objective = work.loss.objective
        if objective.critic and not self.config.value_head:
            raise PreconditionError(f"{name} needs a session made with value_head")
        if objective.critic and work.include_entropy:
            raise InvalidInputError(f"{name} does not run the LM head, so it has no entropy")
        if work.backward and not objective.trains:
            raise InvalidInputError(f"{name} has no gradient; use Forward")
        head = VALUE_HEAD if objective.critic else LM_HEAD
        parts = [part for part in (TRUNK, EXPERTS, head) if part in self._trainable_parts]
        if work.backward and not parts:
            raise PreconditionError(f"{name} reaches none of this session's trainable weights")
        return parts

    async def _batch_of(self, work: CheckedWork) -> _OpenBatch:
        """Begin a batch, or return the one that this call continues."""
        if work.first_datum == 0:
            await self._drop_batch()
            self._batch = _OpenBatch(loss=work.loss, backward=work.backward)
        if self._batch is None or not self._batch.is_continued_by(work):
            raise PreconditionError(
                f"first_datum is {work.first_datum}, but no such batch is under way; send it again whole"
            )
        return self._batch

    async def _drop_batch(self) -> None:
        """Forget the batch that is under way, and the gradient that it has staged."""
        batch = self._batch
        self._batch = None
        if batch and batch.backward:
            await self._ranks.all("discard", session=self._state_key)

    async def _commit(self, batch: _OpenBatch, parts: list[str]) -> None:
        """Add the batch's staged gradient to the session's, unless none of its tokens counted."""
        tokens = int(batch.metrics["tokens:sum"])
        if not tokens:
            return
        is_divided = batch.loss.objective.divided
        await self._ranks.all(
            "commit", session=self._state_key, parts=parts, divided=is_divided and self.config.token_mean
        )
        self._batch = None
        self._gradient_tokens = self._gradient_tokens or 0
        if is_divided:
            self._gradient_tokens += tokens

    async def _run_micro_batches(self, work: CheckedWork, batch: _OpenBatch, turn: Turn) -> list[DatumOutput]:
        """Return each datum's outputs, and add the metrics to the batch's."""
        arguments = {
            "session": self._state_key,
            "loss": work.loss.name,
            "loss_options": work.loss.option_values,
            "include_entropy": work.include_entropy,
        }
        throughput = _FORWARD_BACKWARD_THROUGHPUT if work.backward else _FORWARD_THROUGHPUT
        outputs: dict[int, Tensors] = {}
        turn.stop_if_abandoned()
        # A LoRA gradient has the same bits on any number of ranks, so they may not change how it is packed.
        spread = not work.backward or bool(self.config.components)
        results = dispatch.run(
            self._ranks,
            "run",
            datums=work.datums,
            has_gradient=work.has_gradient,
            arguments=arguments,
            spread=spread,
        )
        async for result in results:
            turn.stop_if_abandoned()
            throughput.add(sum(len(work.datums[index]["input_tokens"]) for index in result.outputs))
            if not work.loss.objective.critic:
                for index, output in result.outputs.items():
                    counts = provenance.count(work.datums[index], work.provenances[index], output)
                    metrics.merge(result.metrics, counts)
            for name, counter in _PROMETHEUS_COUNTERS.items():
                counter.inc(result.metrics.get(name, 0))
            metrics.merge(batch.metrics, result.metrics)
            outputs |= result.outputs
        return [_datum_output(work, index, outputs[index]) for index in range(len(work.datums))]


def _datum_output(work: CheckedWork, index: int, outputs: Tensors) -> DatumOutput:
    arrays = {name: x.numpy() for name, x in outputs.items()}
    return DatumOutput(
        logprobs=None if work.loss.objective.critic else datums.target_logprobs(work.datums[index], outputs),
        state_values=arrays.get("state_values"),
        entropy=arrays.get("entropy"),
        staleness=work.provenances[index].datum_staleness,
    )
