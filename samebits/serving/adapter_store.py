"""One owner's uploaded and published adapters, as files that are named by their digest."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from samebits import adapters
from samebits.adapters.adapter import Version
from samebits.adapters.file import DIGEST
from samebits.errors import DamagedError, InvalidInputError, NotFoundError
from samebits.program import Program
from samebits.serving.files import make_folders, put_in_place, write_partial
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE


class PeftFile(NamedTuple):
    size: int  # in bytes
    parts: Iterator[memoryview]


class AdapterStore:
    """Keeps the `keep` most recently used adapters, and never evicts those whose digests `pinned` or `held` returns.

    Held adapters, such as each session's latest, count among the `keep`. Pinned ones, the named exports, do not. Those
    two sets change outside the store, so a plain LRU cache cannot decide what to evict.
    """

    def __init__(
        self,
        folder: Path,
        program: Program,
        keep: int,
        pinned: Callable[[], Collection[str]] = tuple,
        held: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._folder = folder
        self._program = program
        self._keep = keep
        self._pinned = pinned
        self._held = held
        self._write_lock = threading.Lock()  # is held through a slow write, so readers never take it
        self._order_lock = threading.Lock()  # guards `_digests`

        files = [path for path in folder.glob("*.safetensors") if DIGEST.fullmatch(path.stem)]
        files.sort(key=lambda path: path.lstat().st_mtime)
        self._digests = OrderedDict.fromkeys(path.stem for path in files)  # the least recently used first

    def put(self, version: Version) -> str:
        """Store a version, and return its digest."""
        self.add(version.digest, self.write(version.file_parts(self._program.name)))
        return version.digest

    def write(self, parts: Iterable[bytes | memoryview]) -> Path:
        """Write an adapter's file, which is no part of the store yet. The caller must `add` it or delete it."""
        make_folders(self._folder)
        return write_partial(self._folder, parts)

    def add(self, digest: str, file: Path, claim: Callable[[], object] | None = None, *, durable: bool = False) -> None:
        """Take a file from `write` into the store. With `durable` it survives a power cut.

        `claim` makes `pinned` or `held` name the adapter. It runs once the file is in place, before any eviction.
        """
        path = self._path(digest)
        with self._write_lock:
            # A file that is already here may be pinned, so its replacement must be as durable.
            put_in_place(file, path, durable=durable or path.exists())
            with self._order_lock:
                self._digests[digest] = None
                self._digests.move_to_end(digest)
            if claim:
                claim()
            with contextlib.suppress(OSError):  # the adapter is stored, and the next one evicts what this could not
                self._evict()

    def use(self, digest: str) -> None:
        """Check that the adapter is here, and mark it as recently used."""
        if not digest:
            raise InvalidInputError("the base model has no adapter; download_model gives its weights")
        if not DIGEST.fullmatch(digest):
            raise InvalidInputError(f"adapter_digest '{digest}' is not 32 hexadecimal digits")
        with self._order_lock:
            if digest in self._digests:
                self._digests.move_to_end(digest)
                return
        if digest in self._pinned():
            raise DamagedError(f"the adapter {digest} has a name, but its file is gone")
        raise NotFoundError(
            f"there is no adapter {digest}: it was never uploaded or published here, or it has no name and"
            f" is no longer among the {self._keep} most recently used (--keep-adapters); upload_adapter sends one"
        )

    def get(self, digest: str) -> Version:
        """Return the adapter, memory-mapped and checked against its digest."""
        self.use(digest)
        path = self._path(digest)
        try:
            adapter = adapters.parse(path, config=None, program=self._program)
        except InvalidInputError as error:
            self.use(digest)  # which raises NotFoundError if it was evicted just now
            reason = f"damaged or made for another model: {error}" if path.is_file() else "damaged: its file is gone"
            raise DamagedError(f"the stored adapter {digest} is {reason}") from error
        if adapter.digest != digest:
            raise DamagedError(f"the stored adapter {digest} is damaged: its content has the digest {adapter.digest}")
        return adapter

    def read(self, digest: str) -> Iterator[memoryview]:
        """Check the adapter against its digest, and return its file in parts."""
        return self.get(digest).file_parts(self._program.name)

    def peft_files(self, digest: str) -> dict[str, PeftFile]:
        """Return the adapter as the files of a PEFT folder, by their names."""
        adapter = self.get(digest)
        base_model = self._program.name
        config = memoryview(adapter.config(base_model).encode())
        return {
            CONFIG_FILE: PeftFile(len(config), parts=iter([config])),
            WEIGHTS_FILE: PeftFile(adapter.file_layout(base_model).size, parts=adapter.file_parts(base_model)),
        }

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"

    def _evict(self) -> None:
        if len(self._digests) <= self._keep:
            return
        pinned = set(self._pinned())
        with self._order_lock:
            unpinned = [digest for digest in self._digests if digest not in pinned]
        too_old = set(unpinned[: -self._keep])
        for digest in too_old.difference(self._held()):
            with self._order_lock:
                del self._digests[digest]
            self._path(digest).unlink(missing_ok=True)
