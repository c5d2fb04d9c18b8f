"""The processor's brand and instruction sets, for reports. Never on the launch path: py-cpuinfo takes a second."""

import json
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

from cpulaunch.host.sysroot import Sysroot, fields

_TIMEOUT = 10.0
_MATTERS_FOR_INFERENCE = "sse4", "avx", "fma", "f16c", "amx", "neon", "asimd", "sve", "bf16", "i8mm"


class Processor(NamedTuple):
    """`source` says whether py-cpuinfo answered or /proc/cpuinfo had to."""

    brand: str
    instruction_sets: list[str]
    source: str


def read_processor(root: Sysroot) -> Processor:
    info = _ask_py_cpuinfo() if root.live else {}
    if info.get("brand_raw"):
        return Processor(info["brand_raw"], _instruction_sets(info.get("flags", [])), "py-cpuinfo")
    cpuinfo = fields(root.text("/proc/cpuinfo"))
    listed = cpuinfo.get("flags", cpuinfo.get("Features", ""))
    return Processor(cpuinfo.get("model name") or "unknown", _instruction_sets(listed.split()), "/proc/cpuinfo")


def _instruction_sets(flags: list[str]) -> list[str]:
    # py-cpuinfo merges sources that spell a flag with and without an underscore. The longer spelling wins.
    spellings = {flag.replace("_", ""): flag for flag in sorted(flags, key=len)}
    return sorted(flag for flag in spellings.values() if flag.startswith(_MATTERS_FOR_INFERENCE))


def _ask_py_cpuinfo() -> dict[str, Any]:
    """Ask in a process group of its own, because it starts helpers that a timeout must end too."""
    command = [sys.executable, "-m", "cpuinfo", "--json"]
    try:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd="/", start_new_session=True
        ) as child:
            try:
                output, _ = child.communicate(timeout=_TIMEOUT)
                return dict(json.loads(output))
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired):
        return {}
