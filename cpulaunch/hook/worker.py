"""The settings of the worker that this process belongs to, and the helpers that all patches use."""

import os
import sys

from . import protocol

# Read once, because the program may clear its variables.
settings = protocol.Settings()


def read_settings() -> None:
    """Read the settings. A worker's first Python adds its pid, so that its children know that they are not first."""
    global settings
    settings = protocol.settings_in(os.environ)
    if settings.secret and not settings.first_python:
        pass_on(settings.replace(first_python=os.getpid()))


def read_settings_before_program() -> None:
    """Read the settings with the standard library's `json`, and then unload whatever that has imported.

    The program may have a json.py or an enum.py of its own, which must neither run now nor be hidden later.
    """
    loaded = set(sys.modules)
    sys.path.insert(0, os.path.dirname(os.__file__))
    try:
        read_settings()
    finally:
        del sys.path[0]
        for name in sys.modules.keys() - loaded:
            del sys.modules[name]


def pass_on(changed: protocol.Settings) -> None:
    """Change the settings, for this process and those that it starts."""
    global settings
    settings = changed
    os.environ[protocol.VARIABLE] = changed.encode()


def replace_descriptor(own: int, lent: int) -> None:
    """Put the launcher's socket in the place of the program's, and keep its blocking and inheritance flags."""
    is_blocking = os.get_blocking(own)
    os.dup2(lent, own, os.get_inheritable(own))
    os.close(lent)
    os.set_blocking(own, is_blocking)


def warn(message: str) -> None:
    """Write a warning to stderr, as the launcher's `-q` and `--log-format` ask."""
    _write("warning", message)


def note(message: str) -> None:
    """Write a note to stderr in the first worker only, since all workers would say the same."""
    if os.environ.get("CPULAUNCH_WORKER_RANK", "0") == "0":
        _write("note", message)


def _write(level: str, message: str) -> None:
    line = f"cpulaunch: {level}: {message}"
    if settings.log == "json":
        import json
        from datetime import datetime, timezone

        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        rank = int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))
        line = json.dumps({"time": time, "level": level, "event": "hook", "rank": rank, "message": message})
    if sys.stderr and settings.log != "quiet":
        sys.stderr.write(f"{line}\n")
