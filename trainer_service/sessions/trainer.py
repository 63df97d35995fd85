"""`Trainer`: everything that the service does, behind one interface of plain records.

A front end, such as the gRPC services, only translates. Limits, checks, the order and retry of calls, checkpoints,
publishing and sampling all happen behind this class. It refuses with the errors of `samebits.errors`.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from samebits.errors import UnavailableError
from samebits.serving.access import PerOwner, owner_folder, stored_owners
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.growing_file import GrowingFile
from samebits.serving.ranks import Ranks
from samebits_client import AdamParams
from trainer_service.parameters.optimizer import check_adam
from trainer_service.sessions import paths, starting_states
from trainer_service.sessions.calls import Turn
from trainer_service.sessions.checkpoints import CheckpointInfo
from trainer_service.sessions.details import NO_DETAILS, CheckpointDetails
from trainer_service.sessions.expiry import Expiry
from trainer_service.sessions.inference import Inference
from trainer_service.sessions.provenance import Present
from trainer_service.sessions.records import (
    Call,
    Datum,
    NewSession,
    Published,
    SampleRequest,
    Samples,
    ScoredSequence,
    SessionInfo,
    Work,
    WorkResult,
)
from trainer_service.sessions.samplers import Samplers
from trainer_service.sessions.session import Session
from trainer_service.sessions.tenants import Tenant
from trainer_service.sessions.work import check_work
from trainer_service.settings import TrainerSettings
from trainer_service.worker.engine import Engine

T = TypeVar("T")


class Trainer:
    """Trains sessions on one base model. It lives on rank 0, and all its methods are called on one event loop.

    Each method acts for the owner in the context variable `samebits.serving.access.OWNER`, which a front end sets once
    it has authenticated the caller. A method that takes a `Call` waits for its turn in that session's queue.
    """

    def __init__(self, *, ranks: Ranks[Engine], samplers: Samplers, settings: TrainerSettings, folder: Path) -> None:
        """`folder` is the state folder, which the caller holds with `state_folder.locked`."""
        self.program = ranks.engine.program
        self._engine = ranks.engine
        self._samplers = samplers
        self._tenant = PerOwner(lambda owner: Tenant(owner_folder(folder, owner), ranks, settings))
        for owner in stored_owners(folder):  # Their checkpoints expire even if they never call again.
            with contextlib.suppress(OSError):  # An unreadable folder fails its owner's calls, and not the start.
                self._tenant.of(owner)
        self._expiry = Expiry(self._tenant, settings.idle_session_seconds)
        self._inference = Inference(ranks, samplers, context_is_capped=settings.max_sequence_length is not None)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watch the samplers and what expires while the front ends serve. At an orderly end, autosave every session."""
        watchers = [asyncio.create_task(self._samplers.watch()), asyncio.create_task(self._expiry.watch())]
        try:
            yield
            for tenant in self._tenant:
                await tenant.autosave_all()
        finally:
            for watcher in watchers:
                watcher.cancel()

    # Sessions

    async def create_session(self, request: NewSession) -> SessionInfo:
        """Start a session: fresh, from an adapter, or from a checkpoint."""
        tenant = self._tenant()
        request.details.check()
        starting_state = partial(starting_states.for_new_session, request, tenant, self.program)
        session = await tenant.create(request, starting_state)
        return session.info()

    def list_sessions(self) -> list[SessionInfo]:
        """List the open sessions, oldest first."""
        return [session.info() for session in self._tenant().sessions.values()]

    def session_info(self, session_id: str) -> SessionInfo:
        """Describe an open session."""
        return self._tenant().find(session_id).info()

    def keep_alive(self, session_id: str) -> None:
        """Count a session as used just now, so that it does not expire."""
        self._tenant().find(session_id).mark_used()

    async def resume_session(self, call: Call) -> SessionInfo:
        """Load an interrupted session from its newest checkpoint. One that is not interrupted stays as it is."""

        async def resume(session: Session, turn: Turn) -> SessionInfo:
            if session.interrupted:
                await self._tenant().resume(session)
            return session.info()

        return await self._in_turn(call, resume, kind="ResumeSessionRequest", even_if_restored=True)

    async def close_session(self, call: Call) -> None:
        """Free a session, and delete its autosave. Its other checkpoints and its published adapters stay."""

        async def close(session: Session, turn: Turn) -> None:
            await self._tenant().close(session, call.call_id)

        tenant = self._tenant()
        if not (tenant.was_closed_by(call.session_id, call.call_id) or tenant.has_expired(call.session_id)):
            await self._in_turn(call, close, kind="CloseSessionRequest", even_if_restored=True)

    # Training

    async def forward(self, call: Call, work: Work) -> WorkResult:
        """Compute outputs and metrics, and no gradient."""
        return await self._in_turn(call, partial(self._run, work=work, backward=False), kind="ForwardRequest")

    async def forward_backward(self, call: Call, work: Work) -> WorkResult:
        """Compute outputs and metrics, and add the loss's gradient to the session's. A failed call adds nothing."""
        return await self._in_turn(call, partial(self._run, work=work, backward=True), kind="ForwardBackwardRequest")

    async def optim_step(self, call: Call, adam: AdamParams) -> dict[str, float]:
        """Apply and clear the session's gradient, and return the step's metrics."""

        async def step(session: Session, turn: Turn) -> dict[str, float]:
            check_adam(adam)
            metrics = await session.optim_step(adam)
            recovery = self._tenant().recovery(session)
            await recovery.autosave_if_due()
            return metrics | recovery.metrics

        return await self._in_turn(call, step, kind="OptimStepRequest")

    # Checkpoints

    async def save_state(
        self, call: Call, name: str, *, overwrite: bool = False, details: CheckpointDetails = NO_DETAILS
    ) -> CheckpointInfo:
        """Store the session's float32 masters and optimizer state. A gradient not yet applied is no part of that."""

        async def save(session: Session, turn: Turn) -> CheckpointInfo:
            tenant = self._tenant()
            details.check()
            path = paths.path_of(session.id, kind=paths.TRAINING, name=name)
            if not overwrite:
                tenant.checkpoints.check_free(path)
            recovery = tenant.recovery(session)
            checkpoint = await recovery.save(path, details)
            await recovery.autosave_if_due()
            return checkpoint

        return await self._in_turn(call, save, kind="SaveStateRequest")

    async def load_state(self, call: Call, path: str, *, with_optimizer: bool = False) -> SessionInfo:
        """Replace the session's weights with a checkpoint's, and clear its gradient.

        Without `with_optimizer`, the optimizer and the step start afresh.
        """

        async def load(session: Session, turn: Turn) -> SessionInfo:
            tenant = self._tenant()
            state = await asyncio.to_thread(
                starting_states.from_checkpoint, path, tenant, with_optimizer=with_optimizer
            )
            starting_states.check_loadable(
                path, stored=state.config, session=session.config, program=self.program, with_optimizer=with_optimizer
            )
            await tenant.recovery(session).load(state)
            return session.info()

        return await self._in_turn(call, load, kind="LoadStateRequest")

    async def list_checkpoints(self, session_id: str = "") -> list[CheckpointInfo]:
        """List training checkpoints and named exports, oldest first: one session's, or all."""
        return await asyncio.to_thread(self._tenant().checkpoints.entries, session_id=session_id)

    async def checkpoint_info(self, path: str) -> CheckpointInfo:
        """Describe a training checkpoint or a named export."""
        return await asyncio.to_thread(self._tenant().checkpoints.info, path)

    async def set_checkpoint_ttl(self, path: str, ttl_seconds: float | None) -> None:
        """Have a checkpoint deleted so many seconds from now, or with None never."""
        CheckpointDetails(ttl_seconds=ttl_seconds).check()
        expires = None if ttl_seconds is None else time.time() + ttl_seconds
        await asyncio.to_thread(self._tenant().checkpoints.set_expiry, path, expires)

    async def delete_checkpoint(self, path: str) -> None:
        """Delete a training checkpoint or a named export."""
        await self._tenant().delete_checkpoint(path)

    # Adapters, sampling and scoring

    def adapter_store(self) -> AdapterStore:
        """Return the caller's uploaded and published adapters."""
        return self._tenant().adapters

    async def publish(
        self, call: Call, name: str = "", *, kind: str = paths.SAMPLER, details: CheckpointDetails = NO_DETAILS
    ) -> Published:
        """Export the session's rounded weights, and return once the samplers serve them.

        An export with a `name` is kept until it is deleted or expires. One of the `kind` `EXTERNAL` goes to no sampler.
        """

        async def publish(session: Session, turn: Turn) -> Published:
            tenant = self._tenant()
            details.check()
            path = ""
            if name or kind == paths.EXTERNAL:
                path = paths.path_of(session.id, kind=kind, name=name)
                tenant.checkpoints.check_free(path)
            export = await session.export()

            async def serve(file: GrowingFile) -> None:
                try:
                    if kind == paths.SAMPLER:
                        await self._samplers.publish(export.digest, file)
                except UnavailableError:
                    if not name:  # A named export is saved all the same, and a sampler gets it when it needs it.
                        raise

            await tenant.store_published(session, export, path=path, details=details, serve=serve)
            return Published(adapter_digest=export.digest, path=path, step=session.step)

        return await self._in_turn(call, publish, kind="PublishRequest")

    async def sample(self, request: SampleRequest) -> Samples:
        """Sample continuations of a prompt on one of the samplers."""
        tenant = self._tenant()
        tenant.mark_sampled(request.adapter_digest)
        step = tenant.step_of(request.adapter_digest)
        return await self._inference.sample(request, tenant.adapters, step=step)

    async def sampler_urls(self, adapter_digest: str) -> list[str]:
        """Return the samplers that a caller may use directly, after sending the adapter to those that lack it."""
        store = self.adapter_store()
        if adapter_digest:
            store.use(adapter_digest)
        return await self._samplers.serving(adapter_digest, store.read)

    async def compute_logprobs(
        self, tokens: Sequence[int], *, adapter_digest: str = "", include_hidden_states: bool = False
    ) -> ScoredSequence:
        """Score each token after the first, at temperature 1 and unfiltered. This needs no sampler."""
        return await self._inference.compute_logprobs(
            tokens, self.adapter_store(), adapter_digest=adapter_digest, include_hidden_states=include_hidden_states
        )

    async def score_targets(self, datum: Datum, *, adapter_digest: str = "") -> ScoredSequence:
        """Score a datum's targets, of which each position may have several. This needs no sampler."""
        return await self._inference.score(
            datum, self.adapter_store(), adapter_digest=adapter_digest, include_hidden_states=False
        )

    async def _run(self, session: Session, turn: Turn, *, work: Work, backward: bool) -> WorkResult:
        present = Present(adapters=session.present_adapters, step=session.step, step_of=self._tenant().step_of)
        checked = await asyncio.to_thread(check_work, work, self._engine, present=present, backward=backward)
        return await session.run(checked, turn)

    async def _in_turn(
        self,
        call: Call,
        action: Callable[[Session, Turn], Awaitable[T]],
        *,
        kind: str,
        even_if_restored: bool = False,
    ) -> T:
        """Queue an action on the call's session. `kind` names it, should its call id be used for something else."""
        tenant = self._tenant()

        def find_session() -> Session:
            session = tenant.find(call.session_id)
            if not even_if_restored:
                session.admit(call.incarnation)
            return session

        async def act(turn: Turn) -> T:
            session = find_session()  # It is looked up again, since an earlier call may have closed it.
            try:
                return await action(session, turn)
            finally:
                session.mark_used()

        session = find_session()
        session.mark_used()
        return await session.calls.run(act, kind=kind, call_id=call.call_id, after=call.after, before=call.before)
