"""The entry point of `cpulaunch` and of `python -m cpulaunch`."""

import _signal  # type: ignore[import-not-found]
import os
import sys

# Before anything that takes time, `signal` included: no signal may be lost now, or end in a traceback.
if sys.platform.startswith("linux"):
    _CALLERS_MASK = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())


def main(python: str | None = None) -> None:
    """Run the command line. `python` is the interpreter for scripts, if not the one on PATH."""
    if not sys.platform.startswith("linux"):
        sys.stderr.write(f"cpulaunch: this is {sys.platform}, and only Linux is supported; use a Linux container\n")
        sys.exit(125)
    _fill_closed_streams()
    # These are imported only now, because signals must be blocked and the platform checked first.
    from cpulaunch.cli.main import run
    from cpulaunch.linux import signals

    # `run` has flushed what can be written. Python's own exit would try the rest again, and print a traceback.
    os._exit(run(sys.argv[1:], signals.hold(_CALLERS_MASK), python))


def _fill_closed_streams() -> None:
    """Open /dev/null on each closed standard stream, so that no descriptor of the launcher's takes its number."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


if __name__ == "__main__":
    main(sys.executable)
