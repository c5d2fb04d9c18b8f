"""The cache of packed weights: a folder for each key, which appears whole or not at all.

Readers take no lock. One lock covers all writers, so whoever holds it may delete anything that is unfinished.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
from typing import Any, Callable, Iterator

from .. import worker
from ..cache import private_folder
from ..temporary import remove_after_use

LIMIT = 8 << 30
_MANIFEST, _UNFINISHED = "manifest.json", "unfinished"
# Packing writes the weights plain and packed, and then both again to align them.
_ROOM_FACTOR = 4
_LOCK_TIMEOUT, _SLOWEST_BYTES_A_SECOND = 60, 10 << 20


def _stamp(path: str) -> list[int]:
    """Return a file's identity, size and times. These miss writes through a mapping, so use them on our own files."""
    status = os.stat(path)
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digest(path: str) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 16), b""):
            content.update(block)
    return content.hexdigest()


def _write(path: str, value: object) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(value, file)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _newest_first(folder: str) -> list[os.DirEntry[str]]:
    return sorted(os.scandir(folder), key=lambda item: item.stat().st_mtime_ns, reverse=True)


def _read_entry(entry: str) -> dict[str, Any] | None:
    """Return the facts that were stored with an entry, or None if it is missing or damaged."""
    try:
        with open(os.path.join(entry, _MANIFEST)) as file:
            manifest = json.load(file)
        for name, (stored_stamp, stored_digest) in manifest["files"].items():
            path = os.path.join(entry, name)
            # A cache that was copied, as into an image, has new stamps.
            if _stamp(path) != stored_stamp and digest(path) != stored_digest:
                return None
        facts = dict(manifest["facts"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # Entries leave in the order of their last use.
    return facts


def _size(entry: str) -> int:
    return sum(file.stat().st_size for file in os.scandir(entry))


def _evict(folder: str, room: int) -> None:
    """Delete the entries that do not fit in `room`. Workers that have mapped one keep their pages."""
    for entry in _newest_first(folder):
        if entry.is_dir() and not entry.name.startswith(_UNFINISHED):
            room -= _size(entry.path)
            if room < 0:
                shutil.rmtree(entry)


def _write_entry(entry: str, size: int, fill: Callable[[str], dict[str, Any]]) -> None:
    folder = os.path.dirname(entry)
    # A killed writer's folder may be in the middle of its removal, so the name is new each time.
    unfinished = os.path.join(folder, f"{_UNFINISHED}-{os.urandom(8).hex()}")
    for name in os.listdir(folder):
        if name.startswith(_UNFINISHED) or name == os.path.basename(entry):
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
    if shutil.disk_usage(folder).free < _ROOM_FACTOR * size:
        raise OSError(errno.ENOSPC, f"packing needs {_ROOM_FACTOR * size >> 20} MiB free", folder)
    in_use = remove_after_use(unfinished)
    try:
        os.mkdir(unfinished, 0o700)
        facts, files = fill(unfinished), {}
        for file in list(os.scandir(unfinished)):
            os.chmod(file, 0o600)
            _sync(file.path)
            files[file.name] = _stamp(file.path), digest(file.path)
        _write(os.path.join(unfinished, _MANIFEST), {"files": files, "facts": facts})
        _sync(os.path.join(unfinished, _MANIFEST))
        _sync(unfinished)
        _evict(folder, LIMIT - _size(unfinished))
        os.rename(unfinished, entry)
        _sync(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        os.close(in_use)


@contextlib.contextmanager
def _writers_lock(folder: str, seconds: float) -> Iterator[None]:
    descriptor = os.open(os.path.join(folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + seconds
        while True:  # flock has no time limit of its own, and the holder may have been stopped.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process has held the lock of {folder} for {seconds:.0f} s") from None
            time.sleep(0.02)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
    finally:
        os.close(descriptor)


def get(key: str, size: int, fill: Callable[[str], dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """Return the folder and facts of a sound entry. If there is none, `fill` writes its files and returns its facts."""
    node = worker.settings.node  # A file has its pages on one node only.
    folder = private_folder(worker.settings.cache, "weights" if node is None else f"weights-node{node}")
    entry = os.path.join(folder, key)
    facts = _read_entry(entry)
    if facts is None:
        with _writers_lock(folder, _LOCK_TIMEOUT + size / _SLOWEST_BYTES_A_SECOND):
            facts = _read_entry(entry)
            if facts is None:
                _write_entry(entry, size, fill)
                facts = _read_entry(entry)
    if facts is None:
        raise OSError(errno.EIO, "what was written cannot be read back", entry)
    return entry, facts
