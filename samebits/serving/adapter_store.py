"""Adapters on disk, named by their digest."""

import itertools
import re
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from samebits import adapters
from samebits.adapters import Version
from samebits.errors import DamagedError, InvalidInputError, NotFoundError
from samebits.program import Program
from samebits.serving.files import write_atomically

DIGEST = re.compile("[0-9a-f]{32}")


class AdapterStore:
    """Keeps the `keep` most recently used adapters, and those that `pinned` names."""

    def __init__(
        self, folder: Path, program: Program, keep: int, pinned: Callable[[], Collection[str]] = tuple
    ) -> None:
        self._folder, self._program, self._keep, self._pinned = folder, program, keep, pinned
        self._writing, self._using, self._clock = threading.Lock(), threading.Lock(), itertools.count()
        files = sorted(folder.glob("*.safetensors"), key=lambda path: path.stat().st_mtime)
        self._by_use = {path.stem: next(self._clock) for path in files}

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"

    def put(self, digest: str, data: bytes, pin: Callable[[], object] | None = None) -> str:
        """`data` is from `Adapter.to_bytes`. `pin` makes `pinned` name it, and runs once the file is safely on disk."""
        path = self._path(digest)
        with self._writing:
            # A file that is already here may be pinned, so its replacement must be as durable.
            write_atomically(path, data, durable=bool(pin) or path.exists())
            if pin:
                pin()
            self._by_use[digest] = next(self._clock)
            if len(self._by_use) > self._keep:
                for old in sorted(self._by_use.keys() - self._pinned(), key=self._by_use.__getitem__)[: -self._keep]:
                    with self._using:
                        del self._by_use[old]
                    self._path(old).unlink(missing_ok=True)
        return digest

    def use(self, digest: str) -> None:
        """Check that the adapter is here, and mark it as recently used."""
        if not DIGEST.fullmatch(digest):
            raise InvalidInputError(f"adapter_digest '{digest}' is not 32 hexadecimal digits")
        with self._using:
            if digest not in self._by_use:
                raise NotFoundError(
                    f"there is no adapter {digest}: it was never uploaded or published here, or it has no name and"
                    f" is no longer among the {self._keep} most recently used"
                )
            self._by_use[digest] = next(self._clock)

    def read(self, digest: str) -> bytes:
        self.use(digest)
        try:
            return self._path(digest).read_bytes()
        except FileNotFoundError as error:
            raise NotFoundError(f"the file of adapter {digest} is gone") from error

    def get(self, digest: str) -> Version:
        data = self.read(digest)
        try:
            adapter = adapters.parse(data, None, self._program)
        except InvalidInputError as error:
            raise DamagedError(f"the stored adapter {digest} is damaged or made for another model: {error}") from error
        if adapter.digest != digest:
            raise DamagedError(f"the stored adapter {digest} is damaged: its content has the digest {adapter.digest}")
        return adapter
