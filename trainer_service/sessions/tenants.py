"""One owner's sessions, checkpoints and adapters, and the limits on them. No owner sees another's."""

import asyncio
import contextlib
import hashlib
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cachetools import FIFOCache

from samebits.errors import AlreadyExistsError, ExhaustedError, NotFoundError
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.growing_file import GrowingFile
from samebits.serving.ranks import Ranks
from trainer_service.parameters.config import SessionConfig
from trainer_service.sessions import paths
from trainer_service.sessions.calls import Turn
from trainer_service.sessions.checkpoints import Checkpoints, State
from trainer_service.sessions.details import CheckpointDetails
from trainer_service.sessions.export import Export
from trainer_service.sessions.records import NewSession
from trainer_service.sessions.recovery import Recovery, SessionRecord
from trainer_service.sessions.session import BASE_MODEL_DIGEST, Session
from trainer_service.settings import TrainerSettings
from trainer_service.worker.engine import Engine

_REMEMBERED_STEPS = 16384  # of so many of the latest adapters
_REMEMBERED_EXPIRIES = 4096

# A session whose checkpoints are all damaged is still listed, so that its owner can close it.
_UNKNOWN_CONFIG = SessionConfig(
    rank=0,
    alpha=0,
    target_modules=[],
    seed=0,
    value_head=False,
    frozen_module_patterns=[],
    token_mean=True,
    rank_stabilised=False,
)


class _ClosingCall(NamedTuple):
    session_id: str
    call_id: str


class Tenant:
    """A session that has an autosave is open. One found at the start is interrupted, until its owner resumes it."""

    def __init__(self, folder: Path, ranks: Ranks[Engine], settings: TrainerSettings) -> None:
        self._ranks = ranks
        self._settings = settings
        self.sessions: dict[str, Session] = {}  # by id, oldest first
        self._recoveries: dict[str, Recovery] = {}  # by session id
        self._creations: dict[str, asyncio.Task[Session]] = {}  # those under way, by their idempotency key's hash
        self._closing_calls: deque[_ClosingCall] = deque(maxlen=settings.max_sessions)
        self.expiries: FIFOCache[str, str] = FIFOCache(_REMEMBERED_EXPIRIES)  # what to tell callers, by session id
        self.checkpoints = Checkpoints(folder / "checkpoints", ranks.engine.program)
        self.adapters = AdapterStore(
            folder / "adapters",
            ranks.engine.program,
            keep=settings.keep_adapters,
            pinned=self.checkpoints.exported_digests,
            held=self._published_digests,
        )
        self._published_steps: FIFOCache[str, int] = FIFOCache(_REMEMBERED_STEPS)  # by adapter digest
        for export in self.checkpoints.exports():
            self._published_steps[export.adapter_digest] = export.step
        for autosave in self.checkpoints.entries(kind=paths.AUTOSAVE):
            self._add_interrupted(paths.session_id_of(autosave.path))

    def find(self, session_id: str) -> Session:
        if self.has_expired(session_id):
            raise NotFoundError(self.expiries[session_id])
        if session_id not in self.sessions:
            raise NotFoundError(
                f"there is no session '{session_id}': it was closed, or the trainer restarted and had not autosaved it"
            )
        return self.sessions[session_id]

    def has_expired(self, session_id: str) -> bool:
        return session_id in self.expiries and session_id not in self.sessions

    def step_of(self, digest: str) -> int | None:
        """Return the optimizer step at which an adapter was last published, if that is known."""
        return 0 if digest == BASE_MODEL_DIGEST else self._published_steps.get(digest)

    def mark_sampled(self, digest: str) -> None:
        """Sampling with a session's latest adapter counts as using that session."""
        for session_id, recovery in self._recoveries.items():
            if digest and recovery.record.published_digest == digest:
                self.sessions[session_id].mark_used()

    def recovery(self, session: Session) -> Recovery:
        return self._recoveries[session.id]

    async def create(self, request: NewSession, starting_state: Callable[[], State]) -> Session:
        """Open a session, or return the open one that its key made. A caller that goes away does not stop it."""
        idempotency_key = request.idempotency_key or secrets.token_hex()
        key_hash = hashlib.sha256(idempotency_key.encode()).hexdigest()
        for session_id, recovery in self._recoveries.items():
            if recovery.record.idempotency_key_sha256 == key_hash:
                return self.sessions[session_id]
        if key_hash not in self._creations:
            limit = self._settings.max_sessions
            if len(self.sessions) + len(self._creations) >= limit:
                raise ExhaustedError(f"you have {limit} sessions, which is the limit (--max-sessions); close one")
            self._creations[key_hash] = asyncio.create_task(self._create(key_hash, request, starting_state))
        return await asyncio.shield(self._creations[key_hash])

    async def resume(self, session: Session) -> None:
        """Load an interrupted session. The limits may have changed since it was created."""
        self._check_rank(session.config)
        await self.recovery(session).resume()

    async def close(self, session: Session, call_id: str) -> None:
        """Delete the session's autosave, so that no restart brings it back, and then free it."""
        with contextlib.suppress(NotFoundError):
            await self.recovery(session).delete(paths.autosave_path(session.id))
        del self.sessions[session.id]
        del self._recoveries[session.id]
        if call_id:
            self._closing_calls.append(_ClosingCall(session.id, call_id))
        await session.close()

    def was_closed_by(self, session_id: str, call_id: str) -> bool:
        """A closed session has no queue to remember its last call, so the tenant does."""
        return _ClosingCall(session_id, call_id) in self._closing_calls

    async def store_published(
        self,
        session: Session,
        export: Export,
        *,
        path: str,
        details: CheckpointDetails,
        serve: Callable[[GrowingFile], Awaitable[None]],
    ) -> None:
        """Keep an adapter as the session's latest and, if there is a `path`, as that named export.

        `serve` sends its file to the samplers while that is being written. If either fails, nothing is kept.
        """
        digest = export.digest
        recovery = self.recovery(session)

        def claim() -> None:
            if path:
                self.checkpoints.name_export(path, session.step, digest, session.labels(details))
            recovery.record.published_digest = digest

        file = GrowingFile(await asyncio.to_thread(self.adapters.write, []), size=export.layout.size)
        writing = asyncio.ensure_future(file.write(export.batches()))
        serving = asyncio.ensure_future(serve(file))
        try:
            await asyncio.gather(writing, serving)
        except BaseException:
            writing.cancel()
            serving.cancel()
            await asyncio.to_thread(file.path.unlink, missing_ok=True)
            raise
        await asyncio.to_thread(self.adapters.add, digest, file.path, claim=claim, durable=bool(path))
        self._published_steps[digest] = session.step
        await recovery.store_record()

    async def delete_checkpoint(self, path: str) -> None:
        """Delete a checkpoint of an open or a closed session."""
        recovery = self._recoveries.get(paths.session_id_of(path))
        if recovery is None:
            await asyncio.to_thread(self.checkpoints.delete, path)
        else:
            await recovery.delete(path)

    async def autosave_all(self) -> None:
        """Save each session at a drain, after the calls that are still running."""
        await asyncio.gather(*self._creations.values(), return_exceptions=True)
        for session in list(self.sessions.values()):
            await session.calls.run(partial(self._last_autosave, session), kind="autosave")

    async def _last_autosave(self, session: Session, turn: Turn) -> None:
        if session.id in self.sessions and not session.interrupted:
            await self.recovery(session).autosave_if_changed()

    async def _create(self, key_hash: str, request: NewSession, starting_state: Callable[[], State]) -> Session:
        try:
            state = await asyncio.to_thread(starting_state)
            self._check_rank(state.config)
            session = Session(self._new_id(request.session_id), state.config, self._ranks, request.details)
            record = SessionRecord(idempotency_key_sha256=key_hash, details=request.details)
            recovery = self._new_recovery(session, record)
            await recovery.start(state)
            self.sessions[session.id] = session
            self._recoveries[session.id] = recovery
            return session
        finally:
            del self._creations[key_hash]

    def _new_id(self, wanted: str) -> str:
        """An id is never used twice, since checkpoints outlive their session under it."""
        if not wanted:
            return secrets.token_hex(8)
        paths.check_name(wanted)
        if wanted in self.sessions or self.checkpoints.entries(session_id=wanted):
            raise AlreadyExistsError(f"there is or was a session '{wanted}'")
        return wanted

    def _add_interrupted(self, session_id: str) -> None:
        record = SessionRecord.read(self.checkpoints, session_id)
        history = record.history(self.checkpoints, session_id)
        config = history[0].config if history else None
        session = Session(session_id, config or _UNKNOWN_CONFIG, self._ranks, record.details)
        session.interrupted = True
        session.step = history[0].step if history else 0
        self.sessions[session_id] = session
        self._recoveries[session_id] = self._new_recovery(session, record)

    def _new_recovery(self, session: Session, record: SessionRecord) -> Recovery:
        return Recovery(
            session, checkpoints=self.checkpoints, record=record, autosave_steps=self._settings.autosave_steps
        )

    def _check_rank(self, config: SessionConfig) -> None:
        limit = self._settings.max_rank
        if config.largest_rank > limit:
            raise ExhaustedError(f"rank {config.largest_rank} is over the limit of {limit} (--max-rank)")

    def _published_digests(self) -> set[str]:
        """Return each open session's latest. The store asks from another thread, so this copies before it iterates."""
        return {recovery.record.published_digest for recovery in list(self._recoveries.values())}
