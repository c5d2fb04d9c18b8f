"""The entry point of `cpulaunch` and of `python -m cpulaunch`."""

import os
import sys


def main(python: str | None = None) -> None:
    """Run the command line. `python` is the interpreter for scripts, if not the one on PATH."""
    if not sys.platform.startswith("linux"):
        sys.stderr.write(f"cpulaunch: this is {sys.platform}, and only Linux is supported; use a Linux container\n")
        sys.exit(125)
    # Signals are blocked before anything slow is imported, so that none is lost or ends in a traceback.
    from cpulaunch.linux import signals

    caller = signals.hold()
    _fill_closed_streams()

    from cpulaunch.cli.main import run

    sys.exit(run(sys.argv[1:], caller, python))


def _fill_closed_streams() -> None:
    """A closed standard stream must not be mistaken for one of the launcher's own descriptors."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


if __name__ == "__main__":
    main(sys.executable)
