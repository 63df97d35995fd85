"""One owner's sessions, checkpoints and adapters, and how its sessions outlive a restart."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from samebits.errors import DamagedError, ExhaustedError, NotFoundError, PreconditionError
from samebits.parallel.ranks import Ranks
from samebits.serving import telemetry
from samebits.serving.adapter_store import AdapterStore
from trainer_service.calls import Turn
from trainer_service.checkpoints import AUTOSAVE, Checkpoints, Entry, State, path_of
from trainer_service.config import SessionConfig
from trainer_service.engine import Engine
from trainer_service.sessions import Session
from trainer_service.settings import TrainerSettings

_log = logging.getLogger(__name__)


def _autosave_path(session: Session) -> str:
    return path_of(session.id, AUTOSAVE, "latest")


class Tenant:
    """A session that has an autosave is open. One found at the start is interrupted, until its owner resumes it."""

    def __init__(self, folder: Path, ranks: Ranks[Engine], settings: TrainerSettings) -> None:
        self._ranks, self._settings = ranks, settings
        self.saved = Checkpoints(folder / "checkpoints", ranks.engine.program)
        self.store = AdapterStore(
            folder / "adapters", ranks.engine.program, settings.keep_adapters, self.saved.exported_digests
        )
        self.sessions: dict[str, Session] = {}
        self._creations: dict[str, asyncio.Task[Session]] = {}  # by idempotency key
        for autosave in self.saved.entries(AUTOSAVE):
            newest = next(iter(self._newest_first(autosave.session_id)), autosave)
            config = (
                SessionConfig(0, 0, [], 0, False, [], True, False) if newest.damaged else self.saved.config(newest.path)
            )
            self.sessions[autosave.session_id] = session = self._session(autosave.session_id, config)
            session.interrupted, session.step = True, newest.step

    def _session(self, session_id: str, config: SessionConfig) -> Session:
        return Session(session_id, config, self._ranks)

    def _newest_first(self, session_id: str) -> list[Entry]:
        entries = self.saved.entries(session_id=session_id)
        return [entry for entry in reversed(entries) if not (entry.damaged or entry.adapter_digest)]

    def find(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise NotFoundError(
                f"there is no session '{session_id}': it was closed, or the trainer restarted and had not autosaved it"
            )
        return self.sessions[session_id]

    async def _open(self, session: Session, state: State) -> None:
        if state.config.rank > self._settings.max_rank:
            raise ExhaustedError(
                f"rank {state.config.rank} is over the limit of {self._settings.max_rank} (--max-rank)"
            )
        await session.open(state.tensors, state.step)

    async def _create(self, key: str, starting_state: Callable[[], State]) -> Session:
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(self._creations.pop, key)
            state = await asyncio.to_thread(starting_state)
            await self._open(session := self._session(secrets.token_hex(8), state.config), state)
            undo.push_async_callback(session.close)
            if self._settings.autosave_steps:
                await self.save(session, _autosave_path(session))
            undo.pop_all()
        self.sessions[session.id] = session
        return session

    async def create(self, key: str, starting_state: Callable[[], State]) -> Session:
        if key not in self._creations:
            starting = sum(not task.done() for task in self._creations.values())
            if len(self.sessions) + starting >= (most := self._settings.max_sessions):
                raise ExhaustedError(f"you have {most} sessions, which is the limit (--max-sessions); close one")
            self._creations[key] = asyncio.create_task(self._create(key, starting_state))
        return await asyncio.shield(self._creations[key])

    async def close(self, session: Session) -> None:
        with contextlib.suppress(NotFoundError):
            await asyncio.to_thread(self.saved.delete, _autosave_path(session))
        del self.sessions[session.id]
        self._creations = {key: t for key, t in self._creations.items() if not (t.done() and t.result() is session)}
        if not session.interrupted:
            await session.close()

    async def save(self, session: Session, path: str) -> Entry:
        entry = await asyncio.to_thread(
            self.saved.save, path, State(session.config, session.step, await session.state())
        )
        session.saved_step = entry.step
        return entry

    async def autosave(self, session: Session, now: bool = False) -> dict[str, float]:
        """If one is due. The work before it was applied, so a failure shows only in the metric that this returns."""
        every = self._settings.autosave_steps
        if every and (now or session.saved_step is None or session.step - session.saved_step >= every):
            try:
                await self.save(session, _autosave_path(session))
            except Exception:
                telemetry.AUTOSAVE_FAILURES.inc()
                _log.exception("an autosave failed", extra={"fields": {"session": session.id}})
        return {"saved_step": session.saved_step} if every and session.saved_step is not None else {}

    async def _last_save(self, session: Session, turn: Turn) -> None:
        if session.id in self.sessions:
            await self.autosave(session, now=True)

    async def autosave_all(self) -> None:
        for session in list(self.sessions.values()):
            if not session.interrupted and session.step != session.saved_step:
                await session.calls.run("autosave", "", "", partial(self._last_save, session))

    async def resume(self, session: Session) -> None:
        """From the newest of its checkpoints that is whole."""
        problem: Exception = DamagedError(f"no checkpoint of the session {session.id} can be read; close it")
        for entry in await asyncio.to_thread(self._newest_first, session.id):
            try:
                state = await asyncio.to_thread(self.saved.load, entry.path)
            except (DamagedError, NotFoundError, PreconditionError) as error:
                _log.warning("%s", problem := error)
                continue
            await self._open(session, state)
            session.interrupted, session.saved_step = False, state.step
            return
        raise problem
