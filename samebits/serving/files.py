"""Writes files so that a crash leaves the old content or the new, and never a part."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

PARTIAL = ".partial"  # the suffix of a file that is still being written
_COPIED_BYTES = 1 << 20  # at a time


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut. Syncing a file does not sync its name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_partial(folder: Path, parts: Iterable[bytes | memoryview]) -> Path:
    """Write a file under a hidden name of its own, for `put_in_place`."""
    descriptor, name = tempfile.mkstemp(suffix=PARTIAL, prefix=".", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)


def append(path: Path, parts: Iterable[bytes | memoryview], *, durable: bool = False) -> None:
    """Add to a file, and sync it if it must be `durable`. If it was deleted meanwhile, it is not made again."""
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.writelines(parts)
        if durable:
            file.flush()
            os.fsync(file)


def put_in_place(partial: Path, path: Path, *, durable: bool) -> None:
    """Give a finished file its name, or else delete it. With `durable`, it survives a power cut once this returns."""
    try:
        if durable:
            with partial.open("rb") as file:
                os.fsync(file)
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def make_folders(folder: Path) -> None:
    """Make a folder and its parents, if need be, so that they survive a power cut."""
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for new_folder in new_folders:
        sync_folder(new_folder.parent)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write a file, and make its folders if need be. With `durable`, it survives a power cut once this returns."""
    make_folders(path.parent)
    put_in_place(write_partial(path.parent, [data]), path, durable=durable)


def link_or_copy(source: Path, path: Path) -> None:
    """Durably give `path` the content of `source`. A hard link takes no room, but some file systems have none."""
    link = path.with_name(f".{path.name}{PARTIAL}")
    try:
        os.link(source, link)
    except OSError:
        with source.open("rb") as file:
            copy = write_partial(path.parent, iter(lambda: file.read(_COPIED_BYTES), b""))
        put_in_place(copy, path, durable=True)
        return
    try:
        os.replace(link, path)
    finally:
        link.unlink(missing_ok=True)  # renaming does nothing if both names are already one file
    sync_folder(path.parent)
