"""Replace `{rank}` and the other placeholders in arguments and `--env` values."""

import re
from collections.abc import Iterable

from cpulaunch.core.model import Note, Worker
from cpulaunch.errors import UsageError

_PLACEHOLDER = r"(?<!\$)\{(rank|ninstances|threads|cpus|port)\}"  # `${rank}` is a shell's variable.


def fill(text: str, **values: object) -> str:
    """Replace the placeholders that `values` names. Other braces, and those after a `$`, stay as they are."""
    return re.sub(_PLACEHOLDER, lambda match: str(values.get(match[1], match[0])), text)


def expand(text: str, worker: Worker, count: int, port: int | str | None) -> str:
    """Fill in all five placeholders for one worker."""
    if port is None and names_a_port([text]):
        raise UsageError("{port} has no value", "give --base-port or --listen")
    return fill(text, rank=worker.rank, ninstances=count, threads=worker.threads, cpus=worker.cpus, port=port)


def _found(texts: Iterable[str]) -> list[str]:
    """Return each placeholder that the texts hold, once."""
    return list({match[0]: None for text in texts if "{" in text for match in re.finditer(_PLACEHOLDER, text)})


def names_a_port(texts: Iterable[str]) -> bool:
    return "{port}" in _found(texts)


def unexpanded(texts: Iterable[str]) -> list[Note]:
    """Point out the placeholders that the workers will get as they are."""
    if not (found := _found(texts)):
        return []
    return [Note("not-expanded", f"the workers get {', '.join(found)} as written", "add --expand to fill in values")]
