"""What each rank of a trainer does when rank 0 asks."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from samebits.batch import TOKEN_BUDGETS
from samebits.distributed.group import Group, cut
from samebits.distributed.lockstep import Lockstep
from samebits.errors import InvalidInputError, PreconditionError
from samebits.kernels.records import LoraTerm
from samebits.loading.checkpoint import Checkpoint
from samebits.models.components import ALL
from samebits.program import Program
from samebits.runtime.threads import fixed_blocks
from samebits.serving import telemetry
from samebits.serving.ranks import Tensors
from samebits.serving.shared_versions import VersionWorker
from samebits_client import AdamParams
from trainer_service.objectives.losses import Loss
from trainer_service.parallel import pipeline
from trainer_service.parallel.groups import Groups
from trainer_service.parallel.layout import Layout
from trainer_service.parameters import exports, shards
from trainer_service.parameters.config import SessionConfig, part_of
from trainer_service.parameters.full_weights import SessionWeights
from trainer_service.parameters.lora import SessionLora
from trainer_service.parameters.masters import Masters
from trainer_service.parameters.optimizer import Optimizer, replicas_of, state_shapes
from trainer_service.parameters.shards import Checksum, Extent, Span
from trainer_service.worker import packing
from trainer_service.worker.held_state import HeldState
from trainer_service.worker.micro_batch import MicroBatch, Task
from trainer_service.worker.stage import Stage

_FILE_OPERATIONS = ("write_state", "read_state", "hash_shard")

# JSON turns a named tuple into a list.
_JsonSpan = tuple[str, int, int]
_JsonExtent = tuple[str, int, int]
_JsonPiece = tuple[str, int, int]


@dataclass(frozen=True)
class _SessionShard:
    """This rank's part of a session."""

    masters: Masters
    optimizer: Optimizer
    state: HeldState  # the tensors of both


def _digest_reply(checksum: Checksum) -> Tensors:
    return {"digest": torch.tensor(list(checksum.digest()), dtype=torch.uint8)}


def _load_teacher_head(name: str, *, model: str, program: Program, rows: range) -> Tensor:
    """Read these rows of a teacher's LM head, as bf16 [rows, the teacher's hidden size]."""
    checkpoint = Checkpoint(model, head_only=True)
    teacher = checkpoint.build(torch.device("meta"))
    if teacher.vocabulary != program.model.vocabulary:
        raise InvalidInputError(
            f"the teacher {name} has {teacher.vocabulary} tokens, but the model has {program.model.vocabulary}"
        )
    return checkpoint.head_weight(teacher, cut(rows)).to(program.kernels.device, torch.bfloat16)


class Engine(VersionWorker):
    """One rank's part of the model and of every session.

    Each public method but `recover` is an operation, which `Ranks` runs on all ranks at once. It takes a message's
    tensors and its JSON arguments. `session` is the key under which a session's state was opened.
    """

    def __init__(self, program: Program, layout: Layout, teachers: Mapping[str, str], token_budget: int | None) -> None:
        """Load this rank's part of the program's model, and of each teacher's LM head."""
        super().__init__()
        self.program = program
        self.layout = layout
        self.lockstep = Lockstep(layout.pp)
        self.token_budget = token_budget or TOKEN_BUDGETS[program.kernels.device.type]
        self._groups = Groups.of(layout, self.lockstep)

        head_rows = self._groups.head.own(program.model.vocabulary) if self._groups.is_last_stage else range(0)
        self.teachers = {
            name: _load_teacher_head(name, model=model, program=program, rows=head_rows)
            for name, model in teachers.items()
        }
        self._stage = Stage(program, self._groups, self.lockstep)
        program.kernels.warm_up()
        self._sessions: dict[str, _SessionShard] = {}
        telemetry.SESSIONS.set_function(lambda: len(self._sessions))

    def open(
        self, tensors: Tensors, *, session: str, config: Mapping[str, object], new: bool, awaited: Sequence[str] = ()
    ) -> None:
        """Start a session afresh, but for the `awaited` tensors, which `read_state` will fill.

        One that is not `new` resumes or loads a checkpoint. It was here first, so no other session can keep it out.
        """
        session_config = SessionConfig.from_manifest(config)
        if new:
            self._check_room_for(session_config)
        shapes = state_shapes(session_config, self.program)
        zero = torch.zeros((), device=self.program.kernels.device)
        blanks = {key: zero.expand(shapes[key]) for key in awaited}
        masters = self._new_masters(session_config, blanks)
        optimizer = Optimizer(masters, self._groups)
        state = HeldState(masters.masters | optimizer.state(), shapes, first_rows=optimizer.first_rows())
        shard = _SessionShard(masters, optimizer, state)
        self.lockstep.agree()  # The session exists on all ranks or on none.
        self._sessions[session] = shard

    def close(self, tensors: Tensors, *, session: str) -> None:
        """Free a session's memory."""
        del self._sessions[session]

    def run(
        self,
        tensors: Tensors,
        *,
        session: str,
        loss: str,
        loss_options: Mapping[str, object],
        backward: bool,
        include_entropy: bool,
        recompute: bool,
    ) -> Tensors:
        """Run bundled micro-batches under a session's weights. With `backward`, stage their gradient."""
        shard = self._fresh(session)
        masters = shard.masters
        task = Task(
            lora=masters.lora,
            loss=Loss.checked(loss, loss_options),
            value_head=masters.values if masters.config.value_head else None,
            include_entropy=include_entropy,
        )
        after_backward = shard.optimizer.add_micro_batch if backward else None
        return self._pipeline_step(tensors, task, after_backward=after_backward, recompute=recompute)

    def score(
        self,
        tensors: Tensors,
        *,
        adapter: str,
        include_hidden_states: bool,
        backward: bool,
        recompute: bool,
    ) -> Tensors:
        """Run bundled micro-batches under an adapter that belongs to no session, or under the base model.

        `adapter` is the digest of the version that was just shared, or empty.
        """
        lora: Mapping[str, LoraTerm] = {}
        if adapter:
            lora = self.version(adapter).matmuls(self.program.model, self.program.kernels.device)
        task = Task(lora, Loss.checked("cross_entropy", {}), include_hidden_states=include_hidden_states)
        assert not backward, "these weights are not trained"
        return self._pipeline_step(tensors, task, after_backward=None, recompute=recompute)

    def commit(self, tensors: Tensors, *, session: str, parts: Sequence[str], divided: bool) -> None:
        """Add the staged gradient to the session's."""
        self._sessions[session].optimizer.commit(parts, divided=divided, agree=self.lockstep.agree)

    def discard(self, tensors: Tensors, *, session: str) -> None:
        """Drop the staged gradient."""
        self._sessions[session].optimizer.discard()

    def step(self, tensors: Tensors, *, session: str, adam: Mapping[str, float], tokens: int) -> Tensors:
        """Take an optimizer step, and return the gradient's norm."""
        optimizer = self._fresh(session).optimizer
        norm = optimizer.step(AdamParams(**adam), tokens=tokens, agree=self.lockstep.agree)
        return {"norm": torch.tensor(norm, dtype=torch.float64)}

    def export(self, tensors: Tensors, *, session: str, pieces: Sequence[_JsonPiece]) -> Tensors:
        """Return one buffer of the rounded weights that a sampler needs. The value head is not among them."""
        masters = self._fresh(session).masters
        return exports.file_values(masters, [exports.Piece(*piece) for piece in pieces], self.program, self._groups)

    def digests(self, tensors: Tensors, *, session: str) -> Tensors:
        """Return the digests of this rank's share of those weights."""
        return exports.own_digests(self._fresh(session).masters, self.program, self._groups, tick=self.lockstep.tick)

    def describe_state(self, tensors: Tensors, *, session: str, probe: str) -> Tensors:
        """Say what this rank holds of a checkpoint's tensors, and whether it could write to the file `probe`."""
        sees_probe = os.access(probe, os.R_OK | os.W_OK)
        return {"bounds": self._fresh(session).state.bounds(), "sees_probe": torch.tensor(sees_probe)}

    def write_state(
        self, tensors: Tensors, *, session: str, spans: Sequence[_JsonSpan] = (), file: str = ""
    ) -> Tensors:
        """Append the spans' values to a shard, and return its checksum so far. Without a `file`, return the values.

        A shard begins with the message that has its "header".
        """
        if not spans:
            return {}
        state = self._sessions[session].state
        values = state.copy_out([Span(*span) for span in spans])
        if not file:
            return {"values": values}
        if "header" in tensors:
            state.checksum = Checksum()
            state.checksum.append(file, tensors["header"])
        state.checksum.append(file, values)
        return _digest_reply(state.checksum)

    def hash_shard(self, tensors: Tensors, *, session: str, extent: _JsonExtent | None = None) -> Tensors:
        """Read on in a shard, and return its checksum so far."""
        if extent is None:
            return {}
        state = self._sessions[session].state
        next_bytes = Extent(*extent)
        if next_bytes.offset == 0:
            state.checksum = Checksum()
        state.checksum.read(next_bytes)
        return _digest_reply(state.checksum)

    def read_state(
        self, tensors: Tensors, *, session: str, spans: Sequence[_JsonSpan] = (), extents: Sequence[_JsonExtent] = ()
    ) -> None:
        """Fill the spans from these extents of shards, or else with the message's "values"."""
        if not spans:
            return
        values = shards.read_values([Extent(*extent) for extent in extents]) if extents else tensors["values"]
        self._sessions[session].state.copy_in([Span(*span) for span in spans], values)

    def round_masters(self, tensors: Tensors, *, session: str) -> None:
        """Make the masters that `read_state` has filled the ones that the forward pass reads."""
        self._sessions[session].masters.change()

    def recover(self, operation: str) -> None:
        """Clean up after an operation that was given up."""
        if operation in ("run", "score"):
            self._stage.reset()
        if operation not in _FILE_OPERATIONS:  # Those leave nothing that is worth a garbage collection.
            super().recover(operation)

    def _new_masters(self, config: SessionConfig, start: Tensors) -> Masters:
        if not config.components:
            return SessionLora(config, self.program, start, tick=self.lockstep.tick)
        if ALL in config.components and self.layout.pp > 1 and self.program.checkpoint.config.tie_word_embeddings:
            raise InvalidInputError(
                "the component 'all' cannot be trained under --pp in a model whose LM head is tied to its embedding,"
                " since two stages would hold that weight; use --ranks in its place"
            )

        def replicas(key: str) -> Group:
            return replicas_of(part_of(key), self._groups)

        return SessionWeights(config, self.program, start, tick=self.lockstep.tick, replicas=replicas)

    def _check_room_for(self, config: SessionConfig) -> None:
        """A full-parameter session takes so much memory that none starts beside it, and it starts beside none."""
        others = [shard.masters.config for shard in self._sessions.values()]
        if any(other.components for other in others):
            raise PreconditionError("a full-parameter session has the base model to itself, until it is closed")
        if config.components and others:
            raise PreconditionError(
                f"a full-parameter session needs the base model to itself, but {len(others)} other sessions are open"
            )

    def _fresh(self, session: str) -> _SessionShard:
        """Return the session, unless a failed step has left its rounded weights stale."""
        shard = self._sessions[session]
        shard.masters.check_fresh()
        return shard

    def _pipeline_step(
        self, tensors: Tensors, task: Task, *, after_backward: Callable[[], None] | None, recompute: bool
    ) -> Tensors:
        """Run bundled micro-batches, and return their bundled results. Without a pipeline there is just one.

        With `after_backward`, each has a backward pass, which that call follows.
        A GPU may still be in the backward pass when this returns, and so has work while rank 0 packs the next step.
        """
        groups = self._groups
        micro_batches = [
            MicroBatch(self.program, task, data, context_group=groups.context, head_group=groups.head)
            for data in packing.unbundle(tensors).values()
        ]
        self._stage.recomputes = recompute

        def stage_forward(index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            micro_batch = micro_batches[index]
            outputs = self._stage(micro_batch.batch, received, partial(micro_batch.finish, teachers=self.teachers))
            micro_batch.fetch()
            return outputs

        trains_on_cpu = after_backward is not None and self.program.kernels.device.type == "cpu"
        threads = fixed_blocks() if trains_on_cpu else contextlib.nullcontext()
        with torch.set_grad_enabled(after_backward is not None), threads:
            if groups.pipeline.alone:
                (loss,) = stage_forward(index=0, received=())
                if after_backward:
                    loss.backward()
                    after_backward()
            else:
                pipeline.run(
                    stage_forward,
                    rows=[len(micro_batch.batch.tokens) for micro_batch in micro_batches],
                    boundary=self._stage.model.boundary,
                    group=groups.pipeline,
                    lockstep=self.lockstep,
                    device=self.program.kernels.device,
                    after_backward=after_backward,
                )
        return packing.bundle([micro_batch.results() for micro_batch in micro_batches])
