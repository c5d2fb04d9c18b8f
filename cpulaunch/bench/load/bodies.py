"""Read the request bodies of `--bodies`, and hand them out in a seeded order."""

import hashlib
import io
import json
import mimetypes
import os
import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from cpulaunch.errors import LimitError, UsageError

MOST_BYTES, MOST_BODIES = 256 << 20, 1_000_000
_JSON = "application/json"
_HINT = "name a text file with one body on each line, or a folder with one in each file"


class Body(NamedTuple):
    content: bytes
    content_type: str

    def __repr__(self) -> str:
        """Leave out the content, which may be private."""
        return f"{len(self.content)} bytes of {self.content_type}"


def read(path: str) -> list[Body]:
    """Return the lines of a file that are not blank, or the files under a folder that are not hidden or empty."""
    try:
        bodies = list(islice(_files(path) if os.path.isdir(path) else _lines(path), MOST_BODIES + 1))
    except OSError as error:
        raise UsageError(f"--bodies: cannot read {error.filename or path!r}: {error.strerror}", _HINT) from None
    except UnicodeDecodeError:
        hint = "save it as UTF-8, or name a folder with one body in each file"
        raise UsageError(f"--bodies {path!r} is not UTF-8 text", hint) from None
    if len(bodies) > MOST_BODIES:
        raise _past_the_limit(path, f"{MOST_BODIES:,} bodies")
    if not bodies:
        raise UsageError(f"--bodies {path!r} holds no body", _HINT)
    return bodies


def _past_the_limit(path: str, limit: str) -> LimitError:
    return LimitError(f"--bodies {path!r} is past the limit of {limit}", "use a smaller sample")


def _content(file: str | Path, most_bytes: int, given_path: str) -> bytes:
    with open(file, "rb") as stream:
        content = stream.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise _past_the_limit(given_path, f"{MOST_BYTES >> 20} MiB")
    return content


def _content_type(name: str) -> str:
    if name.lower().endswith((".jsonl", ".ndjson")):  # Each line of these is a JSON document.
        return _JSON
    return mimetypes.guess_type(name)[0] or "application/octet-stream"


def _lines(path: str) -> Iterator[Body]:
    content_type = _content_type(path)
    text = io.TextIOWrapper(io.BytesIO(_content(path, MOST_BYTES, path)), encoding="utf-8-sig")
    for number, line in enumerate(text, 1):
        if line.strip():
            if content_type == _JSON:
                _require_json(path, number, line)
            yield Body(line.removesuffix("\n").encode(), content_type)


def _require_json(path: str, number: int, line: str) -> None:
    """Refuse a line that is not JSON, as when one document is spread over many lines."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        message = f"--bodies {path!r}: line {number} is not a whole JSON document"
        raise UsageError(message, "put one on each line, or name a folder with one in each file") from None


def _files(path: str) -> Iterator[Body]:
    def fail(error: OSError) -> None:
        raise error

    room = MOST_BYTES
    for folder, subfolders, names in os.walk(path, onerror=fail):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if file.is_file() and (content := _content(file, room, path)):
                room -= len(content)
                yield Body(content, _content_type(file.name))


def checksum(bodies: Sequence[Body]) -> str:
    """Return a SHA-256 of all the bodies, by which a later run knows whether it sends the same ones."""
    return hashlib.sha256(b"".join(hashlib.sha256(body.content).digest() for body in bodies)).hexdigest()


class Rotation:
    """A rotation hands out the bodies in a shuffled order, and begins again only when it has used them all."""

    def __init__(self, bodies: Sequence[Body], seed: int) -> None:
        self._order = cycle(random.Random(seed).sample(bodies, len(bodies)))
        self._distinct: set[bytes] = set()
        self.sent = 0

    def take(self) -> Body:
        body = next(self._order)
        self._distinct.add(body.content)
        self.sent += 1
        return body

    @property
    def repeated(self) -> int:
        """Count the bodies that were handed out after an equal one."""
        return self.sent - len(self._distinct)
