"""Replace `{rank}` and the other placeholders in arguments and `--env` values."""

import re
from collections.abc import Iterable

from cpulaunch.core.model import Note, Worker
from cpulaunch.errors import UsageError

_PLACEHOLDER = r"\{(rank|ninstances|threads|cpus|port)\}"


def expand(text: str, worker: Worker, count: int, port: int | str | None) -> str:
    """Fill in the five placeholders. Other braces stay as they are."""
    if port is None and "{port}" in text:
        raise UsageError("{port} has no value", "give --base-port or --listen")
    values = {"rank": worker.rank, "ninstances": count, "threads": worker.threads, "cpus": worker.cpus, "port": port}
    return re.sub(_PLACEHOLDER, lambda match: str(values[match[1]]), text)


def names_a_port(texts: Iterable[str]) -> bool:
    return any("{port}" in text.replace("${port}", "") for text in texts)


def unexpanded(texts: Iterable[str]) -> list[Note]:
    """Point out the placeholders that the workers will get as they are. `${rank}` is a shell's."""
    braced = [text for text in texts if "{" in text]
    found = {match[0]: None for text in braced for match in re.finditer(rf"(?<!\$){_PLACEHOLDER}", text)}
    if not found:
        return []
    return [Note("not-expanded", f"the workers get {', '.join(found)} as written", "add --expand to fill in values")]
