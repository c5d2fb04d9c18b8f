"""The worker that this process belongs to: its settings, what it is lent, and how it warns."""

import os
import sys

from . import protocol

# Read once, because the program may clear its variables.
settings = protocol.Settings()


def read_settings() -> None:
    """The first Python to do so marks them, so that those which it starts know that they are not the first."""
    global settings
    settings = protocol.settings_in(os.environ)
    if settings.secret and not settings.first_python:
        os.environ[protocol.VARIABLE] = protocol.with_first_python(os.environ[protocol.VARIABLE], os.getpid())
        settings = settings.replace(first_python=os.getpid())


def pass_on(changed: protocol.Settings) -> None:
    """Change the settings, for this process and those that it starts."""
    global settings
    settings = changed
    os.environ[protocol.VARIABLE] = changed.encode()


def replace_descriptor(own: int, lent: int) -> None:
    """Put a socket from the launcher in the place of the program's, as that was set up."""
    is_blocking = os.get_blocking(own)
    os.dup2(lent, own, os.get_inheritable(own))
    os.close(lent)
    os.set_blocking(own, is_blocking)


def warn(message: str) -> None:
    """Write as the launcher's `-q` and `--log-format` ask."""
    line = f"cpulaunch: warning: {message}"
    if settings.log == "json":
        import json
        from datetime import datetime, timezone

        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        rank = int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))
        line = json.dumps({"time": time, "level": "warning", "event": "hook", "rank": rank, "message": message})
    if sys.stderr and settings.log != "quiet":
        sys.stderr.write(f"{line}\n")
