"""Saves, loads, lists and deletes one owner's training checkpoints and named sampler exports.

Replacing a checkpoint's manifest is the one step that makes it exist or change, so no half-written one is ever seen.
Its shards are written before that, to files that are named by their checksums.
"""

import asyncio
import contextlib
import math
import os
import re
import shutil
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from samebits.errors import AlreadyExistsError, DamagedError, InvalidInputError, NotFoundError, PreconditionError
from samebits.kernels.quantised import Matrix
from samebits.program import Program
from samebits.serving.files import PARTIAL, link_or_copy, make_folders, sync_folder, write_atomically
from trainer_service.parameters import shards
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.optimizer import state_shapes
from trainer_service.parameters.shards import Shards
from trainer_service.sessions import paths
from trainer_service.sessions.manifests import NO_LABELS, Labels, Manifest
from trainer_service.sessions.state_folder import MANIFEST_FILE, RECORD_FILE

_SHARD_OR_PARTIAL_FILE = re.compile(rf"[0-9a-f]{{64}}\.safetensors|\..*{re.escape(PARTIAL)}")
_RETRY_EXPIRY_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """A checkpoint as a listing shows it."""

    path: str
    step: int = 0
    created: float = 0.0  # in seconds since 1970
    adapter_digest: str = ""  # set for a sampler export
    damaged: bool = False  # its manifest cannot be read, so it can only be deleted
    config: SessionConfig | None = None  # set for a training checkpoint
    labels: Labels = NO_LABELS


@dataclass(frozen=True)
class State:
    """What a session starts from: a checkpoint, or else `tensors`. Whatever they lack starts afresh."""

    config: SessionConfig
    tensors: Mapping[str, Matrix] = field(default_factory=dict)
    checkpoint_path: str = ""
    with_optimizer: bool = False  # whether to take the checkpoint's moments and step too


class Stored(NamedTuple):
    """A training checkpoint's content. Its shards have not yet been checked against their checksums."""

    step: int
    shards: Shards


class Checkpoints:
    """A folder of checkpoints. Its methods block, and may be called from several threads."""

    def __init__(self, folder: Path, program: Program) -> None:
        self._root = folder.resolve()
        self._program = program
        self._base = {"family": program.checkpoint.family, "weights_digest": program.weights_digest}
        self._lock = threading.Lock()
        self._users: Counter[str] = Counter()  # by path: the saves and loads that are under way
        self._last_created: dict[str, float] = {}  # by session id
        self._next_expiry = 0.0  # No checkpoint expires before this time.

    @contextlib.asynccontextmanager
    async def using(self, path: str) -> AsyncIterator[None]:
        """Keep a checkpoint's files during a save or a load, even if it is deleted or replaced meanwhile."""
        self._folder(path)  # A bad path is refused first.
        await asyncio.to_thread(self._add_user, path)
        try:
            yield
        finally:
            await asyncio.to_thread(self._remove_user, path)

    def _add_user(self, path: str) -> None:
        with self._lock:
            self._users[path] += 1

    def _remove_user(self, path: str) -> None:
        with self._lock:
            self._users -= Counter([path])
            self._tidy(path)

    # Saving. While `using` its path, make a training checkpoint's folder, fill it, and then commit it.

    def check_free(self, path: str) -> None:
        """Refuse a path that already has a checkpoint."""
        if (self._folder(path) / MANIFEST_FILE).exists():
            overwriting = "save with overwrite, " if paths.kind_of(path) == paths.TRAINING else ""
            raise AlreadyExistsError(f"{path} exists; {overwriting}delete it or choose another name")

    def make_folder(self, path: str) -> Path:
        """Return the folder for a checkpoint's new shards."""
        folder = self._folder(path)
        with self._lock:
            make_folders(folder)
        return folder

    def name_shards(self, path: str, written: Mapping[Path, str]) -> list[str]:
        """Rename whole partial files after their checksums, and return those."""
        for file, checksum in written.items():
            os.replace(file, file.with_name(f"{checksum}.safetensors"))
        sync_folder(self._folder(path))
        return list(written.values())

    def link_shards(self, path: str, source: Shards) -> list[str]:
        """Give a checkpoint another's shards, and return their checksums. As hard links, they need no room."""
        folder = self._folder(path)
        with self._lock:
            for file in folder.glob(f".*{PARTIAL}"):  # A save that filled the disk has left no room for the manifest.
                file.unlink(missing_ok=True)
            for file in source.files:
                link_or_copy(file, folder / file.name)
        return [file.stem for file in source.files]

    def commit(
        self, path: str, shards_sha256: Sequence[str], *, config: SessionConfig, step: int, labels: Labels = NO_LABELS
    ) -> CheckpointInfo:
        """Make these shards the checkpoint. Until then, an earlier one of this path stays whole."""
        with self._lock:
            return self._commit(path, step=step, labels=labels, config=config, shards_sha256=shards_sha256)

    def name_export(self, path: str, step: int, adapter_digest: str, labels: Labels = NO_LABELS) -> CheckpointInfo:
        """Give a name to an adapter of the adapter store, which then never evicts it."""
        with self._lock:
            return self._commit(path, step=step, labels=labels, adapter_digest=adapter_digest)

    def set_expiry(self, path: str, expires: float | None) -> None:
        """Change the time at which a checkpoint expires. None keeps it until it is deleted."""
        if paths.kind_of(path) == paths.AUTOSAVE:
            raise InvalidInputError(f"{path} cannot expire: it lasts as long as its session")
        with self._lock:
            manifest = self._manifest(path)
            self._write_manifest(
                path, replace(manifest, labels=manifest.labels.model_copy(update={"expires": expires}))
            )

    def _commit(
        self,
        path: str,
        *,
        step: int,
        labels: Labels,
        config: SessionConfig | None = None,
        shards_sha256: Sequence[str] = (),
        adapter_digest: str = "",
    ) -> CheckpointInfo:
        manifest = Manifest(
            base=self._base,
            model=self._program.name,
            step=step,
            created=self._next_created(paths.session_id_of(path)),
            config=config,
            shards_sha256=shards_sha256,
            adapter_digest=adapter_digest,
            labels=labels,
        )
        self._write_manifest(path, manifest)
        return _info(path, manifest)

    def _write_manifest(self, path: str, manifest: Manifest) -> None:
        write_atomically(self._folder(path) / MANIFEST_FILE, manifest.to_bytes())
        self._next_expiry = min(self._next_expiry, manifest.labels.expires or math.inf)

    def _next_created(self, session_id: str) -> float:
        """Return the time, but after all of the session's checkpoints, so their order survives a clock set back."""
        if session_id not in self._last_created:
            earlier = [entry.created for entry in self.entries(session_id=session_id)]
            self._last_created[session_id] = max(earlier, default=0.0)
        created = max(time.time(), math.nextafter(self._last_created[session_id], math.inf))
        self._last_created[session_id] = created
        return created

    def _tidy(self, path: str) -> None:
        """Remove the files of ours that a training checkpoint does not need. If it is in use, its last user does."""
        if self._users[path]:
            return
        folder = self._folder(path)
        with contextlib.suppress(OSError, DamagedError, PreconditionError):
            needed: set[str] = set()
            if os.path.lexists(folder / MANIFEST_FILE):
                needed = {RECORD_FILE, *(file.name for file in self._shard_files(path))}
            for file in folder.iterdir():
                is_ours = file.name == RECORD_FILE or _SHARD_OR_PARTIAL_FILE.fullmatch(file.name)
                if is_ours and file.name not in needed:
                    file.unlink()
        _remove_empty_folders(folder)

    # Loading

    def config_of(self, path: str) -> SessionConfig:
        """Return a training checkpoint's config, and check that it was made for this base model."""
        manifest = self._manifest(path)
        if manifest.config is None:
            raise InvalidInputError(f"{path} is a sampler export; start a session from its adapter_digest instead")
        if not self._is_our_base(manifest.base):
            theirs = f"{manifest.model} ({manifest.base.get('weights_digest')})"
            ours = f"{self._program.name} ({self._program.weights_digest})"
            raise PreconditionError(f"{path} was made for another base model: {theirs}, not {ours}")
        try:
            manifest.config.check(self._program)
        except InvalidInputError as error:
            raise DamagedError(f"{path} is damaged: {error}") from error
        return manifest.config

    def stored(self, path: str, config: SessionConfig) -> Stored:
        """Find the tensors that a checkpoint with this config must have. Call it while `using` the path."""
        with self._lock:
            step = self._manifest(path).step
            files = self._shard_files(path)
        _check_present(path, files)
        return Stored(step, Shards.of(path, files, state_shapes(config, self._program)))

    def info(self, path: str) -> CheckpointInfo:
        """Describe a checkpoint, without reading its tensors."""
        return _info(path, self._manifest(path))

    def _is_our_base(self, base: Mapping[str, str]) -> bool:
        """A session that release 0.1 stored may name the base weights as that release read them."""
        return base == self._base or base == {**self._base, "weights_digest": self._program.legacy_weights_digest}

    # Listing

    def entries(self, kind: str = "*", session_id: str = "") -> list[CheckpointInfo]:
        """List the checkpoints, oldest first: all of them, or those of one kind or one session."""
        if session_id and not paths.is_valid_name(session_id):
            return []
        found = []
        for file in self._root.glob(f"{session_id or '*'}/{kind}/*/{MANIFEST_FILE}"):
            path = f"{paths.SCHEME}{file.parent.relative_to(self._root)}"
            try:
                found.append(self.info(path))
            except (DamagedError, PreconditionError):
                found.append(CheckpointInfo(path=path, damaged=True))
            except (NotFoundError, InvalidInputError):  # It was deleted just now, or is not ours.
                continue
        return sorted(found, key=lambda entry: (entry.created, entry.path))

    def newest_first(self, session_id: str) -> list[CheckpointInfo]:
        """List a session's training checkpoints whose manifests can be read."""
        entries = self.entries(session_id=session_id)
        return [entry for entry in reversed(entries) if not entry.damaged and not entry.adapter_digest]

    def exports(self) -> list[CheckpointInfo]:
        """List the names that adapters have."""
        entries = [*self.entries(kind=paths.SAMPLER), *self.entries(kind=paths.EXTERNAL)]
        return [entry for entry in entries if not entry.damaged]

    def exported_digests(self) -> set[str]:
        """Return the digests of the adapters that have a name."""
        return {entry.adapter_digest for entry in self.exports()}

    # Deleting

    @property
    def may_have_expired(self) -> bool:
        """Whether `expired` is worth calling. This reads no file."""
        return self._next_expiry <= time.time()

    def expired(self) -> list[str]:
        """Return the paths of the checkpoints whose time has come. Those that stay are found again in a minute."""
        with self._lock:
            now = time.time()
            times = {entry.path: entry.labels.expires for entry in self.entries() if entry.labels.expires}
            next_looks = [expires if expires > now else now + _RETRY_EXPIRY_SECONDS for expires in times.values()]
            self._next_expiry = min(next_looks, default=math.inf)
        return [path for path, expires in times.items() if expires <= now]

    def delete(self, path: str) -> bool:
        """Delete a checkpoint. Return whether its session lost its autosave, or the state that a restart would bring.

        That state is kept where it can be: the newest checkpoint of an autosaved session becomes its autosave.
        """
        folder = self._folder(path)
        manifest_file = folder / MANIFEST_FILE
        autosave = paths.autosave_path(paths.session_id_of(path))
        with self._lock:
            if not os.path.lexists(manifest_file):
                raise NotFoundError(f"there is no checkpoint {path}")
            lost = path == autosave
            if not lost and self._is_newest_of_autosaved_session(path):
                try:
                    self._move_to_autosave(path, autosave)
                except DamagedError:
                    lost = True
            if manifest_file.is_dir() and not manifest_file.is_symlink():
                shutil.rmtree(manifest_file)
            manifest_file.unlink(missing_ok=True)
            sync_folder(folder)
            if not self._users[path]:
                shutil.rmtree(folder, ignore_errors=True)  # The checkpoint is gone, whatever stays of its folder.
                _remove_empty_folders(folder)
        return lost

    def _is_newest_of_autosaved_session(self, path: str) -> bool:
        session_id = paths.session_id_of(path)
        if not self.entries(kind=paths.AUTOSAVE, session_id=session_id):
            return False
        checkpoints = self.newest_first(session_id)
        return bool(checkpoints) and checkpoints[0].path == path

    def _move_to_autosave(self, path: str, autosave: str) -> None:
        """Renaming the manifest deletes the checkpoint and replaces the autosave in one step, and needs no room."""
        files = self._shard_files(path)
        _check_present(path, files)
        shards.verify(path, files)  # A damaged checkpoint must not replace a whole autosave.
        autosave_folder = self._folder(autosave)
        for file in files:
            link_or_copy(file, autosave_folder / file.name)
        os.replace(self._folder(path) / MANIFEST_FILE, autosave_folder / MANIFEST_FILE)
        sync_folder(autosave_folder)
        self._tidy(autosave)

    # A session's record, which lies beside its autosave and is deleted with it

    def read_record(self, session_id: str) -> bytes:
        return _read_plain_file(self._record_file(session_id))

    def write_record(self, session_id: str, data: bytes) -> None:
        file = self._record_file(session_id)
        with self._lock:
            is_unchanged = file.is_file() and file.read_bytes() == data
            if not is_unchanged:
                write_atomically(file, data)

    # Finding a checkpoint's files

    def _folder(self, path: str) -> Path:
        folder = self._root / paths.relative_folder(path)
        if os.path.realpath(folder) != str(folder):
            raise InvalidInputError(f"'{path}' leads through a link, and links are not followed in the state folder")
        return folder

    def _manifest(self, path: str) -> Manifest:
        try:
            data = _read_plain_file(self._folder(path) / MANIFEST_FILE)
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(
                f"there is no checkpoint {path}: it was never saved, was deleted, or has expired"
            ) from None
        return Manifest.from_bytes(data, path)

    def _shard_files(self, path: str) -> list[Path]:
        folder = self._folder(path)
        return [folder / f"{checksum}.safetensors" for checksum in self._manifest(path).shards_sha256]

    def _record_file(self, session_id: str) -> Path:
        return self._folder(paths.autosave_path(session_id)) / RECORD_FILE


def _info(path: str, manifest: Manifest) -> CheckpointInfo:
    labels = manifest.labels
    if paths.kind_of(path) == paths.AUTOSAVE:  # It may be a renamed checkpoint, whose expiry no longer holds.
        labels = labels.model_copy(update={"expires": None})
    return CheckpointInfo(
        path=path,
        step=manifest.step,
        created=manifest.created,
        adapter_digest=manifest.adapter_digest,
        config=manifest.config,
        labels=labels,
    )


def _check_plain(file: Path) -> None:
    if file.is_symlink() or file.is_dir():
        raise DamagedError(f"the checkpoint's {file.name} is a link or a folder, and only plain files are read")


def _read_plain_file(file: Path) -> bytes:
    _check_plain(file)
    return file.read_bytes()


def _check_present(path: str, files: Sequence[Path]) -> None:
    """Open each shard, since safetensors would report one that it may not read as missing."""
    for file in files:
        _check_plain(file)
        try:
            file.open("rb").close()
        except FileNotFoundError:
            raise DamagedError(f"{path} is damaged: its tensors are missing ({file.name})") from None


def _remove_empty_folders(checkpoint_folder: Path) -> None:
    """Remove a checkpoint's folder, its kind's and its session's, as far as they are empty."""
    kind_folder = checkpoint_folder.parent
    with contextlib.suppress(OSError):
        for folder in (checkpoint_folder, kind_folder, kind_folder.parent):
            if folder.exists():
                folder.rmdir()
