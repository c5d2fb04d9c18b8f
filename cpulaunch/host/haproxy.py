"""Find an HAProxy that is new enough."""

import os
import re
import subprocess
from collections.abc import Mapping

from cpulaunch.errors import UsageError
from cpulaunch.host import executables

_OLDEST = 2, 6
_FAULTY = (3, 2, 0), (3, 2, 1)  # `leastconn` loops without end when a request is sent to another worker
_INSTALL = (
    "install HAProxy 2.6 or later: `apt install haproxy`, "
    "on Ubuntu 22.04 after `add-apt-repository ppa:vbernat/haproxy-2.8`"
)
_VERSION_TIMEOUT = 60


def find(environ: Mapping[str, str], wanted_for: str = "--balance requests") -> str:
    """Return the path of HAProxy. Also search the sbin folders, which are usually on the PATH of root alone."""
    folders = environ.get("PATH", os.defpath).split(":")
    beside = [os.path.join(folder.removesuffix("/")[:-3], "sbin") for folder in folders if _is_bin(folder)]
    path = executables.which("haproxy", {"PATH": ":".join(folders + beside)})
    if path is None:
        raise UsageError(f"{wanted_for} needs haproxy, which is not on PATH", _INSTALL)
    version = _version(path, environ)
    if version is None:
        raise UsageError(f"{wanted_for} needs HAProxy, and `{path} -v` tells no version", _INSTALL)
    refusal = f"{wanted_for} cannot use {path}, which is version {'.'.join(map(str, version))}"
    if version < _OLDEST:
        raise UsageError(refusal, _INSTALL)
    if version in _FAULTY:
        raise UsageError(f"{refusal} and can crash when a worker dies", "upgrade it to 3.2.2 or later")
    return os.path.abspath(path)


def _is_bin(folder: str) -> bool:
    return os.path.basename(folder.removesuffix("/")) == "bin"


def _version(path: str, environ: Mapping[str, str]) -> tuple[int, ...] | None:
    try:
        result = subprocess.run(
            [path, "-v"], env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(rb"HA-?Proxy version ([0-9]+)\.([0-9]+)(?:\.([0-9]+))?", result.stdout)
    return tuple(map(int, match.groups(b"0"))) if match else None
