"""The trainer's `--state-dir`: its lock, its files' names, and the clearing of what a crash left behind.

lock
adapters/DIGEST.safetensors
checkpoints/SESSION/KIND/NAME/manifest.json
checkpoints/SESSION/KIND/NAME/SHA256.safetensors, one for each shard
checkpoints/SESSION/autosave/latest/session.json
owners/OWNER/adapters/ and owners/OWNER/checkpoints/, where callers are authenticated
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from samebits.errors import InvalidInputError, PreconditionError
from samebits.serving.files import PARTIAL

MANIFEST_FILE = "manifest.json"
RECORD_FILE = "session.json"


@contextlib.contextmanager
def locked(path: str) -> Iterator[Path]:
    """Hold the state folder. Only one trainer can, which may therefore clear what is half-written."""
    folder = Path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise InvalidInputError(f"--state-dir {path} cannot be used: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PreconditionError(f"another trainer is using --state-dir {path}") from None
        for owner_folder in (folder, *folder.glob("owners/*")):
            _sweep(owner_folder.resolve())
        yield folder


def _sweep(owner_folder: Path) -> None:
    """Remove an owner's partial files, and the files of checkpoints that never got their manifest."""
    leftovers = [*owner_folder.glob(f"adapters/.*{PARTIAL}"), *owner_folder.glob(f"checkpoints/*/*/*/.*{PARTIAL}")]
    for pattern in ("*.safetensors", RECORD_FILE):
        for file in owner_folder.glob(f"checkpoints/*/*/*/{pattern}"):
            if not os.path.lexists(file.with_name(MANIFEST_FILE)):
                leftovers.append(file)
    for file in leftovers:
        if file.is_file() and file.resolve() == file:  # Links are never followed.
            file.unlink()
