"""What a session comes back to after a restart.

A session is open for as long as it has an autosave, and it resumes from the newest whole checkpoint of its present
history. Loading a checkpoint starts a new history: what the session saved before that is no state to come back to.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from samebits.errors import DamagedError, ExhaustedError, NotFoundError, PreconditionError, explained
from samebits.serving import telemetry
from trainer_service.parameters import shards
from trainer_service.parameters.shards import Shards
from trainer_service.sessions.checkpoints import CheckpointInfo, Checkpoints, State, Stored
from trainer_service.sessions.details import NO_DETAILS, CheckpointDetails, SessionDetails
from trainer_service.sessions.paths import autosave_path
from trainer_service.sessions.session import Session
from trainer_service.sessions.transfers import Transfers

T = TypeVar("T")
_log = logging.getLogger(__name__)

# Writes a state that was just opened: from its transfers, its step, and the shards that hold the same, if any do.
_FirstAutosave = Callable[[Transfers, int, Shards | None], Awaitable[None]]


class SessionRecord(BaseModel):
    """What a restart must know of a session besides its checkpoints. This is the schema of the stored session.json."""

    version: int = 1
    idempotency_key_sha256: str = ""
    published_digest: str = ""  # of the adapter that it published last
    loaded_at: float = 0.0  # the `created` of the autosave that its last load wrote
    loaded_path: str = ""  # the checkpoint that it then loaded, if that was with the optimizer
    details: SessionDetails = SessionDetails()

    @staticmethod
    def read(checkpoints: Checkpoints, session_id: str) -> "SessionRecord":
        """Read a session's record. One without a readable record, such as one of release 0.1, gets an empty one."""
        try:
            return SessionRecord.model_validate_json(checkpoints.read_record(session_id))
        except (FileNotFoundError, DamagedError, ValidationError):
            return SessionRecord()

    def history(self, checkpoints: Checkpoints, session_id: str) -> list[CheckpointInfo]:
        """List the checkpoints that the session may resume from, newest first."""
        return [
            entry
            for entry in checkpoints.newest_first(session_id)
            if entry.created >= self.loaded_at or entry.path == self.loaded_path
        ]


class Recovery:
    """Keeps one open session recoverable. Every write and deletion of its training checkpoints goes through this."""

    def __init__(
        self, session: Session, *, checkpoints: Checkpoints, record: SessionRecord, autosave_steps: int
    ) -> None:
        """With `autosave_steps` of 0, only a session that an earlier run autosaved is still kept recoverable."""
        self.record = record
        self._session = session
        self._checkpoints = checkpoints
        self._autosave_path = autosave_path(session.id)
        self._autosave_steps = autosave_steps
        self._enabled = autosave_steps > 0 or session.interrupted
        self._lock = asyncio.Lock()  # A deletion does not wait in the session's queue of calls.
        self._autosaved_step: int | None = None  # None if there is no autosave to rely on
        self._saved_step: int | None = None  # of the checkpoint that a crash would go back to
        self._lasting_step = 0  # the step that the session started from, loaded, or last saved under a name

    @property
    def has_unsaved_steps(self) -> bool:
        """Whether closing the session, which deletes its autosave, might lose optimizer steps."""
        return self._session.interrupted or self._session.step != self._lasting_step

    @property
    def metrics(self) -> dict[str, float]:
        """What an optimizer step reports: the step that a crash would now go back to, if there is one."""
        if not self._enabled or self._saved_step is None:
            return {}
        return {"saved_step": self._saved_step}

    async def start(self, state: State) -> None:
        """Open a new session. It fails, and leaves nothing, if its first autosave cannot be written."""

        async def autosave(transfers: Transfers, step: int, same: Shards | None) -> None:
            await self._write_record()
            await self._write(self._autosave_path, transfers, step=step, same=same)

        await self._open(state, autosave, new=True)

    async def load(self, state: State) -> None:
        """Replace the session's state, on disk first. So a restart never brings back what this abandons."""

        async def autosave(transfers: Transfers, step: int, same: Shards | None) -> None:
            entry = await self._write(self._autosave_path, transfers, step=step, same=same)
            self.record.loaded_at = entry.created
            self.record.loaded_path = state.checkpoint_path if state.with_optimizer else ""
            await self.store_record()

        await self._open(state, autosave, new=False)

    async def _open(self, state: State, autosave: _FirstAutosave, *, new: bool) -> None:
        async with self._reading(state) as stored:
            whole = stored if state.with_optimizer else None
            step = whole.step if whole else 0

            async def save(transfers: Transfers) -> None:
                await autosave(transfers, step, whole.shards if whole else None)

            await self._session.open(
                stored.shards if stored else state.tensors,
                step,
                with_optimizer=state.with_optimizer,
                save=save if self._enabled else None,
                new=new,
            )
        self._lasting_step = step

    @contextlib.asynccontextmanager
    async def _reading(self, state: State) -> AsyncIterator[Stored | None]:
        """Hold the checkpoint that a state comes from, if there is one."""
        if not state.checkpoint_path:
            yield None
            return
        async with self._checkpoints.using(state.checkpoint_path):
            yield await asyncio.to_thread(self._checkpoints.stored, state.checkpoint_path, state.config)

    async def resume(self) -> None:
        """Load an interrupted session from the newest checkpoint of its history that is whole."""

        async def load(stored: Stored) -> None:
            await self._session.open(stored.shards, stored.step, with_optimizer=True)
            self._session.interrupted = False
            self._saved_step = stored.step
            self._autosaved_step = stored.step if stored.shards.path == self._autosave_path else None

        async with self._lock:
            await self._with_newest_whole_checkpoint(load)

    async def _with_newest_whole_checkpoint(self, action: Callable[[Stored], Awaitable[T]]) -> T:
        """Try an action on the history's checkpoints, newest first. It must check their checksums."""
        checkpoints = self._checkpoints
        problem: Exception = DamagedError(f"no checkpoint of the session {self._session.id} can be read; close it")
        for entry in await asyncio.to_thread(self.record.history, checkpoints, self._session.id):
            async with checkpoints.using(entry.path):
                try:
                    config = await asyncio.to_thread(checkpoints.config_of, entry.path)
                    stored = await asyncio.to_thread(checkpoints.stored, entry.path, config)
                except (DamagedError, NotFoundError, PreconditionError) as error:
                    problem = error
                else:
                    try:
                        return await action(stored)
                    except DamagedError as error:  # Any other failure is no reason to go further back.
                        problem = error
            _log.warning("%s", problem)
        raise problem

    async def save(self, path: str, details: CheckpointDetails = NO_DETAILS) -> CheckpointInfo:
        """Write the session's present state as a checkpoint. An interrupted one's is what it would resume from."""
        session = self._session
        if session.interrupted:
            return await self._with_newest_whole_checkpoint(partial(self._copy, path, details))
        return await self._write(path, session.transfers(), step=session.step, details=details)

    async def delete(self, path: str) -> None:
        """Delete one of the session's checkpoints. If a restart needed it, the next step autosaves."""
        async with self._lock:
            lost_state = await asyncio.to_thread(self._checkpoints.delete, path)
            if lost_state:
                self._autosaved_step = None
                self._saved_step = None

    async def autosave_if_due(self) -> None:
        await self._autosave_every(steps=self._autosave_steps)

    async def autosave_if_changed(self) -> None:
        await self._autosave_every(steps=1)

    async def store_record(self) -> None:
        """Write `record` out. After a failure the next autosave tries again."""
        if not self._enabled:
            return
        try:
            await self._write_record()
        except OSError:
            self._report_failure()

    def _is_autosave_due(self, steps: int) -> bool:
        if self._autosaved_step is None:
            return True
        return steps > 0 and self._session.step - self._autosaved_step >= steps

    async def _autosave_every(self, steps: int) -> None:
        """The work before an autosave was applied, so its failure fails no call. It shows in `metrics` instead."""
        if not (self._enabled and self._is_autosave_due(steps)):
            return
        try:
            await self.save(self._autosave_path)
        except Exception:
            self._report_failure()
        else:
            await self.store_record()

    async def _write(
        self,
        path: str,
        transfers: Transfers,
        *,
        step: int,
        details: CheckpointDetails = NO_DETAILS,
        same: Shards | None = None,
    ) -> CheckpointInfo:
        """Save the ranks' state. On a full disk, link to the shards that hold the `same` tensors, if there are any."""
        checkpoints = self._checkpoints
        async with self._lock, checkpoints.using(path):
            folder = await asyncio.to_thread(checkpoints.make_folder, path)
            try:
                written = await transfers.save(path, folder)
                checksums = await asyncio.to_thread(checkpoints.name_shards, path, written)
            except (OSError, ExhaustedError) as error:
                if not (same and isinstance(explained(error), ExhaustedError)):
                    raise
                checksums = await asyncio.to_thread(checkpoints.link_shards, path, same)
            return await self._commit(path, checksums, step=step, details=details)

    async def _copy(self, path: str, details: CheckpointDetails, source: Stored) -> CheckpointInfo:
        """Save what another checkpoint holds, without loading it."""
        checkpoints = self._checkpoints
        await asyncio.to_thread(shards.verify, source.shards.path, source.shards.files)
        async with self._lock, checkpoints.using(path):
            await asyncio.to_thread(checkpoints.make_folder, path)
            checksums = await asyncio.to_thread(checkpoints.link_shards, path, source.shards)
            return await self._commit(path, checksums, step=source.step, details=details)

    async def _commit(
        self, path: str, checksums: Sequence[str], *, step: int, details: CheckpointDetails
    ) -> CheckpointInfo:
        session = self._session
        entry = await asyncio.to_thread(
            self._checkpoints.commit, path, checksums, config=session.config, step=step, labels=session.labels(details)
        )
        self._saved_step = step
        if path == self._autosave_path:
            self._autosaved_step = step
        else:
            self._lasting_step = step
        return entry

    async def _write_record(self) -> None:
        data = self.record.model_dump_json(indent=2).encode()
        await asyncio.to_thread(self._checkpoints.write_record, self._session.id, data)

    def _report_failure(self) -> None:
        telemetry.AUTOSAVE_FAILURES.inc()
        _log.exception("an autosave failed", extra={"fields": {"session": self._session.id}})
