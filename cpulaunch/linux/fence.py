"""A seccomp filter that turns `sched_setaffinity` into a successful no-op. An error instead would kill libgomp."""

import os

from cpulaunch.errors import CpulaunchError
from cpulaunch.linux import libc, trial_run
from cpulaunch.linux.libc import AND, IF_EQUAL, LOAD_WORD, RETURN

# For each processor: its audit architectures, the 32-bit one included, and the call's number in each.
_CALLS = {
    "x86_64": ((0xC000003E, 203), (0x40000003, 241)),
    "aarch64": ((0xC00000B7, 122), (0x40000028, 241)),
}
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_WITHOUT_X32_BIT = 0xBFFFFFFF
_ALLOW, _SUCCEED_WITHOUT_RUNNING = 0x7FFF0000, 0x00050000


def program(processor: str) -> list[libc.Instruction]:
    instructions = []
    for architecture, number in _CALLS[processor]:
        instructions += [
            (LOAD_WORD, 0, 0, _ARCHITECTURE_OFFSET),
            (IF_EQUAL, 0, 4, architecture),
            (LOAD_WORD, 0, 0, _NUMBER_OFFSET),
            (AND, 0, 0, _WITHOUT_X32_BIT),
            (IF_EQUAL, 0, 1, number),
            (RETURN, 0, 0, _SUCCEED_WITHOUT_RUNNING),
        ]
    return [*instructions, (RETURN, 0, 0, _ALLOW)]


def install() -> None:
    """Fence this process and everything that it will start."""
    libc.install_seccomp(libc.Filter(program(os.uname().machine)))


def fault() -> str | None:
    """Return why the fence cannot be installed here, or None."""
    processor = os.uname().machine
    if processor not in _CALLS:
        return f"it has no filter for {processor}"
    return trial_run.calling(install).outcome()[0]


def require() -> None:
    if reason := fault():
        raise CpulaunchError(f"--confine fence does not work here: {reason}", "use --confine watch")
