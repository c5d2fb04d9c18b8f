"""Write a user's file whole or not at all."""

import contextlib
import os

from cpulaunch.errors import CpulaunchError, UsageError


def is_stream(path: str) -> bool:
    return path.startswith("/dev/std") or (os.path.exists(path) and not os.path.isfile(path))


def check_writable(path: str) -> None:
    """Refuse a path now, so that the work that would fill it is not lost later."""
    place = path if is_stream(path) else os.path.dirname(os.path.realpath(path)) + "/"
    if not path or path.endswith("/") or os.path.isdir(path) or not os.access(place, os.W_OK):
        raise UsageError(f"cannot write {path!r}", "name a file in a folder that exists and is writable")


def write_whole(path: str, content: bytes) -> None:
    """Replace a file in one step. A pipe or a device is written as it is."""
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".cpulaunch-{os.urandom(6).hex()}")
    try:
        if is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
            return
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(draft, os.stat(target).st_mode & 0o777)
            file.write(content)
        os.replace(draft, target)
    except OSError as error:
        raise CpulaunchError(f"cannot write {path!r}: {error.strerror}", "free some space, or name another") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
